"""Hidden Markov models: transition probabilities, and a table or a family of emissions."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kbest._engine.kernels.weights import reweight_graph
from kbest._engine.support.logarithm import log
from kbest._engine.trellis.trellis import Trellis
from kbest._pickling.versioning import export_from
from kbest._support.arrays import Array, as_state_mask, check_frame_order, check_shape, make_read_only
from kbest._support.limits import require_memory
from kbest._support.predicates import is_in_range
from kbest.definitions.alphabet import Alphabet, as_alphabet
from kbest.definitions.durations import Duration
from kbest.definitions.transitions import SparseTransitions, convert_edges, get_layout
from kbest.definitions.tying import Tying
from kbest.emissions import blocks
from kbest.emissions.emission_model import EmissionModel, create_emission_model
from kbest.emissions.family import Family
from kbest.emissions.table import SUM_TOLERANCE, check_row_sums
from kbest.inference.constraints import Constraints
from kbest.inference.decoding import Seed
from kbest.inference.expected_counts import Counts
from kbest.models.hmm_arguments import as_probabilities, parse_emissions, parse_transitions
from kbest.models.series_methods import SeriesMethods
lazy from kbest.emissions.from_hmmlearn import convert_emissions
lazy from kbest.fitting import Fit, FitOptions, fit
lazy from kbest.fitting.family_templates import FamilyName
lazy from kbest.fitting.initialization import InitializationOptions, initialize_model

type FamilyChoice = FamilyName | type[Family] | Family
type StateSelection = ArrayLike | Iterable[int]


class HMMOptions(TypedDict, total=False):
    """The keyword-only parameters of `HMM`."""

    alphabet: Alphabet | Iterable[str] | None
    end: ArrayLike | None
    final: StateSelection | None
    silent: StateSelection | None
    labels: Iterable[str | int | None] | None
    states: Iterable[str | int] | None
    tying: Tying | None
    column_names: Iterable[str] | None
    emission_columns: Iterable[str | int] | None
    transition_covariates: Iterable[str | int] | None
    transition_coefficients: ArrayLike | None
    covariate_centers: ArrayLike | None
    blank_label: str | int | None
    segment_starts: StateSelection | None


@export_from("kbest")
class HMM(SeriesMethods):
    """A hidden Markov model with m states. Each parameter is also a read-only attribute.

    Parameters
    ----------
    transitions : array_like, SciPy sparse matrix or SparseTransitions, shape (m, m)
        `transitions[i, j]` is the probability of a step from state i to state j.
    emissions : array_like of shape (m, symbols), Family, or list of Family
        A table of symbol probabilities, or a family from `kbest.emissions` with a distribution per state. A list of
        compatible families is concatenated. A numeric family's input is an (n,) or (n, features) array or frame.
        Missing values are marked with `numpy.ma` in an array, and with null or NaN in a frame.
    start : array_like, shape (m,), optional
        The start probabilities; uniform by default.
    alphabet : Alphabet, str or list of str, optional
        The table's symbols. Without it, an input consists of integer codes.
    end : array_like, shape (m,), optional
        The probability that a path ends in each state. It counts towards the sum of the row of `transitions`.
    final : array_like of bool or set of int, optional
        The states in which a path may end, if there is no `end`; by default every emitting state.
    silent : array_like of bool or set of int, optional
        The states that emit nothing.
    labels, states : list of str or int, optional
        Each state's label and name. Names default to the indices, and labels to the names.
    tying : Tying, optional
        The parameters that training ties or freezes.
    column_names : list of str, optional
        The names of the input's columns. The model selects them from a pandas, polars or Arrow frame by name, and
        reads an array by position. `from_data` and `fit` set them from the first frame.
    emission_columns : list of str or int, optional
        The names or indices of the columns that the family reads, in its order, if those are not all of the input's.
        The attribute holds indices.
    transition_covariates : list of str or int, optional
        The names or indices of c input columns. With the values z in row t, the step from t - 1 to t leads from i to j
        in proportion to `transitions[i, j] * exp(transition_coefficients[i, j] @ (z - covariate_centers))`.
    transition_coefficients : array_like, shape (m, m, c), optional
        Zeros by default.
    covariate_centers : array_like, shape (c,), optional
        Zeros by default. If all coefficients are 0, `fit` sets the centres to the means of the covariates.
    blank_label : str or int, optional
        The label whose segments `Path.output` omits.
    segment_starts : array_like of bool or set of int, optional
        The states that begin a new segment at each visit, even if the label does not change.

    Raises
    ------
    ValueError
        If the shapes disagree, a value is not a probability, or a distribution does not sum to 1.

    Examples
    --------
    >>> hmm = kbest.HMM([[0.9, 0.1], [0.2, 0.8]], [[0.9, 0.1], [0.1, 0.9]], alphabet="ab")
    >>> hmm.decode("aaabbb")[0].states.tolist()
    [0, 0, 0, 1, 1, 1]
    """

    emissions: Any  # an array or a subclass of Family, whose own fields must stay accessible without a cast
    start: Array
    end: Array | None
    final: Array | None
    alphabet: Alphabet | None
    edge_probabilities: Array
    tying: Tying | None
    column_names: tuple[str, ...] | None
    emission_columns: tuple[int, ...] | None
    transition_covariates: tuple[str | int, ...] | None
    transition_coefficients: Array | None
    covariate_centers: Array | None
    emission_model: EmissionModel  # for training code; not part of the stable interface

    _layout: str

    def __init__(
        self,
        transitions: ArrayLike | SparseTransitions,
        emissions: ArrayLike | Family | Sequence[Family],
        start: ArrayLike | None = None,
        *,
        alphabet: Alphabet | Iterable[str] | None = None,
        end: ArrayLike | None = None,
        final: StateSelection | None = None,
        silent: StateSelection | None = None,
        labels: Iterable[str | int | None] | None = None,
        states: Iterable[str | int] | None = None,
        tying: Tying | None = None,
        column_names: Iterable[str] | None = None,
        emission_columns: Iterable[str | int] | None = None,
        transition_covariates: Iterable[str | int] | None = None,
        transition_coefficients: ArrayLike | None = None,
        covariate_centers: ArrayLike | None = None,
        blank_label: str | int | None = None,
        segment_starts: StateSelection | None = None,
    ) -> None:
        if tying is not None and not isinstance(tying, Tying):
            raise TypeError(f"tying must be a kbest.Tying, not {type(tying).__name__}")
        if end is not None and final is not None:
            raise ValueError("give end or final, not both")
        arguments = {"transitions": transitions, "emissions": emissions, "start": start, "end": end}
        emissions, alphabet = parse_emissions(emissions, as_alphabet(alphabet))
        m = len(emissions)
        self._init_states(m, silent, labels, states)
        self._init_segments(blank_label, segment_starts)
        check_frame_order(arguments, itertools.chain(self._iter_name_orders(), [alphabet.symbols if alphabet else ()]))
        transitions, (sources, targets, probabilities) = parse_transitions(transitions, m)
        start = as_probabilities(np.full(m, 1 / m) if start is None else start, "start", (m,))
        end = None if end is None else as_probabilities(end, "end", (m,))
        final = None if final is None else as_state_mask(final, "final", m)
        self._set_attributes(alphabet=alphabet, emissions=emissions, start=start, end=end, final=final, tying=tying)
        self._check_sums(np.bincount(sources, probabilities, m))

        covariates = self._init_covariates(
            transition_covariates, transition_coefficients, covariate_centers, len(sources)
        )
        weights = None if covariates else log(probabilities)
        graph = self._make_graph(sources, targets, weights, log(start), self._compute_end_scores())
        layout = get_layout(transitions)
        probabilities = make_read_only(probabilities if layout == "dense" else probabilities[graph.order])
        self._set_attributes(_graph=graph, _transitions=transitions, _layout=layout, edge_probabilities=probabilities)
        emission_model = create_emission_model(
            graph, emissions, alphabet, column_names, emission_columns, self.states, self.silent, tying, covariates
        )
        self._set_attributes(emission_model=emission_model, column_names=emission_model.schema.names)
        self._set_attributes(emission_columns=emission_model.schema.emission_indices)

    @property
    def transitions(self) -> Any:
        """The transitions in the form that was passed. A SciPy matrix cannot be made read-only, so it is a copy."""
        return self._transitions.copy() if hasattr(self._transitions, "tocoo") else self._transitions

    @property
    def durations(self) -> dict[Any, Duration]:
        """The current value of each gamma or Poisson `Duration`, by the name of its state in the `ModelBuilder`."""
        items = self.tying.durations if self.tying else ()
        return {str(self.states[states[0]]).removesuffix(".1"): duration for states, duration in items}

    @classmethod
    def from_data(
        cls,
        xs: Iterable[Any],
        n_states: int,
        family: FamilyChoice | Mapping[Any, FamilyChoice] = "gaussian",
        seed: Seed | None = 0,
        *,
        lengths: ArrayLike | Iterable[int] | None = None,
        **options: Unpack[InitializationOptions],
    ) -> HMM:
        """Create a fully connected starting model for `fit`.

        It clusters a sample of the data, and then searches all of the data for regimes that the result lacks.

        Parameters
        ----------
        xs : iterable of inputs
            A batch, such as `[x]`.
        n_states : int
            From 1 to 256.
        family : str, Family subclass, Family or dict, default "gaussian"
            "gaussian", "gaussian_mixture", "student_t", "gamma", "von_mises", "regression", "poisson",
            "negative_binomial", "bernoulli", "markov" or "table", or the corresponding class. A dict from column names
            or indices to those builds `Independent`. With "gaussian", a frame's categorical columns are tables.
            An instance with one state, such as one of your own family, is the starting value of every state.
        seed : int or numpy.random.Generator, default 0
            Seeds the sample and the clustering.
        lengths : array_like of int, optional
            The length of each input of a padded or concatenated array.
        **options
            `covariance` for Gaussians, mixtures and regression: "diagonal" (default), "full", "tied" or "spherical".
            `n_components` for a mixture: 1 to 256, default 2. `order` (default 1) and `alphabet` for symbols.
            `lags` (0 to 60, default 0) and `covariates` (column names or indices) for regression.
            `labels`, `states`, `column_names` and `transition_covariates` as for `HMM`.

        Returns
        -------
        HMM

        Raises
        ------
        InvalidInputError
            If an input is invalid for the family.
        TypeError
            If an option does not apply to the family.

        Examples
        --------
        >>> x = np.random.default_rng(0).normal(np.repeat([0, 10], 200))
        >>> kbest.HMM.from_data([x], 2).fit([x]).model.emissions.means.round().tolist()
        [0.0, 10.0]
        """
        return initialize_model(HMM, xs, n_states, family, seed, lengths, dict(options))

    @classmethod
    def from_hmmlearn(cls, model: object, **options: Unpack[HMMOptions]) -> Self:
        """Convert a fitted hmmlearn model.

        Parameters
        ----------
        model : CategoricalHMM, GaussianHMM, GMMHMM or PoissonHMM
            The model to convert.
        **options
            The keyword-only parameters of `HMM`.

        Returns
        -------
        HMM

        Raises
        ------
        ValueError
            If `model` is not fitted or has another type.
        """
        emissions = convert_emissions(model)
        return cls(model.transmat_, emissions, model.startprob_, **options)  # type: ignore[attr-defined]

    def scores(self, x: Any) -> Array:
        """Compute the log emission density, or log probability, of each position in each state.

        Parameters
        ----------
        x : str, array_like or frame
            One input of n positions.

        Returns
        -------
        ndarray, shape (n, m)
            A silent state's column is -inf.

        Raises
        ------
        InvalidInputError
            If `x` is invalid for this model.
        """
        if isinstance(x, Trellis):
            raise TypeError("scores does not accept a prepared input: pass the original input as x")
        family = self.emission_model.family
        rows = self.emission_model.schema.read_rows(family, x)
        require_memory(16.0 * len(rows) * self.n_states, "score the input in chunks")
        scores = blocks.compute_log_densities(family, rows).take(self.emission_model.distribution_indices, axis=1)
        scores[:, self.silent] = -np.inf
        return scores

    def fit(self, xs: Iterable[Any], **options: Unpack[FitOptions[HMM]]) -> Fit[HMM]:
        """Train a copy of this model.

        Parameters
        ----------
        xs : iterable of inputs
            A batch, such as `[x]`.
        **options
            The keyword parameters of `kbest.fitting.fit`, such as `labellings`, `method` and `max_iterations`.

        Returns
        -------
        Fit
            The trained `model`, its `history` and its information criteria.

        Raises
        ------
        InvalidInputError, NoPathError
            If an input is invalid or has no path. `.index` identifies it.

        Examples
        --------
        >>> coin = kbest.HMM([[1]], [[0.5, 0.5]], alphabet="HT")
        >>> coin.fit(["HHHT"]).model.emissions.tolist()
        [[0.75, 0.25]]
        """
        return fit(self, xs, **options)

    def expected_counts(
        self,
        xs: Iterable[Any],
        *,
        constraints: Iterable[Constraints] | None = None,
        weights: ArrayLike | Iterable[float] | None = None,
        lengths: Iterable[int] | None = None,
        threads: int | None = None,
    ) -> Counts:
        """Compute the expected counts of a batch: the E step of Baum-Welch training.

        Parameters
        ----------
        xs : iterable of inputs
            A batch.
        constraints, lengths, threads : optional
            As for `decode_batch`.
        weights : array_like, shape (inputs,), optional
            The multiplier of each input's counts; 1 by default.

        Returns
        -------
        Counts
            Its `emissions` have shape (m, symbols) for a table, and are otherwise the family's `statistics`.
            An input with no path has a log-likelihood of -inf and adds no counts.

        Raises
        ------
        InvalidInputError
            If an input is invalid for this model.
        """
        return (self.transition_logit or self.emission_model).compute_expected_counts(
            self, xs, constraints, weights, lengths, threads
        )

    def replace_parameters(
        self,
        start: Array,
        transitions: Array,
        end: Array,
        emissions: Array | Family,
        transition_coefficients: Array | None = None,
        tying: Tying | None = None,
    ) -> HMM:
        """Return a model with this structure and new probabilities, faster than the constructor, for training loops.

        The new model retains the arguments without copying them or checking their sums, so they must not change.

        Parameters
        ----------
        start, end : ndarray of float64, shape (m,)
            The start and end probabilities. `end` is ignored if this model has none.
        transitions : ndarray of float64, shape (edges,)
            The transition probabilities in the order of `edges`.
        emissions : ndarray or Family
            A value with the type and shape of this model's `emissions`.
        transition_coefficients : ndarray of float64, shape (m, m, c), optional
            By default, this model's.
        tying : Tying, optional
            This model's `tying` with the parametric durations that `transitions` now has. By default, unchanged.

        Returns
        -------
        HMM

        Raises
        ------
        ValueError
            If a shape differs from this model's, or a probability is negative or NaN.
        """
        changes: dict[str, Any] = {} if self.end is None else {"end": end}
        if tying is not None:
            changes["tying"] = tying
        if transitions.shape != self.edge_probabilities.shape:
            check_shape(transitions, "transitions", self.edge_probabilities.shape)
        if transition_coefficients is not None:
            check_shape(
                transition_coefficients, "transition_coefficients", getattr(self.transition_coefficients, "shape", ())
            )
            changes["transition_coefficients"] = transition_coefficients
        # A zero probability removes an edge and needs a new graph. The constructor also rejects invalid arguments.
        is_valid = start.shape == end.shape == self.start.shape and is_in_range(start, 0, math.inf)
        is_valid = is_valid and is_in_range(transitions, math.ulp(0), math.inf)
        if not (is_valid and self.emission_model.is_compatible(emissions)):
            arranged = convert_edges(self._layout, *self.edges, transitions, self.n_states)
            return HMM(arranged, emissions, start, **self._get_options() | changes)
        clone = HMM.__new__(HMM)
        attributes = clone.__dict__
        attributes.update(self._structure)
        attributes.update(changes, start=start, emissions=emissions, edge_probabilities=transitions)
        weights = None if self.transition_covariates else log(transitions)
        end_scores = None if self.end is None else clone._compute_end_scores()
        graph = attributes["_graph"] = reweight_graph(self._graph, weights, log(start), end_scores)
        attributes["emission_model"] = self.emission_model.rebind(graph, emissions)
        return clone

    def __replace__(self, **changes: Any) -> Self:
        arguments = {"transitions": self._transitions, "emissions": self.emissions, "start": self.start}
        return type(self)(**arguments | self._get_options() | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._get_options()), (self._transitions, self.emissions, self.start)

    def _get_options(self) -> dict[str, Any]:
        return dict(zip(_OPTION_NAMES, _get_option_values(self), strict=True))

    @functools.cached_property
    def _structure(self) -> dict[str, Any]:
        """The attributes that `replace_parameters` copies."""
        names = "n_states", "edges", "_label_encoder", "_paths_factory", "_layout"
        cached = {} if self.transition_covariates else {"transition_logit": None}
        return self._get_options() | {name: getattr(self, name) for name in names} | cached

    @functools.cached_property
    def _transitions(self) -> Any:
        """A trained model builds its matrix on demand, because it may be large and never read."""
        arranged = convert_edges(self._layout, *self.edges, self.edge_probabilities, self.n_states)
        return make_read_only(arranged) if self._layout == "dense" else arranged

    @functools.cached_property
    def _reader(self) -> Any:  # type: ignore[override]
        return self.emission_model.reader

    def _compute_end_scores(self) -> Array | None:
        """Return None for the default, in which every emitting state is final."""
        weights = self.final if self.end is None else self.end
        if weights is None:
            return None
        if not np.count_nonzero(weights):
            raise ValueError(f"no path can stop: {'final' if self.end is None else 'end'} is zero for every state")
        return log(weights)

    def _read_input(self, x: Any, copy_input: bool, first_step: int | None) -> Trellis:
        if self.transition_logit is None:
            return self._reader.read(x, copy_input)
        x = self.emission_model.schema.convert_input(x)
        return self.transition_logit.attach_weights(self._reader.read(x, copy_input), x)

    def _read_chunk(self, x: Any, first_step: int, context: Any, copy_input: bool) -> tuple[Trellis, Any]:
        if not isinstance(x, Trellis):
            trellis, context = self.emission_model.read_stream_chunk(x, context, copy_input)
            return self.transition_logit.attach_weights(trellis, x) if self.transition_logit else trellis, context
        if self.emission_model.requires_context:
            raise ValueError("a prepared input lacks the preceding symbols or lags of the stream: push the input")
        return super()._read_chunk(x, first_step, context, copy_input)

    def _is_single_input(self, shape: tuple[int, ...]) -> bool:
        return self.emission_model.is_single_input(shape)

    def _select_columns(self, x: Any) -> Any:
        return self.emission_model.schema.convert_batch(x)

    def _check_sums(self, outgoing_mass: Array) -> None:
        if abs((total := sum(self.start.tolist())) - 1) > SUM_TOLERANCE:
            raise ValueError(f"start sums to {total:.9g}, not 1")
        sums = outgoing_mass if self.end is None else outgoing_mass + self.end
        if is_in_range(sums, 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE):
            return
        # A final state needs no outgoing transition, and neither does the silent sink of a censored duration.
        may_be_terminal = np.zeros(self.n_states, bool) if self.final is None else self.final | self.silent
        note = "" if self.end is None else ", with its end probability,"
        check_row_sums("transitions", sums, may_be_terminal & (outgoing_mass == 0), self.states, note)


_OPTION_NAMES = sorted(HMMOptions.__optional_keys__)
_get_option_values = operator.attrgetter(*_OPTION_NAMES)
