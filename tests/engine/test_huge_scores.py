"""Finite masks, padding and other scores large enough to cause loss of precision."""

import pickle

import numpy as np
import oracle
import pytest

import kbest


@pytest.mark.parametrize("options", [{}, {"distinct": "labelling"}, {"method": "tree"}])
def test_minimum_float_is_valid_score_and_overflowing_paths_are_excluded(options):
    lowest = np.finfo(float).min
    chain = kbest.Chain(np.zeros((2, 2)))
    assert chain.decode([[0, lowest]], 5, **options).scores.tolist() == [0, lowest]
    assert chain.decode([[lowest, lowest], [0, lowest]], 5, **options).scores.tolist() == [lowest, lowest]


@pytest.mark.parametrize(("n", "low"), [(2, -1.7e308), (40, -1e307), (600, -5e305)])
def test_log_likelihood_overflows_to_negative_infinity(n, low):
    chain, x = kbest.Chain(np.zeros((2, 2))), np.full((n, 2), low)
    assert chain.log_likelihood(x) == -np.inf
    assert chain.log_likelihood_batch([x] * 8).tolist() == [-np.inf] * 8


@pytest.mark.parametrize("low", [-1e9, -1e12, -1e30])
def test_posteriors_are_normalized_when_all_paths_have_large_penalty(low):
    chain = kbest.Chain([[0, -np.inf], [-np.inf, 0]])
    x = np.array([[0, low], [low, 0], [low, 0], [0, low]])
    np.testing.assert_allclose(chain.posteriors(x), 0.5, rtol=1e-12)
    np.testing.assert_allclose(chain.segment_counts(x, 0), [0.5, 0.5], rtol=1e-12)


def test_segment_counts_are_normalized_with_large_scores():
    rng = np.random.default_rng(0)
    for _ in range(40):
        chain = kbest.Chain(np.where(np.eye(2), 1e37 * rng.normal(size=2), -np.inf))
        assert chain.segment_counts(1e37 * rng.normal(size=(254, 2)), 0).sum() == pytest.approx(1)
    for _ in range(40):
        x = np.where(rng.random((254, 1)) < 0.2, -1e30, rng.normal(size=(254, 1)))
        assert kbest.Chain([[-1e30]]).segment_counts(x, 0).tolist() == [0, 1]


@pytest.mark.parametrize("shared", [-1e30, -1e12, 1e12])
@pytest.mark.parametrize("m", [3, 40])
def test_row_offset_does_not_change_log_space_posteriors(shared, m):
    rng = np.random.default_rng(m)
    chain, x = kbest.Chain(np.where(np.eye(m), 0, -np.inf)), rng.normal(size=(12, m))
    x[2, 0], x[9, 1:], x[5] = -2000, -2000, 0  # state 0 underflows in the scaled recursion, then recovers
    expected = np.exp(x.sum(axis=0) - np.logaddexp.reduce(x.sum(axis=0)))
    x[5] = shared
    np.testing.assert_allclose(chain.posteriors(x), np.broadcast_to(expected, x.shape), atol=1e-10)


MASKS = [-1e4, -1e9, -1e30, float(np.finfo(np.float32).min)]


def apply_finite_masks(problem, mask):
    """Return the Chain and input of `problem` with -inf replaced by `mask`. Silent states cannot form cycles."""

    def replace_infinities(scores):
        return np.where(scores == -np.inf, mask, scores)

    transitions = replace_infinities(problem.transitions)
    transitions[..., np.tril(np.outer(problem.silent, problem.silent))] = -np.inf
    options = {"end": replace_infinities(problem.end), "silent": problem.silent, "labels": problem.model.labels}
    return kbest.Chain(transitions, replace_infinities(problem.start), **options), replace_infinities(problem.scores)


