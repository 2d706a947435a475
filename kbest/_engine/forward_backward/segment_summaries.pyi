from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def compute_segment_summaries(
    trellis: Trellis, segments: Array, segment_starts: Array | None, level: float
) -> Array: ...
