"""Alternatives and summaries for each segment of the best path, against the cost of one pass."""

import jobs
import numpy as np
import pytest
from inputs import load_workload
from measurement import add_scaling_row, run_in_subprocess
from numpy.testing import assert_allclose

import kbest

SECTION = "Segments"


def create_case(name, inputs):
    if name == "cpg, 1 Mb":
        return kbest.load("cpg"), [inputs.dna[: inputs.scale_size(1_000_000)]]
    if name == "membrane, 20 proteins":
        case = inputs.sample_proteins(20)
        return case.hmm, case.xs
    transitions = np.full((3, 3), 0.01) + 0.97 * np.eye(3)
    model = kbest.HMM(transitions, kbest.emissions.Gaussian([0.0, 2.0, 4.0], variances=[1.0, 1.0, 1.0]))
    return model, [model.generate(inputs.scale_size(10_000), seed=0)[0]]


def test_decode_per_segment(bench, inputs):
    model, [text] = create_case("cpg, 1 Mb", inputs)
    baseline_seconds, best = bench.time_call(lambda: model.decode(text))
    seconds, results = bench.time_call(lambda: model.decode_per_segment(text, 10), record=True)
    for paths, (_, start, stop) in list(zip(results, best[0].segments, strict=True))[:5]:
        assert_allclose(paths.scores, model.decode(text, 10, local=range(start, stop)).scores, rtol=1e-12)
    bench.add_time_ratio("decode_per_segment, cpg, 1 Mb, k = 10", seconds, baseline_seconds, "for one path", 8)


@pytest.mark.parametrize("name", ["cpg, 1 Mb", "membrane, 20 proteins", "3 Gaussian states, 10,000 positions"])
def test_summarize_segments(bench, inputs, name):
    model, xs = create_case(name, inputs)
    paths = [model.decode(x)[0] for x in xs]
    baseline_seconds, posteriors = bench.time_call(lambda: [model.posteriors(x, by="label") for x in xs])
    seconds, summaries = bench.time_call(lambda: [path.summarize_segments() for path in paths], record=True)
    for path, summary, table in zip(paths, summaries, posteriors, strict=True):
        assert_allclose(summary["probability"], path.segment_probabilities, atol=1e-9)
        for (label, start, stop), overlap in zip(path.segments, summary["overlap_probability"], strict=True):
            column = table[start:stop, model.label_names.index(label)]
            assert column.max() - 1e-9 <= overlap <= column.sum() + 1e-9
    bench.add_time_ratio(f"summarize_segments, {name}", seconds, baseline_seconds, "for posteriors", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "length"), [(jobs.decode_per_segment, 100_000_000), (jobs.summarize_segments, 20_000_000)]
)
def test_time_and_memory_are_linear(bench, inputs, job, length):
    model, text = load_workload("cpg"), inputs.sample_chromosome(length)
    small, large = (
        run_in_subprocess(job, model, [x], summary=jobs.return_result) for x in (text[: len(text) // 10], text)
    )
    assert small.summary == [len(model.decode(text[: len(text) // 10])[0].segments)]
    row_name = f"{job.__name__}, cpg, {length // 10**6} Mb"
    add_scaling_row(bench, row_name, (small.seconds, small.peak), (large.seconds, large.peak))
