"""Validates numeric inputs, and reports the position of the first value that a family cannot emit."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from kbest._support.arrays import Array, as_array_with_mask
from kbest._support.checks import check_length
from kbest._support.predicates import is_in_range
from kbest.emissions._kernels import kernels
from kbest.errors import InvalidInputError

Values = Literal["real", "counts", "binary", "positive", "nonnegative", "angles", "covariate"]
type Support = Values | int  # an integer is the number of symbol codes

MAX_VALUE = 1e100  # so that squares, and sums of them, are finite
MAX_COUNT = 2**53

_CHECK_BLOCK_SIZE = 1 << 16
_MAX_ANGLE = math.tau + 0.01  # allows for rounding
_BOUNDS = {
    "real": (-MAX_VALUE, MAX_VALUE, f"values must be finite, and at most {MAX_VALUE:g} in magnitude"),
    "covariate": (-MAX_VALUE, MAX_VALUE, f"covariates must be finite, and at most {MAX_VALUE:g} in magnitude"),
    "counts": (0, MAX_COUNT, "counts must be integers from 0 to 2^53"),
    "binary": (0, 1, "values must be 0 or 1"),
    "positive": (math.ulp(0), MAX_VALUE, f"without a point mass at 0, values must be above 0, up to {MAX_VALUE:g}"),
    "nonnegative": (0, MAX_VALUE, f"values must be from 0 to {MAX_VALUE:g}"),
    "angles": (-_MAX_ANGLE, _MAX_ANGLE, "angles must be in radians, from -2 pi to 2 pi"),
}


class ColumnError(InvalidInputError):
    """An invalid value in one of a family's columns. The model's schema reports the column's name instead."""

    column = 0

    def to_input_error(self, key: str | int | None) -> InvalidInputError:
        _, position, predicate, _ = self.args
        return InvalidInputError("the value" if key is None else f"the value in column {key!r}", position, predicate)


def create_column_error(column: int, position: int, predicate: str) -> ColumnError:
    error = ColumnError(f"the value in column {column}", position, predicate)
    error.column = column
    return error


def read_values(x: Any, feature_count: int | None, values: Values | Sequence[Support]) -> Array:
    """Return `x` with shape (n, d), as a view if possible. It is a masked array only if values are missing.

    `values` is the support of all columns, or of each one.
    """
    if isinstance(x, (str, bytes, bytearray)):
        raise InvalidInputError("this HMM emits numbers, so its input must be a numeric array, not text")
    rows, missing = as_array_with_mask(x, "the input")
    if rows.dtype.kind not in "fiub":
        raise InvalidInputError(f"the input must contain real numbers, not {rows.dtype}")
    if rows.ndim:
        check_length(len(rows))
    width = rows.shape[1] if rows.ndim == 2 else 1
    if rows.ndim not in (1, 2) or not width or width != (feature_count or width):
        expected = f"{'(n,) or ' if feature_count in (None, 1) else ''}(n, {feature_count or 'features'})"
        raise InvalidInputError(f"one input must have shape {expected}, not {rows.shape}; pass a batch as a list")
    rows = rows if rows.ndim == 2 else rows.reshape(len(rows), 1)
    mask = None if missing is None else missing.reshape(rows.shape)
    supports = [values] if isinstance(values, str) else values
    if rows.size <= _CHECK_BLOCK_SIZE and supports.count(supports[0]) == len(supports):
        _check_block(rows, mask, supports[0], 0, 0)
    else:
        runs, step = _group_columns(supports), max(_CHECK_BLOCK_SIZE // width, 1)
        for start, (columns, support) in itertools.product(range(0, len(rows), step), runs):
            block = slice(start, start + step), columns
            _check_block(rows[block], None if mask is None else mask[block], support, start, columns.start)
    return rows if mask is None else np.ma.array(rows, mask=mask)


def _group_columns(supports: Sequence[Support]) -> list[tuple[slice, Support]]:
    """Return the runs of columns that have the same support."""
    starts = [column for column, support in enumerate(supports) if not column or support != supports[column - 1]]
    return [(slice(start, stop), supports[start]) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def _check_block(block: Array, mask: Array | None, values: Support, first_row: int, first_column: int) -> None:
    bounds = _BOUNDS[values] if isinstance(values, str) else (0, values - 1, f"codes must be from 0 to {values - 1}")
    low, high, requirement = bounds
    is_integer = isinstance(values, int) or values in ("counts", "binary")
    if mask is not None:
        block = np.where(mask, np.nan if values == "covariate" else min(1, high), block)
    if block.dtype.kind != "f":
        if is_in_range(block, low, math.nextafter(high, math.inf)):
            return
    elif block.itemsize <= 8 and kernels.are_valid_values(block, low, high, is_integer):
        return
    block = block.astype(np.promote_types(block.dtype, float))
    is_valid = (block >= low) & (block <= high) & ((not is_integer) | (np.rint(block) == block))
    if is_valid.all():  # extended precision
        return
    row, column = np.unravel_index(is_valid.argmin(), is_valid.shape)
    if not np.isnan(value := block[row, column]):
        predicate = f"is {value:.16g}, but {requirement}"
    elif values == "covariate":
        predicate = "is missing, but a covariate is required in every row: fill it in"
    else:
        predicate = "is NaN: to mark it as missing, pass numpy.ma.masked_invalid(x) or a frame"
    raise create_column_error(first_column + int(column), first_row + int(row), predicate)
