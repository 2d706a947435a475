"""Every method in a band, against the same method on full columns."""

import numpy as np
import pytest
from instrumentation import trace_memory
from numpy.testing import assert_allclose
from speech import synthesize_frames

import kbest
from kbest._engine.enumeration.beam import decode_in_beam
from kbest._engine.kernels import band


def create_left_to_right_chain(rng, m, n_columns):
    """Return a chain with weighted edges of any length, some of which are forbidden, and several starts and ends."""
    advances = np.arange(m) - np.arange(m)[:, None]
    density = np.select([advances < 0, advances < 2, advances < 6], [0, 0.95, 0.4], 0.01)
    transitions = np.where(rng.random((m, m)) < density, rng.integers(-4, 2, (m, m)) / 2, -np.inf)
    start, end = np.where(rng.random((2, m)) < 0.05, -3.0, -np.inf)
    start[0] = end[-1] = 0
    columns, labels = rng.integers(n_columns, size=m), rng.integers(4, size=m)
    labels[0] = 0
    return kbest.Chain(transitions, start, end=end, columns=columns, labels=labels, segment_starts=rng.random(m) < 0.1)


def compute_results(chain, x, constraints):
    paths = chain.decode(x, 20, constraints=constraints)
    counts = chain.expected_counts([x, x[:1], x[::-1]], weights=[2, 1, 0.5], constraints=[constraints, None, None])
    posteriors = chain.posteriors(x, by="label", constraints=constraints)

    def compute_accuracy(method):
        labelling = chain.annotate(x, method=method, constraints=constraints)
        is_legal = chain.labelling_log_likelihood(x, labelling, constraints=constraints) > -np.inf
        accuracy = posteriors[range(len(x)), list(map(chain.label_names.index, labelling))].sum()
        return accuracy, is_legal or method == "posterior"

    joint = chain.segment_counts(x, chain.labels[0], constraints=constraints, by_first_label=True)
    return {
        "scores": paths.scores,
        "best": chain.best_paths([x], constraints=[constraints]).scores,
        "probabilities": paths.log_probabilities,
        "labelling": chain.labelling_log_likelihood(x, paths[0].labelling),
        "posteriors": posteriors,
        "counts": np.concatenate([counts.start, counts.transitions, counts.end, counts.log_likelihoods]),
        "gradients": np.concatenate(counts.emissions),
        "accuracy": [compute_accuracy("optimal_accuracy"), compute_accuracy("posterior")],
        "segment counts": np.pad(joint, [(0, 0), (0, len(x) + 1 - joint.shape[1])]),
    }


def assert_band_preserves_results(chain, x, monkeypatch, constraints=None):
    monkeypatch.setattr(band, "MIN_STATES", 10**9)
    expected = compute_results(chain, x, constraints)
    monkeypatch.setattr(band, "MIN_STATES", 2)
    assert band.is_bandable(chain.prepare(x))
    for name, actual in compute_results(chain, x, constraints).items():
        assert_allclose(actual, expected[name], rtol=1e-10, atol=1e-9, err_msg=name)


@pytest.fixture(params=[10**9, 2000, 1], ids=["all checkpoints", "some checkpoints", "one checkpoint"])
def any_checkpoints(request, monkeypatch):
    monkeypatch.setattr(band, "CHECKPOINT_CELLS", request.param)


