"""P(state at t, given the input up to t): the forward sums, with each column divided by its total.

The increments of those totals are the predictive likelihoods, p(x[t] | x[:t]).

Scaled sums are fast, but a state far below the maximum underflows. From the first underflow on, a second pass gives an
upper bound, as in forward_backward/forward.pyx. If the bounds differ anywhere, the input is redone in log space.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs, log
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from kbest._engine.forward_backward.forward cimport FLOOR
from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.failure cimport create_precision_error, find_min_magnitude, get_precision_limit
from kbest._engine.kernels.interface cimport LOG_PERIOD, ScalingState
from kbest._engine.kernels.weights cimport LOG_SUM, SUM_PRODUCT, Semiring
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport count_model_states, is_expanded, sum_by_model_state
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.scores cimport MIN_LINEAR_LOG, ScoreMatrix, get_matrix_score, select_row_offset
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

from kbest._support.limits import require_memory
from kbest.errors import NoPathError

cdef enum:
    BLOCK_CELLS = 2048  # fits the L1 cache

cdef double MIN_COLUMN_SUM = 1e-280  # of a scaled column, so that its cells have full precision
cdef double BOUND_TOLERANCE = 1e-12  # relative


@cython.final
cdef class ForwardPass:
    """A forward pass over consecutive chunks, one block at a time."""

    cdef RecursionDriver driver
    cdef Semiring semiring
    cdef Py_ssize_t stride, block_length
    cdef Py_ssize_t length  # positions done
    cdef double* previous   # (stride,) the column before the block
    cdef double* columns    # (block_length, stride)
    cdef Py_ssize_t count   # of the columns in the block
    cdef double* scratch    # (stride,) for the caller

    def __cinit__(self, Graph graph not None, Semiring semiring):
        self.driver, self.semiring, self.stride = RecursionDriver(), semiring, graph.stride
        self.block_length = min(max(BLOCK_CELLS // graph.stride, 1), LOG_PERIOD)  # so it is rescaled at most once
        reserve_capacity(&self.previous, graph.stride, sizeof(double))
        reserve_capacity(&self.columns, self.block_length * graph.stride, sizeof(double))
        reserve_capacity(&self.scratch, graph.stride, sizeof(double))
        self.driver.bind_graph(graph, semiring, False)

    def __dealloc__(self):
        release_array(self.previous)
        release_array(self.columns)
        release_array(self.scratch)

    cdef int begin_chunk(self, Trellis trellis, Py_ssize_t first, double floor) except -1 nogil:
        """Prepare for a chunk that begins at position `first`."""
        self.driver.bind_graph(trellis.graph, self.semiring, False)
        self.driver.buffer.invalidate()
        self.driver.begin_pass(trellis, floor)
        self.driver.state.first_position = first
        return 0

    cdef int advance_block(self, Trellis trellis) except -1 nogil:
        """Compute the chunk's next block, and return its length, which is 0 at the end."""
        if self.count:
            memcpy(self.previous, self.columns + (self.count - 1) * self.stride, self.stride * sizeof(double))
        self.count = min(self.block_length, self.driver.state.first_position + trellis.length - self.length)
        self.driver.advance_columns(trellis, self.length, self.count, self.previous, self.columns, NULL)
        self.length += self.count
        return self.count


cdef inline double sum_emitting(Graph graph, const double* column) noexcept nogil:
    cdef Py_ssize_t m = graph.n_states, j
    cdef double a = 0, b = 0  # two accumulators shorten the dependency chain
    if graph.n_silent:
        for j in range(m):
            a += 0 if graph.rank[j] else column[j]
        return a
    for j in range(0, m - 1, 2):
        a += column[j]
        b += column[j + 1]
    return a + b + (column[m - 1] if m & 1 else 0)


cdef inline double find_emitting_max(Graph graph, const double* column) noexcept nogil:
    cdef double maximum = -INFINITY
    cdef Py_ssize_t j
    for j in range(graph.n_states):
        if not graph.rank[j]:
            maximum = max(maximum, column[j])
    return maximum


cdef inline void write_probabilities(
    Graph graph, const double* column, double total, bint by_label, double* out
) noexcept nogil:
    cdef const int32_t* label = graph.label
    cdef double factor = 1 / total
    cdef Py_ssize_t j
    if by_label:
        memset(out, 0, graph.n_labels * sizeof(double))
        for j in range(graph.n_states):
            if label[j] >= 0:
                out[label[j]] += column[j] * factor
        return
    for j in range(graph.n_states):
        out[j] = column[j] * factor
    for j in range(graph.n_silent):
        out[graph.silent_order[j]] = 0


