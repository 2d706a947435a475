"""Re-estimation on arrays: from counts to probabilities, under ties and frozen parameters."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kbest._support.arrays import Floats
from kbest._support.arrays import make_read_only as read_only
from kbest.definitions.tying import Tying
from kbest.fitting._distributions import Distributions
from kbest.fitting.free_transitions import FreeTransitions
from kbest.fitting.tables import ParameterArrays, TrainingCounts, sum_by_index


class FreeParameters:
    """The trainable probabilities as one vector, which concatenates independent categorical distributions.

    `aggregate_counts` maps a model's counts to the vector, and `transitions.to_probabilities` and `to_table` map it
    back. Every training method operates on the vector alone, so none can break a tie or change a frozen or zero
    probability.
    """

    def __init__(
        self,
        probabilities: ParameterArrays,
        edges: tuple[NDArray[np.integer], NDArray[np.integer]],
        tying: Tying,
        names: Sequence[object],
    ) -> None:
        tying.check_states(len(names))
        self.transitions = FreeTransitions(np.concatenate(probabilities[:3]), edges, tying, names)
        # A table is part of the vector. A family is not, and its `table_shape` is ().
        table = probabilities.emissions
        self._table = _FreeTable(table, tying, names) if isinstance(table, np.ndarray) else None
        self.table_shape = table.shape if self._table else ()
        self.initial: Floats = self.transitions.initial
        # The transitions' entries come first, each with its distribution's index, and then the table's rows.
        self._groups, self._group_count, self._width = self.transitions.groups, self.transitions.group_count, 1
        if self._table:
            self.initial, self._width = np.concatenate([self.initial, self._table.initial]), table.shape[1]
        row_count = (len(self.initial) - len(self._groups)) // self._width
        self.distributions = Distributions(self._groups, self._group_count, row_count, self._width)

    def aggregate_counts(self, counts: TrainingCounts) -> Floats:
        entries = self.transitions.aggregate_counts(counts.transitions)
        if self._table is None or not len(self._table.initial):
            return entries
        return np.concatenate([entries, self._table.aggregate_counts(counts.emissions[0])], axis=None)

    def to_table(self, vector: Floats) -> Floats | None:
        """Return the read-only table, which may be a view of `vector`, or None if the emissions are a family."""
        return self._table.to_probabilities(read_only(vector)[len(self._groups) :]) if self._table else None

    def create_pseudocounts(self, transitions: float, emissions: Floats | float) -> Floats:
        """Return a pseudocount for each non-zero probability. A tied group receives it once."""
        counts = self.transitions.create_pseudocounts(transitions)
        return np.concatenate([counts, self._table.create_pseudocounts(emissions)]) if self._table else counts

    def compute_floors(self, transitions: float, emissions: float) -> Floats:
        """Return these lower bounds, or the initial probabilities where those are lower."""
        floors = np.minimum(self.transitions.initial, transitions)
        return np.concatenate([floors, np.minimum(self._table.initial, emissions)]) if self._table else floors

    def count_parameters(self) -> int:
        """Count the non-zero entries, minus one per distribution."""
        return int(np.count_nonzero(self.initial) - np.count_nonzero(self.distributions.compute_sums(self.initial)))

    def sum_distributions(self, vector: Floats) -> Floats:
        """Return, for each entry, the sum over its distribution."""
        return self.distributions.broadcast_values(self.distributions.compute_sums(vector))

    def max_distributions(self, vector: Floats) -> Floats:
        """Return, for each entry, the maximum over its distribution."""
        transition_entries, rows = vector[: len(self._groups)], vector[len(self._groups) :].reshape(-1, self._width)
        maxima = np.full(self._group_count, -np.inf)
        np.maximum.at(maxima, self._groups, transition_entries)
        return self.distributions.broadcast_values(np.concatenate([maxima, rows.max(axis=1)]))

    def normalize_vector(self, vector: Floats) -> Floats:
        return vector / self.sum_distributions(vector)

    def compute_softmax(self, log_ratios: Floats) -> Floats:
        """Return the normalized product of the initial probabilities and exp(`log_ratios`), without underflow."""
        is_nonzero = self.initial > 0
        logits = np.log(self.initial, out=np.full_like(log_ratios, -np.inf), where=is_nonzero) + log_ratios
        logits -= self.max_distributions(logits)
        return self.normalize_vector(np.exp(np.maximum(logits, -300.0)) * is_nonzero)


class _FreeTable:
    """One distribution for each emission row that is not silent, frozen or tied to an earlier row."""

    def __init__(self, emissions: Floats, tying: Tying, names: Sequence[object]) -> None:
        self._emissions = emissions
        representatives = tying.find_emission_representatives([emissions], names)
        is_frozen = (
            np.bincount(representatives[list(tying.frozen_emissions)], minlength=len(names))[representatives] > 0
        )
        self._states = np.flatnonzero((emissions.max(axis=1) > 0) & ~is_frozen)
        is_representative = np.bincount(representatives[self._states], minlength=len(emissions)) > 0
        self._representatives = np.flatnonzero(is_representative)
        self._rows = (np.cumsum(is_representative) - 1)[representatives[self._states]]
        self.initial: Floats = (emissions if is_representative.all() else emissions[self._representatives]).ravel()

    def aggregate_counts(self, counts: Floats) -> Floats:
        if len(self._representatives) == len(counts):
            return counts
        if len(self._representatives) == len(self._states):
            return counts[self._states]
        width = counts.shape[1]
        indices = (self._rows[:, None] * width + np.arange(width)).ravel()
        return sum_by_index(indices, counts[self._states].ravel(), len(self.initial)).reshape(-1, width)

    def create_pseudocounts(self, counts: Floats | float) -> Floats:
        mean = self.aggregate_counts(np.broadcast_to(counts, self._emissions.shape)) / np.bincount(self._rows)[:, None]
        return mean.ravel() * (self.initial > 0)

    def to_probabilities(self, vector: Floats) -> Floats:
        rows = vector.reshape(-1, self._emissions.shape[1])
        if len(rows) == len(self._emissions):
            return rows
        emissions = self._emissions.copy()
        emissions[self._states] = rows[self._rows]
        return read_only(emissions)
