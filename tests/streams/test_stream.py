"""Streams against `decode`, and their error handling."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import NEG_INF, compute_best_scores, has_path, sample_problem

import kbest
from kbest._core import Decoder
from kbest._engine.list_viterbi.tree import Tree
from kbest._engine.support import memory
from kbest.emissions import Gaussian, Markov

COINS = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5, 0], [0.9, 0.1, 0]], alphabet="HTE", labels="FL")


def concatenate_states(final, remainder):
    return np.hstack([np.tile(np.concatenate(final), (len(remainder), 1)), remainder.states])


@pytest.mark.parametrize("k", [1, 3, 40])
def test_any_chunking_equals_decode(k):
    checked = 0
    for seed in range(120):
        rng, n = np.random.default_rng(seed), [1, 2, 9, 150][seed % 4]
        problem = sample_problem(seed, n=n)
        cuts = [0, *np.sort(rng.integers(0, n + 1, rng.integers(n + 2))), n]
        stream, mask = problem.model.stream(k), problem.constraints

        def run_stream(problem=problem, cuts=cuts, stream=stream, mask=mask):
            chunks = map(slice, cuts, cuts[1:], strict=False)
            return [stream.push(problem.x[c], None if mask is None else mask[c]) for c in chunks], stream.finish()

        try:
            expected = problem.model.decode(problem.x, k, method="tree", constraints=mask)
        except kbest.NoPathError as error:
            with pytest.raises(kbest.NoPathError) as streamed:
                run_stream()
            assert streamed.value.position == error.position
            continue
        final, remainder = run_stream()
        assert remainder.offset == stream.offset == sum(map(len, final))
        assert remainder.scores.tolist() == expected.scores.tolist()
        assert np.array_equal(concatenate_states(final, remainder), expected.states)
        for actual_item, full_result in zip(remainder, expected, strict=True):
            emitted = np.flatnonzero(~problem.silent[full_result.trace])
            begin = emitted[remainder.offset - 1] + 1 if remainder.offset else 0
            assert actual_item.trace.tolist() == full_result.trace[begin:].tolist()
            assert actual_item.segments == full_result.segments_between(remainder.offset, n)
            assert actual_item.differences == full_result.differences
        checked += 1
    assert checked > 60


def sample_slices(rng, n, cut_count):
    cuts = [0, *np.sort(rng.integers(0, n + 1, cut_count)), n]
    return list(map(slice, cuts, cuts[1:], strict=False))


@pytest.mark.parametrize("m", [2, 3, 7, 12, 70, 300])
def test_viterbi_stream_emits_states_at_same_time_as_tree_decoder(m):
    checked = 0
    for seed in range(12):
        n = 9000 if m < 20 else 600
        problem = sample_problem(
            seed, n=n, m=m, model_type=["hmm", "chain"][seed % 2], density=[1, 4 / m][seed % 3 > 0]
        )
        model, mask = problem.model, problem.constraints
        if not has_path(problem):
            continue
        expected = model.decode(problem.x, method="tree", constraints=mask)
        stream, tree, final = model.stream(), Tree(model._graph), []
        baseline, full_result = Decoder(model._graph, 1, tree), model.prepare(problem.x, constraints=mask)
        for chunk_slice in sample_slices(np.random.default_rng(seed), n, seed):
            final.append(stream.push(problem.x[chunk_slice], None if mask is None else mask[chunk_slice]))
            if chunk_slice.start < chunk_slice.stop:
                baseline.feed(full_result, chunk_slice.start, chunk_slice.stop)
                assert np.array_equal(final[-1], tree.pop_final_states())
        remainder = stream.finish()
        assert remainder.scores[0] == expected.scores[0]
        assert np.array_equal(concatenate_states(final, remainder), expected.states)
        checked += 1
    assert checked >= 3


@pytest.mark.parametrize("k", [1, 4])
def test_peek_returns_best_prefix_paths_without_side_effects(k):
    checked = 0
    for seed in range(60):
        problem = sample_problem(seed, n=12, model_type=["hmm", "chain"][seed % 2], masked=False)
        stream, untouched, final = problem.model.stream(k), problem.model.stream(k), []
        with contextlib.suppress(kbest.NoPathError):
            for t in range(12):
                final.append(stream.push(problem.x[t : t + 1]))
                assert np.array_equal(final[-1], untouched.push(problem.x[t : t + 1]))
                so_far = problem._replace(scores=problem.scores[: t + 1], end=np.where(problem.silent, NEG_INF, 0))
                np.testing.assert_allclose(stream.peek().scores, compute_best_scores(so_far, k), atol=1e-10)
                assert concatenate_states(final, stream.peek()).shape[1] == t + 1
            actual_item, expected_item = stream.finish(), untouched.finish()
            assert [path.trace.tolist() for path in actual_item] == [path.trace.tolist() for path in expected_item]
            assert actual_item.scores.tolist() == expected_item.scores.tolist()
            checked += 1
    assert checked > 25


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("from_edges", [False, True])
def test_chunks_accept_per_position_transitions(k, from_edges):
    rng, n, m = np.random.default_rng(k), 300, 5
    x, steps, own = rng.normal(size=(n, m)), rng.normal(size=(n - 1, m, m)), rng.normal(size=(m, m))
    steps[99:149], steps[199:249] = own, steps[200]
    chain = kbest.Chain(own)
    if from_edges:
        order = rng.permutation(m * m)
        chain = kbest.Chain.from_edges(*np.divmod(order, m), own.ravel()[order], n_states=m)
        steps = steps.reshape(n - 1, -1)[:, order]
    stream = chain.stream(k, filtering=True)
    final = [stream.push((x[:0], steps[:0])), stream.push((x[:99], steps[:98]))]
    with pytest.raises(ValueError, match=r"one step per position.*not \(49,"):
        stream.push((x[99:149], steps[99:148]))
    with pytest.raises(ValueError, match=r"transitions\[0, 0.*(NaN|nan)"):
        stream.push((x[99:101], steps[:2] * np.nan))
    chunks = (x[99:100], steps[98:99]), x[100:150], (x[150:200], steps[149:199]), (x[200:250], steps[200])
    final += [stream.push(chunk) for chunk in (*chunks, (x[250:], steps[249:]))]
    expected = chain.decode((x, steps), k, method="tree")
    np.testing.assert_allclose(stream.filtered, chain.posteriors((x, steps))[-1], atol=1e-12)
    assert stream.finish().scores.tolist() == expected.scores.tolist()
    assert np.array_equal(concatenate_states(final, stream.finish()), expected.states)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("family", ["gaussian", "markov"])
def test_stream_supports_emission_families(k, family):
    rng = np.random.default_rng(0)
    if family == "markov":
        emissions, x = Markov(rng.dirichlet(np.ones(4), (2, 4, 4))), rng.integers(4, size=400)
    else:
        emissions, x = Gaussian([0.0, 1.0], variances=[1.0, 2.0]), rng.normal(size=400)
    model = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], emissions)
    stream = model.stream(k)
    final = [stream.push(x[chunk_slice]) for chunk_slice in sample_slices(rng, 400, 200)]
    expected = model.decode(x, k)
    np.testing.assert_allclose(stream.finish().scores, expected.scores, rtol=1e-13)
    assert np.array_equal(concatenate_states(final, stream.finish()), expected.states)


@pytest.mark.parametrize("k", [1, 2])
def test_row_maxima_are_subtracted_and_precision_loss_raises(k):
    stream = kbest.Chain([[0, -3], [-3, 0]]).stream(k)
    final = [stream.push([[0, 1], [0, 1]]), stream.push(np.full((2, 2), -1e30))]
    assert concatenate_states(final, stream.finish())[0].tolist() == [1, 1, 1, 1]
    assert stream.finish().scores[0] == -2e30

    stream = kbest.Chain([[0, -1e30], [-1e30, 0]]).stream(k)
    stream.push([[0.5, NEG_INF]])
    with pytest.raises(ValueError, match=r"position 1 .* lengths="):
        stream.push([[NEG_INF, 0.5]])
    stream = kbest.Chain(np.zeros((2, 2)), end=[-1e30, -1e30]).stream(k)
    stream.push([[0.5, 0]])
    with pytest.raises(ValueError, match="lengths="):
        stream.finish()
    assert stream.peek().scores[0] == 0.5


def test_tree_size_is_bounded_for_single_path():
    x = np.random.default_rng(0).choice(2, 600_000, p=[0.6, 0.4])
    stream = COINS.stream()
    final = [stream.push(x[:550_000]), stream.push(x[550_000:])]
    assert final[0].dtype == np.uint8
    assert stream.length - stream.offset < 200
    remainder = pickle.loads(pickle.dumps(stream.finish()))
    expected = COINS.decode(x, method="matrix")
    assert np.array_equal(concatenate_states(final, remainder), expected.states)
    assert remainder.scores[0] == expected.scores[0] == pytest.approx(COINS.decode(x).scores[0], rel=1e-14)


def test_large_state_count_uses_wider_dtype():
    ring = np.arange(300)
    model = kbest.Chain.from_edges(
        ring, np.roll(ring, -1), np.zeros(300), n_states=300, start=np.where(ring, -np.inf, 0)
    )
    stream = model.stream(10**12)
    final = stream.push(np.zeros((400, 300)))
    assert final.dtype == np.uint16
    assert final.tolist() == [t % 300 for t in range(400)]
    assert stream.finish().states.shape == (1, 0)


def test_rejected_chunk_leaves_stream_unchanged():
    stream = COINS.stream(2)
    final = [stream.push("HTTHH")]
    with pytest.raises(ValueError, match="position 7"):
        stream.push("HT?")
    with pytest.raises(ValueError, match="outside"):
        stream.push("HT", {2: "F"})
    final.append(stream.push("HT", {1: "L"}))
    expected = COINS.decode("HTTHHHT", 2, constraints={6: "L"})
    assert np.array_equal(concatenate_states(final, stream.finish()), expected.states)


def test_failed_stream_keeps_reporting_failure_position():
    stream = COINS.stream()
    stream.push("HTH")
    for call in (lambda: stream.push("HEH"), lambda: stream.push("H"), stream.finish):
        with pytest.raises(kbest.NoPathError) as error:
            call()
        assert error.value.position == 4


def test_premature_finish_leaves_stream_open():
    model = kbest.HMM([[0, 1], [0, 1]], [[1], [1]], [1, 0], alphabet="a", final=[False, True])
    stream = model.stream()
    with pytest.raises(ValueError, match="empty"):
        stream.finish()
    assert stream.push("a").tolist() == [0]
    with pytest.raises(kbest.NoPathError):
        stream.finish()
    assert stream.push("a").tolist() == [1]
    remainder = stream.finish()
    assert stream.finish() is remainder
    with pytest.raises(ValueError, match="finished"):
        stream.push("a")
    with pytest.raises(ValueError, match="no probabilities"):
        _ = remainder.probabilities


def test_per_position_transitions_determine_length():
    stream = kbest.Chain(np.zeros((3, 2, 2))).stream()
    stream.push(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="4 positions"):
        stream.finish()
    with pytest.raises(ValueError, match="4 positions"):
        stream.push(np.zeros((2, 2)))
    stream.push(np.zeros((1, 2)))
    assert stream.finish().scores.tolist() == [0]


def test_interrupted_stream_rejects_further_input():
    stream = COINS.stream(1000)
    stream.push("HT")
    memory.fail_allocation(10)
    try:
        with pytest.raises(MemoryError):
            stream.push("HT" * 50)
    finally:
        memory.fail_allocation(-1)
    for call in (lambda: stream.push("H"), stream.finish, lambda: stream.coalescence_points):
        with pytest.raises(RuntimeError, match="MemoryError"):
            call()


def test_concurrent_calls_are_serialized():
    chunk = "HHHHHHHHHHTTHTHT" * 200
    stream = COINS.stream(3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream.push, [chunk] * 40))
    assert stream.finish().scores.tolist() == COINS.decode(chunk * 40, 3, method="tree").scores.tolist()


def test_prepared_chunk_with_transitions_is_rejected_without_side_effects():
    chain, x = kbest.Chain(np.zeros((2, 2))), np.array([[1.0, 0], [0, 2]])
    stream = chain.stream()
    stream.push(chain.prepare(x))
    with pytest.raises(ValueError, match="its own transitions"):
        stream.push(chain.prepare((x, np.ones((2, 2)))))
    stream.push(x)
    assert stream.finish().scores.tolist() == [6]


def test_chunk_may_be_iterator_or_empty():
    stream = COINS.stream(2)
    final = [stream.push(chunk) for chunk in (iter([]), iter("HTT"), [], iter(""), iter("H"))]
    assert np.array_equal(concatenate_states(final, stream.finish()), COINS.decode("HTTH", 2).states)
