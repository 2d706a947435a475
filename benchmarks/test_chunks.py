"""One long input with few states, which runs in chunks on SIMD lanes and threads.

test_decoding.py has the best path of DNA, and test_emissions.py a Gaussian HMM with 4 states.
"""

from functools import partial

import numba
import numpy as np
import pytest
from inputs import load_workload
from numpy.testing import assert_allclose
from test_emissions import STEPS, prepare_hmmlearn_call, time_kbest

import kbest

SECTION = "One long input"
TIME_BUDGET_SECONDS = 0.1
LENGTH = 1_000_000


@pytest.mark.parametrize(
    ("m", "job", "target"),
    [
        (2, "decode", 10),
        pytest.param(2, "EM step", 10, marks=pytest.mark.headline),
        (8, "decode", 6),
        (8, "EM step", 7),
    ],
)
def test_gaussian_speed_against_hmmlearn(bench, m, job, target):
    """Scaling is the faster of hmmlearn's two implementations of EM here, and both decode with the same kernel."""
    model, xs, row_name, kbest_seconds, actual = time_kbest(bench, job, "diag", m, 1, 1, LENGTH)
    seconds, expected = bench.time_call(prepare_hmmlearn_call(job, "diag", model, xs, "scaling"))
    assert_allclose(actual, expected, rtol=1e-9)
    bench.add_comparison(row_name, kbest_seconds, seconds / (1 if job == "decode" else STEPS), "hmmlearn", target)


def compile_posterior_loop(m):
    """Return scaled forward-backward for exactly m states. It validates nothing, and NumPy exponentiates."""

    @numba.njit(fastmath=True, error_model="numpy")
    def run_passes(transitions, emissions, alpha):
        beta, message = np.ones(m), np.empty(m)
        alpha[0] = emissions[0]
        for t in range(1, len(alpha)):
            total = 0.0
            for j in range(m):
                cell = 0.0
                for i in range(m):
                    cell += alpha[t - 1, i] * transitions[i, j]
                alpha[t, j] = cell * emissions[t, j]
                total += alpha[t, j]
            for j in range(m):
                alpha[t, j] /= total
        for t in range(len(alpha) - 1, -1, -1):
            total = 0.0
            for j in range(m):
                total += alpha[t, j] * beta[j]
            for j in range(m):
                alpha[t, j] *= beta[j] / total
                message[j] = beta[j] * emissions[t, j] / total
            for i in range(m):
                cell = 0.0
                for j in range(m):
                    cell += transitions[i, j] * message[j]
                beta[i] = cell
        return alpha

    return lambda transitions, scores: run_passes(np.exp(transitions), np.exp(scores), np.empty(scores.shape))


@pytest.mark.parametrize("m", [2, 4, 8])
def test_chain_posteriors_against_numba(bench, inputs, m):
    rng = np.random.default_rng(0)
    transitions = np.log(0.9 * np.eye(m) + 0.1 * rng.dirichlet([5] * m, m))
    scores, loop = rng.normal(size=(inputs.scale_size(LENGTH), m)), compile_posterior_loop(m)
    loop(transitions, scores[:2])
    kbest_seconds, actual = bench.time_call(lambda: kbest.Chain(transitions).posteriors(scores, threads=1), record=True)
    baseline_seconds, expected = bench.time_call(partial(loop, transitions, scores))
    assert abs(actual - expected).max() < 1e-10
    row_name = f"Chain posteriors, {m} states, {len(scores):,} positions"
    bench.add_comparison(row_name, kbest_seconds, baseline_seconds, "numba", 1.5)


CHROMOSOME_JOBS = {
    "decode": lambda hmm, text, threads: hmm.decode(text, threads=threads).scores,
    "log_likelihood": lambda hmm, text, threads: hmm.log_likelihood(text, threads=threads),
    "expected_counts": lambda hmm, text, threads: hmm.expected_counts([text], threads=threads).transitions,
}


@pytest.mark.parametrize("job", CHROMOSOME_JOBS)
def test_two_thread_speedup(bench, inputs, two_cores, job):
    text = inputs.sample_chromosome(50_000_000 if job == "decode" else 10_000_000)
    run = partial(CHROMOSOME_JOBS[job], load_workload("cpg"), text)
    assert np.array_equal(*bench.compare_thread_counts(f"cpg, {len(text) / 1e6:g} Mb, {job}", run))
