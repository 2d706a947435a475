"""Poisson distributions."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, raise_on_invalid
from kbest._support.predicates import is_in_range
from kbest.emissions._kernels import kernels
from kbest.emissions._parameters import compute_rate_terms, create_family, estimate_rates
from kbest.emissions.family import Family, Statistics
from kbest.emissions.safeguards import MIN_PROBABILITY, Safeguards

_LARGE_RATE = 1e6  # above this rate, the terms of the log density suffer catastrophic cancellation
_ABOVE_MINUS_1 = np.nextafter(-1, 0)


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Poisson(Family):
    """Independent Poisson counts in d features for each of m states.

    Parameters
    ----------
    rates : array_like of shape (m, d) or (m,)
        The mean counts. The shape (m,) is for univariate inputs.

    Raises
    ------
    ValueError
        If the shape is invalid, or a rate is negative or not finite.

    Examples
    --------
    >>> kbest.emissions.Poisson([1, 5]).log_densities(np.zeros((1, 1))).tolist()
    [[-1.0, -5.0]]
    """

    rates: Array

    if TYPE_CHECKING:

        def __init__(self, rates: ArrayLike) -> None: ...

    values = "counts"

    def __post_init__(self) -> None:
        rates = self._set_array("rates", ("states",), ("states", "features"))
        raise_on_invalid(rates, rates < 0, "rates", "but it cannot be negative")

    @property
    def n_tracks(self) -> int:
        return self.rates.size // len(self.rates)

    def log_densities(self, x: Array) -> Array:
        if self._has_large_rate:
            return self._compute_large_rate_densities(self.as_block(x))
        return kernels.compute_linear_scores(x, *self._linear_coefficients, True)

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Return the weights and the weighted sums, per feature."""
        if self._is_compiled:
            return kernels.compute_moments(x, posteriors, np.zeros(len(self.rates)), False)[:2]
        weights = np.ones(len(x)) @ posteriors
        return weights[:, None].repeat(self.n_tracks, axis=1), posteriors.T @ self.as_block(x)

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Poisson:
        # The pseudocount is a floor on a state's total count: added to it, it would inflate a rare state's rate.
        floors = (MIN_PROBABILITY, 0.0) if safeguards.pseudocount is None else (0.0, safeguards.pseudocount)
        return create_family(Poisson, {"rates": estimate_rates(self.rates, statistics, *floors)})

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        return generator.poisson(self.rates[states])

    def compute_moments(self) -> tuple[Array, Array]:
        return self._rates, self._rates

    def partial_log_densities(self, x: Array) -> Array:
        if self._has_large_rate:
            return self._compute_large_rate_densities(x)
        zero_constants = np.zeros(len(self.rates))
        return (
            kernels.compute_linear_scores(np.nan_to_num(x), self._linear_coefficients[0], zero_constants, True)
            - ~np.isnan(x) @ self._rates.T
        )

    def partial_statistics(self, x: Array, posteriors: Array) -> Statistics:
        return posteriors.T @ ~np.isnan(x), posteriors.T @ np.nan_to_num(x)

    def expected_statistics(self, source: Poisson) -> Statistics:
        return np.ones(source._rates.shape), source._rates

    @property
    def _rates(self) -> Array:
        return self.rates.reshape(len(self.rates), -1)

    @functools.cached_property
    def _is_compiled(self) -> bool:  # type: ignore[override]
        """With more features, a matrix product computes the statistics faster."""
        return self.rates.size == len(self.rates) and not self._has_large_rate

    @property
    def _has_large_rate(self) -> bool:
        return not is_in_range(self.rates, 0, _LARGE_RATE)

    def _compute_large_rate_densities(self, x: Array) -> Array:
        """Return log densities, using Stirling's series for large counts. NaN marks a missing value."""
        densities = np.zeros((len(x), len(self.rates)))
        for column, rates in zip(x.T, self._rates.T, strict=True):
            small, large = column <= _LARGE_RATE / 2, column > _LARGE_RATE / 2
            if small.any():
                densities[small] += kernels.compute_linear_scores(
                    column[small, None], log(rates)[:, None], -rates, True
                )
            counts = column[large, None]
            with np.errstate(divide="ignore", over="ignore"):
                deviance = counts * np.log1p(np.maximum((counts - rates) / rates, _ABOVE_MINUS_1)) - (counts - rates)
            densities[large] -= deviance + np.log(math.tau * counts) / 2 + 1 / (12 * counts)
        return densities

    @functools.cached_property
    def _linear_coefficients(self) -> tuple[Array, Array]:
        return compute_rate_terms(self.rates)
