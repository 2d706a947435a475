"""The mapping between a model and its free parameters, and the prior over them: the M step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kbest._support.arrays import Floats, as_array, make_read_only
from kbest.definitions.tying import END, START, Tying
from kbest.emissions import Family
from kbest.emissions.safeguards import MIN_PROBABILITY
from kbest.fitting.clustering import cluster_states
from kbest.fitting.free_durations import FreeDurations
from kbest.fitting.free_family import FreeFamily
from kbest.fitting.free_parameters import FreeParameters
from kbest.fitting.freezing import NO_TYING, create_frozen_tying
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.tables import ParameterArrays, TrainingCounts, TransitionIndex, sum_by_index
from kbest.fitting.training_set import TrainingSet
from kbest.inference.expected_counts import split_boundaries
lazy from kbest.fitting.logit_update import center_covariates, reestimate_logit
lazy from kbest.fitting.stationary_update import StationaryStart

_MIN_CONTINUATION = 1e-12  # with covariates, so that no edge is removed from a state in which paths always end


@dataclass(slots=True)
class Estimate:
    """The parameters after an iteration. None stands for the starting model's value. `get_model` sets `model`."""

    vector: Floats
    family: Family | None = None
    coefficients: Floats | None = None
    tying: Tying | None = None  # with the parametric durations
    model: TrainableModel | None = None


class Parameterization:
    """A model as a vector of `free` probabilities with a Dirichlet `prior`, and a `family`.

    `family` is None if the emissions are frozen, or are a table, which is part of the vector. `frozen` names the
    parameters that do not change. If `is_stationary`, the start probabilities follow from the transitions.
    """

    def __init__(
        self,
        inputs: TrainingSet,
        pseudocount: float | None,
        emission_pseudocount: Any,
        anchor: float,
        frozen: frozenset[str],
        is_stationary: bool,
    ) -> None:
        _check_transition_options(inputs.model, frozen, is_stationary)
        model, self.has_extreme_covariate = inputs.model, False
        if model.transition_logit:
            model, self.has_extreme_covariate = center_covariates(inputs)
        tying = create_frozen_tying(model, frozen | {"start"} if is_stationary else frozen)
        self.model, self._inputs, self._frozen = model, inputs, frozen
        end = np.zeros(model.n_states) if model.end is None else model.end
        probabilities = ParameterArrays(model.start, model.edge_probabilities, end, model.emissions)
        self.durations: FreeDurations | None = None
        if tying.durations:
            self.durations = FreeDurations(model, tying, anchor / inputs.weight_scale, "durations" in frozen)
            tying = self.durations.remaining_tying
        self.free = FreeParameters(probabilities, model.edges, tying, model.states)
        self._stationary = StationaryStart(self.free, model.edges, model.n_states) if is_stationary else None

        # The prior is in the same unit as the counts, whose weights are normalized.
        has_prior = bool(pseudocount or anchor or emission_pseudocount is not None)
        anchor /= inputs.weight_scale
        if pseudocount is not None:
            pseudocount /= inputs.weight_scale
        if emission_pseudocount is None:
            emission_pseudocount = pseudocount
        else:
            emission_pseudocount = _as_pseudocounts(emission_pseudocount, self.free.table_shape, inputs.weight_scale)

        self._edge_prior = (pseudocount or 0) + anchor * model.edge_probabilities if model.transition_logit else None
        self.floors: Floats | None = None
        if pseudocount is None:
            emission_floor = MIN_PROBABILITY if emission_pseudocount is None else 0
            self.floors = self.free.compute_floors(MIN_PROBABILITY, emission_floor)
        self.prior: Floats | None = None
        if has_prior:
            table_pseudocount = 0.0 if emission_pseudocount is None else emission_pseudocount
            self.prior = self.free.create_pseudocounts(pseudocount or 0, table_pseudocount) + anchor * self.free.initial

        self.family: FreeFamily | None = None
        frozen_states, indices = list(tying.frozen_emissions), model.emission_model.distribution_indices
        has_trained_state = not frozen_states or set(indices[~model.silent]) - set(indices[frozen_states])
        if has_trained_state and not self.free.table_shape:
            safeguards = inputs.safeguards._replace(pseudocount=emission_pseudocount, frozen=frozen)
            self.family = FreeFamily(model.emissions, indices, frozen_states, safeguards, anchor)

    def count_parameters(self) -> int:
        count = sum(part.count_parameters() for part in (self.free, self.family, self.durations) if part)
        if (logit := self.model.transition_logit) and "transition_coefficients" not in self._frozen:
            count += len(logit.indices) * (len(logit.edges[0]) - len(np.unique(logit.edges[0])))
        return count

    def iter_starting_points(self, restarts: int, rng: np.random.Generator) -> Iterator[Estimate]:
        """Yield the caller's model, and then `restarts` random ones."""
        yield Estimate(self.free.initial, model=None if self._stationary else self.model)
        for restart in range(restarts):
            # From a uniform distribution, this samples the simplex uniformly.
            vector = self.free.normalize_vector(self.free.initial * rng.standard_exponential(len(self.free.initial)))
            if not self.family:
                yield Estimate(vector)
                continue
            family, rows = self._inputs.family, self._inputs.sample_rows(rng)
            clusters = cluster_states(family, rows, len(family), restart, rng)
            yield Estimate(vector, self.family.fit_clusters(rows, rng.permutation(len(family))[clusters]))

    def compute_log_prior(self, vector: Floats) -> float:
        if self.prior is None:
            return 0.0
        return float(self.prior.dot(np.log(vector, out=np.zeros(len(vector)), where=vector > 0)))

    def reestimate_parameters(self, previous: Estimate, counts: TrainingCounts, fallback: Floats) -> Estimate:
        """Run the M step. An unvisited state takes its probabilities from the vector `fallback`."""
        free, free_counts = self.free, self.free.aggregate_counts(counts)
        if self._stationary:
            free_counts = free_counts if self.prior is None else free_counts + self.prior

            def reestimate(counts: Floats) -> Floats:
                return free.distributions.reestimate_vector(counts, None, self.floors, fallback)

            first_counts = counts.transitions[: self.model.n_states]
            estimate = Estimate(
                self._stationary.maximize_vector(previous.vector, free_counts, first_counts, reestimate)
            )
        else:
            estimate = Estimate(free.distributions.reestimate_vector(free_counts, self.prior, self.floors, fallback))
        if self._edge_prior is not None and "transitions" not in self._frozen:
            self._reestimate_logit(estimate, self.get_model(previous), counts, self._edge_prior)
        if self.family:
            estimate.family = self.family.reestimate_family(self.get_family(previous), counts.emissions)
        if self.durations and (tying := previous.tying or self.model.tying):
            _, edge_counts, _ = split_boundaries(counts.transitions, self.model.n_states)
            estimate.tying = self.durations.reestimate_durations(tying, edge_counts)
        return estimate

    def get_family(self, estimate: Estimate) -> Family:
        return self.model.emissions if estimate.family is None else estimate.family

    def compute_transitions(self, estimate: Estimate) -> Floats:
        """Return the concatenated start, edge and end probabilities, for the starting model's edges."""
        transitions = self.free.transitions.to_probabilities(estimate.vector)
        if self._stationary or estimate.tying:
            start, edges, _ = split_boundaries(transitions, self.model.n_states)
            if self._stationary:
                start[:] = self._stationary.compute_start(edges)
            if self.durations and estimate.tying:
                self.durations.set_hazards(estimate.tying, edges)
        return transitions

    def get_model(self, estimate: Estimate) -> TrainableModel:
        """Return the model of `estimate`, which is created on first use."""
        if estimate.model is None:
            arrays = split_boundaries(make_read_only(self.compute_transitions(estimate)), self.model.n_states)
            table = self.free.to_table(estimate.vector)
            emissions = self.get_family(estimate) if table is None else table
            estimate.model = self.model.replace_parameters(*arrays, emissions, estimate.coefficients, estimate.tying)
        return estimate.model

    def restore_edges(self, counts: TrainingCounts, model: TrainableModel) -> TrainingCounts:
        """Return the `counts` of `model` for the starting model's edges. It lacks those that have reached zero."""
        if len(model.edge_probabilities) == len(self.model.edge_probabilities):
            return counts
        indices = TransitionIndex(*model.edges, model.n_states).find_indices(*self.model.edges)
        start, edges, end = split_boundaries(counts.transitions, model.n_states)
        return counts._replace(transitions=np.concatenate([start, np.append(edges, 0.0)[indices], end]))

    def _reestimate_logit(
        self, estimate: Estimate, model: TrainableModel, counts: TrainingCounts, prior: Floats
    ) -> None:
        """`estimate` has each state's probability of continuing, which the logit of `model` divides among its edges."""
        assert model.transition_logit is not None
        trains_coefficients = "transition_coefficients" not in self._frozen
        shares, estimate.coefficients = reestimate_logit(
            model.transition_logit, counts.logit_counts, prior, trains_coefficients
        )
        free, sources = self.free, model.edges[0]
        transitions = free.transitions.to_probabilities(estimate.vector)
        _, edges, _ = split_boundaries(transitions, model.n_states)
        edges[:] = shares * np.maximum(sum_by_index(sources, edges, model.n_states), _MIN_CONTINUATION)[sources]
        table = free.to_table(estimate.vector)
        vector = free.aggregate_counts(TrainingCounts(transitions, () if table is None else (table,)))
        estimate.vector = free.normalize_vector(vector)


