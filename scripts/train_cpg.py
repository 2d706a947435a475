"""Trains the bundled `cpg` model, and scores the method on each region when trained on the others.

    python scripts/train_cpg.py DATA -o kbest/persistence/data/cpg.json

DATA contains, for each region, NAME.fasta.gz with one record and NAME.cpg.bed with its islands.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import kbest
from kbest.io.fasta import read_fasta

BASES = "ACGT"
C, G = BASES.index("C"), BASES.index("G")
CLASS_LABELS = {"island": "+", "rich": "-", "poor": "-"}
ISLAND, RICH, POOR = range(3)

WINDOW = 200  # Background is "rich" where a window of this width contains at least RICH_CPGS.
RICH_CPGS = 5
ISLAND_ENTRY_FACTOR = 1e-3  # At the counted rate of entry, short CpG-rich repeats are called islands.
GAP_OPEN = 1e-6  # The regions have no gaps to count, so these three probabilities are fixed.
GAP_CLOSE = 1e-4
UNCALLED_SELF_LOOP = 0.05  # for N inside an island; a run of over about ten is more probable as a gap

Floats = NDArray[np.float64]


class Region(NamedTuple):
    name: str
    sequence: bytes
    is_island: NDArray[np.bool_]


def read_region(bed: Path) -> Region:
    name = bed.name.removesuffix(".cpg.bed")
    (record,) = read_fasta(bed.with_name(f"{name}.fasta.gz"))
    is_island = np.zeros(len(record.sequence), bool)
    for start, stop in np.loadtxt(bed, int, usecols=(1, 2), ndmin=2):
        is_island[start:stop] = True
    return Region(name, record.sequence, is_island)


def count_pairs(regions: Sequence[Region]) -> Floats:
    """Count the transitions between each pair of (class, base)."""
    shape = (len(CLASS_LABELS), len(BASES)) * 2
    counts = np.zeros(shape)
    for region in regions:
        bases = np.asarray(kbest.DNA.encode(region.sequence))
        is_cpg = np.append((bases[:-1] == C) & (bases[1:] == G), False)
        nearby = np.convolve(is_cpg, np.ones(WINDOW), "same")
        classes = np.select([region.is_island, nearby >= RICH_CPGS], [ISLAND, RICH], POOR)
        is_unambiguous = (bases[:-1] < len(BASES)) & (bases[1:] < len(BASES))
        pairs = tuple(indices[is_unambiguous] for indices in (classes[:-1], bases[:-1], classes[1:], bases[1:]))
        counts += np.bincount(np.ravel_multi_index(pairs, shape), minlength=counts.size).reshape(shape)
    return counts


def normalise_rows(counts: Floats) -> Floats:
    return counts / counts.sum(axis=-1, keepdims=True)


def compute_stationary_distribution(chain: Floats) -> Floats:
    return np.linalg.matrix_power(chain, 256)[0]


def tilt_to_cpg_rate(chain: Floats, rate: float) -> Floats:
    """Return the Markov chain nearest to `chain` in relative entropy that has `rate` CpGs per base.

    The log odds of two such chains depend only on an interval's length and CpG count, which define an island.
    Unconstrained estimates also reward C and G, and label GC-rich flanks and repeats as islands.
    """
    low, high = -10.0, 10.0
    for _ in range(60):
        log_tilt = (low + high) / 2
        weights = chain.copy()
        weights[C, G] *= np.exp(log_tilt)
        values, vectors = np.linalg.eig(weights)
        tilted = normalise_rows(weights * np.abs(vectors[:, values.real.argmax()]))
        low, high = (
            (log_tilt, high) if compute_stationary_distribution(tilted)[C] * tilted[C, G] < rate else (low, log_tilt)
        )
    return tilted


def train_model(regions: Sequence[Region]) -> kbest.HMM:
    counts = count_pairs(regions)
    base_pairs = counts.sum(axis=2)
    overall = normalise_rows(base_pairs.sum(axis=0))
    chains = np.array([tilt_to_cpg_rate(overall, pairs[C, G] / pairs.sum()) for pairs in base_pairs])

    class_pairs = counts.sum(axis=(1, 3)) + 1
    class_pairs[[RICH, POOR], ISLAND] *= ISLAND_ENTRY_FACTOR
    class_transitions = normalise_rows(class_pairs)
    # A sequence, or what follows a gap, starts as if after background.
    first_class = normalise_rows(class_pairs[[RICH, POOR]].sum(axis=0))
    first = (first_class[:, None] * [compute_stationary_distribution(chain) for chain in chains]).ravel()

    gap, uncalled = len(first), len(first) + 1
    transitions = np.zeros((gap + 2, gap + 2))
    transitions[:gap, :gap] = np.einsum("cd,dab->cadb", class_transitions, chains).reshape(gap, gap) * (1 - GAP_OPEN)
    transitions[:gap, gap] = GAP_OPEN
    transitions[gap] = [*first * GAP_CLOSE, 1 - GAP_CLOSE, 0]
    island = slice(ISLAND * len(BASES), (ISLAND + 1) * len(BASES))
    transitions[island, [gap, uncalled]] = GAP_OPEN / 2
    transitions[uncalled, island] = compute_stationary_distribution(chains[ISLAND]) * (1 - UNCALLED_SELF_LOOP)
    transitions[uncalled, uncalled] = UNCALLED_SELF_LOOP
    state_symbols = [*range(len(BASES))] * len(CLASS_LABELS) + [len(BASES)] * 2
    return kbest.HMM(
        transitions,
        np.eye(len(BASES) + 1)[state_symbols],
        [*first / 2, 1 / 2, 0],
        alphabet=kbest.DNA.with_symbols("N"),
        labels=[label for label in CLASS_LABELS.values() for _ in BASES] + ["N", "+"],
        states=[f"{name}_{base}" for name in CLASS_LABELS for base in BASES] + ["gap", "island_N"],
    )


def evaluate_model(model: kbest.HMM, region: Region) -> tuple[float, float, float]:
    """Return the base-level precision, recall and F1 of the best path."""
    called = np.zeros_like(region.is_island)
    for label, start, stop in model.decode(region.sequence)[0].segments:
        called[start:stop] = label == "+"
    true_positives, n_called, n_true = (called & region.is_island).sum(), called.sum(), region.is_island.sum()
    return true_positives / max(n_called, 1), true_positives / n_true, 2 * true_positives / (n_called + n_true)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("-o", "--output", type=Path, help="save the model trained on every region")
    args = parser.parse_args()
    regions = [read_region(bed) for bed in sorted(args.data.glob("*.cpg.bed"))]
    if len(regions) < 2:
        parser.error(f"{args.data} must contain at least two NAME.cpg.bed files")

    model = train_model(regions)
    print("region\ttrained on\tprecision\trecall\tF1")
    for region in regions:
        held_out = train_model([other for other in regions if other is not region])
        for name, candidate in [("the others", held_out), ("all", model)]:
            print(region.name, name, *(f"{value:.3f}" for value in evaluate_model(candidate, region)), sep="\t")
    if args.output:
        model.save(args.output)


if __name__ == "__main__":
    main()
