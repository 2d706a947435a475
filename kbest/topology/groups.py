"""Groups of the k best paths, and confidence measures (Golod 2009, sections 6.1 and 6.2).

The paths may come from any model with the labels `n`, `h`, `c`, `M`, `i` and `o`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbest._pickling.versioning import export_from
from kbest.topology.labels import HELICAL_LABELS, SIGNAL_LABELS
lazy from kbest.inference.paths import Paths

SIGNAL_REGION_COUNT = len(SIGNAL_LABELS)

_HELIX, _INSIDE, _OUTSIDE = (HELICAL_LABELS.index(label) for label in "Mio")


@export_from("kbest.topology")
@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """The paths that have the same helix count and first side, with or without a signal peptide.

    Attributes
    ----------
    first_side : {"i", "o"}
        The side before the first helix.
    helix_count, length : int
        The number of helices, and of residues.
    ranks : ndarray of shape (size,)
        The 0-based indices of the group's paths in `paths`.
    cuts : ndarray of shape (size, len(pattern) - 1)
        Each path's boundaries between the segments of `pattern`. A segment that a path lacks is empty.
    paths : Paths
        All the paths that were grouped.
    """

    first_side: str
    helix_count: int
    length: int
    ranks: NDArray[np.int64]
    cuts: NDArray[np.int64]
    paths: Paths

    @property
    def size(self) -> int:
        """The number of paths in the group."""
        return len(self.ranks)

    @property
    def mass(self) -> float:
        """The posterior probability of the group's distinct paths."""
        return float(self.paths.probabilities[self.ranks][self.log_weights > -np.inf].sum())

    @cached_property
    def log_weights(self) -> NDArray[np.float64]:
        """Each path's score, or -inf for a sample that repeats an earlier one."""
        scores = self.paths.scores[self.ranks]
        _, score_indices, tie_counts = np.unique(scores, return_inverse=True, return_counts=True)
        seen = set()
        for member in np.flatnonzero(tie_counts[score_indices] > 1):
            trace = self.paths[self.ranks[member]].trace.tobytes()
            if trace in seen:
                scores[member] = -np.inf
            seen.add(trace)
        return scores

    @property
    def helices(self) -> NDArray[np.int64]:
        """The starts and stops of each path's helices, as (size, helix_count, 2)."""
        return self.cuts[:, SIGNAL_REGION_COUNT:].reshape(self.size, self.helix_count, 2)

    @property
    def pattern(self) -> str:
        """The label of each segment, such as "nhciMoMi"."""
        sides = "io" if self.first_side == "i" else "oi"
        return SIGNAL_LABELS + "M".join(sides[loop % 2] for loop in range(self.helix_count + 1))

    def __repr__(self) -> str:
        return f"<Group: {self.size:,} paths, {self.helix_count} helices, first side {self.first_side}>"


@export_from("kbest.topology")
class Confidence(NamedTuple):
    """Two measures of confidence in the k best paths. Higher is better for both.

    Attributes
    ----------
    mass : float
        The total posterior probability of the paths.
    second_count_rank : int or None
        The 1-based rank of the first path whose helix count differs from the best path's, or None if all agree.
    """

    mass: float
    second_count_rank: int | None


def group_paths(paths: Paths) -> list[Group]:
    """Partition paths by helix count and first side.

    Parameters
    ----------
    paths : Paths
        The paths of a model whose labels are among `n`, `h`, `c`, `M`, `i` and `o`.

    Returns
    -------
    list of Group
        In the order of their first paths.

    Raises
    ------
    ValueError
        If there is another label, or a path does not change sides exactly at its helices.
    """
    rank, label, start, stop = _get_segment_columns(paths)
    is_helix = label == _HELIX
    counts = np.bincount(rank[is_helix], minlength=len(paths))
    sides = _compute_first_sides(rank, label, len(paths))
    is_signal = label < SIGNAL_REGION_COUNT
    signal = np.zeros((len(paths), SIGNAL_REGION_COUNT), np.int64)
    signal[rank[is_signal], label[is_signal]] = stop[is_signal]
    signal = np.maximum.accumulate(signal, axis=1)
    helices = np.column_stack([start[is_helix], stop[is_helix]])
    first_helix = np.cumsum(counts) - counts

    keys = 2 * counts + sides
    groups = []
    for first in np.sort(np.unique(keys, return_index=True)[1]):
        ranks = np.flatnonzero(keys == keys[first])
        count = int(counts[first])
        ends = helices[first_helix[ranks, None] + np.arange(count)].reshape(len(ranks), 2 * count)
        cuts = np.hstack([signal[ranks], ends])
        groups.append(Group("io"[sides[first]], count, int(stop[-1]), ranks, cuts, paths))
    return groups


def largest_group(groups: Iterable[Group]) -> Group:
    """Select the group with the most paths.

    Parameters
    ----------
    groups : iterable of Group
        At least one group. The first wins a tie.

    Returns
    -------
    Group
    """
    return max(groups, key=lambda group: group.size)


def heaviest_group(groups: Iterable[Group]) -> Group:
    """Select the group with the highest probability.

    Parameters
    ----------
    groups : iterable of Group
        At least one group. The first wins a tie.

    Returns
    -------
    Group
    """
    # Sum in log space, because the path probabilities of a long protein underflow.
    return max(groups, key=lambda group: np.logaddexp.reduce(group.log_weights))


def confidence(paths: Paths) -> Confidence:
    """Compute the confidence measures of the k best paths.

    Parameters
    ----------
    paths : Paths
        As for `group_paths`.

    Returns
    -------
    Confidence

    Raises
    ------
    ValueError
        As `group_paths` does.
    """
    best, *others = group_paths(paths)
    ranks = (int(group.ranks[0]) + 1 for group in others if group.helix_count != best.helix_count)
    return Confidence(float(paths.mass), next(ranks, None))


def _get_segment_columns(paths: Paths) -> tuple[NDArray[np.int64], ...]:
    """Return the columns of the segment table, with labels as indices into `HELICAL_LABELS`."""
    if invalid_labels := [name for name in paths.label_names if name not in set(HELICAL_LABELS)]:
        raise ValueError(
            f"paths has the label {invalid_labels[0]!r}: use a model whose labels are among {', '.join(HELICAL_LABELS)}"
        )
    rank, label, start, stop = paths.segment_table().T
    label_indices = np.array([HELICAL_LABELS.index(str(name)) for name in paths.label_names])
    return rank, label_indices[label], start, stop


def _compute_first_sides(rank: NDArray[np.int64], label: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Return 0 for each path that starts inside, and 1 for the others."""
    is_helix = label == _HELIX
    helices_before = np.cumsum(is_helix) - is_helix
    helices_before -= helices_before[np.searchsorted(rank, rank)]
    is_loop = label >= _INSIDE
    implied_sides = ((label == _OUTSIDE) + helices_before)[is_loop] % 2
    sides = np.ones(count, np.int64)
    sides[rank[is_loop]] = implied_sides
    if len(conflicts := np.flatnonzero(sides[rank[is_loop]] != implied_sides)):
        raise ValueError(
            f"path {rank[is_loop][conflicts[0]]} has an invalid topology: the side must change at each helix only"
        )
    return sides
