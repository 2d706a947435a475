"""Graphs that the plan covers with runs, hubs and scanned chains, against dense reference recursions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kbest

N_SYMBOLS = 5


def create_profile_graph(rng, length, before, order):
    """Like a profile: two rows of emitting states, a chain of silent ones, and two hubs, after `before` others."""
    first, second, chain = before + np.arange(3 * length).reshape(3, length)
    begin, end = before + 3 * length + np.arange(2)
    m = end + 1
    edge_mask = np.zeros((m, m), bool)
    for row in (first, second, chain):
        edge_mask[row[:-1], first[1:]] = True
    edge_mask[first, second] = edge_mask[second, second] = edge_mask[first[:-1], chain[1:]] = True
    edge_mask[chain[:-1], chain[1:]] = edge_mask[begin, first] = edge_mask[first, end] = True
    edge_mask[:before, :before] = edge_mask[:before, begin] = edge_mask[end, :before] = True
    silent = np.arange(m) >= chain[0]
    indices = {
        "ascending": np.arange(m),
        "descending": np.arange(m)[::-1],
        "by column": np.concatenate([np.arange(before), np.ravel([first, second, chain], "F"), [begin, end]]),
        "shuffled": rng.permutation(m),
    }[order]
    return assign_random_weights(rng, edge_mask[indices][:, indices], silent[indices])


def create_alternating_graph(rng):
    """Every other state may skip one, so blocks repeat, but their terms are no diagonals."""
    gaps = np.arange(70) - np.arange(70)[:, None]
    return assign_random_weights(
        rng, (gaps == 0) | (gaps == 1) | ((gaps == 2) & (np.arange(70) % 2 == 1)), np.zeros(70, bool)
    )


def assign_random_weights(rng, edge_mask, silent):
    weights = np.c_[edge_mask * rng.uniform(0.2, 1, edge_mask.shape), rng.uniform(0.01, 0.1, len(edge_mask))]
    weights /= weights.sum(axis=1, keepdims=True)
    emissions = rng.dirichlet(np.ones(N_SYMBOLS), len(edge_mask)) * ~silent[:, None]
    return kbest.HMM(weights[:, :-1], emissions, ~silent / np.sum(~silent), end=weights[:, -1], silent=silent)


def compute_reference(hmm, x):
    """Return the log-likelihood, the posteriors, and the expected counts of edges."""
    matrix, scores = hmm.transitions, hmm.emissions[:, x].T
    closure = np.linalg.inv(np.eye(len(matrix)) - matrix * hmm.silent)
    forward, backward = [hmm.start * scores[0] @ closure], [closure @ hmm.end]
    for t in range(1, len(x)):
        forward.append(forward[-1] @ matrix * scores[t] @ closure)
        backward.insert(0, closure @ matrix @ (scores[-t] * backward[0]))
    forward, backward = np.array(forward), np.array(backward)
    total = forward[-1] @ hmm.end
    pairs = forward[:-1].T @ (scores * backward)[1:] + forward.T @ backward * hmm.silent
    return np.log(total), forward * backward * ~hmm.silent / total, (pairs * matrix / total)[hmm.edges]


def compute_best_score(hmm, x):
    with np.errstate(divide="ignore"):
        matrix, scores, start, end = map(np.log, (hmm.transitions, hmm.emissions[:, x].T, hmm.start, hmm.end))
    column = None
    for row in scores:
        column = row + (start if column is None else (column[:, None] + matrix).max(axis=0))
        for _ in range(np.count_nonzero(hmm.silent)):
            column = np.where(hmm.silent, (column[:, None] + matrix).max(axis=0), column)
    return (column + end).max()


def check_against_reference(hmm, rng):
    xs = [rng.integers(N_SYMBOLS, size=n) for n in [*range(60, 78), 3, 1]]
    assert_allclose(hmm.log_likelihood_batch(xs), [compute_reference(hmm, x)[0] for x in xs], rtol=1e-12)
    x = xs[0][:12]
    total, posteriors, edges = compute_reference(hmm, x)
    assert hmm.log_likelihood(x) == pytest.approx(total, rel=1e-12)
    assert_allclose(hmm.posteriors(x), posteriors, rtol=1e-9, atol=1e-15)
    assert_allclose(hmm.expected_counts([x]).transitions, edges, rtol=1e-9, atol=1e-15)
    assert hmm.decode(x).scores[0] == pytest.approx(compute_best_score(hmm, x), rel=1e-14)


@pytest.mark.parametrize("order", ["ascending", "descending"])
@pytest.mark.parametrize("before", range(1, 9))
def test_profile_graph_matches_reference_at_every_simd_offset(before, order):
    rng = np.random.default_rng(before)
    check_against_reference(create_profile_graph(rng, 40 + before % 3, before, order), rng)


@pytest.mark.parametrize("order", ["by column", "shuffled"])
def test_profile_graph_without_diagonals_matches_reference(order):
    rng = np.random.default_rng(0)
    check_against_reference(create_profile_graph(rng, 30, 2, order), rng)


def test_periodic_blocks_match_reference():
    rng = np.random.default_rng(0)
    check_against_reference(create_alternating_graph(rng), rng)


def test_batch_recovers_underflowed_state():
    """The second of two cycles has relative probability 1e-450 before the last symbol, which only it emits."""
    ring = np.roll(np.eye(20), 1, axis=1)
    emissions = np.repeat([[1, 0], [1e-3, 1 - 1e-3]], 20, axis=0)
    hmm = kbest.HMM(np.kron(np.eye(2), ring), emissions)
    lengths = np.arange(150, 166)
    actual = hmm.log_likelihood_batch([[0] * n + [1] for n in lengths] + [[0] * 160])
    assert_allclose(actual, [*np.log(0.5 * (1 - 1e-3)) + lengths * np.log(1e-3), np.log(0.5)], rtol=1e-12)
