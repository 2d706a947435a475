"""`kbest profile`."""

import csv
import gzip
import json
import subprocess
import sys

import numpy as np
import pyhmmer
import pytest
from profile_examples import ROWS, STOCKHOLM, generate_sequence

from kbest import profile
from kbest.cli import main
from kbest.io.alignment import read_single_alignment

SECOND = "# STOCKHOLM 1.0\n#=GF ID second\nrow HHCWYPMMNDKRWFCEGH\n//\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a directory with family.sto, family.json and database.fa."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    member = generate_sequence(rng, 30) + ROWS["two"] + generate_sequence(rng, 10)
    (tmp_path / "family.sto").write_text(STOCKHOLM)
    (tmp_path / "database.fa").write_text(f'>other\n{generate_sequence(rng, 50)}\n>empty\n>"member\n{member}*\n')

    def run_command(line):
        status = main(line.split())
        return (status, *capsys.readouterr())

    assert run_command("profile build family.sto -o family.json")[:2] == (0, "")
    return run_command


def test_search_ranks_best_first(run):
    status, output, errors = run("profile search family.json database.fa")
    header, member, other = csv.reader(output.splitlines(), delimiter="\t")
    assert (status, header) == (0, ["id", "bits", "z", "significant", "length", "evalue"])
    assert (member[0], member[3:5], other[0], other[3:5]) == ('"member', ["yes", "62"], "other", ["no", "50"])
    assert float(member[1]) > 20 > float(other[1])
    assert float(member[2]) > 10 > float(other[2])
    assert float(member[5]) < 1e-6 < 0.01 < float(other[5])
    assert "empty" in errors
    assert run("profile search family.json database.fa --significant")[1].splitlines() == output.splitlines()[:2]


def test_align_prints_the_k_best(run):
    status, output, _ = run("profile align family.json database.fa -k 4 --min-bits 10 --format jsonl")
    (record,) = map(json.loads, output.splitlines())
    best = record["alignments"][0]
    assert (status, record["id"], len(record["alignments"])) == (0, '"member', 4)
    assert (best["start"], best["stop"], best["sequence_row"]) == (30, 52, "MKWICHFYaaDEPGNKTLIAQS")
    text = run("profile align family.json database.fa -k 4")[1]
    assert text.count("probability") == 8
    assert f"probability {best['probability']:.4g}  bits {best['bits']:.2f}  residues 31-52" in text


@pytest.mark.parametrize("action", ["search", "align"])
def test_invalid_record_is_reported_and_others_are_written(run, tmp_path, action):
    (tmp_path / "mixed.fa").write_text(">bad\nMK!W\n>good\nMKWVCHFY\n")
    status, output, errors = run(f"profile {action} family.json mixed.fa")
    assert status == 1
    assert "record bad" in errors
    assert "good" in output
    assert "bad" not in output


def test_decode_reads_a_built_profile(run):
    status, output, _ = run("decode family.json database.fa --label M")
    assert status == 0
    assert "\tM\t" in output


def test_build_forwards_options(run, tmp_path):
    options = "--match-columns map --prior constant --pseudocount 0.5 --weights none"
    assert run(f"profile build family.sto -o other.json {options}")[0] == 0
    expected = profile.build(ROWS, match_columns="map", prior="constant", pseudocount=0.5, weights="none")
    np.testing.assert_allclose(profile.load("other.json").match, expected.match)

    relative = "MKWVCHFYDEPWWWTLIAQS"
    (tmp_path / "more.fa").write_text(f">relative\n{relative}\n")
    assert run("profile build family.sto -o other.json --refine more.fa")[0] == 0
    assert profile.load("other.json").log_odds(relative) > profile.load("family.json").log_odds(relative) + 3


def test_failed_build_writes_no_output_and_preserves_input(run, tmp_path):
    status, _, errors = run("profile build database.fa -o other.json")
    assert status == 1
    assert "not aligned" in errors
    assert not (tmp_path / "other.json").exists()
    assert run("profile build family.sto -o family.sto")[0] == 1
    assert (tmp_path / "family.sto").read_text() == STOCKHOLM


def parse_table(output):
    return list(csv.DictReader(output.splitlines(), delimiter="\t"))


