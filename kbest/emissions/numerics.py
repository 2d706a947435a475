"""Special functions without cancellation at large arguments, and a root finder, for the M steps of the families."""

import math
from collections.abc import Callable

import numpy as np
lazy from scipy.special import digamma, gammaln, zeta

from kbest._support.arrays import Array
from kbest.emissions.safeguards import Safeguards

_ASYMPTOTIC_LIMIT = 100.0  # from here the series below are exact to rounding
_MAX_NEWTON_STEPS, _MAX_STEP, _STEP_TOLERANCE = 100, 3.0, 1e-5  # the steps are in the log of the parameter


def compute_stirling_remainder(z: Array) -> Array:
    """Return log gamma(z) - (z - 1/2) log z + z - log(2 pi) / 2."""
    inverse = 1 / np.maximum(z, _ASYMPTOTIC_LIMIT)
    square, small = inverse * inverse, np.minimum(z, _ASYMPTOTIC_LIMIT)
    direct = gammaln(small) - (small - 0.5) * np.log(small) + small - math.log(math.tau) / 2
    return np.where(z < _ASYMPTOTIC_LIMIT, direct, inverse * (1 / 12 - square * (1 / 360 - square / 1260)))


def compute_digamma_remainder(z: Array) -> tuple[Array, Array]:
    """Return digamma(z) - log z, and its derivative."""
    inverse = 1 / z
    value, slope = digamma(z) - np.log(z), zeta(2, z) - inverse
    if z.max() < _ASYMPTOTIC_LIMIT:
        return value, slope
    inverse = np.minimum(inverse, 1)
    square, is_small = inverse * inverse, z < _ASYMPTOTIC_LIMIT
    return (
        np.where(is_small, value, -inverse / 2 - square * (1 / 12 - square * (1 / 120 - square / 252))),
        np.where(is_small, slope, square * (0.5 + inverse * (1 / 6 - square / 30))),
    )


def maximize_unimodal(
    compute_derivatives: Callable[[Array], tuple[Array, Array]], start: Array, low: Array | float, high: Array | float
) -> Array:
    """Maximize independent unimodal functions of a positive parameter in [low, high], by bracketed Newton steps.

    `compute_derivatives` returns their first and second derivatives. SciPy's elementwise root finder has an overhead
    of milliseconds, which is more than a whole EM step on a short input.
    """
    point = np.clip(start, low, high)
    lower, upper = np.zeros(point.shape), np.full(point.shape, np.inf)
    for _ in range(_MAX_NEWTON_STEPS):
        score, curvature = compute_derivatives(point)
        lower, upper = np.where(score > 0, point, lower), np.where(score < 0, point, upper)
        step = score / np.maximum(-curvature * point, abs(score) / _MAX_STEP + 1e-300)
        proposal = point * np.exp(step)
        if (is_outside := (proposal < lower) | (proposal > upper)).any():
            proposal[is_outside] = np.sqrt(lower[is_outside] * upper[is_outside])
        point, previous = np.minimum(np.maximum(proposal, low), high), point
        if abs(point / previous - 1).max() < _STEP_TOLERANCE:
            break
    return point


def compute_max_precision(safeguards: Safeguards, units: Array | float, previous: Array, weights: Array) -> Array:
    """Return the limit that the variance floor sets on (m, d) dimensionless precisions, `units` ** 2 / variance."""
    relative = safeguards._replace(scale=np.ones(previous.shape[1]), rounding=safeguards.rounding / units / units)
    floor = relative.variances(np.zeros(previous.shape), np.full(previous.shape, np.inf), weights)
    return np.maximum(1 / floor, previous)
