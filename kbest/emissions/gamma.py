"""Gamma distributions, with an optional point mass at 0."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, raise_on_invalid
from kbest.emissions._kernels import kernels
from kbest.emissions.columnwise import ColumnFamily, sum_features
from kbest.emissions.family import Statistics
from kbest.emissions.numerics import (
    compute_digamma_remainder,
    compute_max_precision,
    compute_stirling_remainder,
    maximize_unimodal,
)
from kbest.emissions.observations import Values
from kbest.emissions.safeguards import Safeguards, divide_or_default

_MIN_SHAPE = 1e-4
_MIN_MEAN = 1e-140  # so that a rate is finite


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Gamma(ColumnFamily):
    """Independent gamma distributions of d positive features for each of m states.

    Parameters
    ----------
    means : array_like of shape (m, d) or (m,)
        The means of the positive values. The scale parameter is `means / shapes`.
    shapes : array_like with the shape of `means`, or float
        The shape parameters. The standard deviation of the positive values is `means / sqrt(shapes)`.
    zero_probabilities : array_like with the shape of `means`, or float, optional
        The point mass at 0. Without it, 0 is an invalid input. `from_data` adds it if the data has zeros.

    Raises
    ------
    ValueError
        If a shape is invalid, a mean or a shape parameter is not positive, or a probability is not from 0 to 1.

    Examples
    --------
    >>> family = kbest.emissions.Gamma([1, 10], shapes=2, zero_probabilities=[0.5, 0.1])
    >>> np.exp(family.log_densities(np.zeros((1, 1)))).round(2).tolist()
    [[0.5, 0.1]]
    """

    means: Array
    shapes: Array
    zero_probabilities: Array | None = None

    if TYPE_CHECKING:

        def __init__(
            self, means: ArrayLike, shapes: ArrayLike, zero_probabilities: ArrayLike | None = None
        ) -> None: ...

    def __post_init__(self) -> None:
        self._set_parameter("means")
        self._set_parameter("shapes")
        if self.zero_probabilities is not None:
            probabilities = self._set_parameter("zero_probabilities", allows_zero=True)
            raise_on_invalid(probabilities, probabilities > 1, "zero_probabilities", "which is not a probability")

    @property
    def supports(self) -> tuple[Values, ...]:
        return tuple("nonnegative" if has_mass else "positive" for has_mass in self._parameters[2].any(axis=0))

    @property
    def n_parameters(self) -> int:
        return 2 * self.means.size + int(np.count_nonzero(self._parameters[2]))

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Gamma:
        _, weights, sums, log_sums = statistics[0].transpose(2, 0, 1)
        means, shapes, zero_probabilities = self._parameters
        sample_means = np.maximum(divide_or_default(sums, weights, means), _MIN_MEAN)
        if "means" not in safeguards.frozen:
            means = sample_means
        if "shapes" not in safeguards.frozen:
            gaps = sample_means / means - 1 + np.log(means) - divide_or_default(log_sums, weights, 0.0)
            gaps = np.maximum(gaps, 1e-30)

            def compute_derivatives(shapes: Array) -> tuple[Array, Array]:
                remainder, slope = compute_digamma_remainder(shapes)
                return -remainder - gaps, -slope

            start = (3 - gaps + np.sqrt((gaps - 3) ** 2 + 24 * gaps)) / (12 * gaps)  # Minka (2002)
            limits = np.minimum(shapes, _MIN_SHAPE), compute_max_precision(safeguards, means, shapes, weights)
            shapes = np.where(weights > 0, maximize_unimodal(compute_derivatives, start, *limits), shapes)
        if self.zero_probabilities is None or "zero_probabilities" in safeguards.frozen:
            return self._replace_matrices(means=means, shapes=shapes)
        previous = np.stack([zero_probabilities, 1 - zero_probabilities], axis=2)
        zero_probabilities = safeguards.probabilities(statistics[0][:, :, :2], previous)[:, :, 0]
        return self._replace_matrices(means=means, shapes=shapes, zero_probabilities=zero_probabilities)

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        values = np.maximum(generator.gamma(self.shapes[states], (self.means / self.shapes)[states]), math.ulp(0))
        if self.zero_probabilities is not None:
            values[generator.random(values.shape) < self.zero_probabilities[states]] = 0
        return values

    def compute_moments(self) -> tuple[Array, Array]:
        means, shapes, zero_probabilities = self._parameters
        overall_means = (1 - zero_probabilities) * means
        return overall_means, overall_means * means * (1 / shapes + zero_probabilities)

    def _compute_column_densities(self, column: int, values: Array) -> Array:
        densities = kernels.compute_affine_scores(
            kernels.compute_features(values, False), self._affine_maps[column], None
        )
        if len(zero_rows := (values == 0).nonzero()[0]):
            densities[zero_rows] = log(self._parameters[2][:, column])
        return densities

    def _compute_column_statistics(self, column: int, values: Array, posteriors: Array) -> Array:
        """Return the weights of the zeros and of the positive values, and the sums of those and of their logs."""
        zero_rows = (values == 0).nonzero()[0]
        zero_weights = np.ones(len(zero_rows)) @ posteriors.take(zero_rows, axis=0)
        if len(zero_rows):
            positive_rows = values.nonzero()[0]
            values, posteriors = values[positive_rows], posteriors.take(positive_rows, axis=0)
        sums = sum_features(kernels.compute_features(values, False), posteriors)
        return np.concatenate([zero_weights[:, None], sums], axis=1)

    @functools.cached_property
    def _parameters(self) -> list[Array]:
        zero_probabilities = np.zeros(self.means.shape) if self.zero_probabilities is None else self.zero_probabilities
        return self._as_matrices(self.means, self.shapes, zero_probabilities)

    @functools.cached_property
    def _affine_maps(self) -> Array:
        """The (d, m, 1, 3) coefficients of 1, x and log x in the log density."""
        means, shapes, zero_probabilities = self._parameters
        constants = shapes * (1 - log(means)) + log(shapes / math.tau) / 2 - compute_stirling_remainder(shapes)
        coefficients = np.array([constants + log(1 - zero_probabilities), -shapes / means, shapes - 1])
        return np.ascontiguousarray(coefficients.T[:, :, None])