@pytest.fixture
def repeats(run, tmp_path):
    """The domains of `#two_domain_sequence` are at 30:52 and 72:92."""
    rng = np.random.default_rng(1)
    two_domain_sequence = (
        generate_sequence(rng, 30) + ROWS["two"] + generate_sequence(rng, 20) + ROWS["one"].replace("-", "") + "KK"
    )
    (tmp_path / "repeats.fa").write_text(f">#twice\n{two_domain_sequence}\n>second\nAAHHCWYPMMNDKRWFCEGH\n")
    return two_domain_sequence


def test_search_lists_domains_and_align_ranks_each(run, repeats):
    output = run("profile search family.json repeats.fa --domains --significant")[1]
    header = "id domain bits evalue start stop strand profile_start profile_stop length profile_length"
    assert output.splitlines()[0].split("\t") == header.split()
    rows = [list(row.values()) for row in parse_table(output)]
    assert [row[:2] + row[4:] for row in rows] == [
        ["#twice", "1", "30", "52", "+", "0", "20", "94", "20"],
        ["#twice", "2", "72", "92", "+", "0", "20", "94", "20"],
    ]
    record = json.loads(run("profile align family.json repeats.fa -k 2 --format jsonl")[1].splitlines()[0])
    assert [(alignment["domain"], alignment["rank"]) for alignment in record["alignments"]] == [
        (1, 1),
        (1, 2),
        (2, 1),
        (2, 2),
    ]
    assert [(alignment["start"], alignment["stop"]) for alignment in record["alignments"][::2]] == [(30, 52), (72, 92)]
    assert (
        run("profile align family.json repeats.fa -k 9 --local")[1]
        != run("profile align family.json repeats.fa -k 9")[1]
    )
    assert "#twice  domain 2  rank 1 " in run("profile align family.json repeats.fa")[1]


@pytest.mark.parametrize("format", ["stockholm", "a2m"])
def test_align_writes_multiple_alignment(run, repeats, format):
    assert run(f"profile align family.json repeats.fa --min-bits 20 --format {format} -o out")[0] == 0
    with pyhmmer.easel.MSAFile("out", format) as file:
        actual = file.read()
    assert list(actual.names) == ["_#twice/31-52", "_#twice/73-92"]
    assert list(actual.alignment) == ["MKWICHFYaaDEPGNKTLIAQS", "MKWVCHFY..DEPGNRTLIAQS"]
    assert actual.reference == "xxxxxxxx..xxxxxxxxxxxx"
    assert run(f"profile align family.json repeats.fa --min-bits 20 --format {format} -k 30 -o out")[0] == 0
    assert len({row.id for row in read_single_alignment("out").rows}) == 60


def test_build_and_search_process_all_families_in_file(run, repeats, tmp_path):
    (tmp_path / "seeds.sto").write_text(STOCKHOLM + SECOND)
    assert run("profile build seeds.sto -o library.hmm")[0] == 0
    assert run("profile build seeds.sto")[1] == (tmp_path / "library.hmm").read_text()
    hits = parse_table(run("profile search library.hmm repeats.fa --significant")[1])
    assert [(hit["id"], hit["model"]) for hit in hits] == [("#twice", "family"), ("second", "second")]
    single_model_hits = parse_table(
        run("profile search library.hmm repeats.fa --significant --name second --filter hmmer")[1]
    )
    assert [{**hit, "model": "second"} for hit in single_model_hits] == hits[1:]
    status, _, errors = run("profile build seeds.sto -o library.json")
    assert (status, "several alignments" in errors) == (1, True)


@pytest.mark.parametrize("options", ["", "--refine database.fa"])
def test_build_copies_accession_and_description_but_not_cutoffs(run, tmp_path, options):
    annotation = "#=GF AC   PF99999.2 \n#=GF DE   A família,\n#=GF DE   made up\n#=GF DE\n#=GF GA 20.0 20.0;\nrow"
    (tmp_path / "about.sto").write_text(SECOND.replace("row", annotation) + STOCKHOLM, "utf-8", newline="\r\n")
    (tmp_path / "one.sto").write_text(SECOND.replace("row", annotation), "utf-8")
    assert run(f"profile build {'one' if options else 'about'}.sto -o about.hmm {options}")[0] == 0
    with pyhmmer.plan7.HMMFile("about.hmm") as file:
        first, *others = file
    assert (first.accession, first.description, first.cutoffs.gathering) == ("PF99999.2", "A família, made up", None)
    assert [other.accession for other in others] == ([] if options else [None])
    assert profile.load("about.hmm", name="PF99999").name == "second"


