"""Length distributions, and their expansion into states and edges."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest._support.checks import as_integer, as_number, check_ordered
from kbest._support.limits import MAX_STATES, require_memory
from kbest.definitions.length_families import LENGTH_FAMILIES

MAX_DURATION = 1_000_000
"""The maximum number of states that one duration expands to."""
MAX_PARAMETER = 1e9
"""The maximum mean and standard deviation of a parametric duration."""

_SUM_TOLERANCE = 1e-6
_BYTES_PER_LENGTH = 300  # at the peak of construction
_MIN_LOG_HAZARD = -690.0  # in a parametric duration: a transition that underflowed to 0 could not be trained


class LengthGraph(NamedTuple):
    """`size` states that count a segment's positions. An edge whose target is `size` ends the segment."""

    size: int
    entry_score: float
    sources: Array
    targets: Array
    scores: Array


def expand_length_scores(log_scores: Array) -> LengthGraph:
    """Expand `log_scores[d - 1]`, the log score of each length d, into states. At least one score must be finite.

    State d - 1 is the segment's position d, and exits with the hazard of length d. So each length has one path, whose
    score with `entry_score` is `log_scores[d - 1]`. A path that stops in state d - 1 instead has the censored score:
    the log of the sum over all lengths of at least d.
    """
    exiting = np.flatnonzero(log_scores > -np.inf)
    size = int(exiting[-1]) + 1
    log_survival = np.logaddexp.accumulate(log_scores[size - 1 :: -1])[::-1]
    advancing = np.arange(size - 1)
    return LengthGraph(
        size,
        float(log_survival[0]),
        np.concatenate([advancing, exiting]),
        np.concatenate([advancing + 1, np.full(len(exiting), size)]),
        np.concatenate([np.diff(log_survival), log_scores[exiting] - log_survival[exiting]]),
    )


@export_from("kbest")
class Duration(NamedTuple):
    """The distribution of a state's segment lengths. Create one with a class method.

    Attributes
    ----------
    size : int
        The number of emitting states that it expands to. A segment starts in the first.
    steps : tuple of (int, int, float)
        The source, target and probability of each internal transition. The target `size` ends the segment before the
        last state. In training, all self-transitions share one probability.
    leave : float
        The probability of ending the segment from the last state.
    family : {"gamma", "poisson"} or None
        The parametric family. Training then updates only `mean` and `std`.
    mean, std : float or None
        The parameters of the family.

    Examples
    --------
    >>> kbest.Duration.at_least(2, stay=0.75)
    Duration(size=2, steps=((0, 1, 1.0), (1, 1, 0.75)), leave=0.25)
    """

    size: int
    steps: tuple[tuple[int, int, float], ...]
    leave: float
    family: str | None = None
    mean: float | None = None
    std: float | None = None

    def __repr__(self) -> str:
        if self.family is None:
            return f"Duration(size={self.size}, steps={self.steps}, leave={self.leave})"
        arguments = ", ".join(f"{name}={value}" for name, value in get_parameters(self).items())
        return f"Duration.from_{self.family}({arguments}, max_length={self.size})"

    @classmethod
    def at_least(cls, length: int, stay: float) -> Duration:
        """Create a shifted geometric distribution. Each segmentation is one path.

        Parameters
        ----------
        length : int
            The minimum length, from 1 to 1,000,000.
        stay : float
            The probability of each further position, in [0, 1).

        Returns
        -------
        Duration

        Raises
        ------
        ValueError
            If `length` or `stay` is out of range.
        """
        return cls.explicit({length: 1.0}, tail=_as_loop_probability(stay, "stay"))

    @classmethod
    def chain(cls, states: int, stay: float) -> Duration:
        """Create a negative binomial distribution, as a chain of states with self-transitions.

        A segmentation has many paths, so decode with `distinct="labelling"` or `annotate`.

        Parameters
        ----------
        states : int
            The number of states, from 1 to 1,000,000.
        stay : float
            The probability of each self-transition, in [0, 1).

        Returns
        -------
        Duration

        Raises
        ------
        ValueError
            If `states` or `stay` is out of range.
        """
        states, stay = as_integer(states, "states", 1, MAX_DURATION), _as_loop_probability(stay, "stay")
        loops = [(state, state, stay) for state in range(states)]
        advances = [(state, state + 1, 1 - stay) for state in range(states - 1)]
        return cls(states, (*loops, *advances), 1 - stay)

    @classmethod
    def explicit(cls, probabilities: Mapping[int, float] | Sequence[float] | Array, tail: float = 0.0) -> Duration:
        """Create an arbitrary distribution. Each segmentation is one path.

        Parameters
        ----------
        probabilities : mapping or sequence of float
            `{length: probability}`, or the probabilities of the lengths 1, 2, and so on.
        tail : float, default 0.0
            The ratio of a geometric tail, in [0, 1). The probability of the maximum length is distributed over that
            length and all greater ones.

        Returns
        -------
        Duration

        Raises
        ------
        ValueError
            If `probabilities` does not sum to 1, a length is not from 1 to 1,000,000, or `tail` is out of range.
        """
        distribution, tail = _read_length_distribution(probabilities), _as_loop_probability(tail, "tail")
        log_scores = np.full(max(distribution), -np.inf)
        log_scores[[length - 1 for length in distribution]] = list(map(math.log, distribution.values()))
        size, _, sources, targets, scores = expand_length_scores(log_scores)
        *steps, _ = zip(sources.tolist(), targets.tolist(), map(math.exp, scores.tolist()), strict=True)
        if tail:
            steps.append((size - 1, size - 1, tail))
        return cls(size, tuple(steps), 1 - tail)

    @classmethod
    def from_gamma(cls, mean: float, std: float, max_length: int) -> Duration:
        """Create a discretized gamma distribution, which has two trainable parameters. Each segmentation is one path.

        Parameters
        ----------
        mean, std : float
            The mean and the standard deviation of the continuous distribution, both above 0.01. The probability of a
            length is proportional to its density.
        max_length : int
            The maximum length, from 2 to 1,000,000. Time is proportional to it.

        Returns
        -------
        Duration

        Raises
        ------
        ValueError
            If an argument is out of range.

        Examples
        --------
        >>> kbest.Duration.from_gamma(20, 5, max_length=100)
        Duration.from_gamma(mean=20.0, std=5.0, max_length=100)
        """
        return create_parametric_duration("gamma", (mean, std), max_length)

    @classmethod
    def from_poisson(cls, mean: float, max_length: int) -> Duration:
        """Create a shifted Poisson distribution, which has one trainable parameter. Each segmentation is one path.

        Parameters
        ----------
        mean : float
            The mean length before truncation, above 1. The length is 1 plus a Poisson count with the rate `mean` - 1.
        max_length : int
            The maximum length, from 2 to 1,000,000. Time is proportional to it.

        Returns
        -------
        Duration

        Raises
        ------
        ValueError
            If an argument is out of range.
        """
        return create_parametric_duration("poisson", (mean,), max_length)


