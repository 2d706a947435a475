"""Chains of log scores: any emission model, or a network's output."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Final, cast

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine.forward_backward.emission_counts import ScoreGradients
from kbest._engine.results import PathsFactory
from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.predecessors import read_matrix
from kbest._engine.trellis.reader import PairReader, ScoreReader
from kbest._engine.trellis.scores import ColumnMap
from kbest._engine.trellis.trellis import Trellis
from kbest._pickling.versioning import export_from
from kbest._support.arrays import (
    Array,
    as_array,
    as_floats,
    as_states,
    as_weights,
    check_frame_order,
    check_scores,
    check_shape,
    make_read_only,
)
from kbest._support.checks import as_integer
from kbest._support.inputs import InputBatch, Lengths, is_pair
from kbest._support.limits import MAX_EDGES, MAX_SCORE, ROW_MAXIMUM, require_memory
from kbest._support.predicates import is_in_range
from kbest._support.scores import as_columns, as_pair, as_scores, check_transition_scores
from kbest.definitions.durations import Duration, Durations
from kbest.definitions.labels import Label
from kbest.errors import InvalidInputError
from kbest.inference.batching import Batch
from kbest.inference.constraints import Constraints
from kbest.inference.expected_counts import Counts, add_duration_counts, compute_expected_counts, read_all_inputs
from kbest.inference.paths import Paths
from kbest.models.base import Model
lazy from kbest.models.semi_markov import Expansion


@export_from("kbest")
class Chain(Model):
    """A linear chain with unnormalized log scores, where -inf forbids. Its input is an (n, m) array of log scores.

    An input may also be a pair (scores, transitions), whose transitions replace the model's.

    Parameters
    ----------
    transitions : array_like, shape (m, m) or (n - 1, m, m)
        `transitions[i, j]` is the score from state i to state j. With three dimensions, `transitions[t]` connects
        positions t and t + 1.
    start, end : array_like, shape (m,), optional
        The score of starting and of ending in each state. By default, 0.
    silent : array_like of bool or set of int, optional
        The states that emit nothing.
    labels, states : iterable of str or int, optional
        The label and the name of each state. By default, a state's name is its index, and its label is its name.
    columns : array_like of int, shape (m,), optional
        State j reads `x[:, columns[j]]`, so that many states can share few columns. Other columns are ignored.
        The column `Chain.ROW_MAXIMUM` is the maximum of each row.
    blank_label : str or int, optional
        The label whose segments `Path.output` omits.
    segment_starts : array_like of bool or set of int, optional
        The states that begin a new segment at each visit, even if the label does not change, as a `B-` tag does.
    durations : array_like of shape (m, max_length), or list of Duration or None, optional
        Makes the chain semi-Markov. `durations[j, d - 1]` is the score of a segment of state j and length d, and
        `transitions` join segments. A state whose item is None takes one position per step, as without durations.
    censored : bool, default False
        Whether the end of the input may truncate the last segment, which then scores the log of the sum over all
        lengths of at least its own.

    Raises
    ------
    ValueError
        If a shape is wrong, a score is NaN or at least 1e38, or silent states form a cycle.

    Examples
    --------
    >>> chain = kbest.Chain([[0, -2], [-2, 0]], labels=["low", "high"])
    >>> chain.decode([[3, 0], [0, 1], [0, 3]])[0].segments
    [('low', 0, 1), ('high', 1, 3)]
    """

    ROW_MAXIMUM: Final = ROW_MAXIMUM

    start: Array
    end: Array | None
    columns: Array | None
    durations: Durations | None = None
    censored: bool = False

    _reader: ScoreReader
    _from_edges = False
    _steps: Array | None = None  # the scores in the graph's edge order, if they vary by step
    _expansion: Expansion | None = None

    def __init__(
        self,
        transitions: ArrayLike,
        start: ArrayLike | None = None,
        *,
        end: ArrayLike | None = None,
        silent: ArrayLike | Iterable[int] | None = None,
        labels: Iterable[Label] | None = None,
        states: Iterable[Label] | None = None,
        columns: ArrayLike | Iterable[int | None] | None = None,
        blank_label: Label = None,
        segment_starts: ArrayLike | Iterable[int] | None = None,
        durations: ArrayLike | Sequence[Duration | None] | None = None,
        censored: bool = False,
    ) -> None:
        if hasattr(transitions, "tocoo"):
            raise TypeError(
                "transitions is a sparse matrix, whose implicit entries would score 0: use Chain.from_edges"
            )
        matrix = as_array(transitions, "transitions")
        if matrix.ndim not in (2, 3):
            check_shape(matrix, "transitions", ("m", "m"), ("n - 1", "m", "m"))
        matrix = check_transition_scores(matrix, m := matrix.shape[-1], "n - 1")
        self._init_states(m, silent, labels, states)
        self._init_segments(blank_label, segment_starts)
        check_frame_order({"transitions": transitions, "start": start, "end": end}, self._iter_name_orders())
        self._init_vectors(start, end, columns)
        if matrix.ndim == 2 and matrix.size <= MAX_EDGES:
            self._init_reader(self._finish_graph(read_matrix(matrix), self.start, self.end))
        else:
            targets, sources = np.nonzero((matrix > -np.inf).reshape(-1, m, m).any(axis=0).T)
            scores = matrix.reshape(*matrix.shape[:-2], m * m).take(sources * m + targets, axis=-1)
            self._init_edges(*map(make_read_only, (sources, targets, scores.astype(float, copy=False))))
        if durations is not None or censored:
            self._init_durations(durations, censored)

    @classmethod
    def from_edges(
        cls,
        sources: ArrayLike,
        targets: ArrayLike,
        scores: ArrayLike,
        *,
        n_states: int,
        start: ArrayLike | None = None,
        end: ArrayLike | None = None,
        silent: ArrayLike | Iterable[int] | None = None,
        labels: Iterable[Label] | None = None,
        states: Iterable[Label] | None = None,
        columns: ArrayLike | Iterable[int | None] | None = None,
        blank_label: Label = None,
        segment_starts: ArrayLike | Iterable[int] | None = None,
        durations: ArrayLike | Sequence[Duration | None] | None = None,
        censored: bool = False,
    ) -> Chain:
        """Build a sparse chain from an edge list, in linear time.

        Parameters
        ----------
        sources, targets : array_like of int, shape (E,)
            The state that each edge leaves, and the state that it enters.
        scores : array_like, shape (E,) or (n - 1, E)
            The log score of each edge, optionally for each step.
        n_states : int
        start, end, silent, labels, states, columns, blank_label, segment_starts, durations, censored
            As for `Chain`.

        Returns
        -------
        Chain

        Raises
        ------
        ValueError
            If an edge is repeated or out of range, or as for `Chain`.
        """
        chain = cls.__new__(cls)
        chain._init_states(as_integer(n_states, "n_states"), silent, labels, states)
        chain._init_segments(blank_label, segment_starts)
        sources, targets = as_states(sources, "sources", n_states), as_states(targets, "targets", n_states)
        check_shape(targets, "targets", sources.shape)
        scores = check_scores(as_floats(scores, "scores", sources.shape, ("n - 1", len(sources))), "scores")
        chain._init_vectors(start, end, columns)
        chain._init_edges(sources, targets, scores)
        chain._set_attributes(_from_edges=True)
        if durations is not None or censored:
            chain._init_durations(durations, censored)
        return chain

    @property
    def edge_scores(self) -> Array:
        """The transition scores as (E,) or (n - 1, E), in the order of `edges`."""
        return self._scores

    @functools.cached_property
    def transitions(self) -> Array | None:
        """The matrix passed to the constructor, or None for a chain from `from_edges`."""
        if self._from_edges:
            return None
        matrix = np.full((*self._scores.shape[:-1], self.n_states, self.n_states), -np.inf)
        matrix[..., self.edges[0], self.edges[1]] = self._scores
        return make_read_only(matrix)

    def expected_counts(
        self,
        xs: InputBatch,
        *,
        constraints: Iterable[Constraints] | None = None,
        weights: ArrayLike | Iterable[float] | None = None,
        lengths: Lengths | None = None,
        threads: int | None = None,
    ) -> Counts:
        """Compute the gradient of the weighted sum of each input's log Z, in one forward-backward pass.

        An input with no path has a log Z of -inf and a gradient of 0.

        Parameters
        ----------
        xs, constraints, lengths, threads
            As for `decode_batch`.
        weights : array_like, shape (inputs,), optional
            The non-negative weight of each input. By default, 1.

        Returns
        -------
        Counts
            `emissions` is the gradient for the scores: the posteriors by column, times the input's weight. Like `xs`,
            it is an array, with zeros for padding, or a list. `transitions` has the shape of `edge_scores`. If the
            inputs have their own transitions, it is a list with the unpadded shape of each input's. `durations` is the
            gradient for the duration scores.

        Raises
        ------
        InvalidInputError
            For the first invalid input, with its `index`.
        """
        batch = Batch(self, xs, constraints, lengths, threads)
        chunks = read_all_inputs(batch)
        graph, *other_graphs = set().union(*(chunk.get_graphs() for chunk in chunks)) or [self._graph]
        if other_graphs:
            raise ValueError("either every input brings its own transitions, or none does: split the batch")
        sizes, widths, by_step = np.concatenate(
            [np.zeros((0, 3), np.int64), *(chunk.get_shapes() for chunk in chunks)]
        ).T
        weights = as_weights(weights, len(sizes))

        padded = batch.inputs.xs if isinstance(batch.inputs.xs, np.ndarray) and batch.inputs.xs.ndim == 3 else None
        starts = np.append(0, np.cumsum(sizes if padded is None else np.full(len(sizes), padded.shape[1])))
        width = int(widths.max(initial=0)) if padded is None else padded.shape[2]
        require_memory(8.0 * starts[-1] * width, "split the batch")
        gradients = np.zeros((starts[-1], width))
        step_rows = np.where(by_step, sizes - 1, 1) if graph is not self._graph else (self._required_length or 1) - 1
        source = self._reader.source
        counts = compute_expected_counts(
            graph,
            chunks,
            weights,
            lambda first: ScoreGradients(source, gradients, starts[first:]),
            batch.threads,
            step_rows,
        )
        if counts.sink_scale != 1:
            gradients *= counts.sink_scale

        emissions: Any = gradients if padded is None else gradients.reshape(padded.shape)
        if padded is None and not batch.inputs.was_concatenated:
            emissions = [
                block[:, :input_width]
                for block, input_width in zip(np.split(gradients, starts[1:-1]), widths, strict=False)
            ]
        if self._expansion is not None:
            start, edges, end, durations = self._expansion.fold_counts(counts.start, counts.edges, counts.end)
            return add_duration_counts(Counts(start, edges, end, emissions, counts.log_likelihoods), durations)
        transitions: Any = self._restore_edge_order(counts.edges, graph)
        if not isinstance(step_rows, int):
            blocks = np.split(transitions, np.cumsum(step_rows)[:-1])
            transitions = [block if varies else block[0] for block, varies in zip(blocks, by_step, strict=True)]
        return Counts(counts.start, transitions, counts.end, emissions, counts.log_likelihoods)

    def _restore_edge_order(self, counts: Array, graph: Graph) -> Array:
        """Convert counts from the graph's edge order to the order and shape of the caller's transition scores."""
        indices, size = graph.order, graph.n_edges
        if not graph.varying:
            indices, size = np.flatnonzero(self._scores > -np.inf)[indices], len(self._scores)
        reordered = np.zeros((*counts.shape[:-1], size))
        reordered[..., indices] = counts
        return (
            reordered
            if graph is self._graph or self._from_edges
            else reordered.reshape(-1, self.n_states, self.n_states)
        )

    def _count_transitions(self) -> int:
        return self._graph.n_edges if self._expansion is None else int(np.count_nonzero(self._scores > -np.inf))

    def __reduce__(self) -> tuple[Any, ...]:
        names = "start", "end", "silent", "labels", "states", "columns", "blank_label", "segment_starts"
        options = {name: getattr(self, name) for name in names}
        if self.durations is not None:
            options.update(durations=self.durations, censored=self.censored)
        build = functools.partial(type(self).from_edges, n_states=self.n_states, **options)
        return build, (*self.edges, self._scores), {"_from_edges": self._from_edges}

    @functools.cached_property
    def _scores(self) -> Array:
        """The scores in the order of `edges`. A chain from one matrix has them only in its graph."""
        return cast("Array", self._graph.arrays.weights)

    def _init_vectors(self, start: Any, end: Any, columns: Any) -> None:
        shape = (self.n_states,)
        self._set_attributes(
            start=make_read_only(np.zeros(shape))
            if start is None
            else check_scores(as_floats(start, "start", shape), "start"),
            end=None if end is None else check_scores(as_floats(end, "end", shape), "end"),
            columns=None if columns is None else as_columns(columns, self.silent),
        )

    def _init_edges(self, sources: Array, targets: Array, scores: Array) -> None:
        self._set_attributes(edges=(sources, targets), _scores=scores)
        if scores.ndim == 2:
            graph = self._make_varying_graph(sources, targets)
            in_order = (np.diff(graph.order) == 1).all()
            self._set_attributes(_steps=scores if in_order else scores.take(graph.order, axis=1))
            self._set_attributes(_required_length=len(scores) + 1)
        else:
            graph = self._make_graph(sources, targets, scores, self.start, self.end)  # also validates -inf edges
            if not is_in_range(scores, -sys.float_info.max, MAX_SCORE):
                used = scores > -np.inf
                graph = self._make_graph(sources[used], targets[used], scores[used], self.start, self.end)
        self._init_reader(graph)

    def _init_reader(self, graph: Graph) -> None:
        convert = functools.partial(as_scores, self.silent, self.columns)
        self._set_attributes(_graph=graph, _reader=ScoreReader(graph, ColumnMap(graph, self.columns), convert))

    def _init_durations(self, durations: Any, censored: bool) -> None:
        """Replace the graph, its reader and the label encoder by those of the expanded graph."""
        expansion = Expansion(self, self._label_encoder, durations, censored)
        # Their defaults are computed from the attributes that are replaced.
        self._set_attributes(labels=self.labels, edges=self.edges, _scores=self._scores)
        self._set_attributes(durations=expansion.durations, censored=bool(censored), _expansion=expansion)
        convert = functools.partial(as_scores, self.silent, self.columns)
        reader = ScoreReader(expansion.graph, expansion.column_map, convert)
        self._set_attributes(_graph=expansion.graph, _reader=reader, _label_encoder=expansion.encoder)
        self._set_attributes(_paths_factory=PathsFactory(Paths, expansion.encoder))

    def _make_varying_graph(self, sources: Array, targets: Array) -> Graph:
        if self.silent.any():
            raise ValueError(
                "silent states cannot be combined with transitions that vary by step, which have no scores "
                "before the first position or after the last: remove one of the two"
            )
        return self._make_graph(sources, targets, None, self.start, self.end)

    def _is_single_input(self, shape: tuple[int, ...]) -> bool:
        return len(shape) <= 2

    def _has_graph(self, graph: Graph) -> bool:
        return graph is self._graph or (self._reader.pairs is not None and graph is self._reader.pairs.graph)

    def _read_input(self, x: Any, copy_input: bool, first_step: int | None) -> Trellis:
        if isinstance(x, tuple) and is_pair(x):
            pairs = self._reader.pairs or self._create_pair_reader()
            return self._read_pair_chunk(pairs, x[0], x[1], copy_input) if first_step else pairs.read(x, copy_input)
        trellis = self._reader.read(x, copy_input)
        if self._steps is None:
            return trellis
        end_position = (first_step or 0) + trellis.length
        if end_position > len(self._steps) + 1 or (first_step is None and end_position <= len(self._steps)):
            raise InvalidInputError(
                f"the transitions have {len(self._steps)} steps, for {len(self._steps) + 1} positions, "
                f"but the input has {end_position}"
            )
        return trellis.with_step_weights(self._steps, first_step or 0)

    def _read_pair_chunk(self, pairs: PairReader, scores: Any, transitions: Any, copy_input: bool) -> Trellis:
        """Read a stream's chunk after the first, which has a transition into each of its positions."""
        weights = as_array(transitions, "transitions")
        step_shape = self.edges[0].shape if self._from_edges else (self.n_states,) * 2
        if weights.ndim <= len(step_shape):
            return pairs.read((scores, weights), copy_input)
        if weights.shape != (len(scores), *step_shape):
            raise InvalidInputError(
                f"after a stream's first chunk, transitions has one step per position, so it must have shape "
                f"{(len(scores), *step_shape)}, not {weights.shape}"
            )
        steps = check_scores(as_floats(weights, "transitions", weights.shape), "transitions").reshape(len(weights), -1)
        return pairs.read((scores, weights[0]), copy_input).with_step_weights(steps.take(pairs.graph.order, axis=1), 1)

    def _create_pair_reader(self) -> PairReader:
        """Create the reader for (scores, transitions) inputs, whose transitions may use any edge."""
        if self.durations is not None:
            raise InvalidInputError(
                "an input cannot bring its own transitions to a chain with durations: pass only scores"
            )
        m = self.n_states
        graph = self._make_varying_graph(*(self.edges if self._from_edges else np.divmod(np.arange(m * m), m)))
        shape = (graph.n_edges,) if self._from_edges else (m, m)
        convert = functools.partial(as_pair, self.silent, self.columns, shape)
        reader = PairReader(graph, self._reader.source, len(shape), convert)
        self._reader.pairs = vars(self).setdefault("_pairs", reader)  # another thread may have set it
        return self._reader.pairs


def create_validated_chain(
    sources: Array,
    targets: Array,
    scores: Array,
    start: Array,
    end: Array,
    labels: Array,
    columns: Array,
    blank_label: Label,
) -> Chain:
    """Return `Chain.from_edges` of arrays that are valid by construction, without validating or copying them.

    `sources`, `targets` and `columns` are int32, and `scores` are finite. The caller must not modify them afterwards.
    """
    chain = Chain.__new__(Chain)
    chain._init_states(len(labels), None, labels, None)
    chain._init_segments(blank_label, None)
    for array in sources, targets, scores, start, end, columns:
        array.setflags(write=False)
    chain._set_attributes(
        edges=(sources, targets), _scores=scores, start=start, end=end, columns=columns, _from_edges=True
    )
    chain._init_reader(chain._make_graph(sources, targets, scores, start, end))
    return chain
