from typing import Any

from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

def read_steps(scores: list[Any], transitions: list[Any]) -> tuple[Array, Array, float, Array, Array, Array] | None: ...
def create_lattice_trellis(graph: Graph, offsets: Array, scores: Array, score_offset: float) -> Trellis: ...
