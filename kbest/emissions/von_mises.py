"""Von Mises distributions of angles."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import i0e, i1e

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest.emissions._kernels import kernels
from kbest.emissions.columnwise import ColumnFamily, sum_features
from kbest.emissions.family import Statistics
from kbest.emissions.numerics import compute_max_precision, maximize_unimodal
from kbest.emissions.safeguards import Safeguards, divide_or_default

_MIN_CONCENTRATION = 1e-12


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class VonMises(ColumnFamily):
    """Independent von Mises distributions of d angles for each of m states.

    Angles are in radians, from -2 pi to 2 pi. Moments are circular: the mean direction, and 1 minus the mean resultant
    length as the variance.

    Parameters
    ----------
    means : array_like of shape (m, d) or (m,)
        The mean directions. Training keeps them from -pi to pi.
    concentrations : array_like with the shape of `means`, or float
        0 is the uniform distribution, and a large value is about 1 / variance.

    Raises
    ------
    ValueError
        If a shape is invalid, a value is not finite, or a concentration is negative.

    Examples
    --------
    >>> family = kbest.emissions.VonMises([0, np.pi], concentrations=4)
    >>> kbest.HMM([[0.9, 0.1], [0.1, 0.9]], family).decode([0.1, 3.1, -3.1])[0].states.tolist()
    [0, 1, 1]
    """

    means: Array
    concentrations: Array

    if TYPE_CHECKING:

        def __init__(self, means: ArrayLike, concentrations: ArrayLike) -> None: ...

    values = "angles"

    def __post_init__(self) -> None:
        self._set_array("means", ("states",), ("states", "features"))
        self._set_parameter("concentrations", allows_zero=True)

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> VonMises:
        weights, cosines, sines = statistics[0].transpose(2, 0, 1)
        means, concentrations = self._as_matrices(self.means, self.concentrations)
        if "means" not in safeguards.frozen:
            means = np.where(weights > 0, np.arctan2(sines, cosines), means)
        if "concentrations" not in safeguards.frozen:
            lengths = divide_or_default(cosines * np.cos(means) + sines * np.sin(means), weights, 0.0)
            lengths = np.clip(lengths, 0, 1 - 1e-15)

            def compute_derivatives(concentrations: Array) -> tuple[Array, Array]:
                expected = i1e(concentrations) / i0e(concentrations)
                return lengths - expected, expected * (expected + 1 / concentrations) - 1

            start = lengths * (2 - lengths**2) / (1 - lengths**2)  # Banerjee et al. (2005)
            limit = compute_max_precision(safeguards, 1.0, concentrations, weights)
            estimates = maximize_unimodal(compute_derivatives, start, _MIN_CONCENTRATION, limit)
            concentrations = np.where(weights > 0, estimates, concentrations)
        return self._replace_matrices(means=means, concentrations=concentrations)

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        return generator.vonmises(self.means[states], self.concentrations[states])

    def compute_moments(self) -> tuple[Array, Array]:
        means, concentrations = self._as_matrices(self.means, self.concentrations)
        return means, 1 - i1e(concentrations) / i0e(concentrations)

    def mix_moments(self, weights: Array) -> tuple[Array, Array]:
        means, variances = self.compute_moments()
        resultants = weights @ ((1 - variances) * np.exp(1j * means))
        return np.angle(resultants), 1 - abs(resultants)

    def _compute_column_densities(self, column: int, values: Array) -> Array:
        return kernels.compute_affine_scores(kernels.compute_features(values, True), self._affine_maps[column], None)

    def _compute_column_statistics(self, column: int, values: Array, posteriors: Array) -> Array:
        """Return the weights, and the sums of the cosines and of the sines."""
        return sum_features(kernels.compute_features(values, True), posteriors)

    @functools.cached_property
    def _affine_maps(self) -> Array:
        """The (d, m, 1, 3) coefficients of 1, cos x and sin x in the log density."""
        means, concentrations = self._as_matrices(self.means, self.concentrations)
        constants = -concentrations - log(math.tau * i0e(concentrations))
        coefficients = np.array([constants, concentrations * np.cos(means), concentrations * np.sin(means)])
        return np.ascontiguousarray(coefficients.T[:, :, None])
