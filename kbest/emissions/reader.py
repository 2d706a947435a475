"""Connects an emission family to the engine: validates its inputs, and builds trellises of its densities."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kbest._engine.trellis.borrowed_input import borrow_rows
from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.input_chunk import InputChunk
from kbest._engine.trellis.reader import ScoreReader
from kbest._engine.trellis.scores import ColumnMap
from kbest._engine.trellis.trellis import Trellis
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, is_immutable_buffer, is_masked
from kbest._support.inputs import add_input_index
from kbest._support.limits import MAX_SCORE
from kbest._support.threads import split_by_cost
from kbest.emissions import blocks
from kbest.emissions.family import Family
from kbest.emissions.schema import InputSchema
from kbest.errors import InvalidInputError

_CELLS_PER_GROUP = 1 << 17  # short inputs are concatenated, and share one density array of this size
# Densities are precomputed up to this size, and otherwise recomputed in blocks on each pass. Recomputation costs more
# with more features, so the limit grows with their count.
_PRECOMPUTED_CELLS_PER_FEATURE, _MAX_PRECOMPUTED_CELLS = 1 << 17, 1 << 20
# A result retains its trellis. Above both of these limits it retains the input instead of the densities.
_MAX_RETAINED_COLUMNS_PER_FEATURE, _MAX_RETAINED_CELLS = 8, 1024


class ConcatenatedInputs(NamedTuple):
    """Input i is `rows[offsets[i] : offsets[i + 1]]`."""

    rows: Array
    offsets: list[int]


@export_from("kbest.emissions")
@dataclass(frozen=True, eq=False)
class LazyDensities:
    """Computes the log densities of `rows[start:stop]` on demand. A pickled result stores this instead of them."""

    family: Family
    rows: Array

    def __call__(self, start: int, stop: int) -> Array:
        return blocks.compute_log_densities(self.family, self.rows[start:stop])


class FamilyReader:
    """The engine's reader interface for a family. `distribution_indices` maps each state to its row of `family`."""

    def __init__(self, graph: Graph, family: Family, distribution_indices: Array | None, schema: InputSchema) -> None:
        self.graph, self.family, self.schema = graph, family, schema
        self.score_reader = ScoreReader(graph, ColumnMap(graph, distribution_indices), _raise_invalid_density)

    @property
    def group_length(self) -> int:
        """The number of positions of the short inputs that share one density array."""
        return _CELLS_PER_GROUP // max(len(self.family), self.family.n_tracks)

    def get_max_precomputed_length(self, is_retained: bool) -> int:
        """Return the length up to which a trellis stores its densities. `is_retained` is true if a result keeps it."""
        width, feature_count = len(self.family), self.family.n_tracks
        if is_retained and width > _MAX_RETAINED_COLUMNS_PER_FEATURE * feature_count:
            return _MAX_RETAINED_CELLS // width
        return min(_PRECOMPUTED_CELLS_PER_FEATURE * feature_count, _MAX_PRECOMPUTED_CELLS) // width

    def read(self, x: Any, copy_input: bool) -> Trellis:
        return self.create_trellis(self.schema.read_rows(self.family, x), copy_input)

    def create_trellis(self, rows: Array, copy_input: bool) -> Trellis:
        if len(rows) <= self.get_max_precomputed_length(copy_input):
            return self.score_reader.read(blocks.compute_log_densities(self.family, rows), False)
        if copy_input and is_immutable_buffer(rows):
            return borrow_rows(self.create_lazy_trellis(rows), rows)
        return self.create_lazy_trellis(rows.copy() if copy_input else rows)

    def read_chunk(
        self,
        xs: Any,
        lengths: Array | None,
        start: int,
        copy_input: bool,
        fallback_reader: Callable[[int], Trellis | Exception],
        cost_per_input: float,
        cost_per_position: float,
    ) -> InputChunk:
        """Read one group of short inputs from index `start`. `fallback_reader` handles long and invalid inputs."""
        inputs: list[Any] = []
        position_count, max_length, group_length = 0, self.get_max_precomputed_length(copy_input), self.group_length
        for index in range(start, len(xs)):
            padded_length = _get_length(x := xs[index])
            length = padded_length if lengths is None else int(lengths[index])
            position_count += length
            if not 0 < length <= min(padded_length, max_length) or position_count > group_length:
                break
            inputs.append(x if length == padded_length else x[:length])
        if inputs:
            with contextlib.suppress(ValueError, TypeError):
                densities = self._compute_densities(concatenate_inputs(self.family, inputs, self.schema))
                # `copy_input` copies each input's densities, so that one retained result does not retain the group's.
                return self.score_reader.read_chunk(
                    densities, None, 0, copy_input, lambda index: fallback_reader(start + index), 0, 0
                )
        chunk = InputChunk()
        for index in range(start, start + max(len(inputs), 1)):
            chunk.add(fallback_reader(index))
        return chunk

    def iter_concatenated(self, xs: Any) -> Iterator[ConcatenatedInputs]:
        """Read `xs` in groups of bounded size."""
        for indices in group_inputs(xs, self.group_length):
            yield concatenate_inputs(self.family, xs[indices.start : indices.stop], self.schema, indices.start)

    def _compute_densities(self, group: ConcatenatedInputs) -> list[Array]:
        return split_rows(blocks.compute_log_densities(self.family, group.rows), group.offsets)

    def create_lazy_trellis(self, rows: Array) -> Trellis:
        return self.score_reader.create_computed_trellis(len(rows), LazyDensities(self.family, rows))


