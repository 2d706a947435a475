"""The trellis, and its restriction by masks, labels and bands."""

cimport cython
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.scores cimport ComputedScores, RowIndex, get_identity_map

import numpy as np

from kbest._engine.support.cpu import LANES
from kbest._support.limits import require_memory


cdef class ComputedSteps:
    cdef const double* compute_row(self, Py_ssize_t step, StepBuffer buffer) noexcept nogil:
        return NULL

    cdef void add_counts(self, Py_ssize_t step, const double* posteriors, double scale, double* counts) noexcept nogil:
        pass


@cython.no_gc
cdef class Trellis:
    def __dealloc__(self):
        release_array(self.input_copy)
        release_array(self.steps_copy)

    def __reduce__(self):
        raise TypeError("a prepared input belongs to its model, and cannot be copied or pickled: use the input itself")

    def __repr__(self):
        return f"<Prepared input: {self.length:,} positions>"

    @property
    def score_offset(self):
        """The sum of the row offsets, which is added to every path's score. It is usually 0; see scores.pxd."""
        return self.matrix_offset if self.matrix.cells != NULL else (<ComputedScores>self.column_map).sum_offsets()

    @property
    def is_banded(self):
        return self.windows != NULL

    @property
    def steps(self):
        """A time-varying graph's weights as an array or a ComputedSteps, or None. Those of an input are copied."""
        if self.by_step.weights == NULL or self.steps_owner is not None:
            return self.steps_owner
        steps = np.empty([self.length - 1, self.by_step.stride] if self.by_step.stride else [self.graph.n_edges])
        memcpy(get_data_pointer(steps), self.by_step.weights, steps.nbytes)
        return steps

    cdef Trellis clone(self):
        cdef Trellis clone = Trellis.__new__(Trellis)
        clone.graph, clone.base, clone.length = self.graph, self.base, self.length
        clone.column_map, clone.matrix, clone.matrix_offset = self.column_map, self.matrix, self.matrix_offset
        clone.constraints, clone.by_step, clone.windows = self.constraints, self.by_step, self.windows
        clone.mask, clone.owner, clone.steps_owner = self.mask, self, self.steps_owner
        return clone

    def with_mask(self, mask):
        """Return a clone constrained by `mask`, a Mask of the correct shape, in addition to any existing mask."""
        cdef Trellis clone = self.clone()
        clone.mask = mask if self.mask is None else self.mask & mask
        clone.constraints.mask = <uint8_t*>get_data_pointer(clone.mask.allowed)
        clone.constraints.rows = RowIndex(NULL, get_identity_map(), NULL)
        rows = clone.mask.rows
        if rows is not None and rows.itemsize == 1:
            clone.constraints.rows.narrow = <uint8_t*>get_data_pointer(rows)
        elif rows is not None:
            clone.constraints.rows.wide = <int32_t*>get_data_pointer(rows)
        return clone

    def with_labelling(self, labels):
        """Return a clone restricted to one labelling, given as (n,) int32 label indices."""
        cdef Trellis clone = self.clone()
        clone.owner, clone.constraints.labels = (self, labels), <int32_t*>get_data_pointer(labels)
        return clone

    def with_band(self, lows, highs):
        """Return a clone restricted to lows[t] <= state < highs[t], both int32. It requires stored scores."""
        cdef Trellis clone = self.clone()
        cells = np.zeros((self.length + 1) * sizeof(Window), np.uint8)
        cdef Window* windows = <Window*>get_data_pointer(cells)
        cdef const int32_t* low = <int32_t*>get_data_pointer(lows)
        cdef const int32_t* high = <int32_t*>get_data_pointer(highs)
        cdef Py_ssize_t lanes = LANES, t, state, estimated_ns = 0
        cdef int32_t left, right
        for t in range(self.length):
            left, right = low[t], high[t]
            if t == self.length - 1:
                extend_to_sources(get_final_edges(self), &left, &right)
            else:
                for state in range(low[t + 1], high[t + 1]):
                    extend_to_sources(get_incoming_edges(self, t + 1, state), &left, &right)
            windows[t] = Window(low[t], high[t], left, (max(right - left, 1) + lanes - 1) & -lanes, windows[t].start)
            windows[t + 1].start = windows[t].start + windows[t].width
            poll_interrupt(&estimated_ns, 10 + right - left)
        clone.owner, clone.windows = (self, cells), windows
        return clone

    def with_step_weights(self, weights, Py_ssize_t first_step=0):
        """Return a clone with time-varying `weights`, (E,) or (steps, E) in CSR order, or a ComputedSteps."""
        cdef Trellis clone = self.clone()
        clone.steps_owner = weights
        if isinstance(weights, ComputedSteps):
            clone.by_step = StepWeights(self.graph.weight, self.graph.n_edges, <void*>weights)
            return clone
        cdef Py_ssize_t stride = weights.shape[1] if weights.ndim == 2 else 0
        clone.by_step = StepWeights(<double*>get_data_pointer(weights) + first_step * stride, stride, NULL)
        return clone

    def with_product_graph(self, Graph product, base_edges):
        """Return a clone on the `product` graph. `base_edges` maps each of its edges to an edge of this graph."""
        cdef Trellis clone = self.clone()
        clone.graph = product
        if self.by_step.stride and self.by_step.computed == NULL:
            require_memory(8.0 * self.length * product.n_edges, "pass a smaller count, or split the input")
        return clone.with_step_weights(self.steps.take(base_edges, axis=-1)) if product.varying else clone


cdef inline void extend_to_sources(EdgeList edges, int32_t* left, int32_t* right) noexcept:
    if edges.count:
        left[0], right[0] = min(left[0], edges.source[0]), max(right[0], edges.source[edges.count - 1] + 1)
