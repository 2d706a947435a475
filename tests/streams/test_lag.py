"""Streams with `max_lag`, against a reference that stores complete paths in lists."""

import contextlib
import itertools

import numpy as np
import pytest
from oracle import NEG_INF, enumerate_paths, sample_problem

import kbest
from kbest._engine.support import memory
from kbest.inference.fixed_lag import LagBuffer


class ReferenceDecoder:
    """The k best (score, trace) to each state. Silent edges must lead to higher indices."""

    def __init__(self, problem, k):
        self.problem, self.k, self.length, self.truncated_tie = problem, k, 0, False
        self.paths = self.add_silent_paths([(0.0, ())])

    def extend_paths(self, paths, state, emission):
        step = self.problem.get_transitions(self.length - 1) if self.length or self.problem.silent.any() else None
        candidates = [
            (score + (step[trace[-1], state] if trace else self.problem.start[state]) + emission, (*trace, state))
            for score, trace in paths
        ]
        candidates = sorted((candidate for candidate in candidates if candidate[0] > NEG_INF), reverse=True)
        # A subpath through silent states has the same score at any position, which causes ties.
        self.truncated_tie |= len(candidates) > self.k and candidates[self.k - 1][0] - candidates[self.k][0] < 1e-9
        return candidates[: self.k]

    def add_silent_paths(self, paths):
        for state in np.flatnonzero(self.problem.silent):
            paths = paths + self.extend_paths(paths, state, 0)
        return paths

    def push(self, count, lag):
        for _ in range(count):
            row, states = self.problem.scores[self.length], np.flatnonzero(~self.problem.silent)
            emitting = [candidate for state in states for candidate in self.extend_paths(self.paths, state, row[state])]
            self.length += 1
            self.paths = self.add_silent_paths(emitting)
        if emitting and self.length > lag:
            best = max(emitting)[1]
            fixed = np.flatnonzero(~self.problem.silent[list(best)])[self.length - lag - 1] + 1
            self.paths = self.add_silent_paths(
                [candidate for candidate in emitting if candidate[1][:fixed] == best[:fixed]]
            )

    def get_best_scores(self):
        return sorted((score for score, trace in self.paths if not self.problem.silent[trace[-1]]), reverse=True)


def create_problem_without_end_scores(seed, n):
    rng = np.random.default_rng(seed)
    problem = sample_problem(seed, n=n, m=2 + seed % 5, model_type="chain" if seed % 4 else "varying", masked=False)
    transitions = problem.transitions + rng.normal(size=problem.transitions.shape)
    start, scores = problem.start + rng.normal(size=len(problem.start)), rng.normal(size=(n, 9))
    columns = rng.permutation(9)[: len(start)]
    model = kbest.Chain(transitions, start, silent=problem.silent, columns=columns)
    return problem._replace(model=model, x=scores, scores=scores[:, columns], transitions=transitions, start=start)


@pytest.mark.parametrize("k", [1, 2, 7, 40])
def test_only_survivors_inconsistent_with_decision_are_pruned(k):
    checked = 0
    for seed in range(48 if k < 40 else 16):
        problem, lag = create_problem_without_end_scores(seed, 30), seed % 7
        if not problem.model._graph.find_coaccessible_states().all():
            continue
        stream, reference = problem.model.stream(k, max_lag=lag), ReferenceDecoder(problem, k)
        final = []
        for start, stop in itertools.pairwise([*range(0, 30, 1 + seed % 3), 30]):
            reference.push(stop - start, lag)
            if not reference.paths or reference.truncated_tie:
                break
            final += stream.push(problem.x[start:stop]).tolist()
            assert stream.length - lag <= stream.offset == len(final)
            actual, survivors = stream.peek(), {problem.get_emitting_states(trace) for _, trace in reference.paths}
            np.testing.assert_allclose(actual.scores, reference.get_best_scores()[:k], atol=1e-10)
            assert {(*final, *remainder) for remainder in actual.states.tolist()} <= survivors
            checked += 1
    assert checked > 150


@pytest.mark.parametrize("k", [1, 3])
def test_stream_fails_only_if_returned_prefix_has_no_completion(k):
    finished = failed = 0
    for seed in range(300):
        problem, lag = sample_problem(seed, n=5, m=3 + seed % 2, density=0.5), seed % 4
        legal = [(problem.get_emitting_states(trace), score) for trace, score in enumerate_paths(problem).items()]
        stream, mask, final = problem.model.stream(k, max_lag=lag), problem.constraints, ()
        try:
            for t in range(5):
                final += tuple(stream.push(problem.x[t : t + 1], None if mask is None else mask[t : t + 1]))
                assert stream.length - stream.offset <= lag
            remainder = stream.finish()
        except kbest.NoPathError:
            assert not any(states[: len(final)] == final for states, _ in legal)
            failed += bool(legal)
            continue
        for path in remainder:
            scores = [score for states, score in legal if states == (*final, *path.states)]
            assert min(abs(np.array(scores) - path.score)) < 1e-10
            assert k > 1 or path.score == pytest.approx(max(scores))
        finished += 1
    assert finished > 100
    assert failed


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("ends_there", [False, True])
def test_redecoding_recovers_path_displaced_by_pruned_survivor(k, ends_there):
    # The best paths to state 2 come from state 1 or 3, and are dropped when state 0 is fixed.
    transition_scores = np.full((5, 5), NEG_INF)
    transition_scores[[0, 0, 0, 1, 2, 3], [0, 4, 2, 2, 3, 2]] = 0, 0, -9, 0, 0, 0
    chain = kbest.Chain(transition_scores, [5, 1, NEG_INF, 1, NEG_INF], end=[NEG_INF, NEG_INF, 0, 0, NEG_INF])
    stream, x = chain.stream(k, max_lag=1), np.full((2, 5), 0.25)
    final = stream.push(x).tolist()
    x[:] = np.nan  # the stream has its own copy
    if not ends_there:
        final += stream.push([[NEG_INF, NEG_INF, NEG_INF, 0, NEG_INF]]).tolist()
    remainder = stream.finish()
    assert final + remainder.states[0].tolist() == [0, 2, 3][: 3 - ends_there]
    assert remainder.scores.tolist() == [-3.5]


