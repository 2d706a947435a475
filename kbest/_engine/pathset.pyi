from collections.abc import Iterable
from typing import Protocol, type_check_only

from kbest._engine.trellis.graph import Graph
from kbest._support.arrays import Array

@type_check_only
class SegmentDefinition(Protocol):
    state_labels: Array
    segment_starts: Array | None

class PathSet:
    length: int
    count: int
    width: int
    def load_states(self) -> None: ...
    def get_score(self, rank: int) -> float: ...
    def get_scores(self) -> Array: ...
    def get_states(self, rank: int) -> Array: ...
    def get_silent_cells(self, rank: int) -> Array: ...
    def read_silent_cells(self, rank: int) -> object: ...
    def get_differences(self, rank: int) -> list[tuple[int, int]]: ...
    def get_segments(
        self,
        encoder: SegmentDefinition,
        ranks: Iterable[int],
        *,
        start: int = 0,
        stop: int = ...,
        only: int = -1,
        differences: bool = False,
        best_rank: int = 0,
    ) -> Array: ...
    def project_to_base(self, product: Graph, base: Graph) -> PathSet: ...

def restore(
    length: int,
    width: int,
    keys_per_position: int,
    silent_indices: Array | None,
    entries: bytes,
    runs: bytes,
    pool: bytes,
    visits: bytes,
) -> PathSet: ...
