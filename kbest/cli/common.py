"""Options, messages and the FASTA record loop that the subcommands share."""

import argparse
import math
import operator
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, compress, repeat
from typing import Any

lazy from tqdm import tqdm

from kbest._support.threads import ordered_map
from kbest.io.escaping import escape_control_characters
from kbest.io.fasta import COMMENT_CHARACTERS, Record, parse_fasta_blocks
from kbest.io.reading import get_input_name, read_blocks

type ChunkFunction[Result] = Callable[[list[Record]], Sequence[Result | Exception]]
"""Takes a chunk of records, and returns a result or an error for each, as `on_error="return"` does."""

CHUNK_RESIDUE_COUNT = 1 << 16

_get_sequence = operator.itemgetter(1)


class UsageError(Exception):
    """The options are invalid or incompatible. The command prints its usage and exits with status 2."""


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, not {text!r}")
    return int(text)


def parse_non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer of at least 0, not {text!r}")
    return int(text)


def parse_finite_number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise argparse.ArgumentTypeError(f"expected a finite number, not {text!r}")


def parse_positive_number(text: str) -> float:
    if (number := parse_finite_number(text)) <= 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return number


def parse_non_negative_number(text: str) -> float:
    if (number := parse_finite_number(text)) < 0:
        raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")
    return number


def add_output_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="the output file (default: standard output)")


def add_plot_options(parser: argparse._ActionsContainer, summary: str) -> None:
    parser.add_argument("--plot", metavar="DIR", help=summary)
    parser.add_argument("--plot-format", choices=["png", "svg"], default="png", help="default: png")


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=parse_positive_int, metavar="N", help="default: one for each core")


def print_diagnostic(message: str) -> None:
    """Print one line on standard error. Control characters in an ID must not reach the terminal."""
    text = "\n".join(map(escape_control_characters, message.split("\n")))
    clear_progress = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{clear_progress}kbest: {text}", file=sys.stderr)


def warn_empty_record(record_id: str) -> None:
    print_diagnostic(f"warning: record {record_id} is empty: skipped")


def format_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {str(error) or 'reduce -k or --threads'}"
    return str(error)


class RecordLoop:
    """Applies a function to the records of a FASTA file in parallel, and yields the results in input order.

    Empty records are skipped with a warning. A record that fails is reported, and sets `exit_status` to 1.
    A chunk ends once it has `chunk_residue_count` characters: reduce that if results are large or slow.
    With `only_id`, other records are skipped, and it is an error if no record has that ID.
    A record that has only `gap_characters` counts as empty.
    """

    def __init__(
        self,
        fasta: str,
        *,
        threads: int | None,
        chunk_residue_count: int = CHUNK_RESIDUE_COUNT,
        keep_stop: bool = False,
        comment_characters: bytes = COMMENT_CHARACTERS,
        only_id: str | None = None,
        gap_characters: bytes = b"",
    ) -> None:
        self.fasta = fasta
        self.threads = threads
        self.chunk_residue_count = chunk_residue_count
        self.keep_stop = keep_stop
        self.comment_characters = comment_characters
        self.only_id = only_id
        self.gap_characters = gap_characters
        self.exit_status = 0

    def map[Result](self, process_chunk: ChunkFunction[Result]) -> Iterator[tuple[Record, Result]]:
        """Yield each record that succeeds, with its result. `process_chunk` runs on several threads at once.

        If records fail and none succeeds, it raises ValueError, so that an existing output file is not replaced.
        """
        has_results = False
        with _open_progress_bar() as progress_bar:
            for chunk, results in ordered_map(
                partial(_process_with_error_isolation, process_chunk), self._read_chunks(), self.threads
            ):
                if progress_bar is not None and sys.stdout.isatty():
                    progress_bar.clear()
                for record, result in zip(chunk, results, strict=True):
                    if isinstance(result, Exception):
                        self.report_failure(record, result)
                    else:
                        has_results = True
                        yield record, result
                sys.stdout.flush()  # Reading the next chunk may block.
                if progress_bar is not None:
                    progress_bar.update(len(chunk))
                del chunk, results, record, result  # Free one chromosome before the next is decoded.
        if self.exit_status and not has_results:
            raise ValueError("every record failed, so there are no results")

    def report_failure(self, record: Record, error: BaseException) -> None:
        print_diagnostic(f"error: record {record.id}: {format_error(error)}")
        self.exit_status = 1

    def _read_chunks(self) -> Iterator[list[Record]]:
        is_empty = True
        blocks, name = read_blocks(self.fasta), get_input_name(self.fasta)
        for records in parse_fasta_blocks(
            blocks, name, keep_stop=self.keep_stop, comment_characters=self.comment_characters
        ):
            if self.only_id is not None:
                records = [record for record in records if record.id == self.only_id]
            is_empty = is_empty and not records
            # A chunk never spans blocks, so that no result is delayed by a blocking read.
            yield from _split_records(self._remove_empty(records), self.chunk_residue_count)
        if is_empty and self.only_id is not None:
            raise ValueError(f"no record has the ID {self.only_id}")
        if is_empty:
            print_diagnostic("warning: the input has no records")

    def _remove_empty(self, records: list[Record]) -> list[Record]:
        has_residues = list(map(bytes.strip, map(_get_sequence, records), repeat(self.gap_characters)))
        for record in compress(records, map(operator.not_, has_residues)):
            warn_empty_record(record.id)
        return list(compress(records, has_residues))


def _split_records(records: list[Record], residue_count: int) -> Iterator[list[Record]]:
    """Yield chunks that end once they have `residue_count` characters, without Python code for each record."""
    offsets, start = [0, *accumulate(map(len, map(_get_sequence, records)))], 0
    while start < len(records):
        stop = bisect_left(offsets, offsets[start] + residue_count, start + 1)
        yield records[start:stop]
        start = stop


def _process_with_error_isolation[Result](
    process_chunk: ChunkFunction[Result], chunk: list[Record]
) -> tuple[list[Record], Sequence[Result | Exception]]:
    """Run `process_chunk`. If it raises, retry each record separately to isolate the failures."""
    try:
        return chunk, process_chunk(chunk)
    except (ValueError, MemoryError) as error:
        if len(chunk) == 1:
            return chunk, [error.with_traceback(None)]
    return chunk, [_process_with_error_isolation(process_chunk, [record])[1][0] for record in chunk]


@contextmanager
def _open_progress_bar() -> Iterator[Any]:
    if not sys.stderr.isatty():
        yield None
        return
    with tqdm(unit=" records", leave=False) as progress_bar:
        yield progress_bar
