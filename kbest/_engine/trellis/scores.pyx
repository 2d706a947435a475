"""The storage of emission scores; see scores.pxd."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.large_scores cimport MIN_NOGIL_CELLS, has_large_cell

import numpy as np

from kbest._engine.support.logarithm import log
from kbest._support.limits import MAX_SCORE
from kbest.errors import InvalidInputError

cdef enum:
    CELLS_PER_BLOCK = 1 << 15   # amortises a NumPy call, and fits the L2 cache
    CELLS_PER_POLL = 1 << 20
    SLOW_DECAY_THRESHOLD = -10  # the log probability that each symbol needs for `decays_slowly`

cdef double max_score = MAX_SCORE
cdef int32_t IDENTITY_MAP[256]
IDENTITY_MAP[:] = range(256)


cdef const int32_t* get_identity_map() noexcept:
    return IDENTITY_MAP


cdef class ColumnMap:
    def __init__(self, Graph graph, columns=None):
        """`columns`, (m,), gives each state's column. Entries for silent states are ignored."""
        self.n_used = self.n_columns = graph.n_states
        self.shared = columns is not None
        if columns is None and not graph.n_silent:
            return
        columns = np.ascontiguousarray(columns, np.int32) if self.shared else np.arange(graph.n_states, dtype=np.int32)
        used_array, index_array = np.empty(graph.n_states - graph.n_silent, np.int32), np.empty(graph.stride, np.int32)
        cdef const int32_t* column = <int32_t*>get_data_pointer(columns)
        cdef int32_t* used = <int32_t*>get_data_pointer(used_array)
        cdef int32_t* index = <int32_t*>get_data_pointer(index_array)
        cdef Py_ssize_t count = 0, j
        for j in range(graph.n_states):
            if not graph.rank[j]:
                used[count], count = column[j], count + 1
        used_array.sort()
        count = 1
        for j in range(1, len(used_array)):
            used[count] = used[j]
            count += used[j] != used[count - 1]
        for j in range(graph.stride):
            index[j] = find_sorted(used, count, column[j]) if j < graph.n_states and not graph.rank[j] else count
        used[0] = max(used[0], -1)  # ROW_MAXIMUM; see row_maxima.pxd
        self.buffers = used_array[:count], index_array
        self.used_columns, self.column_index, self.n_used = used, index, count
        if self.shared:
            self.n_columns = max(used[count - 1], 0) + 1


