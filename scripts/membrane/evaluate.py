"""Print the cross-validated metrics of docs/topology.md, from the models that train.py wrote.

python scripts/membrane/evaluate.py DATA CACHE [--models tmbed network esm hmm]
"""

import argparse
import gzip
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from homology import assign_anchor_folds
from proteins import FOLDS, Protein, read_folds, read_olfactory, read_sequences, read_uniprot
from train import RUNS, load_networks

import kbest
from kbest.topology import HelixLayout, Network, Prediction, Topology, bbm_correct, phobius_correct, predict
from kbest.topology.formats import format_topology

Models = dict[int | None, kbest.HMM | Network]
Pairs = list[tuple[Protein, Topology]]

MIN_POLYTOPIC_HELICES = 6


def read_tmbed_predictions(data_dir: Path, proteins: list[Protein]) -> Pairs:
    """Read TMbed's published predictions. Adjacent helices of opposite direction stay separate."""
    with gzip.open(data_dir / "topology" / "tmbed-predictions.tsv.gz", "rt") as lines:
        published = dict(line.split() for line in lines)
    translation = str.maketrans("HhbS", "MMBn")
    return [
        (p, Topology.from_labelling(re.sub("Hh|hH", "M?", published[p.id]).translate(translation), 1)) for p in proteins
    ]


def predict_held_out(models: Models, proteins: list[Protein]) -> Pairs:
    return [
        (p, predict(p.sequence, alternatives=4 * (p.category == "helical"), model=models[p.fold])) for p in proteins
    ]


def print_helical_metrics(pairs: Pairs) -> None:
    pairs = [(protein, predicted) for protein, predicted in pairs if protein.category == "helical"]
    is_correct = np.array([phobius_correct(predicted, protein.truth) for protein, predicted in pairs])
    _print_rate(
        f"helical right (by fold: {np.bincount([p.fold for p, _ in pairs], is_correct).astype(int).tolist()})",
        is_correct,
    )
    _print_rate(
        "by the side at the first helix",
        [phobius_correct(_orient_by_first_helix(g, g.helices), p.truth) for p, g in pairs],
    )
    _print_rate(
        "ignoring unresolved helices",
        [phobius_correct(_drop_unresolved_helices(predicted, p.truth), p.truth) for p, predicted in pairs],
    )
    _print_rate("by BBM-5", [bbm_correct(predicted, protein.truth, 5) for protein, predicted in pairs])
    _print_rate("single-pass anchors", is_correct[[protein.is_anchored for protein, _ in pairs]])
    _print_rate(
        "many helices",
        is_correct[[len(re.findall("M+", protein.truth)) >= MIN_POLYTOPIC_HELICES for protein, _ in pairs]],
    )
    if isinstance(pairs[0][1], Prediction):
        any_correct = [
            any(phobius_correct(t, p.truth) for t in (predicted, *predicted.alternatives)) for p, predicted in pairs
        ]
        _print_rate("right, or an alternative is", any_correct)
        probabilities = np.array([predicted.probability for _, predicted in pairs])
        for quartile in np.array_split(np.argsort(probabilities), 4):
            print(f"  stated {probabilities[quartile].mean():.3f}, right {is_correct[quartile].mean():.3f}")


def print_other_metrics(pairs: Pairs) -> None:
    barrels = [(protein, predicted) for protein, predicted in pairs if protein.category == "barrel"]
    _print_rate("barrels found", [bool(predicted.strands) for _, predicted in barrels])
    _print_rate("with the right strand count", [len(g.strands) == len(re.findall("B+", p.truth)) for p, g in barrels])
    _print_rate(
        "others called a barrel",
        [bool(predicted.strands) for protein, predicted in pairs if protein.category != "barrel"],
    )
    for category in ("globular", "secreted"):
        _print_rate(
            f"{category} given a helix",
            [bool(predicted.helices) for protein, predicted in pairs if protein.category == category],
        )
    _print_rate(
        "globular given a signal peptide",
        [predicted.signal_peptide for p, predicted in pairs if p.category == "globular"],
    )
    signals = [(protein, predicted) for protein, predicted in pairs if "S" in protein.truth]
    bacterial = [
        (protein, predicted) for protein, predicted in signals if re.search(r"\|(NEGA|POSI)TIVE\|", protein.id)
    ]
    for name, selected in ("signal peptides", signals), ("bacterial signal peptides", bacterial):
        _print_rate(f"{name} found", [predicted.signal_peptide for _, predicted in selected])
        _print_rate(
            f"{name} cleaved exactly",
            [predicted.cleavage == protein.truth.count("S") for protein, predicted in selected],
        )


