"""The base class of emission families."""

import dataclasses
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_floats, raise_on_invalid
from kbest._support.predicates import is_in_range
from kbest.definitions.alphabet import Alphabet
from kbest.emissions.observations import Support, Values, read_values
from kbest.emissions.safeguards import Safeguards
from kbest.errors import InvalidInputError

Statistics = tuple[Array, ...]

COMPATIBILITY_MESSAGE = (
    "with equal shapes and equal shared fields (a (d, d) covariance is shared; a per-state one is (1, d, d))"
)

_SAMPLES_PER_STATE = 1000


@export_from("kbest.emissions")
class Family(ABC):
    """The base class of emission families, which hold one distribution for each of m states.

    To add a family, write a dataclass that inherits this class and implements `log_densities`, `statistics`, `updated`
    and `sample`. Each field that receives a list or an array becomes a read-only float64 array, and must have one row
    per state. Other fields are shared by all states. kbest handles tied, frozen and unvisited states, and positions at
    which all d features are missing.

    `len(family)` is m, and `family[states]` selects states.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    values: ClassVar[Values] = "real"
    """The valid input values: "real", "counts", "binary", "positive", "nonnegative" or "angles" (radians)."""

    # Whether `log_densities` and `statistics` are compiled, take rows of any type and allocate only their results.
    _is_compiled: ClassVar[bool] = False

    @abstractmethod
    def log_densities(self, x: Array) -> Array:
        """Compute the log density of each observation in each state.

        Parameters
        ----------
        x : ndarray of shape (n, d)
            A block of float64 observations.

        Returns
        -------
        ndarray of shape (n, m)
            It may contain -inf.
        """

    @abstractmethod
    def statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Compute the sufficient statistics of a block.

        Parameters
        ----------
        x : ndarray of shape (n, d)
            A block of float64 observations.
        posteriors : ndarray of shape (n, m)
            The weight of each observation in each state.

        Returns
        -------
        tuple of ndarray
            Arrays with one row per state, which add up across blocks.
        """

    @abstractmethod
    def updated(self, statistics: Statistics, safeguards: Safeguards) -> Self:
        """Re-estimate the parameters: the M step.

        Parameters
        ----------
        statistics : tuple of ndarray
            The sum of `statistics` over all blocks. Every state has a positive weight in it.
        safeguards : Safeguards
            The pseudocount and the floors on the estimates.

        Returns
        -------
        Family
            A new family of the same class.
        """

    @abstractmethod
    def sample(self, states: Array, generator: np.random.Generator) -> Array:
        """Draw one observation from each of `states`.

        Parameters
        ----------
        states : ndarray of shape (n,)
            State indices.
        generator : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        ndarray of shape (n,) or (n, d)
        """

    def partial_log_densities(self, x: Array) -> Array:
        """Compute the marginal log densities of rows with missing features. Implementing this is optional.

        Parameters
        ----------
        x : ndarray of shape (n, d)
            A block of float64 observations, with NaN for missing features.

        Returns
        -------
        ndarray of shape (n, m)

        Raises
        ------
        InvalidInputError
            If the family does not implement it.
        """
        raise InvalidInputError(
            f"{type(self).__name__} does not implement partial_log_densities: mask all of a row's columns or none"
        )

    def partial_statistics(self, x: Array, posteriors: Array) -> Statistics:
        """Compute the `statistics` of rows with missing features. Implementing this is optional.

        Parameters
        ----------
        x : ndarray of shape (n, d)
            A block of float64 observations, with NaN for missing features.
        posteriors : ndarray of shape (n, m)
            The weight of each observation in each state.

        Returns
        -------
        tuple of ndarray
            Arrays with one row per state, which add up across blocks.

        Raises
        ------
        InvalidInputError
            If the family does not implement it.
        """
        raise InvalidInputError(
            f"{type(self).__name__} does not implement partial_statistics: mask all of a row's columns or none"
        )

    def expected_statistics(self, source: Self) -> Statistics:
        """Compute the expected `statistics` of one observation per state, for `fit`'s `anchor`.

        Parameters
        ----------
        source : Family
            The distributions of the observations. The default implementation samples from them.

        Returns
        -------
        tuple of ndarray
            Arrays with one row per state, which add up across blocks.
        """
        states, generator = np.zeros(_SAMPLES_PER_STATE, int), np.random.default_rng(0)
        weights = np.full((len(states), 1), 1 / len(states))
        by_state = [
            self[j].statistics(self.as_block(source.sample(states + j, generator)), weights) for j in range(len(self))
        ]
        return tuple(map(np.concatenate, zip(*by_state, strict=True)))

    def compute_moments(self) -> tuple[Array, Array]:
        """Compute each state's mean and variance, for forecasts. Implementing this is optional.

        Returns
        -------
        means, variances : ndarray of shape (m, d)
            A moment that does not exist is NaN, or inf if it diverges.

        Raises
        ------
        TypeError
            If the family does not implement it.
        """
        raise TypeError(f"{type(self).__name__} does not implement compute_moments, which forecasts require")

    def forecast_moments(
        self, probabilities: Array, transitions: Iterable[Any], last_row: Array, covariates: Array
    ) -> tuple[Array, Array]:
        """Compute the mean and the variance of each of the next h observations.

        Parameters
        ----------
        probabilities : ndarray of shape (m,)
            The state probabilities at the last observed position.
        transitions : iterable of h matrices of shape (m, m)
            The dense or sparse transition probabilities of each step ahead.
        last_row : ndarray
            The last row that `read` returned for the input.
        covariates : ndarray of shape (h, n_covariates)
            The future values of this family's covariates.

        Returns
        -------
        means, variances : ndarray of shape (h, d - n_covariates)
        """
        weights = np.array([probabilities := probabilities @ matrix for matrix in transitions])
        return self.mix_moments(weights.reshape(-1, len(self)))

    def mix_moments(self, weights: Array) -> tuple[Array, Array]:
        """Compute the moments of mixtures of the states' distributions.

        Parameters
        ----------
        weights : ndarray of shape (h, m)
            The state probabilities of each mixture.

        Returns
        -------
        means, variances : ndarray of shape (h, d)
        """
        state_means, state_variances = self.compute_moments()

        def average_states(values: Array) -> Array:  # a state of weight 0 may have an infinite moment
            return (weights[:, :, None] * np.where(weights[:, :, None] > 0, values, 0)).sum(axis=1)

        means = average_states(state_means)
        return means, average_states(state_variances + (state_means - means[:, None]) ** 2)

    @property
    def n_tracks(self) -> int:
        """The number of features, d. A multivariate family must override this."""
        return 1

    @property
    def n_covariates(self) -> int:
        """The number of trailing columns, among the d, that are conditioned on instead of emitted."""
        return 0

    @property
    def column_keys(self) -> tuple[str | int, ...] | None:
        """The names or indices of the input columns that the family reads, or None if the model selects them."""
        return None

    @property
    def supports(self) -> tuple[Support, ...]:
        """The valid values of each column, by default `values`. An integer is a number of symbol codes."""
        return (self.values,) * self.n_tracks

    @property
    def lags(self) -> int:
        """The number of preceding rows on which a row's density depends."""
        return 0

    def get_symbol_columns(self) -> dict[int, Alphabet | None]:
        """Select the columns that hold symbols.

        Returns
        -------
        dict of int to Alphabet or None
            The alphabet of each such column, or None for integer codes.
        """
        return {}

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, for `aic` and `bic`."""
        return sum(rows.size for rows in self.get_state_parameters().values())

    def read(self, x: Any, before: Array | None = None) -> Array:
        """Validate an input and convert it to one row per position.

        Parameters
        ----------
        x : array_like of shape (n,) or (n, d)
            The input, with `numpy.ma` for missing values.
        before : ndarray, optional
            In a stream, the last row of the previous chunk.

        Returns
        -------
        ndarray
            A `numpy.ma` array if values are missing.

        Raises
        ------
        InvalidInputError
            If `x` has the wrong shape or an invalid value.
        """
        rows = read_values(x, self.n_tracks, self.supports)
        if type(rows) is not np.ndarray and type(self).partial_log_densities is Family.partial_log_densities:
            mask = np.ma.getmaskarray(rows)
            if (is_partial := mask.any(axis=1) & ~mask.all(axis=1)).any():
                cause = f"is partly masked, but {type(self).__name__} does not implement partial_log_densities"
                raise InvalidInputError("the row", int(is_partial.argmax()), f"{cause}: mask all columns or none")
        return rows

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._is_compiled = vars(cls).get("_is_compiled", False)  # a subclass may override the compiled methods

    def __post_init__(self) -> None:
        for name, value in self._get_fields().items():
            if isinstance(value, list | tuple) or np.ndim(value):
                self._set_array(name, ("states", *np.shape(value)[1:]))
        if len(sizes := {len(rows) for rows in self.get_state_parameters().values()}) != 1:
            raise ValueError(
                f"{type(self).__name__} requires arrays with a row for each state, but got lengths {sorted(sizes)}"
            )

    def __len__(self) -> int:
        return self._state_count

    def __getitem__(self, states: ArrayLike | slice) -> Self:
        """Return the family of the selected states."""
        indices = np.atleast_1d(np.arange(len(self))[states])  # type: ignore[index]
        return self.replace_state_parameters(
            {name: rows[indices] for name, rows in self.get_state_parameters().items()}
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Family) or type(other) is not type(self):
            return False
        return all(map(_are_equal, self._get_fields().values(), other._get_fields().values(), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._get_fields()), ()

    @functools.cached_property
    def _state_count(self) -> int:
        return len(next(iter(self.get_state_parameters().values())))

    def _get_fields(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def get_state_parameters(self) -> dict[str, Array]:
        """Select the fields that have one row per state.

        Returns
        -------
        dict of str to ndarray
        """
        return {
            name: value for name, value in self._get_fields().items() if isinstance(value, np.ndarray) and value.ndim
        }

    def replace_state_parameters(self, parameters: Mapping[str, Array]) -> Self:
        """Return a copy with new values of some or all of the state parameters.

        Parameters
        ----------
        parameters : mapping of str to ndarray
            Arrays with one row per state, under the names that `get_state_parameters` uses.

        Returns
        -------
        Family
        """
        return dataclasses.replace(self, **parameters)

    def _has_same_structure(self, other: Self) -> bool:
        """Return whether `other` has the same row shapes and shared fields."""
        rows = self.get_state_parameters()
        return rows.keys() == other.get_state_parameters().keys() and all(
            value.shape[1:] == other_value.shape[1:] if name in rows else _are_equal(value, other_value)
            for (name, value), other_value in zip(self._get_fields().items(), other._get_fields().values(), strict=True)
        )

    def _set_array(self, name: str, *shapes: tuple[int | str, ...]) -> Array:
        """Validate the field `name`, and replace it by a read-only copy. A scalar means one state."""
        array = as_floats(getattr(self, name), name, *(*shapes, ()) if len(shapes[0]) == 1 else shapes)
        array = array if array.ndim else array.reshape(1)
        if not array.size:
            raise ValueError(f"{name} must not be empty, but has shape {array.shape}")
        if not is_in_range(array, -sys.float_info.max, np.inf):
            raise_on_invalid(array, ~np.isfinite(array), name, "but it must be finite")
        object.__setattr__(self, name, array)
        self.__dict__.setdefault("_state_count", len(array))  # the first array has a row per state
        return array

    def as_block(self, x: Array) -> Array:
        """Convert rows to the form that `log_densities` and `statistics` receive.

        Parameters
        ----------
        x : ndarray of shape (n,) or (n, d)
            Rows from `read`.

        Returns
        -------
        ndarray of shape (n, d)
            Contiguous float64 values.
        """
        x = np.ascontiguousarray(x, float)
        return x.reshape(len(x), self.n_tracks)


def concatenate_families(families: Sequence[Family], shared_from: int = 0) -> Family:
    """Concatenate the states of compatible families. The shared fields are those of `families[shared_from]`."""
    parts = [family.get_state_parameters() for family in families]
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return families[shared_from].replace_state_parameters(rows)


def are_compatible(first: Any, other: Any) -> bool:
    """Return whether two families have the same class, row shapes and shared fields."""
    return type(first) is type(other) and first._has_same_structure(other)


def _are_equal(first: Any, other: Any) -> bool:
    is_array = isinstance(first, np.ndarray) or isinstance(other, np.ndarray)
    return np.array_equal(first, other) if is_array else first == other
