"""Training of families: against hmmlearn, on known models, and on degenerate data."""

import copy
import math

import numpy as np
import pytest
from family_examples import (
    FAMILY_NAMES,
    MULTIVARIATE_NAMES,
    NegativeBinomial,
    create_family,
    create_model,
    create_sticky_transitions,
    get_parameter_arrays,
    mask_randomly,
)
from hmmlearn import hmm as hmmlearn_models
from numpy.testing import assert_allclose, assert_array_equal

import kbest
from kbest import HMM, Duration, ModelBuilder, Tying
from kbest.emissions import Bernoulli, Gaussian, GaussianMixture, Markov, Poisson

COVARIANCE_TYPES = ["diagonal", "spherical", "full", "tied"]


def as_hmmlearn(name, hmm):
    emissions, covariance_type = hmm.emissions, name.split()[-1].replace("diagonal", "diag")
    options = {"n_iter": 5, "tol": -np.inf, "init_params": ""}
    if name == "poisson":
        reference = hmmlearn_models.PoissonHMM(3, **options)
        reference.lambdas_ = emissions.rates.copy()
    else:
        reference = hmmlearn_models.GaussianHMM(3, covariance_type, covars_prior=0, **options)
        if "mixture" in name:
            no_prior = (
                -2.5 if covariance_type == "spherical" else None
            )  # the default is flat only if n_mix == n_features
            reference = hmmlearn_models.GMMHMM(3, 2, covariance_type=covariance_type, covars_prior=no_prior, **options)
            reference.weights_ = emissions.weights.copy()
        reference.n_features, reference.means_ = 3, emissions.means.copy()
        reference.covars_ = np.array(emissions.variances if emissions.covariances is None else emissions.covariances)
    reference.startprob_, reference.transmat_ = hmm.start.copy(), hmm.transitions.copy()
    return reference


@pytest.mark.parametrize(
    "name", [*COVARIANCE_TYPES, *(f"mixture {covariance_type}" for covariance_type in COVARIANCE_TYPES), "poisson"]
)
def test_five_iterations_match_hmmlearn(name):
    xs = [create_model(name, seed=1).generate(n, seed=n)[0] for n in (1, 30, 90, 200)]
    joined, lengths = np.concatenate(xs), list(map(len, xs))
    reference = as_hmmlearn(name, create_model(name))
    start = HMM.from_hmmlearn(reference)
    assert start.emissions == create_model(name).emissions
    fit = start.fit(xs, max_iterations=5, tolerance=0, pseudocount=0)
    reference.fit(joined, lengths)
    assert_allclose(fit.history, reference.monitor_.history, rtol=1e-10)
    assert_allclose(fit.model.transitions, reference.transmat_, atol=1e-8)
    expected_parameters = get_parameter_arrays(HMM.from_hmmlearn(reference).emissions)
    for key, actual_parameter in get_parameter_arrays(fit.model.emissions).items():
        assert_allclose(actual_parameter, expected_parameters[key], atol=1e-8)
    parameter_difference = 2 if "mixture" in name else 0  # hmmlearn counts the weights of one state only
    expected = [score(joined, lengths) for score in (reference.score, reference.aic, reference.bic)]
    expected = np.add(expected, parameter_difference * np.array([0, 2, math.log(len(joined))]))
    assert_allclose([fit.log_likelihood, fit.aic, fit.bic], expected, rtol=1e-10)


def test_unsupported_hmmlearn_model_raises_value_error():
    counts = hmmlearn_models.MultinomialHMM(2, n_trials=np.array([1, 2]))
    counts.startprob_, counts.transmat_, counts.emissionprob_ = (
        np.full(2, 0.5),
        create_sticky_transitions(2),
        create_sticky_transitions(2),
    )
    for reference, message in [
        (hmmlearn_models.GaussianHMM(2), "not fitted"),
        (counts, "n_trials"),
        (object(), "object"),
    ]:
        with pytest.raises(ValueError, match=message):
            HMM.from_hmmlearn(reference)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_fit_recovers_generating_parameters_with_missing_values(name):
    truth = create_model(name, separation=8)
    x = mask_randomly(truth.generate(12_000, seed=0)[0], 0.02 if name == "markov" else 0.15)
    start = create_model(name, separation=7.5, seed=1)
    if name == "markov":
        start = HMM(create_sticky_transitions(3), Markov((truth.emissions.probabilities + 1 / 3) / 2))
    fit = start.fit([x], max_iterations=12)
    assert min(np.diff(fit.history)) > -1e-6
    assert fit.log_likelihood > truth.log_likelihood(x) - 25 * (name == "mixture one track")  # its components overlap
    assert_allclose(fit.model.transitions, truth.transitions, atol=0.025)
    actual = get_parameter_arrays(fit.model.emissions)
    for key, expected in get_parameter_arrays(truth.emissions).items():
        assert_allclose(actual[key], expected, rtol=0.05, atol=0.1 if name in ("markov", "bernoulli") else 0.25)


