from typing import final

@final
class ChunkRecords: ...

@final
class SumWorker: ...
