"""The E step on a short training set, from the parameters' arrays. It saves building a model in each iteration."""

from typing import Self

from kbest._engine.forward_backward.expected_counts import RepeatedCounter
from kbest._support.arrays import Floats
from kbest.emissions import Family, blocks
from kbest.emissions.reader import ConcatenatedInputs
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.tables import TrainingCounts
from kbest.fitting.training_set import TrainingSet

_MAX_POSITIONS = 1 << 15  # a longer E step amortizes the model, and may use threads


class SingleGroupCounter:
    """Counts unlabelled `inputs` for any parameters of `model`, whose states each have their own distribution."""

    def __init__(self, model: TrainableModel, inputs: ConcatenatedInputs, weights: Floats) -> None:
        self._rows = inputs.rows
        self._counter = RepeatedCounter(model.emission_model.graph, model.end is not None, inputs.offsets, weights)

    @classmethod
    def create(cls, model: TrainableModel, inputs: TrainingSet) -> Self | None:
        """Return None unless `inputs` are one short group of rows, and `model` is supported."""
        batch = inputs.get_only_batch()
        if batch is None or batch.masks or model.transition_logit or sum(map(len, batch.inputs)) > _MAX_POSITIONS:
            return None
        try:
            group = model.emission_model.read_single_group(batch.inputs, batch.cache)
        except ValueError, TypeError:
            return None
        return group and cls(model, group, batch.weights)

    def compute_counts(self, transitions: Floats, family: Family) -> tuple[TrainingCounts, float] | None:
        """Return what `TrainingSet.compute_expected_counts` does, for concatenated start, edge and end probabilities.

        Return None to leave it the special cases: an edge of probability 0, extreme densities, and every error.
        """
        try:
            densities = blocks.compute_log_densities(family, self._rows)
        except ValueError, TypeError:
            return None
        if (result := self._counter.compute_counts(transitions, densities)) is None:
            return None
        statistics = blocks.compute_statistics(family, self._rows, self._counter.posteriors)
        return TrainingCounts(result[0], statistics), result[1]