def test_alphabet_mismatch_fails_and_preserves_existing_output(run, tmp_path):
    (tmp_path / "genes.fa").write_text(">gene\n" + "GATTACAGGC" * 10 + "\n")
    (tmp_path / "hits.tsv").write_text("older")
    status, _, errors = run("profile search family.json genes.fa -o hits.tsv")
    assert (status, (tmp_path / "hits.tsv").read_text()) == (1, "older")
    assert "record gene: the model is for proteins, but the sequence is DNA" in errors
    run("profile build genes.fa -o genes.hmm")
    assert "the profile is of DNA" in run("profile align genes.hmm database.fa")[2]


def test_json_profile_search_does_not_import_pyhmmer(run):
    script = "import sys, kbest.cli; kbest.cli.main(sys.argv[1:]); sys.exit('pyhmmer.easel' in sys.modules)"
    command = [sys.executable, "-c", script, "profile", "search", "family.json", "database.fa"]
    assert b"member" in subprocess.run(command, check=True, capture_output=True).stdout


def test_filtered_search_does_not_import_the_commands_of_pyhmmer(run):
    script = "import sys, kbest.cli; kbest.cli.main(sys.argv[1:]); sys.exit('pyhmmer.hmmer' in sys.modules)"
    command = [sys.executable, "-c", script, "profile", "search", "--filter", "hmmer", "family.json", "database.fa"]
    assert b"member" in subprocess.run(command, check=True, capture_output=True).stdout


def test_build_rejects_duplicate_alignment_names(run, tmp_path):
    (tmp_path / "twice.sto").write_text(SECOND * 2)
    status, _, errors = run("profile build twice.sto -o twice.hmm")
    assert (status, (tmp_path / "twice.hmm").exists()) == (1, False)
    assert "two alignments named 'second'" in errors


def test_build_distinguishes_label_lines_from_gap_lines(run, tmp_path):
    row = "MKWICHFYDEPGNKTLIAQS"
    (tmp_path / "labelled.txt").write_text(f">a\n{row}\niiiiMMMMMMMMMMoooooo\n")
    assert "20 match columns" in run("profile build labelled.txt")[2]
    (tmp_path / "gapped.fa").write_text(f">a\n{row}\n{'-' * 20}\n>b\n{row}\n{row}\n")
    assert "40 match columns" in run("profile build gapped.fa")[2]


def test_error_identifies_wrong_file_format(run):
    assert "`kbest profile build`" in run("profile search family.sto database.fa")[2]
    run("profile build family.sto -o family.hmm")
    assert "in HMMER's format" in run("decode family.hmm database.fa")[2]


def test_output_suffix_is_case_insensitive(run, tmp_path):
    run("profile build family.sto -o FAMILY.HMM.GZ")
    assert gzip.decompress((tmp_path / "FAMILY.HMM.GZ").read_bytes()).startswith(b"HMMER3")


def test_cut_ga_and_evalue_options_select_sequences_and_domains(run, repeats):
    model = profile.load("family.json")
    member, other = model.search({"#twice": repeats, "second": "AAHHCWYPMMNDKRWFCEGH"}, domains=True)
    weak_domain, strong_domain = sorted(member.domains)
    model.metadata["gathering"] = (other.bits + 1, (weak_domain.bits + strong_domain.bits) / 2)
    model.metadata["trusted"] = (member.bits + 1, 0)
    model.metadata["noise"] = (other.bits - 1, 0)
    model.save("family.hmm")

    def select_column(options, column="id"):
        return [row[column] for row in parse_table(run(f"profile search family.hmm repeats.fa {options}")[1])]

    assert select_column("--cut_ga") == select_column("-E 1e-3") == ["#twice"]
    assert select_column("--cut_ga --domains", "start") == [str(strong_domain.start)]
    assert select_column("--cut_tc") == []
    assert select_column("--cut_nc", "significant") == ["yes", "yes"]
    assert select_column("-E 10") == ["#twice", "second"]
    assert "has no gathering cutoff" in run("profile search family.json repeats.fa --cut_ga")[2]
