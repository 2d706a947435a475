"""Loads profiles from the files of `Profile.save`, HMMER3 and Pfam."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from kbest.io.hmmer import HmmerModel, NotHmmerError, read_hmmer_models
from kbest.io.output import FilePath
from kbest.profile.architecture import DELETE, MATCH
from kbest.profile.exporting import HMMER_SOURCES, HMMER_TARGETS
from kbest.profile.model import Profile
lazy from kbest.storage import load as load_model


def load(path: FilePath, *, name: str | None = None) -> Profile:
    """Read one profile.

    Parameters
    ----------
    path : str or path-like
        A HMMER3 file, or a JSON file from `Profile.save`. It may be compressed.
    name : str, optional
        The name or accession of the model, if a HMMER3 file has several.

    Returns
    -------
    Profile

    Raises
    ------
    ValueError
        If the file is invalid, or `name` does not identify exactly one model.
    OSError
        If the file cannot be read.
    """
    first, *others = islice(iter_profiles(path, name=name), 2)
    if others:
        raise ValueError(f"{path} has several models ({first.name}, {others[0].name}, ...): select one by name")
    return first


def iter_profiles(path: FilePath, *, name: str | None = None) -> Iterator[Profile]:
    """Yield each profile of a file in either format, or only the one with this name or accession."""
    try:
        yield from read_hmmer(path) if name is None else [_from_hmmer(_select_model(path, name))]
        return
    except NotHmmerError as error:
        if name is not None:
            raise ValueError(f"{error}; name={name!r} applies only to HMMER3 files") from None
        if path == "-" or not os.path.isfile(path):
            raise ValueError(f"{error}; a JSON profile must be a regular file, not a pipe") from None
    hmm = load_model(Path(path))
    try:
        yield Profile.from_hmm(hmm, Path(path).stem)  # type: ignore[arg-type]  # It rejects a Chain.
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_hmmer(path: FilePath) -> Iterator[Profile]:
    """Read all the profiles of a HMMER3 or Pfam file, lazily.

    Parameters
    ----------
    path : str or path-like
        A text or binary file, which may be compressed. "-" is standard input.

    Returns
    -------
    iterator of Profile

    Raises
    ------
    ValueError
        If the file is invalid, or two models have the same name.
    OSError
        If the file cannot be read.
    """
    names = set()
    for model in read_hmmer_models(path):
        if model.name in names:
            raise ValueError(f"{path} has two models named {model.name!r}: rename one, or select one by its accession")
        names.add(model.name)
        yield _from_hmmer(model)


def _select_model(path: FilePath, name: str) -> HmmerModel:
    def is_named(model: HmmerModel) -> bool:
        accession = model.metadata.get("accession", model.name)
        return name in (model.name, accession, accession.partition(".")[0])

    matches = list(islice(filter(is_named, read_hmmer_models(path)), 2))
    if len(matches) != 1:
        raise ValueError(f"{path} has {'two models' if matches else 'no model'} with the name or accession {name!r}")
    return matches[0]


def _from_hmmer(model: HmmerModel) -> Profile:
    transitions = np.zeros((len(model.transitions), 3, 3))
    transitions[:, HMMER_SOURCES, HMMER_TARGETS] = model.transitions
    transitions[-1, :, MATCH] += transitions[-1, :, DELETE]  # After the last node, both lead to the end state.
    transitions[-1, :, DELETE] = 0
    metadata = dict(model.metadata)
    alignment_map = metadata.pop("alignment_map", None)
    return Profile(
        model.match,
        transitions,
        alphabet=model.alphabet,
        background=model.background,
        name=model.name,
        columns=None if alignment_map is None else np.subtract(alignment_map[1:], 1),
        metadata=metadata,
    )
