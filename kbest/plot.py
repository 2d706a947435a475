"""Draws labellings as stacked tracks under the posterior curves. Requires matplotlib."""

import os
import pathlib
import re
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbest.io.output import open_output
lazy from kbest._engine.trellis.trellis import Trellis
lazy from kbest.inference.paths import Path, Paths
lazy from kbest.models.chain import Chain
lazy from kbest.models.hmm import HMM

try:
    from matplotlib import colormaps, rc_context
    from matplotlib.axes import Axes
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import to_rgb
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("plots require matplotlib: pip install matplotlib") from error

__all__ = ["Track", "plot_labellings", "plot_paths"]

type Segment = tuple[Any, int, int]

MAX_TRACKS = 100
MAX_CURVE_POINTS = 4000
MAX_CURVES = 20
MAX_INTERVAL_SEGMENTS = 200  # With more segments in view, the intervals of their boundaries are too narrow to see.
_MIN_UNDERLINE_FRACTION = 0.004  # An interval below this fraction of the width is invisible, so it gets a marker.
_FADED_INTENSITY = 0.3
_INTERVAL_ROW_COUNT = 6

# The labels of membrane topology, so that each has one colour in every plot.
LABEL_COLOURS = {
    "n": "#F0E442", "h": "#E69F00", "c": "#CC79A7", "S": "#A67C00",
    "M": "#555555", "B": "#D55E00", "i": "#009E73", "o": "#56B4E9", "p": "#0072B2",
}  # fmt: skip

_DEFAULT_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#999999", "#000000")
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class Track(NamedTuple):
    """One labelling to draw.

    Attributes
    ----------
    name : str
        The caption.
    segments : iterable of (label, start, stop)
        The half-open segments.
    underlined : iterable of (start, stop), default ()
        Intervals to underline. If there are any, the track is faded outside them.
    """

    name: str
    segments: Iterable[Segment]
    underlined: Iterable[tuple[int, int]] = ()


def plot_paths(
    model: HMM | Chain,
    x: ArrayLike,
    paths: Paths,
    *,
    title: str = "",
    region: range | None = None,
    positions: ArrayLike | None = None,
) -> Figure:
    """Draw the first `MAX_TRACKS` paths under the posteriors, each with its cost and where it differs from the best.

    A panel at the top has the best path's boundaries with their 90% intervals, from `summarize_segments`, if at most
    `MAX_INTERVAL_SEGMENTS` segments are in view. An HMM's numeric input is drawn in that panel too.

    Parameters
    ----------
    model : HMM or Chain
        The model that produced `paths`.
    x : str or array_like
        The input that was decoded.
    paths : Paths
        The paths, best first.
    title : str, default ""
        The title of the figure.
    region : range, optional
        The positions to draw. Only the best path and those that differ from it there are drawn.
    positions : array_like of int, shape (n,), optional
        The ascending position at which to draw each item of `x`, such as its alignment column. `region` then refers to
        these positions. The default is 0 to n - 1.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ValueError
        If `region` starts outside the input, or `positions` is not ascending or has the wrong length.
    """
    posteriors = model.posteriors(x, by="label")
    columns = range(len(posteriors)) if positions is None else np.asarray(positions)
    if positions is not None and (np.shape(columns) != (len(posteriors),) or (np.diff(columns, prepend=-1) <= 0).any()):
        raise ValueError(f"positions must be {len(posteriors):,} ascending non-negative integers, one per item of x")
    length = int(columns[-1]) + 1 if len(columns) else 0
    start, stop = (0, length) if region is None else (region.start, min(region.stop, length))
    if not 0 <= start < stop:
        raise ValueError(f"region must start within the input's {length:,} positions, got {region}")
    first, last = bisect_left(columns, start), bisect_left(columns, stop)

    def map_interval(low: int, high: int) -> tuple[int, int]:
        return int(columns[low]), int(columns[high - 1]) + 1

    def get_segments(path: Path) -> list[Segment]:
        return [(label, *map_interval(low, high)) for label, low, high in path.segments_between(first, last)]

    def select_visible_rows(rows: NDArray[np.float64], fill_value: float) -> NDArray[np.float64]:
        if positions is None:
            return rows[first:last]
        visible = np.full((stop - start, rows.shape[1]), fill_value)
        visible[np.subtract(columns[first:last], start)] = rows[first:last]
        return visible

    best = paths[0]
    tracks = [Track(f"1:  score {best.score:,.2f}", get_segments(best))]
    for rank, path in enumerate(paths[1:], 2):
        if len(tracks) == MAX_TRACKS:
            break
        intervals = [map_interval(*interval) for interval in path.differences]
        visible_intervals = [
            (max(low, start), min(high, stop)) for low, high in intervals if low < stop and high > start
        ]
        if visible_intervals or region is None:
            name = f"{rank}:  cost {best.score - path.score:.3g}{_format_intervals(intervals)}"
            tracks.append(Track(name, get_segments(path), visible_intervals))
    if len(tracks) < len(paths):
        title = f"{_format_caption(title, 45)} ({len(tracks)} of {len(paths):,} paths)"
    observations = _read_observations(model, x)
    return plot_labellings(
        select_visible_rows(posteriors, 0.0),
        model.label_names,
        tracks,
        title=title,
        offset=start,
        summary=_summarize_best_path(model, x, paths, range(first, last), columns),
        observations=None if observations is None else select_visible_rows(observations, np.nan),
    )


