"""Viterbi columns that exclude or require cells of the best path; local_columns.pxd has the design."""

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from kbest._engine.kernels.backward_table cimport BackwardTable, get_backward_column
from kbest._engine.kernels.table cimport CheckpointedTable, get_column, get_stored_column
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.pathset cimport PathSet, get_search_margin, read_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport (
    RECURSION_BUFFER, EdgeList, Trellis, Window, find_best_edge, get_buffered_edges, get_incoming_edges, get_window,
)

cdef enum:
    INITIAL_EXTENSION = 16  # positions past the range, unless it is shorter
    MAX_GROWTH_FACTOR = 8   # per extension, since a shorter interval may lower `max_cost`
    SCALAR_SLOWDOWN = 8     # of a masked column, against a backward column
    MIN_EXTENDED = 32       # positions, which cost as much as packing the backward weights

cdef double RELATIVE_ERROR = 1e-10  # of a sum of scores


cdef LocalColumns create_local_columns(
    CheckpointedTable table, Trellis trellis, PathSet paths, overlap_range, Py_ssize_t n_seeks
):
    cdef LocalColumns self = LocalColumns()
    cdef MaskedTable masked = MaskedTable()
    masked.unmasked, masked.paths = table, paths
    self.trellis, self.masked, self.n_seeks = trellis, masked, n_seeks
    cdef Py_ssize_t start = overlap_range.start, stop = overlap_range.stop
    masked.bind_graph(trellis.graph, MAX_PLUS)
    with nogil:
        masked.prepare_pass(trellis, n_seeks, 0)
        self.set_range(start, stop)
    return self


