"""Expected counts of a Chain against finite differences, and scores by column or by block."""

import pickle

import numpy as np
import oracle
import pytest

import kbest
from kbest._engine.forward_backward.emission_counts import PosteriorBlocks
from kbest.inference.batching import Batch
from kbest.inference.expected_counts import compute_expected_counts, read_all_inputs


@pytest.mark.parametrize("weight", [1e-9, 1e-80, 1e-300])
@pytest.mark.parametrize("copies", [1, 16])
def test_tiny_weights_scale_expected_counts(weight, copies):
    hmm, xs = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.1, 0.9]]), [[0, 0, 1, 1, 1, 0]] * copies
    *baseline, totals = hmm.expected_counts(xs)
    *weighted, weighted_totals = hmm.expected_counts(xs, weights=[weight] * copies)
    for actual_item, expected_item in zip(weighted, baseline, strict=True):
        np.testing.assert_allclose(actual_item / weight, expected_item, rtol=1e-12)
    np.testing.assert_allclose(weighted_totals, totals, rtol=1e-12)


def compute_finite_differences(function, values, step=1e-6):
    actual = np.zeros(values.shape)
    for index in zip(*np.nonzero(values > -np.inf), strict=True):
        increased, decreased = values.copy(), values.copy()
        increased[index] += step
        decreased[index] -= step
        actual[index] = (function(increased) - function(decreased)) / (2 * step)
    return actual


@pytest.mark.parametrize("seed", range(30))
def test_expected_counts_equal_gradient_of_log_z(seed, any_table):
    rng = np.random.default_rng(seed)
    problem = oracle.sample_problem(seed, model_type=["chain", "varying"][seed % 3 == 0], density=0.8, masked=False)
    (n, m), copies = problem.scores.shape, [1, 9][seed % 2]
    columns = rng.integers(3, size=m) if seed % 4 < 2 else None
    order = rng.permutation(m * m)
    edges = [endpoints[order] for endpoints in np.divmod(np.arange(m * m), m)]
    legal = ~np.tril(np.outer(problem.silent, problem.silent))[edges[0], edges[1]]
    edges = [endpoints[legal] for endpoints in edges]
    parameters = {
        "transitions": problem.transitions[..., edges[0], edges[1]],
        "start": problem.start,
        "end": problem.end,
        "emissions": rng.normal(size=(copies, n, m if columns is None else 4)),
    }
    weights = rng.random(copies)

    def create_chain(transitions, start, end, emissions):
        options = {"start": start, "end": end, "silent": problem.silent, "columns": columns}
        return kbest.Chain.from_edges(*edges, transitions, n_states=m, **options)

    counts = create_chain(**parameters).expected_counts(parameters["emissions"], weights=weights)
    assert np.isfinite(counts.log_likelihoods).all()
    for name, values in parameters.items():

        def compute_weighted_log_z(changed, name=name):
            arguments = parameters | {name: changed}
            return weights @ create_chain(**arguments).log_likelihood_batch(arguments["emissions"])

        np.testing.assert_allclose(
            getattr(counts, name), compute_finite_differences(compute_weighted_log_z, values), atol=1e-7, err_msg=name
        )


@pytest.mark.parametrize("copies", [1, 9])
def test_input_without_path_has_zero_gradient(copies, any_table):
    chain = kbest.Chain([[0, -np.inf], [-np.inf, 0]])
    x = np.array([[0, -np.inf], [0, 0], [-np.inf, 0]])
    counts = chain.expected_counts(np.stack([x] * copies))
    assert counts.log_likelihoods.tolist() == [-np.inf] * copies
    for name in ("start", "transitions", "end", "emissions"):
        assert not getattr(counts, name).any(), name


def test_gradient_layout_matches_batch_layout():
    rng = np.random.default_rng(0)
    chain, lengths = kbest.Chain(rng.normal(size=(5, 5))), rng.integers(1, 8, 40)
    padded = rng.normal(size=(40, 7, 5)).astype(np.float32)
    listed = [x[:length] for x, length in zip(padded, lengths, strict=True)]
    for x, length in zip(padded, lengths, strict=True):
        x[length:] = np.nan
    counts = chain.expected_counts(padded, lengths=lengths)
    for x, gradient, unpadded_gradient in zip(
        listed, counts.emissions, chain.expected_counts(iter(listed)).emissions, strict=True
    ):
        np.testing.assert_allclose(gradient[: len(x)], chain.posteriors(x), atol=1e-12)
        np.testing.assert_allclose(unpadded_gradient, gradient[: len(x)], atol=1e-12)
        assert not gradient[len(x) :].any()
    joined = chain.expected_counts(np.concatenate(listed), lengths=lengths)
    np.testing.assert_allclose(joined.emissions, counts.emissions[np.arange(7) < lengths[:, None]], atol=1e-12)
    assert counts.transitions.sum() == pytest.approx((lengths - 1).sum())
    assert chain.expected_counts([]).transitions.tolist() == [0] * 25


