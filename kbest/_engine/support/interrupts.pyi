import threading

worker: threading.local
