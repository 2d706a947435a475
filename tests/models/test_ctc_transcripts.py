"""Alternatives, wildcards and free ends, against the plain transcripts that they expand to; and batches."""

import itertools
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from speech import compute_log_softmax, synthesize_frames

import kbest
from kbest._engine.kernels import band
from kbest.ctc import WILDCARD, OneOf, align_batch, chain

PENALTY = 0.75


def draw_transcript(rng, depth=0):
    return [
        OneOf(*(draw_transcript(rng, depth + 1) for _ in range(rng.integers(1, 4))))
        if choice == 3 and depth < 2
        else [1, 2, WILDCARD, 1][choice]
        for choice in rng.choice(4, rng.integers(3 if depth else 4), p=[0.25, 0.2, 0.15, 0.4])
    ]


def expand_transcript(items, counter):
    """Return the set of plain transcripts, as tuples of (index in reading order, item)."""
    choices = [
        set().union(*(expand_transcript(alternative, counter) for alternative in item.alternatives))
        if isinstance(item, OneOf)
        else {((next(counter), item),)}
        for item in items
    ]
    return {sum(parts, ()) for parts in itertools.product(*choices)}


def enumerate_alignments(transcript, x, words, free_ends):
    """Yield (labelling, score) for each way to divide the frames among free ends, blanks and tokens."""
    free = (-1, x.max(axis=1) - PENALTY, 0)
    runs = [free] * free_ends + [(-1, x[:, 0], 0)]  # (label, scores, minimum length)
    for (index, item), following in itertools.zip_longest(transcript, transcript[1:]):
        is_same_word = following and words[following[0]] == words[index]
        is_repeated = following and following[1] == item is not WILDCARD
        runs.append((words[index], free[1] if item is WILDCARD else x[:, item], 1))
        runs.append((words[index] if is_same_word else -1, x[:, 0], int(bool(is_repeated))))
    runs += [free] * free_ends
    for frame_runs in itertools.combinations_with_replacement(range(len(runs)), len(x)):
        if free_ends and not transcript and 2 in frame_runs and 1 not in frame_runs:
            continue  # without a blank between them, the two free ends are one
        if all(run in frame_runs for run, (_, _, minimum) in enumerate(runs) if minimum):
            yield tuple(runs[run][0] for run in frame_runs), sum(runs[run][1][t] for t, run in enumerate(frame_runs))


@pytest.mark.parametrize("min_states", [2, 10**9], ids=["band", "unbanded"])
@pytest.mark.parametrize("free_ends", [False, True])
def test_paths_match_the_expanded_transcripts(free_ends, min_states, monkeypatch):
    monkeypatch.setattr(band, "MIN_STATES", min_states)
    rng = np.random.default_rng(int(free_ends))
    for case in range(120):
        items, counter = draw_transcript(rng), itertools.count()
        expansions = expand_transcript(items, counter)
        token_count = next(counter)
        words = rng.integers(-1, 2, token_count) if case % 2 else None
        x = rng.integers(-8, 1, (rng.integers(1, 5), 4)) / 4  # exact sums, with ties
        expected = sorted(
            alignment
            for transcript in expansions
            if len(transcript) <= len(x)
            for alignment in enumerate_alignments(
                transcript, x, range(token_count) if words is None else words, free_ends
            )
        )
        model = chain(items, words=words, free_ends=free_ends, wildcard_penalty=PENALTY)
        assert model.log_likelihood(x) == pytest.approx(np.logaddexp.reduce([score for _, score in expected]))
        if expected:
            paths = model.decode(x, len(expected) + 1)
            assert sorted(zip(paths.labellings, paths.scores, strict=True)) == expected


@pytest.mark.parametrize("margin", [0, 12], ids=["flat", "peaked"])
def test_band_preserves_results_of_an_imperfect_transcript(margin, monkeypatch):
    rng = np.random.default_rng(margin)
    spoken = rng.integers(1, 4, 200).tolist()
    x = synthesize_frames(rng, spoken, 5, margin)
    items = [*spoken[30:80], WILDCARD, *spoken[100:170]]
    for index in range(110, 0, -10):
        items[index : index + 2] = [OneOf(items[index : index + 2], rng.integers(1, 4, 7), [])]
    model = chain(items, free_ends=True)

    def compute_results():
        paths = model.decode(x, 30)
        outputs = model.decode(x, 5, distinct="output")
        return paths.scores, paths.log_probabilities, outputs.scores, model.expected_counts([x]).emissions[0]

    expected = compute_results()
    monkeypatch.setattr(band, "MIN_STATES", 2)
    for actual, full_result in zip(compute_results(), expected, strict=True):
        assert_allclose(actual, full_result, rtol=1e-12, atol=1e-9)


def test_free_ends_and_alternatives_find_the_spoken_words():
    symbols = [3, 0, 2, 0, 4, 0, 1, 0, 2, 0, 3, 4, 0, 1, 0, 3]
    x = compute_log_softmax(10.0 * np.eye(5)[symbols])
    best = chain([1, 2, OneOf([4, 4], [3, 4], [])], words=[0, 0, 1, 1, 2, 2], free_ends=True).decode(x)[0]
    assert best.output == (0, 2)
    summary = best.summarize_segments()
    assert summary["start"].tolist() == [0, 6, 9, 10, 12] and summary["overlap_probability"][1] > 0.99


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_wildcard_reads_any_layout_and_has_a_gradient(dtype):
    x = np.random.default_rng(0).normal(size=(9, 12)).astype(dtype).T[::-2]
    model, reference = chain([1, WILDCARD, 2], wildcard_penalty=2), chain([1, 9, 2])
    extended = np.column_stack([x, x.max(axis=1).astype(float) - 2])
    assert_allclose(model.decode(x, 9).scores, reference.decode(extended, 9).scores)
    assert_allclose(model.best_paths(x[None]).scores, reference.best_paths([extended]).scores)
    stream = model.stream()
    stream.push(x[:3]), stream.push(x[3:])
    assert_allclose(stream.finish().scores, reference.decode(extended).scores)
    expected = reference.expected_counts([extended]).emissions[0]
    expected[range(len(x)), x.argmax(axis=1)] += expected[:, -1]
    assert_allclose(model.expected_counts([x]).emissions[0], expected[:, :-1], atol=1e-12)


