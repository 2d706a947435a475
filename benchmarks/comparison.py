"""The peers for each job, and the check that their results match kbest's."""

from functools import partial
from importlib.util import find_spec

import jobs
import numpy as np
import peers
from measurement import format_duration, format_number
from numpy.testing import assert_allclose

# Job: (kbest function, name suffix of the peer functions).
JOBS = {
    "viterbi": (jobs.run_viterbi, "viterbi"),
    "decode_batch": (jobs.run_viterbi_batch, "viterbi"),
    "best_paths": (jobs.run_best_paths, "viterbi"),
    "forward": (jobs.run_forward, "forward"),
    "posteriors": (jobs.run_posteriors, "posteriors"),
    "baum_welch": (jobs.run_baum_welch, "baum_welch"),
}


def get_baselines(job, *names):
    return [getattr(peers, f"prepare_{name}_{JOBS[job][1]}") for name in names]


def assert_results_agree(job, case, actual, expected, peer):
    operation = JOBS[job][1]
    if operation == "viterbi":
        assert_allclose(peers.compute_path_scores(case, actual), peers.compute_path_scores(case, expected), rtol=1e-10)
        return
    if operation == "forward":
        assert_allclose(actual, expected, rtol=1e-9)
        return
    if operation == "posteriors":
        errors = np.concatenate([abs(a - b).max(axis=1) for a, b in zip(actual, expected, strict=True)])
    else:
        errors = abs(peers.get_sparse_transitions(actual)[case.hmm.edges] - expected)[~np.isnan(expected)]
    # dynamax's smoother drops states whose predicted probability is under 1e-8, so it is approximate.
    # Only its median error is checked.
    assert (np.median(errors) < 1e-4) if peer.label == "dynamax" else (errors.max() < 1e-7), peer.label


def compare_with_peers(bench, row_name, job, case, names, target):
    """Report kbest's time and that of the fastest peer in `names`."""
    skipped_note = ""
    if "dynamax" in names and len(names) > 1 and not find_spec("dynamax"):
        skipped_note = "; dynamax skipped (not installed)"
        names = [name for name in names if name != "dynamax"]
    kbest_seconds, kbest_output = bench.time_call(partial(JOBS[job][0], *case.arguments), record=True)
    baseline_seconds, fastest_peer = bench.time_fastest_peer(
        get_baselines(job, *names), case, partial(assert_results_agree, job, case, kbest_output)
    )
    bench.add_comparison(
        row_name,
        kbest_seconds,
        baseline_seconds,
        fastest_peer,
        target,
        f"{format_duration(kbest_seconds / case.positions)} per position{skipped_note}",
    )


def compare_with_openfst(bench, row_name, case, k, target, method="lazy"):
    """OpenFst's speed depends much on the input, so each is timed alone, and the row gives the range."""
    bench.budget /= len(case.xs)
    times = []
    for x, search in zip(case.xs, peers.prepare_openfst_calls(case, k), strict=True):
        kbest_seconds, [scores] = bench.time_call(partial(jobs.decode_k_best, case.hmm, [x], k, method))
        baseline_seconds, transducer = bench.time_call(search)
        assert_allclose(scores, peers.get_openfst_scores(transducer), rtol=1e-4)  # OpenFst has float32.
        times.append((kbest_seconds, baseline_seconds))
    kbest_seconds, baseline_seconds = np.transpose(times)
    ratios = baseline_seconds / kbest_seconds
    ratio_range = f"{format_number(min(ratios))}x to {format_number(max(ratios))}x by input"
    note = f"{format_duration(kbest_seconds.sum() / case.positions)} per position; {ratio_range}"
    bench.add_comparison(row_name, kbest_seconds.sum(), baseline_seconds.sum(), "OpenFst", target, note)
