"""Batch methods match single calls for every input format and thread count."""

import numpy as np
import pytest
from oracle import sample_problem

import kbest

RNG = np.random.default_rng(0)
CHAIN = kbest.Chain(RNG.normal(size=(5, 5)), RNG.normal(size=5), labels="aabbc")
HMM = kbest.HMM(np.eye(2), [[1, 0], [0, 1]], alphabet="xy")


def assert_same_paths(actual, expected):
    assert len(actual) == len(expected)
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert actual_item.scores.tolist() == expected_item.scores.tolist()
        assert np.array_equal(actual_item.states, expected_item.states)


@pytest.mark.parametrize("threads", [1, 3])
def test_batch_matches_single_calls_for_padded_ragged_and_generator_inputs(threads):
    lengths = RNG.integers(1, 400, 1500)
    padded = RNG.normal(size=(1500, 400, 5)).astype(np.float32)
    padded[np.arange(400) >= lengths[:, None]] = np.nan
    padded.flags.writeable = False
    ragged = [x[:length] for x, length in zip(padded, lengths, strict=True)]

    def generate_with_reused_buffer():
        buffer = np.empty((400, 5))
        for x in ragged:
            buffer[: len(x)] = x
            yield buffer[: len(x)]

    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return padded

    expected = [CHAIN.decode(x, 3) for x in ragged]
    assert_same_paths(CHAIN.decode_batch(ragged, 3, threads=threads), expected)
    assert_same_paths(CHAIN.decode_batch(Tensor(), 3, lengths=lengths, threads=threads), expected)
    assert_same_paths(CHAIN.decode_batch(generate_with_reused_buffer(), 3, threads=threads), expected)
    totals = CHAIN.log_likelihood_batch(generate_with_reused_buffer(), threads=threads)
    np.testing.assert_allclose(totals, [CHAIN.log_likelihood(x) for x in ragged], rtol=1e-12)
    posteriors = CHAIN.posteriors_batch(padded, by="label", lengths=lengths, threads=threads)
    for actual, x in zip(posteriors, ragged, strict=True):
        np.testing.assert_allclose(actual, CHAIN.posteriors(x, by="label"), atol=1e-12)


def test_batch_applies_options_and_constraints():
    xs, constraints = list(RNG.normal(size=(3, 6, 5))), [{0: "a"}, None, {range(6): {"b", "c"}}]
    for options in [{"distinct": "labelling"}, {"method": "tree", "extra": True}, {"within": 0.5}]:
        expected = [CHAIN.decode(x, 4, constraints=c, **options) for x, c in zip(xs, constraints, strict=True)]
        assert_same_paths(CHAIN.decode_batch(xs, 4, constraints=constraints, **options), expected)
    assert CHAIN.decode_batch([]) == []
    with pytest.raises(ValueError, match="more inputs than constraints"):
        CHAIN.decode_batch(xs, constraints=[None])
    with pytest.raises(ValueError, match="more lengths than the 3 inputs"):
        CHAIN.decode_batch(xs, lengths=[1] * 4)
    with pytest.raises(ValueError, match="input 1: its length is given as 7"):
        CHAIN.decode_batch(xs, lengths=[1, 7, 1])
    with pytest.raises(ValueError, match="input 2: its length is given as 1000"):
        CHAIN.decode_batch(xs, lengths=[1, 1, 10**30])
    actual = CHAIN.decode_batch(np.array(xs), lengths=[-(10**30), 1, 10**12], on_error="return")
    assert list(map(type, actual)) == [kbest.InvalidInputError, kbest.Paths, kbest.InvalidInputError]


def test_batch_accepts_per_input_transitions():
    items = [(RNG.normal(size=(n, 5)), RNG.normal(size=(n - 1, 5, 5))) for n in (1, 2, 9)]
    items.append((items[2][0], RNG.normal(size=(5, 5))))
    chains = [kbest.Chain(transitions, CHAIN.start) for _, transitions in items]
    expected = [chain.decode(x, 7) for chain, (x, _) in zip(chains, items, strict=True)]
    assert_same_paths(CHAIN.decode_batch([*items, items[0][0]], 7), [*expected, CHAIN.decode(items[0][0], 7)])
    np.testing.assert_allclose(CHAIN.posteriors_batch(items)[2], chains[2].posteriors(items[2][0]))
    x, transitions = items[2]
    assert_same_paths(CHAIN.decode_batch([items[2]], 7, lengths=[4]), [CHAIN.decode((x[:4], transitions[:3]), 7)])

    sources, targets, scores = [1, 0, 0], [0, 1, 0], RNG.normal(size=(8, 3))
    baseline = kbest.Chain.from_edges(sources, targets, np.zeros(3), n_states=2)
    varying = kbest.Chain.from_edges(sources, targets, scores, n_states=2)
    assert_same_paths(baseline.decode_batch([(x[:, :2], scores)], 7), [varying.decode(x[:, :2], 7)])


