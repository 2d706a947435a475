from typing import final

@final
class ChunkedSums: ...
