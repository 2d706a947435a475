"""Distinct labellings, and Krogh's 1-best."""

import itertools

import numpy as np
import pytest
from oracle import NEG_INF, check_paths, check_prefixes, enumerate_paths, group_by_labelling, has_path, sample_problem

import kbest


def test_every_rank_matches_enumeration():
    for seed in range(400):
        problem = sample_problem(seed)
        groups = group_by_labelling(problem, enumerate_paths(problem))
        options = {"distinct": "labelling", "constraints": problem.constraints}
        if not groups:
            with pytest.raises(kbest.NoPathError):
                problem.model.decode(problem.x, 3, **options)
            continue
        all_paths = problem.model.decode(problem.x, 10**9, **options)
        traces = check_paths(problem, all_paths, sorted(map(max, groups.values()), reverse=True))
        assert {problem.get_labelling(trace) for trace in traces} == set(groups)
        check_prefixes(problem, all_paths, **options)


def test_long_inputs_match_deduplicated_paths(any_table):
    compared = 0
    for seed in range(40):
        problem = sample_problem(seed, n=500, m=4, density=0.8, masked=False)
        if not has_path(problem):
            continue
        paths, best_by_labelling = problem.model.decode(problem.x, 1500), {}
        for path in paths:
            best_by_labelling.setdefault(path.labelling, path.score)
        expected = list(best_by_labelling.values())[:30]
        actual = problem.model.decode(problem.x, len(expected), distinct="labelling")
        check_paths(problem, actual, expected)
        assert len(set(actual.labellings)) == len(actual)
        streamed = itertools.islice(problem.model.iter_paths(problem.x, distinct="labelling"), len(actual))
        assert [path.labelling for path in streamed] == actual.labellings
        compared += len(actual)
    assert compared > 400


def test_distinct_labellings_with_exponentially_many_tied_paths():
    n = 100_000
    x = np.zeros((n, 4))
    x[:, 3] = -1 - np.random.default_rng(0).random(n)
    paths = kbest.Chain(np.zeros((4, 4)), labels="aaab").decode(x, 20, distinct="labelling")
    order = np.argsort(-x[:, 3])[:19]
    assert paths.scores.tolist() == [0, *x[order, 3]]
    assert [path.labelling.find("b") for path in paths] == [-1, *order]


def compute_reference_one_best(problem):
    """Run 1-best as specified in the thesis, with silent states folded into the transitions."""
    silent, labels = problem.silent, np.array(problem.model.labels)
    hypotheses = {(): None}

    def propagate_column(column, t):
        if not silent.any():
            return column, column @ np.exp(problem.get_transitions(t)) if t < len(problem.scores) - 1 else None
        step = np.exp(problem.transitions)
        column = column @ np.linalg.inv(np.eye(len(step)) - step * silent)
        return column, column @ step

    for t, scores in enumerate(np.exp(problem.scores) * ~silent):
        expanded = {}
        for labelling, column in hypotheses.items():
            start = np.exp(problem.start)
            arriving = (
                propagate_column(column, t - 1)[1]
                if t
                else start + (propagate_column(start * silent, 0)[1] if silent.any() else 0)
            )
            for label in problem.model.label_names:
                expanded[*labelling, label] = arriving * scores * (labels == label)
        table = np.array(list(expanded.values()))
        selected = {table[:, state].argmax() for state in np.flatnonzero(table.max(axis=0) > 1e-200)}
        hypotheses = dict(item for row, item in enumerate(expanded.items()) if row in selected)
    return max(propagate_column(column, t)[0] @ np.exp(problem.end) for column in hypotheses.values())


def test_one_best_matches_reference():
    compared = 0
    for seed in range(200):
        problem = sample_problem(seed, n=1 + seed % 12, m=1 + seed % 7)
        options = {"constraints": problem.constraints}
        if not has_path(problem):
            with pytest.raises(kbest.NoPathError):
                problem.model.annotate(problem.x, method="one_best", **options)
            continue
        labelling = problem.model.annotate(problem.x, method="one_best", **options)
        exact = problem.model.labelling_log_likelihood(problem.x, labelling, **options)
        assert exact >= problem.model.decode(problem.x, **options).scores[0] - 1e-9
        finite = problem.transitions[problem.transitions > NEG_INF]
        if len(np.unique(finite)) == finite.size > 1:  # with ties, either choice is valid
            assert exact == pytest.approx(np.log(compute_reference_one_best(problem)))
            compared += 1
    assert compared > 50


@pytest.mark.parametrize("labels", ["abcd", "aabb", "abbb"])
def test_labellings_with_high_switch_cost_match_closed_form(labels, any_table):
    n, switch = 3000, 1e4
    x = np.random.default_rng(0).normal(size=(n, 4))
    sums = np.vstack([np.zeros(4), np.cumsum(x, axis=0)])
    groups = [np.array(list(labels)) == label for label in sorted(set(labels))]
    constant = [sums[n, group].max() for group in groups]
    switching = [
        sums[1:n, before].max(axis=1) + (sums[n] - sums[1:n])[:, after].max(axis=1) - switch
        for before, after in itertools.permutations(groups, 2)
    ]
    actual = kbest.Chain(switch * (np.eye(4) - 1), labels=labels).decode(x, 200, distinct="labelling")
    np.testing.assert_allclose(actual.scores, np.sort(np.concatenate([constant, *switching]))[::-1][:200])
    assert len(set(actual.labellings)) == 200


@pytest.mark.parametrize("local", [False, True])
def test_labellings_with_high_switch_cost_match_merged_states(local, any_table):
    x = np.random.default_rng(0).normal(size=(3000, 4))
    label_transitions = 1e4 * (np.eye(2) - 1)
    options = {"distinct": "labelling", "local": local}
    actual = kbest.Chain(np.kron(label_transitions, np.ones((2, 2))), labels="aabb").decode(x, 200, **options)
    merged = kbest.Chain(label_transitions, labels="ab").decode(x.reshape(-1, 2, 2).max(axis=2), 200, local=local)
    np.testing.assert_allclose(actual.scores, merged.scores)
    assert actual.labellings == merged.labellings


def test_one_best_matches_reference_when_hypotheses_are_recomputed():
    rng, m, n = np.random.default_rng(0), 1500, 8
    transitions = np.full((m, m), NEG_INF)
    transitions[np.arange(m).repeat(4), rng.integers(m, size=4 * m)] = 3 * rng.normal(size=4 * m)
    x = 3 * rng.normal(size=(n, m))
    chain = kbest.Chain(transitions, labels=(np.arange(m) % 3).tolist())
    table, step = np.ones((1, m)), np.exp(transitions)
    for t in range(n):
        table = ((table @ step if t else table) * np.exp(x[t]))[:, None] * (np.arange(3)[:, None] == chain.labels)
        table = table.reshape(-1, m)
        table = table[np.unique(table.argmax(axis=0))]
    actual = chain.labelling_log_likelihood(x, chain.annotate(x, method="one_best"))
    assert actual == pytest.approx(np.log(table.sum(axis=1).max()))
