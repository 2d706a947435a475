"""Distinct outputs, and their probabilities."""

import itertools
import os
import pickle
from collections import defaultdict

import numpy as np
import pytest
from instrumentation import expect_interrupt
from oracle import NEG_INF, check_paths, check_prefixes, enumerate_paths, has_path, is_local_alternative, sample_problem

import kbest
from kbest._engine.forward_backward.path_count import compute_max_output_count, compute_min_output_count
from kbest._engine.kernels import band
from kbest._support import limits
from kbest.inference import decoding


def sample_output_problem(seed, **options):
    """Sample a problem as a Chain, possibly with a blank label and segment starts."""
    problem, rng = sample_problem(seed, **options), np.random.default_rng([seed, 1])
    model = kbest.Chain(
        problem.transitions,
        problem.start,
        end=problem.end,
        silent=problem.silent,
        labels=problem.model.labels,
        blank_label=problem.model.label_names[0] if rng.random() < 0.5 else None,
        segment_starts=(rng.random(len(problem.silent)) < rng.choice([0, 0.4])) & ~problem.silent,
    )
    return problem._replace(model=model, x=problem.scores)


def list_segment_labels(problem, trace):
    labels, starts = problem.model.labels, problem.model.segment_starts
    return [
        labels[state]
        for previous, state in itertools.pairwise([None, *problem.get_emitting_states(trace)])
        if previous is None or labels[previous] != labels[state] or (starts is not None and starts[state])
    ]


def compute_output(problem, trace):
    return tuple(label for label in list_segment_labels(problem, trace) if label != problem.model.blank_label)


def group_by_output(problem, paths):
    groups = defaultdict(list)
    for trace, score in paths.items():
        groups[compute_output(problem, trace)].append(score)
    return groups


def check_probabilities(paths, groups):
    totals = {output: np.exp(scores).sum() for output, scores in groups.items()}
    expected = [totals[output] / sum(totals.values()) for output in paths.outputs]
    np.testing.assert_allclose(paths.output_probabilities, expected, rtol=1e-10)


def test_every_rank_matches_enumeration():
    for seed in range(300):
        problem = sample_output_problem(seed)
        groups = group_by_output(problem, enumerate_paths(problem))
        options = {"distinct": "output", "constraints": problem.constraints}
        if not groups:
            with pytest.raises(kbest.NoPathError):
                problem.model.decode(problem.x, 3, **options)
            continue
        paths = problem.model.decode(problem.x, 10**9, **options)
        traces = check_paths(problem, paths, sorted(map(max, groups.values()), reverse=True))
        assert paths.outputs == [compute_output(problem, trace) for trace in traces]
        assert set(paths.outputs) == set(groups)
        check_prefixes(problem, paths, **options)
        check_probabilities(paths, groups)
        check_probabilities(problem.model.decode(problem.x, 4, constraints=problem.constraints), groups)


def test_local_outputs_match_enumeration():
    for seed in range(300):
        problem, rng = sample_output_problem(seed, n=3 + seed % 4, m=2 + seed % 2), np.random.default_rng(seed)
        if not (enumerated := enumerate_paths(problem)):
            continue
        local = range(*sorted(rng.choice(len(problem.x) + 1, 2, replace=False)))
        options = {"distinct": "output", "constraints": problem.constraints, "local": local}
        paths = problem.model.decode(problem.x, 1000, **options)
        first = paths[0].states.tolist()
        alternatives = {
            trace: score
            for trace, score in enumerated.items()
            if is_local_alternative(problem.get_emitting_states(trace), first, local)
        }
        groups = group_by_output(problem, alternatives)
        groups[paths[0].output] = [max(enumerated.values())]
        traces = check_paths(problem, paths, sorted(map(max, groups.values()), reverse=True))
        assert set(traces[1:]) <= alternatives.keys()
        assert set(paths.outputs) == set(groups)
        check_prefixes(problem, paths, **options)


def test_outputs_with_segment_count_match_enumeration():
    for seed in range(100):
        problem = sample_output_problem(seed, n=5)
        label, count = problem.model.label_names[-1], seed % 3
        enumerated = enumerate_paths(problem).items()
        groups = group_by_output(
            problem,
            {trace: score for trace, score in enumerated if list_segment_labels(problem, trace).count(label) == count},
        )
        if groups:
            options = {"constraints": problem.constraints, "count": kbest.SegmentCount(label, count)}
            paths = problem.model.decode(problem.x, 1000, distinct="output", **options)
            check_paths(problem, paths, sorted(map(max, groups.values()), reverse=True))
            assert set(paths.outputs) == set(groups)
            check_probabilities(paths, groups)


