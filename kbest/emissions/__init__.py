"""Emission families: the distribution of each state, and its estimation. Subclass `Family` to add one."""

from kbest.emissions.family import Family
from kbest.emissions.safeguards import Safeguards
from kbest.emissions.table import Table
lazy from kbest.emissions.bernoulli import Bernoulli
lazy from kbest.emissions.gamma import Gamma
lazy from kbest.emissions.gaussian import Gaussian
lazy from kbest.emissions.gaussian_mixture import GaussianMixture
lazy from kbest.emissions.independent import Independent
lazy from kbest.emissions.markov import Markov
lazy from kbest.emissions.negative_binomial import NegativeBinomial
lazy from kbest.emissions.poisson import Poisson
lazy from kbest.emissions.reader import LazyDensities as LazyDensities
lazy from kbest.emissions.regression import Regression
lazy from kbest.emissions.student_t import StudentT
lazy from kbest.emissions.von_mises import VonMises

__all__ = [
    "Bernoulli", "Family", "Gamma", "Gaussian", "GaussianMixture", "Independent", "Markov", "NegativeBinomial",
    "Poisson", "Regression", "Safeguards", "StudentT", "Table", "VonMises",
]  # fmt: skip

# The class name of each family that a model file can store, by its name in the file.
STORABLE_FAMILIES = {
    "bernoulli": "Bernoulli",
    "gaussian": "Gaussian",
    "gaussian_mixture": "GaussianMixture",
    "markov": "Markov",
    "poisson": "Poisson",
    "gamma": "Gamma",
    "independent": "Independent",
    "negative_binomial": "NegativeBinomial",
    "regression": "Regression",
    "student_t": "StudentT",
    "von_mises": "VonMises",
}
