import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from topology_proteins import ALBUMIN, EMRE, OMPA

from kbest.cli import main
from kbest.topology import predict
from kbest.topology.formats import FORMATS
from kbest.topology.plot import plot_prediction

PROTEINS = {"sp|P23895|EMRE_ECOLI": EMRE, "albumin": ALBUMIN, "short": "M"}
FASTA = "".join(f">{name} a description\n{sequence}\n" for name, sequence in PROTEINS.items())


@pytest.fixture
def run_topology(tmp_path, capsys):
    """Return a function that runs the command on FASTA text and returns (status, stdout, stderr)."""

    def run_command(*options, fasta=FASTA):
        path = tmp_path / "proteins.fasta"
        path.write_bytes(fasta.encode())
        return main(["topology", str(path), *map(str, options)]), *capsys.readouterr()

    return run_command


def parse_jsonl(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("name", FORMATS)
def test_command_output_matches_predict_in_each_format(run_topology, name):
    output_format = FORMATS[name]
    texts = [output_format.write(key, x, predict(x, posteriors=True)) for key, x in PROTEINS.items()]
    assert run_topology("--format", name) == (0, output_format.header + output_format.separator.join(texts), "")


@pytest.mark.parametrize(
    ("options", "name"), [((), "table"), (("-short",), "phobius-short"), (("-long",), "phobius-long")]
)
def test_default_format_and_phobius_flags_select_the_expected_format(run_topology, options, name):
    assert run_topology(*options) == run_topology("--format", name)


def test_options_are_passed_to_predict(run_topology):
    options = "--alternatives", 2, "--no-signal-peptide", "--model", "membrane"
    actual = parse_jsonl(run_topology("--format", "jsonl", *options)[1])[1]
    expected = predict(ALBUMIN, alternatives=2, signal_peptide=False, model="membrane")
    assert actual == {"id": "albumin"} | expected.to_dict()
    assert predict(ALBUMIN).signal_peptide
    assert not actual["signal_peptide"]


def test_constraints_are_one_based_and_accept_a_record_id(run_topology):
    options = (
        "--constraints",
        "sp|P23895|EMRE_ECOLI:1=i,end=o",
        "--constraints",
        "albumin:41-60=M,40=io,61=io",
    )
    status, output, _ = run_topology("--format", "jsonl", *options)
    emre, albumin, short = parse_jsonl(output)
    assert status == 0
    assert {item["labelling"][0] + item["labelling"][-1] for item in [emre, *emre["alternatives"]]} == {"io"}
    assert [40, 60] in albumin["helices"]
    assert short == {"id": "short"} | predict("M").to_dict()


def test_constraint_may_allow_labels_that_the_model_lacks(run_topology):
    options = "--model", Path(__file__).parents[1] / "data" / "network-version-1.json", "--constraints"
    assert run_topology(*options, "1=So") == run_topology(*options, "1=o")
    assert "no topology has nonzero probability under --constraints" in run_topology(*options, "1=S")[2]


@pytest.mark.parametrize(
    ("constraints", "message", "record_count"),
    [
        ("100-end=i", "record albumin: --constraints refers to position 100, but the sequence has length 70", 1),
        ("albumin:5=i,6=o", "record albumin: no topology has nonzero probability under --constraints", 2),
        ("albumin:5=i,5=o", "record albumin: no topology has nonzero probability under --constraints", 2),
        ("albumen:1=i", "refers to albumen", 3),
    ],
)
def test_unsatisfiable_constraint_is_reported(run_topology, constraints, message, record_count):
    status, output, errors = run_topology("--format", "jsonl", "--constraints", constraints)
    assert (status, len(parse_jsonl(output))) == (1, record_count)
    assert message in errors


@pytest.mark.parametrize(
    "options",
    [
        *(("--constraints", text) for text in ["0=i", "9-3=M", "end-3=M", "3=x", "3", ""]),
        ("--alternatives", "-1"),
        ("-short", "-long"),
        ("-short", "--format", "gff3"),
    ],
)
def test_invalid_options_exit_with_status_2(run_topology, options):
    with pytest.raises(SystemExit) as exit_info:
        run_topology(*options)
    assert exit_info.value.code == 2


def test_invalid_record_is_reported_and_others_are_written(run_topology):
    status, output, errors = run_topology("-long", fasta=f">bad\nMK7A\n>empty\n>good\n{ALBUMIN}\n")
    assert (status, output.count("ID   "), output.split()[1]) == (1, 1, "good")
    assert "record bad" in errors
    assert "record empty" in errors


def test_dna_record_is_rejected(run_topology):
    status, output, errors = run_topology(fasta=f">gene\n{'ATGgcn' * 20}\n>alanine\n{'A' * 50}\n")
    assert (status, "gene" in output, "alanine" in output) == (1, False, True)
    assert "record gene: the model is for proteins, but the sequence is DNA or RNA" in errors


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("tmhmm --short FILE", "tmhmm-short"),  # Trinotate
        ("tmhmm -short -d", "tmhmm-short"),  # predector
        ("tmhmm FILE -noplot -short", "tmhmm-short"),
        ("tmhmm --noplot FILE", "tmhmm-long"),
        ("tmhmm", "tmhmm-long"),
        ("tmhmm -v1 -workdir=/nonexistent -short FILE", "tmhmm-short"),
        ("tmhmm --workdir /nonexistent -plot FILE", "tmhmm-long"),
        ("phobius -raw FILE", "phobius-long"),
        ("phobius -short FILE", "phobius-short"),
        ("phobius FILE --long", "phobius-long"),
        ("phobius", "phobius-long"),
    ],
)
def test_compatibility_commands_accept_pipeline_arguments(run_topology, tmp_path, capsys, monkeypatch, arguments, name):
    expected, path = run_topology("--format", name), tmp_path / "proteins.fasta"
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert (
            main([str(path) if argument == "FILE" else argument for argument in arguments.split()]),
            *capsys.readouterr(),
        ) == expected


