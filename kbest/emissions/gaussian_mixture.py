"""Mixtures of normal distributions."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array
from kbest.emissions._kernels import kernels
from kbest.emissions._parameters import estimate_variances
from kbest.emissions.family import Family, Statistics
from kbest.emissions.gaussian import (
    Gaussian,
    count_covariance_parameters,
    estimate_covariances,
    initialize_covariance,
)
from kbest.emissions.safeguards import Safeguards, divide_or_default
from kbest.emissions.table import check_distributions


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class GaussianMixture(Family):
    """A mixture of c normal distributions over d features for each of m states.

    Pass exactly one of `variances` and `covariances`. Its shape selects the covariance type, which training preserves.

    Parameters
    ----------
    weights : array_like of shape (m, c)
        The mixture weights. Each row sums to 1.
    means : array_like of shape (m, c, d) or (m, c)
        The shape (m, c) is for univariate inputs.
    variances : array_like of shape (m, c, d) or (m, c), or float, optional
        Diagonal or spherical covariances. A scalar initializes every diagonal entry.
    covariances : array_like of shape (m, c, d, d) or (m, d, d), optional
        Full covariances, or one tied matrix for each state's components.

    Raises
    ------
    ValueError
        If a shape or a weight is invalid, a value is not finite, or a covariance is not positive definite.
    """

    weights: Array
    means: Array
    _: KW_ONLY
    variances: Array | None = None
    covariances: Array | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            weights: ArrayLike,
            means: ArrayLike,
            *,
            variances: ArrayLike | None = None,
            covariances: ArrayLike | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        check_distributions(self._set_array("weights", ("states", "components")), "weights")
        m, c = self.weights.shape
        self._set_array("means", (m, c), (m, c, "features"))
        initialize_covariance(self, (m, c))

    @property
    def n_tracks(self) -> int:
        return self.means.size // self.weights.size

    @property
    def n_parameters(self) -> int:
        return self.weights.size - len(self) + self.means.size + count_covariance_parameters(self)

    def log_densities(self, x: Array) -> Array:
        return _compute_logsumexp(self._compute_component_densities(Gaussian.log_densities, x))

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Return the components' total weights, followed by their Gaussian statistics."""
        return self._compute_statistics(Gaussian.log_densities, Gaussian.statistics, x, posteriors)

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> GaussianMixture:
        """Re-estimate with covariances centred on the previous means, as hmmlearn does. The optima are the same."""
        counts, weights, sums, products = statistics
        means = self.means + divide_or_default(sums, weights, 0.0).reshape(self.means.shape)
        if self.covariances is None:
            assert self.variances is not None
            arguments = {"variances": estimate_variances(products, weights, self.variances, safeguards)}
        else:
            arguments = {"covariances": estimate_covariances(products, weights, self.covariances, safeguards)}
        return GaussianMixture(safeguards.probabilities(counts, self.weights), means, **arguments)

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        cumulative_weights = self.weights.cumsum(axis=1)
        component_indices = (
            cumulative_weights[states, :-1] <= cumulative_weights[states, -1:] * generator.random((len(states), 1))
        ).sum(axis=1)
        x = np.empty((len(states), *self.means.shape[2:]))
        for index, component in enumerate(self._components):
            x[component_indices == index] = component.sample(states[component_indices == index], generator)
        return x

    def compute_moments(self) -> tuple[Array, Array]:
        means, variances = np.stack([component.compute_moments() for component in self._components], axis=1)
        weights = self.weights.T[:, :, None]
        mixture_means = (weights * means).sum(axis=0)
        return mixture_means, (weights * (variances + (means - mixture_means) ** 2)).sum(axis=0)

    def partial_log_densities(self, x: Array) -> Array:
        return _compute_logsumexp(self._compute_component_densities(Gaussian.partial_log_densities, x))

    def partial_statistics(self, x: Array, posteriors: Array) -> Statistics:
        return self._compute_statistics(Gaussian.partial_log_densities, Gaussian.partial_statistics, x, posteriors)

    def expected_statistics(self, source: GaussianMixture) -> Statistics:
        by_component = _stack_components(
            list(map(Gaussian.expected_statistics, self._components, source._components, strict=True))
        )
        return source.weights, *((part.T * source.weights.T).T for part in by_component)

    @functools.cached_property
    def _components(self) -> list[Gaussian]:
        """For each component index, a `Gaussian` over all states."""
        means = self.means.swapaxes(0, 1)
        if self.covariances is None:
            assert self.variances is not None
            return [Gaussian(means[k], variances=self.variances[:, k]) for k in range(len(means))]
        is_tied = self.covariances.ndim == 3
        return [
            Gaussian(means[k], covariances=self.covariances if is_tied else self.covariances[:, k])
            for k in range(len(means))
        ]

    def _compute_component_densities(self, log_densities: Callable[[Gaussian, Array], Array], x: Array) -> list[Array]:
        """Return the log of each component's weighted density."""
        parts = [log_densities(component, x) for component in self._components]
        for part, log_weights in zip(parts, log(self.weights.T), strict=True):
            part += log_weights
        return parts

    def _compute_statistics(
        self,
        log_densities: Callable[[Gaussian, Array], Array],
        statistics: Callable[[Gaussian, Array, Array], Statistics],
        x: Array,
        posteriors: Array,
    ) -> Statistics:
        parts = self._compute_component_densities(log_densities, x)
        total = _compute_logsumexp(parts).ravel()
        weights = np.ascontiguousarray(posteriors, float).reshape(total.shape)
        for part in parts:
            kernels.compute_responsibilities(part.ravel(), total, weights)
        by_component = [statistics(component, x, part) for component, part in zip(self._components, parts, strict=True)]
        return np.stack([np.ones(len(x)) @ part for part in parts], axis=1), *_stack_components(by_component)


def _compute_logsumexp(parts: list[Array]) -> Array:
    total = parts[0].copy()
    for part in parts[1:]:
        kernels.log_add(total.ravel(), part.ravel())
    return total


def _stack_components(by_component: list[Statistics]) -> Statistics:
    return tuple(np.stack(parts, axis=1) for parts in zip(*by_component, strict=True))
