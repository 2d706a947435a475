from collections.abc import Callable, Sequence

from kbest._engine.trellis.graph import Graph
from kbest._support.arrays import Array

class ColumnMap:
    n_used: int
    n_columns: int
    shared: bool
    def __init__(self, graph: Graph, columns: Array | None = None) -> None: ...

class SymbolTable(ColumnMap):
    n_rows: int
    def __init__(self, graph: Graph, probabilities: Array, n_symbols: int, char_to_row: Sequence[int]) -> None: ...

class ComputedScores(ColumnMap):
    block_length: int
    def __init__(self, columns: ColumnMap, length: int, compute: Callable[[int, int], Array]) -> None: ...
