"""Training targets: the labels allowed at each residue, with slack at the segment boundaries."""

import re
from itertools import pairwise

import numpy as np
from architecture import MAX_HELIX_LENGTH, MIN_H_REGION_LENGTH, MIN_HELIX_LENGTH
from Bio.SeqUtils.ProtParamData import kd as HYDROPATHY
from proteins import Protein

from kbest.topology._kernels.baseline import MAX_SIGNAL_LENGTH
from kbest.topology.labels import LABELS, find_crossings

# UniProt's helix boundaries are mostly predictions with a fixed length of 21 residues.
HELIX_SLACK = {"tmbed": 3, "scampi": 4, "uniprot": 5}
REGION_SLACK = 2
LOOSE_HELIX_SLACK = 8
LOOSE_SIGNAL_SLACK = 4
STRAND_SLACK = 2

_ALLOWED = {"M": "M", "i": "i", "o": "o", "S": "nhc", "B": "B", "?": "io", "p": "p", "l": "po"}  # l is a barrel's loop
_SIGNAL, _SIDES, _BARREL_SIDES = ([LABELS.index(label) for label in labels] for labels in ("nhc", "io", "po"))
_HELIX, _STRAND = LABELS.index("M"), LABELS.index("B")


def build_label_mask(protein: Protein, *, loose: bool = False, is_hmm: bool = False) -> np.ndarray:
    """Return a boolean mask with columns in the order of `LABELS`. With `loose`, the boundaries have more slack.

    With `is_hmm`, there are no barrel labels, and `loose` also relaxes the cleavage site.
    """
    truth = _relabel_barrel(protein.truth, is_hmm) if protein.category == "barrel" else protein.truth
    rows = {truth_label: [label in labels for label in LABELS] for truth_label, labels in _ALLOWED.items()}
    labels_present, positions = np.unique(list(truth), return_inverse=True)
    allowed = np.array([rows[truth_label] for truth_label in labels_present])[positions]
    helices, strands = find_crossings(truth), find_crossings(truth, "B")
    for start, stop in helices:
        _relax_helix_boundaries(allowed, start, stop, LOOSE_HELIX_SLACK if loose else HELIX_SLACK[protein.source])
    for (_, stop), (start, _) in pairwise(helices):
        if start - stop < MIN_HELIX_LENGTH:
            allowed[(stop + start) // 2, _HELIX] = False  # prevents two short helices from merging
    for start, stop in strands:
        allowed[max(start - STRAND_SLACK, 0) : stop + STRAND_SLACK, _STRAND] = True
        inward = min(STRAND_SLACK + 1, (stop - start - 3) // 2)
        allowed[start : start + inward, _BARREL_SIDES] = allowed[stop - inward : stop, _BARREL_SIDES] = True
    for (_, stop), (start, _) in pairwise(strands):
        allowed[(stop + start) // 2, _STRAND] = False
    if "S" in truth:
        cleavage = truth.rindex("S") + 1
        slack = LOOSE_SIGNAL_SLACK if loose else REGION_SLACK
        _split_signal_peptide(allowed, protein.sequence[:cleavage], slack)
        if loose and is_hmm:
            allowed[max(cleavage - slack, 1) : cleavage, LABELS.index("o")] = True
            allowed[cleavage : cleavage + slack, LABELS.index("c")] = True
    elif protein.source == "tmbed":
        # A structure lacks the signal peptide, and TMbed marks only some of the cleaved ones.
        unresolved = len(truth) - len((truth if is_hmm else protein.truth).lstrip("?"))
        allowed[:unresolved, _SIGNAL] = True
    allowed[MAX_SIGNAL_LENGTH:, _SIGNAL] = False
    return allowed


def _relabel_barrel(truth: str, is_hmm: bool) -> str:
    """Make a barrel start in the periplasm by dropping an inward first strand, unless it is a single hairpin."""
    if is_hmm:
        return re.sub("[^S]", "?", truth)
    (start, stop), (second, end), *others = find_crossings(truth, "B")
    if truth[stop] == "i" and not others:
        return re.sub("[^S]", "o", truth[:start]) + re.sub("[^B]", "p", truth[start:end]) + "o" * (len(truth) - end)
    first = second if truth[stop] == "i" else start
    return re.sub("[^S]", "p", truth[:first]) + re.sub("[^B]", "l", truth[first:])


def _relax_helix_boundaries(allowed: np.ndarray, start: int, stop: int, slack: int) -> None:
    length = stop - start
    outward = max(slack, MIN_HELIX_LENGTH - length)
    inward = max(min(slack, (length - 5) // 2), (length - MAX_HELIX_LENGTH + 3) // 2, 0)
    allowed[max(start - outward, 0) : stop + outward, _HELIX] = True
    allowed[start : start + inward, _SIDES] = True
    allowed[stop - inward : stop, _SIDES] = True


def _split_signal_peptide(allowed: np.ndarray, peptide: str, slack: int) -> None:
    """Use the most hydrophobic interval as the h-region, since the data do not label the three regions."""
    sums = np.cumsum([0.0] + [HYDROPATHY.get(residue, 0.0) - 0.8 for residue in peptide])
    last = len(peptide) - 3
    intervals = [(a, b) for a in range(1, last) for b in range(a + MIN_H_REGION_LENGTH, last + 1)]
    if intervals:
        start, stop = max(intervals, key=lambda interval: sums[interval[1]] - sums[interval[0]])
        allowed[start + slack :, LABELS.index("n")] = False
        allowed[: max(start - slack, 0), LABELS.index("h")] = False
        allowed[stop + slack :, LABELS.index("h")] = False
        allowed[: stop - slack, LABELS.index("c")] = False
