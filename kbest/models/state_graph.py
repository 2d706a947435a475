"""The internals of a model: its states, its graph, and the conversion of inputs to trellises."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from kbest._engine.results import PathsFactory
from kbest._engine.trellis.graph import Graph, create_graph
from kbest._engine.trellis.predecessors import DuplicateEdgeError, PredecessorLists, SilentCycleError, read_edges
from kbest._engine.trellis.reader import Reader
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, as_state_mask, make_read_only
from kbest._support.limits import MAX_EDGES, MAX_STATES
from kbest.definitions.labels import Label, LabelEncoder, as_names
from kbest.inference.constraints import Constraints, make_mask
from kbest.inference.paths import Paths
from kbest.inference.segment_counts import SegmentCount, restrict_segment_count
from kbest.inference.trellis_builder import TrellisBuilder


class StateGraph:
    """The immutable base of `Model`.

    A subclass's constructor calls `_init_states`, `_init_segments` and `_make_graph`, and provides `_graph` and
    `_reader`. It implements `_is_single_input`, and may override the other input hooks below it. Other modules use only
    `trellis_builder`. A cached property is a default, which a constructor sets if it has the value.
    """

    n_states: int
    silent: Array
    blank_label: Label = None
    segment_starts: Array | None = None

    _label_encoder: LabelEncoder
    _paths_factory: PathsFactory[Paths]
    _graph: Graph
    _reader: Reader
    _required_length: int | None = None
    # Bypasses `__setattr__`. As the instance dict's own method, it costs a constructor no Python frame.
    _set_attributes: Any = property(operator.attrgetter("__dict__.update"))

    @functools.cached_property
    def states(self) -> tuple[Any, ...]:
        """The name of each state."""
        return tuple(range(self.n_states))

    @functools.cached_property
    def labels(self) -> tuple[Label, ...]:
        """The label of each state."""
        return tuple(map(self.label_names.__getitem__, self._label_encoder.state_labels.tolist()))

    @property
    def label_names(self) -> tuple[Label, ...]:
        """Each label once, in order of first appearance."""
        return self._label_encoder.label_names

    @functools.cached_property
    def edges(self) -> tuple[Array, Array]:
        """The sources and the targets of the transitions."""
        return self._graph.arrays.sources, make_read_only(self._graph.arrays.targets)

    @property
    def trellis_builder(self) -> TrellisBuilder:
        """The internal interface for kbest's own algorithms. It is not part of the stable API."""
        # Not cached, since its bound methods would put the model in a reference cycle.
        return TrellisBuilder(
            self._graph, self._reader, self._label_encoder, self._required_length,
            self._build_trellis, self._read_chunk, self._is_single_input, self._select_columns,
        )  # fmt: skip

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"models are immutable: create a new model to change {name}")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __repr__(self) -> str:
        sizes = f"{self.n_states:,} states, {self._count_transitions():,} transitions, {len(self.label_names):,} labels"
        return f"<{type(self).__name__}: {sizes}>"

    def _count_transitions(self) -> int:
        return self._graph.n_edges

    def _init_states(self, n_states: int, silent: Any, labels: Any, states: Any) -> None:
        if not 1 <= n_states <= MAX_STATES:
            raise ValueError(f"a model has 1 to {MAX_STATES:,} states, not {n_states:,}")
        all_false = np.zeros(n_states, bool)
        mask = make_read_only(all_false) if silent is None else as_state_mask(silent, "silent", n_states)
        silent_count = 0 if silent is None else np.count_nonzero(mask)
        if silent_count == n_states:
            raise ValueError("every state is silent, but a model needs at least one emitting state")
        self._set_attributes(n_states=n_states, silent=mask)
        if states is not None:
            self._set_attributes(states=_check_unique(as_names(states, "states", all_false)))
        if labels is None and not silent_count:
            labels = range(n_states) if states is None else self.states
        elif silent_count or not (
            type(labels) is np.ndarray and labels.dtype.kind == "i" and labels.shape == mask.shape
        ):
            labels = as_names(self.states if labels is None else labels, "labels", mask)
            self._set_attributes(labels=labels)
        encoder = LabelEncoder(labels)
        self._set_attributes(_label_encoder=encoder, _paths_factory=PathsFactory(Paths, encoder))

    def _iter_name_orders(self) -> Iterator[tuple[Any, ...]]:
        """Yield `states` and `labels` for `check_frame_order`, which needs them only for a data frame."""
        yield self.states
        yield self.labels

    def _init_segments(self, blank_label: Label, segment_starts: Any) -> None:
        encoder = self._label_encoder
        if blank_label is not None:
            is_known = type(blank_label) in (str, int) and blank_label in encoder.label_names
            try:  # one linear search is cheaper than the dict behind `get_label_index`
                encoder.blank_index = (encoder.label_names.index if is_known else encoder.get_label_index)(blank_label)
            except ValueError as error:
                raise ValueError(f"blank_label: {error}") from None
            self._set_attributes(blank_label=encoder.label_names[encoder.blank_index])
        if segment_starts is not None:
            segment_starts = as_state_mask(segment_starts, "segment_starts", self.n_states)
            for state in np.flatnonzero(segment_starts & self.silent)[:1]:
                raise ValueError(
                    f"segment_starts contains the silent state {self.states[state]!r}: list only emitting states"
                )
            if segment_starts.any():
                encoder.segment_starts = segment_starts.view(np.uint8)
            self._set_attributes(segment_starts=segment_starts)

    def _make_graph(
        self, sources: Array, targets: Array, weights: Array | None, start: Array, end: Array | None
    ) -> Graph:
        if len(sources) > MAX_EDGES:
            raise ValueError(f"a model has at most {MAX_EDGES:,} transitions, not {len(sources):,}")
        try:
            lists = read_edges(self.n_states, sources, targets, weights)
        except DuplicateEdgeError as error:
            first, second = error.args
            endpoints = f"from state {self.states[sources[first]]!r} to state {self.states[targets[first]]!r}"
            raise ValueError(f"duplicate edge: edges {first} and {second} both lead {endpoints}") from None
        return self._finish_graph(lists, start, end)

    def _finish_graph(self, lists: PredecessorLists, start: Array, end: Array | None) -> Graph:
        """Without `end`, every emitting state is final, with a score of 0."""
        try:
            graph = create_graph(lists, start, end, self._label_encoder.state_labels)
        except SilentCycleError as error:
            cycle = " -> ".join(repr(self.states[state]) for state in (*error.args, error.args[0]))
            raise ValueError(f"silent states form a cycle: {cycle}") from None
        if graph.n_silent:
            self._label_encoder.silent_order = graph.silent_states
        return graph

    def _build_trellis(
        self,
        x: Any,
        constraints: Constraints = None,
        count: SegmentCount | None = None,
        copy_input: bool = False,
        first_step: int | None = None,
    ) -> Trellis:
        """Validate one input. `copy_input` copies a mutable one. `first_step` is the position of a stream chunk."""
        if type(x) is not Trellis:
            trellis = self._read_input(x, copy_input, first_step)
        elif self._has_graph(x.base):
            trellis = x
        else:
            raise ValueError("this input was prepared by another model: call prepare on this one")
        if constraints is not None:
            trellis = trellis.with_mask(make_mask(constraints, trellis.length, self._label_encoder))
        return trellis if count is None else restrict_segment_count(trellis, count, self._label_encoder)

    def _is_single_input(self, shape: tuple[int, ...]) -> bool:
        """Return whether a numeric array of this shape is one input, as opposed to a batch."""
        raise NotImplementedError

    def _has_graph(self, graph: Graph) -> bool:
        return graph is self._graph

    def _select_columns(self, x: Any) -> Any:
        """Return `x`, with its columns in the model's order if it is a data frame."""
        return x

    def _read_input(self, x: Any, copy_input: bool, first_step: int | None) -> Trellis:
        return self._reader.read(x, copy_input)

    def _read_chunk(self, x: Any, first_step: int, context: Any, copy_input: bool) -> tuple[Trellis, Any]:
        """Return the trellis of a stream's chunk, and the `context` to pass with the next chunk."""
        return self._build_trellis(x, None, None, copy_input, first_step), None


def _check_unique(states: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(set(states)) < len(states):
        last_index = {name: state for state, name in enumerate(states)}
        duplicate = next(name for state, name in enumerate(states) if last_index[name] != state)
        raise ValueError(f"states {states.index(duplicate)} and {last_index[duplicate]} are both named {duplicate!r}")
    return states
