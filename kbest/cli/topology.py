"""`kbest topology`: the membrane topology of each protein of a FASTA file."""

import argparse
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbest import NoPathError
from kbest._support.threads import resolve_thread_count
from kbest.cli.common import (
    RecordLoop,
    UsageError,
    add_output_option,
    add_plot_options,
    add_threads_option,
    parse_non_negative_int,
    print_diagnostic,
)
from kbest.io.fasta import Record
from kbest.io.gaps import GAP_CHARACTERS
from kbest.io.output import open_output, to_bytes
from kbest.topology import LABELS, Prediction, load_model
from kbest.topology.formats import FORMATS
from kbest.topology.labels import SIGNAL, SIGNAL_LABELS
from kbest.topology.language_model import set_thread_count
from kbest.topology.models import uses_language_model
from kbest.topology.predictor import Predictor
lazy from kbest.plot import PlotDirectory
lazy from kbest.topology.plot import plot_prediction

CHUNK_RESIDUE_COUNT = 1 << 14

_CONSTRAINT = re.compile(rf"(\d+|end)(?:-(\d+|end))?=([{LABELS}{SIGNAL}]+)")


class Constraint(NamedTuple):
    """The `labels` allowed from `first` to `last` (1-based; None is the last residue), in one record or in all."""

    record_id: str | None
    first: int | None
    last: int | None
    labels: frozenset[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fasta", metavar="FASTA", nargs="?", help="plain or compressed; default or -: standard input")
    add_threads_option(parser)

    prediction = parser.add_argument_group("prediction")
    prediction.add_argument(
        "--alternatives",
        type=parse_non_negative_int,
        default=4,
        metavar="N",
        help="other topologies in the formats table, summary and jsonl, and in plots (default: 4)",
    )
    prediction.add_argument(
        "--signal-peptide",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether a protein may have a signal peptide (default: it may)",
    )
    prediction.add_argument(
        "--constraints",
        type=_parse_constraints,
        action="extend",
        default=[],
        metavar="[ID:]RESIDUES=LABELS",
        help="known labels, such as 1=i,30-45=M,end=o; positions are 1-based, and labels are i inside, "
        "o outside, M helix, B strand, p periplasm, S signal peptide, or several to allow any of them; repeatable",
    )
    add_model_option(prediction)

    output = parser.add_argument_group("output")
    add_output_option(output)
    formats = output.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=FORMATS, metavar="F", help=f"{', '.join(FORMATS)} (default: table)")
    for style in ("short", "long"):
        name = f"phobius-{style}"
        formats.add_argument(f"-{style}", dest="format", action="store_const", const=name, help=f"--format {name}")
    add_plot_options(output, "draw each protein's posteriors and alternatives")


def add_model_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--model",
        help="esm for the more accurate and slower model, which needs torch and transformers; esm:DIRECTORY for the "
        "same with ESM-2 from a directory; membrane for the plain HMM; or a model file",
    )


def add_compatibility_arguments(
    parser: argparse.ArgumentParser, program: str, ignored_flags: Sequence[str], ignored_paths: Sequence[str] = ()
) -> None:
    """Add the options of Phobius or TMHMM, each with one dash or two. The ignored options have no effect."""
    parser.allow_abbrev = False
    parser.add_argument("files", metavar="FASTA", nargs="*", help="default or -: standard input")
    for style, summary in ("short", "one line for each protein"), ("long", "each segment on a line (the default)"):
        flags = f"-{style}", f"--{style}"
        parser.add_argument(*flags, dest="format", action="store_const", const=f"{program}-{style}", help=summary)
    for name in ignored_flags:
        parser.add_argument(f"-{name}", f"--{name}", dest="ignored", action="store_true", help="accepted and ignored")
    for name in ignored_paths:
        parser.add_argument(f"-{name}", f"--{name}", dest="ignored", metavar="DIR", help="accepted and ignored")
    add_model_option(parser)
    add_threads_option(parser)
    add_output_option(parser)
    parser.set_defaults(format=f"{program}-long", alternatives=0, signal_peptide=True, constraints=[], plot=None)


def run_command(args: argparse.Namespace) -> int:
    return predict_files([] if args.fasta is None else [args.fasta], args)