cdef inline Py_ssize_t find_sorted(const int32_t* values, Py_ssize_t count, int32_t value) noexcept:
    """Return the index of `value`, which the ascending `values` contain, by a branchless binary search."""
    cdef Py_ssize_t first = 0
    while count > 1:
        first += (values[first + count // 2] <= value) * (count // 2)
        count -= count // 2
    return first


cdef class SymbolTable(ColumnMap):
    def __init__(self, Graph graph, probabilities, Py_ssize_t n_symbols, char_to_row):
        """`probabilities` is (m, codes). Codes >= `n_symbols` are ambiguity codes, which are assumed to be rare."""
        probabilities = np.ascontiguousarray(probabilities, np.float64)
        log_scores = log(probabilities)
        cdef const double* values = <double*>get_data_pointer(probabilities)
        cdef const double* log_values = <double*>get_data_pointer(log_scores)
        cdef Py_ssize_t m = graph.n_states, stride = graph.stride, n_codes = probabilities.shape[1], row, j
        cdef double row_max
        cdef bint has_zeros = False
        self.n_used, self.n_columns, self.n_rows, self.decays_slowly = m, m, n_codes + 1, True
        self.char_to_row[:] = char_to_row
        reserve_capacity(&self.logs, self.n_rows * stride, sizeof(double))
        reserve_capacity(&self.linear, self.n_rows * stride, sizeof(double))
        cdef double* logs = self.logs
        cdef double* linear = self.linear
        for row in range(self.n_rows):
            row_max = -INFINITY
            for j in range(stride):
                if j >= m or graph.rank[j]:
                    logs[j], linear[j] = -INFINITY, 0
                elif row == n_codes:
                    logs[j], linear[j] = 0, 1
                else:
                    logs[j], linear[j] = log_values[j * n_codes + row], values[j * n_codes + row]
                    if logs[j] <= MIN_LINEAR_LOG:
                        linear[j], has_zeros = 0, True
                        self.underflows |= logs[j] > -INFINITY
                row_max = max(row_max, logs[j])
            self.decays_slowly &= row_max > SLOW_DECAY_THRESHOLD
            logs += stride
            linear += stride
        self.matrix = ScoreMatrix(
            <char*>self.logs, self.linear, RowIndex(NULL, get_identity_map(), NULL), stride * sizeof(double),
            sizeof(double), m, False, False,
        )
        if has_zeros:
            list_active_states(self, graph, n_symbols)

    def __dealloc__(self):
        release_array(self.logs)
        release_array(self.linear)
        release_array(self.active.indptr)
        release_array(self.active.states)
        release_array(self.active.padded_states)


cdef int list_active_states(SymbolTable table, Graph graph, Py_ssize_t n_symbols) except -1:
    cdef Py_ssize_t m = graph.n_states, row, j, n_active = 0, max_active = 2
    cdef ActiveStates* active = &table.active
    reserve_capacity(&active.indptr, table.n_rows + 1, sizeof(int64_t))
    active.indptr[0] = 0
    for row in range(table.n_rows):
        reserve_capacity(&active.states, n_active + m, sizeof(int32_t))
        for j in range(m):
            active.states[n_active] = j
            n_active += table.logs[row * graph.stride + j] > -INFINITY or graph.rank[j] > 0
        active.indptr[row + 1] = n_active
        if row < n_symbols:
            max_active = max(max_active, n_active - active.indptr[row])
    if max_active <= min(m, 3) and not graph.n_silent:
        active.max_active = max_active
        reserve_capacity(&active.padded_states, table.n_rows * 4, sizeof(int32_t))
        for row in range(table.n_rows):
            pad_active_states(active, row, m, table.logs + row * graph.stride)
    return 0


cdef void pad_active_states(ActiveStates* active, Py_ssize_t row, Py_ssize_t m, const double* logs) noexcept:
    cdef int32_t* out = active.padded_states + 4 * row
    cdef Py_ssize_t j, n_padding = active.max_active - (active.indptr[row + 1] - active.indptr[row])
    out[0] = -1
    for j in range(m if n_padding >= 0 else 0):
        if logs[j] == -INFINITY:
            if not n_padding:
                continue
            n_padding -= 1
        out[0] = j
        out += 1


cdef class ComputedScores(ColumnMap):
    def __init__(self, ColumnMap columns, Py_ssize_t length, compute):
        """`compute(start, stop)` returns the log scores of those positions, one row each."""
        self.n_used, self.n_columns, self.shared = columns.n_used, columns.n_columns, columns.shared
        self.used_columns, self.column_index, self.buffers = columns.used_columns, columns.column_index, columns.buffers
        self.length, self.compute, self.block_length = length, compute, 1
        while 2 * self.block_length * self.n_columns <= CELLS_PER_BLOCK or self.block_length < 64:
            self.block_length *= 2
        self.block_offsets = np.full((length - 1) // self.block_length + 1, np.nan)

    cdef object compute_block(self, Py_ssize_t t, ScoreMatrix* matrix):
        cdef Py_ssize_t start = t & -self.block_length, count = min(self.block_length, self.length - start)
        scores = np.asarray(self.compute(start, start + count), np.float64)
        if scores.shape != (count, self.n_columns):
            raise ValueError(f"the log densities must have shape {(count, self.n_columns)}, not {scores.shape}")
        if not (scores.flags.forc and scores.flags.aligned):
            scores = scores.copy()
        matrix[0] = ScoreMatrix(
            <char*>get_data_pointer(scores if scores.flags.c_contiguous else scores.T), NULL,
            RowIndex(NULL, NULL, NULL), scores.strides[0], scores.strides[1], self.n_columns, False, False,
        )
        cdef double offset = 0
        if not validate_scores(matrix, self, count, &offset):
            used = scores if self.used_columns == NULL else scores[:, self.buffers[0]]
            position = start + np.argmin((used < MAX_SCORE).all(axis=1))
            raise InvalidInputError("a log density", int(position), f"is NaN, or not below {MAX_SCORE:g}")
        self.block_offsets[start // self.block_length] = offset
        matrix.cells -= start * matrix.row_bytes
        return scores

    cdef double sum_offsets(self) except? -1:
        cdef ScoreMatrix matrix
        for block in np.flatnonzero(np.isnan(self.block_offsets)):
            self.compute_block(block * self.block_length, &matrix)
        return sum(self.block_offsets[self.block_offsets != 0].tolist(), 0.0)


cdef bint validate_scores(ScoreMatrix* matrix, ColumnMap source, Py_ssize_t length, double* offset) except -1:
    if is_below_threshold(matrix, source, length):
        return True
    cdef Py_ssize_t t, i, estimated_ns = 0
    cdef double score, row_max, error = 0
    for t in range(length):
        row_max = -INFINITY
        for i in range(source.n_used):
            score = get_matrix_score(matrix, source, t, i)
            if not score < max_score:
                return False
            row_max = max(row_max, score)
        if select_row_offset(row_max):
            matrix.has_offsets = True
            add_compensated(offset, &error, row_max)
        poll_interrupt(&estimated_ns, source.n_used)
    if offset[0] > -INFINITY:
        offset[0] += error
    return True


cdef bint is_below_threshold(const ScoreMatrix* matrix, ColumnMap source, Py_ssize_t length) except -1:
    """Fast check in memory order: True if no row can be invalid or need an offset. False is inconclusive."""
    cdef Py_ssize_t size = sizeof(float) if matrix.is_float32 else sizeof(double), line, start, count, estimated_ns = 0
    cdef Py_ssize_t n_lines = length, line_bytes = matrix.row_bytes, line_length = matrix.n_columns
    cdef const char* cells
    cdef bint is_large
    if matrix.column_bytes != size:
        n_lines, line_bytes, line_length = matrix.n_columns, matrix.column_bytes, length
    if size not in (matrix.row_bytes, matrix.column_bytes) or matrix.n_columns > 8 * source.n_used:
        return False
    if line_bytes == line_length * size:
        n_lines, line_length = 1, n_lines * line_length
    for line in range(n_lines):
        start = 0
        while start < line_length:
            cells, count = matrix.cells + line * line_bytes + start * size, min(line_length - start, CELLS_PER_POLL)
            if count < MIN_NOGIL_CELLS:
                is_large = has_large_cell(matrix, cells, count)
            else:
                with nogil:
                    is_large = has_large_cell(matrix, cells, count)
            if is_large:
                return False
            start += count
            poll_interrupt(&estimated_ns, count)
    return True
