"""`filter` and a stream's `filtered`, against the posteriors of each prefix."""

import numpy as np
import pytest
from oracle import NEG_INF, run_forward_backward, sample_problem

import kbest


def compute_reference_row(problem, t):
    """Return the filtered distribution at position `t`, or None if no path reaches it."""
    prefix = problem._replace(scores=problem.scores[: t + 1], end=np.where(problem.silent, NEG_INF, 0))
    posteriors = run_forward_backward(prefix)[1]
    return None if posteriors is None else posteriors[-1]


def test_each_row_equals_last_posterior_of_prefix():
    checked = impossible = 0
    for seed in range(200):
        problem = sample_problem(seed, m=[None, 11][seed % 5 == 0])
        model, x, mask = problem.model, problem.x, problem.constraints
        rows = [compute_reference_row(problem, t) for t in range(len(x))]
        infeasible_positions = [t for t, row in enumerate(rows) if row is None]
        if infeasible_positions:
            with pytest.raises(kbest.NoPathError) as error:
                model.filter(x, constraints=mask)
            assert error.value.position == infeasible_positions[0]
            impossible += 1
            continue
        np.testing.assert_allclose(model.filter(x, constraints=mask), rows, atol=1e-12)
        members = np.array([[label == name for name in model.label_names] for label in model.labels])
        np.testing.assert_allclose(model.filter(x, by="label", constraints=mask), np.array(rows) @ members, atol=1e-12)
        stream = model.stream(1 + seed % 2, filtering=True)
        for t, row in enumerate(rows):
            stream.push(x[t : t + 1], None if mask is None else mask[t : t + 1])
            np.testing.assert_allclose(stream.filtered, row, atol=1e-12)
        checked += 1
    assert checked > 100
    assert impossible > 10


@pytest.mark.parametrize("seed", range(12))
def test_long_inputs_with_wide_score_range_match_reference(seed):
    problem = sample_problem(seed, n=700, m=5, model_type="chain", silent=seed % 3 == 0, density=1.0, masked=False)
    scores = np.random.default_rng(seed).normal(size=(700, 5)) * [1, 30, 1000][seed // 4]
    scores[:300] /= 1000  # so that the first underflow comes late
    rows = problem.model.filter(scores)
    stream = problem.model.stream(filtering=True)
    for t in (0, 10, 400, 699):
        expected = compute_reference_row(problem._replace(scores=scores), t)
        stream.push(scores[stream.length : t + 1])
        np.testing.assert_allclose([rows[t], stream.filtered], [expected] * 2, atol=1e-9)


@pytest.mark.parametrize("mask", [NEG_INF, -1e4, -1e30])
def test_underflowed_state_is_recovered(mask):
    chain = kbest.Chain([[0, mask], [mask, 0]])
    x = np.repeat([[0, -5], [-5, 0]], [600, 601], axis=0)
    behind = np.cumsum(x[:, 0] - x[:, 1])
    expected = np.exp(-np.logaddexp(0, behind))
    np.testing.assert_allclose(chain.filter(x)[:, 1], expected, atol=1e-10)
    stream = chain.stream(max_lag=3, filtering=True)
    for chunk in np.array_split(x, 7):
        stream.push(chunk)
    assert stream.filtered[1] == pytest.approx(expected[-1])


def test_row_offsets_are_ignored_and_precision_loss_raises():
    chain, x = kbest.Chain([[0, -3], [-3, 0]]), np.array([[0, 1], [0, 0], [2, 1.0]])
    np.testing.assert_allclose(chain.filter(x + np.array([[0], [-1e30], [0]])), chain.filter(x))
    with pytest.raises(ValueError, match=r"position 1 .* lengths="):
        kbest.Chain([[0, -1e30], [-1e30, 0]]).filter([[0.5, NEG_INF], [NEG_INF, 0], [0, 0]])


def test_filtered_reports_unmet_preconditions():
    chain = kbest.Chain(np.zeros((2, 2)))
    with pytest.raises(ValueError, match="filtering=True"):
        _ = chain.stream().filtered
    with pytest.raises(ValueError, match="empty"):
        _ = chain.stream(filtering=True).filtered
    with pytest.raises(ValueError, match="by must be"):
        chain.filter(np.zeros((1, 2)), by="position")