@pytest.mark.parametrize("name", [*MULTIVARIATE_NAMES, "markov"])
def test_likelihood_is_nondecreasing_on_small_sample_with_missing_values(name):
    x = mask_randomly(create_model(name).generate(40, seed=3)[0], 0.3)
    assert min(np.diff(create_model(name, seed=1).fit([x], max_iterations=25, tolerance=0).history)) > -1e-6


def test_full_covariance_with_missing_values_matches_closed_form():
    """With one complete feature, the estimate is its moments and a regression on it (Anderson 1957)."""
    x = np.random.default_rng(0).multivariate_normal([1, 2], [[1, 0.8], [0.8, 2]], 200)
    is_observed = x[:, 0] < 1.3
    start = HMM([[1]], Gaussian([[0, 0]], covariances=[np.eye(2)]))
    actual = start.fit([np.ma.array(x, mask=np.c_[np.zeros(200), ~is_observed])], tolerance=1e-12, max_iterations=500)
    slope, intercept = np.polyfit(*x[is_observed].T, 1)
    residual_variance = np.var(x[is_observed, 1] - slope * x[is_observed, 0])
    assert_allclose(actual.model.emissions.means[0], np.array([1, slope]) * x[:, 0].mean() + [0, intercept], atol=1e-5)
    expected = np.outer([1, slope], [1, slope]) * x[:, 0].var() + np.diag([0, residual_variance])
    assert_allclose(actual.model.emissions.covariances[0], expected, atol=1e-5)


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_labelled_training_returns_weighted_moments_per_label(method):
    hmm = HMM(create_sticky_transitions(3), create_family("full"), labels="abc")
    xs, states = zip(*(hmm.generate(n, seed=n) for n in (50, 40_000, 7, 90)), strict=True)
    weights = [2, 0.01, 0, 1]
    labellings = ["".join("abc"[state] for state in path) for path in states]
    actual = hmm.fit(xs, labellings=labellings, weights=weights, method=method, max_iterations=1).model.emissions
    x, state, weight = np.concatenate(xs), np.concatenate(states), np.repeat(weights, list(map(len, xs)))
    for j in range(3):
        assert_allclose(actual.means[j], np.average(x, 0, weight * (state == j)))
        assert_allclose(actual.covariances[j], np.cov(x.T, aweights=weight * (state == j), bias=True))


def have_equal_parameters(first, second):
    arrays = (get_parameter_arrays(family).values() for family in (first, second))
    return all(map(np.array_equal, *arrays, strict=True))


@pytest.mark.parametrize("name", ["diagonal", "tied", "mixture full", "poisson", "bernoulli", "markov", "own"])
@pytest.mark.parametrize("options", [{}, {"method": "viterbi"}, {"restarts": 1, "pseudocount": 1, "anchor": 1}])
def test_fit_preserves_tied_frozen_silent_and_unvisited_states(name, options):
    """0 and 3 are tied, 1 is frozen, 2 is silent, and 4 is unreachable."""
    emissions = create_family(name, 4, 4)[[0, 1, 2, 0, 3]]
    transitions = np.array([[8, 1, 1, 0, 0], [1, 8, 0, 1, 0], [0, 5, 0, 5, 0], [1, 1, 0, 8, 0], [2] * 5]) / 10
    tying = Tying([[0, 3]], frozen_emissions=[1])
    hmm = HMM(transitions, emissions, [0.5, 0.5, 0, 0, 0], silent=[2], tying=tying)
    xs = [hmm.generate(n, seed=n)[0] for n in (80, 120)]
    actual = hmm.fit(xs, max_iterations=3, **options).model.emissions
    assert [have_equal_parameters(actual[i], emissions[i]) for i in range(5)] == [False, True, True, False, True]
    assert have_equal_parameters(actual[0], actual[3])


