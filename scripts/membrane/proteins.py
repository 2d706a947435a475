"""Reads the labelled data sets, and converts them to one set of labels.

`Protein.truth` has one label per residue: `M` helix, `i` inside, `o` outside, `S` signal peptide, `B` barrel strand,
and `?` unknown.
"""

import functools
import gzip
import hashlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kbest.io.fasta import read_fasta
from kbest.io.three_line import read_three_line
from kbest.topology.labels import find_crossings

FOLDS = range(5)
ANCHOR_START_LIMIT = 40
MAX_SUBUNIT_STRANDS = 4

_TMBED_LABELS = str.maketrans("Hhb12U", "MMBio?")
_SCAMPI_LABELS = str.maketrans("IO", "io")
_UNIPROT_SIDES = {"Cytoplasmic": "i", "Extracellular": "o", "Lumenal": "o"}
_UNIPROT_SIDES |= {"Mitochondrial matrix": "i", "Mitochondrial intermembrane": "o"}


@dataclass(frozen=True)
class Protein:
    id: str
    sequence: str
    truth: str
    source: str  # "tmbed", "scampi", "uniprot", or "ecoli", which has no labels
    fold: int | None = None

    @property
    def category(self) -> str:
        """One of "helical", "barrel", "secreted" (a signal peptide alone) and "globular"."""
        for label, category in (("M", "helical"), ("B", "barrel"), ("S", "secreted")):
            if label in self.truth:
                return category
        return "globular"

    @property
    def is_anchored(self) -> bool:
        """Whether the protein has a single helix near the N-terminus and no signal peptide."""
        helices = find_crossings(self.truth)
        return len(helices) == 1 and helices[0][0] < ANCHOR_START_LIMIT and "S" not in self.truth

    @property
    def rare_category(self) -> str | None:
        """One of "anchored", "subunit" for one chain of a multi-chain barrel, or None."""
        if self.is_anchored:
            return "anchored"
        return "subunit" if 0 < len(find_crossings(self.truth, "B")) <= MAX_SUBUNIT_STRANDS else None


def read_fold(data_dir: Path, fold: int) -> list[Protein]:
    records = read_three_line(data_dir / "topology" / f"tmbed-fold{fold}.3line.gz")
    return [Protein(name, x, truth.translate(_TMBED_LABELS), "tmbed", fold) for name, x, truth in records]


@functools.cache
def read_folds(data_dir: Path) -> list[Protein]:
    return [protein for fold in FOLDS for protein in read_fold(data_dir, fold)]


def read_scampi(data_dir: Path) -> list[Protein]:
    records = read_three_line(data_dir / "topology" / "scampi2-membrane.3line.gz")
    return [Protein(name, x, truth.translate(_SCAMPI_LABELS), "scampi") for name, x, truth in records]


@functools.cache
def read_uniprot(data_dir: Path) -> list[Protein]:
    """Read the human proteins that have a helix or a signal peptide, excluding barrels."""
    features = defaultdict(list)
    with gzip.open(data_dir / "topology" / "human-uniprot.gff.gz", "rt") as lines:
        for line in lines:
            if not line.startswith("#"):
                accession, _, category, first, last, _, _, _, notes = line.split("\t")[:9]
                features[accession].append((category, int(first) - 1, int(last), notes))
    proteins = []
    for name, sequence in read_sequences(data_dir / "proteins" / "human.fasta.gz").items():
        truth = _build_uniprot_truth(features[name.split("|")[1]], len(sequence))
        if "M" in truth or "S" in truth:
            proteins.append(Protein(name, sequence, truth, "uniprot"))
    return proteins


def read_olfactory(data_dir: Path) -> dict[str, str]:
    """Read the human olfactory receptors, which have seven helices and an outside N-terminus."""
    with gzip.open(data_dir / "proteins" / "human.fasta.gz", "rt") as lines:
        names = {line[1:].split()[0] for line in lines if line[0] == ">" and "Olfactory receptor" in line}
    return {name: x for name, x in read_sequences(data_dir / "proteins" / "human.fasta.gz").items() if name in names}


def compute_digest(text: str) -> str:
    """Return the SHA-256 of `text`, for cache file names and pseudorandom ordering."""
    return hashlib.sha256(text.encode()).hexdigest()


def read_sequences(path: Path) -> dict[str, str]:
    return {record.id: record.sequence.decode() for record in read_fasta(path)}


def _build_uniprot_truth(features: list[tuple[str, int, int, str]], length: int) -> str:
    truth = ["?"] * length
    for category, start, stop, notes in features:
        if stop > length or "Beta stranded" in notes:
            return ""
        if category == "Transmembrane":
            truth[start:stop] = "M" * (stop - start)
            if start and truth[start - 1] == "M":
                truth[start] = "?"  # separates two adjacent helices
        elif category == "Signal peptide":
            truth[start:stop] = "S" * (stop - start)
        elif category == "Topological domain":
            side = next((side for name, side in _UNIPROT_SIDES.items() if f"Note={name}" in notes), "?")
            truth[start:stop] = side * (stop - start)
    return "".join(truth)
