"""Evaluates a family block by block, and dispatches rows with missing values to its partial methods."""

from collections.abc import Iterable, Sequence

import numpy as np

from kbest._support.arrays import Array
from kbest.emissions.family import Family, Statistics

_CELLS_PER_BLOCK = 1 << 15  # amortizes the call overhead, and fits in the CPU cache
_MIN_BLOCK_ROWS = 64
_MAX_COMPILED_CELLS = 1 << 20  # of the rows or the densities that a compiled family processes in one call


def compute_log_densities(family: Family, rows: Array) -> Array:
    """Return the (n, m) log densities of `rows`, a result of `family.read`."""
    if _fits_compiled_call(family, rows):
        return family.log_densities(rows)
    if len(rows) <= _get_block_length(family):
        return _compute_block_densities(family, rows)
    densities = np.empty((len(rows), len(family)))
    for block in _split_into_blocks(family, len(rows)):
        densities[block] = _compute_block_densities(family, rows[block])
    return densities


def compute_statistics(family: Family, rows: Array, posteriors: Array) -> Statistics:
    """Return the sufficient statistics of `rows`, a result of `family.read`."""
    if _fits_compiled_call(family, rows):
        return family.statistics(rows, posteriors)
    if 0 < len(rows) <= _get_block_length(family):
        return _compute_block_statistics(family, rows, posteriors)
    return sum_statistics(
        _compute_block_statistics(family, rows[block], posteriors[block])
        for block in _split_into_blocks(family, len(rows))
    )


def sum_statistics(parts: Iterable[Statistics]) -> Statistics:
    """Return the sum of statistics. An empty tuple stands for no observations."""
    summed: Statistics = ()
    for part in filter(None, parts):
        summed = tuple(map(np.add, summed, part, strict=True)) if summed else part
    return summed


def concatenate_rows(inputs: Sequence[Array]) -> Array:
    """Concatenate arrays of rows, preserving their masks."""
    if len(inputs) == 1:
        return inputs[0]
    return np.concatenate(inputs) if set(map(type, inputs)) == {np.ndarray} else np.ma.concatenate(inputs)


def _fits_compiled_call(family: Family, rows: Array) -> bool:
    """Whether `rows` need no blocks, conversion or checks of the results."""
    is_plain = family._is_compiled and type(rows) is np.ndarray
    return is_plain and 0 < max(rows.size, len(rows) * family._state_count) <= _MAX_COMPILED_CELLS


def _get_block_length(family: Family) -> int:
    return max(_CELLS_PER_BLOCK // len(family), _MIN_BLOCK_ROWS)


def _split_into_blocks(family: Family, n: int) -> list[slice]:
    step = _get_block_length(family)
    return [slice(start, start + step) for start in range(0, n, step)]


def _compute_block_densities(family: Family, rows: Array) -> Array:
    if type(rows) is np.ndarray:
        return _check_densities(family, family.log_densities(family.as_block(rows)), len(rows))
    if _accepts_missing_rows(family):
        return _check_densities(family, family.log_densities(_fill_with_nan(rows)), len(rows))
    x, complete, partial = _partition_by_missing(rows)
    densities = np.zeros((len(x), len(family)))
    for indices, compute in (complete, family.log_densities), (partial, family.partial_log_densities):
        if len(indices):
            densities[indices] = _check_densities(family, compute(x[indices]), len(indices))
    return densities


def _compute_block_statistics(family: Family, rows: Array, posteriors: Array) -> Statistics:
    if type(rows) is np.ndarray:
        return _check_statistics(family, family.statistics(family.as_block(rows), posteriors))
    if _accepts_missing_rows(family):
        return _check_statistics(family, family.statistics(_fill_with_nan(rows), posteriors))
    x, complete, partial = _partition_by_missing(rows)
    methods = (complete, family.statistics), (partial, family.partial_statistics)
    return sum_statistics(
        _check_statistics(family, compute(x[indices], posteriors[indices]))
        for indices, compute in methods
        if len(indices)
    )


def _accepts_missing_rows(family: Family) -> bool:
    """Whether the family's ordinary methods are also its partial ones, so that rows need not be partitioned."""
    cls = type(family)
    return cls.partial_log_densities is cls.log_densities and cls.partial_statistics is cls.statistics


def _fill_with_nan(rows: Array) -> Array:
    return np.where(np.ma.getmask(rows), np.nan, np.asarray(rows, float))


def _partition_by_missing(rows: Array) -> tuple[Array, Array, Array]:
    """Return `rows` with NaN for masked values, and the indices of the complete and the partly missing rows."""
    mask = np.ma.getmaskarray(rows)
    missing_counts = np.count_nonzero(mask, axis=1)
    x = _fill_with_nan(rows)
    return x, np.flatnonzero(missing_counts == 0), np.flatnonzero((missing_counts > 0) & (missing_counts < x.shape[1]))


def _check_densities(family: Family, densities: Array, n: int) -> Array:
    densities, shape = np.asarray(densities, float), (n, len(family))
    if densities.shape != shape:
        raise ValueError(f"{type(family).__name__}'s log densities must have shape {shape}, not {densities.shape}")
    return densities


def _check_statistics(family: Family, parts: Statistics) -> Statistics:
    shape = (len(family),)
    if not isinstance(parts, (tuple, list)) or any(getattr(part, "shape", ())[:1] != shape for part in parts):
        raise ValueError(
            f"{type(family).__name__}'s statistics must be a tuple of arrays with a row for each state, "
            f"not {parts!r:.80}"
        )
    return tuple(parts)
