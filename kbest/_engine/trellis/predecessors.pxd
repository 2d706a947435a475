# The storage of a graph, and its construction in linear time. graph.pxd describes the arrays.
#
# Construction has two stages. The first fills the predecessor lists of the states, from an edge list or from matrices.
# `finish` then adds the per-state arrays and the rows that derive from them. After it, the storage is immutable,
# except in a private copy that `overwrite_probabilities` in weights.pyx changes.

from libc.stdint cimport int32_t, int64_t


cdef class PredecessorLists:
    cdef Py_ssize_t n_states, n_edges, n_silent, n_labels
    cdef bint varying
    cdef int64_t* indptr
    cdef int32_t* source
    cdef double* weight
    cdef int64_t* input_order              # (E,) each edge's index in the edge list; NULL if that was in CSR order

    cdef double* start                     # (m,)
    cdef double* end                       # (m,)
    cdef int32_t* label
    cdef int32_t* rank
    cdef int32_t* silent_order
    cdef int32_t* origin
    cdef int64_t* origin_run_ends
    cdef Py_ssize_t estimated_ns

    cdef int reserve_edges(self, Py_ssize_t count) except -1
    cdef bint append_matrix(self, const Py_buffer* view, Py_ssize_t first_source, Py_ssize_t first_target) except -1
    cdef int finish(self, start, end, label, origin) except -1
    cdef object create_view(self, const void* data, Py_ssize_t count, dtype)


# Return lists for `n_states` states that have no edge yet.
cdef PredecessorLists create_lists(Py_ssize_t n_states)
# Set the lists before the first symbol and the list of final states, from `start` and `end`.
cdef int append_boundary_rows(PredecessorLists lists) except -1


cdef inline bint is_float_array(const Py_buffer* view, int dimensions) noexcept:
    return view.ndim == dimensions and not view.format[1] and view.format[0] in b"df"
