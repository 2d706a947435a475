"""The best path of a short alignment by a beam search that proves its result: several times as fast as full columns.

A prefix's *deficit* is its distance below the sum of the row maxima and the maximum weights, and never decreases. The
search prunes the cells whose deficit exceeds the beam, so a complete path with a smaller deficit is the best. It rounds
and breaks ties as the SIMD kernels do, so that the path and its score are bitwise identical to theirs.
"""

cimport cython
from cython cimport floating
from libc.math cimport INFINITY, fabs
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from kbest._engine.kernels.interface cimport LOG_PERIOD
from kbest._engine.pathset cimport PathRun, PathSet, create_path_set, write_state
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport is_expanded
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, get_final_edges, get_incoming_edges, is_constrained

cdef enum:
    MAX_LENGTH = 4096
    MAX_STATES = 1023        # a larger graph has a band, whose rounding differs
    INITIAL_BEAM = 13        # nats
    MAX_BEAM = 400
    MAX_CELLS_PER_ROW = 32   # on average, over all attempts
    N_INLINE_EDGES = 3
    MAX_MAGNITUDE = 1 << 30  # of a score whose rounding error is far below 1 nat


cdef struct StoredWindow:
    Py_ssize_t low, high, offset  # state j is at cells[offset + j]


cdef struct StateRecord:  # a fixed number of edges avoids mispredicted branches
    double weights[N_INLINE_EDGES]   # of the first edges into the state, padded with -inf
    int32_t sources[N_INLINE_EDGES]
    int32_t stop                     # 1 + the highest successor of this or a lower state
    int32_t column                   # of the matrix
    bint has_more_edges


@cython.final
cdef class BeamSearch:
    cdef Trellis trellis
    cdef double* column          # (m,) -inf outside the window
    cdef double* cells           # the windows of all positions
    cdef StoredWindow* windows   # (n,)
    cdef double* row_maxima      # (n,)
    cdef StateRecord* states     # (m,)
    cdef Py_ssize_t n_maxima     # computed so far
    cdef Py_ssize_t cell_budget  # what remains
    cdef double max_weight, max_start, max_end
    cdef double offset, offset_error  # as in ScalingState
    cdef double bound            # the score of a prefix with no deficit, less the offset

    def __dealloc__(self):
        release_array(self.column)
        release_array(self.cells)
        release_array(self.windows)
        release_array(self.row_maxima)
        release_array(self.states)


def decode_in_beam(Trellis trellis):
    """Return the best path, or None if the trellis is not a left-to-right alignment with a small deficit."""
    cdef Graph graph = trellis.graph
    if not trellis.column_map.shared or trellis.matrix.cells == NULL or trellis.matrix.has_offsets:
        return None
    if graph.n_silent or graph.varying or graph.origin != NULL or trellis.windows != NULL or is_expanded(trellis):
        return None
    if is_constrained(trellis) or trellis.length > MAX_LENGTH or graph.n_states > MAX_STATES:
        return None
    cdef BeamSearch self = BeamSearch.__new__(BeamSearch)
    cdef PathSet paths = create_path_set(graph, trellis.length)
    self.trellis = trellis
    with nogil:
        if prepare_search(self):
            search_beams(self, paths)
    return paths if paths.count else None


