from collections.abc import Iterable, Sequence

from kbest._engine.results import Result
from kbest._engine.trellis.graph import Graph
from kbest._support.arrays import Array

def count_nodes(sources: Array, targets: Array) -> int: ...
def create_dag_graph(sources: Array, targets: Array, scores: Array, node_count: int, start: int, end: int) -> Graph: ...
def list_edge_values[Value](
    paths: Result, ranks: Iterable[int], node_count: int, values: Sequence[Value]
) -> list[tuple[Value, ...]]: ...
