"""Validation of scalar and sequence arguments."""

import math
import operator
from collections.abc import Iterable, KeysView, Mapping, Set
from typing import Any

from kbest._support.limits import MAX_LENGTH
from kbest.errors import InvalidInputError


def as_integer(value: Any, name: str, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    """Return a built-in int from an integer of any library. Booleans and floats raise TypeError."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r:.60}") from None
    if not minimum <= number <= maximum:
        expected = f"at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
        raise ValueError(f"{name} must be {expected}, not {number}")
    return number


def as_number(value: Any, name: str) -> float:
    """Return a built-in float from a number of any library. The caller validates its range."""
    if not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"{name} must be a number, not {value!r:.60}")
    return float(value)


def as_nonnegative_float(value: Any, name: str) -> float:
    if not 0 <= (number := as_number(value, name)) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return number


def check_ordered(items: Any, name: str) -> None:
    """Reject a set, whose iteration order is arbitrary, and a mapping, which yields only its keys."""
    if type(items) in (list, tuple):  # checks against abstract classes are slow
        return
    if isinstance(items, Set | Mapping) and not isinstance(items, KeysView):
        raise TypeError(f"{name} must be an ordered sequence, not a {type(items).__name__}: pass a list")
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise TypeError(f"{name} must be a sequence, not {items!r:.60}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_length(length: int) -> None:
    if not length:
        raise InvalidInputError("the input is empty")
    if length > MAX_LENGTH:
        raise InvalidInputError(f"an input has at most {MAX_LENGTH:,} positions, not {length:,}")
