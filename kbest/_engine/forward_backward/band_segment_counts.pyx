"""The distribution of the number of segments with a label, in a banded trellis.

A traceback of all paths at once moves the posterior mass of each (state, number of later segments) to the previous
position. As in segment_counts.pyx, the lowest and the highest counts are pruned while their mass is negligible.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from kbest._engine.forward_backward.edge_probabilities cimport compute_edge_probabilities
from kbest._engine.forward_backward.forward cimport has_lost_precision, run_log_forward
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, Window, get_final_edges, get_incoming_edges

import numpy as np

from kbest._engine.kernels.band import prune_for_posteriors

MIN_TOLERANCE = 1e-20  # the band omits smaller probabilities

cdef double MIN_MASS = 1e-40  # of a cell that is traced; it avoids denormal numbers


cdef class CountTraceback:
    cdef Trellis trellis
    cdef CheckpointedTable table
    cdef int32_t label
    cdef const uint8_t* segment_starts  # (m,) or NULL
    cdef double* masses                 # (window width, stride) by state and layer
    cdef double* next_masses
    cdef double* probabilities          # of one cell's edges
    cdef Py_ssize_t stride, first_layer, n_layers
    cdef Py_ssize_t min_count           # of `first_layer`

    def __dealloc__(self):
        release_array(self.masses)
        release_array(self.next_masses)
        release_array(self.probabilities)


def compute_band_segment_counts(Trellis trellis, int32_t label, segment_starts, double tolerance, bint by_first_label):
    """Return P(count), or P(first label, count), for a bandable trellis. `segment_starts` is (m,) bool, or None."""
    cdef CountTraceback self = CountTraceback()
    cdef Trellis band = prune_for_posteriors(trellis)
    cdef Py_ssize_t t, j, layer, estimated_ns = 0
    cdef double log_z
    self.trellis, self.table, self.label = band, CheckpointedTable(), label
    if segment_starts is not None:
        self.segment_starts = <uint8_t*>get_data_pointer(segment_starts)
    reserve_capacity(&self.probabilities, band.graph.n_states, sizeof(double))
    with nogil:
        log_z = run_log_forward(self.table, band, 0)
    if log_z == -INFINITY or has_lost_precision(self.table, band):
        raise diagnose_failure(trellis)
    with nogil:
        begin_traceback(self)
        for t in range(band.length - 1, 0, -1):
            trace_position(self, t)
            prune_layers(self, band.windows[t - 1].width, tolerance)
            poll_interrupt(&estimated_ns, band.windows[t].width * (30 + self.n_layers))

    cdef Py_ssize_t n_counts = self.min_count + self.n_layers + 1
    cdef Window window = band.windows[0]
    joint = np.zeros((band.graph.n_labels if by_first_label else 1, n_counts))
    cdef double* out = <double*>get_data_pointer(joint)
    cdef const int32_t* labels = band.graph.label
    for j in range(window.low, window.high):
        for layer in range(self.n_layers):
            out[by_first_label * labels[j] * n_counts + self.min_count + layer + (labels[j] == label)] += (
                self.masses[(j - window.left) * self.stride + self.first_layer + layer]
            )
    joint = joint[:, :np.flatnonzero(joint.any(axis=0)).max() + 1]
    return (joint if by_first_label else joint[0]) / joint.sum()


cdef int begin_traceback(CountTraceback self) except -1 nogil:
    cdef EdgeList edges = get_final_edges(self.trellis)
    cdef Window window = self.trellis.windows[edges.column]
    cdef Py_ssize_t e
    self.stride = self.n_layers = 1
    reserve_capacity(&self.masses, window.width, sizeof(double))
    memset(self.masses, 0, window.width * sizeof(double))
    compute_edge_probabilities(edges, get_column(self.table, self.trellis, edges.column), self.probabilities)
    for e in range(edges.count):
        self.masses[edges.source[e] - window.left] = self.probabilities[e]
    return 0


cdef int trace_position(CountTraceback self, Py_ssize_t t) except -1 nogil:
    """Replace the masses of position t by those of t - 1, which have one more layer."""
    cdef Window window = self.trellis.windows[t], previous = self.trellis.windows[t - 1]
    cdef Py_ssize_t n_layers = self.n_layers, j, e, layer
    cdef const int32_t* labels = self.trellis.graph.label
    cdef const double* column = get_column(self.table, self.trellis, t - 1)
    cdef const double* masses
    cdef double* out
    cdef double total, probability
    cdef EdgeList edges
    reserve_capacity(&self.next_masses, previous.width * (n_layers + 1), sizeof(double))
    memset(self.next_masses, 0, previous.width * (n_layers + 1) * sizeof(double))
    for j in range(window.low, window.high):
        masses, total = self.masses + (j - window.left) * self.stride + self.first_layer, 0
        for layer in range(n_layers):
            total += masses[layer]
        if total < MIN_MASS:
            continue
        edges = get_incoming_edges(self.trellis, t, j)
        compute_edge_probabilities(edges, column, self.probabilities)
        for e in range(edges.count):
            probability = self.probabilities[e]
            out = self.next_masses + (edges.source[e] - previous.left) * (n_layers + 1)
            out += labels[j] == self.label and (
                labels[edges.source[e]] != self.label or (self.segment_starts != NULL and self.segment_starts[j] != 0)
            )
            for layer in range(n_layers if probability >= MIN_MASS else 0):
                out[layer] += probability * masses[layer]
    self.masses, self.next_masses = self.next_masses, self.masses
    self.first_layer, self.stride, self.n_layers = 0, n_layers + 1, n_layers + 1
    return 0


cdef inline double sum_layer(CountTraceback self, Py_ssize_t layer, Py_ssize_t width) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(width):
        total += self.masses[i * self.stride + layer]
    return total


cdef void prune_layers(CountTraceback self, Py_ssize_t width, double tolerance) noexcept nogil:
    while self.n_layers > 1 and sum_layer(self, self.n_layers - 1, width) <= tolerance:
        self.n_layers -= 1
    while self.n_layers > 1 and sum_layer(self, self.first_layer, width) <= tolerance:
        self.first_layer, self.min_count, self.n_layers = self.first_layer + 1, self.min_count + 1, self.n_layers - 1
