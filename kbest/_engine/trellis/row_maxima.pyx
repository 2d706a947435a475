"""The derived column of row maxima; see row_maxima.pxd."""

from cython cimport floating
from libc.math cimport INFINITY, NAN

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport reserve_capacity
from kbest._engine.trellis.scores cimport ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis

from kbest._support.limits import require_memory


cdef int copy_with_row_maxima(Trellis trellis) except -1:
    cdef ScoreMatrix* matrix = &trellis.matrix
    cdef Py_ssize_t size = sizeof(float) if matrix.is_float32 else sizeof(double)
    cdef Py_ssize_t row_bytes = (matrix.n_columns + 1) * size
    require_memory(<double>trellis.length * row_bytes, "a wildcard needs a copy of the input, so split the input")
    reserve_capacity(&trellis.input_copy, trellis.length, row_bytes)
    if matrix.is_float32:
        copy_rows(matrix[0], trellis.length, <float*>trellis.input_copy + 1)
    else:
        copy_rows(matrix[0], trellis.length, <double*>trellis.input_copy + 1)
    matrix.cells, matrix.row_bytes, matrix.column_bytes = <char*>trellis.input_copy + size, row_bytes, size
    return 0


cdef int copy_rows(ScoreMatrix matrix, Py_ssize_t length, floating* out) except -1:
    cdef Py_ssize_t t, column, estimated_ns = 0
    cdef floating score, row_max
    cdef bint has_nan
    for t in range(length):
        row_max, has_nan = -INFINITY, False
        for column in range(matrix.n_columns):
            score = (<const floating*>(matrix.cells + t * matrix.row_bytes + column * matrix.column_bytes))[0]
            out[column], row_max = score, max(row_max, score)
            has_nan |= score != score
        (out - 1)[0] = NAN if has_nan else row_max
        out += matrix.n_columns + 1
        poll_interrupt(&estimated_ns, matrix.n_columns)
    return 0
