"""Merges a group of paths into one labelling: the consensus methods of Golod (2009), section 6.3."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbest._pickling.versioning import export_from
from kbest.topology.groups import SIGNAL_REGION_COUNT, Group
from kbest.topology.labels import HELICAL_LABELS

Cuts = NDArray[np.int64]
Weights = NDArray[np.float64]


@export_from("kbest.topology")
class Consensus(NamedTuple):
    """The result of `consensus`.

    Attributes
    ----------
    labelling : str
        A labelling with the group's helix count and first side.
    smoothed : int
        The number of repairs that were needed to make the labelling valid.
    """

    labelling: str
    smoothed: int


def consensus(
    group: Group,
    method: Literal["average", "majority", "position"] = "average",
    *,
    weights: Literal["path", "labelling"] | None = None,
) -> Consensus:
    """Merge the paths of a group into one labelling.

    Parameters
    ----------
    group : Group
        A group from `group_paths`.
    method : {"average", "majority", "position"}, default "average"
        Take the mean start and stop of each helix, the modal start and length of each helix, or the modal label of
        each residue. The first two keep a signal peptide if it has over half of the weight.
    weights : {None, "path", "labelling"}, default None
        Weight all paths equally, each path by its probability, or each distinct labelling by its total probability.

    Returns
    -------
    Consensus

    Raises
    ------
    ValueError
        If `method` or `weights` is invalid, or all labelling probabilities underflow.
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, _METHODS))}, not {method!r}")
    cuts, smoothed = _METHODS[method](group, _compute_path_weights(group, weights))
    lengths = np.diff(cuts, prepend=0, append=group.length)
    return Consensus("".join(map(str.__mul__, group.pattern, lengths.tolist(), strict=True)), smoothed)


def _compute_path_weights(group: Group, weights: str | None) -> Weights:
    if weights is None:
        return np.ones(group.size)
    if weights == "path":
        return np.exp(group.log_weights - group.log_weights.max())
    if weights != "labelling":
        raise ValueError(f"weights must be None, 'path' or 'labelling', not {weights!r}")
    first_indices = np.unique(group.cuts, axis=0, return_index=True)[1]
    result = np.zeros(group.size)
    result[first_indices] = group.paths.labelling_probabilities[group.ranks[first_indices]]
    if not result.any():
        raise ValueError("weights='labelling' underflows float64 for every path in the group: use weights='path'")
    return result / result.max()


def _merge_by_average(group: Group, weights: Weights) -> tuple[Cuts, int]:
    helices = _compute_rounded_mean(group.cuts[:, SIGNAL_REGION_COUNT:], weights).reshape(-1, 2)
    return _assemble_cuts(group, weights, helices, _compute_rounded_mean)


def _merge_by_majority(group: Group, weights: Weights) -> tuple[Cuts, int]:
    starts, stops = group.helices[..., 0], group.helices[..., 1]
    start = _compute_modes(starts, weights)
    helices = np.column_stack([start, start + _compute_modes(stops - starts, weights)])
    return _assemble_cuts(group, weights, helices, lambda cuts, w: _compute_modes(np.diff(cuts, prepend=0), w).cumsum())


def _compute_rounded_mean(values: Cuts, weights: Weights) -> Cuts:
    # Round half up: rounding half to even could merge two means that differ by 1.
    return np.floor(weights @ values / weights.sum() + 0.5).astype(np.int64)


def _compute_modes(values: Cuts, weights: Weights) -> Cuts:
    """Return the weighted mode of each column. The earliest path breaks ties."""
    return np.array([column[np.bincount(column, weights)[column].argmax()] for column in values.T], np.int64)


def _assemble_cuts(
    group: Group, weights: Weights, helices: Cuts, merge_signals: Callable[[Cuts, Weights], Cuts]
) -> tuple[Cuts, int]:
    """Separate overlapping helices, and prepend a signal peptide if it has over half of the weight."""
    end = int(group.helices.max(initial=0))
    smoothed = int((helices[:, 1] > end).sum())
    helices, split_count = _separate_helices(np.minimum(helices, end), end)
    signal = np.zeros(SIGNAL_REGION_COUNT, np.int64)
    has_signal = _has_signal(group)
    if weights[has_signal].sum() > weights[~has_signal].sum():
        signal = merge_signals(group.cuts[has_signal, :SIGNAL_REGION_COUNT], weights[has_signal])
        max_signal_length = (helices[0, 0] if len(helices) else group.length) - 1
        if signal[-1] > max_signal_length:  # Truncate it, or drop it if its three regions do not fit.
            smoothed += 1
            signal = np.minimum(signal, max_signal_length - np.arange(SIGNAL_REGION_COUNT)[::-1]) * (
                max_signal_length >= SIGNAL_REGION_COUNT
            )
    return np.concatenate([signal, helices.ravel()]), smoothed + split_count


