"""`kbest decode`: the k best paths of each record of a FASTA file."""

import argparse
import re
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kbest
from kbest.cli.common import (
    CHUNK_RESIDUE_COUNT,
    RecordLoop,
    UsageError,
    add_output_option,
    add_plot_options,
    add_threads_option,
    parse_non_negative_number,
    parse_positive_int,
)
from kbest.cli.text_model import TextModel, load_text_model
from kbest.definitions.alphabet import check_not_dna
from kbest.inference.decoding import METHODS
from kbest.io.fasta import Record
from kbest.io.gaps import UngappedSequence
from kbest.io.output import open_output
from kbest.io.segments import FORMATS, SUMMARY_COLUMNS, Content, SegmentStatistic, SegmentTable, SegmentWriter
lazy from kbest.plot import PlotDirectory, plot_paths

MAX_PLOT_CELLS = 200_000_000  # Positions times labels: a plot stores an 8-byte posterior for each.

_REGION_PATTERN = re.compile(r"(?:(.+):)?([0-9][0-9,]*)-([0-9][0-9,]*)")


class Region(NamedTuple):
    """An interval of the records with `record_id`, or of all records if that is None."""

    record_id: str | None
    positions: range


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or a bundled model: membrane, cpg")
    parser.add_argument("fasta", metavar="FASTA", help="uncompressed or compressed; - is standard input")
    add_threads_option(parser)

    paths = parser.add_argument_group("path selection")
    paths.add_argument("-k", type=parse_positive_int, help="paths for each record (default: 1, or all of --within)")
    paths.add_argument(
        "--within", type=parse_non_negative_number, metavar="D", help="only paths at most D nats below the best"
    )
    paths.add_argument(
        "--distinct",
        nargs="?",
        choices=["path", "labelling"],
        const="labelling",
        default="path",
        help="alone or with 'labelling': the best path of each of k different labellings",
    )
    paths.add_argument(
        "--distinct-outputs",
        action="store_const",
        dest="distinct",
        const="output",
        help="the best path of each of k different sequences of segment labels, wherever their boundaries lie",
    )
    paths.add_argument(
        "--local",
        action="store_true",
        help="after the best path, those that differ from it in one interval: writes it with its cost in nats",
    )
    paths.add_argument(
        "--region",
        type=_parse_region,
        metavar="[ID:]FIRST-LAST",
        help="the 1-based positions that --plot shows and that the intervals of --local must overlap; "
        "with an ID, other records are skipped",
    )
    paths.add_argument(
        "--method",
        choices=METHODS,
        default="lazy",
        help="the decoder (default: lazy, the fastest); no_backtrack gives only scores",
    )

    output = parser.add_argument_group("output")
    add_output_option(output)
    output.add_argument("--format", choices=FORMATS, default="tsv", help="default: tsv; text is human-readable")
    output.add_argument(
        "--label",
        action="append",
        metavar="L",
        help="only segments with this label, and what replaces one under --local or --differences; repeatable",
    )
    output.add_argument("--differences", action="store_true", help="after the first path, only what differs")
    statistics = output.add_mutually_exclusive_group()
    statistics.add_argument("--probabilities", action="store_true", help="add the probability of each segment and path")
    statistics.add_argument(
        "--mean-posteriors", action="store_true", help="add the mean posterior probability of each segment's label"
    )
    statistics.add_argument(
        "--summary",
        action="store_true",
        help="add the probability that each segment exists, and a 90%% interval for each boundary",
    )
    add_plot_options(output, "draw each record's paths under its posteriors")


