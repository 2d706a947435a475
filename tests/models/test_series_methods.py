"""Forecasts, predictive likelihoods, the stationary distribution and the order of states."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.stats import norm

import kbest
from kbest.emissions import Gaussian, Poisson, Regression


def create_model(seed, state_count=3, **options):
    rng = np.random.default_rng(seed)
    family = Gaussian(rng.normal(size=state_count), variances=rng.uniform(0.5, 2, state_count))
    rows = rng.dirichlet(np.ones(state_count), state_count + 1)
    return kbest.HMM(rows[1:], family, rows[0], **options)


def create_silent_model():
    transitions = [[0.5, 0, 0.5, 0], [0, 0.7, 0, 0.3], [0, 0.4, 0, 0.6], [0.9, 0.1, 0, 0]]
    return kbest.HMM(transitions, Gaussian([0, 2, 9, 9], variances=1), silent=[2, 3])


def append_missing(x, count):
    return np.ma.concatenate([x, np.ma.masked_all(count)])


@pytest.mark.parametrize("model", [create_model(0), create_model(1, 20), create_silent_model()])
def test_predictive_log_likelihoods_are_differences_of_prefixes(model):
    x = append_missing(model.generate(70, seed=0)[0], 1)
    expected = np.diff([0, *(model.log_likelihood(x[:stop]) for stop in range(1, len(x) + 1))])
    assert_allclose(model.compute_predictive_log_likelihoods(x), expected, atol=1e-10)
    assert_allclose(model.compute_predictive_log_likelihoods(x[:1]), expected[:1])


@pytest.mark.parametrize("length", [50, 150_000])
def test_predictive_log_likelihoods_keep_precision_around_outliers(length):
    x = np.random.default_rng(0).normal(size=length)
    x[[7, -3]] = 1e9, -1e4
    model = kbest.HMM([[0.9, 0.1], [0.3, 0.7]], Gaussian([0, 0], variances=1))
    assert_allclose(model.compute_predictive_log_likelihoods(x), norm.logpdf(x), rtol=1e-12)


def test_predictive_log_likelihoods_recover_a_state_that_underflows():
    model = kbest.HMM(np.eye(2), [[1, 0, 0], [0.001, 0.999, 0]], alphabet="abc")
    assert model.compute_predictive_log_likelihoods("a" * 200 + "b")[-1] == pytest.approx(
        np.log(0.999) + 200 * np.log(0.001)
    )
    with pytest.raises(kbest.NoPathError) as error:
        model.compute_predictive_log_likelihoods("abca")
    assert error.value.position == 2


@pytest.mark.parametrize("model", [create_model(0), create_model(0, 300), create_silent_model()])
def test_forecast_matches_filtering_of_missing_values(model):
    x = model.generate(9, seed=0)[0]
    forecast = pickle.loads(pickle.dumps(model.forecast_observations(x, 4)))
    expected, family = model.filter(append_missing(x, 4))[9:], model.emissions
    assert_allclose(forecast.state_probabilities, expected, atol=1e-14)
    assert_allclose(forecast.means, expected @ family.means)
    assert_allclose(forecast.variances, expected @ (family.variances + family.means**2) - forecast.means**2)


def test_forecast_is_conditioned_on_continuing():
    model = kbest.HMM([[0.5, 0.3], [0.1, 0.4]], Poisson([[1, 2], [5, 3]]), end=[0.2, 0.5])
    x = np.ma.concatenate([[[1, 2]], np.ma.masked_all((3, 2))])
    forecast = model.forecast_observations(x[:1], 3)
    assert_allclose(forecast.means, model.filter(x)[1:] @ model.emissions.rates)
    with pytest.raises(ValueError, match="no path continues for 2 steps"):
        kbest.HMM([[0, 1], [0, 0]], np.eye(2), end=[0, 1]).forecast_observations([0], 2)
    with pytest.raises(ValueError, match="horizon"):
        model.forecast_observations(x, 0)


@pytest.mark.filterwarnings("error")
def test_explosive_forecast_overflows_to_infinity_only_in_the_explosive_response():
    family = Regression([[0, 1]], lag_coefficients=[[np.diag([-4, 0.5])]], variances=1)
    forecast = kbest.HMM([[1]], family).forecast_observations([[1, 1], [1, 1]], 600)
    assert_allclose(forecast.variances[249], [16.0**250 / 15, 4 / 3])
    assert_allclose(forecast.means[499], [4.0**500, 2])
    assert_allclose(forecast.means[-2:], [[-np.inf, 2], [np.inf, 2]])
    assert_allclose(forecast.variances[-1], [np.inf, 4 / 3])


def test_forecast_mean_stays_finite_when_only_the_variance_is_explosive():
    family = Regression([1, 1], lag_coefficients=[[100.5], [-99.5]], variances=1)
    forecast = kbest.HMM(np.full((2, 2), 0.5), family).forecast_observations([0, 0], 300)
    assert_allclose([forecast.means[-1], forecast.variances[-1]], [2, np.inf])


def test_forecast_uses_future_covariates():
    coefficients = np.random.default_rng(0).normal(size=(3, 3, 1))
    model = create_model(0, transition_covariates=[0], transition_coefficients=coefficients)
    x = np.ma.array(model.generate(8, seed=0, covariates=np.linspace(-2, 2, 8))[0])
    x[5:, 1] = np.ma.masked
    forecast = model.forecast_observations(x[:5], 3, covariates=x[5:, 0])
    assert_allclose(forecast.state_probabilities, model.filter(x)[5:])
    assert model.compute_predictive_log_likelihoods(x).sum() == pytest.approx(model.log_likelihood(x))
    with pytest.raises(ValueError, match="covariates is required"):
        model.forecast_observations(x, 3)


@pytest.mark.parametrize("model", [create_model(0), create_model(0, 1), create_model(0, 300), create_silent_model()])
def test_stationary_distribution_is_the_limit_of_filtering(model):
    assert_allclose(model.stationary_distribution, model.filter(append_missing([0], 200))[-1], atol=1e-12)


def test_stationary_distribution_of_special_chains():
    def compute_distribution(transitions, **options):
        return kbest.HMM(transitions, np.ones((len(transitions), 1)), **options).stationary_distribution

    assert_allclose(compute_distribution([[1 - 3e-15, 3e-15], [1e-15, 1 - 1e-15]]), [0.25, 0.75])
    assert_allclose(compute_distribution([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]]), [0, 0.5, 0.5])
    with pytest.raises(ValueError, match="not unique"):
        compute_distribution(np.eye(2))
    with pytest.raises(ValueError, match="a path ends after state 0"):
        compute_distribution([[0.9]], end=[0.1])


def test_sort_states_permutes_every_parameter():
    tying = kbest.Tying(frozen_emissions=[0], frozen_transitions=[(-1, 1), (0, 2)])
    model = create_model(0, tying=tying, final=[0, 1], segment_starts=[1], blank_label=0)
    x, order = model.generate(20, seed=0)[0], [1, 2, 0]
    result = model.sort_states([5, -1, 2])
    assert_allclose(result.posteriors(x), model.posteriors(x)[:, order])
    assert (result.states, result.labels, result.blank_label) == ((0, 1, 2), (0, 1, 2), 2)
    assert_array_equal(result.segment_starts, [True, False, False])
    assert result.tying == kbest.Tying(frozen_emissions=[2], frozen_transitions=[(-1, 0), (2, 1)])
    named = copy.replace(model, transitions=csr_array(model.transitions), states="abc", labels="xxy", blank_label="y")
    result = named.sort_states([5, -1, 2])
    assert (result.states, result.decode(x)[0].labelling) == (tuple("bca"), named.decode(x)[0].labelling)
    assert_array_equal(result.transitions.toarray(), model.transitions[np.ix_(order, order)])
    silent = create_silent_model()
    assert silent.sort_states([3, 2, 1, 0]).log_likelihood(x) == pytest.approx(silent.log_likelihood(x))
    for keys in [1, 2], [1, 2, np.nan]:
        with pytest.raises(ValueError, match="keys"):
            model.sort_states(keys)
