from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

MIN_TOLERANCE: float

def compute_band_segment_counts(
    trellis: Trellis, label: int, segment_starts: Array | None, tolerance: float, by_first_label: bool
) -> Array: ...
