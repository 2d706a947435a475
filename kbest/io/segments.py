"""Writes the segments of ranked paths as TSV, JSON Lines, BED, GFF3, or human-readable text."""

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbest.io._printer import TemplatePrinter
from kbest.io.escaping import (
    escape_bed_field,
    escape_control_characters,
    escape_gff3_id,
    escape_gff3_value,
    escape_tsv_field,
)
from kbest.io.output import to_bytes
lazy from kbest.definitions.labels import LabelEncoder
lazy from kbest.inference.paths import BestPaths, Paths

CHUNK_ROW_COUNT = 1 << 17
_MAX_BED_SCORE = 1000
_TEXT_WIDTH = 100

SegmentTable = NDArray[np.int64]
SegmentStatistic = Callable[[SegmentTable], NDArray[Any]]
"""Takes rows of (label, start, stop), and returns a probability, or a record of `SUMMARY_COLUMNS`, for each."""

SUMMARY_COLUMNS = ("segment_probability", "overlap_probability", "start_low", "start_high", "stop_low", "stop_high")

_PATH_STATISTICS: dict[str, Callable[[Paths], NDArray[np.float64]]] = {
    "score": lambda paths: paths.scores,
    "probability": lambda paths: paths.probabilities,
    "labelling_probability": lambda paths: paths.labelling_probabilities,
    "output_probability": lambda paths: paths.output_probabilities,
    "log_probability": lambda paths: paths.log_probabilities,
    "cost": lambda paths: paths.scores[0] - paths.scores,
    "short_cost": lambda paths: (paths.scores[0] - paths.scores).round(3),
}
_JSON_LIST_KEYS = {
    "segment_probability": "segment_probabilities",
    "mean_posterior": "mean_posteriors",
    "summary": "segment_summaries",
}


class Content(NamedTuple):
    """The values to write in addition to scores and segments."""

    statistics: Sequence[str] = ()
    """Per path: "probability", "labelling_probability", "output_probability", "log_probability" or "cost"."""
    segment_statistic: str | None = None
    """Per segment: "segment_probability", "mean_posterior" or "summary"."""
    scores_only: bool = False


class _Format(NamedTuple):
    escape_id: Callable[[str], str]
    escape_label: Callable[[Any], str]
    statistics: Sequence[str]
    printer: Callable[[list[bytes], Sequence[str]], TemplatePrinter | _TextPrinter]
    header: str = ""
    before_record: bytes = b""  # Takes the ID and the length.
    after_record: bytes = b""
    format_probability: Callable[[float], Any] = float
    format_summary: Callable[[tuple[Any, ...]], Any] = lambda summary: "\t".join(map(str, summary))


def _create_tsv_format(content: Content) -> _Format:
    columns = ["id", "rank", "score", *([] if content.scores_only else ["label", "start", "stop"]), *content.statistics]
    header, row = "\t".join(columns), "\t".join(f"{{{column}}}" for column in columns)
    if content.segment_statistic:
        segment_columns = SUMMARY_COLUMNS if content.segment_statistic == "summary" else [content.segment_statistic]
        header, row = "\t".join([header, *segment_columns]), row + "\t{value}"
    path_template, segment_template = (row + "\n", "") if content.scores_only else ("", row + "\n")
    printer = partial(TemplatePrinter, before_path=path_template, segment=segment_template)
    return _Format(
        escape_tsv_field,
        lambda label: escape_tsv_field(str(label)),
        ["score", *content.statistics],
        printer,
        header + "\n",
    )


def _create_jsonl_format(content: Content) -> _Format:
    list_keys = [_JSON_LIST_KEYS[content.segment_statistic]] if content.segment_statistic else []
    statistics = ["score", *content.statistics, *list_keys]
    fields = ", ".join(f'"{name}": {{{name}}}' for name in statistics)
    printer = partial(
        TemplatePrinter,
        before_path="{{" + fields + ("" if content.scores_only else ', "segments": ['),
        segment="[{label}, {start}, {stop}]",
        between_segments=", ",
        after_path="}}" if content.scores_only else "]}}",
        between_paths=", ",
    )
    before = b'{"id": %b, "length": %d, "paths": ['
    return _Format(
        json.dumps,
        json.dumps,
        statistics,
        printer,
        before_record=before,
        format_summary=lambda summary: dict(zip(SUMMARY_COLUMNS, summary, strict=True)),
        after_record=b"]}\n",
    )


