"""Resolves the column arguments of `from_data` against the first input."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kbest._support.arrays import INPUT_NAME, as_array_with_mask
from kbest._support.frames import get_column, get_column_names, get_group_keys, is_categorical, is_series, read_column
from kbest._support.inputs import Inputs, add_input_index, is_univariate
from kbest.definitions.alphabet import Alphabet
from kbest.emissions.schema import InputSchema, as_column_keys, as_column_names, find_column_indices
from kbest.errors import InvalidInputError

_MIN_IDENTIFIER_COUNT = 30  # of distinct strings, if they are also most of the column


@dataclass
class InputColumns:
    """The columns of the model that `from_data` creates. Every index refers to the model's input array."""

    parts: Iterable[Any]  # the inputs, or the one frame that concatenates them
    names: tuple[str, ...] | None
    indices: dict[str, tuple[int, ...]]  # of each column argument, and of "emitted"
    count: int

    @classmethod
    def from_batch(
        cls, xs: Any, lengths: Any, column_names: Any, arguments: Mapping[str, Any], is_symbolic: bool
    ) -> Self:
        """`arguments` lists columns by parameter name. Those of "family", or else all of the others, are emitted."""
        is_concatenated = get_column_names(xs) is not None or (is_series(xs) and lengths is not None)
        # A numeric array of two dimensions could be one input with several features, so it is not a batch.
        is_single_input = is_univariate if is_symbolic else lambda shape: len(shape) <= 2
        parts = [xs] if is_concatenated else Inputs(xs, lengths, is_single_input)
        first = next(iter(parts), None)
        names = get_column_names(first) if column_names is None else as_column_names(column_names)
        keys = {name: as_column_keys(value, name) for name, value in arguments.items() if value is not None}
        if is_symbolic and is_concatenated and lengths is None and column_names is None and not keys:
            names = None  # each row of the frame is an input
        if names:  # pandas allows integer labels
            keys = {name: tuple(str(key) if str(key) in names else key for key in keys[name]) for name in keys}
        indices = {name: find_column_indices(keys[name], names, name) for name in keys}
        listed = {index for group in indices.values() for index in group}
        count = len(names) if names else _count_columns(first) if keys else 0
        if max(listed, default=-1) >= count:
            raise InvalidInputError(f"the input has {count} columns, so it has no column {max(listed)}")
        group_keys = (get_group_keys(xs) or ()) if column_names is None else ()
        others = (index for index in range(count) if index not in listed and not (names and names[index] in group_keys))
        indices["emitted"] = indices.get("family") or tuple(others)
        if count and not indices["emitted"]:
            raise ValueError("every column is a covariate or a group key, so the model has nothing to emit")
        if names and column_names is None:  # the model does not require a frame's unused columns
            used = sorted(listed.union(indices["emitted"]))
            names, count = tuple(names[index] for index in used), len(used)
            indices = {name: tuple(map(used.index, group)) for name, group in indices.items()}
        return cls(parts, names, indices, count)

    def get_keys(self, indices: Sequence[int]) -> list[str | int]:
        return [self.names[index] if self.names else index for index in indices]

    def select_columns(self, indices: Sequence[int], x: Any) -> Any:
        """Return the numeric columns `indices` of the input `x`. One of several columns has shape (n,)."""
        if not self.count or tuple(indices) == tuple(range(self.count)):
            return InputSchema(self.names).convert_input(x)
        columns = InputSchema(self.names, tuple(indices), column_count=self.count).select_columns(x, indices)
        return columns[:, 0] if len(indices) == 1 else columns

    def is_categorical(self, index: int) -> bool:
        """Whether a column of the first input is categorical or contains strings, other than dates or identifiers."""
        column = self._get_column(next(iter(self.parts), None), index)
        if column is None or not len(column) or not is_categorical(column):
            return False
        values, is_missing = read_column(column)
        return len(set(values[~is_missing].tolist())) <= max(len(values) // 2, _MIN_IDENTIFIER_COUNT)

    def infer_alphabet(self, index: int) -> Alphabet | None:
        """Return the declared categories of a column and then its other strings, sorted, or None if it has none."""
        declared: dict[str, None] = {}
        observed: set[str] = set()
        for x in self.parts:
            if (column := self._get_column(x, index)) is None:
                return None
            values, is_missing = read_column(column)
            categories: Any = getattr(getattr(column, "dtype", None), "categories", None)
            if hasattr(categories, "to_numpy"):
                declared |= {item: None for item in categories if isinstance(item, str)}
            if values.dtype.kind in "OU":
                observed.update(item for item in set(values[~is_missing].tolist()) if isinstance(item, str))
        symbols = [*declared, *sorted(observed - declared.keys())]
        return Alphabet(symbols) if symbols else None

    def _get_column(self, x: Any, index: int) -> Any:
        if (frame_names := get_column_names(x)) is not None:
            return get_column(x, InputSchema(self.names).match_columns(frame_names)[index])
        if isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "OU":
            return x[:, index]
        return x if is_series(x) else None


def _count_columns(x: Any) -> int:
    try:
        shape = as_array_with_mask(x, INPUT_NAME)[0].shape if not isinstance(x, np.ndarray) else x.shape
    except (ValueError, TypeError) as error:
        raise add_input_index(error, 0) from None
    return shape[1] if len(shape) > 1 else 1
