"""The two strands of DNA: "+" is the sequence as given, and "-" its reverse complement."""

from kbest._support.checks import check_choice
from kbest.definitions.alphabet import DNA, Alphabet
from kbest.profile.options import STRANDS

COMPLEMENT_TABLE = bytes.maketrans(b"ACGTURYKMBDHVacgturykmbdhv", b"TGCAAYRMKVHDBtgcaayrmkvhdb")


def resolve_strands(strand: str, alphabet: Alphabet) -> str:
    """Return the signs of the strands that the `strand` option selects."""
    check_choice("strand", strand, STRANDS)
    if strand == "-" and alphabet != DNA:
        raise ValueError("strand='-' is invalid for this profile: only DNA has a reverse strand")
    return strand if strand != "both" else "+-" if alphabet == DNA else "+"


def orient_sequence(residues: bytes, strand: str) -> bytes:
    return residues if strand == "+" else residues.translate(COMPLEMENT_TABLE)[::-1]
