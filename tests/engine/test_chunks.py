"""One long input, cut into chunks for SIMD lanes and threads, against the sequential passes."""

import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from instrumentation import store_full_table
from numpy.testing import assert_allclose, assert_array_equal

import kbest
from kbest._engine.support.cpu import AVAILABLE
from kbest.emissions import Gaussian
from kbest.errors import InvalidInputError, NoPathError

VITERBI_LENGTH, SUM_LENGTH = 210_001, 70_003
SEQUENTIAL_STATES = 17  # more than the sum-product chunk kernels support


def create_transitions(rng, m, stay=0.9):
    return stay * np.eye(m) + (1 - stay) * rng.dirichlet([3] * m, m)


def create_gaussian_hmm(m, length, family_type=Gaussian):
    rng = np.random.default_rng(m)
    hmm = kbest.HMM(create_transitions(rng, m), family_type(2.0 * np.arange(m), variances=rng.uniform(0.5, 1, m)))
    return hmm, np.repeat(2.0 * rng.integers(m, size=length // 10 + 1), 10)[:length] + rng.normal(size=length)


def create_dna(rng, length):
    return np.frombuffer(b"ACGT", np.uint8)[rng.integers(4, size=length)].tobytes()


def create_dna_hmm(rng, m, stay=0.9):
    return kbest.HMM(create_transitions(rng, m, stay), rng.dirichlet([2] * 4, m), alphabet=kbest.DNA)


def create_island_hmm(rng, active_count=2):
    transitions = create_transitions(rng, 4 * active_count, 0)
    return kbest.HMM(transitions, np.tile(np.eye(4), (active_count, 1)), alphabet=kbest.DNA)


def assert_decodes_sequentially(model, x, **options):
    with store_full_table():
        expected = model.decode(x, 6, **options)
    for k, threads in (1, 1), (1, 3), (6, 1), (6, 2):
        paths = model.decode(x, k, threads=threads, **options)
        assert_array_equal(paths.scores, expected.scores[:k])
        assert np.array_equal(paths.states, expected.states[:k])


@pytest.mark.parametrize("m", range(2, 11))
@pytest.mark.parametrize("has_ties", [False, True])
def test_decode_of_scores_is_bitwise_sequential(m, has_ties):
    rng = np.random.default_rng(m)
    transitions, scores = 2 * rng.normal(size=(m, m)), rng.normal(size=(VITERBI_LENGTH, m))
    transitions[0, m - 1], scores[::7, 1] = -np.inf, -np.inf
    if has_ties:
        transitions, scores = transitions.round(), scores.round().astype(np.float32)
    assert_decodes_sequentially(kbest.Chain(transitions), scores)


@pytest.mark.parametrize("m", [2, 3, 5, 8, 20])
@pytest.mark.parametrize("stay", [0.5, 1 - 1e-9, 1])
def test_decode_of_symbols_is_bitwise_sequential(m, stay):
    rng = np.random.default_rng(m)
    text = create_dna(rng, VITERBI_LENGTH)
    assert_decodes_sequentially(create_dna_hmm(rng, m, stay), text[:90_000] + b"AC" * 15_000 + text[120_000:])


@pytest.mark.parametrize("ambiguous", [slice(0), slice(0, 50_000), slice(70_000, 70_001), slice(None, None, 999)])
@pytest.mark.parametrize("active_count", [2, 3])
def test_decode_with_few_active_states_is_bitwise_sequential(ambiguous, active_count):
    rng = np.random.default_rng(0)
    codes = np.frombuffer(create_dna(rng, VITERBI_LENGTH), np.uint8).copy()
    codes[ambiguous] = ord("N")
    assert_decodes_sequentially(create_island_hmm(rng, active_count), codes.tobytes())


@pytest.mark.parametrize(
    "options", [{}, {"local": True}, {"distinct": "labelling"}, {"constraints": {range(9, 99_999): {0, 2}}}]
)
def test_decode_of_a_family_is_bitwise_sequential(options):
    assert_decodes_sequentially(*create_gaussian_hmm(3, VITERBI_LENGTH), **options)


def test_decode_with_constraints_on_symbols_and_in_a_batch():
    rng = np.random.default_rng(1)
    hmm, text = create_dna_hmm(rng, 3), create_dna(rng, VITERBI_LENGTH)
    assert_decodes_sequentially(hmm, text, constraints={range(5000, 150_000): {1, 2}})
    expected = hmm.decode(text)
    for paths in hmm.decode_batch([text, text[:100], text], 1, threads=2)[::2]:
        assert paths.scores == expected.scores
        assert np.array_equal(paths.states, expected.states)


def compute_sequential_counts(transitions, start, end, scores):
    """Add unreachable states, so that the sequential passes run, and remove them from the results."""
    m, padding = len(start), (0, SEQUENTIAL_STATES - len(start))
    transitions, start, end = (
        np.pad(scores_array, padding, constant_values=-np.inf) for scores_array in (transitions, start, end)
    )
    chain = kbest.Chain(transitions, start=start, end=end)
    counts = chain.expected_counts([np.pad(scores, [(0, 0), padding], constant_values=-np.inf)])
    edges = np.zeros(transitions.shape)
    edges[chain.edges] = counts.transitions
    return counts.log_likelihoods[0], counts.emissions[0][:, :m], edges[:m, :m]


def assert_sums_match(model, x, transitions, start, end, scores, **options):
    """Return the model's counts with a weight of 2, and the expected posteriors."""
    log_z, posteriors, edges = compute_sequential_counts(transitions, start, end, scores)
    assert model.log_likelihood(x, **options) == pytest.approx(log_z, rel=1e-13, abs=1e-9)
    assert abs(model.posteriors(x, **options) - posteriors).max() < 1e-11
    counts = model.expected_counts([x], weights=[2], **{name: [value] for name, value in options.items()})
    assert counts.log_likelihoods == pytest.approx([log_z], rel=1e-13, abs=1e-9)
    assert_allclose(counts.transitions, 2 * edges[model.edges], rtol=1e-10, atol=1e-12)
    assert_allclose([counts.start, counts.end], 2 * posteriors[[0, -1]], atol=1e-11)
    return counts, posteriors


def assert_hmm_sums_match(hmm, x, scores, **options):
    with np.errstate(divide="ignore"):
        parameters = np.log(hmm.transitions), np.log(hmm.start), np.zeros(hmm.n_states)
    return assert_sums_match(hmm, x, *parameters, scores, **options)


@pytest.mark.parametrize("m", [*range(2, 10), 12, 13, 16])
def test_sums_of_scores_match_the_sequential_passes(m):
    rng = np.random.default_rng(m)
    transitions, (start, end), scores = (rng.normal(size=shape) for shape in [(m, m), (2, m), (SUM_LENGTH, m)])
    transitions[0, m - 1] = start[1] = scores[3::7, 1] = -np.inf
    chain = kbest.Chain(transitions, start=start, end=end, labels=[state % 2 for state in range(m)])
    counts, posteriors = assert_sums_match(chain, scores, transitions, start, end, scores)
    assert abs(counts.emissions[0] - 2 * posteriors).max() < 1e-11
    assert abs(chain.posteriors(scores, by="label")[:, 1] - posteriors[:, 1::2].sum(axis=1)).max() < 1e-11


@pytest.mark.parametrize(
    "uninformative", [slice(0), slice(0, 5000), slice(20_000, 29_000), slice(-5000, None), slice(None)]
)
def test_boundaries_are_corrected_where_the_recursion_does_not_forget(uninformative):
    rng = np.random.default_rng(0)
    transitions, scores = np.log(create_transitions(rng, 3, 0.9999)), 3 * rng.normal(size=(SUM_LENGTH, 3))
    scores[uninformative] = 0
    assert_sums_match(kbest.Chain(transitions), scores, transitions, np.zeros(3), np.zeros(3), scores)


@pytest.mark.parametrize("switch", [-3.0, -720.0, -np.inf])
def test_a_state_that_underflows_and_later_dominates(switch):
    transitions, scores = np.array([[0, switch], [-3, 0]]), np.random.default_rng(0).normal(size=(SUM_LENGTH, 2))
    scores[30_000:30_003, 1], scores[30_003:30_010, 0] = -800, -900
    assert_sums_match(kbest.Chain(transitions), scores, transitions, np.zeros(2), np.zeros(2), scores)


@pytest.mark.parametrize("is_constrained", [False, True])
def test_symbol_counts_match_the_sequential_passes(is_constrained):
    rng = np.random.default_rng(0)
    hmm, text = create_dna_hmm(rng, 3, 0.5), create_dna(rng, SUM_LENGTH)
    codes, mask = hmm.alphabet.encode(text), rng.random((SUM_LENGTH, 3)) < ([1, 0.8, 0.8] if is_constrained else 1)
    scores = np.where(mask, np.log(hmm.emissions.T[codes]), -np.inf)
    counts, posteriors = assert_hmm_sums_match(hmm, text, scores, **({"constraints": mask} if is_constrained else {}))
    assert_allclose(counts.emissions, 2 * posteriors.T @ np.eye(4)[codes], rtol=1e-10)


def test_family_statistics_match_the_sequential_passes():
    hmm, x = create_gaussian_hmm(3, SUM_LENGTH)
    x[40_000] = 1e4  # its row has an offset, and underflows
    counts, posteriors = assert_hmm_sums_match(hmm, x, hmm.emissions.log_densities(x))
    for actual, expected in zip(counts.emissions, hmm.emissions.statistics(x, 2 * posteriors), strict=True):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-7)


def test_an_impossible_position_is_reported():
    chain, scores = kbest.Chain(np.zeros((2, 2))), np.random.default_rng(0).normal(size=(VITERBI_LENGTH, 2))
    scores[[100_000, 150_000]] = -np.inf
    for method in chain.decode, chain.posteriors:
        with pytest.raises(NoPathError, match=r"100,?000"):
            method(scores, threads=2)
    assert chain.log_likelihood(scores) == -np.inf
    counts = chain.expected_counts([scores])
    assert not counts.emissions[0].any()
    assert not counts.transitions.any()


class RecordingGaussian(Gaussian):
    """Records the threads that compute densities. The density of 123 is NaN."""

    thread_ids = set()  # noqa: RUF012

    def log_densities(self, x):
        self.thread_ids.add(threading.get_ident())
        return np.where(x == 123, np.nan, super().log_densities(x))


@pytest.mark.parametrize("method", ["decode", "log_likelihood", "posteriors"])
def test_the_first_invalid_density_is_reported(method):
    hmm, x = create_gaussian_hmm(2, VITERBI_LENGTH, RecordingGaussian)
    x[[50_000, 66_000, 150_000]] = 123
    with pytest.raises(InvalidInputError) as error:
        getattr(hmm, method)(x)
    assert error.value.position == 50_000


CALLS = {
    "decode": lambda hmm, x, threads: hmm.decode(x, threads=threads).scores,
    "log_likelihood": lambda hmm, x, threads: hmm.log_likelihood(x, threads=threads),
    "posteriors": lambda hmm, x, threads: hmm.posteriors(x, threads=threads),
    "expected_counts": lambda hmm, x, threads: hmm.expected_counts([x], threads=threads).transitions,
    "fit": lambda hmm, x, threads: hmm.fit([x], max_iterations=1, threads=threads).model.emissions.means,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_threads_are_used_only_on_request_and_change_no_bit(call):
    hmm, x = create_gaussian_hmm(4, 400_000, RecordingGaussian)
    RecordingGaussian.thread_ids.clear()
    expected = call(hmm, x, 1)
    assert RecordingGaussian.thread_ids == {threading.get_ident()}
    assert np.array_equal(call(hmm, x, 3), expected)
    assert len(RecordingGaussian.thread_ids) > 1
    with pytest.raises(ValueError, match="threads"):
        call(hmm, x[:5], 0)


SIMD_SCRIPT = """
import hashlib, pickle, sys
digest = hashlib.sha256()
for model, x in pickle.load(sys.stdin.buffer):
    paths, counts = model.decode(x, 2), model.expected_counts([x])
    for array in paths.scores, paths.states, model.posteriors(x), counts.transitions, counts.log_likelihoods:
        digest.update(array.tobytes())
    digest.update(model.log_likelihood(x).hex().encode())
print(digest.hexdigest())
"""


@pytest.mark.skipif(len(AVAILABLE) < 2, reason="needs a CPU with two instruction sets")
def test_every_instruction_set_gives_the_same_bits():
    rng = np.random.default_rng(0)
    text = create_dna(rng, VITERBI_LENGTH)
    cases = [create_gaussian_hmm(m, VITERBI_LENGTH) for m in (2, 5, 10)]
    cases += [(create_island_hmm(rng), text), (create_dna_hmm(rng, 3, 0.5), text)]
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", SIMD_SCRIPT], input=pickle.dumps(cases), env=os.environ | {"KBEST_SIMD": name}
        )
        for name in AVAILABLE
    }
    assert len(digests) == 1
