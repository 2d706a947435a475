"""Alignments to a profile, against enumeration and against HMMER."""

import pickle
from collections import Counter

import numpy as np
import pyhmmer
import pytest
from profile_examples import create_random_profile, enumerate_alignments, generate_sequence

import kbest
from kbest import profile, significance
from kbest.io.alignment import read_single_alignment
from kbest.io.fasta import read_fasta
from kbest.profile.architecture import FLANK_LOOP

DOMAIN = "MKWVCHFYDEPGNRTLIAQS"


@pytest.mark.parametrize("mode", ["local", "global"])
@pytest.mark.parametrize("length", [1, 2, 3, 5])
@pytest.mark.parametrize("n", [1, 2, 4, 6])
def test_all_ranks_match_enumeration(mode, length, n):
    rng = np.random.default_rng([length, n])
    model, text = create_random_profile(rng, length), generate_sequence(rng, n, "ACGT")
    expected = enumerate_alignments(model, text, mode, FLANK_LOOP)
    total = sum(expected.values())

    alignments = model.align(text, 10**6, mode=mode, strand="+")
    actual = [tuple(map(tuple, alignment.pairs.tolist())) for alignment in alignments]
    assert sorted(actual) == sorted(expected)
    np.testing.assert_allclose(alignments.probabilities, [expected[pairs] / total for pairs in actual])
    np.testing.assert_allclose(alignments.probabilities * total, sorted(expected.values(), reverse=True))
    one_domain = significance.log_odds(model.hmm(mode), text, model.background_hmm(mode))
    np.testing.assert_allclose(np.logaddexp2.reduce(alignments.bits), one_domain)
    np.testing.assert_array_equal(alignments.columns, [alignment.columns for alignment in alignments])
    if mode == "local":
        by_boundaries = Counter()
        for pairs, weight in expected.items():
            by_boundaries[pairs[0][0], pairs[-1][0]] += weight / total
        np.testing.assert_allclose(alignments.border_probabilities, [by_boundaries[p[0][0], p[-1][0]] for p in actual])
    else:
        np.testing.assert_allclose(np.exp(alignments.paths.scores).sum(), total)


@pytest.mark.parametrize("mode", ["local", "global"])
def test_formatted_rows_match_pairs(mode):
    rng = np.random.default_rng(1)
    model, text = create_random_profile(rng, 5), "GATTAC"
    for alignment in model.align(text, 10**6, mode=mode, strand="+"):
        residue, column, pairs = alignment.start, alignment.profile_start, []
        for profile_symbol, sequence_symbol in zip(alignment.profile_row, alignment.sequence_row, strict=True):
            assert profile_symbol == "." or profile_symbol == model.consensus[column]
            assert sequence_symbol == "-" or sequence_symbol == (
                text[residue].lower() if profile_symbol == "." else text[residue]
            )
            if profile_symbol != "." and sequence_symbol != "-":
                pairs.append([residue, column])
            residue, column = residue + (sequence_symbol != "-"), column + (profile_symbol != ".")
        assert (pairs, residue, column) == (alignment.pairs.tolist(), alignment.stop, alignment.profile_stop)


def test_local_alternatives_differ_in_one_interval():
    model, text = profile.build([DOMAIN]), "GG" + DOMAIN + "GG"
    (alternatives,) = model.align_domains(text, 8, local=True)
    ranked = model.align(text, 500).paths
    expected = [path.score for path in ranked if len(path.differences) < 2][:8]
    assert alternatives.paths.scores.tolist() == expected != ranked.scores[:8].tolist()


def test_align_locates_domain_in_long_protein():
    rng = np.random.default_rng(2)
    model = profile.build([DOMAIN])
    best = model.align(generate_sequence(rng, 2000) + DOMAIN + generate_sequence(rng, 3000))[0]
    assert (best.start, best.stop, best.profile_start, best.profile_stop) == (2000, 2020, 0, 20)
    assert best.bits > 20


def test_case_stop_codon_and_unknown_residues_preserve_positions():
    model = profile.build([DOMAIN])
    clean = model.align(DOMAIN, mode="global")[0]
    assert model.align(DOMAIN.lower() + "*", mode="global")[0].score == clean.score
    unknown = model.align(DOMAIN[:5] + "X*U" + DOMAIN[8:], mode="global")[0]
    np.testing.assert_array_equal(unknown.pairs, clean.pairs)
    assert "|||||   ||||" in str(unknown)


def test_format_wraps_rows_with_positions():
    model = profile.build([DOMAIN], name="family", prior="constant", pseudocount=0.01)
    alignments = model.align("MKWVCHFYAADEPGNRIAQS", 2, mode="global")
    assert alignments[0].format("query", width=12).splitlines()[1:] == [
        "  family  1 MKWVCHFY..DE 10",
        "            ||||||||  ||",
        "  query   1 MKWVCHFYaaDE 12",
        "",
        "  family 11 PGNRTLIAQS 20",
        "            ||||  ||||",
        "  query  13 PGNR--IAQS 20",
    ]
    assert "^" in str(alignments[1])


