"""The three uses of the posteriors in training; emission_counts.pxd has the design."""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcmp, memcpy, memset

from kbest._engine.forward_backward.chunked_sums cimport sum_columns
from kbest._engine.kernels.chunks.interface cimport MAX_CHUNK_STATES
from kbest._engine.kernels.interface cimport ColumnBlock, Kernels
from kbest._engine.kernels.lanes.batcher cimport LaneBatcher
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport RowView
from kbest._engine.trellis.scores cimport ColumnMap, ComputedScores, RowIndex, ScoreMatrix, SymbolTable, get_row_index
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window

import numpy as np


cdef class EmissionCounts:
    cdef int restart(self) except -1:
        return 0

    cdef int add_block(
        self, Kernels kernels, Trellis trellis, Py_ssize_t input_index, const ColumnBlock* block, double weight
    ) except -1 nogil:
        return 0

    cdef void set_output_buffers(self, LaneBatcher batcher, Py_ssize_t first) noexcept nogil:
        pass

    # A long input that runs in chunks arrives as intervals of (positions, m) posteriors, instead of through
    # `add_block`. `summarize_interval` runs on any thread, and may be repeated for an interval with corrected
    # posteriors. Then either `add_summary` receives each interval's last result in order, or `discard_intervals` runs.

    def supports_intervals(self, Trellis trellis):
        return trellis.column_map.used_columns == NULL or trellis.column_map.used_columns[0] >= 0

    def add_summary(self, summary):
        pass

    def discard_intervals(self, Trellis trellis, Py_ssize_t input_index):
        pass


cdef class SymbolCounts(EmissionCounts):
    """Accumulates the posteriors by symbol."""

    cdef object table  # (rows, stride)
    cdef double* cells
    cdef Py_ssize_t n_states, stride

    def __init__(self, Graph graph, SymbolTable table):
        self.table, self.supports_lanes = np.zeros((table.n_rows, graph.stride)), True
        self.cells, self.n_states, self.stride = <double*>get_data_pointer(self.table), graph.n_states, graph.stride

    @property
    def counts(self):
        """The counts, as (codes, m). Missing symbols are excluded."""
        return self.table[:len(self.table) - 1, :self.n_states]

    cdef int restart(self) except -1:
        self.table.fill(0)
        return 0

    cdef int add_block(
        self, Kernels kernels, Trellis trellis, Py_ssize_t input_index, const ColumnBlock* block, double weight
    ) except -1 nogil:
        kernels.count_symbols(trellis, block, weight, self.cells)
        return 0

    cdef void set_output_buffers(self, LaneBatcher batcher, Py_ssize_t first) noexcept nogil:
        cdef Py_ssize_t lane
        batcher.batch.width, batcher.batch.accumulates = self.n_states, True
        for lane in range(batcher.n_occupied):
            batcher.batch.results[lane] = RowView(
                self.cells, (<Trellis>batcher.inputs.get_trellis(batcher.lane_inputs[lane])).matrix.rows, 0, 0,
                self.stride,
            )

    def summarize_interval(self, Trellis trellis, Py_ssize_t input_index, double weight, Py_ssize_t start, posteriors):
        counts = np.zeros((len(self.table), self.n_states))
        cdef Py_ssize_t m = self.n_states, length = len(posteriors), t, j
        cdef const double* source = <double*>get_data_pointer(posteriors)
        cdef double* cells = <double*>get_data_pointer(counts)
        cdef double* row
        cdef RowIndex symbols = trellis.matrix.rows
        with nogil:
            for t in range(length):
                row = cells + get_row_index(&symbols, start + t) * m
                for j in range(m):
                    row[j] += source[t * m + j]
        return weight * counts

    def add_summary(self, summary):
        self.table[:, :self.n_states] += summary


cdef class ScoreGradients(EmissionCounts):
    """Writes the posteriors by score column into `out`, from row `starts[input]` on.

    `out` is float64. An impossible input's rows and any further columns keep their values.
    """

    cdef object out
    cdef double* cells
    cdef int64_t* starts
    cdef Py_ssize_t width

    def __init__(self, ColumnMap source, out, starts):
        """`starts` is a list or an int64 array."""
        cdef Py_ssize_t count = len(starts), i
        self.out, self.cells = out, <double*>get_data_pointer(out)
        self.width, self.supports_lanes = out.shape[1], source.column_index == NULL
        reserve_capacity(&self.starts, count, sizeof(int64_t))
        if type(starts) is list:
            for i in range(count):
                self.starts[i] = starts[i]
        else:
            memcpy(self.starts, get_data_pointer(starts), count * sizeof(int64_t))

    def __dealloc__(self):
        release_array(self.starts)

    cdef int add_block(
        self, Kernels kernels, Trellis trellis, Py_ssize_t input_index, const ColumnBlock* block, double weight
    ) except -1 nogil:
        cdef double* out = self.cells + self.starts[input_index] * self.width
        write_by_column(kernels, trellis, block, 0, block.count, weight, out, self.width)
        return 0

    cdef void set_output_buffers(self, LaneBatcher batcher, Py_ssize_t first) noexcept nogil:
        cdef Py_ssize_t lane
        batcher.batch.width = self.width
        for lane in range(batcher.n_occupied):
            batcher.batch.results[lane] = RowView(
                self.cells + self.starts[first + batcher.lane_inputs[lane]] * self.width, RowIndex(NULL, NULL, NULL), 0,
                0, self.width,
            )

    def summarize_interval(self, Trellis trellis, Py_ssize_t input_index, double weight, Py_ssize_t start, posteriors):
        start += self.starts[input_index]
        sum_score_columns(trellis, posteriors, weight, self.out[start:start + len(posteriors)])

    def discard_intervals(self, Trellis trellis, Py_ssize_t input_index):
        memset(self.cells + self.starts[input_index] * self.width, 0, trellis.length * self.width * sizeof(double))


