"""Long and worst-case inputs. Each measurement uses a new process, and memory is its peak beyond the input."""

import jobs
import peers
import pytest
from inputs import Case, create_disconnected_hmm, load_workload
from measurement import MB, format_duration, format_number, run_in_subprocess
from numpy.testing import assert_allclose

SECTION = "Memory and long inputs"
REPEATS = {"one_letter": b"A", "ACAC": b"AC", "N": b"N"}


def compute_best_score(case):
    return peers.compute_path_scores(case, peers.prepare_hmmlearn_viterbi(case)())[0]


def test_titin_peak_memory(bench, inputs):
    case = Case(load_workload("membrane"), [inputs.titin])
    run = run_in_subprocess(jobs.decode_differences, *case.arguments, 10_000, summary=jobs.return_result)
    assert_allclose(run.summary[0][0][0], compute_best_score(case), rtol=1e-9)
    bench.add_limit_check("membrane, titin, k = 10,000, with differences", run.peak / MB, 100, " MB")


@pytest.mark.slow
def test_k_best_time_is_linear(bench, inputs):
    text, hmm = inputs.sample_chromosome(250_000_000), load_workload("cpg")
    small, large = (
        run_in_subprocess(jobs.decode_scores, hmm, [x], 1000, summary=jobs.compute_rescoring_error)
        for x in (text[: len(text) // 10], text)
    )
    assert max(small.summary, large.summary) < 1e-6
    bench.add_time_ratio("cpg, 250 Mb, k = 1,000", large.seconds, small.seconds, "at 1/10 size", 12)


@pytest.mark.slow
def test_stream_memory_is_constant(bench, inputs):
    text, hmm = inputs.sample_chromosome(100_000_000), load_workload("cpg")
    tenth = text[: len(text) // 10]
    small = run_in_subprocess(jobs.run_stream, hmm, [tenth], summary=jobs.return_result)
    large = run_in_subprocess(jobs.run_stream, hmm, [text])
    assert small.summary == pytest.approx(hmm.decode(tenth).scores[0], rel=1e-10)
    row_name = f"cpg, 100 Mb, stream(1), in {format_duration(large.seconds)}"
    cells = f"{format_number(large.peak / MB)} MB", f"{format_number(small.peak / MB)} MB at 1/10 size"
    is_constant = large.peak < small.peak + 2 * MB
    bench.add_row(row_name, *cells, target="flat, at most 20 MB", meets_target=is_constant and large.peak <= 20 * MB)


@pytest.mark.slow
def test_training_peak_memory(bench, inputs):
    hmm, text = load_workload("cpg"), inputs.sample_chromosome(100_000_000)
    run = run_in_subprocess(jobs.run_baum_welch, hmm, [text], summary=jobs.return_result)
    assert run.summary.log_likelihood(text) > hmm.log_likelihood(text)
    bench.add_limit_check(f"cpg, 100 Mb, baum_welch, in {format_duration(run.seconds)}", run.peak / MB, 1000, " MB")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*REPEATS, "disconnected"])
def test_worst_case_input_time_and_memory(bench, inputs, name):
    n = inputs.scale_size(1_000_000)
    if name in REPEATS:
        hmm, text = load_workload("cpg"), (REPEATS[name] * n)[:n]
    else:
        hmm, text = create_disconnected_hmm(), inputs.sample_chromosome(1_000_000)
    run = run_in_subprocess(jobs.decode_scores, hmm, [text], 1000, summary=jobs.return_result)

    # The best path is checked at full length, and every rank on a prefix.
    case, prefix = Case(hmm, [text]), [text[:5000]]
    assert_allclose(run.summary[0][0], compute_best_score(case), rtol=1e-9)
    assert_allclose(
        jobs.decode_scores(hmm, prefix, 1000), jobs.decode_scores(hmm, prefix, 1000, "no_backtrack"), rtol=1e-9
    )

    row_name = f"{name}, 1 Mb, k = 1,000"
    bench.add_limit_check(row_name, run.peak / MB, 20, " MB")
    small, _ = bench.time_call(lambda: jobs.decode_scores(hmm, [text[: n // 10]], 1000))
    large, _ = bench.time_call(lambda: jobs.decode_scores(hmm, [text], 1000), record=True)
    bench.add_time_ratio(row_name, large, small, "at 1/10 size", 15)
