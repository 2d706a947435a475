# The segments of the best path's output. A local search compares its prefixes without tracing them, since otherwise
# each search would follow all earlier segments of a periodic output.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.enumeration.suffixes cimport SuffixCell
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.trellis cimport Trellis


cdef struct SegmentEnd:  # the last cell of a segment
    int64_t position
    int32_t state, label


@cython.final
cdef class BestOutput:
    cdef SegmentEnd* segments
    cdef Py_ssize_t length  # -1 before `read_segments`
    cdef int64_t* indices   # scratch: the segment of each cell
    cdef Py_ssize_t estimated_ns

    # The last two arguments are as in DistinctSearch.
    cdef int read_segments(
        self, Trellis trellis, PathSet paths, const uint8_t* starts_segment, int32_t blank_label
    ) except -1 nogil
    # Move cells of the best path, in ascending order, back by the number of preceding labels that they all share.
    cdef int skip_common_segments(self, SuffixCell* cells, Py_ssize_t count) except -1 nogil
