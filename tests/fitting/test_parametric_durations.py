"""Gamma and Poisson durations: their distributions, training and storage."""

import copy
import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import kbest
from kbest import Duration, ModelBuilder
from kbest.emissions import Gaussian

MAX_LENGTH = 30
LENGTHS = np.arange(1, MAX_LENGTH + 1)
RUNS = [[4, 7, 9, 3, 12], [6, 5, 8], [15], [3, 6, 5, 10]]  # of the symbols a and b in turn; the last is censored
XS = ["".join(symbol * length for symbol, length in zip(itertools.cycle("ab"), runs)) for runs in RUNS]


def compute_probabilities(mean, std=None):
    if std is None:
        weights = stats.poisson.pmf(LENGTHS - 1, mean - 1)
    else:
        weights = stats.gamma.pdf(LENGTHS, (mean / std) ** 2, scale=std**2 / mean)
    return weights / weights.sum()


def create_builder(first, second):
    builder = ModelBuilder("ab")
    builder.add_state("a", [1, 0], duration=first)
    builder.add_state("b", [0, 1], duration=second)
    for source, target in [(builder.START, "a"), ("a", "b"), ("b", "a")]:
        builder.add_transition(source, target, 1)
    return builder


def fit_reference(states, initial):
    """Return the parameters that maximize the censored likelihood of the runs of `states`."""

    def compute_loss(parameters):
        probabilities = compute_probabilities(*parameters)
        return -sum(
            math.log(probabilities[length - 1 : None if index == len(runs) - 1 else length].sum())
            for runs in RUNS
            for index, length in enumerate(runs)
            if index % 2 in states
        )

    return optimize.minimize(compute_loss, initial, method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12}).x


@pytest.mark.parametrize("parameters", [(8, 3), (2, 4), (25, 10), (6.5,), (1.2,)])
def test_distributions_match_scipy_in_a_chain_and_in_a_builder(parameters):
    duration = (Duration.from_gamma if len(parameters) == 2 else Duration.from_poisson)(*parameters, MAX_LENGTH)
    expected = compute_probabilities(*parameters)
    chain, hmm = kbest.Chain([[-np.inf]], durations=[duration]), create_builder(duration, duration).build()
    assert_allclose([chain.log_likelihood(np.zeros((n, 1))) for n in LENGTHS], np.log(expected), atol=1e-9)
    assert_allclose([hmm.log_likelihood("a" * n + "b") for n in LENGTHS], np.log(expected), atol=1e-9)


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
@pytest.mark.parametrize("initial", [(10, 5), (2, 0.5), (28, 40)])
def test_training_finds_the_censored_maximum_likelihood(method, initial):
    hmm = create_builder(Duration.from_gamma(*initial, MAX_LENGTH), Duration.from_poisson(3, MAX_LENGTH)).build()
    fit = hmm.fit(XS, method=method, restarts=1)
    gamma, poisson = fit.model.durations["a"], fit.model.durations["b"]
    assert_allclose([gamma.mean, gamma.std], fit_reference({0}, [8, 4]), rtol=1e-4)
    assert_allclose(poisson.mean, fit_reference({1}, [6]), rtol=1e-4)
    assert (fit.n_parameters, fit.aic) == (3, pytest.approx(6 - 2 * fit.log_likelihood))
    assert_allclose(fit.model.transitions, create_builder(gamma, poisson).build().transitions)


def test_tied_frozen_and_anchored_durations():
    duration = Duration.from_gamma(10, 5, MAX_LENGTH)
    tied, frozen = create_builder(duration, duration), create_builder(duration, duration)
    tied.tie_durations("a", "b")
    frozen.freeze_durations("b")
    fit = tied.build().fit(XS)
    assert (fit.n_parameters, fit.model.durations["a"]) == (2, fit.model.durations["b"])
    assert_allclose(fit.model.durations["a"][-2:], fit_reference({0, 1}, [8, 4]), rtol=1e-4)
    fit = frozen.build().fit(XS)
    assert (fit.n_parameters, fit.model.durations["b"]) == (2, duration)
    assert_allclose(tied.build().fit(XS, anchor=1e7).model.durations["a"][-2:], [10, 5], rtol=1e-4)
    for name in ("durations", "transitions"):
        fit = tied.build().fit(XS, freeze=[name])
        assert (fit.n_parameters, fit.model.durations["a"]) == (0, duration)
    with pytest.raises(ValueError, match="freeze="):
        frozen.build().fit(XS, labellings=XS, method="conditional")
    frozen.freeze_durations("a")
    assert frozen.build().fit(XS, labellings=XS, method="conditional").model.durations["a"] == duration


