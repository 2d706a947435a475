"""The base classes of families whose columns are independent given the state."""

import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from kbest._support.arrays import Array, raise_on_invalid
from kbest.emissions._kernels import kernels
from kbest.emissions._parameters import create_family
from kbest.emissions.family import Family, Statistics

_PLACEHOLDER = 1.0  # replaces a missing value; it is in every family's support


class ColumnProduct(Family):
    """A product of one distribution for each column, from which a missing value is omitted."""

    @abstractmethod
    def _compute_column_densities(self, column: int, values: Array) -> Array:
        """Return a new (n, m) array of the log densities of one column's n contiguous values."""

    @abstractmethod
    def _compute_column_statistics(self, column: int, values: Array, posteriors: Array) -> Any:
        """Return the statistics of one column, by default as an (m, k) array."""

    def log_densities(self, x: Array) -> Array:
        total = np.empty(0)
        for column, (values, missing_rows) in enumerate(self._iter_columns(x)):
            densities = self._compute_column_densities(column, values)
            densities[missing_rows] = 0
            total = np.add(total, densities, out=total) if column else densities
        return total

    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        parts, posteriors = [], np.ascontiguousarray(posteriors, float).reshape(len(x), len(self))
        for column, (values, missing_rows) in enumerate(self._iter_columns(x)):
            weights = posteriors
            if len(missing_rows):
                weights = posteriors.copy()
                weights[missing_rows] = 0
            parts.append(self._compute_column_statistics(column, values, weights))
        return self._combine_statistics(parts)

    partial_log_densities = log_densities
    partial_statistics = statistics

    def _combine_statistics(self, parts: list[Any]) -> Statistics:
        """Return one (m, d, k) array."""
        return (np.stack(parts, axis=1),)

    def _iter_columns(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """Yield each column's values, and the indices of the rows in which it is missing."""
        for values in self.as_block(x).T:
            missing_rows = np.isnan(values).nonzero()[0]
            if len(missing_rows):
                values = values.copy()
                values[missing_rows] = _PLACEHOLDER
            yield np.ascontiguousarray(values), missing_rows


class ColumnFamily(ColumnProduct):
    """One type of distribution for all d columns. Each parameter has the shape of `means`, (m, d) or (m,)."""

    means: Array

    @functools.cached_property
    def n_tracks(self) -> int:
        return self.means.size // len(self.means)

    def _set_parameter(self, name: str, allows_zero: bool = False) -> Array:
        """Validate a positive parameter. A scalar is broadcast to the shape of `means`."""
        if name == "means":
            array = self._set_array(name, ("states",), ("states", "features"))
        else:
            if np.ndim(value := getattr(self, name)) == 0:
                object.__setattr__(self, name, np.full(self.means.shape, value))
            array = self._set_array(name, self.means.shape)
        reason = "but it cannot be negative" if allows_zero else "but it must be positive"
        raise_on_invalid(array, array < 0 if allows_zero else array <= 0, name, reason)
        return array

    def _as_matrices(self, *parameters: Array) -> list[Array]:
        """Return `parameters` with shape (m, d)."""
        return [parameter.reshape(len(self.means), -1) for parameter in parameters]

    def _replace_matrices(self, **matrices: Array) -> Any:
        """Return a copy with the (m, d) estimates of an M step."""
        estimates = {name: rows.reshape(self.means.shape) for name, rows in matrices.items()}
        return create_family(type(self), self._get_fields() | estimates)


def sum_features(features: Array, posteriors: Array) -> Array:
    """Return each state's weight, followed by its weighted sum of each of the (n, k) `features`."""
    origin = np.zeros((posteriors.shape[1], features.shape[1]))
    weights, sums, _ = kernels.compute_moments(features, posteriors, origin, False)
    return np.concatenate([weights[:, :1], sums], axis=1)
