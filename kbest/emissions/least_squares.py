"""Weighted least squares from sufficient statistics, for each state of a `Regression`."""

import numpy as np

from kbest._support.arrays import Array
from kbest.emissions._parameters import CANCELLATION_MARGIN
from kbest.emissions.family import Statistics

_MIN_EIGENVALUE = 1e-12  # of the regressors' scaled scatter matrix; below it a direction is collinear


def solve_least_squares(
    statistics: Statistics, intercepts: Array, slopes: Array, is_intercept_free: bool, is_slope_free: Array
) -> tuple[Array, Array, Array, Array]:
    """Return new (m, d) `intercepts` and (m, d, k) `slopes`, the residuals' scatter, and the regressors' means.

    The slopes keep their values in the directions that the data does not determine, such as collinear covariates.
    """
    weights, weighted_centres, sums, products = statistics
    (m, d, _), divisors = slopes.shape, np.maximum(weights, 1e-300)[:, None]
    shifts = sums / divisors
    means, scatter = weighted_centres / divisors + shifts, products - sums[:, :, None] * shifts[:, None, :]
    magnitudes = products.diagonal(0, 1, 2)
    if not is_intercept_free:
        offsets = means - np.pad(intercepts, ((0, 0), (0, slopes.shape[2])))
        scatter = scatter + weights[:, None, None] * offsets[:, :, None] * offsets[:, None, :]
        magnitudes = magnitudes + scatter.diagonal(0, 1, 2)

    inverse_scales = is_slope_free / np.sqrt(np.where(magnitudes[:, d:] > 1e-290, magnitudes[:, d:], np.inf))
    values, vectors = np.linalg.eigh(inverse_scales[:, :, None] * scatter[:, d:, d:] * inverse_scales[:, None, :])
    vectors *= inverse_scales[:, :, None] / np.sqrt(np.where(values > _MIN_EIGENVALUE, values, np.inf))[:, None]
    slopes = slopes + (scatter[:, :d, d:] - slopes @ scatter[:, d:, d:]) @ vectors @ vectors.mT
    if is_intercept_free:
        intercepts = np.where(weights[:, None] > 0, means[:, :d] - np.matvec(slopes, means[:, d:]), intercepts)

    identity = np.eye(d)
    residual_maps = np.concatenate([identity[None].repeat(m, axis=0), -slopes], axis=2)
    margins = CANCELLATION_MARGIN * np.matvec(residual_maps**2, magnitudes)
    residual_scatter = residual_maps @ scatter @ residual_maps.mT + margins[:, :, None] * identity
    return intercepts, slopes, residual_scatter, weights @ means[:, d:] / divisors.sum()
