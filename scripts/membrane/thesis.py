"""Repeats the experiments of Golod (2009), chapters 5 and 6, with kbest's HMM on held-out folds.

    python scripts/membrane/thesis.py DATA CACHE OUTPUT

The models are read from CACHE, where train.py writes them. Missing ones are trained first.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from proteins import Protein, read_folds, read_sequences
from thesis_figures import iter_figures
from thesis_measurements import Result, decode_without_signal_peptide, measure_protein
from thesis_tables import iter_tables
from tqdm import tqdm
from train import RUNS, train_models

import kbest
from kbest.batch import ordered_map
from kbest.cli.common import add_threads_option

DUAL_PROTEINS = {"EmrE": "P23895", "YnfA": "P76169", "YdgC": "P0ACX0", "CrcB": "P37002", "SugE": "P69937"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory that contains topology/ and proteins/")
    parser.add_argument("cache", type=Path, help="the directory of the held-out models")
    parser.add_argument("output", type=Path, help="the directory for tables.md and the figures")
    add_threads_option(parser)
    args = parser.parse_args()

    models = load_held_out_models(args.data, args.cache)
    helical = [protein for protein in read_folds(args.data) if protein.category == "helical"]
    by_id = read_sequences(args.data / "proteins" / "dual-topology.fasta")
    by_accession = {name.split("|")[1]: sequence for name, sequence in by_id.items()}
    duals = {
        name: decode_without_signal_peptide(models[None], by_accession[accession])
        for name, accession in DUAL_PROTEINS.items()
    }
    args.output.mkdir(parents=True, exist_ok=True)
    write_report(measure_proteins(helical, models, args.threads), duals, args.output)


def load_held_out_models(data_dir: Path, cache_dir: Path) -> dict[int | None, kbest.HMM]:
    """Return the HMMs by held-out fold. The key None has all five folds, but no dual-topology protein."""
    files = {fold: cache_dir / f"hmm-{name}.json" for name, fold in RUNS.items()}
    if not all(file.exists() for file in files.values()):
        train_models(data_dir, cache_dir, "hmm")
    return {fold: kbest.load(file) for fold, file in files.items()}


def measure_proteins(
    proteins: Sequence[Protein], models: Mapping[int | None, kbest.HMM], threads: int | None
) -> dict[str, list[Result]]:
    """Measure each protein with its fold's model. Data set I has a signal peptide, and II has none."""

    def measure_index(index: int) -> Result:
        protein = proteins[index]
        return measure_protein(models[protein.fold], protein.sequence, protein.truth, seed=index)

    sets: dict[str, list[Result]] = {"I": [], "II": []}
    results = ordered_map(measure_index, range(len(proteins)), threads)
    for protein, result in zip(tqdm(proteins, unit=" proteins", disable=None), results, strict=True):
        sets["I" if "S" in protein.truth else "II"].append(result)
    return sets


def write_report(sets: dict[str, list[Result]], duals: dict[str, dict[int, kbest.Paths]], output: Path) -> None:
    tables = ["# The thesis's experiments, with another model and other data\n", *iter_tables(sets, duals)]
    (output / "tables.md").write_text("\n".join(tables), encoding="utf-8")
    for number, figure in iter_figures(sets):
        figure.savefig(output / f"figure-{number}.png", dpi=100)


if __name__ == "__main__":
    main()