cdef inline void write_row(
    Trellis trellis, const double* column, double total, bint by_label, double* out
) noexcept nogil:
    cdef Py_ssize_t j
    if by_label or not is_expanded(trellis):
        write_probabilities(trellis.graph, column, total, by_label, out)
        return
    sum_by_model_state(trellis, column, out)
    for j in range(count_model_states(trellis)):
        out[j] /= total


cdef double exponentiate_column(Graph graph, const double* logs, double* out) noexcept nogil:
    """Write the emitting cells as scaled probabilities, and return their sum."""
    cdef double maximum = find_emitting_max(graph, logs)
    cdef Py_ssize_t j
    for j in range(graph.n_states):
        out[j] = exp(logs[j] - maximum) if logs[j] - maximum > MIN_LINEAR_LOG and not graph.rank[j] else 0
    return sum_emitting(graph, out)


cdef bint run_scaled_filter(
    Trellis trellis, ForwardPass lower, ForwardPass upper, bint by_label, double* out
) except -1 nogil:
    """Return False if the scaled sums are unreliable, or no path remains."""
    cdef Py_ssize_t width = trellis.graph.n_labels if by_label else count_model_states(trellis)
    cdef Py_ssize_t stride = lower.stride, i
    cdef double total, exponent = 0
    cdef bint tracks_upper_bound = False
    if lower.driver.packed.unbounded:
        return False
    lower.begin_chunk(trellis, 0, 0)
    upper.begin_chunk(trellis, 0, FLOOR)
    while lower.advance_block(trellis):
        # until this block, the two would have been the same
        if lower.driver.state.underflowed and not tracks_upper_bound:
            memcpy(upper.previous, lower.previous, stride * sizeof(double))
            tracks_upper_bound, upper.length, upper.driver.state.exponent = True, lower.length - lower.count, exponent
        exponent = lower.driver.state.exponent
        if tracks_upper_bound:
            upper.advance_block(trellis)
            if upper.driver.state.exponent != exponent:
                return False
        for i in range(lower.count):
            total = sum_emitting(trellis.graph, lower.columns + i * stride)
            if not MIN_COLUMN_SUM < total < INFINITY:
                return False
            if tracks_upper_bound and not (
                fabs(sum_emitting(trellis.graph, upper.columns + i * stride) - total) <= BOUND_TOLERANCE * total
            ):
                return False
            write_row(trellis, lower.columns + i * stride, total, by_label, out)
            out += width
    return True


cdef int filter_log_space(Trellis trellis, ForwardPass forward, bint by_label, double* out) except -1 nogil:
    cdef Py_ssize_t width = trellis.graph.n_labels if by_label else count_model_states(trellis)
    cdef Py_ssize_t t = 0, estimated_ns = 0, i
    cdef double total, offset = 0, precision_limit = get_precision_limit(trellis.length)
    cdef const double* column
    forward.begin_chunk(trellis, 0, 0)
    while forward.advance_block(trellis):
        for i in range(forward.count):
            column = forward.columns + i * forward.stride
            total = find_emitting_max(trellis.graph, column)
            if total == -INFINITY:
                with gil:
                    raise NoPathError(t)
            if not (t + 1) % LOG_PERIOD:
                offset = forward.driver.state.offset
            total += offset
            if not fabs(total) <= precision_limit:
                precision_limit = get_precision_limit(trellis.length) * find_min_magnitude(trellis)
                if not fabs(total) <= precision_limit:
                    with gil:
                        raise create_precision_error(total, 0, t)
            total = exponentiate_column(trellis.graph, column, forward.scratch)
            write_row(trellis, forward.scratch, total, by_label, out + t * width)
            t += 1
        poll_interrupt(&estimated_ns, 10 * forward.count * forward.stride)
    return 0


def compute_filtered(Trellis trellis not None, bint by_label):
    """Return the filtered probabilities, as (n, states) or (n, labels)."""
    cdef Graph graph = trellis.graph
    shape = trellis.length, graph.n_labels if by_label else count_model_states(trellis)
    require_memory(8.0 * shape[0] * shape[1], 'use by="label", or a stream with filtering=True')
    rows = np.empty(shape)
    cdef double* out = <double*>get_data_pointer(rows)
    cdef ForwardPass lower = ForwardPass(graph, SUM_PRODUCT), upper = ForwardPass(graph, SUM_PRODUCT)
    cdef bint is_reliable
    with nogil:
        is_reliable = run_scaled_filter(trellis, lower, upper, by_label, out)
    if is_reliable:
        return rows
    cdef ForwardPass log_pass = ForwardPass(graph, LOG_SUM)
    with nogil:
        filter_log_space(trellis, log_pass, by_label, out)
    return rows


