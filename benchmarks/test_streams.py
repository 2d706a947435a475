"""Streams compared with `decode`, their memory under `max_lag`, and `filter`."""

import numpy as np
import peers
import pytest
from inputs import create_dense_hmm, create_sparse_hmm, load_workload, sample_codes
from jobs import return_result
from measurement import MB, format_duration, format_number, run_in_subprocess

import kbest

SECTION = "Live input"
LAG = 200


def decode_as_stream(model, x, chunk):
    stream = model.stream()
    final = [stream.push(x[start : start + chunk]) for start in range(0, len(x), chunk)]
    return np.concatenate([*final, stream.peek().states[0]])


@pytest.mark.parametrize("chunk", [1000, 100_000])
@pytest.mark.parametrize("name", ["dense4", "dense64", "cpg", "membrane"])
def test_stream_overhead_relative_to_decode(bench, inputs, name, chunk):
    if name.startswith("dense"):
        m = int(name.removeprefix("dense"))
        model, x = create_dense_hmm(m), sample_codes(create_dense_hmm(m), 1, inputs.scale_size(4_000_000 // m)).xs[0]
    else:
        model, x = load_workload(name), inputs.dna if name == "cpg" else b"".join(inputs.proteome)[:200_000]
    decode_seconds, _ = bench.time_call(lambda: model.decode(x).states[0])
    kbest_seconds, states = bench.time_call(lambda: decode_as_stream(model, x, chunk))
    assert np.array_equal(states, model.decode(x, method="tree").states[0])
    bench.add_time_ratio(f"{name}, stream(1), chunks of {chunk:,}", kbest_seconds, decode_seconds, "decode", 2)


def add_growth_row(bench, row_name, small_seconds, large_seconds):
    """Compare the time at four times the size with 8x, the geometric mean of linear and quadratic growth."""
    bench.add_time_ratio(row_name, large_seconds, small_seconds, "at 1/4 size", 8)


def test_stream_growth_with_state_count(bench):
    def time_stream(m):
        model = create_sparse_hmm(m, shuffled=False)
        x = sample_codes(model, 1, 100).xs[0]

        def compute_scores():
            stream = model.stream(2)
            stream.push(x)
            return stream.finish().scores

        seconds, scores = bench.time_call(compute_scores)
        np.testing.assert_allclose(scores, model.decode(x, 2).scores)
        return seconds

    add_growth_row(bench, "sparse ring of 20,000 states, stream(2)", time_stream(5000), time_stream(20_000))


def test_peek_growth_with_input_length(bench):
    model = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.9, 0.1]], alphabet="HT")

    def time_peeks(n):
        x = "HH".ljust(n, "T")  # the alternatives differ at the start, so no state becomes final

        def compute_scores():
            stream = model.stream(3)
            for start in range(0, n, 100):
                stream.push(x[start : start + 100])
                paths = stream.peek()
            return paths.scores

        seconds, scores = bench.time_call(compute_scores)
        np.testing.assert_allclose(scores, model.decode(x, 3).scores)
        return seconds

    add_growth_row(bench, "stream(3), peek every 100 of 400,000 positions", time_peeks(100_000), time_peeks(400_000))


def measure_max_buffered(model, x, k):
    stream, max_buffered = model.stream(k, max_lag=LAG), 0
    for start in range(0, len(x), 1000):
        stream.push(x[start : start + 1000])
        max_buffered = max(max_buffered, stream.length - stream.offset)
    return max_buffered


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 10])
def test_max_lag_bounds_memory(bench, inputs, k):
    text = b"".join(inputs.proteome)
    model, text = load_workload("membrane"), text[: len(text) // k]
    tenth, full_size = (
        run_in_subprocess(measure_max_buffered, model, x, k, summary=return_result) for x in (text, text * 10)
    )
    assert full_size.summary <= LAG
    cells = f"{format_number(full_size.peak / MB)} MB", f"{format_number(tenth.peak / MB)} MB at 1/10 size"
    row_name = f"membrane, n = {10 * len(text):,}, stream({k}, max_lag={LAG}), in {format_duration(full_size.seconds)}"
    bench.add_row(row_name, *cells, target="flat", meets_target=full_size.peak < tenth.peak + MB / 2)


@pytest.mark.parametrize("m", [4, 32])
def test_filter_speed(bench, inputs, m):
    case = sample_codes(create_dense_hmm(m), 1, inputs.scale_size(2_000_000 // m))
    run = peers.compile_dynamax(case, lambda module, *arguments: module.hmm_filter(*arguments).filtered_probs)
    run()
    baseline_seconds, expected = bench.time_call(run)
    kbest_seconds, rows = bench.time_call(lambda: case.hmm.filter(case.xs[0]))
    np.testing.assert_allclose(rows, expected[0], atol=1e-7)
    bench.add_comparison(f"filter, {m} states, n = {case.positions:,}", kbest_seconds, baseline_seconds, "dynamax", 2)
