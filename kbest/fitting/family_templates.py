"""The families that `from_data` accepts by name. To add one, add its `FamilySpec` to `FAMILIES`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from kbest._support.arrays import Array, Floats, as_array_with_mask
from kbest._support.checks import as_integer, check_choice
from kbest._support.inputs import add_input_index
from kbest._support.limits import require_memory
from kbest.definitions.alphabet import as_alphabet
from kbest.emissions import (
    Bernoulli,
    Family,
    Gamma,
    Gaussian,
    GaussianMixture,
    Independent,
    Markov,
    NegativeBinomial,
    Poisson,
    Regression,
    StudentT,
    Table,
    VonMises,
)
from kbest.emissions.markov import check_order
from kbest.emissions.table import encode_symbols
from kbest.errors import InvalidInputError
from kbest.fitting.clustering import run_k_means
from kbest.fitting.tables import Indices

FamilyName = Literal[
    "gaussian", "gaussian_mixture", "student_t", "gamma", "von_mises", "regression",
    "poisson", "negative_binomial", "bernoulli", "markov", "table",
]  # fmt: skip
Covariance = Literal["diagonal", "full", "tied", "spherical"]
type InputMapper = Callable[[Callable[[Any], Any]], Iterator[Any]]  # applies a function to each input

MAX_COMPONENTS = 256
MAX_LAGS = 60  # the windows that initialization samples must be longer
MAX_CORRELATED_FEATURES = 2048
_INITIAL_DEGREES = 10.0
_MAX_SYMBOLS = 2**31 - 1


class FamilySpec(NamedTuple):
    """How `from_data` initializes one type of family."""

    family_type: type[Family]
    defaults: dict[str, Any]
    """The family's options."""
    create_template: Callable[..., Family]
    """(family_type, map_inputs, state_count, **options) -> a family of one state with the data's shapes."""
    center_family: Callable[..., Family] | None = None
    """(family, values, clusters, scale, rng) -> a family near the data, even in a state whose cluster is empty."""


def get_family_spec(family: Any) -> FamilySpec:
    """Return the specification for a family's name, class or instance, or for a mapping from columns to them."""
    if isinstance(family, Mapping | frozendict):
        if not family:
            raise ValueError("family is an empty dict: give the family of each column")
        center = partial(_center_independent, list(map(get_family_spec, family.values())))
        return FamilySpec(Independent, {}, lambda *_: Independent(family), center)
    if isinstance(family, Family):
        return FamilySpec(type(family), {}, lambda *_: family[:1])
    name = next((name for name, spec in FAMILIES.items() if spec.family_type is family), family)
    if name is Independent:
        raise TypeError("family is the class Independent: pass a dict with the family of each column")
    if isinstance(name, type):
        raise TypeError(f"family is the class {name.__name__}, which is not built in: pass an instance of one state")
    check_choice("family", name, tuple(FAMILIES))
    return FAMILIES[name]


def create_input_mapper(inputs: Iterable[Any], select_columns: Callable[[Any], Any]) -> InputMapper:
    return partial(_map_inputs, inputs, select_columns)


def _map_inputs(
    inputs: Iterable[Any], select_columns: Callable[[Any], Any], function: Callable[[Any], Any]
) -> Iterator[Any]:
    for index, x in enumerate(inputs):
        try:
            if isinstance(x, Exception):
                raise x
            yield function(select_columns(x))
        except (ValueError, TypeError) as error:
            raise add_input_index(error, index) from None


def _create_symbol_template(
    family_type: type[Table], map_inputs: InputMapper, state_count: int, alphabet: Any, order: int = 0
) -> Family:
    alphabet = as_alphabet(alphabet)
    size = len(alphabet) if alphabet else 1 + max(map_inputs(_find_max_code), default=0)
    shape = 1, *[size] * check_order(order), size
    require_memory(64.0 * state_count * float(size) ** (order + 1), "use a lower order, or smaller codes")
    return family_type(np.full(shape, 1 / size), alphabet=alphabet)


def _create_rate_template(family_type: type[Poisson | Bernoulli], map_inputs: InputMapper, state_count: int) -> Family:
    return family_type(np.full((1, *next(map_inputs(_get_observation_shape), ())), 0.5))


