"""Normal distributions."""

import functools
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, raise_on_invalid
from kbest._support.predicates import is_in_range
from kbest.emissions._kernels import kernels
from kbest.emissions._parameters import compute_diagonal_whitening, create_family, estimate_variances, shift_means
from kbest.emissions.family import Family, Statistics
from kbest.emissions.safeguards import Safeguards, divide_or_default, is_positive_definite
lazy from kbest.emissions._missing_values import (
    compute_diagonal_log_densities,
    compute_diagonal_moments,
    impute_residuals,
)

_SYMMETRY_TOLERANCE = 1e-6  # on the scale of a correlation
_MIN_GROUPED_MISSING_COUNT = 8  # with fewer missing features, sequential access saves more than a shared factorization


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Gaussian(Family):
    """A normal distribution over d features for each of m states.

    Pass exactly one of `variances` and `covariances`. Its shape selects the covariance type, which training preserves.

    Parameters
    ----------
    means : array_like of shape (m, d) or (m,)
        The shape (m,) is for univariate inputs.
    variances : array_like of shape (m, d) or (m,), or float, optional
        Diagonal or spherical covariances. A scalar initializes every diagonal entry.
    covariances : array_like of shape (m, d, d) or (d, d), optional
        Full covariances, or one tied matrix for all states.

    Raises
    ------
    ValueError
        If a shape is invalid, a value is not finite, or a covariance is not positive definite.

    Examples
    --------
    >>> family = kbest.emissions.Gaussian([0, 3], variances=1)
    >>> kbest.HMM([[0.9, 0.1], [0.1, 0.9]], family).decode([0.2, 2.9, 3.4])[0].states.tolist()
    [0, 1, 1]
    """

    means: Array
    _: KW_ONLY
    variances: Array | None = None
    covariances: Array | None = None

    if TYPE_CHECKING:

        def __init__(
            self, means: ArrayLike, *, variances: ArrayLike | None = None, covariances: ArrayLike | None = None
        ) -> None: ...

    _is_compiled = True

    def __post_init__(self) -> None:
        self._set_array("means", ("states",), ("states", "features"))
        initialize_covariance(self, self.means.shape[:1])

    @property
    def n_tracks(self) -> int:
        return self.means.size // len(self.means)

    @property
    def n_parameters(self) -> int:
        return self.means.size + count_covariance_parameters(self)

    def log_densities(self, x: Array) -> Array:
        return kernels.compute_gaussian_densities(x, self.means, *self._whitening)

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Return the weights per feature, and two moments centred on the means to avoid cancellation."""
        return kernels.compute_moments(x, posteriors, self.means, self.covariances is not None)

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Gaussian:
        means, scatter = shift_means(self.means, statistics, "means" in safeguards.frozen)
        if self.covariances is not None:
            covariances = estimate_covariances(scatter, statistics[0], self.covariances, safeguards)
            return create_family(Gaussian, {"means": means, "covariances": covariances})
        assert self.variances is not None
        variances = estimate_variances(scatter, statistics[0], self.variances, safeguards)
        return create_family(Gaussian, {"means": means, "variances": variances})

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        noise = generator.standard_normal((len(states), self.n_tracks))
        if self._is_full:
            for state, lower in enumerate(np.linalg.cholesky(self._state_covariances)):
                noise[states == state] = noise[states == state] @ lower.T
        else:
            noise *= np.sqrt(self._state_covariances)[states]
        return self.means[states] + noise.reshape(len(states), *self.means.shape[1:])

    def compute_moments(self) -> tuple[Array, Array]:
        return self._means, self._state_covariances.diagonal(0, 1, 2) if self._is_full else self._state_covariances

    def partial_log_densities(self, x: Array) -> Array:
        x, (factors, constants) = self.as_block(x), self._whitening
        if not self._is_full:
            terms = -0.5 * log(math.tau * self._state_covariances)
            return compute_diagonal_log_densities(x, self._means.T.copy(), factors.T.copy(), terms.T.copy())
        densities, origin = np.empty((len(x), len(self))), np.zeros((1, self.n_tracks))
        for state, (residuals, log_corrections, _) in enumerate(self._impute_by_state(x)):
            imputed = kernels.compute_gaussian_densities(
                residuals, origin, factors[state, None], constants[state, None]
            )
            densities[:, state] = imputed[:, 0] + log_corrections
        return densities

    def partial_statistics(self, x: Array, posteriors: Array) -> Statistics:
        x = self.as_block(x)
        posteriors = np.ascontiguousarray(posteriors, float).reshape(len(x), len(self))
        if not self._is_full:
            return tuple(compute_diagonal_moments(x, posteriors, self._means.T.copy()).mT)
        by_state, origin = [], np.zeros((1, self.n_tracks))
        for state, (residuals, _, covariance) in enumerate(self._impute_by_state(x, posteriors)):
            weights, sums, products = kernels.compute_moments(residuals, posteriors[:, state], origin, True)
            by_state.append((weights, sums, products + covariance))
        return tuple(map(np.concatenate, zip(*by_state, strict=True)))

    def expected_statistics(self, source: Gaussian) -> Statistics:
        shifts = source._means - self._means
        products = shifts[:, :, None] * shifts[:, None, :] if self._is_full else shifts**2
        return np.ones(shifts.shape), shifts, source._state_covariances + products

    def get_state_parameters(self) -> dict[str, Array]:
        is_tied = self.covariances is not None and self.covariances.ndim == 2
        return {"means": self.means} if is_tied else super().get_state_parameters()

    def get_whitening_matrices(self) -> tuple[Array, Array]:
        """Return the terms of each state's log density, `constant - |W (x - mean)|²`.

        Returns
        -------
        matrices : ndarray of shape (m, d, d)
            The lower triangular W.
        constants : ndarray of shape (m,)
        """
        (factors, constants), d = self._whitening, self.n_tracks
        matrices = factors.reshape(-1, d, d) if self._is_full else factors[:, :, None] * np.eye(d)
        return np.tril(matrices) if d > 1 else matrices, constants

    def _impute_by_state(self, x: Array, posteriors: Array | None = None) -> Iterator[tuple[Array, Array, Array]]:
        """Yield each state's `impute_residuals`, whose cost is linear in the features if few of them are missing."""
        is_missing = np.isnan(x)
        is_missing[np.count_nonzero(is_missing, axis=1) < _MIN_GROUPED_MISSING_COUNT] = False
        order = np.lexsort(np.packbits(is_missing, axis=1).T)
        for state, (columns, precision) in enumerate(self._precisions):
            weights = None if posteriors is None else posteriors[:, state]
            yield impute_residuals(x, order, self._means[state], columns, precision, weights)

    @functools.cached_property
    def _precisions(self) -> list[tuple[Array, Array]]:
        """For each state's whitening matrix W, the pair W^T and W^T W."""
        return [(matrix.T.copy(), matrix.T @ matrix) for matrix in self.get_whitening_matrices()[0]]

    @property
    def _is_full(self) -> bool:
        return self.covariances is not None

    @property
    def _means(self) -> Array:
        return self.means.reshape(len(self.means), -1)

    @property
    def _state_covariances(self) -> Array:
        """The (m, d, d) covariance matrices, or their (m, d) diagonals."""
        m, d = len(self.means), self.n_tracks
        if self.covariances is not None:
            return self.covariances if self.covariances.ndim == 3 else self.covariances[None].repeat(m, axis=0)
        assert self.variances is not None
        variances = self.variances.reshape(m, -1)
        return variances if variances.shape == (m, d) else np.broadcast_to(variances, (m, d))

    @functools.cached_property
    def _whitening(self) -> tuple[Array, Array]:
        """The kernel's flattened whitening matrices, scaled by sqrt(1/2), and the log normalizing constants."""
        if self.variances is not None:
            return compute_diagonal_whitening(self.variances, self.n_tracks, True)
        return _compute_full_whitening(self._state_covariances)


