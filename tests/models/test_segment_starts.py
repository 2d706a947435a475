"""`blank_label` and `segment_starts`."""

import copy
import pickle

import numpy as np
import oracle
import pytest
import segment_oracle

import kbest

OPTIONS = {"labels": ["O", "PER", "PER"], "blank_label": "O", "segment_starts": {1}}
SCORES = np.log(np.eye(3)[[1, 2, 1, 1, 0, 2]] * 0.7 + 0.1)
SEGMENTS = [("PER", 0, 2), ("PER", 2, 3), ("PER", 3, 4), ("O", 4, 5), ("PER", 5, 6)]


def create_hmm():
    return kbest.HMM(np.full((3, 3), 1 / 3), np.eye(3) * 0.7 + 0.1, alphabet="obi", **OPTIONS)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (create_hmm(), "bibboi"),
        (create_hmm().fit(["bibboi"], max_iterations=2).model, "bibboi"),
        (kbest.Chain(np.zeros((3, 3)), **OPTIONS), SCORES),
        (kbest.Chain.from_edges(*np.divmod(np.arange(9), 3), np.zeros(9), n_states=3, **OPTIONS), SCORES),
    ],
)
def test_options_are_retained_by_copies_pickles_and_files(model, x, tmp_path):
    model.save(tmp_path / "model.json")
    assert '"version": 3' in (tmp_path / "model.json").read_text()
    for restored in (model, copy.copy(model), pickle.loads(pickle.dumps(model)), kbest.load(tmp_path / "model.json")):
        assert (restored.blank_label, restored.segment_starts.tolist()) == ("O", [False, True, False])
        paths = pickle.loads(pickle.dumps(restored.decode(x)))
        assert paths[0].segments == SEGMENTS
        assert paths.outputs == [("PER",) * 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blank_label": "x"}, "blank_label: the label 'x' is not one of"),
        ({"segment_starts": {3}}, "segment_starts.* state indices must be from 0 to 2"),
        ({"segment_starts": [True, False]}, "segment_starts"),
        ({"segment_starts": {2}, "silent": {2}}, "segment_starts contains the silent state 2"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        kbest.Chain(np.zeros((3, 3)), **options)


def test_segments_of_all_paths_and_of_streams_match_the_definition():
    for seed in range(60):
        problem = segment_oracle.sample_problem(seed, n=30, masked=False, density=1)
        if not oracle.has_path(problem):
            continue
        model, paths = problem.model, problem.model.decode(problem.x, 20)
        for rank, path in enumerate(paths):
            expected = segment_oracle.find_segments(model, path.states)
            assert path.segments == expected
            assert path.output == tuple(label for label, _, _ in expected)
            clipped = [(label, max(start, 7), min(stop, 19)) for label, start, stop in expected]
            assert path.segments_between(7, 19) == [row for row in clipped if row[1] < row[2]]
            rows = paths.segment_table(ranks=range(rank, rank + 1))[:, 1:].tolist()
            assert [(model.label_names[label], start, stop) for label, start, stop in rows] == expected
        stream = model.stream(3)
        stream.push(problem.x)
        for path in (tails := stream.finish()):
            expected = segment_oracle.find_segments(model, path.states)
            assert path.segments == [
                (label, start + tails.offset, stop + tails.offset) for label, start, stop in expected
            ]


def test_counts_and_labelling_probabilities_match_enumeration():
    for seed in range(200):
        problem = segment_oracle.sample_problem(seed)
        if not (segmentations := segment_oracle.enumerate_segmentations(problem)):
            continue
        model, x, constraints, n = problem.model, problem.x, problem.constraints, len(problem.scores)
        label = model.label_names[seed % len(model.label_names)]
        counts = [segment_oracle.count_segments(segments, label) for segments, _ in segmentations]
        expected = np.bincount(counts, np.exp([score for _, score in segmentations]), n + 2)
        actual = model.segment_counts(x, label, constraints=constraints)
        np.testing.assert_allclose(np.pad(actual, (0, n + 2 - len(actual))), expected / expected.sum(), atol=1e-12)
        likelihoods = [model.log_likelihood(x, constraints=constraints, count=(label, count)) for count in range(n + 2)]
        np.testing.assert_allclose(np.exp(likelihoods), expected, rtol=1e-10)
        assert model.decode(x, len(segmentations), constraints=constraints).labelling_mass == pytest.approx(1)


def test_builder_flags_the_first_state_of_a_duration():
    builder = kbest.ModelBuilder("ab")
    builder.add_state("gap", [1, 0])
    builder.add_state("codon", [0, 1], duration=kbest.Duration.explicit({3: 1}), starts_segment=True)
    builder.add_state("next", [0, 1], "codon", duration=kbest.Duration.explicit({3: 1}), starts_segment=True)
    for source, target in [("gap", "codon"), ("codon", "next"), ("next", "gap"), (builder.START, "gap")]:
        builder.add_transition(source, target, 1)
    path = pickle.loads(pickle.dumps(builder)).build(blank_label="gap").decode("abbbbbba")[0]
    assert path.segments[1:3] == [("codon", 1, 4), ("codon", 4, 7)]
    assert path.output == ("codon", "codon")
    builder.add_state("repeat", [0, 1], duration=kbest.Duration.at_least(1, 0.5), starts_segment=True)
    with pytest.raises(ValueError, match="'repeat' has starts_segment=True, but its duration repeats"):
        builder.build()
