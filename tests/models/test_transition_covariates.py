"""Transitions that depend on covariates, against a Chain with the same scores stored for each step."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from instrumentation import trace_memory
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

import kbest
from kbest.emissions import Gaussian


def create_model(seed, state_count=3, is_table=False, **options):
    """Column 0 is emitted, and columns 2 and 1 are the covariates. One transition is forbidden."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(state_count), state_count) + np.eye(state_count)
    transitions[0, -1] *= state_count < 3
    transitions /= transitions.sum(axis=1, keepdims=True)
    if "end" in options:
        transitions *= 1 - np.array(options["end"])[:, None]
    gaussian = Gaussian(np.arange(state_count), variances=0.6)
    return kbest.HMM(
        transitions,
        rng.dirichlet(np.ones(4), state_count) if is_table else gaussian,
        rng.dirichlet(np.ones(state_count)),
        transition_covariates=[2, 1],
        transition_coefficients=rng.normal(size=(state_count, state_count, 2)),
        covariate_centers=[0.5, -1],
        **options,
    )


def generate_input(model, length, seed=0):
    return model.generate(length, seed=seed, covariates=np.random.default_rng(seed).normal(size=(length, 2)))[0]


def compute_step_scores(model, x):
    """Return the (n, m, m) log probabilities of the step into each row."""
    with np.errstate(divide="ignore"):
        logits = np.log(model.transitions) + np.einsum(
            "ijc,tc->tij", model.transition_coefficients, x[:, [2, 1]] - model.covariate_centers
        )
    return log_softmax(logits, axis=2) + np.log(model.transitions.sum(axis=1))[:, None]


def create_chain(model, x):
    end = None if model.end is None else np.log(model.end)
    return kbest.Chain(compute_step_scores(model, x)[1:], np.log(model.start), end=end, labels=model.labels)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_paths_match_enumeration(length):
    model = create_model(length)
    x = generate_input(model, length)
    steps, scores = compute_step_scores(model, x), model.scores(x)
    expected = [
        np.log(model.start[path[0]])
        + scores[range(length), path].sum()
        + steps[range(1, length), path[:-1], path[1:]].sum()
        for path in map(np.array, itertools.product(range(3), repeat=length))
    ]
    assert_allclose(model.decode(x, 1000).scores, sorted(filter(np.isfinite, expected), reverse=True))
    assert_allclose(model.log_likelihood(x), logsumexp(expected))


@pytest.mark.parametrize(
    ("length", "state_count", "is_table"), [(40, 3, False), (40, 4, True), (60, 9, False), (50_000, 3, False)]
)
def test_methods_match_stored_scores(length, state_count, is_table):
    assert_methods_match_stored_scores(length, state_count, is_table)


def test_methods_match_stored_scores_with_checkpoints(any_table):
    assert_methods_match_stored_scores(120, 3, False)


def assert_methods_match_stored_scores(length, state_count, is_table):
    labels = "abb" * 3
    model = create_model(length, state_count, is_table, labels=labels[:state_count], end=[0.01] * state_count)
    x = generate_input(model, length)
    chain, scores = create_chain(model, x), model.scores(x)
    searches = [{}, {"local": True}, {"local": range(20, 25)}, {"distinct": "labelling"}, {"constraints": {3: "a"}}]
    searches.append({"local": range(20, 25), "distinct": "labelling"})
    if length < 1000:
        searches += [{"method": "tree"}, {"method": "matrix"}, {"distinct": "output"}]
        searches.append({"count": kbest.SegmentCount("a", 2)})
    for options in searches:
        actual, expected = model.decode(x, 12, **options), chain.decode(scores, 12, **options)
        assert_allclose(actual.scores, expected.scores, rtol=1e-12, err_msg=str(options))
        assert_allclose(pickle.loads(pickle.dumps(actual)).probabilities, expected.probabilities, rtol=1e-6)
    assert_allclose(model.posteriors(x), chain.posteriors(scores), atol=1e-9)
    assert_allclose(model.filter(x), chain.filter(scores), atol=1e-9)
    assert_array_equal(model.sample_paths(x, 3, seed=1).states, chain.sample_paths(scores, 3, seed=1).states)
    assert model.annotate(x) == chain.annotate(scores)
    if length < 1000:
        assert model.annotate(x, method="one_best") == chain.annotate(scores, method="one_best")
        assert_allclose(model.segment_counts(x, "a"), chain.segment_counts(scores, "a"), atol=1e-12)
        actual, expected = model.decode(x)[0], chain.decode(scores)[0]
        assert_allclose(actual.segment_probabilities, expected.segment_probabilities)
        for key in "overlap_probability", "start_low", "stop_high":
            assert_allclose(actual.summarize_segments()[key], expected.summarize_segments()[key])
        for distinct in "path", "labelling", "output":
            actual, expected = model.decode(x, 4, distinct=distinct), chain.decode(scores, 4, distinct=distinct)
            assert_allclose(actual.output_probabilities, expected.output_probabilities, rtol=1e-8)
            results = (
                model.decode_per_segment(x, 3, distinct=distinct),
                chain.decode_per_segment(scores, 3, distinct=distinct),
            )
            assert_allclose(*(np.concatenate([paths.scores for paths in result]) for result in results))
        counts, chain_counts = model.expected_counts([x], weights=[2]), chain.expected_counts([scores], weights=[2])
        by_pair = np.zeros((state_count, state_count))
        by_pair[chain.edges] = chain_counts.transitions.sum(axis=0).ravel()
        assert_allclose(counts.transitions, by_pair[model.edges])
        assert not is_table or counts.emissions.sum() == pytest.approx(2 * length)


