"""Marginalization over missing features and unknown contexts, against direct computation."""

import itertools

import numpy as np
import pytest
from instrumentation import trace_memory
from numpy.testing import assert_allclose
from scipy import stats

from kbest import DNA, HMM
from kbest.emissions import Gaussian, Markov


@pytest.mark.parametrize(("d", "missing_fraction"), [(2, 0.4), (12, 0.7), (50, 0.05)])
def test_full_covariance_matches_conditioning_on_each_row(d, missing_fraction):
    rng = np.random.default_rng(0)
    roots, x, posteriors = rng.normal(size=(2, d, d + 3)), rng.normal(size=(40, d)), rng.random((40, 2))
    family = Gaussian(rng.normal(size=(2, d)), covariances=roots @ roots.mT)
    x[rng.random(x.shape) < missing_fraction] = np.nan
    x = x[~np.isnan(x).all(axis=1)]
    densities, sums, products = np.zeros((len(x), 2)), np.zeros((2, d)), np.zeros((2, d, d))
    for row, state in np.ndindex(densities.shape):
        observed, covariance = ~np.isnan(x[row]), family.covariances[state]
        residual, block = (x[row] - family.means[state])[observed], covariance[observed][:, observed]
        densities[row, state] = stats.multivariate_normal.logpdf(residual, cov=block)
        slopes = np.linalg.solve(block, covariance[observed])
        imputed, weight = residual @ slopes, posteriors[row, state]
        sums[state] += weight * imputed
        products[state] += weight * (np.outer(imputed, imputed) + covariance - covariance[:, observed] @ slopes)
    assert_allclose(family.partial_log_densities(x), densities, rtol=1e-11)
    for actual, expected in zip(family.partial_statistics(x, posteriors[: len(x)])[1:], (sums, products), strict=True):
        assert_allclose(actual, expected, atol=1e-9)


def test_marginal_density_is_accurate_when_collinear_features_are_missing():
    covariance = np.array([[1, 1, 0.5], [1, 1 + 1e-12, 0.5], [0.5, 0.5, 1]])
    densities = Gaussian([[0, 0, 0]], covariances=covariance).partial_log_densities(np.array([[np.nan, np.nan, 2]]))
    assert_allclose(densities, stats.norm.logpdf(2), atol=1e-7)


@pytest.mark.parametrize("order", [0, 1, 3])
def test_markov_matches_enumeration_of_ambiguous_windows(order):
    rng = np.random.default_rng(order)
    family = Markov(rng.dirichlet(np.ones(4), (2, *[4] * order)), order, alphabet=DNA)
    x, members = "RACNNNNNGTNAYNCAGTC", {"N": range(4), "R": [0, 2], "Y": [1, 3]}
    codes = [members.get(symbol) or ["ACGT".index(symbol)] for symbol in "N" * order + x]
    posteriors, densities, counts = rng.random((len(x), 2)), np.zeros((len(x), 2)), np.zeros_like(family.probabilities)
    for position, state in np.ndindex(densities.shape):
        cells = [(state, *cell) for cell in itertools.product(*codes[position : position + order + 1])]
        total = sum(family.probabilities[cell] for cell in cells)
        densities[position, state] = np.log(total * len(codes[position + order]) / len(cells))
        for cell in cells:
            counts[cell] += posteriors[position, state] * family.probabilities[cell] / total
    assert_allclose(family.log_densities(family.read(x)), densities, atol=1e-13)
    assert_allclose(family.statistics(family.read(x), posteriors)[0], counts, atol=1e-13)


def test_short_read_does_not_expand_its_unknown_context():
    hmm = HMM([[1]], Markov(np.full((1, 4**8, 4), 0.25)), alphabet=DNA)
    hmm.log_likelihood("A")  # fills the cached tables
    with trace_memory() as usage:
        assert hmm.log_likelihood("ACGTACGTAC") == pytest.approx(10 * np.log(0.25))
    assert usage.peak_bytes < 4**8
