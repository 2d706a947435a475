"""Decoding of an input that arrives in chunks."""

import copy
import itertools
import threading
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from kbest._core import Decoder
from kbest._engine.list_viterbi.tree import Tree
from kbest._engine.pathset import PathSet
from kbest._engine.streaming.filtering import Filter
from kbest._engine.streaming.precision_monitor import PrecisionMonitor
from kbest._engine.trellis.trellis import Trellis
from kbest._support.checks import as_integer
from kbest._support.inputs import Input
from kbest._support.limits import MAX_PATHS
from kbest.errors import InvalidInputError, NoPathError
from kbest.inference.constraints import Constraints
from kbest.inference.fixed_lag import LagBuffer
from kbest.inference.paths import Paths
from kbest.inference.trellis_builder import TrellisModel

States = NDArray[np.unsignedinteger[Any]]

# Within a long chunk, final states are removed from the tree after this many positions, which keeps the tree small.
_FEED_BLOCK_SIZE = 1 << 18
_EMPTY = sentinel("_EMPTY")


class Stream:
    """Decodes the k best paths of an input that arrives in chunks. `model.stream(k)` creates one.

    Path i of the complete input is everything that `push` returned, followed by path i of `finish()`. Without
    `max_lag`, the result does not depend on the chunk boundaries. Calls from several threads are serialized.

    Parameters
    ----------
    model : HMM or Chain
    k, max_lag, filtering
        See `Model.stream`.

    Examples
    --------
    >>> stream = kbest.HMM([[0.5, 0.5], [0.5, 0.5]], np.eye(2), alphabet="HT").stream()
    >>> np.concatenate([stream.push("HT"), stream.push("TH"), stream.finish().states[0]]).tolist()
    [0, 1, 1, 0]
    """

    def __init__(self, model: TrellisModel, k: int = 1, *, max_lag: int | None = None, filtering: bool = False) -> None:
        self._builder, self._k = model.trellis_builder, min(as_integer(k, "k", 1), MAX_PATHS)
        self._tree = Tree(self._builder.graph)
        self._decoder = Decoder.from_tree(self._tree, self._k)
        self._lag = None if max_lag is None else LagBuffer(max_lag)
        self._filter = Filter(self._builder.graph) if filtering else None
        self._precision_monitor = PrecisionMonitor()
        self._lock = threading.Lock()
        self._context: Any = None  # what the model needs from the last chunk to read the next
        self._required_length: int | None = None
        self._failure: str | None = None
        self._result: Paths | None = None

    def __repr__(self) -> str:
        return f"<Stream: {self.length} positions, {self.offset} of them final>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be copied or pickled: pickle its model or its result")

    @property
    def length(self) -> int:
        """The number of positions pushed."""
        return self._decoder.length

    @property
    def offset(self) -> int:
        """The number of states that `push` has returned: the first position that is not final."""
        return self._tree.offset

    def push(self, chunk: Input, constraints: Constraints = None) -> States:
        """Append a chunk, and return the states that have become final.

        Parameters
        ----------
        chunk : input
            The next positions, in any form that `decode` accepts. A Chain's chunk may be (scores, transitions), with
            transitions for one step, used for every step into the chunk's positions, or for each such step: n - 1 in
            the first chunk, and n in a later one.
        constraints : mapping, array_like or Mask, optional
            As for `decode`, with positions counted from the start of the chunk.

        Returns
        -------
        ndarray of unsigned int
            The states that all surviving paths now share, and that no earlier call returned.

        Raises
        ------
        InvalidInputError
            If the chunk is invalid, with the position in the complete input. The stream is unchanged.
        NoPathError
            If no path reaches the end of the chunk. The stream cannot continue.
        """
        with self._lock:
            self._raise_if_failed()
            if self._result is not None:
                raise ValueError("this stream is finished: create another with model.stream()")
            if (nonempty_chunk := _get_nonempty_chunk(chunk)) is _EMPTY:
                return self._builder.label_encoder.to_public_states(np.empty(0, self._tree.dtype))
            trellis, context = self._read_chunk(nonempty_chunk, constraints)
            try:
                final_states = self._feed_trellis(trellis)
            except BaseException as error:  # Ctrl-C or MemoryError leaves the tree inconsistent.
                self._failure = type(error).__name__
                raise
            if final_states is None:
                raise self._create_no_path_error(self.length)
            self._context = context
            return self._builder.label_encoder.to_public_states(final_states)

    def finish(self) -> Paths:
        """End the input, and return the remainder of each path.

        Returns
        -------
        Paths
            The k best paths from `offset` on, with their scores for the complete input.

        Raises
        ------
        NoPathError
            If no path can end here. The stream remains open for more chunks.
        ValueError
            If the input is empty, or shorter than a Chain's per-step transitions.
        """
        with self._lock:
            self._require_input("finish()")
            if self._result is not None:
                return self._result
            if self._required_length not in (None, self.length):
                raise ValueError(
                    f"the transitions are for {self._required_length} positions, but {self.length} were pushed"
                )
            try:
                path_set, prefix_score = self._decoder.finish(False, self.offset, False), 0.0
                best = path_set.get_score(0) if path_set.count else -np.inf
                if self._lag is not None and self._lag.needs_redecode(self._decoder.best_score, best, self.length, 0):
                    _, decoder, prefix_score = self._lag.redecode(self._builder.graph, self._k, self._decoder)
                    path_set = decoder.finish(False, self.offset, False)
            except BaseException as error:
                self._failure = type(error).__name__
                raise
            if not path_set.count:
                raise self._create_no_path_error(self.length - 1)
            self._result = self._create_paths(path_set, prefix_score)
            return self._result

    def peek(self) -> Paths:
        """Return the best paths so far, without changing the stream.

        Returns
        -------
        Paths
            What `finish` would return if every emitting state could be last, with no end score.

        Raises
        ------
        ValueError
            If the input is empty, or has no path.
        """
        with self._lock:
            self._require_input("peek()")
            return self._create_paths(self._decoder.create_snapshot(self._lock), 0.0)

    @property
    def filtered(self) -> NDArray[np.float64]:
        """P(state at the last position, given the input so far), over all paths. It needs filtering=True."""
        with self._lock:
            if self._filter is None:
                raise ValueError("this stream computes no probabilities: create it with model.stream(filtering=True)")
            self._require_input("reading filtered")
            distribution, model_states = self._filter.compute_distribution(), self._builder.label_encoder.model_states
            return (
                distribution if model_states is None else np.bincount(model_states, distribution[: len(model_states)])
            )

    @property
    def coalescence_stretches(self) -> list[tuple[int, int]]:
        """The coalescence points as (start, stop) pairs, one for each interval that a single tree vertex covers."""
        with self._lock:
            self._raise_if_failed()
            return self._tree.find_coalescence_intervals()

    @property
    def coalescence_points(self) -> NDArray[np.int64]:
        """The positions from `offset` on where all surviving paths are in the same state, ascending.

        With k = 1 the paths also agree before such a point, so `push` has returned it already.
        """
        intervals = [np.arange(start, stop, dtype=np.int64) for start, stop in self.coalescence_stretches]
        return np.concatenate(intervals) if intervals else np.empty(0, np.int64)

    def _read_chunk(self, chunk: Any, constraints: Constraints) -> tuple[Trellis, Any]:
        if type(chunk) is Trellis and chunk.steps is not None:
            raise ValueError("a prepared input has its own transitions: push its arrays instead")
        try:
            trellis, context = self._builder.read_stream_chunk(chunk, self.length, self._context, self._lag is not None)
            return trellis if constraints is None else self._builder.build(trellis, constraints), context
        except InvalidInputError as error:
            raise _shift_position(error, self.length) from None

    def _feed_decoder(self, trellis: Trellis, start: int, stop: int) -> None:
        chunk_position = self._decoder.length - start
        try:
            self._decoder.feed(trellis, start, stop)
        except InvalidInputError as error:  # a family's densities are computed, and validated, on demand
            raise _shift_position(error, chunk_position) from None

    def _feed_trellis(self, trellis: Trellis) -> States | None:
        """Return the states that become final, or None if no path remains."""
        size = trellis.length
        if self._lag is not None:
            final_states = self._feed_with_lag(trellis, self._lag)
        elif size <= _FEED_BLOCK_SIZE:
            self._feed_decoder(trellis, 0, size)
            final_states = self._tree.pop_final_states()
        else:
            blocks = []
            for start in range(0, size, _FEED_BLOCK_SIZE):
                self._feed_decoder(trellis, start, min(start + _FEED_BLOCK_SIZE, size))
                blocks.append(self._tree.pop_final_states())
            final_states = np.concatenate(blocks)
        decoder = self._decoder
        if decoder.has_no_path:
            return None
        self._precision_monitor.add_chunk(trellis)
        self._precision_monitor.check_score(decoder.best_score, decoder.length)
        if self._filter is not None:
            self._filter.feed(trellis)
        if self._required_length is None and trellis.graph is self._builder.graph:
            self._required_length = self._builder.required_length
        return final_states

    def _feed_with_lag(self, trellis: Trellis, lag: LagBuffer) -> States:
        length, old_score = self.length, self._decoder.best_score
        lag.append_chunk(trellis, length)
        self._feed_decoder(trellis, 0, trellis.length)
        new_score = -np.inf if self._decoder.has_no_path else self._decoder.best_score
        if lag.needs_redecode(old_score, new_score, length, trellis.length):
            self._precision_monitor.check_score(self._decoder.best_score, self.length)
            self._tree, self._decoder, prefix_score = lag.redecode(self._builder.graph, self._k, self._decoder)
            self._precision_monitor.score_offset += prefix_score
            lag.raise_redecode_threshold(old_score - prefix_score - self._decoder.best_score)
        if self._decoder.has_no_path:
            return np.empty(0, self._tree.dtype)
        final_states = self._tree.pop_final_states()
        if self.length - self.offset > lag.max_lag:
            lag.force_decision(self._decoder, trellis.graph)
            final_states = np.concatenate([final_states, self._tree.pop_final_states()])
        lag.release_chunks(final_states)
        return final_states

    def _create_paths(self, path_set: PathSet, prefix_score: float) -> Paths:
        self._precision_monitor.check_score(path_set.get_score(0), self.length)
        cache = {"level": self._precision_monitor.score_offset + prefix_score}
        return Paths(path_set, self._builder.label_encoder, None, self.offset, False, None, cache)

    def _create_no_path_error(self, position: int) -> NoPathError:
        error = NoPathError(position)
        if self._lag is not None and self._lag.has_pruned:
            error.add_note(
                f"With max_lag={self._lag.max_lag}, a path must begin with the {self.offset} states that push has "
                "returned. A larger max_lag may find one."
            )
        return error

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"this stream was interrupted by {self._failure} and cannot continue: create another")
        if self._decoder.has_no_path:
            raise self._create_no_path_error(self.length)

    def _require_input(self, action: str) -> None:
        self._raise_if_failed()
        if self.length == 0:
            raise ValueError(f"the input is empty: push at least one position before {action}")


def _shift_position(error: InvalidInputError, offset: int) -> InvalidInputError:
    return error if error.position is None else copy.replace(error, position=error.position + offset)


def _get_nonempty_chunk(chunk: Any) -> Any:
    """Return `chunk`, or an equivalent iterator, or `_EMPTY` if it has no positions."""
    if hasattr(chunk, "__next__"):
        head = list(itertools.islice(chunk, 1))
        return itertools.chain(head, chunk) if head else _EMPTY
    is_pair = type(chunk) is tuple and len(chunk) == 2 and getattr(chunk[0], "ndim", 0) == 2
    rows = chunk[0] if is_pair else chunk
    return _EMPTY if hasattr(rows, "__len__") and getattr(rows, "ndim", 1) != 0 and len(rows) == 0 else chunk
