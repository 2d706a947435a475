"""The probabilities of segments, against enumeration and against constrained likelihoods."""

import itertools

import numpy as np
import oracle
import pytest

import kbest
from kbest._engine.forward_backward.segment_probabilities import compute_segment_probabilities


def test_every_segment_matches_enumeration(any_table):
    checked = 0
    for seed in range(250):
        problem = oracle.sample_problem(seed)
        model, n, paths = problem.model, len(problem.scores), oracle.enumerate_paths(problem)
        if not paths:
            continue
        expected = oracle.sum_segment_probabilities(problem, paths)
        rows = [
            (label, *ends)
            for label in range(len(model.label_names))
            for ends in itertools.combinations(range(n + 1), 2)
        ]
        rows = [rows[index] for index in np.random.default_rng(seed).integers(len(rows), size=2 * len(rows))]
        trellis = model.prepare(problem.x, constraints=problem.constraints)
        full_band = trellis.with_band(np.zeros(n, np.int32), np.full(n, model.n_states, np.int32))
        for variant in (trellis, full_band) if not model.silent.any() else (trellis,):
            np.testing.assert_allclose(
                compute_segment_probabilities(variant, np.array(rows), None),
                [expected[model.label_names[label], start, stop] for label, start, stop in rows],
                atol=1e-12,
            )
        checked += 1
    assert checked > 150


@pytest.mark.parametrize("seed", range(12))
def test_long_segments_match_constrained_likelihoods(seed, any_table):
    rng, n = np.random.default_rng(seed), 700
    if seed % 2:
        problem = oracle.sample_problem(seed, n=n, m=3 + seed, density=1, masked=False)
        model, x = problem.model, problem.x
    else:  # high self-transition scores, and a score range that underflows the scaled recursion
        m = 2 + seed
        model = kbest.Chain(np.where(np.eye(m), 0, [-6, -900][seed % 4 // 2]), labels=[j % 3 for j in range(m)])
        x = rng.normal(size=(n, m)) + 30 * (np.arange(n)[:, None] // 150 % m == np.arange(m)) * (seed % 4 // 2)
    rows = model.decode(x, 3, distinct="labelling").segment_table()[:, 1:]
    actual = compute_segment_probabilities(model.prepare(x), rows, None)
    for index in rng.permutation(len(rows))[:12]:
        label_index, start, stop = rows[index].tolist()
        label = model.label_names[label_index]
        constraint_spec = {range(start, stop): label} | {
            t: set(model.label_names) - {label} for t in (start - 1, stop) if 0 <= t < n
        }
        expected = np.exp(model.log_likelihood(x, constraints=constraint_spec) - model.log_likelihood(x))
        assert actual[index] == pytest.approx(expected, abs=1e-9)
