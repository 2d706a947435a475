"""The scalar reference implementation of the recursion, in log space.

The SIMD kernels are tested against it. It also computes banded trellises.

    column[t][j] = score[t][j] + max or logsumexp, over the edges i -> j, of column[t - 1][i] + weight

A silent state has no emission score, and its sources are in the same column.
"""

from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int64_t

from kbest._engine.kernels.simd cimport LANES, vadd, vec, vload, vmax, vreduce_max
from kbest._engine.kernels.weights cimport MAX_PLUS, PackedWeights
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport compute_row_offset, get_emission_score
from kbest._engine.trellis.trellis cimport RECURSION_BUFFER, Trellis, Window, get_step_weights, get_window

cdef enum:
    NEGLIGIBLE_GAP = -40  # nats below the largest term of a sum


cdef struct SourceColumn:
    const double* column
    Window window
    const double* weights      # by edge
    const int64_t* edge_index  # each edge's index in `weights`, or NULL for the identity


cdef void compute_scalar_column(
    PackedWeights packed, Graph graph, const int64_t* edge_index, Trellis trellis, Py_ssize_t t, const double* previous,
    double* out, double* pre_emission,
) noexcept nogil:
    cdef Window window = get_window(trellis, t)
    cdef Py_ssize_t previous_t = t + 1 if packed.backward else t - 1, i, j
    cdef SourceColumn sources = SourceColumn(previous, window, graph.weight, NULL)
    if previous != NULL:
        sources.window = get_window(trellis, previous_t)
        if graph.varying:
            sources.weights = get_step_weights(trellis, min(t, previous_t), RECURSION_BUFFER)
            sources.edge_index = edge_index
    for i in range(window.width):
        out[i] = -INFINITY
        if pre_emission != NULL:
            pre_emission[i] = -INFINITY

    cdef double offset = compute_row_offset(trellis, t), total
    for j in range(window.low, window.high):
        if not graph.rank[j]:
            total = packed.entry[j] if previous == NULL else reduce_incoming(packed, graph, j, &sources)
            out[j - window.left] = total + get_emission_score(trellis, t, j, offset)
            if pre_emission != NULL:
                pre_emission[j - window.left] = total
    sources.column, sources.window = out, window
    for i in range(graph.n_silent):
        j = graph.silent_order[i]
        out[j - window.left] = reduce_incoming(packed, graph, j, &sources)


cdef inline double reduce_incoming(
    PackedWeights packed, Graph graph, Py_ssize_t state, const SourceColumn* sources
) noexcept nogil:
    cdef double best = -INFINITY, total = 0, gap
    cdef Py_ssize_t first = graph.indptr[state], count = graph.indptr[state + 1] - first, e, source
    if packed.semiring == MAX_PLUS and count >= 2 * LANES and sources.edge_index == NULL:
        source = graph.source[first]
        if sources.window.low <= source and source + count - 1 == graph.source[first + count - 1] < sources.window.high:
            return find_max_sum(sources.column + source - sources.window.left, sources.weights + first, count)
    for e in range(graph.indptr[state], graph.indptr[state + 1]):
        best = max(best, compute_term(graph, e, sources))
    if packed.semiring == MAX_PLUS or best == -INFINITY:
        return best
    for e in range(graph.indptr[state], graph.indptr[state + 1]):
        gap = compute_term(graph, e, sources) - best
        total += 1 if gap == 0 else exp(gap) if gap > NEGLIGIBLE_GAP else 0
    return best + log(total)


cdef inline double find_max_sum(const double* scores, const double* weights, Py_ssize_t count) noexcept nogil:
    """Return max(scores + weights) over count >= 2 * LANES consecutive sources, as in a lattice. Loads may overlap."""
    cdef Py_ssize_t last = count - 2 * LANES, i = 0
    cdef vec even = vadd(vload(scores + last), vload(weights + last))
    cdef vec odd = vadd(vload(scores + last + LANES), vload(weights + last + LANES))
    while i < last:
        even = vmax(even, vadd(vload(scores + i), vload(weights + i)))
        odd = vmax(odd, vadd(vload(scores + i + LANES), vload(weights + i + LANES)))
        i += 2 * LANES
    return vreduce_max(vmax(even, odd))


cdef inline double compute_term(Graph graph, Py_ssize_t e, const SourceColumn* sources) noexcept nogil:
    cdef Py_ssize_t source = graph.source[e]
    if not sources.window.low <= source < sources.window.high:
        return -INFINITY
    cdef double weight = sources.weights[e if sources.edge_index == NULL else sources.edge_index[e]]
    return sources.column[source - sources.window.left] + weight
