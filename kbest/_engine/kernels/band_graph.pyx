"""Builds the layout of a left-to-right graph; see band_graph.pxd."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memset

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.scores cimport ColumnMap
from kbest._engine.trellis.trellis cimport Trellis

from weakref import WeakKeyDictionary

import numpy as np

cdef object band_graphs = WeakKeyDictionary()


@cython.final
cdef class DiagonalGraph:
    def __init__(self, Graph graph, ColumnMap column_map, bint backward):
        cdef Py_ssize_t m = graph.n_states, stride = (m + BAND_BLOCK - 1) & -BAND_BLOCK, j, state
        cdef const double* entry = <double*>get_data_pointer(graph.arrays.end if backward else graph.arrays.start)
        cdef const double* exit = <double*>get_data_pointer(graph.arrays.start if backward else graph.arrays.end)
        self.stride = stride
        reserve_capacity(&self.weights, (N_DIAGONALS + 2) * stride, sizeof(double))
        reserve_capacity(&self.columns, stride, sizeof(int32_t))
        self.entry, self.exit = self.weights + N_DIAGONALS * stride, self.weights + (N_DIAGONALS + 1) * stride
        for j in range((N_DIAGONALS + 2) * stride):
            self.weights[j] = -INFINITY
        for j in range(m):
            state = m - 1 - j if backward else j
            self.entry[j], self.exit[j] = entry[state], exit[state]
            self.columns[j] = column_map.used_columns[column_map.column_index[state]]
        for j in range(m, stride):
            self.columns[j] = self.columns[m - 1]
        store_edges(self, graph, backward)
        index_pairs(self)
        reserve_capacity(&self.weighted_blocks, stride // BAND_BLOCK, sizeof(int32_t))
        cdef int32_t weighted_block = -1
        for j in range(stride):
            if self.weights[j] or self.weights[stride + j]:
                weighted_block = j // BAND_BLOCK
            self.weighted_blocks[j // BAND_BLOCK] = weighted_block

    def __dealloc__(self):
        release_array(self.weights)
        release_array(self.weighted_blocks)
        release_array(self.columns)
        release_array(self.pair_offsets)
        release_array(self.row_columns)
        release_array(self.long_edges)
        release_array(self.long_indptr)


cdef int index_pairs(DiagonalGraph self) except -1:
    """Fill `pair_offsets` and `row_columns`, with a hash table that uses linear probing."""
    cdef Py_ssize_t mask = 1, pair, slot
    cdef uint64_t key
    while mask < self.stride:
        mask = 2 * mask + 1
    offsets = np.zeros(mask + 1, np.int32)
    cdef int32_t* stops = <int32_t*>get_data_pointer(offsets)  # by slot: its pair's offset + 2, or 0 if it is empty
    reserve_capacity(&self.pair_offsets, self.stride // 2, sizeof(int32_t))
    reserve_capacity(&self.row_columns, self.stride, sizeof(int32_t))
    cdef const uint64_t* keys = <uint64_t*>self.columns
    cdef uint64_t* row_keys = <uint64_t*>self.row_columns
    for pair in range(self.stride // 2):
        key = keys[pair]
        slot = (key * 0x9E3779B97F4A7C15ULL) >> 32 & mask
        while stops[slot] and row_keys[stops[slot] // 2 - 1] != key:
            slot = (slot + 1) & mask
        if not stops[slot]:
            row_keys[self.row_length // 2] = key
            stops[slot] = self.row_length = self.row_length + 2
        self.pair_offsets[pair] = stops[slot] - 2
    return 0


cdef inline LongEdge orient_edge(Graph graph, Py_ssize_t e, Py_ssize_t target, bint backward) noexcept:
    if backward:
        return LongEdge(graph.n_states - 1 - target, graph.n_states - 1 - graph.source[e], graph.weight[e])
    return LongEdge(graph.source[e], target, graph.weight[e])


cdef int store_edges(DiagonalGraph self, Graph graph, bint backward) except -1:
    """Fill the diagonals, and sort the other edges by source with a counting sort."""
    cdef Py_ssize_t m = graph.n_states, j, e, estimated_ns = 0
    cdef LongEdge edge
    reserve_capacity(&self.long_indptr, m + 2, sizeof(int64_t))
    memset(self.long_indptr, 0, (m + 2) * sizeof(int64_t))
    for j in range(m):
        for e in range(graph.indptr[j], graph.indptr[j + 1]):
            edge = orient_edge(graph, e, j, backward)
            if edge.target - edge.source < N_DIAGONALS:
                self.weights[(edge.target - edge.source) * self.stride + edge.target] = edge.weight
            else:
                self.long_indptr[edge.source + 2] += 1
        poll_interrupt(&estimated_ns, 4 * (graph.indptr[j + 1] - graph.indptr[j]))
    for j in range(m):
        self.long_indptr[j + 2] += self.long_indptr[j + 1]
    reserve_capacity(&self.long_edges, self.long_indptr[m + 1] + 1, sizeof(LongEdge))
    for j in range(m if self.long_indptr[m + 1] else 0):
        for e in range(graph.indptr[j], graph.indptr[j + 1]):
            edge = orient_edge(graph, e, j, backward)
            if edge.target - edge.source >= N_DIAGONALS:
                self.long_edges[self.long_indptr[edge.source + 1]] = edge
                self.long_indptr[edge.source + 1] += 1
        poll_interrupt(&estimated_ns, 4 * (graph.indptr[j + 1] - graph.indptr[j]))
    return 0


@cython.final
cdef class BandGraph:
    def __init__(self, Graph graph, ColumnMap column_map):
        cdef Py_ssize_t m = graph.n_states, j, e
        self.forward, self.backward = DiagonalGraph(graph, column_map, False), DiagonalGraph(graph, column_map, True)
        reserve_capacity(&self.steps_left, m, sizeof(double))
        cdef double* steps = self.steps_left
        self.min_steps, self.max_weight, self.max_start, self.max_end = INFINITY, -INFINITY, -INFINITY, -INFINITY
        for j in range(m):
            steps[j] = 0 if self.forward.exit[j] > -INFINITY else INFINITY
            self.max_start = max(self.max_start, self.forward.entry[j])
            self.max_end = max(self.max_end, self.forward.exit[j])
        for j in range(m - 1, -1, -1):
            if self.forward.entry[j] > -INFINITY:
                self.min_steps = min(self.min_steps, steps[j])
            for e in range(graph.indptr[j], graph.indptr[j + 1]):
                steps[graph.source[e]] = min(steps[graph.source[e]], steps[j] + 1)
                self.max_weight = max(self.max_weight, graph.weight[e])
        for j in range(1, m):
            steps[j] = min(steps[j], steps[j - 1])
        count_ambiguous_edges(self, m, column_map)

    def __dealloc__(self):
        release_array(self.steps_left)


cdef int count_ambiguous_edges(BandGraph self, Py_ssize_t m, ColumnMap column_map) except -1:
    cdef DiagonalGraph graph = self.forward
    cdef Py_ssize_t j, i, target, index, degree
    owners = np.zeros(column_map.n_used, np.int32)
    cdef int32_t* last_source = <int32_t*>get_data_pointer(owners)  # by column: 1 + the last source that led to it
    for j in range(m):
        degree = 0
        for i in range(N_DIAGONALS + graph.long_indptr[j + 1] - graph.long_indptr[j]):
            target = j + i if i < N_DIAGONALS else graph.long_edges[graph.long_indptr[j] + i - N_DIAGONALS].target
            if i < N_DIAGONALS and (target >= m or graph.weights[i * graph.stride + target] == -INFINITY):
                continue
            index = column_map.column_index[target]
            degree += i > 0 and (last_source[index] == j + 1 or graph.columns[j] < 0 or graph.columns[target] < 0)
            last_source[index] = j + 1
        self.n_ambiguous_sources += degree > 0
        self.max_ambiguous_degree = max(self.max_ambiguous_degree, degree)
    return 0


cdef class BandStep:
    cdef double advance_column(
        self, DiagonalGraph graph, double* column, const double* row, Py_ssize_t low, Py_ssize_t high, bint is_sum
    ) noexcept nogil:
        return -INFINITY


cdef bint is_left_to_right(Graph graph) noexcept:
    cdef Py_ssize_t j
    for j in range(graph.n_states):
        if graph.indptr[j + 1] > graph.indptr[j] and graph.source[graph.indptr[j + 1] - 1] > j:
            return False
    return True


cdef BandGraph get_band_graph(Trellis trellis):
    cdef Graph graph = trellis.graph
    band_graph = band_graphs.get(graph, False)
    if band_graph is False:
        band_graph = band_graphs[graph] = BandGraph(graph, trellis.column_map) if is_left_to_right(graph) else None
    return band_graph
