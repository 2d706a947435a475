"""Distinct outputs, and the transcripts of CTC networks."""

from functools import partial

import numpy as np
import pytest
from inputs import load_speech
from measurement import format_duration
from numpy.testing import assert_allclose

import kbest

SECTION = "Distinct outputs"
K = 10
REFERENCE_CANDIDATES = 3000


def decode_inputs(model, xs, *arguments, **options):
    return [model.decode(x, *arguments, **options) for x in xs]


def check_probabilities(log_probs, transcripts):
    expected = [kbest.ctc.chain(transcript.tokens).log_likelihood(log_probs) for transcript in transcripts]
    assert_allclose([transcript.log_probability for transcript in transcripts], expected, atol=1e-9)


def compute_recall(results, references):
    return np.mean(
        [len(set(result) & set(reference)) / K for result, reference in zip(results, references, strict=True)]
    )


@pytest.mark.headline
def test_speech_transcripts_speed(bench, inputs):
    pyctcdecode = pytest.importorskip("pyctcdecode")
    sentences, _, symbols = load_speech()
    sentences = sentences[: inputs.scale_size(len(sentences), 2)]
    kbest_seconds, results = bench.time_call(
        partial(decode_inputs, kbest.ctc, sentences, K, symbols=symbols), record=True
    )
    references = decode_inputs(kbest.ctc, sentences, K, candidate_count=REFERENCE_CANDIDATES)
    for log_probs, transcripts in zip(sentences, results, strict=True):
        check_probabilities(log_probs, transcripts)
    recall = compute_recall(*([[item.tokens for item in row] for row in rows] for rows in (results, references)))
    assert recall >= 0.99

    decoder = pyctcdecode.build_ctcdecoder(symbols)
    peer_seconds, beams = bench.time_call(lambda: [decoder.decode_beams(log_probs)[:K] for log_probs in sentences])
    best_texts = [" ".join(transcripts[0].text.replace("|", " ").split()) for transcripts in results]
    assert np.mean([row[0][0] == text for row, text in zip(beams, best_texts, strict=True)]) >= 0.9
    note = f"finds {recall:.1%} of the {K} most probable among {REFERENCE_CANDIDATES:,} candidates"
    row_name = f"{K} transcripts of each of {len(sentences)} sentences"
    bench.add_comparison(row_name, kbest_seconds, peer_seconds, "pyctcdecode", 10, note)


@pytest.mark.parametrize("margin", [12, 20])
def test_ocr_transcripts_overhead(bench, margin):
    """A line of 25 characters, each of which exceeds the unit noise by `margin` in two frames."""
    rng = np.random.default_rng(0)
    frame_symbols = np.zeros(80, int)
    frame_symbols[2:77:3] = frame_symbols[3:78:3] = rng.integers(1, 6625, 25)
    logits = rng.normal(size=(80, 6625))
    logits[np.arange(80), frame_symbols] += margin * rng.uniform(0.5, 1.5, 80)
    log_probs = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)
    argmax_seconds, _ = bench.time_call(partial(log_probs.argmax, axis=1))
    kbest_seconds, transcripts = bench.time_call(partial(kbest.ctc.decode, log_probs, K), record=True)
    assert len(set(transcripts)) == K and transcripts[0].tokens == tuple(frame_symbols[2:77:3])
    check_probabilities(log_probs, transcripts)
    row_name = f"{K} transcripts, 80 frames of 6,625 symbols, margin {margin}, in {format_duration(kbest_seconds)}"
    bench.add_limit_check(row_name, kbest_seconds / argmax_seconds, 5, "x argmax")


def time_outputs(bench, model, xs):
    """Return the seconds for one path and for K outputs of each input, and the outputs' `Paths`."""
    baseline_seconds, best = bench.time_call(partial(decode_inputs, model, xs))
    seconds, results = bench.time_call(partial(decode_inputs, model, xs, K, distinct="output"), record=True)
    for paths, best_paths in zip(results, best, strict=True):
        assert len(set(paths.outputs)) == len(paths) > 1 and paths.scores[0] == best_paths.scores[0]
    return baseline_seconds, seconds, results


def test_protein_outputs_overhead(bench, inputs):
    case = inputs.sample_proteins(200)
    baseline_seconds, seconds, _ = time_outputs(bench, case.hmm, case.xs)
    row_name = f"membrane, {K} outputs, {format_duration(seconds / len(case.xs))} per protein"
    bench.add_limit_check(row_name, seconds / baseline_seconds, 20, "x one path")


def test_genome_outputs_overhead(bench, inputs):
    baseline_seconds, seconds, [paths] = time_outputs(bench, kbest.load("cpg"), [inputs.sample_chromosome(1_000_000)])
    bench.add_row(
        f"cpg, 1 Mb, {K} outputs, in {format_duration(seconds)}", f"{seconds / baseline_seconds:.3g}x one path"
    )
    seconds, probabilities = bench.time_call(lambda: paths[:].output_probabilities)
    assert (probabilities >= paths.probabilities).all() and probabilities.sum() <= 1 + 1e-9
    bench.add_row(f"their probabilities, in {format_duration(seconds)}", f"{seconds / baseline_seconds:.3g}x one path")