def test_batch_errors_report_input_index_or_are_returned():
    xs = ["xx", "xxy", "x?", "", "y"]
    with pytest.raises(kbest.NoPathError, match="input 1") as exception_info:
        HMM.decode_batch(xs)
    assert (exception_info.value.index, exception_info.value.position) == (1, 2)
    with pytest.raises(ValueError, match=r"input 2: .* position 1"):
        HMM.log_likelihood_batch(xs)
    error_types = [kbest.NoPathError, kbest.InvalidInputError, kbest.InvalidInputError]
    assert list(map(type, HMM.decode_batch(xs, on_error="return"))) == [kbest.Paths, *error_types, kbest.Paths]
    assert list(map(type, HMM.posteriors_batch(xs, on_error="return"))) == [np.ndarray, *error_types, np.ndarray]
    totals = HMM.log_likelihood_batch(xs, on_error="return")
    assert totals[1] == -np.inf
    assert isinstance(totals[2], ValueError)
    assert HMM.log_likelihood_batch(["x"], count=kbest.SegmentCount(0, 5)).tolist() == [-np.inf]
    with pytest.raises(TypeError, match="list"):
        HMM.decode_batch("xx")


@pytest.mark.parametrize("model_type", ["hmm", "chain"])
@pytest.mark.parametrize("m", [1, 2, 3, 4, 5, 8, 13, 17, 33, 49])
def test_simd_batches_match_single_calls(model_type, m):
    for seed in range(6):
        problem = sample_problem(seed, n=300, m=m, model_type=model_type, silent=False, masked=False)
        model, rng = problem.model, np.random.default_rng(seed)
        xs = [problem.x[start : start + n] for start, n in rng.integers(1, 40, (45, 2))] + [problem.x[:255]]
        if model_type == "chain":
            xs[3], xs[4] = xs[3] * 400, xs[4].astype(np.float32)  # one underflows
        constraints = [{0: model.label_names[0]} if index % 7 == seed else None for index in range(len(xs))]
        pairs = [{"x": x, "constraints": c} for x, c in zip(xs, constraints, strict=True)]
        totals = np.array([model.log_likelihood(**pair) for pair in pairs])
        np.testing.assert_allclose(model.log_likelihood_batch(xs, constraints=constraints), totals, atol=1e-11)
        decoded = model.decode_batch(xs, constraints=constraints, on_error="return")
        posteriors = model.posteriors_batch(xs, constraints=constraints, on_error="return")
        for pair, total, paths, actual in zip(pairs, totals, decoded, posteriors, strict=True):
            if total == -np.inf:
                assert isinstance(paths, kbest.NoPathError)
                assert paths.position == actual.position
            else:
                assert_same_paths([paths], [model.decode(**pair)])
                np.testing.assert_allclose(actual, model.posteriors(**pair), atol=1e-11)
        possible = np.flatnonzero(totals > -np.inf)
        best = model.best_paths([xs[i] for i in possible], constraints=[constraints[i] for i in possible])
        assert best.scores.tolist() == [decoded[i].scores[0] for i in possible]
        assert best.states.tolist() == [state for i in possible for state in decoded[i].states[0]]
        if model_type == "hmm":
            weights = rng.random(len(xs))
            batch_result = model.expected_counts(xs, constraints=constraints, weights=weights)
            single_result = [model.expected_counts([x], constraints=[c]) for x, c in zip(xs, constraints, strict=True)]
            for field in range(4):
                expected = sum(weight * counts[field] for weight, counts in zip(weights, single_result, strict=True))
                np.testing.assert_allclose(batch_result[field], expected, atol=1e-10)


def create_dense_hmm(m, symbols, seed):
    rng = np.random.default_rng(seed)
    transitions, emissions = rng.dirichlet(np.ones(m), m), rng.dirichlet(np.ones(symbols), m)
    return kbest.HMM(transitions, emissions, rng.dirichlet(np.ones(m)), labels=[state % 3 for state in range(m)])


