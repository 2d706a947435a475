"""Validates the sequences that callers pass, and separates their residues from their gaps."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, SupportsBytes

import numpy as np
from numpy.typing import NDArray

from kbest._support.checks import check_length
from kbest.definitions.alphabet import DNA, PROTEIN, Alphabet, check_not_dna
from kbest.errors import InvalidInputError
from kbest.io.gaps import GAP_CHARACTERS, remove_gaps
from kbest.profile import _scanning

_MAX_REGULAR_LENGTH = 1 << 16  # `check_not_dna` reads only a prefix of a much longer row.

type Text = str | bytes | bytearray | SupportsBytes
type Sequences = Mapping[str, Text] | Iterable[tuple[str, Text]] | Iterable[Text]


class Query(NamedTuple):
    """The `row` as given, without its stop codon, its `residues`, and their `positions` if it has gaps."""

    row: bytes
    residues: bytes
    positions: NDArray[np.intp] | None


class RowBlock(NamedTuple):
    """Consecutive `items` of a database, from index `start`, and their unvalidated sequences."""

    start: int
    items: list[Any]
    rows: list[str | bytes]

    def get_names(self, offsets: Iterable[int]) -> list[str]:
        items, start = self.items, self.start
        return [items[offset][0] if isinstance(items[offset], tuple) else str(start + offset) for offset in offsets]


def as_bytes(sequence: Text) -> bytes:
    if type(sequence) is bytes:
        return sequence
    if isinstance(sequence, str):
        if not sequence.isascii():
            position = next(index for index, symbol in enumerate(sequence) if not symbol.isascii())
            raise InvalidInputError(f"the symbol {sequence[position]!r}", position, "is not in the alphabet")
        return sequence.encode()
    if not isinstance(sequence, bytearray) and not hasattr(sequence, "__bytes__"):  # Biopython's Seq has it.
        raise TypeError(f"a sequence must be str or bytes, not {type(sequence).__name__}")
    return bytes(sequence)


def parse_query(sequence: Text, alphabet: Alphabet) -> Query:
    """Validate a sequence to score or align."""
    query = _parse_row(as_bytes(sequence), alphabet)
    check_length(len(query.residues))
    if alphabet == PROTEIN:
        check_not_dna(query.residues)
    return query


def find_irregular_rows(rows: list[str | bytes], alphabet: Alphabet) -> list[int]:
    """Return the indices of the rows that `parse_query` may reject or change. The others have only valid residues."""
    return _scanning.find_irregular_rows(rows, _build_flag_table(alphabet), _MAX_REGULAR_LENGTH)


def parse_irregular_rows(block: RowBlock, alphabet: Alphabet) -> dict[int, Query]:
    """Validate `block`, and return the Query of each row that `find_irregular_rows` selects, by its offset."""
    offsets, parse_row = find_irregular_rows(block.rows, alphabet), functools.partial(parse_query, alphabet=alphabet)
    return {
        offset: _convert_sequence(block.start + offset, name, block.rows[offset], parse_row)
        for offset, name in zip(offsets, block.get_names(offsets), strict=True)
    }


def get_gap_characters(alphabet: Alphabet) -> bytes:
    """Return the gap characters that are not symbols of `alphabet`."""
    return bytes(byte for byte in GAP_CHARACTERS if chr(byte) not in alphabet.symbols)


def iter_row_blocks(sequences: Sequences, max_length: int) -> Iterator[RowBlock]:
    """Read `sequences` lazily, in blocks that end once their total length reaches `max_length`."""

    def convert_item(index: int, item: Any) -> tuple[str, bytes]:
        name, sequence = _split_item(index, item)
        return name, _convert_sequence(index, name, sequence, as_bytes)

    items, start = _iter_items(sequences), 0
    while (block := RowBlock(start, *_scanning.read_rows(items, start, max_length, convert_item))).rows:
        start += len(block.rows)
        yield block


def iter_named_sequences[Result](
    sequences: Sequences, convert: Callable[[Text], Result]
) -> Iterator[tuple[str, Result]]:
    """Yield (name, convert(sequence)) for each of `sequences`."""
    for index, item in enumerate(_iter_items(sequences)):
        name, sequence = _split_item(index, item)
        yield name, _convert_sequence(index, name, sequence, convert)


def prefix_error(error: ValueError, prefix: str, index: int | None = None) -> ValueError:
    """Return `error` with `prefix` before its message. With `index`, it becomes the error of that input."""
    if isinstance(error, InvalidInputError):
        subject, _, predicate, _ = error.args
        return InvalidInputError(prefix + subject, error.position, predicate, error.index if index is None else index)
    return ValueError(f"{prefix}{error}") if index is None else InvalidInputError(f"{prefix}{error}", index=index)


def _iter_items(sequences: Sequences) -> Iterator[Any]:
    if isinstance(sequences, str | bytes):
        raise TypeError("expected a collection of sequences, not one string; read a file with read_fasta")
    return iter(sequences.items() if isinstance(sequences, Mapping) else sequences)


def _split_item(index: int, item: Any) -> tuple[str, Text]:
    """Return the name and the sequence of a pair, a Biopython record, or a sequence, which is named by `index`."""
    if isinstance(item, tuple | list):
        name, sequence = item
        return name, sequence
    return (item.id, str(item.seq)) if hasattr(item, "seq") else (str(index), item)


def _convert_sequence[Result](index: int, name: str, sequence: Text, convert: Callable[[Text], Result]) -> Result:
    try:
        return convert(sequence)
    except ValueError as error:
        raise prefix_error(error, f"sequence {name!r}: ", index) from None


def _parse_row(row: bytes, alphabet: Alphabet) -> Query:
    gaps, valid_characters = _get_character_sets(alphabet)
    if (stripped := row.rstrip(gaps)).endswith(b"*"):  # A stop codon that gaps follow becomes a gap.
        row = stripped[:-1] if len(stripped) == len(row) else stripped[:-1] + gaps[:1] + row[len(stripped) :]
    if invalid := row.translate(None, valid_characters):
        position = row.index(invalid[0])
        subject = f"the symbol {row[position:].decode(errors='replace')[0]!r}"
        if alphabet == DNA and not invalid.translate(None, _get_character_sets(PROTEIN)[1]):
            raise InvalidInputError(subject, position, "is an amino acid, but the profile is of DNA")
        raise InvalidInputError(subject, position, f"is not in the alphabet {''.join(alphabet.symbols)}")
    residues, positions = remove_gaps(row, gaps)
    if not residues:
        raise InvalidInputError("the input is empty" + (": it has only gaps" if row else ""))
    return Query(row, residues, positions)


@functools.lru_cache(maxsize=8)
def _build_flag_table(alphabet: Alphabet) -> bytes:
    """A valid residue is TYPICAL, unless it is an amino acid whose letter is also a nucleotide code."""
    gaps, valid_characters = _get_character_sets(alphabet)
    flags = np.full(256, _scanning.IRREGULAR, np.uint8)
    flags[list(valid_characters.translate(None, gaps + b"*"))] = _scanning.TYPICAL
    if alphabet == PROTEIN:
        flags[np.greater_equal(DNA.ascii_codes(), 0) & (flags == _scanning.TYPICAL)] = 0
    return flags.tobytes()


@functools.lru_cache(maxsize=8)
def _get_character_sets(alphabet: Alphabet) -> tuple[bytes, bytes]:
    """Return the gap characters, and all the characters that a query may have."""
    gaps = get_gap_characters(alphabet)
    return gaps, gaps + bytes(byte for byte, code in enumerate(alphabet.ascii_codes()) if code >= 0)
