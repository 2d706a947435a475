"""Sparse graphs with dense parts, which the plan covers with panels, against the reference recursions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import kbest

M = 557


def create_transitions(shape, rng):
    sources, targets = np.indices((M, M))
    gaps = abs(sources - targets)
    if shape == "even band":  # most rows of weights are equal
        return np.where(gaps <= 50, -gaps / 7, -np.inf)
    edge_mask = {
        "band with holes": (gaps <= 60) & (rng.random((M, M)) < 0.9),
        "blocks, a chain and a hub": ((sources // 70 == targets // 70) & (targets < 300))
        | (gaps < 2)
        | (targets == 400),
    }[shape]
    return np.where(edge_mask, rng.normal(size=(M, M)), -np.inf)


@pytest.mark.parametrize("scale", [1, 1000], ids=["scaled", "log space"])
@pytest.mark.parametrize("shape", ["even band", "band with holes", "blocks, a chain and a hub"])
def test_panel_kernels_match_reference(shape, scale):
    rng = np.random.default_rng(0)
    matrix, x = scale * create_transitions(shape, rng), scale * rng.normal(size=(4, M))
    best, forward, backward = x[0], x.copy(), x.copy()
    for t in range(1, len(x)):
        best = (best[:, None] + matrix).max(axis=0) + x[t]
        forward[t] += logsumexp(forward[t - 1, :, None] + matrix, axis=0)
        backward[-1 - t] += logsumexp(matrix + backward[-t], axis=1)
    total = logsumexp(forward[-1])
    pairs = np.exp(forward[:-1, :, None] + matrix + backward[1:, None] - total).sum(axis=0)

    chain = kbest.Chain(matrix)
    assert chain.decode(x).scores[0] == best.max()
    assert chain.log_likelihood(x) == pytest.approx(total, rel=1e-12)
    counts = chain.expected_counts([x])
    assert_allclose(counts.transitions, pairs[chain.edges], rtol=1e-9, atol=1e-100)
    assert_allclose(counts.emissions[0], np.exp(forward + backward - x - total), rtol=1e-9, atol=1e-100)


def test_silent_states_in_band_match_equivalent_edges():
    """A silent state is equivalent to edges from all its predecessors to all its successors."""
    rng = np.random.default_rng(1)
    matrix, x = create_transitions("band with holes", rng), rng.normal(size=(4, M))
    silent = np.arange(M) % 100 == 37
    start = np.where(silent, -np.inf, 0)
    chain = kbest.Chain(np.where(silent[:, None] & silent, -np.inf, matrix), start, silent=silent)
    indirect_scores = logsumexp(matrix[:, silent, None] + matrix[silent], axis=1)
    baseline = kbest.Chain(np.logaddexp(matrix, indirect_scores)[~silent][:, ~silent])
    assert_allclose(chain.posteriors(x)[:, ~silent], baseline.posteriors(x[:, ~silent]), rtol=1e-9)
