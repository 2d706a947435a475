"""Reads rows of scores for the kernels; see rows.pxd."""

from cython cimport floating
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport ExpandedColumnMap, is_expanded
from kbest._engine.trellis.scores cimport (
    ColumnMap, ComputedScores, RowIndex, ScoreMatrix, get_row_index, select_row_offset,
)
from kbest._engine.trellis.trellis cimport Trellis, has_symbols, is_constrained

from kbest._engine.support.cpu import LANES

cdef enum:
    MAX_CELLS = 16384  # fits the L2 cache, and covers one block of a CheckpointedTable
    ROWS_PER_TILE = 32
    ROWS_PER_GATHER = 4
    STRIP_WIDTH = 4    # columns that are copied together

cdef Py_ssize_t lanes = LANES


cdef class RowBuffer:
    def __dealloc__(self):
        release_array(self.cells)
        release_array(self.scratch)
        release_array(self.shifts)

    cdef void invalidate(self) noexcept nogil:
        self.rows.first = self.rows.stop = 0
        self.block.cells = NULL

    cdef int read_rows(self, Trellis trellis, Py_ssize_t t, Py_ssize_t count, RowFormat row_format) except -1 nogil:
        cdef Py_ssize_t max_rows = max(MAX_CELLS // max(trellis.graph.stride, trellis.base.stride), 1)
        if is_column_major(trellis) and trellis.graph.stride < MAX_CELLS:  # avoids reloading cache lines per row
            max_rows = max(max_rows, ROWS_PER_TILE)
            count = max(count, ROWS_PER_TILE) if count > 0 else min(count, -ROWS_PER_TILE)
        cdef Py_ssize_t first = t if count > 0 else t + 1 + max(count, -max_rows), low = 0, high = trellis.length
        cdef Py_ssize_t stop = t + min(count, max_rows) if count > 0 else t + 1
        cdef const ScoreMatrix* matrix = &trellis.matrix
        self.rows.first = self.rows.stop = 0  # remains invalid if an exception is raised
        if matrix.cells == NULL:
            matrix, low = &self.block, t & -(<ComputedScores>trellis.column_map).block_length
            high = min(low + (<ComputedScores>trellis.column_map).block_length, high)
            if matrix.cells == NULL or self.block_start != low:
                with gil:
                    self.block_start = -1
                    self.block_owner = (<ComputedScores>trellis.column_map).compute_block(t, &self.block)
                    self.block_start = low
        first, stop = max(first, low), min(stop, high)
        # A vector load may extend past the end of a row, so validated rows must follow it.
        cdef bint in_place = is_readable_in_place(trellis, matrix) and (has_symbols(trellis) or (
            row_format == UNPADDED and matrix.row_bytes == trellis.base.n_states * <Py_ssize_t>sizeof(double)
            and (high - stop + 1) * trellis.base.n_states >= trellis.base.stride
        ))
        if in_place and has_symbols(trellis) and trellis.graph.origin == NULL:
            first, stop = low, high
        return load_rows(self, trellis, matrix, first, stop, row_format == LINEAR, in_place)

    cdef int expand_rows(self, Trellis trellis, double impossible) except -1 nogil:
        if self.by_column:
            expand_columns(self, trellis)
        if trellis.graph.origin != NULL:
            expand_to_product(self, trellis, impossible)
        return 0

    cdef int read_all_rows(self, Trellis trellis, bint linear) except -1 nogil:
        load_rows(
            self, trellis, &trellis.matrix, 0, trellis.length, linear, is_readable_in_place(trellis, &trellis.matrix)
        )
        return self.expand_rows(trellis, 0 if linear else -INFINITY)


cdef const double* get_emission_row(
    RowBuffer buffer, Trellis trellis, Py_ssize_t t, Py_ssize_t lookahead
) except NULL nogil:
    if not buffer.rows.first <= t < buffer.rows.stop:
        buffer.read_rows(trellis, t, lookahead, PADDED)
        buffer.expand_rows(trellis, -INFINITY)
    return get_row(&buffer.rows, t)


cdef inline bint is_column_major(Trellis trellis) noexcept nogil:
    return 0 < trellis.matrix.row_bytes < trellis.matrix.column_bytes


cdef inline bint is_readable_in_place(Trellis trellis, const ScoreMatrix* matrix) noexcept nogil:
    return (
        matrix.column_bytes == sizeof(double) and not matrix.is_float32 and not matrix.has_offsets
        and trellis.column_map.column_index == NULL and not is_constrained(trellis)
        and (trellis.graph.origin == NULL or has_symbols(trellis))
    )


cdef inline int load_rows(
    RowBuffer self, Trellis trellis, const ScoreMatrix* stored, Py_ssize_t first, Py_ssize_t stop, bint linear,
    bint in_place,
) except -1 nogil:
    cdef ScoreMatrix matrix = stored[0]
    if linear:
        matrix.cells = <const char*>matrix.linear
    self.by_column = trellis.column_map.column_index != NULL
    self.width = trellis.column_map.n_used
    if in_place:
        if matrix.rows.narrow != NULL:
            matrix.rows.narrow += first
        elif matrix.rows.wide != NULL:
            matrix.rows.wide += first
        else:
            matrix.cells += first * matrix.row_bytes
        self.rows = RowView(
            <const double*>matrix.cells, matrix.rows, first, stop, matrix.row_bytes // <Py_ssize_t>sizeof(double)
        )
        return 0

    cdef Py_ssize_t step = (self.width + self.by_column + lanes - 1) & -lanes, count = stop - first, i, j
    cdef double impossible = 0 if linear else -INFINITY
    reserve_capacity(&self.cells, count * step + PADDING_CELLS, sizeof(double))
    self.rows = RowView(self.cells, RowIndex(NULL, NULL, NULL), first, stop, step)
    if matrix.is_float32:
        gather_scores(<const float*>matrix.cells, matrix, trellis.column_map, first, count, self.cells, step)
    else:
        gather_scores(<const double*>matrix.cells, matrix, trellis.column_map, first, count, self.cells, step)
    for j in range(self.width, step):
        for i in range(count):
            self.cells[i * step + j] = impossible
    for i in range(count if matrix.has_offsets else 0):
        subtract_row_offset(self.cells + i * step, self.width)
    if is_constrained(trellis):
        if self.by_column:
            expand_columns(self, trellis)
        apply_mask(self, trellis, impossible)
    return 0


cdef void gather_scores(
    const floating* cells, ScoreMatrix matrix, ColumnMap column_map, Py_ssize_t first, Py_ssize_t count, double* out,
    Py_ssize_t step,
) noexcept nogil:
    cdef Py_ssize_t width = column_map.n_used, tile, low, high, left, size, column, i, j
    cdef Py_ssize_t row_stride = matrix.row_bytes // <Py_ssize_t>sizeof(floating)
    cdef Py_ssize_t column_stride = matrix.column_bytes // <Py_ssize_t>sizeof(floating)
    cdef const floating* line
    if matrix.linear != NULL or (column_stride == 1 and column_map.used_columns == NULL and width > 4):
        for i in range(count):
            line = cells + get_row_index(&matrix.rows, first + i) * row_stride
            for j in range(width):
                out[i * step + j] = line[j]
        return
    cdef const floating* lines[STRIP_WIDTH]
    for tile in range((count + ROWS_PER_TILE - 1) // ROWS_PER_TILE):  # tiling suits any memory order
        low, high, left = tile * ROWS_PER_TILE, min((tile + 1) * ROWS_PER_TILE, count), 0
        while left < width:
            size = STRIP_WIDTH if width - left >= STRIP_WIDTH else 1
            for j in range(size):
                column = left + j if column_map.used_columns == NULL else column_map.used_columns[left + j]
                lines[j] = cells + first * row_stride + column * column_stride
            if size == STRIP_WIDTH:
                for i in range(low, high):
                    for j in range(STRIP_WIDTH):
                        out[i * step + left + j] = lines[j][i * row_stride]
            else:
                for i in range(low, high):
                    out[i * step + left] = lines[0][i * row_stride]
            left += size


cdef inline void subtract_row_offset(double* row, Py_ssize_t width) noexcept nogil:
    cdef double row_max = -INFINITY
    cdef Py_ssize_t j
    for j in range(width):
        row_max = max(row_max, row[j])
    row_max = select_row_offset(row_max)
    for j in range(width):
        row[j] -= row_max


cdef void apply_mask(RowBuffer self, Trellis trellis, double impossible) noexcept nogil:
    cdef Py_ssize_t m = trellis.base.n_states, t, j
    cdef double* row = self.cells
    cdef const uint8_t* allowed
    cdef const int32_t* label = trellis.base.label
    cdef double score
    for t in range(self.rows.first, self.rows.stop):
        if trellis.constraints.mask != NULL and is_expanded(trellis):
            mask_runs(trellis, t, row, impossible)
        elif trellis.constraints.mask != NULL:
            allowed = trellis.constraints.mask + get_row_index(&trellis.constraints.rows, t) * m
            for j in range(m):
                score = row[j]
                row[j] = score if allowed[j] else impossible
        if trellis.constraints.labels != NULL:
            for j in range(m):
                score = row[j]
                row[j] = score if label[j] == trellis.constraints.labels[t] else impossible
        row += self.rows.step


cdef void mask_runs(Trellis trellis, Py_ssize_t t, double* row, double impossible) noexcept nogil:
    cdef const int32_t* offsets = (<ExpandedColumnMap>trellis.column_map).offsets
    cdef Py_ssize_t m = (<ExpandedColumnMap>trellis.column_map).n_model_states, j
    cdef const uint8_t* allowed = trellis.constraints.mask + get_row_index(&trellis.constraints.rows, t) * m
    for j in range(m):
        if not allowed[j]:
            fill_scores(row + offsets[j], offsets[j + 1] - offsets[j], impossible)


cdef void expand_to_runs(Trellis trellis, const double* columns, double* row) noexcept nogil:
    cdef const int32_t* offsets = (<ExpandedColumnMap>trellis.column_map).offsets
    cdef const int32_t* index = trellis.column_map.column_index
    cdef Py_ssize_t m = (<ExpandedColumnMap>trellis.column_map).n_model_states, j
    for j in range(m):
        fill_scores(row + offsets[j], offsets[j + 1] - offsets[j], columns[index[offsets[j]]])
    fill_scores(row + offsets[m], trellis.base.stride - offsets[m], columns[trellis.column_map.n_used])


cdef inline void fill_scores(double* scores, Py_ssize_t count, double score) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        scores[i] = score


cdef inline int widen_rows(RowBuffer self, Py_ssize_t width, Py_ssize_t step) except -1 nogil:
    """Point `cells` at a buffer for wider rows. The existing rows remain readable."""
    reserve_capacity(&self.scratch, (self.rows.stop - self.rows.first) * step + PADDING_CELLS, sizeof(double))
    self.cells, self.scratch = self.scratch, self.cells
    self.rows.table, self.rows.index, self.rows.step, self.width = self.cells, RowIndex(NULL, NULL, NULL), step, width
    return 0


cdef inline void gather_rows(
    const double* rows, Py_ssize_t step, int count, const int32_t* index, double* out, Py_ssize_t stride
) noexcept nogil:
    """Gather `count` rows together, which share the loads of `index`. Adjacent cells share one store."""
    cdef Py_ssize_t pair, left, right
    cdef double first, second
    cdef int i
    for pair in range(stride // 2):
        left, right = index[2 * pair], index[2 * pair + 1]
        for i in range(count):
            first, second = rows[i * step + left], rows[i * step + right]
            out[i * stride + 2 * pair], out[i * stride + 2 * pair + 1] = first, second


cdef int expand_columns(RowBuffer self, Trellis trellis) except -1 nogil:
    cdef Py_ssize_t stride = trellis.base.stride, count = self.rows.stop - self.rows.first, t = 0
    cdef RowView narrow = self.rows
    widen_rows(self, trellis.base.n_states, stride)
    cdef const int32_t* index = trellis.column_map.column_index
    while t < count and is_expanded(trellis):
        expand_to_runs(trellis, narrow.table + t * narrow.step, self.cells + t * stride)
        t += 1
    while t + ROWS_PER_GATHER <= count:
        gather_rows(
            narrow.table + t * narrow.step, narrow.step, ROWS_PER_GATHER, index, self.cells + t * stride, stride
        )
        t += ROWS_PER_GATHER
    while t < count:
        gather_rows(narrow.table + t * narrow.step, narrow.step, 1, index, self.cells + t * stride, stride)
        t += 1
    self.by_column = False
    return 0


cdef int expand_to_product(RowBuffer self, Trellis trellis, double impossible) except -1 nogil:
    cdef Py_ssize_t m = trellis.graph.n_states, stride = trellis.graph.stride, j, t
    cdef RowView narrow = self.rows
    widen_rows(self, m, stride)
    cdef const int64_t* ends
    cdef const double* row
    cdef double* out = self.cells
    for t in range(narrow.first, narrow.stop):
        j, ends, row = 0, trellis.graph.origin_run_ends, get_row(&narrow, t)
        while j < m:
            memcpy(out + j, row + trellis.graph.origin[j], (ends[0] - j) * sizeof(double))
            j = ends[0]
            ends += 1
        for j in range(m, stride):
            out[j] = impossible
        out += stride
    return 0
