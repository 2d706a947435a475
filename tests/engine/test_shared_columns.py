"""Shared columns with silent states and constraints, through each algorithm, against enumeration."""

import numpy as np
import pytest
from oracle import NEG_INF, check_paths, compute_local_scores, enumerate_paths, sample_problem
from scipy.special import logsumexp

import kbest

LENGTH = 4


@pytest.fixture(scope="module")
def problems():
    """Problems with their enumerated paths. Four states map to three columns, so some columns are shared."""
    actual = []
    for seed in range(70):
        problem, rng = sample_problem(seed, n=LENGTH, m=4, model_type="chain", silent=True), np.random.default_rng(seed)
        wide, columns, x = problem.model, rng.integers(3, size=4), rng.normal(size=(LENGTH, 3))
        options = {"end": wide.end, "silent": wide.silent, "labels": wide.labels, "columns": columns}
        mask = rng.random((LENGTH, 4)) < 0.85
        problem = problem._replace(
            model=kbest.Chain(wide.transitions, wide.start, **options),
            x=x,
            scores=np.where(mask, x[:, columns], NEG_INF),
            constraints=mask,
        )
        if problem.silent.sum() == 1 and (paths := enumerate_paths(problem)):
            actual.append((problem, paths))
    assert len(actual) > 15
    return actual


def test_shared_columns_match_enumeration(problems):
    for problem, paths in problems:
        chain, x = problem.model, problem.model.prepare(problem.x, constraints=problem.constraints)
        check_paths(problem, chain.decode(x, 20), sorted(paths.values(), reverse=True)[:20])
        assert chain.log_likelihood(x) == pytest.approx(logsumexp(list(paths.values())))
        for distinct in "path", "labelling":
            actual = chain.decode(x, 20, local=True, distinct=distinct)
            check_paths(
                problem, actual, compute_local_scores(problem, paths, tuple(actual[0].trace), True, distinct)[:20]
            )


def test_fixed_lag_stream_returns_valid_paths_or_raises_without_completion(problems):
    for number, (problem, paths) in enumerate(problems):
        stream, final, remainder = problem.model.stream(3, max_lag=number % 3), (), ()
        try:
            for t in range(LENGTH):
                final += tuple(stream.push(problem.x[t : t + 1], problem.constraints[t : t + 1]).tolist())
            remainder = stream.finish()
        except kbest.NoPathError:
            pass
        legal = [(problem.get_emitting_states(trace), score) for trace, score in paths.items()]
        assert bool(remainder) == any(states[: len(final)] == final for states, _ in legal)
        for path in remainder:
            assert ((*final, *path.states), pytest.approx(path.score)) in legal
