"""Student's t distributions.

The usual M step for the degrees of freedom converges very slowly, since it bounds log(1 + e) by e. Here e is the
relative change of an observation's 1 + t², where t = (x - mean) / width and width² = degrees of freedom * scale². This
M step also uses log(1 + e) <= e - e²/2 + e³/3, and takes the candidate with the highest lower bound on the likelihood.
"""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import betaln, digamma

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest.emissions._kernels import kernels
from kbest.emissions.columnwise import ColumnFamily
from kbest.emissions.family import Statistics
from kbest.emissions.safeguards import Safeguards, divide_or_default

_MIN_DEGREES, _MAX_DEGREES = 0.5, 1000.0
_LOG_STEPS = 0.5 ** np.arange(14)
# The factors on the usual estimate of 1 / width². The first candidate is the usual M step.
_CANDIDATE_FACTORS = np.exp([0, 0, *_LOG_STEPS, *-_LOG_STEPS])[:, None, None]


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class StudentT(ColumnFamily):
    """Independent Student's t distributions of d heavy-tailed features for each of m states.

    Parameters
    ----------
    means : array_like of shape (m, d) or (m,)
        The locations.
    scales : array_like with the shape of `means`, or float
        The scales. With v > 2 degrees of freedom, the variance is `scales**2 * v / (v - 2)`.
    degrees_of_freedom : array_like with the shape of `means`, or float
        Training estimates them, from 0.5 to 1,000.

    Raises
    ------
    ValueError
        If a shape is invalid, a value is not finite, or a scale or the degrees of freedom are not positive.

    Examples
    --------
    >>> family = kbest.emissions.StudentT([0, 5], scales=1, degrees_of_freedom=3)
    >>> kbest.HMM([[0.9, 0.1], [0.1, 0.9]], family).decode([0, 40, 0, 5, 5])[0].states.tolist()
    [0, 0, 0, 1, 1]
    """

    means: Array
    scales: Array
    degrees_of_freedom: Array

    if TYPE_CHECKING:

        def __init__(self, means: ArrayLike, scales: ArrayLike, degrees_of_freedom: ArrayLike) -> None: ...

    def __post_init__(self) -> None:
        self._set_array("means", ("states",), ("states", "features"))
        self._set_parameter("scales")
        self._set_parameter("degrees_of_freedom")

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> StudentT:
        means, scales, degrees = self._as_matrices(self.means, self.scales, self.degrees_of_freedom)
        sums, frozen = statistics[0].transpose(2, 0, 1), safeguards.frozen
        weights = sums[1] + sums[2]
        log_term, a, *moments = divide_or_default(sums, weights, 1.0)  # see compute_student_moments
        v, g = moments[0], moments[3]
        shifts = np.zeros(means.shape) if "means" in frozen else divide_or_default(g, a, 0.0)  # in widths
        mean_squares = np.maximum(v - shifts * g + 1e-14 * v, 1e-200)

        def bound_log_term(ratios: Array) -> Array:
            """Bound the mean log(1 + t²) after the shift, with 1 / width² multiplied by `ratios`."""
            return log_term + np.fmin(ratios * mean_squares - v, _bound_log_change(ratios, shifts, *moments))

        ratios = _CANDIDATE_FACTORS / ((degrees + 1) * mean_squares)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            new_degrees = np.broadcast_to(degrees, ratios.shape).copy()
            if "degrees_of_freedom" not in frozen:
                if "scales" in frozen:
                    new_degrees *= _CANDIDATE_FACTORS
                else:
                    new_degrees[1:] = _solve_degrees(degrees, bound_log_term(ratios[1:]))
                new_degrees = np.clip(new_degrees, np.minimum(degrees, _MIN_DEGREES), np.maximum(degrees, _MAX_DEGREES))
            variances = np.broadcast_to(scales**2, ratios.shape)
            if "scales" not in frozen:
                variances = safeguards.variances(variances * degrees / (ratios * new_degrees), variances, weights)
            ratios = scales**2 / variances * degrees / new_degrees
            bounds = np.log(ratios) / 2 - betaln(new_degrees / 2, 0.5) - (new_degrees + 1) / 2 * bound_log_term(ratios)
        best = (np.where(np.isfinite(bounds), bounds, -np.inf).argmax(axis=0), *np.indices(means.shape))
        has_weight = weights > 0
        return self._replace_matrices(
            means=means + has_weight * shifts * scales * np.sqrt(degrees),
            scales=scales if "scales" in frozen else np.where(has_weight, np.sqrt(variances[best]), scales),
            degrees_of_freedom=np.where(has_weight, new_degrees[best], degrees),
        )

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        return self.means[states] + self.scales[states] * generator.standard_t(self.degrees_of_freedom[states])

    def compute_moments(self) -> tuple[Array, Array]:
        means, scales, degrees = self._as_matrices(self.means, self.scales, self.degrees_of_freedom)
        variances = divide_or_default(scales**2 * degrees, degrees - 2, np.inf)
        return np.where(degrees > 1, means, np.nan), np.where(degrees > 1, variances, np.nan)

    def _compute_column_densities(self, column: int, values: Array) -> Array:
        return kernels.compute_student_densities(values, self._kernel_parameters[column])

    def _compute_column_statistics(self, column: int, values: Array, posteriors: Array) -> Array:
        return kernels.compute_student_moments(values, posteriors, self._kernel_parameters[column])

    @functools.cached_property
    def _kernel_parameters(self) -> Array:
        """The (d, m, 4) mean, inverse width, exponent and log normalizing constant."""
        means, scales, degrees = self._as_matrices(self.means, self.scales, self.degrees_of_freedom)
        widths = scales * np.sqrt(degrees)
        return np.array([means, 1 / widths, (degrees + 1) / 2, -log(widths) - betaln(degrees / 2, 0.5)]).T


def _bound_log_change(ratios: Array, shifts: Array, *moments: Array) -> Array:
    """Return the mean of e - e²/2 + e³/3, where e = p + q v + r g and g² = v - v², or inf if it is inaccurate."""
    v, v2, v3, g, gv, gv2 = moments
    p, r = ratios * shifts**2, -2 * ratios * shifts
    q = ratios - 1 - p
    linear, quadratic = 1 - p + p * p, p - 0.5  # the Taylor coefficients of the cubic at p
    first = q * v + r * g
    second = q * (q * v2 + 2 * r * gv) + r * r * (v - v2)
    third = q * q * (q * v3 + 3 * r * gv2) + r * r * (3 * q * (v2 - v3) + r * (gv - gv2))
    bound = p * (1 - p / 2 + p * p / 3) + linear * first + quadratic * second + third / 3
    return np.where(p + ratios < 100, bound, math.inf)


def _solve_degrees(degrees: Array, log_terms: Array) -> Array:
    """Approach the v at which digamma((v + 1) / 2) - digamma(v / 2), whose reciprocal is nearly v, is `log_terms`."""
    targets = 1 / np.maximum(log_terms, 1e-12)
    for _ in range(3):
        degrees = np.maximum(degrees + targets - 1 / (digamma((degrees + 1) / 2) - digamma(degrees / 2)), 0.1)
        degrees = np.minimum(degrees, 1e6)
    return degrees
