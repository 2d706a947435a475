"""`decode_per_segment`, against enumeration and against one local search for each segment."""

import copy
import itertools
import pickle

import numpy as np
import oracle
import pytest
import segment_oracle

import kbest

DISTINCT_CHOICES = ["path", "labelling", "output"]


def assert_equal_results(actual, expected):
    assert actual.scores.tolist() == expected.scores.tolist()
    assert [path.trace.tolist() for path in actual] == [path.trace.tolist() for path in expected]
    assert [path.differences for path in actual] == [path.differences for path in expected]
    for differences in (False, True):
        assert np.array_equal(*(paths.segment_table(differences=differences) for paths in (actual, expected)))


def check_against_local_searches(model, inputs, k, max_checked=8, **options):
    results = model.decode_per_segment(*inputs, k, **options)
    segments = model.decode(*inputs, **options | {"within": None})[0].segments
    assert len(results) == len(segments)
    for index in np.random.default_rng(0).permutation(len(results))[:max_checked]:
        assert_equal_results(results[index], model.decode(*inputs, k, local=range(*segments[index][1:]), **options))
    return results


@pytest.mark.parametrize("distinct", ["path", "labelling"])
def test_scores_match_enumeration(distinct):
    for seed in range(150):
        problem, k = segment_oracle.sample_problem(seed), [1, 2, 5, 10**12][seed % 4]
        if not (paths := oracle.enumerate_paths(problem)):
            continue
        results = problem.model.decode_per_segment(problem.x, k, distinct, constraints=problem.constraints)
        best = results[0][0]
        for result, (_, start, stop) in zip(results, best.segments, strict=True):
            scores = oracle.compute_local_scores(problem, paths, tuple(best.trace), range(start, stop), distinct)
            oracle.check_paths(problem, result, scores[:k])
            log_z = np.logaddexp.reduce(list(paths.values()))
            np.testing.assert_allclose(result.probabilities, np.exp(scores[:k] - log_z), atol=1e-12)


@pytest.mark.parametrize("distinct", DISTINCT_CHOICES)
def test_results_equal_local_searches(distinct, any_table):
    for seed in range(45):
        problem = segment_oracle.sample_problem(seed, n=[12, 40, 150][seed // 3 % 3], m=2 + seed % 5)
        if not oracle.has_path(problem):
            continue
        model, options = problem.model, {"distinct": distinct, "constraints": problem.constraints}
        if seed % 4 == 0 and len(problem.scores) < 100:
            segments = model.decode(problem.x, constraints=problem.constraints)[0].segments
            options["count"] = segments[0][0], segment_oracle.count_segments(segments, segments[0][0])
        check_against_local_searches(model, [problem.x], 6, within=[None, 2][seed % 7 == 0], **options)


@pytest.mark.parametrize("distinct", DISTINCT_CHOICES)
def test_genomes_lattices_and_alignments_equal_local_searches(distinct):
    rng, cpg = np.random.default_rng(0), kbest.load("cpg")
    dna = "".join("".join(rng.choice(list(bases), size)) for bases, size in [("AACGGTT", 30_000), ("ACCGGT", 600)] * 3)
    assert len(check_against_local_searches(cpg, [dna.replace("CGT", "CAT")], 5, distinct=distinct)) > 2
    sizes = rng.integers(1, 5, 30)
    transitions = [rng.normal(size=shape) for shape in itertools.pairwise(sizes)]
    lattice = kbest.Lattice([rng.normal(size=size) for size in sizes], transitions)
    check_against_local_searches(lattice, [], 4, distinct=distinct, constraints={3: 0})
    tokens, x = rng.integers(1, 9, 600), rng.normal(size=(1800, 9))
    x[np.arange(1800), np.column_stack([tokens, tokens, 0 * tokens]).ravel()] += 5
    if distinct != "output":  # an alignment has one output
        check_against_local_searches(kbest.ctc.chain(tokens), [x], 3, max_checked=3, distinct=distinct)


def test_copies_slices_and_pickles_share_the_input():
    chain, x = kbest.Chain(np.eye(3) * 3, labels="abb"), np.random.default_rng(0).normal(size=(2000, 3)) + 2e6
    results = chain.decode_per_segment(x, 4)
    expected = chain.decode(x, 4, local=range(*results[0][0].segments[7][1:]))
    dropped = [paths.drop_input() for paths in results]
    assert len(results) > 50
    assert len(pickle.dumps(results)) < 4 * len(pickle.dumps(expected))
    assert len(pickle.dumps(dropped)) < len(pickle.dumps(results)) - x.nbytes / 2
    restored, restored_dropped = (pickle.loads(pickle.dumps(value))[7] for value in (results, dropped))
    for paths in (results[7], copy.deepcopy(results[7]), restored, dropped[7], restored_dropped):
        assert_equal_results(paths, expected)
        assert_equal_results(paths[1:], expected[1:])
        assert repr(paths[1]) == repr(expected[1])
        np.testing.assert_allclose(paths[1:].log_probabilities, expected[1:].log_probabilities)
    np.testing.assert_allclose(restored[1].segment_probabilities, expected[1].segment_probabilities)
    with pytest.raises(ValueError, match="has no input"):
        restored_dropped[0].summarize_segments()


def test_invalid_arguments_are_rejected():
    chain = kbest.Chain(np.zeros((2, 2)))
    with pytest.raises(ValueError, match="k must be"):
        chain.decode_per_segment(np.eye(2), 0)
    with pytest.raises(ValueError, match="distinct must be"):
        chain.decode_per_segment(np.eye(2), 2, "segment")
    with pytest.raises(kbest.NoPathError):
        chain.decode_per_segment([[0, 0], [-np.inf, -np.inf]], 2)
    with pytest.raises(ValueError, match="empty"):
        chain.decode_per_segment(np.zeros((0, 2)), 2)