def plot_labellings(
    posteriors: NDArray[np.float64],
    label_names: Sequence[Hashable],
    tracks: Sequence[Track],
    *,
    title: str = "",
    colours: Mapping[Any, str] | None = None,
    legend: Mapping[Any, str] | None = None,
    offset: int = 0,
    summary: Mapping[str, NDArray[Any]] | None = None,
    observations: NDArray[np.float64] | None = None,
) -> Figure:
    """Draw posterior curves, and labellings as tracks under them.

    Parameters
    ----------
    posteriors : ndarray of shape (n, len(label_names))
        The probability of each label at each position.
    label_names : sequence
        The label of each column.
    tracks : sequence of Track
        The labellings, from top to bottom.
    title : str, default ""
        The title of the figure.
    colours, legend : mapping, optional
        A colour, and a legend text, for any label.
    offset : int, default 0
        The position of the first row of `posteriors`.
    summary : mapping, optional
        The result of `Path.summarize_segments`, to draw in a panel at the top.
    observations : ndarray of shape (n, columns), optional
        Data to draw in that panel.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    ValueError
        If `posteriors` has the wrong shape.
    """
    if posteriors.ndim != 2 or posteriors.shape[1] != len(label_names):
        raise ValueError(f"posteriors must have shape (n, {len(label_names)}), not {posteriors.shape}")
    palette = {**_create_palette(label_names), **(colours or {})}
    top_height = (0 if summary is None else 0.8) + (0 if observations is None else 1.8)
    heights = [*([top_height] if top_height else []), 2.4, 0.1 + 0.26 * len(tracks)]
    figure = Figure(figsize=(10, sum(heights) + 1), layout="constrained")
    *_, curve_axes, track_axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    if observations is not None:
        _draw_observations(figure.axes[0], observations, offset)
    if summary is not None:
        _draw_summary(figure.axes[0], summary, palette, 0.8 / top_height)

    drawn_columns = _draw_curves(curve_axes, posteriors, offset, [palette[label] for label in label_names])
    _draw_tracks(track_axes, tracks, palette, _MIN_UNDERLINE_FRACTION * len(posteriors))
    figure.axes[0].set_title(_format_caption(title, 80), parse_math=False, fontsize="medium")
    labels = [label_names[column] for column in drawn_columns]
    legend_artist = figure.legend(
        [Patch(color=palette[label]) for label in labels],
        ["-"] * len(labels),  # Named afterwards, since a legend may drop a name that starts with "_".
        loc="outside right upper",
        frameon=False,
        ncols=1 if len(labels) <= 12 else 2,
    )
    for text, label in zip(legend_artist.get_texts(), labels, strict=True):
        text.set(text=_format_caption((legend or {}).get(label, str(label)), 24), parse_math=False)
    return figure


