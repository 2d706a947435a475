"""Train the membrane models: once without each fold, and once on all five.

    python scripts/membrane/train.py DATA CACHE [--models hmm network esm] [--runs RUN ...] [--install]

Writes MODEL-RUN.json to CACHE for each RUN of fold0 ... fold4 and all, and skips the files that exist. A network is
first saved as raw-MODEL-RUN.json, and is calibrated once all six runs exist. The default network is distilled from
the esm network, which is trained first. Requires MMseqs2 (`mmseqs`) on the PATH.
"""

import argparse
import dataclasses
import functools
import shutil
from collections.abc import Iterable
from pathlib import Path

from architecture import build_untrained_chain, build_untrained_hmm
from calibration import Calibration, Calibrator, ErrorRates
from distillation import create_distillation_example, read_distillation_candidates, remove_hairpin
from embeddings import EmbeddingCache, sample_proteins
from ensembles import average_networks, blend_with_hmm
from homology import (
    compute_family_sizes,
    select_distillation_set,
    select_network_training_set,
    select_representatives,
    select_training_set,
)
from proteins import FOLDS, read_folds, read_scampi
from train_hmm import train_hmm
from training_examples import Example, TrainingConfig, make_examples
lazy from train_network import train_network

import kbest
from kbest.topology import Network

PACKAGE = Path(__file__).resolve().parents[2] / "kbest"
BUNDLED = {"hmm": "persistence/data/membrane.json", "network": "topology/network.json", "esm": "topology/esm.json"}
RUNS: dict[str, int | None] = {f"fold{fold}": fold for fold in FOLDS} | {"all": None}
TRAINING_CONFIGS = {
    "network": TrainingConfig(
        sample_counts={
            ("tmbed", "helical"): 600,
            ("scampi", "helical"): 100,
            ("uniprot", "helical"): 120,
            ("uniprot", "anchored"): 240,
            ("uniprot", "secreted"): 80,
            ("tmbed", "secreted"): 300,
            ("tmbed", "globular"): 300,
            ("tmbed", "barrel"): 60,
            ("distilled", "helical"): 1600,
            ("distilled", "barrel"): 40,
            ("distilled", "secreted"): 200,
            ("distilled", "other"): 200,
        },
        epochs=20,
        channels=32,
        layers=6,
        learning_rate=9e-3,
        weight_decay=0.05,
        dropout=0.05,
        source_flag_rate=0,
    ),
    "esm": TrainingConfig(
        sample_counts={
            ("tmbed", "helical"): 480,
            ("scampi", "helical"): 120,
            ("uniprot", "helical"): 300,
            ("uniprot", "anchored"): 100,
            ("uniprot", "secreted"): 60,
            ("tmbed", "secreted"): 200,
            ("tmbed", "globular"): 200,
            ("tmbed", "barrel"): 64,
            ("tmbed", "subunit"): 56,
        },
        epochs=12,
        channels=48,
        layers=4,
        learning_rate=4e-3,
        weight_decay=0.1,
        dropout=0.15,
        source_flag_rate=0.7,
    ),
}
ESM_MEMBERS = 5  # The members differ only in their seeds. The first is the teacher.
TEACHER_CALIBRATION = Calibration(scale=0.8, globular=1.0)  # Fitted offsets would leak the held-out fold.
# A temperature alone would favour each helix and signal peptide, by the number of its possible boundaries. The default
# network needs no temperature, since averaging with the HMM has the same effect.
INITIAL_CALIBRATIONS = {"network": Calibration(), "esm": Calibration(scale=0.8, signal=-1.0, helix=-0.7)}
ERROR_RATES = {"network": ErrorRates(0.008, 0.015, 0.0015), "esm": ErrorRates(0.004, 0.004, 0.002)}


def train_models(data_dir: Path, cache_dir: Path, model: str, runs: Iterable[str] = RUNS, member: int = 0) -> None:
    """Train the `runs` that are not cached. The model "partner" is an HMM with a network's training set."""
    cache_dir.mkdir(parents=True, exist_ok=True)
    select_proteins = select_training_set if model == "hmm" else select_network_training_set
    for name in runs:
        path = cache_dir / f"{_get_raw_prefix(model, member) if model in TRAINING_CONFIGS else model}-{name}.json"
        if path.exists():
            continue
        examples = _load_examples(data_dir, cache_dir, model)
        seed = member * len(RUNS) + list(RUNS).index(name)
        # Copy the examples, because training sets their `loss`.
        selected = [
            dataclasses.replace(examples[p.id])
            for p in select_proteins(data_dir, cache_dir, RUNS[name])
            if p.id in examples
        ]
        if model == "network":
            selected += _create_distillation_examples(data_dir, cache_dir, name)
        print(f"training {path.name} on {len(selected):,} proteins", flush=True)
        if model not in TRAINING_CONFIGS:
            train_hmm(build_untrained_hmm(), selected, seed).save(path)
        else:
            chain = build_untrained_chain(hairpin=model == "esm")
            train_network(chain, selected, TRAINING_CONFIGS[model], seed).save(path)


