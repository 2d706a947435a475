"""Comparisons on model and input shapes that were not used for tuning."""

import pytest
from comparison import compare_with_openfst, compare_with_peers
from inputs import add_per_input_transitions, as_chain, create_dense_hmm, create_sparse_hmm, sample_codes

pytestmark = pytest.mark.slow
SECTION = "Other shapes"
TIME_BUDGET_SECONDS = 0.05
PEERS = ["hmmlearn", "dynamax"]
JOBS = ["forward", "posteriors", "baum_welch"]


@pytest.mark.parametrize("job", ["viterbi", *JOBS])
@pytest.mark.parametrize(("m", "symbols"), [(2, 100), (3, 100), (5, 100), (33, 100), (12, 50_000)])
def test_long_input_speed(bench, inputs, m, symbols, job):
    case = sample_codes(create_dense_hmm(m, symbols), 1, inputs.scale_size(400_000 // m))
    compare_with_peers(bench, f"dense{m}, {symbols:,} symbols, n = {case.positions:,}, {job}", job, case, PEERS, 2)


@pytest.mark.parametrize(
    ("graph_type", "m"), [("dense", 2), ("dense", 5), ("dense", 33), ("banded", 1000), ("shuffled", 1000)]
)
def test_k_best_speed(bench, inputs, graph_type, m):
    hmm = create_dense_hmm(m) if graph_type == "dense" else create_sparse_hmm(m, graph_type == "shuffled")
    case = sample_codes(hmm, 1, inputs.scale_size(max(4000 // m, 20), 10))
    compare_with_openfst(bench, f"{graph_type}{m}, n = {case.positions:,}, k = 10", case, 10, 2)


@pytest.mark.parametrize("job", ["viterbi", "forward", "posteriors"])
@pytest.mark.parametrize("m", [2, 5, 33])
def test_long_chain_speed(bench, inputs, m, job):
    case = as_chain(sample_codes(create_dense_hmm(m), 1, inputs.scale_size(200_000 // m)))
    compare_with_peers(bench, f"chain{m}, n = {case.positions:,}, {job}", job, case, PEERS, 2)


@pytest.mark.parametrize("job", ["best_paths", *JOBS])
@pytest.mark.parametrize(("m", "count", "n"), [(2, 500, 200), (5, 300, 300), (33, 400, 50)])
def test_batch_speed(bench, inputs, m, count, n, job):
    case = sample_codes(create_dense_hmm(m), inputs.scale_size(count, 9), n)
    compare_with_peers(bench, f"dense{m}, {count} inputs of {n}, {job}", job, case, PEERS, 2)


@pytest.mark.parametrize("job", ["decode_batch", "forward", "posteriors"])
@pytest.mark.parametrize(("m", "count", "n"), [(3, 400, 25), (17, 200, 25), (17, 1, 2000)])
def test_per_position_transitions_speed(bench, inputs, m, count, n, job):
    case = add_per_input_transitions(sample_codes(create_dense_hmm(m), inputs.scale_size(count), n))
    compare_with_peers(bench, f"chain{m} by step, {count} x {n:,}, {job}", job, case, ["dynamax"], 2)