def compute_best_output_scores(problem, k):
    """Run list Viterbi with the k best distinct output prefixes in each cell. The problem has no silent states."""
    labels, starts, blank = problem.model.labels, problem.model.segment_starts, problem.model.blank_label
    prefix_ids = defaultdict(itertools.count(1).__next__)

    def select_best(candidates):
        best = {}
        for score, prefix in sorted(candidates, reverse=True):
            if score > NEG_INF and len(best) < k:
                best.setdefault(prefix, score)
        return best

    def extend_prefix(prefix, previous, state):
        is_new = previous is None or labels[previous] != labels[state] or (starts is not None and starts[state])
        return prefix_ids[prefix, labels[state]] if is_new and labels[state] != blank else prefix

    column = {None: {0: 0.0}}
    for t, row in enumerate(problem.scores.tolist()):
        weights = dict(enumerate(problem.get_transitions(t - 1).tolist())) | {None: problem.start}
        column = {
            state: select_best(
                (score + weights[previous][state] + row[state], extend_prefix(prefix, previous, state))
                for previous, cell in column.items()
                for prefix, score in cell.items()
            )
            for state in range(len(row))
        }
    final = ((score + problem.end[state], prefix) for state, cell in column.items() for prefix, score in cell.items())
    return list(select_best(final).values())


@pytest.mark.parametrize("self_loop_bonus", [0, 4])
def test_long_inputs_match_list_viterbi(self_loop_bonus, any_table):
    compared = 0
    for seed in range(12):
        problem = sample_output_problem(seed, n=400, m=4, density=0.8, masked=False, silent=False, model_type="chain")
        transitions, model = problem.transitions + self_loop_bonus * np.eye(4), problem.model
        scores = np.maximum(problem.scores, -8)
        options = {name: getattr(model, name) for name in ("labels", "blank_label", "segment_starts")}
        model = kbest.Chain(transitions, problem.start, end=problem.end, **options)
        problem = problem._replace(model=model, transitions=transitions, x=scores, scores=scores)
        if has_path(problem):
            paths = model.decode(scores, 8, distinct="output")
            check_paths(problem, paths, compute_best_output_scores(problem, 8))
            assert len(set(paths.outputs)) == len(paths)
            iterated = itertools.islice(model.iter_paths(scores, distinct="output"), 8)
            assert [path.states.tolist() for path in iterated] == paths.states.tolist()
            compared += len(paths)
    assert compared > 50


@pytest.mark.parametrize("labels", ["ab", "abc", "aabbcc"])
def test_flat_scores_give_distinct_outputs(labels):
    chain = kbest.Chain(np.zeros((len(labels),) * 2), labels=labels)
    paths = chain.decode(np.zeros((3000, len(labels))), 40, distinct="output")
    assert paths.scores.tolist() == [0] * 40
    assert len(set(paths.outputs)) == 40


def test_lattice_and_batch_outputs_match_chain():
    rng = np.random.default_rng(0)
    transitions, xs = rng.normal(size=(4, 4)), rng.normal(size=(3, 40, 4))
    chain = kbest.Chain(transitions, labels="aabc")
    for x, batch_paths in zip(xs, chain.decode_batch(xs, 20, distinct="output"), strict=True):
        expected = chain.decode(x, 20, distinct="output")
        lattice_paths = kbest.Lattice(x, [transitions] * 39, [list("aabc")] * 40).decode(20, distinct="output")
        assert lattice_paths.outputs == batch_paths.outputs == expected.outputs
        np.testing.assert_allclose(lattice_paths.scores, expected.scores)
        np.testing.assert_allclose(lattice_paths.output_probabilities, expected.output_probabilities)


@pytest.mark.parametrize("switch_cost", [3, 150])
def test_output_probabilities_match_segment_counts(switch_cost, any_table):
    """With two labels and a fixed first and last label, the number of segments determines the output."""
    x = np.random.default_rng(0).normal(size=(2000, 3)) * min(1, 10 / switch_cost)
    chain = kbest.Chain(switch_cost * (np.eye(3) - 1), labels="aab")
    constraints = {0: "a", 1999: "a"}
    paths = chain.decode(x, 3, distinct="output", constraints=constraints)
    counts = [kbest.SegmentCount("b", output.count("b")) for output in paths.outputs]
    log_sums = np.array([chain.log_likelihood(x, constraints=constraints, count=count) for count in counts])
    expected = np.exp(log_sums - chain.log_likelihood(x, constraints=constraints))
    assert 0 < expected.min() < 1e-10
    np.testing.assert_allclose(paths.output_probabilities, expected, rtol=1e-8)