def _check_transition_options(model: TrainableModel, frozen: frozenset[str], is_stationary: bool) -> None:
    tying = model.tying or NO_TYING
    constrained = [*tying.frozen_transitions, *(pair for group in tying.transitions for pair in group)]
    if model.transition_logit and any(source != START and target != END for source, target in constrained):
        raise ValueError(
            'single transitions that depend on covariates cannot be tied or frozen: pass freeze=["transitions"]'
        )
    if model.transition_logit and tying.durations:
        raise ValueError("a gamma or Poisson duration cannot be trained with transition_covariates: remove one of them")
    if not is_stationary:
        return
    if model.transition_logit or model.silent.any() or model.end is not None:
        raise ValueError(
            'start="stationary" requires a model without transition_covariates, silent states or end: omit it'
        )
    if "start" in frozen or any(source == START for source, _ in constrained):
        raise ValueError('start="stationary" determines the start probabilities: do not also freeze or tie them')
    _ = model.stationary_distribution  # raises unless there is exactly one


def _as_pseudocounts(value: Any, shape: tuple[int, ...], weight_scale: float) -> Any:
    counts = as_array(value, "emission_pseudocount").astype(float)
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError(f"emission_pseudocount must be finite and at least 0, not {value!r:.60}")
    try:
        return np.broadcast_to(counts / weight_scale, shape)[()]
    except ValueError:
        cause = f"does not broadcast to {shape}" if shape else "is for a table: pass one number for this family"
        raise ValueError(f"emission_pseudocount has the shape {counts.shape}, which {cause}") from None
