"""Priors over emissions and transitions. The constant and background priors are one-component mixtures."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest._pickling.versioning import export_from
from kbest.definitions.alphabet import PROTEIN, Alphabet
from kbest.profile import published
from kbest.profile.options import PRIORS, PriorName

MAX_COUNT = 1e9  # Far above this, rounding errors exceed the differences between a mixture's components.
BITS_PER_COLUMN = 0.59
BITS_PER_PROFILE = 45.0

# Pseudocounts of transitions, [from][to] in the order match, insert, delete: HMMER 3's, rounded.
TRANSITION_PSEUDOCOUNTS = np.array([[0.79, 0.028, 0.014], [0.16, 0.13, 0.0], [0.9, 0.0, 0.56]])


@export_from("kbest.profile")
class DirichletMixture:
    """A mixture of Dirichlet distributions, as a prior over symbol frequencies.

    Parameters
    ----------
    weights : array_like of shape (components,)
        The mixture weights, which are normalized.
    alphas : array_like of shape (components, symbols)
        The concentration parameters.

    Raises
    ------
    ValueError
        If the shapes differ, or a value is not positive and finite.
    """

    def __init__(self, weights: ArrayLike, alphas: ArrayLike) -> None:
        weights = np.array(weights, dtype=float)
        self.alphas = np.array(alphas, dtype=float)
        if self.alphas.ndim != 2 or weights.shape != self.alphas.shape[:1]:
            raise ValueError(
                f"alphas must have one row per weight, but the shapes are {self.alphas.shape} and {weights.shape}"
            )
        if not all(np.all(np.isfinite(values) & (values > 0)) for values in (weights, self.alphas)):
            raise ValueError("every value of weights and alphas must be positive and finite")
        self.weights = weights / weights.sum()

    def posterior_mean(self, counts: ArrayLike) -> NDArray[np.float64]:
        """Return the posterior mean of the symbol frequencies.

        Parameters
        ----------
        counts : array_like of shape (..., symbols)
            The observed counts.

        Returns
        -------
        ndarray of shape (..., symbols)
        """
        counts = np.asarray(counts, dtype=float)
        joint = self._compute_log_joint(counts)
        responsibilities = np.exp(joint - np.logaddexp.reduce(joint, axis=-1, keepdims=True))
        responsibilities /= counts.sum(axis=-1, keepdims=True) + self.alphas.sum(axis=1)
        return counts * responsibilities.sum(axis=-1, keepdims=True) + responsibilities @ self.alphas

    def log_evidence(self, counts: ArrayLike) -> NDArray[np.float64]:
        """Return the log marginal likelihood of one sequence of symbols.

        Parameters
        ----------
        counts : array_like of shape (..., symbols)
            The counts of its symbols.

        Returns
        -------
        ndarray of shape (...)
        """
        return np.logaddexp.reduce(self._compute_log_joint(np.asarray(counts, dtype=float)), axis=-1)

    def _compute_log_joint(self, counts: NDArray[np.float64]) -> NDArray[np.float64]:
        return (
            np.log(self.weights) + compute_log_beta(counts[..., None, :] + self.alphas) - compute_log_beta(self.alphas)
        )


BLOCKS9 = DirichletMixture(published.BLOCKS9_WEIGHTS, published.BLOCKS9_ALPHAS)


def compute_log_beta(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the log of the multivariate beta function, along the last axis."""
    return compute_log_gamma(values).sum(axis=-1) - compute_log_gamma(values.sum(axis=-1))


def compute_log_gamma(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `math.lgamma` of a positive array, which NumPy lacks, to 1e-9: Stirling's series at x + 6."""
    shifted = x + 6
    pair = x * (x + 5)
    rising_factorial = pair * (pair + 4) * (pair + 6)  # x (x + 1) ... (x + 5)
    inverse_square = 1 / (shifted * shifted)
    series = 1 / 12 - inverse_square * (1 / 360 - inverse_square * (1 / 1260 - inverse_square / 1680))
    stirling = (shifted - 0.5) * np.log(shifted) - shifted + 0.5 * math.log(2 * math.pi) + series / shifted
    return stirling - np.log(rising_factorial)


def get_default_background(alphabet: Alphabet) -> NDArray[np.float64]:
    """Return the composition of Swiss-Prot for proteins, and uniform frequencies for any other alphabet."""
    frequencies = published.SWISS_PROT_COMPOSITION if alphabet == PROTEIN else np.ones(len(alphabet))
    return frequencies / frequencies.sum()


def resolve_prior(
    prior: PriorName | DirichletMixture | None,
    pseudocount: float | None,
    alphabet: Alphabet,
    background: NDArray[np.float64],
) -> DirichletMixture:
    """Return the mixture that the `prior` and `pseudocount` options of `build` and `refine` select."""
    if prior is None:
        prior = "blocks9" if alphabet == PROTEIN and pseudocount is None else "background"
    if prior in ("background", "constant"):
        pseudocount = 1.0 if pseudocount is None else pseudocount
        if not 0 < pseudocount <= MAX_COUNT:
            raise ValueError(f"pseudocount must be positive and at most {MAX_COUNT:g}, not {pseudocount}")
        shape = background if prior == "background" else np.ones(len(alphabet))
        return DirichletMixture([1.0], [pseudocount * shape])
    if prior == "blocks9":
        if alphabet != PROTEIN:
            raise ValueError("prior='blocks9' is for proteins: use 'background' or 'constant'")
        prior = BLOCKS9
    if not isinstance(prior, DirichletMixture):
        raise ValueError(f"prior must be one of {PRIORS} or a DirichletMixture, not {prior!r}")
    if pseudocount is not None:
        raise ValueError(f"pseudocount={pseudocount} requires prior='background' or 'constant', not a mixture")
    if prior.alphas.shape[1] != len(alphabet):
        raise ValueError(f"prior must have {len(alphabet)} symbols, as the alphabet has, not {prior.alphas.shape[1]}")
    return prior


def compute_entropy_scale(
    emission_counts: NDArray[np.float64], prior: DirichletMixture, background: NDArray[np.float64]
) -> float:
    """Return the factor, at most 1, that scales the counts to a target relative entropy (entropy weighting).

    Related sequences are not independent observations: unscaled counts give a profile that detects only close homologs.
    As in HMMER, the target per column is higher for a short profile, so that a hit can reach significance.
    """
    length = len(emission_counts)
    target = max(BITS_PER_COLUMN, (BITS_PER_PROFILE + math.log2(length * (length + 1) / 2)) / length)

    def compute_excess_bits(log_scale: float) -> float:
        match = prior.posterior_mean(emission_counts * math.exp(log_scale))
        return float(np.sum(match * np.log2(match / background))) / length - target

    high_excess = compute_excess_bits(high := 0.0)
    if high_excess <= 0:
        return 1.0
    low_excess = compute_excess_bits(low := math.log(0.01 / max(1, emission_counts.sum(axis=1).max())))
    if low_excess >= 0:  # The prior's own relative entropy exceeds the target.
        return 1.0
    for _ in range(6):
        middle = (low + high) / 2
        if (middle_excess := compute_excess_bits(middle)) > 0:
            high, high_excess = middle, middle_excess
        else:
            low, low_excess = middle, middle_excess
    return math.exp(np.interp(0, [low_excess, high_excess], [low, high]))


def estimate_transitions(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return transition probabilities from (nodes, 3, 3) counts."""
    totals = counts + TRANSITION_PSEUDOCOUNTS
    totals[-1, :, 2] = 0  # no delete state follows the last node
    return totals / totals.sum(axis=2, keepdims=True)
