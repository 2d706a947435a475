"""The cost of k paths, labellings and local alternatives relative to one path, and the cost of pickling them."""

import pickle
from functools import partial

import jobs
import numpy as np
import pytest
from measurement import MB, add_scaling_row, format_duration, run_in_subprocess
from numpy.testing import assert_allclose

import kbest

SECTION = "Ranking"
K = 1000


def decode_local_labellings(model, text):
    return model.decode(text, K, local=True, distinct="labelling")


def decode_all_states(model, proteins, k):
    """Each result is released before the next, as in a loop over a proteome."""
    return [model.decode(protein, k).states[0].tobytes() for protein in proteins]


def test_local_labellings_overhead(bench, inputs):
    model, text = kbest.load("cpg"), inputs.sample_chromosome(1_000_000)
    baseline_seconds, best = bench.time_call(partial(model.decode, text))
    k_best_seconds, actual = bench.time_call(partial(decode_local_labellings, model, text), record=True)
    assert actual.scores[0] == best.scores[0]
    assert [len(path.differences) for path in actual] == [0] + [1] * (K - 1)
    assert len({tuple(path.segments) for path in actual}) == K
    bench.add_limit_check(
        f"cpg, 1 Mb, 1,000 local labellings, in {format_duration(k_best_seconds)}",
        k_best_seconds / baseline_seconds,
        5,
        "x one path",
    )


@pytest.mark.slow
def test_local_labellings_scaling(bench, inputs):
    model, text = kbest.load("cpg"), inputs.sample_chromosome(100_000_000)
    decode = partial(kbest.HMM.decode, local=True, distinct="labelling")
    runs = [
        run_in_subprocess(decode, model, sequence, K, summary=jobs.return_result)
        for sequence in (text[: len(text) // 10], text)
    ]
    assert [len(run.summary) for run in runs] == [K, K]
    add_scaling_row(bench, "cpg, 100 Mb, 1,000 local labellings", *((run.seconds, run.peak) for run in runs))


def test_protein_k_best_overhead(bench, inputs):
    case = inputs.sample_proteins(200)
    baseline_seconds, best = bench.time_call(partial(decode_all_states, case.hmm, case.xs, 1))
    k_best_seconds, top_states = bench.time_call(partial(decode_all_states, case.hmm, case.xs, K), record=True)
    assert top_states == best
    row_name = f"membrane, 1,000 paths with their states, {format_duration(k_best_seconds / len(case.xs))} per protein"
    bench.add_limit_check(row_name, k_best_seconds / baseline_seconds, 5, "x one path")


def test_k_best_two_thread_speedup(bench, inputs, two_cores):
    case = inputs.sample_proteins(1000)
    run = partial(case.hmm.decode_batch, case.xs, K)
    actual, expected = bench.compare_thread_counts("membrane, decode_batch, k = 1,000", run)
    assert [paths.scores[-1] for paths in actual] == [paths.scores[-1] for paths in expected]


@pytest.mark.parametrize("labels", ["abcdefgh", "aaaabbbb"])
def test_labellings_overhead_with_high_switch_cost(bench, inputs, labels):
    chain = kbest.Chain(1e4 * (np.eye(8) - 1), labels=labels)
    x = np.random.default_rng(0).normal(size=(inputs.scale_size(100_000, 1000), 8))
    paths, best = bench.time_call(partial(chain.decode, x, K))
    labellings, actual = bench.time_call(partial(chain.decode, x, K, distinct="labelling"), record=True)
    assert len({tuple(path.segments) for path in actual}) == K and actual.scores[0] == best.scores[0]
    row_name = f"1,000 labellings, switches cost 1e4, {len(set(labels))} labels, in {format_duration(labellings)}"
    bench.add_limit_check(row_name, labellings / paths, 4, "x paths")


def test_pickling_overhead(bench, inputs):
    case = inputs.sample_proteins(50)
    decoding, results = bench.time_call(partial(case.hmm.decode_batch, case.xs, K, threads=1))
    pickling, stored = bench.time_call(partial(pickle.dumps, results), record=True)
    assert_allclose(pickle.loads(stored)[0].probabilities, results[0].probabilities)
    row_name = f"pickling 50 results with k = 1,000, {len(stored) / MB:.1f} MB in {format_duration(pickling)}"
    bench.add_limit_check(row_name, pickling / decoding, 0.5, "x decoding")


@pytest.mark.slow
def test_one_best_peak_memory(bench, inputs):
    rng, m = np.random.default_rng(0), inputs.scale_size(20_000)
    edges = np.unique(np.arange(m).repeat(3) * m + rng.integers(m, size=3 * m))
    labels = rng.integers(3, size=m).tolist()
    chain = kbest.Chain.from_edges(edges // m, edges % m, rng.normal(size=len(edges)), n_states=m, labels=labels)
    x = rng.normal(size=(11, m))
    run = run_in_subprocess(partial(kbest.Chain.annotate, method="one_best"), chain, x, summary=jobs.return_result)
    assert chain.labelling_log_likelihood(x, run.summary) >= chain.decode(x).scores[0] - 1e-9
    bench.add_limit_check("one_best, 20,000 states, 3 labels, n = 11", run.peak / MB, 250, " MB")
