"""Directed acyclic graphs with a score on each edge: splice graphs, word lattices and tokenizations."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, cast, overload

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine.enumeration.dag import count_nodes, create_dag_graph, list_edge_values
from kbest._engine.forward_backward.forward import compute_log_z
from kbest._engine.kernels.weights import skip_layout
from kbest._engine.results import PathsFactory
from kbest._engine.trellis.lattice import create_lattice_trellis
from kbest._engine.trellis.predecessors import SilentCycleError
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_floats, as_list, as_states, check_scores, check_shape
from kbest._support.checks import as_integer, check_choice
from kbest._support.frames import is_series, list_column
from kbest._support.limits import MAX_STATES
from kbest.definitions.labels import LabelEncoder
from kbest.errors import NoPathError
from kbest.inference.decoding import DecodeOptions, Seed, draw_paths
from kbest.inference.paths import Paths
lazy from kbest.models.chain import Chain

type DagDistinct = Literal["path", "output"]

_INITIAL_ITERATOR_K = 16
_BLANK_LABEL = -1


@export_from("kbest")
class Dag:
    """A directed acyclic graph with a log score on each edge. Its paths lead from the node `start` to the node `end`.

    Parameters
    ----------
    sources, targets : array_like of int, shape (E,)
        The nodes of each edge, as non-negative integers in any order. Parallel edges are allowed.
    scores : array_like of float, shape (E,)
        The log score of each edge, where -inf removes it.
    labels : iterable of shape (E,), optional
        A hashable label for each edge, or None for an edge that adds nothing to a path's `output`. In a
        column of a data frame, null and NaN are None.
    start : int, default 0
        The first node of every path.
    end : int, optional
        The last node of every path. The default is the highest node.

    Raises
    ------
    ValueError
        If the edges form a cycle, a score is NaN or +inf, the shapes differ, or the highest node plus the number of
        edges reaches 10 million.

    Examples
    --------
    >>> dag = kbest.Dag([0, 1, 0], [1, 2, 2], [-1.0, -1.0, -1.5], labels=["a", "b", "ab"])
    >>> [(path.output, path.score) for path in dag.decode(5)]
    [(('ab',), -1.5), (('a', 'b'), -2.0)]
    """

    def __init__(
        self,
        sources: ArrayLike,
        targets: ArrayLike,
        scores: ArrayLike,
        labels: Iterable[Hashable] | None = None,
        start: int = 0,
        end: int | None = None,
    ) -> None:
        self.sources = as_states(sources, "sources", MAX_STATES, "node")
        self.targets = as_states(targets, "targets", MAX_STATES, "node")
        check_shape(self.targets, "targets", self.sources.shape)
        self.scores = check_scores(as_floats(scores, "scores", self.sources.shape), "scores")
        labels = list_column(labels) if is_series(labels) else labels
        self.labels = (None,) * len(self.sources) if labels is None else tuple(as_list(labels, "labels"))
        if len(self.labels) != len(self.sources):
            raise ValueError(
                f"labels must have one item for each of the {len(self.sources)} edges, not {len(self.labels)}"
            )
        self.node_count = count_nodes(self.sources, self.targets)
        self.start = as_integer(start, "start", 0, self.node_count - 1)
        self.end = self.node_count - 1 if end is None else as_integer(end, "end", 0, self.node_count - 1)

        try:
            graph = create_dag_graph(self.sources, self.targets, self.scores, self.node_count, self.start, self.end)
        except SilentCycleError as error:
            nodes = [state for state in error.args if state < self.node_count]
            raise ValueError(f"the edges form a cycle: {' -> '.join(map(str, [*nodes, nodes[0]]))}") from None
        skip_layout(graph)
        self._trellis = create_lattice_trellis(
            graph, np.array([0, graph.n_states], np.int32), np.zeros(graph.n_states), 0
        )
        self._arrays = graph.arrays
        encoder = LabelEncoder(range(1), self._arrays.label)
        encoder.silent_order = graph.silent_states
        self._factory = PathsFactory(Paths, encoder)

    def __repr__(self) -> str:
        return f"<Dag: {self.node_count:,} nodes, {len(self.sources):,} edges>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sources, self.targets, self.scores, self.labels, self.start, self.end)

    def decode(self, k: int | None = None, within: float | None = None, distinct: DagDistinct = "path") -> DagPaths:
        """Find the k best paths, or all paths if there are fewer.

        Parameters
        ----------
        k : int, optional
            The number of paths. The default is 1, or with `within` all paths that it admits.
        within : float, optional
            Return only the paths whose score is at most this far below the best.
        distinct : {"path", "output"}, default "path"
            With "output", return the best path of each of the k best outputs. That takes time in proportion to the
            number of edges times the length of the longest output.

        Returns
        -------
        DagPaths
            The paths, best first.

        Raises
        ------
        NoPathError
            If no path leads from `start` to `end`.
        """
        check_choice("distinct", distinct, ("path", "output"))
        if distinct == "output":
            chain, x, _ = self._output_chain
            return DagPaths(self, chain.decode(x, k, within=within, distinct="labelling"))
        options = DecodeOptions(self._factory, k, "lazy", "path", within, False, False)
        return self._run_search(options.decode_single, self._trellis)

    def iter_paths(self, within: float | None = None, distinct: DagDistinct = "path") -> Iterator[DagPath]:
        """Iterate over the paths in the order of `decode`, without choosing k in advance.

        Parameters
        ----------
        within, distinct
            As for `decode`.

        Returns
        -------
        iterator of DagPath

        Raises
        ------
        NoPathError
            If no path leads from `start` to `end`.
        """

        def iter_from(paths: DagPaths, k: int) -> Iterator[DagPath]:
            yield from paths
            while len(paths) == k:  # The result for a smaller k is a prefix of that for a larger one.
                paths = self.decode(4 * k, within, distinct)
                yield from paths[k:]
                k *= 4

        return iter_from(self.decode(_INITIAL_ITERATOR_K, within, distinct), _INITIAL_ITERATOR_K)

    def sample_paths(self, k: int, *, replace: bool = True, seed: Seed | None = None) -> DagPaths:
        """Draw k paths in proportion to the exponentials of their scores.

        Parameters
        ----------
        k : int
            The number of paths.
        replace : bool, default True
            Whether a path may be drawn again. If not, fewer than k are returned where fewer exist.
        seed : optional
            Anything that `numpy.random.default_rng` takes.

        Returns
        -------
        DagPaths
            The paths, in the order drawn.

        Raises
        ------
        NoPathError
            If no path leads from `start` to `end`.
        """
        return self._run_search(draw_paths, self._factory, self._trellis, k, replace, seed)

    def log_likelihood(self) -> float:
        """Compute the log of the sum over all paths.

        Returns
        -------
        float
            It is -inf if there is no path.
        """
        return compute_log_z(self._trellis)

    def compute_edge_posteriors(self) -> Array:
        """Compute the probability that the path uses each edge, by the forward-backward algorithm.

        Returns
        -------
        ndarray of shape (E,)

        Raises
        ------
        NoPathError
            If no path leads from `start` to `end`.
        """
        self.decode()  # Without a path, the counts would be 0.
        chain = self._create_chain(*self._get_transitions(), self._arrays.label < 0)
        state_posteriors = np.bincount(self._arrays.targets, chain.expected_counts([np.zeros((1, 1))]).transitions)
        return np.minimum(state_posteriors[self.node_count : self.node_count + len(self.scores)], 1)

    def _run_search[**Parameters](
        self, search: Callable[Parameters, Paths], *arguments: Parameters.args, **options: Parameters.kwargs
    ) -> DagPaths:
        try:
            return DagPaths(self, search(*arguments, **options))
        except NoPathError as error:
            error.__notes__ = [f"no path of edges with finite scores leads from start={self.start} to end={self.end}"]
            raise

    def _get_transitions(self) -> tuple[Array, Array, Array]:
        return self._arrays.sources, self._arrays.targets, cast(Array, self._arrays.weights)

    def _create_chain(
        self, sources: Array, targets: Array, weights: Array, silent: Array, labels: list[int] | None = None
    ) -> Chain:
        columns = np.zeros(len(silent), int)
        return Chain.from_edges(
            sources,
            targets,
            weights,
            n_states=len(silent),
            start=self._arrays.start,
            end=self._arrays.end,
            silent=silent,
            labels=labels,
            columns=columns,
        )

    @functools.cached_property
    def _output_chain(self) -> tuple[Chain, Array, dict[Hashable, int]]:
        """A chain whose labellings are the outputs, its input, and its label for each of the DAG's labels.

        Each labelled edge emits, and the exit state pads every output to the length of the longest.
        """
        indices = {label: index for index, label in enumerate(dict.fromkeys(self.labels))}
        is_labelled = np.array([label is not None for label in self.labels], bool)
        lengths = np.where(self.scores > -np.inf, is_labelled, -np.inf)
        max_length = round(Dag(self.sources, self.targets, lengths, None, self.start, self.end).decode().scores[0])
        silent = np.concatenate([np.ones(self.node_count, bool), ~is_labelled, [False, False]])
        labels = [*[_BLANK_LABEL] * self.node_count, *map(indices.__getitem__, self.labels), _BLANK_LABEL, _BLANK_LABEL]
        sources, targets, weights = self._get_transitions()
        self_loop = np.array([len(silent) - 1], np.int32)  # of the exit state
        edges = np.append(sources, self_loop), np.append(targets, self_loop), np.append(weights, 0.0)
        return self._create_chain(*edges, silent, labels), np.zeros((max_length + 2, 1)), indices

    def _compute_output_log_score(self, output: tuple[Hashable, ...]) -> float:
        chain, x, indices = self._output_chain
        labelling = [_BLANK_LABEL, *map(indices.__getitem__, output)]
        return chain.labelling_log_likelihood(x, labelling + [_BLANK_LABEL] * (len(x) - len(labelling)))


@export_from("kbest")
class DagPaths(Sequence["DagPath"]):
    """A sequence of `DagPath`: best first, or samples in the order drawn. A `Dag` creates it."""

    def __init__(self, dag: Dag, paths: Paths) -> None:
        self.dag, self._paths = dag, paths

    @property
    def scores(self) -> Array:
        """The sum of each path's edge scores, as (k,) float64."""
        return self._paths.scores

    @property
    def probabilities(self) -> Array:
        """The probability of each path, among all paths of the graph."""
        return self._paths.probabilities

    @property
    def log_probabilities(self) -> Array:
        """The natural logs of `probabilities`, which underflow on a large graph."""
        return self._paths.log_probabilities

    @property
    def mass(self) -> float:
        """The total probability of these paths, each counted once."""
        return self._paths.mass

    @property
    def outputs(self) -> list[tuple[Hashable, ...]]:
        """Each path's `output`."""
        return list_edge_values(self._paths, self._paths._get_set_ranks(), self.dag.node_count, self.dag.labels)

    @property
    def output_probabilities(self) -> Array:
        """For each path, the total probability of all paths with its output. Each distinct output takes one pass."""
        outputs = self.outputs
        log_scores = {output: self.dag._compute_output_log_score(output) for output in set(outputs)}
        return np.exp(np.minimum(np.array([log_scores[output] for output in outputs]) - self.dag.log_likelihood(), 0))

    def __len__(self) -> int:
        return len(self._paths)

    @overload
    def __getitem__(self, index: int) -> DagPath: ...
    @overload
    def __getitem__(self, index: slice) -> DagPaths: ...
    def __getitem__(self, index: int | slice) -> DagPath | DagPaths:
        if isinstance(index, slice):
            return DagPaths(self.dag, self._paths[index])
        return DagPath(self, self._paths._get_set_ranks().index(self._paths[index]._rank))

    def __iter__(self) -> Iterator[DagPath]:
        return (DagPath(self, index) for index in range(len(self._paths)))

    def __repr__(self) -> str:
        return f"<DagPaths: {len(self):,}, scoring {np.array2string(self.scores, threshold=6)}>"

    def _list_edge_values[Value](self, index: int, values: Sequence[Value]) -> tuple[Value, ...]:
        return list_edge_values(self._paths, [self._paths._get_set_ranks()[index]], self.dag.node_count, values)[0]


