"""Estimates a profile from a multiple alignment."""

import os
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest.definitions.alphabet import DNA, PROTEIN, Alphabet
from kbest.errors import InvalidInputError
from kbest.io.alignment import NamedAlignment, read_alignments, read_single_alignment
from kbest.io.fasta import Record
from kbest.io.hmmer import build_easel_code_table
from kbest.profile import residues
from kbest.profile._counting import GAP, MISSING, compute_checksum, count_code, count_symbols, count_transitions
from kbest.profile.columns import compute_match_scores, select_map_columns
from kbest.profile.model import Profile
from kbest.profile.options import COLUMN_RULES, ColumnRule, PriorName
from kbest.profile.parameters import validate_background
from kbest.profile.priors import DirichletMixture, compute_entropy_scale, estimate_transitions, resolve_prior
from kbest.profile.records import Sequences, as_bytes, iter_named_sequences, prefix_error


class BuildOptions(TypedDict, total=False):
    alphabet: Alphabet | Literal["protein", "dna"] | None
    match_columns: ColumnRule | Sequence[int] | NDArray[np.integer]
    prior: PriorName | DirichletMixture | None
    pseudocount: float | None
    weights: residues.Weights
    background: ArrayLike | None


def build(
    alignment: str | os.PathLike[str] | NamedAlignment | Sequences,
    *,
    alphabet: Alphabet | Literal["protein", "dna"] | None = None,
    match_columns: ColumnRule | Sequence[int] | NDArray[np.integer] = "half_gaps",
    prior: PriorName | DirichletMixture | None = None,
    pseudocount: float | None = None,
    weights: residues.Weights = "position",
    background: ArrayLike | None = None,
    name: str | None = None,
) -> Profile:
    """Estimate a profile from a multiple alignment.

    A row that spans less than half of the columns is a fragment, whose terminal gaps are not counted as deletions.

    Parameters
    ----------
    alignment : path-like, mapping or iterable
        Aligned rows, or a Stockholm, aligned FASTA, A2M, A3M, Clustal, MSF, PHYLIP or SELEX file.
        For a file with several alignments, see `build_all`.
    alphabet : {"protein", "dna"} or Alphabet, optional
        By default DNA if 90% of the known residues are among ACGTUN, else protein.
    match_columns : {"half_gaps", "map"} or sequence of int, default "half_gaps"
        The columns with at most 50% gaps, the maximum a posteriori selection, or ascending column indices.
    prior : {"blocks9", "background", "constant"} or DirichletMixture, optional
        By default "blocks9" for proteins without `pseudocount`, else "background".
    pseudocount : float, optional
        The total pseudocount for "background", or that of each symbol for "constant". By default 1.
    weights : {"position", "none"} or array_like of shape (rows,), default "position"
        "position" selects Henikoff weights, scaled to a relative entropy of about 0.59 bits per column.
    background : array_like of shape (symbols,), optional
        As in `Profile`.
    name : str, optional
        By default the ID of the alignment, the stem of the file name, or "profile".

    Returns
    -------
    Profile

    Raises
    ------
    InvalidInputError
        If the rows differ in length, have an unknown symbol, or have no residues.
    ValueError
        If an option or the file is invalid.

    Examples
    --------
    >>> family = kbest.profile.build(["AC--GT", "ACTTGT", "A---GT"], name="example")
    >>> family, family.columns.tolist()
    (<Profile 'example': 4 match columns>, [0, 1, 4, 5])
    """
    if isinstance(alignment, str | os.PathLike):
        alignment = read_single_alignment(alignment)
    metadata: dict[str, Any] = {}
    if isinstance(alignment, NamedAlignment):
        metadata = {key: text for key in ("accession", "description") if (text := getattr(alignment, key))}
        name, alignment = name or alignment.name, alignment.rows
    names, texts = _split_records(alignment)
    alphabet = residues.resolve_alphabet(alphabet, texts)
    rows = residues.encode_rows(names, texts, alphabet)
    background = validate_background(background, alphabet)
    mixture = resolve_prior(prior, pseudocount, alphabet, background)

    explicit_weights = residues.resolve_weights(weights, len(rows))
    gap_row = bytes([GAP]) * len(rows[0])
    has_residues = [row != gap_row for row in rows]  # A row with only gaps is not a sequence.
    if not (rows := list(compress(rows, has_residues))):
        raise InvalidInputError("the alignment has no residues")
    row_weights = (
        residues.compute_position_weights(rows, len(alphabet))
        if explicit_weights is None
        else explicit_weights[has_residues]
    )

    occupied_columns = residues.exclude_insert_columns(residues.find_occupied_columns(rows), texts)
    if not isinstance(match_columns, str):
        columns = _validate_columns(match_columns, len(gap_row))
    elif match_columns == "half_gaps":
        columns = occupied_columns
        if not len(columns):
            raise ValueError("every column is more than half gaps: pass match_columns='map' or column indices")
    elif match_columns == "map":
        nonempty_columns = np.flatnonzero(count_code(rows, GAP) + count_code(rows, MISSING) < len(rows))
        match_scores = compute_match_scores(
            count_symbols(rows, nonempty_columns, row_weights, len(alphabet)), mixture, background
        )
        cells = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1).T[nonempty_columns]
        # Outside its span, a fragment is imputed with the majority of the column.
        is_occupied = np.where(cells == MISSING, np.isin(nonempty_columns, occupied_columns)[:, None], cells != GAP)
        columns = nonempty_columns[select_map_columns(is_occupied, row_weights, match_scores)]
    else:
        raise ValueError(f"match_columns must be one of {COLUMN_RULES} or indices, not {match_columns!r}")

    emission_counts = count_symbols(rows, columns, row_weights, len(alphabet))
    scale = compute_entropy_scale(emission_counts, mixture, background) if explicit_weights is None else 1.0
    if alphabet in (PROTEIN, DNA):
        metadata["checksum"] = compute_checksum(texts, build_easel_code_table(alphabet))
    return Profile(
        mixture.posterior_mean(scale * emission_counts),
        estimate_transitions(scale * count_transitions(rows, columns, row_weights)),
        alphabet=alphabet,
        background=background,
        name=name or "profile",
        columns=columns,
        metadata=metadata,
    )


