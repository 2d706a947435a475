"""Variance floors, and the monotonicity of training under them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kbest import HMM
from kbest.emissions import Gaussian, GaussianMixture, Safeguards
from kbest.fitting.clustering import create_safeguards

TRANSITIONS = [[0.95, 0.05], [0.05, 0.95]]


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_two_valued_column_keeps_the_quantization_floor(covariance):
    states = np.arange(500) // 50 % 2
    x = np.c_[np.random.default_rng(0).normal(3 * states), np.arange(500) % 7 > 4]
    model = HMM.from_data([x], 2, covariance=covariance).fit([x]).model
    family = model.emissions
    variances = family.variances if covariance == "diagonal" else family.covariances.diagonal(0, 1, 2)
    assert variances[:, 1].min() >= 1 / 12
    assert abs(np.mean(model.decode(x)[0].states == states) - 0.5) > 0.48


def test_rounding_variance_uses_the_smallest_gap_between_repeated_observed_values():
    index = np.arange(60)
    columns = [
        index % 2,
        np.choose(index % 3, [0, 2, 9]),
        np.full(60, 7),
        np.sqrt(index),
        np.where(index < 2, index, -1),
    ]
    rows = np.ma.masked_less(np.column_stack(columns), 0)
    assert_allclose(create_safeguards(rows, None).rounding, [1 / 12, 4 / 12, 0, 0, 0])


@pytest.mark.parametrize("covariance", ["diagonal", "spherical", "full", "tied"])
@pytest.mark.parametrize("is_mixture", [False, True])
@pytest.mark.parametrize("deviation", [1e-5, 1e-12])
def test_history_is_monotonic_from_a_variance_below_the_floor(covariance, is_mixture, deviation):
    variances = np.array([[1, 1], [deviation**2, 1]])
    arrays = {
        "diagonal": {"variances": variances},
        "spherical": {"variances": variances[:, 0]},
        "full": {"covariances": variances[:, None] * np.eye(2)},
        "tied": {"covariances": np.diag(variances[1])},
    }[covariance]
    means = np.array([[3.0, 3], [0, 0]])
    if is_mixture:
        arrays = {key: np.stack([value, value], axis=0 if covariance == "tied" else 1) for key, value in arrays.items()}
        family = GaussianMixture(np.full((2, 2), 0.5), np.stack([means, means + 4], axis=1), **arrays)
    else:
        family = Gaussian(means, **arrays)
    hmm = HMM(TRANSITIONS, family)
    states = np.arange(1000) // 50 % 10 == 0
    x = family.sample(states.astype(int), np.random.default_rng(0))
    history = hmm.fit([x], pseudocount=0, max_iterations=8, tolerance=0).history
    assert np.diff(history).min() > -1e-3


def test_floored_covariance_is_the_constrained_maximum_and_never_worse_than_the_previous_one():
    def compute_loss(covariance, estimate):
        return np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, estimate))

    rng = np.random.default_rng(0)
    for _ in range(200):
        deviations = 10 ** rng.uniform(-1, 1, 3)
        safeguards, scales = Safeguards(None, deviations, deviations**2), np.outer(deviations, deviations)
        root, previous_root = rng.normal(size=(3, 2)), rng.normal(size=(3, 4))
        estimate, previous = root @ root.T * scales, previous_root @ previous_root.T * scales
        values, vectors = np.linalg.eigh(estimate / scales)
        expected = (vectors * np.maximum(values, 1)) @ vectors.T
        actual = safeguards.covariances(estimate, 2 * np.diag(deviations**2), np.array(50))
        assert_allclose(actual / scales, expected, atol=1e-10)
        actual = safeguards.covariances(estimate, previous, np.array(50))
        assert compute_loss(actual, estimate) <= compute_loss(previous, estimate) + 1e-10
