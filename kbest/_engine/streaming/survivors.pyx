"""Builds a stream's tree for k = 1; survivors.pxd has the design."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memset

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.interface cimport SpeculativeTraceback
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.list_viterbi.column cimport Cell, Column, Link
from kbest._engine.list_viterbi.tree cimport Tree
from kbest._engine.streaming.chunks cimport IncomingEdges, get_position_edges, get_state_edges
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, find_best_edge, get_incoming_edges

cdef enum:
    # Each block costs a traceback from every reachable state, so blocks are as long as the caches allow.
    BLOCK_CELLS = 1 << 19
    BLOCK_EDGES = 1 << 27  # bounds the time between interrupt polls
    MAX_BLOCK_LENGTH = 4096
    MIN_BLOCK_LENGTH = 4


cdef struct VisitBuffers:  # a copy of the tracker's fields that can stay in registers
    int32_t* states
    int32_t* sources
    int64_t* visited_at
    int64_t generation


@cython.final
cdef class SurvivorTracker:
    def __cinit__(self, Tree tree not None):
        cdef Py_ssize_t m = tree.graph.n_states
        self.tree, self.driver, self.stride = tree, RecursionDriver(), tree.graph.stride
        self.block_length = min(BLOCK_CELLS // self.stride, BLOCK_EDGES // (tree.graph.n_edges + 1), MAX_BLOCK_LENGTH)
        self.block_length = max(self.block_length, MIN_BLOCK_LENGTH)
        reserve_capacity(&self.visited_at, m + 1, sizeof(int64_t))
        memset(self.visited_at, 0, (m + 1) * sizeof(int64_t))
        reserve_capacity(&self.silent_keys, tree.graph.n_silent, sizeof(int64_t))
        reserve_capacity(&self.column.cells, m + 1, sizeof(Cell))
        reserve_capacity(&self.column.links, m + 1, sizeof(Link))

    def __dealloc__(self):
        release_array(self.columns)
        release_array(self.states)
        release_array(self.sources)
        release_array(self.starts)
        release_array(self.visited_at)
        release_array(self.trunk)
        release_array(self.silent_keys)
        release_array(self.column.cells)
        release_array(self.column.links)

    cdef Py_ssize_t feed_positions(
        self, Trellis trellis, Py_ssize_t start, Py_ssize_t stop, double* best, double* offset, double* offset_error
    ) except -1 nogil:
        cdef Py_ssize_t m = trellis.graph.n_states, stride = self.stride, j
        cdef Py_ssize_t count = min(stop - start, self.block_length)
        reserve_capacity(&self.columns, (1 + count) * stride, sizeof(double))
        reserve_capacity(&self.starts, count + 2, sizeof(Py_ssize_t))
        reserve_capacity(&self.trunk, count, 1)
        reserve_capacity(&self.states, (1 + count) * (m + 1) + 1, sizeof(int32_t))  # mostly untouched
        reserve_capacity(&self.sources, (1 + count) * (m + 1), sizeof(int32_t))
        for j in range(stride):
            self.columns[j] = best[j] if j < m else -INFINITY
        self.driver.bind_graph(trellis.graph, MAX_PLUS, False)
        self.driver.buffer.invalidate()
        self.driver.begin_pass(trellis, 0)
        # A silent cell selects its source before its column is renormalised, so renormalisation follows the traceback.
        cdef bint defers_renormalisation = trellis.graph.n_silent > 0
        self.driver.state.log_period = <Py_ssize_t>1 << 62 if defers_renormalisation else RENORMALISATION_PERIOD
        self.driver.state.first_position = self.tree.length - start
        self.driver.state.offset, self.driver.state.offset_error = offset[0], offset_error[0]
        while start < stop:
            count = min(stop - start, self.block_length)
            if defers_renormalisation:
                count = min(count, RENORMALISATION_PERIOD - self.tree.length % RENORMALISATION_PERIOD)
            self.driver.advance_columns(trellis, self.tree.length, count, self.columns, self.columns + stride, NULL)
            while count and has_no_path(self.columns + count * stride, m):
                count -= 1
                stop = start + count
            if count:
                self.extend_tree(self.trace_survivors(trellis, start, count), count)
                memcpy(self.columns, self.columns + count * stride, stride * sizeof(double))
                if defers_renormalisation and not self.tree.length % RENORMALISATION_PERIOD:
                    renormalise_column(
                        self.columns, NULL, m, &self.driver.state.offset, &self.driver.state.offset_error
                    )
            start += count
        memcpy(best, self.columns, m * sizeof(double))
        offset[0], offset_error[0] = self.driver.state.offset, self.driver.state.offset_error
        return stop

    cdef Py_ssize_t trace_survivors(self, Trellis trellis, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
        """Find the visits of a block whose row 1 is position `start`. Returns the last row of the trunk, or 1."""
        cdef Py_ssize_t m = trellis.graph.n_states, stride = self.stride, row = count, trunk_end = 1
        cdef Py_ssize_t begin = 0, end = 0, stop, t, i, state
        cdef bint is_first_block = self.tree.length == 0, is_continuation = self.tree.length > start
        cdef bint has_silent = trellis.graph.n_silent > 0, has_kernel = self.driver.packed.square != NULL
        cdef const int32_t* rank = trellis.graph.rank
        cdef const double* column = self.columns + count * stride
        cdef IncomingEdges incoming
        cdef SpeculativeTraceback result
        cdef VisitBuffers buffers = VisitBuffers(self.states, self.sources, self.visited_at, self.generation + 1)
        cdef Py_ssize_t* starts = self.starts
        self.generation += count + 1
        for state in range(m):
            if column[state] > -INFINITY:
                end = add_visit(buffers, state, end)
        starts[count + 1] = 0
        while row or is_first_block:
            t = start + row - 1
            if end - begin == 1 and row > 1 and has_kernel:
                result = SpeculativeTraceback(INFINITY, buffers.states[begin])
                self.driver.kernels.trace_back(
                    self.driver.packed, trellis, t, start + 1, column - stride, False, &result, self.trunk - start
                )
                buffers.states[begin], starts[2] = <int32_t>result.predecessor, begin
                trunk_end, row, t, column = row, 1, start, self.columns + stride
            if has_silent:
                end = visit_silent_sources(buffers, trellis, t, column, begin, end)
            starts[row] = stop = end
            if not row:
                break
            column -= stride
            if is_first_block and row == 1:
                column = self.driver.packed.prologue
            incoming = get_position_edges(trellis, t, is_continuation)
            buffers.generation += 1
            for i in range(begin, stop):
                state = buffers.states[i]
                if not (has_silent and rank[state]):
                    state = find_best_source(get_state_edges(incoming, state), column)
                    buffers.sources[i] = <int32_t>state
                    end = add_visit(buffers, state, end)
            begin, row = stop, row - 1
        return trunk_end

    cdef int extend_tree(self, Py_ssize_t trunk_end, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t previous_position = self.tree.length - 1, row = trunk_end, last, size
        cdef const Py_ssize_t* starts = self.starts
        if previous_position < 0:
            self.add_row(0, -1)
        self.add_row(1, previous_position + 1)
        self.tree.extend_leaves(self.trunk + 1, 1, 1, trunk_end - 1)
        while row < count:
            last, size = row, self.tree.n_leaves
            if self.column.n_emitting == size:
                while last < count and is_unbranched(self, last + 1, size):
                    last += 1
            if last > row:
                self.tree.extend_leaves(self.states + starts[row + 2], sizeof(int32_t), -size, last - row)
            else:
                last += 1
                self.add_row(last, previous_position + last)
            poll_interrupt(&self.estimated_ns, 10 * size * (last - row))
            row = last
        return 0

    cdef int add_row(self, Py_ssize_t row, Py_ssize_t position) except -1 nogil:
        """Add a row's visits to the tree: emitting states or START, then silent states in topological order."""
        cdef Py_ssize_t n_silent = 0, i, rank
        self.column.position, self.column.n_cells = position, 0
        for i in range(self.starts[row + 1], self.starts[row]):
            rank = get_silent_rank(self.tree.graph, self.states[i])
            if rank:
                self.silent_keys[n_silent] = <int64_t>rank << 32 | i
                n_silent += 1
            else:
                add_cell(self, i)
        self.column.n_emitting = self.column.n_cells
        if n_silent > 1:
            qsort(self.silent_keys, n_silent, sizeof(int64_t), compare_keys)
        for i in range(n_silent):
            add_cell(self, <int32_t>self.silent_keys[i])
        return self.tree.add_column(&self.column)


