"""The names and labels of a model's states."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
lazy from numpy.typing import DTypeLike

from kbest._engine.support.factorization import factorize_integers
from kbest._support.arrays import Array, as_list
from kbest.definitions.alphabet import codes_to_string
from kbest.errors import InvalidInputError

Label = Any  # a string or an integer, and None for a silent state
Labelling = str | tuple[Label, ...]

# The attribute names in pickles of 0.2 and 0.3, and their current names.
_MIGRATED_ATTRIBUTES = {
    "number_of": "label_to_index",
    "label_of": "state_labels",
    "_letters": "characters",
    "_firsts": "step_offsets",
    "_index_type": "candidate_dtype",
}


class LabelEncoder:
    """Maps states and labels between the engine's indices and the user's values.

    `state_labels[j]` is the index in `label_names` of state j's label, or -1 for a silent state. A result needs only
    this object from its model, and pickles it as `vars(encoder)`: the attribute names are part of the pickle format.
    """

    # For a lattice: the engine's index of each step's first candidate, and the dtype of an index within a step.
    step_offsets: Array | None = None
    candidate_dtype: np.dtype[Any] | None = None
    # The index of the label whose segments outputs omit, or -1.
    blank_index: int = -1
    # (m,) uint8. A segment begins where the label changes, and at every position whose state is flagged here.
    segment_starts: Array | None = None
    # For a chain with durations: the user's state for each of the engine's states, except the trailing exit states, and
    # the label index of each of the user's states.
    model_states: Array | None = None
    model_state_labels: Array | None = None

    # The silent states in topological order.
    silent_order: Array = np.zeros(0, np.int32)

    def __init__(self, labels: tuple[Label, ...] | range | Array, state_labels: Array | None = None) -> None:
        """`labels` has each state's label, or with `state_labels`, each label once.

        A range and a signed integer array create no object per state.
        """
        self.distinct_labels: tuple[Label, ...] | range | Array
        if state_labels is not None:
            self.distinct_labels, self.state_labels = labels, state_labels
        elif isinstance(labels, range):
            self.distinct_labels, self.state_labels = labels, np.arange(len(labels), dtype=np.int32)
        elif isinstance(labels, tuple):
            self.distinct_labels = tuple([label for label in dict.fromkeys(labels) if label is not None])
            label_to_index = self.label_to_index
            self.state_labels = np.array([label_to_index.get(label, -1) for label in labels], np.int32)
        else:
            self.distinct_labels, self.state_labels = factorize_integers(labels)

    @classmethod
    def from_attributes(cls, attributes: dict[str, Any]) -> Self:
        encoder = cls.__new__(cls)
        encoder.__setstate__(attributes)
        return encoder

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_MIGRATED_ATTRIBUTES.get(name, name): value for name, value in state.items()})

    @functools.cached_property
    def label_names(self) -> tuple[Label, ...]:
        labels = self.distinct_labels
        return tuple(labels.tolist() if isinstance(labels, np.ndarray) else labels)

    @functools.cached_property
    def label_to_index(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.label_names)}

    @functools.cached_property
    def characters(self) -> tuple[str, str] | None:
        """The labels by label index and by state, if each is one character."""
        if not all(isinstance(label, str) and len(label) == 1 for label in self.label_names):
            return None
        by_label = "".join(self.label_names)
        return by_label, "".join(map((by_label + " ").__getitem__, self.state_labels.tolist()))

    @property
    def bytes_per_label(self) -> int:
        """The size of one item of a labelling."""
        return 1 if self.characters else 8

    @property
    def mask_labels(self) -> Array:
        """The label index of each column of a mask."""
        return self.state_labels if self.model_state_labels is None else self.model_state_labels

    def get_label_index(self, label: Label, position: int | None = None) -> int:
        """Return the index of `label` in `label_names`. `position` locates it in an input, for the error."""
        if not isinstance(label, Hashable) or label not in self.label_to_index:
            choices = ", ".join(map(repr, self.label_names[:12])) + (", ..." if len(self.label_names) > 12 else "")
            subject, predicate = f"the label {label!r}", f"is not one of the model's: {choices}"
            if position is None:
                raise ValueError(f"{subject} {predicate}")
            raise InvalidInputError(subject, position, predicate)
        return self.label_to_index[label]

    def to_public_states(self, states: Array, dtype: DTypeLike | None = None) -> Array:
        """Convert complete paths, (..., n), from the engine's state indices to the user's.

        By default, the result has the smallest unsigned dtype.
        """
        if self.model_states is not None:
            return self.model_states.astype(dtype or np.min_scalar_type(len(self.mask_labels) - 1))[states]
        if self.step_offsets is None:
            return states if dtype is None else states.astype(dtype, copy=False)
        indices = states.astype(dtype or self.candidate_dtype)
        indices -= self.step_offsets.astype(indices.dtype, copy=False)  # exact in modular arithmetic
        return indices

    def insert_silent_states(self, states: Array, positions: Array, silent_indices: Array) -> Array:
        """Insert the silent states of a path, given as indices into `silent_order`, among its public `states`."""
        silent_states = self.silent_order[silent_indices]
        if self.model_states is not None:
            is_public = silent_states < len(self.model_states)
            positions, silent_states = positions[is_public], self.model_states[silent_states[is_public]]
        return np.insert(states, positions, silent_states)

    def decode_labels(self, label_indices: Array) -> Labelling:
        if self.characters:
            return codes_to_string(label_indices, self.characters[0])
        return tuple(map(self.label_names.__getitem__, label_indices.tolist()))

    def decode_output(self, segment_labels: Array) -> tuple[Label, ...]:
        """Return the output of a path, given the label index of each of its segments."""
        return tuple(map(self.label_names.__getitem__, segment_labels[segment_labels != self.blank_index].tolist()))

    def decode_states(self, states: Array) -> Labelling:
        if self.characters:
            return codes_to_string(states, self.characters[1])
        return self.decode_labels(self.state_labels[states])


def as_names(values: Iterable[Any], name: str, is_unnamed: Array) -> tuple[Any, ...]:
    """Return a built-in string or integer for each state, or None where the mask `is_unnamed` is true."""
    names = as_list(values, name)
    if len(names) != len(is_unnamed):
        raise ValueError(f"{name} must have one item for each of the {len(is_unnamed)} states, not {len(names)}")
    if not is_unnamed.any() and set(map(type, names)) <= {str, int}:
        return tuple(names)
    for state, (item, skipped) in enumerate(zip(names, is_unnamed.tolist(), strict=True)):
        names[state] = item = None if skipped else item.item() if getattr(item, "ndim", None) == 0 else item
        if not skipped and not isinstance(item, str | int):
            raise ValueError(f"{name}[{state}] is {item!r}, but it must be a string or an integer")
    return tuple(names)
