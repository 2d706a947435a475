"""Switching linear regression and autoregression."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest.emissions._kernels import kernels
from kbest.emissions._parameters import create_family
from kbest.emissions.autoregression import append_lags, forecast_autoregression, sample_autoregression
from kbest.emissions.family import Family, Statistics
from kbest.emissions.gaussian import Gaussian
from kbest.emissions.least_squares import solve_least_squares
from kbest.emissions.observations import Values, read_values
from kbest.emissions.safeguards import Safeguards
lazy from kbest.emissions._missing_values import impute_residuals


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Regression(Family):
    """For each of m states, a normal distribution of d responses around a linear function of c covariates and lags.

    An input has the d responses and then the c covariates; `HMM(emission_columns=)` selects another order. A row
    whose lags are unknown, at the start of an input or after a missing response, is conditioned on: its log density
    is 0. A covariate cannot be missing.

    Parameters
    ----------
    intercepts : array_like of shape (m, d) or (m,)
        The shape (m,) is for one response, and goes with the second shape of the other parameters.
    coefficients : array_like of shape (m, d, c) or (m, c), optional
        The slopes on the covariates.
    lag_coefficients : array_like of shape (m, lags, d, d) or (m, lags), optional
        `[state, l, i, j]` is the slope of response i on the value of response j that is l + 1 rows earlier.
    variances, covariances : array_like, optional
        The noise, as for `Gaussian`. Pass exactly one. A (d, d) matrix is tied across the states.

    Raises
    ------
    ValueError
        If a shape is invalid, a value is not finite, or a covariance is not positive definite.

    Examples
    --------
    >>> family = kbest.emissions.Regression([0, 0], lag_coefficients=[[0.9], [-0.9]], variances=1)
    >>> kbest.HMM([[0.9, 0.1], [0.1, 0.9]], family).decode([5, 4, 4, -4, 3])[0].states.tolist()
    [0, 0, 0, 1, 1]
    """

    intercepts: Array
    coefficients: Array | None = None
    _: KW_ONLY
    lag_coefficients: Array | None = None
    variances: Array | None = None
    covariances: Array | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            intercepts: ArrayLike,
            coefficients: ArrayLike | None = None,
            *,
            lag_coefficients: ArrayLike | None = None,
            variances: ArrayLike | None = None,
            covariances: ArrayLike | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        m, *response_shape = self._set_array("intercepts", ("states",), ("states", "responses")).shape
        if self.coefficients is not None:
            self._set_array("coefficients", (m, *response_shape, "covariates"))
        if self.lag_coefficients is not None:
            self._set_array("lag_coefficients", (m, "lags", *response_shape * 2))
        vars(self).update(variances=self._noise.variances, covariances=self._noise.covariances)

    @property
    def lags(self) -> int:
        return 0 if self.lag_coefficients is None else self.lag_coefficients.shape[1]

    @property
    def n_covariates(self) -> int:
        return 0 if self.coefficients is None else self.coefficients.shape[-1]

    @property
    def n_tracks(self) -> int:
        return self._response_count + self.n_covariates

    @property
    def n_parameters(self) -> int:
        return self._noise.n_parameters + self._slopes.size

    @property
    def supports(self) -> tuple[Values, ...]:
        return ("real",) * self._response_count + ("covariate",) * self.n_covariates  # type: ignore[return-value]

    def read(self, x: Any, before: Array | None = None) -> Array:
        """Return rows of the responses, the covariates and the lagged responses, with NaN for unknown values."""
        values = read_values(x, self.n_tracks, self.supports)
        history = None if before is None else self._get_history(before)
        return append_lags(values, self._response_count, self.lags, history)

    def as_block(self, x: Array) -> Array:
        return np.ascontiguousarray(x, float).reshape(len(x), self._response_count + self._slopes.shape[2])

    def log_densities(self, x: Array) -> Array:
        x, (maps, constants) = self.as_block(x), self._whitened_maps
        densities = kernels.compute_affine_scores(x, maps, constants)
        incomplete_rows, partial_rows = self._find_incomplete_rows(x)
        densities[incomplete_rows] = 0
        for state, imputed, log_corrections, _ in self._impute_by_state(x, partial_rows):
            scores = kernels.compute_affine_scores(imputed, maps[state, None], constants[state, None])
            densities[partial_rows, state] = scores[:, 0] + log_corrections
        return densities

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Return the weights, their product with a centre near the data, and two moments of the rows about it."""
        x, posteriors = self.as_block(x), np.ascontiguousarray(posteriors, float).reshape(len(x), len(self))
        complete, complete_posteriors, d = x, posteriors, self._response_count
        incomplete_rows, partial_rows = self._find_incomplete_rows(x)
        if len(incomplete_rows):
            complete, complete_posteriors = x.copy(), posteriors.copy()
            complete[incomplete_rows] = complete_posteriors[incomplete_rows] = 0
        moments = kernels.compute_moments(complete, complete_posteriors, self._centres, True)
        weights, sums, products = moments
        for state, imputed, _, covariance in self._impute_by_state(x, partial_rows, posteriors):
            state_posteriors = posteriors[partial_rows, state, None]
            parts = kernels.compute_moments(imputed, state_posteriors, self._centres[state, None], True)
            for total, part in zip(moments, parts, strict=True):
                total[state] += part[0]
            products[state, :d, :d] += covariance
        return weights[:, 0], weights * self._centres, sums, products

    partial_log_densities = log_densities
    partial_statistics = statistics

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Regression:
        (m, d, _), c, frozen = self._slopes.shape, self.n_covariates, safeguards.frozen
        is_free = np.array(
            ["coefficients" not in frozen] * c + ["lag_coefficients" not in frozen] * (self.lags * d), bool
        )
        intercepts, slopes, scatter, regressor_means = solve_least_squares(
            statistics, self._intercepts, self._slopes, "intercepts" not in frozen, is_free
        )
        noise = self._noise
        if not frozen & {"variances", "covariances"}:
            scatter = scatter.diagonal(0, 1, 2) if self.covariances is None else scatter
            rounding = np.full(safeguards.scale.shape, safeguards.rounding)
            noise_statistics = statistics[0][:, None].repeat(d, axis=1), np.zeros((m, d)), scatter
            noise = noise.updated(noise_statistics, Safeguards(None, safeguards.scale[:d], rounding[:d]))
        lag_slopes = None
        if self.lag_coefficients is not None:
            by_lag = slopes[:, :, c:].reshape(m, d, self.lags, d).swapaxes(1, 2)
            lag_slopes = by_lag.reshape(self.lag_coefficients.shape)
        fields = {
            "intercepts": intercepts.reshape(self.intercepts.shape),
            "coefficients": None if self.coefficients is None else slopes[:, :, :c].reshape(self.coefficients.shape),
            "lag_coefficients": lag_slopes,
            "variances": noise.variances,
            "covariances": noise.covariances,
        }
        family = create_family(Regression, fields)
        vars(family).update(_origin=regressor_means, _noise=noise)
        return family

    def sample(self, states: Array, generator: np.random.Generator, covariates: Array | None = None) -> Array:
        """Draw the responses along `states`, given the (n, c) `covariates`."""
        values = self._noise.sample(states, generator).reshape(len(states), -1) + self._intercepts[states]
        if self.n_covariates:
            if covariates is None:
                raise ValueError(f"covariates is required: this Regression has {self.n_covariates}")
            values += np.matvec(self._slopes[states, :, : self.n_covariates], covariates)
        if self.lags:
            values = sample_autoregression(values, states, self._lag_matrices, self._intercepts[states[0]])
        return values.reshape(len(states), *self.intercepts.shape[1:])

    def expected_statistics(self, source: Self) -> Statistics:
        raise ValueError("Regression has no distribution of its regressors, so it takes no anchor: omit anchor=")

    def compute_moments(self) -> tuple[Array, Array]:
        raise TypeError("the moments of a Regression depend on its covariates and lags: use forecast_moments")

    def forecast_moments(
        self, probabilities: Array, transitions: Iterable[Any], last_row: Array, covariates: Array
    ) -> tuple[Array, Array]:
        slopes = self._slopes[:, :, : self.n_covariates]
        intercepts = (self._intercepts + slopes @ row for row in covariates)
        steps = zip(transitions, intercepts, strict=True)
        history = self._get_history(last_row)
        return forecast_autoregression(probabilities, steps, history, self._lag_matrices, self._covariance_matrices)

    def get_state_parameters(self) -> dict[str, Array]:
        parameters = super().get_state_parameters()
        if self.covariances is not None and self.covariances.ndim == 2:
            del parameters["covariances"]
        return parameters

    def replace_state_parameters(self, parameters: Mapping[str, Array]) -> Self:
        family = super().replace_state_parameters(parameters)
        if family._slopes.shape[2] == len(self._origin):
            vars(family)["_origin"] = self._origin
        return family

    def _get_history(self, row: Array) -> Array:
        """Return the (lags, d) latest responses in a row of `read`, the newest first."""
        d = self._response_count
        return np.concatenate([row[:d], row[self.n_tracks :]]).reshape(-1, d)[: self.lags]

    def _find_incomplete_rows(self, x: Array) -> tuple[Array, Array]:
        """Return the indices of the rows with NaN, and of those among them that lack only some responses."""
        rows, d = np.isnan(x).ravel().nonzero()[0] // x.shape[1], self._response_count
        if d == 1:
            return rows, rows[:0]
        is_missing = np.isnan(x[rows := np.unique(rows)])
        return rows, rows[~is_missing[:, d:].any(axis=1) & ~is_missing[:, :d].all(axis=1)]

    def _impute_by_state(
        self, x: Array, rows: Array, posteriors: Array | None = None
    ) -> Iterator[tuple[int, Array, Array, Array]]:
        """Yield each state, `x[rows]` with conditional means for missing responses, and `impute_residuals`'s terms."""
        d = self._response_count
        for state in range(len(self) if len(rows) else 0):
            imputed, whitening = x[rows], self._whitened_maps[0][state, :, 1 : 1 + d]
            means = self._intercepts[state] + imputed[:, d:] @ self._slopes[state].T
            weights = None if posteriors is None else posteriors[rows, state]
            matrices = whitening.T.copy(), whitening.T @ whitening
            residuals, *terms = impute_residuals(
                imputed[:, :d] - means, np.arange(len(rows)), np.zeros(d), *matrices, weights
            )
            imputed[:, :d] = means + residuals
            yield state, imputed, *terms  # type: ignore[misc]

    @functools.cached_property
    def _noise(self) -> Gaussian:
        return Gaussian(np.zeros(self.intercepts.shape), variances=self.variances, covariances=self.covariances)

    @functools.cached_property
    def _response_count(self) -> int:
        return self._intercepts.shape[1]

    @property
    def _intercepts(self) -> Array:
        return self.intercepts.reshape(len(self.intercepts), -1)

    @property
    def _lag_matrices(self) -> Array:
        m, d = self._intercepts.shape
        return np.zeros((m, 0, d, d)) if self.lag_coefficients is None else self.lag_coefficients.reshape(m, -1, d, d)

    @functools.cached_property
    def _slopes(self) -> Array:
        """The (m, d, c + lags * d) coefficients of the regressors, in the order of `read`."""
        m, d = self._intercepts.shape
        lag_slopes = self._lag_matrices.swapaxes(1, 2).reshape(m, d, self.lags * d)
        return lag_slopes if self.coefficients is None else np.dstack([self.coefficients.reshape(m, d, -1), lag_slopes])

    @functools.cached_property
    def _origin(self) -> Array:
        """The regressors' means in the previous M step, if any. Centring on them only reduces rounding errors."""
        return np.zeros(self._slopes.shape[2])

    @functools.cached_property
    def _centres(self) -> Array:
        """For each state, the row that has the regressors `_origin` and no residual."""
        return np.hstack([self._intercepts + self._slopes @ self._origin, self._origin[None].repeat(len(self), axis=0)])

    @property
    def _covariance_matrices(self) -> Array:
        m, d = self._intercepts.shape
        if self.covariances is None:
            return self._noise.compute_moments()[1][:, :, None] * np.eye(d)
        return np.broadcast_to(self.covariances, (m, d, d))

    @functools.cached_property
    def _whitened_maps(self) -> tuple[Array, Array]:
        """The maps from (1, row) to whitened residuals, scaled by sqrt(1/2), and the log normalizing constants."""
        factors, constants = self._noise.get_whitening_matrices()
        parts = -factors @ self._intercepts[:, :, None], factors, -factors @ self._slopes
        return np.concatenate(parts, axis=2), constants
