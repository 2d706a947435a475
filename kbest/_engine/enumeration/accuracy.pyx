"""Maximum expected accuracy decoding: the feasible labelling with the largest sum of gains.

This is the Viterbi recurrence on the gains. A score such as -1e4 leaves an edge legal but with probability 0 in
float64, so an edge is infeasible if it scores LOG_UNDERFLOW_GAP below its cell's best edge in the Viterbi table.

The vector kernels first solve the relaxed problem, which allows every edge. If its traceback needs an infeasible edge,
a scalar pass over the feasible edges replaces it.

A caller that knows log Z saves the Viterbi table: a path within LOG_UNDERFLOW_GAP of log Z has only feasible edges,
since a better prefix would otherwise give a path above log Z. So the relaxed solution only needs to be scored.
"""

from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.failure cimport diagnose_failure, has_precision_loss
from kbest._engine.kernels.interface cimport LOG_PERIOD
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.support.float_limits cimport LOG_UNDERFLOW_GAP
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport PADDING_CELLS, RowView, get_emission_score
from kbest._engine.trellis.scores cimport RowIndex
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, get_final_edges, get_incoming_edges

from weakref import WeakKeyDictionary

import numpy as np

from kbest._engine.kernels.weights import reweight_graph

cdef enum:
    MAX_STORED_CELLS = 1 << 19  # a longer input is checkpointed, and its blocks are recomputed
    GAIN_BLOCK_CELLS = 2048     # fits the L1 cache

cdef double MAX_LOG_Z = 1e9  # in magnitude; below it, a path's score has a rounding error far below 1
cdef object zero_weight_graphs = WeakKeyDictionary()


