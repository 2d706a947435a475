"""Counts the paths and bounds the outputs of a trellis, so that a search need not look for more than exist, and a huge
k is rejected only if that many exist.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport PositionScores, RowBuffer, get_state_score, read_position_scores
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, get_final_edges, get_incoming_edges, get_window

import numpy as np

cdef enum:
    N_BUCKETS = 8  # labels that are equal modulo this are not told apart, which can only lower a count


cdef struct OutputCounts:  # lower bounds on the distinct outputs of the paths into a cell, by their last label's bucket
    double unfinished[N_BUCKETS]  # the last segment may continue
    double finished[N_BUCKETS]    # a blank has ended it


def count_paths(Trellis trellis, double limit):
    """Return the number of paths, saturating at `limit`."""
    cdef Graph graph = trellis.graph
    cdef RowBuffer rows = RowBuffer()
    cdef Py_ssize_t m = graph.n_states, t, j, estimated_ns = 0
    columns = np.zeros((2, m + 1))
    cdef double* counts = <double*>get_data_pointer(columns)
    cdef double* column
    cdef PositionScores scores
    with nogil:
        counts[m] = 1
        for t in range(-1, trellis.length):
            column = counts + (t + 1) % 2 * (m + 1)
            if t > 1:
                for j in range(get_window(trellis, t - 2).low, get_window(trellis, t - 2).high):
                    column[j] = 0
            if t >= 0:
                read_position_scores(&scores, rows, trellis, t, trellis.length)
                for j in range(get_window(trellis, t).low, get_window(trellis, t).high):
                    column[j] = 0
                    if get_state_score(&scores, trellis, j) > -INFINITY:
                        column[j] = sum_incoming_counts(get_incoming_edges(trellis, t, j), counts, m, limit)
            for j in range(graph.n_silent):
                column[graph.silent_order[j]] = sum_incoming_counts(
                    get_incoming_edges(trellis, t, graph.silent_order[j]), counts, m, limit
                )
            poll_interrupt(&estimated_ns, graph.n_edges + m if trellis.windows == NULL else 100)
    return int(sum_incoming_counts(get_final_edges(trellis), counts, m, limit))


cdef double sum_incoming_counts(EdgeList edges, const double* counts, Py_ssize_t m, double limit) noexcept nogil:
    cdef const double* column = counts + (edges.column + 1) % 2 * (m + 1)
    cdef double count = 0
    cdef Py_ssize_t e
    for e in range(edges.count):
        if edges.weight[e] > -INFINITY:
            count += column[edges.source[e]]
    return min(count, limit)


def compute_min_output_count(Trellis trellis, encoder, double limit):
    """Return a lower bound on min(`limit`, the number of outputs), which is #P-hard to compute exactly.

    Outputs with different last labels are distinct, so their counts add. Any other union counts as its largest set.
    """
    cdef Graph graph = trellis.graph
    cdef RowBuffer rows = RowBuffer()
    cdef Py_ssize_t m = graph.n_states, t, i, j, estimated_ns = 0
    cdef int32_t blank_label = encoder.blank_index
    flags, columns = list_segment_starts(graph, encoder), np.zeros((2, m + 1, 2 * N_BUCKETS))
    cdef const uint8_t* starts_segment = <uint8_t*>get_data_pointer(flags)
    cdef OutputCounts* counts = <OutputCounts*>get_data_pointer(columns)
    cdef OutputCounts* column
    cdef PositionScores scores
    with nogil:
        counts[m].finished[0] = 1
        for t in range(-1, trellis.length):
            column = counts + (t + 1) % 2 * (m + 1)
            if t > 1:
                for j in range(get_window(trellis, t - 2).low, get_window(trellis, t - 2).high):
                    memset(column + j, 0, sizeof(OutputCounts))
            if t >= 0:
                read_position_scores(&scores, rows, trellis, t, trellis.length)
                for j in range(get_window(trellis, t).low, get_window(trellis, t).high):
                    memset(column + j, 0, sizeof(OutputCounts))
                    if graph.label[j] >= 0 and get_state_score(&scores, trellis, j) > -INFINITY:
                        column[j] = merge_incoming_outputs(get_incoming_edges(trellis, t, j), counts, m)
                        emit_label(column + j, graph.label[j], blank_label, starts_segment[j], limit)
            for i in range(graph.n_silent):
                j = graph.silent_order[i]
                column[j] = merge_incoming_outputs(get_incoming_edges(trellis, t, j), counts, m)
            poll_interrupt(&estimated_ns, 8 * (graph.n_edges + m) if trellis.windows == NULL else 800)
    cdef OutputCounts final = merge_incoming_outputs(get_final_edges(trellis), counts, m)
    emit_label(&final, 0, blank_label=-1, starts_segment=True, limit=limit)  # sums the buckets
    return int(final.unfinished[0])


cdef OutputCounts merge_incoming_outputs(EdgeList edges, const OutputCounts* counts, Py_ssize_t m) noexcept nogil:
    cdef const OutputCounts* column = counts + (edges.column + 1) % 2 * (m + 1)
    cdef OutputCounts merged
    cdef Py_ssize_t e, bucket
    memset(&merged, 0, sizeof(OutputCounts))
    for e in range(edges.count):
        for bucket in range(N_BUCKETS if edges.weight[e] > -INFINITY else 0):
            merged.unfinished[bucket] = max(merged.unfinished[bucket], column[edges.source[e]].unfinished[bucket])
            merged.finished[bucket] = max(merged.finished[bucket], column[edges.source[e]].finished[bucket])
    return merged


cdef void emit_label(
    OutputCounts* counts, int32_t label, int32_t blank_label, bint starts_segment, double limit
) noexcept nogil:
    cdef Py_ssize_t label_bucket = label % N_BUCKETS, bucket
    cdef double continued = 0, started = 0
    if not (starts_segment or label == blank_label):
        continued, counts.unfinished[label_bucket] = counts.unfinished[label_bucket], 0
    for bucket in range(N_BUCKETS):
        counts.finished[bucket], counts.unfinished[bucket] = max(counts.finished[bucket], counts.unfinished[bucket]), 0
        if label != blank_label:
            started, counts.finished[bucket] = started + counts.finished[bucket], 0
    counts.unfinished[label_bucket] = min(max(continued, started), limit)


def compute_max_output_count(Graph graph, encoder, Py_ssize_t limit):
    """Return `limit`, or a smaller upper bound on the number of outputs of a left-to-right graph of emitting states.

    A prefix class is a label and the classes that may precede it. Each state has the classes of the paths into it.
    """
    cdef Py_ssize_t m = graph.n_states, state, source, e
    cdef int32_t label, blank_label = encoder.blank_index
    cdef list starts_segment = list_segment_starts(graph, encoder).tolist(), sizes = [1], state_classes = []
    cdef dict class_indices = {}
    cdef set classes, preceding
    for state, start_score in enumerate(graph.arrays.start.tolist()):
        label, classes, preceding = graph.label[state], set(), set()
        if start_score > -INFINITY:
            (classes if label == blank_label else preceding).add(0)  # the empty output
        for e in range(graph.indptr[state], graph.indptr[state + 1]):
            source = graph.source[e]
            if label == blank_label or (label == graph.label[source] and not starts_segment[state]):
                classes.update(state_classes[source] if source < state else ())
            elif source < state:
                preceding.update(state_classes[source])
            else:
                return limit
        if preceding:
            classes.add(index := class_indices.setdefault((label, frozenset(preceding)), len(sizes)))
            if index == len(sizes):
                sizes.append(sum([sizes[item] for item in preceding]))
        if max(sizes[len(sizes) - 1], len(classes)) >= limit:
            return limit
        state_classes.append(tuple(classes))
    classes = set()
    for e in range(graph.indptr[2 * m], graph.indptr[2 * m + 1]):
        classes.update(state_classes[graph.source[e]])
    return min(max(sum([sizes[item] for item in classes]), 1), limit)


cdef object list_segment_starts(Graph graph, encoder):
    """Return a flag for each state of `graph`, which may be a product of the encoder's graph."""
    if encoder.segment_starts is None:
        return np.zeros(graph.n_states, bool)
    return encoder.segment_starts if graph.origin == NULL else encoder.segment_starts[graph.arrays.origin]
