"""Decoding, forward-backward and training of discrete HMMs and chains, compared with hmmlearn, dynamax and OpenFst."""

from functools import partial

import jobs
import peers
import pytest
from comparison import compare_with_openfst, compare_with_peers
from inputs import (
    Case,
    as_chain,
    create_dense_hmm,
    create_two_state_dna_hmm,
    load_workload,
    sample_codes,
    sample_ragged_codes,
)
from measurement import format_duration
from numpy.testing import assert_allclose

SECTION = "Decoding"
TIME_BUDGET_SECONDS = 0.2

# Name: (what the input is, the case)
CASES = {
    "membrane": ("40 proteins, 185 states", lambda inputs: inputs.sample_proteins(40)),
    "dna2": ("1.9 Mb of DNA, 2 states", lambda inputs: Case(create_two_state_dna_hmm(), [inputs.dna])),
    "cpg": ("1.9 Mb of DNA, 8 states", lambda inputs: Case(load_workload("cpg"), [inputs.dna])),
    "dense17": (
        "2,000 inputs of 25, 17 dense states",
        lambda inputs: sample_codes(create_dense_hmm(17), inputs.scale_size(2000), 25),
    ),
    "dense49": (
        "2,000 inputs of 25, 49 dense states",
        lambda inputs: sample_codes(create_dense_hmm(49), inputs.scale_size(2000), 25),
    ),
    "chain17": ("a tagger's scores, 2,000 x 25 x 17", lambda inputs: as_chain(CASES["dense17"][1](inputs))),
    "chain49": ("a tagger's scores, 2,000 x 25 x 49", lambda inputs: as_chain(CASES["dense49"][1](inputs))),
    "sentences": (
        "2,000 sentences, 17 states",
        lambda inputs: sample_ragged_codes(create_dense_hmm(17, 5000), inputs.scale_size(2000), 13),
    ),
    "dense250": (
        "2,000 symbols, 250 dense states",
        lambda inputs: sample_codes(create_dense_hmm(250), 1, inputs.scale_size(2000)),
    ),
}
TITLES = {
    "viterbi": "Best path",
    "decode_batch": "Best paths by `decode_batch`",
    "best_paths": "Best paths by `best_paths`",
    "forward": "Log-likelihood",
    "posteriors": "Posteriors",
    "baum_welch": "A Baum-Welch step",
}
HMMLEARN, BOTH = ["hmmlearn"], ["hmmlearn", "dynamax"]
FORWARD_BACKWARD_JOBS = ["forward", "posteriors", "baum_welch"]
BATCHES = ["dense17", "dense49", "chain17", "chain49"]

# (case, job): (peers, target)
COMPARISONS = {
    ("membrane", "viterbi"): (HMMLEARN, 100),
    **{("membrane", job): (HMMLEARN, 60) for job in FORWARD_BACKWARD_JOBS},
    ("cpg", "viterbi"): (HMMLEARN, 12),
    ("dna2", "viterbi"): (HMMLEARN, 5),
    ("dense250", "viterbi"): (HMMLEARN, 8),
    **{(case, job): (BOTH, 3) for case in BATCHES for job in ("decode_batch", "best_paths")},
    ("sentences", "decode_batch"): (HMMLEARN, 3),
    **{("sentences", job): (HMMLEARN, 2) for job in FORWARD_BACKWARD_JOBS},
    **{(case, job): (BOTH, 2) for case in ("dense17", "chain17") for job in FORWARD_BACKWARD_JOBS[:2]},
}
HEADLINES = {
    ("membrane", "viterbi"),
    ("membrane", "posteriors"),
    ("membrane", "baum_welch"),
    ("dna2", "viterbi"),
    ("dense17", "best_paths"),
    ("chain49", "best_paths"),
    ("sentences", "decode_batch"),
}
SLOW_COMPARISONS = {
    **{(case, job): (BOTH, 2) for case in ("dna2", "cpg") for job in FORWARD_BACKWARD_JOBS},
    **{(case, job): (BOTH, 2) for case in ("dense49", "chain49") for job in FORWARD_BACKWARD_JOBS[:2]},
    **{(case, "baum_welch"): (BOTH, 2) for case in ("dense17", "dense49")},
}


def get_marks(key):
    return pytest.mark.headline if key in HEADLINES else pytest.mark.slow if key in SLOW_COMPARISONS else ()


@pytest.mark.parametrize(
    ("name", "job"), [pytest.param(*key, marks=get_marks(key)) for key in COMPARISONS | SLOW_COMPARISONS]
)
def test_speed_against_fastest_peer(bench, inputs, name, job):
    description, case = CASES[name]
    compare_with_peers(
        bench, f"{TITLES[job]}, {description}", job, case(inputs), *(COMPARISONS | SLOW_COMPARISONS)[name, job]
    )


@pytest.mark.parametrize(
    ("name", "count", "k", "method", "target"),
    [
        pytest.param("membrane", 40, 1000, "lazy", 500, marks=pytest.mark.headline),
        pytest.param("membrane", 40, 100, "lazy", 500, marks=pytest.mark.slow),
        ("dense17", 50, 10, "lazy", 30),
        ("dense49", 50, 10, "lazy", 30),
        pytest.param("membrane", 4, 1000, "no_backtrack", 4, marks=pytest.mark.slow),
        pytest.param("membrane", 4, 1000, "matrix", 2, marks=pytest.mark.slow),
        pytest.param("membrane", 4, 1000, "tree", 2, marks=pytest.mark.slow),
    ],
)
def test_k_best_speed_against_openfst(bench, inputs, name, count, k, method, target):
    full_size = CASES[name][1](inputs)
    case = Case(full_size.hmm, list(full_size.xs[:count]))
    input_description = "proteins" if name == "membrane" else "inputs of 25"
    row_name = f"{k:,} best paths, {count} {input_description}, {case.hmm.n_states} states"
    compare_with_openfst(bench, row_name if method == "lazy" else f"{row_name}, {method}", case, k, target, method)


@pytest.mark.headline
def test_dna_k_best_speed_against_viterbi(bench, inputs):
    """No peer enumerates 1,000 paths at this length, so the baseline is hmmlearn's Viterbi."""
    description, case = CASES["cpg"][0], CASES["cpg"][1](inputs)
    kbest_seconds, [actual] = bench.time_call(partial(jobs.decode_differences, *case.arguments, 1000), record=True)
    baseline_seconds, best = bench.time_call(peers.prepare_hmmlearn_viterbi(case))
    assert len({tuple(differences) for _, differences in actual}) == 1000
    assert_allclose(actual[0][0], peers.compute_path_scores(case, best), rtol=1e-10)
    row_name = f"1,000 best paths and where they differ, {description}"
    bench.add_comparison(
        row_name,
        kbest_seconds,
        baseline_seconds,
        "hmmlearn, for one path",
        3,
        f"{format_duration(kbest_seconds / case.positions)} per position",
    )


@pytest.mark.parametrize("name", ["membrane", "dense49"])
def test_two_thread_speedup(bench, inputs, two_cores, name):
    if name == "membrane":
        case = Case(load_workload(name), inputs.proteome)
    else:
        case = sample_codes(create_dense_hmm(49), inputs.scale_size(20_000), 25)
    actual, expected = bench.compare_thread_counts(f"{name}, decode_batch", partial(case.hmm.decode_batch, case.xs))
    assert [paths.scores[0] for paths in actual] == [paths.scores[0] for paths in expected]
