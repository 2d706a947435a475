"""Densities, and every method of a model that has a family."""

import pickle
import re

import numpy as np
import pytest
from family_examples import (
    FAMILY_NAMES,
    NegativeBinomial,
    compute_reference_densities,
    create_family,
    create_model,
    create_sticky_transitions,
    mask_randomly,
)
from instrumentation import trace_memory
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import kbest
from kbest import HMM, Chain
from kbest.emissions import Bernoulli, Gaussian, GaussianMixture, Markov, Poisson, Table


def as_chain(hmm):
    with np.errstate(divide="ignore"):
        return Chain(np.log(hmm.transitions), np.log(hmm.start), silent=hmm.silent, labels=hmm.labels)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_densities_match_scipy(name):
    hmm = create_model(name)
    x = hmm.generate(45, seed=0)[0]
    for data in x, mask_randomly(x):
        assert_allclose(hmm.scores(data), compute_reference_densities(hmm.emissions, data), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("m", "d"), [(1, 1), (2, 9), (5, 2), (9, 17)])
def test_densities_and_statistics_match_references_for_all_tile_sizes(m, d):
    rng = np.random.default_rng(0)
    full, counts = create_family("full", m, d), create_family("poisson", m, d)
    for n in 1, 31, 36, 67, 72, 200:
        x, weights, k = rng.normal(size=(n, d)), rng.random((n, m)), rng.integers(2000, size=(n, d))
        normals = map(stats.multivariate_normal, full.means, full.covariances, strict=True)
        assert_allclose(full.log_densities(x), np.column_stack([normal.logpdf(x) for normal in normals]), rtol=1e-12)
        assert_allclose(counts.log_densities(k), stats.poisson.logpmf(k[:, None], counts.rates).sum(axis=2), rtol=1e-10)
        centred = x[:, None] - full.means
        expected = np.einsum("nm,nmi,nmj->mij", weights, centred, centred)
        assert_allclose(full.statistics(x, weights)[2], expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", ["one track", "full", "mixture diagonal", "poisson", "bernoulli", "markov", "own"])
@pytest.mark.parametrize("n", [1, 60, 30_000])
def test_every_method_agrees_with_a_chain_over_the_scores(name, n):
    hmm = HMM(create_sticky_transitions(3), create_family(name), labels="ppq")
    x = hmm.generate(n, seed=1)[0]
    x = mask_randomly(x, 0.01) if n > 1 else x
    chain, scores = as_chain(hmm), hmm.scores(x)
    for options in {}, {"distinct": "labelling"}, {"local": True}, {"constraints": {0: "q"}}:
        actual, expected = hmm.decode(x, 4, **options), chain.decode(scores, 4, **options)
        assert_allclose(actual.scores, expected.scores, rtol=1e-12)
        assert_allclose(actual.log_probabilities, expected.log_probabilities, atol=1e-6)
    assert hmm.log_likelihood(x) == pytest.approx(chain.log_likelihood(scores), rel=1e-12)
    assert_allclose(hmm.posteriors(x), chain.posteriors(scores), atol=1e-10)
    assert_allclose(hmm.segment_counts(x[:99], "q"), chain.segment_counts(scores[:99], "q"), atol=1e-10)
    assert_allclose(hmm.filter(x), chain.filter(scores), atol=1e-10)
    assert_allclose(hmm.decode(x)[0].segment_probabilities, chain.decode(scores)[0].segment_probabilities, atol=1e-9)
    assert hmm.annotate(x) == chain.annotate(scores)
    assert_array_equal(hmm.sample_paths(x, 2, seed=0).states, chain.sample_paths(scores, 2, seed=0).states)


@pytest.mark.parametrize("name", ["one track", "full", "markov", "own"])
def test_batch_results_equal_single_input_results(name):
    hmm = create_model(name)
    lengths = [7, 1, 40, 100_000, 3, 40]
    xs = [hmm.generate(n, seed=n)[0] for n in lengths]
    short = [x[:40] for x in xs]
    padded = np.full((len(xs), 40, *xs[0].shape[1:]), np.nan if xs[0].dtype.kind == "f" else -1)
    for row, x in zip(padded, short, strict=True):
        row[: len(x)] = x
    for data, options, inputs in [
        (xs, {}, xs),
        ([mask_randomly(short[2]), short[0].tolist()], {}, [mask_randomly(short[2]), short[0]]),
        (padded, {"lengths": list(map(len, short))}, short),
    ]:
        assert_allclose(hmm.log_likelihood_batch(data, **options), list(map(hmm.log_likelihood, inputs)), rtol=1e-12)
        assert_allclose(hmm.best_paths(data, **options).scores, [hmm.decode(x).scores[0] for x in inputs], rtol=1e-12)
        for result, x in zip(hmm.posteriors_batch(data, **options), inputs, strict=True):
            assert_allclose(result, hmm.posteriors(x), atol=1e-10)


def test_expected_counts_returns_statistics_per_state_and_reports_invalid_input_index():
    hmm = HMM(create_sticky_transitions(3), Poisson([1, 1, 5]), tying=kbest.Tying([[0, 1]]), start=[0.7, 0.1, 0.2])
    xs, constraints = [np.array([0, 3, 9]), np.arange(200_000) % 7, np.array([4, 1])], [{1: 2}, None, None]
    weights, sums = hmm.expected_counts(iter(xs), constraints=constraints, weights=[1, 2, 3]).emissions
    posteriors = np.vstack([w * hmm.posteriors(xs[w - 1], constraints=constraints[w - 1]) for w in (1, 2, 3)])
    assert_allclose(np.c_[weights, sums], np.c_[posteriors.sum(axis=0), np.concatenate(xs) @ posteriors])
    with pytest.raises(ValueError, match="input 3"):
        hmm.expected_counts([*xs, xs[0], xs[0]], constraints=[None, None, None, {7: 0}, None])
    with pytest.raises(TypeError, match=r"input 1.*prepared"):
        hmm.expected_counts([xs[0], hmm.prepare(xs[0])])


@pytest.mark.parametrize("n", [20, 200_000])
def test_nan_density_is_rejected_with_its_position(n):
    class NanFamily(NegativeBinomial):
        def log_densities(self, x):
            return np.where(x == 1, np.nan, 0.0)

    for call in HMM.decode_batch, HMM.expected_counts, HMM.fit:
        with pytest.raises(ValueError, match=f"position {n} is NaN"):
            call(HMM([[1]], NanFamily([1])), [np.zeros(3), np.r_[np.zeros(n), 1], np.zeros(3)])


def test_invalid_batch_input_is_reported_without_affecting_other_inputs():
    hmm, xs = create_model("poisson one track"), [np.array([1, 2]), np.array([3, -1]), np.zeros(0), np.array([4])]
    with pytest.raises(ValueError, match=r"input 1.*position 1"):
        hmm.decode_batch(xs)
    result = hmm.log_likelihood_batch(xs, on_error="return")
    assert [isinstance(item, ValueError) for item in result] == [False, True, True, False]
    assert result[3] == pytest.approx(hmm.log_likelihood([4]))


@pytest.mark.parametrize("n", [10, 200_000])
def test_result_is_independent_of_input_mutation(n):
    hmm = create_model("one track")
    x = hmm.generate(n, seed=0)[0]
    expected = hmm.decode(x, 2).log_probabilities
    result = [hmm.decode(x, 2), *hmm.decode_batch([x, x], 2)]
    x[:] = 0
    for paths in *result, pickle.loads(pickle.dumps(result[0])):
        assert_allclose(paths.log_probabilities, expected)


def test_long_input_does_not_allocate_a_score_matrix():
    hmm, x = create_model("one track", 32), np.random.default_rng(0).normal(size=100_000)
    with trace_memory() as usage:
        hmm.decode(x), hmm.log_likelihood(x), hmm.fit([x], max_iterations=1)
    assert usage.peak_bytes < 32 * x.nbytes / 4


def test_frames_and_other_types_are_read_as_arrays():
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    hmm = create_model("poisson")
    x = hmm.generate(30, seed=0)[0]
    mixed = pandas.DataFrame(x).astype({0: "Int64", 1: "Float64"})
    for data in pandas.DataFrame(x), mixed, polars.DataFrame(x), x.astype(np.float32), np.asfortranarray(x):
        assert hmm.log_likelihood(data) == hmm.log_likelihood(x)
        assert hmm.fit([data], max_iterations=1).model.emissions == hmm.fit([x], max_iterations=1).model.emissions
    univariate = create_model("one track")
    assert univariate.log_likelihood(pandas.Series(x[:, 0])) == univariate.log_likelihood(polars.Series(x[:, 0]))


def test_zero_probability_observation_has_no_path():
    for emissions in Poisson([0, 0]), Bernoulli([0, 0]):
        hmm = HMM(create_sticky_transitions(2), emissions)
        assert hmm.log_likelihood([0, 0]) == pytest.approx(0)
        with pytest.raises(kbest.NoPathError) as caught:
            hmm.decode([0, 0, 1])
        assert caught.value.position == 2
    mixture = GaussianMixture([[0, 1]], [[5, 0]], variances=1)
    assert_allclose(mixture.log_densities(np.ones((5, 1))), stats.norm.logpdf(1))


def test_markov_averages_over_an_ambiguous_context():
    table = np.random.default_rng(0).dirichlet(np.ones(4), (1, 4))
    hmm = HMM([[1]], Markov(table), alphabet=kbest.DNA)
    a, c, g, t = table[0]
    expected = [(a + c + g + t)[1] / 4, c[0] + c[2], (a + g)[3] / 2, 1, (a + c + g + t)[0] / 4]
    assert_allclose(np.exp(hmm.scores("cRTNA")[:, 0]), expected)
    assert set(hmm.generate(99, seed=0)[0]) == set("ACGT")
    nested = create_family("markov")
    assert Markov(nested.probabilities.reshape(3, 9, 3)).order == nested.order == 2


def test_table_implements_the_family_interface():
    table = Table(np.random.default_rng(0).dirichlet(np.ones(4), 2), alphabet=kbest.DNA)
    hmm = HMM(create_sticky_transitions(2), table)
    assert_array_equal(hmm.emissions, table.probabilities)
    assert_allclose(np.exp(hmm.scores("GN")), [table.probabilities[:, 2], [1, 1]])
    (counts,) = table.statistics(table.read("ACRT"), hmm.posteriors("ACRT"))
    assert_allclose(counts, hmm.expected_counts(["ACRT"]).emissions)


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("one track", [0, np.nan], "position 1 is NaN.*masked"),
        ("one track", np.ma.array([np.nan, 0, np.nan], mask=[1, 0, 0]), "position 2 is NaN"),
        ("one track", np.r_[np.zeros(70_000), np.inf], "position 70000 is inf"),
        ("one track", [1e200], "position 0.*at most 1e\\+100"),
        ("one track", "0.5", "not text"),
        ("one track", ["a"], "real numbers"),
        ("one track", [], "empty"),
        ("one track", np.zeros((4, 2)), r"\(n,\) or \(n, 1\), not \(4, 2\)"),
        ("full", np.zeros(3), r"\(n, 3\), not \(3,\)"),
        ("poisson", [[0, 1, 2], [3, -1, 0]], "column 1 at position 1 is -1.*integers"),
        ("poisson one track", [1, 2, 2.5], "position 2 is 2.5"),
        ("bernoulli", [[0, 1, 2]], "column 2 at position 0 is 2.*0 or 1"),
        ("markov", [0, 3], "code 3 at position 1"),
        ("own", [0.5], "position 0 is 0.5"),
        ("own", np.ones((2, 3), int), "must have shape"),
    ],
)
def test_invalid_input_is_rejected_with_its_position(name, x, message):
    with pytest.raises(kbest.InvalidInputError, match=message) as caught:
        create_model(name).decode(x)
    position = re.search(r"position (\d+)", message)
    assert caught.value.position == (position and int(position[1]))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: Gaussian([0, 1]), "either variances or covariances"),
        (lambda: Gaussian([0, np.nan], variances=1), r"means\[1\] is NaN"),
        (lambda: Gaussian([0, 1], variances=[1, 0]), r"variances\[1\] is 0"),
        (lambda: Gaussian([0, 1], variances=[1, 1, 1]), "variances must have shape"),
        (lambda: Gaussian([[0, 1]], covariances=[[[1, 2], [2, 1]]]), r"covariances\[0\] is not positive definite"),
        (lambda: Gaussian([[0, 1]], covariances=[[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda: GaussianMixture([[0.5, 0.4]], [[0, 1]], variances=1), r"sum of weights\[0\] is 0.9"),
        (lambda: Poisson([1, -1]), r"rates\[1\] is -1"),
        (lambda: Poisson([]), "empty"),
        (lambda: Bernoulli([1.5]), "not a probability"),
        (lambda: Markov(np.full((1, 2, 2), 0.4)), r"probabilities\[0, 0\] is 0.8"),
        (lambda: Markov(np.full((1, 2, 2), 0.5), order=2), "must have shape"),
        (lambda: NegativeBinomial(3.0), "a row for each state"),
        (lambda: HMM(create_sticky_transitions(3), Poisson([1, 2])), "transitions must have shape"),
        (lambda: HMM([[1]], Poisson([1]), alphabet="ab"), "no alphabet"),
        (lambda: HMM([[1]], Markov(np.full((1, 2, 2), 0.5)), alphabet="abc"), "must have shape"),
        (
            lambda: HMM(create_sticky_transitions(2), Poisson([1e-12, 2e-12]), tying=kbest.Tying([[0, 1]])),
            "tied but differ",
        ),
    ],
)
def test_invalid_parameter_error_names_the_parameter(create, message):
    with pytest.raises(ValueError, match=message):
        create()


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_model_round_trips_through_pickle_and_file(name, tmp_path):
    hmm = create_model(name)
    x = hmm.generate(20, seed=0)[0]
    copies = [pickle.loads(pickle.dumps(hmm))]
    if name == "own":
        with pytest.raises(ValueError, match=r"NegativeBinomial.*pickle"):
            hmm.save(tmp_path / "model.json")
        assert not list(tmp_path.iterdir())
    else:
        hmm.save(tmp_path / "model.json")
        copies.append(kbest.load(tmp_path / "model.json"))
    for copy in copies:
        assert_array_equal(copy.scores(x), hmm.scores(x))
        assert_array_equal(copy.generate(20, seed=0)[0], x)


def test_partly_masked_row_is_rejected_without_partial_densities():
    class TwoFeatureFamily(NegativeBinomial):
        n_tracks = 2

    x = np.ma.masked_less([[1, 2], [-1, -1], [3, -1]], 0)
    with pytest.raises(kbest.InvalidInputError, match="position 2 is partly masked"):
        HMM([[1]], TwoFeatureFamily([1])).decode(x)


def test_poisson_densities_are_accurate_at_large_counts():
    hmm = HMM(create_sticky_transitions(2), Poisson([[1e15, 3], [2e6, 0]]))
    x = np.ma.masked_equal([[10**15 + 10**7, 2], [2_001_000, 0], [7, -1], [2_001_000, 1]], -1)
    result, expected = hmm.scores(x), compute_reference_densities(hmm.emissions, x)
    # At this size the normal limit is closer than SciPy's own sum.
    expected[0, 0] = -(0.1 + np.log(2e15 * np.pi)) / 2 + np.log(4.5) - 3
    assert_allclose(result, expected, rtol=1e-8)


def test_emissions_may_be_a_list_of_families():
    families = [Gaussian(0, variances=1), Gaussian(3, variances=2)]
    assert HMM(create_sticky_transitions(2), families).emissions == Gaussian([0, 3], variances=[1, 2])
    with pytest.raises(ValueError, match=r"emissions\[1\] must be the same family"):
        HMM(create_sticky_transitions(2), [families[0], Poisson(1)])


def test_stream_rejects_a_scalar_with_the_expected_shape():
    with pytest.raises(ValueError, match=r"must have shape \(n,\)"):
        create_model("one track").stream().push(np.array(1.0))
