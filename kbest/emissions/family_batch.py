"""The E step of a family on a batch. Short inputs are concatenated in groups, which threads process."""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kbest._engine.forward_backward.emission_counts import EmissionCounts, PosteriorBlocks, ScoreGradients
from kbest._engine.forward_backward.expected_counts import count_chunk_expectations
from kbest._engine.forward_backward.forward import compute_log_likelihoods
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, as_weights
from kbest._support.inputs import add_input_index, get_input_length, zip_with_inputs
from kbest._support.predicates import is_in_range
from kbest._support.threads import map_sequence, resolve_thread_count
from kbest.emissions import blocks
from kbest.emissions.family import Family, Statistics
from kbest.emissions.reader import ConcatenatedInputs, FamilyReader, concatenate_inputs, split_rows
from kbest.inference.batching import raise_first_error
from kbest.inference.expected_counts import FlatCounts, compute_weight_scale
lazy from kbest._engine.trellis.logit_steps import LogitSteps

# A compiled family holds the GIL only between its kernels, so its groups grow up to these limits to amortize that.
_MAX_GROUP_CELLS, _MAX_GROUP_OPERATIONS = 1 << 19, 1 << 23
_MAX_GROUPS_PER_TASK, _MAX_TASK_COUNT_SIZE = 4, 1 << 14
_MAX_RETAINED_CELLS = 1 << 23  # of the rows that are copies of the inputs

type MaskFactory = Callable[[Any, int], Any]


@dataclass(slots=True)
class _Group:
    """The inputs `selection` of a batch, which share one array of densities."""

    selection: slice
    is_precomputed: bool  # otherwise it is one long input, whose densities are computed in blocks on each pass
    may_retain_copy: bool
    inputs: ConcatenatedInputs | None = None


