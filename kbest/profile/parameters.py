"""The parameters of a profile, and the HMMs that they define. The algorithms take this record, not `Profile`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kbest import significance
from kbest._support.arrays import Floats
from kbest.definitions.alphabet import Alphabet
from kbest.models.hmm import HMM
from kbest.profile.architecture import DELETE, INSERT, MATCH, build_flank_hmm, build_profile_hmm
from kbest.profile.options import Mode
from kbest.profile.priors import get_default_background

_PICKLED_ATTRIBUTES = ("name", "alphabet", "background", "match", "transitions", "columns", "metadata")


class ProfileParameters:
    """The data of a `Profile`, which documents the attributes."""

    def __init__(
        self,
        match: ArrayLike,
        transitions: ArrayLike,
        *,
        alphabet: Alphabet,
        background: ArrayLike | None = None,
        name: str = "profile",
        columns: ArrayLike | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.alphabet = alphabet
        self.background = validate_background(background, alphabet)
        self.match = _normalize_distributions(match, "match")
        if self.match.ndim != 2 or self.match.shape[1] != len(alphabet) or not len(self.match):
            raise ValueError(f"match must have the shape (length, {len(alphabet)}), not {self.match.shape}")
        self.transitions = _validate_transitions(transitions, len(self.match))
        self.columns = None if columns is None else np.broadcast_to(np.array(columns, np.intp), np.shape(columns))
        if self.columns is not None and self.columns.shape != (len(self),):
            raise ValueError(f"columns must have the shape ({len(self)},), not {self.columns.shape}")
        self.metadata = dict(metadata or {})
        self._hmms: dict[str, HMM] = {}
        self._background_hmms: dict[str, HMM] = {}

    def __len__(self) -> int:
        return len(self.match)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Discard the caches in pickles of 0.2 and 0.3, where `metadata` is `_notes` or is absent."""
        state = {"metadata": state.get("_notes", {})} | state
        for name in _PICKLED_ATTRIBUTES:
            value = state[name]
            setattr(self, name, np.broadcast_to(value, value.shape) if isinstance(value, np.ndarray) else value)
        self._hmms, self._background_hmms = {}, {}

    @cached_property
    def consensus(self) -> str:
        """The most probable symbol of each match column, in upper case where its probability exceeds 0.5."""
        symbols = (self.alphabet.symbols[code] for code in self.match.argmax(axis=1))
        if not self.alphabet.ignore_case:
            return "".join(symbols)
        pairs = zip(symbols, self.match.max(axis=1) > 0.5, strict=True)
        return "".join(symbol.upper() if is_conserved else symbol.lower() for symbol, is_conserved in pairs)

    def hmm(self, mode: Mode = "local") -> HMM:
        """Return the profile as an ordinary HMM.

        Parameters
        ----------
        mode : {"local", "global"}, default "local"
            "local" aligns one domain between two flanks; "global" aligns from end to end.

        Returns
        -------
        HMM
            The model, in which match column j is state j.

        Raises
        ------
        ValueError
            If `mode` is invalid.
        """
        if mode not in self._hmms:
            self._hmms[mode] = build_profile_hmm(self.match, self.transitions, self.background, self.alphabet, mode)
        return self._hmms[mode]

    def background_hmm(self, mode: Mode = "local") -> HMM:
        """Return the null model of `hmm(mode)`.

        Parameters
        ----------
        mode : {"local", "global"}, default "local"
            As in `hmm`.

        Returns
        -------
        HMM
            The model of unrelated sequences, against which the `bits` of an alignment are measured.

        Raises
        ------
        ValueError
            If `mode` is invalid.
        """
        if mode not in self._background_hmms:
            self._background_hmms[mode] = (
                build_flank_hmm(self.background, self.alphabet)
                if mode == "local"
                else significance.background_model(self.hmm(mode), self.background, mean_length=len(self) + 1)
            )
        return self._background_hmms[mode]


def validate_background(background: ArrayLike | None, alphabet: Alphabet) -> Floats:
    """Return the normalized `background`, or the default of `alphabet` if it is None."""
    if background is None:
        background = get_default_background(alphabet)
    frequencies = _normalize_distributions(background, "background")
    if frequencies.shape != (len(alphabet),) or not frequencies.all():
        raise ValueError(f"background must have {len(alphabet)} frequencies above 0, not {frequencies}")
    return frequencies


def _validate_transitions(transitions: ArrayLike, length: int) -> Floats:
    values = np.array(transitions, dtype=float)
    if values.shape != (length + 1, 3, 3):
        raise ValueError(f"transitions must have the shape ({length + 1}, 3, 3), not {values.shape}")
    values[0, DELETE] = np.eye(3)[MATCH]  # Node 0 has no delete state.
    if values[:, INSERT, DELETE].any() or values[:, DELETE, INSERT].any():
        raise ValueError("transitions[:, 1, 2] and [:, 2, 1] must be 0: insert and delete states are not connected")
    if values[-1, :, DELETE].any():
        raise ValueError("transitions[-1, :, 2] must be 0: no delete state follows the last node")
    return _normalize_distributions(values, "transitions")


def _normalize_distributions(probabilities: ArrayLike, name: str) -> Floats:
    """Return a read-only copy whose last axis sums to 1."""
    values = np.array(probabilities, dtype=float, ndmin=1)
    totals = values.sum(axis=-1, keepdims=True)
    is_valid = np.all(values >= 0, axis=-1) & (abs(totals[..., 0] - 1) < 1e-3)
    if not is_valid.all():
        indices = tuple(np.argwhere(~is_valid)[0])
        subscript = "".join(f"[{index}]" for index in indices)
        raise ValueError(f"{name}{subscript} must be probabilities that sum to 1, not {values[indices]}")
    return np.broadcast_to(values / totals, values.shape)
