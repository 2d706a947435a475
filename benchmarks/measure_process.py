"""Runs one pickled job from standard input, and reports its CPU time and peak memory. Linux only."""

import ctypes
import pickle
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def read_memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    job, arguments, summary = pickle.load(sys.stdin.buffer)
    # Memory that loading has freed would otherwise serve the job without being counted.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = read_memory_bytes("VmRSS"), time.process_time()
    result = job(*arguments)
    measured = SimpleNamespace(seconds=time.process_time() - start, peak=max(0, read_memory_bytes("VmHWM") - before))
    measured.summary = summary and summary(result, *arguments)
    pickle.dump(measured, sys.stdout.buffer)


if __name__ == "__main__":
    main()
