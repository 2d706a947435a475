"""A streaming FASTA reader that tolerates comments, byte-order marks and all line endings.

Biopython's reader takes longer to import than a protein takes to decode, and none of its three FASTA
dialects accepts both a title line and every kind of comment.
"""

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from kbest._pickling.versioning import export_from
from kbest.errors import InvalidInputError
from kbest.io._fasta import FastaParser
from kbest.io.reading import get_input_name, read_blocks
from kbest.io.three_line import LabelDetector

COMMENT_CHARACTERS = b";#!"

ThreeLinePolicy = Literal["drop_labels", "refuse", "as_letters"]


@export_from("kbest.io.fasta")
class Record(NamedTuple):
    """A FASTA record.

    Attributes
    ----------
    id : str
        The first word of the header. Bytes that are not UTF-8 become surrogate escapes.
    sequence : bytes
        The sequence without white space, in its original case.
    """

    id: str
    sequence: bytes


def read_fasta(
    path: str | os.PathLike[str],
    *,
    keep_stop: bool = False,
    three_line: ThreeLinePolicy = "drop_labels",
    comment_characters: bytes = COMMENT_CHARACTERS,
) -> Iterator[Record]:
    """Read the records of a FASTA file lazily.

    Parameters
    ----------
    path : str or path-like
        The file, optionally compressed with gzip, bzip2, xz or Zstandard. "-" is standard input.
    keep_stop : bool, default False
        Whether to keep a stop codon: a final `*`, or a final `.` that is the record's only one.
    three_line : {"drop_labels", "refuse", "as_letters"}, default "drop_labels"
        For a record with a line of topology labels: remove the labels, raise, or read them as part of the sequence.
    comment_characters : bytes, default b";#!"
        A line that starts with one of these is skipped.

    Returns
    -------
    iterator of Record
        All records in file order, including empty ones.

    Raises
    ------
    ValueError
        During iteration, if the file is not FASTA or its compressed data is corrupt.
    """
    blocks, name = read_blocks(path), get_input_name(path)
    for records in parse_fasta_blocks(
        blocks, name, keep_stop=keep_stop, three_line=three_line, comment_characters=comment_characters
    ):
        yield records.pop(0)  # Only the first can be a chromosome: it is freed once the caller is done with it.
        yield from records


def parse_fasta_blocks(
    blocks: Iterable[bytes],
    name: str,
    *,
    keep_stop: bool = False,
    three_line: ThreeLinePolicy = "drop_labels",
    comment_characters: bytes = COMMENT_CHARACTERS,
) -> Iterator[list[Record]]:
    """Yield the records that each of `blocks` completes. The options are those of `read_fasta`; errors use `name`."""
    strip_labels = (
        None if three_line == "as_letters" else LabelDetector(name, reject=three_line == "refuse").strip_labels
    )
    parser = FastaParser(Record, keep_stop, comment_characters, strip_labels)
    has_title = False
    for block in blocks:
        records = parser.feed(block.replace(b"\r", b"\n"))
        if parser.title:
            _reject_other_formats(parser.title, name)
            has_title = True
        if has_title and parser.header_count:
            warnings.warn(f"{name}: ignored the text before the first '>' line", stacklevel=2)
            has_title = False
        if records:
            yield records
    if has_title:
        raise InvalidInputError(f"{name} is not FASTA: no line starts with '>'")
    if parser.header_count:
        yield [parser.close()]


def _reject_other_formats(title: bytes, name: str) -> None:
    if b"\0" in title:
        raise InvalidInputError(f"{name} is not FASTA: it is binary or UTF-16; save it as UTF-8 text")
    if title.startswith(b"@"):
        raise InvalidInputError(f"{name} is not FASTA: it starts with '@', as FASTQ and SAM do")
