"""Forced alignment of perfect and imperfect transcripts."""

from functools import partial

import numpy as np
import pytest
from inputs import sample_recording, sample_sentences
from measurement import MB, format_duration, run_in_subprocess
from numpy.testing import assert_allclose

import kbest
from kbest.ctc import OneOf

SECTION = "Neural pipelines"
SENTENCES_PER_HOUR = 625
OPTIONAL_WORD = [16, 17, 4]  # UM, and the word separator


def align_tokens(log_probs, tokens, k=1, free_ends=False):
    """Align, and read the best path's segments."""
    paths = kbest.ctc.chain(tokens, free_ends=free_ends).decode(log_probs, k)
    assert paths[0].segments
    return paths


def compute_unbanded_best_score(log_probs, tokens):
    """CTC's Viterbi recursion over every cell."""
    import numba

    @numba.njit
    def run_viterbi(log_probs, tokens, skips):
        blanks, token_scores = np.full(len(tokens) + 1, -np.inf), np.full(len(tokens) + 1, -np.inf)
        blanks[0], previous = 0, token_scores.copy()  # Token i is token_scores[i + 1], between blanks i and i + 1.
        for row in log_probs:
            token_scores, previous = previous, token_scores
            for i in range(len(tokens)):
                token_scores[i + 1] = max(previous[i + 1], blanks[i], previous[i] + skips[i]) + row[tokens[i]]
            for i in range(len(blanks)):
                blanks[i] = max(blanks[i], previous[i]) + row[0]
        return max(blanks[-1], token_scores[-1])

    return run_viterbi(log_probs, tokens, np.where(tokens == np.roll(tokens, 1), -np.inf, 0))


def corrupt_tokens(tokens, fraction):
    rng = np.random.default_rng(1)
    return np.where(rng.random(len(tokens)) < fraction, rng.integers(5, 32, len(tokens)), tokens)


def prepare_hirschberg(name, log_probs, tokens):
    """Return a call of hirschberg-viterbi's function `name`, which gives the state of each frame."""
    import hirschberg_viterbi
    import torch

    return partial(
        getattr(hirschberg_viterbi, name), torch.from_numpy(log_probs), torch.tensor(tokens, dtype=torch.int32)
    )


