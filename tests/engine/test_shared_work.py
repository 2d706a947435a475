"""The shortcut of `decode_max_accuracy` for a known log Z gives the result of the ordinary passes."""

import numpy as np
import pytest

import kbest
from kbest._engine.enumeration.accuracy import decode_max_accuracy


def build_case(seed, penalty, has_silent_state=False):
    """Return a sparse chain and its scores, with `penalty` at some edges and cells. State 0 has no penalty."""
    rng = np.random.default_rng(seed)
    m, n = int(rng.choice([3, 7, 40])), int(rng.choice([1, 2, 17, 300]))
    transitions, scores = rng.normal(size=(m, m)), rng.normal(size=(n, m))
    transitions[rng.random((m, m)) < 0.5] = -np.inf
    transitions[rng.random((m, m)) < 0.02 * (seed % 2)] = penalty
    scores[rng.random((n, m)) < 0.1 * (seed % 3 == 0)] = penalty
    transitions[0, 0], transitions[-1, -1], scores[:, 0] = 0, -np.inf, 0
    start = np.where(np.arange(m) % 3, penalty, 0.0)
    silent = (np.arange(m) == m - 1) & has_silent_state
    labels = [None if silent[state] else "abc"[state % 3] for state in range(m)]
    sources, targets = np.nonzero(transitions > -np.inf)
    chain = kbest.Chain.from_edges(
        sources, targets, transitions[sources, targets], n_states=m, start=start, silent=silent, labels=labels
    )
    return chain, scores.astype(np.float32 if seed % 2 else np.float64), rng


@pytest.mark.parametrize("penalty", [-np.inf, -1e4])
@pytest.mark.parametrize("seed", range(48))
def test_max_accuracy_does_not_depend_on_log_z(seed, penalty):
    chain, scores, rng = build_case(seed, penalty, has_silent_state=seed % 8 == 7)
    count = kbest.SegmentCount("a", 1) if seed % 5 == 0 else None
    trellis = chain.trellis_builder.build(scores, {0: "a"} if seed % 7 == 0 else None, count)
    gains = rng.integers(3, size=(len(scores), len(chain.label_names))).astype(float)  # with ties
    actual = decode_max_accuracy(trellis, gains, chain.log_likelihood(trellis))
    assert actual.tolist() == decode_max_accuracy(trellis, gains).tolist()
