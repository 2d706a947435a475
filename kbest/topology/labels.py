"""The topology labels, their valid successors, and their names in each output format."""

import re
from collections.abc import Iterator
from typing import NamedTuple

SIGNAL_LABELS = "nhc"
HELIX, STRAND = "M", "B"
INSIDE, OUTSIDE, PERIPLASM = "i", "o", "p"
SIDES = INSIDE + OUTSIDE + PERIPLASM
SIGNAL = "S"  # matches any region of a signal peptide


class LabelSpec(NamedTuple):
    name: str
    successors: str  # the labels that may follow; a helix may start and end on the same side
    three_line: str
    deeptmhmm: str
    ontology: str  # the Sequence Ontology's term
    without_barrels: str  # the label in Phobius's formats
    without_signals: str  # the label in TMHMM's formats


_NOT_CYTOPLASM = "non_cytoplasmic_polypeptide_region"
LABEL_SPECS = {
    "n": LabelSpec("n-region", "nhcop", "S", "signal", "signal_peptide", "n", "o"),
    "h": LabelSpec("h-region", "nhcop", "S", "signal", "signal_peptide", "h", "o"),
    "c": LabelSpec("c-region", "nhcop", "S", "signal", "signal_peptide", "c", "o"),
    "M": LabelSpec("helix", "Mio", "M", "TMhelix", "transmembrane_helix", "M", "M"),
    "i": LabelSpec("inside", "iM", "I", "inside", "cytoplasmic_polypeptide_region", "i", "i"),
    "o": LabelSpec("outside", "oMB", "O", "outside", _NOT_CYTOPLASM, "o", "o"),
    "B": LabelSpec("strand", "Bop", "B", "Beta sheet", "transmembrane_polypeptide_region", "o", "o"),
    "p": LabelSpec("periplasm", "pB", "P", "periplasm", _NOT_CYTOPLASM, "o", "o"),
}
LABELS = "".join(LABEL_SPECS)
FIRST_LABELS = SIGNAL_LABELS[0] + SIDES
BARREL_LABELS = STRAND + PERIPLASM
HELICAL_LABELS = SIGNAL_LABELS + HELIX + INSIDE + OUTSIDE
LABEL_NAMES = {label: spec.name for label, spec in LABEL_SPECS.items()}

_RUN = re.compile("|".join(f"{label}+" for label in LABELS + SIGNAL))
# `re` scans for a literal prefix much faster than it tries "M+" at every position.
_RUN_BY_LABEL = {label: re.compile(f"{label}{label}*") for label in (HELIX, STRAND)}
_SIDE = re.compile(f"[{SIDES}]")


def find_segments(labelling: str) -> Iterator[tuple[str, int, int]]:
    """Iterate over (label, start, stop) of each run of one label, 0-based and half-open."""
    return ((labelling[match.start()], *match.span()) for match in _RUN.finditer(labelling))


def find_crossings(labelling: str, label: str = HELIX) -> tuple[tuple[int, int], ...]:
    """Return (start, stop) of each run of `label`, which is `HELIX` or `STRAND`."""
    return tuple(map(re.Match.span, _RUN_BY_LABEL[label].finditer(labelling))) if label in labelling else ()


def find_cleavage(labelling: str) -> int | None:
    """Return the length of the signal peptide, or None if there is none."""
    return len(labelling) - len(labelling.lstrip(SIGNAL_LABELS)) or None


def find_first_side(labelling: str) -> str | None:
    """Return the side of the mature N-terminus, or None if no residue has a side.

    It is inferred from the first residue with a side and the number of helices before that residue.
    """
    first_side_match = _SIDE.search(labelling)
    if first_side_match is None:
        return None
    if len(find_crossings(labelling[: first_side_match.start()])) % 2:
        return OUTSIDE if first_side_match[0] == INSIDE else INSIDE
    return first_side_match[0]