def test_tmhmm_short_format_has_six_fields_for_a_barrel(run_topology):
    _, output, _ = run_topology("--format", "tmhmm-short", fasta=f">OmpA\n{OMPA}\n>EmrE\n{EMRE}\n")
    rows = [line.split("\t") for line in output.splitlines()]
    assert [(len(row), row[0], row[4]) for row in rows] == [(6, "OmpA", "PredHel=0"), (6, "EmrE", "PredHel=4")]


def test_multiple_input_files_produce_one_output(run_topology, tmp_path, capsys):
    expected, path = run_topology("-short", fasta=FASTA * 2)[1], tmp_path / "once.fasta"
    path.write_text(FASTA)
    assert main(["phobius", "-short", str(path), str(path)]) == 0
    assert capsys.readouterr().out == expected


def test_three_line_output_is_valid_input(run_topology):
    fasta = f">OmpA\n{OMPA}\n>EmrE\n{EMRE}\n"
    _, three_line, _ = run_topology("--format", "3line", fasta=fasta)
    assert run_topology(fasta=three_line) == run_topology(fasta=fasta)


def test_trailing_period_is_dropped_as_a_stop(run_topology):
    assert run_topology(fasta=f">p\n{EMRE}.\n") == run_topology(fasta=f">p\n{EMRE}\n")


@pytest.mark.parametrize("command", ["topology", "tmhmm", "phobius"])
def test_gaps_shift_the_coordinates_in_every_command(tmp_path, capsys, command):
    (tmp_path / "row.fasta").write_text(f">p\n{'-' * 100}{EMRE[:27]}..{EMRE[27:]}---\n")
    assert main([command, "-short", str(tmp_path / "row.fasta")]) == 0
    helices = [(int(first) - 1, int(last)) for first, last in re.findall(r"(\d+)-(\d+)", capsys.readouterr().out)]
    assert helices == [tuple(end + (100 if end <= 27 else 102) for end in helix) for helix in predict(EMRE).helices]


