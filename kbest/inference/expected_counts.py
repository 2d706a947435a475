"""Expected counts over a batch, on threads: the E step of training, and the gradient of log Z."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kbest._engine.forward_backward.emission_counts import EmissionCounts
from kbest._engine.forward_backward.expected_counts import count_chunk_expectations
from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest._support.threads import map_sequence
from kbest.inference.batching import Batch, raise_first_error

_MIN_PARTITION_COST = 4_000_000  # edges times positions; a smaller partition is not worth a thread
# Weights are divided by scaled sums near 1e240, so a smaller maximum is rescaled to avoid underflow.
_MIN_WEIGHT = 1e-10


@export_from("kbest")
class Counts(NamedTuple):
    """Expected counts, weighted and summed over inputs, as `expected_counts` returns them.

    Each count is also the gradient of the weighted sum of `log_likelihoods` with respect to the log of its parameter.

    Parameters
    ----------
    start, end : ndarray, shape (m,)
        The counts of the first and of the last state.
    transitions : ndarray, or list of ndarray
        The counts by edge, in the order of the model's `edges`.
    emissions : ndarray, list or tuple
        See `HMM.expected_counts` and `Chain.expected_counts`.
    log_likelihoods : ndarray, shape (inputs,)
        The unweighted log-likelihood of each input.
    """

    start: Array
    transitions: Any
    end: Array
    emissions: Any
    log_likelihoods: Array

    @property
    def durations(self) -> Array | None:
        """For a `Chain` with durations, the (m, max_length) counts of segments by state and length; otherwise None."""
        return getattr(self, "_durations", None)


@export_from("kbest")
class SemiMarkovCounts(Counts):
    """The `Counts` of a `Chain` with durations. It unpacks to the same five fields, and also has `durations`."""

    _durations: Array


def add_duration_counts(counts: Counts, durations: Array) -> Counts:
    extended = SemiMarkovCounts(*counts)
    extended._durations = durations
    return extended


class FlatCounts(NamedTuple):
    """`Counts` as training uses them. `transitions` concatenates the counts of the starts, the edges and the ends."""

    transitions: Array
    emissions: Any
    log_likelihoods: Array

    def split_transitions(self, state_count: int) -> Counts:
        return Counts(*split_boundaries(self.transitions, state_count), self.emissions, self.log_likelihoods)


def split_boundaries(values: Array, state_count: int) -> tuple[Array, Array, Array]:
    """Return views of the starts, the edges and the ends that `values` concatenates."""
    return values[:state_count], values[state_count:-state_count], values[-state_count:]


def compute_weight_scale(weights: Array) -> float:
    """Return the divisor of `weights` for the engine, by which its counts are then multiplied."""
    if not len(weights) or weights.item(0) >= _MIN_WEIGHT:
        return 1.0
    return float(max_weight) if 0 < (max_weight := weights.max()) < _MIN_WEIGHT else 1.0


class EngineCounts[Sink: EmissionCounts](NamedTuple):
    start: Array
    edges: Array  # in the graph's order
    end: Array
    sinks: list[Sink]  # one for each partition of the inputs
    sink_scale: float  # the factor to apply to the sinks' counts
    log_likelihoods: Array


def read_all_inputs(batch: Batch) -> list[InputChunk]:
    """Read every input of a batch, and raise the error of the first invalid one."""
    chunks = list(batch.iter_chunks(0))
    _raise_chunk_errors(chunks)
    return chunks


def compute_expected_counts[Sink: EmissionCounts](
    graph: Graph,
    chunks: list[InputChunk],
    weights: Array,
    make_sink: Callable[[int], Sink],
    threads: int,
    step_rows: Array | int = 0,
) -> EngineCounts[Sink]:
    """Run forward-backward on each input. An impossible input has a log-likelihood of -inf, and adds nothing.

    `make_sink(first)` creates the accumulator of posteriors for the partition that starts at input `first`.
    For a varying graph, `step_rows` is the number of count rows that all inputs share, or an array of rows per input.
    """
    scale = compute_weight_scale(weights)
    first_indices = [0, *itertools.accumulate([chunk.count for chunk in chunks])]

    def count_partition(partition: tuple[int, int]) -> tuple[Any, ...]:
        first, stop = first_indices[partition[0]], first_indices[partition[1]]
        if isinstance(step_rows, int):
            row_offsets = np.zeros(stop - first + 1, np.int64)
            row_offsets[-1] = step_rows
        else:
            row_offsets = np.append(0, np.cumsum(step_rows[first:stop], dtype=np.int64))
        sink = make_sink(first)
        counts, log_likelihoods = count_chunk_expectations(
            graph, chunks[slice(*partition)], weights[first:stop] / scale, sink, row_offsets
        )
        start, edges, end = split_boundaries(counts, graph.n_states)
        edges = edges.reshape(row_offsets[-1], graph.n_edges) if graph.varying else edges
        return sink, start, edges, end, log_likelihoods

    parts = list(map_sequence(count_partition, _partition_chunks(graph, chunks, threads), threads))
    _raise_chunk_errors(chunks)
    if len(parts) == scale == 1:
        sink, start, edge, end, log_likelihood = parts[0]
        return EngineCounts(start, edge, end, [sink], scale, log_likelihood)
    sinks, starts, edges, ends, log_likelihoods = zip(*parts, strict=True)
    if not isinstance(step_rows, int):
        edges = (np.concatenate(edges),)
    start, edge, end = (functools.reduce(operator.iadd, counts) * scale for counts in (starts, edges, ends))
    return EngineCounts(start, edge, end, list(sinks), scale, np.concatenate(log_likelihoods))


def _partition_chunks(graph: Graph, chunks: list[InputChunk], threads: int) -> list[tuple[int, int]]:
    """Return (start, stop) ranges of chunks. Each needs its own table of counts, so there is at most one per thread."""
    if len(chunks) == 1:
        return [(0, 1)]
    ends = [0, *itertools.accumulate(chunk.positions for chunk in chunks)]
    partition_count = min(threads, 1 + ends[-1] * (graph.n_edges + 20) // _MIN_PARTITION_COST)
    boundaries = sorted(
        {bisect.bisect_left(ends, ends[-1] * partition // partition_count) for partition in range(partition_count + 1)}
    )
    return list(itertools.pairwise(boundaries)) or [(0, 0)]


def _raise_chunk_errors(chunks: list[InputChunk]) -> None:
    first = 0
    for chunk in chunks:
        raise_first_error(chunk.errors, first)
        first += chunk.count