class PlotDirectory:
    """Saves one PNG or SVG for each ID, under a unique file name that is valid on every platform."""

    def __init__(self, directory: str | os.PathLike[str], format: str = "png") -> None:
        self.directory, self.format = pathlib.Path(directory), format
        self.directory.mkdir(parents=True, exist_ok=True)
        self._name_counts: Counter[str] = Counter()

    def allocate_path(self, record_id: str) -> pathlib.Path:
        """Return a path for `record_id` that no earlier call has returned."""
        stem = re.sub(r"[^A-Za-z0-9._-]|^[.-]", "_", record_id[:120])
        if not stem or _WINDOWS_DEVICE_PATTERN.match(stem):
            stem = f"_{stem}"
        self._name_counts[stem.lower()] += 1  # Some file systems ignore case.
        name_count = self._name_counts[stem.lower()]
        return self.directory / (f"{stem}.{self.format}" if name_count == 1 else f"{stem}+{name_count}.{self.format}")

    def save(self, record_id: str, figure: Figure) -> pathlib.Path:
        """Write `figure`, and return its path."""
        path = self.allocate_path(record_id)
        with open_output(path) as stream, warnings.catch_warnings(), rc_context({"svg.fonttype": "none"}):
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure.savefig(stream, format=self.format, dpi=120)
        return path


def _summarize_best_path(
    model: HMM | Chain, x: ArrayLike, paths: Paths, visible: range, columns: range | NDArray[Any]
) -> dict[str, NDArray[Any]] | None:
    """Summarize the segments that overlap `visible`, with their positions mapped to `columns`."""
    table = paths.segment_table(ranks=range(1))[:, 1:]
    table = table[(table[:, 1] < visible.stop) & (table[:, 2] > visible.start)]
    if not 0 < len(table) <= MAX_INTERVAL_SEGMENTS:
        return None
    summary = model.decode(x).summarize_segments(table)  # `paths` may have dropped its input.
    for key in summary:
        if key.startswith(("start", "stop")):
            shift = int(key.startswith("stop"))
            summary[key] = np.array([columns[position - shift] + shift for position in summary[key]])
    return summary


def _read_observations(model: HMM | Chain, x: ArrayLike) -> NDArray[np.float64] | None:
    """Return the numeric columns that an HMM emits, with NaN where a value is missing, or None if there are none."""
    if not isinstance(model, HMM) or isinstance(x, Trellis):
        return None
    schema = model.emission_model.schema
    excluded = {*schema.alphabets, *schema.covariate_indices}
    columns = [index for index in schema.emission_indices or range(schema.column_count) if index not in excluded]
    return np.ma.filled(schema.select_columns(x, columns[:MAX_CURVES]).astype(float), np.nan) if columns else None


def _draw_observations(axes: Axes, observations: NDArray[np.float64], offset: int) -> None:
    axes.set_prop_cycle(color=["black", "dimgrey", "navy", "darkred"])
    axes.plot(np.arange(len(observations)) + offset + 0.5, observations, linewidth=0.8)
    axes.set_ylabel("observation")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_summary(axes: Axes, summary: Mapping[str, NDArray[Any]], palette: Mapping[Any, Any], height: float) -> None:
    """Shade each segment, and draw its boundaries with error bars in the top `height` fraction of `axes`."""
    bottom, top = axes.get_ylim()
    if height < 1:
        axes.set_ylim(bottom, bottom + (top - bottom) / (1 - height))
    else:
        axes.set_yticks([])
    axes.set_ylabel("observation,\n90% intervals" if height < 1 else "90%\nintervals")
    axes.spines[["top", "right"]].set_visible(False)
    transform, colours = axes.get_xaxis_transform(), [palette[label] for label in summary["label"].tolist()]
    spans = np.column_stack([summary["start"], summary["stop"] - summary["start"]])
    axes.broken_barh(spans.tolist(), (0, 1), facecolors=colours, alpha=0.15, transform=transform)
    for end, (key, marker) in enumerate([("start", ">"), ("stop", "<")]):
        # The intervals of neighbouring boundaries overlap, so consecutive ones are on different rows.
        rows = 1 - height * ((2 * np.arange(len(colours)) + end) % _INTERVAL_ROW_COUNT + 0.6) / _INTERVAL_ROW_COUNT
        lows, highs = summary[f"{key}_low"], summary[f"{key}_high"]
        axes.hlines(rows, lows, highs, colors=colours, linewidth=2, transform=transform)
        axes.scatter(summary[key], rows, s=28, c=colours, marker=marker, transform=transform)


