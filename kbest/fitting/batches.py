"""A batch of training inputs in memory, and a model's counts on it: the E step."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kbest._support.arrays import Floats
from kbest._support.inputs import add_input_index
from kbest.emissions.emission_model import BatchCache
from kbest.emissions.reader import concatenate_inputs, group_inputs
from kbest.errors import InvalidInputError, NoPathError
from kbest.fitting.path_counts import count_emissions, count_transitions
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.tables import Indices, TrainingCounts, TransitionIndex, sum_counts
from kbest.inference.constraints import Mask

# Distances from the central 98% of a covariate's values, in units of their range. Beyond the second, the rounding error
# of one value's terms in the M step exceeds the gains from all others.
_EXTREME_DISTANCE, _MAX_DISTANCE = 100, 1e9
_DECODE_CHUNK_BYTES = 1 << 24  # of input; bounds the memory of the paths in Viterbi training


@dataclass(frozen=True)
class TrainingBatch:
    """Inputs that need no conversion, with their labelling masks and weights."""

    inputs: Any  # a list, or an array with a row per input
    masks: list[Mask | None] | None
    weights: Floats
    indices: Indices  # of the inputs in the caller's batch, for error messages
    threads: int
    covariates: list[Floats] | None = None  # of each input, if the transitions depend on them
    cache: BatchCache = field(default_factory=BatchCache)

    def __len__(self) -> int:
        return len(self.inputs)

    def select_inputs(self, indices: Indices) -> TrainingBatch:
        return TrainingBatch(
            [self.inputs[index] for index in indices],
            None if self.masks is None else [self.masks[index] for index in indices],
            self.weights[indices],
            self.indices[indices],
            self.threads,
            self.covariates and [self.covariates[index] for index in indices],
        )

    def drop_labellings(self) -> TrainingBatch:
        return replace(self, masks=None)

    def clip_covariates(self) -> TrainingBatch:
        """Return this batch with each extreme covariate value moved to the ordinary range, or itself if it has none."""
        values = np.concatenate(covariates := self.covariates or [])
        low, high = np.quantile(values, [0.01, 0.99], axis=0, method="nearest")
        clipped = values.clip(low, high)
        distances = abs(values - clipped) / np.where(high > low, high - low, np.inf)
        if distances.max() <= _EXTREME_DISTANCE:
            return self
        offsets = np.cumsum([0, *map(len, covariates)])
        for row, column in np.argwhere(distances > _MAX_DISTANCE)[:1].tolist():
            index = int(offsets.searchsorted(row, "right")) - 1
            cause = f"is {values[row, column]:g}, too far from the others to train on: replace or transform it"
            error = InvalidInputError("a transition covariate", row - int(offsets[index]), cause)
            raise add_input_index(error, int(self.indices[index]))
        clipped = np.where(distances > _EXTREME_DISTANCE, clipped, values)
        return replace(self, covariates=np.split(clipped, offsets[1:-1]))

    def compute_log_likelihood(self, model: TrainableModel) -> float:
        try:
            log_likelihoods = model.emission_model.compute_training_log_likelihoods(
                model, self.inputs, self.masks, self.threads, self.cache
            )
        except (NoPathError, InvalidInputError) as error:
            raise self._reindex_error(error) from None
        return float(self.weights.dot(log_likelihoods))

    def compute_expected_counts(self, model: TrainableModel) -> tuple[TrainingCounts, float]:
        """Return the counts averaged over all paths, and the weighted log-likelihood."""
        arguments, logit_counts = (self.masks, self.weights, self.threads, self.cache), []
        try:
            if logit := model.transition_logit:
                counts, step_counts = logit.compute_training_counts(
                    model, self.inputs, self.covariates or (), *arguments
                )
                logit_counts.append(step_counts)
            else:
                counts = model.emission_model.compute_training_counts(model, self.inputs, *arguments)
        except (NoPathError, InvalidInputError) as error:
            raise self._reindex_error(error) from None
        if (log_likelihood := float(self.weights.dot(counts.log_likelihoods))) == -math.inf:
            for index in np.flatnonzero(counts.log_likelihoods == -np.inf):
                self.select_inputs(np.array([index]))._decode_inputs(model)  # raises NoPathError with the position
        return TrainingCounts(counts.transitions, counts.emissions, tuple(logit_counts)), log_likelihood

    def compute_viterbi_counts(self, model: TrainableModel) -> tuple[TrainingCounts, float]:
        """Return the counts along the best path of each input, and the weighted sum of those paths' scores."""
        groups = group_inputs(self.inputs, _DECODE_CHUNK_BYTES // model.emission_model.bytes_per_position)
        return sum_counts(self.select_inputs(np.array(indices))._count_best_paths(model) for indices in groups)

    def _count_best_paths(self, model: TrainableModel) -> tuple[TrainingCounts, float]:
        results = self._decode_inputs(model)
        states = [paths.states[0] for paths in results]
        # Without silent states the trace equals the states, whose dtype is smaller.
        traces = [paths[0].trace for paths in results] if model.silent.any() else states
        rows = concatenate_inputs(model.emission_model.family, self.inputs, model.emission_model.schema).rows
        arrays = TrainingCounts(
            count_transitions(traces, self.weights, model.edges, model.n_states),
            count_emissions(model.emission_model, rows, states, self.weights),
        )
        if logit := model.transition_logit:
            index = TransitionIndex(*model.edges, model.n_states)
            edges = [index.find_indices(path[:-1], path[1:]) for path in states]
            step_counts = logit.count_path_steps(self.covariates or (), states, edges, self.weights)
            arrays = arrays._replace(logit_counts=(step_counts,))
        return arrays, float(self.weights @ [paths.scores[0] for paths in results])

    def _decode_inputs(self, model: TrainableModel) -> list[Any]:
        try:
            return model.decode_batch(self.inputs, 1, constraints=self.masks, threads=self.threads)
        except (NoPathError, InvalidInputError) as error:
            raise self._reindex_error(error) from None

    def _reindex_error(self, error: NoPathError | InvalidInputError) -> Exception:
        """Translate an error's `index` from this batch to the caller's."""
        return error if error.index is None else add_input_index(error, int(self.indices[error.index]))
