"""`HMM.from_data`: creates a starting model for training."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np

from kbest._support.arrays import Array
from kbest._support.checks import as_integer
from kbest.definitions.alphabet import Alphabet
from kbest.emissions import Family, Independent, Regression, Table
from kbest.emissions.columnwise import ColumnProduct
from kbest.fitting.clustering import (
    CONTEXT_LENGTHS,
    cluster_randomly,
    cluster_states,
    create_safeguards,
    forward_fill,
    sort_clusters,
)
from kbest.fitting.family_templates import FAMILIES, Covariance, FamilySpec, create_input_mapper, get_family_spec
from kbest.fitting.free_family import FreeFamily
from kbest.fitting.input_columns import InputColumns
from kbest.fitting.protocol import TrainableModel
from kbest.fitting.rare_regimes import find_worst_window, reassign_state
from kbest.fitting.result import Fit
from kbest.fitting.tables import Indices
from kbest.fitting.training import fit
from kbest.fitting.training_set import TrainingSet, materialize_iterator

MAX_STATES = 256

_WINDOW_COUNT, _WINDOW_LENGTH = 200, 128  # the sample
_TRIAL_ITERATIONS = 8
_TWO_STATE_ITERATIONS, _MULTISTART_ITERATIONS = (2, 6), (8, 24)  # of each candidate, and then of each finalist
_MAX_RANDOM_STARTS, _RANDOM_START_CELLS = 24, 1 << 18  # fewer on a large sample, where a start costs more
_MAX_REASSIGNMENTS = 8
_MIN_REASSIGNMENT_GAIN = 10.0  # nats, on all of the data
_get_log_likelihood = operator.attrgetter("log_likelihood")
_UNIFORM_FRACTION = 0.01  # mixed into the transitions, so that none starts too small for training to increase it


class InitializationOptions(TypedDict, total=False):
    """The `**options` of `HMM.from_data`."""

    covariance: Covariance
    n_components: int
    order: int
    lags: int
    covariates: Iterable[str | int] | None
    alphabet: Alphabet | Iterable[str] | None
    labels: Iterable[str | int | None] | None
    states: Iterable[str | int] | None
    column_names: Iterable[str] | None
    transition_covariates: Iterable[str | int] | None


def initialize_model[Model: TrainableModel](
    create_model: Callable[..., Model],
    xs: Iterable[Any],
    state_count: int,
    family: Any,
    seed: Any,
    lengths: Any,
    options: dict[str, Any],
) -> Model:
    """Implement `HMM.from_data`. `create_model` is the model's constructor."""
    state_count = as_integer(state_count, "n_states", 1, MAX_STATES)
    xs, lengths = materialize_iterator(xs), materialize_iterator(lengths)
    spec, template, columns = _create_template(xs, lengths, state_count, family, options)
    if unknown := sorted(options.keys() - {"labels", "states"}):
        raise TypeError(f"from_data takes no {unknown[0]} for the family {spec.family_type.__name__}")
    # The search ignores the transitions' covariates, so its models need names to know the width of an array.
    covariates = columns.get_keys(columns.indices.get("transition_covariates", ()))
    names = columns.names or (tuple(map(str, range(columns.count))) if covariates else None)
    family_columns = columns.indices["emitted"] + columns.indices.get("covariates", ())
    is_selection = covariates or family_columns != tuple(range(columns.count))
    create_model = partial(create_model, column_names=names, emission_columns=family_columns if is_selection else None)
    inputs = TrainingSet(create_model([[1]], template), xs, lengths)

    best = _ModelSearch(create_model, spec, inputs, state_count, np.random.default_rng(seed)).find_best_model()
    transitions = (1 - _UNIFORM_FRACTION) * best.transitions + _UNIFORM_FRACTION / state_count
    options |= {"column_names": columns.names, "transition_covariates": covariates}
    model = create_model(transitions, best.emissions, alphabet=best.emission_model.alphabet, **options)
    if covariates:
        TrainingSet(model, xs, lengths)  # raises if a covariate is missing or is not a number
    return model


def _create_template(
    xs: Any, lengths: Any, state_count: int, family: Any, options: dict[str, Any]
) -> tuple[FamilySpec, Family, InputColumns]:
    """Return a family of one state with the data's shapes. The options that it uses are removed from `options`."""
    spec, is_by_column = get_family_spec(family), isinstance(family, Mapping | frozendict)
    arguments = {
        "family": list(family) if is_by_column else family.column_keys if isinstance(family, Family) else None,
        "covariates": options.pop("covariates", None) if issubclass(spec.family_type, Regression) else None,
        "transition_covariates": options.pop("transition_covariates", None),
    }
    is_symbolic = issubclass(spec.family_type, Table)
    columns = InputColumns.from_batch(xs, lengths, options.pop("column_names", None), arguments, is_symbolic)
    emitted = columns.indices["emitted"]
    if spec is FAMILIES["gaussian"] and any(flags := list(map(columns.is_categorical, emitted or [0]))):
        family = dict(enumerate("table" if flag else "gaussian" for flag in flags)) if len(flags) > 1 else "table"
        spec, is_by_column = get_family_spec(family), len(flags) > 1

    def create_member(spec: FamilySpec, indices: tuple[int, ...], options: dict[str, Any]) -> Family:
        spec_options = {name: options.pop(name, default) for name, default in spec.defaults.items()}
        if spec_options.get("alphabet", False) is None:
            spec_options["alphabet"] = columns.infer_alphabet(indices[0] if indices else 0)
        if spec is FAMILIES["regression"]:
            spec_options["covariate_count"] = len(columns.indices.get("covariates", ()))
        map_inputs = create_input_mapper(columns.parts, partial(columns.select_columns, indices))
        return spec.create_template(spec.family_type, map_inputs, state_count, **spec_options)

    if not is_by_column:
        return spec, create_member(spec, emitted, options), columns
    pairs = zip(family.values(), emitted, strict=True)
    members = [create_member(get_family_spec(member), (index,), {}) for member, index in pairs]
    return spec, Independent(dict(zip(columns.get_keys(emitted), members, strict=True))), columns


