"""The three methods of the thesis decoder, against enumeration and a short reference."""

import math

import numpy as np
import pytest
from instrumentation import expect_interrupt
from oracle import NEG_INF, Problem, check_paths, compute_best_scores, enumerate_paths, sample_problem

import kbest
from kbest._engine.support import memory

METHODS = ["no_backtrack", "matrix", "tree"]


def decode_with_all_methods(problem, k, **options):
    """Return the tree method's result, after checking that the other two are bitwise identical."""
    scores, matrix, tree = (
        problem.model.decode(problem.x, k, method=method, constraints=problem.constraints, **options)
        for method in METHODS
    )
    assert scores.scores.tolist() == matrix.scores.tolist() == tree.scores.tolist()
    assert np.array_equal(matrix.states, tree.states)
    if problem.silent.any():
        assert get_traces(matrix) == get_traces(tree)
    return tree


def get_traces(paths):
    return [tuple(path.trace.tolist()) for path in paths]


def generate_small_problems(count):
    """Yield feasible problems with all their path scores in descending order."""
    for seed in range(count):
        problem = sample_problem(seed)
        scores = sorted(enumerate_paths(problem).values(), reverse=True)
        if 0 < len(scores) <= 500:
            yield problem, scores


def create_chain_problem(transitions, scores, silent=None):
    m = len(transitions)
    silent = np.zeros(m, bool) if silent is None else silent
    model = kbest.Chain(transitions, silent=silent, start=np.zeros(m), end=np.zeros(m))
    return Problem(model, scores, np.zeros(m), transitions, np.zeros(m), scores, silent)


def test_ranks_match_enumeration_and_smaller_k_is_prefix():
    checked = 0
    for problem, expected in generate_small_problems(300):
        all_paths = decode_with_all_methods(problem, 10**9)
        traces = check_paths(problem, all_paths, expected)
        for k in (1, 2, 5, 30):
            top_paths = decode_with_all_methods(problem, k)
            assert top_paths.scores.tolist() == all_paths.scores[:k].tolist()
            assert get_traces(top_paths) == traces[:k]
        checked += 1
    assert checked > 150


@pytest.mark.parametrize(("m", "density"), [(2, 1), (4, 0.8), (9, 1), (17, 0.15), (40, 0.9)])
def test_long_inputs_match_reference(m, density):
    checked = 0
    for seed in range(8 if m < 10 else 3):
        problem = sample_problem(seed, n=140 if m < 10 else 30, m=m, density=density)
        expected = compute_best_scores(problem, 60)
        if len(expected):
            paths = decode_with_all_methods(problem, 60)
            traces = check_paths(problem, paths, expected)
            few = decode_with_all_methods(problem, 7)
            assert (few.scores.tolist(), get_traces(few)) == (paths.scores[:7].tolist(), traces[:7])
            checked += 1
    assert checked


@pytest.mark.parametrize("k", [1, 10, 100, 10_000])
@pytest.mark.parametrize("n_silent", [0, 1])
def test_ties_prefer_lower_state_at_latest_position(k, n_silent):
    rng = np.random.default_rng(k)
    silent = np.arange(3) < n_silent
    transitions = np.where(np.outer(silent, silent), NEG_INF, rng.integers(0, 2, (3, 3)))
    problem = create_chain_problem(transitions, rng.integers(0, 2, (4 if n_silent else 6, 3)).astype(float), silent)
    scores = enumerate_paths(problem)
    start = 3  # a starting path ranks after a continuing one
    expected = sorted(scores, key=lambda trace: (-scores[trace], (*trace[::-1], start)))
    assert get_traces(decode_with_all_methods(problem, k)) == expected[:k]


@pytest.mark.parametrize("seed", range(6))
def test_tie_order_is_consistent_in_long_and_unbalanced_lists(seed):
    rng = np.random.default_rng(seed)
    problem = create_chain_problem(rng.integers(0, 9, (4, 4)).astype(float), rng.integers(0, 9, (7, 4)).astype(float))
    scores = enumerate_paths(problem)
    expected = sorted(scores, key=lambda trace: (-scores[trace], trace[::-1]))
    for k in (50, 400):
        assert get_traces(decode_with_all_methods(problem, k)) == expected[:k]


def test_extra_paths_follow_rank_order_until_list_is_exhausted():
    gained = 0
    for problem, expected in generate_small_problems(150):
        traces = get_traces(decode_with_all_methods(problem, len(expected), extra=True))
        assert len(traces) == len(expected)
        for k in (1, 3, 26):
            paths = decode_with_all_methods(problem, k, extra=True)
            last_states = [trace[-1] for trace in traces]
            full = (rank + 1 for rank, state in enumerate(last_states) if last_states[: rank + 1].count(state) == k)
            assert check_paths(problem, paths, expected[: len(paths)]) == traces[: next(full, len(traces))]
            gained += len(paths) > k
    assert gained > 20


