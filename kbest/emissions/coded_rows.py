"""The E step on discrete inputs with few distinct rows. Each distinct row is a symbol, so it is evaluated only once."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import numpy as np

from kbest._engine.forward_backward.emission_counts import SymbolCounts
from kbest._engine.trellis.graph import Graph
from kbest._engine.trellis.reader import SymbolReader
from kbest._engine.trellis.scores import SymbolTable
from kbest._support.arrays import Array
from kbest._support.predicates import is_in_range
from kbest.emissions import blocks
from kbest.emissions.family import Family
from kbest.emissions.reader import ConcatenatedInputs
from kbest.inference.expected_counts import FlatCounts, compute_expected_counts

MIN_CODED_POSITIONS = 1000  # below it, coding costs more than it saves

_KEY_BITS = 16
_MIN_POSITIONS_PER_CODE = 4
_MAX_TABLE_CELLS = 1 << 20
_BLOCK_LENGTH = 1 << 13
_CHUNK_POSITIONS = 1 << 14
_MIN_LOG_PROBABILITY = -700.0  # below it, a table of probabilities underflows
_NO_ASCII_CODES = [-1] * 256


class CodedRows(NamedTuple):
    """Input i is `distinct_rows[codes[i]]`."""

    distinct_rows: Array
    codes: list[Array]


def supports_coding(family: Family) -> bool:
    """Return whether a row of `family` is a few bits, or one count."""
    max_width = {"binary": _KEY_BITS, "counts": 1}.get(family.values, 0)
    return family.n_tracks <= max_width and type(family).read is Family.read and set(family.supports) == {family.values}


def encode_rows(family: Family, groups: Iterable[ConcatenatedInputs]) -> CodedRows | None:
    """Return None if a value is missing or large, or if too many rows are distinct."""
    powers, is_present = 2.0 ** np.arange(family.n_tracks), np.zeros(1 << _KEY_BITS, bool)
    parts = []
    for rows, offsets in groups:
        if type(rows) is not np.ndarray or int(rows.max()) >= len(is_present):
            return None
        keys = np.empty(len(rows), np.uint16)
        for start in range(0, len(rows), _BLOCK_LENGTH):
            block = slice(start, start + _BLOCK_LENGTH)
            keys[block] = family.as_block(rows[block]) @ powers
            is_present[keys[block]] = True
        parts.append((keys, offsets))
    distinct = is_present.nonzero()[0]
    position_count = sum(len(keys) for keys, _ in parts)
    if len(distinct) > min(position_count // _MIN_POSITIONS_PER_CODE, _MAX_TABLE_CELLS // len(family)):
        return None
    key_codes = np.zeros(distinct[-1] + 1, np.uint8 if len(distinct) < 256 else np.int32)
    key_codes[distinct] = np.arange(len(distinct))
    codes = []
    for keys, offsets in parts:
        group_codes = key_codes[keys]
        codes += [group_codes[start:stop] for start, stop in itertools.pairwise(offsets)]
    rows = distinct[:, None] if family.n_tracks == 1 else distinct[:, None] >> np.arange(family.n_tracks) & 1
    return CodedRows(rows.astype(float), codes)


def compute_coded_counts(
    graph: Graph, family: Family, distribution_indices: Array, inputs: CodedRows, weights: Array, threads: int
) -> FlatCounts | None:
    """Return the expected counts with `family`'s statistics, or None if its densities do not fit a table."""
    densities = blocks.compute_log_densities(family, inputs.distinct_rows)
    if not is_in_range(densities[densities != -np.inf], _MIN_LOG_PROBABILITY, 1e-9):
        return None
    table = SymbolTable(graph, np.exp(densities).T[distribution_indices], len(densities), _NO_ASCII_CODES)
    reader, chunks, start = SymbolReader(graph, table, np.asarray), [], 0
    while start < len(inputs.codes):
        chunks.append(reader.read_chunk(inputs.codes, None, start, False, _reject_codes, 0, 1 / _CHUNK_POSITIONS))
        start += chunks[-1].count
    counts = compute_expected_counts(graph, chunks, weights, lambda _: SymbolCounts(graph, table), threads)
    by_state = functools.reduce(operator.iadd, [sink.counts for sink in counts.sinks]) * counts.sink_scale
    if len(family) < graph.n_states:
        by_state = by_state @ (distribution_indices[:, None] == np.arange(len(family)))
    statistics = blocks.compute_statistics(family, inputs.distinct_rows, by_state)
    return FlatCounts(np.concatenate(counts[:3]), statistics, counts.log_likelihoods)


def _reject_codes(index: int) -> NoReturn:
    raise AssertionError(f"the codes of input {index} are not rows of the table")
