"""The methods of a model that take a batch of inputs."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
lazy from numpy.typing import DTypeLike

from kbest._engine.enumeration import batches
from kbest._engine.forward_backward import forward
from kbest._engine.forward_backward.posteriors import compute_chunk_posteriors
from kbest._support.arrays import Array
from kbest._support.checks import check_choice
from kbest._support.inputs import InputBatch, Lengths
from kbest._support.limits import MAX_PATHS, require_memory
from kbest.inference.batching import Batch, OnError
from kbest.inference.constraints import Constraints
from kbest.inference.decoding import DecodeMethod, DecodeOptions, Distinct
from kbest.inference.paths import BestPaths, Paths
from kbest.inference.segment_counts import SegmentCount
from kbest.models.state_graph import StateGraph

PosteriorAxis = Literal["state", "label"]


class BatchKeywords(TypedDict, total=False):
    constraints: Iterable[Constraints] | None
    count: SegmentCount | None
    lengths: Lengths | None
    threads: int | None


class DecodeBatchKeywords(BatchKeywords, total=False):
    method: DecodeMethod
    distinct: Distinct
    local: bool | range
    within: float | None
    extra: bool


class BatchMethods(StateGraph):
    """The batch methods of `Model`."""

    @overload
    def decode_batch(
        self,
        xs: InputBatch,
        k: int | None = None,
        *,
        on_error: Literal["raise"] = "raise",
        **options: Unpack[DecodeBatchKeywords],
    ) -> list[Paths]: ...
    @overload
    def decode_batch(
        self, xs: InputBatch, k: int | None = None, *, on_error: OnError, **options: Unpack[DecodeBatchKeywords]
    ) -> list[Paths | Exception]: ...
    def decode_batch(
        self,
        xs: InputBatch,
        k: int | None = None,
        *,
        method: DecodeMethod = "lazy",
        distinct: Distinct = "path",
        local: bool | range = False,
        within: float | None = None,
        extra: bool = False,
        constraints: Iterable[Constraints] | None = None,
        count: SegmentCount | None = None,
        lengths: Lengths | None = None,
        threads: int | None = None,
        on_error: OnError = "raise",
    ) -> list[Any]:
        """Decode each input of a batch, on threads.

        Parameters
        ----------
        xs : iterable of inputs, or array_like
            A list, a generator, or an array of padded or concatenated inputs.
        k, method, distinct, local, within, extra, count
            As for `decode`.
        constraints : iterable, optional
            The constraints of each input, or None for an input that has none.
        lengths : array_like of int, shape (inputs,), optional
            The length of each padded or concatenated input. Padding is never read.
        threads : int, optional
            The number of threads. By default, every CPU available to the process.
        on_error : {"raise", "return"}, default "raise"
            Whether an input's error is raised, with the input's index, or returned as its result.

        Returns
        -------
        list of Paths

        Raises
        ------
        InvalidInputError, NoPathError
            For the first input that is invalid or has no path, with its `index`.

        Examples
        --------
        >>> chain = kbest.Chain(np.zeros((2, 2)), labels="ab")
        >>> [paths.labellings for paths in chain.decode_batch([[[1, 0]], [[0, 1], [2, 0]]], 2)]
        [['a', 'b'], ['ba', 'aa']]
        """
        options = DecodeOptions(self._paths_factory, k, method, distinct, within, extra, local)
        batch = Batch(self, xs, constraints, lengths, threads, on_error, count, copy_input=True)
        ns_per_input = min(options.k, MAX_PATHS) * (100 if method == "lazy" else 10_000)
        return batch.collect_results(options.decode_batch, ns_per_input)

    def best_paths(
        self,
        xs: InputBatch,
        *,
        constraints: Iterable[Constraints] | None = None,
        lengths: Lengths | None = None,
        threads: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> BestPaths:
        """Find the best path of each input, as arrays. On short inputs this is much faster than `decode_batch`.

        Parameters
        ----------
        xs, constraints, lengths, threads
            As for `decode_batch`.
        dtype : integer dtype, optional
            The dtype of the states. By default, the smallest unsigned one. Use int64 to index a tensor.

        Returns
        -------
        BestPaths

        Raises
        ------
        InvalidInputError, NoPathError
            For the first input that is invalid or has no path, with its `index`.
        """
        if dtype is not None and (
            np.dtype(dtype).kind not in "iu" or np.iinfo(np.dtype(dtype).name).max < self.n_states - 1
        ):
            raise ValueError(f"dtype must be an integer type for {self.n_states:,} states, not {np.dtype(dtype)}")
        outputs = Batch(self, xs, constraints, lengths, threads).map_chunks(batches.decode_best_paths)
        empty_output = np.zeros(0), np.zeros(1, np.int64), np.zeros(0, np.uint8)
        scores, sizes, states = map(np.concatenate, zip(empty_output, *outputs, strict=True))
        return BestPaths(scores, self._label_encoder.to_public_states(states, dtype), np.cumsum(sizes))

    def log_likelihood_batch(
        self,
        xs: InputBatch,
        *,
        constraints: Iterable[Constraints] | None = None,
        count: SegmentCount | None = None,
        lengths: Lengths | None = None,
        threads: int | None = None,
        on_error: OnError = "raise",
    ) -> Array:
        """Compute `log_likelihood` of each input, on threads.

        Parameters
        ----------
        xs, constraints, count, lengths, threads, on_error
            As for `decode_batch`.

        Returns
        -------
        ndarray, shape (inputs,)
            float64, or dtype object if it contains returned errors.

        Raises
        ------
        InvalidInputError
            For the first invalid input, with its `index`.
        """
        batch = Batch(self, xs, constraints, lengths, threads, on_error, count)
        return np.concatenate([np.zeros(0), *batch.map_chunks(forward.compute_log_likelihoods, is_log_likelihood=True)])

    @overload
    def posteriors_batch(
        self,
        xs: InputBatch,
        *,
        by: PosteriorAxis = "state",
        on_error: Literal["raise"] = "raise",
        **options: Unpack[BatchKeywords],
    ) -> list[Array]: ...
    @overload
    def posteriors_batch(
        self, xs: InputBatch, *, by: PosteriorAxis = "state", on_error: OnError, **options: Unpack[BatchKeywords]
    ) -> list[Array | Exception]: ...
    def posteriors_batch(
        self,
        xs: InputBatch,
        *,
        by: PosteriorAxis = "state",
        constraints: Iterable[Constraints] | None = None,
        count: SegmentCount | None = None,
        lengths: Lengths | None = None,
        threads: int | None = None,
        on_error: OnError = "raise",
    ) -> list[Any]:
        """Compute `posteriors` of each input, on threads.

        Parameters
        ----------
        xs, constraints, count, lengths, threads, on_error
            As for `decode_batch`.
        by : {"state", "label"}, default "state"
            As for `posteriors`.

        Returns
        -------
        list of ndarray

        Raises
        ------
        InvalidInputError, NoPathError
            For the first input that is invalid or has no path, with its `index`.
        MemoryError
            If the results exceed the available memory.
        """
        batch = Batch(self, xs, constraints, lengths, threads, on_error, count)
        self._check_posterior_memory(batch.count_positions(), by)
        return batch.collect_results(lambda chunk: compute_chunk_posteriors(chunk, by == "label"))

    def _check_posterior_memory(self, position_count: float, by: PosteriorAxis) -> None:
        """Reject a result that cannot fit, before the input is read: that alone takes seconds on a huge input."""
        check_choice("by", by, ("state", "label"))
        if by == "label":
            require_memory(8.0 * position_count * len(self.label_names), "split the input")
        else:
            require_memory(8.0 * position_count * self.n_states, 'use by="label", or split the input')
