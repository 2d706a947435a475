"""Finds the data that a family explains worst, and proposes a state for it.

A regime that covers a small fraction of the data is often absent from a sample, and k-means rarely gives it a cluster.
"""

import functools

import numpy as np

from kbest._support.arrays import Array, Floats
from kbest.emissions import Family, blocks
from kbest.emissions.reader import group_inputs
from kbest.fitting.clustering import forward_fill
from kbest.fitting.tables import Indices
from kbest.fitting.training_set import TrainingSet

_CELLS_PER_CHUNK = 1 << 17
_MIN_LOG_DENSITY = -1e250  # replaces -inf, so that sums and differences are finite


def find_worst_window(family: Family, inputs: TrainingSet, sample: Array, window_length: int) -> int:
    """Return the index of the window of `inputs` with the lowest sum of log densities under each row's best state."""
    baseline = _compute_baseline(_compute_densities(family, sample), sample)
    chunk_length = 1 + _CELLS_PER_CHUNK // max(len(family), family.n_tracks)
    window_deficits, offset = np.zeros(inputs.count_windows(window_length)), 0
    for batch in inputs:
        for indices in group_inputs(batch.inputs, chunk_length):
            rows = inputs.read_rows(batch.inputs[indices.start : indices.stop])
            for start in range(0, len(rows), chunk_length):
                chunk = rows[start : start + chunk_length]
                deficits = _compute_deficits(_compute_densities(family, chunk), chunk, baseline)
                first, phase = divmod(offset, window_length)
                sums = np.bincount(np.arange(phase, phase + len(chunk)) // window_length, deficits)
                window_deficits[first : first + len(sums)] += sums
                offset += len(chunk)
    return int(window_deficits.argmax())


def reassign_state(family: Family, rows: Array, window: slice) -> Indices:
    """Return a state for each row, with the most redundant state moved to the worst explained rows of `window`."""
    densities = _compute_densities(family, rows)
    deficits = _compute_deficits(densities[window], rows[window], _compute_baseline(densities, rows))
    second_best, best = np.partition(densities, -2, axis=1)[:, -2:].T
    redundant_state = np.bincount(densities.argmax(axis=1), best - second_best, len(family)).argmin()
    densities[:, redundant_state] = -np.inf
    clusters = densities.argmax(axis=1)
    clusters[window][deficits >= deficits.max() / 2] = redundant_state
    return clusters


def _compute_densities(family: Family, rows: Array) -> Floats:
    """Missing values are imputed, because densities over different sets of features are not comparable."""
    densities = blocks.compute_log_densities(family, rows if type(rows) is np.ndarray else forward_fill(rows))
    return np.maximum(densities, _MIN_LOG_DENSITY)


def _compute_baseline(densities: Floats, rows: Array) -> float:
    """Return the median log density of an observed row under its best state."""
    return float(np.median(densities.max(axis=1)[_is_observed(rows)]))


def _compute_deficits(densities: Floats, rows: Array, baseline: float) -> Floats:
    """Return how far each row's best log density is below `baseline`, or 0 if the row is missing."""
    return (baseline - functools.reduce(np.maximum, densities.T)) * _is_observed(rows)  # faster than max(axis=1)


def _is_observed(rows: Array) -> Array:
    return np.ones(len(rows), bool) if type(rows) is np.ndarray else ~np.ma.getmaskarray(rows).all(axis=1)
