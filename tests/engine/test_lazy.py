"""The default decoder against enumeration, and against a reference implementation for longer inputs."""

import itertools

import numpy as np
import pytest
from instrumentation import override_table_budgets
from oracle import (
    Problem,
    check_paths,
    check_prefixes,
    compute_best_scores,
    enumerate_paths,
    has_path,
    log,
    run_forward_backward,
    sample_problem,
)

import kbest


def test_every_rank_matches_enumeration():
    possible = 0
    for seed in range(500):
        problem = sample_problem(seed)
        expected = sorted(enumerate_paths(problem).values(), reverse=True)
        assert has_path(problem) == bool(expected)
        if not expected:
            with pytest.raises(kbest.NoPathError):
                problem.model.decode(problem.x, constraints=problem.constraints)
            continue
        possible += 1
        if len(expected) > 3000:
            continue
        all_paths = problem.model.decode(problem.x, 10**9, constraints=problem.constraints)
        check_paths(problem, all_paths, expected)
        check_prefixes(problem, all_paths, constraints=problem.constraints)
    assert possible > 300


@pytest.mark.parametrize(
    ("m", "density"), [(2, 1), (3, 0.8), (5, 0.6), (9, 1), (17, 0.15), (33, 0.9), (70, 0.04), (70, 0.2)]
)
def test_long_inputs_match_reference(m, density, any_table):
    checked = 0
    for seed in range(24 if m < 30 else 6):
        problem = sample_problem(seed, n=300 if m < 10 else 60, m=m, density=density)
        expected = compute_best_scores(problem, 25)
        if len(expected):
            check_paths(problem, problem.model.decode(problem.x, 25, constraints=problem.constraints), expected)
            checked += 1
    assert checked


@pytest.mark.parametrize("m", [2, 3, 4, 8, 20])
def test_results_are_bitwise_independent_of_checkpoints_and_k(m):
    checked = 0
    for seed in range(30):
        problem = sample_problem(seed, n=3000, m=m, density=1 if m < 20 else 0.3, masked=False)
        if not has_path(problem):
            continue
        full_result = problem.model.decode(problem.x, 200)
        with override_table_budgets(256, 2048):
            for k in (1, 2, 10, 200):
                paths = problem.model.decode(problem.x, k)
                assert paths.scores.tolist() == full_result.scores[:k].tolist()
                assert np.array_equal(paths.states, full_result.states[:k])
        checked += 1
    assert checked >= 15


def test_within_returns_all_paths_above_threshold():
    checked = 0
    for seed in range(100):
        problem = sample_problem(seed, masked=False)
        scores = sorted(enumerate_paths(problem).values(), reverse=True)
        if scores:
            expected = [score for score in scores if score >= scores[0] - 1.234]
            check_paths(problem, problem.model.decode(problem.x, within=1.234), expected)
            assert len(problem.model.decode(problem.x, 3, within=1.234)) == min(3, len(expected))
            assert [path.score for path in problem.model.iter_paths(problem.x, within=1.234)] == pytest.approx(expected)
            checked += 1
    assert checked > 60


def test_within_without_k_enforces_path_limit():
    with pytest.raises(ValueError, match="more than 1,000,000 paths"):
        kbest.Chain(np.zeros((2, 2))).decode(np.zeros((30, 2)), within=0)


def test_iter_paths_matches_decode_and_copies_input():
    problem = sample_problem(1, n=12, m=4, model_type="chain", silent=False, density=1, masked=False)
    x = problem.x.copy()
    expected = problem.model.decode(x, 700)
    iterator = problem.model.iter_paths(x)
    x[:] = 0
    paths = list(itertools.islice(iterator, 700))
    assert [path.score for path in paths] == expected.scores.tolist()
    assert np.array_equal([path.states for path in paths], expected.states)


def test_ties_prefer_lowest_state_then_latest_deviation():
    paths = kbest.Chain(np.zeros((2, 2))).decode(np.zeros((3, 2)), 4)
    assert paths.states.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]]


def test_decode_ranks_paths_of_disconnected_components():
    rng = np.random.default_rng(0)
    block = np.log([[0.9, 0.1], [0.2, 0.8]])
    neg_inf = np.full((2, 2), -np.inf)
    x = np.tile(rng.normal(size=(200_000, 2)), 2)
    paths = kbest.Chain(np.block([[block, neg_inf], [neg_inf, block]])).decode(x, 200)
    component_paths = kbest.Chain(block).decode(x[:, :2], 100)
    np.testing.assert_allclose(paths.scores, np.repeat(component_paths.scores, 2), rtol=1e-14)
    assert paths[1].differences == [(0, 200_000)]


def test_decode_supports_state_with_thousands_of_predecessors():
    m = 3000
    rng = np.random.default_rng(0)
    leaf_states = np.arange(1, m)
    inward, outward = rng.normal(size=(2, m - 1))
    chain = kbest.Chain.from_edges(
        np.r_[leaf_states, 0 * leaf_states], np.r_[0 * leaf_states, leaf_states], np.r_[inward, outward], n_states=m
    )
    paths = chain.decode(np.zeros((2, m)), 50)
    np.testing.assert_allclose(paths.scores, np.sort(np.r_[inward, outward])[::-1][:50])
    assert paths.states.dtype == np.uint16


@pytest.mark.parametrize("offsets", [(1,), (0, 1), (-1, 0, 2), (0, 1, 2, 11)])
def test_banded_graph_with_silent_chain_matches_reference(offsets):
    rng = np.random.default_rng(0)
    size, n = 75, 40
    band = sum(np.eye(size, k=offset) for offset in offsets)
    shape = np.block([[band, np.eye(size)], [np.eye(size, k=1), np.eye(size, k=1)]])
    transitions = log(shape * rng.random(shape.shape) / 5)
    silent, zeros, x = np.arange(2 * size) >= size, np.zeros(2 * size), rng.normal(size=(n, 2 * size))
    problem = Problem(kbest.Chain(transitions, end=zeros, silent=silent), x, zeros, transitions, zeros, x, silent)
    check_paths(problem, problem.model.decode(x, 10), compute_best_scores(problem, 10))
    np.testing.assert_allclose(problem.model.posteriors(x), run_forward_backward(problem)[1], atol=1e-10)
