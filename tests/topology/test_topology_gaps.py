import numpy as np
import pytest
from Bio.Seq import Seq
from topology_proteins import EMRE, GLYCOPHORIN, OMPA

import kbest
from kbest.errors import InvalidInputError
from kbest.topology import predict, predict_batch


def create_gapped_row(sequence, seed):
    """Return a row with gaps at both ends and between random residues, and the position of each residue."""
    rng = np.random.default_rng(seed)
    positions = 2 + np.cumsum(rng.choice([1, 2, 5], len(sequence)))
    row = rng.choice(["-", "."], positions[-1] + 4)
    row[positions] = list(sequence)
    return "".join(row), positions


@pytest.mark.parametrize("model", [None, "membrane"])
@pytest.mark.parametrize("sequence", [EMRE, GLYCOPHORIN, OMPA], ids=["helices", "signal peptide", "barrel"])
def test_gaps_change_only_the_coordinates(model, sequence):
    row, positions = create_gapped_row(sequence, len(sequence))
    gapped, ungapped = (predict(x, model=model, posteriors=True) for x in (row, sequence))
    for actual, expected in zip((gapped, *gapped.alternatives), (ungapped, *ungapped.alternatives), strict=True):
        assert (actual.key, actual.probability, len(actual.labelling)) == (expected.key, expected.probability, len(row))
        assert "".join(actual.labelling[position] for position in positions) == expected.labelling
        assert list(actual.helices + actual.strands) == [
            (positions[start], positions[stop - 1] + 1) for start, stop in expected.helices + expected.strands
        ]
        assert actual.cleavage == (expected.cleavage and positions[expected.cleavage - 1] + 1)
    for field in ("dual", "signal_probability", "cleavage_probability"):
        assert getattr(gapped, field) == getattr(ungapped, field)
    for label, values in gapped.posteriors.items():
        np.testing.assert_array_equal(values[positions], ungapped.posteriors[label])
        assert not np.delete(values, positions).any()


def test_batch_accepts_gapped_rows_of_each_type():
    row, _ = create_gapped_row(EMRE, 0)
    row = row.replace(".", "-")
    assert predict_batch([row, row.encode(), Seq(row)]) == [predict(row)] * 3


def test_constraints_index_the_row():
    row, positions = create_gapped_row(EMRE, 1)
    actual = predict(row, constraints={positions[27]: "o", range(positions[-3], len(row)): "i"})
    expected = predict(EMRE, constraints={27: "o", range(len(EMRE) - 3, len(EMRE)): "i"})
    assert (actual.key, actual.probability) == (expected.key, expected.probability)
    with pytest.raises(ValueError, match="position 0 covers only gaps"):
        predict(row, constraints={0: "i"})


def test_no_path_error_position_indexes_the_row():
    with pytest.raises(kbest.NoPathError) as error:
        predict("-----" + EMRE, constraints={15: "i", 16: "o"})
    assert error.value.position == 16


def test_invalid_symbol_position_indexes_the_row():
    with pytest.raises(InvalidInputError) as error:
        predict_batch([EMRE, "M--K-7A"])
    assert (error.value.index, error.value.position) == (1, 5)


@pytest.mark.parametrize(("row", "message"), [("-.--", "empty"), ("AC.GT-" * 30, "DNA or RNA")])
def test_gapped_row_without_a_protein_is_rejected(row, message):
    with pytest.raises(InvalidInputError, match=message):
        predict(row)
