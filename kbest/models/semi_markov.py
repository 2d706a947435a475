"""Expands a chain with durations into a graph in which each segmentation is one path."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from kbest._engine.trellis.expanded import ExpandedColumnMap
from kbest._engine.trellis.graph import Graph, GraphArrays
from kbest._support.arrays import Array, as_array, as_floats, check_scores, check_shape
from kbest.definitions.durations import (
    MAX_DURATION,
    Duration,
    Durations,
    LengthGraph,
    check_length_count,
    expand_duration,
    expand_length_scores,
)
from kbest.definitions.labels import LabelEncoder


class _Chain(Protocol):
    """The attributes of a `Chain` that its expansion reads."""

    silent: Array
    start: Array
    end: Array | None
    columns: Array | None

    @property
    def states(self) -> tuple[Any, ...]: ...
    @property
    def edges(self) -> tuple[Array, Array]: ...
    @property
    def edge_scores(self) -> Array: ...


def _as_durations(value: Any, silent: Array, names: Sequence[Any]) -> Durations:
    """Return a read-only table of log scores, or a tuple with a Duration or None for each state."""
    m = len(silent)
    if isinstance(value, Duration):
        raise TypeError(f"durations needs one item for each state, not one Duration: pass [duration] * {m}")
    if not (isinstance(value, list | tuple) and any(isinstance(item, Duration | None) for item in value)):
        table = as_array(value, "durations")
        check_shape(table, "durations", (m, "max_length"))
        if not 1 <= table.shape[1] <= MAX_DURATION:
            raise ValueError(
                f"durations must have 1 to {MAX_DURATION:,} columns, one per length, not {table.shape[1]:,}"
            )
        check_length_count(table.size)
        return check_scores(as_floats(table, "durations", table.shape), "durations")
    if len(value) != m:
        raise ValueError(f"durations must have one item for each of the {m} states, not {len(value)}")
    for state, item in enumerate(value):
        if not isinstance(item, Duration | None):
            raise TypeError(f"durations[{state}] must be a Duration or None, like the other items, not {item!r:.60}")
        if item is not None and silent[state]:
            raise ValueError(f"durations[{state}] must be None, since state {names[state]!r} is silent")
    check_length_count(sum(1 if item is None else item.size for item in value))
    return tuple(value)


def _check_options(chain: _Chain, durations: Any, censored: bool) -> None:
    if not isinstance(censored, bool | np.bool_):
        raise TypeError(f"censored must be True or False, not {censored!r:.60}")
    if durations is None:
        raise ValueError("censored=True applies to the last segment's duration: pass durations, or omit censored")
    if chain.edge_scores.ndim == 2:
        raise ValueError("durations cannot be combined with transitions that vary by step: remove one of the two")
    if censored and chain.end is not None:
        for state in np.flatnonzero(chain.silent & (chain.end > -np.inf))[:1]:
            raise ValueError(
                f"with censored=True a path ends inside a segment, so end must be -inf for the silent state "
                f"{chain.states[state]!r}, not {chain.end[state]}"
            )


class Expansion:
    """The expanded graph of a chain with durations.

    Each state becomes a run of states that count a segment's positions. An emitting state also gets a silent exit
    state, so that the number of edges is the sum of those for the lengths and the transitions, and not their product.
    """

    def __init__(self, chain: _Chain, encoder: LabelEncoder, durations: Any, censored: bool) -> None:
        _check_options(chain, durations, censored)
        self.durations = durations = _as_durations(durations, chain.silent, chain.states)
        self._censored, is_emitting = censored, ~chain.silent
        self._runs = runs = [_expand_state(durations, state, flag) for state, flag in enumerate(is_emitting.tolist())]
        sizes, entry_scores = np.array([run.size for run in runs]), np.array([run.entry_score for run in runs])
        self._offsets = offsets = np.append(0, np.cumsum(sizes))
        firsts, exit_count = offsets[:-1], np.count_nonzero(is_emitting)
        self._exits = exits = np.where(is_emitting, offsets[-1] - 1 + np.cumsum(is_emitting), firsts)

        with np.errstate(over="ignore"):  # two masks of -1e308 add up to -inf
            edge_scores, start_scores = chain.edge_scores + entry_scores[chain.edges[1]], chain.start + entry_scores
        self._is_edge_used = used = edge_scores > -np.inf
        model_sources, model_targets = chain.edges[0][used], chain.edges[1][used]
        edges = [(exits[model_sources], firsts[model_targets], edge_scores[used])]
        for run, first, exit_state in zip(runs, firsts.tolist(), exits.tolist(), strict=True):
            edges.append(
                (run.sources + first, np.where(run.targets < run.size, run.targets + first, exit_state), run.scores)
            )
        start, end = np.full((2, offsets[-1] + exit_count), -np.inf)
        start[firsts] = start_scores
        model_end = np.where(is_emitting, 0.0, -np.inf) if chain.end is None else chain.end
        if censored:
            end[: offsets[-1]] = np.repeat(model_end, sizes)
        else:
            end[exits] = model_end
        labels = np.concatenate([np.repeat(encoder.state_labels, sizes), np.full(exit_count, -1)], dtype=np.int32)
        sources, targets, scores = map(np.concatenate, zip(*edges, strict=True))
        self.graph = Graph(GraphArrays(sources, targets, scores, start, end, labels))
        self.column_map = ExpandedColumnMap(self.graph, offsets, chain.columns)

        has_duration = is_emitting if isinstance(durations, np.ndarray) else [item is not None for item in durations]
        is_start = _find_repeatable_states(model_sources, model_targets, chain.silent) & has_duration
        self.encoder = self._expand_encoder(encoder, is_start)

    def fold_counts(self, start: Array, edges: Array, end: Array) -> tuple[Array, Array, Array, Array]:
        """Convert the graph's expected counts to those of the model's starts, edges, ends and lengths."""
        counts = np.empty(len(edges))
        counts[self.graph.order] = edges
        transitions = np.zeros(len(self._is_edge_used))
        stop = np.count_nonzero(self._is_edge_used)
        transitions[self._is_edge_used] = counts[:stop]
        table = self.durations
        width = table.shape[1] if isinstance(table, np.ndarray) else max(run.size for run in self._runs)
        lengths = np.zeros((len(self._runs), width))
        for state, run in enumerate(self._runs):
            run_counts, stop = counts[stop : stop + len(run.scores)], stop + len(run.scores)
            if self.durations[state] is not None:
                censored_counts = end[self._offsets[state] : self._offsets[state + 1]]
                lengths[state, : run.size] = _count_lengths(run, run_counts, censored_counts)
        end = np.add.reduceat(end[: self._offsets[-1]], self._offsets[:-1]) if self._censored else end[self._exits]
        return start[self._offsets[:-1]], transitions, end, lengths

    def _expand_encoder(self, encoder: LabelEncoder, is_start: Array) -> LabelEncoder:
        expanded = copy.copy(encoder)
        expanded.model_states, expanded.model_state_labels = self.column_map.model_states, encoder.state_labels
        expanded.state_labels, expanded.silent_order = self.graph.arrays.label, self.graph.silent_states
        vars(expanded).pop("characters", None)  # it is cached, and depends on `state_labels`
        if encoder.segment_starts is not None:
            is_start = is_start | encoder.segment_starts.view(bool)
        if is_start.any():
            expanded.segment_starts = np.zeros(self.graph.n_states, np.uint8)
            expanded.segment_starts[self._offsets[:-1]] = is_start
        return expanded


_SILENT_RUN = LengthGraph(1, 0.0, np.zeros(0, int), np.zeros(0, int), np.zeros(0))
_SINGLE_POSITION_RUN = expand_length_scores(np.zeros(1))


def _expand_state(durations: Durations, state: int, is_emitting: bool) -> LengthGraph:
    duration = durations[state]
    if not is_emitting:
        return _SILENT_RUN
    if duration is None:
        return _SINGLE_POSITION_RUN
    if isinstance(duration, Duration):
        return expand_duration(duration, f"durations[{state}]")
    if duration.max() == -np.inf:
        return _SINGLE_POSITION_RUN._replace(entry_score=-np.inf)
    return expand_length_scores(duration)


def _find_repeatable_states(sources: Array, targets: Array, silent: Array) -> Array:
    """Return a mask of the states that can follow themselves, directly or through silent states."""
    is_repeatable = np.zeros(len(silent), bool)
    is_repeatable[sources[sources == targets]] = True
    is_indirect = silent[sources] | silent[targets]
    successors = defaultdict(set)
    for source, target in zip(sources[is_indirect].tolist(), targets[is_indirect].tolist(), strict=True):
        successors[source].add(target)
    for state in [state for state in successors if not silent[state]]:
        visited, frontier = set[int](), {state}
        while frontier and not is_repeatable[state]:
            is_repeatable[state] = any(state in successors[source] for source in frontier)
            frontier = {target for source in frontier for target in successors[source] if silent[target]} - visited
            visited |= frontier
    return is_repeatable


def _count_lengths(run: LengthGraph, edge_counts: Array, censored_counts: Array) -> Array:
    """Return the expected count of each length. A censored segment is distributed over the lengths that it may have."""
    is_exit = run.targets == run.size
    log_survival = np.append(0, np.cumsum(run.scores[: run.size - 1]))
    log_hazards, counts = np.full(run.size, -np.inf), np.zeros(run.size)
    log_hazards[run.sources[is_exit]], counts[run.sources[is_exit]] = run.scores[is_exit], edge_counts[is_exit]
    log_hazards[-1] = 0  # with a geometric tail, the last length stands for all greater ones too
    with np.errstate(divide="ignore"):
        log_weights = np.logaddexp.accumulate(np.log(censored_counts) - log_survival)
    return counts + np.exp(log_weights + log_survival + log_hazards)
