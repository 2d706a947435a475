"""Runs a kernel over a batch: builds the trellises, splits them into chunks for threads, and reports errors."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from kbest._engine.support.memory import retain_freed_memory
from kbest._engine.trellis.input_chunk import InputChunk, find_chunk_stop
from kbest._engine.trellis.reader import SymbolReader
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array
from kbest._support.inputs import Inputs, add_input_index, check_on_error, get_input_length, zip_with_inputs
from kbest._support.limits import MAX_LENGTH
from kbest._support.threads import ordered_map, resolve_thread_count
from kbest.inference.trellis_builder import TrellisModel

OnError = Literal["raise", "return"]

_CHUNK_NS = 2e6  # long enough to amortize the dispatch to a thread, short enough to balance the load
_MAX_DENSE_LANE_STATES = 2000  # with more states, few inputs are short enough for SIMD lanes
_DENSE_LANE_POSITIONS = 640  # per chunk, to fill the lanes
_MAX_SPARSE_LANE_STATES = 4096
_SPARSE_LANE_POSITIONS = 32_768  # sparse lanes take longer inputs, and are faster only when nearly full


class Batch:
    """The inputs of a batch method, and the options that all batch methods take."""

    def __init__(
        self,
        model: TrellisModel,
        xs: Any,
        constraints: Iterable[Any] | None = None,
        lengths: Any = None,
        threads: int | None = None,
        on_error: str = "raise",
        count: Any = None,
        copy_input: bool = False,
    ) -> None:
        check_on_error(on_error)
        self._builder = builder = model.trellis_builder
        self.inputs, self.threads = (
            Inputs(builder.select_columns(xs), lengths, builder.is_single_input),
            resolve_thread_count(threads),
        )
        self._constraints, self._on_error, self._count, self._copy_input = constraints, on_error, count, copy_input

    def count_positions(self) -> float:
        """Return the total length of the inputs without reading them, or 0 for a generator."""
        xs, lengths = self.inputs.xs, self.inputs.lengths
        if not self.inputs.is_indexable:
            return 0
        if isinstance(xs, np.ndarray) and xs.ndim > 1:
            sizes = np.full(len(xs), xs.shape[1])
        else:
            sizes = np.fromiter(map(get_input_length, xs), np.int64, len(xs))
        return float(np.sum(sizes if lengths is None else np.where((lengths >= 0) & (lengths <= sizes), lengths, 0)))

    def map_chunks(
        self, kernel: Callable[[InputChunk], Any], ns_per_input: float = 0, is_log_likelihood: bool = False
    ) -> list[Any]:
        """Return the kernel's list or array for each chunk. With on_error="return", errors replace their results."""

        def run_task(chunks: Iterable[InputChunk]) -> list[tuple[Any, int, dict[int, Exception]]]:
            return [(kernel(chunk), chunk.count, chunk.errors) for chunk in chunks]

        outputs, first_index = [], 0
        tasks = self._iter_tasks(ns_per_input, is_log_likelihood)
        for results, count, errors in itertools.chain.from_iterable(ordered_map(run_task, tasks, self.threads)):
            if errors:
                if self._on_error == "raise":
                    raise_first_error(errors, first_index)
                results = results if isinstance(results, list) else results.astype(object)
                for index, error in errors.items():
                    results[index] = error
            outputs.append(results)
            first_index += count
        return outputs

    def collect_results(self, kernel: Callable[[InputChunk], list[Any]], ns_per_input: float = 0) -> list[Any]:
        """Return the lists of `map_chunks`, concatenated."""
        return functools.reduce(operator.iconcat, self.map_chunks(kernel, ns_per_input), [])

    def iter_chunks(self, ns_per_input: float) -> Iterator[InputChunk]:
        """Read the inputs in this thread."""
        return itertools.chain.from_iterable(self._iter_tasks(ns_per_input, False))

    def _iter_tasks(self, ns_per_input: float, is_log_likelihood: bool) -> Iterator[Iterable[InputChunk]]:
        """Split the inputs into tasks of about `_CHUNK_NS` of work. Costs are fractions of that."""
        graph, has_symbols = self._builder.graph, isinstance(self._builder.reader, SymbolReader)
        is_dense = graph.n_states**2 <= 4 * graph.n_edges and not graph.varying
        input_cost = (300 + ns_per_input) / _CHUNK_NS
        position_cost = (2 + graph.n_edges / (50 if is_dense else 12) + graph.n_states / 4) / _CHUNK_NS
        if is_dense and graph.n_states <= _MAX_DENSE_LANE_STATES:
            position_cost = min(position_cost, 1 / _DENSE_LANE_POSITIONS)
        elif is_log_likelihood and graph.n_states <= _MAX_SPARSE_LANE_STATES and has_symbols:
            position_cost = min(position_cost, 1 / _SPARSE_LANE_POSITIONS)
        is_indexable = self.inputs.is_indexable
        if is_indexable and self._constraints is None and self._count is None and not graph.varying:
            return self._split_ranges(input_cost, position_cost)
        # A generator may reuse one buffer, so its items are copied.
        chunks = self._read_individually(input_cost, position_cost, self._copy_input or not is_indexable)
        return ([chunk] for chunk in chunks)

    def _split_ranges(self, *costs: float) -> Iterator[Iterable[InputChunk]]:
        """Yield unstarted generators, so that the thread that processes a range also copies and validates it."""
        xs, lengths, start = self.inputs.xs, self.inputs.lengths, 0
        if lengths is not None:  # a length of 0 sends an input to `read_fallback`, which reports the error
            lengths = np.where((lengths >= 0) & (lengths <= np.int64(MAX_LENGTH)), lengths, 0).astype(np.int64)
        while start < len(xs):
            stop = find_chunk_stop(xs, lengths, start, *costs)
            if start and self._copy_input and not isinstance(self._builder.reader, SymbolReader):
                retain_freed_memory()  # for the next call's copies of the scores
            yield self._read_range(xs[start:stop], None if lengths is None else lengths[start:stop], start, *costs)
            start = stop

    def _read_range(self, xs: Any, lengths: Array | None, first_index: int, *costs: float) -> Iterator[InputChunk]:
        def read_fallback(index: int) -> Trellis | Exception:
            return self._read_input(self.inputs.get_input(first_index + index), None, self._copy_input)

        start = 0
        while start < len(xs):
            chunk = self._builder.reader.read_chunk(xs, lengths, start, self._copy_input, read_fallback, *costs)
            start += chunk.count
            yield chunk

    def _read_individually(self, input_cost: float, position_cost: float, copy_input: bool) -> Iterator[InputChunk]:
        chunk = InputChunk()
        for x, constraints in zip_with_inputs(self.inputs, self._constraints, "constraints"):
            chunk.add(self._read_input(x, constraints, copy_input))
            if chunk.is_full(input_cost, position_cost):
                yield chunk
                chunk = InputChunk()
        if chunk.count:
            yield chunk

    def _read_input(self, x: Any, constraints: Any, copy_input: bool) -> Trellis | Exception:
        if isinstance(x, Exception):
            return x
        try:
            return self._builder.build(x, constraints, self._count, copy_input)
        except (ValueError, TypeError) as error:
            return error


def raise_first_error(errors: dict[int, Exception], first_index: int) -> None:
    """Raise the first of a chunk's errors, if any. The chunk starts at input `first_index` of its batch."""
    if errors:
        raise add_input_index(errors[min(errors)], first_index + min(errors))
