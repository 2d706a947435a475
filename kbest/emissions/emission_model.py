"""One interface to an HMM's emissions, whether they are a table of symbol probabilities or a family."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from kbest._engine.forward_backward.emission_counts import SymbolCounts
from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.reader import SymbolReader
from kbest._engine.trellis.scores import SymbolTable
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, as_weights
from kbest._support.inputs import Inputs, is_univariate
from kbest.definitions.alphabet import Alphabet
from kbest.definitions.tying import Tying, find_representative_states
from kbest.emissions import blocks
from kbest.emissions.coded_rows import MIN_CODED_POSITIONS, compute_coded_counts, encode_rows, supports_coding
from kbest.emissions.family import Family, Statistics
from kbest.emissions.family_batch import FamilyBatch, compute_batch_counts
from kbest.emissions.reader import ConcatenatedInputs, FamilyReader
from kbest.emissions.schema import ColumnKeys, InputSchema, create_schema
from kbest.emissions.table import Table, check_row_sums
from kbest.inference.batching import Batch
from kbest.inference.expected_counts import Counts, FlatCounts, compute_expected_counts, read_all_inputs

type PathChunk = tuple[Array, Array, Array]  # the rows, states and weights of consecutive path positions


@dataclass
class BatchCache:
    """What training reads from one batch only once."""

    family_batches: dict[int, FamilyBatch] = field(default_factory=dict)  # by the family's number of states
    coded_rows: Any = None  # CodedRows; False if they do not apply, and None before the first pass

    def get_family_batch(self, reader: FamilyReader, xs: Any) -> FamilyBatch:
        key = len(reader.family)
        return self.family_batches.get(key) or self.family_batches.setdefault(key, FamilyBatch(reader, xs, True))


@dataclass(eq=False)
class EmissionModel:
    """An HMM's emissions, bound to its graph. This class serves numeric families, and its subclasses serve symbols.

    `emissions` has a row per state, and `family` a row per distinct distribution: tied states share one.
    `distribution_indices` maps each state to its row of `family`, or to -1 if it is silent.
    """

    graph: Graph
    emissions: Any
    alphabet: Alphabet | None
    distribution_indices: Array
    schema: InputSchema

    @property
    def requires_context(self) -> bool:
        """Whether a stream's chunk needs the observations that precede it."""
        return isinstance(self.emissions, Table) or (isinstance(self.emissions, Family) and self.emissions.lags > 0)

    @functools.cached_property
    def family(self) -> Any:
        return (
            self.emissions[find_representative_states(self.distribution_indices)]
            if self._is_reindexed
            else self.emissions
        )

    @functools.cached_property
    def reader(self) -> Any:
        """Created on first use, since a model may be constructed only to be saved."""
        indices = self.distribution_indices if self._is_reindexed else None
        return FamilyReader(self.graph, self.family, indices, self.schema)

    @property
    def bytes_per_position(self) -> int:
        return 8 * self.family.n_tracks

    @property
    def cells_per_path_position(self) -> int:
        """The scratch memory of `compute_path_statistics`."""
        return len(self.family)

    def rebind(self, graph: Graph, emissions: Array | Family) -> Self:
        """Return the emission model of an HMM with the same structure and new parameters."""
        return type(self)(graph, emissions, self.alphabet, self.distribution_indices, self.schema)

    def is_compatible(self, emissions: Any) -> bool:
        """Whether `rebind` accepts `emissions` without further validation."""
        return type(emissions) is type(self.emissions) and len(emissions) == len(self.emissions)

    def get_distribution_indices(self, states: Array) -> Array:
        return self.distribution_indices[states]

    def is_single_input(self, shape: tuple[int, ...]) -> bool:
        """Whether a numeric array of this shape is one input rather than a batch."""
        return is_univariate(shape) if self.schema.column_count == 1 else len(shape) <= 2

    def to_array(self, x: Any) -> Array:
        """Convert the input `x` to an array that is an equivalent input."""
        x = self.schema.convert_input(x)
        self.schema.read_rows(self.family, x)
        return self.schema.to_array(x)

    def sample_observations(self, states: Array, template: Array | None, generator: np.random.Generator) -> Any:
        """Draw an input along `states`. `template` is None, or the result of `schema.expand_covariates` to fill in."""
        family, indices = self.family, self.get_distribution_indices(states)
        if template is None:
            x = family.sample(indices, generator)
            return self.alphabet.decode(x) if self.alphabet else x
        columns = list(self.schema.emission_indices or range(family.n_tracks))
        emitted_count = family.n_tracks - family.n_covariates
        covariates = [template[:, columns[emitted_count:]]] if family.n_covariates else []
        template[:, columns[:emitted_count]] = family.sample(indices, generator, *covariates).reshape(len(states), -1)
        return template

    def read_stream_chunk(self, x: Any, previous_row: Any, copy_input: bool) -> tuple[Trellis, Any]:
        """Return the trellis of a stream's chunk, and the `previous_row` of the next chunk."""
        rows = self.schema.read_rows(self.family, x, previous_row)
        return self.reader.create_trellis(rows, copy_input), rows[-1].copy()

    def compute_expected_counts(
        self, model: Any, xs: Any, constraints: Iterable[Any] | None, weights: Any, lengths: Any, threads: int | None
    ) -> Counts:
        """Implement `model.expected_counts`, whose emission statistics have a row per state."""
        reader = FamilyReader(self.graph, self.emissions, None, self.schema)
        inputs = Inputs(self.schema.convert_batch(xs), lengths, self.is_single_input)
        unpadded = inputs.xs if inputs.lengths is None else inputs
        counts = compute_batch_counts(reader, unpadded, constraints, model.mask, weights, threads)
        return counts.split_transitions(self.graph.n_states)

    def compute_training_counts(
        self, model: Any, xs: Any, masks: Any, weights: Array, threads: int, cache: BatchCache
    ) -> FlatCounts:
        """Return the expected counts of `model`, with `family`'s statistics as their emissions."""
        if masks is None and (rows := self._get_coded_rows(xs, cache)):
            counts = compute_coded_counts(self.graph, self.family, self.distribution_indices, rows, weights, threads)
            if counts is not None:
                return counts
        return cache.get_family_batch(self.reader, xs).compute_counts(self.reader, masks, model.mask, weights, threads)

    def compute_training_log_likelihoods(
        self, model: Any, xs: Any, masks: Any, threads: int, cache: BatchCache
    ) -> Array:
        """Return `model.log_likelihood_batch`, from the cached rows if the reader uses any."""
        if model.transition_logit or not isinstance(self.reader, FamilyReader):
            return model.log_likelihood_batch(xs, constraints=masks, threads=threads)
        return cache.get_family_batch(self.reader, xs).compute_log_likelihoods(self.reader, masks, model.mask, threads)

    def read_single_group(self, xs: Any, cache: BatchCache) -> ConcatenatedInputs | None:
        """Return the rows of `xs` if their E step is one array of densities with a column per state, or else None."""
        if not isinstance(self.reader, FamilyReader) or self._is_reindexed or self._get_coded_rows(xs, cache):
            return None
        return cache.get_family_batch(self.reader, xs).read_single_group(self.reader)

    def compute_path_statistics(self, chunks: Iterable[PathChunk]) -> Statistics:
        """Return `family`'s statistics along fixed state paths."""

        def compute_chunk_statistics(rows: Array, states: Array, weights: Array) -> Statistics:
            posteriors = np.zeros((len(rows), len(self.family)))
            posteriors[np.arange(len(rows)), self.distribution_indices[states]] = weights
            return blocks.compute_statistics(self.family, rows, posteriors)

        return blocks.sum_statistics(compute_chunk_statistics(*chunk) for chunk in chunks)

    def _get_coded_rows(self, xs: Any, cache: BatchCache) -> Any:
        if cache.coded_rows is None:
            is_coded = supports_coding(self.family) and sum(map(len, xs)) >= MIN_CODED_POSITIONS
            cache.coded_rows = (is_coded and encode_rows(self.family, self.reader.iter_concatenated(xs))) or False
        return cache.coded_rows

    @property
    def _is_reindexed(self) -> bool:
        """Whether some state is tied or silent. Only otherwise are there m distributions, in the states' order."""
        return bool(self.distribution_indices.item(-1) != len(self.distribution_indices) - 1)


