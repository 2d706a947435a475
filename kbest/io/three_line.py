"""Labelled sequences: a `>` header, the sequence on one line, and its labels on the next."""

import io
import os
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from kbest.errors import InvalidInputError
from kbest.io.reading import get_input_name, read_blocks
lazy from kbest.io.gaps import GAP_CHARACTERS  # Lazy, because it imports NumPy.

STOP_CHARACTERS = (b"*", b".")  # gffread writes a full stop.

# The labels of DeepTMHMM, TMbed and kbest. A membrane-side label distinguishes them from amino acids.
_NON_RESIDUE_LABELS = b"Oo12"  # Pyrrolysine is rare enough to ignore.
_SIDE_LABELS = _NON_RESIDUE_LABELS + b"IiU"
_TOPOLOGY_LABELS = _SIDE_LABELS + b"MSBPHbpnhc?"
_NUCLEOTIDES = b"ACGTUNXacgtunx"
_MIN_MEAN_RUN_LENGTH = 3  # Labels form runs, and residues do not.
_SAMPLE_LENGTH = 2000  # The number of characters used to classify a line.
_TAIL_LENGTH = 10  # The number of final characters used to rule labels out.


class LabelledRecord(NamedTuple):
    """The header's first word, the sequence, and its labels: one character or one word each."""

    id: str
    sequence: str
    labels: str | list[str]


def read_three_line(path: str | os.PathLike[str]) -> Iterator[LabelledRecord]:
    """Yield the records of an optionally compressed file. "-" is standard input.

    Blank lines are skipped, and so are lines between records that start with `#` or `;`. A last `*`
    or `.` without a label is a stop codon, and is dropped.
    """
    name = get_input_name(path)
    lines = _read_numbered_lines(path)
    for line_number, header in lines:
        if header.startswith(("#", ";")):
            continue
        if not header.startswith(">"):
            raise InvalidInputError(
                f"{name}, line {line_number}: expected a '>' header; a record is a header, "
                "one line of sequence and one line of labels"
            )
        record_id = next(iter(header[1:].split()), f"line_{line_number}")
        body = [line for _, line in islice(lines, 2)]
        location = f"{name}, line {line_number}: record {record_id}"
        if len(body) < 2 or body[0].startswith(">"):
            raise InvalidInputError(f"{location} needs a line of sequence and a line of labels")
        residues, labels = body
        yield _create_record(record_id, "".join(residues.split()), labels.split(), location)


def _create_record(record_id: str, sequence: str, words: list[str], location: str) -> LabelledRecord:
    characters = "".join(words)
    for residues in (sequence, sequence.removesuffix("*"), sequence.removesuffix(".")):
        for labels in (characters, words):
            if len(labels) == len(residues):
                return LabelledRecord(record_id, residues, labels)
    label_count = len(characters) if len(words) == 1 else len(words)
    label_description = "no line of labels" if characters.startswith(">") else f"{label_count} labels"
    raise InvalidInputError(f"{location} has {len(sequence)} residues but {label_description}")


def _read_numbered_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line, stripped, with its 1-based number."""
    text = io.TextIOWrapper(io.BytesIO(b"".join(read_blocks(path))), "utf-8", "surrogateescape")
    for line_number, line in enumerate(text, 1):
        if "\0" in line:
            raise InvalidInputError(f"{get_input_name(path)} is binary or UTF-16; save it as UTF-8 text")
        if line := line.lstrip("\ufeff").strip():
            yield line_number, line


class LabelDetector:
    """Detects 3-line records in a FASTA file. Most labels are also amino acid codes, so the alphabet accepts them."""

    def __init__(self, name: str, *, reject: bool) -> None:
        self._name, self._reject = name, reject
        self._is_first = True
        self._follows_labels = False

    def strip_labels(self, record_id: str, text: bytes, first_line_length: int) -> bytes:
        """Return `text`, a record's joined lines, without labels. Raises ThreeLineError if that is ambiguous."""
        is_first, follows_labels = self._is_first, self._follows_labels
        self._is_first = self._follows_labels = False
        if not (is_first or follows_labels) and text[-_TAIL_LENGTH:].strip(_TOPOLOGY_LABELS):
            return text
        middle = (len(text) + 1) // 2
        residues, marks = text[max(middle - _SAMPLE_LENGTH, 0) : middle], text[middle : middle + _SAMPLE_LENGTH]
        if not (residues + marks).strip(_NUCLEOTIDES):
            return text
        is_paired = len(text) % 2 == 0 or residues.endswith(STOP_CHARACTERS)
        is_two_lines = is_paired and first_line_length == middle
        # Runs that start exactly at the second half also identify labels that are wrapped over several lines.
        starts_runs = (
            is_paired
            and _has_runs(marks)
            and not _has_runs(residues)
            and residues[-_TAIL_LENGTH:] != marks[:1] * _TAIL_LENGTH
        )
        second_line = text[first_line_length : first_line_length + _SAMPLE_LENGTH]
        has_label_line = _is_label_line(second_line, _TOPOLOGY_LABELS if follows_labels else _NON_RESIDUE_LABELS)

        if (is_two_lines and has_label_line) or (starts_runs and _is_label_line(marks, _SIDE_LABELS)):
            if self._reject:
                raise ThreeLineError(f"{self._name}: record {record_id} has a line of labels under its sequence")
            self._follows_labels = True
            return text[:middle]
        if has_label_line or (is_two_lines and starts_runs and (is_first or follows_labels)):
            raise ThreeLineError(
                f"{self._name}: the second line of record {record_id} looks like labels: remove it, "
                "or if it is part of the sequence, join it to the first"
            )
        return text


class ThreeLineError(InvalidInputError):
    """A file that is read as FASTA contains label lines, or appears to."""


def _is_label_line(text: bytes, required_labels: bytes) -> bool:
    """Return whether `text` has only topology labels, including one of `required_labels`."""
    return not text.strip(_TOPOLOGY_LABELS) and any(label in text for label in required_labels)


def _has_runs(text: bytes) -> bool:
    text = text.translate(None, GAP_CHARACTERS)  # Gaps also form runs.
    return 0 < _MIN_MEAN_RUN_LENGTH * sum(1 for _ in groupby(text)) <= len(text)
