"""Bernoulli distributions."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.support.logarithm import log
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, raise_on_invalid
from kbest.emissions._kernels import kernels
from kbest.emissions._parameters import create_family
from kbest.emissions.family import Family, Statistics
from kbest.emissions.safeguards import Safeguards


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class Bernoulli(Family):
    """Independent binary values in d features for each of m states.

    Parameters
    ----------
    probabilities : array_like of shape (m, d) or (m,)
        The probability of a 1. The shape (m,) is for univariate inputs.

    Raises
    ------
    ValueError
        If the shape is invalid, or a probability is not from 0 to 1.
    """

    probabilities: Array

    if TYPE_CHECKING:

        def __init__(self, probabilities: ArrayLike) -> None: ...

    values = "binary"

    def __post_init__(self) -> None:
        probabilities = self._set_array("probabilities", ("states",), ("states", "features"))
        raise_on_invalid(
            probabilities, (probabilities < 0) | (probabilities > 1), "probabilities", "which is not a probability"
        )

    @property
    def n_tracks(self) -> int:
        return self.probabilities.size // len(self.probabilities)

    def log_densities(self, x: Array) -> Array:
        m = len(self.probabilities)
        return kernels.compute_linear_scores(
            self._encode_outcomes(x), log(self._outcome_probabilities).reshape(m, -1), np.zeros(m), False
        )

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Return the counts of zeros and of ones, per feature."""
        return ((posteriors.T @ self._encode_outcomes(x)).reshape(self._outcome_probabilities.shape),)

    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Bernoulli:
        estimates = safeguards.probabilities(statistics[0], self._outcome_probabilities)
        return create_family(Bernoulli, {"probabilities": estimates[:, :, 1].reshape(self.probabilities.shape)})

    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        return generator.binomial(1, self.probabilities[states])

    def compute_moments(self) -> tuple[Array, Array]:
        return self._outcome_probabilities[:, :, 1], self._outcome_probabilities.prod(axis=2)

    def expected_statistics(self, source: Bernoulli) -> Statistics:
        return (source._outcome_probabilities,)

    # NaN encodes as neither outcome, so missing values need no separate code.
    partial_log_densities = log_densities
    partial_statistics = statistics

    @functools.cached_property
    def _outcome_probabilities(self) -> Array:
        """The (m, d, 2) probabilities of 0 and of 1."""
        ones = self.probabilities.reshape(len(self.probabilities), -1)
        return np.stack([1 - ones, ones], axis=2)

    def _encode_outcomes(self, x: Array) -> Array:
        """Return the (n, 2 d) one-hot encoding of each feature."""
        x = self.as_block(x)
        outcomes = np.empty((len(x), 2 * self.n_tracks))
        outcomes[:, 0::2], outcomes[:, 1::2] = x == 0, x == 1
        return outcomes
