from typing import NamedTuple

from kbest._engine.trellis.predecessors import PredecessorLists
from kbest._support.arrays import Array

class GraphArrays(NamedTuple):
    sources: Array
    targets: Array
    weights: Array | None
    start: Array
    end: Array
    label: Array
    origin: Array | None = None

class Graph:
    n_states: int
    stride: int
    n_edges: int
    n_silent: int
    n_labels: int
    varying: bool
    arrays: GraphArrays
    order: Array
    def __init__(self, arrays: GraphArrays) -> None: ...
    @property
    def silent_states(self) -> Array: ...
    def get_reversed(self) -> Graph: ...
    def find_coaccessible_states(self) -> Array: ...

def create_graph(lists: PredecessorLists, start: Array, end: Array | None, label: Array) -> Graph: ...
def copy_with_weights(graph: Graph, weights: Array | None, start: Array, end: Array | None) -> Graph: ...