def _create_bed_format(content: Content) -> _Format:
    # Every column of BED has a fixed meaning, so the cost is part of the name.
    statistics = ["short_cost"] if "cost" in content.statistics else []
    row = "{id}\t{start}\t{stop}\t{label}/{rank}" + ("/{short_cost}" if statistics else "")
    printer = partial(TemplatePrinter, segment=row + ("\t{value}\n" if content.segment_statistic else "\n"))
    return _Format(
        escape_bed_field,
        lambda label: escape_bed_field(str(label)),
        statistics,
        printer,
        format_probability=_format_bed_score,
        format_summary=lambda summary: "\t".join([_format_bed_score(summary[1]), *map(str, summary)]),
    )


def _format_bed_score(probability: float) -> str:
    """Return the columns of the score and the strand."""
    return f"{round(_MAX_BED_SCORE * probability)}\t."


def _create_gff3_format(content: Content) -> _Format:
    attributes = ";".join(["Name={label}", *(f"{name}={{{name}}}" for name in ["rank", *content.statistics])])
    score, extra_fields = ("{value}", ";path_score={score}") if content.segment_statistic else ("{score}", "")
    if content.segment_statistic == "summary":
        score, extra_fields = "{score}", ";{value}"
    row = "{id}\tkbest\tregion\t{first}\t{stop}\t" + f"{score}\t.\t.\t{attributes}{extra_fields}\n"
    statistics, printer = ["score", *content.statistics], partial(TemplatePrinter, segment=row)
    return _Format(
        escape_gff3_id,
        lambda label: escape_gff3_value(str(label)),
        statistics,
        printer,
        "##gff-version 3\n",
        format_summary=_format_gff3_summary,
    )


def _format_gff3_summary(summary: tuple[Any, ...]) -> str:
    """Return the attributes. GFF3's start is 1-based."""
    pairs = zip(SUMMARY_COLUMNS, summary, strict=True)
    return ";".join(f"{name}={value + name.startswith('start')}" for name, value in pairs)


def _create_text_format(content: Content) -> _Format:
    statistics = ["score", "cost", *(name for name in content.statistics if name != "cost")]
    return _Format(
        escape_control_characters,
        lambda label: escape_control_characters(str(label)),
        statistics,
        _TextPrinter,
        "",
        b"%b, length %d\n",
        format_probability="{:.2g}".format,
        format_summary=_format_text_summary,
    )


def _format_text_summary(summary: tuple[Any, ...]) -> str:
    _, overlap_probability, start_low, start_high, stop_low, stop_high = summary
    return f"{overlap_probability:.2g}; starts {start_low + 1}-{start_high + 1}, ends {stop_low}-{stop_high}"


FORMATS = {
    "tsv": _create_tsv_format,
    "jsonl": _create_jsonl_format,
    "bed": _create_bed_format,
    "gff3": _create_gff3_format,
    "text": _create_text_format,
}