def run_command(args: argparse.Namespace) -> int:
    _check_options(args)
    model = load_text_model(args.model)
    writer = SegmentWriter(
        args.format,
        model.hmm.label_names,
        _select_content(args),
        labels=None if args.label is None else [_find_label(text, model.hmm) for text in args.label],
        differences=args.differences or args.local,
    )
    plot_record = None if args.plot is None else _create_plotter(model, args)
    # A chunk's results are buffered until it is written, so chunks shrink as the number of paths grows.
    expected_path_count = args.k or (1 if args.within is None else 10_000)
    loop = RecordLoop(
        args.fasta,
        threads=args.threads,
        chunk_residue_count=CHUNK_RESIDUE_COUNT * 100 // max(expected_path_count, 100),
        keep_stop=model.keep_stop,
        comment_characters=model.comment_characters,
        only_id=args.region and args.region.record_id,
        gap_characters=model.gap_characters,
    )

    with open_output(args.output, inputs=[args.fasta, args.model]) as output:
        output.write(writer.header)
        for record, (text, paths) in loop.map(partial(_decode_chunk, model, writer, args)):
            output.writelines(text)
            if plot_record is not None:
                try:
                    plot_record(record, paths)
                except (ValueError, MemoryError) as error:
                    loop.report_failure(record, error)
            del record, text, paths  # Free one chromosome before the next is decoded.
    return loop.exit_status


def _select_content(args: argparse.Namespace) -> Content:
    is_requested = {
        "probability": args.probabilities,
        # The next two take a pass over the entire input per path, which --local avoids.
        "labelling_probability": args.probabilities and args.distinct == "labelling" and not args.local,
        "output_probability": args.probabilities and args.distinct == "output" and not args.local,
        "log_probability": args.probabilities,
        "cost": args.local,
    }
    scores_only = args.method == "no_backtrack"
    segment_options = {
        "segment_probability": args.probabilities,
        "mean_posterior": args.mean_posteriors,
        "summary": args.summary,
    }
    segment_statistic = next((name for name, is_set in segment_options.items() if is_set), None)
    return Content(
        tuple(filter(is_requested.get, is_requested)), None if scores_only else segment_statistic, scores_only
    )


def _decode_chunk(
    model: TextModel, writer: SegmentWriter, args: argparse.Namespace, records: list[Record]
) -> list[tuple[Iterable[bytes], Any] | Exception]:
    if (text := _render_short_records(model, writer, args, records)) is not None:
        return [([text], None), *[((), None)] * (len(records) - 1)]
    sequences = [model.extract_residues(record.sequence) for record in records]
    if args.region and args.region.positions.start >= (min_length := min(len(record.sequence) for record in records)):
        raise ValueError(f"--region starts at {args.region.positions.start + 1:,}, but the length is {min_length:,}")

    def render_record(record: Record, sequence: UngappedSequence, paths: kbest.Paths) -> tuple[Iterable[bytes], Any]:
        compute_statistic: SegmentStatistic = paths.segment_probabilities
        if args.mean_posteriors:
            compute_statistic = partial(_compute_mean_posteriors, model.hmm, sequence.residues)
        elif args.summary:
            compute_statistic = partial(_summarize_segments, paths, sequence)
        length = len(record.sequence if record.sequence.isascii() else record.sequence.decode())
        chunks = writer.render_paths(record.id, length, paths, compute_statistic, sequence.positions)
        return chunks, None if args.plot is None else paths

    results = _decode_sequences(model.hmm, sequences, args)
    return [
        sequence.map_error(paths) if isinstance(paths, Exception) else render_record(record, sequence, paths)
        for record, sequence, paths in zip(records, sequences, results, strict=True)
    ]


def _render_short_records(
    model: TextModel, writer: SegmentWriter, args: argparse.Namespace, records: list[Record]
) -> bytes | None:
    """Return the text of all `records` if they need only `best_paths`, which is several times faster on reads."""
    is_default_search = (args.k or 1, args.within, args.method, args.distinct) == (1, None, "lazy", "path")
    if not (is_default_search and writer.supports_best_paths and args.plot is None):
        return None
    record_ids, rows = zip(*records, strict=True)
    if max(map(len, rows)) > CHUNK_RESIDUE_COUNT:
        return None
    try:
        for row in rows if model.is_protein_model else ():
            check_not_dna(row)
        if any(map(b"".join(rows).__contains__, model.gap_characters)):
            return None
        paths = model.hmm.best_paths(rows, threads=1)
    except ValueError:  # The general path reports it.
        return None
    return writer.render_best_paths(list(record_ids), paths, model.hmm.trellis_builder.label_encoder)


