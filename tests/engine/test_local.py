"""Local alternatives against enumeration, and against filtering the best paths where that is too slow."""

import itertools

import numpy as np
import pytest
from instrumentation import override_table_budgets
from oracle import (
    NEG_INF,
    check_paths,
    check_prefixes,
    compute_local_scores,
    enumerate_paths,
    has_path,
    log,
    sample_problem,
)
from small_models import TWO_STATE_HMM, sample_dna

import kbest
from kbest._engine.kernels import band

DISTINCT = pytest.mark.parametrize("distinct", ["path", "labelling"])


def check_local_paths(problem, actual, expected, local, distinct):
    traces = check_paths(problem, actual, expected)
    span = range(len(problem.scores)) if local is True else local
    for path in actual[1:]:
        [(start, stop)] = path.differences
        assert max(start, span.start) < min(stop, span.stop)
    assert distinct == "path" or len(set(actual.labellings)) == len(actual)
    return traces


def check_every_rank(problem, paths, local, distinct, **options):
    options |= {"local": local, "distinct": distinct, "constraints": problem.constraints}
    all_paths = problem.model.decode(problem.x, 10**12, **options)
    expected = compute_local_scores(problem, paths, tuple(all_paths[0].trace), local, distinct)
    assert expected[0] == pytest.approx(max(paths.values()))
    traces = check_local_paths(problem, all_paths, expected, local, distinct)
    check_prefixes(problem, all_paths, **options)
    return len(traces) - 1


def sample_range(seed, n):
    start, size = np.random.default_rng(seed).integers([-1, 1], [n, n // 2 + 3])
    return range(start, start + size)


@DISTINCT
@pytest.mark.parametrize("sizes", [{}, {"n": 3, "m": 5, "silent": True, "density": 0.6}, {"n": 8, "m": 2}], ids=str)
def test_every_rank_matches_enumeration(distinct, sizes, any_table):
    compared = 0
    for seed in range(25 if sizes else 60):
        problem = sample_problem(seed, **sizes)
        if 0 < len(paths := enumerate_paths(problem)) < 600:
            for local in (True, sample_range(seed, len(problem.scores))):
                compared += check_every_rank(problem, paths, local, distinct)
    assert compared > 100


@DISTINCT
def test_segment_count_constrains_every_alternative(distinct):
    compared = 0
    for seed in range(60):
        problem = sample_problem(seed, n=4, m=3)
        label = problem.model.label_names[0]
        paths = {
            trace: score
            for trace, score in enumerate_paths(problem).items()
            if sum(key == label for key, _ in itertools.groupby(problem.get_labelling(trace))) == 1
        }
        for local in (True, range(1, 2)) if paths else ():
            compared += check_every_rank(problem, paths, local, distinct, count=kbest.SegmentCount(label, 1))
    assert compared > 100


@DISTINCT
def test_differing_interval_may_extend_beyond_range(distinct, any_table):
    n = 400
    x = np.column_stack([np.zeros(n), np.random.default_rng(0).normal(-0.01, 0.02, n)])
    switch, sums = -9.0, np.append(0, np.cumsum(x[:, 1]))
    actual = kbest.Chain([[0, switch], [switch, 0]], [0, -20]).decode(x, 300, local=range(10, 13), distinct=distinct)
    scores = {
        (start, stop): sums[stop] - sums[start] + (switch if start else -20) + switch * (stop < n)
        for start in range(13)
        for stop in range(max(start, 10) + 1, n + 1)
    }
    expected = sorted(scores, key=scores.get, reverse=True)[:299]
    assert [path.differences for path in actual[1:]] == [[interval] for interval in expected]
    assert expected[0][1] == n


@DISTINCT
def test_long_inputs_match_filtered_paths_with_and_without_checkpoints(distinct):
    compared = 0
    for seed in range(16):
        problem = sample_problem(seed, n=150, m=4, density=0.8, masked=False)
        if not has_path(problem):
            continue
        best = problem.model.decode(problem.x, 400)
        paths = {tuple(path.trace.tolist()): path.score for path in best}
        for local in (True, range(40, 90)):
            expected = compute_local_scores(problem, paths, next(iter(paths)), local, distinct)
            actual = problem.model.decode(problem.x, len(expected), local=local, distinct=distinct)
            traces = check_local_paths(problem, actual, expected, local, distinct)
            with override_table_budgets(256, 512):
                repeated = problem.model.iter_paths(problem.x, local=local, distinct=distinct)
                assert [tuple(path.trace) for path in itertools.islice(repeated, len(actual))] == traces
            compared += len(actual)
    assert compared > 100


def test_tied_silent_paths_do_not_exclude_alternatives():
    """Each step has two tied silent paths, so 2 ** 2001 paths tie with the best and have its emitting states."""
    transitions = np.full((4, 4), NEG_INF)
    transitions[:2, 2:] = transitions[2:, :2] = 0
    x = np.zeros((2000, 4))
    x[:, 1] = -2
    x[700, 1] = -1
    actual = kbest.Chain(transitions, silent=[2, 3]).decode(x, 50, local=True)
    assert [path.differences for path in actual[1:]] == [[(700, 701)]] * 49
    assert len({path.trace.tobytes() for path in actual}) == 50


def test_batch_applies_one_range_to_inputs_of_any_length():
    xs = [sample_dna(5), sample_dna(30), sample_dna(300)]
    actual = TWO_STATE_HMM.decode_batch(xs, 8, local=range(20, 50), threads=2)
    assert [len(paths) for paths in actual] == [1, 8, 8]
    for x, paths in zip(xs, actual, strict=True):
        assert np.array_equal(paths.states, TWO_STATE_HMM.decode(x, 8, local=range(20, 50)).states)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"local": (3, 9)}, TypeError, "a range of positions"),
        ({"local": range(0, 9, 2)}, ValueError, "step of 1"),
        ({"local": True, "method": "tree"}, ValueError, 'needs method="lazy"'),
    ],
)
def test_invalid_local_option_raises(options, error, message):
    with pytest.raises(error, match=message):
        TWO_STATE_HMM.decode("ACGT", 2, **options)


@DISTINCT
@pytest.mark.parametrize("local", [True, range(30, 33)], ids=str)
def test_band_pruning_preserves_alternatives(distinct, local, any_table, monkeypatch):
    rng, states = np.random.default_rng(0), np.arange(40)
    chain = kbest.Chain.from_edges(
        np.r_[states, states[:-1]], np.r_[states, states[1:]], rng.normal(size=79), n_states=40,
        start=log(states == 0), end=log(states == 39), columns=states % 5, labels=(states // 2).tolist(),
    )  # fmt: skip
    x = 4 * rng.normal(size=(90, 5))
    full_result = chain.decode(x, 25, local=local, distinct=distinct)
    monkeypatch.setattr(band, "MIN_STATES", 2)
    assert band.is_bandable(chain.prepare(x))
    banded = chain.decode(x, 25, local=local, distinct=distinct)
    assert len(full_result) == 25 and np.array_equal(banded.states, full_result.states)
