"""The command line: CPU time and peak memory at ten times the input, start-up included."""

import csv
import json
import subprocess
import sys

import pytest
from inputs import load_workload, write_fasta
from measurement import add_scaling_row

import kbest
from kbest import profile, topology
from kbest.io.fasta import read_fasta

pytestmark = pytest.mark.slow
SECTION = "Commands"


def read_last_sequence(files, name):
    *_, record = read_fasta(files[name])
    return record.sequence


def check_tsv(output, files, k):
    with open(output, newline="") as file:
        last = {row["rank"]: float(row["score"]) for row in csv.DictReader(file, delimiter="\t")}
    expected = kbest.load("membrane").decode(read_last_sequence(files, "proteins"), k).scores
    assert list(last.values()) == pytest.approx(expected, abs=0.01)


def check_jsonl(output, files, k):
    last = json.loads(output.read_text().splitlines()[-1])
    expected = kbest.load("membrane").decode(read_last_sequence(files, "proteins"), k).scores
    assert [path["score"] for path in last["paths"]] == pytest.approx(expected, abs=0.01)


def check_bed(output, files):
    actual = [tuple(map(int, line.split("\t")[1:3])) for line in output.read_text().splitlines()]
    best = kbest.load("cpg").decode(read_last_sequence(files, "dna"))[0]
    assert actual == [(start, stop) for label, start, stop in best.segments if label == "+"]


def check_training(output, files):
    xs = [record.sequence for record in read_fasta(files["few_proteins"])]
    before, after = (kbest.load(path).log_likelihood_batch(xs).sum() for path in (files["membrane"], output))
    assert after > before


def read_last_line(output):
    return output.read_text().splitlines()[-1]


def check_local(output, files):
    expected = kbest.load("cpg").decode(read_last_sequence(files, "dna"), 100, local=True, distinct="labelling").scores
    assert [path["score"] for path in json.loads(read_last_line(output))["paths"]] == pytest.approx(expected, abs=0.01)


def check_topology(output, files):
    assert (
        json.loads(read_last_line(output))["labelling"]
        == topology.predict(read_last_sequence(files, "few_proteins")).labelling
    )


def check_tmhmm(output, files):
    assert f"PredHel={len(topology.predict(read_last_sequence(files, 'few_proteins')).helices)}\t" in read_last_line(
        output
    )


def check_search(output, files):
    with open(output, newline="") as file:
        actual = [float(row["bits"]) for row in csv.DictReader(file, delimiter="\t")]
    hits = profile.load(files["family"]).search([record.sequence for record in read_fasta(files["few_proteins"])])
    assert actual[:10] == pytest.approx([hit.bits for hit in hits[:10]], abs=0.06)


def check_align(output, files):
    domains = profile.load(files["family"]).align_domains(read_last_sequence(files, "members"), 10)
    actual = [alignment["bits"] for alignment in json.loads(read_last_line(output))["alignments"]]
    assert actual == pytest.approx([alignment.bits for domain in domains for alignment in domain])


# Words in braces name the files of the fixture below. Command: (its check, the check's further arguments)
COMMANDS = {
    "decode membrane {proteins}": (check_tsv, 1),
    "decode membrane {proteins} -k 100": (check_tsv, 100),
    "decode membrane {proteins} -k 100 --format jsonl": (check_jsonl, 100),
    "decode cpg {dna} --label + --format bed": (check_bed,),
    "train {membrane} {few_proteins} --max-iterations 5": (check_training,),
    "decode cpg {dna} --label + --format bed --probabilities": (check_bed,),
    "decode cpg {dna} -k 100 --local --distinct --format jsonl": (check_local,),
    "topology {few_proteins} --format jsonl": (check_topology,),
    "tmhmm -short {few_proteins}": (check_tmhmm,),
    "profile search {family} {few_proteins}": (check_search,),
    "profile align {family} {members} -k 10 --format jsonl": (check_align,),
}


@pytest.fixture(scope="module")
def sizes(inputs, tmp_path_factory):
    """The files of the commands, at a tenth of their size and in full."""
    files_by_size = []
    for tenths in (1, 10):
        directory, proteins = tmp_path_factory.mktemp("commands"), inputs.proteome
        contents = {
            "proteins": proteins * tenths,
            "few_proteins": proteins[: len(proteins) * tenths // 10],
            "dna": [inputs.sample_chromosome(5_000_000 * tenths)],
            "members": [row.replace(b"-", b"") for row in inputs.sample_family(40)] * inputs.scale_size(5, 1) * tenths,
        }
        files = {name: write_fasta(directory / f"{name}.fasta", xs) for name, xs in contents.items()}
        files["membrane"] = directory / "membrane.json"
        load_workload("membrane").save(files["membrane"])
        files["family"] = directory / "family.json"
        profile.build(inputs.sample_family(40)).save(files["family"])
        files_by_size.append(files)
    return files_by_size


def measure_time_and_peak_memory(command):
    """On Linux a child inherits its parent's peak memory, so a small process starts the command."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)"
    )
    return tuple(map(float, subprocess.check_output([sys.executable, "-S", "-c", script, *command]).split()))


@pytest.mark.parametrize("command", COMMANDS)
def test_command_scales_linearly(bench, sizes, tmp_path, command):
    output, (check, *arguments) = tmp_path / "out", COMMANDS[command]
    program = [sys.executable, "-m", "kbest"]
    tenth, full_size = (
        measure_time_and_peak_memory(
            [*program, *(argument.format(**files) for argument in command.split()), "--threads", "1", "-o", output]
        )
        for files in sizes
    )
    check(output, sizes[1], *arguments)
    add_scaling_row(bench, f"kbest {command}", tenth, full_size)