def predict_files(files: list[str], args: argparse.Namespace) -> int:
    """Write one output for all the files, or for standard input if there are none."""
    if not files and sys.stdin.isatty():
        raise UsageError("no input: pass a FASTA file, or pipe one to standard input")
    files = files or ["-"]
    output_format = FORMATS[args.format or "table"]
    model = load_model(args.model)
    threads, chunk_residue_count = args.threads, CHUNK_RESIDUE_COUNT
    if uses_language_model(model):  # Report progress per protein; PyTorch has its own thread pool.
        set_thread_count(resolve_thread_count(threads))
        threads, chunk_residue_count = 1, 1
    # S expands to n, h and c, which the model may lack.
    constraints = [item._replace(labels=item.labels.intersection(model.label_names)) for item in args.constraints]
    plot = None if args.plot is None else _create_plotter(args.plot, args.plot_format)
    alternatives = args.alternatives if output_format.shows_alternatives or plot is not None else 0
    predictor = Predictor(model, alternatives, args.signal_peptide, output_format.needs_posteriors or plot is not None)
    unmatched_ids = {constraint.record_id for constraint in constraints} - {None}

    def predict_chunk(records: list[Record]) -> list[tuple[bytes, Prediction] | Exception]:
        jobs = [(record.sequence, _select_constraints(record, constraints)) for record in records]
        return list(map(format_result, records, predictor.predict_chunk(jobs), strict=True))

    def format_result(record: Record, result: Prediction | Exception) -> tuple[bytes, Prediction] | Exception:
        if isinstance(result, NoPathError):
            return ValueError("no topology has nonzero probability" + (" under --constraints" if constraints else ""))
        if isinstance(result, Exception):
            return result
        return to_bytes(output_format.write(record.id, record.sequence.decode(), result)), result

    loops = [RecordLoop(fasta, threads=threads, chunk_residue_count=chunk_residue_count) for fasta in files]
    with open_output(args.output, inputs=[*files, *filter(None, [args.model])]) as output:
        output.write(to_bytes(output_format.header))
        separator = b""
        for record, (text, prediction) in itertools.chain.from_iterable(loop.map(predict_chunk) for loop in loops):
            output.write(separator + text)
            separator = to_bytes(output_format.separator)
            unmatched_ids.discard(record.id)
            if plot is not None:
                plot(record.id, prediction)
    for record_id in sorted(unmatched_ids):
        print_diagnostic(f"error: --constraints refers to {record_id}, but no record with that ID was predicted")
    return 1 if unmatched_ids else max(loop.exit_status for loop in loops)


def _create_plotter(directory: str, file_type: str) -> Callable[[str, Prediction], object]:
    plot_directory = PlotDirectory(directory, file_type)
    return lambda record_id, prediction: plot_directory.save(record_id, plot_prediction(prediction, title=record_id))


def _parse_constraints(text: str) -> list[Constraint]:
    record_id, _, items = text.rpartition(":")
    constraints = []
    for item in items.split(","):
        match = _CONSTRAINT.fullmatch(item.strip())
        if match is None:
            raise argparse.ArgumentTypeError(
                f"expected RESIDUES=LABELS, such as 30-45=M or end=o, with labels from {LABELS}{SIGNAL}, not {item!r}"
            )
        first, last = (None if token == "end" else int(token) for token in (match[1], match[2] or match[1]))
        if first == 0 or (last is not None and (first is None or last < first)):
            raise argparse.ArgumentTypeError(f"expected 1-based positions in ascending order, not {item!r}")
        constraints.append(
            Constraint(record_id or None, first, last, frozenset(match[3].replace(SIGNAL, SIGNAL_LABELS)))
        )
    return constraints


def _select_constraints(record: Record, constraints: Sequence[Constraint]) -> dict[range, frozenset[str]] | None:
    length = len(record.sequence)
    last_residue = len(record.sequence.rstrip(GAP_CHARACTERS))
    allowed: dict[range, frozenset[str]] = {}
    for record_id, first, last, labels in constraints:
        if record_id in (None, record.id):
            first = first or last_residue
            last = last or max(first, last_residue)
            if last > length:
                raise ValueError(f"--constraints refers to position {last}, but the sequence has length {length}")
            residues = range(first - 1, last)
            allowed[residues] = allowed.get(residues, labels) & labels
    return allowed or None
