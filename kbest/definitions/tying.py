"""The parameters of an HMM that are tied or frozen in training."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest._support.checks import as_integer
from kbest.definitions.durations import Duration

START = -1
"""The source of a start probability."""
END = -1
"""The target of a stop probability."""
TIE_TOLERANCE = 1e-9
"""The maximum initial difference between tied parameters."""

Transition = tuple[int, int]
DurationStates = tuple[tuple[int, ...], Duration]


@export_from("kbest")
class Tying:
    """Tied and frozen parameters, by state index. `ModelBuilder` creates one from state names.

    Overlapping groups are merged, and freezing one member freezes its group. A source of -1 is the start, and a target
    of -1 is the end.

    Parameters
    ----------
    emissions : iterable of iterable of int, default ()
        Groups of states that share one emission distribution.
    transitions : iterable of iterable of (int, int), default ()
        Groups of (source, target) pairs that share one probability.
    frozen_emissions : iterable of int, default ()
        The states whose emissions training does not change.
    frozen_transitions : iterable of (int, int), default ()
        The transitions that training does not change.
    durations : iterable of (iterable of int, Duration), default ()
        Parametric durations, each with its emitting states and then its exit state. Training changes the transitions
        among those states only through the duration's parameters.

    Raises
    ------
    TypeError
        If an argument is not nested as described, or an index is not an integer.
    ValueError
        If a duration has the wrong number of states.

    Examples
    --------
    >>> kbest.Tying(emissions=[[3, 1], [1, 0]]).emissions
    ((0, 1, 3),)
    """

    __slots__ = ("_fields",)

    def __init__(
        self,
        emissions: Iterable[Iterable[int]] = (),
        transitions: Iterable[Iterable[Sequence[int]]] = (),
        frozen_emissions: Iterable[int] = (),
        frozen_transitions: Iterable[Sequence[int]] = (),
        durations: Iterable[tuple[Iterable[int], Duration]] = (),
    ) -> None:
        self._fields = (
            _merge_groups(_as_state_indices(group, "each group of emissions") for group in emissions),
            _merge_groups(_as_transitions(group, "each group of transitions") for group in transitions),
            tuple(sorted(set(_as_state_indices(frozen_emissions, "frozen_emissions")))),
            tuple(sorted(set(_as_transitions(frozen_transitions, "frozen_transitions")))),
            tuple(_as_duration_states(*item) for item in durations),
        )

    @property
    def emissions(self) -> tuple[tuple[int, ...], ...]:
        """The disjoint, sorted groups of states with tied emissions."""
        return self._fields[0]

    @property
    def transitions(self) -> tuple[tuple[Transition, ...], ...]:
        """The disjoint, sorted groups of tied (source, target) pairs."""
        return self._fields[1]

    @property
    def frozen_emissions(self) -> tuple[int, ...]:
        """The sorted states with frozen emissions."""
        return self._fields[2]

    @property
    def frozen_transitions(self) -> tuple[Transition, ...]:
        """The sorted frozen (source, target) pairs."""
        return self._fields[3]

    @property
    def durations(self) -> tuple[DurationStates, ...]:
        """The states and the current value of each parametric duration."""
        return self._fields[4]

    def with_durations(self, durations: Iterable[tuple[Iterable[int], Duration]]) -> Tying:
        """Return a copy with other parametric durations.

        Parameters
        ----------
        durations : iterable of (iterable of int, Duration)
            As for `Tying`.

        Returns
        -------
        Tying

        Raises
        ------
        TypeError, ValueError
            As for `Tying`.
        """
        tying = Tying(durations=durations)
        tying._fields = *self._fields[:4], tying.durations
        return tying

    def check_states(self, n_states: int) -> None:
        """Validate the state indices.

        Parameters
        ----------
        n_states : int
            The number of states in the model.

        Raises
        ------
        ValueError
            If an index is out of range.
        """
        for states in (*self.emissions, self.frozen_emissions, *(states for states, _ in self.durations)):
            for state in states:
                if not 0 <= state < n_states:
                    raise ValueError(f"tying refers to state {state}, but the model has {n_states} states")
        for transitions in (*self.transitions, self.frozen_transitions):
            for source, target in transitions:
                if not (START <= source < n_states and END <= target < n_states):
                    raise ValueError(
                        f"tying refers to the transition {source} -> {target}, but the model has {n_states} states"
                    )

    def find_emission_representatives(self, parameters: Iterable[Array], names: Sequence[object]) -> Array:
        """Find the representative of each state's emission group, which is its first state.

        Parameters
        ----------
        parameters : iterable of ndarray
            The emission parameters, each with one row per state.
        names : sequence
            The m state names, for error messages.

        Returns
        -------
        ndarray of shape (m,)

        Raises
        ------
        ValueError
            If the parameters of tied states differ.
        """
        representatives = np.arange(len(names))
        for first, *others in self.emissions:
            representatives[others] = first
        members = np.flatnonzero(representatives != np.arange(len(names)))
        for rows in parameters if len(members) else ():
            actual, expected = (rows[states].reshape(len(states), -1) for states in (members, representatives[members]))
            differs = abs(actual - expected).max(axis=1) > TIE_TOLERANCE * abs(expected).sum(axis=1)
            for state in members[differs][:1]:
                first_name, name = names[representatives[state]], names[state]
                raise ValueError(f"the emissions of {first_name!r} and {name!r} are tied but differ: make them equal")
        return representatives

    def __bool__(self) -> bool:
        return any(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tying) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tying, self._fields

    def __repr__(self) -> str:
        return (
            f"Tying(emissions={self.emissions}, transitions={self.transitions}, "
            f"frozen_emissions={self.frozen_emissions}, frozen_transitions={self.frozen_transitions}"
            + (f", durations={self.durations})" if self.durations else ")")
        )


def find_representative_states(columns: Array) -> Array:
    """Return the first state that reads each column. A silent state's column is -1."""
    unique_columns, states = np.unique(columns, return_index=True)
    return states[unique_columns >= 0]


