"""Membrane topology."""

import subprocess
import sys
from functools import partial

import jobs
import peers
import pytest
from inputs import write_fasta
from measurement import MB, add_scaling_row, format_duration, format_number, run_in_subprocess

from kbest import topology
from kbest.topology.formats import format_topology
from kbest.topology.network import encode_residues

SECTION = "Membrane topology"
EMRE = (  # UniProt P23895
    "MNPYIYLGGAILAEVIGTTLMKFSEGFTRLWPSVGTIICYCASFWLLAQTLAYIPTGIAYAIWSGVGIVLISLLSWGFFGQRLDLPAIIGMMLICAGVLIINLLSRSTPH"
)


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *arguments])


@pytest.mark.headline
def test_proteome_speed(bench, inputs):
    case = inputs.sample_proteins(100)
    kbest_seconds, actual = bench.time_call(lambda: topology.predict_batch(case.xs, threads=1))
    assert [len(prediction.labelling) for prediction in actual] == [len(protein) for protein in case.xs]
    assert actual[:3] == [topology.predict(protein) for protein in case.xs[:3]]
    baseline_seconds, _ = bench.time_call(peers.prepare_hmmlearn_viterbi(case))
    row_name = f"Membrane topology with 4 alternatives, {len(case.xs)} proteins"
    bench.add_comparison(
        row_name, kbest_seconds, baseline_seconds, "hmmlearn", 4, note="hmmlearn finds one path of the plain HMM"
    )


def test_command_speed(bench, inputs, tmp_path):
    case = inputs.sample_proteins(500)
    fasta = write_fasta(tmp_path / "proteome.fasta", case.xs)
    kbest_seconds, table = bench.time_call(partial(run_python, "-m", "kbest", "topology", "--threads", "1", fasta))
    best_rows = [row for row in map(bytes.split, table.splitlines()[1:]) if row[2] == b"1"]
    assert [int(row[1]) for row in best_rows] == [len(protein) for protein in case.xs]
    assert [row[8].decode() for row in best_rows[:3]] == [format_topology(topology.predict(x)) for x in case.xs[:3]]
    baseline_seconds, _ = bench.time_call(peers.prepare_hmmlearn_viterbi(case))
    note = "includes start-up and I/O; hmmlearn finds one path of the plain HMM in a running process"
    bench.add_comparison(
        f"kbest topology, {len(case.xs)} proteins", kbest_seconds, baseline_seconds, "hmmlearn", 4, note
    )


def test_two_thread_speedup(bench, inputs, two_cores):
    proteins = inputs.sample_proteins(200).xs
    actual, expected = bench.compare_thread_counts("topology, predict_batch", partial(topology.predict_batch, proteins))
    assert actual == expected


def test_titin_time_and_memory(bench, inputs):
    actual = run_in_subprocess(topology.predict, inputs.titin, summary=jobs.return_result)
    assert len(actual.summary.labelling) == len(inputs.titin)
    assert len(actual.summary.alternatives) == 4
    bench.add_row("topology, titin", f"{format_duration(actual.seconds)}, {format_number(actual.peak / MB)} MB")


def test_cold_start_time(bench, inputs, tmp_path):
    fasta = write_fasta(tmp_path / "one.fasta", inputs.sample_fragments(1, 350).xs)
    kbest_seconds, table = bench.time_call(partial(run_python, "-m", "kbest", "topology", fasta))
    assert len(table.splitlines()) == 6
    import_seconds, _ = bench.time_call(partial(run_python, "-c", "import numpy"))
    cells = (
        format_duration(kbest_seconds),
        f"{format_duration(import_seconds)} import numpy",
        f"{format_number(kbest_seconds / import_seconds)}x the time",
    )
    bench.add_row("kbest topology, one protein", *cells, "at most 2x", kbest_seconds <= 2 * import_seconds)


@pytest.mark.slow
def test_scaling_with_repeat_count(bench, inputs):
    repeats = inputs.scale_size(40, 2)
    tenth, full_size = (run_in_subprocess(topology.predict, EMRE * n) for n in (repeats, 10 * repeats))
    assert len(topology.predict(EMRE * repeats).helices) >= 3 * repeats
    add_scaling_row(
        bench,
        f"topology of EmrE, {10 * repeats} times over",
        (tenth.seconds, tenth.peak),
        (full_size.seconds, full_size.peak),
    )


@pytest.mark.slow
def test_esm_overhead(bench, inputs, pytestconfig):
    if pytestconfig.option.quick:
        pytest.skip("downloads ESM-2")
    pytest.importorskip("transformers")
    proteins, model = inputs.sample_proteins(6).xs, topology.load_model("esm")
    embedding_seconds, _ = bench.time_call(
        lambda: [list(model.language_model.embed(encode_residues(protein))) for protein in proteins]
    )
    kbest_seconds, actual = bench.time_call(lambda: topology.predict_batch(proteins, model=model, threads=1))
    assert [len(prediction.labelling) for prediction in actual] == [len(protein) for protein in proteins]
    cells = (
        format_duration(kbest_seconds),
        f"{format_duration(embedding_seconds)} ESM-2 alone",
        f"{format_number(kbest_seconds / embedding_seconds)}x the time",
    )
    bench.add_row(
        f"topology with esm, {len(proteins)} proteins", *cells, "at most 1.2x", kbest_seconds <= 1.2 * embedding_seconds
    )
