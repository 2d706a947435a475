"""Computes and caches spans of the Viterbi tree; spans.pxd has the design."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from kbest._engine.enumeration.cell_map cimport CellHashMap, find_value, get_or_insert
from kbest._engine.enumeration.local_columns cimport UNRESTRICTED
from kbest._engine.enumeration.traceback cimport Traceback, filter_active_edges, get_source_column
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport BestEdge, EdgeList, Trellis, find_best_edge, get_incoming_edges


cdef class SpanCache:
    def __cinit__(self, Traceback traceback, Trellis trellis):
        self.traceback, self.trellis, self.indices = traceback, trellis, CellHashMap()

    def __dealloc__(self):
        release_array(self.spans)

    cdef bint get_span(self, int level, Py_ssize_t t, Py_ssize_t state, double cost_limit, Span* span) except -1 nogil:
        return find_span(self, level, t, state, cost_limit, span, not level)


cdef bint find_span(
    SpanCache self, int level, Py_ssize_t t, Py_ssize_t state, double cost_limit, Span* span, bint may_trace
) except -1 nogil:
    cdef int64_t cell = ((t >> MIN_SPAN_BITS) * self.trellis.graph.n_states + state) * N_LEVELS + level
    cdef Py_ssize_t index = find_value(self.indices, cell), i
    cdef Span subspan
    if index >= 0:
        span[0] = self.spans[index]
        return True
    span[0] = Span(INFINITY, state, self.trellis.graph.label[state])
    if level:
        for i in range(1 << BITS_PER_LEVEL):
            if not find_span(
                self, level - 1, t - i * get_span_length(level - 1), span.state, cost_limit, &subspan, False
            ):
                return False
            span.min_cost, span.state = min(span.min_cost, subspan.min_cost), subspan.state
            span.label = subspan.label if subspan.label == span.label else -1
    elif not (may_trace and trace_span(self, t, cost_limit, span)):
        return False
    reserve_capacity(&self.spans, self.indices.count + 1, sizeof(Span))
    self.spans[self.indices.count] = span[0]
    get_or_insert(self.indices, cell, self.indices.count)
    return True


cdef bint trace_span(SpanCache self, Py_ssize_t t, double cost_limit, Span* span) except -1 nogil:
    cdef Py_ssize_t stop = t - get_span_length(0), state = span.state, estimated_ns = 0
    cdef EdgeList edges
    cdef BestEdge best_edge
    while t > stop or self.trellis.graph.rank[state]:
        if self.starts_segment[state] and span.label != self.blank_label:
            span.label = -1
        edges = filter_active_edges(self.traceback, self.trellis, get_incoming_edges(self.trellis, t, state))
        t, state, estimated_ns = edges.column, edges.source[0], estimated_ns + 4 + edges.count
        if edges.count > 1:
            best_edge = find_best_edge(edges, get_source_column(self.traceback, self.trellis, edges, UNRESTRICTED))
            state, span.min_cost = best_edge.source, min(span.min_cost, best_edge.best - best_edge.second_best)
        if span.min_cost < cost_limit:
            return False
        if self.trellis.graph.label[state] != span.label and not self.trellis.graph.rank[state]:
            span.label = -1
    span.state = state
    poll_interrupt(&self.traceback.estimated_ns, estimated_ns)
    return True
