"""Lattices against enumeration, and against a Chain padded to the largest step."""

import itertools
import pickle

import numpy as np
import pytest

import kbest


def generate_steps(rng, sizes, forbidden=0.15):
    def draw_scores(*shape):
        return np.where(rng.random(shape) < forbidden, -np.inf, rng.normal(size=shape))

    return [draw_scores(size) for size in sizes], [draw_scores(*shape) for shape in itertools.pairwise(sizes)]


def test_every_method_matches_enumeration(any_table):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        sizes = rng.integers(1, 5, rng.integers(1, 6)).tolist()
        scores, transitions = generate_steps(rng, sizes)
        labels = [rng.choice(list("abc"), size) for size in sizes]
        constraints = {0: labels[0][0]} if seed % 3 == 0 else None
        lattice = pickle.loads(pickle.dumps(kbest.Lattice(scores, transitions, labels)))
        path_scores = {
            states: sum(scores[t][j] + (transitions[t - 1][states[t - 1], j] if t else 0) for t, j in enumerate(states))
            for states in itertools.product(*map(range, sizes))
            if not constraints or labels[0][states[0]] == constraints[0]
        }
        ranked = sorted(
            (states for states in path_scores if path_scores[states] > -np.inf), key=path_scores.get, reverse=True
        )
        total = np.logaddexp.reduce(list(path_scores.values()))
        assert lattice.log_likelihood(constraints=constraints) == pytest.approx(total)
        if not ranked:
            for call in (lattice.decode, lattice.posteriors):
                with pytest.raises(kbest.NoPathError):
                    call(constraints=constraints)
            continue
        labelling = {states: "".join(labels[t][j] for t, j in enumerate(states)) for states in ranked}
        paths = lattice.decode(10**7, constraints=constraints)
        assert paths.states.tolist() == pickle.loads(pickle.dumps(paths)).states.tolist() == list(map(list, ranked))
        assert paths[-1].states.tolist() == paths[-1].trace.tolist() == list(ranked[-1])
        np.testing.assert_allclose(paths.probabilities, [np.exp(path_scores[states] - total) for states in ranked])
        assert [path.score for path in lattice.iter_paths(constraints=constraints)] == paths.scores.tolist()
        distinct_paths = lattice.decode(1000, distinct="labelling", constraints=constraints)
        assert distinct_paths.labellings == list(dict.fromkeys(labelling.values()))
        assert distinct_paths.labelling_mass == pytest.approx(1)
        local = lattice.decode(1000, local=True, constraints=constraints)
        assert local.scores.tolist() == pytest.approx([path.score for path in paths if len(path.differences) < 2])
        for t, actual in enumerate(lattice.posteriors(constraints=constraints)):
            expected = np.bincount([states[t] for states in ranked], paths.probabilities, sizes[t])
            np.testing.assert_allclose(actual, expected, atol=1e-12)
        for path in lattice.sample_paths(5, seed=seed, replace=seed % 2, constraints=constraints):
            assert path.score == pytest.approx(path_scores[tuple(path.states)])


def test_long_lattice_matches_padded_chain(any_table):
    rng = np.random.default_rng(0)
    sizes = np.where(rng.random(600) < 0.02, 30, rng.integers(2, 9, 600))
    scores, transitions = generate_steps(rng, sizes, 0)
    x, steps = np.full((600, 30), -np.inf), np.full((599, 30, 30), -np.inf)
    for t, size in enumerate(sizes):
        x[t, :size] = scores[t]
        if t:
            steps[t - 1, : sizes[t - 1], :size] = transitions[t - 1]
    expected = kbest.Chain(steps).decode(x, 100)
    actual = kbest.Lattice([step.tolist() for step in scores], map(np.asfortranarray, transitions)).decode(100)
    assert np.array_equal(actual.states, expected.states) and actual.states.dtype == np.uint8
    assert actual[7].segments == expected[7].segments and actual[7].differences == expected[7].differences
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-12)
    np.testing.assert_allclose(actual[7].segment_probabilities, expected[7].segment_probabilities, atol=1e-10)


def test_large_step_does_not_pad_other_steps():
    sizes = [2] * 20_000 + [200_000] + [2] * 20_000
    lattice = kbest.Lattice(*generate_steps(np.random.default_rng(0), sizes, 0))
    assert lattice.decode(3).states.shape == (3, 40_001)
    assert lattice.posteriors()[20_000].sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([], []), "empty"),
        (([[0], [0]], []), "2 steps need 1 arrays"),
        (([[0], [0, np.nan]], [[[0, 0]]]), r"scores\[1\]\[1\] is NaN"),
        (([[0], [0, 0]], [[[0], [0]]]), r"transitions\[0\] must have shape \(1, 2\)"),
        (([[0], [0, 0]], [[[0, 0]]], [["a"], ["b"]]), r"labels\[1\] must have one item for each of the 2"),
        (([[0], [], [0]], [[], []]), "zero probability at position 1"),
    ],
)
def test_invalid_step_error_names_the_step(arguments, message):
    with pytest.raises(ValueError, match=message):
        kbest.Lattice(*arguments).decode()
