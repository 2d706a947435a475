# Every back pointer of every cell (thesis 3.2), in O(k m n) memory.
#
# A pointer is the index of an incoming edge. States of in-degree 1 need none. The others have a slot in each column,
# sized for the column's longest list.

cimport cython
from libc.stdint cimport int32_t, uint8_t

from kbest._engine.list_viterbi.back_pointers cimport BackPointers
from kbest._engine.trellis.trellis cimport Trellis


cdef struct StoredColumn:
    uint8_t* pointers  # (n_slots, slot_bytes), inside a page
    Py_ssize_t slot_bytes


@cython.final
cdef class PointerMatrix(BackPointers):
    cdef Trellis trellis
    cdef int width  # bytes per pointer
    cdef int state_bits  # a node is (position + 1) << state_bits | state
    cdef int32_t* slot  # (m + 1,) of each state and START, or -1
    cdef Py_ssize_t n_slots
    cdef StoredColumn* columns  # (n + 1,) from position -1

    cdef uint8_t** pages  # columns are never moved once written
    cdef Py_ssize_t n_pages
    cdef uint8_t* unused  # the rest of the last page
    cdef Py_ssize_t n_unused, n_used

    cdef double estimate_bytes(self, Py_ssize_t k) noexcept
    cdef int add_page(self, Py_ssize_t min_size) except -1 nogil
