from typing import Any

from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def compute_segment_counts(trellis: Trellis, label: int, layers: Any, tolerance: float) -> Array: ...
