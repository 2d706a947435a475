"""Slow reference implementations, and seeded random models to compare them on."""

import itertools
import math
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

import kbest

NEG_INF = -math.inf


class Problem(NamedTuple):
    """A model and an input, with the equivalent dense arrays of log scores."""

    model: object
    x: object
    start: np.ndarray
    transitions: np.ndarray  # (m, m) or (n - 1, m, m)
    end: np.ndarray
    scores: np.ndarray  # (n, m)
    silent: np.ndarray
    constraints: object = None

    def get_transitions(self, t):
        """Return the transitions out of column t."""
        return self.transitions if self.transitions.ndim == 2 else self.transitions[t]

    def get_emitting_states(self, trace):
        silent = self.silent.tolist()
        return tuple([state for state in trace if not silent[state]])

    def get_labelling(self, trace):
        labels = self.model.labels
        return tuple([labels[state] for state in self.get_emitting_states(trace)])


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, float))


def enumerate_paths(problem):
    """Return {trace: score} of every legal path."""
    n, m = problem.scores.shape
    end, result = problem.end.tolist(), {}

    @cache
    def list_steps(t, source):
        """Return (state, its column, score) for each legal step out of `source` in column t."""
        steps = []
        for state in range(m):
            if t == n - 1 and not problem.silent[state]:
                continue
            step = problem.start[state] if source is None else problem.get_transitions(t)[source, state]
            if not problem.silent[state]:
                step += problem.scores[t + 1, state]
            if step > NEG_INF:
                steps.append((state, t + (not problem.silent[state]), float(step)))
        return steps

    def extend_trace(trace, t, score):
        if trace and t == n - 1 and end[trace[-1]] > NEG_INF:
            result[trace] = score + end[trace[-1]]
        for state, next_t, step in list_steps(t, trace[-1] if trace else None):
            extend_trace((*trace, state), next_t, score + step)

    extend_trace((), -1, 0.0)
    return result


def compute_path_score(problem, trace):
    terms, t = [problem.start[trace[0]], problem.end[trace[-1]]], -1
    for before, state in zip([None, *trace], trace, strict=False):
        if before is not None:
            terms.append(problem.get_transitions(t)[before, state])
        if not problem.silent[state]:
            t += 1
            terms.append(problem.scores[t, state])
    assert t == len(problem.scores) - 1
    return math.fsum(terms)


def compute_best_scores(problem, k):
    """Return the k best scores by list Viterbi, for long inputs. Silent edges must lead to higher indices."""
    m = len(problem.start)

    def merge_top_k(column, weights, start=NEG_INF):
        """`column` is (m, k), padded with -inf. `weights` is (m,) for one target, or (m, m) for all."""
        candidates = (weights.T[..., None] + column).reshape(*weights.shape[1:], m * k)
        candidates = np.concatenate([candidates, np.full(weights.shape[1:], start)[..., None]], axis=-1)
        return np.sort(candidates)[..., : -k - 1 : -1]

    column, silent_states = np.full((m, k), NEG_INF), np.flatnonzero(problem.silent)
    for state in silent_states:
        column[state] = merge_top_k(column, problem.transitions[:, state], problem.start[state])
    for t, scores in enumerate(np.where(problem.silent, NEG_INF, problem.scores)):
        step = problem.get_transitions(t - 1) if t or problem.transitions.ndim == 2 else np.full((m, m), NEG_INF)
        column = merge_top_k(column, step, NEG_INF if t else problem.start) + scores[:, None]
        for state in silent_states:
            column[state] = merge_top_k(column, problem.transitions[:, state])
    best = merge_top_k(column, problem.end)
    return best[best > NEG_INF]


