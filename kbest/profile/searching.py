"""Searches a database with one profile, in two stages that each run on threads.

The first validates and filters blocks of consecutive sequences. The second scores the candidates that remain, in
groups of similar length, which share an HMM and fill its SIMD lanes.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbest import significance
from kbest._support.arrays import Floats
from kbest._support.checks import check_choice
from kbest._support.threads import ordered_map, split_by_cost
from kbest.definitions.alphabet import Alphabet
from kbest.io.hmmer import CUTOFFS
from kbest.profile.alignments import align_query
from kbest.profile.calibration import compute_gumbel_p_values
from kbest.profile.filtering import HmmerFilter
from kbest.profile.options import MODES, Cutoff, Mode
from kbest.profile.parameters import ProfileParameters
from kbest.profile.ranking import Domain, Hit
from kbest.profile.records import Query, RowBlock, Sequences, iter_row_blocks, parse_irregular_rows
from kbest.profile.scoring import DomainRegion, Scorer, classify_lengths, get_lengths

# Cells are residues times columns. A block or a group is some milliseconds of work, to amortize its Python overhead.
_BLOCK_CELLS = 1 << 27
_MAX_BLOCK_RESIDUES = 1 << 20
_GROUP_CELLS = 1 << 24
_HIT_COST = 4  # of a cell, relative to the average; most sequences that pass the filter are hits
_WINDOW_RESIDUES = 1 << 24  # of the candidates that are sorted by length, and so held in memory
_LANE_COUNT = 8
_MAX_LANE_LENGTH = 2048  # The engine scores longer sequences individually.

# Sequences are stored by column, because an object for each would hold the GIL for a tenth of the search.
type _Table = dict[str, NDArray[Any]]


def search_database(
    scorer: Scorer,
    hmmer_filter: HmmerFilter | None,
    sequences: Sequences,
    mode: Mode,
    strands: str,
    domains: bool,
    expected_members: float | None,
    cutoff: Cutoff | None,
    max_evalue: float | None,
    threads: int | None,
) -> list[Hit]:
    """Implement `Profile.search`."""
    profile = scorer.profile
    check_choice("mode", mode, MODES)
    significance.threshold(1, expected_members)  # Validate before the search.
    if cutoff and expected_members is not None:
        raise ValueError("cutoff and expected_members both set the threshold: pass only one")
    if max_evalue is not None and not max_evalue >= 0:
        raise ValueError(f"max_evalue must be at least 0, not {max_evalue}")
    min_bits, min_domain_bits = _get_cutoff_scores(profile, cutoff)
    database_size = 0

    def iter_blocks() -> Iterator[RowBlock]:
        nonlocal database_size
        for block in iter_row_blocks(sequences, min(_BLOCK_CELLS // len(profile), _MAX_BLOCK_RESIDUES)):
            database_size += len(block.rows)
            yield block

    def score_group(numbered_group: tuple[int, _Table]) -> _Table:
        number, group = numbered_group
        if number == 0 and mode == "local":
            scorer.get_calibration(strands)  # Fit it while other threads score.
        # The result omits the sequences, so that memory does not grow with the database's residues.
        group = dict(group)
        residues, queries = group.pop("residues").tolist(), group.pop("query")
        group["bits"], regions = scorer.score_batch(residues, mode, strands, domains)
        group["domains"] = np.fromiter(repeat(()), object, len(residues))
        is_reported = group["bits"] >= min_bits
        for index in filter(is_reported.item, regions):
            query = queries[index] or Query(residues[index], residues[index], None)
            reported = (region for region in regions[index] if region.bits >= min_domain_bits)
            group["domains"][index] = [_align_region(profile, query, region) for region in reported]
        return _select_rows(group, is_reported)

    select_candidates = partial(_select_candidates, profile.alphabet, hmmer_filter, strands)
    group_residues = _GROUP_CELLS / len(profile) / (_HIT_COST if hmmer_filter else 1)
    with closing(ordered_map(select_candidates, iter_blocks(), threads)) as candidates:  # type: ignore[type-var]
        groups = list(ordered_map(score_group, enumerate(_group_candidates(candidates, group_residues)), threads))
    if not any(len(group["bits"]) for group in groups):
        return []

    scored = _concatenate_tables(groups)
    scored = _select_rows(scored, np.lexsort((scored["position"], -scored["bits"])))
    bits = scored["bits"]
    if mode == "local":
        calibration = scorer.get_calibration(strands)
        z, p_values = calibration.compute_z_scores(bits), calibration.compute_p_values(bits)
    else:
        z = _compute_global_z_scores(scorer, strands, bits, scored["residue_count"], threads)
        p_values = compute_gumbel_p_values(z)
    threshold = min_bits if cutoff else significance.threshold(database_size, expected_members)
    scored |= {"z": z, "significant": bits >= threshold, "evalue": database_size * p_values}
    if max_evalue is not None:
        scored = _select_rows(scored, scored["evalue"] <= max_evalue)
    for index, found in enumerate(scored["domains"] if domains else []):
        scored["domains"][index] = tuple(
            domain._replace(evalue=database_size * float(calibration.compute_p_values(domain.bits))) for domain in found
        )
    fields = zip(*(scored[name].tolist() for name in Hit._fields), strict=True)
    return list(map(tuple.__new__, repeat(Hit), fields))  # `Hit(...)` would take three times as long.


def _select_candidates(alphabet: Alphabet, hmmer_filter: HmmerFilter | None, strands: str, block: RowBlock) -> _Table:
    """Validate `block`, and return the sequences that pass the filter. "query" is None for a row of plain residues."""
    queries, rows = parse_irregular_rows(block, alphabet), block.rows
    for offset, query in queries.items():
        rows[offset] = query.residues
    offsets = hmmer_filter.select_candidates(rows, strands) if hmmer_filter else range(len(rows))
    residues = [row.encode() if isinstance(row, str) else row for row in map(rows.__getitem__, offsets)]
    table = {
        "position": block.start + np.array(offsets, np.intp),
        "id": np.fromiter(block.get_names(offsets), object),
        "residues": np.fromiter(residues, object),
        "query": np.fromiter(map(queries.get, offsets), object),
        "residue_count": get_lengths(residues),
    }
    table["length"] = table["residue_count"].copy()
    for index in np.flatnonzero(table["query"]):
        table["length"][index] = len(table["query"][index].row)
    return table


def _group_candidates(candidates: Iterable[_Table], group_residues: float) -> Iterator[_Table]:
    """Yield groups of about `group_residues` that share an HMM. The longest come first, to balance the threads."""
    nonempty = (table for table in candidates if len(table["length"]))
    for tables in split_by_cost(nonempty, lambda table: table["residue_count"].sum(), _WINDOW_RESIDUES):
        window = _concatenate_tables(tables)
        lengths = window["residue_count"]
        order = np.argsort(-lengths, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(classify_lengths(lengths[order]))) + 1):
            size = math.ceil(group_residues / lengths[indices[0]])
            if lengths[indices[-1]] <= _MAX_LANE_LENGTH:
                size += -size % _LANE_COUNT
            for start in range(0, len(indices), size):
                yield _select_rows(window, indices[start : start + size])


def _select_rows(table: _Table, selection: NDArray[Any]) -> _Table:
    return {name: column[selection] for name, column in table.items()}


def _concatenate_tables(tables: list[_Table]) -> _Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _get_cutoff_scores(profile: ProfileParameters, cutoff: Cutoff | None) -> tuple[float, float]:
    """Return the minimum bits of a sequence and of a domain."""
    if cutoff is None:
        return -math.inf, -math.inf
    check_choice("cutoff", cutoff, CUTOFFS)
    if cutoff not in profile.metadata:
        raise ValueError(f"the model {profile.name!r} has no {cutoff} cutoff: use an E-value threshold instead")
    return profile.metadata[cutoff]


def _align_region(profile: ProfileParameters, query: Query, region: DomainRegion) -> Domain:
    best = align_query(profile, query, (region.start, region.stop), region.strand)[0]
    return Domain(region.bits, math.nan, best.start, best.stop, best.strand, best.profile_start, best.profile_stop)


def _compute_global_z_scores(
    scorer: Scorer, strands: str, bits: Floats, lengths: NDArray[np.int64], threads: int | None
) -> Floats:
    """Global scores depend on the length, so the null distribution is fitted to the database itself."""

    def score_decoy(decoy: str) -> float:
        return scorer.score_batch([decoy.encode()], "global", strands).bits.item()

    def score_decoys(decoys: Iterable[str]) -> list[float]:
        return list(ordered_map(score_decoy, decoys, threads))

    background = scorer.profile.background_hmm("global")
    return significance.compute_z_with_decoys(bits, lengths, background, score_decoys)