def _decode_sequences(
    model: kbest.HMM, sequences: list[UngappedSequence], args: argparse.Namespace
) -> list[kbest.Paths | Exception]:
    """Decode consecutive sequences in one batch as long as `--region` covers the same residues in each."""
    has_local_region = args.local and args.region
    groups = groupby(
        sequences, lambda sequence: sequence.find_residues(args.region.positions) if has_local_region else None
    )
    results: list[kbest.Paths | Exception] = []
    for region, group in groups:
        has_only_gaps = region is not None and not region  # No alternative can overlap such a region.
        results += model.decode_batch(
            [sequence.residues for sequence in group],
            1 if has_only_gaps else args.k,
            method=args.method,
            distinct=args.distinct,
            within=args.within,
            local=region or args.local,
            threads=1,
            on_error="return",
        )
    return results


def _compute_mean_posteriors(model: kbest.HMM, sequence: bytes, rows: SegmentTable) -> NDArray[np.float64]:
    posteriors = model.posteriors(sequence, by="label")
    return np.array([posteriors[start:stop, label].mean() for label, start, stop in rows.tolist()])


def _summarize_segments(paths: kbest.Paths, sequence: UngappedSequence, rows: SegmentTable) -> NDArray[Any]:
    """Return a record of `SUMMARY_COLUMNS` for each row, with positions that index the sequence as given."""
    summary = paths.summarize_segments(rows)
    if sequence.positions is not None:
        summary |= {key: sequence.positions[summary[key]] for key in ("start_low", "start_high")}
        summary |= {key: sequence.positions[summary[key] - 1] + 1 for key in ("stop_low", "stop_high")}
    return np.rec.fromarrays([summary[name.removeprefix("segment_")] for name in SUMMARY_COLUMNS])


def _create_plotter(model: TextModel, args: argparse.Namespace) -> Callable[[Record, kbest.Paths], None]:
    directory = PlotDirectory(args.plot, args.plot_format)
    max_length = MAX_PLOT_CELLS // len(model.hmm.label_names)
    region = args.region and args.region.positions

    def plot_record(record: Record, paths: kbest.Paths) -> None:
        if (length := len(record.sequence)) > max_length:
            raise ValueError(
                f"not plotted: the length {length:,} exceeds the limit of {max_length:,}; split the record"
            )
        residues, positions = model.extract_residues(record.sequence)
        figure = plot_paths(model.hmm, residues, paths, title=record.id, region=region, positions=positions)
        directory.save(record.id, figure)

    return plot_record


def _check_options(args: argparse.Namespace) -> None:
    needs_lazy_method = {
        "--distinct labelling": args.distinct == "labelling",
        "--distinct-outputs": args.distinct == "output",
        "--local": args.local,
    }
    for option, is_set in needs_lazy_method.items():
        if is_set and args.method != "lazy":
            raise UsageError(f"{option} selects its own decoder: omit --method {args.method}")
    if args.region and not args.local and args.plot is None:
        raise UsageError("--region requires --local or --plot")
    if args.method == "no_backtrack":
        needs_segments = {
            f"--format {args.format}": args.format in ("bed", "gff3"),
            "--label": args.label,
            "--differences": args.differences,
            "--mean-posteriors": args.mean_posteriors,
            "--summary": args.summary,
            "--plot": args.plot,
        }
        for option, is_set in needs_segments.items():
            if is_set:
                raise UsageError(f"--method no_backtrack computes only scores, but {option} requires paths: omit one")


def _parse_region(text: str) -> Region:
    """Parse a 1-based, inclusive region in the syntax of samtools."""
    if match := _REGION_PATTERN.fullmatch(text):
        first, last = (int(number.replace(",", "")) for number in match.group(2, 3))
        if 1 <= first <= last:
            return Region(match[1], range(first - 1, last))
    raise argparse.ArgumentTypeError(
        f"expected [ID:]FIRST-LAST with 1 <= FIRST <= LAST, such as chr7:201-300, not {text!r}"
    )


def _find_label(text: str, model: kbest.HMM) -> Hashable:
    labels = {str(label): label for label in model.label_names}
    if text not in labels:
        raise UsageError(f"--label: the model has no label {text!r}; its labels are {', '.join(map(repr, labels))}")
    return labels[text]
