"""The options, records and files that `kbest decode` accepts or rejects."""

import gzip

import numpy as np
import pytest
from decode_example import parse_jsonl, write_fasta

import kbest
from kbest.cli import decode, main

pytestmark = pytest.mark.usefixtures("decode_directory")


def test_parallel_output_preserves_record_order(run_decode, monkeypatch):
    rng = np.random.default_rng(0)
    write_fasta({f"r{i}": "".join(rng.choice(list("ACGT"), rng.integers(1, 200))) for i in range(200)})
    single_threaded = run_decode("-k", "3", "--threads", "1", "--format", "jsonl").out
    monkeypatch.setattr(decode, "CHUNK_RESIDUE_COUNT", 150)
    assert run_decode("-k", "3", "--threads", "4", "--format", "jsonl").out == single_threaded
    assert [record["id"] for record in parse_jsonl(single_threaded)] == [f"r{i}" for i in range(200)]


def test_failed_record_is_reported_and_other_records_are_written(run_decode, tmp_path):
    write_fasta({"first": "AC", "bad\x1b": "AC?T", "blank": "", "last": "gn"})
    errors = run_decode("--format", "jsonl", "-o", "out", status=1).err
    assert [record["id"] for record in parse_jsonl((tmp_path / "out").read_text())] == ["first", "last"]
    warning, error = errors.splitlines()
    assert "blank is empty" in warning
    assert error.startswith("kbest: error: record bad\\x1b: ") and "'?'" in error and "position 2" in error


def test_existing_output_is_preserved_when_all_records_fail(run_decode, tmp_path):
    (tmp_path / "out").write_text("older")
    write_fasta({"bad": "A?", "blank": ""})
    assert "every record failed" in run_decode("-o", "out", status=1).err
    assert (tmp_path / "out").read_text() == "older"


@pytest.mark.parametrize(
    ("model", "canonical", "alternative"),
    [
        ("membrane", "MKLVAAXXGW*", "MKLVAAXXGW."),
        ("cpg", "ACNNNNGTNA", "ACXXxxGTnA"),
    ],
)
def test_alternative_stop_and_mask_characters_decode_identically(run_decode, model, canonical, alternative):
    write_fasta({"a": canonical})
    expected = run_decode("-k", "3", model=model).out
    write_fasta({"a": alternative})
    assert run_decode("-k", "3", model=model).out == expected


def test_custom_alphabets_have_no_implicit_aliases():
    for alphabet in map(kbest.Alphabet, ["ACGTN", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"]):
        with pytest.raises(ValueError, match="'-' at position 1"):
            alphabet.encode("A-")


def test_empty_record_warns_and_exits_with_0(run_decode):
    write_fasta({"blank": "", "a": "A"})
    assert "blank is empty" in run_decode().err


def test_memory_error_is_isolated_to_its_record(run_decode, monkeypatch):
    decode_batch = kbest.HMM.decode_batch

    def decode_with_memory_error(self, xs, *args, **options):
        if b"GCTA" in xs:
            raise MemoryError
        return decode_batch(self, xs, *args, **options)

    monkeypatch.setattr(kbest.HMM, "decode_batch", decode_with_memory_error)
    captured = run_decode("--format", "jsonl", status=1)
    assert [record["id"] for record in parse_jsonl(captured.out)] == ["one", "#three"]
    assert "out of memory" in captured.err


def test_stop_is_retained_if_the_alphabet_has_it(run_decode):
    kbest.HMM([[1.0]], [[0.5, 0.5]], alphabet="A*").save("stars.json")
    write_fasta({"a": "AA*"})
    assert parse_jsonl(run_decode("--format", "jsonl", model="stars.json").out)[0]["length"] == 3
    assert parse_jsonl(run_decode("--format", "jsonl").out)[0]["length"] == 2


@pytest.mark.parametrize(
    "options",
    [
        "-k 0",
        "-k 1.5",
        "--threads -1",
        "--within nan",
        "--within -1",
        "--format xml",
        "--label missing",
        "--method no_backtrack --format bed",
        "--method no_backtrack --differences",
        "--method tree --distinct",
        "--method tree --local",
        "--region 1-5",
        "--local --region 0-5",
        "--local --region 5-4",
    ],
)
def test_usage_errors_exit_with_2(run_decode, options):
    captured = run_decode(*options.split(), status=2)
    assert captured.out == ""
    assert "usage: kbest decode" in captured.err


def test_invalid_file_reports_one_error_line_and_writes_no_output(run_decode, tmp_path):
    kbest.Chain([[0.0]]).save("chain.json")
    kbest.HMM([[1.0]], [[1.0]], alphabet=["word"]).save("words.json")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b">a\nACGT\n" * 1000)[:-9])
    before = set(tmp_path.iterdir())
    for role, name in [
        *(("fasta", name) for name in ["missing.fa", "cut.gz", "model.json", "."]),
        *(("model", name) for name in ["missing.json", "in.fa", "chain.json", "words.json"]),
    ]:
        (line,) = run_decode("-o", "out", status=1, **{role: name}).err.splitlines()
        assert name in line
    assert "also an input" in run_decode("-o", "in.fa", status=1).err
    assert set(tmp_path.iterdir()) == before


def test_record_ids_cannot_escape_the_plot_directory(run_decode, tmp_path):
    write_fasta({"../a": "ACGT", "__/A": "GG"})
    run_decode("-k", "3", "--plot", "plots/new")
    images = list(tmp_path.rglob("*.png"))
    assert [image.parent for image in images] == [tmp_path / "plots" / "new"] * 2
    assert all(image.read_bytes().startswith(b"\x89PNG") for image in images)


def test_region_is_plotted_as_svg(run_decode, tmp_path):
    write_fasta({"a": "ACGT", "chr:1": "ACGGT" * 400})
    run_decode("-k", "3", "--local", "--plot", "plots", "--plot-format", "svg", "--region", "chr:1:1,001-1,100")
    (image,) = (tmp_path / "plots").iterdir()
    assert image.name == "chr_1.svg"
    assert ">1,100<" in image.read_text() and ">3:  cost " in image.read_text()


def test_version_option_prints_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"kbest {kbest.__version__}\n"


def test_distinct_option_may_precede_positional_arguments(tmp_path, capsys):
    fasta = tmp_path / "dna.fasta"
    fasta.write_text(">a\n" + "ATTGCA" * 20 + "\n")
    outputs = []
    for before, after in [(["--distinct"], []), ([], ["--distinct", "labelling"]), (["--distinct", "path"], [])]:
        assert main(["decode", *before, "cpg", str(fasta), "-k", "5", *after]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != outputs[2]


def test_protein_model_rejects_dna(run_decode, capsys):
    write_fasta({"gene": "GATTACAGGC" * 5, "protein": "MKWICHFYDEPGNKTLIAQS"})
    captured = run_decode(model="membrane", status=1)
    assert {line.split("\t")[0] for line in captured.out.splitlines()} == {"id", "protein"}
    assert "record gene: the model is for proteins, but the sequence is DNA" in captured.err
    assert main(["train", "membrane", "in.fa"]) == 1
    assert "record gene: the model is for proteins" in capsys.readouterr().err