def _create_unit_template(family_type: Any, map_inputs: InputMapper, state_count: int) -> Family:
    """Every parameter is 1."""
    ones = np.ones((1, *next(map_inputs(_get_observation_shape), ())))
    return family_type(*[ones] * len(fields(family_type)))


def _create_gamma_template(family_type: type[Gamma], map_inputs: InputMapper, state_count: int) -> Family:
    """A column has a point mass at 0 if any input has a zero in it."""
    shape = next(map_inputs(_get_observation_shape), ())
    has_zeros = np.zeros(max(shape, default=1), bool)
    for flags in map_inputs(_find_zero_columns):
        has_zeros |= flags if flags.shape == has_zeros.shape else False  # reading the input reports a wrong shape
    ones = np.ones((1, *shape))
    return Gamma(ones, ones, 0.1 * has_zeros.reshape(ones.shape) if has_zeros.any() else None)


def _create_regression_template(
    family_type: type[Regression],
    map_inputs: InputMapper,
    state_count: int,
    covariance: str,
    lags: int,
    covariate_count: int,
) -> Family:
    lags = as_integer(lags, "lags", 0, MAX_LAGS)
    noise: Any = _create_gaussian_template(Gaussian, map_inputs, state_count, covariance)
    shape = noise.means.shape[1:]
    row_width = noise.n_tracks * (1 + lags) + covariate_count
    require_memory(128.0 * state_count * row_width**2, "use fewer lags or covariates")
    return Regression(
        noise.means,
        np.zeros((1, *shape, covariate_count)) if covariate_count else None,
        lag_coefficients=np.zeros((1, lags, *shape, *shape)) if lags else None,
        variances=noise.variances,
        covariances=noise.covariances,
    )


def _create_gaussian_template(
    family_type: type[Family], map_inputs: InputMapper, state_count: int, covariance: str, n_components: int = 1
) -> Family:
    shape = next(map_inputs(_get_observation_shape), ())
    check_choice("covariance", covariance, get_args(Covariance))
    n_components = as_integer(n_components, "n_components", 1, MAX_COMPONENTS)
    leading_shape, width = (1, n_components) if family_type is GaussianMixture else (1,), max(shape, default=1)
    if covariance in ("full", "tied"):
        if width > MAX_CORRELATED_FEATURES:
            raise ValueError(
                f"a {covariance} covariance has at most {MAX_CORRELATED_FEATURES:,} features, not {width:,}: "
                "an input has shape (positions, features), so yours may need transposing"
            )
        require_memory(128.0 * state_count * n_components * width * width, 'use covariance="diagonal"')
        matrix_shape = *(leading_shape[:-1] if covariance == "tied" else leading_shape), width, width
        dispersion = {"covariances": np.broadcast_to(np.eye(width), matrix_shape)}
    else:
        dispersion = {"variances": np.ones(leading_shape if covariance == "spherical" else (*leading_shape, *shape))}
    means = np.zeros((*leading_shape, *shape))
    if family_type is Gaussian:
        return Gaussian(means, **dispersion)
    return GaussianMixture(np.full(leading_shape, 1 / n_components), means, **dispersion)


def _center_poisson(family: Poisson, values: Floats, *_: object) -> Family:
    return Poisson(family.rates + values.mean(axis=0).reshape(family.rates.shape[1:]))


def _center_means(family: Gamma | NegativeBinomial, values: Floats, *_: object) -> Family:
    means = values.mean(axis=0)
    return replace(family, means=family.means * np.where(means > 0, means, 1).reshape(family.means.shape[1:]))


def _center_student(family: StudentT, values: Floats, clusters: Indices, scale: Floats, _: object) -> Family:
    """Use each cluster's median and median absolute deviation, since the M step is only an improvement."""
    groups = [values[clusters == state] if state in clusters else values for state in range(len(family))]
    means = np.array([np.median(group, axis=0) for group in groups])
    deviations = np.array([np.median(abs(group - mean), axis=0) for group, mean in zip(groups, means, strict=True)])
    shape = family.means.shape
    return StudentT(means.reshape(shape), np.maximum(1.4 * deviations, scale).reshape(shape), _INITIAL_DEGREES)


def _center_regression(family: Regression, values: Floats, _: Indices, scale: Floats, rng: object) -> Family:
    d = family.n_tracks - family.n_covariates
    intercepts = family.intercepts + np.median(values[:, :d], axis=0).reshape(family.intercepts.shape[1:])
    return replace(family, intercepts=intercepts, **_scale_dispersion(family, intercepts.size, scale[:d]))


