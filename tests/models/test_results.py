"""Paths as a sequence, their probabilities, and their copies and pickles."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from oracle import enumerate_paths, sample_problem, sum_segment_probabilities
from small_models import SILENT_STATE_HMM, TWO_STATE_HMM, sample_dna

import kbest
from kbest._engine.forward_backward import forward


@pytest.mark.parametrize("options", [{}, {"distinct": "labelling"}, {"method": "tree"}])
def test_within_keeps_the_path_at_exactly_that_distance(options):
    rng = np.random.default_rng(0)
    for _ in range(30):
        chain, x = kbest.Chain(rng.normal(size=(3, 3))), rng.normal(size=(6, 3))
        scores = chain.decode(x, 6, **options).scores
        assert len(chain.decode(x, within=scores[0] - scores[4], **options)) == 5
        assert len(chain.decode(x, within=scores[0] - scores[4] - 1e-9, **options)) == 4


@pytest.mark.parametrize("method", ["lazy", "tree", "matrix"])
@pytest.mark.parametrize("count", [None, kbest.SegmentCount("a", 3)])
def test_long_traces_include_silent_hub_state(method, count):
    paths = pickle.loads(pickle.dumps(SILENT_STATE_HMM.decode(sample_dna(3000), 30, method=method, count=count)))
    assert len({path.trace.tobytes() for path in paths}) == 30
    for path in paths:
        assert path.trace[::2].tolist() == [2] * 3000
        assert path.trace[1::2].tolist() == path.states.tolist()


def test_paths_behave_as_a_sequence():
    paths = TWO_STATE_HMM.decode("ACGTAC", 4)
    assert paths[1] in paths and paths[0] not in paths[1:]
    assert paths.index(paths[2]) == 2
    assert len({*paths, *paths[::-1]}) == 4
    reversed_table = paths.segment_table(ranks=range(3, -1, -1))
    assert [rank for rank, _ in itertools.groupby(reversed_table[:, 0])] == [3, 2, 1, 0]


def test_modifying_scores_in_place_does_not_change_probabilities():
    paths = TWO_STATE_HMM.decode("ACGTAC", 4)
    before, scores = paths.probabilities, paths.scores
    scores -= scores[0]
    assert np.array_equal(paths.probabilities, before)


def test_segment_and_log_probabilities_match_enumeration():
    compared_count = 0
    for seed in range(40):
        problem = sample_problem(seed)
        if not (path_scores := enumerate_paths(problem)):
            continue
        total = np.logaddexp.reduce(list(path_scores.values()))
        probabilities = sum_segment_probabilities(problem, path_scores)
        paths = problem.model.decode(problem.x, 4, constraints=problem.constraints)
        expected = [[probabilities[segment] for segment in path.segments] for path in paths]
        np.testing.assert_allclose(paths[-1].segment_probabilities, expected[-1])
        np.testing.assert_allclose(paths.segment_probabilities(paths.segment_table()[:, 1:]), np.concatenate(expected))
        np.testing.assert_allclose(paths.log_probabilities, paths.scores - total, atol=1e-12)
        compared_count += 1
    assert compared_count > 20


@pytest.mark.parametrize("row", [[2, 0, 1], [-1, 0, 1], [0, -1, 1], [0, 2, 2], [0, 0, 5], [0, 0.5, 1], [0, 1]])
def test_invalid_segment_row_is_rejected(row):
    with pytest.raises(ValueError, match="rows"):
        TWO_STATE_HMM.decode("ACGT").segment_probabilities([row])


def test_stream_result_has_no_segment_probabilities():
    stream = TWO_STATE_HMM.stream()
    stream.push("ACGT")
    with pytest.raises(ValueError, match="a stream does not retain its input"):
        _ = stream.finish()[0].segment_probabilities


@pytest.mark.parametrize("count", [None, kbest.SegmentCount("a", 1)])
def test_pickled_result_gives_the_same_probabilities(count):
    compared_count = 0
    for seed in range(60):
        problem = sample_problem(seed, n=5)
        options = {"constraints": problem.constraints, "count": count}
        if "a" not in problem.model.labels or problem.model.log_likelihood(problem.x, **options) == -np.inf:
            continue
        paths = problem.model.decode(problem.x, 9, **options)
        restored = pickle.loads(pickle.dumps(paths))
        for clone in (restored[:], restored, pickle.loads(pickle.dumps(restored))):
            np.testing.assert_allclose(clone.probabilities, paths.probabilities, rtol=1e-12)
            np.testing.assert_allclose(clone.labelling_probabilities, paths.labelling_probabilities, rtol=1e-12)
            np.testing.assert_allclose(clone[-1].segment_probabilities, paths[-1].segment_probabilities, rtol=1e-12)
        compared_count += 1
    assert compared_count > 20


def test_pickling_computes_no_probability_and_stores_the_model_once(monkeypatch):
    x = np.ma.array(np.arange(300) % 4, mask=np.arange(300) == 7)
    results = TWO_STATE_HMM.decode_batch([sample_dna(300), x], 1000)
    with monkeypatch.context() as patched:
        patched.delattr(forward, "compute_log_z")
        copies = pickle.loads(pickle.dumps(results))
    assert copies[0]._cache["input"]["table"] is copies[1]._cache["input"]["table"]
    for restored, paths in zip(copies, results, strict=True):
        assert np.array_equal(restored.probabilities, paths.probabilities)
        assert np.array_equal(restored[:5].labelling_probabilities, paths[:5].labelling_probabilities)


def decode_example(name):
    rng = np.random.default_rng(0)
    chain, x = kbest.Chain(rng.normal(size=(9, 9))), rng.normal(size=(3000, 9))
    match name:
        case "chain":
            return chain.decode(x, 3), x.nbytes
        case "count":
            return chain.decode(x.astype(np.float32), 3, count=kbest.SegmentCount(0, 4)), x.nbytes / 2
        case "ctc":
            return kbest.ctc.chain(rng.integers(1, 9, 100)).decode(x[:1000], 3), x[:1000].nbytes
        case "lattice":
            steps = rng.normal(size=(299, 9, 9))
            return kbest.Lattice(x[:300], steps).decode(3, constraints={5: 2}), 3 * steps.nbytes
        case "family":
            family = kbest.emissions.Gaussian(np.arange(20.0), variances=np.ones(20))
            return kbest.HMM(np.full((20, 20), 0.05), family).decode(x.ravel(), 3), x.nbytes


@pytest.mark.parametrize("name", ["chain", "count", "ctc", "lattice", "family"])
def test_copies_compute_every_probability_and_pickles_stay_near_the_input_size(name):
    paths, input_size = decode_example(name)
    data = pickle.dumps(paths)
    assert len(data) < 1.5 * input_size
    segment_probabilities = paths[2].segment_probabilities
    for clone in (
        copy.copy(paths),
        copy.deepcopy(paths),
        pickle.loads(data),
        pickle.loads(pickle.dumps(pickle.loads(data))),
    ):
        assert np.array_equal(clone.states, paths.states) and np.array_equal(clone.scores, paths.scores)
        np.testing.assert_allclose(clone.log_probabilities, paths.log_probabilities, rtol=1e-10)
        np.testing.assert_allclose(clone.labelling_probabilities, paths.labelling_probabilities, rtol=1e-9)
        np.testing.assert_allclose(clone[2].segment_probabilities, segment_probabilities, rtol=1e-9)


def test_drop_input_keeps_paths_and_their_probabilities_only():
    x = np.random.default_rng(0).normal(size=(2000, 20))
    paths = kbest.Chain(np.zeros((20, 20))).decode(x, 2)
    data = pickle.dumps(paths.drop_input())
    assert len(data) < x.nbytes / 20
    assert np.array_equal(pickle.loads(data).log_probabilities, paths.log_probabilities)
    with pytest.raises(ValueError, match="drop_input"):
        _ = pickle.loads(data)[0].segment_probabilities
    assert len(paths[0].segment_probabilities) == len(paths[0].segments)


def test_copies_of_a_peek_keep_its_states_after_later_pushes():
    stream, reference = TWO_STATE_HMM.stream(3), TWO_STATE_HMM.stream(3)
    stream.push("ACGTTTGCA")
    reference.push("ACGTTTGCA")
    clones = pickle.loads(pickle.dumps(stream.peek())), copy.deepcopy(stream.peek()), stream.peek().drop_input()
    stream.push("GGGGGGGG")
    for clone in clones:
        assert np.array_equal(clone.states, reference.finish().states)


@pytest.mark.parametrize("ranks", [range(-3), range(-1, -3), range(10, 0, -2), range(4, -1, -3), range(1, 99, 2)])
def test_segment_table_has_exactly_the_existing_ranks_of_a_range(ranks):
    paths = TWO_STATE_HMM.decode(sample_dna(20), 6)
    table = paths.segment_table(ranks=ranks)
    assert list(dict.fromkeys(table[:, 0].tolist())) == [rank for rank in ranks if rank < 6]
