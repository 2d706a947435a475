"""`kbest train`: fit a model to sequences, with or without labels."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from kbest import HMM, InvalidInputError, Mask, NoPathError
from kbest.cli.common import (
    UsageError,
    add_output_option,
    add_threads_option,
    parse_non_negative_int,
    parse_non_negative_number,
    parse_positive_int,
    print_diagnostic,
    warn_empty_record,
)
from kbest.cli.text_model import TextModel, load_text_model
from kbest.fitting.training import CONDITIONAL_ANCHOR, METHODS
from kbest.io.fasta import read_fasta
from kbest.io.gaps import GAP_CHARACTERS, UngappedSequence
from kbest.io.output import open_output, to_bytes
from kbest.io.three_line import ThreeLineError, read_three_line
from kbest.storage import dumps

UNKNOWN_MARK = "?"

LabelsByMark = dict[str, frozenset[Any] | None]
Example = tuple[str, str | bytes, str | list[str] | None]

_FIT_OPTIONS = (
    "method",
    "max_iterations",
    "tolerance",
    "pseudocount",
    "anchor",
    "restarts",
    "seed",
    "batch_size",
    "learning_rate",
    "threads",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the initial model: a file, or a bundled name")
    add("fasta", metavar="SEQUENCES", help="FASTA or 3-line records, uncompressed or compressed; - is standard input")
    add_output_option(parser)
    add(
        "--input-format",
        choices=("fasta", "3line"),
        help="3line has a line of labels under each sequence; default: 3line if the file's name has .3line",
    )
    add(
        "--map",
        type=_parse_mapping,
        action="append",
        default=[],
        metavar="MARK=LABELS",
        help=f"read a mark of the input as a label (H=M), one of several (U=i,o) or unknown (U={UNKNOWN_MARK})",
    )
    add("--method", type=_normalize_method_name, choices=METHODS, help="default: baum_welch")
    add("--max-iterations", type=parse_positive_int, default=100, metavar="N", help="default: 100")
    add(
        "--tolerance",
        type=parse_non_negative_number,
        metavar="NATS",
        help="stop when an iteration improves the log-likelihood by less; default: 0.001",
    )
    add(
        "--pseudocount",
        type=parse_non_negative_number,
        metavar="C",
        help="added to each count; by default nothing is added, but unlike with 0, no nonzero probability becomes zero",
    )
    add(
        "--anchor",
        type=parse_non_negative_number,
        metavar="C",
        help="observations of MODEL added to each distribution; "
        f"default: {CONDITIONAL_ANCHOR:g} for conditional training with no --pseudocount, else 0",
    )
    add(
        "--restarts",
        type=parse_non_negative_int,
        metavar="N",
        help="additional runs from random initializations; default: 0",
    )
    add("--seed", type=parse_non_negative_int, metavar="N", help="for restarts and batches; default: 0")
    add("--batch-size", type=parse_positive_int, metavar="N", help="train conditionally on batches of this size")
    add("--learning-rate", type=parse_non_negative_number, metavar="R", help="for batches; default: 0.03")
    add_threads_option(parser)


def run_command(args: argparse.Namespace) -> int:
    is_labelled = args.input_format == "3line" if args.input_format else ".3line" in args.fasta.lower()
    if not is_labelled and (args.method == "conditional" or args.map):
        raise UsageError("--method conditional and --map need labelled sequences: use --input-format 3line")
    if args.batch_size and args.method != "conditional":
        raise UsageError("--batch-size requires --method conditional")
    model = load_text_model(args.model)
    labels_by_mark = _map_marks_to_labels(model.hmm, args.map)
    options = {name: getattr(args, name) for name in _FIT_OPTIONS if getattr(args, name) is not None}

    with open_output(args.output, inputs=[args.fasta, args.model]) as output:
        examples = read_three_line(args.fasta) if is_labelled else _read_unlabelled_examples(args, model)
        ids, sequences, masks = _prepare_examples(model, examples, labels_by_mark)
        inputs = [sequence.residues for sequence in sequences]
        try:
            result = model.hmm.fit(
                inputs, labellings=masks if is_labelled else None, progress=sys.stderr.isatty(), **options
            )
        except NoPathError as error:
            index = error.index or 0
            raise ValueError(
                f"record {ids[index]}: {sequences[index].map_error(error)}; no model was written"
            ) from None
        output.write(dumps(result.model).encode())
    print_diagnostic(
        f"{'converged' if result.converged else 'stopped'} after iteration {len(result.history)}; "
        f"the log-likelihood was {result.history[0]:.3f} initially, "
        f"and {result.history[-1]:.3f} before the last step"
    )
    return 0


def _read_unlabelled_examples(args: argparse.Namespace, model: TextModel) -> Iterator[Example]:
    """Read a FASTA file. A file with labels is rejected, unless `--input-format fasta` is given."""
    is_explicit_fasta = args.input_format == "fasta"
    try:
        records = list(
            read_fasta(
                args.fasta,
                keep_stop=model.keep_stop,
                comment_characters=model.comment_characters,
                three_line="as_letters" if is_explicit_fasta else "refuse",
            )
        )
    except ThreeLineError as error:
        raise UsageError(f"{error}; to train on labels, give --input-format 3line") from None
    # The reader detects only topology labels, but a model may have others.
    marks = "".join(map(str, model.hmm.label_names)).encode() + UNKNOWN_MARK.encode()
    texts = [record.sequence for record in records if record.sequence]
    if texts and not is_explicit_fasta and all(_has_label_suffix(text, marks) for text in texts):
        raise UsageError("every sequence seems to end in its labels: give --input-format 3line or fasta")
    return ((record.id, record.sequence, None) for record in records)


def _has_label_suffix(text: bytes, marks: bytes) -> bool:
    half, remainder = divmod(len(text), 2)
    is_gap = not text[half:].strip(GAP_CHARACTERS)
    return not remainder and not is_gap and bool(text[:half].strip(marks)) and not text[half:].strip(marks)


def _prepare_examples(
    model: TextModel, examples: Iterator[Example], labels_by_mark: LabelsByMark
) -> tuple[list[str], list[UngappedSequence], list[Any]]:
    """Return the IDs, sequences and label masks. Every invalid record is reported before this raises."""
    ids, sequences, masks = [], [], []
    parser = _MarkParser(model.hmm, labels_by_mark)
    failure_count = 0
    for record_id, text, marks in examples:
        row = to_bytes(text) if isinstance(text, str) else text
        if not row.strip(model.gap_characters):
            warn_empty_record(record_id)
            continue
        sequence = UngappedSequence(row, None)
        try:
            sequence = model.extract_residues(row)
            model.hmm.prepare(sequence.residues)
            if marks is not None and sequence.positions is not None:
                marks = [marks[position] for position in sequence.positions.tolist()]
            masks.append(None if marks is None else parser.build_mask(marks))
        except ValueError as error:
            print_diagnostic(f"error: record {record_id}: {sequence.map_error(error)}")
            failure_count += 1
        ids.append(record_id)
        sequences.append(sequence)
    if failure_count:
        raise ValueError(f"{failure_count} of {len(ids)} records are invalid; no model was written")
    return ids, sequences, masks


class _MarkParser:
    """Converts a line of marks, the label characters or words of the input, to a `Mask`."""

    def __init__(self, model: HMM, labels_by_mark: LabelsByMark) -> None:
        self._model, self._labels_by_mark = model, labels_by_mark
        # A line of ASCII characters may be as long as a chromosome, so it is translated without a Python loop.
        ascii_marks = [mark for mark in labels_by_mark if len(mark) == 1 and mark.isascii()]
        self._allowed = np.asarray(model.labelling_mask([labels_by_mark[mark] for mark in ascii_marks]))
        self._byte_to_row = bytes(
            ascii_marks.index(chr(byte)) if chr(byte) in ascii_marks else 255 for byte in range(256)
        )

    def build_mask(self, marks: str | list[str]) -> Mask:
        if isinstance(marks, str) and marks.isascii():
            rows = marks.encode().translate(self._byte_to_row)
            if 255 not in rows:
                return Mask(self._allowed, np.frombuffer(rows, np.uint8))
        try:
            return self._model.labelling_mask(self._labels_by_mark[mark] for mark in marks)
        except KeyError as error:
            mark = error.args[0]
            raise InvalidInputError(
                repr(mark), marks.index(mark), f"is not a label of the model; use --map {mark}=LABEL"
            ) from None


def _map_marks_to_labels(model: HMM, mappings: list[tuple[str, list[str]]]) -> LabelsByMark:
    """Return the labels that each mark of the input allows, or None for a mark that allows all."""
    labels = {str(label): label for label in model.label_names}
    labels_by_mark: LabelsByMark = {UNKNOWN_MARK: None} | {mark: frozenset([label]) for mark, label in labels.items()}
    for mark, names in mappings:
        if names == [UNKNOWN_MARK] and UNKNOWN_MARK not in labels:
            labels_by_mark[mark] = None
        elif missing := [name for name in names if name not in labels]:
            raise UsageError(f"--map {mark}: the model has no label {missing[0]!r}")
        else:
            labels_by_mark[mark] = frozenset(labels[name] for name in names)
    return labels_by_mark


def _parse_mapping(text: str) -> tuple[str, list[str]]:
    mark, _, labels = text[1:].partition("=")
    if not labels:
        raise argparse.ArgumentTypeError(f"expected MARK=LABELS, such as H=M or U=i,o, not {text!r}")
    return text[0] + mark, labels.split(",")


def _normalize_method_name(text: str) -> str:
    return text.replace("-", "_")
