"""Reads pandas, polars and Arrow objects through their attributes, so that none of these libraries is imported."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from kbest._support.arrays import Array, is_array


def get_column_names(x: Any) -> tuple[str, ...] | None:
    """Return the column labels of `x` as strings, or None if `x` is not a frame."""
    # The lookup is on the type because pandas exposes columns as instance attributes. Arrow's `columns` is the data.
    for attribute in "column_names", "columns":
        if hasattr(type(x), attribute) and is_array(x):
            return tuple(map(str, getattr(x, attribute)))
    return None


def is_series(x: Any) -> bool:
    """Return whether `x` is one column of a frame."""
    return (hasattr(x, "is_null") or hasattr(x, "isna")) and is_array(x) and get_column_names(x) is None


def get_column(table: Any, index: int) -> Any:
    """Return one column of a frame or a two-dimensional array."""
    if hasattr(type(table), "column_names"):
        return table.column(index)
    return (table.iloc if hasattr(type(table), "iloc") else table)[:, index]


def is_categorical(column: Any) -> bool:
    """Return whether `column` has a categorical dtype, or contains strings."""
    if str(getattr(column, "dtype", None) or column.type).lower().startswith(("categor", "enum", "dictionary")):
        return True
    values, is_missing = read_column(column)
    return values.dtype.kind in "OSU" and isinstance(values[is_missing.argmin()], str | bytes)


def read_column(column: Any) -> tuple[Array, Array]:
    """Return the values of a series or a vector, and whether each one is null, NaN or masked."""
    if hasattr(column, "dictionary_decode") or hasattr(getattr(column, "type", None), "index_type"):
        column = column.cast(column.type.value_type)  # Arrow converts a null dictionary index to an arbitrary value
    values = np.asarray(column)
    if hasattr(column, "isna"):
        return values, np.asarray(column.isna())
    is_missing = np.asarray(values != values)
    if values.dtype.kind == "O":
        is_missing = is_missing | np.equal(values, np.array(None))
    return values, is_missing | getattr(column, "mask", False)


def list_column(column: Any) -> list[Any]:
    """Return the items of a series as built-in objects, with None for null and NaN."""
    items = column.to_pylist() if hasattr(column, "to_pylist") else column
    return [None if is_missing else item for item, is_missing in zip(items, read_column(column)[1], strict=True)]


def get_group_keys(xs: Any) -> Sequence[str] | None:
    """Return the names of the key columns of a group-by object, or None if `xs` is not one."""
    if not type(xs).__name__.endswith("GroupBy"):
        return None
    keys = xs.by if hasattr(type(xs), "map_groups") and hasattr(xs, "by") else getattr(xs, "keys", ())
    keys = keys if isinstance(keys, list | tuple) else [keys]
    names = (name for key in keys for name in (key if isinstance(key, list | tuple) else [key]))
    return [str(name) for name in names if isinstance(name, str | int)]


def split_groups(groups: Any) -> list[Any]:
    """Return the frames of a group-by object: in pandas's own order, and otherwise in order of first appearance."""
    if hasattr(groups, "_table"):  # Arrow's groups are not iterable
        table, name = groups._table, "__row_index"
        indexed = table.append_column(name, [np.arange(len(table))]).group_by(groups.keys, use_threads=False)
        row_lists = indexed.aggregate([(name, "list")])[f"{name}_list"].to_pylist()
        return [table.take(rows) for rows in sorted(row_lists)]
    if getattr(groups, "maintain_order", None) is False:  # polars's default order is random
        groups = copy.copy(groups)
        groups.maintain_order = True
    return [frame for _, frame in groups]
