"""The column map of a semi-Markov model; see expanded.pxd."""

from libc.stdint cimport int32_t
from libc.string cimport memset

from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.scores cimport ColumnMap
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np


cdef class ExpandedColumnMap(ColumnMap):
    def __init__(self, Graph graph, run_offsets, columns=None):
        """`columns` gives the column of each model state. By default, that is the state's index."""
        self.n_model_states = len(run_offsets) - 1
        self.run_offsets = np.ascontiguousarray(run_offsets, np.int32)
        self.model_states = np.repeat(np.arange(self.n_model_states, dtype=np.int32), np.diff(run_offsets))
        self.offsets = <int32_t*>get_data_pointer(self.run_offsets)
        self.model_state = <int32_t*>get_data_pointer(self.model_states)
        padded_states = np.zeros(graph.n_states, np.int32)
        padded_states[:len(self.model_states)] = self.model_states
        ColumnMap.__init__(self, graph, padded_states if columns is None else columns[padded_states])
        if columns is None:
            self.shared, self.n_columns = False, self.n_model_states


cdef void sum_by_model_state(Trellis trellis, const double* column, double* out) noexcept nogil:
    cdef const int32_t* offsets = (<ExpandedColumnMap>trellis.column_map).offsets
    cdef const int32_t* model_state = (<ExpandedColumnMap>trellis.column_map).model_state
    cdef Py_ssize_t m = (<ExpandedColumnMap>trellis.column_map).n_model_states, j
    memset(out, 0, m * sizeof(double))
    if trellis.graph.origin == NULL:
        for j in range(m):
            if not trellis.graph.rank[offsets[j]]:
                out[j] = sum_values(column + offsets[j], offsets[j + 1] - offsets[j])
        return
    for j in range(trellis.graph.n_states):
        if not trellis.graph.rank[j]:
            out[model_state[trellis.graph.origin[j]]] += column[j]


cdef inline double sum_values(const double* values, Py_ssize_t count) noexcept nogil:
    cdef double a = 0, b = 0, c = 0, d = 0  # four accumulators shorten the dependency chain
    cdef Py_ssize_t i
    for i in range(0, count - 3, 4):
        a, b, c, d = a + values[i], b + values[i + 1], c + values[i + 2], d + values[i + 3]
    for i in range(count // 4 * 4, count):
        a += values[i]
    return (a + b) + (c + d)
