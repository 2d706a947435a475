"""Families with durations and silent states, under constraints, against enumeration."""

import pickle

import numpy as np
import pytest
from family_examples import compute_reference_densities, create_family, mask_randomly
from oracle import NEG_INF, Problem, check_paths, compute_local_scores, enumerate_paths, log
from scipy.special import logsumexp

from kbest import Duration, ModelBuilder, NoPathError

LENGTH = 6
DURATIONS = [None, Duration.at_least(2, 0.4), Duration.chain(2, 0.3), Duration.explicit([0.3, 0.7], tail=0.2)]

pytestmark = pytest.mark.parametrize("name", ["mixture full", "poisson", "markov"])


def generate_problems(name):
    """Yield constrained problems, each with its enumerated paths."""
    for seed in range(8):
        rng, emissions, builder = np.random.default_rng(seed), create_family(name, seed=seed), ModelBuilder()
        for index, state in enumerate("abc"):
            builder.add_state(state, emissions[index], "xyx"[index], duration=DURATIONS[rng.integers(4)])
        builder.add_state("hub")
        for source, target in ("a", "b"), ("a", "hub"), ("b", "hub"), ("b", "a"), ("c", "b"), ("hub", "c"):
            builder.add_transition(source, target, rng.uniform(0.2, 1))
        hmm = pickle.loads(pickle.dumps(builder.build(normalise=True)))
        x = mask_randomly(hmm.generate(LENGTH, seed=seed)[0], 0.15, seed)
        scores = compute_reference_densities(emissions, x)[:, ["abc".find(state[0]) for state in hmm.states]]
        constraints = {int(rng.integers(LENGTH)): "xy"[seed % 2]}
        for position, label in constraints.items():
            scores[position, [other != label for other in hmm.labels]] = NEG_INF
        end = log(~hmm.silent if hmm.final is None else hmm.final)
        problem = Problem(hmm, x, log(hmm.start), log(hmm.transitions), end, scores, hmm.silent, constraints)
        yield problem, enumerate_paths(problem)


def test_paths_likelihood_and_local_alternatives_match_enumeration(name):
    comparison_count = 0
    for problem, paths in generate_problems(name):
        hmm, x, options = problem.model, problem.x, {"constraints": problem.constraints}
        check_paths(problem, hmm.decode(x, 20, **options), sorted(paths.values(), reverse=True)[:20])
        assert hmm.log_likelihood(x, **options) == pytest.approx(logsumexp(list(paths.values())))
        for distinct in "path", "labelling":
            result = hmm.decode(x, 10**6, local=True, distinct=distinct, **options)
            check_paths(problem, result, compute_local_scores(problem, paths, tuple(result[0].trace), True, distinct))
            comparison_count += len(result) - 1
    assert comparison_count > 100


def test_fixed_lag_stream_returns_valid_paths_and_fails_only_if_none_remains(name):
    exact_count = 0
    for seed, (problem, paths) in enumerate(generate_problems(name)):
        for lag in seed % 3, LENGTH:
            stream, committed, tail = problem.model.stream(3, max_lag=lag), (), None
            try:
                for t in range(LENGTH):
                    chunk_constraints = {0: problem.constraints[t]} if t in problem.constraints else None
                    committed += tuple(stream.push(problem.x[t : t + 1], chunk_constraints).tolist())
                    assert len(committed) >= t + 1 - lag
                tail = stream.finish()
            except NoPathError:
                pass
            remaining = [(problem.get_emitting_states(trace), score) for trace, score in paths.items()]
            remaining = [
                (states[len(committed) :], score)
                for states, score in remaining
                if states[: len(committed)] == committed
            ]
            assert (tail is None) == (not remaining)
            for path in tail or ():
                assert (tuple(path.states), pytest.approx(path.score)) in remaining
            if lag == LENGTH:
                assert tail.scores == pytest.approx(sorted(paths.values(), reverse=True)[:3])
                exact_count += 1
    assert exact_count == 8
