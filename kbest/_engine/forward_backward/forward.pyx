"""Forward and backward sums, in O(n E).

A scaled pass is fast, but a state 1e-400 below the column maximum underflows, and it may dominate later. Underflow only
lowers a sum. So when the CPU reports one, a second pass adds FLOOR, which exceeds any loss, to every cell and gives an
upper bound. If the bounds agree, the result is accurate; otherwise it is recomputed in log space. For posteriors, the
backward pass serves as the second pass at no extra cost.
"""

from libc.math cimport INFINITY, NAN, fabs, isfinite
from libc.string cimport memcpy

from kbest._engine.forward_backward.chunked_sums cimport MIN_CHUNKED_LENGTH, ChunkedSums, compute_chunked_sums
from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.failure cimport has_precision_loss
from kbest._engine.kernels.interface cimport ColumnBlock
from kbest._engine.kernels.lanes.batcher cimport LIKELIHOODS, LaneBatcher, LaneTask, create_batcher
from kbest._engine.kernels.table cimport SCORE_ONLY, CheckpointedTable, get_stored_column
from kbest._engine.kernels.weights cimport LOG_SUM, SUM_PRODUCT, PackedWeights
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window

import numpy as np

from kbest._engine.kernels.band import has_bandable_input, prune_for_posteriors

cdef enum:
    MAX_BLOCK_LENGTH = 64
    SPARSE_BLOCK_CELLS = 2048  # fits the L1 cache
    MAX_BLOCK_NS = 20_000_000

FLOOR = 1e-160  # 1e-280 of a rescaled column's maximum


cdef bint is_bound_tight(double lower, double upper, Py_ssize_t length) noexcept nogil:
    return isfinite(lower) and fabs(upper - lower) <= 1e-11 + 2e-15 * (length + fabs(lower))


cdef double run_scaled_forward(
    CheckpointedTable table, Trellis trellis, Py_ssize_t n_seeks, double floor
) except? -1 nogil:
    if trellis.windows != NULL:
        return INFINITY
    table.bind_graph(trellis.graph, SUM_PRODUCT)
    if table.driver.packed.unbounded:
        return INFINITY
    table.fill_columns(trellis, n_seeks, floor)
    cdef double log_z = table.compute_score(trellis)
    return INFINITY if log_z == -INFINITY and table.driver.state.underflowed else log_z


cdef double run_log_forward(CheckpointedTable table, Trellis trellis, Py_ssize_t n_seeks) except? -1 nogil:
    table.bind_graph(trellis.graph, LOG_SUM)
    table.fill_columns(trellis, n_seeks, 0)
    return table.compute_score(trellis)


cdef double run_forward(
    CheckpointedTable table, CheckpointedTable upper_table, Trellis trellis, Py_ssize_t n_seeks
) except? -1 nogil:
    cdef double log_z = run_scaled_forward(table, trellis, n_seeks, 0)
    if log_z < INFINITY:
        if not table.driver.state.underflowed:
            return log_z
        if is_bound_tight(log_z, run_scaled_forward(upper_table, trellis, SCORE_ONLY, FLOOR), trellis.length):
            return log_z
    return run_log_forward(table, trellis, n_seeks)


cdef bint has_lost_precision(CheckpointedTable table, Trellis trellis) except -1 nogil:
    if table.driver.packed.semiring != LOG_SUM:
        return False
    cdef const double* last = get_stored_column(table, trellis, trellis.length - 1)
    return has_precision_loss(trellis, table.driver.compute_unshifted_score(last, trellis.length))


cdef Py_ssize_t get_max_column_width(Trellis trellis) noexcept nogil:
    cdef Py_ssize_t max_width = get_window(trellis, 0).width, t
    for t in range(0 if trellis.windows == NULL else trellis.length):
        max_width = max(max_width, trellis.windows[t].width)
    return max_width


