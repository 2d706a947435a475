"""Profiles compared with HMMER: building, searching, and the k best alignments."""

import csv
import subprocess
import sys

import numpy as np
import peers
import pyhmmer
import pytest
from inputs import write_fasta

from kbest import profile

SECTION = "Profiles"
LENGTHS = [pytest.param(260, marks=pytest.mark.headline), 70]  # as of protein kinases, and of RNA recognition motifs
HMMSEARCH = """
import sys, pyhmmer
with pyhmmer.plan7.HMMFile(sys.argv[1]) as file:
    hmm = file.read()
with pyhmmer.easel.SequenceFile(sys.argv[2], digital=True, alphabet=hmm.alphabet) as file:
    next(pyhmmer.hmmsearch(hmm, file, cpus=1)).write(sys.stdout.buffer)
"""


def make_family(inputs, directory, columns):
    """HMMER's model, the file that holds it, and 40 other members."""
    rows, path = inputs.sample_family(80, columns), directory / "family.hmm"
    model = peers.prepare_hmmer_builder(rows[:40])()
    with open(path, "wb") as file:
        model.write(file)
    return model, path, [row.replace(b"-", b"") for row in rows[40:]]


def insert_family_members(proteins, members):
    """A member inside one protein in 40, as kinases are in the human proteome."""
    return [x + members[i // 40 % len(members)] if i % 40 == 0 else x for i, x in enumerate(proteins)]


def create_database(bench, inputs, members, protein_count):
    """The proteome, repeated up to about `protein_count` proteins, with family members."""
    repeat_count = 1 if bench.quick else max(1, protein_count // len(inputs.proteome))
    return insert_family_members(inputs.proteome * repeat_count, members)


@pytest.mark.parametrize(("k", "target"), [(1, 2), pytest.param(100, 1, marks=pytest.mark.headline)])
def test_alignment_speed(bench, inputs, tmp_path, k, target):
    model, path, members = make_family(inputs, tmp_path, 260)
    kbest_model = profile.load(path)
    kbest_seconds, actual = bench.time_call(lambda: [kbest_model.align(x, k).columns for x in members], record=True)
    align, iterate_match_columns = peers.prepare_hmmer_aligner(model, members)
    baseline_seconds, traces = bench.time_call(align)
    best, expected = np.concatenate([c[0] for c in actual]), np.concatenate(list(iterate_match_columns(traces)))
    assert np.mean((best == expected)[expected >= 0]) >= 0.95
    row_name = f"The {k} best alignments of 40 proteins to a profile of 260 columns"
    bench.add_comparison(row_name, kbest_seconds, baseline_seconds, "pyhmmer", target, note="pyhmmer finds one")


def test_build_speed(bench, inputs):
    rows = inputs.sample_family(40)
    kbest_seconds, built = bench.time_call(lambda: profile.build(rows), record=True)
    baseline_seconds, model = bench.time_call(peers.prepare_hmmer_builder(rows))
    assert len(built) == model.M
    bench.add_comparison(
        "A profile from 40 rows", kbest_seconds, baseline_seconds, "pyhmmer", 2, note="pyhmmer also calibrates"
    )


@pytest.mark.parametrize("columns", LENGTHS)
def test_unfiltered_search_speed(bench, inputs, tmp_path, columns):
    from pyhmmer import easel, plan7

    model, path, members = make_family(inputs, tmp_path, columns)
    proteins = insert_family_members(inputs.proteome, members)
    kbest_seconds, hits = bench.time_call(lambda: profile.load(path).search(proteins, threads=1), record=True)
    texts = [easel.TextSequence(name=str(i), sequence=x.decode()) for i, x in enumerate(proteins)]
    block = easel.TextSequenceBlock(texts).digitize(model.alphabet)
    unfiltered = {"F1": 1, "F2": 1, "F3": 1, "bias_filter": False}
    baseline_seconds, expected = bench.time_call(
        lambda: plan7.Pipeline(model.alphabet, **unfiltered).search_hmm(model, block)
    )
    assert {hit.id for hit in hits if hit.evalue < 1e-9} == {hit.name for hit in expected if hit.evalue < 1e-9} != set()
    row_name = f"Profile search of {len(proteins):,} proteins with {columns} columns, unfiltered"
    bench.add_comparison(row_name, kbest_seconds, baseline_seconds, "hmmsearch --max", 2)


@pytest.mark.parametrize(("filter", "protein_count"), [("none", 2_000), ("hmmer", 20_000)])
def test_two_thread_speedup(bench, inputs, tmp_path, two_cores, filter, protein_count):
    _, path, members = make_family(inputs, tmp_path, 260)
    proteins = create_database(bench, inputs, members, protein_count)

    actual, expected = bench.compare_thread_counts(
        f"Profile search of {len(proteins):,} proteins, filter={filter!r}",
        lambda threads: profile.load(path).search(proteins, filter=filter, threads=threads),
    )
    assert actual == expected != []


@pytest.mark.parametrize("columns", LENGTHS)
def test_filtered_search_speed(bench, inputs, tmp_path, columns):
    model, path, members = make_family(inputs, tmp_path, columns)
    proteins = create_database(bench, inputs, members, 20_000)
    fasta = write_fasta(tmp_path / "proteins.fasta", proteins)

    def prepare_command(*arguments):
        return lambda: subprocess.check_output([sys.executable, *arguments, path, fasta], text=True).splitlines()

    kbest_seconds, table = bench.time_call(
        prepare_command("-m", "kbest", "profile", "search", "--filter", "hmmer", "--threads", "1")
    )
    baseline_seconds, lines = bench.time_call(prepare_command("-c", HMMSEARCH))
    actual = {row["id"] for row in csv.DictReader(table, delimiter="\t") if float(row["evalue"]) < 1e-9}
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert actual == {row[0] for row in rows if float(row[4]) < 1e-9} != set()
    row_name = f"`kbest profile search --filter hmmer`, {len(proteins):,} proteins, {columns} columns"
    bench.add_comparison(row_name, kbest_seconds, baseline_seconds, "pyhmmer's hmmsearch", 0.5)

    def search_in_process():
        with pyhmmer.easel.SequenceFile(fasta, digital=True, alphabet=model.alphabet) as file:
            return next(pyhmmer.hmmsearch(model, file, cpus=1))

    ratio = kbest_seconds / bench.time_call(search_in_process)[0]
    bench.add_limit_check(f"{row_name}, against pyhmmer in a running process", ratio, 2.5, "x the time")