class SymbolEmissionModel(EmissionModel):
    """A family of symbols whose densities are computed in Python, such as `Markov`."""

    @property
    def bytes_per_position(self) -> int:
        return 1

    def to_array(self, x: Any) -> Array:
        if self.schema.emission_indices is not None:
            return super().to_array(x)
        codes, missing_code = Table.read(self.family, self.schema.convert_input(x)), self.family.n_codes
        return np.ma.masked_equal(codes, missing_code) if codes.max() == missing_code else codes


class TableEmissionModel(SymbolEmissionModel):
    """A (states, symbols) array, which the engine reads directly. Every state has its own row."""

    @functools.cached_property
    def family(self) -> Table:
        return Table.from_validated(self.emissions, self.alphabet)

    @functools.cached_property
    def reader(self) -> SymbolReader:
        return SymbolReader(self.graph, self._engine_table, functools.partial(self.schema.read_rows, self.family))

    @property
    def cells_per_path_position(self) -> int:
        return 1

    def rebind(self, graph: Graph, emissions: Array | Family) -> Self:
        rebound = super().rebind(graph, emissions)
        if emissions is self.emissions:
            rebound.family, rebound._engine_table = self.family, self._engine_table
        return rebound

    def is_compatible(self, emissions: Any) -> bool:
        return super().is_compatible(emissions) and emissions.shape == self.emissions.shape and emissions.min() >= 0

    def get_distribution_indices(self, states: Array) -> Array:
        return states

    def read_stream_chunk(self, x: Any, previous_row: Any, copy_input: bool) -> tuple[Trellis, Any]:
        return self.reader.read(x, copy_input), None

    def compute_expected_counts(
        self, model: Any, xs: Any, constraints: Iterable[Any] | None, weights: Any, lengths: Any, threads: int | None
    ) -> Counts:
        batch = Batch(model, xs, constraints, lengths, threads)
        chunks = read_all_inputs(batch)
        weights = as_weights(weights, sum(chunk.count for chunk in chunks))
        table = self._engine_table
        counts = compute_expected_counts(
            self.graph, chunks, weights, lambda _: SymbolCounts(self.graph, table), batch.threads
        )
        code_counts = functools.reduce(operator.iadd, (sink.counts for sink in counts.sinks))
        emissions = self.family.to_symbol_counts(
            code_counts if counts.sink_scale == 1 else code_counts * counts.sink_scale
        )
        return Counts(counts.start, counts.edges, counts.end, emissions, counts.log_likelihoods)

    def compute_training_counts(
        self, model: Any, xs: Any, masks: Any, weights: Array, threads: int, cache: BatchCache
    ) -> FlatCounts:
        counts = self.compute_expected_counts(model, xs, masks, weights, None, threads)
        return FlatCounts(np.concatenate(counts[:3]), (counts.emissions,), counts.log_likelihoods)

    def compute_path_statistics(self, chunks: Iterable[PathChunk]) -> Statistics:
        state_count = len(self.family)
        counts = np.zeros((self.family.n_codes + 1, state_count))
        for codes, states, weights in chunks:
            np.add.at(counts.reshape(-1), codes.astype(np.intp) * state_count + states, weights)
        return (self.family.to_symbol_counts(counts),)

    @functools.cached_property
    def _engine_table(self) -> SymbolTable:
        ascii_codes = self.alphabet.ascii_codes() if self.alphabet else [-1] * 256
        return SymbolTable(self.graph, self.family.code_probabilities, self.family.n_symbols, ascii_codes)


