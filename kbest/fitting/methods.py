"""The training methods. Each is an iterator of steps from a starting estimate."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from kbest._support.arrays import Floats
from kbest.errors import InvalidInputError, NoPathError
from kbest.fitting.batches import TrainingBatch
from kbest.fitting.loop import Step, iter_em_steps
from kbest.fitting.optimisers import Adam, Point, iter_lbfgs_points
from kbest.fitting.parameterization import Estimate, Parameterization
from kbest.fitting.single_group import SingleGroupCounter
from kbest.fitting.tables import TrainingCounts, sum_counts
from kbest.fitting.training_set import TrainingSet

_MIN_CURVATURE = 1e-2  # in units of the mean weight


def iter_reestimation_steps(
    parameterization: Parameterization, inputs: TrainingSet, is_viterbi: bool, start: Estimate
) -> Iterator[Step[Estimate]]:
    """Run Baum-Welch or Viterbi training."""
    count_batch = TrainingBatch.compute_viterbi_counts if is_viterbi else TrainingBatch.compute_expected_counts
    counter = None if is_viterbi else SingleGroupCounter.create(parameterization.model, inputs)

    def run_e_step(estimate: Estimate) -> tuple[TrainingCounts, float]:
        if counter is not None:
            transitions, family = parameterization.compute_transitions(estimate), parameterization.get_family(estimate)
            if result := counter.compute_counts(transitions, family):
                return result
        return count_batches(estimate, inputs)

    def count_batches(estimate: Estimate, batches: Iterable[TrainingBatch]) -> tuple[TrainingCounts, float]:
        model = parameterization.get_model(estimate)
        counts, log_likelihood = sum_counts(count_batch(batch, model) for batch in batches)
        return parameterization.restore_edges(counts, model), log_likelihood

    def run_m_step(estimate: Estimate, counts: TrainingCounts) -> Estimate:
        if estimate is not start:
            return parameterization.reestimate_parameters(estimate, counts, estimate.vector)
        # An unvisited state has the caller's probabilities, even after a restart.
        reestimate = partial(parameterization.reestimate_parameters, start, fallback=parameterization.free.initial)
        if not parameterization.has_extreme_covariate:
            return reestimate(counts)
        # An extreme value holds the coefficients near 0, where EM gains too little to go on. A first step that clips
        # it avoids that plateau.
        clipped_counts, _ = count_batches(start, map(TrainingBatch.clip_covariates, inputs))
        return max(reestimate(counts), reestimate(clipped_counts), key=compute_objective)

    def compute_objective(estimate: Estimate) -> float:
        try:
            return count_batches(estimate, inputs)[1] + parameterization.compute_log_prior(estimate.vector)
        except NoPathError, InvalidInputError:  # the extreme value leaves no path, or none with a precise score
            return -math.inf

    return iter_em_steps(start, run_e_step, run_m_step, lambda point: parameterization.compute_log_prior(point.vector))


def iter_lbfgs_steps(
    parameterization: Parameterization, inputs: TrainingSet, start: Estimate
) -> Iterator[Step[Estimate]]:
    """Maximize the conditional likelihood by L-BFGS."""
    objective = _ConditionalObjective(parameterization)
    evaluate = partial(objective.evaluate_point, inputs, 1.0)
    point = evaluate(objective.to_log_ratios(start.vector))
    for next_point in iter_lbfgs_points(evaluate, point):
        yield Step(point.log_likelihood, point.objective, objective.create_estimate(next_point.parameters))
        point = next_point
    yield Step(point.log_likelihood, point.objective, objective.create_estimate(point.parameters), is_last=True)


def iter_adam_steps(
    parameterization: Parameterization,
    inputs: TrainingSet,
    batch_size: int,
    learning_rate: float,
    epoch_count: int,
    rng: np.random.Generator,
    start: Estimate,
) -> Iterator[Step[Estimate]]:
    """Maximize the conditional likelihood by Adam. A step is an epoch; each mini-batch is scored before its update."""
    objective = _ConditionalObjective(parameterization)
    log_ratios = objective.to_log_ratios(start.vector)
    batch_count = sum(-(-len(batch) // batch_size) for batch in inputs)
    adam = Adam(len(log_ratios), learning_rate, epoch_count * batch_count)
    while True:
        log_likelihood = log_posterior = 0.0
        for batch in _iter_mini_batches(inputs, batch_size, rng):
            point = objective.evaluate_point(batch, 1 / batch_count, log_ratios)
            log_ratios = log_ratios + adam.compute_step(point.gradient)
            log_likelihood += point.log_likelihood
            log_posterior += point.objective
        yield Step(log_likelihood, log_posterior, objective.create_estimate(log_ratios))


def _iter_mini_batches(inputs: TrainingSet, size: int, rng: np.random.Generator) -> Iterator[TrainingBatch]:
    """Yield one epoch, shuffled among the inputs that are in memory together."""
    for batch in inputs:
        yield from map(batch.select_inputs, np.array_split(rng.permutation(len(batch)), -(-len(batch) // size)))


class _ConditionalObjective:
    """log P(labellings | inputs), as a function of the log ratio of each free parameter to its initial value.

    The gradient is the expected counts with the labellings minus those without them.
    """

    def __init__(self, parameterization: Parameterization) -> None:
        self._parameterization, self._free = parameterization, parameterization.free
        self._visited = np.zeros(len(self._free.initial), dtype=bool)

    def to_log_ratios(self, vector: Floats) -> Floats:
        return np.log(np.divide(vector, self._free.initial, out=np.ones_like(vector), where=vector > 0))

    def create_estimate(self, log_ratios: Floats) -> Estimate:
        return Estimate(np.where(self._visited, self._free.compute_softmax(log_ratios), self._free.initial))

    def evaluate_point(self, inputs: TrainingSet | TrainingBatch, prior_fraction: float, log_ratios: Floats) -> Point:
        parameterization, free = self._parameterization, self._free
        vector = free.compute_softmax(log_ratios)
        model = parameterization.get_model(Estimate(vector))
        labelled, log_joint = inputs.compute_expected_counts(model)
        unlabelled, log_marginal = inputs.drop_labellings().compute_expected_counts(model)
        observed, expected = (
            free.aggregate_counts(parameterization.restore_edges(counts, model)) for counts in (labelled, unlabelled)
        )
        self._visited |= free.sum_distributions(expected) > 0
        prior = 0.0 if parameterization.prior is None else prior_fraction * parameterization.prior * self._visited
        residual = observed - expected + prior
        return Point(
            log_ratios,
            objective=log_joint - log_marginal + prior_fraction * parameterization.compute_log_prior(vector),
            gradient=residual - vector * free.sum_distributions(residual),
            curvature=(observed + expected) / 2 + prior + _MIN_CURVATURE,
            log_likelihood=log_joint - log_marginal,
        )
