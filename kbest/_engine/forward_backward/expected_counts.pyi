from kbest._engine.forward_backward.emission_counts import EmissionCounts
from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._support.arrays import Array

def count_chunk_expectations(
    graph: Graph, chunks: list[InputChunk], weights: Array, emissions: EmissionCounts, step_rows: Array | None = None
) -> tuple[Array, Array]: ...

class RepeatedCounter:
    posteriors: Array
    def __init__(self, graph: Graph, has_end: bool, offsets: list[int], weights: Array) -> None: ...
    def compute_counts(self, probabilities: Array, scores: Array) -> tuple[Array, float] | None: ...
