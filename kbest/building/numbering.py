"""Compiles a builder's named states to indexed states and edges."""

from enum import Enum
from typing import Any, NamedTuple
lazy from pkgutil import resolve_name

import numpy as np

from kbest._support.arrays import Array
from kbest.definitions.alphabet import Alphabet
from kbest.definitions.durations import Duration
from kbest.definitions.transitions import convert_edges, select_layout
from kbest.definitions.tying import END, START, DurationStates, Transition, Tying
from kbest.emissions.family import Family, concatenate_families
from kbest.fitting.free_parameters import FreeParameters
from kbest.fitting.tables import ParameterArrays
from kbest.models.hmm import HMM


class Terminal(Enum):
    """The start and the end of every path."""

    START = "START"
    END = "END"

    def __repr__(self) -> str:
        return self.value

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return resolve_name, (f"kbest:ModelBuilder.{self.name}",)


Name = str | Terminal

_SINGLE_POSITION = Duration(1, (), 1.0)


class State(NamedTuple):
    emissions: Array | Family | None
    label: str | None
    duration: Duration | None
    final: bool | None
    censored: bool = True
    starts_segment: bool = False

    @property
    def is_final(self) -> bool:
        return self.emissions is not None if self.final is None else self.final


class StateNumbering:
    """Receives all named states, then their transitions, and creates the model."""

    def __init__(self, has_end: bool) -> None:
        self._has_end = has_end
        self._names: list[str] = []
        self._labels: list[str | None] = []
        self._rows: list[Any] = []
        self._final: list[int] = []
        self._segment_starts: set[int] = set()
        self._probabilities: dict[Transition, float] = {}
        self._entry_states: dict[Name, int] = {Terminal.END: END}
        self._exit_states: dict[Name, int] = {Terminal.START: START}
        self._exit_probabilities: dict[Name, float] = {Terminal.START: 1.0}
        self.emitting_states: dict[Name, range] = {}
        self.loops: list[list[Transition]] = []
        self.length_parameters: dict[Name, list[Transition]] = {}
        self.parametric_durations: list[DurationStates] = []

    def add_state(self, name: str, state: State, has_exits: bool, has_constrained_exits: bool) -> None:
        """Expand `state`. `has_constrained_exits` is whether any of its outgoing transitions is tied or frozen."""
        size, steps, leave, *_ = state.duration or _SINGLE_POSITION
        first = len(self._names)
        last = first + size - 1
        for position in range(1, size + 1):
            self._append_state(name if size == 1 else f"{name}.{position}", state.label, state.emissions)
        self.emitting_states[name] = range(first, last + 1)

        edges = {(first + source, first + target): probability for source, target, probability in steps}
        self._probabilities.update(edges)
        loops = [(source, target) for source, target in edges if source == target]
        early_exits = [(source, target) for source, target in edges if target > last]
        if state.starts_segment:
            if (first, first) in edges:
                raise ValueError(
                    f"{name!r} has starts_segment=True, but its duration repeats its first state, so each repeat would "
                    "begin a segment: give the flag to a separate state before it"
                )
            self._segment_starts.add(first)
        self.loops.append(loops)
        self.length_parameters[name] = loops + early_exits

        # A silent exit state separates the length distribution from the outgoing transitions, and from stopping.
        is_complete = state.is_final and not state.censored and not self._has_end
        if early_exits or (leave < 1 and (has_constrained_exits or is_complete or not has_exits)):
            self._append_state(f"{name}.exit")
            self._probabilities[last, last + 1] = leave
            last, leave = last + 1, 1.0
        if state.duration is not None and state.duration.family is not None:
            self.parametric_durations.append((tuple(range(first, last + 1)), state.duration))
        self._entry_states[name], self._exit_states[name], self._exit_probabilities[name] = first, last, leave
        if state.is_final:
            self._final.extend([last] if is_complete else self.emitting_states[name])

    def get_edge(self, source: Name, target: Name) -> Transition:
        return self._exit_states[source], self._entry_states[target]

    def add_transition(self, source: Name, target: Name, probability: float) -> None:
        self._probabilities[self.get_edge(source, target)] = probability * self._exit_probabilities[source]

    def create_model(self, alphabet: Alphabet | None, tying: Tying, blank_label: str | None) -> HMM:
        m, has_end = len(self._names), self._has_end
        sources, targets = np.array(list(self._probabilities)).T
        values = np.array(list(self._probabilities.values()))
        is_start, is_end = sources == START, targets == END
        start, end = np.zeros(m), np.zeros(m)
        start[targets[is_start]], end[sources[is_end]] = values[is_start], values[is_end]
        is_inner = ~(is_start | is_end)
        edges = sources[is_inner], targets[is_inner]
        tables = ParameterArrays(start, values[is_inner], end, self._stack_emissions())
        FreeParameters(tables, edges, tying, self._names)  # rejects ties that re-estimation cannot preserve
        silent = np.array([label is None for label in self._labels])
        final = np.isin(np.arange(m), self._final)
        is_default = np.array_equal(final, ~silent) and np.bincount(edges[0], minlength=m).all()
        return HMM(
            convert_edges(select_layout("dense", m, tables.transitions), *edges, tables.transitions, m),
            tables.emissions,
            start,
            alphabet=alphabet,
            end=end if has_end else None,
            final=None if has_end or is_default else final,
            silent=silent,
            labels=self._labels,
            states=self._names,
            tying=tying or None,
            blank_label=blank_label,
            segment_starts=self._segment_starts or None,
        )

    def _stack_emissions(self) -> Array | Family:
        """Return every state's emissions. A silent state has zeros in a table, and a valid placeholder in a family."""
        first = next(row for row in self._rows if row is not None)
        placeholder = first if isinstance(first, Family) else np.zeros(len(first))
        rows: list[Any] = [placeholder if row is None else row for row in self._rows]
        return concatenate_families(rows) if isinstance(first, Family) else np.array(rows)

    def _append_state(self, name: str, label: str | None = None, emissions: Array | Family | None = None) -> None:
        self._names.append(name)
        self._labels.append(label)
        self._rows.append(emissions)
