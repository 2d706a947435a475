"""Writes a model file. A model is read only through its public attributes."""

import os
from typing import Any, Protocol, TypeIs

import numpy as np

from kbest._support.arrays import Array
from kbest.definitions.alphabet import Alphabet
from kbest.definitions.durations import Durations
from kbest.definitions.transitions import get_layout
from kbest.definitions.tying import Tying
from kbest.emissions import Family
from kbest.io.output import FilePath, open_output
from kbest.persistence import model_file
from kbest.persistence.fields import Document
from kbest.persistence.model_file import ModelRecord


class _StorableGraph(Protocol):
    silent: Array
    blank_label: Any
    segment_starts: Array | None
    start: Array
    end: Array | None

    @property
    def states(self) -> tuple[Any, ...]: ...
    @property
    def labels(self) -> tuple[Any, ...]: ...
    @property
    def edges(self) -> tuple[Array, Array]: ...
    @property
    def transitions(self) -> object: ...


class StorableHMM(_StorableGraph, Protocol):
    """The attributes of an `HMM` that its file stores."""

    edge_probabilities: Array
    final: Array | None
    alphabet: Alphabet | None
    tying: Tying | None
    column_names: tuple[str, ...] | None
    emission_columns: tuple[int, ...] | None
    transition_covariates: tuple[str | int, ...] | None
    transition_coefficients: Array | None
    covariate_centers: Array | None

    @property
    def emissions(self) -> Array | Family: ...


class StorableChain(_StorableGraph, Protocol):
    """The attributes of a `Chain` that its file stores."""

    columns: Array | None
    durations: Durations | None
    censored: bool

    @property
    def edge_scores(self) -> Array: ...


type StorableModel = StorableHMM | StorableChain


def save_model(model: StorableModel, path: FilePath) -> None:
    """Write `model` to `path` as JSON, replacing any existing file atomically."""
    text = format_model(model)
    with open_output(os.fspath(path)) as output:
        output.write(text.encode())


def format_model(model: StorableModel) -> str:
    """Return the JSON text that `save_model` writes."""
    return model_file.dumps(to_document(model))


def to_document(model: StorableModel) -> Document:
    """Return `model` as JSON-compatible lists, strings and numbers."""
    record = ModelRecord(
        list(model.states),
        list(model.labels),
        model.silent,
        model.start,
        model.end,
        get_layout(model.transitions),
        *model.edges,
        model.edge_probabilities if _is_hmm(model) else model.edge_scores,
        blank_label=model.blank_label,
        segment_starts=model.segment_starts,
    )
    if _is_hmm(model):
        record.emissions, record.final, record.tying = model.emissions, model.final, model.tying
        record.alphabet = model.alphabet
        record.column_names = None if model.column_names is None else list(model.column_names)
        record.emission_columns = None if model.emission_columns is None else list(model.emission_columns)
        record.transition_covariates = list(model.transition_covariates or ())
        record.transition_coefficients = model.transition_coefficients
        record.covariate_centers = model.covariate_centers
    else:
        record.columns = None if model.columns is None else np.where(model.silent, 0, model.columns)
        record.durations, record.censored = model.durations, model.censored
    return model_file.serialize_record(record)


def _is_hmm(model: StorableModel) -> TypeIs[StorableHMM]:
    return hasattr(model, "emissions")
