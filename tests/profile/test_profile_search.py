"""Scores over several domains and both strands, the correction for composition, E-values, and HMMER's filter."""

import functools
import math
import pickle

import numpy as np
import pyhmmer
import pytest
from Bio.Seq import Seq
from profile_examples import (
    create_random_profile,
    generate_sequence,
    mutate_sequence,
    reverse_complement,
    sample_background,
)

import kbest
from kbest import profile
from kbest.io.fasta import read_fasta
from kbest.io.hmmer import digitize_sequences
from kbest.profile import searching
from kbest.profile._scanning import OVERFLOWED, PASSED
from kbest.profile.architecture import FLANK_LOOP


def build_family(ancestor, symbols="ACDEFGHIKLMNPQRSTVWY"):
    rng = np.random.default_rng(0)
    return profile.build([mutate_sequence(rng, ancestor, 0.2, symbols) for _ in range(8)]), ancestor


@pytest.fixture(scope="module")
def protein():
    return build_family(generate_sequence(np.random.default_rng(1), 60))


@pytest.fixture(scope="module")
def gene():
    return build_family(generate_sequence(np.random.default_rng(2), 100, "ACGT"), "ACGT")


def compute_reference_odds(model, text):
    """Return the total odds of all domain configurations, at least one residue apart, against having no domain."""
    exit_probability = 3 / (len(text) + 3)

    @functools.cache
    def compute_domain_odds(start, stop):
        alignments = model.align(text[start:stop], 10**6, strand="+")
        total = sum(math.exp(item.score) for item in alignments if (item.start, item.stop) == (0, stop - start))
        background = model.background[["ACGT".index(letter) for letter in text[start:stop]]].prod()
        return (
            total / (1 - FLANK_LOOP) ** 2 / background / (1 - exit_probability) ** (stop - start) * exit_probability / 2
        )

    def sum_suffix_odds(first):
        # The step from a domain into a flank, or to the end, is a little likelier than one within a flank.
        into_flank = (1 - exit_probability / 2) / (1 - exit_probability)
        return sum(
            compute_domain_odds(start, stop)
            * (1 if stop == len(text) else into_flank * (1 + sum_suffix_odds(stop + 1)))
            for start in range(first, len(text))
            for stop in range(start + 1, len(text) + 1)
        )

    return sum_suffix_odds(0)


@pytest.mark.parametrize("n", [1, 2, 4, 8])
def test_score_sums_all_domain_configurations_on_both_strands(n):
    rng = np.random.default_rng(n)
    model, text = create_random_profile(rng, 3), generate_sequence(rng, n, "ACGT")
    plus, minus = compute_reference_odds(model, text), compute_reference_odds(model, reverse_complement(text))
    no_domain = 3 / (n + 3) * (n / (n + 3)) ** n / ((n / (n + 1)) ** n / (n + 1))
    score = functools.partial(model._scorer.compute_uncorrected_bits, [text.encode()])
    assert 2 ** score("+")[0] == pytest.approx(no_domain * plus)
    assert 2 ** score("+-")[0] == pytest.approx(no_domain * ((1 + plus / 2) * (1 + minus / 2) - 1))


def test_scores_and_domains_agree_with_hmmer(protein, tmp_path):
    model, ancestor = protein
    rng = np.random.default_rng(3)
    texts = {
        str(copies): "".join(
            sample_background(rng, model, 25) + mutate_sequence(rng, ancestor, 0.3) for _ in range(copies)
        )
        for copies in (1, 2, 4, 7)
    }
    model.save(tmp_path / "family.hmm")
    with pyhmmer.plan7.HMMFile(tmp_path / "family.hmm") as file:
        hmm = file.read()
    block = pyhmmer.easel.TextSequenceBlock(pyhmmer.easel.TextSequence(name=k, sequence=v) for k, v in texts.items())
    hmmer_hits = pyhmmer.plan7.Pipeline(hmm.alphabet).search_hmm(hmm, block.digitize(hmm.alphabet))
    for hit, expected in zip(model.search(texts, domains=True), hmmer_hits, strict=True):
        assert (hit.id, len(hit.domains)) == (expected.name, int(hit.id))
        assert hit.bits == pytest.approx(expected.score, rel=0.02) == model.log_odds(texts[hit.id])
        for domain, other, alignments in zip(
            hit.domains, expected.domains.included, model.align_domains(texts[hit.id], 5), strict=True
        ):
            assert domain.bits == pytest.approx(other.score, abs=2)
            assert math.log10(domain.evalue / other.i_evalue) == pytest.approx(0, abs=0.7)
            assert (domain.start, domain.stop) == pytest.approx((other.env_from - 1, other.env_to), abs=8)
            assert (domain.start, domain.stop) == (alignments[0].start, alignments[0].stop)
            assert np.flatnonzero(alignments.columns[0] >= 0)[[0, -1]].tolist() == [domain.start, domain.stop - 1]


