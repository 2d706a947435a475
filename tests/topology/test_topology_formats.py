import json
import re
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest

from kbest.topology import LABELS, Prediction, Topology
from kbest.topology.formats import FORMATS, format_topology

SIGNAL_AND_HELIX = "nnn" + "h" * 12 + "c" * 5 + "o" * 30 + "M" * 20 + "i" * 5
BARREL = "nhcpp" + "B" * 9 + "ooo" + "B" * 9 + "p" * 19
TWO_HELICES = "ii" + "M" * 18 + "ooo" + "M" * 21 + "i"


def build_prediction(labelling, probability=0.75, **fields):
    """Return a prediction whose posteriors are one-hot on `labelling`."""
    posteriors = {label: (np.array(list(labelling)) == label).astype(float) for label in LABELS}
    return Prediction(**vars(Topology.from_labelling(labelling, probability)), posteriors=posteriors, **fields)


def format_labelling(name, labelling, record_id="p", **fields):
    return FORMATS[name].write(record_id, "a" * len(labelling), build_prediction(labelling, **fields))


def from_notation(notation, length):
    """Read `n4-15c20/21o396-419i` back into a labelling."""
    labelling = ""
    if signal := re.match(r"n(\d+)-(\d+)c(\d+)/\d+", notation):
        first, last, cleavage = map(int, signal.groups())
        labelling = ("n" * (first - 1)).ljust(last, "h").ljust(cleavage, "c")
    for side, first, last in re.findall(r"([io])(\d+)-(\d+)", notation):
        labelling = labelling.ljust(int(first) - 1, side).ljust(int(last), "M")
    return labelling.ljust(length, notation[-1])


@pytest.mark.parametrize(
    ("labelling", "notation"),
    [
        ("i", "i"),
        (SIGNAL_AND_HELIX, "n4-15c20/21o51-70i"),
        (TWO_HELICES, "i3-20o24-44i"),
        ("M" * 20 + "oo" + "M" * 20, "i1-20o23-42i"),
        ("iiMMMiiMMMo", "i3-5i8-10o"),
    ],
)
def test_format_topology_writes_phobius_notation(labelling, notation):
    assert format_topology(build_prediction(labelling)) == notation


def test_table_has_a_row_for_each_topology():
    others = (Topology.from_labelling(BARREL, 0.2), Topology.from_labelling(TWO_HELICES, 3e-7))
    fields = {"alternatives": others, "signal_probability": 0.95, "cleavage_probability": 0.6}
    text = FORMATS["table"].header + format_labelling("table", "nhc" + "o" * 42, **fields)
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "id length rank probability signal n_terminus helices dual topology strands p_signal p_cleavage",
        "p 45 1 0.750 yes outside 0 no n2-2c3/4o 0 0.950 0.600",
        "p 45 2 0.200 yes periplasm 0 no n2-2c3/4p6-14o18-26p 2 0.950 -",
        "p 45 3 3e-07 no inside 2 no i3-20o24-44i 0 0.950 -",
    ]
    assert len(set(map(len, text.splitlines()))) == 1


def test_summary_lists_each_topology_with_its_probability():
    alternatives = (Topology.from_labelling(BARREL, 0.2), Topology.from_labelling("oMi", 3e-7))
    assert format_labelling("summary", TWO_HELICES, alternatives=alternatives, dual=True).splitlines() == [
        "p: 45 aa, possible dual topology",
        "  0.750  2 helices, N-in            i3-20o24-44i",
        "  0.200  2 strands, signal peptide  n2-2c3/4p6-14o18-26p",
        "  3e-07  1 helix, N-out             o2-2i",
    ]


def test_summary_wraps_long_notation_at_120_columns():
    _, *lines = format_labelling("summary", TWO_HELICES * 30).splitlines()
    assert max(map(len, lines)) <= 120
    assert "".join(line.split()[-1] for line in lines) == format_topology(build_prediction(TWO_HELICES * 30))


