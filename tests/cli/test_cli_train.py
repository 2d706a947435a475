import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

import kbest
from kbest.cli import main
from kbest.emissions import Gaussian

SEQUENCES = ["ATATCGCGCGAT", "GCGCGATATTA"]
LABELLINGS = ["----++++++--", "++++??-----"]
FASTA = "".join(f">s{i}\n{x}\n" for i, x in enumerate(SEQUENCES))
THREE_LINE = "".join(f">s{i} | note\n{SEQUENCES[i]}\n{LABELLINGS[i]}\n" for i in range(2))
INITIAL_MODEL = kbest.HMM(
    [[0.8, 0.2], [0.3, 0.7]], [[0.3, 0.2, 0.2, 0.3], [0, 0.4, 0.4, 0.2]], alphabet=kbest.DNA, labels="-+"
)


@pytest.fixture
def run_train(tmp_path, monkeypatch):
    """Runs the command on a file with the given name and content, and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    INITIAL_MODEL.save("start.json")

    def run_command(name, content, *options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            return main(["train", "start.json", name, "-o", "out.json", *options])
        except SystemExit as error:
            return error.code

    return run_command


def assert_saved_model_matches(expected):
    model = kbest.load("out.json")
    np.testing.assert_allclose(model.emissions, expected.model.emissions, atol=1e-9)
    np.testing.assert_allclose(model.transitions, expected.model.transitions, atol=1e-9)


def test_decode_loads_the_trained_model(run_train, capsys):
    assert run_train("x.fa", FASTA + ">empty\n", "--pseudocount", "1", "--max-iterations", "3") == 0
    assert "empty" in capsys.readouterr().err
    assert_saved_model_matches(INITIAL_MODEL.fit(SEQUENCES, pseudocount=1, max_iterations=3))
    assert main(["decode", "out.json", "x.fa", "--format", "jsonl"]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert first["paths"][0]["score"] == pytest.approx(kbest.load("out.json").decode(SEQUENCES[0]).scores[0])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("x.3line", THREE_LINE, []),
        ("x.3line.gz", gzip.compress(THREE_LINE.encode()), []),
        (
            "x.txt",
            "\ufeff# note\r\n" + THREE_LINE.lower().replace("\n", " \r\n\r\n"),
            ["--input-format", "3line"],
        ),
        ("x.3line", THREE_LINE.replace("GAT\n", "GAT*\n").replace("-", " - "), []),
        ("x.3line", THREE_LINE.replace("+", "I").replace("?", "U"), ["--map", "I=+", "--map", "U=+,-"]),
        (
            "x.3line",
            THREE_LINE.replace("+", " CpG ").replace("-", " - ").replace("?", " ? "),
            ["--map", "CpG=+"],
        ),
        ("x.3line", THREE_LINE.replace("?", "="), ["--map", "==?"]),
    ],
)
@pytest.mark.parametrize("method", ["baum_welch", "conditional"])
def test_labelled_input_variants_train_the_same_model(run_train, name, content, options, method):
    assert run_train(name, content, "--method", method, "--anchor", "3", *options) == 0
    labellings = [[None if label == "?" else label for label in labels] for labels in LABELLINGS]
    assert_saved_model_matches(INITIAL_MODEL.fit(SEQUENCES, labellings=labellings, method=method, anchor=3))


def test_train_reads_stdin_and_writes_stdout(run_train, tmp_path):
    command = [sys.executable, "-m", "kbest", "train", "start.json", "-", "--input-format", "3line"]
    process = subprocess.run(command, input=THREE_LINE, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert json.loads(process.stdout)["labels"] == ["-", "+"]
    assert "converged" in process.stderr


@pytest.mark.parametrize(
    ("name", "content", "options", "status", "message"),
    [
        ("x.fa", FASTA + ">bad\nAC!T\n>worse\nZ\n", [], 1, "record worse"),
        ("x.fa", "", [], 1, "no inputs"),
        ("x.txt", THREE_LINE, [], 2, "give --input-format 3line"),
        ("x.txt", ">a\nMSWIILVIAG\nOOOMMMMIII\n", [], 2, "give --input-format 3line"),
        ("x.txt", ">a\nACGT\n-+-+\n", [], 2, "seems to end in its labels"),
        ("x.fa", FASTA, ["--method", "conditional"], 2, "need labelled sequences"),
        ("x.fa", FASTA, ["--pseudocount", "-1"], 2, "at least 0"),
        ("x.3line", THREE_LINE + ">island\nCA\n++\n", [], 1, "record island: the model has no path"),
        ("x.3line", THREE_LINE + ">odd\nCA\n+x\n", [], 1, "record odd: 'x' at position 1"),
        ("x.3line", THREE_LINE + ">short\nCA\n+\n", [], 1, "line 7: record short has 2 residues but 1 labels"),
        ("x.3line", FASTA, [], 1, "line 1: record s0 has 12 residues but no line of labels"),
        ("x.3line", ">wrapped\nAC\nGT\n--\n--\n", [], 1, "line 4: expected a '>' header"),
        ("x.3line", THREE_LINE.encode("utf-16"), [], 1, "UTF-16"),
        ("x.3line.gz", gzip.compress(THREE_LINE.encode())[:-9], [], 1, "corrupt"),
        ("x.3line", THREE_LINE, ["--map", "U=z"], 2, "no label 'z'"),
    ],
)
def test_invalid_input_is_reported_and_no_model_is_written(
    run_train, name, content, options, status, message, capsys, tmp_path
):
    assert run_train(name, content, *options) == status
    assert message in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["start.json", name]


def test_stop_is_counted_if_the_alphabet_has_it(run_train):
    kbest.HMM([[1.0]], [[0.5, 0.5]], alphabet="A*").save("start.json")
    assert run_train("x.fa", ">a\nAAA*\n>b\nAAA*\n") == 0
    np.testing.assert_allclose(kbest.load("out.json").emissions, [[0.75, 0.25]])


def test_default_pseudocount_keeps_unobserved_symbols_decodable(run_train, tmp_path):
    kbest.load("cpg").save("start.json")
    (tmp_path / "other.fa").write_text(">b\nGGCGNNNNTTCC\n")
    assert run_train("x.fa", ">a\nATATTTAACA\n") == 0
    assert main(["decode", "out.json", "other.fa"]) == 0
    assert run_train("x.fa", ">a\nATATTTAACA\n", "--pseudocount", "0") == 0
    assert main(["decode", "out.json", "other.fa"]) == 1


@pytest.mark.parametrize("command", ["train", "decode"])
def test_model_with_continuous_emissions_is_rejected(tmp_path, capsys, command):
    kbest.HMM([[1.0]], Gaussian([0.0], variances=[1.0])).save(tmp_path / "real.json")
    (tmp_path / "x.fa").write_text(FASTA)
    assert main([command, str(tmp_path / "real.json"), str(tmp_path / "x.fa")]) == 1
    assert "real.json cannot read sequences: it emits numbers" in capsys.readouterr().err