@pytest.mark.parametrize("scale", [0, 1, 30])
def test_left_to_right_graphs(scale, monkeypatch, any_checkpoints, any_table):
    rng = np.random.default_rng(scale)
    for case in range(6):
        n_columns = rng.integers(1, 40)
        chain = create_left_to_right_chain(rng, rng.integers(2, 150), n_columns)
        x = (scale * rng.integers(-3, 1, (rng.integers(1, 200), n_columns))).astype(np.float32)
        x[rng.random(x.shape) < 0.01 * (case % 2)] = -np.inf
        constraints = {len(x) // 2: set(chain.label_names[::2])} if case % 3 == 2 else None
        if chain.log_likelihood(x, constraints=constraints) > -np.inf:
            assert_band_preserves_results(chain, x, monkeypatch, constraints)
        else:
            with monkeypatch.context() as patch, pytest.raises(kbest.NoPathError):
                patch.setattr(band, "MIN_STATES", 2)
                chain.annotate(x, constraints=constraints)


@pytest.mark.parametrize("has_ties", [False, True])
def test_beam_is_bitwise_identical_to_full_columns(has_ties):
    rng = np.random.default_rng(0)
    proved_count = 0
    for case in range(150):
        if case % 3:
            tokens = rng.integers(1, 6, rng.integers(30, 200))
            x = synthesize_frames(rng, np.delete(tokens, rng.integers(30, size=case % 5)), 6, rng.integers(3, 20))
            chain = kbest.ctc.chain(
                [*tokens[:9], kbest.ctc.OneOf(tokens[9:15], []), *tokens[15:]], free_ends=case % 4 == 0
            )
        else:
            chain = create_left_to_right_chain(rng, 150, 6)
            x = 20 * rng.normal(size=(rng.integers(1, 6), 6))
        x = np.asarray(x.round() if has_ties else x, [np.float32, np.float64][case % 2], "CF"[case % 7 == 0])
        x[rng.random(x.shape) < 0.001] = -np.inf
        if (actual := decode_in_beam(chain.prepare(x))) is not None:
            expected = chain.decode(x, 2)[0]
            assert actual.get_score(0) == expected.score and np.array_equal(actual.get_states(0), expected.states)
            proved_count += 1
    assert 60 < proved_count < 150


def test_graph_with_a_backward_edge_has_no_band(monkeypatch):
    monkeypatch.setattr(band, "MIN_STATES", 2)
    assert not band.is_bandable(kbest.Chain(np.zeros((3, 3)), columns=[0, 1, 0]).prepare(np.zeros((2, 2))))


def test_one_best_labelling_of_an_alignment(monkeypatch):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, 90)
    chain, x = kbest.ctc.chain(tokens, words=np.arange(90) // 4), synthesize_frames(rng, np.delete(tokens, 9), 9, 5)
    expected = chain.annotate(x, method="one_best")
    monkeypatch.setattr(band, "MIN_STATES", 2)
    assert chain.annotate(x, method="one_best") == expected


@pytest.mark.parametrize("method", ["decode_batch", "best_paths", "posteriors_batch"])
def test_error_has_the_position_without_a_path(method, monkeypatch):
    monkeypatch.setattr(band, "MIN_STATES", 2)
    x = np.zeros((9, 3))
    x[5] = -np.inf
    with pytest.raises(kbest.NoPathError) as error:
        getattr(kbest.ctc.chain([1, 2]), method)([x])
    assert error.value.position == 5


def test_distinct_samples_follow_the_posterior(monkeypatch):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, 30)
    chain, x = kbest.ctc.chain(tokens), synthesize_frames(rng, tokens, 9, 2)
    monkeypatch.setattr(band, "MIN_STATES", 2)
    assert band.prune_for_distinct_samples(chain.prepare(x), 900).is_banded
    states = chain.sample_paths(x, 900, replace=False, seed=0).states
    assert len(np.unique(states, axis=0)) == 900
    assert_allclose(np.eye(chain.n_states)[states].mean(axis=0), chain.posteriors(x), atol=0.08)


def test_distinct_samples_include_improbable_paths(monkeypatch):
    monkeypatch.setattr(band, "MIN_STATES", 2)
    x = 200 * np.eye(2)[[0, 1, 0]]
    assert len(kbest.ctc.chain([1]).sample_paths(x, 10, replace=False, seed=0)) == 6


@pytest.mark.parametrize(
    "call",
    [
        lambda chain, x: chain.expected_counts([x]),
        lambda chain, x: chain.annotate(x),
        lambda chain, x: chain.annotate(x, method="posterior"),
        lambda chain, x: chain.segment_counts(x, -1),
        lambda chain, x: chain.sample_paths(x, 3, replace=False),
        lambda chain, x: chain.labelling_log_likelihood(x, chain.decode(x)[0].labelling),
    ],
)
def test_long_alignment_needs_little_memory(call):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, 4000)
    chain, x = kbest.ctc.chain(tokens), synthesize_frames(rng, tokens, 9, 9)
    with trace_memory() as usage:
        call(chain, x)
    assert usage.peak_bytes < 20e6  # the posteriors by label take 450 MB
