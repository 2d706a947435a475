"""`kbest.ctc.decode` and `decode_batch`."""

import itertools
import pickle
import re
from collections import defaultdict

import numpy as np
import pytest
from instrumentation import trace_memory
from speech import compute_log_softmax, synthesize_frames

import kbest
from kbest import ctc


def sample_log_probs(seed):
    """Sample a small input, possibly with ties, zeros and scores whose probabilities underflow."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6), rng.integers(1, 5)
    log_probs = -rng.integers(3, size=shape) * 1.0 if seed % 3 == 0 else compute_log_softmax(rng.normal(size=shape))
    is_forbidden = rng.random(shape) < 0.15
    is_forbidden[np.arange(shape[0]), log_probs.argmax(axis=1)] = False
    log_probs = np.where(is_forbidden, -np.inf, log_probs * rng.choice([1, 1, 20, 500]))
    return log_probs.astype(rng.choice(["f4", "f8"])), int(rng.integers(shape[1]))


def enumerate_transcripts(log_probs, blank):
    """Return {tokens: the scores of its alignments}."""
    groups, rows = defaultdict(list), log_probs.tolist()
    for alignment in itertools.product(range(log_probs.shape[1]), repeat=len(rows)):
        if (score := sum(row[symbol] for row, symbol in zip(rows, alignment, strict=True))) > -np.inf:
            groups[tuple(symbol for symbol, _ in itertools.groupby(alignment) if symbol != blank)].append(score)
    return groups


def check_transcripts(transcripts, groups, count, log_probs, blank):
    """Assert that `transcripts` are the `count` best of `groups` by best alignment, in order of probability."""
    assert len({transcript.tokens for transcript in transcripts}) == len(transcripts)
    best_scores = [max(groups[transcript.tokens]) for transcript in transcripts]
    assert sorted(best_scores)[::-1] == pytest.approx(sorted(map(max, groups.values()))[::-1][:count])
    actual = [transcript.log_probability for transcript in transcripts]
    assert actual == sorted(actual, reverse=True)
    expected = [np.logaddexp.reduce(groups[transcript.tokens]) for transcript in transcripts]
    assert actual == pytest.approx(expected, rel=1e-12, abs=1e-11)
    for transcript, best_score in zip(transcripts, best_scores, strict=True):
        alignment = np.full(len(log_probs), blank)
        for token, start, stop in transcript.segments:
            alignment[start:stop] = token
        assert tuple(symbol for symbol, _ in itertools.groupby(alignment) if symbol != blank) == transcript.tokens
        assert log_probs[np.arange(len(alignment)), alignment].sum(dtype=float) == pytest.approx(best_score)


def test_transcripts_match_enumeration():
    for seed in range(150):
        log_probs, blank = sample_log_probs(seed)
        groups = enumerate_transcripts(log_probs, blank)
        for count in (1, 2, 7, 1000):
            transcripts = ctc.decode(log_probs, count, blank=blank, candidate_count=count)
            check_transcripts(transcripts, groups, count, log_probs, blank)
            assert ctc.decode(log_probs, 1, blank=blank, candidate_count=count) == transcripts[:1]


@pytest.mark.parametrize(
    "pattern", ["a*", "a+b?", "(ab|b){2,3}", "[^a]*a[^a]*", ".{2}", "", "(?i)AA.*", r"\w*b", r"[a*+\W]\D|\++"]
)
def test_pattern_matches_filtered_enumeration(pattern):
    for seed in range(30):
        log_probs, blank = sample_log_probs(seed)
        symbols = [["a", "b", "ab"], ["b", "", "a"]][seed % 2][: log_probs.shape[1] - 1]
        symbols.insert(blank, "a")  # the blank's string is not part of the text
        groups = {
            tokens: scores
            for tokens, scores in enumerate_transcripts(log_probs, blank).items()
            if re.fullmatch(pattern, "".join(symbols[token] for token in tokens))
        }
        options = {"blank": blank, "symbols": symbols, "pattern": pattern, "candidate_count": 6}
        if not groups:
            with pytest.raises(ValueError, match=r"no path|no sequence of symbols"):
                ctc.decode(log_probs, 6, **options)
            continue
        transcripts = ctc.decode(log_probs, 6, **options)
        check_transcripts(transcripts, groups, 6, log_probs, blank)
        assert all(re.fullmatch(pattern, transcript.text) for transcript in transcripts)


@pytest.mark.parametrize(("token_count", "width", "margin"), [(60, 8, 6), (20, 300, 9), (30, 5, 0), (700, 20, 3)])
def test_probabilities_match_ctc_loss(token_count, width, margin):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(width)
    log_probs = synthesize_frames(rng, rng.integers(1, width, token_count), width, margin)
    for transcript in ctc.decode(log_probs, 4, candidate_count=12):
        lengths = (len(log_probs),), (len(transcript.tokens),)
        loss = torch.nn.functional.ctc_loss(
            torch.tensor(log_probs[:, None]), torch.tensor([transcript.tokens]), *lengths, reduction="sum"
        )
        assert transcript.log_probability == pytest.approx(-loss.item(), rel=1e-11)


@pytest.mark.parametrize("margin", [2, 12])
def test_candidates_match_the_unpruned_chain(margin):
    rng, width = np.random.default_rng(margin), 150
    log_probs = synthesize_frames(rng, rng.integers(1, width, 25), width, margin)
    expected = kbest.Chain(np.zeros((width, width)), blank_label=0).decode(log_probs, 60, distinct="output").outputs
    assert {transcript.tokens for transcript in ctc.decode(log_probs, 60, candidate_count=60)} == set(expected)


@pytest.mark.parametrize("pattern", [None, "..?"])
def test_flat_scores_of_many_symbols_need_little_memory(pattern):
    log_probs, symbols = np.full((20, 6625), -np.log(6625), np.float32), [chr(0x4E00 + i) for i in range(6625)]
    with trace_memory() as usage:
        transcripts = ctc.decode(log_probs, 3, symbols=symbols, pattern=pattern, candidate_count=5)
    assert len(set(transcripts)) == 3 and usage.peak_bytes < 6625**2 / 2


def test_padding_rows_do_not_change_the_ranking():
    log_probs = compute_log_softmax(np.random.default_rng(0).normal(size=(5, 3)))
    padded = np.vstack([log_probs, np.tile([-1e30, -np.inf, -np.inf], (1000, 1))])
    assert [item.tokens for item in ctc.decode(padded, 8)] == [item.tokens for item in ctc.decode(log_probs, 8)]


@pytest.mark.parametrize("threads", [1, 2])
def test_batch_equals_single_inputs(threads):
    padded, lengths = compute_log_softmax(9 * np.random.default_rng(0).normal(size=(300, 50, 4))), [50, 31, 1] * 100
    options = {"symbols": "-abc", "candidate_count": 4}
    expected = [ctc.decode(x[:length], 3, **options) for x, length in zip(padded, lengths, strict=True)]
    assert ctc.decode_batch(np.asfortranarray(padded), 3, lengths=lengths, threads=threads, **options) == expected

    def reuse_buffer():
        buffer = np.empty((50, 4))
        for x, length in zip(padded, lengths, strict=True):
            buffer[:] = x
            yield buffer[:length]

    assert ctc.decode_batch(reuse_buffer(), 3, threads=threads, **options) == expected
    assert pickle.loads(pickle.dumps(expected)) == expected


def test_batch_reports_the_invalid_input():
    xs = [np.zeros((2, 2)), [[0, np.nan]], np.zeros((0, 2)), [[-np.inf, -np.inf]]]
    with pytest.raises(kbest.InvalidInputError, match=r"input 1: .*position 0 is NaN"):
        ctc.decode_batch(xs)
    types = [list, kbest.InvalidInputError, kbest.InvalidInputError, kbest.NoPathError]
    assert list(map(type, ctc.decode_batch(xs, on_error="return"))) == types
    assert ctc.decode_batch([]) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_probs": np.zeros((1, 2, 3))}, "shape"),
        ({"log_probs": np.zeros((2, 0))}, "0 columns"),
        ({"log_probs": [[0, np.inf, 0]]}, "column 1 at position 0 is inf"),
        ({"log_probs": np.zeros((2, 3), bool)}, "log scores"),
        ({"k": 0}, "k must be at least 1"),
        ({"k": 3, "candidate_count": 2}, "candidate_count must be at least 3"),
        ({"blank": 3}, "3 columns, but blank is 3"),
        ({"blank": -1}, "blank must be"),
        ({"symbols": "ab"}, "3 columns, but symbols has 2 items"),
        ({"symbols": ["-", "a", 2]}, "symbols must contain a string"),
        ({"symbols": {"-": 0, "a": 1, "b": 2}}, "ordered"),
        ({"pattern": "a"}, "pattern needs symbols"),
        ({"symbols": "-ab", "pattern": "(a"}, "not a valid regular expression"),
        ({"symbols": "-ab", "pattern": "^a$"}, "omit anchors"),
        ({"symbols": "-ab", "pattern": "a(?!b)"}, "position 1: omit the lookahead"),
        ({"symbols": "-ab", "pattern": "a(?#b)"}, "omit the comment"),
        ({"symbols": "-ab", "pattern": "a?+b"}, "possessive"),
        ({"symbols": "-ab", "pattern": "a{}"}, "unsupported element, '{}'"),
        ({"symbols": "-ab", "pattern": "[^]]"}, "in a character class"),
        ({"symbols": "-ab", "pattern": "c"}, "no sequence of symbols"),
        ({"symbols": "-ab", "pattern": "aa"}, "no path"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ctc.decode(**{"log_probs": np.zeros((2, 3))} | options)


@pytest.mark.parametrize("pattern", [r"\w+", r"\W\d?", r"[^\W\d]+\s?", r"[\D\S]", r"[\d-]+", r"\S\S", r"(?i)É\w"])
def test_shorthand_classes_match_unicode_as_re_does(pattern):
    symbols = ["", "a", "é", "٣", "-", " ", "^", "]"]
    texts = {"".join(pair) for pair in itertools.product(symbols, repeat=2) if pair[0] != pair[1]}
    transcripts = ctc.decode(np.zeros((2, len(symbols))), 100, symbols=symbols, pattern=pattern)
    assert {transcript.text for transcript in transcripts} == set(filter(re.compile(pattern).fullmatch, texts))