def test_deeptmhmm_format_lists_each_feature():
    assert format_labelling("deeptmhmm", SIGNAL_AND_HELIX).splitlines() == [
        "# p Length: 75",
        "# p Number of predicted TMRs: 1",
        "p\tsignal\t1\t20",
        "p\toutside\t21\t50",
        "p\tTMhelix\t51\t70",
        "p\tinside\t71\t75",
    ]
    _, count, *rows = format_labelling("deeptmhmm", BARREL).splitlines()
    assert count == "# p Number of predicted TMRs: 2"
    feature_types = ["signal", "periplasm", "Beta sheet", "outside", "Beta sheet", "periplasm"]
    assert [row.split("\t")[1] for row in rows] == feature_types


@pytest.mark.parametrize("name", ["phobius-short", "phobius-long", "tmhmm-short", "tmhmm-long"])
def test_formats_without_barrels_write_one_as_outside(name):
    assert format_labelling(name, BARREL) == format_labelling(name, "nhc".ljust(len(BARREL), "o"))


def test_hairpin_is_distinct_from_two_helices():
    hairpin = "o" * 10 + "B" * 9 + "ppp" + "B" * 9 + "o" * 10
    assert format_labelling("table", hairpin).split()[5:10] == ["outside", "0", "no", "o11-19p23-31o", "2"]
    assert format_labelling("3line", hairpin).split()[2::2] == ["BETA", hairpin.upper()]
    helices = hairpin.translate(str.maketrans("Bp", "Mi"))
    assert Topology.from_labelling(hairpin, 1).key != Topology.from_labelling(helices, 1).key


def test_jsonl_contains_the_id_and_the_fields():
    record_id = 'a"\\b\udcff'
    other = Topology.from_labelling("o" * 45, 0.2)
    record = json.loads(format_labelling("jsonl", TWO_HELICES, record_id, alternatives=(other,), dual=True))
    assert (record["id"], record["labelling"], record["dual"]) == (record_id, TWO_HELICES, True)
    assert record["helices"] == [[2, 20], [23, 44]]
    assert record["alternatives"][0]["probability"] == 0.2


def test_gff3_has_ontology_terms_and_an_escaped_id():
    (region,), *rows = (line.split("\t") for line in format_labelling("gff3", SIGNAL_AND_HELIX, "#a;b%41").splitlines())
    assert region == f"##sequence-region {rows[0][0]} 1 75"
    assert [row[2:6] for row in rows] == [
        ["signal_peptide", "1", "20", "0.75"],
        ["non_cytoplasmic_polypeptide_region", "21", "50", "0.75"],
        ["transmembrane_helix", "51", "70", "0.75"],
        ["cytoplasmic_polypeptide_region", "71", "75", "0.75"],
    ]
    assert {(len(row), row[0][0], unquote(row[0])) for row in rows} == {(9, "%", "#a;b%41")}


@pytest.mark.parametrize(
    ("labelling", "protein_type", "labels"),
    [
        ("ii", "GLOB", "II"),
        ("nhco", "SP", "SSSO"),
        ("oMi", "TM", "OMI"),
        ("nhcoMi", "SP+TM", "SSSOMI"),
        ("nhcpBoBp", "BETA", "SSSPBOBP"),
    ],
)
def test_three_line_format_writes_type_and_labels(labelling, protein_type, labels):
    assert format_labelling("3line", labelling) == f">p | {protein_type}\n{'A' * len(labels)}\n{labels}\n"


def test_phobius_short_format_pads_its_columns():
    assert format_labelling("phobius-short", SIGNAL_AND_HELIX) == "p" + " " * 31 + "1  Y n4-15c20/21o51-70i\n"
    assert format_labelling("phobius-short", "ii", "x" * 40) == "x" * 40 + "  0  0 i\n"


def test_phobius_long_format_lists_each_feature():
    assert format_labelling("phobius-long", SIGNAL_AND_HELIX).splitlines() == [
        "ID   p",
        "FT   SIGNAL        1     20       ",
        "FT   DOMAIN        1      3       N-REGION.",
        "FT   DOMAIN        4     15       H-REGION.",
        "FT   DOMAIN       16     20       C-REGION.",
        "FT   DOMAIN       21     50       NON CYTOPLASMIC.",
        "FT   TRANSMEM     51     70       ",
        "FT   DOMAIN       71     75       CYTOPLASMIC.",
        "//",
    ]