@pytest.mark.parametrize("mask", MASKS)
def test_finite_masks_match_negative_infinity(mask, any_table):
    checked = 0
    for seed in range(60):
        n = 40 if seed % 4 == 0 else None
        problem = oracle.sample_problem(seed, n=n, model_type=["chain", "varying"][seed % 3 == 0], masked=False)
        hard_masked, x = problem.model, problem.x
        if not oracle.has_path(problem):
            continue
        soft_masked, y = apply_finite_masks(problem, mask)
        checked += 1
        for options in ({}, {"distinct": "labelling"}, {"method": "tree"}):
            expected, actual = hard_masked.decode(x, 12, **options), soft_masked.decode(y, 12, **options)
            np.testing.assert_allclose(actual.scores[: len(expected)], expected.scores, atol=1e-10)
            assert (actual.scores[len(expected) :] < mask / 2).all()
            np.testing.assert_allclose(actual.probabilities[: len(expected)], expected.probabilities, atol=1e-10)
            assert actual.probabilities.sum() <= 1 + 1e-12 and actual.labelling_mass == pytest.approx(
                expected.labelling_mass
            )
        posteriors = hard_masked.posteriors(x)
        np.testing.assert_allclose(soft_masked.posteriors(y), posteriors, atol=1e-10)
        np.testing.assert_allclose(soft_masked.posteriors_batch([y] * 8)[7], posteriors, atol=1e-10)
        np.testing.assert_allclose(soft_masked.log_likelihood_batch([y] * 8), hard_masked.log_likelihood(x), atol=1e-10)
        np.testing.assert_allclose(soft_masked.best_paths([y] * 8).scores, hard_masked.decode(x).scores[0], atol=1e-10)
        np.testing.assert_allclose(soft_masked.expected_counts([y] * 8).emissions[3], posteriors, atol=1e-10)
        counts = hard_masked.segment_counts(x, hard_masked.label_names[0])
        np.testing.assert_allclose(
            soft_masked.segment_counts(y, hard_masked.label_names[0])[: len(counts)], counts, atol=1e-10
        )
        assert (soft_masked.sample_paths(y, 20, seed=seed).scores > mask / 2).all()
        samples = soft_masked.sample_paths(y, 20, replace=False, seed=seed)
        assert samples.scores[0] > mask / 2 and samples.probabilities.sum() <= 1 + 1e-12
        stream = soft_masked.stream()
        stream.push(y)
        assert stream.finish().scores == pytest.approx(hard_masked.decode(x).scores)
        np.testing.assert_allclose(soft_masked.filter(y), hard_masked.filter(x), atol=1e-10)
        best = hard_masked.decode(x, 2)
        if len(best) == 1 or best.scores[0] > best.scores[1] + 1e-9:
            local = hard_masked.decode(x, 12, local=True).scores
            np.testing.assert_allclose(soft_masked.decode(y, len(local), local=True).scores, local, atol=1e-10)
            np.testing.assert_allclose(soft_masked.decode(y)[0].segment_probabilities, best[0].segment_probabilities)
        gains = np.random.default_rng(seed).random(
            (len(x), len(hard_masked.label_names))
        )  # no ties, unlike the posteriors
        assert soft_masked.annotate(y, posteriors=gains) == hard_masked.annotate(x, posteriors=gains)
        for method in ("optimal_accuracy", "one_best", "viterbi"):
            assert hard_masked.labelling_log_likelihood(x, soft_masked.annotate(y, method=method)) > -np.inf
    assert checked > 30


@pytest.mark.parametrize("mask", MASKS)
def test_fully_masked_input_is_correct_or_raises_precision_error(mask):
    accepted_count = rejected_count = 0
    for seed in range(300):
        problem = oracle.sample_problem(seed, model_type="chain", density=0.3, silent=False, masked=False)
        if oracle.has_path(problem):
            continue
        soft_masked, y = apply_finite_masks(problem, mask)
        moderate, z = apply_finite_masks(problem, -300.0)  # same ranking, without loss of precision
        for call in (lambda m, x: m.posteriors(x), lambda m, x: m.decode(x, 1).probabilities):
            try:
                actual = call(soft_masked, y)
            except ValueError as error:
                assert "at position" in str(error) and "lengths=" in str(error)
                rejected_count += 1
            else:
                np.testing.assert_allclose(actual, call(moderate, z), atol=1e-5)
                accepted_count += 1
    assert rejected_count if mask < -1e9 else accepted_count and not rejected_count


