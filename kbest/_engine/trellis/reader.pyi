from collections.abc import Callable
from typing import Any

from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._engine.trellis.scores import ColumnMap, SymbolTable
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

class Reader:
    graph: Graph
    source: ColumnMap
    def read(self, x: Any, copy_input: bool) -> Trellis: ...
    def read_chunk(
        self,
        xs: Any,
        lengths: Array | None,
        start: int,
        copy_input: bool,
        fallback_reader: Callable[[int], Trellis | Exception],
        cost_per_input: float,
        cost_per_position: float,
    ) -> InputChunk: ...

class SymbolReader(Reader):
    def __init__(self, graph: Graph, table: SymbolTable, convert: Callable[[Any], Array]) -> None: ...

class ScoreReader(Reader):
    pairs: PairReader | None
    def __init__(self, graph: Graph, source: ColumnMap, convert: Callable[[Any], Array] | None) -> None: ...
    def read_concatenated(self, scores: Array, offsets: list[int]) -> InputChunk | None: ...
    def create_computed_trellis(self, length: int, compute: Callable[[int, int], Array]) -> Trellis: ...

class PairReader(Reader):
    def __init__(
        self, graph: Graph, source: ColumnMap, dimensions: int, convert: Callable[[Any], tuple[Array, Array]]
    ) -> None: ...
