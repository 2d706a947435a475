from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def annotate_in_band(trellis: Trellis, requires_path: bool) -> Array: ...
