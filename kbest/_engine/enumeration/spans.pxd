# Cached summaries of paths in the Viterbi tree. A search skips a span whose sidetracks all exceed its cost limit.
#
# A span of level l starts at a multiple of get_span_length(l), and extends backward by that many positions.

from libc.stdint cimport int32_t, uint8_t

from kbest._engine.enumeration.cell_map cimport CellHashMap
from kbest._engine.enumeration.traceback cimport Traceback
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    MIN_SPAN_BITS = 5
    BITS_PER_LEVEL = 3
    N_LEVELS = 8


cdef struct Span:
    double min_cost  # of its sidetracks
    int32_t state    # at its earliest position
    int32_t label    # of all its emitting cells, or -1 if they differ or a segment of an output ends among them


cdef class SpanCache:
    cdef Traceback traceback
    cdef Trellis trellis
    cdef CellHashMap indices  # into `spans`
    cdef Span* spans
    cdef const uint8_t* starts_segment  # this and the next are as in DistinctSearch
    cdef int32_t blank_label

    # Fill in `span`, or return False. Level 0 is traced on demand, and abandoned at a sidetrack below `cost_limit`. A
    # higher level is composed only from cached spans.
    cdef bint get_span(self, int level, Py_ssize_t t, Py_ssize_t state, double cost_limit, Span* span) except -1 nogil


cdef inline Py_ssize_t get_span_length(int level) noexcept nogil:
    return <Py_ssize_t>1 << (MIN_SPAN_BITS + BITS_PER_LEVEL * level)
