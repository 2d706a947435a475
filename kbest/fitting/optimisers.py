"""Gradient ascent on parameter vectors, for conditional training."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kbest._support.arrays import Floats

_HISTORY_SIZE = 20
_MAX_STEP = 2.0  # in a log probability, in one step
_MAX_BACKTRACKS = 12
_ARMIJO_CONSTANT = 1e-4


class Point(NamedTuple):
    """An objective evaluated at one parameter vector."""

    parameters: Floats
    objective: float
    gradient: Floats
    curvature: Floats
    """A positive estimate of the diagonal of the negative Hessian, up to a common factor."""
    log_likelihood: float
    """The objective without its prior."""


def iter_lbfgs_points(evaluate: Callable[[Floats], Point], point: Point) -> Iterator[Point]:
    """Yield points with increasing objectives until the line search fails.

    Limited-memory BFGS (Liu and Nocedal 1989) with `Point.curvature` as the initial Hessian and a backtracking
    line search. Most steps cost one evaluation.
    """
    history: deque[tuple[Floats, Floats]] = deque(maxlen=_HISTORY_SIZE)
    while point.gradient.any():
        next_point = _search_line(evaluate, point, _compute_direction(point, history))
        if next_point is None:
            if not history:
                return
            history.clear()
            continue
        step, gradient_change = next_point.parameters - point.parameters, point.gradient - next_point.gradient
        if step @ gradient_change > 1e-10 * np.linalg.norm(step) * np.linalg.norm(gradient_change):
            history.append((step, gradient_change))
        point = next_point
        yield point


def _compute_direction(point: Point, history: deque[tuple[Floats, Floats]]) -> Floats:
    direction = point.gradient.copy()
    alphas = []
    for step, gradient_change in reversed(history):
        alphas.append(step @ direction / (step @ gradient_change))
        direction -= alphas[-1] * gradient_change
    direction /= point.curvature
    if history:
        step, gradient_change = history[-1]
        direction *= step @ gradient_change / (gradient_change @ (gradient_change / point.curvature))
    for (step, gradient_change), alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - gradient_change @ direction / (step @ gradient_change)) * step
    return direction


def _search_line(evaluate: Callable[[Floats], Point], point: Point, direction: Floats) -> Point | None:
    slope = float(point.gradient @ direction)
    if not slope > 1e-13 * max(1.0, abs(point.objective)):
        return None
    step_size = min(1.0, _MAX_STEP / np.abs(direction).max())
    for _ in range(_MAX_BACKTRACKS):
        trial = evaluate(point.parameters + step_size * direction)
        gain = trial.objective - point.objective
        if gain >= _ARMIJO_CONSTANT * step_size * slope:
            return trial
        # Backtrack to the maximum of the quadratic interpolant.
        step_size *= max(0.1, 0.5 * slope * step_size / (slope * step_size - gain))
    return None


class Adam:
    """Stochastic gradient ascent (Kingma and Ba 2015), with a learning rate that decays to zero over `step_count`."""

    _BETA_1 = 0.9
    _BETA_2 = 0.999

    def __init__(self, size: int, learning_rate: float, step_count: int) -> None:
        self._learning_rate, self._step_count, self._step_index = learning_rate, step_count, 0
        self._first_moment, self._second_moment = np.zeros(size), np.zeros(size)

    def compute_step(self, gradient: Floats) -> Floats:
        learning_rate = self._learning_rate * (1 - self._step_index / self._step_count)
        self._step_index += 1
        self._first_moment += (1 - self._BETA_1) * (gradient - self._first_moment)
        self._second_moment += (1 - self._BETA_2) * (gradient**2 - self._second_moment)
        first_moment = self._first_moment / (1 - self._BETA_1**self._step_index)
        second_moment = self._second_moment / (1 - self._BETA_2**self._step_index)
        return learning_rate * first_moment / (np.sqrt(second_moment) + 1e-8)
