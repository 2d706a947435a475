"""Time and memory at ten times the size, for every method."""

from functools import cache, partial

import jobs
import numpy as np
import pytest
from comparison import JOBS, assert_results_agree, get_baselines
from inputs import Case, create_dense_hmm, create_sparse_hmm, load_workload, sample_codes
from measurement import add_scaling_row, run_in_subprocess
from numpy.testing import assert_allclose
from peers import compute_path_scores
from pytest import approx
from reference import compute_best_score, compute_log_likelihood

import kbest

pytestmark = pytest.mark.slow
SECTION = "Growth"
TIME_BUDGET_SECONDS = 0.05

# Name: (model, the smaller n)
SHAPES = {
    "dense3": (partial(create_dense_hmm, 3), 10_000),
    "dense33": (partial(create_dense_hmm, 33), 500),
    "shuffled1000": (partial(create_sparse_hmm, 1000, True), 100),
    "shuffled70000": (partial(create_sparse_hmm, 70_000, True), 2),
}


def measure_scaling(bench, row_name, job, small, large):
    """Each of `small` and `large` is the arguments of `job`. Returns the result for `large`."""
    (before, _), (after, kbest_output) = (
        bench.time_call(partial(job, *small)),
        bench.time_call(partial(job, *large), record=True),
    )
    low, high = (run_in_subprocess(job, *arguments).peak for arguments in (small, large))
    add_scaling_row(bench, row_name, (before, low), (after, high))
    return kbest_output


@cache
def create_shape_case(shape, n):
    return sample_codes(SHAPES[shape][0](), 1, n)


def has_correct_scores(case, paths):
    return compute_path_scores(Case(case.hmm, [case.xs[0]] * len(paths)), paths.states) == approx(
        paths.scores, rel=1e-9
    )


