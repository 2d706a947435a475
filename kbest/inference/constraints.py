"""Constraints and labellings, as masks on the trellis."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from
from kbest._support.arrays import (
    Array,
    as_array,
    as_array_with_mask,
    as_list,
    check_shape,
    is_array,
    make_read_only,
    raise_on_invalid,
)
from kbest._support.limits import require_memory
from kbest.definitions.labels import LabelEncoder

# The mapping is {position or range: label or set of labels}, and the array is an (n, m) boolean mask.
type Constraints = Mapping[Any, Any] | ArrayLike | Mask | None
type LabelSet = frozenset[int] | None  # label indices, or None for any label

_BLOCK_SIZE = 1 << 16  # positions updated at a time, which keeps NumPy's temporaries small


@export_from("kbest")
class Mask:
    """The states allowed at each position. `model.mask` and `model.labelling_mask` create one from labels.

    `a & b` allows what both allow, and `np.asarray(mask)` is the (n, m) boolean array.

    Parameters
    ----------
    allowed : array_like of bool, shape (r, m)
        Rows of allowed states.
    rows : array_like of int, shape (n,), optional
        Position t allows `allowed[rows[t]]`. By default, it allows `allowed[t]`.

    Raises
    ------
    ValueError
        If `allowed` is not boolean, or an index in `rows` is out of range.
    """

    __slots__ = ("_allowed", "_rows")

    def __init__(self, allowed: ArrayLike, rows: ArrayLike | None = None) -> None:
        allowed = as_array(allowed, "a mask")
        check_shape(allowed, "a mask", ("rows", "states"))
        if allowed.dtype != bool:
            raise_on_invalid(allowed, (allowed != 0) & (allowed != 1), "the mask", "but it must contain True or False")
        if rows is not None:
            rows = as_array(rows, "rows")
            check_shape(rows, "rows", ("n",))
            if len(rows) and rows.dtype.kind not in "iub":
                raise ValueError(f"a mask's rows must be integers, not {rows.dtype}")
            if len(rows) and not 0 <= rows.min() <= rows.max() < len(allowed):
                raise ValueError(f"a mask's rows must be from 0 to {len(allowed) - 1}")
            rows = make_read_only(rows.astype(np.uint8 if len(allowed) <= 256 else np.int32, order="C"))
        self._allowed, self._rows = make_read_only(allowed.astype(bool, order="C")), rows

    @property
    def allowed(self) -> Array:
        """The (r, m) rows of allowed states, read-only."""
        return self._allowed

    @property
    def rows(self) -> Array | None:
        """Each position's index into `allowed`, or None if `allowed` has a row per position."""
        return self._rows

    @property
    def shape(self) -> tuple[int, int]:
        """(positions, states)."""
        return len(self._allowed if self._rows is None else self._rows), self._allowed.shape[1]

    def __and__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        if self.shape != other.shape:
            raise ValueError(
                f"masks of shapes {self.shape} and {other.shape} cannot be combined: the shapes must be equal"
            )
        if self._rows is None or other._rows is None or len(self._allowed) * len(other._allowed) > self.shape[0]:
            return Mask(np.asarray(self) & np.asarray(other))
        pairs = (self._allowed[:, None] & other._allowed).reshape(-1, self.shape[1])
        return Mask(pairs, self._rows.astype(np.int32) * len(other._allowed) + other._rows)

    def __repr__(self) -> str:
        return f"<Mask: {self.shape[0]:,} positions, {self.shape[1]:,} states>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, (self._allowed, self._rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self._allowed if self._rows is None else self._allowed[self._rows], dtype)


def make_mask(constraints: Constraints, length: int, encoder: LabelEncoder) -> Mask:
    shape = length, len(encoder.mask_labels)
    if isinstance(constraints, Mask):
        if constraints.shape != shape:
            raise ValueError(f"the mask must have shape {shape}, not {constraints.shape}")
        return constraints
    if constraints is None or isinstance(constraints, Mapping):
        label_sets, rows = resolve_constraints(constraints or {}, length, encoder)
        return Mask(_build_state_mask(label_sets, encoder), rows)
    allowed = as_array(constraints, "constraints")
    check_shape(allowed, "a mask of constraints", shape)
    if allowed.dtype.kind not in "iub":  # As log scores, zeros would allow everything, and as booleans nothing.
        raise ValueError(f"a mask of constraints must contain True or False, not {allowed.dtype}")
    return Mask(allowed)


