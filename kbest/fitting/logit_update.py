"""The M step of transitions that depend on covariates: one Newton step of a weighted multinomial regression."""

import copy
from collections.abc import Sequence

import numpy as np

from kbest._engine.trellis.logit_steps import compute_log_normalizer
from kbest._support.arrays import Floats, make_read_only
from kbest.emissions.transition_logit import LogitCounts, TransitionLogit
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.training_set import TrainingSet

_RIDGE = 1e-9  # relative to the Hessian's diagonal; it makes the step finite for collinear covariates
_MAX_HALVINGS = 40
_MAX_INTERCEPT_RANGE = 600  # in nats, so that no probability at the centres underflows, even for separable data


def center_covariates(inputs: TrainingSet) -> tuple[TrainableModel, bool]:
    """Return the model of `inputs`, centred on the covariates' means if its coefficients are all 0.

    Also return whether those means are of clipped values. At a centre far from the data, probabilities would underflow.
    """
    logit = inputs.model.transition_logit
    if logit is None or logit.coefficients.any():
        return inputs.model, False
    total, weight, origin, is_clipped = 0.0, 0.0, None, False
    for batch in inputs:
        is_clipped |= (clipped := batch.clip_covariates()) is not batch
        for values, input_weight in zip(clipped.covariates or (), batch.weights, strict=True):
            origin = values[0] if origin is None else origin  # so that a constant column's mean is exact
            total, weight = total + input_weight * (values - origin).sum(axis=0), weight + input_weight * len(values)
    centers = np.add(origin, total / weight)  # type: ignore[arg-type]
    return copy.replace(inputs.model, covariate_centers=centers), is_clipped


def reestimate_logit(
    logit: TransitionLogit, parts: Sequence[LogitCounts], prior: Floats, trains_coefficients: bool
) -> tuple[Floats, Floats]:
    """Return each edge's share of its source's transitions at the centres, and the (m, m, c) coefficients.

    The expected log-likelihood does not decrease. `prior` has a count per edge, which is observed at the centres.
    """
    sources, targets = logit.edges
    m, _, covariate_count = logit.coefficients.shape
    prior_counts = LogitCounts(
        np.vstack([prior, np.zeros((covariate_count, len(prior)))]),
        np.zeros((1, covariate_count)),
        np.bincount(sources, prior, m)[None],
    )
    parts = [*parts, prior_counts] if prior.any() else parts
    moments, parameters = sum(part.moments for part in parts), logit.parameters.copy()
    shares, coefficients = np.ones(len(sources)), logit.coefficients.copy()
    for state in range(m):
        edges = np.flatnonzero(sources == state)
        if len(edges) < 2:
            continue
        is_free = np.zeros((1 + covariate_count, len(edges)), bool)
        is_free[: None if trains_coefficients else 1] = True
        is_free[:, (targets[edges] == state).argmax()] = False  # the reference: the self-transition, if there is one
        samples = [(part.covariates, np.ascontiguousarray(part.occupancies[:, state])) for part in parts]
        updated = _take_newton_step(parameters[:, edges], moments[:, edges], samples, is_free.ravel())  # type: ignore[index]
        odds = np.exp(updated[0] - updated[0].max())
        shares[edges], coefficients[state, targets[edges]] = odds / odds.sum(), updated[1:].T
    return shares, make_read_only(coefficients)


def _take_newton_step(
    parameters: Floats, moments: Floats, samples: list[tuple[Floats, Floats]], is_free: np.ndarray
) -> Floats:
    """Improve the (1 + c, d) `parameters` of one state. `samples` holds pairs of covariates and their weights."""
    terms = [compute_log_normalizer(parameters, *sample, True) for sample in samples]
    normalizer, expected_moments, hessian = map(sum, zip(*terms, strict=True))
    gradient, hessian = (moments.ravel() - expected_moments)[is_free], hessian[is_free][:, is_free]  # type: ignore[index]
    scale = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), np.inf))
    system = hessian / scale / scale[:, None]
    system.flat[:: len(scale) + 1] = 1 + _RIDGE
    step = np.zeros(parameters.shape)
    step.ravel()[is_free] = np.linalg.solve(system, gradient / scale) / scale
    for _ in range(_MAX_HALVINGS if step.any() else 0):
        candidate = parameters + step
        if np.ptp(candidate[0]) <= max(_MAX_INTERCEPT_RANGE, np.ptp(parameters[0])):
            increase = sum(compute_log_normalizer(candidate, *sample, False)[0] for sample in samples) - normalizer
            if np.vdot(moments, step) - increase >= -1e-13 * abs(normalizer):  # the margin is for rounding
                return candidate
        step /= 2
    return parameters