def is_correct(name, case, kbest_output):
    n = case.positions
    match name:
        case "constraints":
            return kbest_output[0] == approx(compute_best_score(case, "a" * (n // 2)), rel=1e-9)
        case "log_likelihood":
            return kbest_output == approx(compute_log_likelihood(case), rel=1e-9)
        case "labelling_log_likelihood":
            return kbest_output == approx(compute_log_likelihood(case, "a" * n), rel=1e-9)
        case "posteriors":
            return kbest_output[0, np.array(case.hmm.labels) == "a"].sum() == approx(
                np.exp(compute_log_likelihood(case, "a") - compute_log_likelihood(case))
            )
        case "optimal_accuracy":
            return len(kbest_output) == n and compute_log_likelihood(case, kbest_output) > -np.inf
        case "one_best":
            return len(kbest_output) == n and compute_log_likelihood(case, kbest_output) >= compute_best_score(case)
        case "sample" | "sample_distinct":
            return has_correct_scores(case, kbest_output)
        case "segment_counts":
            return sum(kbest_output) == approx(1) and kbest_output[0] == approx(
                np.exp(compute_log_likelihood(case, "b" * n) - compute_log_likelihood(case))
            )
        case "count":
            return (
                has_correct_scores(case, kbest_output)
                and [label for label, *_ in kbest_output[0].segments].count("a") == 1
            )
        case "expected_counts":
            return kbest_output.log_likelihoods[0] == approx(
                compute_log_likelihood(case), rel=1e-9
            ) and kbest_output.emissions.sum() == approx(n)
        case "baum_welch":
            return compute_log_likelihood(Case(kbest_output, case.xs)) > compute_log_likelihood(case)
        case "viterbi_training":
            return compute_best_score(Case(kbest_output, case.xs)) > compute_best_score(case)
        case "generate":
            return (
                len(kbest_output[0]) == n
                and compute_path_scores(Case(case.hmm, [kbest_output[0]]), [kbest_output[1]])[0] > -np.inf
            )
    return kbest_output[0] == approx(compute_best_score(case), rel=1e-9)


@pytest.mark.parametrize("name", jobs.METHODS)
@pytest.mark.parametrize("shape", SHAPES)
def test_method_scaling_with_input_length(bench, inputs, shape, name):
    # The range of likely counts widens with n, so counting is meant for shorter inputs.
    n = inputs.scale_size(max(SHAPES[shape][1] // (10 if name == "segment_counts" else 1), 2), 2)
    small, large = create_shape_case(shape, n), create_shape_case(shape, 10 * n)
    job = partial(jobs.run_method, name=name)
    kbest_output = measure_scaling(bench, f"{shape}, n = {10 * n:,}, {name}", job, small.arguments, large.arguments)
    assert is_correct(name, large, kbest_output)


@pytest.mark.parametrize("k", [1000, 1_000_000])
@pytest.mark.parametrize("shape", ["membrane", "dense33"])
def test_scaling_with_path_count(bench, inputs, shape, k):
    case = inputs.sample_fragments(1, 350) if shape == "membrane" else sample_codes(create_dense_hmm(33), 1, 25)
    k = inputs.scale_size(k, 10)
    sizes = (*case.arguments, k // 10), (*case.arguments, k)
    [scores] = measure_scaling(bench, f"{shape}, n = {case.positions}, k = {k:,}", jobs.decode_k_best, *sizes)
    assert len(scores) == k and (np.diff(scores) <= 0).all()
    assert_allclose(scores[:1000], jobs.decode_scores(*case.arguments, min(k, 1000), "no_backtrack")[0], rtol=1e-12)


@pytest.mark.parametrize("job", ["decode_batch", "best_paths", "forward", "posteriors"])
def test_scaling_with_input_count(bench, inputs, job):
    small, large = (sample_codes(create_dense_hmm(5), inputs.scale_size(count, 2), 10) for count in (10_000, 100_000))
    kbest_output = measure_scaling(
        bench, f"dense5, {len(large.xs):,} inputs of 10, {job}", JOBS[job][0], small.arguments, large.arguments
    )
    last, [peer] = Case(large.hmm, large.xs[-100:]), get_baselines(job, "hmmlearn")
    assert_results_agree(job, last, kbest_output[-100:], peer(last)(), peer)


@pytest.mark.parametrize(
    "job", [jobs.construct_hmm, jobs.construct_chain_from_edges, jobs.build_hmm, jobs.save_and_load]
)
def test_scaling_with_state_count(bench, inputs, job):
    m = inputs.scale_size(70_000 if job in (jobs.construct_hmm, jobs.construct_chain_from_edges) else 10_000, 100)
    kbest_output = measure_scaling(
        bench, f"{m:,} states, {job.__name__}", job, [create_sparse_hmm(m // 10, True)], [create_sparse_hmm(m, True)]
    )
    assert kbest_output == approx(compute_log_likelihood(Case(create_sparse_hmm(m, True), [[0, 1]])))


@pytest.mark.parametrize("input_type", ["tokens", "text"])
def test_encoding_scaling(bench, inputs, input_type):
    alphabet = kbest.DNA if input_type == "text" else kbest.Alphabet([f"word{i}" for i in range(50_000)])
    codes = np.random.default_rng(0).integers(
        len(alphabet), size=inputs.scale_size(10**7 if input_type == "text" else 10**6)
    )
    symbols = np.array(alphabet.symbols)[codes].tolist()
    x = "".join(symbols) if input_type == "text" else symbols
    sizes = (alphabet, x[: len(x) // 10]), (alphabet, x)
    assert (
        measure_scaling(bench, f"encode, {input_type}, n = {len(x):,}", kbest.Alphabet.encode, *sizes) == codes
    ).all()


def test_cross_validation_scaling(bench, inputs):
    small, large = (inputs.sample_fragments(count, 100) for count in (20, 200))
    if bench.quick:
        small, large = (Case(load_workload("membrane"), small.xs * count) for count in (2, 20))
    row_name = f"membrane, {len(large.xs)} inputs, cross_validate"
    kbest_output = measure_scaling(bench, row_name, jobs.cross_validate, small.arguments, large.arguments)
    held_out = Case(kbest_output.fits[kbest_output.folds[0]].model, large.xs[:1])
    assert kbest_output.scores[0] == approx(compute_log_likelihood(held_out))
