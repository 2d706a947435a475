from kbest._engine.trellis.graph import Graph
from kbest._support.arrays import Array

class PackedWeights:
    semiring: int
    backward: bool
    def __init__(self, forward: Graph, semiring: int, backward: bool, first_target: int = 0) -> None: ...

def reweight_graph(graph: Graph, weights: Array | None, start: Array, end: Array | None) -> Graph: ...
def skip_layout(graph: Graph) -> None: ...
