from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def decode_max_accuracy(trellis: Trellis, gains: Array, log_z: float = ...) -> Array: ...
