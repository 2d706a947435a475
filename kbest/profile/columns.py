"""The maximum a posteriori choice of match columns (Durbin, Eddy, Krogh and Mitchison 1998, section 5.7)."""

import numpy as np
from numpy.typing import NDArray

from kbest.profile.architecture import DELETE, INSERT, MATCH
from kbest.profile.priors import TRANSITION_PSEUDOCOUNTS, DirichletMixture, compute_log_beta

# An insertion adjacent to a deletion occurs in alignments but not in a profile, so it has a small pseudocount.
PSEUDOCOUNTS = np.where(TRANSITION_PSEUDOCOUNTS > 0, TRANSITION_PSEUDOCOUNTS, 0.01)


def compute_match_scores(
    emission_counts: NDArray[np.float64], prior: DirichletMixture, background: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the log odds that each column is a match column, from its emission counts.

    Three hypotheses have equal prior probability: a match column with frequencies from `prior`, a match column with the
    `background` frequencies, and an insertion. Without the second, variable loops would become insertions.
    """
    return np.logaddexp(prior.log_evidence(emission_counts) - emission_counts @ np.log(background), 0)


def select_map_columns(
    is_occupied: NDArray[np.bool_], weights: NDArray[np.float64], match_scores: NDArray[np.float64]
) -> NDArray[np.intp]:
    """Return the match columns that maximize the marginal likelihood of the alignment.

    `is_occupied` has shape (columns, sequences). `match_scores` is the log odds of each column as a match column, in
    nats. The transitions between two match columns depend only on those two, so dynamic programming over the previous
    match column is exact. The time is O(columns (columns + sequences)).
    """
    terminal_column = np.ones((1, is_occupied.shape[1]), dtype=bool)  # the begin and end states
    is_occupied = np.concatenate([terminal_column, is_occupied, terminal_column])
    column_scores = np.pad(match_scores, 1)
    occupancy = np.array([weights[column].sum() for column in is_occupied])
    last_occupied = np.zeros(is_occupied.shape[1], dtype=np.intp)  # each sequence's last column with a residue
    best_scores = np.zeros(len(is_occupied))
    back_pointers = np.zeros(len(is_occupied), dtype=np.intp)
    log_normalizer = compute_log_beta(PSEUDOCOUNTS).sum()
    for column in range(1, len(is_occupied)):
        counts = _count_transitions_into(is_occupied[column], last_occupied, weights, occupancy[:column])
        scores = best_scores[:column] + compute_log_beta(counts + PSEUDOCOUNTS).sum(axis=1) - log_normalizer
        if column == len(is_occupied) - 1:
            scores[0] = -np.inf  # a profile has at least one match column
        back_pointers[column] = scores.argmax()
        best_scores[column] = scores[back_pointers[column]] + column_scores[column]
        last_occupied[is_occupied[column]] = column
    selected = [back_pointers[-1]]
    while back_pointers[selected[-1]]:
        selected.append(back_pointers[selected[-1]])
    return np.array(selected[::-1]) - 1


def _count_transitions_into(
    is_occupied: NDArray[np.bool_],
    last_occupied: NDArray[np.intp],
    weights: NDArray[np.float64],
    occupancy: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return the (earlier columns, 3, 3) transition counts, for each earlier column as the previous match column."""
    counts = np.zeros((len(occupancy), 3, 3))
    for target, target_weights in ((MATCH, weights * is_occupied), (DELETE, weights * ~is_occupied)):
        match_counts = np.bincount(last_occupied, target_weights, minlength=len(occupancy))
        without_insert = match_counts.cumsum()
        counts[:, MATCH, target] = match_counts
        counts[:, DELETE, target] = without_insert - match_counts
        counts[:, INSERT, target] = without_insert[-1] - without_insert
    insert_counts = counts[:, INSERT].sum(axis=1)
    counts[:, MATCH, INSERT] = occupancy - counts[:, MATCH].sum(axis=1)
    counts[:, DELETE, INSERT] = insert_counts - counts[:, MATCH, INSERT]
    counts[:, INSERT, INSERT] = occupancy.sum() - occupancy.cumsum() - insert_counts
    return counts
