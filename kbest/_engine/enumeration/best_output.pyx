"""The segments of the best path's output; see best_output.pxd."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.enumeration.suffixes cimport SuffixCell
from kbest._engine.pathset cimport PathSet, read_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis


@cython.final
cdef class BestOutput:
    def __cinit__(self):
        self.length = -1

    def __dealloc__(self):
        release_array(self.segments)
        release_array(self.indices)

    cdef int read_segments(
        self, Trellis trellis, PathSet paths, const uint8_t* starts_segment, int32_t blank_label
    ) except -1 nogil:
        cdef const int32_t* label = trellis.graph.label
        cdef Py_ssize_t t, n = trellis.length, state, successor
        self.length = 0
        for t in range(n):
            state = read_state(paths.pool, paths.width, t)
            successor = read_state(paths.pool, paths.width, min(t + 1, n - 1))
            if label[state] != blank_label and (
                t + 1 == n or label[successor] != label[state] or starts_segment[successor]
            ):
                reserve_capacity(&self.segments, self.length + 1, sizeof(SegmentEnd))
                self.segments[self.length] = SegmentEnd(t, state, label[state])
                self.length += 1
            poll_interrupt(&self.estimated_ns, 2)
        return 0

    cdef int skip_common_segments(self, SuffixCell* cells, Py_ssize_t count) except -1 nogil:
        reserve_capacity(&self.indices, count, sizeof(int64_t))
        cdef int64_t* indices = self.indices
        cdef const SegmentEnd* segments = self.segments
        cdef Py_ssize_t i, shift, n_common
        for i in range(count):
            indices[i] = find_segment(self, cells[i].position)
            if i and indices[i] == indices[i - 1]:  # the search must first merge these cells
                return 0
        n_common = indices[0]
        for i in range(1, count):
            shift = 0
            while shift < n_common and segments[indices[i] - shift - 1].label == segments[indices[0] - shift - 1].label:
                shift += 1
            n_common = shift
            poll_interrupt(&self.estimated_ns, 20 + shift)
        for i in range(count if n_common else 0):
            shift = indices[i] - n_common
            cells[i].position, cells[i].state = segments[shift].position, segments[shift].state
        return 0


cdef Py_ssize_t find_segment(BestOutput self, Py_ssize_t t) noexcept nogil:
    """Return the index of the segment that covers t."""
    cdef Py_ssize_t low = 0, high = self.length - 1, middle
    while low < high:
        middle = (low + high) // 2
        if self.segments[middle].position >= t:
            high = middle
        else:
            low = middle + 1
    return low