def _separate_helices(helices: Cuts, end: int) -> tuple[Cuts, int]:
    """Divide the span of adjacent or overlapping helices equally among them, one residue apart (figure 6.5)."""
    spans: list[tuple[int, int, int]] = []
    for start, stop in helices.tolist():
        count = 1
        while spans and start <= spans[-1][1]:
            earlier_start, earlier_stop, earlier_count = spans.pop()
            count += earlier_count
            start = min(start, earlier_start, end - (2 * count - 1))
            stop = max(stop, earlier_stop, start + 2 * count - 1)
        spans.append((start, stop, count))
    separated: list[tuple[int, int]] = []
    for start, stop, count in spans:
        boundaries = start + np.arange(count + 1) * (stop + 1 - start) // count
        separated += zip(boundaries[:-1], boundaries[1:] - 1, strict=True)
    return np.array(separated, np.int64).reshape(-1, 2), len(helices) - len(spans)


def _merge_by_position(group: Group, weights: Weights) -> tuple[Cuts, int]:
    """Take each residue's modal label. If that is invalid, take the valid labelling with the most votes."""
    boundaries = np.pad(group.cuts, ((0, 0), (1, 1)), constant_values=(0, group.length))
    pattern = np.array([HELICAL_LABELS.index(label) for label in group.pattern])
    vote_deltas = np.zeros((len(HELICAL_LABELS), group.length + 1))
    np.add.at(vote_deltas, (pattern, boundaries[:, :-1]), weights[:, None])
    np.add.at(vote_deltas, (pattern, boundaries[:, 1:]), -weights[:, None])
    votes = vote_deltas.cumsum(axis=1)[:, :-1]
    top_labels = votes.argmax(axis=0)

    has_signal = _has_signal(group)
    length_variants = [np.diff(boundaries[members]) for members in (has_signal, ~has_signal) if members.any()]
    run_starts = np.flatnonzero(np.diff(top_labels, prepend=-1))
    for lengths in length_variants:
        is_present = lengths.any(axis=0)
        if np.array_equal(top_labels[run_starts], pattern[is_present]):
            result = np.zeros(len(pattern), np.int64)
            result[is_present] = np.diff(run_starts, append=group.length)
            return result.cumsum()[:-1], 0
    cuts = max((_fit_pattern(votes, pattern, lengths) for lengths in length_variants), key=lambda fit: fit[0])[1]
    is_changed = np.repeat(pattern, np.diff(cuts, prepend=0, append=group.length)) != top_labels
    return cuts, int((np.diff(is_changed.astype(np.int8), prepend=0) == 1).sum())


def _fit_pattern(votes: Weights, pattern: Cuts, lengths: Cuts) -> tuple[float, Cuts]:
    """Return the maximum vote total of `pattern` and its cuts, with no segment below its minimum in `lengths`.

    This is a dynamic programme over (segment index, residue count), vectorized over the residues.
    """
    length = votes.shape[1]
    cumulative_votes = np.pad(votes.cumsum(axis=1), ((0, 0), (1, 0)))
    positions = np.arange(length + 1)
    best = np.where(positions == 0, 0.0, -np.inf)
    starts = np.tile(positions, (len(pattern), 1))
    for segment in np.flatnonzero(lengths.any(axis=0)):
        min_length, total = lengths[:, segment].min(), cumulative_votes[pattern[segment]]
        gains = (best - total)[: length + 1 - min_length]
        running_max = np.maximum.accumulate(gains)
        starts[segment, min_length:] = np.maximum.accumulate(positions[: len(gains)] * (gains == running_max))
        best = np.concatenate([np.full(min_length, -np.inf), running_max + total[min_length:]])
    cuts = [length]
    for start in starts[:0:-1]:
        cuts.append(start[cuts[-1]])
    return float(best[-1]), np.array(cuts[:0:-1])


def _has_signal(group: Group) -> NDArray[np.bool_]:
    return group.cuts[:, SIGNAL_REGION_COUNT - 1] > 0


_METHODS = {"average": _merge_by_average, "majority": _merge_by_majority, "position": _merge_by_position}
