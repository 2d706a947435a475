# Converts the scores of one protein to a SymbolTable with one row per position, since many passes read them.
#
# Each pass over an array of scores gathers, shifts and exponentiates its rows again. A SymbolTable is read in place.

from libc.stdint cimport int32_t

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.memory cimport get_data_pointer, reserve_capacity
from kbest._engine.trellis.rows cimport PADDED, RowBuffer, get_row
from kbest._engine.trellis.scores cimport RowIndex, ScoreMatrix, SymbolTable
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

cdef enum:
    MAX_TABLE_CELLS = 1 << 19  # 8 MB for both formats
    MAX_TABLE_ROWS = 1 << 13
    ROWS_PER_FETCH = 16        # fits the L1 cache

cdef object row_indices = np.arange(MAX_TABLE_ROWS, dtype=np.int32)
cdef const int32_t* ROW_INDICES = <int32_t*>get_data_pointer(row_indices)


cdef bint can_tabulate(Trellis source) noexcept:
    return (
        source.length * source.graph.stride <= MAX_TABLE_CELLS and source.length <= MAX_TABLE_ROWS
        and not source.matrix.has_offsets
    )


cdef int fill_table(Trellis tabulated, Trellis source, RecursionDriver driver) except -1 nogil:
    """Store each row of the unconstrained `source`, less its maximum, in the SymbolTable of its clone `tabulated`."""
    cdef Py_ssize_t stride = source.graph.stride, start = 0, i
    allocate_table(<SymbolTable>tabulated.column_map, source.length, source.graph.n_states, stride)
    tabulated.matrix = (<SymbolTable>tabulated.column_map).matrix
    cdef double total = 0, error = 0
    cdef bint underflows = False
    reserve_capacity(&driver.buffer.shifts, ROWS_PER_FETCH + MAX_LANES, sizeof(double))
    while start < source.length:
        driver.buffer.read_rows(source, start, ROWS_PER_FETCH, PADDED)
        driver.kernels.subtract_row_maxima(driver.buffer, False)
        for i in range(driver.buffer.rows.stop - start):
            add_compensated(&total, &error, driver.buffer.shifts[i])
        copy_by_state(driver.buffer, source, <double*>tabulated.matrix.cells + start * stride)
        underflows |= driver.kernels.subtract_row_maxima(driver.buffer, True)
        copy_by_state(driver.buffer, source, <double*>tabulated.matrix.linear + start * stride)
        start = driver.buffer.rows.stop
    tabulated.matrix_offset = total + error
    (<SymbolTable>tabulated.column_map).underflows = underflows
    return 0


cdef int allocate_table(SymbolTable table, Py_ssize_t n, Py_ssize_t m, Py_ssize_t stride) except -1 nogil:
    reserve_capacity(&table.logs, n * stride, sizeof(double))
    reserve_capacity(&table.linear, n * stride, sizeof(double))
    table.n_used, table.n_columns, table.n_rows = m, m, n
    table.matrix = ScoreMatrix(
        <char*>table.logs, table.linear, RowIndex(NULL, NULL, ROW_INDICES), stride * sizeof(double), sizeof(double), m,
        False, False,
    )
    return 0


cdef void copy_by_state(RowBuffer buffer, Trellis source, double* out) noexcept nogil:
    cdef Py_ssize_t stride = source.graph.stride, t, j
    cdef const int32_t* index = source.column_map.column_index
    cdef const double* row
    for t in range(buffer.rows.first, buffer.rows.stop):
        row = get_row(&buffer.rows, t)
        for j in range(stride):
            out[j] = row[j if index == NULL else index[j]]
        out += stride
