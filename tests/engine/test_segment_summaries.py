"""`summarize_segments`, against enumeration and against constrained likelihoods."""

import itertools
import pickle

import numpy as np
import oracle
import pytest
import segment_oracle
from segment_oracle import QUANTILE_KEYS, summarize_by_enumeration

import kbest


def check_all_segments(paths, segmentations, level):
    names, length = paths.label_names, paths.states.shape[1]
    rows = [(label, *ends) for label in range(len(names)) for ends in itertools.combinations(range(length + 1), 2)]
    rows += rows[:2]
    summary = paths.summarize_segments(rows[::-1], level)
    expected = [summarize_by_enumeration(segmentations, names[label], *ends, level) for label, *ends in rows[::-1]]
    actual = np.column_stack([summary[key] for key in ("probability", "overlap_probability", *QUANTILE_KEYS)])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11)
    np.testing.assert_allclose(paths.segment_probabilities(rows[::-1]), actual[:, 0], atol=1e-11)


def test_every_segment_matches_enumeration(any_table):
    checked = 0
    for seed in range(120):
        problem = segment_oracle.sample_problem(seed)
        if not (segmentations := segment_oracle.enumerate_segmentations(problem)):
            continue
        model, count, n = problem.model, None, len(problem.scores)
        trellis = model.prepare(problem.x, constraints=problem.constraints)
        if seed % 4 == 0:
            label = model.label_names[0]
            count = label, segment_oracle.count_segments(segmentations[0][0], label)
            segmentations = [row for row in segmentations if segment_oracle.count_segments(row[0], label) == count[1]]
        elif seed % 4 == 1 and not model.silent.any():
            trellis = trellis.with_band(np.zeros(n, np.int32), np.full(n, model.n_states, np.int32))
        check_all_segments(model.decode(trellis, count=count), segmentations, [0.9, 0.5, 0.2, 0.99, 0.6][seed % 5])
        checked += 1
    assert checked > 80


@pytest.mark.parametrize("scale", [1, 30, 900])
def test_lattices_and_extreme_scores_match_enumeration(scale):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        scores, transitions = scale * rng.normal(size=(4, 3)), scale * rng.normal(size=(3, 3, 3))
        chain = kbest.Chain(transitions, labels="aba", segment_starts=set())
        problem = oracle.Problem(chain, scores, np.zeros(3), transitions, np.zeros(3), scores, np.zeros(3, bool))
        for paths in (chain.decode(scores), kbest.Lattice(scores, transitions, ["aba"] * 4).decode()):
            check_all_segments(paths, segment_oracle.enumerate_segmentations(problem), 0.8)


def create_long_problem(seed):
    rng = np.random.default_rng(seed)
    if seed == 0:
        tokens = rng.integers(1, 9, 600)
        x = rng.normal(size=(1500, 9))
        x[np.arange(1500), np.repeat(tokens, [2, 3] * 300)] += 4
        return kbest.ctc.chain(tokens), x
    m = [2, 3, 8, 21][seed % 4]
    x = rng.normal(size=(900, m)) + [0.3, 40][seed // 5] * (np.arange(900)[:, None] // 200 % m == np.arange(m))
    return kbest.Chain(np.where(np.eye(m), 0, [-6, -900][seed // 5]), labels=[j % 3 for j in range(m)]), x


@pytest.mark.parametrize("seed", range(8))
def test_long_inputs_match_constrained_likelihoods(seed, any_table):
    model, x = create_long_problem(seed)
    path = model.decode(x)[0]
    summary = path.summarize_segments(0.8)
    np.testing.assert_allclose(summary["probability"], path.segment_probabilities, rtol=1e-9)
    posteriors, log_z = model.posteriors(x, by="label"), model.log_likelihood(x)

    def compute_probability(start, stop, labels):
        if start < 0 or stop > len(x):
            return 0
        return np.exp(model.log_likelihood(x, constraints={range(start, stop): labels}) - log_z)

    for index in np.random.default_rng(seed).permutation(len(summary["label"]))[: 2 if seed == 0 else 4]:
        label, start, stop = (summary[key][index].item() for key in ("label", "start", "stop"))
        expected = 1 - compute_probability(start, stop, set(model.label_names) - {label})
        assert summary["overlap_probability"][index] == pytest.approx(expected, abs=1e-9)
        others = np.delete(posteriors[start:stop], model.label_names.index(label), axis=1).sum(axis=1)
        anchor = start + others.argmin()
        for key, quantile in zip(QUANTILE_KEYS, [0.1, 0.9] * 2, strict=True):
            t, total = summary[key][index], 1 - others.min()
            if key.startswith("start"):
                below, at = (compute_probability(low, anchor + 1, label) / total for low in (t - 1, t))
            else:
                below, at = (1 - compute_probability(anchor, high, label) / total for high in (t, t + 1))
            assert below < quantile <= at


def test_columns_of_a_path():
    path = kbest.Chain(np.zeros((2, 2)), labels=[1, "b"]).decode([[3, 0], [0, 1], [0, 2]])[0]
    summary = pickle.loads(pickle.dumps(path)).summarize_segments()
    assert list(summary) == ["label", "start", "stop", "probability", "overlap_probability", *QUANTILE_KEYS]
    assert list(zip(summary["label"], summary["start"], summary["stop"], strict=True)) == path.segments
    assert summary["probability"] == pytest.approx(path.segment_probabilities, rel=1e-12)


def test_invalid_arguments_are_rejected():
    paths = kbest.Chain(np.zeros((2, 2))).decode(np.eye(2))
    assert {len(column) for column in paths.summarize_segments([]).values()} == {0}
    for level in (0, 1, 90, np.nan):
        with pytest.raises(ValueError, match="level must be above 0 and below 1"):
            paths[0].summarize_segments(level)
    with pytest.raises(ValueError, match=r"rows\[0\] is \[0, 1, 3\]"):
        paths.summarize_segments([[0, 1, 3]])
    with pytest.raises(ValueError, match="has no input"):
        paths.drop_input()[0].summarize_segments()
