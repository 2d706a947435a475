# Online Viterbi for k = 1: the survivor path of every state, from the vector kernels that `decode` uses.
#
# The kernels fill a block of columns. A traceback from all reachable cells of the last column finds the cells on
# survivor paths, and only those are added to the tree. The result equals that of adding every cell and pruning.

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.list_viterbi.column cimport Cell, Column
from kbest._engine.list_viterbi.tree cimport Tree
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    RENORMALISATION_PERIOD = 64  # positions; shared with list Viterbi, for bitwise identical scores


cdef inline void renormalise_column(
    double* best, const Cell* cells, Py_ssize_t count, double* offset, double* offset_error
) noexcept nogil:
    """Move a column's highest score into the offset, so that rounding does not grow with the input.

    The column has the states of `count` cells, or without `cells` the first `count` states.
    """
    cdef double maximum = -INFINITY
    cdef Py_ssize_t i
    for i in range(count):
        maximum = max(maximum, best[i if cells == NULL else cells[i].state])
    for i in range(count):
        best[i if cells == NULL else cells[i].state] -= maximum
    add_compensated(offset, offset_error, maximum)


@cython.final
cdef class SurvivorTracker:
    cdef Tree tree
    cdef RecursionDriver driver
    cdef Py_ssize_t stride, block_length
    cdef double* columns  # (1 + block_length, stride); the first is the column before the block

    # A visit is a cell on a survivor. Those of row r of `columns` run from starts[r + 1] up to starts[r].
    cdef int32_t* states
    cdef int32_t* sources
    cdef Py_ssize_t* starts
    cdef int64_t* visited_at   # (m + 1,) the `generation` of the last column in which each state was visited
    cdef int64_t generation
    cdef uint8_t* trunk        # by row - 1; replaces the visits where a kernel traces a single survivor
    cdef int64_t* silent_keys  # scratch
    cdef Column column         # one column's visits, as the tree takes them
    cdef Py_ssize_t estimated_ns

    # Process positions `start` to `stop`, or until no path remains, and return the position reached. On entry and exit,
    # `best` (m,) holds the scores of the tree's last column, minus `offset` and `offset_error`.
    cdef Py_ssize_t feed_positions(
        self, Trellis trellis, Py_ssize_t start, Py_ssize_t stop, double* best, double* offset, double* offset_error
    ) except -1 nogil
    cdef Py_ssize_t trace_survivors(self, Trellis trellis, Py_ssize_t start, Py_ssize_t count) noexcept nogil
    cdef int extend_tree(self, Py_ssize_t trunk_end, Py_ssize_t count) except -1 nogil
    cdef int add_row(self, Py_ssize_t row, Py_ssize_t position) except -1 nogil
