"""The parametric distributions of segment lengths, on the lengths from 1 to a maximum."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kbest._support.arrays import Array


class LengthFamily(NamedTuple):
    """`compute_log_weights(lengths, *parameters)` is the log probability of each length, up to a constant."""

    compute_log_weights: Callable[..., Array]
    lower_bounds: dict[str, float]  # exclusive, by parameter

    def compute_log_probabilities(self, parameters: tuple[float, ...], max_length: int) -> Array:
        log_weights = self.compute_log_weights(np.arange(1.0, max_length + 1), *parameters)
        log_weights -= log_weights.max()
        return log_weights - math.log(np.exp(log_weights).sum())


def _compute_gamma_log_weights(lengths: Array, mean: float, std: float) -> Array:
    ratios = lengths / mean
    return (mean / std) ** 2 * (np.log(ratios) - (ratios - 1)) - np.log(lengths)


def _compute_poisson_log_weights(lengths: Array, mean: float) -> Array:
    return np.append(0, np.cumsum(np.log((mean - 1) / lengths[:-1])))


LENGTH_FAMILIES = frozendict(
    gamma=LengthFamily(_compute_gamma_log_weights, {"mean": 0.01, "std": 0.01}),
    poisson=LengthFamily(_compute_poisson_log_weights, {"mean": 1.0}),
)
