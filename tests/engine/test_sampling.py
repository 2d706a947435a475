"""Samples against the exact probabilities from enumeration."""

import itertools
from collections import Counter

import numpy as np
import pytest
from oracle import compute_path_score, enumerate_paths, sample_problem
from scipy.stats import chisquare

import kbest


def generate_small_problems(count, max_path_count):
    for seed in range(count):
        problem = sample_problem(seed)
        paths = enumerate_paths(problem)
        if 2 < len(paths) <= max_path_count:
            weights = np.exp(np.array(list(paths.values())))
            yield problem, dict(zip(paths, weights / weights.sum(), strict=True))


def assert_frequencies(draws, probabilities):
    counts = Counter(draws)
    assert set(counts) <= set(probabilities)
    seen, expected = np.array([(counts[key], len(draws) * value) for key, value in probabilities.items()]).T
    rare = expected < 5
    if rare.any():
        rare[np.argmin(np.where(rare, np.inf, expected))] = True
        seen, expected = (np.append(row[~rare], row[rare].sum()) for row in (seen, expected))
    assert len(seen) == 1 or chisquare(seen, expected).pvalue > 1e-4


def test_frequencies_with_replacement_match_probabilities():
    for problem, probabilities in generate_small_problems(80, 60):
        paths = problem.model.sample_paths(problem.x, 2000, seed=1, constraints=problem.constraints)
        traces = [tuple(path.trace.tolist()) for path in paths]
        assert_frequencies(traces, probabilities)
        np.testing.assert_allclose(
            paths.scores[:50], [compute_path_score(problem, trace) for trace in traces[:50]], atol=1e-12
        )
        assert paths.mass == pytest.approx(sum(probabilities[trace] for trace in set(traces)))


def test_ordered_frequencies_without_replacement_match_probabilities():
    for problem, p in generate_small_problems(60, 8):
        x, rng = problem.model.prepare(problem.x, constraints=problem.constraints), np.random.default_rng(0)
        draws = [
            tuple(tuple(path.trace.tolist()) for path in problem.model.sample_paths(x, 3, replace=False, seed=rng))
            for _ in range(1000)
        ]
        triples = itertools.permutations(p, 3)
        assert_frequencies(
            draws, {(a, b, c): p[a] * p[b] / (1 - p[a]) * p[c] / (1 - p[a] - p[b]) for a, b, c in triples}
        )


def test_sampling_without_replacement_returns_every_path_once():
    for problem, probabilities in generate_small_problems(150, 500):
        paths = problem.model.sample_paths(problem.x, 10**9, replace=False, seed=0, constraints=problem.constraints)
        assert sorted(tuple(path.trace.tolist()) for path in paths) == sorted(probabilities)
        np.testing.assert_allclose(paths.probabilities, [probabilities[tuple(path.trace)] for path in paths])
    skewed_paths = kbest.Chain(np.zeros((2, 2))).sample_paths([[0, -5000], [0, -9000]], 9, replace=False)
    assert skewed_paths.scores.tolist() == [0, -5000, -9000, -14000]


def test_long_input_samples_match_posteriors_and_are_reproducible(any_table):
    problem = sample_problem(3, n=600, m=5, model_type="hmm", density=1, silent=True, masked=False)
    for replace in (True, False):
        paths = problem.model.sample_paths(problem.x, 1000, replace=replace, seed=7)
        frequencies = (paths.states[..., None] == np.arange(5)).mean(axis=0)
        np.testing.assert_allclose(frequencies, problem.model.posteriors(problem.x), atol=0.08)
        assert paths[-1].score == pytest.approx(compute_path_score(problem, paths[-1].trace))
        assert np.array_equal(paths.states, problem.model.sample_paths(problem.x, 1000, replace=replace, seed=7).states)


def test_generate_is_conditioned_on_length():
    model = kbest.HMM([[0.5, 0.4], [0.1, 0.2]], [[0.9, 0.1], [0, 1]], [0.5, 0.5], end=[0.1, 0.7], alphabet="xy")
    weights = {}
    for i, j, a, b in itertools.product(range(2), repeat=4):
        weight = model.transitions[i, j] * model.emissions[i, a] * model.emissions[j, b] * model.end[j]
        if weight:
            weights["xy"[a] + "xy"[b], i, j] = weight
    rng = np.random.default_rng(0)
    draws = [(text, *states.tolist()) for text, states in (model.generate(2, seed=rng) for _ in range(3000))]
    assert_frequencies(draws, {key: value / sum(weights.values()) for key, value in weights.items()})
