"""Saving and loading models."""

import errno
import os
from typing import Any, Literal, overload

import numpy as np

from kbest.definitions.transitions import convert_edges, select_layout
from kbest.io.model_bytes import read_model_bytes
from kbest.io.output import FilePath
from kbest.models.chain import Chain
from kbest.models.hmm import HMM
from kbest.persistence import model_file, saving
from kbest.persistence.fields import Document
lazy from kbest.building.block_model import parse_block_model

_BUNDLED_DIRECTORY = os.path.join(os.path.dirname(__file__), "persistence", "data")


def save(model: HMM | Chain, path: FilePath) -> None:
    """Write a model as JSON, replacing any existing file atomically.

    Parameters
    ----------
    model : HMM or Chain
        The model to serialize.
    path : str or os.PathLike
        The output file. A suffix such as `.gz` or `.zst` selects compression.

    Raises
    ------
    ValueError
        If the model's emission family is user-defined.
    """
    saving.save_model(model, path)


@overload
def load(source: Literal["cpg", "membrane"]) -> HMM: ...
@overload
def load(source: FilePath) -> HMM | Chain: ...
def load(source: FilePath) -> HMM | Chain:
    """Load a model. No code in the file is executed.

    Parameters
    ----------
    source : str or os.PathLike
        A JSON or `.model` file, optionally compressed, or the name of a bundled model: "cpg" or "membrane".
        A `pathlib.Path` is always a file.

    Returns
    -------
    HMM or Chain

    Raises
    ------
    FileNotFoundError
        If `source` is neither a file nor a bundled model.
    ValueError
        If the file is invalid, or has a later format version.

    Examples
    --------
    >>> kbest.load("membrane").alphabet == kbest.PROTEIN
    True
    """
    is_bundled = isinstance(source, str) and source in list_bundled_names()
    path = os.path.join(_BUNDLED_DIRECTORY, f"{source}.json") if is_bundled else os.fspath(source)
    try:
        data = read_model_bytes(path)
        if not data:
            raise ValueError("not a model: the file is empty")
        if data.lstrip().startswith((b"{", b"[")):
            return from_document(model_file.loads(data.decode()))
        return parse_block_model(data.decode("latin-1"))
    except FileNotFoundError:
        hint = f"No such file or bundled model ({', '.join(list_bundled_names())})"
        raise FileNotFoundError(errno.ENOENT, hint, path) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def list_bundled_names() -> list[str]:
    """Return the sorted names of the bundled models."""
    return sorted(name.removesuffix(".json") for name in os.listdir(_BUNDLED_DIRECTORY) if name.endswith(".json"))


def dumps(model: HMM | Chain) -> str:
    """Return the JSON text that `save` writes.

    Parameters
    ----------
    model : HMM or Chain
        The model to serialize.

    Returns
    -------
    str

    Raises
    ------
    ValueError
        If the model's emission family is user-defined.
    """
    return saving.format_model(model)


def to_document(model: HMM | Chain) -> Document:
    """Convert a model to JSON-compatible lists, strings and numbers.

    Parameters
    ----------
    model : HMM or Chain
        The model to serialize.

    Returns
    -------
    dict

    Raises
    ------
    ValueError
        If the model's emission family is user-defined.
    """
    return saving.to_document(model)


def from_document(document: object) -> HMM | Chain:
    """Create a model from the result of `to_document`.

    Parameters
    ----------
    document : dict
        The parsed JSON.

    Returns
    -------
    HMM or Chain

    Raises
    ------
    ValueError
        If `document` is invalid, or has a later format version.
    """
    record = model_file.parse_record(document)
    m = len(record.states)
    edges = record.sources, record.targets, record.weights
    layout = select_layout(record.layout, m, record.weights)
    options: dict[str, Any] = {
        "start": record.start,
        "end": record.end,
        "silent": record.silent,
        "labels": record.labels,
        "states": record.states,
        "blank_label": record.blank_label,
        "segment_starts": record.segment_starts,
    }
    if record.emissions is not None:
        return HMM(
            convert_edges(layout, *edges, m),
            record.emissions,
            alphabet=record.alphabet,
            final=record.final,
            tying=record.tying,
            column_names=record.column_names,
            emission_columns=record.emission_columns,
            transition_covariates=record.transition_covariates,
            transition_coefficients=record.transition_coefficients,
            covariate_centers=record.covariate_centers,
            **options,
        )
    options.update(columns=record.columns, durations=record.durations, censored=record.censored)
    if layout != "dense":
        return Chain.from_edges(*edges, n_states=m, **options)
    scores = np.full((*record.weights.shape[:-1], m, m), -np.inf)
    scores[..., record.sources, record.targets] = record.weights
    return Chain(scores, **options)
