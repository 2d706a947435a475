"""Extracts typed values from parsed JSON, with errors that name the key."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from kbest._support.arrays import Array

Document = dict[str, Any]

_NEGATIVE_INFINITY = "-inf"  # JSON has no infinite numbers.
_TYPE_NAMES = {list: "a list", dict: "an object", str: "a string", int: "an integer", bool: "a boolean"}


def serialize_numbers(values: Array) -> list[Any]:
    return np.where(np.isneginf(values), _NEGATIVE_INFINITY, values.astype(object)).tolist()


def check_keys(document: Document, allowed_keys: Iterable[str]) -> None:
    """Reject unknown keys, since ignoring a misspelt one would load a different model."""
    if unknown := sorted(document.keys() - allowed_keys):
        raise ValueError(f"unknown key {unknown[0]!r}")


def get_field(document: Document, key: str, expected_type: type, default: Any = None) -> Any:
    if key not in document and default is None:
        raise ValueError(f'"{key}" is missing')
    value = document.get(key, default)
    if type(value) is not expected_type:
        raise ValueError(f'"{key}" must be {_TYPE_NAMES[expected_type]}, not {value!r:.40}')
    return value


def check_list(values: Any, item_types: set[type], key: str, description: str, length: int | None = None) -> list[Any]:
    if type(values) is not list:
        raise ValueError(f'"{key}": expected a list of {description}, not {values!r:.40}')
    if not item_types.issuperset(map(type, values)):
        invalid = next(value for value in values if type(value) not in item_types)
        raise ValueError(f'"{key}": expected {description}, not {invalid!r:.40}')
    if length is not None and len(values) != length:
        raise ValueError(f'"{key}": expected {length} {description}, not {len(values)}')
    return values


def parse_numbers(values: Any, key: str, length: int | None = None) -> Array:
    if type(values) is list and _NEGATIVE_INFINITY in values:
        values = [-np.inf if value == _NEGATIVE_INFINITY else value for value in values]
    try:
        return np.array(check_list(values, {float, int}, key, "numbers", length), dtype=np.float64)
    except OverflowError:
        raise ValueError(f'"{key}": a number is too large for float64') from None


def check_rows(rows: Any, key: str, width: int) -> list[list[Any]]:
    for index, row in enumerate(check_list(rows, {list}, key, "lists")):
        if len(row) != width:
            raise ValueError(f'"{key}": entry {index} has {len(row)} values, not {width}')
    return rows


def parse_matrix(rows: Any, key: str, width: int) -> Array:
    return parse_numbers(list(chain.from_iterable(check_rows(rows, key, width))), key).reshape(len(rows), width)


def parse_array(values: list[Any], key: str) -> Array:
    """Convert nested lists of any depth to an array."""
    shape = [len(values)]
    while values and type(values[0]) is list:
        shape.append(len(values[0]))
        values = list(chain.from_iterable(check_rows(values, key, shape[-1])))
    return parse_numbers(values, key).reshape(shape)


def parse_indices(values: Any, key: str, stop: int, length: int | None = None) -> Array:
    values = check_list(values, {int}, key, "integers", length)
    for extreme in (min(values), max(values)) if values else ():
        if not 0 <= extreme < stop:
            raise ValueError(f'"{key}": the index {extreme} is not from 0 to {stop - 1}')
    return np.array(values, dtype=np.intp)


def parse_mask(values: Any, key: str, state_count: int) -> Array:
    return np.bincount(parse_indices(values, key, state_count), minlength=state_count) > 0
