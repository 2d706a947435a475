"""Loads the HMM of `kbest decode` and `kbest train`, and extracts the residues that it scores from each record."""

from typing import NamedTuple

import numpy as np

import kbest
from kbest.definitions.alphabet import PROTEIN, check_not_dna
from kbest.io._fasta import ends_with_dot_stop
from kbest.io.fasta import COMMENT_CHARACTERS
from kbest.io.gaps import GAP_CHARACTERS, UngappedSequence, remove_gaps
from kbest.io.three_line import STOP_CHARACTERS


class TextModel(NamedTuple):
    """An HMM over single characters. A stop, gap or comment character is scored only if the alphabet defines it."""

    hmm: kbest.HMM
    keep_stop: bool
    gap_characters: bytes
    comment_characters: bytes
    is_protein_model: bool

    def extract_residues(self, row: bytes) -> UngappedSequence:
        """Remove the gaps from `row`. Raises InvalidInputError if a protein model is given nucleotides."""
        if self.keep_stop and b"." in self.gap_characters and ends_with_dot_stop(row):
            row = row[:-1] + b"*"
        residues, positions = remove_gaps(row, self.gap_characters)
        if positions is not None:
            if not self.keep_stop and residues.endswith(b"*") and positions[-1] < len(row) - 1:
                residues, positions = residues[:-1], positions[:-1]  # Trailing gaps hid this stop from the reader.
            if not row.isascii():  # Positions count characters, not UTF-8 bytes.
                is_first_byte = np.frombuffer(row, np.uint8) & 0xC0 != 0x80
                positions = np.cumsum(is_first_byte)[positions[is_first_byte[positions]]] - 1
        if self.is_protein_model:
            check_not_dna(residues)
        return UngappedSequence(residues, positions)


def load_text_model(name: str) -> TextModel:
    model = kbest.load(name)
    if not isinstance(model, kbest.HMM):
        raise ValueError(f"{name} cannot read sequences: it is a Chain, whose inputs are scores; use it from Python")
    if (alphabet := model.alphabet) is None:
        raise ValueError(f"{name} cannot read sequences: it emits numbers and has no alphabet; use it from Python")
    if any(len(symbol) != 1 for symbol in alphabet.symbols):
        raise ValueError(f"{name} cannot read sequences: it has multi-character symbols; use it from Python")
    if spaces := [symbol for symbol in alphabet.symbols if symbol.encode().isspace()]:
        raise ValueError(f"{name} cannot read sequences: FASTA ignores its symbol {spaces[0]!r}; use it from Python")
    defined = "".join([*alphabet.symbols, *(code for code in alphabet.ambiguity if len(code) == 1)]).encode()
    gap_characters, comment_characters = (x.translate(None, defined) for x in (GAP_CHARACTERS, COMMENT_CHARACTERS))
    keep_stop = any(stop.decode() in alphabet.symbols for stop in STOP_CHARACTERS)
    return TextModel(model, keep_stop, gap_characters, comment_characters, alphabet == PROTEIN)
