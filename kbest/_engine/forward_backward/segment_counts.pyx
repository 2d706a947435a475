"""The distribution of the number of segments with a label, summed over all paths.

This is a backward pass over (state, number of remaining segments), with one layer per count. The forward table gives
each layer's posterior mass at every position, so negligible layers are pruned and only a few layers are active. The
backward direction also yields the first state. The cost is O(n E) per active layer.
"""

from libc.math cimport INFINITY, exp, log, nextafter
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from kbest._engine.forward_backward.forward cimport has_lost_precision, run_forward, run_log_forward
from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.kernels.weights cimport SUM_PRODUCT, get_packed_weights
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.rows cimport get_row
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

cdef double TARGET_MASS = 1e120  # the layers' masses are rescaled to this sum


cdef class CountLayers:
    def __cinit__(self, layers):
        self.layers = layers
        self.table, self.upper_table, self.driver = CheckpointedTable(), CheckpointedTable(), RecursionDriver()

    def __dealloc__(self):
        release_array(self.previous)
        release_array(self.current)
        release_array(self.pre_emission)
        release_array(self.masses)
        release_array(self.scratch)

    cdef int run_forward_pass(self, Trellis trellis) except -1 nogil:
        self.log_z = run_forward(self.table, self.upper_table, trellis, 0)
        return 0

    cdef Py_ssize_t count_segments(
        self, Trellis trellis, Trellis layered_steps, int32_t label, double tolerance, double** joint
    ) except -1 nogil:
        if self.log_z == -INFINITY or has_lost_precision(self.table, trellis):
            with gil:
                raise diagnose_failure(trellis)
        if not run_layered_pass(self, trellis, layered_steps, label, tolerance):
            run_log_forward(self.table, trellis, 0)
            run_layered_pass(self, trellis, layered_steps, label, tolerance)
        reserve_capacity(joint, trellis.graph.n_labels * (self.min_count + self.n_layers), sizeof(double))
        sum_by_first_label(self, trellis, joint[0])
        return self.min_count + self.n_layers


def compute_segment_counts(Trellis trellis, int32_t label, layers, double tolerance):
    """Return P(first label, count) as (labels, counts).

    `layers` is the two-layer graph of kbest.inference.segment_counts, with its packed weights.
    """
    cdef CountLayers self = CountLayers(layers)
    cdef Trellis layered_steps = layers.with_layer_weights(trellis)
    cdef double* cells = NULL
    cdef Py_ssize_t width
    self.table.bind_graph(trellis.graph, SUM_PRODUCT)
    try:
        with nogil:
            self.run_forward_pass(trellis)
            width = self.count_segments(trellis, layered_steps, label, tolerance, &cells)
        joint = np.empty((trellis.graph.n_labels, width))
        memcpy(get_data_pointer(joint), cells, trellis.graph.n_labels * width * sizeof(double))
    finally:
        release_array(cells)
    return joint


cdef int sum_by_first_label(CountLayers self, Trellis trellis, double* out) except -1 nogil:
    cdef Py_ssize_t width = self.min_count + self.n_layers
    fill_array(out, trellis.graph.n_labels * width, 0)
    cdef const double* first = get_column(self.table, trellis, 0)
    cdef const double* pre_emission
    cdef Py_ssize_t layer, j
    cdef bint scaled = self.layered.semiring == SUM_PRODUCT
    cdef double total = sum_masses(self, True) if scaled else find_max_term(self, trellis, first)
    cdef double term, joint_sum = 0
    for layer in range(self.n_layers):
        pre_emission = self.pre_emission + (self.n_skipped + layer + 1) * self.size
        for j in range(trellis.graph.n_states):
            if not trellis.graph.rank[j]:
                term = first[j] * pre_emission[j] / total if scaled else exp(first[j] + pre_emission[j] - total)
                out[trellis.graph.label[j] * width + self.min_count + layer] += term
                joint_sum += term
    for j in range(trellis.graph.n_labels * width):
        out[j] /= joint_sum
    return 0