@dataclass
class _ModelSearch:
    """Trains candidate models briefly on a sample of `inputs`."""

    create_model: Callable[..., TrainableModel]
    spec: FamilySpec
    inputs: TrainingSet
    state_count: int
    rng: np.random.Generator

    def find_best_model(self) -> TrainableModel:
        """Try several clusterings, then move redundant states to the data that the best result explains worst."""
        windows = set(self.inputs.sample_windows(_WINDOW_COUNT, _WINDOW_LENGTH, self.rng))
        self._load_sample(windows)
        trials = range(len(CONTEXT_LENGTHS) if self.state_count > 1 else 1)
        family = self.inputs.family
        clusterings = (cluster_states(family, self._rows, self.state_count, trial, self.rng) for trial in trials)
        if isinstance(family, Regression | ColumnProduct):
            candidates = self._select_finalists(list(clusterings))
        else:
            candidates = list(map(self._train_candidate, clusterings))
        best = max(candidates, key=_get_log_likelihood).model
        if self.state_count == 1:
            return best

        log_likelihood = self.inputs.compute_log_likelihood(best)
        for _ in range(_MAX_REASSIGNMENTS):
            family = best.emission_model.family
            worst_window = find_worst_window(family, self.inputs, self._rows, _WINDOW_LENGTH)
            if worst_window not in windows:
                windows.add(worst_window)
                self._load_sample(windows)
            start = sorted(windows).index(worst_window) * _WINDOW_LENGTH
            clusters = reassign_state(family, self._rows, slice(start, start + _WINDOW_LENGTH))
            candidate = self._train_candidate(sort_clusters(clusters, forward_fill(self._rows), self.state_count)).model
            # The sample now over-represents rare values, so the comparison uses all of the data.
            candidate_log_likelihood = self.inputs.compute_log_likelihood(candidate)
            if not candidate_log_likelihood > log_likelihood + _MIN_REASSIGNMENT_GAIN:
                break
            best, log_likelihood = candidate, candidate_log_likelihood
        return best

    def _select_finalists(self, clusterings: list[Indices]) -> list[Fit[TrainableModel]]:
        """Screen the distinct `clusterings` briefly, and train the best few further.

        With more than two states there are many more local maxima, so random clusterings are added.
        """
        row_count, m = len(self._rows), self.state_count
        random_count = min(_MAX_RANDOM_STARTS, _RANDOM_START_CELLS // (row_count * m)) if m > 2 else 0
        for _ in range(random_count):
            clusterings.append(sort_clusters(cluster_randomly(row_count, m, self.rng), forward_fill(self._rows), m))
        screening_iterations, final_iterations = _MULTISTART_ITERATIONS if m > 2 else _TWO_STATE_ITERATIONS
        distinct = {clusters.tobytes(): clusters for clusters in clusterings}.values()
        candidates = [self._train_candidate(clusters, screening_iterations) for clusters in distinct]
        finalists = sorted(candidates, key=_get_log_likelihood)[-(2 + random_count // 5) :]
        return [self._train_model(finalist.model, final_iterations) for finalist in finalists]

    def _load_sample(self, windows: Iterable[int]) -> None:
        self._subsequences = self.inputs.extract_windows(windows, _WINDOW_LENGTH)
        self._sample: TrainingSet | None = None
        self._trained: dict[tuple[Any, ...], Fit[TrainableModel]] = {}
        self._rows: Array = self.inputs.read_rows(self._subsequences)
        if hasattr(self._rows, "mask") and np.ma.getmaskarray(self._rows).all():
            raise ValueError("every sampled value of xs is missing: remove the masked intervals, or build a model")
        self._safeguards = create_safeguards(self._rows, 1.0)

    def _train_candidate(self, clusters: Indices, iteration_count: int = _TRIAL_ITERATIONS) -> Fit[TrainableModel]:
        """Estimate a model from the state `clusters` of the sample's rows, and train it briefly."""
        m = self.state_count
        family = self.inputs.family[[0] * m]
        if self.spec.center_family:
            family = self.spec.center_family(
                family, forward_fill(self._rows), clusters, self._safeguards.scale, self.rng
            )
        parameters = family.get_state_parameters().values()
        key = iteration_count, clusters.astype(np.uint8).tobytes(), *(values.tobytes() for values in parameters)
        if key in self._trained:  # trials often agree
            return self._trained[key]
        fitted = FreeFamily(family, np.arange(m), [], self._safeguards).fit_clusters(self._rows, clusters)
        counts = np.bincount(clusters[:-1] * m + clusters[1:], minlength=m**2).reshape(m, -1) + 1
        start = self.create_model(counts / counts.sum(axis=1, keepdims=True), fitted)
        self._trained[key] = self._train_model(start, iteration_count)
        return self._trained[key]

    def _train_model(self, model: TrainableModel, iteration_count: int) -> Fit[TrainableModel]:
        self._sample = self._sample.replace_model(model) if self._sample else TrainingSet(model, self._subsequences)
        return fit(model, self._sample, max_iterations=iteration_count, emission_pseudocount=0.1)
