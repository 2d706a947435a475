import math

import pytest

from kbest.errors import InvalidInputError
from kbest.topology import Prediction, bbm_correct, bbm_distance, layout, phobius_correct, same_topology


def build_labelling(first_side, *helices, length=100):
    sides = "io" if first_side == "i" else "oi"
    labelling = ""
    for index, (start, stop) in enumerate(helices):
        labelling = labelling.ljust(start, sides[index % 2]).ljust(stop, "M")
    return labelling.ljust(length, sides[len(helices) % 2])


TRUTH = build_labelling("i", (10, 30), (60, 80))


@pytest.mark.parametrize(
    ("predicted", "is_correct", "distance"),
    [
        (TRUTH, True, 0),
        (build_labelling("i", (12, 30), (60, 83)), True, 3),
        (build_labelling("i", (25, 45), (60, 80)), True, 15),
        (build_labelling("i", (26, 46), (60, 80)), False, 16),
        (build_labelling("i", (10, 30), (45, 65)), True, 15),
        (build_labelling("i", (10, 30), (44, 64)), False, 16),
        (build_labelling("o", (10, 30), (60, 80)), False, math.inf),
        (build_labelling("i", (10, 30)), False, math.inf),
        (build_labelling("i", (10, 30), (35, 55), (60, 80)), False, math.inf),
    ],
)
def test_measures_are_symmetric_and_match_expected_values(predicted, is_correct, distance):
    for pair in ((predicted, TRUTH), (TRUTH, predicted)):
        assert phobius_correct(*pair) is is_correct
        assert bbm_distance(*pair) == distance
        assert [bbm_correct(*pair, tau) for tau in range(20)] == [tau >= distance for tau in range(20)]


def test_layout_accepts_a_prediction():
    assert layout(Prediction.from_labelling(TRUTH, 0.5)) == layout(TRUTH)


def test_proteins_without_helices_differ_only_by_side():
    assert phobius_correct("nhcoo", "SSOOO")
    assert bbm_distance("ooo", "ooo") == 0
    assert not phobius_correct("iii", "ooo")


def test_unknown_first_side_is_inferred_from_a_later_residue():
    assert layout("UUMMMoo").first_side == "i"
    assert layout([None, "M", None, "M", "o"]).first_side == "o"
    assert phobius_correct(TRUTH, "?" * 10 + TRUTH[10:])
    assert not phobius_correct(build_labelling("o", (10, 30), (60, 80)), "?" * 10 + TRUTH[10:])


def test_unknown_side_matches_both_sides():
    assert same_topology("iMo", "?M?")
    assert same_topology("oMi", "?M?")


def test_helix_in_unknown_region_counts_as_an_error():
    assert not phobius_correct(TRUTH, TRUTH[:50] + "?" * 50)


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(InvalidInputError, match="'H' at position 2"):
        layout("iiHHoo")
    with pytest.raises(InvalidInputError, match="2 residues and truth has 3"):
        phobius_correct("ii", "iii")
    with pytest.raises(ValueError, match="tau"):
        bbm_correct("iMo", "oMi", math.inf)
