from typing import final

@final
class ViterbiTask: ...

@final
class ViterbiWorker: ...
