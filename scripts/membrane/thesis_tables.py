"""The thesis's tables, under its own numbers, as Markdown."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from thesis_measurements import (
    DECODERS,
    DUAL_KS,
    GROUP_KS,
    KS,
    MEASURES,
    METHODS,
    TRIALS,
    WEIGHTS,
    Correctness,
    Result,
    TopPaths,
)

import kbest
from kbest.topology import group_paths

DataSets = dict[str, list[Result]]

_CLASSES = {"class 1 (one helix count)": True, "class 2 (several helix counts)": False}


def iter_tables(sets: DataSets, duals: dict[str, dict[int, kbest.Paths]]) -> Iterator[str]:
    for name, results in sets.items():
        yield _format_accuracy(name, results)
    for name, results in sets.items():
        yield _format_masses(name, results)
    for name, results in sets.items():
        yield _format_recoverable(name, results)
    for number, (name, results) in zip(("5.5", "5.6"), sets.items(), strict=True):
        yield _format_sampling(number, name, results)
    yield _format_sampling_by_mass(sets["II"])
    for name, results in sets.items():
        yield _format_mass_by_correctness(name, results)
    for number, (name, results) in zip(("6.1", "6.2"), sets.items(), strict=True):
        yield _format_classes(number, name, results)
    yield _format_smoothing(sets["II"])
    yield _format_dual_groups(duals)
    yield _format_dual_masses(duals)
    for name, results in sets.items():
        yield _format_overall_consensus(name, results)
    for (name, results), (title, agree) in itertools.product(sets.items(), _CLASSES.items()):
        yield _format_consensus_by_class(f"data set {name}, {title}", results, agree)


def _format_table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", *lines, ""])


def _count_correct(correctness: Iterable[Correctness]) -> list[int]:
    return sum(correctness, np.zeros(len(MEASURES), int)).tolist()


def _format_fraction(outcomes: Sequence[bool]) -> str:
    return f"{sum(outcomes)} ({sum(outcomes) / len(outcomes):.0%})" if outcomes else "0"


def _select_class(results: list[Result], k: int, agree: bool) -> list[TopPaths]:
    return [result.top[k] for result in results if result.top[k].one_helix_count == agree]


def _format_accuracy(name: str, results: list[Result]) -> str:
    rows = [[f"k best paths, k = {k}", *_count_correct(r.top[k].any_correct for r in results)] for k in KS]
    rows += [[decoder, *_count_correct(r.decoders[decoder] for r in results)] for decoder in DECODERS]
    return _format_table(f"Table 5.1, data set {name}: proteins right, of {len(results)}", ["", *MEASURES], rows)


def _format_masses(name: str, results: list[Result]) -> str:
    rows = [
        [title, *(f"{np.mean([getattr(r.top[k], field) for r in results]):.3f}" for k in KS)]
        for title, field in (("paths", "mass"), ("their labellings", "labelling_mass"))
    ]
    return _format_table(f"Table 5.2, data set {name}: mean probability of the k best paths", ["k", *KS], rows)


def _format_recoverable(name: str, results: list[Result]) -> str:
    rows = []
    for k in GROUP_KS:
        counts = [result.top[k].recoverable for result in results]
        rows.append([k, _format_fraction([count == k for count in counts]), f"{np.median(counts):.0f}", max(counts)])
    title = f"Figure 5.3 in numbers, data set {name}: paths recovered when k are sought"
    return _format_table(title, ["k", "exactly k", "median", "most"], rows)


def _format_sampling(number: str, name: str, results: list[Result]) -> str:
    rows = [
        [trial, k, *_count_correct(result.samples[trial, k] for result in results)]
        for trial, k in itertools.product(TRIALS, KS)
    ]
    title = f"Table {number}, data set {name}: proteins with a right path among k samples, of {len(results)}"
    return _format_table(title, ["trial", "k", *MEASURES], rows)


def _format_sampling_by_mass(results: list[Result]) -> str:
    is_correct = np.array([result.samples[2, 100][-1] for result in results])
    rows = []
    for k in KS:
        order = np.argsort([-result.top[k].mass for result in results], kind="stable")
        rows.append([k, *(third.sum() for third in np.array_split(is_correct[order], 3))])
    title = "Table 5.7, data set II: proteins right by 100 samples (trial 2), by the mass of the k best paths"
    return _format_table(title, ["k", "top third", "middle third", "bottom third"], rows)


def _format_mass_by_correctness(name: str, results: list[Result]) -> str:
    rows = []
    for measure, k in itertools.product(("Phobius", "BBM-5"), KS):
        masses = np.array([result.top[k].mass for result in results])
        is_correct = np.array([result.top[k].any_correct[MEASURES.index(measure)] for result in results])
        if is_correct.any() and not is_correct.all():
            medians = [f"{np.median(masses[selection]):.2g}" for selection in (is_correct, ~is_correct)]
            rows.append([measure, k, *medians, f"{np.mean(masses[is_correct, None] > masses[~is_correct]):.2f}"])
    title = f"Figures 6.1 to 6.4 in numbers, data set {name}: the mass of the k best paths"
    return _format_table(title, ["measure", "k", "median if right", "median if wrong", "P(right has more)"], rows)


def _format_classes(number: str, name: str, results: list[Result]) -> str:
    rows = []
    for title, agree in _CLASSES.items():
        members = [_select_class(results, k, agree) for k in GROUP_KS]
        rows.append([f"{title}: proteins", *map(len, members)])
        for criterion, field in (("helix count", "has_helix_count"), ("topology", "has_topology")):
            for group in ("heaviest",) if agree else ("largest", "heaviest"):
                fractions = (
                    _format_fraction([getattr(getattr(top, group), field) for top in tops]) for tops in members
                )
                rows.append([f"right {criterion} in the {group} group", *fractions])
    return _format_table(f"Table {number}, data set {name}: agreement on the helix count", ["k", *GROUP_KS], rows)


def _format_smoothing(results: list[Result]) -> str:
    rows = [
        [
            method,
            weights or "none",
            *(sum(r.top[k].smoothed[method, weights] for r in results) for k in GROUP_KS),
        ]
        for method, weights in itertools.product(("position", "majority", "average"), WEIGHTS)
    ]
    header = ["method", "weights", *(f"k = {k}" for k in GROUP_KS)]
    return _format_table("Table 6.3, data set II: places that needed smoothing", header, rows)


def _format_dual_groups(duals: dict[str, dict[int, kbest.Paths]]) -> str:
    rows = []
    for k, (name, paths) in itertools.product(GROUP_KS, duals.items()):
        top = paths[k]
        groups = sorted(group_paths(top), key=lambda group: -group.size)
        cells = [
            f"{g.helix_count} helices, {g.first_side}: {g.size / len(top):.2f}, {g.mass / top.mass:.2f}"
            for g in groups[:2]
        ]
        rows.append([k, name, len(groups), *cells, "none"][:5])
    title = "Table 6.6: the two largest groups of the dual-topology proteins (share of paths, of their mass)"
    return _format_table(title, ["k", "protein", "groups", "largest", "second"], rows)


def _format_dual_masses(duals: dict[str, dict[int, kbest.Paths]]) -> str:
    rows = []
    for title, field in (("paths", "mass"), ("labellings", "labelling_mass")):
        masses = {name: [getattr(paths[k], field) for k in DUAL_KS] for name, paths in duals.items()}
        masses["mean"] = np.mean(list(masses.values()), axis=0)
        rows += [[title, name, *(f"{mass:.2g}" for mass in row)] for name, row in masses.items()]
    title = "Table 6.7: probability of the k best paths of the dual-topology proteins"
    return _format_table(title, ["", "protein", *(f"k = {k}" for k in DUAL_KS)], rows)


def _format_overall_consensus(name: str, results: list[Result]) -> str:
    rows = [["Viterbi", "", 1, *_count_correct(result.top[1].any_correct for result in results)]]
    rows += [[decoder, "", "", *_count_correct(r.decoders[decoder] for r in results)] for decoder in DECODERS]
    rows += [
        [method, weights or "none", k, *_count_correct(r.top[k].consensus[method, weights] for r in results)]
        for k, method, weights in itertools.product(GROUP_KS, METHODS, WEIGHTS)
    ]
    title = f"Appendix in sum, data set {name}: consensus against other decoders, of {len(results)}"
    return _format_table(title, ["method", "weights", "k", *MEASURES], rows)


def _format_consensus_by_class(title: str, results: list[Result], agree: bool) -> str:
    rows = []
    for k, method, weights in itertools.product(GROUP_KS, METHODS, WEIGHTS):
        tops = _select_class(results, k, agree)
        possible = sum(top.heaviest.has_topology for top in tops)
        rows.append(
            [method, weights or "none", k, possible, *_count_correct(t.consensus[method, weights] for t in tops)]
        )
    header = ["method", "weights", "k", "of possible", *MEASURES]
    return _format_table(f"Appendix, {title}: right consensus of the heaviest group", header, rows)