cdef class AccuracySearch:
    def __dealloc__(self):
        release_array(self.rows)
        release_array(self.run_ends)
        release_array(self.sums)
        release_array(self.checkpoints)

    cdef int bind_trellis(self, Trellis trellis, Graph zero_weight_graph) except -1:
        cdef Py_ssize_t n = trellis.length, m = trellis.graph.n_states, j
        cdef const int32_t* label = trellis.graph.label
        self.trellis, self.table, self.stride = trellis, None, trellis.graph.stride
        self.block_length = min(max(MAX_STORED_CELLS // self.stride, <Py_ssize_t>sqrt(n)), n)
        reserve_capacity(&self.run_ends, m, sizeof(int32_t))
        for j in range(m - 1, -1, -1):
            self.run_ends[j] = self.run_ends[j + 1] if j + 1 < m and label[j + 1] == label[j] else j + 1
        if zero_weight_graph is None:
            self.relaxed_driver = None
            return 0
        if self.relaxed_driver is None:
            self.relaxed_driver = RecursionDriver()
        return self.relaxed_driver.bind_graph(zero_weight_graph, MAX_PLUS, False)

    cdef int decode_labels(self, const double* gains, double log_z, int32_t* labels) except -1 nogil:
        self.gains = gains
        if fabs(log_z) < MAX_LOG_Z and is_directly_scorable(self.trellis):
            if trace_relaxed_path(self, labels) >= log_z - LOG_UNDERFLOW_GAP + 1:
                return 0
        with gil:
            self.table = CheckpointedTable()
            self.table.bind_graph(self.trellis.graph, MAX_PLUS)
        self.table.fill_columns(self.trellis, 0, 0)
        cdef double score = self.table.compute_score(self.trellis)
        if score == -INFINITY or has_precision_loss(self.trellis, score):
            with gil:
                raise diagnose_failure(self.trellis)
        while not find_labels(self, labels):
            with gil:
                self.relaxed_driver = None
        return 0


def decode_max_accuracy(Trellis trellis, gains, double log_z=INFINITY):
    """Return the label index at each position. `gains` is (n, labels). `log_z` may be any upper bound on log Z."""
    cdef AccuracySearch search = AccuracySearch()
    labels = np.empty(trellis.length, np.int32)
    cdef const double* gain = <double*>get_data_pointer(gains)
    cdef int32_t* label = <int32_t*>get_data_pointer(labels)
    search.bind_trellis(trellis, get_zero_weight_graph(trellis.graph))
    with nogil:
        search.decode_labels(gain, log_z, label)
    return labels


cdef Graph get_zero_weight_graph(Graph graph):
    cdef Graph reweighted = zero_weight_graphs.get(graph)
    if reweighted is None and not graph.varying:
        start = np.where(graph.arrays.start > -np.inf, 0.0, -np.inf)
        reweighted = reweight_graph(graph, np.zeros(graph.n_edges), start, np.zeros(graph.n_states))
        zero_weight_graphs[graph] = reweighted
    return reweighted


cdef inline bint is_directly_scorable(Trellis trellis) noexcept nogil:
    """Return whether each step of a path is one stored weight and one stored emission score."""
    return not (
        trellis.graph.varying or trellis.graph.n_silent or trellis.matrix.cells == NULL or trellis.matrix.has_offsets
        or trellis.windows != NULL
    )


cdef double trace_relaxed_path(AccuracySearch self, int32_t* label) except? -1 nogil:
    """Fill `label` from the path with the maximum gain, whatever its emission scores. Return that path's score."""
    sum_all_blocks(self)
    cdef EdgeList edges = get_final_edges(self.trellis)
    cdef const int32_t* origin = self.trellis.graph.origin
    cdef const double* sums
    cdef double score = self.trellis.matrix_offset
    cdef Py_ssize_t state, best, e
    while edges.count and edges.column >= 0:
        if edges.column < self.start:
            sum_block(self, edges.column // self.block_length)
        sums, best = get_sums(self, edges.column), 0
        for e in range(1, edges.count):
            best = e if sums[edges.source[e]] > sums[edges.source[best]] else best
        state = edges.source[best]
        score += edges.weight[best]
        score += get_emission_score(self.trellis, edges.column, state if origin == NULL else origin[state], 0)
        label[edges.column] = self.trellis.graph.label[state]
        edges = get_incoming_edges(self.trellis, edges.column, state)
    return score + edges.weight[0] if edges.count else -INFINITY


cdef int sum_all_blocks(AccuracySearch self) except -1 nogil:
    cdef Py_ssize_t last = (self.trellis.length - 1) // self.block_length, stride = self.stride, block_index
    reserve_capacity(&self.rows, max(GAIN_BLOCK_CELLS, stride) + PADDING_CELLS, sizeof(double))
    reserve_capacity(&self.sums, (self.block_length + 1) * stride, sizeof(double))
    reserve_capacity(&self.checkpoints, (last + 1) * stride, sizeof(double))
    if self.relaxed_driver is not None:
        self.relaxed_driver.begin_pass(self.trellis, 0)
    for block_index in range(last + 1):
        if block_index:
            memcpy(
                self.checkpoints + block_index * stride, self.sums + self.block_length * stride, stride * sizeof(double)
            )
        sum_block(self, block_index)
    return 0


cdef bint find_labels(AccuracySearch self, int32_t* label) except -1 nogil:
    """Fill `label`. Return False if the relaxed solution uses an infeasible edge."""
    sum_all_blocks(self)
    cdef Py_ssize_t state, e
    cdef EdgeList edges = get_final_edges(self.trellis)
    cdef const double* sums
    while edges.column >= 0:
        if edges.column < self.start:
            sum_block(self, edges.column // self.block_length)
        sums = get_sums(self, edges.column)
        state = find_best_source(edges, get_column(self.table, self.trellis, edges.column), sums)
        for e in range(0 if self.relaxed_driver is None else edges.count):
            if sums[edges.source[e]] > sums[state]:
                return False
        label[edges.column] = self.trellis.graph.label[state]  # a column's emitting state comes last
        edges = get_incoming_edges(self.trellis, edges.column, state)
    return True


cdef inline double* get_sums(AccuracySearch self, Py_ssize_t t) noexcept nogil:
    return self.sums + (t + 1 - self.start) * self.stride


cdef inline Py_ssize_t find_best_source(EdgeList edges, const double* scores, const double* sums) noexcept nogil:
    """Return the first source with the maximum gain, among the feasible edges into a reachable cell."""
    if edges.count == 1:
        return edges.source[0]
    cdef double threshold = -INFINITY, gain = -INFINITY, candidate
    cdef Py_ssize_t source = 0, e
    for e in range(edges.count):
        threshold = max(threshold, scores[edges.source[e]] + edges.weight[e])
    threshold -= LOG_UNDERFLOW_GAP
    for e in range(edges.count):
        candidate = sums[edges.source[e]] if scores[edges.source[e]] + edges.weight[e] >= threshold else -INFINITY
        source = edges.source[e] if candidate > gain else source
        gain = max(gain, candidate)
    return source


cdef int sum_block(AccuracySearch self, Py_ssize_t block_index) except -1 nogil:
    cdef Py_ssize_t t = block_index * self.block_length, stop = min(t + self.block_length, self.trellis.length)
    cdef Py_ssize_t stride = self.stride
    cdef Py_ssize_t count, i
    cdef RowView rows
    self.start = t
    if block_index:
        memcpy(self.sums, self.checkpoints + block_index * stride, stride * sizeof(double))
    while t < stop:
        count = 1 if self.relaxed_driver is None else min(max(GAIN_BLOCK_CELLS // stride, 1), stop - t)
        for i in range(count):
            write_gains(self, t + i, self.rows + i * stride)
        if self.relaxed_driver is None:
            advance_feasible_edges(self, t)
        else:
            rows = RowView(self.rows, RowIndex(NULL, NULL, NULL), t, t + count, stride)
            self.relaxed_driver.kernels.advance_columns(
                self.relaxed_driver.packed, self.trellis, &self.relaxed_driver.state, &rows, t, count,
                get_sums(self, t - 1), get_sums(self, t), NULL,
            )
        poll_interrupt(&self.estimated_ns, 2 * count * (self.trellis.graph.n_edges + stride))
        t += count
    return 0


cdef inline int write_gains(AccuracySearch self, Py_ssize_t t, double* row) except -1 nogil:
    cdef Py_ssize_t m = self.trellis.graph.n_states, first = 0, j
    cdef const int32_t* label = self.trellis.graph.label
    cdef const double* gains = self.gains + t * self.trellis.base.n_labels
    cdef double gain, score
    while first < m:
        gain = gains[label[first]] if label[first] >= 0 else -INFINITY
        for j in range(first, self.run_ends[first]):
            row[j] = gain
        first = self.run_ends[first]
    for j in range(m, self.stride):
        row[j] = -INFINITY
    if self.table is None:
        return 0
    cdef const double* scores = get_column(self.table, self.trellis, t)
    for j in range(m):  # a separate, branchless loop vectorises
        gain, score = row[j], scores[j]
        row[j] = score if score == -INFINITY else gain
    return 0


cdef int advance_feasible_edges(AccuracySearch self, Py_ssize_t t) except -1 nogil:
    cdef Py_ssize_t m = self.trellis.graph.n_states, i, j
    cdef const double* scores = get_column(self.table, self.trellis, t)
    cdef const double* previous_scores = get_column(self.table, self.trellis, t - 1)
    cdef const double* previous = get_sums(self, t - 1)
    cdef double* sums = get_sums(self, t)
    cdef double column_max = -INFINITY
    for j in range(m):
        sums[j] = self.rows[j]
        if t and sums[j] > -INFINITY:
            sums[j] += previous[find_best_source(get_incoming_edges(self.trellis, t, j), previous_scores, previous)]
        column_max = max(column_max, sums[j])
    for i in range(self.trellis.graph.n_silent):
        j = self.trellis.graph.silent_order[i]
        if scores[j] > -INFINITY:
            sums[j] = sums[find_best_source(get_incoming_edges(self.trellis, t, j), scores, sums)]
    for j in range(0 if (t + 1) % LOG_PERIOD else m):  # as the kernels do, so that rounding does not grow
        sums[j] -= column_max
    return 0