def _get_raw_prefix(model: str, member: int) -> str:
    return f"raw-{model}{member or ''}"


@functools.cache
def _load_examples(data_dir: Path, cache_dir: Path, model: str) -> dict[str, Example]:
    if model != "esm":
        graph = build_untrained_chain() if model == "network" else build_untrained_hmm()
        return make_examples(
            select_network_training_set(data_dir, cache_dir, None), compute_family_sizes(data_dir, cache_dir), graph
        )
    proteins = sample_proteins(data_dir) + read_scampi(data_dir) + select_representatives(data_dir, cache_dir)
    examples = make_examples(proteins, {}, build_untrained_chain(hairpin=True))
    embedding_cache = EmbeddingCache(cache_dir)
    for example in examples.values():
        example.embeddings = embedding_cache.get_embeddings(example.codes)
    return examples


def _create_distillation_examples(data_dir: Path, cache_dir: Path, run: str) -> list[Example]:
    """Label the distillation set with the esm model of the same `run`, which excludes the same fold."""
    train_models(data_dir, cache_dir, "esm", [run])
    teacher = remove_hairpin(TEACHER_CALIBRATION.apply(Network.load(cache_dir / f"raw-esm-{run}.json")))
    teacher.language_model = EmbeddingCache(cache_dir)
    candidates = read_distillation_candidates(data_dir, cache_dir)
    proteins = select_distillation_set(data_dir, cache_dir, RUNS[run], candidates)
    return [create_distillation_example(teacher, protein) for protein in proteins]


def load_networks(cache_dir: Path, prefix: str) -> dict[int | None, Network]:
    """Return the networks by held-out fold, with embeddings from the cache."""
    networks = {held_out: Network.load(cache_dir / f"{prefix}-{name}.json") for name, held_out in RUNS.items()}
    for network in networks.values():
        network.language_model = EmbeddingCache(cache_dir)
    return networks


def _load_blended_networks(data_dir: Path, cache_dir: Path) -> dict[int | None, Network]:
    """Return the default networks, each averaged with an HMM that excludes the same fold."""
    train_models(data_dir, cache_dir, "partner", [name for name, held_out in RUNS.items() if held_out is not None])
    networks = load_networks(cache_dir, _get_raw_prefix("network", 0))
    for name, held_out in RUNS.items():
        hmm = kbest.load("membrane" if held_out is None else cache_dir / f"partner-{name}.json")
        networks[held_out] = blend_with_hmm(networks[held_out], hmm)
    return networks


def _load_averaged_networks(data_dir: Path, cache_dir: Path) -> dict[int | None, Network]:
    """Return the esm networks, each the mean of its ensemble members."""
    for member in range(1, ESM_MEMBERS):
        train_models(data_dir, cache_dir, "esm", member=member)
    members = [load_networks(cache_dir, _get_raw_prefix("esm", member)) for member in range(ESM_MEMBERS)]
    networks = {held_out: average_networks([member[held_out] for member in members]) for held_out in RUNS.values()}
    for network in networks.values():
        network.language_model = EmbeddingCache(cache_dir)
    return networks


def calibrate_networks(data_dir: Path, cache_dir: Path, model: str) -> None:
    networks = (
        _load_averaged_networks(data_dir, cache_dir) if model == "esm" else _load_blended_networks(data_dir, cache_dir)
    )
    proteins = sample_proteins(data_dir) if model == "esm" else read_folds(data_dir)
    calibrator = Calibrator(networks, proteins, INITIAL_CALIBRATIONS[model], ERROR_RATES[model])
    for name, held_out in RUNS.items():
        calibration = calibrator.fit([fold for fold in FOLDS if fold != held_out])
        print(name, calibration, flush=True)
        calibration.apply(networks[held_out]).save(cache_dir / f"{model}-{name}.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains topology/ and proteins/")
    parser.add_argument("cache", type=Path, help="the directory for the searches, the embeddings and the models")
    parser.add_argument("--models", nargs="+", choices=BUNDLED, default=list(BUNDLED))
    parser.add_argument("--runs", nargs="+", choices=RUNS, help="train only these, and do not calibrate")
    parser.add_argument("--install", action="store_true", help="copy the final models into the checkout")
    args = parser.parse_args()
    for model in args.models:
        train_models(args.data, args.cache, model, args.runs or RUNS)
        if model in TRAINING_CONFIGS and not args.runs:
            calibrate_networks(args.data, args.cache, model)
        if args.install:
            shutil.copy(args.cache / f"{model}-all.json", PACKAGE / BUNDLED[model])


if __name__ == "__main__":
    main()