class SegmentWriter:
    """Renders `Paths` as bytes without materializing their state arrays. Thread-safe.

    `labels` keeps only the segments with those labels. `differences` clips every later path to the intervals
    where it differs from the first. With both, segments that replace a selected segment of the first are kept too.
    """

    def __init__(
        self,
        format: str,
        label_names: Sequence[Hashable],
        content: Content,
        *,
        labels: Collection[Hashable] | None = None,
        differences: bool = False,
    ) -> None:
        self._format = output_format = FORMATS[format](content)
        self._printer = output_format.printer(
            [to_bytes(output_format.escape_label(label)) for label in label_names], output_format.statistics
        )
        self._content, self._differences = content, differences
        self._is_selected = None if labels is None else np.array([label in labels for label in label_names])
        self.header = to_bytes(output_format.header)
        self.supports_best_paths = content == Content() and not output_format.before_record

    def render_best_paths(self, record_ids: list[str], paths: BestPaths, encoder: LabelEncoder) -> bytes:
        """Return the text of `render_paths` for many ungapped records at once. Requires `supports_best_paths`."""
        table = _build_segment_table(paths, encoder)
        if self._is_selected is not None:
            table = table[self._is_selected[table[:, 1]]]
        names = list(map(to_bytes, map(self._format.escape_id, record_ids)))
        statistics = [paths.scores.tolist()] * len(self._format.statistics)
        return self._printer.render_paths(names, range(len(names)), statistics, table, None)

    def render_paths(
        self,
        record_id: str,
        length: int,
        paths: Paths,
        compute_statistic: SegmentStatistic,
        positions: NDArray[np.intp] | None = None,
    ) -> Iterable[bytes]:
        """Return the text of one record: rendered at once if it is small, else lazily in chunks.

        If segments have a statistic, `compute_statistic` is called once for all of them. If the record has gaps,
        `positions` maps each position of `paths` to the one to write.
        """
        output_format = self._format
        name = to_bytes(output_format.escape_id(record_id))
        statistics = [_PATH_STATISTICS[key](paths) for key in output_format.statistics if key in _PATH_STATISTICS]
        is_small = len(paths) * length <= 16 * CHUNK_ROW_COUNT
        rank_ranges = [range(len(paths))] if is_small else self._partition_ranks(paths)
        segment_values = None
        if self._content.segment_statistic:
            segment_values = self._compute_segment_values(paths, rank_ranges, compute_statistic)
        chunks = chain(
            [output_format.before_record and output_format.before_record % (name, length)],
            (self._render_chunk(name, paths, ranks, statistics, segment_values, positions) for ranks in rank_ranges),
            [output_format.after_record],
        )
        return [b"".join(chunks)] if is_small else chunks

    def _partition_ranks(self, paths: Paths) -> list[range]:
        """Split the ranks into ranges of about `CHUNK_ROW_COUNT` segments, estimated from the first path."""
        step = CHUNK_ROW_COUNT // (1 if self._content.scores_only else len(paths.segment_table(ranks=range(1)))) or 1
        return [range(len(paths))[first : first + step] for first in range(0, len(paths), step)]

    def _render_chunk(
        self,
        name: bytes,
        paths: Paths,
        ranks: range,
        statistics: list[NDArray[Any]],
        segment_values: dict[Any, Any] | None,
        positions: NDArray[np.intp] | None,
    ) -> bytes:
        table, values = self._select_segments(paths, ranks), None
        columns = [statistic[ranks.start : ranks.stop].tolist() for statistic in statistics]
        if segment_values is not None:
            values = [segment_values[segment] for segment in self._find_enclosing_segments(paths, ranks, table)]
            if len(columns) < len(self._format.statistics):  # The last is one of `_JSON_LIST_KEYS`.
                columns.append([json.dumps(values[rows]) for rows in _partition_rows_by_path(table, ranks)])
        if positions is not None:
            table[:, 2], table[:, 3] = positions[table[:, 2]], positions[table[:, 3] - 1] + 1
        return self._printer.render_paths(name, ranks, columns, table, values)

    def _select_segments(self, paths: Paths, ranks: range) -> SegmentTable:
        if self._content.scores_only:
            return np.empty((0, 4), np.int64)
        table = paths.segment_table(None, self._differences, ranks)
        if self._is_selected is None:
            return table
        keep_mask = self._is_selected[table[:, 1]]
        if self._differences:  # Otherwise a path that only shortens a selected segment has no row.
            best = paths.segment_table(ranks=range(1))
            starts, stops = best[self._is_selected[best[:, 1]], 2:].T
            keep_mask |= np.searchsorted(starts, table[:, 3]) > np.searchsorted(stops, table[:, 2], "right")
        return table[keep_mask]

    def _find_enclosing_segments(self, paths: Paths, ranks: range, table: SegmentTable) -> Iterator[tuple[int, ...]]:
        """Return (label, start, stop) of the unclipped segment that contains each row."""
        if self._differences:
            full_table = paths.segment_table(ranks=ranks)
            length = full_table[-1, 3]
            starts, row_starts = (rows[:, 0] * length + rows[:, 2] for rows in (full_table, table))
            table = full_table[np.searchsorted(starts, row_starts, "right") - 1]
        return zip(*table[:, 1:].T.tolist(), strict=True)

    def _compute_segment_values(
        self, paths: Paths, rank_ranges: list[range], compute_statistic: SegmentStatistic
    ) -> dict[Any, Any]:
        """Return the formatted statistic of every segment to be written."""
        tables = ((ranks, self._select_segments(paths, ranks)) for ranks in rank_ranges)
        segments = list({row for ranks, table in tables for row in self._find_enclosing_segments(paths, ranks, table)})
        values = compute_statistic(np.array(segments, np.int64).reshape(-1, 3))
        is_summary = self._content.segment_statistic == "summary"
        format_value: Callable[[Any], Any] = (
            self._format.format_summary if is_summary else self._format.format_probability
        )
        return dict(zip(segments, map(format_value, values.tolist()), strict=True))


