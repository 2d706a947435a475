# A chunk is a trellis that continues an earlier one. Ordinary edges lead into its first position. If their weights vary
# by step, they are stored one step before the trellis's first.

from libc.stdint cimport int32_t, int64_t

from kbest._engine.trellis.trellis cimport TRACEBACK_BUFFER, EdgeList, Trellis, get_step_weights


cdef struct IncomingEdges:  # the edges into the emitting states of one position, in CSR form
    const int64_t* indptr
    const int32_t* source
    const double* weight
    Py_ssize_t column


cdef inline IncomingEdges get_position_edges(Trellis trellis, Py_ssize_t t, bint is_continuation) noexcept nogil:
    cdef IncomingEdges edges
    edges.indptr, edges.source, edges.weight = trellis.graph.indptr, trellis.graph.source, trellis.graph.weight
    edges.column = t - 1
    if not t and not is_continuation:
        edges.indptr += trellis.graph.n_states
    elif trellis.by_step.weights != NULL:
        edges.weight = get_step_weights(trellis, t - 1, TRACEBACK_BUFFER)
    return edges


cdef inline EdgeList get_state_edges(IncomingEdges lists, Py_ssize_t state) noexcept nogil:
    cdef EdgeList edges
    cdef int64_t first = lists.indptr[state]
    edges.count, edges.column = lists.indptr[state + 1] - first, lists.column
    edges.source, edges.weight = lists.source + first, lists.weight + first
    return edges