def test_output_probabilities_survive_slices_pickles_and_drop_input():
    paths = kbest.Chain(np.zeros((2, 2)), labels="ab").decode(np.log([[0.9, 0.1], [0.4, 0.6]]), 3, distinct="output")
    with pytest.raises(ValueError, match="no input"):
        _ = paths.drop_input().output_probabilities
    assert pickle.loads(pickle.dumps(paths))[::-2].output_probabilities == pytest.approx([0.06, 0.54])
    assert paths[:0].output_probabilities.shape == (0,)
    paths.output_probabilities[:] = 0
    assert pickle.loads(pickle.dumps(paths.drop_input()))[1:].output_probabilities == pytest.approx([0.36, 0.06])


def test_local_outputs_far_from_the_start_match_deduplicated_labellings(any_table):
    for seed, labels in itertools.product(range(10), ["ab", "abc"]):
        x = np.random.default_rng(seed).normal(size=(300, len(labels)))
        chain, local = kbest.Chain(np.eye(len(labels)), labels=labels), range(200, 203)
        best_scores = {}
        for path in chain.decode(x, 300, distinct="labelling", local=local):
            best_scores.setdefault(path.output, path.score)
        paths = chain.decode(x, len(best_scores), distinct="output", local=local)
        assert dict(zip(paths.outputs, paths.scores, strict=True)) == pytest.approx(best_scores)


def test_search_on_flat_scores_raises_memory_error(monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 1e8)
    with pytest.raises(MemoryError, match="fewer paths"):
        kbest.Chain(np.zeros((30, 30))).decode(np.zeros((100, 30)), 10**6, distinct="output")


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_sigint_interrupts_search_on_flat_scores():
    with expect_interrupt(0.2):
        kbest.Chain(np.zeros((60, 60)), labels="ab" * 30).decode(np.zeros((5000, 60)), 5000, distinct="output")


def test_min_output_count_is_a_close_lower_bound():
    bounds, counts = [], []
    for seed in range(200):
        problem = sample_output_problem(seed)
        trellis = problem.model.prepare(problem.x, constraints=problem.constraints)
        bounds.append(compute_min_output_count(trellis, problem.model.trellis_builder.label_encoder, 1e9))
        counts.append(len(group_by_output(problem, enumerate_paths(problem))))
    assert np.all(np.less_equal(bounds, counts))
    assert np.mean(np.equal(bounds, counts)) > 0.5


def test_huge_k_is_rejected_only_if_that_many_outputs_exist(monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 2e9)
    x = np.random.default_rng(0).normal(size=(200, 3))
    chain, tagger = kbest.Chain(np.zeros((3, 3))), kbest.tagging.build_chain(["O", "B-X", "B-Y"])
    semi_markov = kbest.Chain(np.where(np.eye(3), NEG_INF, 0), durations=np.zeros((3, 4)))
    for model in chain, tagger, semi_markov:
        with pytest.raises(MemoryError, match="fewer paths"):
            model.decode(x, 10**9, distinct="output")
    with pytest.raises(MemoryError, match="fewer paths"):
        kbest.ctc.decode(x, 10**8)
    # With two labels, the first label and the number of segments determine the output.
    assert len(kbest.Chain(np.zeros((3, 3)), labels="aab").decode(x[:60], 10**9, distinct="output")) == 120


def test_max_output_count_is_an_upper_bound():
    bounded_count = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        transitions = np.where(np.triu(rng.random((7, 7)) < 0.6), 0, NEG_INF)
        transitions[-1, -1] = 0
        labels, starts = [0, *rng.integers(3, size=6)], rng.random(7) < 0.1
        chain = kbest.Chain(transitions, labels=labels, segment_starts=starts, blank_label=0 if seed % 2 else None)
        builder = chain.trellis_builder
        bound = compute_max_output_count(builder.graph, builder.label_encoder, 500)
        assert len(chain.decode(np.zeros((9, 7)), 500, distinct="output")) <= bound
        bounded_count += bound < 500
    assert bounded_count > 50


@pytest.mark.parametrize(("words", "output_count"), [(None, 4), ([0, 0, 1, *range(2, 602)], 2)])
def test_band_stays_narrow_if_k_exceeds_the_outputs_of_a_transcript(words, output_count, monkeypatch):
    tokens = np.random.default_rng(0).integers(1, 20, 600).tolist()
    x = np.log(0.01 + np.eye(20)[np.column_stack([[1, 3, *tokens], [0] * 602]).ravel()])
    chain = kbest.ctc.chain([kbest.ctc.OneOf([1], [2]), kbest.ctc.OneOf([3], []), *tokens], words=words)
    bands, decode_distinct = [], decoding.decode_distinct
    monkeypatch.setattr(decoding, "decode_distinct", lambda *args: bands.append(args[0]) or decode_distinct(*args))
    assert band.is_bandable(chain.prepare(x))
    assert len(chain.decode(x, 100, distinct="output")) == output_count
    assert len(bands) == 1
