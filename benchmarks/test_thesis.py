"""Thesis figures 5.1 and 5.2, the default decoder on a chromosome, and the spacing of coalescence points."""

from functools import partial

import jobs
import numpy as np
import peers
import pytest
from inputs import create_dense_hmm, load_workload
from matplotlib.figure import Figure
from measurement import MB, format_duration, format_number, run_in_subprocess
from numpy.testing import assert_allclose, assert_array_equal

SECTION = "The thesis's measurements"
STYLES = {"matrix": "s-", "tree": "o--", "no_backtrack": "^:", "lazy": "D-"}


@pytest.mark.thesis
def test_time_and_memory_against_k(bench, inputs, results):
    case = inputs.sample_fragments(1, inputs.scale_size(2000, 100))
    ks = [1, 1000] if bench.quick else [1, 3, 10, 30, 100, 300, 1000]
    measure = partial(run_in_subprocess, jobs.decode_k_best, *case.arguments, summary=jobs.return_result)
    runs = {method: [measure(k, method) for k in ks] for method in STYLES}

    expected = peers.get_openfst_scores(peers.prepare_openfst_calls(case, ks[-1])[0]())
    assert_allclose(runs["lazy"][-1].summary[0], expected, rtol=1e-4)  # OpenFst has float32.
    for method in STYLES:
        for k, run in zip(ks, runs[method], strict=True):
            assert_allclose(run.summary[0], runs["lazy"][-1].summary[0][:k], rtol=1e-12)

    plots = {
        "time-against-k": ("CPU time (ms)", lambda run: run.seconds * 1e3),
        "memory-against-k": ("peak memory beyond the input (MB)", lambda run: run.peak / MB),
    }
    for name, (label, value) in plots.items():
        plot = Figure(figsize=(6, 4), layout="constrained")
        axes = plot.subplots()
        for method, style in STYLES.items():
            axes.loglog(ks, [value(run) for run in runs[method]], style, label=method)
        axes.set(xlabel="k", ylabel=label, title=f"185 states, one protein of {case.positions:,} residues")
        axes.grid(alpha=0.3)
        axes.legend()
        plot.savefig(results / f"{name}.png", dpi=120)
    for method, (*_, last) in runs.items():
        row_name = f"`{method}`, the protein model on {case.positions:,} residues"
        bench.add_row(row_name, format_duration(last.seconds), note=f"{format_number(last.peak / MB)} MB")


@pytest.mark.thesis
def test_chromosome_peak_memory(bench, inputs):
    text, hmm = inputs.sample_chromosome(250_000_000), load_workload("cpg")
    run = run_in_subprocess(jobs.decode_scores, hmm, [text], 1000, summary=jobs.compute_rescoring_error)
    assert run.summary < 1e-6
    row_name, bytes_per_base = f"`lazy`, the CpG model on {len(text):,} bases", run.peak / len(text)
    note = f"{format_number(run.peak / MB)} MB"
    bench.add_row(
        row_name,
        format_duration(run.seconds),
        target="at most 2.5 bytes per base",
        meets_target=bytes_per_base <= 2.5,
        note=note,
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 10, 100])
@pytest.mark.parametrize("name", ["membrane", "cpg", "dense17"])
def test_coalescence_point_spacing(bench, inputs, name, k):
    """With k = 1 a point is found by a push that releases states. With more, points stay in the live tree."""
    hmm = create_dense_hmm(17) if name == "dense17" else load_workload(name)
    n = inputs.scale_size(20_000, 500)
    x, stream = hmm.generate(n, seed=0)[0], hmm.stream(k)
    released = [states for t in range(n) if len(states := stream.push(x[t : t + 1]))]
    releases = np.cumsum([len(states) for states in released], dtype=int)
    assert_array_equal(np.concatenate([[], *released]), hmm.decode(x)[0].states[: stream.offset])
    row_name = f"{name}, n = {n:,}, k = {k}: positions between"
    bench.add_row(f"{row_name} coalescence points that release states", format_spacing([0, *releases, n]))
    if k > 1:
        points = [stream.offset - 1, *stream.coalescence_points, n]
        bench.add_row(f"{row_name} coalescence points in the last live tree", format_spacing(points))


def format_spacing(points):
    gaps = np.diff(points)
    return f"mean {format_number(gaps.mean())}, longest {gaps.max():,}"
