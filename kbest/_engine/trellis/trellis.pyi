from typing import Any

from kbest._engine.trellis.graph import Graph
from kbest._support.arrays import Array

class Trellis:
    graph: Graph
    base: Graph
    length: int
    mask: Any
    @property
    def level(self) -> float: ...
    @property
    def steps(self) -> Array | None: ...
    def masked(self, mask: Any) -> Trellis: ...
    def stepped(self, weights: Array, first_step: int = 0) -> Trellis: ...
    def on_product(self, product: Graph, base_edges: Array) -> Trellis: ...