def test_adjacent_domains_are_separated(protein):
    model, ancestor = protein
    (hit,) = model.search([ancestor * 7], domains=True)
    np.testing.assert_allclose(
        [(item.start, item.stop) for item in hit.domains], np.arange(0, 420, 60)[:, None] + [0, 60], atol=1
    )


@pytest.mark.parametrize("mode", ["local", "global"])
def test_score_is_invariant_to_reverse_complement(gene, mode):
    model, ancestor = gene
    text = "ACCA" + ancestor + "GT"
    reversed_strand = reverse_complement(text)
    assert model.log_odds(text, mode=mode) == model.log_odds(reversed_strand, mode=mode) > 40
    assert model.log_odds(reversed_strand.lower().replace("t", "u"), mode=mode, strand="-") == model.log_odds(
        text, mode=mode, strand="+"
    )
    assert model.log_odds(reversed_strand, mode=mode, strand="+") < 10
    for plus, minus in zip(model.align(text, 5, mode=mode), model.align(reversed_strand, 5, mode=mode), strict=True):
        assert (plus.strand, minus.strand, plus.sequence_row) == ("+", "-", minus.sequence_row)
        assert (minus.start, minus.stop) == (106 - plus.stop, 106 - plus.start)
        np.testing.assert_array_equal(minus.columns, plus.columns[::-1])


def test_domain_positions_index_the_forward_strand(gene):
    model, ancestor = gene
    rng = np.random.default_rng(4)
    text = (
        "N" * 3000
        + reverse_complement(ancestor)
        + "X" * 500
        + ancestor
        + "N" * 5
        + generate_sequence(rng, 2000, "ACGT")
    )
    (hit,) = model.search([text], domains=True)
    assert [item[2:] for item in hit.domains] == [(3000, 3100, "-", 0, 100), (3600, 3700, "+", 0, 100)]
    assert hit.bits == pytest.approx(sum(item.bits for item in hit.domains), rel=0.02)
    lines = model.align_domains(text)[0].format("chr").splitlines()
    assert "residues 3100-3001" in lines[0]
    assert lines[3].split() == ["chr", "3100", ancestor[:60], "3041"]


def test_bias_correction_rejects_low_complexity_and_retains_true_domain():
    rng = np.random.default_rng(5)
    core = generate_sequence(rng, 40)
    model = profile.build([mutate_sequence(rng, core, 0.2) + generate_sequence(rng, 150, "EKLQ") for _ in range(10)])
    coil = generate_sequence(rng, 400, "EKLQ")
    assert model._scorer.compute_uncorrected_bits([coil.encode()])[0] > 100
    member, nonmember = model.search([coil, core + sample_background(rng, model, 300) + coil])
    assert (member.position, member.significant, nonmember.significant) == (1, True, False)
    assert nonmember.evalue > 0.1


def test_matching_gc_content_is_not_significant():
    rng = np.random.default_rng(8)
    model, _ = build_family(generate_sequence(rng, 200, "GGGCCCAT"), "GGGCCCAT")
    hits = model.search(generate_sequence(rng, 300, "GGCCAT") for _ in range(50))
    assert hits[0].evalue > 0.1


@pytest.mark.parametrize(("family", "length"), [("protein", 80), ("protein", 400), ("gene", 150)])
def test_evalues_are_calibrated_on_null_sequences(request, family, length):
    model, _ = request.getfixturevalue(family)
    text = sample_background(np.random.default_rng(6), model, 1000 * length)
    evalues = np.array([hit.evalue for hit in model.search(text[i : i + length] for i in range(0, len(text), length))])
    assert 10 < np.sum(evalues < 30) < 90
    assert np.sum(evalues < 0.01) == 0


