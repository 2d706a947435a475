"""The conditional log-likelihood of a CRF and its gradient, on NumPy arrays."""

from typing import Literal

import numpy as np
from torch import Tensor

from kbest._support.arrays import Array
from kbest.errors import InvalidInputError, NoPathError
from kbest.torch._batch import Gradients, PackedBatch, constrain_scores

type Reduction = Literal["none", "sum", "mean", "token_mean"]


class LogLikelihood:
    """The log partition function over the paths that agree with `tags`, minus that over all paths.

    Emissions that overflowed give a non-finite value and NaN gradients, so that a loss scaler skips the step.
    """

    def __init__(self, batch: PackedBatch, tags: Tensor, reduction: Reduction, *, needs_gradients: bool) -> None:
        self.batch, self._tags = batch, batch.pack_tags(tags)
        self._reduction, self._needs_gradients = reduction, needs_gradients
        self._has_unknown_tags = self._tags.ndim == 3 or self._tags.min(initial=0) < 0
        self._divisor = {"mean": len(batch.mask), "token_mean": max(batch.lengths.sum(), 1)}.get(reduction, 1)
        with batch.translate_errors():
            try:
                self._log_likelihoods = self._compute_log_likelihoods()
            except ValueError:
                has_overflow = self._zero_overflowed_sequences()
                # If the emissions were not the cause, this raises the error again.
                self._log_likelihoods = np.where(has_overflow, np.nan, self._compute_log_likelihoods())

    def compute_value(self) -> Array:
        if self._reduction == "none":
            return self.batch.unpack_totals(self._log_likelihoods)
        return np.asarray(self._log_likelihoods.sum() / self._divisor)

    def compute_gradients(self, output_gradient: Array) -> Gradients:
        """Return the observed counts minus the expected counts, weighted by `output_gradient`."""
        batch, tags = self.batch, self._tags
        weights = np.broadcast_to(output_gradient.astype(float) / self._divisor, len(batch.mask))
        weights = weights[batch.sequence_indices]
        if (is_undefined := ~np.isfinite(self._log_likelihoods) & (weights != 0)).any():
            self._raise_on_forbidden_tags(np.flatnonzero(is_undefined))
            return self._fill_gradients(np.nan)
        if not len(weights):
            return self._fill_gradients(0)
        if (weights == weights[0]).all():  # True for any sum or mean, which reuse the forward pass's counts.
            emissions, *parameters = self._expected_counts
            emissions = np.multiply(emissions, -weights[0], dtype=batch.scores.dtype)
            gradients = Gradients(emissions, *(counts * -weights[0] for counts in parameters))
        else:
            gradients = self._compute_signed_counts(batch.scores, -weights)
        if self._has_unknown_tags:
            observed_counts = self._compute_signed_counts(constrain_scores(batch.scores, tags), weights)
            return Gradients(*map(np.add, gradients, observed_counts, strict=True))

        m, position_weights = batch.shape[2], weights[:, None] * batch.packed_mask
        gradients.emissions[(*np.indices(tags.shape, sparse=True), tags)] += position_weights
        gradients.start[:] += np.bincount(tags[:, 0], weights, m)
        edges = tags[:, :-1] * m + tags[:, 1:]
        gradients.transitions[:] += np.bincount(edges.ravel(), position_weights[:, 1:].ravel(), m * m).reshape(m, m)
        gradients.end[:] += np.bincount(tags[np.arange(len(tags)), batch.lengths - 1], weights, m)
        return gradients

    def _compute_log_likelihoods(self) -> Array:
        batch = self.batch
        if self._needs_gradients:
            log_z, self._expected_counts = batch.compute_expected_counts(batch.scores)
            log_z = batch.compute_log_z() if batch.centre_scores(log_z) else log_z
        else:
            log_z = batch.compute_log_z()
        if self._has_unknown_tags:
            return batch.chain.log_likelihood_batch(constrain_scores(batch.scores, self._tags), **batch.options) - log_z
        return self._score_tags() - log_z

    def _zero_overflowed_sequences(self) -> Array:
        """Zero the scores of sequences with NaN, +inf or no path, and return a boolean mask of those sequences."""
        batch = self.batch
        has_overflow = batch.find_invalid_scores().any(axis=(1, 2))
        batch.scores = np.where(has_overflow[:, None, None], 0, batch.scores)
        has_overflow |= batch.chain.log_likelihood_batch(batch.scores, **batch.options) == -np.inf
        batch.scores[has_overflow] = 0
        return has_overflow

    def _compute_signed_counts(self, scores: Array, weights: Array) -> Gradients:
        """`Chain.expected_counts` requires finite, non-negative weights, so each sign takes its own pass."""
        if not np.isfinite(weights).all():
            return self._fill_gradients(np.nan)
        passes = [
            [sign * counts for counts in self.batch.compute_expected_counts(scores, np.maximum(sign * weights, 0))[1]]
            for sign in (1, -1)
            if (sign * weights > 0).any()
        ]
        if not passes:
            return self._fill_gradients(0)
        return Gradients(*(passes[0] if len(passes) == 1 else map(np.add, *passes, strict=True)))

    def _fill_gradients(self, value: float) -> Gradients:
        emissions = np.where(self.batch.packed_mask[..., None], np.full_like(self.batch.scores, value), 0)
        return Gradients(emissions, *(np.full_like(scores, value) for scores in self.batch.parameters))

    def _score_tags(self) -> Array:
        """Return the score of each sequence's path, if all tags are known."""
        batch, tags, rows = self.batch, self._tags, np.arange(len(self._tags))
        start, transitions, end = batch.parameters
        scores = np.where(batch.packed_mask, batch.scores[rows[:, None], np.arange(tags.shape[1]), tags], np.zeros(1))
        scores[:, 0] += start[tags[:, 0]]
        scores[:, 1:] += np.where(batch.packed_mask[:, 1:], transitions[tags[:, :-1], tags[:, 1:]], 0)
        scores[rows, batch.lengths - 1] += end[tags[rows, batch.lengths - 1]]
        return scores.sum(axis=1)

    def _raise_on_forbidden_tags(self, rows: Array) -> None:
        """Raise if the tags in `rows` have zero probability for all emissions: that is no overflow."""
        batch = self.batch
        for row, scores in zip(rows, constrain_scores(np.zeros(batch.shape[2]), self._tags[rows]), strict=True):
            try:
                batch.chain.decode(scores[: batch.lengths[row]])
            except NoPathError as error:
                index, position = batch.unpack_location(row, error.position)
                raise InvalidInputError(
                    "tags have zero probability",
                    position,
                    "and therefore no gradient: allowed, allowed_first or allowed_last forbids them there",
                    index,
                ) from None
