"""Jobs that build a model for each input. Every time runs from the user's arrays to the best path."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from inputs import load_speech
from measurement import format_duration
from numpy.testing import assert_allclose
from test_neural import decode_lattice_with_numpy

import kbest
from kbest.emissions import Gaussian

SECTION = "A new model for each input"


@pytest.mark.parametrize("state_count", [2, 4, 8])
def test_new_chain_speed(bench, state_count):
    """Both sides start from probabilities, as librosa requires, so kbest's time includes the logarithms."""
    import librosa

    rng = np.random.default_rng(0)
    start, *transitions = rng.dirichlet(np.ones(state_count), state_count + 1)
    transitions, likelihoods = np.array(transitions), rng.random((state_count, 100))

    def decode_with_kbest():
        return kbest.Chain(np.log(transitions), np.log(start)).decode(np.log(likelihoods).T)[0].states

    decode_with_librosa = partial(librosa.sequence.viterbi, likelihoods, transitions, p_init=start)
    decode_with_librosa()  # JIT compilation
    kbest_seconds, states = bench.time_call(decode_with_kbest, record=True)
    baseline_seconds, expected = bench.time_call(decode_with_librosa)
    assert states.tolist() == expected.tolist()
    bench.add_comparison(f"New Chain, {state_count} states, n = 100", kbest_seconds, baseline_seconds, "librosa", 2)


@pytest.mark.parametrize("max_candidates", [5, 30])
@pytest.mark.parametrize("step_count", [10, 100, 1000])
def test_new_lattice_speed(bench, step_count, max_candidates):
    rng = np.random.default_rng(0)
    sizes = rng.integers(max_candidates - 3, max_candidates + 1, step_count)
    scores = [rng.normal(size=size) for size in sizes]
    transitions = [rng.normal(size=shape) for shape in pairwise(sizes)]
    kbest_seconds, states = bench.time_call(lambda: kbest.Lattice(scores, transitions).decode()[0].states, record=True)
    baseline_seconds, expected = bench.time_call(partial(decode_lattice_with_numpy, scores, transitions))
    assert states.tolist() == expected
    row_name = f"New Lattice, {step_count:,} steps of {max_candidates - 3} to {max_candidates} candidates"
    bench.add_comparison(row_name, kbest_seconds, baseline_seconds, "NumPy loop", 2)


@pytest.mark.headline
def test_sentence_alignment_speed(bench):
    import hirschberg_viterbi
    import torch
    from torchaudio.functional import forced_align

    frames, transcripts, _ = load_speech()
    sentences = [(x, tokens.astype(np.int32)) for x, tokens in zip(frames, transcripts, strict=True)]
    tensors = [(torch.from_numpy(log_probs), torch.from_numpy(tokens)) for log_probs, tokens in sentences]
    batches = [(log_probs[None], tokens[None]) for log_probs, tokens in tensors]

    def compute_scores(alignments):
        return [
            log_probs[np.arange(len(states)), np.where(states % 2, tokens[(states - 1) // 2], 0)].sum(dtype=float)
            for (log_probs, tokens), states in zip(sentences, map(np.asarray, alignments), strict=True)
        ]

    kbest_seconds, alignments = bench.time_call(
        lambda: [kbest.ctc.chain(tokens).decode(log_probs)[0].states for log_probs, tokens in sentences], record=True
    )
    scores = compute_scores(alignments)
    hirschberg_seconds, alignments = bench.time_call(lambda: [hirschberg_viterbi.raw_viterbi(*x) for x in tensors])
    assert_allclose(scores, compute_scores(alignments), atol=1e-3)  # The peers sum in float32.
    torchaudio_seconds, results = bench.time_call(lambda: [forced_align(*batch) for batch in batches])
    assert_allclose(scores, [frame_scores.sum().item() for _, frame_scores in results], atol=1e-3)
    baseline_seconds, peer = min((hirschberg_seconds, "hirschberg-viterbi"), (torchaudio_seconds, "torchaudio"))
    count = len(sentences)
    bench.add_comparison("Forced alignment of a sentence", kbest_seconds / count, baseline_seconds / count, peer, 2)


def test_new_gaussian_hmm_speed(bench):
    from hmmlearn.hmm import GaussianHMM

    rng = np.random.default_rng(0)
    start, *transitions = rng.dirichlet(np.ones(3), 4)
    transitions, means, variances = np.array(transitions), np.arange(3.0)[:, None], np.ones((3, 1))
    x = rng.normal(1, size=(100, 1))

    def create_hmm():
        return kbest.HMM(transitions, Gaussian(means, variances=variances), start)

    def decode_with_hmmlearn():
        model = GaussianHMM(3)
        model.startprob_, model.transmat_, model.means_, model.covars_ = start, transitions, means, variances
        return model.predict(x)

    kbest_seconds, states = bench.time_call(lambda: create_hmm().decode(x)[0].states, record=True)
    baseline_seconds, expected = bench.time_call(decode_with_hmmlearn)
    assert states.tolist() == expected.tolist()
    bench.add_comparison("New Gaussian HMM, 3 states, n = 100", kbest_seconds, baseline_seconds, "hmmlearn", 2)
    hmm = create_hmm()
    replace = partial(hmm.replace_parameters, hmm.start, hmm.edge_probabilities, np.zeros(3), hmm.emissions)
    bench.add_row("the same, replace_parameters", format_duration(bench.time_call(replace)[0]))
