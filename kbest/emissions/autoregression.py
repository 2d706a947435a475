"""The lags of a `Regression`: reading them, sampling, and exact forecasts. A history has its newest row first."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kbest._support.arrays import Array
from kbest._support.limits import require_memory
from kbest.emissions._kernels import kernels
from kbest.errors import InvalidInputError

_MAX_EXPONENT = 64  # of the scaled moments of a forecast


def append_lags(values: Array, response_count: int, lags: int, history: Array | None) -> Array:
    """Return `values` with NaN for masked entries, followed by `lags` shifted copies of its response columns."""
    (n, width), d = values.shape, response_count
    require_memory(8.0 * n * (width + lags * d), "use fewer lags, or pass the input to a stream in chunks")
    rows = np.empty((n, width + lags * d))
    rows[:, :width] = values if type(values) is np.ndarray else np.ma.filled(values.astype(float), np.nan)
    for lag in range(1, lags + 1):
        lagged = rows[:, width + (lag - 1) * d : width + lag * d]
        lagged[:lag] = np.nan if history is None else history[lag - 1 :: -1][:n]
        lagged[lag:] = rows[: max(n - lag, 0), :d]
    return rows


def sample_autoregression(innovations: Array, states: Array, coefficients: Array, first_intercepts: Array) -> Array:
    """Add the lag terms to (n, d) `innovations`. The history is the first state's long-run mean, or else 0."""
    (_, lags, d, _), total = coefficients.shape, coefficients[states[0]].sum(axis=0)
    is_stable = abs(np.linalg.eigvals(total)).max() < 1 - 1e-6
    start = np.linalg.solve(np.eye(d) - total, first_intercepts) if is_stable else np.zeros(d)
    values = np.vstack([np.tile(start, (lags, 1)), innovations])
    kernels.add_lag_terms(values, np.ascontiguousarray(states, np.intp), coefficients)
    if not np.isfinite(values).all():
        raise ValueError(f"the autoregression is explosive, and overflows within n={len(states):,} positions")
    return values[lags:]


def forecast_autoregression(
    probabilities: Array, steps: Iterable[tuple[Any, Array]], history: Array, coefficients: Array, covariances: Array
) -> tuple[Array, Array]:
    """Return the (h, d) means and variances of the next values, given each step's transitions and (m, d) intercepts.

    The vector z = (1, latest values, older values) is linear in its predecessor given the state, so the matrices
    E[z z^T; state] follow an exact recursion. The values are centred on the last one, to avoid cancellation.

    Each entry of z is in units of a power of two, so that explosive moments overflow only in the result. The first
    moments have their own units, since they may stay bounded while the second ones do not.
    """
    if np.isnan(history).any():
        raise InvalidInputError(f"a forecast requires the last {len(history)} responses, but some are missing")
    m, lags, d, _ = coefficients.shape
    size, new = 1 + max(lags, 1) * d, slice(1, 1 + d)
    centre = history[0] if lags else None
    vector, maps = np.eye(size)[0], np.tile(np.eye(size, k=-d), (m, 1, 1))
    maps[:, :, 0] = vector
    maps[:, new, 1 : 1 + lags * d] = coefficients.swapaxes(1, 2).reshape(m, d, lags * d)
    vector[1 : 1 + lags * d] = (history - history[:1]).ravel()
    first = probabilities[:, None] * vector
    second, means, variances = first[:, :, None] * vector, [], []
    first_exponents, second_exponents = np.zeros((2, size), int)
    for transitions, intercepts in steps:
        centre = probabilities @ intercepts if centre is None else centre
        maps[:, new, 0] = intercepts + coefficients.sum(axis=1) @ centre - centre
        first = np.matvec(np.ldexp(maps, first_exponents - first_exponents[:, None]), transitions.T @ first)
        scaled_maps, exponents = np.ldexp(maps, second_exponents - second_exponents[:, None]), second_exponents[new]
        second = scaled_maps @ (transitions.T @ second.reshape(m, -1)).reshape(second.shape) @ scaled_maps.mT
        second[:, new, new] += second[:, :1, :1] * np.ldexp(covariances, -exponents - exponents[:, None])
        total = second.sum(axis=0)
        with np.errstate(over="ignore"):
            means.append(centre + np.ldexp(first.sum(axis=0)[new], first_exponents[new]))
            variances.append(np.ldexp(total.diagonal()[new] - total[0, new] ** 2, 2 * exponents))
        shifts = _compute_exponent_shifts(abs(first).max(axis=0), first_exponents)
        first, first_exponents = np.ldexp(first, -shifts), first_exponents + shifts
        shifts = _compute_exponent_shifts(np.sqrt(abs(total.diagonal())), second_exponents)
        second, second_exponents = np.ldexp(second, -shifts - shifts[:, None]), second_exponents + shifts
    return np.reshape(means, (-1, d)), np.reshape(variances, (-1, d))


def _compute_exponent_shifts(magnitudes: Array, exponents: Array) -> Array:
    """Return the changes to `exponents` that bring `magnitudes` below 2^_MAX_EXPONENT, and leave none negative."""
    return np.maximum(np.frexp(magnitudes)[1] - _MAX_EXPONENT, -exponents)
