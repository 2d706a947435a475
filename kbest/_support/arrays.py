"""Converts arguments to validated arrays. Errors give the index of the invalid element."""

import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from kbest._support.checks import check_ordered
from kbest._support.limits import MAX_SCORE
from kbest._support.predicates import has_shape, is_in_range
from kbest.errors import InvalidInputError

Array = np.ndarray[Any, np.dtype[Any]]
Floats = np.ndarray[Any, np.dtype[np.float64]]

_FLOAT64 = np.dtype(np.float64)

INPUT_NAME = "the input"  # as the `name` of an array, makes its errors InvalidInputError with a position


def as_array(value: Any, name: str) -> Array:
    """Return an array of any library as a NumPy array, without a copy if possible. Masked entries raise ValueError."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    array, missing = as_array_with_mask(value, name)
    if missing is not None:
        raise _create_element_error(
            name,
            np.argwhere(missing)[0],
            "is masked, but only an observation can be missing: "
            "use filled(-np.inf) for log scores, or filled(0) for probabilities",
        )
    return array


def as_array_with_mask(value: Any, name: str) -> tuple[Array, Array | None]:
    """Like `as_array`, for observations. Also return the `numpy.ma` mask, or None if no entry is masked."""
    if type(value) is np.ndarray and value.dtype.kind != "O":
        return value, None
    if hasattr(value, "tocoo"):
        raise TypeError(
            f"{name} is a sparse matrix, whose implicit entries are ambiguous: if they are 0, pass toarray()"
        )
    try:
        if is_masked(value):
            masked = _stack_masked(value) if isinstance(value, list | tuple) else value
            return np.asarray(masked.data), np.ma.getmaskarray(masked) if np.ma.is_masked(masked) else None
        if isinstance(value, list | tuple) and value and _is_tensor(value[0]):
            value = [_from_tensor(item) if _is_tensor(item) else item for item in value]
        if _is_tensor(value):
            array = _from_tensor(value)
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
    except ValueError as error:
        error_type = InvalidInputError if name == INPUT_NAME else ValueError
        raise error_type(f"{name} is not a rectangular array: {error}") from None
    if array.dtype == object and array.size and isinstance(array.flat[0], Real):  # as from pandas's nullable types
        is_invalid = np.array([not isinstance(item, Real) for item in array.flat]).reshape(array.shape)
        raise_on_invalid(
            array, is_invalid, name, "which is not a number: replace it, or mask a missing observation with numpy.ma"
        )
        array = np.array(array.tolist())
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # as from JAX
        array = array.astype(np.float32)
    return array, None


def is_array(value: Any) -> bool:
    return (hasattr(value, "__array__") or hasattr(value, "__dlpack__")) and not isinstance(value, str | bytes)


def is_masked(value: Any) -> bool:
    """Return whether `value` is a masked array, or a list that contains one."""
    if "numpy.ma" not in sys.modules:
        return False
    types = set(map(type, value)) if isinstance(value, list | tuple) else [type(value)]
    return any(issubclass(item_type, np.ma.MaskedArray) for item_type in types)


def _stack_masked(items: Any) -> Any:
    values = [0 if item is np.ma.masked else np.ma.getdata(item) for item in items]
    return np.ma.array(values, mask=[np.ma.getmaskarray(item) for item in items])


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "numpy")


def _from_tensor(tensor: Any) -> Array:
    widened = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    return widened.numpy(force=True)


def as_list(value: Any, name: str) -> list[Any]:
    """Return labels or names as built-in objects. A masked item becomes None."""
    if not is_array(value):
        check_ordered(value, name)
        return list(value)
    return (value if is_masked(value) else as_array(value, name)).tolist()


def check_frame_order(arguments: dict[str, Any], orders: Iterable[Sequence[Any]]) -> None:
    """Reject a frame whose axis labels permute one of `orders` or another frame's, since frames are read by index."""
    axes = [(name, axis.tolist()) for name, value in arguments.items() for axis in getattr(value, "axes", ())]
    seen_orders = list(map(list, orders)) if axes else []
    for name, names in axes:
        if names not in seen_orders and names != list(range(len(names))):
            for order in seen_orders:
                if len(order) == len(names) and set(order) == set(names):
                    raise ValueError(
                        f"{name} is read positionally, but its axis labels are {names!r:.80}, and the expected order "
                        f"is {order!r:.80}: reindex it"
                    )
            seen_orders.append(names)


