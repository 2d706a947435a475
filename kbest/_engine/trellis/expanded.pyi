from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.scores import ColumnMap
from kbest._support.arrays import Array

class ExpandedColumnMap(ColumnMap):
    def __init__(self, graph: Graph, run_offsets: Array, columns: Array | None = None) -> None: ...
    @property
    def run_offsets(self) -> Array: ...
    @property
    def model_states(self) -> Array: ...
