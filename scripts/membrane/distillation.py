"""Distils the esm model into the default network, on proteins without structure-derived labels.

The two have the same graph except for the hairpin. The gradient of the KL divergence between their posteriors is
therefore a difference of expected counts, like that of a labelled protein's loss.
"""

import functools
from pathlib import Path

import numpy as np
from homology import select_representatives
from proteins import Protein, read_sequences
from training_examples import DistillationTarget, Example

from kbest.topology import Network, predict
from kbest.topology.chains import extract_subchain
from kbest.topology.network import encode_residues

ECOLI_LENGTHS = range(30, 801)
MIN_MEMBRANE_PROBABILITY = 0.1  # of a helix or a signal peptide under the HMM; other proteins are uninformative
_MIN_RESIDUES = {"barrel": ("B", 15), "helical": ("M", 10), "secreted": ("nhc", 10)}


@functools.cache
def read_distillation_candidates(data_dir: Path, cache_dir: Path) -> list[Protein]:
    """Return the possible membrane or secreted proteins of E. coli, and the human cluster representatives."""
    sequences = read_sequences(data_dir / "proteins" / "ecoli.fasta.gz")
    bacterial = [
        Protein(name, x, "?" * len(x), "ecoli")
        for name, x in sequences.items()
        if len(x) in ECOLI_LENGTHS and _compute_membrane_probability(x) > MIN_MEMBRANE_PROBABILITY
    ]
    return bacterial + select_representatives(data_dir, cache_dir)


def remove_hairpin(teacher: Network) -> Network:
    chain = extract_subchain(teacher.chain, np.flatnonzero(["hairpin" not in name for name in teacher.chain.states]))
    weights, width = teacher.weights, chain.columns.max() + 1
    is_retained = np.array(teacher.far_columns) < width
    return Network(
        chain,
        weights._replace(output=weights.output[:, :width], emissions=weights.emissions[:, :width]),
        far_columns=np.compress(is_retained, teacher.far_columns),
        far_floors=teacher.far_floors[is_retained],
        projection=teacher.projection,
    )


def create_distillation_example(teacher: Network, protein: Protein) -> Example:
    counts = teacher.chain.expected_counts([teacher.scores(protein.sequence)], threads=1)
    labels = np.array(teacher.chain.labels)[np.unique(teacher.chain.columns, return_index=True)[1]]
    residues = counts.emissions[0].sum(axis=0)
    categories = (
        category
        for category, (category_labels, minimum) in _MIN_RESIDUES.items()
        if residues[np.isin(labels, [*category_labels])].sum() > minimum
    )
    distillation_target = DistillationTarget(counts.emissions[0].astype(np.float16), counts.transitions)
    return Example(
        encode_residues(protein.sequence),
        protein,
        ("distilled", next(categories, "other")),
        distillation_target=distillation_target,
    )


def _compute_membrane_probability(sequence: str) -> float:
    best = predict(sequence, model="membrane", alternatives=2)
    return 1 - sum(
        topology.probability
        for topology in (best, *best.alternatives)
        if not topology.signal_peptide and not topology.helices
    )