def compute_path_score(log_probs, tokens, states):
    states = np.ravel(states).astype(int)
    symbols = np.where(states % 2, np.append(tokens, 0)[states // 2], 0)
    return log_probs[np.arange(len(log_probs)), symbols].sum(dtype=float)


def time_hirschberg(bench, name, log_probs, tokens, paths):
    seconds, states = bench.time_call(prepare_hirschberg(name, log_probs, tokens))
    score = compute_path_score(log_probs, tokens, states.numpy())
    assert 1.01 * paths.scores[0] <= score <= paths.scores[0] + 1e-6  # it has float32, and may prune the best path
    return seconds


def time_ctc_segmentation(bench, log_probs, sentences, paths):
    import ctc_segmentation as peer

    settings = peer.CtcSegmentationParameters(char_list=list(map(str, range(32))), index_duration=1)
    truth = peer.prepare_token_list(settings, sentences)[0]
    seconds, (starts, _, _) = bench.time_call(partial(peer.ctc_segmentation, settings, log_probs, truth))
    # Its token model differs slightly from CTC, so agreement is approximate.
    errors = starts[truth[:, 0] > 0] - [start for label, start, _ in paths[0].segments if label >= 0]
    assert np.mean(abs(errors) <= 1) > 0.8
    return seconds


def check_memory(bench, *arguments):
    peak = run_in_subprocess(align_tokens, *arguments).peak / MB
    bench.add_limit_check("the same, memory beyond the input", peak, 200, " MB")


@pytest.mark.headline
@pytest.mark.parametrize("wrong_fraction, target", [(0, 10), (0.15, 5)])
def test_hour_speed_and_memory(bench, inputs, wrong_fraction, target):
    log_probs, sentences = sample_recording(inputs.scale_size(SENTENCES_PER_HOUR, 8))
    tokens = corrupt_tokens(np.concatenate(sentences), wrong_fraction)
    sentences = np.split(tokens, np.cumsum([len(sentence) for sentence in sentences[:-1]]))
    kbest_seconds, paths = bench.time_call(partial(align_tokens, log_probs, tokens), record=True)
    fastest_peer = min(
        (time_ctc_segmentation(bench, log_probs, sentences, paths), "ctc-segmentation"),
        (
            time_hirschberg(bench, "raw_pruned_hirschberg_viterbi", log_probs, tokens, paths),
            "hirschberg-viterbi, pruned",
        ),
    )
    row_name = "Forced alignment of an hour of speech" + (", 15% of tokens wrong" if wrong_fraction else "")
    bench.add_comparison(row_name, kbest_seconds, *fastest_peer, target, "exact")
    check_memory(bench, log_probs, tokens)


def test_unrelated_transcript_speed_and_memory(bench, inputs):
    count = inputs.scale_size(SENTENCES_PER_HOUR // 6, 4)
    log_probs, tokens = sample_recording(count)[0], np.concatenate(sample_sentences(count, seed=1)[1])
    kbest_seconds, paths = bench.time_call(partial(align_tokens, log_probs, tokens), record=True)
    seconds = time_hirschberg(bench, "raw_hirschberg_viterbi", log_probs, tokens, paths)
    bench.add_comparison("Ten minutes with an unrelated transcript", kbest_seconds, seconds, "hirschberg-viterbi", 2)
    check_memory(bench, log_probs, tokens)


def test_overhead_of_options(bench, inputs):
    log_probs, sentences = sample_recording(inputs.scale_size(SENTENCES_PER_HOUR, 8))
    tokens = np.concatenate(sentences)
    default_seconds, default_paths = bench.time_call(partial(align_tokens, log_probs, tokens))
    seconds, paths = bench.time_call(partial(align_tokens, log_probs, tokens, k=100))
    assert len(paths) == 100 and paths[0].segments == default_paths[0].segments
    bench.add_limit_check("An hour's alignment, time for k = 100 over that for 1", seconds / default_seconds, 2, "x")

    items = [item for sentence in sentences for item in (OneOf(OPTIONAL_WORD, []), *sentence.tolist())]
    seconds, paths = bench.time_call(partial(align_tokens, log_probs, items, free_ends=True), record=True)
    assert default_paths.scores[0] <= paths.scores[0] < default_paths.scores[0] * 0.9
    bench.add_limit_check("the same, with free ends and optional words, over plain", seconds / default_seconds, 4, "x")
    check_memory(bench, log_probs, items, 1, True)


def test_batch_speed(bench, inputs):
    frames, transcripts = sample_sentences(inputs.scale_size(1000, 10))
    kbest_seconds, states = bench.time_call(
        lambda: [paths.states[0] for paths in kbest.ctc.align_batch(frames, transcripts, threads=1)], record=True
    )
    calls = [prepare_hirschberg("raw_viterbi", *pair) for pair in zip(frames, transcripts, strict=True)]
    baseline_seconds, expected = bench.time_call(lambda: [call() for call in calls])
    for x, tokens, path, peer_path in zip(frames, transcripts, states, expected, strict=True):
        assert_allclose(
            compute_path_score(x, tokens, path), compute_path_score(x, tokens, peer_path.numpy()), atol=1e-3
        )
    bench.add_comparison(
        f"align_batch of {len(frames):,} sentences", kbest_seconds, baseline_seconds, "hirschberg-viterbi", 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["none", "wrong letters", "wrong sentences", "missing sentences"])
def test_alignment_is_exact(bench, inputs, corruption):
    log_probs, sentences = sample_recording(inputs.scale_size(SENTENCES_PER_HOUR, 20))
    rng = np.random.default_rng(1)
    corrupted = set(rng.choice(len(sentences), len(sentences) // 10, replace=False).tolist())
    if corruption == "wrong sentences":
        sentences = [sentences[i - 1] if i in corrupted else sentence for i, sentence in enumerate(sentences)]
    elif corruption == "missing sentences":
        sentences = [sentence for i, sentence in enumerate(sentences) if i not in corrupted]
    tokens = np.concatenate(sentences)
    if corruption == "wrong letters":
        tokens = corrupt_tokens(tokens, 0.1)
    seconds, paths = bench.time_call(partial(align_tokens, log_probs, tokens))
    assert_allclose(paths.scores[0], compute_unbanded_best_score(log_probs, tokens), rtol=1e-10)
    bench.add_row(
        "An hour's alignment, " + ("as spoken" if corruption == "none" else f"a tenth {corruption}"),
        format_duration(seconds),
    )