cdef inline bint has_no_path(const double* column, Py_ssize_t m) noexcept nogil:
    cdef Py_ssize_t state
    for state in range(m):
        if column[state] > -INFINITY:
            return False
    return True


cdef inline Py_ssize_t get_silent_rank(Graph graph, Py_ssize_t state) noexcept nogil:
    return graph.rank[state] if state < graph.n_states else 0


cdef inline bint is_unbranched(SurvivorTracker self, Py_ssize_t row, Py_ssize_t n_survivors) noexcept nogil:
    """Whether each survivor has one visit in the row. They are then in the order of the row before."""
    cdef Py_ssize_t i
    if self.starts[row] - self.starts[row + 1] != n_survivors:
        return False
    for i in range(n_survivors if self.tree.graph.n_silent else 0):
        if self.tree.graph.rank[self.states[self.starts[row + 1] + i]]:
            return False
    return True


cdef inline Py_ssize_t find_best_source(EdgeList edges, const double* column) noexcept nogil:
    return edges.source[0] if edges.count == 1 else find_best_edge(edges, column).source


cdef inline Py_ssize_t add_visit(VisitBuffers buffers, Py_ssize_t state, Py_ssize_t n_visits) noexcept nogil:
    """Record a cell of the current column, unless it is already visited. Return the new number of visits."""
    cdef bint is_new = buffers.visited_at[state] != buffers.generation
    buffers.visited_at[state] = buffers.generation
    buffers.states[n_visits] = <int32_t>state
    return n_visits + is_new


cdef Py_ssize_t visit_silent_sources(
    VisitBuffers buffers, Trellis trellis, Py_ssize_t t, const double* column, Py_ssize_t begin, Py_ssize_t end
) noexcept nogil:
    """Visit the sources of a column's silent visits, which are in the same column."""
    cdef Py_ssize_t state
    while begin < end:
        state = buffers.states[begin]
        if get_silent_rank(trellis.graph, state):
            state = find_best_source(get_incoming_edges(trellis, t, state), column)
            buffers.sources[begin] = <int32_t>state
            end = add_visit(buffers, state, end)
        begin += 1
    return end


cdef inline void add_cell(SurvivorTracker self, Py_ssize_t index) noexcept nogil:
    cdef Column* column = &self.column
    column.links[column.n_cells] = Link(self.sources[index], 0, 1)
    column.cells[column.n_cells] = Cell(self.states[index], 1, 1, 1, column.n_cells, 0)
    column.n_cells += 1
    column.n_links = column.n_cells


cdef int compare_keys(const void* a, const void* b) noexcept nogil:
    return ((<const int64_t*>a)[0] > (<const int64_t*>b)[0]) - ((<const int64_t*>a)[0] < (<const int64_t*>b)[0])