cdef inline double find_maximum(const double* values, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef double maximum = -INFINITY
    cdef Py_ssize_t e
    for e in range(start, stop):
        maximum = max(maximum, values[e])
    return maximum


cdef bint prepare_search(BeamSearch self) except -1 nogil:
    """Return whether the graph is left-to-right."""
    cdef Py_ssize_t m = self.trellis.graph.n_states, n = self.trellis.length, i, j, e
    cdef const int64_t* indptr = self.trellis.graph.indptr
    cdef const int32_t* sources = self.trellis.graph.source
    for j in range(m):
        if indptr[j + 1] > indptr[j] and sources[indptr[j + 1] - 1] > j:
            return False
    self.cell_budget = m + min(MAX_CELLS_PER_ROW, m // 6) * n
    reserve_capacity(&self.column, m, sizeof(double))
    reserve_capacity(&self.windows, n, sizeof(StoredWindow))
    reserve_capacity(&self.cells, m + 8 * n, sizeof(double))
    reserve_capacity(&self.row_maxima, n, sizeof(double))
    reserve_capacity(&self.states, m, sizeof(StateRecord))
    cdef StateRecord* states = self.states
    for j in range(m):
        for i in range(N_INLINE_EDGES):
            e = indptr[j] + i
            states[j].sources[i] = sources[e] if e < indptr[j + 1] else j
            states[j].weights[i] = self.trellis.graph.weight[e] if e < indptr[j + 1] else -INFINITY
        states[j].stop, states[j].has_more_edges = j + 1, indptr[j + 1] - indptr[j] > N_INLINE_EDGES
        states[j].column = self.trellis.column_map.used_columns[self.trellis.column_map.column_index[j]]
        for e in range(indptr[j], indptr[j + 1]):
            states[sources[e]].stop = j + 1
    for j in range(1, m):
        states[j].stop = max(states[j].stop, states[j - 1].stop)
    self.max_weight = find_maximum(self.trellis.graph.weight, 0, indptr[m])
    self.max_start = find_maximum(self.trellis.graph.weight, indptr[m], indptr[2 * m])
    self.max_end = find_maximum(self.trellis.graph.weight, indptr[2 * m], indptr[2 * m + 1])
    return True


cdef int search_beams(BeamSearch self, PathSet paths) except -1 nogil:
    """Widen the beam until it proves a path, or until full columns are likely to be faster."""
    cdef Py_ssize_t n = self.trellis.length, n_completed
    cdef double beam = INITIAL_BEAM
    while beam <= MAX_BEAM:
        if self.trellis.matrix.is_float32:
            n_completed = fill_windows(self, <const float*>self.trellis.matrix.cells, beam)
        else:
            n_completed = fill_windows(self, <const double*>self.trellis.matrix.cells, beam)
        if n_completed == n and trace_path(self, paths, self.bound + self.max_end - beam + 1):
            break
        beam = max(3 * beam, beam * n / (4.0 * n_completed + 1))  # extrapolated, with caution
    return 0


cdef inline double find_row_maximum(Trellis trellis, const floating* row, Py_ssize_t step) noexcept nogil:
    cdef const int32_t* columns = trellis.column_map.used_columns
    cdef Py_ssize_t last = trellis.column_map.n_used - 1, i
    cdef floating low = row[columns[0] * step], high = row[columns[last] * step]  # two maxima hide the latency
    for i in range(1, last // 2 + 1):
        low, high = max(low, row[columns[i] * step]), max(high, row[columns[last - i] * step])
    return max(low, high)


cdef Py_ssize_t fill_windows(BeamSearch self, const floating* matrix, double beam) except -1 nogil:
    """Run the pruned Viterbi recursion, and return the number of positions that it completes."""
    cdef Py_ssize_t m = self.trellis.graph.n_states, low = 0, high = m, n_cells = 0, offset, t, j, e, estimated_ns = 0
    cdef Py_ssize_t step = self.trellis.matrix.column_bytes // <Py_ssize_t>sizeof(floating)
    cdef const int64_t* indptr = self.trellis.graph.indptr
    cdef const int32_t* sources = self.trellis.graph.source
    cdef const double* weights = self.trellis.graph.weight
    cdef const StateRecord* states = self.states
    cdef double* stored
    cdef double* column = self.column
    cdef const floating* row
    cdef double bound = 0, best
    self.offset = self.offset_error = 0
    for t in range(self.trellis.length):
        row = <const floating*>(<const char*>matrix + t * self.trellis.matrix.row_bytes)
        if t == self.n_maxima:
            self.row_maxima[t], self.n_maxima = find_row_maximum(self.trellis, row, step), t + 1
        bound += self.row_maxima[t] + (self.max_weight if t else self.max_start)
        high = states[high - 1].stop
        self.cell_budget -= high - low
        if self.cell_budget < 0 or not fabs(bound) < MAX_MAGNITUDE:
            return 0
        reserve_capacity(&self.cells, n_cells + high - low, sizeof(double))
        offset, n_cells = n_cells - low, n_cells + high - low
        stored = self.cells + offset
        for j in range(high - 1, low - 1, -1):  # descending, so that the update is in place
            if t:
                best = column[states[j].sources[0]] + states[j].weights[0]
                for e in range(1, N_INLINE_EDGES):
                    best = max(best, column[states[j].sources[e]] + states[j].weights[e])
                if states[j].has_more_edges:
                    for e in range(indptr[j] + N_INLINE_EDGES, indptr[j + 1]):
                        best = max(best, column[sources[e]] + weights[e])
            else:
                best = find_maximum(weights, indptr[m + j], indptr[m + j + 1])
            column[j] = stored[j] = best + row[states[j].column * step]
        while low < high and column[low] < bound - beam:
            column[low], low = -INFINITY, low + 1
        if low == high:
            return t
        while column[high - 1] < bound - beam:
            column[high - 1], high = -INFINITY, high - 1
        if (t + 1) % LOG_PERIOD == 0:
            best = find_maximum(column, low, high)
            for j in range(low, high):
                column[j] = stored[j] = column[j] - best
            bound -= best
            add_compensated(&self.offset, &self.offset_error, best)
        self.windows[t] = StoredWindow(low, high, offset)
        poll_interrupt(&estimated_ns, self.trellis.column_map.n_used + indptr[high] - indptr[low])
    self.bound = bound
    return self.trellis.length


cdef inline Py_ssize_t select_source(BeamSearch self, EdgeList edges, double* best) noexcept nogil:
    """Return the first source in the window with the maximum score, and store that score in `best`."""
    cdef StoredWindow window = self.windows[edges.column]
    cdef Py_ssize_t source = 0, e
    cdef double maximum = -INFINITY, score
    for e in range(edges.count):
        if window.low <= edges.source[e] < window.high:
            score = self.cells[window.offset + edges.source[e]] + edges.weight[e]
            source = edges.source[e] if score > maximum else source
            maximum = max(maximum, score)
    best[0] = maximum
    return source


cdef bint trace_path(BeamSearch self, PathSet paths, double min_score) except -1 nogil:
    """Add the best path to `paths`, and return True, if it scores above `min_score`."""
    cdef double score, prefix_score
    cdef Py_ssize_t state = select_source(self, get_final_edges(self.trellis), &score), t
    if not (score > min_score and fabs(score) < MAX_MAGNITUDE):
        return False
    reserve_capacity(&paths.pool, paths.length, paths.width)
    for t in range(paths.length - 1, -1, -1):
        write_state(paths.pool, paths.width, t, state)
        if t:
            state = select_source(self, get_incoming_edges(self.trellis, t, state), &prefix_score)
    paths.n_pooled = paths.length
    paths.add_run(PathRun(0, -1, 0, 0, 0))
    paths.add_entry(score + self.offset_error + self.offset, -1, INT64_MAX, 0)
    return True