def build_all(path: str | os.PathLike[str], **options: Unpack[BuildOptions]) -> Iterator[Profile]:
    """Estimate a profile from each alignment of a file.

    Parameters
    ----------
    path : str or path-like
        A file in one of the formats of `build`.
    **options
        The options of `build`, except `name`.

    Returns
    -------
    iterator of Profile
        In the order of the file, each with the name of its alignment.

    Raises
    ------
    InvalidInputError, ValueError
        As in `build`.
    """
    for alignment in read_alignments(path):
        try:
            yield build(alignment, name=alignment.name, **options)
        except ValueError as error:
            raise prefix_error(error, f"{alignment.name}: ") from None


def _split_records(alignment: Sequences) -> tuple[list[str], list[bytes]]:
    if isinstance(alignment, list) and set(map(type, alignment)) == {Record}:
        texts = [record.sequence for record in alignment]
        if set(map(type, texts)) == {bytes}:  # Fast path for the readers' output, without a Python call per row.
            return [record.id for record in alignment], texts
    records = list(iter_named_sequences(alignment, as_bytes))
    return [name for name, _ in records], [text for _, text in records]


def _validate_columns(indices: ArrayLike, width: int) -> NDArray[np.intp]:
    columns = np.asarray(indices)
    are_indices = columns.ndim == 1 and columns.size > 0 and columns.dtype.kind in "iu"
    if not are_indices or np.any(columns[1:] <= columns[:-1]) or columns[0] < 0 or columns[-1] >= width:
        raise ValueError(f"match_columns must be ascending column indices from 0 to {width - 1}, not {columns}")
    return columns.astype(np.intp)
