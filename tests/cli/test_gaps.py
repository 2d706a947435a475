"""`kbest decode` and `kbest train` on rows of an alignment, against the same rows without gaps."""

from pathlib import Path

import numpy as np
import pytest
from decode_example import MODEL, parse_jsonl, write_fasta

import kbest
from kbest.cli import main
from kbest.plot import plot_paths

pytestmark = pytest.mark.usefixtures("decode_directory")

ROW, RESIDUES, COLUMNS = "--AC..GG-T---AATGC--", "ACGGTAATGC", [2, 3, 6, 7, 9, 13, 14, 15, 16, 17]


def decode_row(run_decode, row, *options, **keywords):
    write_fasta({"a": row})
    (record,) = parse_jsonl(run_decode("-k", "9", "--format", "jsonl", *options, **keywords).out)
    return record


def map_paths(paths):
    for path in paths:
        path["segments"] = [[label, COLUMNS[start], COLUMNS[stop - 1] + 1] for label, start, stop in path["segments"]]
    return paths


@pytest.mark.parametrize(
    "options",
    ["", "--distinct --probabilities", "--local --label a --mean-posteriors", "--differences --probabilities"],
)
def test_decode_ignores_gaps_and_reports_row_positions(run_decode, options):
    expected = map_paths(decode_row(run_decode, RESIDUES, *options.split())["paths"])
    assert decode_row(run_decode, ROW, *options.split()) == {"id": "a", "length": len(ROW), "paths": expected}


def test_region_indexes_each_row(run_decode):
    expected = [
        map_paths(decode_row(run_decode, RESIDUES, "--local", "--region", "3-5")["paths"]),
        decode_row(run_decode, RESIDUES, "--local", "--region", "5-12")["paths"],
    ]
    write_fasta({"gapped": ROW, "ungapped": RESIDUES, "gaps in region": "ACGT" + "-" * 8 + "A"})
    records = parse_jsonl(
        run_decode("-k", "9", "--format", "jsonl", "--local", "--region", "5-12", "--plot", "plots").out
    )
    assert [record["paths"] for record in records[:2]] == expected
    assert len(records[2]["paths"]) == 1
    assert len(list(Path("plots").iterdir())) == 3


def test_plot_draws_at_row_positions():
    paths = MODEL.decode(RESIDUES)
    *_, curves, tracks = plot_paths(MODEL, RESIDUES, paths, positions=COLUMNS).axes
    boxes = sorted(tuple(box.get_extents().intervalx) for box in tracks.collections[0].get_paths())
    assert boxes == [(COLUMNS[start], COLUMNS[stop - 1] + 1) for _, start, stop in paths[0].segments]
    values = sorted(patch.get_data().values[COLUMNS].tolist() for patch in curves.patches if not patch.get_fill())
    np.testing.assert_allclose(values, sorted(MODEL.posteriors(RESIDUES, by="label").T.tolist()))


def test_stop_before_trailing_gaps_is_dropped(run_decode):
    expected = decode_row(run_decode, "MKLVW", model="membrane")["paths"]
    assert decode_row(run_decode, "MKLVW*--", model="membrane")["paths"] == expected


def test_record_of_only_gaps_is_empty(run_decode):
    write_fasta({"gaps": "--.-", "a": "A"})
    assert "record gaps is empty" in run_decode().err


@pytest.mark.parametrize(
    ("alphabet", "row", "residue_count", "stop"), [("A-", "A-.-A", 4, 5), ("Aé", "-é-é-", 2, 4), ("A*", "A-A.", 3, 4)]
)
def test_alphabet_determines_the_gap_characters(run_decode, alphabet, row, residue_count, stop):
    kbest.HMM([[1.0]], [[0.5, 0.5]], alphabet=alphabet).save("model.json")
    record = decode_row(run_decode, row)
    (path,) = record["paths"]
    assert record["length"] == len(row)
    assert (path["score"], path["segments"][-1][2]) == (pytest.approx(residue_count * np.log(0.5)), stop)


def test_train_does_not_detect_trailing_gaps_as_labels():
    write_fasta({"a": "ACGT----"})
    assert main(["train", "cpg", "in.fa", "--max-iterations", "1"]) == 0


@pytest.mark.parametrize("command", ["decode", "train"])
@pytest.mark.parametrize(("row", "message"), [("A--A?A", "'?' at position 4"), ("A--ACA", "probability at position 4")])
def test_error_reports_the_row_position(capsys, command, row, message):
    kbest.HMM([[1.0]], [[1.0, 0.0]], alphabet="AC").save("model.json")
    write_fasta({"a": row})
    assert main([command, "model.json", "in.fa"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "gapped", "ungapped"),
    [("in.fa", ROW, RESIDUES), ("in.3line", f"{ROW}\n-xaa..bb-a???b?aab--", f"{RESIDUES}\naabbab?aab")],
)
def test_train_ignores_gaps_and_their_labels(capsys, name, gapped, ungapped):
    kbest.HMM(MODEL.transitions, MODEL.emissions, alphabet=kbest.DNA, labels="abb").save("model.json")
    models = []
    for text in gapped, ungapped:
        Path(name).write_text(f">a\n{text}\n")
        assert main(["train", "model.json", name, "--max-iterations", "3"]) == 0
        models.append(capsys.readouterr().out)
    assert models[0] == models[1]


def test_comment_character_of_the_alphabet_is_scored(run_decode):
    kbest.HMM([[1.0]], [[0.5, 0.5]], alphabet="A#").save("model.json")
    assert decode_row(run_decode, "#A\n;comment\n##")["length"] == 4


def test_model_with_a_space_symbol_is_rejected(run_decode):
    kbest.HMM([[1.0]], [[0.5, 0.5]], alphabet="A ").save("model.json")
    assert "FASTA ignores its symbol ' '" in run_decode(status=1).err