@pytest.mark.parametrize("is_table", [False, True])
def test_batches_and_streams_match_single_inputs(is_table):
    model = create_model(0, 2, is_table)
    xs = [generate_input(model, 12, seed) for seed in range(20)]
    best_scores = [model.decode(x).scores[0] for x in xs]
    assert_allclose(model.log_likelihood_batch(xs, threads=2), list(map(model.log_likelihood, xs)))
    assert_allclose(model.best_paths(np.array(xs)).scores, best_scores)
    assert_allclose([paths.scores[0] for paths in model.decode_batch(xs, 2)], best_scores)
    assert_allclose(model.posteriors_batch(xs), list(map(model.posteriors, xs)))
    x = np.concatenate(xs)
    for k, max_lag in (1, None), (4, None), (1, 200):
        stream = model.stream(k, max_lag=max_lag, filtering=True)
        for chunk in np.split(x, [1, 2, 50, 51]):
            stream.push(chunk)
        assert_allclose(stream.filtered, model.filter(x)[-1])
        assert_allclose(stream.finish().scores, model.decode(x, k).scores)


def test_long_input_stores_no_matrix_per_step():
    length, state_count = 20_000, 16
    model = create_model(0, state_count)
    x = np.random.default_rng(0).normal(size=(length, 3))
    with trace_memory() as usage:
        model.decode(x, 3)
        model.fit([x], max_iterations=1, freeze=["transitions"])
    assert usage.peak_bytes < 8 * length * state_count**2 / 3


def test_model_round_trips(tmp_path):
    model = create_model(0, column_names=["y", "u", "v"])
    x = generate_input(model, 30)
    model.save(tmp_path / "model.json")
    restored = [pickle.loads(pickle.dumps(model)), kbest.load(tmp_path / "model.json"), model.sort_states([2, 0, 1])]
    assert_allclose([item.log_likelihood(x) for item in restored], model.log_likelihood(x), rtol=1e-13)
    assert_allclose(model.compute_transition_matrices(x[:, [2, 1]]), np.exp(compute_step_scores(model, x)))


@pytest.mark.parametrize("is_table", [False, True])
def test_fit_reaches_a_maximum_of_the_likelihood(is_table):
    model = create_model(3, 2, is_table)
    xs, weights = [generate_input(model, 300, seed) for seed in range(2)], np.array([1, 2.5])
    fit = model.fit(xs, weights=weights, freeze=["emissions", "start"], tolerance=1e-8, max_iterations=2000)

    def compute_loss(values):
        odds = np.exp(values[:2, None] * (1 - np.eye(2)))
        coefficients = values[2:].reshape(2, 1, 2) * (1 - np.eye(2))[:, :, None]
        changes = {"transitions": odds / odds.sum(axis=1)[:, None], "transition_coefficients": coefficients}
        return -weights @ copy.replace(model, **changes).log_likelihood_batch(xs)

    assert fit.n_parameters == 6
    assert (np.diff(fit.history) > -1e-9).all()
    assert fit.log_likelihood == pytest.approx(
        -minimize(compute_loss, np.zeros(6), bounds=[(-20, 20)] * 6).fun, abs=1e-3
    )


