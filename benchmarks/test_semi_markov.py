"""Chains with durations, against a numba loop with prefix sums."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kbest

SECTION = "Semi-Markov models"
# (positions, states, maximum length)
SIZES = [
    (10_000, 4, 100),
    pytest.param(10_000, 4, 1000, marks=pytest.mark.headline),
    (10_000, 24, 100),
    (10_000, 24, 1000),
    (100_000, 4, 100),
    (100_000, 4, 1000),
    pytest.param(100_000, 24, 100, marks=pytest.mark.headline),
]


@numba.njit
def decode_with_prefix_sums(scores, transitions, durations):
    """Return the best score and its states. The inner loop reads two contiguous rows."""
    (n, m), max_length = scores.shape, durations.shape[1]
    sums, exits = np.zeros(m), np.zeros(m)
    entries = np.zeros((m, n + 1))  # the best score before a segment, minus the prefix sum at its start
    lengths, sources = np.zeros((n + 1, m), np.int32), np.zeros((n + 1, m), np.int32)
    for stop in range(1, n + 1):
        for j in range(m):
            sums[j] += scores[stop - 1, j]
            best, best_length = -np.inf, 0
            for length in range(1, min(stop, max_length) + 1):
                score = entries[j, np.uint64(stop - length)] + durations[j, np.uint64(length - 1)]
                if score > best:
                    best, best_length = score, length
            exits[j], lengths[stop, j] = best + sums[j], best_length
        for j in range(m):
            best, best_source = -np.inf, 0
            for i in range(m):
                if exits[i] + transitions[i, j] > best:
                    best, best_source = exits[i] + transitions[i, j], i
            entries[j, stop], sources[stop, j] = best - sums[j], best_source
    states, stop, state = np.empty(n, np.int32), n, exits.argmax()
    while stop:
        start = stop - lengths[stop, state]
        states[start:stop] = state
        stop, state = start, sources[start, state]
    return exits.max(), states


def sample_problem(n, m, max_length, mean_fraction):
    """Return noisy scores of a sampled segmentation, and the transitions and durations that generated it."""
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(m), m) * (1 - np.eye(m))
    transitions /= transitions.sum(axis=1, keepdims=True)
    lengths = np.arange(1, max_length + 1)
    weights = lengths**3 * np.exp(-4 * lengths / (mean_fraction * max_length * rng.uniform(0.5, 1.5, (m, 1))))
    weights /= weights.sum(axis=1, keepdims=True)
    states, state = [], 0
    while len(states) < n:
        states += [state] * rng.choice(lengths, p=weights[state])
        state = rng.choice(m, p=transitions[state])
    with np.errstate(divide="ignore"):
        return rng.normal(size=(n, m)) + np.eye(m)[states[:n]], np.log(transitions), np.log(weights)


def decode_segmentations(scores, transitions, durations, k):
    paths = kbest.Chain(transitions, durations=durations).decode(scores, k)
    return paths.scores, paths[0].states


def add_rows(bench, name, problem):
    decode_with_prefix_sums(problem[0][:2], *problem[1:])  # compiles it
    baseline_seconds, (expected_score, expected_states) = bench.time_call(lambda: decode_with_prefix_sums(*problem))
    best_seconds, (scores, states) = bench.time_call(lambda: decode_segmentations(*problem, 1))
    assert_allclose(scores, expected_score, rtol=1e-10)
    assert np.array_equal(states, expected_states)
    bench.add_comparison(f"best segmentation, {name}", best_seconds, baseline_seconds, "numba", 2)

    seconds, (scores, _) = bench.time_call(lambda: decode_segmentations(*problem, 100))
    assert len(np.unique(scores)) == 100
    assert_allclose(scores.max(), expected_score, rtol=1e-10)
    bench.add_time_ratio(f"100 best segmentations, {name}", seconds, best_seconds, "for k = 1", 2)


@pytest.mark.parametrize(("n", "m", "max_length"), SIZES)
def test_segmentation_speed(bench, inputs, n, m, max_length):
    n = inputs.scale_size(n)
    add_rows(bench, f"n = {n:,}, {m} states, lengths to {max_length:,}", sample_problem(n, m, max_length, 0.3))


def test_segmentation_speed_with_short_segments(bench, inputs):
    n = inputs.scale_size(10_000)
    add_rows(bench, f"n = {n:,}, 4 states, lengths near 10 of 1,000", sample_problem(n, 4, 1000, 0.01))
