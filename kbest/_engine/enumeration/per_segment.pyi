from typing import Any, final

from kbest._engine.pathset import PathSet
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

@final
class SegmentResults:
    @property
    def paths(self) -> PathSet: ...
    @property
    def offsets(self) -> Array: ...
    @property
    def count(self) -> int: ...
    def get_score(self, rank: int) -> float: ...

def decode(trellis: Trellis, k: int, within: float, distinct: str, encoder: Any) -> SegmentResults: ...