def _as_state_indices(values: Iterable[int], name: str) -> list[int]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of state indices, not {values!r}")
    return [as_integer(state, f"a state in {name}") for state in values]


def _as_duration_states(states: Iterable[int], duration: Duration) -> DurationStates:
    if not isinstance(duration, Duration) or duration.family is None:
        raise TypeError(f"each of durations must come from from_gamma or from_poisson, not {duration!r:.60}")
    indices = tuple(_as_state_indices(states, "durations"))
    if len(indices) != duration.size + 1:
        raise ValueError(f"{duration!r} needs {duration.size + 1} states in durations, not {len(indices)}")
    return indices, duration


def _as_transitions(values: Iterable[Sequence[int]], name: str) -> list[Transition]:
    try:
        return [(as_integer(source, "a source"), as_integer(target, "a target")) for source, target in values]
    except TypeError, ValueError:
        raise TypeError(f"{name} must be a list of (source, target) state indices, not {values!r:.60}") from None


def _merge_groups[Member: (int, Transition)](groups: Iterable[Iterable[Member]]) -> tuple[tuple[Member, ...], ...]:
    """Return disjoint, sorted groups of at least two members, by union-find with union by size."""
    group_by_member: dict[Member, list[Member]] = {}
    for group in groups:
        merged: list[Member] = []
        for member in group:
            other = group_by_member.setdefault(member, [member])
            if other is merged:
                continue
            if len(other) > len(merged):
                merged, other = other, merged
            merged.extend(other)
            group_by_member.update(dict.fromkeys(other, merged))
    distinct = {id(members): members for members in group_by_member.values() if len(members) > 1}
    return tuple(sorted(tuple(sorted(members)) for members in distinct.values()))