def test_built_model_with_families_and_durations_is_trainable():
    builder = ModelBuilder()
    builder.add_state("low", Gaussian(0.5, variances=2), duration=Duration.explicit({1: 0.5, 3: 0.5}))
    builder.add_state("high", Gaussian(9, variances=2), duration=Duration.at_least(2, 0.5))
    builder.add_state("echo", "low")
    for source, target in ("low", "high"), ("high", "echo"), ("echo", "low"):
        builder.add_transition(source, target, 1)
    x = np.array([1, -1, 0, 10, 12, 2, -2, 11, 9, 8, 0])
    trained = builder.build().fit([x]).model
    assert trained.decode(x)[0].labelling[:7] == ("low",) * 3 + ("high",) * 2 + ("echo", "low")
    for state in np.flatnonzero(~trained.silent):
        values = x[(x > 5) == (trained.labels[state] == "high")]
        assert_allclose(
            [trained.emissions.means[state], trained.emissions.variances[state]],
            [values.mean(), values.var()],
            atol=1e-6,
        )
    for emissions, message in [
        (Poisson(1), "same family"),
        (Gaussian([[0, 0]], variances=1), "same family"),
        (Gaussian([0, 1], variances=1), "2 states"),
        ([0.5, 0.5], "alphabet"),
    ]:
        with pytest.raises(ValueError, match=message):
            copy.deepcopy(builder).add_state("odd", emissions)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_large_anchor_preserves_initial_family(name):
    hmm = create_model(name)
    actual = hmm.fit(
        [create_model(name, seed=1, separation=2).generate(60, seed=0)[0]], anchor=1e8, max_iterations=3
    ).model
    for key, expected in get_parameter_arrays(hmm.emissions).items():
        assert_allclose(
            get_parameter_arrays(actual.emissions)[key], expected, rtol=0.1 if name == "own" else 0, atol=1e-4
        )


def test_restart_escapes_saddle_point():
    x = create_model("one track", 2, separation=8).generate(300, seed=0)[0]
    symmetric = HMM(create_sticky_transitions(2), Gaussian([4, 4], variances=9))
    assert symmetric.fit([x], restarts=1).log_likelihood > symmetric.fit([x]).log_likelihood + 200


def test_cross_validation_selects_true_state_count():
    xs = [create_model("diagonal", 2, separation=4).generate(50, seed=seed)[0] for seed in range(6)]
    one, two = (kbest.cross_validate(HMM.from_data(xs, m), xs, folds=3, max_iterations=3) for m in (1, 2))
    assert two.scores[0] == pytest.approx(two.fits[two.folds[0]].model.log_likelihood(xs[0]))
    assert two.mean > one.mean + 50


def test_conditional_training_requires_frozen_emissions():
    hmm = HMM(create_sticky_transitions(2, 0.2), create_family("one track", 2), tying=Tying(frozen_emissions=[0, 1]))
    x, states = create_model("one track", 2).generate(300, seed=0)
    fit = hmm.fit([x], labellings=[states], method="conditional", max_iterations=9)
    assert fit.history[-1] > fit.history[0] + 20 and fit.model.emissions == hmm.emissions
    with pytest.raises(ValueError, match="freeze"):
        create_model("one track", 2).fit([x], labellings=[states], method="conditional")


@pytest.mark.parametrize(
    "emissions", [Poisson([1, 2]), Bernoulli([0.3, 0.6]), Markov(np.full((2, 2, 2), 0.5))], ids=type
)
def test_default_fit_keeps_unobserved_value_probability_positive(emissions):
    hmm = HMM(create_sticky_transitions(2), emissions)
    assert hmm.fit([[0] * 20]).model.log_likelihood([0, 1, 1]) > -50
    assert hmm.fit([[0] * 20], pseudocount=0).model.log_likelihood([0, 1, 1]) == -math.inf


def compute_accuracy(hmm, x, states):
    """Map each decoded state to its most frequent true state. Return 0 unless every true state is matched."""
    table = np.zeros((hmm.n_states, states.max() + 1))
    np.add.at(table, (hmm.decode(x)[0].states, states), 1)
    return table.max(axis=1).sum() / len(states) if len(set(table.argmax(axis=1))) == table.shape[1] else 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("one track", {}),
        *((covariance_type, {"covariance": covariance_type}) for covariance_type in COVARIANCE_TYPES),
        ("mixture full", {"family": "gaussian_mixture", "covariance": "full"}),
        ("mixture one track", {"family": GaussianMixture}),
        ("poisson", {"family": "poisson"}),
        ("bernoulli", {"family": "bernoulli"}),
        ("markov", {"family": "markov", "order": 2}),
        ("own", {"family": NegativeBinomial([1.0])}),
    ],
)
def test_from_data_recovers_states_without_restarts(name, options):
    truth = HMM(create_sticky_transitions(3, 0.98), create_family(name, separation=8))
    x, states = truth.generate(2000, seed=1)
    start = HMM.from_data([x], 3, **options)
    assert {key: rows.shape for key, rows in get_parameter_arrays(start.emissions).items()} == {
        key: rows.shape for key, rows in get_parameter_arrays(truth.emissions).items()
    }
    assert (
        compute_accuracy(start.fit([x], max_iterations=20).model, x, states) > compute_accuracy(truth, x, states) - 0.02
    )