cdef double find_max_term(CountLayers self, Trellis trellis, const double* first) noexcept nogil:
    """Return the maximum log term. Near a score like -1e30, a sum in another order may round far from every term."""
    cdef double maximum = -INFINITY
    cdef Py_ssize_t layer, j
    for layer in range(self.n_skipped + 1, self.n_skipped + 1 + self.n_layers):
        for j in range(trellis.graph.n_states):
            if not trellis.graph.rank[j]:
                maximum = max(maximum, first[j] + self.pre_emission[layer * self.size + j])
    return maximum


cdef bint run_layered_pass(
    CountLayers self, Trellis trellis, Trellis layered_steps, int32_t label, double tolerance
) except -1 nogil:
    """Return False if the scaled pass underflows or overflows."""
    if self.layered is None or self.layered.semiring != self.table.driver.packed.semiring:
        with gil:
            self.unlayered = get_packed_weights(trellis.graph, self.table.driver.packed.semiring, True)
            self.driver.packed = self.layered = self.layers.get_packed_weights(self.table.driver.packed.semiring)
    self.size, self.min_count, self.n_layers, self.n_skipped = self.layered.stride // 2, 0, 1, 0
    reserve_capacity(&self.scratch, self.layered.stride, sizeof(double))
    self.driver.buffer.invalidate()
    self.driver.begin_pass(trellis, 0)
    cdef bint scaled = self.layered.semiring == SUM_PRODUCT
    cdef Py_ssize_t size = self.size, t, j, layer, estimated_ns = 0
    cdef double scale = 1 if scaled else 0, total, threshold, zero = self.layered.zero
    cdef double* previous
    if scaled and self.unlayered.underflows:
        return False
    for t in range(trellis.length - 1, -1, -1):
        self.previous, self.current = self.current, self.previous
        reserve_capacity(&self.current, (self.n_layers + 3) * size, sizeof(double))
        reserve_capacity(&self.pre_emission, (self.n_layers + 2) * size, sizeof(double))
        reserve_capacity(&self.masses, self.n_layers + 1, sizeof(double))
        if t == trellis.length - 1:
            previous = NULL
            fill_array(self.pre_emission, 3 * size, zero)
            for j in range(trellis.graph.n_states):
                layer = 2 if trellis.graph.label[j] == label else 1
                self.pre_emission[layer * size + j] = self.unlayered.entry[j]
        else:
            previous = self.previous + self.n_skipped * size
            fill_array(previous, size, zero)
            fill_array(previous + (self.n_layers + 1) * size, size, zero)
        self.n_layers, self.n_skipped = self.n_layers + 1, 0
        self.driver.fetch_rows(trellis, t, -trellis.length)
        self.driver.kernels.advance_layers(
            self.layered, layered_steps, &self.driver.state, t, get_row(&self.driver.buffer.rows, t),
            get_column(self.table, trellis, t), scale, self.n_layers, previous, self.current, self.pre_emission,
            self.masses, self.scratch,
        )
        total = sum_masses(self, scaled)
        if scaled and not 1e-100 < total < 1e300:
            return False
        threshold = total * tolerance if scaled else min(total + log(tolerance), nextafter(total, -INFINITY))
        while self.masses[self.n_layers - 1] <= threshold and self.n_layers > 1:
            self.n_layers -= 1
        while self.masses[self.n_skipped] <= threshold and self.n_layers > 1:
            self.n_skipped += 1
            self.min_count += 1
            self.n_layers -= 1
        # This column already includes the previous scale, which the next total will reflect.
        scale = TARGET_MASS / total / scale if scaled else -total - scale
        poll_interrupt(&estimated_ns, self.n_layers * self.layered.column_ns)
    return True


cdef inline void fill_array(double* values, Py_ssize_t count, double value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = value


cdef double sum_masses(CountLayers self, bint scaled) noexcept nogil:
    cdef const double* masses = self.masses + self.n_skipped
    cdef double total = 0, maximum = -INFINITY
    cdef Py_ssize_t layer
    for layer in range(self.n_layers):
        maximum = max(maximum, masses[layer])
    for layer in range(self.n_layers):
        total += masses[layer] if scaled else exp(masses[layer] - maximum)
    return total if scaled else maximum + log(total)