cdef Py_ssize_t get_max_block_length(PackedWeights packed, Trellis trellis) noexcept nogil:
    if trellis.windows != NULL:
        return 1
    cdef Py_ssize_t max_length = min(MAX_BLOCK_LENGTH, trellis.length, max(MAX_BLOCK_NS // packed.column_ns, 1))
    return (
        max_length if packed.layout.emitting is None else min(max_length, max(SPARSE_BLOCK_CELLS // packed.stride, 4))
    )


cdef class ForwardBackward:
    def __cinit__(self):
        self.table = CheckpointedTable()
        self.backward = RecursionDriver(self.table.driver.buffer)

    def __dealloc__(self):
        release_array(self.columns)

    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil:
        return 0

    cdef Py_ssize_t get_min_block_start(self, Py_ssize_t stop) noexcept nogil:
        return 0

    cdef void set_output_buffers(self, LaneBatcher batcher) noexcept nogil:
        pass

    cdef void consume_batch(self, LaneBatcher batcher) noexcept nogil:
        pass

    cdef LaneBatcher create_lane_batcher(self, InputChunk inputs, LaneTask task):
        self.table.bind_graph(inputs.representative.graph, SUM_PRODUCT)
        if task != LIKELIHOODS:
            self.backward.bind_graph(inputs.representative.graph, SUM_PRODUCT, True)
        return create_batcher(inputs, inputs.representative.graph, self.table.driver.packed, task)

    cdef int run_lane_batches(self, LaneBatcher batcher, const double* weights, double* log_z_values) except -1 nogil:
        cdef Py_ssize_t lane
        while batcher.load_next_batch():
            for lane in range(batcher.n_occupied):
                batcher.batch.weights[lane] = 1 if weights == NULL else weights[batcher.lane_inputs[lane]]
            self.set_output_buffers(batcher)
            if self.backward.kernels.run_lane_passes(batcher.packed, self.backward.packed, &batcher.batch):
                self.consume_batch(batcher)
                for lane in range(batcher.n_occupied):
                    batcher.inputs.items[batcher.lane_inputs[lane]].done = True
                    if log_z_values != NULL:
                        log_z_values[batcher.lane_inputs[lane]] = batcher.batch.scores[lane]
        return 0

    cdef double run_forward_backward(self, Trellis trellis, Py_ssize_t index, bint use_log_space) except? -1 nogil:
        cdef Py_ssize_t n_seeks = 0 if self.table.external_columns == NULL else SCORE_ONLY
        cdef double log_z = run_log_forward(self.table, trellis, n_seeks) if use_log_space else (
            run_scaled_forward(self.table, trellis, n_seeks, 0)
        )
        if not isfinite(log_z):
            return log_z if log_z == -INFINITY else INFINITY
        if has_lost_precision(self.table, trellis):
            return NAN
        self.backward.bind_graph(trellis.graph, LOG_SUM if use_log_space else SUM_PRODUCT, True)
        self.backward.begin_pass(trellis, FLOOR if self.table.driver.state.underflowed else 0)
        cdef Py_ssize_t stride = get_max_column_width(trellis), stop = trellis.length
        cdef Py_ssize_t max_length = get_max_block_length(self.backward.packed, trellis)
        reserve_capacity(&self.columns, (2 * max_length + 1) * stride + max_length, sizeof(double))
        cdef ColumnBlock block
        cdef Window window
        block.next_backward, block.pre_emission = self.columns, self.columns + (max_length + 1) * stride
        block.factors = block.pre_emission + max_length * stride
        cdef int bits = self.table.block_bits
        while stop:
            block.start = max(stop - max_length, (stop - 1) >> bits << bits, self.get_min_block_start(stop))
            window = get_window(trellis, block.start)
            block.count, block.stride, block.left = stop - block.start, window.width, window.left
            block.forward = get_stored_column(self.table, trellis, block.start)
            block.last = block.next_backward + block.count * stride
            self.backward.advance_columns(
                trellis, trellis.length - stop, block.count, block.next_backward, block.next_backward + stride,
                block.pre_emission,
            )
            if not self.backward.kernels.normalise_posteriors(self.backward.packed, trellis, &block):
                return INFINITY
            self.consume_block(trellis, index, &block)
            memcpy(block.next_backward, block.last, block.stride * sizeof(double))
            stop = block.start
        if (
            use_log_space
            or is_bound_tight(log_z, self.backward.compute_score(block.next_backward, trellis.length), trellis.length)
        ):
            return log_z
        return INFINITY


def compute_log_z(Trellis trellis):
    """Return the log of the sum over all paths, without the trellis's score offset."""
    cdef ChunkedSums sums = compute_chunked_sums(trellis, None, None, False)
    if sums is not None:
        return sums.log_z
    cdef CheckpointedTable table = CheckpointedTable(), upper_table = CheckpointedTable()
    cdef double log_z
    trellis = prune_for_posteriors(trellis)
    table.bind_graph(trellis.graph, SUM_PRODUCT)
    with nogil:
        log_z = run_forward(table, upper_table, trellis, SCORE_ONLY)
    return log_z


def compute_log_likelihoods(InputChunk inputs):
    log_z_values = np.zeros(inputs.count)
    if inputs.representative is None:
        return log_z_values
    if has_bandable_input(inputs):
        inputs.replace(prune_for_posteriors)
    cdef ForwardBackward passes = ForwardBackward()
    cdef CheckpointedTable upper_table = CheckpointedTable()
    cdef LaneBatcher batcher = passes.create_lane_batcher(inputs, LIKELIHOODS)
    cdef double* log_z = <double*>get_data_pointer(log_z_values)
    cdef Py_ssize_t index
    cdef ChunkedSums sums
    for index in range(inputs.count):
        if inputs.items[index].length >= MIN_CHUNKED_LENGTH:
            sums = compute_chunked_sums(<Trellis>inputs.get_trellis(index), None, None, False)
            if sums is not None:
                log_z[index], inputs.items[index].done = sums.log_z, True
    with nogil:
        passes.run_lane_batches(batcher, NULL, log_z)
        for index in range(inputs.count):
            if not inputs.items[index].done:
                log_z[index] = run_forward(passes.table, upper_table, <Trellis>inputs.get_trellis(index), SCORE_ONLY)
    inputs.add_score_offsets(log_z)
    return log_z_values