class FamilyBatch:
    """The inputs `xs`, for any reader whose family has the type and shape of this `reader`'s.

    With `retains_rows`, as in training, a group is validated and concatenated only on its first use.
    """

    def __init__(self, reader: FamilyReader, xs: Sequence[Any] | Array, retains_rows: bool) -> None:
        self._xs, self._retains_rows = xs, retains_rows
        ends = [0, *itertools.accumulate(map(len if retains_rows else get_input_length, xs))]
        row_width = reader.family.n_tracks * (1 + reader.family.lags)
        max_length = reader.get_max_precomputed_length(False)
        self._groups = [
            _Group(
                slice(start, stop),
                stop - start > 1 or ends[stop] - ends[start] <= max_length,
                ends[stop] * row_width <= _MAX_RETAINED_CELLS,
            )
            for start, stop in itertools.pairwise(_find_group_boundaries(reader, ends))
        ]
        # A task of several groups saves dispatches, but needs groups of equal cost, and holds all of their counts.
        count_size = reader.graph.n_edges + len(reader.family) * row_width**2
        is_uniform = count_size <= _MAX_TASK_COUNT_SIZE and all(group.is_precomputed for group in self._groups)
        self._max_task_size = _MAX_GROUPS_PER_TASK if is_uniform and len(self._groups).bit_count() == 1 else 1

    def compute_counts(
        self,
        reader: FamilyReader,
        constraints: list[Any] | None,
        create_mask: MaskFactory,
        weights: Array,
        threads: int,
        steps: Sequence[LogitSteps] = (),
    ) -> FlatCounts:
        """Return expected counts whose emissions are the statistics of the reader's family.

        With each input's `steps`, the edge counts have a row for the intercept and one for each covariate.
        """
        count_group = functools.partial(self._count_group, reader, constraints, create_mask, weights, steps)
        parts = self._map_groups(count_group, threads)
        graph = reader.graph
        counts = next(parts, None) or FlatCounts(np.zeros(2 * graph.n_states + graph.n_edges), (), np.zeros(0))
        if len(self._groups) <= 1:
            return counts
        transitions, statistics, log_likelihoods = counts.transitions, counts.emissions, [counts.log_likelihoods]
        for counts in parts:
            transitions += counts.transitions
            statistics = blocks.sum_statistics([statistics, counts.emissions])
            log_likelihoods.append(counts.log_likelihoods)
        return FlatCounts(transitions, statistics, np.concatenate(log_likelihoods))

    def compute_log_likelihoods(
        self, reader: FamilyReader, constraints: list[Any] | None, create_mask: MaskFactory, threads: int
    ) -> Array:
        def score_group(group: _Group) -> Array:
            inputs = group.inputs or self._read_group(reader, group)
            chunk = _create_chunk(reader, group, inputs, constraints, create_mask, ())
            try:
                return compute_log_likelihoods(chunk)
            except (ValueError, TypeError) as error:  # from the densities of a long input
                raise add_input_index(error, group.selection.start) from None

        return np.concatenate(list(self._map_groups(score_group, threads)))

    def read_single_group(self, reader: FamilyReader) -> ConcatenatedInputs | None:
        """Return the rows of the whole batch, or None unless they share one array of densities."""
        if len(self._groups) != 1 or not (group := self._groups[0]).is_precomputed:
            return None
        return group.inputs or self._read_group(reader, group)

    def _map_groups[Result](self, function: Callable[[_Group], Result], threads: int) -> Iterator[Result]:
        size = max(min(len(self._groups) // threads, self._max_task_size), 1)
        tasks = list(itertools.batched(self._groups, size, strict=False))
        return itertools.chain.from_iterable(map_sequence(lambda task: list(map(function, task)), tasks, threads))

    def _read_group(self, reader: FamilyReader, group: _Group) -> ConcatenatedInputs:
        xs = self._xs[group.selection]
        inputs = concatenate_inputs(reader.family, xs, reader.schema, group.selection.start)
        if group.is_precomputed and reader.family._is_compiled and type(inputs.rows) is np.ndarray:
            inputs = ConcatenatedInputs(np.ascontiguousarray(inputs.rows, float), inputs.offsets)
        is_view = isinstance(xs[0], np.ndarray) and np.may_share_memory(inputs.rows, xs[0])
        if self._retains_rows and (group.may_retain_copy or is_view):
            group.inputs = inputs
        return inputs

    def _count_group(
        self,
        reader: FamilyReader,
        constraints: list[Any] | None,
        create_mask: MaskFactory,
        weights: Array,
        steps: Sequence[LogitSteps],
        group: _Group,
    ) -> FlatCounts:
        inputs = group.inputs or self._read_group(reader, group)
        family, rows, weights = reader.family, inputs.rows, weights[group.selection]
        chunk = _create_chunk(reader, group, inputs, constraints, create_mask, steps)
        sink: EmissionCounts
        if group.is_precomputed:
            posteriors = np.empty((len(rows), len(family)))
            sink = ScoreGradients(reader.score_reader.source, posteriors, inputs.offsets)
        else:
            total = _StatisticsSum(family, rows)
            sink = PosteriorBlocks(total.compute_block, total.add_block, total.reset)
        step_rows = np.append(np.zeros(chunk.count, np.int64), 1 + steps[0].covariates.shape[1]) if steps else None
        scale = compute_weight_scale(weights)
        try:
            transitions, log_likelihoods = count_chunk_expectations(
                reader.graph, [chunk], weights if scale == 1 else weights / scale, sink, step_rows
            )
        except (ValueError, TypeError) as error:  # from the densities of a long input
            raise add_input_index(error, group.selection.start) from None
        raise_first_error(chunk.errors, group.selection.start)
        if group.is_precomputed:
            if not is_in_range(log_likelihoods, -sys.float_info.max, math.inf):
                posteriors[np.repeat(log_likelihoods == -np.inf, np.diff(inputs.offsets))] = 0
            statistics = blocks.compute_statistics(family, rows, posteriors)
        else:
            statistics = total.statistics
        if scale != 1:
            transitions, statistics = transitions * scale, tuple(statistic * scale for statistic in statistics)
        return FlatCounts(transitions, statistics, log_likelihoods)


@dataclass
class _StatisticsSum:
    """The statistics of one long input, whose posteriors arrive in blocks."""

    family: Family
    rows: Array
    statistics: Statistics = ()

    def compute_block(self, _: int, start: int, posteriors: Array) -> Statistics:
        return blocks.compute_statistics(self.family, self.rows[start : start + len(posteriors)], posteriors)

    def add_block(self, statistics: Statistics) -> None:
        self.statistics = blocks.sum_statistics([self.statistics, statistics])

    def reset(self) -> None:
        self.statistics = ()


def compute_batch_counts(
    reader: FamilyReader,
    xs: Iterable[Any],
    constraints: Iterable[Any] | None,
    create_mask: MaskFactory,
    weights: Any,
    threads: int | None,
    steps: Sequence[LogitSteps] = (),
) -> FlatCounts:
    """Validate the arguments of `expected_counts`, and run `FamilyBatch.compute_counts` once."""
    if not isinstance(xs, (list, tuple, np.ndarray)):
        # A generator may reuse one buffer for all of its items.
        xs = [x if type(x) is Trellis else copy.deepcopy(x) for x in xs]
    weights, threads = as_weights(weights, len(xs)), resolve_thread_count(threads)
    per_input = None if constraints is None else [item for _, item in zip_with_inputs(xs, constraints, "constraints")]
    return FamilyBatch(reader, xs, False).compute_counts(reader, per_input, create_mask, weights, threads, steps)


def _find_group_boundaries(reader: FamilyReader, ends: list[int]) -> list[int]:
    """Return the first input of each group, and then the input count. `ends` is 0, and then the cumulative lengths.

    The groups do not depend on the thread count, so neither do the results. They have about equal lengths, and their
    number is a power of two, which most thread counts divide.
    """
    if ends[-1] <= (max_length := reader.group_length):
        return sorted({0, len(ends) - 1})
    long_inputs = np.flatnonzero(np.diff(ends) > max_length)
    if (family := reader.family)._is_compiled:
        m, d = len(family), family.n_tracks
        limit = min(_MAX_GROUP_CELLS // max(m, d), _MAX_GROUP_OPERATIONS // (reader.graph.n_edges + m * d))
        max_length = max(max_length, limit)
    count = 1 << ((ends[-1] - 1) // max(max_length, 1)).bit_length()
    cuts = np.searchsorted(ends, np.arange(count) * (ends[-1] / count))
    return sorted({*cuts.tolist(), *long_inputs.tolist(), *(long_inputs + 1).tolist(), len(ends) - 1})


def _create_chunk(
    reader: FamilyReader,
    group: _Group,
    inputs: ConcatenatedInputs,
    constraints: list[Any] | None,
    create_mask: MaskFactory,
    steps: Sequence[LogitSteps],
) -> InputChunk:
    index = group.selection.start
    try:
        values = blocks.compute_log_densities(reader.family, inputs.rows) if group.is_precomputed else inputs.rows
        is_plain, score_reader = group.is_precomputed and not (steps or constraints), reader.score_reader
        if is_plain and (chunk := score_reader.read_concatenated(values, inputs.offsets)):
            return chunk
        chunk = InputChunk()
        for rows in split_rows(values, inputs.offsets):
            trellis = score_reader.read(rows, False) if group.is_precomputed else reader.create_lazy_trellis(rows)
            trellis = trellis.with_step_weights(steps[index]) if steps else trellis
            constraint = constraints[index] if constraints else None
            chunk.add(trellis if constraint is None else trellis.with_mask(create_mask(constraint, len(rows))))
            index += 1
    except (ValueError, TypeError) as error:
        raise add_input_index(error, index) from None
    return chunk
