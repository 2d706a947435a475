"""The posterior probabilities of labelled segments with exact boundaries, in one forward-backward run.

Each segment has a constrained backward pass, which forks from the unconstrained pass at the segment's stop. It allows
only the states that continue the segment inside, and only the others at the stop. The segment begins either with a
state in `segment_starts`, or after another label. The ratio of the pass's value to the unconstrained value is
P(segment given the cell), which is weighted by the cell's posterior.
Segments with the same label and stop share a pass, so the segments of one path cost about one additional pass.
"""

from libc.math cimport INFINITY, M_LN2, exp, isfinite, log
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from kbest._engine.forward_backward.forward cimport ForwardBackward, get_max_column_width
from kbest._engine.forward_backward.masked_pass cimport CONTINUING, OPENING, OUTSIDE, MaskedPass, StateSelection
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.interface cimport ColumnBlock, ScalingState
from kbest._engine.kernels.weights cimport SUM_PRODUCT
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis, get_window

import numpy as np

from kbest._engine.kernels.band import prune_for_posteriors


cdef struct Segment:
    int64_t label, start, stop


cdef struct ConstrainedBackward:
    ScalingState state
    Py_ssize_t segment  # the next of those that share it
    Py_ssize_t slot     # of its column


cdef class SegmentPosteriors(ForwardBackward):
    cdef const Segment* segments  # distinct; by descending stop, then label, then descending start
    cdef Py_ssize_t n_segments, n_started
    cdef double* probabilities
    cdef ConstrainedBackward* passes  # the active ones, then the free ones
    cdef Py_ssize_t n_passes, n_slots, size, estimated_ns
    cdef double* slots  # (n_slots, size) the column of each pass
    cdef MaskedPass masked
    cdef ScalingState saved_state  # of the backward pass, before the current block

    def __dealloc__(self):
        release_array(self.passes)
        release_array(self.slots)

    cdef Py_ssize_t get_min_block_start(self, Py_ssize_t stop) noexcept nogil:
        """A constrained pass must start at the last position of a block, and be evaluated at the first of one."""
        cdef Py_ssize_t min_start = 0, i
        self.saved_state = self.backward.state
        for i in range(self.n_passes):
            min_start = max(min_start, get_next_evaluation(self, self.passes[i].segment, stop))
        for i in range(self.n_started, self.n_segments):
            if self.segments[i].stop < stop - 1:
                return max(min_start, self.segments[i].stop + 1)
            min_start = max(min_start, get_next_evaluation(self, i, stop))
        return min_start

    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil:
        cdef Py_ssize_t top = block.start + block.count - 1, i = 0
        while self.n_started < self.n_segments and self.segments[self.n_started].stop >= top:
            start_pass(self, trellis, block)
        while i < self.n_passes:
            if advance_pass(self, block, self.passes + i):
                i += 1
            else:
                self.n_passes -= 1
                self.passes[i], self.passes[self.n_passes] = self.passes[self.n_passes], self.passes[i]
        return poll_interrupt(&self.estimated_ns, (self.n_passes + 1) * block.count * block.stride)


cdef inline Py_ssize_t get_next_evaluation(SegmentPosteriors self, Py_ssize_t segment, Py_ssize_t stop) noexcept nogil:
    """Return the highest position below `stop` at which the pass of `segment` is evaluated."""
    cdef Py_ssize_t start = self.segments[segment].start
    return start if self.masked.starts != NULL and start < stop else start - 1


cdef inline bint can_share_pass(const Segment* a, const Segment* b) noexcept nogil:
    return a.stop == b.stop and a.label == b.label


cdef int start_pass(SegmentPosteriors self, Trellis trellis, const ColumnBlock* block) except -1 nogil:
    cdef Py_ssize_t top = block.start + block.count - 1, first = self.n_started
    if self.n_passes == self.n_slots:
        reserve_capacity(&self.passes, self.n_slots + 1, sizeof(ConstrainedBackward))
        reserve_capacity(&self.slots, (self.n_slots + 1) * self.size, sizeof(double))
        self.passes[self.n_slots].slot = self.n_slots
        self.n_slots += 1
    cdef ConstrainedBackward* constrained = self.passes + self.n_passes
    constrained.state, constrained.segment = self.saved_state, first
    constrained.state.floor = 0
    if top + 1 < trellis.length:
        memcpy(
            self.slots + constrained.slot * self.size, block.next_backward,
            get_window(trellis, top + 1).width * sizeof(double),
        )
    self.n_passes += 1
    while self.n_started < self.n_segments and can_share_pass(self.segments + first, self.segments + self.n_started):
        self.n_started += 1
    return 0


