"""The methods of an HMM for time series: simulation, forecasts, transition covariates and the order of the states."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.trellis.reader import ScoreReader
from kbest._engine.trellis.scores import ColumnMap
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_floats, raise_on_invalid
from kbest._support.checks import as_integer
from kbest._support.inputs import Input
from kbest._support.limits import MAX_LENGTH, require_memory
from kbest.definitions.transitions import convert_edges, get_layout
from kbest.definitions.tying import Tying
from kbest.emissions.emission_model import EmissionModel
from kbest.emissions.family import Family
from kbest.emissions.schema import as_column_keys, find_column_indices
from kbest.inference.decoding import Seed
from kbest.models.base import Model
lazy from kbest._engine.streaming.filtering import compute_forward_increments
lazy from kbest.definitions.stationary import compute_stationary_distribution, compute_step_matrix
lazy from kbest.emissions.transition_logit import TransitionLogit, parse_logit_arguments

# The options of HMM that have one item per state.
_STATE_ARRAYS = "start", "end", "final", "silent", "segment_starts"


@export_from("kbest")
@dataclass(frozen=True, eq=False)
class Forecast:
    """The distribution of the next h positions, as `HMM.forecast_observations` returns it. Row 0 is one step ahead.

    Parameters
    ----------
    state_probabilities : ndarray of shape (h, m)
        The probability of each state.
    means, variances : ndarray of shape (h,), or (h, d) if the model emits several columns
        The moments of the observations, over all states. They are NaN for symbols.
    """

    state_probabilities: Array
    means: Array
    variances: Array


class SeriesMethods(Model):
    """The time-series methods of `HMM`, which documents the attributes."""

    transitions: Any
    emissions: Any
    edge_probabilities: Array
    tying: Tying | None
    transition_covariates: tuple[str | int, ...] | None
    transition_coefficients: Array | None
    covariate_centers: Array | None
    emission_model: EmissionModel

    @property
    def stationary_distribution(self) -> Array:
        """The (m,) long-run fraction of positions in each state; with covariates, at `covariate_centers`.

        Reading it raises ValueError if paths can end, or if the chain has several closed classes.
        """
        return compute_stationary_distribution(self.edges, self.edge_probabilities, self.silent)

    def generate(self, n: int, *, seed: Seed | None = None, covariates: Any = None) -> tuple[Any, Array]:
        """Sample a sequence from the model, conditioned on its length.

        Parameters
        ----------
        n : int
            The number of positions.
        seed : int or numpy.random.Generator, optional
            Makes the result reproducible.
        covariates : frame or array_like of shape (n, c), optional
            The values of the model's c covariates, which are required if it has any. An array has them in the order
            of the input's columns.

        Returns
        -------
        x : str, list or ndarray
            The observations; symbols if the model has an alphabet. With several columns, it is a numeric array
            that includes the covariates, and has codes for symbols.
        states : ndarray, shape (n,)
            The emitting state at each position.

        Raises
        ------
        NoPathError
            If the model has no path of length `n`.
        """
        n, family = as_integer(n, "n", 1, MAX_LENGTH), self.emission_model.family
        require_memory(8.0 * n * family.n_tracks, "generate several shorter sequences")
        generator, schema = np.random.default_rng(seed), self.emission_model.schema
        has_other_columns = covariates is not None or schema.covariate_indices or schema.emission_indices
        template = schema.expand_covariates(covariates, n) if has_other_columns else None
        reader = ScoreReader(self._graph, ColumnMap(self._graph), None)
        uniform_trellis = reader.read(np.broadcast_to(0.0, (n, self.n_states)), False)
        if self.transition_logit:
            uniform_trellis = self.transition_logit.attach_weights(uniform_trellis, template)
        states = self._draw_paths(uniform_trellis, 1, True, generator)[0].states
        return self.emission_model.sample_observations(states, template, generator), states

    def compute_predictive_log_likelihoods(self, x: Input) -> Array:
        """Compute log p(x[t] | x[:t]) at each position t.

        Their sum is `log_likelihood(x)`, unless the model has `end` or `final`, which they ignore as `filter` does.

        Parameters
        ----------
        x : str, array_like or frame
            One input of n positions.

        Returns
        -------
        ndarray, shape (n,)

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` is invalid, or has no path.

        Examples
        --------
        >>> hmm = kbest.HMM([[1, 0], [0, 1]], [[1, 0], [0.5, 0.5]], alphabet="HT")
        >>> np.exp(hmm.compute_predictive_log_likelihoods("HTH")).round(3).tolist()
        [0.75, 0.167, 0.5]
        """
        return compute_forward_increments(self._build_trellis(x))

    def forecast_observations(self, x: Input, horizon: int, *, covariates: Any = None) -> Forecast:
        """Forecast the states and the observations that follow an input, given that the sequence continues.

        Parameters
        ----------
        x : str, array_like or frame
            The observations so far.
        horizon : int
            The number of steps ahead, h.
        covariates : frame or array_like of shape (h, c), optional
            The future values of the model's covariates, as for `generate`. They are required if it has any.

        Returns
        -------
        Forecast

        Raises
        ------
        InvalidInputError, NoPathError
            If `x` or `covariates` is invalid, or `x` has no path.
        ValueError
            If no path continues for `horizon` steps.
        TypeError
            If a user-defined family does not implement `compute_moments`.

        Examples
        --------
        >>> hmm = kbest.HMM([[0.9, 0.1], [0.1, 0.9]], kbest.emissions.Gaussian([0, 10], variances=1))
        >>> hmm.forecast_observations([0.1, 9.8], 3).means.round(2).tolist()
        [9.0, 8.2, 7.56]
        """
        horizon, schema = as_integer(horizon, "horizon", 1, MAX_LENGTH), self.emission_model.schema
        family = self.emissions if isinstance(self.emissions, Family) else self.emission_model.family
        require_memory(40.0 * horizon * self.n_states * schema.column_count, "pass a smaller horizon")
        future, x = schema.expand_covariates(covariates, horizon), self.emission_model.to_array(x)
        last_row, filtered = schema.read_rows(family, x)[-1], self.filter(x)[-1]
        columns = list(schema.emission_indices or range(family.n_tracks))[family.n_tracks - family.n_covariates :]
        probabilities = np.empty((horizon, self.n_states))

        def iter_conditioned_matrices() -> Iterator[Any]:
            row = filtered
            for step, matrix in enumerate(self._iter_step_matrices(future)):
                row = row @ matrix
                if not (mass := row.sum()):
                    raise ValueError(f"no path continues for {step + 1} steps after x: pass a smaller horizon")
                probabilities[step] = row = row / mass
                yield matrix / mass

        moments = family.forecast_moments(filtered, iter_conditioned_matrices(), last_row, future[:, columns])
        return Forecast(probabilities, *(values[:, 0] if values.shape[1] == 1 else values for values in moments))

    def compute_transition_matrices(self, covariates: Any) -> Array:
        """Compute the transition probabilities at given values of the covariates.

        Parameters
        ----------
        covariates : frame or array_like of shape (n, c)
            The values of `transition_covariates`. An array has them in that order, and may be (n,) if c is 1.

        Returns
        -------
        ndarray, shape (n, m, m)

        Raises
        ------
        ValueError
            If the model has no `transition_covariates`, or `covariates` is invalid.
        """
        if not (logit := self.transition_logit):
            raise ValueError("the model has no transition_covariates: read its transitions instead")
        probabilities = logit.compute_probabilities(logit.convert_covariates(covariates))
        require_memory(8.0 * len(probabilities) * self.n_states**2, "pass fewer rows")
        matrices = np.zeros((len(probabilities), self.n_states, self.n_states))
        matrices[:, *self.edges] = probabilities
        return matrices

    def sort_states(self, keys: ArrayLike) -> Self:
        """Return the same model with its states in ascending order of `keys`. Equal keys keep their order.

        Names and labels move with their states, unless they are the default indices.

        Parameters
        ----------
        keys : array_like of shape (m,)
            A number for each state, such as `hmm.emissions.means`.

        Returns
        -------
        HMM

        Raises
        ------
        ValueError
            If `keys` has the wrong shape, or contains NaN.

        Examples
        --------
        >>> hmm = kbest.HMM([[0.9, 0.1], [0.3, 0.7]], kbest.emissions.Poisson([8, 2]))
        >>> hmm.sort_states(hmm.emissions.rates).transitions.tolist()
        [[0.7, 0.3], [0.1, 0.9]]
        """
        m = self.n_states
        keys = as_floats(keys, "keys", (m,), (m, 1)).ravel()
        raise_on_invalid(keys, np.isnan(keys), "keys", "which has no order")
        order = keys.argsort(kind="stable")
        ranks, (sources, targets) = order.argsort(), self.edges
        changes = {name: values[order] for name in _STATE_ARRAYS if (values := getattr(self, name)) is not None}
        layout = get_layout(self.transitions)
        changes["transitions"] = convert_edges(layout, ranks[sources], ranks[targets], self.edge_probabilities, m)
        changes["emissions"] = self.emissions[order]
        if self.transition_coefficients is not None:
            changes["transition_coefficients"] = self.transition_coefficients[np.ix_(order, order)]
        if self.tying is not None:
            changes["tying"] = _renumber_tying(self.tying, ranks)
        is_numbered = self.states == tuple(range(m))
        changes["states"] = None if is_numbered else [self.states[state] for state in order]
        changes["labels"] = [self.labels[state] for state in order]
        if is_numbered and all(label in (state, None) for state, label in enumerate(self.labels)):
            changes["labels"] = None
            changes["blank_label"] = None if self.blank_label is None else int(ranks[self.blank_label])
        return self.__replace__(**changes)

    @functools.cached_property
    def transition_logit(self) -> TransitionLogit | None:
        """The transitions as a function of the covariates, or None. It is not part of the stable interface."""
        if self.transition_coefficients is None or self.covariate_centers is None:
            return None
        schema = self.emission_model.schema
        indices = find_column_indices(self.transition_covariates or (), schema.names, "transition_covariates")
        return TransitionLogit(
            schema, indices, self.edges, self.edge_probabilities, self.transition_coefficients, self.covariate_centers
        )

    def __replace__(self, **changes: Any) -> Self:
        raise NotImplementedError

    def _init_covariates(self, keys: Any, coefficients: Any, centers: Any, edge_count: int) -> tuple[str | int, ...]:
        keys = () if keys is None else as_column_keys(keys, "transition_covariates")
        if keys:
            coefficients, centers = parse_logit_arguments(len(keys), coefficients, centers, self.silent, edge_count)
        elif coefficients is not None or centers is not None:
            raise ValueError("transition_coefficients and covariate_centers require transition_covariates")
        self._set_attributes(
            transition_covariates=keys or None, transition_coefficients=coefficients, covariate_centers=centers
        )
        return keys

    def _iter_step_matrices(self, x: Array) -> Iterator[Any]:
        """Yield the matrix of the step into each row of the input array `x`."""
        if logit := self.transition_logit:
            for covariates in logit.read_covariates(x):
                yield compute_step_matrix(self.edges, logit.compute_probabilities(covariates[None])[0], self.silent)
        else:
            yield from [compute_step_matrix(self.edges, self.edge_probabilities, self.silent)] * len(x)


def _renumber_tying(tying: Tying, ranks: Array) -> Tying:
    tying.check_states(len(ranks))
    indices = np.append(ranks, -1)  # the start and the end are -1

    def renumber_states(states: Any) -> Any:
        return indices[np.array(states, int)].tolist()

    return Tying(
        map(renumber_states, tying.emissions),
        map(renumber_states, tying.transitions),
        renumber_states(tying.frozen_emissions),
        renumber_states(tying.frozen_transitions),
        [(renumber_states(states), duration) for states, duration in tying.durations],
    )
