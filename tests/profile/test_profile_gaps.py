"""A gapped sequence gives the results of its residues, with positions that index the gapped sequence."""

import pickle

import numpy as np
import pytest
from profile_examples import AMINO_ACIDS, generate_sequence, mutate_sequence, reverse_complement

import kbest
from kbest import profile
from kbest.cli import main


@pytest.fixture(scope="module", params=[AMINO_ACIDS, "ACGT"])
def example(request):
    """A profile, a sequence with two domains, the same with gaps, and the position of each residue among the gaps."""
    rng, symbols = np.random.default_rng(0), request.param
    ancestor = generate_sequence(rng, 70, symbols)
    model = profile.build([mutate_sequence(rng, ancestor, 0.1, symbols) for _ in range(5)])
    second_domain = reverse_complement(ancestor) if symbols == "ACGT" else ancestor
    sequence = "".join(generate_sequence(rng, 250, symbols) + domain for domain in (ancestor, second_domain))
    row = "--" + "".join(residue + rng.choice(["", "", "-", "..", "-" * 9]) for residue in sequence) + "-."
    return model, sequence, row, np.flatnonzero([character.isalpha() for character in row])


@pytest.mark.parametrize("options", [{"mode": "global"}, {"domains": True}, {"domains": True, "filter": "hmmer"}])
def test_search_ignores_gaps(example, options):
    model, sequence, row, positions = example
    (expected,), (hit,) = (model.search([x], **options) for x in (sequence, row))
    domains = tuple(x._replace(start=positions[x.start], stop=positions[x.stop - 1] + 1) for x in expected.domains)
    assert len(domains) == 2 * ("domains" in options)
    assert hit == expected._replace(length=len(row), domains=domains)
    assert model.log_odds(row) == model.log_odds(sequence)


def test_alignment_positions_index_the_gapped_sequence(example):
    model, sequence, row, positions = example
    ungapped, gapped = (
        [model.align(x, 3), model.align(x, 3, mode="global"), *model.align_domains(x, 3)] for x in (sequence, row)
    )
    for expected_alignments, alignments in zip(ungapped, pickle.loads(pickle.dumps(gapped)), strict=True):
        np.testing.assert_array_equal(alignments.bits, expected_alignments.bits)
        np.testing.assert_array_equal(alignments.border_probabilities, expected_alignments.border_probabilities)
        assert alignments.columns.shape == (3, len(row))
        for expected, alignment in zip(expected_alignments, alignments, strict=True):
            assert (alignment.start, alignment.stop - 1) == (positions[expected.start], positions[expected.stop - 1])
            assert alignment.pairs.tolist() == [[positions[index], column] for index, column in expected.pairs]
            blocks = [[x.split()[1:] for x in str(y).splitlines() if "  sequence" in x] for y in (expected, alignment)]
            assert blocks[0]
            assert blocks[1] == [
                [str(positions[int(first) - 1] + 1), text, str(positions[int(last) - 1] + 1)]
                for first, text, last in blocks[0]
            ]


def test_refine_ignores_gaps(example):
    model, sequence, row, _ = example
    expected, refined = (profile.refine(model, [x], max_iterations=2).profile for x in (sequence, row))
    np.testing.assert_array_equal(refined.match, expected.match)


def test_stop_codon_before_trailing_gaps_is_not_scored():
    model = profile.build(["MKWVCHFYDE"])
    assert model.log_odds("MKW-VCHFYDE*--") == model.log_odds("MKWVCHFYDE")
    assert model.align("MK*V-CHFYDE*--")[0].columns.tolist() == [0, 1, 2, 3, -1, 4, 5, 6, 7, 8, 9, -1, -1, -1]


def test_invalid_symbol_error_has_the_gapped_position_and_the_index():
    with pytest.raises(kbest.InvalidInputError) as caught:
        profile.build(["MKWVCHFYDE"]).search(["MKW", "M--K7"])
    assert (caught.value.index, caught.value.position) == (1, 4)


def test_align_command_names_rows_by_gapped_positions(tmp_path, capsys):
    profile.build(["MKWVCHFYDE"]).save(model := tmp_path / "family.json")
    (fasta := tmp_path / "rows.fa").write_text(">row\n---MKWVC----HFYDE--\n")
    assert main(["profile", "align", str(model), str(fasta), "--format", "a2m"]) == 0
    assert capsys.readouterr().out.split()[::3] == [">row/4-17", "MKWVCHFYDE"]
