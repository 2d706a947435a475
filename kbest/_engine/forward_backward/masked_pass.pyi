from typing import final

from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

@final
class MaskedPass:
    def __init__(self, trellis: Trellis, segment_starts: Array | None) -> None: ...
