"""StudentT, NegativeBinomial, Gamma, VonMises, Regression and Independent, against SciPy and their own samples."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import kbest
from kbest import HMM, InvalidInputError
from kbest.emissions import (
    Gamma,
    Gaussian,
    Independent,
    NegativeBinomial,
    Regression,
    Safeguards,
    StudentT,
    Table,
    VonMises,
)

TRANSITIONS = [[0.95, 0.05], [0.08, 0.92]]
NOISE = [[[1, 0.5], [0.5, 1]], [[0.3, -0.1], [-0.1, 0.2]]]
LAG_MATRICES = [[[[0.5, 0.2], [0, 0.3]], [[-0.2, 0], [0.1, 0.1]]], [[[-0.4, 0], [0.3, 0.2]], [[0, 0.1], [0, -0.3]]]]
# Name: (family, the arguments of from_data that give its structure).
EXAMPLES = {
    "student_t": (StudentT([0, 4], [1, 0.5], [3, 6]), {"family": "student_t"}),
    "student_t 2": (StudentT([[0, 1], [4, 3]], [[1, 2], [0.5, 1]], 4), {"family": "student_t"}),
    "negative_binomial": (NegativeBinomial([3, 40], [2, 8]), {"family": "negative_binomial"}),
    "large counts": (NegativeBinomial([[300, 1], [2e6, 5]], [[5, 1], [30, 2]]), {"family": "negative_binomial"}),
    "gamma": (Gamma([1, 9], [0.7, 5]), {"family": "gamma"}),
    "gamma zeros": (Gamma([[1, 2], [9, 4]], 3, [[0.4, 0], [0.1, 0]]), {"family": "gamma"}),
    "von_mises": (VonMises([3, 0.5], [2, 6]), {"family": "von_mises"}),
    "autoregression": (
        Regression([1, -1], lag_coefficients=[[0.6, 0.2], [-0.5, 0.1]], covariances=[[0.5]]),
        {"family": "regression", "lags": 2, "covariance": "tied"},
    ),
    "regression": (
        Regression([0, 1], [[2, 0.5], [-1, 0.5]], variances=[1, 0.5]),
        {"family": "regression", "covariates": [1, 2]},
    ),
    "vector": (
        Regression([[0, 1], [2, -1]], [[[1], [0]], [[-1], [2]]], lag_coefficients=LAG_MATRICES, covariances=NOISE),
        {"family": "regression", "lags": 2, "covariates": [2], "covariance": "full"},
    ),
    "independent": (
        Independent([
            Gamma([1, 9], 2, [0.2, 0.1]), VonMises([3, 0.5], 2), Table([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]),
            Gaussian([0, 1], variances=1),
        ]),
        {"family": {0: "gamma", 1: "von_mises", 2: "table", 3: "gaussian"}},
    ),
}  # fmt: skip
PARAMETER_COUNTS = dict(zip(EXAMPLES, [6, 12, 4, 8, 4, 10, 4, 7, 8, 30, 18], strict=True))
parametrize_examples = pytest.mark.parametrize("name", EXAMPLES)


def create_example(name, n, missing_fraction=0.0):
    family, rng = EXAMPLES[name][0], np.random.default_rng(0)
    model = HMM(TRANSITIONS, family)
    covariates = rng.normal(size=(n, family.n_covariates)) if family.n_covariates else None
    x = model.generate(n, seed=1, covariates=covariates)[0].reshape(n, -1)
    is_missing = (rng.random(x.shape) < missing_fraction) & (np.arange(x.shape[1]) < x.shape[1] - family.n_covariates)
    return model, np.ma.array(x, mask=is_missing) if missing_fraction else x


def compute_reference_densities(family, x):
    """(n, m) log densities by SciPy, for an (n, d) array with NaN for missing values."""
    if isinstance(family, Independent):
        return sum(compute_reference_densities(member, x[:, [key]]) for key, member in family.families.items())
    if isinstance(family, Regression):
        return compute_reference_regression(family, x)
    values = np.nan_to_num(x, nan=1.0)[:, None, :]
    parameters = [rows.reshape(len(family), -1) for rows in family.get_state_parameters().values()]
    match family, parameters:
        case Table(), [probabilities]:
            terms = np.log(probabilities.T[values[:, 0, 0].astype(int), :, None])
        case Gaussian(), [means, variances]:
            terms = stats.norm.logpdf(values, means, np.sqrt(variances))
        case StudentT(), [means, scales, degrees]:
            terms = stats.t.logpdf(values, degrees, means, scales)
        case NegativeBinomial(), [means, sizes]:
            terms = stats.nbinom.logpmf(values, sizes, sizes / (sizes + means))
        case VonMises(), [means, concentrations]:
            terms = stats.vonmises.logpdf(values, concentrations, means)
        case Gamma(), [means, shapes, *masses]:
            terms = stats.gamma.logpdf(values + (values == 0), shapes, scale=means / shapes)
            terms = np.where(values == 0, 0, terms) + stats.bernoulli.logpmf(values == 0, sum(masses))
    return np.where(np.isnan(x)[:, None, :], 0, terms).sum(axis=2)


def compute_reference_regression(family, x):
    d, densities = family.n_tracks - family.n_covariates, np.zeros((len(x), len(family)))
    for t, state in itertools.product(range(family.lags, len(x)), range(len(family))):
        mean = np.atleast_1d(family.intercepts[state])
        if family.n_covariates:
            mean = mean + family.coefficients[state] @ x[t, d:]
        for lag in range(family.lags):
            mean = mean + np.dot(family.lag_coefficients[state, lag], x[t - 1 - lag, :d])
        if family.covariances is None:
            covariance = np.eye(d) * family.variances[state]
        else:
            covariance = np.broadcast_to(family.covariances, (len(family), d, d))[state]
        if (is_observed := ~np.isnan(x[t, :d])).any() and not np.isnan(mean).any():
            marginal = mean[is_observed], covariance[np.ix_(is_observed, is_observed)]
            densities[t, state] = stats.multivariate_normal.logpdf(x[t, :d][is_observed], *marginal)
    return densities


def assert_nondecreasing(history):
    assert np.isfinite(history).all() and (np.diff(history) > -1e-9 * (1 + np.abs(history[1:]))).all()


@parametrize_examples
@pytest.mark.parametrize(("n", "missing_fraction"), [(1, 0), (150, 0), (150, 0.15)])
def test_densities_match_scipy(name, n, missing_fraction):
    model, x = create_example(name, n, missing_fraction)
    expected = compute_reference_densities(model.emissions, np.ma.filled(x.astype(float), np.nan))
    assert_allclose(model.scores(x), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        (StudentT([0, 0], [1e-20, 1e5], [0.5, 900]), [0, 1e-30, 1e30, -1e100]),
        (Gamma([1e-8, 1e8], [0.01, 500]), [1e-300, 1e-9, 1, 1e50]),
        (VonMises([-3, 3], [1e-9, 1e4]), [-2 * np.pi, -np.pi, 0, 2 * np.pi]),
        (NegativeBinomial([1e-3, 1e5], [0.01, 1e4]), [0, 1, 255, 256, 1e5, 2**40]),
    ],
)
def test_extreme_densities_match_scipy(family, values):
    x = np.array(values, float)[:, None]
    assert_allclose(family.log_densities(x), compute_reference_densities(family, x), rtol=1e-9)


@parametrize_examples
def test_known_model_is_recovered(name):
    truth, x = create_example(name, 6000, 0.02)
    fit = HMM.from_data([x], 2, **EXAMPLES[name][1]).fit([x])
    assert_nondecreasing(fit.history)
    assert 0 < fit.log_likelihood - truth.log_likelihood(x) < 10 + PARAMETER_COUNTS[name]
    assert fit.model.emissions.n_parameters == PARAMETER_COUNTS[name] == fit.n_parameters - 3
    order = [0, 1] if np.mean(fit.model.decode(x)[0].states == truth.decode(x)[0].states) > 0.5 else [1, 0]
    actual = fit.model.emissions[order].get_state_parameters()
    for key, expected in truth.emissions.get_state_parameters().items():
        assert_allclose(actual[key].reshape(expected.shape), expected, rtol=0.25, atol=0.12, err_msg=key)


@parametrize_examples
def test_training_reaches_a_stationary_point_of_the_reference_likelihood(name):
    truth, x = create_example(name, 60, 0.05)
    family = HMM([[1]], truth.emissions[0]).fit([x], max_iterations=150, tolerance=1e-11).model.emissions
    values = np.ma.filled(x.astype(float), np.nan)
    log_likelihood = compute_reference_densities(family, values).sum()
    for (key, rows), factor in itertools.product(family.get_state_parameters().items(), [0.999, 1.001]):
        if key != "2.probabilities" and rows.max() * factor < (1000 if "degrees" in key else np.inf):
            changed = family.replace_state_parameters({key: rows * factor})
            assert compute_reference_densities(changed, values).sum() < log_likelihood + 1e-7, key


@parametrize_examples
def test_frozen_parameter_is_kept_and_the_others_improve(name):
    truth, x = create_example(name, 300)
    family = truth.emissions
    rows, posteriors = family.as_block(family.read(x)), np.random.default_rng(0).dirichlet([1, 1], len(x))
    for key, expected in family.get_state_parameters().items():
        if key[0] not in "23":  # the table and the Gaussian
            safeguards = Safeguards(None, np.ones(rows.shape[1]), frozen=frozenset([key]))
            updated = family.updated(family.statistics(rows, posteriors), safeguards)
            assert_allclose(updated.get_state_parameters()[key], expected, rtol=1e-14)
            assert np.vdot(posteriors, updated.log_densities(rows) - family.log_densities(rows)) > 0


@parametrize_examples
def test_stream_and_batch_equal_single_calls(name):
    model, x = create_example(name, 40, 0.1)
    stream = model.stream(3)
    for chunk in np.split(x, [1, 2, 3, 20]):
        stream.push(chunk)
    assert_allclose(stream.finish().scores, model.decode(x, 3).scores)
    parts = [x[:1], x[1:15], x[15:]]
    expected = [model.log_likelihood(part) for part in parts]
    assert_allclose(model.log_likelihood_batch(parts), expected, atol=1e-12)
    assert_allclose(model.expected_counts(x, lengths=[1, 14, 25]).log_likelihoods, expected, atol=1e-12)


@parametrize_examples
def test_pickle_and_model_file_round_trip(name, tmp_path):
    truth, x = create_example(name, 50)
    model = truth.fit([x], max_iterations=2).model
    model.save(tmp_path / "model.json")
    assert '"version": 3' in (tmp_path / "model.json").read_text()
    for loaded in pickle.loads(pickle.dumps(model)), kbest.load(tmp_path / "model.json"):
        assert loaded.emissions == model.emissions != truth.emissions
        assert loaded.log_likelihood(x) == model.log_likelihood(x)


@parametrize_examples
@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_ties_durations_and_restarts(name, method):
    truth, x = create_example(name, 200, 0.05)
    builder = kbest.ModelBuilder()
    builder.add_state("a", truth.emissions[0], duration=kbest.Duration.explicit([0.2, 0.3, 0.5]))
    builder.add_state("b", truth.emissions[1])
    for source, target, probability in ("a", "b", 1), ("b", "a", 0.3), ("b", "b", 0.7):
        builder.add_transition(source, target, probability)
    builder.add_transition(builder.START, "a", 1)
    fit = builder.build().fit([x], method=method, max_iterations=4, restarts=1)
    assert_nondecreasing(fit.history)
    tied = HMM(np.full((3, 3), 1 / 3), truth.emissions[[0, 0, 1]], tying=kbest.Tying([[0, 1]], frozen_emissions=[2]))
    trained = tied.fit([x], method=method, max_iterations=3).model.emissions
    assert trained[0] == trained[1] != truth.emissions[0] and trained[2] == truth.emissions[1]


@pytest.mark.parametrize("family", ["student_t", "negative_binomial", "gamma", "von_mises", "regression"])
@pytest.mark.parametrize("values", [[3.0] * 40, [0.0] * 40, [2.0], [0.0] * 39 + [5.0]], ids=str)
def test_degenerate_data_gives_a_finite_model(family, values):
    options = {"lags": 1} if family == "regression" else {}
    fit = HMM.from_data([values], 3, family, **options).fit([values], max_iterations=10)
    assert_nondecreasing([*fit.history, fit.log_likelihood])


def test_collinear_and_distant_covariates_change_nothing():
    _, x = create_example("regression", 400)
    expected = HMM.from_data([x], 2, "regression", covariates=[1, 2]).fit([x], tolerance=1e-7).log_likelihood
    wide = np.column_stack([x[:, 1] + 1e8, x[:, 2], x[:, 0] - 1e6, 3 * x[:, 2], np.full(len(x), 0.1)])
    fit = HMM.from_data([wide], 2, "regression", covariates=[0, 1, 3, 4]).fit([wide], tolerance=1e-7)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)
    assert fit.model.emission_columns == (2, 0, 1, 3, 4) and abs(fit.model.emissions.coefficients).max() < 10


def test_size_estimate_matches_scipy_for_large_counts():
    x = np.random.default_rng(0).negative_binomial(40, 1e-4, 500)
    result = optimize.minimize_scalar(
        lambda size: -stats.nbinom.logpmf(x, size, size / (size + x.mean())).sum(), (20, 60)
    )
    family = HMM([[1]], NegativeBinomial([1], 1)).fit([x], max_iterations=1).model.emissions
    assert_allclose([family.means[0], family.sizes[0]], [x.mean(), result.x], rtol=1e-4)


@parametrize_examples
def test_forecast_moments_match_simulation(name):
    model, x = create_example(name, 10)
    family, rng, count = model.emissions, np.random.default_rng(0), 40_000
    d, future = family.n_tracks - family.n_covariates, np.ones((3, family.n_covariates))
    means, variances = family.forecast_moments(
        np.array([0.3, 0.7]), [model.transitions] * 3, family.read(x)[-1], future
    )
    states, history = (rng.random(count) < 0.7).astype(int), [np.tile(row[:d], (count, 1)) for row in x]
    for step in range(3):
        states = (rng.random(count) < model.transitions[states, 1]).astype(int)
        if isinstance(family, Regression):
            values = copy.replace(family, lag_coefficients=None).sample(states, rng, future[[step] * count])
            values = values.reshape(count, d)
            for lag in range(family.lags):
                values += np.matvec(family.lag_coefficients[states, lag].reshape(-1, d, d), history[-1 - lag])
        else:
            values = family.sample(states, rng).reshape(count, d)
        history.append(values)
        for column, support in enumerate(family.supports[:d]):
            sample = values[:, column]
            moments = (stats.circmean(sample, np.pi, -np.pi), stats.circvar(sample)) if support == "angles" else None
            if not isinstance(support, int):
                mean, variance = moments or (sample.mean(), sample.var())
                assert means[step, column] == pytest.approx(mean, abs=0.04 * variance**0.5)
                assert variances[step, column] == pytest.approx(variance, rel=0.06)


@pytest.mark.parametrize(
    ("name", "column", "value", "message"),
    [
        ("gamma", 0, 0, "without a point mass at 0"),
        ("gamma zeros", 0, -1, "from 0 to"),
        ("gamma zeros", 1, 0, "without a point mass at 0"),
        ("large counts", 1, 0.5, "integers"),
        ("student_t 2", 1, np.inf, "finite"),
        ("independent", 1, 90, "radians"),
        ("independent", 2, 3, "codes must be from 0 to 2"),
        ("regression", 2, np.nan, "covariate is required"),
    ],
)
def test_invalid_value_names_its_column_and_row(name, column, value, message):
    model, x = create_example(name, 20)
    named = copy.replace(model, column_names=list("abcd")[: x.shape[1]])
    x = x.astype(float)
    x[7, column] = value
    with pytest.raises(InvalidInputError, match=f"input 1: .* column '{'abcd'[column]}' at position 7 .*{message}"):
        named.fit([x[:5], x])


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: StudentT([0], 0, 3), "scales"),
        (lambda: NegativeBinomial([1, 2], [1]), "sizes must have shape"),
        (lambda: Gamma([1], 1, 1.5), "not a probability"),
        (lambda: VonMises([0], -1), "concentrations"),
        (lambda: Regression([0, 1], [1, 2], variances=1), "coefficients must have shape"),
        (lambda: Independent([Gamma([1], 1), Gamma([1, 2], 1)]), "same number of states"),
        (lambda: Independent([EXAMPLES["autoregression"][0]]), "preceding rows"),
        (lambda: HMM(TRANSITIONS, EXAMPLES["regression"][0]).generate(5), "covariates is required"),
        (lambda: HMM([[1]], Regression([1], lag_coefficients=[[3]], variances=1)).generate(999), "explosive"),
        (lambda: HMM.from_data([np.ones((5, 2))], 2, "regression", covariates=[2]), "no column 2"),
        (lambda: HMM.from_data([np.ones(5)], 2, "regression", lags=61), "lags"),
    ],
)
def test_invalid_arguments_are_rejected(create, message):
    with pytest.raises(ValueError, match=message):
        create()


def test_bic_omits_the_rows_on_which_a_regression_conditions():
    xs = np.split(np.random.default_rng(0).normal(size=52), [30, 50])
    fit = HMM([[1]], Regression([0], lag_coefficients=np.zeros((1, 3)), variances=1)).fit(xs, weights=[1, 2, 1])
    assert fit.bic == pytest.approx(5 * np.log(27 + 2 * 17) - 2 * fit.log_likelihood)
