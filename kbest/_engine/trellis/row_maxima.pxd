# A state whose column is ROW_MAXIMUM reads the maximum of each row. The ColumnMap calls it column -1, and the trellis
# stores it just before each row, so that the kernels read it like any other column.

from kbest._engine.trellis.scores cimport ColumnMap
from kbest._engine.trellis.trellis cimport Trellis


cdef inline bint reads_row_maxima(ColumnMap column_map) noexcept nogil:
    return column_map.shared and column_map.used_columns[0] < 0


# Replace the trellis's matrix by a row-major copy in the same dtype, with column -1. That is NaN if its row has a NaN.
cdef int copy_with_row_maxima(Trellis trellis) except -1
