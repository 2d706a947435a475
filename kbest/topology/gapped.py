"""Maps constraints from an alignment row to its residues, and predictions back to the row."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kbest.inference.constraints import Mask
from kbest.topology.labels import HELIX, STRAND
from kbest.topology.prediction import Prediction, Topology

# Segments with these labels start and end at a residue, so an adjacent gap belongs to their neighbour.
_HYDROPHOBIC_LABELS = [HELIX, STRAND, "h"]


def select_residue_mask(mask: Mask, constraints: object, positions: NDArray[np.intp]) -> Mask:
    """Return the rows of `mask` at `positions`. Raises ValueError if a key of `constraints` covers only gaps."""
    residue_positions = set(positions.tolist())
    for key in constraints if isinstance(constraints, Mapping) else ():
        covered = key if isinstance(key, range) else [int(key)]
        if covered and residue_positions.isdisjoint(covered):
            raise ValueError(f"the constraint at 0-based position {covered[0]} covers only gaps: apply it to a residue")
    return Mask(mask.allowed, positions if mask.rows is None else mask.rows[positions])


def insert_gaps(prediction: Prediction, positions: NDArray[np.intp], row_length: int) -> Prediction:
    """Return `prediction` in the coordinates of a row whose residues are at `positions`."""
    columns = np.arange(row_length)
    next_residues = np.minimum(np.searchsorted(positions, columns), len(positions) - 1)
    previous_residues = np.maximum(np.searchsorted(positions, columns, "right") - 1, 0)

    def expand_topology(topology: Topology) -> Topology:
        labels = np.array(list(topology.labelling))
        uses_previous = np.isin(labels, _HYDROPHOBIC_LABELS)[next_residues]
        labelling = "".join(labels[np.where(uses_previous, previous_residues, next_residues)].tolist())
        return Topology.from_labelling(labelling, topology.probability)

    posteriors = prediction.posteriors
    if posteriors is not None:
        posteriors = {label: np.bincount(positions, values, row_length) for label, values in posteriors.items()}
    alternatives = tuple(map(expand_topology, prediction.alternatives))
    return replace(prediction, **vars(expand_topology(prediction)), alternatives=alternatives, posteriors=posteriors)
