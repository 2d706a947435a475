"""Re-estimation of an emission family, under ties and frozen parameters."""

import numpy as np

from kbest._support.arrays import Array
from kbest.definitions.tying import find_representative_states
from kbest.emissions import Family, Safeguards, blocks
from kbest.emissions.family import Statistics, concatenate_families
from kbest.fitting._distributions import find_updated_rows
from kbest.fitting.freezing import count_frozen_parameters, restore_frozen_parameters
from kbest.fitting.tables import Indices


class FreeFamily:
    """The trainable parameters of a family other than a table.

    Tied states share a distribution, and statistics have a row per distribution. `distribution_indices` maps each
    state to its row, or to -1 if it is silent.
    """

    def __init__(
        self,
        initial: Family,
        distribution_indices: Indices,
        frozen_states: list[int],
        safeguards: Safeguards,
        anchor: float = 0,
    ) -> None:
        self.initial, self._distribution_indices = initial, distribution_indices
        self._safeguards, self._anchor = safeguards, anchor
        self.representatives = distribution_indices
        if distribution_indices[-1] != len(initial) - 1:  # some state is tied or silent
            self.representatives = find_representative_states(distribution_indices)
        frozen_rows = {int(distribution_indices[state]) for state in frozen_states}
        self._is_trained = bytes(row not in frozen_rows for row in range(len(self.representatives)))

    def count_parameters(self) -> int:
        if not any(self._is_trained):
            return 0
        trained = _select_states(self.initial, self.representatives[np.frombuffer(self._is_trained, bool)])
        return trained.n_parameters - count_frozen_parameters(trained, self._safeguards.frozen)

    def reestimate_family(self, family: Family, statistics: Statistics) -> Family:
        """Run the M step. A state without statistics is unchanged."""
        updated_rows = find_updated_rows(statistics, self._is_trained)
        if not updated_rows:
            return family
        updates_all = len(updated_rows) == len(self._distribution_indices)
        previous = family if updates_all else family[self.representatives[updated_rows]]
        if not updates_all:
            statistics = tuple(statistic[updated_rows] for statistic in statistics)
        if self._anchor:
            prior_statistics = previous.expected_statistics(self.initial[self.representatives[updated_rows]])
            statistics = blocks.sum_statistics(
                [statistics, tuple(self._anchor * statistic for statistic in prior_statistics)]
            )
        updated = previous.updated(statistics, self._safeguards)
        if self._safeguards.frozen:
            updated = restore_frozen_parameters(updated, previous, self._safeguards.frozen)
        if updates_all:
            return updated
        is_updated = np.isin(self._distribution_indices, updated_rows)
        rows = np.where(
            is_updated, len(family) + np.searchsorted(updated_rows, self._distribution_indices), np.arange(len(family))
        )
        # A shared field, such as a tied covariance, is frozen if any state is frozen.
        return concatenate_families([family, updated], shared_from=int(all(self._is_trained)))[rows]

    def fit_clusters(self, rows: Array, clusters: Indices) -> Family:
        """Return the family in which distribution j is estimated from the `rows` of cluster j."""
        family, posteriors = self.initial, (clusters[:, None] == np.arange(len(self.representatives))).astype(float)
        for _ in range(2):  # variances lose precision in a first step that starts far from the means
            family = self.reestimate_family(
                family, blocks.compute_statistics(_select_states(family, self.representatives), rows, posteriors)
            )
        return family


def _select_states(family: Family, states: Indices) -> Family:
    """Return `family[states]` for ascending `states`, without a copy if those are all states."""
    return family if len(states) == len(family) else family[states]
