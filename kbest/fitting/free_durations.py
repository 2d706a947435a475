"""The M step of parametric durations, whose few parameters determine all the hazards of their states."""

import itertools
import operator
from collections import defaultdict

import numpy as np

from kbest._support.arrays import Floats
from kbest.definitions.durations import Duration, create_parametric_duration, expand_family, get_parameters
from kbest.definitions.length_families import LENGTH_FAMILIES
from kbest.definitions.tying import Transition, Tying
from kbest.fitting.optimisers import Point, iter_lbfgs_points
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.tables import Indices, TransitionIndex

_MAX_STEPS = 50
_DIFFERENCE_STEP = 1e-5  # of the central differences, in a log parameter
_LOG_PARAMETER_RANGE = -12.0, 20.0
_MIN_CURVATURE = 1e-12
_MIN_START_DISTANCE = 0.3  # from a parameter's lower bound


class FreeDurations:
    """The trainable parametric durations of a model. Durations whose hazards are tied form a group.

    `remaining_tying` is the model's tying with their hazards frozen, for the other parameters.
    """

    def __init__(self, model: TrainableModel, tying: Tying, anchor: float, is_frozen: bool) -> None:
        self._initial, self._anchor = tying.durations, anchor
        index, frozen = TransitionIndex(*model.edges, model.n_states), set(tying.frozen_transitions)
        representatives = {edge: group[0] for group in tying.transitions for edge in group}
        hazards: list[Transition] = []
        members: dict[Transition, list[int]] = defaultdict(list)
        frozen_groups = set()
        self._edge_indices: list[Indices] = []
        for member, (states, duration) in enumerate(tying.durations):
            edges = [(states[source], states[target]) for source, target, _ in duration.steps]
            indices = index.find_indices(*np.array(edges).T)
            if indices.min() < 0:
                source, target = (model.states[state] for state in edges[indices.argmin()])
                raise ValueError(f"tying.durations needs the transition {source!r} -> {target!r}, which is 0")
            key = representatives.get(edges[-1], edges[-1])
            members[key].append(member)
            if is_frozen or not frozen.isdisjoint(edges):
                frozen_groups.add(key)
            self._edge_indices.append(indices)
            hazards += edges
        self.groups = [group for key, group in members.items() if key not in frozen_groups]
        self.remaining_tying = Tying(tying.emissions, tying.transitions, tying.frozen_emissions, [*frozen, *hazards])

    def count_parameters(self) -> int:
        return sum(len(get_parameters(self._initial[group[0]][1])) for group in self.groups)

    def reestimate_durations(self, tying: Tying, edge_counts: Floats) -> Tying:
        """Return `tying` with the durations that maximize the likelihood of `edge_counts`."""
        durations = list(tying.durations)
        for group in self.groups:
            counts = np.sum([edge_counts[self._edge_indices[member]] for member in group], axis=0)
            if not counts.any():
                continue
            if self._anchor:
                counts += self._anchor * _compute_segment_counts(self._initial[group[0]][1])
            duration = _maximize_likelihood(durations[group[0]][1], counts)
            for member in group:
                durations[member] = durations[member][0], duration
        return tying.with_durations(durations)

    def set_hazards(self, tying: Tying, transitions: Floats) -> None:
        """Write the hazards of the durations in `tying` to the edge probabilities `transitions`."""
        for member in itertools.chain(*self.groups):
            transitions[self._edge_indices[member]] = _get_step_probabilities(tying.durations[member][1])


def _get_step_probabilities(duration: Duration) -> Floats:
    return np.array([probability for _, _, probability in duration.steps])


def _compute_segment_counts(duration: Duration) -> Floats:
    """Return the expected count of each of `duration.steps` in one complete segment."""
    advances_and_exits = _get_step_probabilities(duration).reshape(2, -1)
    return (advances_and_exits * np.cumprod(np.append(1, advances_and_exits[0, :-1]))).ravel()


def _maximize_likelihood(duration: Duration, counts: Floats) -> Duration:
    """Maximize the sum of `counts` times the log probabilities of the steps.

    A censored segment has counted its advances but no exit, so it contributes its survival probability.
    """
    family = str(duration.family)
    bounds = np.array(list(LENGTH_FAMILIES[family].lower_bounds.values()))

    def to_parameters(log_parameters: Floats) -> tuple[float, ...]:
        return tuple((bounds + np.exp(log_parameters.clip(*_LOG_PARAMETER_RANGE))).tolist())

    def compute_scores(log_parameters: Floats) -> Floats:
        return expand_family(family, to_parameters(log_parameters), duration.size).scores[:-1]

    def evaluate_point(log_parameters: Floats) -> Point:
        steps = _DIFFERENCE_STEP * np.eye(len(bounds))
        differences = [compute_scores(log_parameters + step) - compute_scores(log_parameters - step) for step in steps]
        jacobian = np.array(differences) / (2 * _DIFFERENCE_STEP)
        objective = float(counts @ compute_scores(log_parameters))
        return Point(log_parameters, objective, jacobian @ counts, jacobian**2 @ counts + _MIN_CURVATURE, objective)

    def ascend_from(parameters: Floats) -> Point:
        start = evaluate_point(np.log(parameters - bounds))
        return [start, *itertools.islice(iter_lbfgs_points(evaluate_point, start), _MAX_STEPS)][-1]

    # From a poor start, the search can end on the plateau where the gamma's shape is near 0. The moments avoid that.
    moments = np.maximum(_compute_moments(counts)[: len(bounds)], bounds + _MIN_START_DISTANCE)
    current = np.array(list(get_parameters(duration).values()))
    best = max(ascend_from(current), ascend_from(moments), key=operator.attrgetter("objective"))
    return create_parametric_duration(family, to_parameters(best.parameters), duration.size)


def _compute_moments(counts: Floats) -> Floats:
    """Return the mean and the standard deviation of the observed lengths, censored or not."""
    advances, exits = counts.reshape(2, -1)
    frequencies = np.concatenate([exits[:1], np.maximum(-np.diff(advances), 0), advances[-1:]])
    lengths = np.arange(1, len(frequencies) + 1)
    mean = np.average(lengths, weights=frequencies)
    return np.array([mean, np.sqrt(np.average((lengths - mean) ** 2, weights=frequencies))])