def group_inputs(inputs: Any, position_count: int) -> Iterator[range]:
    """Yield ranges of inputs with about `position_count` positions in total. A longer input is its own group."""
    for indices in split_by_cost(range(len(inputs)), lambda index: _get_length(inputs[index]), position_count):
        first, last = indices[0], indices[-1]
        if first < last and _get_length(inputs[last]) > position_count:
            yield range(first, last)
            first = last
        yield range(first, last + 1)


def concatenate_inputs(family: Family, inputs: Any, schema: InputSchema, first_index: int = 0) -> ConcatenatedInputs:
    """Read `inputs` into one array. An error reports the input's index, counted from `first_index`."""
    # `Family.read` treats rows independently, so one call validates all inputs.
    types = set(map(type, inputs))
    is_array_batch = types == {np.ndarray} or (is_masked(inputs) and types <= {np.ndarray, np.ma.MaskedArray})
    if type(family).read is Family.read and is_array_batch:
        with contextlib.suppress(ValueError, TypeError):
            if all(lengths := list(map(len, inputs))):
                is_stacked = isinstance(inputs, np.ndarray) and inputs.dtype != object
                rows = np.reshape(inputs, (-1, *inputs[0].shape[1:])) if is_stacked else blocks.concatenate_rows(inputs)
                return ConcatenatedInputs(schema.read_rows(family, rows), [0, *itertools.accumulate(lengths)])
    arrays = read_inputs(lambda x: schema.read_rows(family, x), inputs, first_index)
    return ConcatenatedInputs(blocks.concatenate_rows(arrays), [0, *itertools.accumulate(map(len, arrays))])


def read_inputs(read: Callable[[Any], Array], inputs: Iterable[Any], first_index: int) -> list[Array]:
    """Apply `read` to each unprepared input. An error reports the input's index, counted from `first_index`."""
    arrays = []
    for index, x in enumerate(inputs, first_index):
        try:
            if isinstance(x, Exception):
                raise x
            if isinstance(x, Trellis):
                raise TypeError("a prepared input no longer has its observations: pass the original input")
            arrays.append(read(x))
        except (ValueError, TypeError) as error:
            raise add_input_index(error, index) from None
    return arrays


def split_rows(rows: Array, offsets: list[int]) -> list[Array]:
    return [rows[start:stop] for start, stop in itertools.pairwise(offsets)]


def _get_length(x: Any) -> int:
    """Return `len(x)`, or 0 if `x` has no length."""
    try:
        return len(x)
    except TypeError:
        return 0


def _raise_invalid_density(densities: Array) -> NoReturn:
    position = int(np.argmin((densities < MAX_SCORE).all(axis=1)))
    raise InvalidInputError("a log density", position, f"is NaN, or not below {MAX_SCORE:g}: check log_densities")
