"""Likelihoods, posteriors, expected counts and segment counts against enumeration and a log-space reference."""

import math
from collections import defaultdict

import numpy as np
import pytest
from oracle import (
    Problem,
    check_paths,
    count_segments,
    enumerate_paths,
    group_by_labelling,
    has_path,
    log,
    run_forward_backward,
    sample_problem,
)

import kbest


def generate_feasible_problems(count, **options):
    yielded = 0
    for seed in range(count):
        problem = sample_problem(seed, **options)
        paths = enumerate_paths(problem)
        if 0 < len(paths) < 3000:
            total = np.logaddexp.reduce(list(paths.values()))
            yield problem, paths, {trace: math.exp(score - total) for trace, score in paths.items()}, total
            yielded += 1
    assert yielded > count // 2


def test_likelihood_and_posteriors_match_enumeration():
    for problem, _, probabilities, total in generate_feasible_problems(300):
        model, x, options = problem.model, problem.x, {"constraints": problem.constraints}
        expected = np.zeros(problem.scores.shape)
        for trace, probability in probabilities.items():
            expected[np.arange(len(expected)), problem.get_emitting_states(trace)] += probability
        membership = np.array([[label == name for name in model.label_names] for label in model.labels])
        assert model.log_likelihood(x, **options) == pytest.approx(total, abs=1e-12)
        actual = model.posteriors(x, **options)
        np.testing.assert_allclose(actual, expected, atol=1e-12)
        assert (actual[expected == 0] == 0).all()
        np.testing.assert_allclose(model.posteriors(x, by="label", **options), expected @ membership, atol=1e-12)
        np.testing.assert_allclose(run_forward_backward(problem)[1], expected, atol=1e-12)


def check_against_reference(problem):
    total, expected = run_forward_backward(problem)
    actual = problem.model.log_likelihood(problem.x, constraints=problem.constraints)
    assert actual == pytest.approx(total, rel=1e-12, abs=1e-10)
    if expected is None:
        with pytest.raises(kbest.NoPathError):
            problem.model.posteriors(problem.x, constraints=problem.constraints)
    else:
        actual = problem.model.posteriors(problem.x, constraints=problem.constraints)
        np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize(("m", "density"), [(2, 0.8), (3, 1), (6, 0.7), (17, 0.2), (41, 0.9), (70, 0.05)])
def test_long_inputs_match_reference(m, density, any_table):
    for seed in range(16 if m < 30 else 6):
        check_against_reference(sample_problem(seed, n=300 if m < 30 else 70, m=m, density=density))


def test_scores_beyond_scaling_range_match_reference(any_table):
    for seed in range(150):
        problem = sample_problem(seed, n=40, m=2 + seed % 11, model_type=["chain", "varying"][seed % 2], density=0.4)
        rng = np.random.default_rng(seed)
        x = problem.x + rng.normal(size=problem.x.shape) * rng.choice([30, 300, 3000])
        transitions = problem.transitions * rng.choice([1, 100, 1000])
        model = kbest.Chain(transitions, problem.start * 500, end=problem.end * 500, silent=problem.silent)
        check_against_reference(
            Problem(model, x, problem.start * 500, transitions, problem.end * 500, x, problem.silent)
        )


def create_disconnected_problem(emissions, x):
    model = kbest.HMM(np.eye(2), emissions, [0.5, 0.5], labels="ab")
    return Problem(model, x, log([0.5, 0.5]), log(np.eye(2)), np.zeros(2), log(emissions).T[x], np.zeros(2, bool))


@pytest.mark.parametrize(
    ("emissions", "x"),
    [
        ([[0.9, 0.1, 0], [0.1, 0.8, 0.1]], [0] * 800 + [2]),
        ([[0.9, 0.05, 0.05], [0.1, 0.8, 0.1]], [0] * 800 + [1] * 800),
        ([[0.9, 0.05, 0.05], [0.1, 0.8, 0.1]], [0] * 800 + [1] * 1600 + [0] * 800),
        ([[1e-320, 0.5, 0.5], [0, 0.5, 0.5]], [1, 0, 2]),
    ],
)
def test_underflowed_state_is_recovered(emissions, x):
    problem = create_disconnected_problem(emissions, x)
    check_against_reference(problem)
    posteriors = run_forward_backward(problem)[1]
    counts = problem.model.expected_counts([[1], x, [1]], weights=[0, 1, 0])
    np.testing.assert_allclose(counts.transitions, posteriors[1:].sum(axis=0), atol=1e-6)
    np.testing.assert_allclose(
        problem.model.segment_counts(x, "b") @ [0, 1][: 1 + (posteriors[0, 1] > 0.5)],
        posteriors[0, 1],
        atol=1e-9,
    )


def test_input_without_path_reports_position():
    model = kbest.HMM(np.eye(2), [[1, 0], [0, 1]])
    assert model.log_likelihood([0, 0, 1, 0]) == -np.inf
    for call in (model.decode, model.posteriors, model.annotate, lambda x: model.segment_counts(x, 0)):
        with pytest.raises(kbest.NoPathError) as exception_info:
            call([0] * 700 + [1, 0])
        assert exception_info.value.position == 700


