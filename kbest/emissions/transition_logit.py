"""Transitions that depend on covariate columns of the input, through a multinomial logit."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kbest._engine.support.logarithm import log
from kbest._engine.trellis.logit_steps import MAX_LOGIT_EDGES, Logit, LogitSteps, compute_logit_weights
from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array, as_floats, raise_on_invalid
from kbest._support.inputs import Inputs
from kbest.emissions.emission_model import BatchCache, EmissionModel
from kbest.emissions.family import Family
from kbest.emissions.family_batch import compute_batch_counts
from kbest.emissions.observations import MAX_VALUE
from kbest.emissions.reader import FamilyReader, read_inputs
from kbest.emissions.schema import InputSchema
from kbest.inference.expected_counts import Counts, FlatCounts, split_boundaries

MAX_LOGIT_STATES = 1024  # the coefficients are a dense (m, m, c) array


class LogitCounts(NamedTuple):
    """What the M step needs from a batch of n positions. A first position has no step into it, and adds nothing."""

    moments: Array  # (1 + c, E): the edge counts, and their sums weighted by each centred covariate
    covariates: Array  # (n, c), centred
    occupancies: Array  # (n, m): the weighted posteriors of the state before each position


@dataclass(frozen=True, eq=False)
class TransitionLogit:
    """An HMM's transitions as a function of the input columns `indices`. Arrays by edge are in the graph's order."""

    schema: InputSchema
    indices: tuple[int, ...]
    edges: tuple[Array, Array]
    probabilities: Array  # (E,), where the covariates equal `centers`
    coefficients: Array  # (m, m, c)
    centers: Array  # (c,)

    @functools.cached_property
    def parameters(self) -> Array:
        """The (1 + c, E) intercepts and coefficients."""
        return np.vstack([log(self.probabilities), self.coefficients[self.edges].T])

    def read_covariates(self, x: Any) -> Array:
        """Return the validated (n, c) covariates of the input `x`."""
        return self.schema.read_covariates(x, self.indices)

    def attach_weights(self, trellis: Trellis, x: Any) -> Trellis:
        """Return `trellis` with the transition weights for the covariates in the input `x`."""
        return trellis.with_step_weights(LogitSteps(self._kernel, self.read_covariates(x) - self.centers))

    def convert_covariates(self, covariates: Any) -> Array:
        """Return the validated (n, c) values of a frame, or of an array that holds only the covariates."""
        names = self.schema.names and tuple(self.schema.names[index] for index in self.indices)
        return InputSchema(names, column_count=len(self.indices)).read_covariates(covariates, range(len(self.indices)))

    def compute_probabilities(self, covariates: Array) -> Array:
        """Return the (n, E) transition probabilities at the (n, c) `covariates`."""
        weights = compute_logit_weights(self._kernel, covariates - self.centers)
        return np.exp(weights, out=weights)

    def read_batch(self, xs: Sequence[Any], first_index: int = 0) -> list[Array]:
        """Return each input's covariates. An error reports the input's index, counted from `first_index`."""
        return read_inputs(self.read_covariates, xs, first_index)

    def compute_expected_counts(
        self, model: Any, xs: Any, constraints: Iterable[Any] | None, weights: Any, lengths: Any, threads: int | None
    ) -> Counts:
        """Implement `model.expected_counts`. The transition counts are summed over the steps."""
        emission_model: EmissionModel = model.emission_model
        is_table = not isinstance(model.emissions, Family)
        family = emission_model.family if is_table else model.emissions
        inputs = Inputs(self.schema.convert_batch(xs), lengths, emission_model.is_single_input)
        xs = [x if inputs.is_indexable or type(x) is Trellis else copy.deepcopy(x) for x in inputs]
        reader = FamilyReader(emission_model.graph, family, None, self.schema)
        compute_counts = functools.partial(compute_batch_counts, reader, xs, constraints, model.mask, weights, threads)
        counts = self._run_e_step(compute_counts, self.read_batch(xs))[0].split_transitions(len(self.coefficients))
        if is_table:
            return counts._replace(emissions=sum(counts.emissions, np.zeros(model.emissions.shape)))
        return counts

    def compute_training_counts(
        self,
        model: Any,
        xs: Any,
        covariates: Sequence[Array],
        masks: Any,
        weights: Array,
        threads: int,
        cache: BatchCache,
    ) -> tuple[FlatCounts, LogitCounts]:
        """Return `EmissionModel.compute_training_counts` and this logit's counts. `covariates` is `read_batch(xs)`."""
        reader, emission_model = model.emission_model.reader, model.emission_model
        if not isinstance(reader, FamilyReader):
            reader = FamilyReader(emission_model.graph, emission_model.family, None, self.schema)
        batch = cache.get_family_batch(reader, xs)
        compute_counts = functools.partial(batch.compute_counts, reader, masks, model.mask, weights, threads)
        return self._run_e_step(compute_counts, covariates)

    def count_path_steps(
        self, covariates: Sequence[Array], paths: Sequence[Array], edge_indices: Sequence[Array], weights: Array
    ) -> LogitCounts:
        """Return the weighted counts along fixed `paths`, whose steps are the edges `edge_indices`."""
        centred, occupancies, slices = self._concatenate_covariates(covariates)
        moments = np.zeros(self.parameters.shape)
        for rows, states, edges, weight in zip(slices, paths, edge_indices, weights, strict=True):
            occupancies[np.arange(rows.start + 1, rows.stop), states[:-1]] = weight
            np.add.at(moments.T, edges, weight * np.insert(centred[rows][1:], 0, 1, axis=1))
        return LogitCounts(moments, centred, occupancies)

    def _run_e_step(
        self, compute_counts: Callable[[list[LogitSteps]], FlatCounts], covariates: Sequence[Array]
    ) -> tuple[FlatCounts, LogitCounts]:
        centred, occupancies, slices = self._concatenate_covariates(covariates)
        counts = compute_counts([LogitSteps(self._kernel, centred[rows], None, occupancies[rows]) for rows in slices])
        start, edges, end = split_boundaries(counts.transitions, len(self.coefficients))
        moments = edges.reshape(self.parameters.shape) if slices else np.zeros(self.parameters.shape)
        counts = counts._replace(transitions=np.concatenate([start, moments[0], end]))
        return counts, LogitCounts(moments, centred, occupancies)

    def _concatenate_covariates(self, covariates: Sequence[Array]) -> tuple[Array, Array, list[slice]]:
        """Return the centred covariates, zeros for the occupancies, and each input's rows in both."""
        centred = np.concatenate([np.zeros((0, len(self.centers))), *covariates])
        centred = np.ascontiguousarray(np.subtract(centred, self.centers, out=centred))
        stops = np.cumsum([len(values) for values in covariates]).tolist()
        return (
            centred,
            np.zeros((len(centred), len(self.coefficients))),
            list(map(slice, [0, *stops], stops, strict=False)),
        )

    @functools.cached_property
    def _kernel(self) -> Logit:
        masses = np.bincount(self.edges[0], self.probabilities, len(self.coefficients))  # below 1 if a path can end
        return Logit(self.edges[0], self.parameters, log(masses.astype(float)))


def parse_logit_arguments(
    covariate_count: int, coefficients: Any, centers: Any, silent: Array, edge_count: int
) -> tuple[Array, Array]:
    """Validate an HMM's `transition_coefficients` and `covariate_centers`, and fill in their defaults."""
    m = len(silent)
    if silent.any():
        raise ValueError("silent states cannot be combined with transition_covariates: remove one of the two")
    if m > MAX_LOGIT_STATES or edge_count > MAX_LOGIT_EDGES:
        raise ValueError(
            f"a model with transition_covariates has at most {MAX_LOGIT_STATES:,} states and {MAX_LOGIT_EDGES:,} "
            f"transitions, not {m:,} and {edge_count:,}"
        )
    return (
        _as_bounded(coefficients, "transition_coefficients", (m, m, covariate_count)),
        _as_bounded(centers, "covariate_centers", (covariate_count,)),
    )


def _as_bounded(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = as_floats(np.zeros(shape) if value is None else value, name, shape)
    raise_on_invalid(array, ~(abs(array) <= MAX_VALUE), name, f"but its magnitude must be at most {MAX_VALUE:g}")
    return array
