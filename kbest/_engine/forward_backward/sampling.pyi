from numpy.random import BitGenerator

from kbest._engine.pathset import PathSet
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def sample_paths(trellis: Trellis, k: int, replace: bool, bit_generator: BitGenerator) -> PathSet: ...
def draw_from_rows(cumulative: Array, rows: Array, bit_generator: BitGenerator) -> Array: ...
