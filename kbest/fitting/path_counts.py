"""The counts along fixed paths, for Viterbi training. They are accumulated in chunks to bound memory."""

from collections.abc import Iterator

import numpy as np

from kbest._support.arrays import Array, Floats
from kbest.emissions import blocks
from kbest.emissions.emission_model import EmissionModel
from kbest.emissions.family import Statistics
from kbest.fitting.tables import TransitionIndex, sum_by_index

_COUNT_CHUNK_SIZE = 1 << 16  # path positions


def count_transitions(traces: list[Array], weights: Floats, edges: tuple[Array, Array], state_count: int) -> Floats:
    """Return the concatenated weighted counts of starts, edges and ends. A trace is a path with its silent states."""
    offsets, trace = np.cumsum([0, *map(len, traces)]), blocks.concatenate_rows(traces)
    index, counts = TransitionIndex(*edges, state_count), np.zeros(len(edges[0]) + 1)
    for start, stop, step_weights in _iter_chunks(offsets, weights, _COUNT_CHUNK_SIZE):
        last_positions = offsets[slice(*np.searchsorted(offsets, [start, stop], side="right"))] - 1
        step_weights[last_positions - start] = 0  # no transition joins two paths
        targets = trace[start + 1 : stop + 1]
        edge_indices = index.find_indices(trace[start : start + len(targets)], targets)
        np.add.at(counts, edge_indices, step_weights[: len(targets)])
    starts, ends = (
        sum_by_index(trace[positions], weights, state_count) for positions in (offsets[:-1], offsets[1:] - 1)
    )
    return np.concatenate([starts, counts[:-1], ends])


def count_emissions(emission_model: EmissionModel, rows: Array, paths: list[Array], weights: Floats) -> Statistics:
    """Return the weighted statistics of the concatenated inputs `rows` along their `paths`."""
    offsets, states = np.cumsum([0, *map(len, paths)]), blocks.concatenate_rows(paths)
    chunks = _iter_chunks(offsets, weights, 1 + _COUNT_CHUNK_SIZE // emission_model.cells_per_path_position)
    return emission_model.compute_path_statistics(
        (rows[start:stop], states[start:stop], position_weights) for start, stop, position_weights in chunks
    )


def _iter_chunks(offsets: Array, weights: Floats, size: int) -> Iterator[tuple[int, int, Floats]]:
    """Yield (start, stop, weight of each position) over the concatenated paths. A chunk may span several paths."""
    for start in range(0, offsets[-1], size):
        stop = min(start + size, offsets[-1])
        first, last = np.searchsorted(offsets, [start, stop - 1], side="right") - 1
        yield start, stop, np.repeat(weights[first : last + 1], np.diff(offsets[first : last + 2].clip(start, stop)))
