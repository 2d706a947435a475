"""Converts an edge list to the layout of a model's `transitions`: dense, edge list or SciPy."""

import math
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array

LAYOUTS = ("dense", "edges", "scipy")


@export_from("kbest")
class SparseTransitions(NamedTuple):
    """An HMM's transitions as an edge list, for sparse models.

    Parameters
    ----------
    sources, targets : array_like of int, shape (E,)
        The state that each edge leaves, and the state that it enters.
    probabilities : array_like, shape (E,)
        The probability of each edge.
    """

    sources: Any
    targets: Any
    probabilities: Any


def get_layout(transitions: Any) -> str:
    if isinstance(transitions, np.ndarray):
        return "dense"
    return "edges" if transitions is None or isinstance(transitions, SparseTransitions) else "scipy"


def fits_dense_budget(cell_count: int, value_count: int) -> bool:
    """Return whether a dense array is at most 32 MB, or at most 64 times its sparse form's `value_count`."""
    return cell_count <= max(1 << 22, 64 * value_count)


def select_layout(layout: str, n_states: int, weights: Array) -> str:
    """Return `layout`, or "edges" if a dense matrix for `weights`, (E,) or (steps, E), exceeds the budget."""
    cell_count = max(1, math.prod(weights.shape[:-1])) * n_states**2
    return "edges" if layout == "dense" and not fits_dense_budget(cell_count, weights.size) else layout


def convert_edges(layout: str, sources: Array, targets: Array, probabilities: Array, n_states: int) -> Any:
    """Return an HMM's transitions in `layout`."""
    if layout == "dense":
        matrix = np.zeros((n_states, n_states))
        matrix[sources, targets] = probabilities
        return matrix
    if layout == "scipy":
        return csr_array((probabilities, (sources, targets)), shape=(n_states, n_states))
    return SparseTransitions(sources, targets, probabilities)
