# The k-way merge of thesis 3.1: the best paths of a cell, from the lists of its predecessors.
#
# A list holds gaps: each path's score deficit against the cell's best, ascending from 0, with a +inf sentinel. The
# merge is stable, so the first j results do not depend on how many are requested.

cimport cython
from libc.stdint cimport int32_t, uint8_t

from kbest._engine.list_viterbi.column cimport Cell, Column, Link


cdef struct Input:
    const double* gaps
    Py_ssize_t length
    double shift    # added to each gap: how far this input's best is below the cell's
    Link link
    int32_t choice  # its index among the cell's links, or -1 until it is used


cdef struct Head:  # an input's next gap, in the heap
    double gap
    Py_ssize_t input


@cython.final
cdef class Merger:
    cdef Py_ssize_t k     # a list of this length may be truncated
    cdef Input* inputs    # filled by the caller, by ascending source
    cdef Py_ssize_t n_inputs
    cdef Head* heap
    cdef double* shifted  # scratch of `merge_pairwise`: two shifted inputs and a partial result
    cdef uint8_t* partial_choices
    cdef Py_ssize_t estimated_ns

    # Write at most `capacity` gaps, none above `limit`, and +inf. Append the cell's links and choices to `column`. If
    # `capacity` exceeds k, the merge stops when a list of length k is exhausted (thesis 3.3.2).
    cdef int merge_inputs(
        self, Column* column, Cell* cell, double* gaps, Py_ssize_t capacity, double limit
    ) except -1 nogil
    cdef int merge_pairwise(self, Cell* cell, Link* links, uint8_t* choices, double* gaps, double limit) except -1 nogil
    cdef int merge_with_heap(
        self, Cell* cell, Link* links, uint8_t* choices, double* gaps, double limit
    ) except -1 nogil