def make_labelling_mask(labelling: Iterable[Any] | Mask, encoder: LabelEncoder) -> Mask:
    """Return the mask of a labelling, whose items are labels, sets of labels, or None for any label."""
    if isinstance(labelling, Mask):
        return make_mask(labelling, labelling.shape[0], encoder)
    if is_array(labelling) and _is_one_hot(as_array_with_mask(labelling, "the labelling")[0]):
        raise ValueError(
            "the labelling must contain labels, not rows of 0 and 1: if it is one-hot, pass argmax(axis=1)"
        )
    if isinstance(labelling, bytes):
        labelling = labelling.decode()
    item_to_row: dict[Any, int] = {}
    if isinstance(labelling, str) and labelling.isascii():
        characters = [character for character in map(chr, range(128)) if character in labelling]
        item_to_row = {character: row for row, character in enumerate(characters)}
        table = bytes.maketrans("".join(item_to_row).encode(), bytes(item_to_row.values()))
        rows = np.frombuffer(labelling.encode().translate(table), np.uint8)
    else:
        items = map(_as_label_set, as_list(labelling, "the labelling"))
        rows = np.array([item_to_row.setdefault(item, len(item_to_row)) for item in items], np.int32)
    label_sets: list[LabelSet] = []
    for item, row in item_to_row.items():
        if item is None or item in encoder.label_to_index:
            label_sets.append(None if item is None else frozenset([encoder.label_to_index[item]]))
        else:
            label_sets.append(_get_label_indices(item, encoder, int(np.argmax(rows == row))))
    return Mask(_build_state_mask(label_sets, encoder), rows)


def encode_labelling(labelling: Any, encoder: LabelEncoder) -> Array | None:
    """Return the int32 label indices of a sequence that has one known label at every position, or else None."""
    items = labelling.tolist() if type(labelling) is np.ndarray else labelling
    if not isinstance(items, list | tuple) or not set(map(type, items)) <= {int, str}:
        return None
    indices = np.array([encoder.label_to_index.get(item, -1) for item in items], np.int32)
    return indices if indices.min(initial=0) >= 0 else None


def _is_one_hot(array: Array) -> bool:
    """Return whether `array` is a 0/1 matrix, whose rows would all be read as the label set {0, 1}."""
    return array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "fiub" and bool(np.isin(array, (0, 1)).all())


def resolve_constraints(
    constraints: Mapping[Any, Any], length: int, encoder: LabelEncoder
) -> tuple[list[LabelSet], Array]:
    """Return the distinct sets of allowed labels, and each position's index into them."""
    require_memory(2.0 * length, "split the input")
    label_sets: list[LabelSet] = [None]
    set_to_row = {label_sets[0]: 0}
    rows = np.zeros(length, np.uint8)
    for key, labels in constraints.items():
        positions = _as_positions(key, length)
        allowed = _get_label_indices(labels, encoder, positions.start)
        for start in range(0, len(positions), _BLOCK_SIZE):
            block_positions = positions[start : start + _BLOCK_SIZE]
            block = slice(block_positions.start, block_positions.stop, block_positions.step)
            old_rows = rows[block]
            overlapped = np.flatnonzero(np.bincount(old_rows)).tolist() if old_rows.any() else [0]
            new_rows = np.zeros(overlapped[-1] + 1, np.int32)
            for row in overlapped:  # where constraints overlap, all of them apply
                previous = label_sets[row]
                intersection = allowed if previous is None else previous & allowed
                new_rows[row] = set_to_row.setdefault(intersection, len(label_sets))
                if len(set_to_row) > len(label_sets):
                    label_sets.append(intersection)
            if len(label_sets) > 256:
                rows = rows.astype(np.int32, copy=False)
            rows[block] = new_rows[old_rows] if len(overlapped) > 1 else new_rows[-1]
    return label_sets, rows


def _as_positions(key: Any, length: int) -> range:
    """Return the positions of a constraint's key, in ascending order."""
    if isinstance(key, range):
        positions = key if key.step > 0 else key[::-1]
    elif hasattr(key, "__index__"):
        positions = range(operator.index(key), operator.index(key) + 1)
    else:
        raise ValueError(f"a key of constraints must be a position or a range, not {key!r}")
    if positions and not (positions[0] >= 0 and positions[-1] < length):
        raise ValueError(f"the constraint at {key} is outside the input, whose positions are 0 to {length - 1}")
    return positions


def _get_label_indices(labels: Any, encoder: LabelEncoder, position: int) -> frozenset[int]:
    labels = _as_label_set(labels)
    return frozenset(
        encoder.get_label_index(label, position) for label in (labels if isinstance(labels, frozenset) else [labels])
    )


def _as_label_set(item: Any) -> Any:
    """Return a collection of labels as a frozenset. A single label or None is returned as a built-in value."""
    if hasattr(item, "tolist"):
        item = item.tolist()
    return frozenset(item) if isinstance(item, Set | list | tuple | range) else item


def _build_state_mask(label_sets: list[LabelSet], encoder: LabelEncoder) -> Array:
    label_mask = np.zeros((len(label_sets), len(encoder.label_names)), bool)
    for row, indices in enumerate(label_sets):
        label_mask[row, slice(None) if indices is None else list(indices)] = True
    return label_mask[:, encoder.mask_labels]
