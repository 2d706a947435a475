"""The free parameters behind an HMM's start, transition and end probabilities, under ties and frozen values."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kbest._support.arrays import Floats
from kbest.definitions.tying import END, START, TIE_TOLERANCE, Transition, Tying
from kbest.fitting.tables import Indices, TransitionIndex, sum_by_index


class FreeTransitions:
    """The start, transition and end probabilities, each factored as `scale * vector[shared] * vector[local]`.

    States with the same ties form a class, which has one shared distribution over its tied probabilities and its total
    untied mass. Each state divides that mass among its untied transitions by a local distribution. `scale` is the mass
    that is not frozen. In this form the M step has a closed-form solution. A probability may lack either factor:
    `_local_indices` and `_shared_indices` list those that have one.
    """

    def __init__(
        self,
        probabilities: Floats,
        edges: tuple[NDArray[np.integer], NDArray[np.integer]],
        tying: Tying,
        names: Sequence[object],
    ) -> None:
        m = len(names)
        self._names = names
        self._values = probabilities
        self._sources = np.concatenate([[START] * m, edges[0], np.arange(m)], dtype=np.int32)
        self._ties, frozen = self._locate_ties(tying, edges[1])
        # A distribution's index is its source plus 1, since START is -1. The classes' indices follow those.
        trained = (self._values > 0) & ~frozen
        self._scale = None  # of a trained probability, or else its value; None where nothing is tied or frozen
        if self._ties or np.count_nonzero(frozen):
            rows = self._sources + 1
            has_frozen = sum_by_index(rows, self._values * frozen, m + 1) > 0
            unfrozen_mass = np.where(has_frozen, sum_by_index(rows, self._values * trained, m + 1), 1.0)
            self._scale = np.where(trained, unfrozen_mass[rows], self._values)
        for tie in self._ties:
            trained[tie] = False

        self._local_indices = _find_true_indices(trained)
        local = self._values[self._local_indices]
        self.groups = np.add(self._sources[self._local_indices], 1, dtype=np.intp)
        shared, classes = np.zeros(0), np.zeros(0, np.intp)
        if self._scale is not None:
            shared, classes = self._create_shared_factors(self._scale, sum_by_index(self.groups, local, m + 1))
            local = local / self._compute_shared_factors(self._scale, shared)[self._local_indices]
        self._local_count = len(local)
        self.initial: Floats = np.concatenate([local, shared]) if len(shared) else local
        self.group_count = m + 1
        if len(classes):
            self.groups, self.group_count = np.concatenate([self.groups, m + 1 + classes]), m + 2 + int(classes[-1])

    def create_pseudocounts(self, count: float) -> Floats:
        counts = np.full(len(self._values), count, dtype=np.float64)
        for tie in self._ties:
            counts[tie] = count / len(tie)
        return self.aggregate_counts(counts)

    def to_probabilities(self, vector: Floats) -> Floats:
        """Return the concatenated start, edge and end probabilities. Any further entries of `vector` are ignored."""
        if self._scale is None:
            values = np.zeros(len(self._values))
            values[self._local_indices] = vector[: self._local_count]
        else:
            values = self._compute_shared_factors(self._scale, vector[self._local_count :])
            values[self._local_indices] *= vector[: self._local_count]
        return values

    def _compute_shared_factors(self, scale: Floats, shared: Floats) -> Floats:
        """Return each probability without its local factor."""
        values = scale.copy()
        values[self._shared_indices] *= shared[self._factors]
        return values

    def aggregate_counts(self, counts: Floats) -> Floats:
        local = counts[self._local_indices]
        if not self._ties:
            return local
        return np.concatenate(
            [local, sum_by_index(self._factors, counts[self._shared_indices], len(self.initial) - len(local))]
        )

    def _locate_ties(self, tying: Tying, edge_targets: NDArray[np.integer]) -> tuple[list[Indices], NDArray[np.bool_]]:
        """Return the indices of each group of trained, tied probabilities, and a mask of the frozen ones."""
        frozen = np.zeros(len(self._values) + 1, dtype=bool)
        if not (tying.transitions or tying.frozen_transitions):
            return [], frozen[:-1]
        m = len(self._names)
        index = TransitionIndex(self._sources, np.concatenate([np.arange(m), edge_targets, np.full(m, END)]), m)
        values = np.append(self._values, 0.0)  # a transition that the model lacks has the index -1
        frozen[index.find_indices(*np.array(tying.frozen_transitions, dtype=np.intp).reshape(-1, 2).T)] = True
        ties = []
        for group in tying.transitions:
            indices = index.find_indices(*np.array(group).T)
            low, high = values[indices].argmin(), values[indices].argmax()
            if values[indices[high]] - values[indices[low]] > TIE_TOLERANCE:
                raise ValueError(
                    f"the transitions {self._format_transition(group[low])} ({values[indices[low]]:.9g}) and "
                    f"{self._format_transition(group[high])} ({values[indices[high]]:.9g}) are tied but differ: "
                    "give them equal probabilities"
                )
            if values[indices[low]] == 0 or frozen[indices].any():
                frozen[indices] = True
            else:
                ties.append(indices)
        return ties, frozen[:-1]

    def _create_shared_factors(self, scale: Floats, local_mass: Floats) -> tuple[Floats, Indices]:
        """Set `_shared_indices` and `_factors`. Return the shared factors' values and classes."""
        ties = self._ties
        source_ties: dict[int, list[int]] = defaultdict(list)
        for tie_index, tie in enumerate(ties):
            for source in self._sources[tie].tolist():
                source_ties[source].append(tie_index)
        classes: dict[tuple[tuple[int, ...], bool], list[int]] = defaultdict(list)
        for source, tie_indices in source_ties.items():
            classes[tuple(tie_indices), bool(local_mass[source + 1])].append(source)

        factor, untied_factor = np.full(len(scale), -1), np.full(len(local_mass), -1)
        values: list[float] = []
        factor_classes: list[int] = []
        for class_index, ((class_ties, has_untied), sources) in enumerate(classes.items()):
            mass = scale[ties[class_ties[0]][0]]
            for tie_index, multiplicity in zip(*np.unique(class_ties, return_counts=True), strict=True):
                tie = ties[tie_index]
                self._check_class(tie, sources, multiplicity, np.abs(scale[tie] - mass) > TIE_TOLERANCE)
                factor[tie], scale[tie] = len(values), mass / multiplicity
                values.append(self._values[tie[0]] * multiplicity / mass)
            if has_untied:
                untied_factor[np.add(sources, 1)] = len(values)
                values.append(local_mass[sources[-1] + 1] / mass)
            factor_classes += [class_index] * (len(values) - len(factor_classes))
        factor[self._local_indices] = untied_factor[self._sources[self._local_indices] + 1]
        self._shared_indices = np.flatnonzero(factor >= 0)
        self._factors = factor[self._shared_indices]
        return np.array(values), np.array(factor_classes, np.intp)

    def _check_class(
        self, tie: Indices, sources: list[int], multiplicity: int, is_mismatched: NDArray[np.bool_]
    ) -> None:
        """`is_mismatched` marks the members whose state has another total of frozen probability."""
        if len(tie) != multiplicity * len(sources):
            is_mismatched |= ~np.isin(self._sources[tie], sources)
        if is_mismatched.any():
            first_name, second_name = (
                self._format_state(source, "START") for source in (sources[0], self._sources[tie[is_mismatched][0]])
            )
            raise ValueError(
                f"{first_name} and {second_name} share a tied transition, so they must share all their tied "
                "transitions and have the same total frozen probability"
            )

    def _format_transition(self, transition: Transition) -> str:
        return f"{self._format_state(transition[0], 'START')} -> {self._format_state(transition[1], 'END')}"

    def _format_state(self, state: int, boundary_name: str) -> str:
        return boundary_name if state < 0 else repr(self._names[state])


def _find_true_indices(mask: NDArray[np.bool_]) -> Indices | slice:
    """Return the indices where `mask` is true; as a slice, which avoids copies, if they are a prefix."""
    count = np.count_nonzero(mask)
    return slice(count) if np.count_nonzero(mask[:count]) == count else np.flatnonzero(mask)