@export_from("kbest")
class DagPath:
    """One path of a `DagPaths`, created by indexing it."""

    def __init__(self, paths: DagPaths, index: int) -> None:
        self._result, self._index = paths, index

    @property
    def score(self) -> float:
        """The sum of its edges' log scores."""
        return self._result._paths[self._index].score

    @property
    def probability(self) -> float:
        """Its probability, among all paths of the graph."""
        return self._result._paths[self._index].probability

    @property
    def edges(self) -> Array:
        """Its edges in order, as indices into the arrays of the `Dag`."""
        return np.array(self._result._list_edge_values(self._index, range(len(self._result.dag.labels))), np.intp)

    @property
    def nodes(self) -> Array:
        """Its nodes in order, from `start` to `end`."""
        return np.insert(self._result.dag.targets[self.edges], 0, self._result.dag.start)

    @property
    def output(self) -> tuple[Hashable, ...]:
        """The labels of its edges in order, without None."""
        return self._result._list_edge_values(self._index, self._result.dag.labels)

    def __eq__(self, other: object) -> bool:
        """Two paths are equal if they have the same rank in the same result."""
        return isinstance(other, DagPath) and self._result._paths[self._index] == other._result._paths[other._index]

    def __hash__(self) -> int:
        return hash(self._result._paths[self._index])

    def __repr__(self) -> str:
        return f"<DagPath: score {self.score:.6g}>"