def test_tmhmm_formats_write_a_signal_peptide_as_outside():
    short = format_labelling("tmhmm-short", SIGNAL_AND_HELIX)
    assert short == "p\tlen=75\tExpAA=20.00\tFirst60=10.00\tPredHel=1\tTopology=o51-70i\n"
    assert format_labelling("tmhmm-long", SIGNAL_AND_HELIX).splitlines()[4:] == [
        "# p Total prob of N-in:        0.00000",
        "# p POSSIBLE N-term signal sequence",
        "p\tTMHMM2.0\toutside\t     1    50",
        "p\tTMHMM2.0\tTMhelix\t    51    70",
        "p\tTMHMM2.0\tinside\t    71    75",
    ]


def test_tmhmm_warns_of_an_n_terminal_helix_only_with_signal_peptides_disabled():
    assert "POSSIBLE" in format_labelling("tmhmm-long", TWO_HELICES)
    assert "POSSIBLE" not in format_labelling("tmhmm-long", "i" * 60 + TWO_HELICES)
    prediction = build_prediction(TWO_HELICES)
    prediction.posteriors["h"][5] = 0.01
    assert "POSSIBLE" not in FORMATS["tmhmm-long"].write("p", "A" * 45, prediction)


def test_tmhmm_formats_require_posteriors():
    with pytest.raises(ValueError, match="posteriors=True"):
        FORMATS["tmhmm-short"].write("p", "A", replace(build_prediction("i"), posteriors=None))


def test_real_phobius_short_output_is_reproduced(shared_data):
    sample = (shared_data / "formats" / "phobius_short.txt").read_text()
    rows = [line.split() for line in sample.splitlines()[1:]]
    text = "".join(format_labelling("phobius-short", from_notation(row[3], 600), row[0]) for row in rows)
    assert FORMATS["phobius-short"].header + text == sample


def test_real_phobius_long_output_is_reproduced(shared_data):
    sample = (shared_data / "formats" / "phobius_long_standalone.txt").read_text()
    labels = {"N-": "n", "H-": "h", "C-": "c", "CY": "i", "NO": "o", "": "M"}
    text = ""
    for entry in sample.split("//\n")[:-1]:
        labelling = ""
        for last, note in re.findall(r"(?:DOMAIN|TRANSMEM) +\d+ +(\d+) +(.*)", entry):
            labelling = labelling.ljust(int(last), labels[note[:2]])
        text += format_labelling("phobius-long", labelling, entry.split()[1])
    assert text == sample


def test_real_tmhmm_short_output_is_reproduced(shared_data):
    for line in (shared_data / "formats" / "tmhmm_short.txt").read_text().splitlines(keepends=True):
        name, length, expected, first_60_sum, _, notation = (field.split("=")[-1] for field in line.split())
        prediction = build_prediction(from_notation(notation, int(length)))
        prediction.posteriors["M"][:] = 0
        prediction.posteriors["M"][59:61] = float(first_60_sum), float(expected) - float(first_60_sum)
        assert FORMATS["tmhmm-short"].write(name, "A" * int(length), prediction) == line


def test_real_tmhmm_long_output_is_reproduced(shared_data):
    sample = (shared_data / "formats" / "tmhmm_long.txt").read_text()
    name, (expected, first_60_sum, inside) = sample.split()[1], map(float, re.findall(r"\d+\.\d{5}", sample))
    spans = re.findall(r"TMhelix\t +(\d+) +(\d+)", sample)
    notation = "".join(f"{side}{first}-{last}" for side, (first, last) in zip("oio", spans, strict=True))
    length = int(sample.split()[3])
    prediction = build_prediction(from_notation(notation + "i", length))
    prediction.posteriors["M"][:] = 0
    prediction.posteriors["M"][59:61] = first_60_sum, expected - first_60_sum
    prediction.posteriors["i"][0] = inside
    assert FORMATS["tmhmm-long"].write(name, "A" * length, prediction) == sample.rstrip() + "\n"