def initialize_covariance(family: Any, shape: tuple[int, ...]) -> None:
    """Validate and set `variances` or `covariances`, for a family whose array of normal distributions has `shape`."""
    d = family.n_tracks
    if (family.variances is None) == (family.covariances is None):
        raise ValueError("pass either variances or covariances, but not both")
    if family.covariances is not None:
        _check_covariances(family._set_array("covariances", (*shape, d, d), (*shape[:-1], d, d)))
        return
    if isinstance(family.variances, int | float) or np.ndim(family.variances) == 0:
        object.__setattr__(family, "variances", np.full(family.means.shape, family.variances))
    variances = family._set_array("variances", (*shape, d), shape)
    if not is_in_range(variances, math.ulp(0), math.inf):
        raise_on_invalid(variances, variances <= 0, "variances", "but it must be positive")


def count_covariance_parameters(family: Any) -> int:
    """Return the number of free parameters in a family's `variances` or `covariances`."""
    d = family.n_tracks
    return family.variances.size if family.covariances is None else family.covariances.size // d * (d + 1) // 2


def _check_covariances(covariances: Array) -> None:
    """Raise ValueError unless the matrices along the last two axes are symmetric and positive definite."""
    for index in np.ndindex(covariances.shape[:-2]):
        matrix, name = covariances[index], f"covariances{list(index) or ''}"
        deviations = np.sqrt(abs(matrix.diagonal()))
        if (abs(matrix - matrix.T) > _SYMMETRY_TOLERANCE * np.outer(deviations, deviations)).any():
            raise ValueError(f"{name} is not symmetric; for a variance per state and feature, pass variances=")
        if not is_positive_definite(matrix):
            raise ValueError(f"{name} is not positive definite")


def estimate_covariances(scatter: Array, weights: Array, previous: Array, safeguards: Safeguards) -> Array:
    """Estimate covariances from sums of outer products. Axis -3 is pooled if `previous` is tied."""
    weights = weights[..., 0]
    if previous.ndim < scatter.ndim:
        scatter, weights = scatter.sum(axis=-3), weights.sum(axis=-1)
    return safeguards.covariances(divide_or_default(scatter, weights[..., None, None], previous), previous, weights)


def _compute_full_whitening(covariances: Array) -> tuple[Array, Array]:
    if (d := covariances.shape[1]) == 1:
        return compute_diagonal_whitening(covariances, 1, True)
    lower = np.linalg.cholesky(covariances)
    deviations = lower.diagonal(0, 1, 2)
    # A unit diagonal keeps the inverse accurate for features of any scale.
    factors = np.linalg.inv(lower / deviations[:, :, None]) / deviations[:, None, :]
    factors = np.ascontiguousarray(factors.reshape(len(covariances), -1) * math.sqrt(0.5))
    return factors, compute_diagonal_whitening(deviations, d, False)[1]