def run_forward_backward(problem):
    """Return (log-likelihood, posteriors), computed in log space. Silent edges must lead to higher indices."""
    n, m = problem.scores.shape
    logsumexp, silent = np.logaddexp.reduce, np.flatnonzero(problem.silent)
    scores = np.where(problem.silent, NEG_INF, problem.scores)
    forward, backward = np.full((2, n, m), NEG_INF)
    column = np.full(m, NEG_INF)
    for state in silent:
        column[state] = np.logaddexp(problem.start[state], logsumexp(column + problem.transitions[:, state]))
    for t in range(n):
        arriving = (
            logsumexp(column[:, None] + problem.get_transitions(t - 1)) if t or len(silent) else np.full(m, NEG_INF)
        )
        column = (arriving if t else np.logaddexp(arriving, problem.start)) + scores[t]
        for state in silent:
            column[state] = logsumexp(column + problem.transitions[:, state])
        forward[t] = column
    for t in reversed(range(n)):
        backward[t] = (
            problem.end
            if t == n - 1
            else logsumexp(problem.get_transitions(t) + scores[t + 1] + backward[t + 1], axis=1)
        )
        for state in silent[::-1]:
            backward[t] = np.logaddexp(backward[t], problem.transitions[:, state] + backward[t, state])
    likelihood = logsumexp(forward[-1] + problem.end)
    if likelihood == NEG_INF:
        return likelihood, None
    return likelihood, np.where(problem.silent, 0, np.exp(forward + backward - likelihood))


def has_path(problem):
    """Return whether a legal path exists, by Boolean reachability. Silent edges must lead to higher indices."""
    allowed, can_start = problem.transitions > NEG_INF, problem.start > NEG_INF
    silent_states = np.flatnonzero(problem.silent)

    def add_silent_successors(reached):
        for state in silent_states:
            reached[state] |= reached @ allowed[:, state]
        return reached

    reached = add_silent_successors(can_start & problem.silent)
    for t, can_emit in enumerate((problem.scores > NEG_INF) & ~problem.silent):
        if t:
            reached = reached @ (allowed if allowed.ndim == 2 else allowed[t - 1])
        else:
            reached = can_start | reached @ allowed if len(silent_states) else can_start
        reached = add_silent_successors(reached & can_emit)
    return bool(reached @ (problem.end > NEG_INF))


def group_by_labelling(problem, paths):
    """Return {labelling: the scores of its paths}."""
    groups = defaultdict(list)
    for trace, score in paths.items():
        groups[problem.get_labelling(trace)].append(score)
    return groups


def is_local_alternative(states, first, span):
    """Return whether `states` differs from `first` in exactly one interval, which overlaps the range `span`."""
    positions = [t for t, (state, other) in enumerate(zip(states, first, strict=True)) if state != other]
    return any(t in span for t in positions) and positions[-1] - positions[0] == len(positions) - 1


def compute_local_scores(problem, paths, first, local, distinct):
    """Return the scores of `first` and its local alternatives in `paths`, in descending order."""
    span = range(len(problem.scores)) if local is True else local
    best, first_states = {}, problem.get_emitting_states(first)
    for trace, score in paths.items():
        if is_local_alternative(problem.get_emitting_states(trace), first_states, span):
            key = trace if distinct == "path" else problem.get_labelling(trace)
            best[key] = max(score, best.get(key, NEG_INF))
    best.pop(problem.get_labelling(first), None)
    return [paths[first], *sorted(best.values(), reverse=True)]


def count_segments(labelling, label):
    return sum(key == label for key, _ in itertools.groupby(labelling))


def sum_segment_probabilities(problem, paths):
    """Return {(label, start, stop): the probability of the paths that have this segment}."""
    total, probabilities = np.logaddexp.reduce(list(paths.values())), Counter()
    for trace, score in paths.items():
        start = 0
        for label, run in itertools.groupby(problem.get_labelling(trace)):
            stop = start + len(list(run))
            probabilities[label, start, stop] += math.exp(score - total)
            start = stop
    return probabilities