def test_annotation_excludes_masked_transitions():
    chain = kbest.Chain([[0, 0, -1e4], [0, 0, 0], [0, 0, 0]], [0, 0, -1e4], labels="OBI")
    assert chain.annotate([[3, 3, 2], [3, 1, 2], [1, 1, 3]]) == "BII"


@pytest.mark.parametrize("mask", [-np.inf, -1e4])
def test_long_annotation_maximizes_gain_over_allowed_transitions(mask):
    """The input spans two blocks. The unconstrained maximum would often use a masked transition."""
    n, m, rng = 9000, 64, np.random.default_rng(0)
    is_allowed = np.eye(m, dtype=bool) | (rng.random((m, m)) < 0.2)
    gains = rng.random((n, m))
    chain = kbest.Chain(np.where(is_allowed, 0, mask), labels=range(m))
    labels = np.array(chain.annotate(np.zeros((n, m)), posteriors=gains))
    best, steps = gains[0], np.where(is_allowed, 0, -np.inf)
    for row in gains[1:]:
        best = (best[:, None] + steps).max(axis=0) + row
    assert is_allowed[labels[:-1], labels[1:]].all()
    assert gains[np.arange(n), labels].sum() == pytest.approx(best.max(), abs=1e-8)


def test_annotation_allows_large_penalty_offset_by_emissions():
    x = np.repeat([[0, -50.0], [-50, 0]], 300, axis=0)
    assert kbest.Chain([[0, -1e4], [-1e4, 0]], labels="ab").annotate(x) == "a" * 300 + "b" * 300


@pytest.mark.parametrize("padding", MASKS[1:])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_padding_rows_cause_no_precision_loss(padding, dtype):
    chain, baseline = kbest.Chain([[0, -3], [-3, 0]]), np.array([[0, 1], [0, 1], [0, 0], [0, 0]], dtype)
    x, expected = baseline.copy(), chain.decode(baseline, 3)
    x[2:] = padding
    for paths in (
        chain.decode(x, 3),
        chain.decode_batch([x] * 8, 3)[0],
        pickle.loads(pickle.dumps(chain.decode(x, 3))),
    ):
        assert paths.states.tolist() == expected.states.tolist()
        np.testing.assert_allclose(paths.probabilities, expected.probabilities, rtol=1e-12)
        np.testing.assert_allclose(paths[1:].scores, expected.scores[1:] + 2 * float(x[2, 0]), rtol=1e-15)
    assert chain.decode(x, 3, method="tree").states[:2].tolist() == expected.states[:2].tolist()
    best = chain.best_paths([x] * 8)
    assert best.states.tolist() == [1] * 32 and best.scores[0] == chain.decode(x)[0].score
    assert chain.log_likelihood(x) == pytest.approx(chain.log_likelihood(baseline) + 2 * float(x[2, 0]), rel=1e-15)


def test_padded_transitions_raise_with_position():
    steps = np.zeros((4, 2, 2))
    steps[2:] = -1e30
    chain, x = kbest.Chain(np.zeros((2, 2))), (np.random.default_rng(0).random((5, 2)), steps)
    with pytest.raises(ValueError, match=r"position 3 .* lengths="):
        chain.decode(x)
    assert isinstance(chain.decode_batch([x] * 8, on_error="return")[0], ValueError)
    with pytest.raises(ValueError, match=r"input 0: .* lengths="):
        chain.best_paths([x] * 8)
    assert chain.decode_batch([x], lengths=[3])[0].scores[0] == chain.decode(x[0][:3]).scores[0]


def test_uniformly_scaled_scores_preserve_ranking():
    rng = np.random.default_rng(0)
    transitions, x = rng.normal(size=(3, 3)), rng.normal(size=(20, 3))
    actual = kbest.Chain(transitions * 1e25).decode(x * 1e25, 5)
    assert actual.states.tolist() == kbest.Chain(transitions).decode(x, 5).states.tolist()