def compute_forward_increments(Trellis trellis not None):
    """Return the (n,) differences between the log sums of consecutive forward columns. End weights are ignored.

    It runs in log space, so no state underflows.
    """
    cdef Graph graph = trellis.graph
    increments, columns = np.empty(trellis.length), np.zeros((2, graph.stride))
    cdef double* out = <double*>get_data_pointer(increments)
    cdef double* previous = <double*>get_data_pointer(columns)
    cdef double* column = previous + graph.stride
    cdef RecursionDriver driver = RecursionDriver()
    cdef const ScoreMatrix* matrix = &trellis.matrix if trellis.matrix.cells != NULL else &driver.buffer.block
    cdef ScalingState* state = &driver.state
    cdef Py_ssize_t t
    with nogil:
        driver.bind_graph(graph, LOG_SUM, False)
        driver.begin_pass(trellis, 0)
        for t in range(trellis.length):
            state.offset = state.offset_error = state.shift = state.shift_error = 0  # to read this step's alone
            driver.fetch_rows(trellis, t, trellis.length - t)
            driver.advance_columns(trellis, t, 1, previous, column, NULL)
            out[t] = normalize_column(graph, column)
            if out[t] == -INFINITY:
                with gil:
                    raise NoPathError(t)
            out[t] += state.offset + state.shift + find_row_offset(matrix, trellis, t)
            previous, column = column, previous
    return increments


cdef double normalize_column(Graph graph, double* column) noexcept nogil:
    """Subtract the log sum of the emitting states from `column`, and return it."""
    cdef double maximum = find_emitting_max(graph, column), total = 0
    cdef Py_ssize_t j
    if maximum == -INFINITY:
        return maximum
    for j in range(graph.n_states):
        if not graph.rank[j]:
            total += exp(column[j] - maximum)
    total = log(total)
    for j in range(graph.n_states):
        column[j] = column[j] - maximum - total
    return maximum + total


cdef double find_row_offset(const ScoreMatrix* matrix, Trellis trellis, Py_ssize_t t) noexcept nogil:
    """As `compute_row_offset`, but `matrix` may also be a block of computed scores."""
    cdef double row_max = -INFINITY
    cdef Py_ssize_t index
    for index in range(trellis.column_map.n_used if matrix.has_offsets else 0):
        row_max = max(row_max, get_matrix_score(matrix, trellis.column_map, t, index))
    return select_row_offset(row_max)


@cython.final
cdef class Filter:
    """The filtered distribution at a stream's last position. It switches to log space at the first underflow."""

    cdef Graph graph
    cdef ForwardPass forward

    def __cinit__(self, Graph graph not None):
        self.graph, self.forward = graph, ForwardPass(graph, SUM_PRODUCT)

    def feed(self, Trellis trellis not None):
        """Process a chunk, which must have a path."""
        cdef Py_ssize_t first = self.forward.length
        cdef ForwardPass scaled = self.forward
        cdef bint is_reliable
        if scaled.semiring == SUM_PRODUCT:
            with nogil:
                is_reliable = feed_scaled(scaled, trellis)
            if is_reliable:
                return
            self.forward = convert_to_log_space(scaled, trellis.graph)
        with nogil:
            self.forward.begin_chunk(trellis, first, 0)
            while self.forward.advance_block(trellis):
                pass

    def compute_distribution(self):
        row = np.empty(self.graph.n_states)
        cdef const double* column = self.forward.previous
        if self.forward.semiring == LOG_SUM:
            exponentiate_column(self.graph, column, self.forward.scratch)
            column = self.forward.scratch
        write_probabilities(self.graph, column, sum_emitting(self.graph, column), False, <double*>get_data_pointer(row))
        return row


cdef bint feed_scaled(ForwardPass forward, Trellis trellis) except -1 nogil:
    """Return False, stopping at the current block, if the scaled sums become unreliable."""
    cdef double total
    forward.begin_chunk(trellis, forward.length, 0)
    if forward.driver.packed.unbounded:
        return False
    while forward.advance_block(trellis):
        total = sum_emitting(trellis.graph, forward.columns + (forward.count - 1) * forward.stride)
        if forward.driver.state.underflowed or not MIN_COLUMN_SUM < total < INFINITY:
            return False
    return True


cdef ForwardPass convert_to_log_space(ForwardPass scaled, Graph graph):
    cdef ForwardPass forward = ForwardPass(graph, LOG_SUM)
    cdef Py_ssize_t j
    forward.length = scaled.length - scaled.count
    for j in range(scaled.stride if forward.length else 0):
        forward.previous[j] = log(scaled.previous[j])
    return forward
