"""A lattice as a banded trellis: one state per candidate, and each position's band is its own candidates."""

from cpython.buffer cimport PyBuffer_Release
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.predecessors cimport PredecessorLists, create_lists, is_float_array
from kbest._engine.trellis.reader cimport try_get_buffer
from kbest._engine.trellis.scores cimport ColumnMap, RowIndex, ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

from kbest._engine.trellis.graph import create_graph
from kbest._support.limits import MAX_EDGES, MAX_SCORE, MAX_STATES, require_memory

cdef double max_score = MAX_SCORE


cdef inline double read_float(const Py_buffer* view, Py_ssize_t offset) noexcept:
    cdef const char* cell = <const char*>view.buf + offset
    return (<const float*>cell)[0] if view.itemsize == sizeof(float) else (<const double*>cell)[0]


def read_steps(list scores, list transitions):
    """Return (offsets, scores, score offset, predecessor lists), or None unless all are valid float arrays.

    The states of step t start at offsets[t]. Each step's maximum score is subtracted, and added to the score offset.
    """
    offsets = np.empty(len(scores) + 1, np.int32)
    cdef int32_t* offset = <int32_t*>get_data_pointer(offsets)
    cdef Py_ssize_t n_cells = 0, size = 0, previous_size, t, estimated_ns = 0
    cdef double max_edges = 0
    offset[0] = 0
    for t in range(len(scores)):
        try:
            previous_size, size = size, len(scores[t])
        except TypeError:
            return None
        n_cells += size
        max_edges += <double>previous_size * size
        offset[t + 1] = <int32_t>n_cells
    if n_cells > MAX_STATES or max_edges > MAX_EDGES:
        raise ValueError(
            f"the lattice has {n_cells:,} candidates and {max_edges:,.0f} transitions, but the limits are "
            f"{MAX_STATES:,} and {MAX_EDGES:,}: pass fewer candidates at each step"
        )
    require_memory(40 * max_edges, "pass fewer candidates at each step")
    cells = np.empty(n_cells)
    cdef double* cell = <double*>get_data_pointer(cells)
    cdef PredecessorLists lists = create_lists(n_cells)
    lists.reserve_edges(<Py_ssize_t>max_edges)
    cdef double score_offset = 0, error = 0, step_max
    cdef Py_buffer view
    cdef bint valid
    for t in range(len(scores)):
        if not try_get_buffer(scores[t], &view):
            return None
        valid = read_step_scores(&view, offset[t + 1] - offset[t], cell + offset[t], &step_max)
        PyBuffer_Release(&view)
        if valid and t:
            if not try_get_buffer(transitions[t - 1], &view):
                return None
            try:
                valid = (
                    is_float_array(&view, 2) and view.shape[0] == offset[t] - offset[t - 1]
                    and view.shape[1] == offset[t + 1] - offset[t]
                    and lists.append_matrix(&view, offset[t - 1], offset[t])
                )
            finally:
                PyBuffer_Release(&view)
        if not valid:
            return None
        add_compensated(&score_offset, &error, step_max)
        poll_interrupt(&estimated_ns, 200 + 50 * (offset[t + 1] - offset[t]))
    score_offset += error if score_offset > -INFINITY else 0
    return offsets, cells, score_offset, lists


cdef bint read_step_scores(const Py_buffer* view, Py_ssize_t size, double* out, double* step_max) noexcept:
    cdef Py_ssize_t j
    if not is_float_array(view, 1) or view.shape[0] != size:
        return False
    cdef double score, largest = -INFINITY
    for j in range(size):
        score = out[j] = read_float(view, j * view.strides[0])
        if not score < max_score:
            return False
        largest = max(largest, score)
    step_max[0] = largest = largest if largest > -INFINITY else 0
    for j in range(size):
        out[j] -= largest
    return True


def index_candidates(offsets):
    """Return each candidate's index within its step, and the maximum number of candidates of a step."""
    cdef const int32_t* offset = <int32_t*>get_data_pointer(offsets)
    cdef Py_ssize_t length = len(offsets) - 1, max_size = 0, t, j
    indices = np.empty(offset[length], np.int32)
    cdef int32_t* index = <int32_t*>get_data_pointer(indices)
    for t in range(length):
        max_size = max(max_size, offset[t + 1] - offset[t])
        for j in range(offset[t], offset[t + 1]):
            index[j] = j - offset[t]
    return indices, max_size


def create_lattice_graph(PredecessorLists lists, offsets, labels):
    """Return the graph whose paths start at a candidate of the first step, and end at one of the last."""
    cdef const int32_t* offset = <int32_t*>get_data_pointer(offsets)
    cdef Py_ssize_t m = lists.n_states, first_stop = offset[1], last_start = offset[len(offsets) - 2], j
    starts, ends = np.empty(m), np.empty(m)
    cdef double* start = <double*>get_data_pointer(starts)
    cdef double* end = <double*>get_data_pointer(ends)
    for j in range(m):
        start[j], end[j] = 0 if j < first_stop else -INFINITY, 0 if j >= last_start else -INFINITY
    return create_graph(lists, starts, ends, labels)


def create_lattice_trellis(Graph graph, offsets, scores, double score_offset):
    """Return a banded trellis in which all positions share one row, `scores`."""
    cdef Trellis trellis = Trellis.__new__(Trellis)
    trellis.graph, trellis.base, trellis.column_map, trellis.length = graph, graph, ColumnMap(graph), len(offsets) - 1
    trellis.matrix = ScoreMatrix(
        <char*>get_data_pointer(scores), NULL, RowIndex(NULL, NULL, NULL), 0, sizeof(double), graph.n_states, False,
        False,
    )
    trellis.owner, trellis.matrix_offset = scores, score_offset
    return trellis.with_band(offsets[:trellis.length], offsets[1:])
