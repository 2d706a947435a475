# The backward transition probabilities of a log-space forward table, for the scalar passes over a band.

from libc.math cimport INFINITY, exp

from kbest._engine.trellis.trellis cimport EdgeList, find_best_edge


cdef inline void compute_edge_probabilities(EdgeList edges, const double* column, double* out) noexcept nogil:
    """Write P(edge | its target cell) to `out`, or zeros if no path reaches it. `column` is that of the sources."""
    cdef double best = find_best_edge(edges, column).best, total = 0
    cdef Py_ssize_t e
    for e in range(edges.count):
        out[e] = exp(column[edges.source[e]] + edges.weight[e] - best) if best > -INFINITY else 0
        total += out[e]
    for e in range(edges.count if total else 0):
        out[e] /= total
