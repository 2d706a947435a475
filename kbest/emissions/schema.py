"""The columns of a model's input: their names, which of them the family reads, and how a frame becomes an array."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from kbest._support.arrays import INPUT_NAME, Array, as_array_with_mask, as_list
from kbest._support.frames import get_column, get_column_names, get_group_keys, is_series, read_column
from kbest.definitions.alphabet import Alphabet
from kbest.emissions.family import Family
from kbest.emissions.observations import ColumnError, read_values
from kbest.errors import InvalidInputError

type ColumnKeys = Iterable[str | int]  # names or indices


@dataclass(frozen=True)
class InputSchema:
    """The columns of a model's input. Every index refers to an input array, whose columns are in `names` order.

    Reading has two steps. `convert_input` is idempotent and keeps all columns, so training can cache its result.
    `read_rows` then selects the family's columns and validates them.
    """

    names: tuple[str, ...] | None = None
    emission_indices: tuple[int, ...] | None = None  # None if the family reads all columns, in order
    covariate_indices: tuple[int, ...] = ()  # of the transitions and of the family, in ascending order
    alphabets: Mapping[int, Alphabet | None] = field(default_factory=dict)  # of the symbol columns
    column_count: int = 1  # without `names` and with `emission_indices`, an input may have more

    def convert_input(self, x: Any) -> Any:
        """Return a frame or a series as an array in which null and NaN are masked, and symbols are codes."""
        if type(x) is np.ndarray and x.dtype.kind in "fiub":
            return x
        if (frame_names := get_column_names(x)) is not None:
            return self._convert_table(x, self.match_columns(frame_names))
        if get_group_keys(x) is not None:
            raise InvalidInputError("a groupby is a batch of inputs: use a batch method, such as decode_batch")
        if is_series(x):
            return _mask_missing(*self._convert_column(x, 0))
        if self.alphabets and self.column_count > 1 and isinstance(x, np.ndarray) and x.dtype.kind in "OSU":
            self._check_width(x.shape)
            return self._convert_table(x, range(x.shape[1]))
        return x

    def convert_batch(self, xs: Any) -> Any:
        """Convert a frame or a numeric series that concatenates several inputs. Any other batch is unchanged."""
        if get_column_names(xs) is None and not (is_series(xs) and np.asarray(xs).dtype.kind in "fiub"):
            return xs
        return self.convert_input(xs)

    def to_array(self, x: Any) -> Array:
        """Return the input `x` as an array with all of its columns."""
        array, is_missing = as_array_with_mask(self.convert_input(x), INPUT_NAME)
        return array if is_missing is None else np.ma.array(array, mask=is_missing)

    def read_rows(self, family: Family, x: Any, previous_row: Array | None = None) -> Array:
        """Return `family.read` of the family's columns of `x`. An error names the column as the caller does."""
        if self.emission_indices is None:
            x = self.convert_input(x)
        else:
            x = self.select_columns(x, self.emission_indices)
            x = _cast_codes(x) if self.alphabets and x.shape[1] == 1 else x
        try:
            return family.read(x) if previous_row is None else family.read(x, previous_row)
        except ColumnError as error:
            raise self._name_column(error, self.emission_indices) from None

    def read_covariates(self, x: Any, indices: Sequence[int]) -> Array:
        """Return the columns `indices` of the input `x` as float64 values, none of which may be missing."""
        try:
            return np.asarray(read_values(self.select_columns(x, indices), len(indices), "covariate"), float)
        except ColumnError as error:
            raise self._name_column(error, indices) from None

    def expand_covariates(self, covariates: Any, row_count: int) -> Array:
        """Return a validated input array that holds `covariates`, and zeros in the other columns.

        `covariates` is a frame, an array with the columns `covariate_indices`, or None if there are none.
        """
        indices, x = list(self.covariate_indices), np.zeros((row_count, self.column_count))
        keys = [self.get_column_key(index) for index in indices]
        if (covariates is None) != (not indices):
            cause = f"is required for the columns {keys}" if indices else "must be omitted: the model has none"
            raise ValueError(f"covariates {cause}")
        if indices:
            schema = InputSchema(self.names and tuple(map(str, keys)), column_count=len(indices))
            values = schema.to_array(covariates)
            if values.shape != (row_count, len(indices)) and (values.shape, len(indices)) != ((row_count,), 1):
                raise ValueError(f"covariates must have shape {(row_count, len(indices))}, not {values.shape}")
            x[:, indices] = schema.read_covariates(values.reshape(row_count, -1), range(len(indices)))
        return x

    def get_column_key(self, index: int) -> str | int:
        """Return the name of a column, or its index if the columns have no names."""
        return index if self.names is None else self.names[index]

    def select_columns(self, x: Any, indices: Sequence[int]) -> Array:
        """Return the columns `indices` of the input `x`, without validating their values."""
        array = self.to_array(x)
        if array.ndim == self.column_count == 1:
            array = array[:, None]
        self._check_width(array.shape)
        return array[:, list(indices)]

    def _check_width(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or shape[1] < self.column_count or (self.names and shape[1] > self.column_count):
            columns = self.names or f"0 to {self.column_count - 1}"
            raise InvalidInputError(
                f"one input must have shape (n, {self.column_count}), for the columns {columns!s:.200}, not {shape}"
            )

    def _name_column(self, error: ColumnError, indices: Sequence[int] | None) -> InvalidInputError:
        if self.names is None and self.emission_indices is None and self.column_count == 1:
            return error.to_input_error(None)
        return error.to_input_error(self.get_column_key(error.column if indices is None else indices[error.column]))

    def match_columns(self, frame_names: tuple[str, ...]) -> Sequence[int]:
        """Return the index in a frame of each of the model's columns."""
        if self.names is None or frame_names == self.names:
            return range(len(frame_names))
        indices: dict[str, list[int]] = {name: [] for name in self.names}
        for index, name in enumerate(frame_names):
            indices.get(name, []).append(index)
        for name, matches in indices.items():
            if len(matches) != 1:
                if frame_names == tuple(map(str, range(len(self.names)))):  # pandas's labels for an unnamed array
                    return range(len(frame_names))
                raise InvalidInputError(
                    f"the frame has {len(matches) or 'no'} columns named {name!r}, but the model's column_names are "
                    f"{self.names!r:.200}: rename the columns {frame_names!r:.200}, or pass an array in that order"
                )
        return [index for (index,) in indices.values()]

    def _convert_table(self, table: Any, order: Sequence[int]) -> Array:
        if not order:
            raise InvalidInputError("the frame has no columns")
        unread = np.zeros(len(table), np.uint8), np.zeros(len(table), bool)
        columns = [
            self._convert_column(get_column(table, source), index, table) if self._is_read(index) else unread
            for index, source in enumerate(order)
        ]
        return _mask_missing(*(np.stack(parts, axis=1) for parts in zip(*columns, strict=True)))

    def _is_read(self, index: int) -> bool:
        return self.emission_indices is None or index in self._read_indices

    @functools.cached_property
    def _read_indices(self) -> frozenset[int]:
        return frozenset([*(self.emission_indices or ()), *self.covariate_indices])

    def _convert_column(self, column: Any, index: int, table: Any = None) -> tuple[Array, Array]:
        """Return a column's numbers or codes, and whether each one is missing."""
        values, is_missing = read_column(column)
        if values.dtype.kind in "fiub":
            return _cast_codes(np.where(is_missing, 0, values)) if index in self.alphabets else values, is_missing
        key = (self.names or get_column_names(table) or range(index + 1))[index]
        # A symbol model also accepts a frame whose rows are inputs, so one alphabet may serve all columns.
        alphabet = self.alphabets.get(index if self.column_count > 1 else 0)
        if values.dtype.kind not in "OSU":
            raise InvalidInputError(f"column {key!r} has dtype {values.dtype}, but it must contain numbers or symbols")
        if alphabet and len(values) and (is_missing.all() or isinstance(values[is_missing.argmin()], str | bytes)):
            try:
                return alphabet.encode(np.where(is_missing, alphabet.symbols[0], values)), is_missing
            except InvalidInputError as error:
                subject, position, predicate, _ = error.args
                raise InvalidInputError(f"{subject} in column {key!r}", position, predicate) from None
        items = np.where(is_missing, 0, values.astype(object)).tolist()
        for position, item in enumerate(items):
            if not isinstance(item, Real) and not hasattr(item, "as_integer_ratio"):  # as a Decimal has
                cure = 'encode it as numbers, give it the family "table" if it is emitted, or omit it from column_names'
                raise InvalidInputError(f"the value in column {key!r}", position, f"is {item!r:.40}: {cure}")
        numbers = np.array(items, float)
        return _cast_codes(numbers) if index in self.alphabets else numbers, is_missing


def create_schema(
    family: Family,
    column_names: Iterable[str] | None,
    emission_columns: ColumnKeys | None,
    transition_covariates: Sequence[str | int] = (),
) -> InputSchema:
    """Validate a model's column arguments.

    By default the family reads its own `column_keys`, or else every column that is not in `transition_covariates`.
    """
    width = family.n_tracks
    keys = family.column_keys if emission_columns is None else as_column_keys(emission_columns, "emission_columns")
    is_plain = keys is None and column_names is None and not (transition_covariates or family.n_covariates)
    if is_plain and not family.get_symbol_columns():
        return _get_plain_schema(width)
    names = None if column_names is None else as_column_names(column_names)
    if names is None and keys and all(isinstance(key, str) for key in [*keys, *transition_covariates]):
        names = tuple(dict.fromkeys(map(str, [*keys, *transition_covariates])))
    covariates = find_column_indices(transition_covariates, names, "transition_covariates")
    if keys is None:
        count = width + len(covariates) if names is None else len(names)
        indices = tuple(index for index in range(count) if index not in covariates)
        if names is not None and len(indices) != width:
            raise ValueError(f"column_names must have {width} names for the emissions, not {names!r:.80}")
        indices = indices[:width]
    elif len(indices := find_column_indices(keys, names, "emission_columns")) != width:
        raise ValueError(f"emission_columns must have {width} columns, as the family has, not {keys!r:.80}")
    count = 1 + max(indices + covariates) if names is None else len(names)
    response_count = width - family.n_covariates
    if shared := set(covariates) & set(indices[:response_count]):
        key = names[min(shared)] if names else min(shared)
        raise ValueError(f"column {key!r} is both emitted and in transition_covariates: pass a lagged copy of it")
    # Without names, an explicit selection also allows an array to have further columns.
    is_selection = indices != tuple(range(count)) or covariates or (names is None and emission_columns is not None)
    return InputSchema(
        names,
        indices if is_selection else None,
        tuple(sorted({*covariates, *indices[response_count:]})),
        {indices[column]: alphabet for column, alphabet in family.get_symbol_columns().items()},
        count,
    )


@functools.lru_cache
def _get_plain_schema(column_count: int) -> InputSchema:
    """Return the schema of unnamed numeric columns that are all emitted. Sharing it speeds up building small models."""
    return InputSchema(column_count=column_count)


def as_column_names(value: Iterable[str]) -> tuple[str, ...]:
    """Validate the argument `column_names`."""
    names = as_list(value, "column_names")
    if isinstance(value, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"column_names must be a list of strings, not {value!r:.80}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"column_names must be distinct names, one per input column, not {names!r:.80}")
    return tuple(map(str, names))


def as_column_keys(value: ColumnKeys, parameter: str) -> tuple[str | int, ...]:
    """Validate an argument that lists columns by name or by index."""
    keys = as_list(value, parameter) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if keys is None or not all(isinstance(key, str | Integral) and not isinstance(key, bool) for key in keys):
        raise TypeError(f"{parameter} must be a list of column names or indices, not {value!r:.80}")
    return tuple(str(key) if isinstance(key, str) else int(key) for key in keys)


def find_column_indices(keys: Sequence[str | int], names: Sequence[str] | None, parameter: str) -> tuple[int, ...]:
    """Return the indices of the columns `keys` among `names`, which is None for an array."""
    indices = []
    for key in keys:
        if isinstance(key, str) and key not in (names or ()):
            columns = f"the columns are {names!r:.200}" if names else "the input has no column names: use an index"
            raise InvalidInputError(f"{parameter} names the unknown column {key!r}, but {columns}")
        index = (names or ()).index(key) if isinstance(key, str) else key
        if index < 0 or (names is not None and index >= len(names)):
            raise InvalidInputError(f"{parameter} has the index {index}, but the input has no such column")
        if index in indices:
            raise ValueError(f"{parameter} lists the column {key!r} twice")
        indices.append(index)
    return tuple(indices)


def _mask_missing(values: Array, is_missing: Array) -> Array:
    return np.ma.array(values, mask=is_missing) if is_missing.any() else values


def _cast_codes(values: Array) -> Array:
    """Return symbol codes as integers, since a null or a numeric column beside them makes them floats."""
    if values.dtype.kind not in "fb":
        return values
    with np.errstate(invalid="ignore"):
        codes = values.astype(np.int64)
    return values if np.any(codes != values) else codes