def test_within_returns_exactly_paths_above_threshold():
    for problem, expected in generate_small_problems(80):
        near_best = [score for score in expected if score >= expected[0] - 1.234]
        check_paths(problem, decode_with_all_methods(problem, None, within=1.234), near_best)
        check_paths(problem, decode_with_all_methods(problem, 3, within=1.234), near_best[:3])
        scores = decode_with_all_methods(problem, 6).scores
        assert len(decode_with_all_methods(problem, None, within=scores[0] - scores[-1])) >= len(scores)


@pytest.mark.parametrize("method", METHODS)
def test_no_path_position_matches_default_method(method):
    positions = set()
    for seed in range(150):
        problem = sample_problem(seed, density=0.3, masked=True)
        if not enumerate_paths(problem):
            with pytest.raises(kbest.NoPathError) as default:
                problem.model.decode(problem.x, constraints=problem.constraints)
            with pytest.raises(kbest.NoPathError) as error:
                problem.model.decode(problem.x, 3, method=method, constraints=problem.constraints)
            assert error.value.position == default.value.position
            positions.add(error.value.position)
    assert len(positions) > 2


@pytest.mark.parametrize("spokes", [300, 70_000])
def test_in_degree_may_exceed_one_byte_back_pointer(spokes):
    rng = np.random.default_rng(0)
    rim, hub = np.arange(1, spokes + 1), np.zeros(spokes, int)
    start = np.r_[0, np.full(spokes, NEG_INF)]
    model = kbest.Chain.from_edges(
        np.r_[hub, rim], np.r_[rim, hub], np.zeros(2 * spokes), n_states=spokes + 1, start=start
    )
    x = rng.normal(size=(5, spokes + 1))
    expected = model.decode(x, 20_000)
    for method in ("matrix", "tree"):
        paths = model.decode(x, 20_000, method=method)
        np.testing.assert_allclose(paths.scores, expected.scores, rtol=1e-12)
        assert np.array_equal(paths.states, expected.states)


def test_segments_and_differences_match_states():
    problem = sample_problem(1, n=400, m=4, model_type="hmm", density=1, silent=True, masked=False)
    for method in ("matrix", "tree"):
        paths = problem.model.decode(problem.x, 50, method=method)
        for path, states in zip(paths, paths.states, strict=True):
            differs = [t for start, stop in path.differences for t in range(start, stop)]
            assert differs == np.flatnonzero(states != paths.states[0]).tolist()
            assert "".join(label * (stop - start) for label, start, stop in path.segments) == path.labelling


def test_rounding_error_is_bounded_on_long_input():
    model = kbest.HMM([[1.0]], [[0.3, 0.7]], alphabet="ab")
    n = 3_000_000
    assert abs(model.decode("a" * n, method="no_backtrack").scores[0] - n * math.log(0.3)) < 1e-8


def test_path_with_overflowing_score_is_excluded():
    lowest = np.finfo(float).min
    problem = create_chain_problem(np.zeros((2, 2)), np.array([[lowest, lowest], [0, lowest]]))
    assert decode_with_all_methods(problem, 4).scores.tolist() == [lowest, lowest]


def test_decode_ranks_paths_of_disconnected_components():
    model = kbest.HMM(np.eye(2), [[0.6, 0.4], [0.5, 0.5]], alphabet="ab")
    for method in ("matrix", "tree"):
        paths = model.decode("a" * 300_000, 5, method=method)
        assert len(paths) == 2
        assert (paths.states == [[0], [1]]).all()


def test_oversized_matrix_raises_immediately():
    model = kbest.HMM(np.full((20, 20), 0.05), np.ones((20, 1)), alphabet="a")
    with pytest.raises(MemoryError, match='method="tree"'):
        model.decode("a" * 10**6, 10**7, method="matrix")


@pytest.mark.parametrize("method", METHODS)
def test_allocation_failures_raise_without_leaks(method):
    problem = sample_problem(1, n=8, m=4, model_type="hmm", density=1, silent=True, masked=False)
    expected = problem.model.decode(problem.x, 200, method=method).scores.tolist()
    memory.fail_allocation(-1)
    allocated_count = memory.count_allocated_arrays()
    for number in range(10_000):
        memory.fail_allocation(number)
        try:
            scores = problem.model.decode(problem.x, 200, method=method).scores.tolist()
            break
        except MemoryError:
            pass
        finally:
            memory.fail_allocation(-1)
        assert memory.count_allocated_arrays() <= allocated_count
    assert number > 10
    assert scores == expected


@pytest.mark.parametrize("method", ["no_backtrack", "tree"])
def test_sigint_interrupts_long_decode(method):
    rng = np.random.default_rng(0)
    model = kbest.HMM(rng.dirichlet(np.ones(500), 500), np.ones((500, 1)), alphabet="a")
    x = "a" * 10**7
    with expect_interrupt(0.1):
        model.decode(x, 100, method=method)