cdef class LocalColumns:
    def __dealloc__(self):
        release_array(self.scratch)

    cdef int set_range(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef Py_ssize_t range_end = stop - (stop < self.trellis.length)
        if self.trellis.graph.origin == NULL:
            self.masked.first = self.masked.stop = range_end
        else:  # the columns before the previous range's end remain valid
            self.masked.stop = self.masked.range_end
        self.start, self.search_limit, self.masked.range_end = start, range_end, range_end
        self.min_cost_past_limit, self.scratch_mode = 0 if range_end < self.trellis.length else INFINITY, UNRESTRICTED
        return fill_masked_columns(self.masked, self.trellis, range_end)

    cdef const double* get_masked_column(self, Py_ssize_t t, TracebackMode mode) except NULL nogil:
        cdef const double* masked = NULL
        if t >= self.masked.first and mode != ON_BEST_PATH:
            masked = get_column(self.masked, self.trellis, t)
            if mode == UNRESTRICTED:
                return masked
        cdef const double* unmasked = get_column(self.masked.unmasked, self.trellis, t)
        if mode == UNRESTRICTED or t < 0:
            return unmasked
        cdef Py_ssize_t state
        if mode != self.scratch_mode or t != self.scratch_position:
            reserve_capacity(&self.scratch, self.trellis.graph.n_states, sizeof(double))
            self.scratch_mode, self.scratch_position = mode, t
            for state in range(self.trellis.graph.n_states):
                self.scratch[state] = (
                    -INFINITY if mode == ON_BEST_PATH else unmasked[state] if masked == NULL else masked[state]
                )
            state = read_state(self.masked.paths.pool, self.masked.paths.width, t)
            self.scratch[state] = unmasked[state] if mode == ON_BEST_PATH else -INFINITY
            update_silent_cells(self.trellis, t, unmasked, self.scratch)
        return self.scratch

    cdef bint extend_search_limit(self, double max_cost) except -1 nogil:
        cdef Py_ssize_t old_limit = self.search_limit
        cdef Py_ssize_t stop = old_limit + min(INITIAL_EXTENSION, self.masked.range_end - self.start + 2) + (
            (MAX_GROWTH_FACTOR - 1) * (old_limit - self.masked.range_end)
        )
        while self.search_limit < stop and self.min_cost_past_limit <= get_search_margin(max_cost):
            self.search_limit, self.n_extended = self.search_limit + 1, self.n_extended + 1
            fill_masked_columns(self.masked, self.trellis, self.search_limit)
            if self.backward is None and self.n_extended > MIN_EXTENDED + self.trellis.length // SCALAR_SLOWDOWN:
                with gil:
                    self.backward = BackwardTable(self.trellis)
                self.backward.run_pass(MAX_PLUS, self.n_seeks, 0)
            self.min_cost_past_limit = (
                bound_cost_past_limit(self) if self.search_limit < self.trellis.length else INFINITY
            )
        return self.search_limit > old_limit


cdef double bound_cost_past_limit(LocalColumns self) except? -1 nogil:
    """Return a lower bound on the cost of a path that avoids the masked cells before `search_limit`."""
    cdef Py_ssize_t t = self.search_limit, state
    cdef const double* masked = get_column(self.masked, self.trellis, t - 1)
    cdef const double* unmasked = get_column(self.masked.unmasked, self.trellis, t - 1)
    cdef Window window = get_window(self.trellis, t - 1)
    cdef double min_loss = INFINITY, best = -INFINITY, best_masked = -INFINITY, suffix
    cdef EdgeList edges
    if self.backward is None:
        for state in range(window.low, window.high):
            if masked[state] > -INFINITY:
                min_loss = min(min_loss, unmasked[state] - masked[state])
        return min_loss
    cdef const double* backward = get_backward_column(self.backward, t)
    window = get_window(self.trellis, t)
    for state in range(window.low, window.high):
        suffix = backward[state - window.left]
        if suffix > -INFINITY and not self.trellis.graph.rank[state]:
            edges = get_incoming_edges(self.trellis, t, state)
            best = max(best, find_best_edge(edges, unmasked).best + suffix)
            best_masked = max(best_masked, find_best_edge(edges, masked).best + suffix)
    return best - best_masked - RELATIVE_ERROR * fabs(best)


cdef class MaskedTable(CheckpointedTable):
    cdef int compute_block(self, Trellis trellis, Py_ssize_t block, const double* previous) except -1 nogil:
        cdef Py_ssize_t t
        self.cached_blocks[block & self.slot_mask] = block
        for t in range(max(block << self.block_bits, self.first), min((block + 1) << self.block_bits, self.stop)):
            previous = compute_column(self, trellis, t, previous)
        return 0


cdef int fill_masked_columns(MaskedTable self, Trellis trellis, Py_ssize_t stop) except -1 nogil:
    """Append single columns, since a search usually needs a small part of a block."""
    cdef Py_ssize_t t, block
    cdef const double* column
    for t in range(self.stop, stop):
        block = t >> self.block_bits
        column = get_stored_column(self, trellis, t - 1) if t > self.first else NULL
        self.cached_blocks[block & self.slot_mask] = block
        column, self.stop = compute_column(self, trellis, t, column), t + 1
        if self.checkpointed and self.stop >> self.block_bits > block and self.stop < self.length:
            memcpy(self.checkpoints + block * self.stride, column, get_window(trellis, t).width * sizeof(double))
    return 0


cdef const double* compute_column(
    MaskedTable self, Trellis trellis, Py_ssize_t t, const double* previous
) except NULL nogil:
    """Write column t to its block's slot, and return it. Both it and `previous` start at their window's left edge."""
    cdef double* cells = get_stored_column(self, trellis, t)
    cdef Window window = get_window(trellis, t)
    cdef Py_ssize_t i
    for i in range(window.width):
        cells[i] = -INFINITY
    previous = previous - get_window(trellis, t - 1).left if t > self.first else NULL
    mask_column(self, trellis, t, previous, cells - window.left)
    return cells


cdef int mask_column(
    MaskedTable self, Trellis trellis, Py_ssize_t t, const double* previous, double* column
) except -1 nogil:
    cdef const double* unmasked_previous = get_column(self.unmasked, trellis, t - 1)
    cdef const double* unmasked = get_column(self.unmasked, trellis, t)
    cdef const int32_t* origin = trellis.graph.origin
    cdef Py_ssize_t best_state = read_state(self.paths.pool, self.paths.width, t), state
    cdef bint masked
    for state in range(get_window(trellis, t).low, get_window(trellis, t).high):
        masked = t >= self.range_end if state == best_state else origin != NULL and origin[state] == origin[best_state]
        column[state] = -INFINITY if masked else unmasked[state]
        if previous != NULL and column[state] > -INFINITY and not trellis.graph.rank[state]:
            column[state] -= compute_score_loss(
                get_buffered_edges(trellis, t, state, RECURSION_BUFFER), unmasked_previous, previous
            )
    update_silent_cells(trellis, t, unmasked, column)
    return poll_interrupt(&self.driver.estimated_ns, trellis.graph.n_states + 2 * trellis.graph.n_edges)


cdef void update_silent_cells(Trellis trellis, Py_ssize_t t, const double* unmasked, double* column) noexcept nogil:
    cdef Py_ssize_t i, state
    for i in range(trellis.graph.n_silent):
        state = trellis.graph.silent_order[i]
        column[state] = unmasked[state]
        if unmasked[state] > -INFINITY:
            column[state] -= compute_score_loss(get_incoming_edges(trellis, t, state), unmasked, column)


cdef inline double compute_score_loss(EdgeList edges, const double* unmasked, const double* masked) noexcept nogil:
    """Return the score that masking removes from a cell. It is exactly 0 if the best edge is unaffected."""
    cdef double best = -INFINITY, best_masked = -INFINITY
    cdef Py_ssize_t e
    for e in range(edges.count):
        best = max(best, unmasked[edges.source[e]] + edges.weight[e])
        best_masked = max(best_masked, masked[edges.source[e]] + edges.weight[e])
    return best - best_masked