@pytest.mark.parametrize("family", ["protein", "gene"])
def test_filter_preserves_scores_and_significant_hits(request, family):
    model, ancestor = request.getfixturevalue(family)
    rng = np.random.default_rng(7)
    symbols = "".join(model.alphabet.symbols)
    members = [
        mutate_sequence(rng, ancestor, rate, symbols) + "X" + sample_background(rng, model, 50)
        for rate in np.linspace(0, 0.7, 30)
    ]
    members[::2] = map(reverse_complement if family == "gene" else str.lower, members[::2])
    database = [sample_background(rng, model, 400) for _ in range(200)] + members
    unfiltered, filtered = (model.search(database, domains=True, filter=item, threads=2) for item in ("none", "hmmer"))
    assert 15 < len(filtered) <= 32
    assert {hit for hit in unfiltered if hit.evalue < 1e-4} <= set(filtered) <= set(unfiltered)


def test_sequence_above_filter_length_limit_is_scored(gene, monkeypatch):
    monkeypatch.setattr("kbest.profile.filtering.MAX_FILTERED_LENGTH", 50)
    assert [hit.length for hit in gene[0].search(["A" * 50, "A" * 51], filter="hmmer")] == [51]


def test_profile_pickles_after_a_search(protein):
    model, ancestor = protein
    hits = model.search([ancestor], domains=True)
    copy, copied_hits = pickle.loads(pickle.dumps((model, hits)))
    assert copy.search([ancestor], domains=True) == copied_hits == hits


@pytest.mark.parametrize(
    ("sequence", "options", "message"),
    [
        ("GATTACAGGC" * 5, {}, "sequence 'x': the model is for proteins, but the sequence is DNA"),
        ("", {}, "sequence 'x': the input is empty"),
        ("MKV", {"strand": "-"}, "only DNA"),
        ("MKV", {"filter": "blast"}, "filter must be one of"),
        ("MKV", {"mode": "global", "domains": True}, "require mode='local'"),
        ("--.", {}, "only gaps"),
        ("MKV", {"cutoff": "gathering"}, "has no gathering cutoff"),
        ("MKV", {"cutoff": "gathering", "expected_members": 2}, "pass only one"),
        ("MKV", {"max_evalue": math.nan}, "max_evalue must be"),
    ],
)
def test_invalid_input_error_names_the_cause(protein, sequence, options, message):
    with pytest.raises(ValueError, match=message):
        protein[0].search({"x": sequence}, **options)


def test_pfam_models_give_expected_scores_and_domains(shared_data):
    directory = shared_data / "profiles"
    coil = generate_sequence(np.random.default_rng(0), 400, "EKLQ")
    assert profile.load(directory / "SMC_N.hmm.gz").log_odds(coil) < 0

    gene = profile.load(directory / "2OG-FeII_Oxy_3-nt.hmm")
    member = gene.consensus.upper()
    assert gene.log_odds(reverse_complement(member)) == gene.log_odds(member) > 200

    pabp = next(item for item in read_fasta(shared_data / "proteins" / "human.fasta.gz") if "|PABP1_" in item.id)
    (hit,) = profile.load(directory / "RRM_1.hmm").search([pabp], domains=True)
    assert [domain.start for domain in hit.domains] == pytest.approx([12, 100, 192, 295], abs=2)


def test_biopython_seq_is_accepted_and_non_ascii_symbol_is_rejected():
    family = profile.build(["MKWICHFYDE"])
    assert family.log_odds(Seq("MKWICH")) == family.log_odds("MKWICH")
    for sequence in "MKéW", "MKéW".encode():
        with pytest.raises(ValueError, match="sequence 'x': the symbol 'é' at position 2"):
            family.search({"x": sequence})


def test_score_does_not_depend_on_the_rest_of_the_database(protein):
    """Sequences of similar length are scored in SIMD lanes, and the remainder one by one."""
    model, ancestor = protein
    rng = np.random.default_rng(0)
    texts = [generate_sequence(rng, length, "ACDEFGHIKLMNPQRSTVWY") for length in range(100, 130)] + [ancestor] * 11
    hits = model.search(texts)
    assert [hit.position for hit in hits[:11]] == list(range(30, 41))
    assert [hit.bits for hit in hits] == [model.log_odds(texts[hit.position]) for hit in hits]


