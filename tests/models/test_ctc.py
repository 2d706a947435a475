"""Forced alignment: against enumeration, and banded against unbanded."""

import itertools
import pickle

import numpy as np
import pytest
from speech import compute_log_softmax, synthesize_frames

import kbest
from kbest._engine.kernels import band


@pytest.fixture(params=["unbanded", "band"])
def any_width(request, monkeypatch):
    monkeypatch.setattr(band, "MIN_STATES", 2 if request.param == "band" else 10**9)


@pytest.mark.parametrize("blank", [0, 2])
def test_paths_match_enumerated_ctc_alignments(blank, any_width):
    rng = np.random.default_rng(blank)
    for _ in range(40):
        tokens = [(blank + step) % 3 for step in rng.integers(1, 3, rng.integers(4))]
        x = compute_log_softmax(3 * rng.normal(size=(rng.integers(1, 7), 3)))
        expected = [
            x[range(len(x)), frames].sum()
            for frames in itertools.product(range(3), repeat=len(x))
            if [symbol for symbol, _ in itertools.groupby(frames) if symbol != blank] == tokens
        ]
        chain = kbest.ctc.chain(tokens, blank)
        assert chain.log_likelihood(x) == pytest.approx(np.logaddexp.reduce(expected), abs=1e-12)
        if not expected:
            with pytest.raises(kbest.NoPathError):
                chain.decode(x)
            continue
        paths = chain.decode(x, 1000)
        np.testing.assert_allclose(paths.scores, sorted(expected, reverse=True), atol=1e-12)
        assert [label for label, _, _ in paths[-1].segments if label >= 0] == list(range(len(tokens)))


@pytest.mark.parametrize("corruption", ["none", "wrong", "missing", "extra", "noise", "masks"])
def test_band_pruning_preserves_results(corruption, monkeypatch, any_table):
    rng = np.random.default_rng(len(corruption))
    tokens = rng.integers(1, 9, 150)
    x = synthesize_frames(rng, tokens, 9, 0 if corruption == "noise" else 14)
    tokens = {
        "wrong": np.concatenate([tokens[:40], rng.integers(1, 9, 40), tokens[80:]]),
        "missing": np.delete(tokens, slice(40, 90)),
        "extra": np.insert(tokens, 60, rng.integers(1, 9, 60)),
    }.get(corruption, tokens)
    constraint_spec = {200: set(range(70, 75))} if corruption == "masks" else None
    if corruption == "masks":
        x[rng.random(x.shape) < 0.02], x[-3:] = -np.inf, -1e7
    chain = pickle.loads(pickle.dumps(kbest.ctc.chain(tokens)))

    def compute_results():
        paths = chain.decode(x, 60, constraints=constraint_spec)
        return [
            *(chain.decode(x, 30, constraints=constraint_spec, **options).scores for options in OPTIONS),
            paths.scores,
            paths.probabilities,
            paths[:3].labelling_probabilities,
            paths[2].segment_probabilities,
            chain.posteriors(x, constraints=constraint_spec),
            chain.best_paths([x], constraints=[constraint_spec]).scores,
            chain.decode_batch([x], 5, constraints=[constraint_spec])[0].scores,
            chain.log_likelihood_batch([x, x[:20]]),
        ]

    expected = compute_results()
    monkeypatch.setattr(band, "MIN_STATES", 2)
    assert band.is_bandable(chain.prepare(x))
    for actual, full_result in zip(compute_results(), expected, strict=True):
        np.testing.assert_allclose(actual, full_result, rtol=1e-12, atol=1e-9)
    few, many = chain.decode(x, 3), chain.decode(x, 3000)
    assert np.array_equal(few.scores, many.scores[:3]) and np.array_equal(few.states, many[:3].states)
    assert chain.sample_paths(x, 5, seed=0).scores.max() <= few.scores[0] + 1e-6


OPTIONS = [{"distinct": "labelling"}, {"local": True}, {"local": range(100, 110)}, {"within": 0.5}]


def test_long_transcript_is_banded_and_too_few_frames_raise(monkeypatch):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, 10_000)
    chain, x = kbest.ctc.chain(tokens), synthesize_frames(rng, tokens, 9, 12)
    assert band.prune_for_viterbi(chain.prepare(x)).is_banded
    best = chain.decode(x)[0]
    assert (chain.columns[best.states] == x.argmax(axis=1)).all()
    with pytest.raises(kbest.NoPathError):
        chain.decode(x[:10_000])


def test_log_likelihood_equals_negative_pytorch_ctc_loss(any_width):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    tokens = torch.tensor(rng.integers(1, 6, 80))
    x = torch.tensor(synthesize_frames(rng, tokens.tolist(), 6, 3))
    loss = torch.nn.functional.ctc_loss(x, tokens, [len(x)], [80], reduction="sum")
    assert kbest.ctc.chain(tokens).log_likelihood(x) == pytest.approx(-loss.item(), rel=1e-12)


@pytest.mark.parametrize(
    "tokens, message", [([1, 0], r"tokens\[1\] is 0, which is the blank"), ([-100], "padding"), ("ab", "numbers")]
)
def test_invalid_tokens_raise(tokens, message):
    with pytest.raises(ValueError, match=message):
        kbest.ctc.chain(tokens)


@pytest.mark.parametrize("token_count", [20, 2000], ids=["full columns", "band"])
def test_error_says_that_a_transcript_has_too_few_frames(token_count):
    tokens, x = [1, 2] * (token_count // 2), np.zeros((12, 3))
    for align in lambda: kbest.ctc.chain(tokens).decode(x), lambda: kbest.ctc.align_batch([x], [tokens]):
        with pytest.raises(kbest.NoPathError, match=r"last of the 12 positions.*too few frames"):
            align()
