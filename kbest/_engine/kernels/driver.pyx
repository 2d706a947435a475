"""Runs the kernels over a trellis; see driver.pxd."""

cimport cython
from libc.math cimport INFINITY, M_LN2, exp, frexp, log
from libc.stdint cimport int64_t

from kbest._engine.kernels.interface cimport LOG_PERIOD, Kernels, ScalingState
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.kernels.scalar cimport compute_scalar_column
from kbest._engine.kernels.weights cimport LOG_SUM, MAX_PLUS, SUM_PRODUCT, PackedWeights, Semiring, get_packed_weights
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.interrupts cimport POLL_INTERVAL_NS, poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport LINEAR, MAX_NARROW_WIDTH, PADDED, PADDING_CELLS, UNPADDED, RowBuffer, RowFormat
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window, has_symbols, has_underflow

from importlib import import_module

from kbest._engine.support.cpu import ACTIVE

cdef enum:
    SHIFT_BLOCK_SIZE = 16  # shifts summed directly between compensated additions

cdef Kernels kernels = import_module(f"kbest._engine.kernels.{ACTIVE}").VectorKernels()


@cython.final
cdef class RecursionDriver:
    def __cinit__(self, RowBuffer buffer=None):
        self.kernels, self.buffer = kernels, RowBuffer() if buffer is None else buffer

    def __dealloc__(self):
        release_array(self.state.scratch)

    cdef int bind_graph(self, Graph graph, Semiring semiring, bint backward) except -1 nogil:
        if self.graph is not graph or self.packed.semiring != semiring or self.packed.backward != backward:
            with gil:
                self.packed = get_packed_weights(graph, semiring, backward)
                self.graph = graph
        return 0

    cdef int begin_pass(self, Trellis trellis, double floor) except -1 nogil:
        self.last_window = get_window(trellis, 0 if self.packed.backward else trellis.length - 1)
        if trellis.windows != NULL:
            with gil:
                self.band_graph = trellis.graph.get_reversed() if self.packed.backward else trellis.graph
                self.edge_index = <int64_t*>get_data_pointer(self.band_graph.order) if self.packed.backward else NULL
        elif self.packed.weights == NULL:
            reserve_capacity(
                &self.state.scratch, self.packed.layout.n_weights + self.packed.n_edges + 2 * MAX_LANES, sizeof(double)
            )
        cdef bint underflows = (
            self.packed.semiring == SUM_PRODUCT and (self.packed.underflows or has_underflow(trellis))
        )
        self.state = ScalingState(0, 0, 0, 0, 0, 0, LOG_PERIOD, floor, underflows, False, self.state.scratch)
        return 0

    cdef int fetch_rows(self, Trellis trellis, Py_ssize_t t, Py_ssize_t lookahead) except -1 nogil:
        if self.buffer.rows.first <= t < self.buffer.rows.stop:
            return 0
        cdef bint scaled = self.packed.semiring == SUM_PRODUCT
        cdef RowFormat row_format = PADDED
        if has_symbols(trellis):
            row_format = LINEAR if scaled else PADDED
        elif self.packed.semiring == MAX_PLUS or (scaled and trellis.column_map.n_used <= MAX_NARROW_WIDTH):
            row_format = UNPADDED
        self.buffer.read_rows(trellis, t, lookahead, row_format)
        cdef Py_ssize_t count = self.buffer.rows.stop - self.buffer.rows.first
        if has_shifts(self.packed, trellis):
            reserve_capacity(&self.buffer.shifts, count + MAX_LANES, sizeof(double))
            if self.buffer.rows.table != self.buffer.cells:
                reserve_capacity(&self.buffer.cells, count * trellis.base.stride + PADDING_CELLS, sizeof(double))
            self.state.underflowed |= self.kernels.subtract_row_maxima(self.buffer, scaled)
        return self.buffer.expand_rows(trellis, self.packed.zero)

    cdef int advance_columns(
        self, Trellis trellis, Py_ssize_t step, Py_ssize_t count, const double* previous, double* out,
        double* pre_emission,
    ) except -1 nogil:
        cdef Py_ssize_t stop = step + count, stride = self.packed.stride, t
        cdef bint backward = self.packed.backward
        if trellis.windows != NULL:
            return advance_in_band(self, trellis, step, stop, previous, out, pre_emission)
        while step < stop:
            t = trellis.length - 1 - step if backward else step - self.state.first_position
            self.fetch_rows(trellis, t, step - stop if backward else stop - step)
            count = min(stop - step, t + 1 - self.buffer.rows.first if backward else self.buffer.rows.stop - t)
            if count * self.packed.column_ns > POLL_INTERVAL_NS:
                count = min(count, POLL_INTERVAL_NS // self.packed.column_ns + 1)
            self.kernels.advance_columns(
                self.packed, trellis, &self.state, &self.buffer.rows, step, count, previous, out, pre_emission
            )
            if has_shifts(self.packed, trellis):
                t -= self.buffer.rows.first + (count - 1 if backward else 0)
                add_shifts(&self.state, self.buffer.shifts + t, count)
            step, out = step + count, out + count * stride
            previous, pre_emission = out - stride, pre_emission + count * stride if pre_emission != NULL else NULL
            poll_interrupt(&self.estimated_ns, count * self.packed.column_ns)
        return 0

    cdef double compute_score(self, const double* last, Py_ssize_t length) noexcept nogil:
        cdef double unshifted = self.compute_unshifted_score(last, length)
        if unshifted == -INFINITY or self.state.shift == -INFINITY:  # on overflow, `shift_error` is NaN
            return -INFINITY
        return unshifted + self.state.shift_error + self.state.shift

    cdef double compute_unshifted_score(self, const double* last, Py_ssize_t length) noexcept nogil:
        if self.state.has_no_path:
            return -INFINITY
        return finish_pass(self.packed, &self.state, last, self.last_window, length)


cdef int advance_in_band(
    RecursionDriver self, Trellis trellis, Py_ssize_t step, Py_ssize_t stop, const double* previous, double* out,
    double* pre_emission,
) except -1 nogil:
    """Columns are never rescaled, so a cell's score is bitwise identical in a wide and in a narrow band."""
    cdef Py_ssize_t t, width
    while step < stop:
        t = trellis.length - 1 - step if self.packed.backward else step
        compute_scalar_column(
            self.packed, self.band_graph, self.edge_index, trellis, t, previous if step else NULL, out, pre_emission
        )
        step, width = step + 1, trellis.windows[t].width
        previous, out, pre_emission = out, out + width, pre_emission + width if pre_emission != NULL else NULL
        poll_interrupt(&self.estimated_ns, 20 * width)
    return 0


cdef inline bint has_shifts(PackedWeights packed, Trellis trellis) noexcept nogil:
    """LOG_SUM also subtracts row maxima: a row masked down to scores of -1e30 would absorb all other rows."""
    return packed.semiring != MAX_PLUS and not has_symbols(trellis)


cdef inline void add_shifts(ScalingState* state, const double* shifts, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t block, i
    cdef double total
    for block in range((count + SHIFT_BLOCK_SIZE - 1) // SHIFT_BLOCK_SIZE):
        total = 0
        for i in range(block * SHIFT_BLOCK_SIZE, min((block + 1) * SHIFT_BLOCK_SIZE, count)):
            total += shifts[i]
        add_compensated(&state.shift, &state.shift_error, total)


cdef double finish_pass(
    PackedWeights packed, const ScalingState* state, const double* last, Window window, Py_ssize_t length
) noexcept nogil:
    cdef double best = -INFINITY, total = 0
    cdef Py_ssize_t j
    if packed.semiring == SUM_PRODUCT:
        for j in range(packed.n_states):
            total += last[j] * packed.exit[j]
        if total < 1e-280 and (total or state.floor):  # the products may have underflowed
            return INFINITY
        if not total:
            for j in range(packed.n_states):
                if last[j] and packed.exit[j]:
                    return INFINITY
        best = compute_scaled_log(total, state.exponent) + (packed.entry_shift + packed.exit_shift)
        return best + (length - 1) * packed.step_shift + state.offset_error + state.offset
    if state.offset == -INFINITY:  # overflow, which leaves NaN in `offset_error`
        return -INFINITY
    for j in range(window.low, window.high):
        best = max(best, last[j - window.left] + packed.exit[j])
    if packed.semiring == LOG_SUM and best > -INFINITY:
        for j in range(window.low, window.high):
            total += exp(last[j - window.left] + packed.exit[j] - best)
        best += log(total)
    return best + state.offset_error + state.offset


cdef inline double compute_scaled_log(double value, double exponent) noexcept nogil:
    """Return log(value * 2 ** exponent), avoiding cancellation between large logarithms."""
    cdef int value_exponent
    value = frexp(value, &value_exponent)
    return log(2 * value) + (exponent + value_exponent - 1) * M_LN2