@pytest.mark.parametrize("mode", ["local", "global"])
def test_expected_bias_matches_the_expected_counts_of_the_hmm(protein, mode):
    model, ancestor = protein
    hmm = model._scorer._get_hmm(100) if mode == "local" else model.hmm(mode)
    # The global model's scaled pass underflows on the last input.
    texts = [ancestor, "GG" + ancestor[:30] + "XBZ" + ancestor[33:].lower(), "W" * 400 + ancestor * 9]
    is_inner = [name[0] in "MI" for name in hmm.states]
    log_likelihoods, biases = model._scorer._compute_expected_biases(hmm, [text.encode() for text in texts])
    for text, log_likelihood, bias in zip(texts, log_likelihoods, biases, strict=True):
        counts = hmm.expected_counts([text]).emissions[is_inner]
        null2 = np.average(hmm.emissions[is_inner], axis=0, weights=counts.sum(axis=1))
        assert bias == pytest.approx(counts.sum(axis=0) @ np.log2(null2 / model.background))
        assert log_likelihood == pytest.approx(hmm.log_likelihood(text))


@pytest.mark.parametrize("symbols", ["ACGT", "ACDEFGHIKLMNPQRSTVWY"])
@pytest.mark.parametrize("column_count", [1, 12, 95, 96, 200])
def test_msv_filter_matches_pyhmmer(symbols, column_count):
    rng = np.random.default_rng(column_count)
    ancestor = generate_sequence(rng, column_count, symbols)
    model = profile.build([ancestor], alphabet="dna" if symbols == "ACGT" else "protein")
    hmmer_filter = model._hmmer_filter
    optimized = hmmer_filter._optimized_profile.copy()
    texts = [
        "".join(
            generate_sequence(rng, rng.integers(1, 200), symbols + "N")
            + ancestor[rng.integers(column_count) :][: rng.integers(25)]
            for _ in range(rng.integers(1, 4))
        )
        for _ in range(100)
    ]
    scores = []
    for target in digitize_sequences([text.encode() for text in texts], model.alphabet):
        optimized.L = length = len(target)
        scores.append(optimized.msv_filter(target) + length * math.log1p(1 / length) + math.log1p(length))
    for min_score in (-4, -2, 0, 3, 30):
        expected = [(i, OVERFLOWED if x == math.inf else PASSED) for i, x in enumerate(scores) if x >= min_score]
        assert hmmer_filter._msv_filters["+"].classify_rows(texts, min_score, 1000) == expected
        if symbols == "ACGT":
            reversed_texts = list(map(reverse_complement, texts))
            assert hmmer_filter._msv_filters["-"].classify_rows(reversed_texts, min_score, 1000) == expected


@pytest.mark.parametrize("filter", ["none", "hmmer"])
def test_hits_do_not_depend_on_blocks_groups_or_threads(protein, monkeypatch, filter):
    model, ancestor = protein
    rng = np.random.default_rng(9)
    texts = [sample_background(rng, model, rng.integers(1, 300)) + ancestor[: rng.integers(60)] for _ in range(60)]
    items = [*texts, ("gapped", "--" + ancestor + "*"), ["list", ancestor], bytearray(ancestor.encode())]
    expected = model.search(items, domains=True, filter=filter, threads=1)
    assert [(hit.id, hit.position, hit.length) for hit in expected if hit.position > 60] == [
        ("list", 61, 60),
        ("62", 62, 60),
    ]
    for name, value in {"_MAX_BLOCK_RESIDUES": 500, "_WINDOW_RESIDUES": 4000, "_GROUP_CELLS": 1}.items():
        monkeypatch.setattr(searching, name, value)
    assert model.search(iter(items), domains=True, filter=filter, threads=3) == expected
    with pytest.raises(kbest.InvalidInputError, match="sequence '63': the symbol '1' at position 2") as caught:
        model.search([*items, "MK1"], filter=filter, threads=3)
    assert caught.value.index == 63


def test_filter_passes_the_marginal_hits_of_hmmsearch(shared_data):
    """SNX2 depends on the file's COMPO line. For PFD6, HMMER's domain definition depends on rounding."""
    proteome = read_fasta(shared_data / "proteins" / "human.fasta.gz")
    proteins = [record for record in proteome if record.id.split("|")[1] in ("O60749", "O15212")]
    hits = profile.load(shared_data / "profiles" / "SMC_N.hmm.gz").search(proteins, filter="hmmer")
    assert sorted(hit.position for hit in hits) == [0, 1]