@pytest.mark.parametrize(
    ("emissions", "self_transition", "options"),
    [
        (Gaussian([0, 0], variances=[1, 16]), 0.98, {}),
        (Gaussian(10 * np.arange(7) ** 2, variances=1), 0, {}),
        (Gaussian([[0, 0], [1e-6, 0]], variances=[[1e-14, 1e6]] * 2), 0.9, {}),
        (GaussianMixture(np.full((2, 2), 0.5), [[0, 20], [10, 30]], variances=1), 0.95, {"family": "gaussian_mixture"}),
        ([[0.4, 0.1, 0.1, 0.4], [0.1, 0.4, 0.4, 0.1]], 0.99, {"family": "table"}),
    ],
)
def test_from_data_recovers_states_that_k_means_cannot_separate(emissions, self_transition, options):
    truth = HMM(create_sticky_transitions(len(emissions), self_transition), emissions)
    x, states = truth.generate(2000, seed=0)
    x = mask_randomly(x, 0.05)
    actual = HMM.from_data([x], truth.n_states, **options).fit([x], max_iterations=20).model
    assert compute_accuracy(actual, x, states) > compute_accuracy(truth, x, states) - 0.02


def test_from_data_is_seeded_and_forwards_options():
    xs = ["ACGTTGCA" * 5, "AANT"]
    first, repeated = (HMM.from_data(xs, 2, "markov", 4, alphabet=kbest.DNA, states=["a", "b"]) for _ in range(2))
    assert first.emissions == repeated.emissions and first.states == ("a", "b")


@pytest.mark.parametrize(
    ("xs", "options", "message"),
    [
        (np.zeros((9, 2)), {}, r"\[x\]"),
        ([np.zeros((9, 2)), np.zeros((9, 3))], {}, "input 1.*shape"),
        ([[0.5, np.nan]], {}, "input 0.*position 1 is NaN"),
        ([[1, -2]], {"family": "poisson"}, "position 1"),
        ([], {}, "no inputs"),
        ([np.ma.masked_all(5)], {}, "missing"),
        (["ACGT"], {"family": "table"}, "alphabet"),
        ([[0, 1]], {"family": "cauchy"}, "family must be"),
        ([[0, 1]], {"covariance": "diag"}, "covariance must be"),
        ([[0, 1]], {"family": "poisson", "covariance": "full"}, "covariance"),
    ],
)
def test_from_data_rejects_invalid_arguments(xs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        HMM.from_data(xs, 2, **options)


@pytest.fixture
def single_clustering(monkeypatch):
    """Speed up `from_data` where k-means on single values suffices."""
    monkeypatch.setattr("kbest.fitting.initialization.CONTEXT_LENGTHS", (1,))


def get_variances(emissions):
    return np.ravel(
        emissions.variances if emissions.covariances is None else np.diagonal(emissions.covariances, 0, -2, -1)
    )


@pytest.mark.parametrize(
    "options",
    [{"covariance": covariance_type} for covariance_type in COVARIANCE_TYPES] + [{"family": "gaussian_mixture"}],
)
@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-8), (0, 1e60)])
def test_training_is_equivariant_to_offset_and_scale(options, offset, unit, single_clustering):
    x = np.round(create_model("full", 2, separation=6).generate(300, seed=0)[0] * 1024) / 1024
    original, transformed = (
        HMM.from_data([y], 2, **options).fit([y], max_iterations=5).model for y in (x, x * unit + offset)
    )
    order, transformed_order = (np.argsort(get_variances(hmm.emissions)) for hmm in (original, transformed))
    expected = get_variances(original.emissions)[order] * unit**2
    assert_allclose(get_variances(transformed.emissions)[transformed_order], expected, rtol=1e-3)


