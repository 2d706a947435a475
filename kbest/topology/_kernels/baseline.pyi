from typing import Any, Self, final

from kbest._support.arrays import Array

CONTEXT_LAYER: int
MAX_FAR_RESIDUES: int
MAX_SIGNAL_LENGTH: int

def compute_position_features(length: int) -> Array: ...
def multiply_matrices(rows: Array, matrix: Array) -> Array: ...

@final
class NetworkKernel:
    def __new__(cls, weights: Any, far_columns: tuple[int, ...], far_floors: Array, signal_columns: Array) -> Self: ...
    def compute_scores(self, codes: Array | bytes, projected: Array | None = None) -> Array: ...
