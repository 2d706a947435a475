# The states and transitions of a model, with log weights. It is immutable.
#
# A cell is (position t, state j). Column t holds the emitting states that emit symbol t and the silent states visited
# after it; column -1 holds START and the silent states visited before the first symbol. An edge into an emitting state
# therefore comes from the previous column, and an edge into a silent state from the same column.

from libc.stdint cimport int32_t, int64_t


cdef class Graph:
    cdef readonly Py_ssize_t n_states      # m. As a source, state index m denotes START
    cdef readonly Py_ssize_t stride        # the length of a column: m rounded up to a multiple of LANES
    cdef readonly Py_ssize_t n_edges       # E, the transitions between states
    cdef readonly Py_ssize_t n_silent
    cdef readonly Py_ssize_t n_labels
    cdef readonly bint varying             # the weights are time-varying, and stored in the trellis

    # Predecessor lists in CSR format, with ascending sources. Row j < m lists the predecessors of state j; row m + j
    # lists those before the first symbol (silent states, then START); row 2m lists the final states, with end weights.
    cdef const int64_t* indptr             # (2m + 2,) the offset of each row
    cdef const int32_t* source
    cdef const double* weight              # finite, unless the graph is time-varying

    cdef const int32_t* silent_order       # (n_silent,) topological
    cdef const int32_t* rank               # (m,) 0 if emitting, else 1 + the state's index in `silent_order`
    cdef const int32_t* label              # (m,) -1 if silent
    cdef const int32_t* origin             # (m,) in a product graph, the base state of each state; else NULL
    cdef const int64_t* origin_run_ends    # the end of each run of states with consecutive `origin` values

    cdef readonly object arrays            # the GraphArrays, with edges in CSR order; each is built on first access
    cdef object input_order                # `order`, built on first access
    cdef tuple buffers                     # (the PredecessorLists that owns the pointers above,)
    cdef Graph reverse                     # the transposed graph, built on first use
    cdef object compiled                   # the CompiledGraph of weights.pyx, built on first use
    cdef object __weakref__


cdef inline int64_t get_cell_key(Graph graph, Py_ssize_t t, Py_ssize_t state) noexcept nogil:
    """Return a key that increases along every path. It identifies a silent cell uniquely."""
    return (t + 1) * (graph.n_silent + 1) + graph.rank[state]
