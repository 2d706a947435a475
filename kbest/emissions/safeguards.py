"""The floors that keep training from producing zero probabilities or degenerate variances."""

import math
from typing import NamedTuple

import numpy as np

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest._support.predicates import is_in_range
from kbest.emissions._parameters import floor_variances

MIN_PROBABILITY = 1e-9
"""The default floor on the probability of an unobserved event. Its effect on other estimates is negligible."""

_MIN_EIGENVALUE_RATIO = 1e-14  # at which a matrix can still be factorized


@export_from("kbest.emissions")
class Safeguards(NamedTuple):
    """The pseudocount and the floors that `Family.updated` receives.

    A parameter that is already below its floor has its current value as the floor, so that an update cannot lower the
    likelihood.

    Parameters
    ----------
    pseudocount : float or None
        The argument of `fit`.
    scale : ndarray of shape (d,)
        A robust, positive estimate of each feature's noise standard deviation.
    rounding : ndarray of shape (d,) or float, default 0.0
        Each feature's quantization variance, or 0. It is a floor on the variance.
    frozen : frozenset of str, default empty
        The names of the parameters that must not change. The other parameters are estimated given their values.
    """

    pseudocount: float | None
    scale: Array
    rounding: Array | float = 0.0
    frozen: frozenset[str] = frozenset()

    def probabilities(self, counts: Array, before: Array) -> Array:
        """Normalize counts along the last axis, with the pseudocount or the default floor.

        Parameters
        ----------
        counts : ndarray
            The expected counts.
        before : ndarray
            The current probabilities, of the same shape. Zeros, and distributions without counts, are preserved.

        Returns
        -------
        ndarray
            The new probabilities.
        """
        has_weight = counts.sum(axis=-1, keepdims=True) > 0
        counts = np.where(has_weight, (counts + (self.pseudocount or 0)) * (before > 0), before)
        if self.pseudocount is None:
            counts = np.maximum(counts / counts.sum(axis=-1, keepdims=True), np.minimum(before, MIN_PROBABILITY))
        return np.where(has_weight, counts / counts.sum(axis=-1, keepdims=True), before)

    def variances(self, estimates: Array, before: Array, weights: Array) -> Array:
        """Apply the floor to estimated variances.

        Parameters
        ----------
        estimates, before : ndarray of shape (..., d) or (..., 1)
            The maximum-likelihood and the current variances. The shape (..., 1) is spherical.
        weights : ndarray
            The total weight of the observations behind each estimate, in the same shape.

        Returns
        -------
        ndarray
            The new variances.
        """
        if not estimates.shape == np.shape(before) == np.shape(weights):
            estimates, before, weights = np.broadcast_arrays(estimates, before, weights)
        return floor_variances(estimates, before, weights, self)

    def covariances(self, estimates: Array, before: Array, weights: Array) -> Array:
        """Apply the floor to estimated covariances, only in the directions in which they are below it.

        Parameters
        ----------
        estimates, before : ndarray of shape (..., d, d)
            The maximum-likelihood and the current covariances.
        weights : ndarray of shape (...)
            The total weight of the observations behind each estimate.

        Returns
        -------
        ndarray of shape (..., d, d)
            Positive definite matrices.
        """
        estimates, identity = _symmetrize(estimates), np.eye(len(self.scale))
        by_feature = np.multiply.outer(weights, np.ones(len(identity)))
        floor = self.variances(np.zeros(by_feature.shape), by_feature + np.inf, by_feature)[..., None, :] * identity
        min_eigenvalue = _MIN_EIGENVALUE_RATIO * len(identity)
        if is_positive_definite(estimates - floor - min_eigenvalue * identity * estimates):
            return estimates
        floor = _merge_by_direction(before, floor, where_smaller=before, elsewhere=floor)
        # Eigenvalues are accurate only relative to the largest, so the features are scaled to unit variance first.
        scales = _compute_outer_scales(np.maximum(estimates, floor))
        values, vectors = np.linalg.eigh(estimates / scales)
        deficits = np.maximum(min_eigenvalue - values, 0)
        estimates = estimates + scales * ((vectors * deficits[..., None, :]) @ vectors.mT)
        return _merge_by_direction(estimates, floor, where_smaller=floor, elsewhere=estimates)


def is_positive_definite(matrices: Array) -> bool:
    if matrices.shape[-1] == 1:
        return is_in_range(matrices, math.ulp(0), math.inf)
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _merge_by_direction(matrices: Array, bounds: Array, where_smaller: Array, elsewhere: Array) -> Array:
    """Return `where_smaller` along the generalized eigenvectors in which `matrices` < `bounds`, else `elsewhere`.

    The maximum in this basis is the exact maximum-likelihood covariance subject to the bound.
    """
    scales = _compute_outer_scales(matrices + bounds)
    lower = np.linalg.cholesky((matrices + bounds) / scales)
    inverse = np.linalg.inv(lower)
    fractions, vectors = np.linalg.eigh(inverse @ (bounds / scales) @ inverse.mT)
    vectors *= fractions[..., None, :] > 0.5
    projector = lower @ vectors @ (vectors.mT @ inverse)
    complement = np.eye(matrices.shape[-1]) - projector
    merged = projector @ (where_smaller / scales) @ projector.mT + complement @ (elsewhere / scales) @ complement.mT
    return _symmetrize(scales * merged)


def _compute_outer_scales(matrices: Array) -> Array:
    deviations = np.sqrt(matrices.diagonal(0, -2, -1))
    return deviations[..., :, None] * deviations[..., None, :]


def _symmetrize(matrices: Array) -> Array:
    return (matrices + matrices.mT) / 2


def divide_or_default(sums: Array | float, weights: Array, default: Array | float) -> Array:
    """Return `sums / weights`, or `default` where the weight is 0."""
    if is_in_range(weights, math.ulp(0), math.inf):
        return sums / weights
    has_weight = weights > 0
    return np.where(has_weight, sums / np.where(has_weight, weights, 1), default)
