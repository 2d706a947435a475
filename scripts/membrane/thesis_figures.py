"""The thesis's figures 5.3 to 5.5 and 6.1 to 6.4: all of them cumulative distributions."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from thesis_measurements import GROUP_KS, KS, MEASURES, Result

_FIELDS = {"mass": "paths", "labelling_mass": "labellings"}


def iter_figures(sets: dict[str, list[Result]]) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with its number in the thesis."""
    yield "5.3", _plot_recoverable(sets)
    for number, name in (("5.4", "I"), ("5.5", "II")):
        yield number, _plot_masses(name, sets[name])
    for number, measure, name in (
        ("6.1", "Phobius", "I"),
        ("6.2", "Phobius", "II"),
        ("6.3", "BBM-5", "I"),
        ("6.4", "BBM-5", "II"),
    ):
        yield number, _plot_masses_by_correctness(name, sets[name], measure)


def _create_panels(title: str, rows: int, x_label: str) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(10, 0.8 + 3 * rows), layout="constrained")
    figure.suptitle(title)
    figure.supxlabel(x_label, size="medium")
    figure.supylabel("share of proteins at or below", size="medium")
    panels = list(np.ravel(figure.subplots(rows, 2, sharey=True)))
    for axes in panels:
        axes.set(xscale="log", ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _plot_recoverable(sets: dict[str, list[Result]]) -> Figure:
    figure, panels = _create_panels("Best paths recovered when k are sought", 1, "paths recovered")
    for axes, (name, results) in zip(panels, sets.items(), strict=True):
        for k in GROUP_KS:
            axes.ecdf([result.top[k].recoverable for result in results], label=f"k = {k}")
        axes.set_title(f"data set {name}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _plot_masses(name: str, results: list[Result]) -> Figure:
    figure, panels = _create_panels(f"Probability of the k best paths, data set {name}", 1, "total probability")
    for axes, (field, title) in zip(panels, _FIELDS.items(), strict=True):
        for k in KS:
            axes.ecdf([getattr(result.top[k], field) for result in results], label=f"k = {k}")
        axes.set_title(title)
        axes.set_xlim(right=1)
        axes.legend(loc="upper left", frameon=False)
    return figure


def _plot_masses_by_correctness(name: str, results: list[Result], measure: str) -> Figure:
    title = f"Probability of the k best paths, by whether one is right ({measure}), data set {name}"
    figure, panels = _create_panels(title, 2, "total probability")
    for axes, k in zip(panels, KS, strict=True):
        is_correct = np.array([result.top[k].any_correct[MEASURES.index(measure)] for result in results])
        for (field, field_title), style in zip(_FIELDS.items(), ("-", ":"), strict=True):
            masses = np.array([getattr(result.top[k], field) for result in results])
            for outcome, selection, colour in (("right", is_correct, "#0072B2"), ("wrong", ~is_correct, "#D55E00")):
                if selection.any():
                    axes.ecdf(masses[selection], color=colour, linestyle=style, label=f"{field_title}, {outcome}")
        axes.set_title(f"k = {k}: {is_correct.sum()} right, {(~is_correct).sum()} wrong")
        axes.set_xlim(right=1)
        axes.legend(loc="upper left", frameon=False)
    return figure