@pytest.mark.parametrize("xs", [["aaabbbaaabbba"], ["ababab"], ["aaaa"], ["a"], ["a" * MAX_LENGTH + "b"]])
def test_degenerate_lengths_give_a_valid_model(xs):
    hmm = create_builder(Duration.from_gamma(5, 2, MAX_LENGTH), Duration.from_poisson(5, MAX_LENGTH)).build()
    fit = hmm.fit(xs, max_iterations=10)
    assert fit.history[0] - 1e-9 <= fit.log_likelihood <= 1e-9
    assert fit.model.log_likelihood(xs[0].partition("b")[0] + "b" * ("b" in xs[0])) > -1e-2
    assert copy.replace(fit.model).log_likelihood(xs[0]) == pytest.approx(fit.log_likelihood, abs=1e-9)


def test_parameters_survive_files_and_pickles(tmp_path):
    builder = create_builder(Duration.from_gamma(10, 5, MAX_LENGTH), Duration.from_poisson(3, MAX_LENGTH))
    model = pickle.loads(pickle.dumps(builder)).build().fit(XS[:2]).model
    model.save(tmp_path / "model.json")
    expected = model.fit(XS)
    reversed_model = model.sort_states(-np.arange(model.n_states))
    for restored in (pickle.loads(pickle.dumps(model)), kbest.load(tmp_path / "model.json"), reversed_model):
        fit = restored.fit(XS)
        assert restored.durations == model.durations
        assert (fit.n_parameters, fit.log_likelihood) == (3, pytest.approx(expected.log_likelihood))


@pytest.mark.parametrize(
    ("create", "arguments", "message"),
    [
        (Duration.from_gamma, (5, 0, 10), "std must be above 0.01"),
        (Duration.from_gamma, (math.nan, 1, 10), "mean must be above"),
        (Duration.from_poisson, (1, 10), "mean must be above 1"),
        (Duration.from_poisson, (math.inf, 10), "at most 1e"),
        (Duration.from_poisson, (3, 10**7), "max_length must be from 2 to 1,000,000"),
    ],
)
def test_invalid_parameters_are_rejected(create, arguments, message):
    with pytest.raises(ValueError, match=message):
        create(*arguments)


def test_cows_match_mhsmm(shared_data):
    cows = [frame for _, frame in pd.read_csv(shared_data / "timeseries" / "cows.csv.gz").groupby("id")]
    xs = [frame[["activity"]] for frame in cows]
    builder = ModelBuilder()
    for name, shape, scale, max_length, mean, variance in [
        ("1", 216.93, 3.292, 1000, -0.0076, 0.928),
        ("2", 14.857, 0.7047, 40, 1.5972, 0.617),
        ("3", 200.55, 2.547, 750, -0.0345, 0.990),
    ]:
        duration = Duration.from_gamma(shape * scale, math.sqrt(shape) * scale, max_length)
        builder.add_state(name, Gaussian(mean, variances=variance), duration=duration)
    for source, target in [(builder.START, "1"), ("1", "2"), ("2", "3"), ("3", "2")]:
        builder.add_transition(source, target, 1)
    hmm = builder.build()
    for frame, paths in zip(cows, hmm.decode_batch(xs), strict=True):
        assert paths[0].labelling == "".join(map(str, frame["mhsmm_state"]))
    fit = hmm.fit(xs, max_iterations=2)
    assert fit.n_parameters == 12
    assert fit.history[0] == pytest.approx(-15_728, abs=2)
    assert fit.history[0] <= fit.history[1] <= fit.log_likelihood < fit.history[0] + 5
