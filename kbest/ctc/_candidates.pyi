from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def build_pruned_lattice(
    log_probs: Array, best_symbols: Array, blank: int, cell_count: int
) -> tuple[Trellis, float]: ...