cdef bint advance_pass(
    SegmentPosteriors self, const ColumnBlock* block, ConstrainedBackward* constrained
) except -1 nogil:
    """Advance a constrained pass through `block`. Return whether a segment still needs it."""
    cdef Segment segment = self.segments[constrained.segment]
    cdef Py_ssize_t top = block.start + block.count - 1, bottom = block.start
    cdef StateSelection inside = StateSelection(segment.label, CONTINUING)
    if top == segment.stop:
        advance_in_place(self, constrained, top, 1, StateSelection(segment.label, OUTSIDE | OPENING))
        top -= 1
    if bottom == segment.start - 1:
        advance_in_place(self, constrained, top, top - bottom, inside)
        top = bottom
        add_probability(self, block, constrained, StateSelection(segment.label, OUTSIDE))
        constrained.segment += 1
        if constrained.segment == self.n_segments or not can_share_pass(&segment, self.segments + constrained.segment):
            return False
    if bottom == self.segments[constrained.segment].start and (self.masked.starts != NULL or not bottom):
        advance_in_place(self, constrained, top, top - bottom, inside)
        top = bottom
        add_probability(
            self, block, constrained, StateSelection(segment.label, OPENING if bottom else OPENING | CONTINUING)
        )
    advance_in_place(self, constrained, top, top + 1 - bottom, inside)
    return True


cdef int advance_in_place(
    SegmentPosteriors self, ConstrainedBackward* constrained, Py_ssize_t top, Py_ssize_t count, StateSelection selection
) except -1 nogil:
    cdef double* column = self.slots + constrained.slot * self.size
    if count:
        memcpy(
            column, self.masked.advance_columns(self.backward, &constrained.state, top, count, selection, column, NULL),
            get_window(self.masked.trellis, top).width * sizeof(double),
        )
    return 0


cdef int add_probability(
    SegmentPosteriors self, const ColumnBlock* block, const ConstrainedBackward* constrained, StateSelection selection
) except -1 nogil:
    """Sum the posterior times the constrained-to-unconstrained ratio over `selection` at the block's first position."""
    cdef ScalingState state = constrained.state
    cdef const double* column = self.masked.advance_columns(
        self.backward, &state, block.start, 1, selection, self.slots + constrained.slot * self.size, NULL
    )
    cdef const ScalingState* unconstrained = &self.backward.state
    cdef const double* posteriors = block.pre_emission + (block.count - 1) * block.stride
    cdef double scale = (state.offset - unconstrained.offset) + (state.offset_error - unconstrained.offset_error)
    cdef double total = 0, ratio
    cdef bint scaled = self.backward.packed.semiring == SUM_PRODUCT
    cdef Py_ssize_t j
    scale += (state.exponent - unconstrained.exponent) * M_LN2
    for j in range(block.stride):
        if posteriors[j] and column[j] != self.backward.packed.zero and block.last[j] != self.backward.packed.zero:
            ratio = column[j] / block.last[j] if scaled else exp(column[j] - block.last[j] + scale)
            total += posteriors[j] * ratio
    self.probabilities[constrained.segment] += exp(log(total) + scale) if scaled and scale and total else total
    return 0


def compute_segment_probabilities(Trellis trellis, segments, segment_starts):
    """Return the probability of each int64 row (label index, start, stop), with 0 <= start < stop <= n.

    `segment_starts` is as for MaskedPass.
    """
    order = np.lexsort((-segments[:, 1], segments[:, 0], -segments[:, 2]))
    ordered = np.asarray(segments, np.int64)[order]
    is_new = np.append(True, (ordered[1:] != ordered[:len(order) - 1]).any(axis=1))[:len(order)]
    distinct, results = np.ascontiguousarray(ordered[is_new]), np.zeros(np.count_nonzero(is_new))

    cdef SegmentPosteriors passes = SegmentPosteriors()
    cdef Trellis banded = prune_for_posteriors(trellis)
    cdef double log_z = INFINITY
    cdef int attempt = 0
    passes.segments, passes.n_segments = <Segment*>get_data_pointer(distinct), len(distinct)
    passes.probabilities, passes.size = <double*>get_data_pointer(results), get_max_column_width(banded)
    passes.masked = MaskedPass(banded, segment_starts)
    with nogil:
        while log_z == INFINITY and attempt < 2:
            passes.n_started = passes.n_passes = 0
            memset(passes.probabilities, 0, passes.n_segments * sizeof(double))
            log_z, attempt = passes.run_forward_backward(banded, 0, attempt), attempt + 1
    if not isfinite(log_z):
        raise diagnose_failure(trellis)
    probabilities = np.empty(len(order))
    probabilities[order] = np.minimum(results, 1)[np.cumsum(is_new) - 1]
    return probabilities