def _draw_curves(axes: Axes, posteriors: NDArray[np.float64], offset: int, colours: Sequence[Any]) -> list[int]:
    """Draw the most probable labels' curves, averaged in bins on a long input, and return their columns."""
    length = len(posteriors)
    edges = np.linspace(0, length, min(length, MAX_CURVE_POINTS) + 1).astype(np.int64)
    means = np.add.reduceat(posteriors, edges[:-1]) / np.diff(edges)[:, None]
    columns = np.argsort(-means.sum(axis=0), kind="stable")[:MAX_CURVES].tolist()
    for column in columns:  # Rare labels are drawn last, so that the background's curve does not hide them.
        axes.stairs(means[:, column], edges + offset, color=colours[column], fill=True, alpha=0.12, linewidth=0)
        axes.stairs(means[:, column], edges + offset, color=colours[column], baseline=None, linewidth=1.3)
    axes.set(xlim=(offset, offset + length), ylim=(0, 1.03), ylabel="posterior probability")
    axes.spines[["top", "right"]].set_visible(False)
    return sorted(columns)


def _draw_tracks(axes: Axes, tracks: Sequence[Track], palette: Mapping[Any, Any], min_underline_length: float) -> None:
    boxes, colours, underlines, markers = [], [], [], []
    for row, track in enumerate(tracks):
        segments, intervals = sorted(track.segments, key=lambda segment: segment[1]), list(track.underlined)
        for layer, intensity in [
            (segments, _FADED_INTENSITY if intervals else 1),
            (_clip_segments(segments, intervals), 1),
        ]:
            # Short segments are drawn last, so that their outlines keep them visible on a long input.
            for label, start, stop in sorted(layer, key=lambda segment: segment[1] - segment[2]):
                boxes.append([(start, row - 0.3), (stop, row - 0.3), (stop, row + 0.3), (start, row + 0.3)])
                colours.append(_lighten_colour(palette[label], intensity))
        underlines += [(row + 0.42, start, stop) for start, stop in intervals if stop - start >= min_underline_length]
        markers += [
            ((start + stop) / 2, row + 0.42) for start, stop in intervals if stop - start < min_underline_length
        ]
    axes.add_collection(PolyCollection(boxes, facecolors=colours, edgecolors="face", linewidths=0.5))
    if underlines:
        rows, starts, stops = zip(*underlines, strict=True)
        axes.hlines(rows, starts, stops, color="black", linewidth=1.5, snap=False)
    if markers:
        axes.plot(*zip(*markers, strict=True), "^", color="black", markersize=5, clip_on=False, scalex=False)
    axes.set_yticks(range(len(tracks)), [_format_caption(track.name, 48) for track in tracks], parse_math=False)
    axes.set(ylim=(len(tracks) - 0.4, -0.5), xlabel="position")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(axis="y", length=0, labelsize="small")
    axes.spines[["top", "right", "left"]].set_visible(False)


def _clip_segments(segments: list[Segment], intervals: list[tuple[int, int]]) -> list[Segment]:
    """Return the intersections of `segments` with `intervals`."""
    starts, stops = ([segment[end] for segment in segments] for end in (1, 2))
    return [
        (label, max(start, low), min(stop, high))
        for low, high in intervals
        for label, start, stop in segments[bisect_right(stops, low) : bisect_left(starts, high)]
    ]


def _lighten_colour(colour: Any, intensity: float) -> tuple[float, ...]:
    return tuple(1 - intensity * (1 - channel) for channel in to_rgb(colour))


def _format_intervals(intervals: list[tuple[int, int]]) -> str:
    """Describe `intervals` for a caption, with 1-based positions."""
    if len(intervals) != 1:
        return f" in {len(intervals):,} intervals"
    ((start, stop),) = intervals
    return f" at {stop:,}" if stop - start == 1 else f" at {start + 1:,}\N{EN DASH}{stop:,}"


def _create_palette(labels: Sequence[Hashable]) -> Mapping[Any, Any]:
    """Use Okabe and Ito's colour-blind-safe palette if it has enough colours."""
    if set(labels) <= set(LABEL_COLOURS):
        return LABEL_COLOURS
    if len(labels) <= len(_DEFAULT_COLOURS):
        return dict(zip(labels, _DEFAULT_COLOURS, strict=False))
    return {label: colormaps["tab20"](index % 20) for index, label in enumerate(labels)}


def _format_caption(text: str, width: int) -> str:
    text = "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)
    return text if len(text) <= width else text[: width - 1] + "\N{HORIZONTAL ELLIPSIS}"