cdef class PosteriorBlocks(EmissionCounts):
    """For computed scores: calls `accumulate(summarize(input, start, posteriors))` for each block.

    The array is reused for the next block. `summarize` must have no side effects, since it may run on any thread, and
    more than once for a block. After `restart()`, the same blocks are delivered again.
    """

    cdef object summarize, accumulate, on_restart, buffer
    cdef double* cells

    def __init__(self, summarize, accumulate, restart):
        self.summarize, self.accumulate, self.on_restart = summarize, accumulate, restart

    cdef int restart(self) except -1:
        self.on_restart()
        return 0

    cdef int add_block(
        self, Kernels kernels, Trellis trellis, Py_ssize_t input_index, const ColumnBlock* block, double weight
    ) except -1 nogil:
        cdef Py_ssize_t width = trellis.column_map.n_columns, stop = block.start + block.count, n_written = 0
        if stop == trellis.length:
            with gil:
                self.reserve_buffer(<ComputedScores?>trellis.column_map)
        cdef Py_ssize_t size = (<ComputedScores>trellis.column_map).block_length, first, count
        while n_written < block.count:
            first = (stop - 1) & -size
            count = stop - max(first, block.start)
            write_by_column(
                kernels, trellis, block, n_written, n_written + count, weight, self.cells - first * width, width
            )
            n_written, stop = n_written + count, stop - count
            if stop == first:
                with gil:
                    self.accumulate(self.summarize(input_index, first, self.buffer[:trellis.length - first]))
        return 0

    def summarize_interval(self, Trellis trellis, Py_ssize_t input_index, double weight, Py_ssize_t start, posteriors):
        if weight == 1 and trellis.column_map.column_index == NULL:
            return self.summarize(input_index, start, posteriors)
        by_column = np.empty((len(posteriors), trellis.column_map.n_columns))
        sum_score_columns(trellis, posteriors, weight, by_column)
        return self.summarize(input_index, start, by_column)

    def add_summary(self, summary):
        self.accumulate(summary)

    cdef int reserve_buffer(self, ComputedScores source) except -1:
        shape = source.block_length, source.n_columns
        if self.buffer is None or self.buffer.shape != shape:
            self.buffer = np.empty(shape)
            self.cells = <double*>get_data_pointer(self.buffer)
        return 0


cdef int sum_score_columns(Trellis trellis, posteriors, double weight, out) except -1:
    """Write the posteriors of an interval to `out`, by score column."""
    if trellis.column_map.column_index == NULL:
        return sum_columns(posteriors, NULL, weight, out)
    cdef int32_t columns[MAX_CHUNK_STATES]
    cdef Py_ssize_t j
    for j in range(trellis.graph.n_states):
        columns[j] = trellis.column_map.used_columns[trellis.column_map.column_index[j]]
    return sum_columns(posteriors, columns, weight, out)


cdef inline void write_by_column(
    Kernels kernels, Trellis trellis, const ColumnBlock* block, Py_ssize_t begin, Py_ssize_t end, double weight,
    double* out, Py_ssize_t width,
) noexcept nogil:
    """Write rows `begin` to `end` of the posteriors in `block`, each to the row of `out` for its position."""
    cdef Py_ssize_t m = trellis.graph.n_states, t, i, j, column
    cdef Window window = get_window(trellis, block.start)
    cdef const double* posteriors
    cdef double* row
    if weight == 1 and trellis.column_map.column_index == NULL:
        row = out + (block.start + block.count - 1 - begin) * width
        kernels.copy_rows(block.pre_emission + begin * window.width, window.width, row, -width, end - begin, m)
        return
    for i in range(begin, end):
        t = block.start + block.count - 1 - i
        posteriors, row = block.pre_emission + i * window.width, out + t * width
        if trellis.column_map.column_index == NULL:
            for j in range(m):
                row[j] = weight * posteriors[j]
            continue
        memset(row, 0, width * sizeof(double))
        for j in range(window.low, window.high):
            if not trellis.graph.rank[j]:
                column = trellis.column_map.used_columns[trellis.column_map.column_index[j]]
                if column < 0:  # the row maximum
                    column = find_max_column(&trellis.matrix, t)
                row[column] += weight * posteriors[j - window.left]


cdef Py_ssize_t find_max_column(const ScoreMatrix* matrix, Py_ssize_t t) noexcept nogil:
    """Return the first column that equals the maximum of row t, which is stored as column -1."""
    cdef const char* row = matrix.cells + t * matrix.row_bytes
    cdef Py_ssize_t size = matrix.column_bytes, column = 0
    while memcmp(row + column * size, row - size, size):
        column += 1
    return column
