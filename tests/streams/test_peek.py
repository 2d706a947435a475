"""`peek` copies its states lazily: its results stay valid, and reading only scores copies nothing."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import kbest
from kbest._engine.support import memory


def create_model(seed, n_silent=0):
    """Return an HMM with 3 emitting states and no end scores, so that `peek` equals `decode`."""
    rng, m = np.random.default_rng(seed), 3 + n_silent
    transitions = rng.dirichlet(np.ones(m), m) + 4 * np.eye(m) * (seed % 2)
    transitions[3:, 3:] = 0
    transitions /= transitions.sum(axis=1, keepdims=True)
    emissions = rng.dirichlet(np.ones(4), m)
    emissions[3:] = 0
    return kbest.HMM(transitions, emissions, silent=range(3, m)), rng


@pytest.mark.parametrize("delay", [0, 1, 2, 30])
@pytest.mark.parametrize("k", [1, 3, 12])
@pytest.mark.parametrize("seed", range(4))
def test_peek_read_after_later_pushes_equals_decode(seed, k, delay):
    model, rng = create_model(seed)
    x, stream, final, pending = rng.integers(0, 4, 500), model.stream(k), [], []
    while stream.length < len(x):
        final.extend(stream.push(x[stream.length : stream.length + rng.choice([1, 2, 9])]))
        pending.append((stream.peek(), stream.length))
        if len(pending) > delay:
            paths, length = pending.pop(0)
            expected = model.decode(x[:length], k, method="matrix")
            np.testing.assert_array_equal(paths.scores, expected.scores)
            np.testing.assert_array_equal(paths.states, expected.states[:, paths.offset :])
            np.testing.assert_array_equal(final[: paths.offset], expected.states[0, : paths.offset])


@pytest.mark.parametrize("max_lag", [None, 150])
@pytest.mark.parametrize("seed", range(4))
def test_deferred_peek_preserves_silent_states(seed, max_lag):
    model, rng = create_model(seed, n_silent=2)
    stream, reference = (model.stream(3, max_lag=max_lag) for _ in range(2))
    paths = expected = []
    for chunk in rng.integers(0, 4, (200, 3)):
        np.testing.assert_array_equal(stream.push(chunk), reference.push(chunk))
        assert [path.trace.tolist() for path in pickle.loads(pickle.dumps(paths))] == expected
        paths, expected = stream.peek(), [path.trace.tolist() for path in reference.peek()]


def test_peek_can_be_read_while_another_thread_pushes():
    model, rng = create_model(0)
    x, stream, futures = rng.integers(0, 4, 3000), model.stream(3), {}
    with ThreadPoolExecutor(2) as pool:
        for stop in range(100, 3001, 100):
            stream.push(x[stream.length : stop])
            futures[stop] = stream.offset, pool.submit(getattr, stream.peek(), "states")
    for stop, (offset, future) in futures.items():
        np.testing.assert_array_equal(future.result(), model.decode(x[:stop], 3, method="matrix").states[:, offset:])


def count_allocations(function):
    memory.fail_allocation(10**9)
    try:
        function()
    finally:
        remaining = memory.fail_allocation(-1)
    return 10**9 - remaining


def test_peek_scores_copy_no_states():
    model = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.9, 0.1]], alphabet="HT")
    stream = model.stream(3)
    stream.push("HH" + "T" * 10_000)
    for _ in range(5):
        stream.push("T")
        paths = stream.peek()
        assert len(paths.scores) == 3
    stream.push("T")
    assert stream.length - stream.offset > 10_000
    assert count_allocations(lambda: paths.states) > 0  # the state pool did not exist before this read


@pytest.mark.parametrize("k", [1, 3])
def test_kept_peeks_share_their_states_until_they_are_read(k):
    """The paths in state 2 never join the others, so copying each result would take quadratic memory."""
    model = kbest.Chain([[0, -1, -np.inf], [-1, 0, -np.inf], [-np.inf, -np.inf, 0]])
    x, stream, peeks = np.random.default_rng(0).normal(size=(20_000, 3)) + np.array([0, 0, -1]), model.stream(k), []
    stream.push(x[:18_000])
    for start in range(18_000, len(x), 10):
        stream.push(x[start : start + 10])
        peeks.append(stream.peek())
    for index in 0, 100, -1:
        assert count_allocations(partial(getattr, peeks[index], "states")) > 0
        expected = model.decode(x[: peeks[index].states.shape[1]], k, method="matrix")
        np.testing.assert_array_equal(peeks[index].states, expected.states)


def test_old_peek_is_loaded_so_that_the_stream_can_free_its_blocks():
    model = kbest.Chain([[0, -1, -np.inf], [-1, 0, -np.inf], [-np.inf, -np.inf, 0]])
    x, stream = np.random.default_rng(0).normal(size=(4000, 3)), model.stream(3)
    stream.push(x[:2000])
    paths = stream.peek()
    for chunk in np.split(x[2000:], 200):
        stream.push(chunk)
    assert count_allocations(lambda: paths.states) == 0
    np.testing.assert_array_equal(paths.states, model.decode(x[:2000], 3, method="matrix").states)
