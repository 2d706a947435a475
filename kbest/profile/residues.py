"""Encodes the rows of a multiple alignment, and computes their weights."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest.definitions.alphabet import DNA, PROTEIN, Alphabet, is_mostly_bases
from kbest.errors import InvalidInputError
from kbest.profile import _counting
from kbest.profile._counting import AMBIGUOUS, GAP, INVALID, MISSING
from kbest.profile.priors import MAX_COUNT

ALIGNMENT_GAP_CHARACTERS = b"-.~_?"
ALPHABETS = {"protein": PROTEIN, "dna": DNA}

_ALPHABET_SAMPLE_ROW_COUNT = 1000

type Weights = Literal["position", "none"] | ArrayLike | None


def resolve_alphabet(alphabet: Alphabet | str | None, texts: list[bytes]) -> Alphabet:
    """Return the `alphabet` option as an Alphabet. The default is DNA if 90% of the known residues are in ACGTUN."""
    if isinstance(alphabet, Alphabet):
        return alphabet
    if alphabet is not None:
        if alphabet not in ALPHABETS:
            raise ValueError(f"alphabet must be one of {tuple(ALPHABETS)} or an Alphabet, not {alphabet!r}")
        return ALPHABETS[alphabet]
    return DNA if is_mostly_bases(b"".join(texts[:_ALPHABET_SAMPLE_ROW_COUNT])) else PROTEIN


def build_code_table(alphabet: Alphabet) -> bytes:
    """Return the code of each byte: a symbol's index, AMBIGUOUS, GAP or INVALID."""
    if not all(len(symbol) == 1 and symbol.isascii() for symbol in (*alphabet.symbols, *alphabet.ambiguity)):
        raise ValueError(f"alphabet must have single ASCII characters as symbols, not {alphabet!r:.60}")
    synonyms = [
        alphabet.symbols.index(members) if len(members) == 1 else AMBIGUOUS for members in alphabet.ambiguity.values()
    ]
    table = np.array([*range(len(alphabet)), *synonyms, INVALID], np.uint8)[alphabet.ascii_codes()]
    table[list(ALIGNMENT_GAP_CHARACTERS)] = GAP
    return table.tobytes()


def encode_rows(names: Sequence[str], texts: list[bytes], alphabet: Alphabet) -> list[bytes]:
    """Return the codes of each row. A `*` that ends a sequence is a stop codon, and is encoded as a gap."""
    if not texts:
        raise InvalidInputError("the alignment has no sequences")
    width = len(texts[0])
    if set(map(len, texts)) != {width}:
        index = next(index for index, text in enumerate(texts) if len(text) != width)
        lengths = f"{names[index]!r} has {len(texts[index])} columns and {names[0]!r} has {width}"
        raise InvalidInputError(f"the sequences are not aligned: {lengths}", index=index)
    rows = _counting.encode_rows(texts, build_code_table(alphabet))
    if invalid := [index for index, row in enumerate(rows) if INVALID in row]:
        index = invalid[0]
        column = rows[index].index(INVALID)
        subject = f"sequence {names[index]!r}: the symbol {chr(texts[index][column])!r}"
        predicate = f"is neither a gap nor in the alphabet {''.join(alphabet.symbols)}"
        raise InvalidInputError(subject, column, predicate, index)
    return rows


def find_occupied_columns(rows: list[bytes]) -> NDArray[np.intp]:
    """Return the columns in which at most half of the covering rows have a gap."""
    gaps = _counting.count_code(rows, GAP)
    coverage = len(rows) - _counting.count_code(rows, MISSING)
    return np.flatnonzero((gaps <= coverage // 2) & (coverage > 0))


def exclude_insert_columns(columns: NDArray[np.intp], texts: list[bytes]) -> NDArray[np.intp]:
    """Exclude A2M's insert columns: those with no upper case, and with a dot in most rows.

    Otherwise the long lower-case flanks of a few rows would make the other rows count as fragments.
    """
    dot_columns = columns[2 * _counting.count_code(texts, ord("."))[columns] > len(texts)]
    if not 0 < len(dot_columns) < len(columns):
        return columns
    cells = np.frombuffer(b"".join(texts), np.uint8).reshape(len(texts), -1)
    has_upper_case = np.count_nonzero((cells >= ord("A")) & (cells <= ord("Z")), axis=0) > 0
    return np.setdiff1d(columns, dot_columns[~has_upper_case[dot_columns]]) if has_upper_case.any() else columns


def compute_position_weights(rows: list[bytes], symbol_count: int) -> NDArray[np.float64]:
    """Return position-based weights (Henikoff and Henikoff 1994), which sum to the number of distinct rows.

    Each column divides one unit equally among its symbols, and each symbol among the rows that have it.
    Duplicate rows divide the weight of one row.
    """
    copy_counts = Counter(rows)
    distinct = list(copy_counts)
    columns = find_occupied_columns(distinct)
    if not len(columns):
        columns = np.arange(len(rows[0]))
    counts = _counting.count_symbols(distinct, columns, np.ones(len(distinct)), symbol_count)
    symbol_weights = 1 / np.maximum(1, counts * np.count_nonzero(counts, axis=1, keepdims=True))
    weights = _counting.compute_row_means(rows, columns, symbol_weights)
    if not weights.any():
        weights[:] = 1
    weights /= np.fromiter(map(copy_counts.get, rows), float)
    return weights * (len(distinct) / weights.sum())


def resolve_weights(weights: Weights, sequence_count: int) -> NDArray[np.float64] | None:
    """Return the `weights` option as an array, or None if it selects position-based weights."""
    if isinstance(weights, str):
        if weights not in ("position", "none"):
            raise ValueError(f"weights must be 'position', 'none' or numbers, not {weights!r}")
        return None if weights == "position" else np.ones(sequence_count)
    values = np.ones(sequence_count) if weights is None else np.asarray(weights, dtype=float)
    if values.shape != (sequence_count,):
        raise ValueError(f"weights must have one value for each of the {sequence_count} sequences, not {values.shape}")
    if not (np.all((values >= 0) & (values <= MAX_COUNT)) and values.any()):
        raise ValueError(f"weights must be from 0 to {MAX_COUNT:g} and not all zero, not {values}")
    return values
