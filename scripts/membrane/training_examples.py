"""The training examples, grouped by source and category, and the sampling rate of each group."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from proteins import Protein
from targets import build_label_mask

import kbest
from kbest.topology import LABELS, network

# Proteins sampled per epoch. Each structure occurs about once; the larger sets are subsampled.
SampleCounts = dict[tuple[str, str], int]
HMM_SAMPLE_COUNTS: SampleCounts = {
    ("tmbed", "helical"): 600,
    ("scampi", "helical"): 120,
    ("uniprot", "helical"): 800,
    ("uniprot", "secreted"): 200,
    ("tmbed", "secreted"): 350,
    ("tmbed", "globular"): 450,
    ("tmbed", "barrel"): 15,
}
HARD_MINING_CATEGORIES = "globular", "secreted"
MAX_STRUCTURE_LENGTH = 2500
MAX_SEQUENCE_LENGTH = 1200
LOOSE_MASK_RATE = 0.7  # the probability that a sample constrains only the topology, not its boundaries


class TrainingConfig(NamedTuple):
    """The size of a network and its training hyperparameters."""

    sample_counts: SampleCounts
    epochs: int
    channels: int
    layers: int
    learning_rate: float
    weight_decay: float
    dropout: float
    source_flag_rate: float  # the probability that a UniProt protein has its source flag set


class DistillationTarget(NamedTuple):
    """A teacher's expected counts for one protein."""

    columns: np.ndarray  # of the scores, at each residue
    edges: np.ndarray


@dataclass
class Example:
    """A training example, with either masks or a distillation target."""

    codes: np.ndarray
    protein: Protein
    group: tuple[str, str]  # a key of `SampleCounts`
    mask: kbest.Mask | None = None
    loose_mask: kbest.Mask | None = None
    distillation_target: DistillationTarget | None = None
    sampling_weight: float = 1.0  # within its group, unnormalized
    loss: float = 0.3  # from the last time it was sampled
    embeddings: np.ndarray | None = None  # from the language model

    @functools.cached_property
    def rare_category(self) -> str | None:
        return self.protein.rare_category

    def sample_mask(self, rng: np.random.Generator) -> kbest.Mask | None:
        return self.loose_mask if rng.random() < LOOSE_MASK_RATE else self.mask


def make_examples(proteins: list[Protein], families: dict[str, int], model: kbest.Model) -> dict[str, Example]:
    """Return examples by ID, without overlong proteins and those whose labels match no path of `model`."""
    columns = [LABELS.index(label) for label in model.labels]
    label_sets = (np.arange(2 ** len(LABELS))[:, None] >> np.array(columns) & 1).astype(bool)

    def to_mask(allowed: np.ndarray) -> kbest.Mask:
        used, rows = np.unique(allowed @ 2 ** np.arange(len(LABELS)), return_inverse=True)
        return kbest.Mask(label_sets[used], rows)

    examples, is_hmm = {}, isinstance(model, kbest.HMM)
    structures = ("helical",) if is_hmm else ("helical", "barrel")
    for protein in proteins:
        is_structure = protein.source == "tmbed" and protein.category in structures
        if len(protein.sequence) > (MAX_STRUCTURE_LENGTH if is_structure else MAX_SEQUENCE_LENGTH):
            continue
        codes = network.encode_residues(protein.sequence)
        mask, loose_mask = (to_mask(build_label_mask(protein, loose=loose, is_hmm=is_hmm)) for loose in (False, True))
        x = codes if is_hmm else np.zeros((len(codes), model.n_states), np.float32)
        if model.log_likelihood(x, constraints=mask) > -np.inf:
            sampling_weight = families.get(protein.id, 1) ** (-0.7 if is_hmm else -0.5)
            examples[protein.id] = Example(
                codes, protein, (protein.source, protein.category), mask, loose_mask, sampling_weight=sampling_weight
            )
    return examples


def sample_epoch(
    examples: list[Example], sample_counts: SampleCounts, rng: np.random.Generator
) -> Iterator[tuple[Example, float]]:
    """Yield one epoch's examples with their importance weights.

    Most proteins without a helix have a low loss, so those with a high loss are oversampled and down-weighted.
    """
    groups = defaultdict(list)
    for example in examples:
        rare = example.group[0], example.rare_category
        groups[rare if rare in sample_counts else example.group].append(example)
    for (source, category), group in groups.items():
        base_probabilities = np.array([example.sampling_weight for example in group])
        base_probabilities /= base_probabilities.sum()
        probabilities = base_probabilities * [
            0.15 + min(example.loss, 2.0) if category in HARD_MINING_CATEGORIES else 1.0 for example in group
        ]
        probabilities /= probabilities.sum()
        count = sample_counts.get((source, category), 0)
        evenly_spaced = (np.arange(count) + rng.random()) / count
        for index in np.searchsorted(np.cumsum(probabilities)[:-1], evenly_spaced):
            yield group[index], base_probabilities[index] / probabilities[index]