def create_emission_model(
    graph: Graph,
    emissions: Array | Family,
    alphabet: Alphabet | None,
    column_names: Iterable[str] | None,
    emission_columns: ColumnKeys | None,
    state_names: Sequence[object],
    silent: Array,
    tying: Tying | None,
    transition_covariates: Sequence[str | int] = (),
) -> EmissionModel:
    """Validate `emissions` against the HMM's other arguments, and select the implementation for their type."""
    family = Table.from_validated(emissions, alphabet) if isinstance(emissions, np.ndarray) else emissions
    schema = create_schema(family, column_names, emission_columns, transition_covariates)
    if isinstance(emissions, np.ndarray):
        check_row_sums("emissions", emissions.sum(axis=1), silent, state_names)
        return TableEmissionModel(graph, emissions, alphabet, np.arange(len(silent)), schema)
    indices = np.arange(len(silent))
    if tying:
        tying.check_states(len(silent))
        indices = tying.find_emission_representatives(emissions.get_state_parameters().values(), state_names)
    if tying or graph.n_silent:
        indices[~silent] = np.unique(indices[~silent], return_inverse=True)[1]
        indices[silent] = -1
    model_type = SymbolEmissionModel if isinstance(emissions, Table) else EmissionModel
    return model_type(graph, emissions, alphabet, indices, schema)
