"""Validates a table of segments, and computes their posterior statistics."""

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine.forward_backward.segment_probabilities import compute_segment_probabilities
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, as_array
from kbest._support.checks import as_number
from kbest.definitions.labels import LabelEncoder
lazy from kbest._engine.forward_backward.segment_summaries import compute_segment_summaries

_SUMMARY_KEYS = ("probability", "overlap_probability", "start_low", "start_high", "stop_low", "stop_high")


def compute_probabilities(trellis: Trellis, encoder: LabelEncoder, rows: ArrayLike) -> Array:
    """Return the result of `Paths.segment_probabilities`."""
    table = _as_segment_table(rows, len(encoder.label_names), trellis.length)
    return compute_segment_probabilities(trellis, table, encoder.segment_starts) if len(table) else np.zeros(0)


def summarize_segments(trellis: Trellis, encoder: LabelEncoder, rows: ArrayLike, level: float) -> dict[str, Array]:
    """Return the result of `Paths.summarize_segments`."""
    if not 0 < as_number(level, "level") < 1:
        raise ValueError(f"level must be above 0 and below 1, not {level}")
    table = _as_segment_table(rows, len(encoder.label_names), trellis.length)
    summaries = compute_segment_summaries(trellis, table, encoder.segment_starts, float(level))
    # NumPy would convert a mixture of integers and strings to strings.
    label_names = np.array(encoder.label_names, None if len(set(map(type, encoder.label_names))) == 1 else object)
    columns = {"label": label_names[table[:, 0]], "start": table[:, 1].copy(), "stop": table[:, 2].copy()}
    return columns | {key: summaries[key].copy() for key in _SUMMARY_KEYS}


def _as_segment_table(rows: ArrayLike, label_count: int, length: int) -> Array:
    """Return validated int64 rows of (label index, start, stop)."""
    table = as_array(rows, "rows")
    if not table.size:
        return np.zeros((0, 3), np.int64)
    if table.ndim != 2 or table.shape[1] != 3 or table.dtype.kind not in "iu":
        raise ValueError(
            f"rows must be integers of shape (r, 3): an index in label_names, a start and a stop, "
            f"not {table.dtype} of shape {table.shape}"
        )
    label, start, stop = table.T
    is_invalid = (label < 0) | (label >= label_count) | (start < 0) | (start >= stop) | (stop > length)
    if is_invalid.any():
        raise ValueError(
            f"rows[{is_invalid.argmax()}] is {table[is_invalid.argmax()].tolist()}, but a segment needs "
            f"0 <= label < {label_count} and 0 <= start < stop <= {length}"
        )
    return table.astype(np.int64)
