"""Selects training sets without homologs of the test proteins, using MMseqs2."""

import math
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from proteins import (
    FOLDS,
    Protein,
    compute_digest,
    read_folds,
    read_olfactory,
    read_scampi,
    read_sequences,
    read_uniprot,
)

MAX_E_VALUE = 1e-3
MAX_REPRESENTATIVE_LENGTH = 600


def select_training_set(
    data_dir: Path, cache_dir: Path, held_out: int | None, *, search_globular: bool = True
) -> list[Protein]:
    """Return the labelled proteins except fold `held_out`, the dual-topology proteins, and homologs of either.

    Globular queries dominate the search time. Their homologs in the other sets all have a helix or a signal peptide, so
    `search_globular=False` can only lower a model's test accuracy.
    """
    folds = read_folds(data_dir)
    others = read_scampi(data_dir) + read_uniprot(data_dir)
    queries = [protein for protein in folds if search_globular or protein.category != "globular"]
    table = cache_dir / ("relatives.tsv" if search_globular else "membrane-relatives.tsv")
    dual = _read_dual_proteins(data_dir)
    homologs = _search_homologs(_index_sequences(queries) | dual, _index_sequences(others), table)
    for name, hits in _search_homologs(dual, _index_sequences(folds), cache_dir / "dual-relatives.tsv").items():
        homologs[name] |= hits
    return _remove_homologs(folds + others, data_dir, held_out, homologs)


def select_distillation_set(
    data_dir: Path, cache_dir: Path, held_out: int | None, candidates: list[Protein]
) -> list[Protein]:
    """Return the `candidates` in the network's training set, and the bacterial ones without a test homolog."""
    bacterial = [protein for protein in candidates if protein.source == "ecoli"]
    queries = _index_sequences(read_folds(data_dir)) | _read_dual_proteins(data_dir)
    homologs = _search_homologs(queries, _index_sequences(bacterial), cache_dir / "bacterial-relatives.tsv")
    allowed = {
        *select_network_training_set(data_dir, cache_dir, held_out),
        *_remove_homologs(bacterial, data_dir, held_out, homologs),
    }
    return [protein for protein in candidates if protein in allowed]


def select_network_training_set(data_dir: Path, cache_dir: Path, held_out: int | None) -> list[Protein]:
    """If `held_out` is a fold, also exclude the olfactory receptors and a fifth of the human anchors."""
    proteins = select_training_set(data_dir, cache_dir, held_out, search_globular=False)
    if held_out is None:
        return proteins
    excluded = {
        *read_olfactory(data_dir),
        *(name for name, fold in assign_anchor_folds(data_dir, cache_dir).items() if fold == held_out),
    }
    return [protein for protein in proteins if protein.id not in excluded]


def select_representatives(data_dir: Path, cache_dir: Path) -> list[Protein]:
    """Return ceil(sqrt(n)) of the n short members of each human cluster."""
    short = {p.id: p for p in read_uniprot(data_dir) if len(p.sequence) <= MAX_REPRESENTATIVE_LENGTH}
    families = (sorted(family & short.keys(), key=compute_digest) for family in _cluster_families(data_dir, cache_dir))
    return [short[name] for family in families for name in family[: math.ceil(len(family) ** 0.5)]]


def assign_anchor_folds(data_dir: Path, cache_dir: Path) -> dict[str, int]:
    """Return a fold for each member of the human clusters that have an N-terminal anchor."""
    anchored = {protein.id for protein in read_uniprot(data_dir) if protein.is_anchored}
    families = [family for family in _cluster_families(data_dir, cache_dir) if family & anchored]
    return {name: int(compute_digest(min(family)), 16) % len(FOLDS) for family in families for name in family}


def compute_family_sizes(data_dir: Path, cache_dir: Path) -> dict[str, int]:
    """Return the size of each human protein's cluster, for down-weighting large families."""
    return {name: len(family) for family in _cluster_families(data_dir, cache_dir) for name in family}


def _remove_homologs(
    proteins: list[Protein], data_dir: Path, held_out: int | None, homologs: dict[str, set[str]]
) -> list[Protein]:
    tested = _read_dual_proteins(data_dir) | _index_sequences(
        [protein for protein in read_folds(data_dir) if protein.fold == held_out]
    )
    excluded = {hit for name in tested for hit in homologs[name]}
    # The search can miss a very short or repetitive sequence, even against itself.
    copies = set(tested.values())
    return [protein for protein in proteins if protein.id not in excluded and protein.sequence not in copies]


def _read_dual_proteins(data_dir: Path) -> dict[str, str]:
    return read_sequences(data_dir / "proteins" / "dual-topology.fasta")


def _cluster_families(data_dir: Path, cache_dir: Path) -> list[set[str]]:
    table = cache_dir / "families.tsv"
    if not table.exists():
        with tempfile.TemporaryDirectory() as directory:
            fasta = _write_fasta(_index_sequences(read_uniprot(data_dir)), Path(directory, "human.fasta"))
            _run_mmseqs("easy-cluster", fasta, Path(directory, "out"), directory, "-c", 0.5, "-s", 4)
            table.write_text(Path(directory, "out_cluster.tsv").read_text())
    return list(_read_pairs(table).values())


def _search_homologs(queries: dict[str, str], targets: dict[str, str], table: Path) -> dict[str, set[str]]:
    if not table.exists():
        with tempfile.TemporaryDirectory() as directory:
            query_file = _write_fasta(queries, Path(directory, "queries.fasta"))
            target_file = _write_fasta(targets, Path(directory, "targets.fasta"))
            hits = Path(directory, "hits.tsv")
            options = ("-s", 7.5, "-e", MAX_E_VALUE, "--max-seqs", 2000, "--format-output", "qheader,theader")
            _run_mmseqs("easy-search", query_file, target_file, hits, directory, *options)
            table.write_text(hits.read_text())
    return _read_pairs(table)


def _run_mmseqs(*arguments: object) -> None:
    subprocess.run(["mmseqs", *map(str, arguments), "--threads", "1", "-v", "1"], check=True)


def _index_sequences(proteins: list[Protein]) -> dict[str, str]:
    return {protein.id: protein.sequence for protein in proteins}


def _write_fasta(sequences: dict[str, str], path: Path) -> Path:
    # MMseqs2 truncates an ID such as sp|P23895|EMRE_ECOLI to its accession.
    path.write_text("".join(f">{name.replace('|', '~')}\n{x}\n" for name, x in sequences.items()))
    return path


def _read_pairs(table: Path) -> dict[str, set[str]]:
    pairs = defaultdict(set)
    for line in table.read_text().replace("~", "|").splitlines():
        first, second = line.split()
        pairs[first].add(second)
    return pairs
