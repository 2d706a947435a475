"""Formats a `Fit` as text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kbest._support.arrays import Array
from kbest.emissions import Family
from kbest.fitting.freezing import find_parameter_owner, get_parameters

_MAX_STATES = 10  # the columns of the table
_MAX_ROWS = 20  # of each parameter

type Row = list[str]


def format_summary(fit: Any) -> str:
    """Return the statistics of `fit`, and a table of its model's parameters with a column per state."""
    model, iterations = fit.model, f"{len(fit.history):,} iteration{'s' * (len(fit.history) != 1)}"
    family = model.emission_model.family
    lines = [
        f"HMM with {model.n_states:,} state{'s' * (model.n_states != 1)} and {type(family).__name__} emissions",
        f"{'Converged after' if fit.converged else 'Not converged after'} {iterations}",
        f"Positions {fit.n_positions:,.10g}   Free parameters {fit.n_parameters:,}",
        f"Log-likelihood {fit.log_likelihood:,.3f}   AIC {fit.aic:,.3f}   BIC {fit.bic:,.3f}",
        "",
    ]
    states = np.arange(min(model.n_states, _MAX_STATES))
    rows = [["state", *map(str, model.states[: len(states)])]]
    if model.labels != model.states:
        rows.append(["label", *("" if label is None else str(label) for label in model.labels[: len(states)])])
    emissions = model.emissions if isinstance(model.emissions, Family) else family
    rows += [*_iter_emission_rows(model, emissions, states), _format_row("start", model.start[states], ".4f")]
    rows += [[], *_iter_transition_rows(model, states)]
    lines += _align_rows(rows)
    if model.transition_logit:
        centers = zip(model.transition_covariates, model.covariate_centers, strict=True)
        values = ", ".join(f"{_format_column(key)} = {value:.5g}" for key, value in centers)
        lines += ["", f"Transition probabilities and dwell times are at {values}."]
    if model.durations:
        lines += ["", *(f"Duration of {name}: {duration!r}" for name, duration in model.durations.items())]
    if model.n_states > len(states):
        lines += ["", f"Only the first {len(states)} states are shown."]
    return "\n".join(lines)


def _iter_emission_rows(model: Any, family: Family, states: Array) -> Iterator[Row]:
    schema, by_state = model.emission_model.schema, family.get_state_parameters()
    columns = [str(schema.get_column_key(index)) for index in schema.emission_indices or range(family.n_tracks)]
    for name, values in get_parameters(family).items():
        values = values[states] if name in by_state else np.broadcast_to(values, (len(states), *values.shape))
        member, field = find_parameter_owner(family, name)
        axis_names = _name_axes(member, field, values.shape[1:], columns if member is family else [name])
        for count, index in enumerate(np.ndindex(values.shape[1:])):
            if count == _MAX_ROWS:
                yield [f"{name}: {values[0].size - count:,} more"]
                break
            if name.endswith("covariances") and index[-1] < index[-2]:
                continue
            subscript = ", ".join(names[i] for names, i in zip(axis_names, index, strict=True) if names)
            title = f"{name}[{subscript}]" if subscript else name
            yield _format_row(title, np.where(model.silent[states], np.nan, values[:, *index]))


def _name_axes(family: Any, name: str, shape: tuple[int, ...], columns: list[str]) -> list[Sequence[str]]:
    """Return the names of the indices along each axis of one state's parameter. An axis that needs none has ()."""
    axes: list[Sequence[str]] = [list(map(str, range(size))) for size in shape]
    if alphabet := getattr(family, "alphabet", None):
        return [alphabet.symbols if len(axis) == len(alphabet) else axis for axis in axes]
    if family.get_symbol_columns():
        return axes
    emitted, covariates = np.split(np.array(columns), [len(columns) - family.n_covariates])
    first_axis = int(hasattr(family, "weights") or name == "lag_coefficients")  # after a component or a lag
    if name == "lag_coefficients":
        axes[0] = [str(lag) for lag in range(1, shape[0] + 1)]
    for axis in range(first_axis if not name.endswith("covariances") else len(shape) - 2, len(shape)):
        if name == "coefficients" and axis == len(shape) - 1 and shape[axis] == len(covariates):
            axes[axis] = covariates.tolist()
        elif shape[axis] == len(emitted):
            axes[axis] = emitted.tolist() if len(emitted) > 1 else ()
    return axes


def _iter_transition_rows(model: Any, states: Array) -> Iterator[Row]:
    sources, targets = model.edges
    is_shown = (sources < len(states)) & (targets < len(states))
    matrix = np.zeros((len(states), len(states)))
    matrix[sources[is_shown], targets[is_shown]] = model.edge_probabilities[is_shown]
    yield ["from state", *map(str, model.states[: len(states)])]
    for target in states:
        yield _format_row(f"transition to {model.states[target]}", matrix[:, target], ".4f")
    if model.end is not None:
        yield _format_row("end", model.end[states], ".4f")
    with np.errstate(divide="ignore"):
        dwell_times = 1 / np.maximum(1 - matrix.diagonal(), 0)
    yield _format_row("mean dwell time", np.where(model.silent[states], np.nan, dwell_times), ".4g")
    for index, key in enumerate(model.transition_covariates or ()):
        for target in states:
            values = np.where(matrix[:, target] > 0, model.transition_coefficients[states, target, index], np.nan)
            yield _format_row(f"log odds to {model.states[target]} per {_format_column(key)}", values)


def _format_column(key: str | int) -> str:
    return key if isinstance(key, str) else f"column {key}"


def _format_row(title: str, values: Array, specification: str = ".5g") -> Row:
    """NaN leaves a cell empty."""
    return [title, *("" if np.isnan(value) else format(value, specification) for value in values)]


def _align_rows(rows: list[Row]) -> list[str]:
    title_width = max(len(row[0]) for row in rows if row)
    width = 2 + max(len(cell) for row in rows for cell in row[1:])
    return [
        "".join(cell.rjust(width) if index else cell.ljust(title_width) for index, cell in enumerate(row)).rstrip()
        for row in rows
    ]
