"""Log-odds, Z-scores and the threshold, and their use in profile search."""

import math

import numpy as np
import pytest
from profile_examples import generate_sequence, mutate_sequence

import kbest
from kbest import profile, significance
from kbest.io.fasta import read_fasta

CASINO = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5, 0], [0.1, 0.9, 0]], alphabet="abc")
FAIR = significance.background_model(CASINO, [0.5, 0.25, 0.25])


def test_log_odds_matches_closed_form():
    model = 0.5 * 0.5 * (0.9 * 0.5 + 0.1 * 0.9) + 0.5 * 0.1 * (0.2 * 0.5 + 0.8 * 0.9)
    expected = math.log2(model / (0.5 * 0.25))
    assert significance.log_odds(CASINO, "ab", FAIR) == pytest.approx(expected)
    batch = significance.log_odds_batch(CASINO, iter(["ab", "ac"]), FAIR)
    np.testing.assert_allclose(batch, [expected, -np.inf])


def test_background_model_has_geometric_length_distribution():
    background = significance.background_model(CASINO, mean_length=4)
    assert background.log_likelihood("abc") == pytest.approx(math.log((1 / 3) ** 3 * 0.75**2 * 0.25))


def test_batch_error_names_input_index():
    with pytest.raises(ValueError, match="input 700"):
        significance.log_odds_batch(CASINO, ["ab" * 100] * 700 + ["az"], FAIR)
    with pytest.raises(ValueError, match="same alphabet"):
        significance.log_odds(CASINO, "ab", kbest.HMM([[1.0]], [[0.25] * 4], alphabet=kbest.DNA))


def test_threshold_equals_prior_odds_against_membership():
    assert 2 ** significance.threshold(36_000, 100) == pytest.approx(360)
    assert significance.threshold(10, 50) == 0
    assert [2 ** significance.threshold(size) for size in (1, 4000)] == pytest.approx([1000, 4000])
    with pytest.raises(ValueError, match="must be positive"):
        significance.threshold(10, 0)


def test_z_scores_fit_nonlinear_heteroscedastic_trend_with_outliers():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.5, 0.6, 8000).round()
    true = rng.normal(size=8000)
    true[:400] = 30
    z = significance.z_scores(-1.5 * lengths + 40 * np.log(lengths) + np.sqrt(lengths) * true, lengths)
    assert np.abs(z - true)[400:].mean() < 0.12
    assert np.median(z[:400]) == pytest.approx(30, rel=0.1)


def test_z_scores_handle_constant_length_and_zero_variance():
    scores = np.random.default_rng(1).normal(5, 2, 300)
    expected = (scores - scores.mean()) / scores.std(ddof=2)
    np.testing.assert_allclose(significance.z_scores(scores, np.full(300, 50)), expected)
    np.testing.assert_allclose(significance.z_scores(np.full(30, 7.0), np.arange(30)), 0, atol=1e-3)
    with pytest.raises(ValueError, match="10 typical scores"):
        significance.z_scores([1, 2], [10, 20])


def test_extrapolated_length_does_not_inflate_z():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        lengths = np.append(rng.integers(100, 500, 500), 35_000)
        assert abs(significance.z_scores(rng.normal(size=501), lengths)[-1]) < 4


def test_z_is_nan_when_decoys_have_zero_probability():
    scores = significance.score_database(CASINO, ["ab" * 50, "c" * 100], FAIR)
    assert np.isnan(scores.z[0])
    assert scores.z[1] == scores.bits[1] == -np.inf


@pytest.fixture(scope="module")
def family():
    rng = np.random.default_rng(2)
    ancestor = generate_sequence(rng, 40)
    model = profile.build([mutate_sequence(rng, ancestor, 0.2) for _ in range(6)])
    members = [mutate_sequence(rng, ancestor, 0.2) + generate_sequence(rng, rng.integers(5)) for _ in range(400)]
    symbols = model.alphabet.symbols
    others = ["".join(rng.choice(symbols, rng.integers(20, 90), p=model.background)) for _ in range(400)]
    return model, members, others


@pytest.mark.parametrize("mode", ["local", "global"])
@pytest.mark.parametrize(
    ("member_count", "nonmember_count"), [(1, 0), (0, 1), (1, 1), (3, 5), (400, 0), (400, 20), (5, 400)]
)
def test_z_separates_members_for_any_database_composition(family, mode, member_count, nonmember_count):
    model, members, others = family
    hits = model.search(members[:member_count] + others[:nonmember_count], mode=mode)
    assert sorted(hit.position for hit in hits[:member_count]) == list(range(member_count))
    assert all(hit.z > 12 and hit.significant for hit in hits[:member_count])
    assert all(abs(hit.z) < 10 and not hit.significant for hit in hits[member_count:])
    if nonmember_count == 400:
        z = [hit.z for hit in hits[member_count:]]
        assert abs(np.mean(z)) < 0.25
        assert np.std(z) == pytest.approx(1, abs=0.15 if mode == "global" else 0.5)  # local scores have a long tail


def test_search_does_not_depend_on_order_or_threads(family):
    model, members, others = family
    database = {f"s{i}": text for i, text in enumerate(members[:20] + others[:30])}
    forward, backward = model.search(database, threads=1), model.search(reversed(database.items()), threads=2)
    assert [hit.id for hit in forward] == [hit.id for hit in backward]
    np.testing.assert_allclose([hit.z for hit in forward], [hit.z for hit in backward], atol=1e-9)
    assert model.search([]) == []


def test_globins_rank_above_e_coli_proteins_except_flavohaemoglobin(shared_data):
    model = profile.build(shared_data / "profiles" / "globins4.sto")
    globins = list(read_fasta(shared_data / "profiles" / "globins45.fa"))
    proteome = list(read_fasta(shared_data / "proteins" / "ecoli.fasta.gz"))
    sample = [record for i, record in enumerate(proteome) if i % 10 == 0 or "HMP_ECOLI" in record.id]
    hits = model.search(sample + globins)
    assert len(globins) == 45
    ranked = [hit.id for hit in hits if "HMP_ECOLI" not in hit.id]
    assert set(ranked[:45]) == {record.id for record in globins}
    assert [hit.significant and hit.z > 50 for hit in hits if hit.position >= len(sample)] == [True] * 45
    assert not any(hit.significant for hit in hits[46:])