@pytest.mark.parametrize("scale", [1, 900])
def test_per_input_transitions_have_per_input_gradients(scale):
    rng = np.random.default_rng(0)
    chain = kbest.Chain(np.zeros((3, 3)))
    shapes = [(5, (4, 3, 3)), (1, (0, 3, 3)), (4, (3, 3))]
    pairs = [(scale * rng.normal(size=(n, 3)), scale * rng.normal(size=shape)) for n, shape in shapes]
    for (x, steps), actual in zip(pairs, chain.expected_counts(pairs).transitions, strict=True):
        np.testing.assert_allclose(
            actual, compute_finite_differences(lambda s, x=x: chain.log_likelihood((x, s)), steps), atol=1e-5
        )
    with pytest.raises(ValueError, match="every input brings its own"):
        chain.expected_counts([pairs[0], pairs[0][0]])


@pytest.mark.parametrize("m", [2, 7, 45])
@pytest.mark.parametrize("order", ["C", "F"])
def test_shared_columns_match_expanded_array(m, order, any_table):
    checked = 0
    for seed in range(8):
        problem = oracle.sample_problem(seed, n=300, m=m, model_type="chain", density=[1, 0.2][seed % 2])
        rng, expanded_model = np.random.default_rng(seed), problem.model
        columns = rng.integers(1, [4, 60][seed % 4 // 2], size=m)
        x = np.array(rng.normal(size=(300, 61)), [np.float32, np.float64][seed // 4], order=order)
        x[:, 0] = np.nan  # no state reads it
        options = {
            "end": expanded_model.end,
            "silent": expanded_model.silent,
            "labels": expanded_model.labels,
            "columns": columns,
        }
        shared_model = pickle.loads(
            pickle.dumps(kbest.Chain(expanded_model.transitions, expanded_model.start, **options))
        )
        full, constraint_spec = np.ascontiguousarray(x[:, columns]), {"constraints": problem.constraints}
        assert shared_model.log_likelihood(x, **constraint_spec) == pytest.approx(
            expanded_model.log_likelihood(full, **constraint_spec), rel=1e-12
        )
        allowed = True if problem.constraints is None else problem.constraints
        if not oracle.has_path(problem._replace(scores=np.where(allowed, full, -np.inf))):
            continue
        expected = expanded_model.decode(full, 20, **constraint_spec)
        for actual in (
            shared_model.decode(x, 20, **constraint_spec),
            expanded_model.decode(x[:, columns], 20, **constraint_spec),
        ):
            assert np.array_equal(actual.scores, expected.scores) and np.array_equal(actual.states, expected.states)
        np.testing.assert_allclose(
            shared_model.posteriors(x, **constraint_spec),
            expanded_model.posteriors(full, **constraint_spec),
            atol=1e-11,
        )
        batches = shared_model.log_likelihood_batch([x[:9]] * 8), expanded_model.log_likelihood_batch([full[:9]] * 8)
        np.testing.assert_allclose(*batches, rtol=1e-12)
        checked += 1
    assert checked >= 4


def test_invalid_columns_raise_with_index():
    with pytest.raises(ValueError, match=r"columns\[1\] is -1"):
        kbest.Chain(np.zeros((2, 2)), columns=[0, -1])
    chain = kbest.Chain(np.zeros((2, 2)), columns=[0, 2])
    with pytest.raises(ValueError, match="has 2 columns, but the model reads column 2"):
        chain.decode(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="column 2 at position 1 is NaN"):
        chain.decode([[0, 0, 0], [0, 0, np.nan]])


def test_blockwise_scores_match_precomputed_array(any_table):
    rng = np.random.default_rng(0)
    chain, x = kbest.Chain(rng.normal(size=(40, 40))), rng.normal(size=(1300, 40))
    x[700] -= 1e12
    trellis = chain._reader.create_computed_trellis(len(x), lambda start, stop: x[start:stop])
    assert np.array_equal(chain.decode(trellis, 9).states, chain.decode(x, 9).states)
    assert chain.log_likelihood(trellis) == pytest.approx(chain.log_likelihood(x), rel=1e-15)
    accumulated = np.zeros(x.shape)

    def accumulate_block(input_index, start, block):
        accumulated[start : start + len(block)] += block

    chunks = read_all_inputs(Batch(chain, [trellis]))
    compute_expected_counts(
        chain._graph,
        chunks,
        np.ones(1),
        lambda first: PosteriorBlocks(
            lambda *block: block, lambda block: accumulate_block(*block), lambda: accumulated.fill(0)
        ),
        1,
    )
    np.testing.assert_allclose(accumulated, chain.posteriors(x), atol=1e-12)
    x[1100, 3] = np.nan
    with pytest.raises(ValueError, match="position 1100 is NaN"):
        chain.decode(trellis)
