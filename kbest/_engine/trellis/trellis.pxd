# One input as the kernels read it: a graph, a row of emission scores for each position, and constraints.

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.support.memory cimport ArrayHeader
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.scores cimport ActiveStates, ColumnMap, RowIndex, ScoreMatrix, SymbolTable, get_row_index


cdef struct EdgeList:                      # the incoming edges of one cell
    Py_ssize_t count
    const int32_t* source                  # ascending; graph.n_states denotes START
    const double* weight                   # may contain -inf
    Py_ssize_t column                      # the position of the sources


cdef struct Constraints:
    const uint8_t* mask                    # (rows, m), or NULL
    RowIndex rows
    const int32_t* labels                  # (n,) the required label at each position, or NULL


cdef struct StepWeights:                   # the weights of a time-varying graph
    const double* weights                  # (n - 1, E), or NULL. Row t leads from position t to t + 1
    Py_ssize_t stride                      # E, or 0 if all steps share one row
    void* computed                         # a ComputedSteps, or NULL. If set, `weights` is only a non-NULL marker


# Each thread has two buffers for computed weights. A row is valid until the next request for its buffer.
cdef enum StepBuffer:
    RECURSION_BUFFER                       # for code that computes columns
    TRACEBACK_BUFFER                       # for `get_incoming_edges`, so that its result outlives a recomputed block


cdef class ComputedSteps:                  # the weights of a time-varying graph, computed on demand
    cdef const double* compute_row(self, Py_ssize_t step, StepBuffer buffer) noexcept nogil
    # Add `scale` times the (E,) edge posteriors of one step to `counts`, whose layout the subclass defines.
    cdef void add_counts(self, Py_ssize_t step, const double* posteriors, double scale, double* counts) noexcept nogil


# A banded trellis excludes most states at each position, and each column stores only a window of states.
cdef struct Window:
    int32_t low, high                      # the states that paths may use
    int32_t left, width                    # the stored states: also all sources of the next window, padded to LANES
    int64_t start                          # the number of cells in all previous columns


cdef struct InlineCodes:                   # inline storage for the copy of a short input
    ArrayHeader header
    char codes[128]


cdef class Trellis:
    cdef readonly Graph graph
    cdef readonly Graph base               # the graph that scores and masks refer to; see Graph.origin
    cdef readonly Py_ssize_t length        # n, at least 1
    cdef ColumnMap column_map
    cdef ScoreMatrix matrix
    cdef double matrix_offset              # see scores.pxd
    cdef Constraints constraints
    cdef StepWeights by_step
    cdef const Window* windows             # (n + 1,) or NULL

    # The owners of the pointers above. A clone owns its original, and through it all of these.
    cdef readonly object mask              # the kbest.Mask that owns `constraints.mask`, or None
    cdef object owner
    cdef object steps_owner                # the array or ComputedSteps that owns `by_step`, or None
    cdef void* input_copy
    cdef double* steps_copy
    cdef InlineCodes inline_storage

    cdef Trellis clone(self)


cdef inline bint has_symbols(Trellis trellis) noexcept nogil:
    """Return whether the scores come from a SymbolTable."""
    return trellis.matrix.linear != NULL


cdef inline bint has_underflow(Trellis trellis) noexcept nogil:
    return has_symbols(trellis) and (<SymbolTable>trellis.column_map).underflows


cdef inline const ActiveStates* get_active_states(Trellis trellis) noexcept nogil:
    """Return the active states of each symbol, or NULL if the symbols exclude no state."""
    if (
        has_symbols(trellis) and trellis.graph.origin == NULL
        and (<SymbolTable>trellis.column_map).active.indptr != NULL
    ):
        return &(<SymbolTable>trellis.column_map).active
    return NULL


cdef inline Window get_window(Trellis trellis, Py_ssize_t t) noexcept nogil:
    if trellis.windows != NULL:
        return trellis.windows[t]
    return Window(0, trellis.graph.n_states, 0, trellis.graph.stride, t * trellis.graph.stride)


cdef inline bint is_constrained(Trellis trellis) noexcept nogil:
    return trellis.constraints.mask != NULL or trellis.constraints.labels != NULL


cdef inline bint is_allowed(Trellis trellis, Py_ssize_t t, Py_ssize_t state) noexcept nogil:
    """Return whether the constraints allow `state`, of the base graph, at position t."""
    cdef const Constraints* constraints = &trellis.constraints
    if constraints.labels != NULL and constraints.labels[t] != trellis.base.label[state]:
        return False
    return constraints.mask == NULL or (
        constraints.mask[get_row_index(&constraints.rows, t) * trellis.base.n_states + state]
    )


cdef inline EdgeList get_row_edges(Graph graph, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef EdgeList edges
    edges.count = graph.indptr[row + 1] - graph.indptr[row]
    edges.source = graph.source + graph.indptr[row]
    edges.weight = graph.weight + graph.indptr[row]
    edges.column = column
    return edges


cdef inline const double* get_step_weights(Trellis trellis, Py_ssize_t step, StepBuffer buffer) noexcept nogil:
    """Return the (E,) weights of a time-varying graph from position `step` to the next."""
    if trellis.by_step.computed != NULL:
        return (<ComputedSteps>trellis.by_step.computed).compute_row(step, buffer)
    return trellis.by_step.weights + step * trellis.by_step.stride


cdef inline EdgeList get_incoming_edges(Trellis trellis, Py_ssize_t t, Py_ssize_t state) noexcept nogil:
    """Return the edges into cell (t, state). Computed weights are valid until a call for another position."""
    return get_buffered_edges(trellis, t, state, TRACEBACK_BUFFER)


cdef inline EdgeList get_buffered_edges(
    Trellis trellis, Py_ssize_t t, Py_ssize_t state, StepBuffer buffer
) noexcept nogil:
    cdef Py_ssize_t column = t if trellis.graph.rank[state] else t - 1
    if column < 0:
        return get_row_edges(trellis.graph, trellis.graph.n_states + state, column)
    cdef EdgeList edges = get_row_edges(trellis.graph, state, column)
    if trellis.by_step.weights != NULL:
        edges.weight = get_step_weights(trellis, column, buffer) + trellis.graph.indptr[state]
    return edges


cdef inline EdgeList get_final_edges(Trellis trellis) noexcept nogil:
    """Return the edges from the last column to the end of the path."""
    return get_row_edges(trellis.graph, 2 * trellis.graph.n_states, trellis.length - 1)


cdef struct BestEdge:
    Py_ssize_t edge, source
    double best, second_best


cdef inline BestEdge find_best_edge(EdgeList edges, const double* column) noexcept nogil:
    """Return the first edge with the maximum score. `column` holds the scores of the sources."""
    cdef BestEdge choice = BestEdge(0, 0, -INFINITY, -INFINITY)
    cdef Py_ssize_t e
    cdef double score
    for e in range(edges.count):
        score = column[edges.source[e]] + edges.weight[e]
        choice.second_best = max(choice.second_best, min(score, choice.best))
        choice.edge = e if score > choice.best else choice.edge
        choice.best = max(choice.best, score)
    if edges.count:
        choice.source = edges.source[choice.edge]
    return choice
