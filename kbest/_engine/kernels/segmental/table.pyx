"""The Viterbi table of a semi-Markov model; see table.pxd."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kbest._engine.kernels.segmental.interface cimport (
    BLOCK_LENGTH, SOURCES_PER_STEP, SegmentKernel, SegmentPass, get_run_start,
)
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport ExpandedColumnMap
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport compute_row_offset
from kbest._engine.trellis.scores cimport get_row_index
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, find_best_edge, get_final_edges

from importlib import import_module

from kbest._engine.support.cpu import ACTIVE, LANES
from kbest._support.limits import require_memory

cdef enum:
    MAX_MATRIX_CELLS_PER_EDGE = 16  # the kernel's transition matrix is dense, so a sparser graph is faster without it

cdef SegmentKernel kernel = import_module(f"kbest._engine.kernels.segmental.{ACTIVE}").VectorKernel()
cdef Py_ssize_t alignment = max(LANES, SOURCES_PER_STEP)


cdef SegmentTable get_segment_table(Trellis trellis, SegmentTable previous):
    cdef Graph graph = trellis.graph
    cdef ExpandedColumnMap column_map = <ExpandedColumnMap>trellis.column_map
    cdef SegmentTable table = previous
    if table is None or table.graph is not graph:
        if not is_supported(graph, column_map):
            return None
        table = SegmentTable()
        load_weights(table, graph, column_map)
    require_memory(16.0 * trellis.length * column_map.n_model_states, "decode the input with a stream")
    return table


cdef bint is_supported(Graph graph, ExpandedColumnMap column_map) noexcept:
    """Return whether the graph is no product, and the model has no silent state and no geometric tail."""
    cdef Py_ssize_t m = column_map.n_model_states, j, last
    if graph.origin != NULL or graph.n_silent != graph.n_states - column_map.offsets[m]:
        return False
    for j in range(m):
        last = column_map.offsets[j + 1] - 1
        if last > column_map.offsets[j] and graph.indptr[last + 1] - graph.indptr[last] > 1:
            return False
    return m * m <= MAX_MATRIX_CELLS_PER_EDGE * graph.n_edges


cdef int allocate_scores(double** array, Py_ssize_t count) except -1 nogil:
    """Allocate `count` scores of -inf."""
    cdef Py_ssize_t i
    reserve_capacity(array, count, sizeof(double))
    for i in range(count):
        array[0][i] = -INFINITY
    return 0


cdef int load_weights(SegmentTable self, Graph graph, ExpandedColumnMap column_map) except -1:
    cdef Py_ssize_t m = column_map.n_model_states, stride = (m + alignment - 1) // alignment * alignment
    cdef Py_ssize_t first_exit = column_map.offsets[m], j, first, state, e, age
    cdef SegmentPass* weights = &self.state
    self.graph, weights.n_states, weights.stride, weights.offsets = graph, m, stride, column_map.offsets
    require_memory(8.0 * stride * stride, "use fewer states")
    allocate_scores(&weights.start, stride)
    allocate_scores(&weights.transitions, stride * stride)
    allocate_scores(&weights.short_lengths, BLOCK_LENGTH * stride)
    allocate_scores(&weights.lengths, get_run_start(weights, m))
    allocate_scores(&weights.length_bounds, get_run_start(weights, m))
    allocate_scores(&weights.open_bounds, get_run_start(weights, m))
    allocate_scores(&weights.last_exits, stride)
    allocate_scores(&weights.emissions, BLOCK_LENGTH * stride)
    allocate_scores(&weights.scratch, (2 * BLOCK_LENGTH + 1) * stride)
    allocate_scores(&self.survival, first_exit)
    allocate_scores(&self.column, graph.n_states + 1)
    start_scores = graph.arrays.start
    for j in range(m):
        first = column_map.offsets[j]
        weights.start[j], self.survival[first] = start_scores[first], 0
        for e in range(graph.indptr[first], graph.indptr[first + 1]):
            weights.transitions[(graph.source[e] - first_exit) * stride + j] = graph.weight[e]
        for state in range(first + 1, column_map.offsets[j + 1]):
            self.survival[state] = self.survival[state - 1] + graph.weight[graph.indptr[state]]
        for e in range(graph.indptr[first_exit + j], graph.indptr[first_exit + j + 1]):
            state = graph.source[e]
            weights.lengths[get_run_start(weights, j) + state - first] = self.survival[state] + graph.weight[e]
        for e in range(get_run_start(weights, j + 1) - 2, get_run_start(weights, j) - 1, -1):
            weights.length_bounds[e] = max(weights.lengths[e], weights.length_bounds[e + 1])
        for age in range(BLOCK_LENGTH):
            weights.short_lengths[age * stride + j] = weights.lengths[get_run_start(weights, j) + age]
    return 0


cdef class SegmentTable:
    def __dealloc__(self):
        release_array(self.state.start)
        release_array(self.state.transitions)
        release_array(self.state.short_lengths)
        release_array(self.state.lengths)
        release_array(self.state.length_bounds)
        release_array(self.state.open_scores)
        release_array(self.state.open_bounds)
        release_array(self.state.last_exits)
        release_array(self.state.emissions)
        release_array(self.state.scratch)
        release_array(self.state.entries)
        release_array(self.state.exits)
        release_array(self.state.block_maxima)
        release_array(self.survival)
        release_array(self.shifts)
        release_array(self.column)

    cdef double run_pass(self, Trellis trellis) except? -1 nogil:
        cdef Py_ssize_t n = trellis.length, m = self.state.n_states, block, first, count, j
        cdef Py_ssize_t n_blocks = (n + BLOCK_LENGTH - 1) // BLOCK_LENGTH
        cdef double largest, offset = 0, offset_error = 0
        allocate_scores(&self.state.open_scores, get_run_start(&self.state, m))
        reserve_capacity(&self.state.entries, n * m + self.state.stride, sizeof(double))
        reserve_capacity(&self.state.exits, n * m + self.state.stride, sizeof(double))
        reserve_capacity(&self.state.block_maxima, n_blocks * m, sizeof(double))
        reserve_capacity(&self.shifts, n_blocks, sizeof(double))
        for block in range(n_blocks):
            largest = -INFINITY if block else 0
            for j in range(m if block else 0):
                largest = max(largest, self.state.block_maxima[(block - 1) * m + j])
            if largest == -INFINITY:
                return -INFINITY
            first, self.shifts[block] = block * BLOCK_LENGTH, largest
            count = min(n - first, BLOCK_LENGTH)
            add_compensated(&offset, &offset_error, largest)
            for j in range(m):
                read_emissions(self, trellis, j, first, count, self.state.emissions + j, self.state.stride)
            kernel.advance_block(&self.state, first, count)
            poll_interrupt(&self.estimated_ns, 2 * (self.state.offsets[m] + m * m) + 100 * m)
        cdef EdgeList last = get_final_edges(trellis)
        cdef const double* column = self.get_source_scores(trellis, &last, INFINITY)
        cdef double score = find_best_edge(last, column).best
        return -INFINITY if score == -INFINITY or offset == -INFINITY else score + offset_error + offset

    cdef const double* get_source_scores(self, Trellis trellis, EdgeList* edges, double max_cost) except NULL nogil:
        cdef const int32_t* model_state = (<ExpandedColumnMap>trellis.column_map).model_state
        cdef Py_ssize_t m = self.state.n_states, first_exit = self.state.offsets[m], filled_stop = 0, e, source
        # Only the final edges of a censored model come from several runs, or have other weights than the hazards.
        cdef bint is_final = edges.source == get_final_edges(trellis).source
        for e in range(edges.count):
            source = edges.source[e]
            if edges.column < 0:
                self.column[source] = 0 if source == trellis.graph.n_states else -INFINITY
            elif source >= first_exit:
                self.column[source] = self.state.exits[edges.column * m + source - first_exit]
            elif source >= filled_stop:
                if filled_stop and not is_final:
                    edges.count = e
                    break
                filled_stop = fill_run(
                    self, trellis, edges.column, model_state[source], INFINITY if is_final else max_cost
                )
        return self.column


cdef inline void read_emissions(
    SegmentTable self, Trellis trellis, Py_ssize_t j, Py_ssize_t first, Py_ssize_t count, double* out, Py_ssize_t step
) noexcept nogil:
    """Write model state j's scores for `count` positions from `first`, where a block begins, less all offsets."""
    cdef Py_ssize_t row_bytes = trellis.matrix.row_bytes, m = self.state.n_states, i
    cdef Py_ssize_t column = trellis.column_map.used_columns[trellis.column_map.column_index[self.state.offsets[j]]]
    cdef const char* cells = trellis.matrix.cells + first * row_bytes + column * trellis.matrix.column_bytes
    cdef bint is_float32 = trellis.matrix.is_float32
    for i in range(count):
        out[i * step] = (<float*>(cells + i * row_bytes))[0] if is_float32 else (<double*>(cells + i * row_bytes))[0]
    for i in range(count if trellis.constraints.mask != NULL else 0):
        if not trellis.constraints.mask[get_row_index(&trellis.constraints.rows, first + i) * m + j]:
            out[i * step] = -INFINITY
    for i in range(count if trellis.matrix.has_offsets else 0):
        out[i * step] -= compute_row_offset(trellis, first + i)
    out[0] -= self.shifts[first // BLOCK_LENGTH]


cdef Py_ssize_t fill_run(
    SegmentTable self, Trellis trellis, Py_ssize_t t, Py_ssize_t j, double max_cost
) except -1 nogil:
    """Compute model state j's cells at position t, from young to old, and return the first state not computed.

    It stops once all older segments that end at t score more than `max_cost` below the best one.
    """
    cdef Py_ssize_t m = self.state.n_states, first_state = self.state.offsets[j], block, first, i, age = 0
    cdef Py_ssize_t size = self.state.offsets[j + 1] - first_state
    cdef const double* entries = self.state.entries + j
    cdef const double* lengths = self.state.lengths + get_run_start(&self.state, j)
    cdef const double* length_bounds = self.state.length_bounds + get_run_start(&self.state, j)
    cdef const double* survival = self.survival + first_state
    cdef double* column = self.column + first_state
    cdef double emissions[BLOCK_LENGTH]
    cdef double total = 0, best = -INFINITY, score
    for block in range(t // BLOCK_LENGTH, -1, -1):
        first = block * BLOCK_LENGTH
        read_emissions(self, trellis, j, first, t - age + 1 - first, emissions, 1)
        for i in range(t - age - first, max(t - size - first, -1), -1):
            total += emissions[i]
            score = entries[(first + i) * m] + total
            column[age], best = score + survival[age], max(best, score + lengths[age])
            age += 1
        poll_interrupt(&self.estimated_ns, 4 * BLOCK_LENGTH)
        if age == size or (block and max_cost < INFINITY and (
            self.state.block_maxima[(block - 1) * m + j] + total + length_bounds[age] < best - max_cost
        )):
            break
    if max_cost < INFINITY:
        return first_state + age
    for i in range(age, size):
        column[i] = -INFINITY
    return first_state + size
