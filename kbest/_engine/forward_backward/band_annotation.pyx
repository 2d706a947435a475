"""Posterior and maximum expected accuracy decoding in a banded trellis, without the (n, labels) posteriors.

The recurrence of enumeration/accuracy.pyx runs backward here, so that it consumes each position's posteriors at once.
"""

from libc.math cimport INFINITY, isfinite
from libc.stdint cimport int32_t

from kbest._engine.forward_backward.forward cimport ForwardBackward
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.interface cimport ColumnBlock
from kbest._engine.kernels.table cimport get_column
from kbest._engine.support.float_limits cimport LOG_UNDERFLOW_GAP
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport (
    EdgeList, Trellis, Window, find_best_edge, get_final_edges, get_incoming_edges,
)

import numpy as np

from kbest._engine.kernels.band import prune_for_posteriors


cdef class BandAnnotation(ForwardBackward):
    cdef double* label_posteriors  # (labels,) zero between positions
    cdef double* gains             # (2, m) by parity of the position: the best gain after each cell, then from it on
    cdef int32_t* successors       # by stored cell: the next state of the best continuation
    cdef int32_t* best_labels      # (n,) the most probable label at each position
    cdef bint requires_path

    def __dealloc__(self):
        release_array(self.gains)
        release_array(self.successors)

    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil:
        cdef Py_ssize_t t = block.start, j
        cdef Window window = trellis.windows[t]
        cdef const int32_t* labels = trellis.graph.label
        cdef double* posteriors = self.label_posteriors
        cdef int32_t best = labels[window.low]
        for j in range(window.low, window.high):
            posteriors[labels[j]] += block.pre_emission[j - window.left]
        for j in range(window.low, window.high):
            if posteriors[labels[j]] > posteriors[best] or (
                posteriors[labels[j]] == posteriors[best] and labels[j] < best
            ):
                best = labels[j]
        self.best_labels[t] = best
        if self.requires_path:
            propagate_gains(self, trellis, t)
        for j in range(window.low, window.high):
            posteriors[labels[j]] = 0
        return 0


cdef inline double* get_gains(BandAnnotation self, Trellis trellis, Py_ssize_t t) noexcept nogil:
    return self.gains + (t & 1) * trellis.graph.n_states


cdef inline void clear_gains(BandAnnotation self, Trellis trellis, Py_ssize_t t) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(trellis.windows[t].low, trellis.windows[t].high):
        get_gains(self, trellis, t)[j] = -INFINITY


cdef int propagate_gains(BandAnnotation self, Trellis trellis, Py_ssize_t t) except -1 nogil:
    """Add the posteriors of position t to its gains, and pass those to position t - 1."""
    cdef double* gains = get_gains(self, trellis, t)
    cdef Py_ssize_t j
    if t == trellis.length - 1:
        clear_gains(self, trellis, t)
        relax_sources(self, trellis, get_final_edges(trellis), -1, 0)
    if t:
        clear_gains(self, trellis, t - 1)
    for j in range(trellis.windows[t].low, trellis.windows[t].high):
        gains[j] += self.label_posteriors[trellis.graph.label[j]]
        if t and gains[j] > -INFINITY:
            relax_sources(self, trellis, get_incoming_edges(trellis, t, j), j, gains[j])
    return 0


cdef inline int relax_sources(
    BandAnnotation self, Trellis trellis, EdgeList edges, int32_t target, double gain
) except -1 nogil:
    """Raise the gain of each reachable source of a feasible edge to `gain`, and record `target` as its successor."""
    cdef const double* scores = get_column(self.table, trellis, edges.column)
    cdef double threshold = find_best_edge(edges, scores).best - LOG_UNDERFLOW_GAP, score
    cdef double* gains = get_gains(self, trellis, edges.column)
    cdef Window window = trellis.windows[edges.column]
    cdef Py_ssize_t e, source
    for e in range(edges.count):
        source = edges.source[e]
        score = scores[source] + edges.weight[e]
        if score > -INFINITY and score >= threshold and gain > gains[source]:
            gains[source], self.successors[window.start + source - window.left] = gain, target
    return 0


def annotate_in_band(Trellis trellis, bint requires_path):
    """Return the label indices with the most expected correct positions: of a legal path, if `requires_path`."""
    cdef BandAnnotation self = BandAnnotation()
    cdef Trellis band = prune_for_posteriors(trellis)
    cdef Py_ssize_t n = band.length, t, j, state = band.windows[0].low
    cdef double log_z
    labels, label_posteriors = np.empty(n, np.int32), np.zeros(band.graph.n_labels)
    self.best_labels, self.requires_path = <int32_t*>get_data_pointer(labels), requires_path
    self.label_posteriors = <double*>get_data_pointer(label_posteriors)
    if requires_path:
        reserve_capacity(&self.gains, 2 * band.graph.n_states, sizeof(double))
        reserve_capacity(&self.successors, band.windows[n].start, sizeof(int32_t))
    with nogil:
        log_z = self.run_forward_backward(band, 0, True)
    if not isfinite(log_z):
        raise diagnose_failure(trellis)
    if requires_path:
        for j in range(band.windows[0].low, band.windows[0].high):
            state = j if self.gains[j] > self.gains[state] else state
        for t in range(n):
            self.best_labels[t] = band.graph.label[state]
            state = self.successors[band.windows[t].start + state - band.windows[t].left]
    return labels
