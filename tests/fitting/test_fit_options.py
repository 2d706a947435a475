"""The stationary start, frozen parameters, and the summary of a fit."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax

import kbest
from kbest.emissions import Gaussian, GaussianMixture, Poisson

TRANSITIONS = np.array([[0.8, 0.2, 0], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])


@pytest.mark.parametrize(("input_count", "length"), [(1, 60), (40, 2)])
@pytest.mark.parametrize("is_tied", [False, True])
def test_stationary_m_step_is_exact(input_count, length, is_tied):
    def create_matrix(values):
        first, second = softmax([0, values[0]]), softmax([0, *values[1:3]])
        return np.array([[*first, 0], second, second if is_tied else softmax([0, *values[3:]])])

    tying = kbest.Tying(transitions=[[(1, j), (2, j)] for j in range(3)]) if is_tied else None
    model = kbest.HMM(create_matrix([-1, 1, 0, 0, 1]), Poisson([1, 5, 12]), tying=tying)
    xs = [model.generate(length, seed=seed)[0] for seed in range(input_count)]
    counts = copy.replace(model, start=model.stationary_distribution).expected_counts(xs)

    def compute_objective(matrix):
        start = np.linalg.solve((np.eye(3) - matrix + 1).T, np.ones(3))
        return counts.start @ np.log(start) + counts.transitions @ np.log(matrix[model.edges])

    optimum = minimize(lambda values: -compute_objective(create_matrix(values)), np.zeros(5))
    fit = model.fit(xs, start="stationary", max_iterations=1)
    assert compute_objective(fit.model.transitions) == pytest.approx(-optimum.fun, abs=1e-5)
    assert_allclose(fit.model.start @ fit.model.transitions, fit.model.start)
    assert fit.n_parameters == 3 + (3 if is_tied else 5)


@pytest.mark.parametrize("options", [{}, {"pseudocount": 0}, {"method": "viterbi"}, {"restarts": 2, "pseudocount": 1}])
def test_stationary_start_with_a_table_and_an_unvisited_state(options):
    model = kbest.HMM(TRANSITIONS, [[0.9, 0.1, 0], [0.2, 0.8, 0], [0, 0, 1]], alphabet="abc")
    fit = model.fit(["aaaabbbbaaab", "bbbba", "a"], start="stationary", max_iterations=30, **options)
    assert_allclose(fit.model.start @ fit.model.transitions, fit.model.start, atol=1e-12)
    assert "restarts" in options or (np.diff(fit.history) > -1e-6).all()


def test_invalid_options_are_rejected():
    model, xs = kbest.HMM(TRANSITIONS, Poisson([1, 5, 12])), [[1, 2, 9]]
    with pytest.raises(ValueError, match="not unique"):
        copy.replace(model, transitions=np.eye(3)).fit(xs, start="stationary")
    for message, options in {
        "start must be": {"start": "uniform"},
        "do not also freeze": {"start": "stationary", "freeze": ["start"]},
        "freeze has 'means', but .* 'rates'": {"freeze": ["means"]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model.fit(xs, **options)


@pytest.mark.parametrize(
    ("family", "counts"),
    [
        (Gaussian([[0, 1], [2, 3], [4, 0]], variances=2), {"means": 6, "variances": 6}),
        (Gaussian([[0, 1], [2, 3], [4, 0]], covariances=np.eye(2)), {"means": 6, "covariances": 3}),
        (GaussianMixture([[0.4, 0.6]] * 3, [[0, 1], [3, 4], [7, 9]], variances=1), {"weights": 3, "means": 6}),
        (Poisson([1, 5, 12]), {"rates": 3}),
    ],
)
def test_frozen_parameters_keep_their_values_and_do_not_count(family, counts):
    model = kbest.HMM(TRANSITIONS, family)
    xs = [model.generate(300, seed=0)[0]]
    total = model.fit(xs, max_iterations=1).n_parameters
    for name, count in (counts | {"start": 2, "transitions": 5}).items():
        fit = model.fit(xs, freeze=[name], max_iterations=4, restarts=1)
        assert fit.n_parameters == total - count
        assert (np.diff(fit.history) > -1e-9).all()
        for other in [*counts, "start", "transitions"]:
            before, after = (getattr(item.emissions if other in counts else item, other) for item in (model, fit.model))
            assert np.array_equal(before, after) == (other == name)


def test_variance_is_estimated_around_a_frozen_mean():
    x = np.random.default_rng(0).normal(3, size=100)
    fit = kbest.HMM([[1]], Gaussian([1], variances=1)).fit([x], freeze=["means"])
    assert_allclose(fit.model.emissions.variances, np.mean((x - 1) ** 2))


def test_everything_can_be_frozen():
    model = kbest.HMM(TRANSITIONS * 0.9, np.eye(3), end=[0.1] * 3)
    fit = model.fit([[0, 1, 2]], freeze=["start", "transitions", "end", "emissions"])
    assert fit.n_parameters == 0
    assert_array_equal(fit.model.transitions, model.transitions)


def test_summary_shows_parameters_by_state_and_column():
    family = Gaussian([[0, 1], [2, 3], [4, 0]], variances=2)
    model = kbest.HMM(TRANSITIONS, family, states=["low", "mid", "high"], column_names=["u", "v"])
    fit = model.fit([model.generate(50, seed=0)[0]], freeze=["means", "transitions"], max_iterations=1)
    lines = [" ".join(line.split()) for line in str(fit).splitlines()]
    assert {
        "Not converged after 1 iteration",
        f"Log-likelihood {fit.log_likelihood:.3f} AIC {fit.aic:.3f} BIC {fit.bic:.3f}",
        "state low mid high",
        "means[v] 1 3 0",
        "transition to low 0.8000 0.1000 0.3000",
        "mean dwell time 5 3.333 2.5",
    } <= set(lines)


def test_summary_of_a_large_model_is_short():
    model = kbest.HMM(np.full((50, 50), 0.02), np.full((50, 100), 0.01))
    summary = str(model.fit([np.arange(100)], max_iterations=1))
    assert "probabilities: 80 more" in summary
    assert "Only the first 10 states" in summary