@pytest.mark.parametrize("options", [{}, {"method": "viterbi"}, {"pseudocount": 1, "restarts": 1}])
def test_from_data_recovers_coefficients_far_from_zero(options):
    coefficients = np.array([[[0], [1.5]], [[-1], [0]]])
    arguments = {"transition_covariates": [1], "transition_coefficients": coefficients, "covariate_centers": [2000]}
    model = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], Gaussian([0, 6], variances=1), **arguments)
    x = model.generate(8000, seed=0, covariates=np.random.default_rng(0).normal(2000, size=8000))[0]
    trained = kbest.HMM.from_data([x], 2, transition_covariates=[1]).fit([x], **options).model
    trained = trained.sort_states(trained.emissions.means)
    assert_allclose(trained.transition_coefficients, coefficients, atol=0.15)
    assert_allclose(trained.transitions, model.transitions, atol=0.02)


def test_degenerate_covariates_give_a_finite_model():
    model = create_model(1, 2)
    x = generate_input(model, 500)
    redundant = np.column_stack([x, 3 * x[:, 1] - x[:, 2], np.full(500, 0.1)])
    fits = [
        kbest.HMM.from_data([data], 2, transition_covariates=range(1, data.shape[1])).fit([data], max_iterations=30)
        for data in (x, redundant)
    ]
    assert fits[1].log_likelihood == pytest.approx(fits[0].log_likelihood, abs=0.01)
    assert abs(fits[1].model.transition_coefficients).max() < 10
    assert not fits[1].model.transition_coefficients[:, :, -1].any()
    states = np.arange(400) // 20 % 2
    separable = np.column_stack([10 * states + x[:400, 1], states])
    initial = kbest.HMM.from_data([separable], 2, transition_covariates=[1])
    fit = initial.fit([separable], tolerance=0, max_iterations=60)
    assert np.isfinite(fit.model.transition_coefficients).all()
    assert (np.diff(fit.history) > -1e-6).all()


def test_missing_covariate_names_the_column_and_the_row():
    model = create_model(0, column_names=["y", "u", "v"])
    x = generate_input(model, 9)
    invalid = np.ma.array(x)
    invalid[4, 2] = np.ma.masked
    for call in (
        lambda: model.decode(invalid),
        lambda: model.fit([x, invalid]),
        lambda: model.expected_counts([x, invalid]),
        lambda: model.stream().push(invalid),
        lambda: kbest.HMM.from_data([invalid], 2, column_names=model.column_names, transition_covariates=["v"]),
    ):
        with pytest.raises(kbest.InvalidInputError, match="column 'v'") as error:
            call()
        assert error.value.position == 4


def test_unsupported_combinations_are_rejected():
    model = create_model(0)
    x = generate_input(model, 9)
    for message, call in {
        "covariates is required": lambda: model.generate(5),
        "silent states cannot": lambda: copy.replace(model, silent=[2]),
        "require transition_covariates": lambda: copy.replace(model, transition_covariates=None),
        "transition_coefficients": lambda: copy.replace(model, transition_coefficients=np.full((3, 3, 2), np.nan)),
        "without transition_covariates": lambda: model.fit([x], start="stationary"),
        "does not support": lambda: model.fit([x], labellings=[[0] * 9], method="conditional"),
        "tied or frozen": lambda: copy.replace(model, tying=kbest.Tying(frozen_transitions=[(0, 0)])).fit([x]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_banded_trellis_reads_the_computed_weights():
    model = create_model(0, is_table=True)
    x = generate_input(model, 30)
    banded = model.prepare(x).with_band(np.zeros(30, np.int32), np.full(30, 3, np.int32))
    assert_allclose(model.decode(banded, 5).scores, model.decode(x, 5).scores)
    assert_allclose(model.posteriors(banded), model.posteriors(x))


@pytest.mark.parametrize("extreme_value", [999_999, -1e9])
def test_one_extreme_covariate_value_leaves_the_coefficients(extreme_value):
    arguments = [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 4], variances=1)
    source = kbest.HMM(*arguments, transition_covariates=[1], transition_coefficients=[[[0], [1.5]], [[-1], [0]]])
    x, states = source.generate(1000, seed=1, covariates=np.random.default_rng(0).normal(size=1000))
    model = kbest.HMM(*arguments, transition_covariates=[1])
    expected = model.fit([x]).model.transition_coefficients
    likely_state = int(extreme_value > 0)
    x[1 + np.flatnonzero((states[:-1] == likely_state) & (states[1:] == likely_state))[20], 1] = extreme_value
    fit = model.fit([x])
    assert_allclose(fit.model.transition_coefficients, expected, atol=0.02)
    assert np.diff([model.log_likelihood(x), *fit.history, fit.log_likelihood]).min() > -1e-8
    x[700, 1] = 1e30
    with pytest.raises(kbest.InvalidInputError, match=r"input 1: .* at position 200 is 1e\+30, too far"):
        model.fit([x[:500], x[500:]])