class _TextPrinter:
    """Writes a paragraph per path, with rounded values and 1-based positions. Has `TemplatePrinter`'s interface."""

    def __init__(self, labels: list[bytes], statistics: Sequence[str]) -> None:
        self._labels = [label.decode() for label in labels]
        self._templates = [
            name.replace("_", " ") + (" {:.2f}," if name == "log_probability" else " {:.3g},")
            for name in statistics[2:]
        ]

    def render_paths(
        self, record_id: Any, ranks: range, statistics: list[list[Any]], rows: SegmentTable, values: list[Any] | None
    ) -> bytes:
        words = [
            f"{self._labels[label]} {start + 1}" + (f"-{stop}" if stop > start + 1 else "")
            for _, label, start, stop in rows.tolist()
        ]
        if values is not None:
            words = [f"{word} ({value})" for word, value in zip(words, values, strict=True)]
        lines = []
        for rank, path_rows, score, cost, *others in zip(
            ranks, _partition_rows_by_path(rows, ranks), *statistics, strict=True
        ):
            prefix = f"{rank + 1:>4}  " + (f"cost {cost:.2f}" if rank else f"score {score:.2f}").ljust(14)
            extra_fields = [template.format(value) for template, value in zip(self._templates, others, strict=True)]
            lines.append(prefix)
            for word in extra_fields + words[path_rows]:
                if len(lines[-1]) > len(prefix) and len(lines[-1]) + 2 + len(word) > _TEXT_WIDTH:
                    lines.append(" " * len(prefix))
                lines[-1] += f"  {word}"
        return "".join(line.rstrip(", ") + "\n" for line in lines).encode()


def _build_segment_table(paths: BestPaths, encoder: LabelEncoder) -> SegmentTable:
    """Return rows of (index of the path, label, start, stop)."""
    labels = encoder.state_labels.take(paths.states)
    is_boundary = np.zeros(len(labels) + 1, bool)
    is_boundary[1:-1] = labels[1:] != labels[:-1]
    if encoder.segment_starts is not None:
        is_boundary[:-1] |= encoder.segment_starts.view(bool)[paths.states]
    is_boundary[paths.offsets] = True
    boundaries = np.flatnonzero(is_boundary)
    starts, stops = boundaries[:-1], boundaries[1:]
    indices = np.searchsorted(paths.offsets, starts, "right") - 1
    return np.column_stack([indices, labels[starts], starts - paths.offsets[indices], stops - paths.offsets[indices]])


def _partition_rows_by_path(table: SegmentTable, ranks: range) -> list[slice]:
    bounds = np.searchsorted(table[:, 0], range(ranks.start, ranks.stop + 1)).tolist()
    return [slice(*pair) for pair in pairwise(bounds)]
