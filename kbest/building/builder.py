"""Builds an HMM from named states."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_array, check_frame_order
from kbest._support.checks import as_number
from kbest.building.numbering import Name, State, StateNumbering, Terminal
from kbest.definitions.alphabet import Alphabet, as_alphabet
from kbest.definitions.durations import Duration
from kbest.definitions.tying import Transition, Tying
from kbest.emissions.family import COMPATIBILITY_MESSAGE, Family, are_compatible
from kbest.emissions.table import SUM_TOLERANCE, Table
from kbest.models.hmm import HMM


class _Exit(NamedTuple):
    probability: float
    tie: Hashable | None
    frozen: bool


@dataclass
class _Rules:
    """The states whose emissions, transitions or durations are tied or frozen."""

    tied: list[tuple[Name, ...]] = field(default_factory=list)
    frozen: set[Name] = field(default_factory=set)

    def collect_names(self) -> set[Name]:
        return self.frozen.union(*self.tied)


@export_from("kbest")
class ModelBuilder:
    """Builds an `HMM` from named states and transitions.

    A transition may refer to a state that is added later. Tied parameters must have equal initial values.

    Parameters
    ----------
    alphabet : Alphabet, str or sequence of str, optional
        The symbols. Omit it if the states emit numbers.

    Attributes
    ----------
    START, END
        The source of start probabilities, and the target of end probabilities.

    Examples
    --------
    >>> builder = kbest.ModelBuilder("HT")
    >>> builder.add_state("coin", {"H": 0.5, "T": 0.5})
    'coin'
    >>> builder.add_transition("coin", "coin", 1.0)
    >>> builder.build().states
    ('coin',)
    """

    START: Final = Terminal.START
    END: Final = Terminal.END

    def __init__(self, alphabet: Alphabet | str | Sequence[str] | None = None) -> None:
        self.alphabet = as_alphabet(alphabet)
        self._codes = {symbol: code for code, symbol in enumerate(self.alphabet or ())}
        self._first_emissions: Array | Family | None = None
        self._states: dict[Name, State] = {}
        self._exits: dict[Name, dict[Name, _Exit]] = {}
        self._emissions, self._transitions, self._durations = _Rules(), _Rules(), _Rules()

    def add_state(
        self,
        name: str,
        emissions: ArrayLike | Mapping[str, float] | Family | str | None = None,
        label: str | None = None,
        *,
        duration: Duration | None = None,
        final: bool | None = None,
        censored: bool = True,
        starts_segment: bool = False,
    ) -> str:
        """Add a state.

        Parameters
        ----------
        name : str
            A unique name.
        emissions : array_like of shape (symbols,), mapping, Family or str, optional
            The symbol probabilities, `{symbol: probability}`, a one-state family such as `Gaussian(0, variances=1)`,
            or the name of an earlier state to tie to. Without emissions the state is silent.
        label : str, optional
            The label. The default is `name`.
        duration : Duration, optional
            The length distribution. The state expands to `name.1`, `name.2` and so on, and its transitions apply at
            the end of a segment.
        final : bool, optional
            In a model without `END`, whether a path may stop in this state. The default is True unless it is silent.
        censored : bool, default True
            In a model without `END`, whether the end of the input may truncate this state's `duration`. The last
            segment then scores the probability of at least its length. With False, it must be complete.
        starts_segment : bool, default False
            Whether entering the state begins a new segment even if the label does not change.

        Returns
        -------
        str
            `name`.

        Raises
        ------
        ValueError
            If `name` is in use, `emissions` is invalid, or an option does not apply to this state.
        TypeError
            If `name` or `duration` has the wrong type.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if name in self._states:
            raise ValueError(f"the model already has a state {name!r}: use a unique name")
        if duration is not None and not isinstance(duration, Duration):
            raise TypeError(f"the duration of {name!r} must be a kbest.Duration, not {duration!r}")
        if not censored and duration is None:
            raise ValueError(f"censored=False requires a duration, and state {name!r} has none")
        if emissions is None:
            if label is not None or duration is not None or starts_segment:
                raise ValueError(
                    f"{name!r} has no emissions, so it is silent and takes no label, duration or starts_segment"
                )
            self._states[name] = State(None, None, None, final)
            return name
        row = self._read_emissions(name, emissions)
        first = row if self._first_emissions is None else self._first_emissions
        if (isinstance(row, Family) or isinstance(first, Family)) and not are_compatible(row, first):
            raise ValueError(f"{name!r} must have the same family as the states before it, {COMPATIBILITY_MESSAGE}")
        self._first_emissions = first
        self._states[name] = State(row, name if label is None else label, duration, final, censored, starts_segment)
        if isinstance(emissions, str):
            self.tie_emissions(emissions, name)
        return name

    def add_transition(
        self,
        source: Name,
        target: Name,
        probability: float,
        *,
        tie: Hashable | None = None,
        frozen: bool = False,
    ) -> None:
        """Add a transition.

        Parameters
        ----------
        source, target : str, START or END
            The state names.
        probability : float
            The probability, or a non-negative weight for `build(normalise=True)`.
        tie : hashable, optional
            Transitions with the same key share one probability in training.
        frozen : bool, default False
            Whether training leaves the probability unchanged.

        Raises
        ------
        ValueError
            If the transition exists, `START` or `END` is misused, or `probability` is negative or not finite.
        """
        description = f"the transition {source!r} -> {target!r}"
        if source is self.END or target is self.START:
            raise ValueError(f"{description} is invalid: END cannot be a source, and START cannot be a target")
        if source is self.START and target is self.END:
            raise ValueError(f"{description} is invalid: a path must emit at least one observation")
        if not 0 <= as_number(probability, f"the probability of {description}") < math.inf:
            raise ValueError(f"the probability of {description} must be finite and at least 0, not {probability}")
        if target in self._exits.get(source, ()):
            raise ValueError(f"{description} was already added")
        self._exits.setdefault(source, {})[target] = _Exit(float(probability), tie, frozen)

    def tie_emissions(self, *states: str) -> None:
        """Make states share one emission distribution in training.

        Parameters
        ----------
        *states : str
            The names of emitting states.

        Raises
        ------
        TypeError
            If a name is not a string.
        """
        self._emissions.tied.append(_check_state_names(states))

    def tie_transitions(self, *states: Name) -> None:
        """Tie the outgoing transitions of states pairwise, in the order in which they were added.

        Parameters
        ----------
        *states : str
            The names of states with equally many outgoing transitions, or `START`.

        Raises
        ------
        TypeError
            If a name is not a string.
        """
        self._transitions.tied.append(_check_state_names(states))

    def tie_durations(self, *states: str) -> None:
        """Make states share one length distribution in training.

        Parameters
        ----------
        *states : str
            The names of states with equal durations.

        Raises
        ------
        TypeError
            If a name is not a string.
        """
        self._durations.tied.append(_check_state_names(states))

    def freeze_emissions(self, *states: str) -> None:
        """Exclude the emissions of states from training.

        Parameters
        ----------
        *states : str
            The names of emitting states.

        Raises
        ------
        TypeError
            If a name is not a string.
        """
        self._emissions.frozen.update(_check_state_names(states))

    def freeze_transitions(self, *states: Name) -> None:
        """Exclude the outgoing transitions of states from training.

        Parameters
        ----------
        *states : str
            State names, or `START`.

        Raises
        ------
        TypeError
            If a name is not a string.
        """
        self._transitions.frozen.update(_check_state_names(states))

    def freeze_durations(self, *states: str) -> None:
        """Exclude the length distributions of states from training.

        Parameters
        ----------
        *states : str
            The names of states with durations.

        Raises
        ------
        TypeError
            If a name is not a string.
        """
        self._durations.frozen.update(_check_state_names(states))

    def build(self, *, normalise: bool = False, blank_label: str | None = None) -> HMM:
        """Create the model. Without transitions from `START`, the start is uniform over the emitting states.

        Parameters
        ----------
        normalise : bool, default False
            Whether to rescale each distribution to sum to 1.
        blank_label : str, optional
            As for `HMM`.

        Returns
        -------
        HMM

        Raises
        ------
        ValueError
            If a state is undefined, a distribution does not sum to 1, or the ties are inconsistent.
        """
        self._check_definition()
        numbering = StateNumbering(self._has_end())
        constrained_sources = self._transitions.collect_names()
        for name, state in self._states.items():
            assert isinstance(name, str)
            if isinstance(state.emissions, np.ndarray):
                total = _get_normalizer(math.fsum(state.emissions), f"the emissions of {name!r}", normalise)
                state = state._replace(emissions=state.emissions / total)
            exits = self._exits.get(name, {})
            is_constrained = name in constrained_sources or any(
                outgoing.frozen or outgoing.tie is not None for outgoing in exits.values()
            )
            numbering.add_state(name, state, has_exits=bool(exits), has_constrained_exits=is_constrained)
        for source, exits in {self.START: self._create_uniform_start(), **self._exits}.items():
            total = math.fsum(outgoing.probability for outgoing in exits.values())
            total = _get_normalizer(total, f"the transitions out of {source!r}", normalise)
            for target, outgoing in exits.items():
                numbering.add_transition(source, target, outgoing.probability / total)
        return numbering.create_model(self.alphabet, self._create_tying(numbering), blank_label)

    def __getstate__(self) -> dict[str, Any]:
        """Return built-in containers, so that the pickle names no private class."""
        return {
            "alphabet": self.alphabet,
            "states": {name: tuple(state) for name, state in self._states.items()},
            "exits": [
                (source, target, *outgoing)
                for source, exits in self._exits.items()
                for target, outgoing in exits.items()
            ],
            "rules": [(rules.tied, rules.frozen) for rules in (self._emissions, self._transitions, self._durations)],
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "_states" in attributes:  # a pickle of 0.3
            vars(self).update(attributes)
            self._migrate_durations()
            return
        ModelBuilder.__init__(self, attributes["alphabet"])
        self._states = {name: State(*fields) for name, fields in attributes["states"].items()}
        emissions = (state.emissions for state in self._states.values() if state.emissions is not None)
        self._first_emissions = next(emissions, None)
        for source, target, *fields in attributes["exits"]:
            self._exits.setdefault(source, {})[target] = _Exit(*fields)
        self._emissions, self._transitions, self._durations = (
            _Rules(list(tied), set(frozen)) for tied, frozen in attributes["rules"]
        )

    def _migrate_durations(self) -> None:
        """0.3 stored a one-position duration in place of None, and never censored a duration of several states."""
        constrained = self._durations.collect_names()
        for name, state in self._states.items():
            assert state.duration is not None
            has_duration = bool(state.duration.steps) or name in constrained
            self._states[name] = state._replace(
                duration=state.duration if has_duration else None, censored=state.duration.size == 1
            )

    def _read_emissions(self, name: str, emissions: Any) -> Array | Family:
        if isinstance(emissions, str):
            row = self._states[emissions].emissions if emissions in self._states else None
            if row is None:
                raise ValueError(
                    f"{name!r} is tied to {emissions!r}, which is not an earlier emitting state: add it first"
                )
            return row
        if isinstance(emissions, Family):
            if len(emissions) != 1:
                raise ValueError(
                    f"the family of {name!r} has {len(emissions)} states, not 1: pass several features as [[a, b]]"
                )
            if type(emissions) is not Table:
                return emissions
            emissions = emissions.probabilities[0]
        if self.alphabet is None:
            raise ValueError(f"{name!r} emits symbols, so ModelBuilder requires an alphabet")
        if isinstance(emissions, Mapping):
            row = np.zeros(len(self._codes))
            for symbol, probability in emissions.items():
                if symbol not in self._codes:
                    raise ValueError(f"{name!r} emits {symbol!r}, which is not a symbol of the alphabet")
                row[self._codes[symbol]] = probability
        else:
            check_frame_order({f"the row of {name!r}": emissions}, [self.alphabet.symbols])
            row = np.array(as_array(emissions, f"the emissions of {name!r}"), dtype=np.float64)
        if row.shape != (len(self._codes),):
            raise ValueError(f"the emissions of {name!r} must have shape ({len(self._codes)},), not {row.shape}")
        is_valid = np.isfinite(row) & (row >= 0)
        if not is_valid.all():
            code = np.argmin(is_valid)
            symbol = self.alphabet.symbols[code]
            raise ValueError(
                f"{name!r} emits {symbol!r} with probability {row[code]}, which must be finite and at least 0"
            )
        return row

    def _has_end(self) -> bool:
        return any(self.END in exits for exits in self._exits.values())

    def _create_uniform_start(self) -> dict[Name, _Exit]:
        emitting = [name for name, state in self._states.items() if state.emissions is not None]
        return dict.fromkeys(emitting, _Exit(1 / len(emitting), None, False))

    def _check_definition(self) -> None:
        if all(state.emissions is None for state in self._states.values()):
            raise ValueError("the model has no emitting state: call add_state with emissions")
        for source, exits in self._exits.items():
            for target in exits:
                for name in (source, target):
                    if name not in self._states and not isinstance(name, Terminal):
                        raise ValueError(
                            f"the transition {source!r} -> {target!r} refers to the undefined state {name!r}"
                        )
        for name in self._emissions.collect_names():
            if name not in self._states or self._states[name].emissions is None:
                raise ValueError(f"cannot tie or freeze the emissions of {name!r}: it is not an emitting state")
        for name in self._transitions.collect_names():
            if name not in self._exits:
                raise ValueError(f"cannot tie or freeze the transitions out of {name!r}: there are none")
        for name in self._durations.collect_names():
            if name not in self._states or self._states[name].duration is None:
                raise ValueError(f"cannot tie or freeze the duration of {name!r}: it has none")
        has_end = self._has_end()
        for name, state in self._states.items():
            if name not in self._exits and (has_end or not state.is_final):
                raise ValueError(f"{name!r} has no outgoing transition: add one, to END if paths stop there")
            if state.duration is not None and name in self._exits.get(name, ()):
                raise ValueError(f"{name!r} has a duration, so it cannot also have a transition to itself")
            if has_end and state.final is not None:
                raise ValueError(f"{name!r} sets final=, which cannot be combined with transitions to END")

    def _create_tying(self, numbering: StateNumbering) -> Tying:
        def list_exits(name: Name) -> list[Transition]:
            return [numbering.get_edge(name, target) for target in self._exits[name]]

        edges_by_key: dict[Hashable, list[Transition]] = defaultdict(list)
        frozen = [edge for name in self._transitions.frozen for edge in list_exits(name)]
        frozen += [edge for name in self._durations.frozen for edge in numbering.length_parameters[name]]
        for source, exits in self._exits.items():
            for edge, outgoing in zip(list_exits(source), exits.values(), strict=True):
                if outgoing.tie is not None:
                    edges_by_key[outgoing.tie].append(edge)
                if outgoing.frozen:
                    frozen.append(edge)
        tied: list[Sequence[Transition]] = [*edges_by_key.values(), *numbering.loops]
        for names in self._transitions.tied:
            if len({len(self._exits[name]) for name in names}) > 1:
                raise ValueError(f"cannot tie the transitions of {names}: their transition counts differ")
            tied.extend(zip(*map(list_exits, names), strict=True))
        for names in self._durations.tied:
            if len({self._states[name].duration for name in names}) > 1:
                raise ValueError(f"the durations of {names} are tied but differ: make them equal")
            tied.extend(zip(*(numbering.length_parameters[name] for name in names), strict=True))
        tied_states = [[numbering.emitting_states[name][0] for name in names] for names in self._emissions.tied]
        return Tying(
            emissions=[*numbering.emitting_states.values(), *tied_states],
            transitions=tied,
            frozen_emissions=[state for name in self._emissions.frozen for state in numbering.emitting_states[name]],
            frozen_transitions=frozen,
            durations=numbering.parametric_durations,
        )


def _check_state_names(states: tuple[Name, ...]) -> tuple[Name, ...]:
    for name in states:
        if not isinstance(name, str | Terminal):
            raise TypeError(f"pass each state name as a separate argument, not {name!r:.60}")
    return states


def _get_normalizer(total: float, description: str, normalise: bool) -> float:
    """Return the divisor of a distribution. It is exactly 1 if `total` differs from 1 only by rounding error."""
    if total == 0 or (not normalise and abs(total - 1) > SUM_TOLERANCE):
        raise ValueError(
            f"{description} sum to {total:.9g}, not 1" + ("; pass normalise=True to rescale" if total else "")
        )
    return total if abs(total - 1) > 1e-12 else 1.0
