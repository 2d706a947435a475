"""The ESM-2 embeddings of the training and test proteins, cached in CACHE/embeddings."""

import functools
from pathlib import Path

import numpy as np
from proteins import Protein, compute_digest, read_folds

import kbest
from kbest.topology.language_model import LanguageModel

# Embedding is by far the slowest step, so training takes a sample of the largest set.
SAMPLE_SIZES = {"helical": None, "barrel": None, "secreted": None, "globular": 1000}

_RESIDUES = np.array([*kbest.PROTEIN.symbols, "X"])
_load_language_model = functools.cache(LanguageModel)


def sample_proteins(data_dir: Path) -> list[Protein]:
    shuffled = sorted(read_folds(data_dir), key=lambda protein: compute_digest(protein.sequence))
    return [
        p for category, size in SAMPLE_SIZES.items() for p in [p for p in shuffled if p.category == category][:size]
    ]


class EmbeddingCache:
    """Implements `LanguageModel.embed` with a disk cache."""

    def __init__(self, cache_dir: Path) -> None:
        self._directory = cache_dir / "embeddings"
        self._directory.mkdir(parents=True, exist_ok=True)

    def get_embeddings(self, codes: np.ndarray) -> np.ndarray:
        path = self._directory / f"{compute_digest(''.join(_RESIDUES[codes]))[:24]}.npy"
        if not path.exists():
            temporary_path = path.with_suffix(".part.npy")
            np.save(temporary_path, np.concatenate(list(_load_language_model().embed(codes))).astype(np.float16))
            temporary_path.rename(path)
        return np.load(path)

    def embed(self, codes: np.ndarray) -> list[np.ndarray]:
        return [self.get_embeddings(codes).astype(np.float32)]