def sample_problem(seed, *, n=None, m=None, model_type=None, silent=None, density=None, masked=None):
    """Sample a problem, possibly with zeros, ties, silent states or masks. `model_type` is hmm, chain or varying."""
    rng = np.random.default_rng(seed)
    n, m = n or int(rng.integers(1, 6)), m or int(rng.integers(1, 5))
    model_type = model_type or rng.choice(["hmm", "hmm", "chain", "varying"])
    density = density or rng.choice([0.5, 0.8, 1.0])
    ties = rng.random() < 0.35
    silent_mask = np.zeros(m, bool)
    if model_type != "varying" and (rng.random() < 0.4 if silent is None else silent):
        silent_mask = rng.random(m) < 0.4
        silent_mask[rng.integers(m)] = False
    labels = [None if is_silent else "abc"[rng.integers(3)] for is_silent in silent_mask]

    def sample_weights(*shape, density=density):
        values = 2.0 ** -rng.integers(0, 2, shape) if ties else rng.random(shape) + 0.01
        keep_mask = rng.random(shape) < density
        np.put_along_axis(keep_mask, rng.integers(shape[-1], size=(*shape[:-1], 1)), True, axis=-1)
        return values * keep_mask

    def normalise_rows(values):
        return values / values.sum(axis=-1, keepdims=True)

    transitions = sample_weights(n - 1, m, m) if model_type == "varying" else sample_weights(m, m)
    if silent_mask.any():
        transitions[np.tril(np.outer(silent_mask, silent_mask))] = 0
        transitions[transitions.sum(axis=1) == 0, np.argmin(silent_mask)] = 1
    start, end = sample_weights(m, density=max(density, 0.5)), sample_weights(m, density=max(density, 0.5))
    options = {"silent": silent_mask, "labels": labels}
    termination = rng.choice(["end", "final", "anywhere"])
    if model_type == "hmm":
        start, emissions = (
            normalise_rows(start),
            normalise_rows(sample_weights(m, 3, density=rng.choice([0.2, 0.8, 1.0]))),
        )
        if termination == "end":
            outgoing = normalise_rows(np.column_stack([transitions, end]))
            transitions, options["end"] = outgoing[:, :m], outgoing[:, m]
        else:
            transitions = normalise_rows(transitions)
        if termination == "final":
            options["final"] = end > 0
        model = kbest.HMM(transitions, emissions, start, alphabet="xyz", **options)
        codes = rng.integers(3, size=n)
        x, scores = model.alphabet.decode(codes), log(emissions.T[codes])
        end = options.get("end", options.get("final", ~silent_mask))
    else:
        x = scores = log(sample_weights(n, m, density=0.9)) + rng.integers(-3, 4)
        transitions = transitions * rng.choice([0.25, 1, 4])
        model = kbest.Chain(
            log(transitions), log(start), end=None if termination == "anywhere" else log(end), **options
        )
        end = ~silent_mask if termination == "anywhere" else end
    mask = None
    if rng.random() < 0.25 if masked is None else masked:
        mask = rng.random((n, m)) < max(0.8, 1 - 3 / n)
        scores = np.where(mask, scores, NEG_INF)
    return Problem(model, x, log(start), log(transitions), log(end), scores, silent_mask, mask)


def check_paths(problem, paths, expected_scores):
    """Assert that `paths` are legal, distinct and have `expected_scores`. Return their traces."""
    np.testing.assert_allclose(paths.scores, expected_scores, rtol=1e-12, atol=1e-10)
    assert (np.diff(paths.scores) <= 0).all()
    traces = [tuple(path.trace.tolist()) for path in paths]
    assert len(set(traces)) == len(traces)
    np.testing.assert_allclose(
        [compute_path_score(problem, trace) for trace in traces], paths.scores, rtol=1e-12, atol=1e-10
    )
    assert paths.states.tolist() == [list(problem.get_emitting_states(trace)) for trace in traces]
    return traces


def check_prefixes(problem, all_paths, **options):
    """Assert that `decode(**options)` returns a prefix of `all_paths` for each `k`, and for `within`."""
    near_best_count = (all_paths.scores >= all_paths.scores[0] - 1.234).sum()
    limits = [(k, {"k": k}) for k in (1, 2, 3, 5, 7, 12, 20)] + [(near_best_count, {"within": 1.234})]
    traces, scores = [path.trace.tolist() for path in all_paths[: max(20, near_best_count)]], all_paths.scores.tolist()
    for count, limit in limits:
        paths = problem.model.decode(problem.x, **limit, **options)
        assert [path.trace.tolist() for path in paths] == traces[:count]
        assert paths.scores.tolist() == scores[:count]
