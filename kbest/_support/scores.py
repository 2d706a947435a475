"""Validates a Chain's arguments and inputs, and converts them to the engine's array formats."""

from typing import Any

import numpy as np

from kbest._support.arrays import (
    INPUT_NAME,
    Array,
    as_array,
    as_floats,
    check_scores,
    check_shape,
    make_read_only,
    raise_on_invalid,
)
from kbest._support.checks import check_length
from kbest._support.inputs import PaddedPair
from kbest._support.limits import MAX_COLUMNS, MAX_SCORE, ROW_MAXIMUM
from kbest._support.predicates import is_in_range
from kbest.errors import InvalidInputError


def as_columns(value: Any, silent: Array) -> Array:
    if isinstance(value, list | tuple) and len(value) == len(silent) and silent.any():
        value = [
            -1 if is_silent and column is None else column
            for column, is_silent in zip(value, silent.tolist(), strict=True)
        ]
    columns = as_array(value, "columns")
    check_shape(columns, "columns", (len(silent),))
    if columns.dtype.kind not in "iu":
        raise ValueError(f"columns must contain an integer column index for each state, not {columns.dtype}")
    if not is_in_range(columns, 0, MAX_COLUMNS):
        is_invalid = ((columns < 0) | (columns >= np.int64(MAX_COLUMNS))) & (columns != ROW_MAXIMUM) & ~silent
        raise_on_invalid(columns, is_invalid, "columns", f"but column indices must be from 0 to {MAX_COLUMNS - 1:,}")
    return make_read_only(columns.astype(np.int32))


def as_pair(silent: Array, columns: Array | None, shape: tuple[int, ...], x: tuple[Any, Any]) -> tuple[Array, Array]:
    """Return validated (scores, transitions) arrays. `shape` is the shape of one step's transitions."""
    scores, transitions = as_scores(silent, columns, x[0]), as_array(x[1], "transitions")
    steps = len(scores) - 1
    if isinstance(x, PaddedPair) and transitions.ndim > len(shape):
        transitions = transitions[:steps]
    if len(shape) == 1:
        return scores, check_scores(as_floats(transitions, "scores", shape, (steps, *shape)), "scores")
    return scores, check_transition_scores(transitions, len(silent), steps).astype(np.float64, order="C")


def check_transition_scores(transitions: Array, m: int, steps: int | str) -> Array:
    check_shape(transitions, "transitions", (m, m), (steps, m, m))
    if transitions.dtype.kind not in "fiu":
        raise ValueError(f"transitions must contain log scores, not {transitions.dtype}")
    return check_scores(transitions, "transitions")


def as_scores(silent: Array, columns: Array | None, x: Any) -> Array:
    """Return `x` as an aligned float32 or float64 array of shape (n, columns).

    Raises InvalidInputError if the shape or dtype is invalid, or if a used column has NaN or a score >= MAX_SCORE.
    """
    if isinstance(x, str | bytes):
        raise InvalidInputError("a Chain takes an (n, m) array of log scores, not text")
    scores = as_array(x, INPUT_NAME)
    if scores.ndim:
        check_length(len(scores))
    check_shape(scores, INPUT_NAME, ("n", len(silent) if columns is None else "columns"))
    used_columns = np.flatnonzero(~silent) if columns is None else columns[~silent]
    if used_columns.min() == ROW_MAXIMUM:
        used_columns = np.append(np.arange(max(scores.shape[1], 1)), used_columns)
    if used_columns.max() >= scores.shape[1]:
        raise InvalidInputError(
            f"the input has {scores.shape[1]} columns, but the model reads column {used_columns.max()}"
        )
    if scores.dtype.kind not in "fiu":
        raise InvalidInputError(f"the input must contain log scores, not {scores.dtype}")
    if not (scores.dtype in (np.float32, np.float64) and scores.flags.aligned):
        scores = scores.astype(np.float32 if scores.dtype == np.float16 else np.float64)
    if scores.max() < MAX_SCORE:
        return scores.view(scores.dtype.type)
    is_invalid = ~(scores < MAX_SCORE) & np.isin(range(scores.shape[1]), used_columns)
    if is_invalid.any():
        position, column = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
        value = "NaN" if np.isnan(scores[position, column]) else scores[position, column]
        raise InvalidInputError(
            f"the score of {'state' if columns is None else 'column'} {column}",
            int(position),
            f"is {value}, but log scores must be below {MAX_SCORE:g}, or -inf",
        )
    return scores.view(scores.dtype.type)
