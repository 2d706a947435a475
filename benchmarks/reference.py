"""Untimed reference recursions over a model's edges, to check results on models too large for the peers."""

import numpy as np
from peers import compute_emission_frames, compute_log


def run_forward_pass(case, combine, labelling=""):
    """The first input's best score with np.maximum, or its log-likelihood with np.logaddexp.

    `labelling` fixes the labels of the first positions.
    """
    hmm, scores = case.hmm, compute_log(compute_emission_frames(case)[0])
    scores[: len(labelling)][np.array(list(labelling), str)[:, None] != np.array(hmm.labels)] = -np.inf
    (sources, targets), weights = hmm.edges, compute_log(hmm.edge_probabilities)
    column = compute_log(hmm.start) + scores[0]
    for row in scores[1:]:
        incoming = np.full(len(row), -np.inf)
        combine.at(incoming, targets, column[sources] + weights)
        column = incoming + row
    return combine.reduce(column)


def compute_best_score(case, labelling=""):
    return run_forward_pass(case, np.maximum, labelling)


def compute_log_likelihood(case, labelling=""):
    return run_forward_pass(case, np.logaddexp, labelling)
