"""Negative binomial distributions."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest.emissions._kernels import kernels
from kbest.emissions.columnwise import ColumnFamily
from kbest.emissions.family import Statistics
from kbest.emissions.numerics import compute_digamma_remainder, compute_stirling_remainder, maximize_unimodal
from kbest.emissions.safeguards import MIN_PROBABILITY, Safeguards, divide_or_default

_MIN_SIZE = 1e-4
_MAX_SIZE_PER_MEAN = 1e6  # the variance is then the Poisson's, to 6 digits
_TABLE_LENGTH = 256  # from here the kernel's asymptotic series is exact to rounding
_EXACT_COUNT_LIMIT, _BINS_PER_OCTAVE, _NODES_PER_BIN = kernels.COUNT_HISTOGRAM_LAYOUT
# In each bin, weights on Chebyshev nodes that have the moments of its counts give sums of any smooth function.
_NODES = np.cos(np.pi * (np.arange(_NODES_PER_BIN) + 0.5) / _NODES_PER_BIN)
_MOMENTS_TO_WEIGHTS = np.linalg.inv(np.vander(_NODES, increasing=True))


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class NegativeBinomial(ColumnFamily):
    """Independent overdispersed counts in d features for each of m states.

    Parameters
    ----------
    means : array_like of shape (m, d) or (m,)
        The mean counts.
    sizes : array_like with the shape of `means`, or float
        The variance is `means + means**2 / sizes`, so a large size approaches the Poisson distribution.
        SciPy's `nbinom` has n = `sizes` and p = `sizes / (sizes + means)`.

    Raises
    ------
    ValueError
        If a shape is invalid, a mean is negative, or a size is not positive.

    Examples
    --------
    >>> kbest.emissions.NegativeBinomial([2, 10], sizes=4).compute_moments()[1].tolist()
    [[3.0], [35.0]]
    """

    means: Array
    sizes: Array

    if TYPE_CHECKING:

        def __init__(self, means: ArrayLike, sizes: ArrayLike) -> None: ...

    values = "counts"

    def __post_init__(self) -> None:
        self._set_parameter("means", allows_zero=True)
        self._set_parameter("sizes")

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> NegativeBinomial:
        counts, count_weights = _convert_histogram(statistics[0])
        weights = count_weights.sum(axis=2)
        means, sizes = self._as_matrices(self.means, self.sizes)
        if "means" not in safeguards.frozen:
            pseudocount = safeguards.pseudocount  # a floor on the total count, as for a Poisson rate
            floor = MIN_PROBABILITY if pseudocount is None else divide_or_default(pseudocount, weights, 0.0)
            means = np.maximum(divide_or_default(count_weights @ counts, weights, means), np.minimum(means, floor))
        if "sizes" in safeguards.frozen:
            return self._replace_matrices(means=means)

        def compute_derivatives(sizes: Array) -> tuple[Array, Array]:
            totals, expected_totals = counts + sizes[:, :, None], (means + sizes)[:, :, None]
            excess = (counts - means[:, :, None]) / expected_totals
            remainders, slopes = compute_digamma_remainder(totals)  # counts[0] is 0
            logs = np.where(excess > -0.5, np.log1p(np.maximum(excess, -0.5)), np.log(totals / expected_totals))
            scores = logs - excess + remainders - remainders[:, :, :1]
            curvatures = excess**2 / totals + slopes - slopes[:, :, :1]
            return np.vecdot(count_weights, scores), np.vecdot(count_weights, curvatures)

        limits = np.minimum(sizes, _MIN_SIZE), np.maximum(sizes, _MAX_SIZE_PER_MEAN * np.maximum(means, 1))
        # Without positive counts the size is not identifiable.
        count_weights = count_weights * count_weights[:, :, 1:].any(axis=2, keepdims=True)
        return self._replace_matrices(means=means, sizes=maximize_unimodal(compute_derivatives, sizes, *limits))

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        return generator.poisson(generator.gamma(self.sizes[states], (self.means / self.sizes)[states]))

    def compute_moments(self) -> tuple[Array, Array]:
        means, sizes = self._as_matrices(self.means, self.sizes)
        return means, means + means**2 / sizes

    def _compute_column_densities(self, column: int, values: Array) -> Array:
        tables, parameters = self._kernel_arguments
        return kernels.compute_count_densities(values, tables[column], parameters[column])

    def _compute_column_statistics(self, column: int, values: Array, posteriors: Array) -> Array:
        return kernels.compute_count_histogram(values, posteriors)

    @functools.cached_property
    def _kernel_arguments(self) -> tuple[Array, Array]:
        """The (d, counts, m) log probabilities of small counts, by their recurrence, and (d, m, 3) parameters."""
        means, sizes = (matrix.T for matrix in self._as_matrices(self.means, self.sizes))
        counts = np.arange(1.0, _TABLE_LENGTH)[:, None, None]
        steps = log((counts - 1 + sizes) / counts * (means / (means + sizes)))
        tables = np.concatenate([[-sizes * np.log1p(means / sizes)], steps]).cumsum(axis=0)
        constants = np.where(means > 0, log(sizes / math.tau) / 2 - compute_stirling_remainder(sizes), -np.inf)
        return tables.swapaxes(0, 1).copy(), np.stack([means, sizes, constants], axis=2)


def _convert_histogram(histogram: Array) -> tuple[Array, Array]:
    """Return k counts, of which the first is 0, and their (m, d, k) weights, for `compute_count_histogram`'s result."""
    exact_weights = histogram[:, :, :_EXACT_COUNT_LIMIT]
    counts = np.append(0, 1 + np.flatnonzero(exact_weights[:, :, 1:].any(axis=(0, 1))))
    moments = histogram[:, :, _EXACT_COUNT_LIMIT:].reshape(*histogram.shape[:2], -1, _NODES_PER_BIN)
    bins = np.flatnonzero(moments[..., 0].any(axis=(0, 1)))
    octaves, offsets = np.divmod(bins[:, None], _BINS_PER_OCTAVE)
    nodes = _EXACT_COUNT_LIMIT * 2.0**octaves * (1 + (offsets + (_NODES + 1) / 2) / _BINS_PER_OCTAVE)
    node_weights = (moments[:, :, bins] @ _MOMENTS_TO_WEIGHTS).reshape(*histogram.shape[:2], nodes.size)
    return np.append(counts, nodes), np.concatenate([exact_weights[:, :, counts], node_weights], axis=2)
