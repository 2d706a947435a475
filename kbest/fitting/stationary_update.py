"""The M step of a model that starts in its stationary distribution.

The objective is sum(first * log(stationary)) + sum(counts * log(transitions)), which has no closed-form maximum. Each
iteration adds the first term's gradient to the counts and re-estimates as usual, so ties and frozen values hold. A
fixed point is a stationary point of the objective, and a line search makes each iteration an ascent.
"""

from collections.abc import Callable

import numpy as np

from kbest._support.arrays import Floats
from kbest.definitions.stationary import solve_stationary
from kbest.definitions.transitions import convert_edges
from kbest.fitting.free_parameters import FreeParameters
from kbest.fitting.tables import Indices, TrainingCounts
from kbest.inference.expected_counts import split_boundaries

_MAX_ITERATIONS, _MAX_HALVINGS = 50, 20
_MIN_GAIN = 1e-8  # nats
_MIN_PROBABILITY = 1e-300


class StationaryStart:
    """Computes the start probabilities from a vector of `free` parameters, in which the start is frozen."""

    def __init__(self, free: FreeParameters, edges: tuple[Indices, Indices], state_count: int) -> None:
        self._free, self._edges, self._state_count = free, edges, state_count

    def compute_start(self, transitions: Floats) -> Floats:
        return self._solve_chain(transitions)[0]

    def maximize_vector(
        self, vector: Floats, counts: Floats, first_counts: Floats, reestimate: Callable[[Floats], Floats]
    ) -> Floats:
        """Return the vector that maximizes the objective, starting from `vector`.

        `counts` is by free parameter and includes the prior. `reestimate` is the usual M step for such counts.
        """

        def evaluate_vector(vector: Floats) -> tuple[float, Floats, Floats, Floats]:
            _, transitions, _ = split_boundaries(self._free.transitions.to_probabilities(vector), self._state_count)
            start, inverse = self._solve_chain(transitions)
            start = np.maximum(start, _MIN_PROBABILITY)
            objective = first_counts @ np.log(start) + counts @ np.log(np.maximum(vector, _MIN_PROBABILITY))
            return float(objective), transitions, start, inverse

        objective, *chain = evaluate_vector(vector)
        for _ in range(_MAX_ITERATIONS):
            candidate = reestimate(self._add_gradient(vector, counts, first_counts, *chain))
            for _ in range(_MAX_HALVINGS):
                candidate_objective, *chain = evaluate_vector(candidate)
                if candidate_objective >= objective - _MIN_GAIN:
                    break
                candidate = (candidate + vector) / 2
            else:
                break
            vector, gain, objective = candidate, candidate_objective - objective, candidate_objective
            if gain < _MIN_GAIN:
                break
        return vector

    def _add_gradient(
        self, vector: Floats, counts: Floats, first_counts: Floats, transitions: Floats, start: Floats, inverse: Floats
    ) -> Floats:
        """Return `counts` plus the gradient of the start's term with respect to each parameter's log."""
        sources, targets = self._edges
        potentials = np.append(inverse[:-1] @ (first_counts / start), 0)
        zeros = np.zeros(self._state_count)
        by_edge = start[sources] * transitions * potentials[targets]
        gradient = self._free.aggregate_counts(
            TrainingCounts(np.concatenate([zeros, by_edge, zeros]), (np.zeros(self._free.table_shape),))
        )
        # A multiple of a distribution's own probabilities does not move a fixed point. The first one centres the
        # gradient, and the second keeps at least half of each count.
        gradient -= vector * self._free.sum_distributions(gradient)
        deficits = np.divide(-gradient - counts / 2, vector, out=np.zeros_like(vector), where=vector > 0)
        return np.maximum(counts + gradient + 2 * vector * self._free.max_distributions(np.maximum(deficits, 0)), 0)

    def _solve_chain(self, transitions: Floats) -> tuple[Floats, Floats]:
        # The floor keeps the distribution unique if a transition's estimate is 0.
        floored = np.maximum(transitions, _MIN_PROBABILITY**0.5)
        return solve_stationary(convert_edges("dense", *self._edges, floored, self._state_count))
