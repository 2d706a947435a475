"""Random data augmentation that preserves an example's topology."""

from typing import NamedTuple

import numpy as np
from Bio.Align import substitution_matrices
from training_examples import Example

import kbest
from kbest.topology.network import UNKNOWN_RESIDUE

MUTATION_RATE = 0.1
X_MASKING_RATE = 0.1  # the fraction of globular proteins in which an interval is replaced by X
CHIMERA_RATE = 0.15  # the fraction of secreted proteins whose signal peptide is fused to a globular protein
_REPLACEMENT_COUNT = 1000


class AugmentedExample(NamedTuple):
    """One augmented sample of an example."""

    example: Example
    weight: float
    codes: np.ndarray
    mask: kbest.Mask | None
    has_uniprot_flag: bool = False


class Augmenter:
    """Simulates homologs with substitutions sampled from BLOSUM62."""

    def __init__(self, examples: list[Example], source_flag_rate: float, rng: np.random.Generator) -> None:
        self._source_flag_rate, self._rng = source_flag_rate, rng
        self._globular = [example.codes for example in examples if example.group[1] == "globular"]
        residues, blosum = kbest.PROTEIN.symbols, substitution_matrices.load("BLOSUM62")
        counts = np.bincount(np.concatenate([e.codes for e in examples if e.group[1] == "helical"]))
        odds = np.array([[(a != b) * 2 ** (blosum[a][b] / 2) for b in residues] for a in residues])
        odds *= counts[: len(residues)]
        choices = [rng.choice(len(residues), _REPLACEMENT_COUNT, p=row / row.sum()) for row in odds]
        self._replacements = np.array([*choices, [UNKNOWN_RESIDUE] * _REPLACEMENT_COUNT])

    def augment(self, example: Example, weight: float) -> AugmentedExample:
        rng, codes, category = self._rng, example.codes.copy(), example.group[1]
        mask = example.sample_mask(rng)
        has_uniprot_flag = example.group[0] == "uniprot" and rng.random() < self._source_flag_rate
        if example.embeddings is not None:  # The embeddings are valid only for the unmodified sequence.
            return AugmentedExample(example, weight, codes, mask, has_uniprot_flag)
        if category == "secreted" and mask is not None and rng.random() < CHIMERA_RATE:
            codes, mask = self._create_chimera(codes, mask, example.protein.truth.rindex("S"))
        n = len(codes)
        sites = 1 + np.flatnonzero(rng.random(n - 1) < MUTATION_RATE)
        codes[sites] = self._replacements[codes[sites], rng.integers(_REPLACEMENT_COUNT, size=len(sites))]
        if category == "globular" and rng.random() < X_MASKING_RATE:
            start, stop = np.sort(rng.integers(-n // 2, n + n // 2, 2).clip(0))
            codes[start:stop] = UNKNOWN_RESIDUE
        return AugmentedExample(example, weight, codes, mask, has_uniprot_flag)

    def _create_chimera(self, codes: np.ndarray, mask: kbest.Mask, cleavage: int) -> tuple[np.ndarray, kbest.Mask]:
        prefix_length = min(cleavage + self._rng.integers(15, 60), len(codes))
        suffix = self._globular[self._rng.integers(len(self._globular))][1:]
        rows = np.pad(np.asarray(mask.rows)[:prefix_length], (0, len(suffix)), "edge")
        return np.concatenate([codes[:prefix_length], suffix]), kbest.Mask(mask.allowed, rows)