@pytest.mark.parametrize("dispersion", [{"variances": 1}, {"covariances": [np.eye(2)] * 2}])
def test_variances_are_accurate_for_distant_means(dispersion):
    x = np.random.default_rng(0).normal(size=(400, 2)) + np.repeat([-1e8, 1e8], 200)[:, None]
    actual = HMM(create_sticky_transitions(2), Gaussian([[-1, -1], [1, 1]], **dispersion)).fit([x]).model.emissions
    assert_allclose(get_variances(actual), x.reshape(2, 200, 2).var(axis=1).ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("family_name", "covariance_type"),
    [*(("gaussian", covariance_type) for covariance_type in COVARIANCE_TYPES), ("gaussian_mixture", "full")],
)
@pytest.mark.parametrize(
    "degeneracy", ["constant", "zero", "copy", "outlier", "constant state", "absent", "two points"]
)
def test_degenerate_data_yields_finite_model(covariance_type, family_name, degeneracy, single_clustering):
    x, states = create_model("diagonal", 2, separation=8).generate(200, seed=0)
    x = np.ma.array(x)
    if degeneracy == "outlier":
        x[77] = 1e12
    elif degeneracy == "constant state":
        x[states == 0] = 0.1
    elif degeneracy == "two points":
        x, states = x[:2], None
    else:
        x[:, 2] = {"constant": 0.1, "zero": 0, "copy": x[:, 1], "absent": np.ma.masked}[degeneracy]
    fit = HMM.from_data([x], 3, family_name, covariance=covariance_type).fit([x], max_iterations=8)
    assert np.isfinite([*fit.history, fit.aic]).all() and get_variances(fit.model.emissions).min() > 1e-9
    assert states is None or compute_accuracy(fit.model, x, states) > 0.95
    assert np.isfinite(fit.model.decode(x + 1, 2).scores).all()


def test_fit_converges_from_distant_initial_mean():
    x = np.random.default_rng(0).normal(size=200)
    actual = HMM([[1]], Gaussian(1e90, variances=1e180)).fit([x]).model.emissions
    assert (actual.means[0], actual.variances[0]) == pytest.approx((x.mean(), x.var()))


def test_constant_feature_does_not_change_posteriors():
    x = np.c_[np.random.default_rng(0).normal(size=100) + np.repeat([0, 3], [80, 20]), np.full(100, 7.0)]
    with_constant, without_constant = (HMM.from_data([y], 2).fit([y]).model.posteriors(y) for y in (x, x[:, 0]))
    assert_allclose(with_constant, without_constant, atol=0.01)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_variance_floor_applies_only_to_single_point_state(unit):
    x = np.random.default_rng(0).normal(size=500)
    x[250] = 1e9
    start = HMM(create_sticky_transitions(2), Gaussian([0, 1e9 * unit], variances=unit**2))
    actual = start.fit([x * unit]).model
    assert actual.emissions.variances[0] == pytest.approx(np.delete(x, 250).var() * unit**2)
    assert 0.003 < actual.emissions.variances[1] / unit**2 < 0.03
    assert_array_equal(np.flatnonzero(actual.decode(x * unit)[0].states), [250])


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
@pytest.mark.parametrize("outlier_positions", [50, slice(50, 52), slice(5, None, 50)])
def test_outliers_count_in_estimates_and_log_likelihood(outlier_positions, method):
    x = np.random.default_rng(0).normal(size=1000)
    x[outlier_positions] = 1e4
    fit = HMM([[1]], Gaussian(0, variances=1)).fit([x], method=method)
    assert (fit.model.emissions.means[0], fit.model.emissions.variances[0]) == pytest.approx((x.mean(), x.var()))
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x))


def test_bic_selects_a_state_for_isolated_bursts():
    x = np.random.default_rng(0).poisson(3, 2000)
    x[100:1700:200] = 150
    bics = [HMM.from_data([x], state_count, "poisson").fit([x]).bic for state_count in (1, 2)]
    assert bics == pytest.approx([14_567, 7_889], abs=1)


@pytest.mark.parametrize("covariance_type", ["diagonal", "full"])
def test_variance_floor_prevents_collapse_on_quantized_values(covariance_type):
    x, states = HMM(create_sticky_transitions(3), Gaussian([0, 0.5, 1], variances=0.01)).generate(1000, seed=1)
    x = 0.3 * np.round(x / 0.3)
    fit = HMM.from_data([x], 3, covariance=covariance_type).fit([x], max_iterations=10)
    assert (
        get_variances(fit.model.emissions).min() > 0.99 * 0.3**2 / 12 and compute_accuracy(fit.model, x, states) > 0.97
    )
    assert np.diff(fit.history).min() > -1e-6