def test_tmhmm_statistics_count_residues_without_gaps(run_topology):
    gapped, ungapped = (run_topology("--format", "tmhmm-long", fasta=f">p\n{x}\n")[1] for x in ("-" * 70 + EMRE, EMRE))
    assert gapped.splitlines()[1:5] == ungapped.splitlines()[1:5]


def test_end_constraint_applies_to_the_last_residue_of_a_gapped_row(run_topology):
    (record,) = parse_jsonl(run_topology("--format", "jsonl", "--constraints", "end=i", fasta=f">p\n{EMRE}---\n")[1])
    assert record["labelling"] == predict(EMRE, constraints={len(EMRE) - 1: "i"}).labelling + "iii"


def test_existing_output_is_preserved_when_every_record_fails(run_topology, tmp_path):
    (tmp_path / "out").write_text("older")
    assert run_topology("-o", tmp_path / "out", fasta=">bad\nMK7A\n")[0] == 1
    assert (tmp_path / "out").read_text() == "older"


def test_model_with_invalid_labels_is_reported_once(run_topology):
    status, output, errors = run_topology("--model", "cpg")
    assert (status, output, errors.count("\n")) == (1, "", 1)


def test_bom_crlf_case_and_whitespace_do_not_change_the_output(run_topology):
    irregular = f"\ufeff>p\r\n{EMRE[:50].lower()}\r\n\r\n{EMRE[50:70]} {EMRE[70:]}*\r\n"
    assert run_topology("--format", "3line", fasta=irregular) == run_topology(
        "--format", "3line", fasta=f">p\n{EMRE}\n"
    )


def test_internal_stop_is_scored_as_an_unknown_residue(run_topology):
    starred, unknown = (f">p\n{EMRE[:27]}{symbol}{EMRE[28:]}\n" for symbol in "*X")
    assert run_topology("--format", "jsonl", fasta=starred) == run_topology("--format", "jsonl", fasta=unknown)


def test_threaded_output_preserves_input_order(run_topology, tmp_path):
    fasta = "".join(f">p{index}\n{EMRE[index % 50 :] * 3}\n" for index in range(90))
    assert run_topology("-short", "--threads", 3, "-o", tmp_path / "out.gz", fasta=fasta) == (0, "", "")
    threaded = gzip.decompress((tmp_path / "out.gz").read_bytes()).decode()
    assert threaded == run_topology("-short", "--threads", 1, fasta=fasta)[1]
    assert [line.split()[0] for line in threaded.splitlines()[1:]] == [f"p{index}" for index in range(90)]


def test_plot_option_writes_only_inside_its_directory_and_preserves_the_output(run_topology, tmp_path):
    fasta = f">../up$\\x$\n{EMRE}\n>../up$\\x$\nM\n"
    assert run_topology("-short", "--plot", tmp_path / "plots", fasta=fasta) == run_topology("-short", fasta=fasta)
    images = list(tmp_path.rglob("*.png"))
    assert [image.parent.name for image in images] == ["plots", "plots"]


def test_plot_has_a_track_for_each_topology():
    prediction = predict(EMRE, alternatives=2, posteriors=True)
    captions = [text.get_text() for text in plot_prediction(prediction).axes[1].get_yticklabels()]
    probabilities = [float(caption.split()[-1]) for caption in captions]
    assert probabilities == pytest.approx([t.probability for t in (prediction, *prediction.alternatives)], abs=1e-3)
    with pytest.raises(ValueError, match="posteriors=True"):
        plot_prediction(predict("M"))


def test_command_reads_stdin_without_unneeded_imports(run_topology, tmp_path):
    script = "import sys, kbest.cli; kbest.cli.main(['topology', '-short']); print(*sys.modules, file=sys.stderr)"
    run = subprocess.run(
        [sys.executable, "-c", script], input=FASTA, text=True, capture_output=True, cwd=tmp_path, check=True
    )
    assert run.stdout == run_topology("-short")[1]
    unneeded = {"torch", "matplotlib", "Bio", "tqdm", "xopen", "kbest.topology.groups", "kbest.topology.measures"}
    assert not unneeded & set(run.stderr.split())
