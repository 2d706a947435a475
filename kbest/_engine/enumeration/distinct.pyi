from kbest._engine.pathset import PathSet
from kbest._engine.trellis.trellis import Trellis
from kbest.definitions.labels import LabelEncoder

def decode(
    trellis: Trellis,
    k: int,
    within: float,
    overlap_range: range | None,
    encoder: LabelEncoder | None,
    initial_limit: float = ...,
) -> PathSet: ...
