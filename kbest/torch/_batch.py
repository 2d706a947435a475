"""Converts the tensors of one CRF call to the padded batch that a `Chain` takes, and results back."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kbest._support.arrays import Array, as_array, raise_on_invalid
from kbest._support.limits import MAX_SCORE
from kbest.errors import InvalidInputError, NoPathError
from kbest.models.chain import Chain
from kbest.torch._constraints import as_boolean_mask

_MAX_UNCENTRED_LOG_Z = 1e7  # Above this, subtracting log Z from a path's score loses too much precision.


class TransitionScores(NamedTuple):
    """A CRF's parameters as float64 arrays, with -inf where its constraints forbid a tag or a transition."""

    start: Array
    transitions: Array
    end: Array


class Gradients(NamedTuple):
    """A gradient with respect to the packed emissions and to each parameter."""

    emissions: Array
    start: Array
    transitions: Array
    end: Array


class PackedBatch:
    """The non-empty sequences of a call, batch first, with each one's unmasked positions moved to its front.

    `mask` is batch first and covers all of the caller's sequences. `sequence_indices` selects the non-empty ones, which
    are the rows of `scores`, `lengths` and `packed_mask`.
    """

    def __init__(
        self, parameters: TransitionScores, emissions: Tensor, mask: Tensor | None, *, batch_first: bool
    ) -> None:
        tag_count = len(parameters.start)
        if emissions.dim() != 3:
            raise InvalidInputError(f"emissions must have dimension of 3, got {emissions.dim()}")
        if emissions.shape[2] != tag_count:
            raise InvalidInputError(f"expected last dimension of emissions is {tag_count}, got {emissions.shape[2]}")
        if not emissions.is_floating_point() or not emissions.numel():
            raise InvalidInputError(
                "emissions must be a non-empty floating-point tensor, "
                f"got shape {tuple(emissions.shape)} and dtype {emissions.dtype}"
            )
        self.parameters, self.shape, self.batch_first = parameters, tuple(emissions.shape), batch_first
        self.chain = _build_chain(*(scores.tobytes() for scores in parameters))

        mask_array = np.ones(self.shape[:2], bool) if mask is None else self._as_position_array(mask, "mask")
        self.mask = self._swap_layout(as_boolean_mask(mask_array, "mask", self.shape[:2]))
        lengths = self.mask.sum(axis=1)
        self.sequence_indices = np.flatnonzero(lengths)
        self.lengths = lengths[self.sequence_indices]
        self.packed_mask = np.arange(self.mask.shape[1]) < self.lengths[:, None]
        self._needs_packing = mask is not None and not np.array_equal(self.packed_mask, self.mask)
        self.options: dict[str, Any] = {"lengths": self.lengths, "threads": torch.get_num_threads()}
        self.scores = self._pack(as_array(emissions, "emissions"))
        self.score_offsets: Array | float = 0.0  # What `centre_scores` subtracted from each sequence.

    def pack_tags(self, tags: Tensor) -> Array:
        """Return the packed boolean mask of candidate tags, or the packed tag indices, which are 0 in the padding."""
        array, tag_count = as_array(tags, "tags"), self.shape[2]
        if array.dtype == bool and array.shape == self.shape:
            return self._pack(array).copy()
        if self._as_position_array(array, "tags").dtype.kind not in "iu":
            raise ValueError(f"tags must be integers, or booleans in the shape of emissions, not {array.dtype}")
        packed = np.where(self.packed_mask, self._pack(array), 0).astype(np.int64, copy=False)
        if packed.max(initial=0) >= tag_count:
            is_invalid = (array >= tag_count) & self._swap_layout(self.mask)
            raise_on_invalid(array, is_invalid, "tags", f"but tags must be below num_tags={tag_count}")
        return packed

    def compute_log_z(self) -> Array:
        """Return each sequence's log partition function. Call it before scoring paths: it may centre `scores`."""
        log_z = self.chain.log_likelihood_batch(self.scores, **self.options)
        return self.compute_log_z() if self.centre_scores(log_z) else log_z

    def compute_expected_counts(self, scores: Array, weights: Array | None = None) -> tuple[Array, Gradients]:
        """Return each sequence's log partition function, and the gradient of their weighted sum."""
        counts = self.chain.expected_counts(scores, weights=weights, **self.options)
        transitions = np.zeros(self.parameters.transitions.shape)
        transitions[self.chain.edges] = counts.transitions
        return counts.log_likelihoods, Gradients(counts.emissions, counts.start, transitions, counts.end)

    def raise_if_no_path(self, log_z: Array) -> None:
        if log_z.min(initial=0) == -np.inf:
            self.chain.best_paths(self.scores, **self.options)  # Raises NoPathError with the position.

    def centre_scores(self, log_z: Array) -> bool:
        """Subtract each row's maximum if some `log_z` is huge, as with rows of -1e30. Return whether it was."""
        if abs(log_z).max(initial=0) < _MAX_UNCENTRED_LOG_Z or isinstance(self.score_offsets, np.ndarray):
            return False
        self.raise_if_no_path(log_z)
        row_maxima = np.where(self.packed_mask, self.scores.max(axis=2), 0).astype(float)
        self.scores, self.score_offsets = self.scores - row_maxima[..., None], row_maxima.sum(axis=1)
        return True

    def find_invalid_scores(self) -> Array:
        """Return a boolean mask of the unmasked `scores` that are NaN or at least MAX_SCORE."""
        return ~(self.scores < MAX_SCORE) & self.packed_mask[..., None]

    def unpack(self, packed: Array, fill_value: int) -> Array:
        """Return an array with a row for each position in the caller's layout. Masked positions get `fill_value`."""
        if self._needs_packing:
            unpacked = np.full((len(self.mask), *packed.shape[1:]), fill_value, packed.dtype)
            unpacked[self.mask] = packed[self.packed_mask]
            return self._swap_layout(unpacked)
        return self._swap_layout(packed)

    def unpack_totals(self, totals: Array, fill_value: Array | float = 0.0) -> Array:
        """Extend the last axis, which has one value per packed sequence, by `fill_value` for each empty sequence."""
        unpacked = np.full((*totals.shape[:-1], len(self.mask)), fill_value)
        unpacked[..., self.sequence_indices] = totals
        return unpacked

    def unpack_location(self, row: int, packed_position: int) -> tuple[int, int]:
        """Return the caller's sequence index and position."""
        index = int(self.sequence_indices[row])
        return index, int(np.flatnonzero(self.mask[index])[packed_position])

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Make errors report the caller's indices and positions, not the packed ones."""
        try:
            yield
        except NoPathError as error:
            index, position = self.unpack_location(error.index or 0, error.position)
            raise copy.replace(error, index=index, position=position) from None
        except ValueError:
            if not (is_invalid := self.find_invalid_scores()).any():
                raise
            row, packed_position, tag = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            index, position = self.unpack_location(int(row), int(packed_position))
            subscript = f"{index}, {position}" if self.batch_first else f"{position}, {index}"
            value = self.scores[row, packed_position, tag]
            raise InvalidInputError(
                f"emissions[{subscript}, {tag}] is {'NaN' if np.isnan(value) else value}",
                position,
                f"but must be below {MAX_SCORE:g}, or -inf",
                index,
            ) from None

    def _as_position_array(self, value: Tensor | Array, name: str) -> Array:
        array = as_array(value, name)
        if array.shape != self.shape[:2]:
            raise ValueError(
                f"the first two dimensions of emissions and {name} must match, got {self.shape[:2]} and {array.shape}"
            )
        return array

    def _swap_layout(self, array: Array) -> Array:
        """Convert between the caller's layout and batch first, in either direction."""
        return array if self.batch_first else array.swapaxes(0, 1)

    def _pack(self, array: Array) -> Array:
        array = self._swap_layout(array)
        if not self._needs_packing:
            return array
        packed = np.zeros((len(self.lengths), *array.shape[1:]), array.dtype)
        packed[self.packed_mask] = array[self.mask]
        return packed


def constrain_scores(scores: Array, tags: Array) -> Array:
    """Return `scores`, with -inf for each tag that `tags`, from `PackedBatch.pack_tags`, excludes."""
    if tags.ndim == 2:
        tags = (tags[..., None] == np.arange(scores.shape[-1])) | (tags[..., None] < 0)
    return np.where(tags, scores, -np.inf)


@functools.lru_cache(maxsize=2)  # Building a chain costs as much as a small batch, and inference reuses the parameters.
def _build_chain(start: bytes, transitions: bytes, end: bytes) -> Chain:
    start_scores = np.frombuffer(start)
    return Chain(np.frombuffer(transitions).reshape(len(start_scores), -1), start_scores, end=np.frombuffer(end))
