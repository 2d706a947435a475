"""The Markov chain of an HMM's emitting states, and its stationary distribution."""

from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import connected_components

from kbest._support.arrays import Array
from kbest._support.limits import require_memory
from kbest.definitions.transitions import convert_edges

_MAX_DENSE_STATES = 256
_MASS_TOLERANCE = 1e-4  # above the tolerance of a model's row sums


def compute_step_matrix(edges: tuple[Array, Array], probabilities: Array, silent: Array) -> Any:
    """Return the (m, m) probabilities of the next emitting state. The matrix is sparse if m is large."""
    m = len(silent)
    direct = convert_edges("dense" if m <= _MAX_DENSE_STATES else "scipy", *edges, probabilities, m)
    matrix = pending = direct
    while silent.any() and (pending := (pending * silent) @ direct).sum():  # silent states form no cycle
        matrix = matrix + pending
    return matrix * ~silent


def compute_stationary_distribution(edges: tuple[Array, Array], probabilities: Array, silent: Array) -> Array:
    """Return the (m,) stationary distribution of the emitting states, or raise ValueError unless exactly one exists."""
    require_memory(32.0 * len(silent) ** 2, "solve for the stationary distribution with a sparse solver")
    matrix, states = compute_step_matrix(edges, probabilities, silent), np.flatnonzero(~silent)
    matrix = (matrix if isinstance(matrix, np.ndarray) else matrix.toarray())[np.ix_(states, states)]
    for row in np.flatnonzero(matrix.sum(axis=1) < 1 - _MASS_TOLERANCE)[:1]:
        raise ValueError(
            f"the model has no stationary distribution: a path ends after state {states[row]} "
            f"with probability {1 - matrix[row].sum():.3g}"
        )
    recurrent = _find_recurrent_states(matrix, states)
    distribution = np.zeros(len(silent))
    distribution[states[recurrent]] = solve_stationary(matrix[np.ix_(recurrent, recurrent)])[0]
    return distribution


def solve_stationary(matrix: Array) -> tuple[Array, Array]:
    """Return the stationary distribution of a stochastic matrix with one closed class, and the inverse that gave it.

    That is the inverse of I - `matrix` with its last column replaced by ones. The distribution is its last row.
    """
    system = -matrix
    system.flat[:: len(matrix) + 1] = 0
    system.flat[:: len(matrix) + 1] = -system.sum(axis=1)  # 1 - matrix[i, i] would cancel in a persistent state
    system[:, -1] = 1
    inverse = np.linalg.inv(system)
    distribution = np.maximum(inverse[-1], 0)
    return distribution / distribution.sum(), inverse


def _find_recurrent_states(matrix: Array, states: Array) -> Array:
    """Return the rows of the only closed class. `states` has each row's state, for the error message."""
    if matrix.all():
        return np.arange(len(matrix))
    classes = connected_components(csr_array(matrix), connection="strong")[1]
    sources, targets = classes[np.array(np.nonzero(matrix))]
    first, *others = np.setdiff1d(classes, sources[sources != targets])
    if others:
        raise ValueError(
            f"the stationary distribution is not unique: states {states[classes == first][0]} and "
            f"{states[classes == others[0]][0]} are in separate closed classes; add transitions between them"
        )
    return np.flatnonzero(classes == first)
