"""Lattices: chains whose candidates differ from step to step, as in map matching."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
lazy from numpy.typing import ArrayLike

from kbest._engine.forward_backward import forward
from kbest._engine.forward_backward.posteriors import compute_cell_posteriors
from kbest._engine.kernels.weights import skip_layout
from kbest._engine.results import PathsFactory
from kbest._engine.trellis.lattice import create_lattice_graph, create_lattice_trellis, index_candidates, read_steps
from kbest._engine.trellis.predecessors import PredecessorLists, read_edges
from kbest._engine.trellis.trellis import Trellis
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_array, as_floats, as_list, check_scores
from kbest._support.checks import as_integer, check_length, check_ordered
from kbest.definitions.labels import Label, LabelEncoder, as_names
from kbest.errors import NoPathError
from kbest.inference.constraints import Constraints, make_mask, resolve_constraints
from kbest.inference.decoding import DecodeOptions, Distinct, PathIterator, Seed, draw_paths
from kbest.inference.paths import Path, Paths


@export_from("kbest")
class Lattice:
    """Candidates that differ by step, with log scores where -inf forbids.

    A state is a candidate's index within its step. A lattice copies its input, so its methods take no `x`. Time and
    memory are linear in the candidates and transitions, with no padding.

    Parameters
    ----------
    scores : iterable of array_like
        `scores[t]` has shape (m_t,), for the m_t candidates of step t.
    transitions : iterable of array_like
        `transitions[t]` has shape (m_t, m_t+1), from step t to the next.
    labels : iterable of iterable, optional
        For each step, a string or an integer per candidate, such as road IDs. By default, the candidate's index.

    Raises
    ------
    ValueError
        If a shape is wrong, or a score is NaN or at least 1e38.

    Examples
    --------
    >>> kbest.Lattice([[0, -1], [0]], [[[-3], [0]]], [["A1", "B2"], ["C3"]]).decode(2).labellings
    [('B2', 'C3'), ('A1', 'C3')]
    """

    def __init__(
        self,
        scores: Iterable[ArrayLike],
        transitions: Iterable[ArrayLike],
        labels: Iterable[Iterable[Label]] | None = None,
    ) -> None:
        check_ordered(scores, "scores")
        check_ordered(transitions, "transitions")
        scores, transitions = list(scores), list(transitions)
        check_length(len(scores))
        if len(transitions) != len(scores) - 1:
            raise ValueError(
                f"{len(scores)} steps need {len(scores) - 1} arrays of transitions, not {len(transitions)}"
            )
        arrays = read_steps(scores, transitions) or read_steps(*_as_arrays(scores, transitions))
        if arrays is None:
            raise ValueError("scores or transitions were modified while the lattice was reading them")
        self._offsets, self._scores, self._score_offset, lists = arrays
        if not len(self._scores):
            raise NoPathError(0)
        self._label_encoder = _create_label_encoder(self._offsets, labels)
        self._init_trellis(lists)

    def __len__(self) -> int:
        """The number of steps."""
        return len(self._offsets) - 1

    def __repr__(self) -> str:
        graph = self._unconstrained_trellis.graph
        return f"<Lattice: {len(self):,} steps, {graph.n_states:,} candidates, {graph.n_edges:,} transitions>"

    def __getstate__(self) -> dict[str, Any]:
        edges = self._unconstrained_trellis.graph.arrays
        arrays = {
            "_offsets": self._offsets,
            "_scores": self._scores,
            "_edges": [edges.sources, edges.targets, edges.weights],
        }
        return arrays | {"_level": self._score_offset, "_naming": vars(self._label_encoder)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._offsets, self._scores = state["_offsets"], state["_scores"]
        self._score_offset, encoder = state["_level"], state["_naming"]  # in pickles of 0.3, an instance
        self._label_encoder = LabelEncoder.from_attributes(encoder) if isinstance(encoder, dict) else encoder
        self._init_trellis(read_edges(len(self._scores), *state["_edges"]))

    def decode(
        self,
        k: int | None = None,
        *,
        distinct: Distinct = "path",
        within: float | None = None,
        local: bool | range = False,
        constraints: Constraints = None,
    ) -> Paths:
        """Find the k best paths, or all paths if there are fewer.

        Parameters
        ----------
        k, distinct, within, local
            As for `Chain.decode`.
        constraints : mapping, optional
            {step or range: label or set of labels}.

        Returns
        -------
        Paths

        Raises
        ------
        NoPathError
            If no path exists.
        """
        return self._create_options(k, distinct, within, local).decode_single(self._build_trellis(constraints))

    def decode_per_segment(
        self, k: int, distinct: Distinct = "path", *, within: float | None = None, constraints: Constraints = None
    ) -> list[Paths]:
        """Find the best alternatives to each segment of the best path, in one pass.

        Parameters
        ----------
        k, distinct, within
            As for `Chain.decode_per_segment`.
        constraints : mapping, optional
            As for `decode`.

        Returns
        -------
        list of Paths
            For each of the best path's `segments`, the result of `decode` with `local=range(start, stop)`.

        Raises
        ------
        NoPathError
            If no path exists.
        """
        options = self._create_options(as_integer(k, "k", 1), distinct, within, True)
        return options.decode_per_segment(self._build_trellis(constraints))

    def iter_paths(
        self,
        *,
        distinct: Distinct = "path",
        within: float | None = None,
        local: bool | range = False,
        constraints: Constraints = None,
    ) -> Iterator[Path]:
        """Iterate over the paths in the order of `decode`, without choosing k in advance.

        Parameters
        ----------
        distinct, within, local, constraints
            As for `decode`.

        Returns
        -------
        iterator of Path

        Raises
        ------
        NoPathError
            If no path exists.
        """
        return PathIterator(self._create_options(16, distinct, within, local), self._build_trellis(constraints))

    def sample_paths(
        self, k: int, *, replace: bool = True, seed: Seed | None = None, constraints: Constraints = None
    ) -> Paths:
        """Draw k paths in proportion to their probabilities.

        Parameters
        ----------
        k, replace, seed
            As for `Chain.sample_paths`.
        constraints : mapping, optional
            As for `decode`.

        Returns
        -------
        Paths
            In the order drawn.

        Raises
        ------
        NoPathError
            If no path exists.
        """
        return draw_paths(PathsFactory(Paths, self._label_encoder), self._build_trellis(constraints), k, replace, seed)

    def log_likelihood(self, *, constraints: Constraints = None) -> float:
        """Compute the log of the sum over all paths.

        Parameters
        ----------
        constraints : mapping, optional
            As for `decode`.

        Returns
        -------
        float
            -inf if no path exists.

        Raises
        ------
        ValueError
            If a constraint has an unknown label, or a step out of range.
        """
        return forward.compute_log_z(self._build_trellis(constraints)) + self._score_offset

    def posteriors(self, *, constraints: Constraints = None) -> list[Array]:
        """Compute the posterior probability of each candidate.

        Parameters
        ----------
        constraints : mapping, optional
            As for `decode`.

        Returns
        -------
        list of ndarray
            An (m_t,) array for each step.

        Raises
        ------
        NoPathError
            If no path exists.
        """
        cells = compute_cell_posteriors(self._build_trellis(constraints))
        return [cells[start:stop].copy() for start, stop in itertools.pairwise(self._offsets.tolist())]

    def _create_options(self, k: int | None, distinct: str, within: float | None, local: bool | range) -> DecodeOptions:
        return DecodeOptions(PathsFactory(Paths, self._label_encoder), k, "lazy", distinct, within, False, local)

    def _init_trellis(self, lists: PredecessorLists) -> None:
        graph = create_lattice_graph(lists, self._offsets, self._label_encoder.state_labels)
        skip_layout(graph)
        self._unconstrained_trellis = create_lattice_trellis(graph, self._offsets, self._scores, self._score_offset)

    def _build_trellis(self, constraints: Constraints) -> Trellis:
        if constraints is None:
            return self._unconstrained_trellis
        scores = np.where(self._mask_candidates(constraints), self._scores, -np.inf)
        return create_lattice_trellis(self._unconstrained_trellis.graph, self._offsets, scores, self._score_offset)

    def _mask_candidates(self, constraints: Constraints) -> Array:
        """Return whether `constraints` allow each candidate."""
        encoder, sizes = self._label_encoder, np.diff(self._offsets)
        if not isinstance(constraints, Mapping):  # a mask with a column for each label
            mask = make_mask(constraints, len(self), LabelEncoder(encoder.label_names))
            rows = np.arange(len(self)) if mask.rows is None else mask.rows
            return mask.allowed[np.repeat(rows, sizes), encoder.state_labels]
        # Labels may be unique to their step, so a (label sets, labels) mask would be quadratic: list its true cells.
        label_sets, rows = resolve_constraints(constraints, len(self), encoder)
        label_count, rows = len(encoder.label_names), np.repeat(rows.astype(np.int64), sizes)
        cells = [row * label_count + label for row, labels in enumerate(label_sets) for label in labels or ()]
        return (rows == 0) | np.isin(rows * label_count + encoder.state_labels, np.array(cells, np.int64))


def _create_label_encoder(offsets: Array, labels: Iterable[Any] | None) -> LabelEncoder:
    """The engine indexes candidates across all steps, and results index them within each step."""
    indices, max_size = index_candidates(offsets)
    if labels is None:
        encoder = LabelEncoder(range(max_size), indices)
    else:
        encoder = LabelEncoder(_flatten_labels(labels, np.diff(offsets).tolist()))
    encoder.step_offsets, encoder.candidate_dtype = offsets[:-1], np.min_scalar_type(max_size - 1)
    return encoder


def _flatten_labels(labels: Iterable[Any], sizes: list[int]) -> tuple[Any, ...]:
    check_ordered(labels, "labels")
    steps = [step if isinstance(step, list) else as_list(step, f"labels[{t}]") for t, step in enumerate(labels)]
    if len(steps) != len(sizes):
        raise ValueError(f"labels must have a list for each of the {len(sizes)} steps, not {len(steps)}")
    flattened = tuple(itertools.chain.from_iterable(steps))
    if list(map(len, steps)) == sizes and set(map(type, flattened)) <= {str, int}:
        return flattened
    named = (as_names(step, f"labels[{t}]", np.zeros(sizes[t], bool)) for t, step in enumerate(steps))
    return tuple(itertools.chain.from_iterable(named))


def _as_arrays(scores: list[Any], transitions: list[Any]) -> tuple[list[Array], list[Array]]:
    """Convert the steps to validated float64 arrays, or raise ValueError for the first invalid one."""

    def as_score_array(value: Any, name: str, shape: tuple[Any, ...]) -> Array:
        array = as_array(value, name)
        if not array.size and 0 in shape:  # a list cannot have the shape (0, m)
            array = np.zeros(shape)
        if array.dtype == bool:
            raise ValueError(f"{name} must contain log scores, not {array.dtype}")
        return check_scores(as_floats(array, name, shape), name)

    scores = [as_score_array(step, f"scores[{t}]", ("candidates",)) for t, step in enumerate(scores)]
    shapes = itertools.pairwise(map(len, scores))
    return scores, [as_score_array(transitions[t], f"transitions[{t}]", shape) for t, shape in enumerate(shapes)]