def as_weights(weights: Any, count: int) -> Array:
    """Return a weight for each of `count` inputs, 1 by default."""
    if weights is None:
        return np.ones(count)
    weights = as_floats(list(weights) if isinstance(weights, Iterator) else weights, "weights", (count,))
    raise_on_invalid(
        weights, ~(weights >= 0) | np.isinf(weights), "weights", "but weights must be finite and not negative"
    )
    return weights


def is_immutable_buffer(array: Any) -> bool:
    """Return whether the array's buffer is a bytes object or a read-only memory map."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, bytes) or (isinstance(array, mmap.mmap) and memoryview(array).readonly)


def as_floats(value: Any, name: str, *shapes: tuple[int | str, ...]) -> Array:
    """Return a read-only float64 copy that has one of `shapes`. A string in a shape matches any size."""
    if type(value) is np.ndarray and value.dtype is _FLOAT64 and has_shape(value, shapes):
        return make_read_only(value.copy())
    array = as_array(value, name)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must contain real numbers, not {array.dtype}")
    check_shape(array, name, *shapes)
    return make_read_only(array.astype(np.float64, "C"))


def check_shape(array: Array, name: str, *shapes: tuple[int | str, ...]) -> None:
    if has_shape(array, shapes):
        return
    expected = " or ".join(str(shape).replace("'", "") for shape in shapes)
    error_type = InvalidInputError if name == INPUT_NAME else ValueError
    raise error_type(f"{name} must have shape {expected}, not {array.shape}")


def as_states(value: Any, name: str, n_states: int, noun: str = "state") -> Array:
    """Return a read-only int32 vector of state indices. Errors call a state `noun`."""
    array = as_array(value, name)
    check_shape(array, name, ("length",))
    if len(array) and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must contain {noun} indices, not {array.dtype}")
    if len(array) and not is_in_range(array, 0, n_states):
        raise_on_invalid(
            array, (array < 0) | (array >= n_states), name, f"but {noun} indices must be from 0 to {n_states - 1}"
        )
    return make_read_only(array.astype(np.int32))


def as_state_mask(value: Any, name: str, n_states: int) -> Array:
    """Return a boolean mask over the states, from a mask or from a collection of state indices."""
    is_index_set = isinstance(value, set | frozenset | range)
    array = as_array(sorted(value) if is_index_set else value, name)
    if array.dtype == bool or (not is_index_set and array.shape == (n_states,) and np.isin(array, (0, 1)).all()):
        check_shape(array, name, (n_states,))
        if array.dtype.kind in "iu" and sorted(array.tolist()) == list(range(n_states)):
            mask, indices = array.astype(bool).tolist(), set(array.tolist())
            raise ValueError(f"{name}={array.tolist()} is ambiguous: pass the mask {mask}, or the index set {indices}")
        return make_read_only(array.astype(bool))
    states = as_states(array, name, n_states)
    if len(set(states.tolist())) < len(states):
        raise ValueError(f"{name} must have one boolean for each of the {n_states} states, not {len(states)}")
    return make_read_only(np.bincount(states, minlength=n_states) > 0)


def check_scores(array: Array, name: str) -> Array:
    if not is_in_range(array, -math.inf, MAX_SCORE):
        is_invalid = ~(array < np.float64(MAX_SCORE))
        raise_on_invalid(array, is_invalid, name, f"but log scores must be below {MAX_SCORE:g}, or -inf")
    return array


def raise_on_invalid(array: Array, is_invalid: Array, name: str, reason: str) -> None:
    """Raise ValueError for the first element where `is_invalid` is true, if any."""
    if np.count_nonzero(is_invalid):
        index = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
        value = "NaN" if array.dtype.kind == "f" and np.isnan(array[index]) else array[index]
        raise _create_element_error(name, index, f"is {value}, {reason}")


def _create_element_error(name: str, index: Iterable[Any], predicate: str) -> ValueError:
    indices = list(map(int, index))
    if name == INPUT_NAME and indices:
        column = f"in column {indices[1]} " if len(indices) > 1 else ""
        return InvalidInputError("the value", indices[0], column + predicate)
    return ValueError(f"{name}{indices} {predicate}")


def make_read_only(array: Array) -> Array:
    """Make `array` read-only, and return a view that cannot be made writable."""
    array.setflags(False)  # type: ignore[call-arg]  # `write`; a keyword costs twice as much
    return array.view()
