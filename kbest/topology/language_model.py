"""Residue embeddings from ESM-2. Requires the packages `torch` and `transformers`."""

import importlib
import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from kbest._pickling.versioning import export_from
from kbest.definitions.alphabet import PROTEIN

DEFAULT_WEIGHTS = "facebook/esm2_t12_35M_UR50D"
DEFAULT_REVISION = (
    "6fbf070e65b0b7291e7bbcd451118c216cff79d8"  # pinned: the bundled network depends on these exact weights
)
WINDOW = 1022  # the maximum sequence length in ESM-2's training
OVERLAP = 128

# ESM-2's vocabulary, in the order of `kbest.PROTEIN` and then the unknown residue.
_TOKENS = np.array([4 + "LAGVSERTIDPKQNFYMHWCX".index(residue) for residue in (*PROTEIN.symbols, "X")])
_BEGIN, _END = 0, 2


@export_from("kbest.topology")
class LanguageModel:
    """Frozen ESM-2, in float32 on the CPU. `load_model` attaches one to a `Network` that has a `projection`.

    Parameters
    ----------
    weights : str, default "facebook/esm2_t12_35M_UR50D"
        A model name on the Hugging Face hub, or a directory with the model's files. The default has a pinned revision.

    Raises
    ------
    ImportError
        If `torch` or `transformers` is not installed.
    OSError
        If the files are missing or corrupt.
    ValueError
        If the files contain another model.
    """

    def __init__(self, weights: str = DEFAULT_WEIGHTS) -> None:
        try:
            torch, transformers = map(importlib.import_module, ("torch", "transformers"))
        except ImportError as error:
            raise ImportError(f"the esm model needs the packages torch and transformers: {error}") from error
        self._torch, self._weights = torch, weights
        # Suppress the warning about the unused prediction head.
        verbosity, had_progress_bar = (
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
        )
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        revision = DEFAULT_REVISION if weights == DEFAULT_WEIGHTS else "main"
        try:
            with self._override_torch_defaults():
                self._model, loading_info = transformers.EsmModel.from_pretrained(
                    weights, revision=revision, dtype=torch.float32, add_pooling_layer=False, output_loading_info=True
                )
        except Exception as error:  # Each weights format has its own exception types for a corrupt file.
            raise OSError(
                f"cannot load ESM-2 from {weights}: {error}. If a file is missing or truncated, or the Hugging Face "
                f"hub is unreachable, copy the files of {DEFAULT_WEIGHTS} to a directory and use model esm:DIRECTORY"
            ) from error
        finally:
            transformers.logging.set_verbosity(verbosity)
            if had_progress_bar:
                transformers.logging.enable_progress_bar()
        if any(
            name.startswith("encoder.") for name in loading_info["missing_keys"]
        ):  # They would stay randomly initialized.
            raise ValueError(f"{weights} lacks ESM-2's encoder weights: use the files of {DEFAULT_WEIGHTS}")
        self._model.eval()
        self.width: int = self._model.config.hidden_size
        # The model's cache of rotary embeddings is not thread-safe, and PyTorch has its own thread pool.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[LanguageModel], tuple[str]]:
        return LanguageModel, (self._weights,)

    def embed(self, codes: NDArray[np.integer]) -> Iterator[NDArray[np.float32]]:
        """Compute the last hidden layer for a protein.

        Parameters
        ----------
        codes : ndarray of shape (n,)
            Indices into `kbest.PROTEIN.symbols`, with 20 for an unknown residue.

        Yields
        ------
        ndarray of shape (block_length, width)
            Consecutive blocks of embeddings, one for each window.
        """
        for start, stop, retained in iter_windows(len(codes)):
            with self._lock, self._override_torch_defaults(), self._torch.inference_mode():
                tokens = self._torch.tensor([[_BEGIN, *_TOKENS[codes[start:stop]].tolist(), _END]])
                vectors = self._model(tokens).last_hidden_state[0, 1:-1].numpy()
            yield vectors[retained]

    @contextmanager
    def _override_torch_defaults(self) -> Iterator[None]:
        """Run on the CPU without autocast, whatever the caller's default device and autocast state are."""
        with self._torch.device("cpu"), self._torch.autocast("cpu", enabled=False):
            yield


def set_thread_count(count: int) -> None:
    """Set PyTorch's thread count, which applies to the entire process."""
    importlib.import_module("torch").set_num_threads(count)


def iter_windows(length: int) -> Iterator[tuple[int, int, slice]]:
    """Cover a protein with the minimum number of equal windows, and yield (start, stop, retained slice) of each."""
    count = max(1, -(-(length - OVERLAP) // (WINDOW - OVERLAP)))
    starts = [(length - OVERLAP) * window // count for window in range(count + 1)]
    for start, next_start in itertools.pairwise(starts):
        stop, margin = next_start + OVERLAP, OVERLAP // 2
        yield start, stop, slice(margin if start else None, -margin if stop < length else None)
