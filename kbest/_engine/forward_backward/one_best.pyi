from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def decode_one_best(trellis: Trellis) -> Array: ...