def test_wildcard_rejects_nan_in_any_column():
    x = np.zeros((4, 30))
    x[2, 20] = np.nan
    with pytest.raises(kbest.errors.InvalidInputError, match="column 20") as error:
        chain([1], free_ends=True).decode(x)
    assert error.value.position == 2


def test_transcript_chain_and_result_survive_pickling_and_saving(tmp_path):
    items = [1, WILDCARD, OneOf([2], [])]
    model, x = chain(items, free_ends=True), np.random.default_rng(0).normal(size=(6, 5))
    model.save(tmp_path / "chain.json")
    assert json.loads((tmp_path / "chain.json").read_text())["version"] == 3
    expected = model.decode(x, 5)
    for paths in (
        kbest.load(tmp_path / "chain.json").decode(x, 5),
        pickle.loads(pickle.dumps(model)).decode(x, 5),
        chain(pickle.loads(pickle.dumps(items)), free_ends=True).decode(x, 5),
        pickle.loads(pickle.dumps(model.decode(x, 5))),
    ):
        assert paths.outputs == expected.outputs
        assert_allclose(paths.probabilities, expected.probabilities)
        assert_allclose(paths[0].segment_probabilities, expected[0].segment_probabilities)


@pytest.mark.parametrize(
    "tokens, options, message",
    [
        ([1, "a"], {}, r"tokens\[1\] is 'a'"),
        ([1, 2.0], {}, r"tokens\[1\] is 2.0"),
        ([True], {}, r"tokens\[0\] is True"),
        ([WILDCARD, [1, 2]], {}, r"tokens\[1\] is \[1, 2\]"),
        ([2**70], {}, r"tokens\[0\] .* must be below"),
        ([1, 1, OneOf([1], [2, 0])], {}, r"tokens\[2\].alternatives\[1\]\[1\] is 0, which is the blank"),
        ([1, OneOf(2, 3)], {}, r"tokens\[1\].alternatives\[0\] must be a list of tokens, not 2: pass \[2\]"),
        ([1, OneOf()], {}, r"tokens\[1\] is a OneOf without alternatives"),
        (np.ones((2, 2), int), {}, "shape"),
        ([OneOf([1], [2])], {"words": [0]}, r"words must have shape \(2,\)"),
        ([1], {"wildcard_penalty": -1}, "wildcard_penalty"),
        ([1], {"wildcard_penalty": np.nan}, "wildcard_penalty"),
    ],
)
def test_invalid_transcript_raises(tokens, options, message):
    with pytest.raises(ValueError, match=message):
        chain(tokens, **options)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("options", [{}, {"free_ends": True, "wildcard_penalty": 2}])
@pytest.mark.parametrize("k", [1, 4])
def test_batch_matches_single_alignments(threads, options, k):
    rng = np.random.default_rng(0)
    transcripts = [rng.integers(1, 6, length) for length in [1, 600, *rng.integers(1, 150, 60)]]
    inputs = [synthesize_frames(rng, tokens, 6, 8).astype(np.float32) for tokens in transcripts]
    transcripts[2:4] = [], [WILDCARD, OneOf([1], [2])]
    words = [np.arange(len(tokens)) // 3 if index > 30 else None for index, tokens in enumerate(transcripts)]
    lengths = list(map(len, inputs))
    padded = np.array([np.pad(x, [(0, max(lengths) - len(x)), (0, 0)], constant_values=np.nan) for x in inputs])
    expected = [
        chain(tokens, words=indices, **options).decode(x, k)
        for x, tokens, indices in zip(inputs, transcripts, words, strict=True)
    ]
    for log_probs, batch_lengths in [(iter(inputs), None), (padded, lengths), (np.concatenate(inputs), lengths)]:
        results = align_batch(log_probs, transcripts, k, words=words, lengths=batch_lengths, threads=threads, **options)
        for actual, paths in zip(results, expected, strict=True):
            assert actual.labellings == paths.labellings and actual.outputs == paths.outputs
            assert_allclose(actual.scores, paths.scores)
    assert_allclose(results[-1][0].segment_probabilities, expected[-1][0].segment_probabilities, atol=1e-12)


def test_batch_reports_the_failing_input():
    x = np.zeros((2, 3))
    inputs, transcripts = [x, x, x, x + np.nan], [[1], [1, 1], [0], [1]]
    with pytest.raises(kbest.NoPathError) as error:
        align_batch(inputs, transcripts)
    assert error.value.index == 1
    results = align_batch(inputs, transcripts, on_error="return")
    assert [isinstance(result, ValueError) for result in results] == [False, True, True, True]
    with pytest.raises(ValueError, match=r"input 1.*tokens\[0\]"):
        align_batch([x, x], [[1], [0]])
    with pytest.raises(ValueError, match="more inputs than transcripts"):
        align_batch([x, x], [[1]])
    with pytest.raises(ValueError, match=r"^k must"):
        align_batch([x], [[1]], 0, on_error="return")
    assert align_batch([], []) == []