type Durations = Array | tuple[Duration | None, ...]
"""Those of a `Chain`: (m, max_length) log scores, or an item for each state."""


def check_length_count(length_count: int) -> None:
    """Reject a chain whose states' maximum lengths sum to more than the limit, or than fits in memory."""
    if length_count > MAX_STATES:
        raise ValueError(f"the states' maximum lengths must sum to at most {MAX_STATES:,}, not {length_count:,}")
    require_memory(_BYTES_PER_LENGTH * length_count, "use a smaller maximum length")


def create_parametric_duration(family: str, values: Sequence[float], max_length: int) -> Duration:
    """Return the duration whose parameters are `values`, in the order of the family's `lower_bounds`."""
    max_length, parameters = as_integer(max_length, "max_length", 2, MAX_DURATION), {}
    for (name, bound), value in zip(LENGTH_FAMILIES[family].lower_bounds.items(), values, strict=True):
        parameters[name] = as_number(value, name)
        if not bound < parameters[name] <= MAX_PARAMETER:
            raise ValueError(f"{name} must be above {bound:g} and at most {MAX_PARAMETER:g}, not {value}")
    graph = expand_family(family, tuple(parameters.values()), max_length)
    probabilities = np.exp(np.maximum(graph.scores, _MIN_LOG_HAZARD))
    *steps, _ = zip(graph.sources.tolist(), graph.targets.tolist(), probabilities.tolist(), strict=True)
    return Duration(max_length, tuple(steps), 1.0, family, **parameters)


def get_parameters(duration: Duration) -> dict[str, float]:
    """Return the parameters of a parametric duration, by name."""
    return {name: getattr(duration, name) for name in LENGTH_FAMILIES[str(duration.family)].lower_bounds}


def expand_family(family: str, parameters: tuple[float, ...], max_length: int) -> LengthGraph:
    return expand_length_scores(LENGTH_FAMILIES[family].compute_log_probabilities(parameters, max_length))


def expand_duration(duration: Duration, name: str) -> LengthGraph:
    """Return the graph of a duration that has one path per length. Only a segment's first position is in state 0."""
    if duration.family is not None:
        return expand_family(duration.family, tuple(get_parameters(duration).values()), duration.size)
    size, last = duration.size, duration.size - 1
    advances, hazards, tail = np.zeros(size), np.zeros(size), 0.0
    for source, target, probability in duration.steps:
        if not 0 <= source <= last or target not in ((last,) if source == last else (source + 1, size)):
            raise ValueError(
                f"{name} has several paths for one length, as Duration.chain does: "
                "use Duration.from_gamma or Duration.explicit"
            )
        if source == last:
            tail = probability
        else:
            (hazards if target == size else advances)[source] = probability
    if not tail or size > 1:
        hazards[last] = 1
    else:  # a loop on state 0 would look like the start of a segment
        advances, hazards = np.array([tail, 0]), np.array([1 - tail, 1])
    with np.errstate(divide="ignore"):
        graph = expand_length_scores(np.append(0, np.cumsum(np.log(advances[:-1]))) + np.log(hazards))
    if not tail:
        return graph
    return graph._replace(
        sources=np.append(graph.sources, graph.size - 1),
        targets=np.append(graph.targets, graph.size - 1),
        scores=np.append(graph.scores[:-1], [math.log1p(-tail), math.log(tail)]),
    )


def _as_loop_probability(probability: float, name: str) -> float:
    if not 0 <= as_number(probability, name) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {probability}")
    return float(probability)


def _read_length_distribution(probabilities: Any) -> dict[int, float]:
    """Return the non-zero probabilities by length."""
    # A pandas Series, as from `value_counts`, is read by its index unless that is the default range.
    if isinstance(probabilities, Mapping) or (
        hasattr(probabilities, "keys") and list(probabilities.keys()) != list(range(len(probabilities)))
    ):
        pairs = probabilities.items()
    else:
        check_ordered(probabilities, "a distribution of lengths")
        pairs = enumerate(probabilities, 1)
    distribution = {}
    for length, probability in pairs:
        if not 0 <= probability <= 1:
            raise ValueError(f"the probability of length {length} must be from 0 to 1, not {probability}")
        if probability:
            distribution[as_integer(length, "a length", 1, MAX_DURATION)] = float(probability)
    total = math.fsum(distribution.values())
    if abs(total - 1) > _SUM_TOLERANCE:
        raise ValueError(f"the probabilities of the lengths sum to {total:.9g}, not 1")
    return distribution