def test_format_pads_names_and_omits_positions_of_gap_blocks():
    model = profile.build([DOMAIN], name="é\t", prior="constant", pseudocount=0.01)
    alignment = model.align("MKWVCHFYAADEPGNRIAQS", mode="global")[0]
    lines = alignment.format("%s", width=2).splitlines()
    assert lines[17:20] == ["  é\\t  - .. -", "", "  %s   9 aa 10"]
    assert lines[33:36] == ["  é\\t 15 TL 16", "", "  %s   - -- -"]
    assert alignment.format(width=10**30) == alignment.format(width=22)


def test_caret_marks_residues_that_differ_from_best_alignment():
    alignments = create_random_profile(np.random.default_rng(5), 6).align("GATTACAT", 50, mode="global", strand="+")
    for alignment in alignments[1:]:
        *_, symbols, marks = alignment.format().splitlines()
        margin = symbols.rindex(alignment.sequence_row)
        cells = zip(alignment.sequence_row, marks[margin:].ljust(len(alignment.sequence_row)), strict=True)
        moved = [mark == "^" for letter, mark in cells if letter != "-"]
        assert moved == (alignment.columns != alignments[0].columns).tolist()


def test_hmm_edge_count_is_linear_in_length():
    model = create_random_profile(np.random.default_rng(3), 2000)
    for mode in ("local", "global"):
        assert len(model.hmm(mode).edge_probabilities) <= 9 * len(model)
        assert model.hmm(mode) is model.hmm(mode)


def test_alignments_round_trip_through_pickle():
    alignments = profile.build([DOMAIN]).align(DOMAIN[3:], 3)
    assert str(pickle.loads(pickle.dumps(alignments))) == str(alignments)


def test_json_profile_round_trips_and_loads_as_hmm(tmp_path):
    model = create_random_profile(np.random.default_rng(4), 7)
    model.save(tmp_path / "family.json")
    assert kbest.load(tmp_path / "family.json").log_likelihood("GATTACA") == pytest.approx(
        model.hmm("global").log_likelihood("GATTACA")
    )
    loaded = profile.load(tmp_path / "family.json")
    assert (loaded.name, loaded.alphabet) == ("family", kbest.DNA)
    for field in ("match", "transitions", "background"):
        np.testing.assert_allclose(getattr(loaded, field), getattr(model, field), rtol=1e-12)


def test_load_rejects_non_profile_models(tmp_path):
    for model in (kbest.HMM([[1.0]], [[0.25] * 4], alphabet=kbest.DNA), kbest.Chain([[0.0]])):
        model.save(tmp_path / "other.json")
        with pytest.raises(ValueError, match=r"other\.json: the model is not a profile"):
            profile.load(tmp_path / "other.json")


def test_errors_name_invalid_arguments():
    model = profile.build([DOMAIN])
    with pytest.raises(ValueError, match="mode must be one of"):
        model.align(DOMAIN, mode="glocal")
    with pytest.raises(ValueError, match="position 2"):
        model.align("MK1")
    transitions = model.transitions.copy()
    transitions[3, 0, 0] = 0.1
    with pytest.raises(ValueError, match=r"transitions\[3\]\[0\] must be probabilities"):
        profile.Profile(model.match, transitions, alphabet=kbest.PROTEIN)


@pytest.mark.parametrize(("family", "members"), [("globins4", "globins45.fa"), ("Pkinase", "Pkinase.sto")])
def test_best_alignment_agrees_with_hmmer(shared_data, family, members):
    directory = shared_data / "profiles"
    records = (
        read_single_alignment(directory / members).rows if members.endswith(".sto") else read_fasta(directory / members)
    )
    texts = [record.sequence.translate(None, b".-").decode() for record in records]
    with pyhmmer.plan7.HMMFile(directory / f"{family}.hmm") as file:
        hmm = file.read()
    digital = pyhmmer.easel.DigitalSequenceBlock(
        hmm.alphabet,
        [pyhmmer.easel.TextSequence(name=str(i), sequence=t).digitize(hmm.alphabet) for i, t in enumerate(texts)],
    )
    aligner = pyhmmer.plan7.TraceAligner()
    traces = aligner.compute_traces(hmm, digital)
    rows = aligner.align_traces(hmm, digital, traces, all_consensus_cols=True).alignment

    model = profile.load(directory / f"{family}.hmm")
    shared_count = kbest_count = hmmer_count = 0
    for text, row in zip(texts, rows, strict=True):
        columns = np.cumsum([letter.isupper() or letter == "-" for letter in row]) - 1
        expected = np.array([c if a.isupper() else -1 for a, c in zip(row, columns, strict=True) if a.isalpha()])
        actual = model.align(text)[0].columns
        shared_count += np.sum((actual == expected) & (actual >= 0))
        kbest_count += np.sum(actual >= 0)
        hmmer_count += np.sum(expected >= 0)
    print(f"{family}: {shared_count} matches agree; kbest has {kbest_count} and HMMER {hmmer_count}")
    assert shared_count >= 0.95 * max(kbest_count, hmmer_count)