def test_path_and_labelling_probabilities_match_enumeration():
    for problem, paths, probabilities, total in generate_feasible_problems(120):
        actual = problem.model.decode(problem.x, 6, constraints=problem.constraints)
        traces = [tuple(path.trace) for path in actual]
        weight = {
            key: np.exp(np.array(scores) - total).sum() for key, scores in group_by_labelling(problem, paths).items()
        }
        labellings = [problem.get_labelling(trace) for trace in traces]
        np.testing.assert_allclose(actual.probabilities, [probabilities[trace] for trace in traces])
        np.testing.assert_allclose(actual.labelling_probabilities, [weight[key] for key in labellings])
        assert actual.mass == pytest.approx(sum(probabilities[trace] for trace in traces))
        assert actual.labelling_mass == pytest.approx(sum(weight[key] for key in set(labellings)))
        single_result = problem.model.labelling_log_likelihood(
            problem.x, labellings[0], constraints=problem.constraints
        )
        assert single_result == pytest.approx(total + math.log(weight[labellings[0]]))


def test_annotation_maximizes_expected_accuracy():
    for problem, paths, _, _ in generate_feasible_problems(150):
        model, options = problem.model, {"constraints": problem.constraints}
        posteriors = model.posteriors(problem.x, by="label", **options)
        accuracy = {
            key: sum(posteriors[t, model.label_names.index(label)] for t, label in enumerate(key))
            for key in group_by_labelling(problem, paths)
        }
        assert accuracy[tuple(model.annotate(problem.x, **options))] == pytest.approx(max(accuracy.values()))
        baseline = model.annotate(problem.x, method="posterior", **options)
        assert list(baseline) == [model.label_names[label] for label in posteriors.argmax(axis=1)]
        assert model.annotate(problem.x, method="viterbi", **options) == model.decode(problem.x, **options)[0].labelling


def test_expected_counts_match_enumeration():
    for problem, _, probabilities, total in generate_feasible_problems(200, model_type="hmm"):
        model, m = problem.model, problem.model.n_states
        start, end, transitions, emissions = np.zeros(m), np.zeros(m), np.zeros((m, m)), np.zeros((m, 3))
        for trace, probability in probabilities.items():
            start[trace[0]] += probability
            end[trace[-1]] += probability
            np.add.at(transitions, (list(trace[:-1]), list(trace[1:])), probability)
            np.add.at(emissions, (problem.get_emitting_states(trace), model.alphabet.encode(problem.x)), probability)
        actual = model.expected_counts([problem.x] * 2, constraints=[problem.constraints] * 2, weights=[0.5, 2])
        for actual_item, expected in zip(actual, [start, transitions[model.edges], end, emissions], strict=False):
            np.testing.assert_allclose(actual_item, 2.5 * expected, atol=1e-11)
        np.testing.assert_allclose(actual.log_likelihoods, total, atol=1e-12)


@pytest.mark.parametrize(
    ("m", "density", "silent"), [(5, 1, False), (45, 1, False), (45, 0.08, False), (45, 0.3, True)]
)
def test_expected_counts_match_finite_differences(m, density, silent, any_table):
    checked = 0
    for seed in range(3):
        problem = sample_problem(seed, n=150, m=m, model_type="hmm", density=density, silent=silent, masked=False)
        direction = np.random.default_rng(seed).normal(size=(m, m))
        increased, decreased = (
            run_forward_backward(problem._replace(transitions=problem.transitions + step * direction))[0]
            for step in (1e-5, -1e-5)
        )
        if increased > -np.inf:
            counts = problem.model.expected_counts([problem.x]).transitions
            assert counts @ direction[problem.model.edges] == pytest.approx((increased - decreased) / 2e-5, abs=1e-5)
            checked += 1
    assert checked


def test_segment_counts_match_enumeration():
    for problem, paths, probabilities, _ in generate_feasible_problems(200):
        model, label, options = (
            problem.model,
            problem.model.label_names[-1],
            {"constraints": problem.constraints},
        )
        groups = defaultdict(list)
        for trace in paths:
            labelling = problem.get_labelling(trace)
            groups[labelling[0], count_segments(labelling, label)].append(trace)
        joint = model.segment_counts(problem.x, label, by_first_label=True, **options)
        assert joint.sum() == pytest.approx(1)
        for (first, count), traces in groups.items():
            weight = sum(probabilities[trace] for trace in traces)
            assert joint[model.label_names.index(first), count] == pytest.approx(weight, abs=1e-12)
            options["count"] = kbest.SegmentCount(label, count, first)
            actual = model.decode(problem.x, 5, **options)
            expected = sorted((paths[trace] for trace in traces), reverse=True)[:5]
            assert set(check_paths(problem, actual, expected)) <= set(traces)
            assert actual.probabilities[0] == pytest.approx(max(probabilities[trace] for trace in traces) / weight)
            assert count_segments(model.annotate(problem.x, **options), label) == count
            assert model.posteriors(problem.x, **options).sum() == pytest.approx(len(problem.scores))


def test_segment_counts_on_long_inputs_match_product_graph(any_table):
    checked = 0
    for seed in range(12):
        problem = sample_problem(seed, n=400, m=6, density=0.9, masked=False)
        model, label = problem.model, problem.model.label_names[0]
        if has_path(problem):
            total = run_forward_backward(problem)[0]
            actual = model.segment_counts(problem.x, label)
            for count in {int(actual.argmax()), max(int(actual.argmax()) - 7, 0)}:
                restricted = model.log_likelihood(problem.x, count=kbest.SegmentCount(label, count))
                assert actual[count] == pytest.approx(math.exp(restricted - total), abs=1e-11)
            checked += 1
    assert checked >= 6
