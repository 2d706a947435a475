from typing import final

from kbest._engine.pathset import PathSet
from kbest._engine.trellis.trellis import Trellis

@final
class LocalSearch: ...

def decode(trellis: Trellis, k: int, within: float, overlap_range: range) -> PathSet: ...