def compute_reference_forward_backward(hmm, x):
    """Return the log-likelihood, posteriors and expected transition counts by scaled forward-backward."""
    rows = hmm.emissions.T[x]
    alpha, beta, scales = np.empty_like(rows), np.ones_like(rows), np.empty(len(x))
    for t, row in enumerate(rows):
        alpha[t] = row * (alpha[t - 1] @ hmm.transitions if t else hmm.start)
        scales[t] = alpha[t].sum()
        alpha[t] /= scales[t]
    for t in range(len(x) - 2, -1, -1):
        beta[t] = hmm.transitions @ (rows[t + 1] * beta[t + 1]) / scales[t + 1]
    transition_scores = hmm.transitions * (alpha[:-1].T @ (rows * beta / scales[:, None])[1:])
    return np.log(scales).sum(), alpha * beta, transition_scores[hmm.edges]


@pytest.mark.parametrize(("m", "symbols"), [(3, 4), (10, 300), (23, 4), (33, 9), (64, 4), (81, 4), (110, 9), (135, 4)])
@pytest.mark.parametrize("form", ["rectangle", "padded", "list", "single"])
def test_dense_forward_backward_matches_reference(m, symbols, form, any_table):
    hmm, rng = create_dense_hmm(m, symbols, m), np.random.default_rng(m)
    codes = rng.integers(symbols, size=(19, 2000 // m + 40))
    lengths = np.full(19, codes.shape[1]) if form == "rectangle" else rng.integers(1, codes.shape[1], 19)
    xs = [x[:length] for x, length in zip(codes, lengths, strict=True)]
    totals, posteriors, transition_scores = zip(*(compute_reference_forward_backward(hmm, x) for x in xs), strict=True)
    batch = {"xs": xs} if form in ("list", "single") else {"xs": codes, "lengths": lengths}
    if form == "single":
        actual = [hmm.log_likelihood(x) for x in xs], [hmm.posteriors(x) for x in xs]
    else:
        actual = hmm.log_likelihood_batch(**batch), hmm.posteriors_batch(**batch)
    np.testing.assert_allclose(actual[0], totals, rtol=1e-12)
    np.testing.assert_allclose(np.concatenate(actual[1]), np.concatenate(posteriors), atol=1e-12)
    by_label = np.concatenate(posteriors) @ (np.arange(m)[:, None] % 3 == np.arange(3))
    np.testing.assert_allclose(np.concatenate(hmm.posteriors_batch(**batch, by="label")), by_label, atol=1e-12)
    counts = hmm.expected_counts(**batch)
    np.testing.assert_allclose(counts.transitions, sum(transition_scores), atol=1e-10)
    np.testing.assert_allclose(counts.start, sum(p[0] for p in posteriors), atol=1e-10)
    np.testing.assert_allclose(counts.end, sum(p[-1] for p in posteriors), atol=1e-10)
    emitted = np.concatenate(posteriors).T @ np.eye(symbols)[np.concatenate(xs)]
    np.testing.assert_allclose(counts.emissions, emitted, atol=1e-10)


@pytest.mark.parametrize("m", [80, 97, 112, 150])
def test_large_dense_viterbi_matches_reference(m, any_table):
    hmm, x = create_dense_hmm(m, 4, m), np.random.default_rng(m).integers(4, size=600)
    transition_scores, rows = np.log(hmm.transitions), np.log(hmm.emissions.T)[x]
    column, pointers = np.log(hmm.start) + rows[0], []
    for row in rows[1:]:
        pointers.append((column[:, None] + transition_scores).argmax(axis=0))
        column = (column[:, None] + transition_scores).max(axis=0) + row
    states = [column.argmax()]
    for back_pointers in reversed(pointers):
        states.append(back_pointers[states[-1]])
    paths = hmm.decode(x, 20)
    assert paths.states[0].tolist() == states[::-1]
    np.testing.assert_allclose(paths.scores, hmm.decode(x, 20, method="no_backtrack").scores, rtol=1e-13)


def test_unreachable_state_does_not_corrupt_simd_batch():
    hmm = kbest.HMM(np.eye(2), [[1e-3, 1 - 1e-3], [1, 0]], [1, 0])  # the second has a much higher likelihood
    actual = hmm.posteriors_batch(np.zeros((16, 400), int))
    np.testing.assert_allclose(actual, np.broadcast_to([1.0, 0.0], (16, 400, 2)), atol=1e-12)


def test_invalid_row_in_packed_codes_is_reported():
    hmm, codes = create_dense_hmm(4, 4, 0), np.random.default_rng(0).integers(4, size=(20, 6))
    expected = hmm.log_likelihood_batch(codes)
    codes[[0, 11], 2] = 4
    totals, posteriors = (
        method(codes, on_error="return") for method in (hmm.log_likelihood_batch, hmm.posteriors_batch)
    )
    for actual in totals, posteriors:
        assert [index for index, item in enumerate(actual) if isinstance(item, ValueError)] == [0, 11]
    np.testing.assert_allclose(np.delete(totals, [0, 11]).astype(float), np.delete(expected, [0, 11]), rtol=1e-12)
    np.testing.assert_allclose(posteriors[12], hmm.posteriors(codes[12]), atol=1e-12)
    with pytest.raises(ValueError, match="input 0: the code 4 at position 2"):
        hmm.fit(codes)
    with pytest.raises(TypeError, match="mapping"):
        hmm.fit({"name": codes[1]})


@pytest.mark.parametrize("m", [2, 3, 4, 7, 300])
@pytest.mark.parametrize("threads", [1, 3])
def test_best_paths_matches_decode_with_ties(m, threads):
    rng = np.random.default_rng(m)
    weights = [rng.integers(1, 3, shape) for shape in [(m, m), (m, 3)]]
    hmm = kbest.HMM(*(table / table.sum(axis=1, keepdims=True) for table in weights))
    count = 3000 // m
    codes, lengths = rng.integers(3, size=(count, 300)), rng.integers(1, 301, count)
    best = hmm.best_paths(codes, lengths=lengths, threads=threads)
    single_result = [hmm.decode(x[:length]) for x, length in zip(codes, lengths, strict=True)]
    assert best.scores.tolist() == [paths.scores[0] for paths in single_result]
    assert best.offsets.tolist() == [0, *np.cumsum(lengths)]
    assert best.states.dtype == single_result[0].states.dtype
    assert np.array_equal(best.states, np.concatenate([paths.states[0] for paths in single_result]))


def test_best_paths_handles_silent_states_errors_and_empty_batch():
    problem = sample_problem(4, n=24, m=12, model_type="hmm", density=0.5, silent=True, masked=False)
    xs = [problem.x[:length] for length in range(24, 4, -1)]
    expected = np.concatenate([problem.model.decode(x).states[0] for x in xs])
    assert np.array_equal(problem.model.best_paths(xs).states, expected)
    with pytest.raises(kbest.NoPathError, match="input 9") as exception_info:
        HMM.best_paths(["xxx"] * 9 + ["xxy", "?"])
    assert exception_info.value.position == 2
    with pytest.raises(ValueError, match="input 0: the symbol"):
        HMM.best_paths(["?"])
    assert [array.tolist() for array in vars(HMM.best_paths([])).values()] == [[], [], [0]]


def test_batch_results_do_not_alias_state_arrays():
    inputs = np.random.default_rng(0).normal(size=(40, 3, 5))
    results = [CHAIN.decode(x) for x in inputs]
    for number, paths in enumerate(results):
        assert paths.states.tolist() == [paths[0].states.tolist()]
        paths.states[:] = number
    assert [paths.states.tolist() for paths in results] == [[[number] * 3] for number in range(40)]


@pytest.mark.parametrize("m", [1, 2, 3, 9, 17, 32])
@pytest.mark.parametrize("scale", [1, 300])
def test_simd_batches_support_per_input_transitions(m, scale):
    rng = np.random.default_rng(m)
    chain = kbest.Chain(np.zeros((m, m)), rng.normal(size=m), end=rng.normal(size=m))
    items = []
    for n in [*rng.integers(1, 30, 40), 1, 1]:
        transitions = scale * rng.normal(size=(n - 1, m, m) if n % 5 else (m, m))
        transitions[..., 1:][rng.random(transitions[..., 1:].shape) < 0.2] = -np.inf
        items.append((rng.normal(size=(n, m)), transitions))
    totals, posteriors = chain.log_likelihood_batch(items), chain.posteriors_batch(items)
    for (x, transitions), total, actual in zip(items, totals, posteriors, strict=True):
        steps = np.broadcast_to(transitions, (len(x) - 1, m, m))
        alphas, betas = [chain.start + x[0]], [chain.end]
        for t, step in enumerate(steps):
            alphas.append(np.logaddexp.reduce(alphas[-1][:, None] + step, axis=0) + x[t + 1])
            betas.append(np.logaddexp.reduce(steps[-1 - t] + x[-1 - t] + betas[-1], axis=1))
        assert total == pytest.approx(np.logaddexp.reduce(alphas[-1] + chain.end), rel=1e-12, abs=1e-12)
        np.testing.assert_allclose(actual, np.exp(np.array(alphas) + betas[::-1] - total), atol=1e-10)


@pytest.mark.parametrize("m", [1, 2, 3, 4, 9, 17, 32, 33])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("tied", [False, True])
def test_best_paths_supports_per_input_transitions(m, dtype, tied):
    rng = np.random.default_rng(m)

    def sample_scores(*shape):
        return (rng.integers(-1, 2, shape) if tied else rng.normal(size=shape)).astype(dtype)

    chain = kbest.Chain(sample_scores(m, m), sample_scores(m), end=sample_scores(m))
    items = []
    for n in [*rng.integers(1, 30, 40), 1, 1]:
        transitions = sample_scores(n - 1, m, m) if n % 5 else sample_scores(m, m)
        transitions[..., 1:][rng.random(transitions[..., 1:].shape) < 0.2] = -np.inf
        items.append((sample_scores(n, m), transitions))
    single_result = [chain.decode(item) for item in items]
    assert_same_paths(chain.decode_batch(items), single_result)
    best = chain.best_paths(items)
    assert np.array_equal(best.states, np.concatenate([paths.states[0] for paths in single_result]))
    for (x, transitions), score in zip(items, best.scores, strict=True):
        column = chain.start + x[0]
        for step, row in zip(np.broadcast_to(transitions, (len(x) - 1, m, m)), x[1:], strict=True):
            column = (column[:, None] + step).max(axis=0) + row
        assert score == pytest.approx((column + chain.end).max(), rel=1e-12, abs=1e-12)

    blocked = sample_scores(14, m, m)
    blocked[6] = -np.inf
    actual = chain.decode_batch([(sample_scores(15, m), blocked), *items, sample_scores(12, m)], on_error="return")
    assert (type(actual[0]), actual[0].position) == (kbest.NoPathError, 7)
    assert_same_paths(actual[1:-1], single_result)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_short_score_inputs_are_validated_and_copied(dtype):
    rng = np.random.default_rng(0)
    chain, xs = kbest.Chain(rng.normal(size=(3, 3))), list(rng.normal(size=(20, 6, 3)).astype(dtype))
    xs[3][2] += 1e7  # needs a row offset
    expected = [chain.decode(x, 3).scores.tolist() for x in xs]
    assert [paths.scores.tolist() for paths in chain.decode_batch(xs, 3)] == expected
    xs[7][4, 1] = np.nan
    results = chain.decode_batch(xs, 3, on_error="return")
    assert results.pop(7).position == 4
    assert [paths.scores.tolist() for paths in results] == expected[:7] + expected[8:]
    probability, result = chain.decode(xs[0]).probabilities[0], chain.decode_batch(xs[:2])[0]
    xs[0][:] = 0
    assert result.probabilities[0] == pytest.approx(probability)


@pytest.mark.parametrize("threads", [1, 2])
def test_inputs_that_share_a_trellis_match_single_calls(threads):
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(n, 5)).astype(rng.choice(["f4", "f8"])) for n in rng.integers(1, 9, 9000)]
    for index in range(0, len(xs), 7):
        xs[index][0] += 1e7  # needs a row offset
    checked = slice(None, None, 10)
    expected = [CHAIN.decode(x) for x in xs[checked]]
    actual = CHAIN.best_paths(xs, threads=threads)
    assert actual.scores[checked].tolist() == [paths.scores[0] for paths in expected]
    expected_sums = [CHAIN.log_likelihood(x) for x in xs[checked]]
    assert CHAIN.log_likelihood_batch(xs, threads=threads)[checked] == pytest.approx(expected_sums, rel=1e-12)
    xs[8500][0, 1] = np.nan
    with pytest.raises(kbest.InvalidInputError) as error:
        CHAIN.best_paths(xs, threads=threads)
    assert (error.value.index, error.value.position) == (8500, 0)


def test_long_text_is_validated_to_its_last_symbol():
    text = b"x" * (5 << 20)
    assert HMM.log_likelihood(text, threads=2) == pytest.approx(np.log(0.5))
    for position in 0, (4 << 20) - 1, 4 << 20, len(text):
        with pytest.raises(kbest.InvalidInputError) as error:
            HMM.log_likelihood(text[:position] + b"z" + text[position:], threads=2)
        assert error.value.position == position
