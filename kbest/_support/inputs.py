"""Normalizes a batch: a list, a generator, a group-by object, a padded array or a concatenated array."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Real
from typing import Any, Protocol, SupportsBytes

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._support.arrays import Array, as_array, as_array_with_mask, is_array
from kbest._support.checks import check_choice
from kbest._support.frames import get_group_keys, split_groups
from kbest.errors import InvalidInputError, NoPathError

# One input sequence: text, tokens, an array, (scores, transitions), or the result of `prepare`.
type Input = ArrayLike | Iterable[Any] | SupportsBytes | PreparedInput
type InputBatch = Iterable[Input] | ArrayLike
type Lengths = Iterable[int] | ArrayLike

_MISSING = sentinel("_MISSING")


class PreparedInput(Protocol):
    """A validated input, as `Model.prepare` returns it."""

    length: int


def is_univariate(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is (n,) or (n, 1)."""
    return shape[1:] in ((), (1,))


class Inputs:
    """The inputs of a batch, without their padding. An input with an invalid length is replaced by its error.

    `is_single_input(shape)` returns whether a numeric array of that shape is a single input. An iterable that is
    neither a list nor an array is read lazily, once per iteration.
    """

    def __init__(
        self, xs: Any, lengths: Any = None, is_single_input: Callable[[tuple[int, ...]], bool] = lambda shape: False
    ) -> None:
        if isinstance(xs, str | bytes | bytearray) or (hasattr(xs, "__bytes__") and not is_array(xs)):
            raise TypeError("a batch must be a list of inputs, not a string: pass [x], or call the single-input method")
        if isinstance(xs, Mapping):
            raise TypeError("a batch must be a list of inputs, not a mapping: pass its values()")
        if type(xs) is not list and get_group_keys(xs) is not None:
            xs = split_groups(xs)
        if is_array(xs) or (isinstance(xs, list | tuple) and xs and isinstance(xs[0], Real)):
            array, missing = as_array_with_mask(xs, "the batch")
            xs = array if missing is None else np.ma.array(array, mask=missing)
        if (not isinstance(xs, Iterable) and not hasattr(xs, "__getitem__")) or getattr(xs, "ndim", None) == 0:
            raise TypeError(f"a batch must be a list of inputs, not {xs!r}")
        self.lengths = None if lengths is None else _as_lengths(lengths, xs)
        self.was_concatenated = (
            isinstance(xs, np.ndarray) and xs.dtype.kind in "fiub" and len(xs) > 0 and is_single_input(xs.shape)
        )
        if self.was_concatenated:
            xs, self.lengths = _split_concatenated(xs, self.lengths), None
        self.xs = xs
        self.is_indexable = isinstance(xs, list | tuple | np.ndarray)
        if self.is_indexable and self.lengths is not None and len(self.lengths) != len(xs):
            list(zip_with_inputs(range(len(xs)), self.lengths, "lengths"))

    def __iter__(self) -> Iterator[Any]:
        if self.lengths is None:
            return iter(self.xs)
        return itertools.starmap(_strip_padding, zip_with_inputs(self.xs, self.lengths.tolist(), "lengths"))

    def get_input(self, index: int) -> Any:
        """Return input `index` of a list or an array."""
        return self.xs[index] if self.lengths is None else _strip_padding(self.xs[index], self.lengths[index])


def check_on_error(on_error: str) -> None:
    check_choice("on_error", on_error, ("raise", "return"))


def add_input_index(error: Exception, index: int) -> Exception:
    """Return a copy of `error` that names input `index` of a batch."""
    if isinstance(error, NoPathError | InvalidInputError):
        return copy.replace(error, index=index)
    if isinstance(error, TypeError):
        return TypeError(f"input {index}: {error}")
    return InvalidInputError(str(error), index=index)


def zip_with_inputs(xs: Iterable[Any], values: Iterable[Any] | None, name: str) -> Iterator[tuple[Any, Any]]:
    """Yield each input with its item of `values`, the per-input argument `name`, or with None if that is None."""
    if isinstance(values, Mapping | str | set | frozenset) or not (
        values is None or isinstance(values, Iterable) or hasattr(values, "__getitem__")
    ):
        raise TypeError(f"a batch takes a list of {name}, with one item, or None, for each input")
    remaining = iter(itertools.repeat(None) if values is None else values)
    count = 0
    for count, x in enumerate(xs, 1):
        if (value := next(remaining, _MISSING)) is _MISSING:
            raise ValueError(f"there are more inputs than {name}: input {count - 1} has none")
        yield x, value
    if not isinstance(remaining, itertools.repeat) and next(remaining, _MISSING) is not _MISSING:
        raise ValueError(f"there are more {name} than the {count} inputs")


def _as_lengths(lengths: Any, xs: Any) -> Array:
    """Return `lengths` as an integer array, or as an object array if a value overflows int64."""
    if isinstance(lengths, Iterator):
        lengths = list(itertools.islice(lengths, len(xs) + 1 if isinstance(xs, Sized) else None))
    array = as_array(lengths, "lengths")
    if array.ndim != 1:
        advice = ". For a mask of the positions before the padding, pass mask.sum(axis=1)" if array.ndim == 2 else ""
        raise ValueError(f"lengths must have one number for each input, not shape {array.shape}{advice}")
    if array.dtype.kind not in "iu" and not all(type(length) is int for length in array.tolist()):
        raise TypeError(f"lengths must be integers, not {array.dtype}")
    return array


def _split_concatenated(concatenated: Array, lengths: Array | None) -> list[Array]:
    if lengths is None:
        raise ValueError(
            f"an array of shape {concatenated.shape} is one input, but a batch is required: pass [x], "
            "or give lengths= if it concatenates several inputs"
        )
    sizes = lengths.tolist()
    if min(sizes, default=0) < 0 or sum(sizes) != len(concatenated):
        raise ValueError(
            f"an array of shape {concatenated.shape} concatenates its inputs, "
            f"so lengths must add up to {len(concatenated)}, with none negative; they add up to {sum(sizes)}"
        )
    return [concatenated[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _strip_padding(x: Any, length: int) -> Any:
    """Return the first `length` positions of `x`, or an exception if `length` is invalid."""
    if is_pair(x):
        scores, transitions = _strip_padding(x[0], length), x[1]
        return scores if isinstance(scores, Exception) else PaddedPair((scores, transitions))
    if not hasattr(x, "__len__"):
        return TypeError(f"with lengths, an input must be a sequence, not {type(x).__name__}")
    if not 0 <= operator.index(length) <= len(x):
        return InvalidInputError(f"its length is given as {length}, but it has {len(x)} positions")
    return x[:length]


def get_input_length(x: Any) -> int:
    """Return the number of positions of an unvalidated input, or 0 if it has no length."""
    try:
        return len(x[0] if type(x) is tuple and is_pair(x) else x)
    except TypeError:
        return 0


class PaddedPair(tuple[Any, Any]):
    """(scores, transitions), where the transitions may be padded beyond the last step."""


def is_pair(x: Any) -> bool:
    """Return whether `x` is (scores, transitions), as opposed to two rows of scores."""
    if not isinstance(x, tuple) or len(x) != 2 or isinstance(x[0], str | bytes):
        return False
    return hasattr(x[0], "__len__") and len(x[0]) > 0 and hasattr(x[0][0], "__len__") and (
        getattr(x[0], "ndim", 2) == 2
    )  # fmt: skip