def test_forced_decision_excludes_state_that_cannot_terminate():
    stream = kbest.Chain([[0, NEG_INF], [NEG_INF, 0]], end=[NEG_INF, 0]).stream(max_lag=0)
    assert stream.push([[9, 0]] * 3).tolist() == [1, 1, 1]
    assert stream.finish().scores.tolist() == [0]


def test_failed_finish_reports_lag_and_allows_more_input():
    transition_scores = [[0, 0, NEG_INF], [NEG_INF, NEG_INF, 0], [0, NEG_INF, NEG_INF]]
    stream = kbest.Chain(transition_scores, [0, NEG_INF, NEG_INF], end=[0, NEG_INF, NEG_INF]).stream(max_lag=0)
    assert stream.push([[0, 0, 0], [0, 5, 0]]).tolist() == [0, 1]
    with pytest.raises(kbest.NoPathError, match="max_lag=0"):
        stream.finish()
    assert stream.push(np.zeros((2, 3))).tolist() == [2, 0]
    assert stream.finish().scores.tolist() == [5]


@pytest.mark.parametrize("k", [1, 5])
def test_memory_is_bounded_without_coalescence_and_with_durations(k):
    model = kbest.load("membrane")
    x, sizes, final = model.generate(6000, seed=0)[0], [], []
    stream = model.stream(k, max_lag=60)
    for start in range(0, len(x), 50):
        final.append(stream.push(x[start : start + 50]))
        assert stream.length - stream.offset <= 60
        sizes.append(len(stream._tree.describe_vertices()) if start % 500 == 0 else 0)
        assert len(stream._lag._chunks) <= 3
    assert max(sizes[60:]) < 2 * max(sizes[:60])
    remainder = stream.finish()
    state_mask = np.concatenate([*final, remainder.states[0]])[:, None] == np.arange(model.n_states)
    assert remainder.scores[0] == pytest.approx(model.decode(x, constraints=state_mask).scores[0], rel=1e-12)


@pytest.mark.parametrize("k", [1, 3])
def test_allocation_failures_do_not_leak(k):
    problem = sample_problem(4, n=24, m=12, model_type="hmm", density=0.5, silent=True, masked=False)

    def run_stream():
        stream = problem.model.stream(k, max_lag=2, filtering=True)
        return [(stream.push(problem.x[t : t + 6]), stream.peek().states, stream.filtered) for t in range(0, 24, 6)]

    run_stream()
    memory.fail_allocation(-1)
    before = memory.count_allocated_arrays()
    for number in itertools.count():
        memory.fail_allocation(number)
        with contextlib.suppress(MemoryError):
            run_stream()
        if memory.fail_allocation(-1) >= 0:
            break
    assert number > 20
    assert memory.count_allocated_arrays() <= before


@pytest.mark.parametrize(("lag", "error"), [(-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_invalid_max_lag_raises(lag, error):
    with pytest.raises(error, match="max_lag"):
        kbest.Chain(np.zeros((2, 2))).stream(max_lag=lag)


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize("ends_there", [False, True])
def test_redecoding_recovers_path_despite_finite_mask(mask, ends_there):
    transition_scores = np.full((5, 5), NEG_INF)
    transition_scores[[0, 0, 0, 1, 2, 3], [0, 4, 2, 2, 3, 2]] = 0, 0, -9, 0, 0, 0
    stream = kbest.Chain(transition_scores, [5, 1, NEG_INF, 1, NEG_INF], end=[mask, mask, 0, 0, mask]).stream(max_lag=1)
    stream.push(np.full((2, 5), 0.25))
    if not ends_there:
        stream.push([[mask, mask, mask, 0, mask]])
    assert stream.finish().scores.tolist() == [-3.5]


@pytest.mark.parametrize("mask", [-1e4, -1e30])
def test_forced_decision_excludes_state_with_only_masked_completions(mask):
    stream = kbest.Chain([[0, mask], [mask, 0]], end=[mask, 0]).stream(max_lag=0)
    assert stream.push([[9, 0]] * 3).tolist() == [1, 1, 1]
    assert stream.finish().scores.tolist() == [0]


def test_large_scores_rarely_trigger_redecoding(monkeypatch):
    calls, redecode = [], LagBuffer.redecode
    monkeypatch.setattr(LagBuffer, "redecode", lambda *arguments: calls.append(1) or redecode(*arguments))
    stream = kbest.Chain([[0, NEG_INF], [NEG_INF, 0]]).stream(max_lag=5)
    for row in np.random.default_rng(0).normal(0, 1e4, (300, 1, 2)):
        stream.push(row)
    assert 0 < len(calls) < 8
