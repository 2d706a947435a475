"""Arrays with one value per parameter of an HMM, and an index of its transitions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbest._support.arrays import Floats
from kbest.emissions import blocks
from kbest.emissions.family import Statistics

Indices = NDArray[np.intp]

_MAX_STATES_FOR_LOOKUP_TABLE = 255


class ParameterArrays(NamedTuple):
    """The probabilities of an HMM."""

    start: Floats  # (m,)
    transitions: Floats  # (E,), in the order of the model's edges
    end: Floats  # (m,), zeros where the model has no end probabilities
    emissions: Any  # (m, symbols) probabilities, or a family


class TrainingCounts(NamedTuple):
    """The result of an E step."""

    transitions: Floats  # (m + E + m,): of the starts, the model's edges and the ends
    emissions: Statistics  # of the family; a table's has one array of shape (m, symbols)
    logit_counts: tuple[Any, ...] = ()  # a LogitCounts per batch, if the transitions depend on covariates


def sum_counts(parts: Iterable[tuple[TrainingCounts, float]]) -> tuple[TrainingCounts, float]:
    """Return the sum of the counts in `parts`, and the sum of their scores."""
    parts = iter(parts)
    total, score = next(parts)
    for counts, part_score in parts:
        transitions, logit_counts = total.transitions + counts.transitions, total.logit_counts + counts.logit_counts
        total = TrainingCounts(transitions, blocks.sum_statistics([total.emissions, counts.emissions]), logit_counts)
        score += part_score
    return total, score


class TransitionIndex:
    """Finds transitions by (source, target) in a list of them."""

    def __init__(self, sources: NDArray[np.integer], targets: NDArray[np.integer], n_states: int) -> None:
        self._stride = n_states + 1
        keys = self._compute_keys(sources, targets)
        self._table = None
        if n_states <= _MAX_STATES_FOR_LOOKUP_TABLE:  # a table lookup is much faster than binary search
            self._table = np.full(self._stride**2, -1)
            self._table[keys] = np.arange(len(keys))
            return
        self._order = np.append(np.argsort(keys, kind="stable"), -1)
        self._keys = np.append(keys[self._order[:-1]], np.iinfo(np.int64).max)

    def find_indices(self, sources: NDArray[np.integer], targets: NDArray[np.integer]) -> Indices:
        """Return the index of each transition in the list, or -1 if it is absent."""
        keys = self._compute_keys(sources, targets)
        if self._table is not None:
            return self._table[keys]
        indices = np.searchsorted(self._keys, keys)
        return np.where(self._keys[indices] == keys, self._order[indices], -1)

    def _compute_keys(self, sources: NDArray[np.integer], targets: NDArray[np.integer]) -> NDArray[np.int64]:
        return sources.astype(np.int64) * self._stride + targets


def sum_by_index(indices: NDArray[np.integer], values: Floats, size: int) -> Floats:
    return np.bincount(indices, values, size).astype(np.float64, copy=False)
