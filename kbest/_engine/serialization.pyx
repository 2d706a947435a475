"""Converts a trellis to and from a dict of arrays, which a pickled result stores in order to compute probabilities.

The model's arrays in the dict are the same objects for every input, so a pickle stores them once.
"""

from libc.string cimport memcpy

from kbest._engine.pathset cimport get_index_width, write_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.expanded cimport ExpandedColumnMap, is_expanded
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.scores cimport ColumnMap, ComputedScores, SymbolTable, get_matrix_score, get_row_index
from kbest._engine.trellis.trellis cimport Trellis, has_symbols

from weakref import WeakKeyDictionary

import numpy as np

from kbest._engine.kernels.weights import skip_layout
from kbest._engine.trellis.graph import GraphArrays
from kbest._engine.trellis.lattice import create_lattice_trellis
from kbest._engine.trellis.logit_steps import Logit, LogitSteps
from kbest._engine.trellis.reader import ScoreReader, SymbolReader
from kbest._support.limits import require_memory

cdef object table_cache = WeakKeyDictionary()  # by graph: its last SymbolTable, and the serialized form


def serialize_trellis(Trellis trellis):
    """Return the input of `trellis` as a dict, in about the size that the caller passed. The keys are pickled."""
    cdef ColumnMap column_map = trellis.column_map
    cdef Py_ssize_t m = trellis.base.n_states, t
    fields = {"graph": tuple(trellis.base.arrays), "steps": trellis.steps, "mask": trellis.mask}
    if trellis.by_step.computed != NULL:
        steps = trellis.steps
        fields.update(steps=None, logit=steps.logit.arguments, logit_input=(steps.covariates, steps.base_edges))
    if trellis.graph is not trellis.base:
        fields["product"] = tuple(trellis.graph.arrays)
    if trellis.windows != NULL:  # The only banded trellis in a result is a lattice's or a Dag's.
        fields["offsets"] = np.array([trellis.windows[t].low for t in range(trellis.length)] + [m], np.int32)
        fields["scores"] = serialize_scores(trellis, 1)[0]
    elif has_symbols(trellis):
        fields.update(table=serialize_table(trellis), codes=serialize_codes(trellis))
    elif trellis.matrix.cells == NULL:
        fields.update(length=trellis.length, compute=(<ComputedScores>column_map).compute)
        fields["columns"] = (
            column_map.buffers[0].take(column_map.buffers[1][:m], mode="clip") if column_map.shared else None
        )
    else:
        fields["scores"] = serialize_scores(trellis, trellis.length)
        fields["columns"] = None if column_map.column_index == NULL else column_map.buffers[1][:m]
    if is_expanded(trellis):
        fields["runs"] = (<ExpandedColumnMap>column_map).run_offsets
    return fields


def deserialize_trellis(dict fields):
    """Return a trellis with the same paths and scores. Pickles of 0.3 lack the optional keys."""
    cdef Graph graph = Graph(GraphArrays(*fields["graph"]))
    cdef Trellis trellis
    if "offsets" in fields:
        skip_layout(graph)
        scores = np.zeros(graph.n_states)
        scores[graph.arrays.label >= 0] = fields["scores"]  # a Dag's silent states have no stored score
        return create_lattice_trellis(graph, fields["offsets"], scores, 0)
    if "table" in fields:
        table = SymbolTable(graph, *fields["table"], [-1] * 256)
        trellis = SymbolReader(graph, table, np.int32).read(fields["codes"], False)
    elif "runs" in fields:
        runs = fields["runs"]
        column_map = ExpandedColumnMap(graph, runs, fields["columns"][runs[:len(runs) - 1]])
        trellis = ScoreReader(graph, column_map, None).read(fields["scores"], False)
    else:
        reader = ScoreReader(graph, ColumnMap(graph, fields.get("columns")), None)
        if "compute" in fields:
            trellis = reader.create_computed_trellis(fields["length"], fields["compute"])
        else:
            trellis = reader.read(fields["scores"], False)
    if "product" in fields:
        trellis.graph = Graph(GraphArrays(*fields["product"]))
    trellis = trellis if fields.get("mask") is None else trellis.with_mask(fields["mask"])
    if "logit" in fields:
        return trellis.with_step_weights(LogitSteps(Logit(*fields["logit"]), *fields["logit_input"]))
    return trellis if fields["steps"] is None else trellis.with_step_weights(fields["steps"])


cdef tuple serialize_table(Trellis trellis):
    cdef SymbolTable table = <SymbolTable>trellis.column_map
    cached = table_cache.get(trellis.base)
    if cached is not None and cached[0] is table:
        return cached[1]
    rows = np.empty((table.n_rows - 1, trellis.base.stride))
    memcpy(get_data_pointer(rows), table.linear, rows.nbytes)
    if table.underflows:  # `linear` has 0 for the smallest probabilities
        logs = np.empty_like(rows)
        memcpy(get_data_pointer(logs), table.logs, rows.nbytes)
        np.exp(logs, out=rows, where=rows == 0)
    cdef Py_ssize_t n_symbols = 0  # chosen to select the same kernels as the original table, and so the same rounding
    while (
        n_symbols < len(rows)
        and not 0 < table.active.max_active < table.active.indptr[n_symbols + 1] - table.active.indptr[n_symbols]
    ):
        n_symbols += 1
    table_cache[trellis.base] = cached = table, (rows[:, :trellis.base.n_states].T.copy(), n_symbols)
    return cached[1]


cdef object serialize_codes(Trellis trellis):
    cdef int width = get_index_width((<SymbolTable>trellis.column_map).n_rows)
    codes = np.empty(trellis.length, f"u{width}")
    cdef void* out = get_data_pointer(codes)
    cdef Py_ssize_t t, estimated_ns = 0
    for t in range(trellis.length):
        write_state(out, width, t, get_row_index(&trellis.matrix.rows, t))
        poll_interrupt(&estimated_ns, 1)
    return codes


cdef object serialize_scores(Trellis trellis, Py_ssize_t row_count):
    """Copy the columns that the model reads, in the input's dtype."""
    cdef Py_ssize_t width = trellis.column_map.n_used, t, column, estimated_ns = 0
    cdef bint is_float32 = trellis.matrix.is_float32
    require_memory((4.0 if is_float32 else 8.0) * row_count * width, "pickle paths.drop_input() instead")
    scores = np.empty((row_count, width), np.float32 if is_float32 else np.float64)
    cdef void* out = get_data_pointer(scores)
    for t in range(row_count):
        for column in range(width):
            if is_float32:
                (<float*>out)[t * width + column] = <float>get_matrix_score(
                    &trellis.matrix, trellis.column_map, t, column
                )
            else:
                (<double*>out)[t * width + column] = get_matrix_score(&trellis.matrix, trellis.column_map, t, column)
        poll_interrupt(&estimated_ns, width)
    return scores
