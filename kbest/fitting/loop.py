"""The expectation-maximization loop and its convergence test, for any type of model."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kbest._support.checks import as_integer, as_number


class Step[Trained](NamedTuple):
    """One iteration: the scores before it, without and with the prior, and the model after it."""

    log_likelihood: float
    objective: float
    model: Trained
    is_last: bool = False


class TrainingRun[Trained](NamedTuple):
    """The last model, the log-likelihood before each step, and the last objective."""

    model: Trained
    history: list[float]
    converged: bool
    objective: float


def iter_em_steps[Trained, Statistics](
    model: Trained,
    e_step: Callable[[Trained], tuple[Statistics, float]],
    m_step: Callable[[Trained, Statistics], Trained],
    compute_log_prior: Callable[[Trained], float] = lambda model: 0.0,
) -> Iterator[Step[Trained]]:
    """Yield steps indefinitely. `e_step` returns a model's counts and log-likelihood, and `m_step` the next model."""
    while True:
        counts, log_likelihood = e_step(model)
        objective = log_likelihood + compute_log_prior(model)
        model = m_step(model, counts)
        yield Step(log_likelihood, objective, model)


def run_until_converged[Trained](
    steps: Iterator[Step[Trained]],
    max_iterations: int,
    tolerance: float,
    callback: Callable[[int, Trained, float], object] | None = None,
    weight_scale: float = 1.0,
) -> TrainingRun[Trained]:
    """Consume `steps` until one changes the objective by less than `tolerance`, or `callback` returns true.

    The log-likelihoods in the history, which `callback` also receives, are multiplied by `weight_scale`.
    """
    as_integer(max_iterations, "max_iterations", 1)
    if math.isnan(as_number(tolerance, "tolerance")):
        raise ValueError("tolerance is NaN: pass a number of nats, or 0 to run every iteration")
    history: list[float] = []
    objective, converged = -math.inf, False
    for _, step in zip(range(max_iterations), steps, strict=False):
        history.append(weight_scale * step.log_likelihood)
        converged = abs(step.objective - objective) < tolerance or step.is_last
        objective = step.objective
        if (callback is not None and callback(len(history), step.model, history[-1])) or converged:
            break
    return TrainingRun(step.model, history, converged, objective)
