from collections.abc import Callable
from typing import Any

from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.scores import ColumnMap, SymbolTable
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array

class EmissionCounts:
    def supports_intervals(self, trellis: Trellis) -> bool: ...
    def add_summary(self, summary: Any) -> None: ...
    def discard_intervals(self, trellis: Trellis, input_index: int) -> None: ...

class SymbolCounts(EmissionCounts):
    def __init__(self, graph: Graph, table: SymbolTable) -> None: ...
    @property
    def counts(self) -> Array: ...
    def summarize_interval(
        self, trellis: Trellis, input_index: int, weight: float, start: int, posteriors: Array
    ) -> Array: ...

class ScoreGradients(EmissionCounts):
    def __init__(self, source: ColumnMap, out: Array, starts: Array | list[int]) -> None: ...
    def summarize_interval(
        self, trellis: Trellis, input_index: int, weight: float, start: int, posteriors: Array
    ) -> None: ...

class PosteriorBlocks(EmissionCounts):
    def __init__[Summary](
        self,
        summarize: Callable[[int, int, Array], Summary],
        accumulate: Callable[[Summary], None],
        restart: Callable[[], None],
    ) -> None: ...
    def summarize_interval(
        self, trellis: Trellis, input_index: int, weight: float, start: int, posteriors: Array
    ) -> Any: ...