def _center_independent(
    specs: list[FamilySpec], family: Independent, values: Floats, clusters: Indices, scale: Floats, rng: object
) -> Family:
    members = dict(family.families)
    for column, (key, spec) in enumerate(zip(members, specs, strict=True)):
        if spec.center_family:
            members[key] = spec.center_family(members[key], values[:, column, None], clusters, scale[column, None], rng)
    return Independent(members)


def _center_gaussian(family: Any, values: Floats, clusters: Indices, scale: Floats, rng: np.random.Generator) -> Family:
    """A mixture's components partition their state's cluster by k-means."""
    component_count = family.weights.shape[1] if isinstance(family, GaussianMixture) else 1
    means = np.empty((len(family), component_count, values.shape[1]))
    sizes = np.bincount(clusters, minlength=len(family))
    if not sizes.all():
        means[:] = np.median(values, axis=0)
    for state in sizes.nonzero()[0]:
        members = values[clusters == state]
        components = run_k_means((members - members[0]) / scale, component_count, rng)
        masks = (components == component for component in range(component_count))
        means[state] = [members[mask].mean(axis=0) if mask.any() else members[0] for mask in masks]
    return replace(family, means=means.reshape(family.means.shape), **_scale_dispersion(family, means.size, scale))


def _scale_dispersion(family: Any, mean_count: int, scale: Floats) -> dict[str, Any]:
    """Return the family's unit `variances` or `covariances`, multiplied by the squared noise scale."""
    if family.covariances is not None:
        return {"covariances": family.covariances * scale**2}
    return {"variances": family.variances * (scale**2 if family.variances.size == mean_count else scale.min() ** 2)}


def _get_observation_shape(x: Any) -> tuple[int, ...]:
    if isinstance(x, str | bytes | bytearray):
        raise InvalidInputError('the input is text, but the family emits numbers: pass family="table" and an alphabet')
    if not (shape := as_array_with_mask(x, "the input")[0].shape) or len(shape) > 2 or 0 in shape[1:]:
        raise InvalidInputError(f"one input must have shape (n,) or (n, features), not {shape}; pass a batch as a list")
    return shape[1:]


def _find_zero_columns(x: Any) -> Array:
    values, is_missing = as_array_with_mask(x, "the input")
    is_zero = np.asarray(values == 0) if is_missing is None else (values == 0) & ~is_missing
    return np.atleast_1d(is_zero.any(axis=0))


def _find_max_code(x: Any) -> int:
    if isinstance(x, np.ndarray) and x.dtype.kind in "fiub":  # the model reports an invalid code, with its column
        values = np.ma.compressed(x) if hasattr(x, "mask") else np.asarray(x)
        return int(values.max(initial=0, where=values < _MAX_SYMBOLS))
    codes = encode_symbols(None, _MAX_SYMBOLS, x)
    return int(codes.max(initial=0, where=codes < _MAX_SYMBOLS))


FAMILIES = {
    "gaussian": FamilySpec(Gaussian, {"covariance": "diagonal"}, _create_gaussian_template, _center_gaussian),
    "gaussian_mixture": FamilySpec(
        GaussianMixture, {"covariance": "diagonal", "n_components": 2}, _create_gaussian_template, _center_gaussian
    ),
    "student_t": FamilySpec(StudentT, {}, _create_unit_template, _center_student),
    "gamma": FamilySpec(Gamma, {}, _create_gamma_template, _center_means),
    "von_mises": FamilySpec(VonMises, {}, _create_unit_template),
    "regression": FamilySpec(
        Regression,
        {"covariance": "diagonal", "lags": 0},
        _create_regression_template,
        _center_regression,
    ),
    "negative_binomial": FamilySpec(NegativeBinomial, {}, _create_unit_template, _center_means),
    "poisson": FamilySpec(Poisson, {}, _create_rate_template, _center_poisson),
    "bernoulli": FamilySpec(Bernoulli, {}, _create_rate_template),
    "markov": FamilySpec(Markov, {"order": 1, "alphabet": None}, _create_symbol_template),
    "table": FamilySpec(Table, {"alphabet": None}, _create_symbol_template),
}
