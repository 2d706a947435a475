"""Accuracy measures for a predicted topology (Golod 2009, section 5.1). They ignore signal peptides."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest._pickling.versioning import export_from
from kbest.errors import InvalidInputError
from kbest.topology.labels import LABEL_SPECS, LABELS, SIDES, SIGNAL, find_crossings, find_first_side
from kbest.topology.prediction import Topology

Labelling = str | Sequence[str | None] | Topology

PHOBIUS_OVERLAP = 5

_SIDE_TRANSLATION = {ord(LABEL_SPECS[side].three_line): side for side in SIDES}
_INVALID_LABEL = re.compile(f"[^{LABELS}{SIGNAL}U?]")


@export_from("kbest.topology")
class HelixLayout(NamedTuple):
    """The features of a labelling that the accuracy measures compare.

    Attributes
    ----------
    first_side : str or None
        The side before the first helix, or None if it is unknown.
    helices : tuple of (int, int)
        The 0-based, half-open interval of each helix.
    length : int
        The number of residues.
    """

    first_side: str | None
    helices: tuple[tuple[int, int], ...]
    length: int


def layout(labelling: Labelling | HelixLayout) -> HelixLayout:
    """Extract the helices and the first side of a labelling.

    Parameters
    ----------
    labelling : str, sequence of str or None, Topology or HelixLayout
        The labels are `M` (helix), `i` or `I` (inside), `o` or `O` (outside), `n`, `h`, `c` or `S` (signal peptide),
        `B` (strand), `p` or `P` (periplasm), and `U`, `?` or None (unknown, and not in a helix).

    Returns
    -------
    HelixLayout
        If the first residues are unknown, the first side is inferred from a later one.

    Raises
    ------
    InvalidInputError
        If there is another label.

    Examples
    --------
    >>> kbest.topology.layout("??MMMoo")
    HelixLayout(first_side='i', helices=((2, 5),), length=7)
    """
    if isinstance(labelling, HelixLayout):
        return labelling
    if isinstance(labelling, Topology):
        labelling = labelling.labelling
    text = labelling if isinstance(labelling, str) else "".join(label or "?" for label in labelling)
    text = text.translate(_SIDE_TRANSLATION)
    if invalid := _INVALID_LABEL.search(text):
        predicate = f"is not a topology label: use one of {LABELS}{SIGNAL}IOPU?"
        raise InvalidInputError(repr(invalid.group()), invalid.start(), predicate)
    return HelixLayout(find_first_side(text), find_crossings(text), len(text))


def same_topology(predicted: Labelling | HelixLayout, truth: Labelling | HelixLayout) -> bool:
    """Test whether the helix counts and the first sides are equal. An unknown side matches either side.

    Parameters
    ----------
    predicted, truth : str, sequence of str or None, Topology or HelixLayout
        Labellings, as for `layout`. Signal peptides are ignored.

    Returns
    -------
    bool

    Raises
    ------
    InvalidInputError
        If a label is invalid or the lengths differ.
    """
    predicted, truth = layout(predicted), layout(truth)
    if predicted.length != truth.length:
        raise InvalidInputError(
            f"predicted has {predicted.length} residues and truth has {truth.length}: the lengths must be equal"
        )
    sides_differ = len({predicted.first_side, truth.first_side} - {None}) > 1
    return len(predicted.helices) == len(truth.helices) and not sides_differ


def phobius_correct(predicted: Labelling | HelixLayout, truth: Labelling | HelixLayout) -> bool:
    """Test the Phobius criterion: the same topology, and each helix overlaps the true one by 5 residues or more.

    Parameters
    ----------
    predicted, truth : str, sequence of str or None, Topology or HelixLayout
        Labellings, as for `layout`.

    Returns
    -------
    bool

    Raises
    ------
    InvalidInputError
        If a label is invalid or the lengths differ.
    """
    predicted, truth = layout(predicted), layout(truth)
    return same_topology(predicted, truth) and bool(has_min_overlap(predicted.helices, truth.helices))


def bbm_distance(predicted: Labelling | HelixLayout, truth: Labelling | HelixLayout) -> float:
    """Compute the maximum distance between a predicted helix boundary and the true one.

    Parameters
    ----------
    predicted, truth : str, sequence of str or None, Topology or HelixLayout
        Labellings, as for `layout`.

    Returns
    -------
    float
        The distance in residues, or infinity if the topologies differ.

    Raises
    ------
    InvalidInputError
        If a label is invalid or the lengths differ.
    """
    predicted, truth = layout(predicted), layout(truth)
    if not same_topology(predicted, truth):
        return math.inf
    return int(compute_max_shift(predicted.helices, truth.helices))


def bbm_correct(predicted: Labelling | HelixLayout, truth: Labelling | HelixLayout, tau: int) -> bool:
    """Test the border boundary measure BBM-tau: the same topology, and each helix boundary within `tau` residues.

    Parameters
    ----------
    predicted, truth : str, sequence of str or None, Topology or HelixLayout
        Labellings, as for `layout`.
    tau : int
        The maximum distance, 0 or more.

    Returns
    -------
    bool

    Raises
    ------
    ValueError
        If `tau` or a label is invalid, or the lengths differ.
    """
    if not 0 <= tau < math.inf:
        raise ValueError(f"tau must be a finite, non-negative number of residues, not {tau}")
    return bbm_distance(predicted, truth) <= tau


def has_min_overlap(helices: ArrayLike, true_helices: ArrayLike) -> NDArray[np.bool_]:
    """Test whether every helix meets the Phobius criterion, for (..., count, 2) arrays of starts and stops."""
    predicted, truth = _as_intervals(helices), _as_intervals(true_helices)
    overlaps = np.minimum(predicted, truth)[..., 1] - np.maximum(predicted, truth)[..., 0]
    return np.asarray((overlaps >= PHOBIUS_OVERLAP).all(axis=-1))


def compute_max_shift(helices: ArrayLike, true_helices: ArrayLike) -> NDArray[np.int64]:
    """Return the maximum boundary distance, for (..., count, 2) arrays of starts and stops."""
    return np.abs(_as_intervals(helices) - _as_intervals(true_helices)).max(axis=(-2, -1), initial=0)


def _as_intervals(helices: ArrayLike) -> NDArray[np.int64]:
    array = np.asarray(helices, dtype=np.int64)
    return array.reshape(0, 2) if array.shape == (0,) else array