def print_olfactory_metrics(models: Models, receptors: list[str]) -> None:
    """Assign the receptors round-robin to the fold models, which were trained without any of them."""
    for name, selected in ("the folds' models", [models[fold] for fold in FOLDS]), ("the final model", [models[None]]):
        keys = [predict(x, alternatives=0, model=selected[i % len(selected)]).key for i, x in enumerate(receptors)]
        _print_rate(f"olfactory receptors right, by {name}", [key == (False, "o", 7) for key in keys])


def print_anchor_metrics(models: Models, data_dir: Path, cache_dir: Path) -> None:
    folds = assign_anchor_folds(data_dir, cache_dir)
    anchored = [protein for protein in read_uniprot(data_dir) if protein.is_anchored]
    predictions = [predict(protein.sequence, alternatives=0, model=models[folds[protein.id]]) for protein in anchored]
    _print_rate("human anchors called secreted", [predicted.key == (True, "o", 0) for predicted in predictions])


def print_dual_predictions(models: Models, data_dir: Path) -> None:
    for name, sequence in read_sequences(data_dir / "proteins" / "dual-topology.fasta").items():
        best = predict(sequence, signal_peptide=False, model=models[None])
        print(
            f"  {name}", *(f"{format_topology(t)} {t.probability:.2f}" for t in (best, best.alternatives[0])), best.dual
        )


def _orient_by_first_helix(predicted: Topology, helices: Sequence[tuple[int, int]]) -> HelixLayout:
    """Return a layout with the side just before the first of `helices`, since TMbed may change sides in a loop."""
    side = predicted.labelling[helices[0][0] - 1] if helices and helices[0][0] else None
    return HelixLayout(side if side in ("i", "o") else predicted.n_terminus, tuple(helices), len(predicted.labelling))


def _drop_unresolved_helices(predicted: Topology, truth: str) -> HelixLayout:
    """Return the layout without the helices whose residues are mostly unknown in `truth`."""
    return _orient_by_first_helix(
        predicted, [(a, b) for a, b in predicted.helices if 2 * truth[a:b].count("?") <= b - a]
    )


def _print_rate(name: str, outcomes: list[bool] | np.ndarray) -> None:
    print(f"  {name}: {np.sum(outcomes)} of {len(outcomes)} ({np.mean(outcomes):.2%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains topology/ and proteins/")
    parser.add_argument("cache", type=Path, help="the directory that train.py wrote")
    parser.add_argument("--models", nargs="+", default=["tmbed", "network", "esm"], help="prefixes of the model files")
    args = parser.parse_args()
    data_dir, cache_dir = args.data, args.cache
    for name in args.models:
        print(name)
        if name == "tmbed":
            pairs = read_tmbed_predictions(data_dir, read_folds(data_dir))
        elif name == "hmm":
            hmms = {fold: kbest.load(cache_dir / f"hmm-{run}.json") for run, fold in RUNS.items()}
            pairs = predict_held_out(hmms, read_folds(data_dir))
        else:
            models = load_networks(cache_dir, name)
            pairs = predict_held_out(models, read_folds(data_dir))
            print_olfactory_metrics(models, list(read_olfactory(data_dir).values()))
            print_dual_predictions(models, data_dir)
            if not name.endswith("esm"):
                print_anchor_metrics(models, data_dir, cache_dir)
        print_helical_metrics(pairs)
        print_other_metrics(pairs)


if __name__ == "__main__":
    main()
