"""Krogh's 1-best search for the most probable labelling (thesis 2.1.3), which is NP-hard to find exactly.

A hypothesis is a labelling of a prefix, with a summed score for each possible state. At each position every state
selects its best hypothesis. A selected hypothesis retains its scores in all states, and the others are pruned. There
are at most m hypotheses, so the cost is O(n m E) at worst, and far less on sparse models.

The scores are stored in a FIFO queue: children are appended as their parents are consumed. Most expanded scores are
pruned, so beyond MAX_CACHED_SCORES they are recomputed instead of cached.
"""

from libc.math cimport INFINITY, exp, log1p
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memmove

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport RowBuffer, compute_row_offset, get_emission_row, get_emission_score
from kbest._engine.trellis.trellis cimport RECURSION_BUFFER, Trellis, Window, get_step_weights, get_window

import numpy as np

from kbest._engine.kernels.band import prune_for_posteriors

cdef enum:
    MAX_CACHED_SCORES = 1 << 18
    COMPACTION_RATIO = 8  # the queue is compacted once 1 / this of it is consumed
    MIN_CONSUMED = 1 << 12
    GC_INTERVAL = 1 << 14


cdef packed struct Score:
    double value
    int32_t state


cdef struct Hypothesis:
    int64_t history          # its last segment
    int64_t n_scores
    int64_t expanded_offset  # into `expanded`, or -1 if not cached
    int32_t n_expanded
    bint is_selected


cdef struct Segment:  # the history of a hypothesis, last segment first
    int64_t previous, start
    int32_t label


cdef class OneBestSearch:
    cdef Trellis trellis
    cdef Graph reversed_graph    # its lists are successors
    cdef const int64_t* edge_index
    cdef Hypothesis* hypotheses  # (m,)
    cdef Hypothesis* children    # (m,) those of the next position
    cdef Score* scores           # by hypothesis, from `front` up to `back`
    cdef Score* expanded
    cdef Py_ssize_t front, back, n_expanded, n_hypotheses, n_children, n_segments, gc_threshold, estimated_ns
    cdef Segment* segments
    cdef int64_t* new_indices    # scratch for garbage collection
    cdef int64_t* state_index    # (m,) each state's index in `expanded` during an expansion, or -1
    cdef int32_t* selected       # (m,) each state's best hypothesis, or -1
    cdef double* best            # (m,) and its score
    cdef int64_t* write_offsets  # (m,) of each child in `scores`
    cdef double* silent_scores   # (m,) scores of silent states
    cdef int32_t* child_by_label  # (labels,) the new hypothesis with each label, or -1
    cdef RowBuffer rows
    cdef double* band_scores     # (m,) the row of a banded trellis: -inf outside the window

    def __dealloc__(self):
        release_array(self.scores)
        release_array(self.expanded)
        release_array(self.hypotheses)
        release_array(self.children)
        release_array(self.selected)
        release_array(self.write_offsets)
        release_array(self.segments)
        release_array(self.new_indices)
        release_array(self.state_index)
        release_array(self.best)
        release_array(self.silent_scores)
        release_array(self.child_by_label)
        release_array(self.band_scores)


cdef inline double add_logs(double a, double b) noexcept nogil:
    cdef double larger = max(a, b), gap = min(a, b) - larger
    return larger + log1p(exp(gap)) if gap > -37 else larger


def decode_one_best(Trellis trellis):
    """Return the label index at each position. The input must have a path."""
    cdef OneBestSearch self = OneBestSearch()
    cdef Py_ssize_t m = trellis.graph.n_states, t, i
    trellis = prune_for_posteriors(trellis)
    self.trellis, self.reversed_graph, self.rows = trellis, trellis.graph.get_reversed(), RowBuffer()
    self.edge_index = <int64_t*>get_data_pointer(self.reversed_graph.order)
    reserve_capacity(&self.hypotheses, m, sizeof(Hypothesis))
    reserve_capacity(&self.children, m, sizeof(Hypothesis))
    reserve_capacity(&self.state_index, m, sizeof(int64_t))
    reserve_capacity(&self.selected, m, sizeof(int32_t))
    reserve_capacity(&self.best, m, sizeof(double))
    reserve_capacity(&self.write_offsets, m, sizeof(int64_t))
    reserve_capacity(&self.silent_scores, m, sizeof(double))
    reserve_capacity(&self.child_by_label, trellis.graph.n_labels, sizeof(int32_t))
    reserve_capacity(&self.scores, 1, sizeof(Score))
    reserve_capacity(&self.band_scores, m, sizeof(double))
    for i in range(m):
        self.silent_scores[i], self.state_index[i] = -INFINITY, -1
        self.band_scores[i], self.selected[i], self.best[i] = -INFINITY, -1, -INFINITY
    for i in range(trellis.graph.n_labels):
        self.child_by_label[i] = -1
    self.scores[0], self.hypotheses[0] = Score(0, m), Hypothesis(-1, 1, -1, 0, False)  # the empty labelling, at START
    self.back = self.n_hypotheses = 1
    with nogil:
        for t in range(trellis.length):
            advance_position(self, t)
            if self.n_segments > self.gc_threshold + GC_INTERVAL:
                collect_garbage(self)

    cdef const double* end = <double*>get_data_pointer(trellis.graph.arrays.end)
    cdef int64_t segment = find_best_history(self, end)
    labels = np.empty(trellis.length, np.int32)
    stop = trellis.length
    while segment >= 0:
        labels[self.segments[segment].start:stop] = self.segments[segment].label
        stop, segment = self.segments[segment].start, self.segments[segment].previous
    return labels


cdef inline void propagate_score(OneBestSearch self, Score score, Py_ssize_t t) noexcept nogil:
    """Propagate `score` along its state's outgoing edges, accumulating into the current expansion."""
    cdef Py_ssize_t m = self.reversed_graph.n_states, row = score.state if score.state < m else 2 * m, e, target
    cdef double value
    for e in range(self.reversed_graph.indptr[row], self.reversed_graph.indptr[row + 1]):
        target, value = self.reversed_graph.source[e], score.value + self.reversed_graph.weight[e]
        if self.trellis.by_step.weights != NULL and score.state < m:
            if t == self.trellis.length:  # no step follows the last position
                return
            value += get_step_weights(self.trellis, t - 1, RECURSION_BUFFER)[self.edge_index[e]]
        if self.reversed_graph.rank[target]:
            self.silent_scores[target] = add_logs(self.silent_scores[target], value)
        elif self.state_index[target] >= 0:
            self.expanded[self.state_index[target]].value = add_logs(
                self.expanded[self.state_index[target]].value, value
            )
        else:
            self.state_index[target], self.expanded[self.n_expanded] = self.n_expanded, Score(value, target)
            self.n_expanded += 1


cdef double propagate_scores(
    OneBestSearch self, const Score* scores, Py_ssize_t count, Py_ssize_t t, const double* end
) except? -1 nogil:
    """Append the successors of `scores` to `expanded`. If `end` is not NULL, return the total with end scores."""
    cdef Py_ssize_t begin = self.n_expanded, i
    cdef Score score
    cdef double total = -INFINITY
    reserve_capacity(&self.expanded, begin + self.reversed_graph.n_states, sizeof(Score))
    for i in range(count):
        propagate_score(self, scores[i], t)
        if end != NULL:
            total = add_logs(total, scores[i].value + end[scores[i].state])
    for i in range(self.reversed_graph.n_silent):
        score.state = self.trellis.graph.silent_order[i]
        score.value, self.silent_scores[score.state] = self.silent_scores[score.state], -INFINITY
        if score.value > -INFINITY:
            propagate_score(self, score, t)
            if end != NULL:
                total = add_logs(total, score.value + end[score.state])
    for i in range(begin, self.n_expanded):
        self.state_index[self.expanded[i].state] = -1
    poll_interrupt(&self.estimated_ns, 20 * (self.n_expanded - begin) + self.reversed_graph.n_silent + 10)
    return total


cdef int expand_hypothesis(
    OneBestSearch self, Hypothesis* hypothesis, Py_ssize_t offset, Py_ssize_t t, const double* emissions
) except -1 nogil:
    cdef Py_ssize_t i
    hypothesis.expanded_offset = self.n_expanded
    propagate_scores(self, self.scores + offset, hypothesis.n_scores, t, NULL)
    hypothesis.n_expanded = self.n_expanded - hypothesis.expanded_offset
    for i in range(hypothesis.expanded_offset, self.n_expanded):
        self.expanded[i].value += emissions[self.expanded[i].state]
    return 0


cdef const double* read_emissions(OneBestSearch self, Py_ssize_t t) except NULL nogil:
    if self.trellis.windows == NULL:
        return get_emission_row(self.rows, self.trellis, t, self.trellis.length)
    cdef double offset = compute_row_offset(self.trellis, t)
    cdef Py_ssize_t j
    for j in range(self.trellis.windows[max(t - 1, 0)].low, self.trellis.windows[max(t - 1, 0)].high):
        self.band_scores[j] = -INFINITY
    for j in range(self.trellis.windows[t].low, self.trellis.windows[t].high):
        self.band_scores[j] = get_emission_score(self.trellis, t, j, offset)
    return self.band_scores


cdef int advance_position(OneBestSearch self, Py_ssize_t t) except -1 nogil:
    cdef const double* emissions = read_emissions(self, t)
    cdef double max_score = select_hypotheses(self, t, emissions)
    cdef Py_ssize_t n_cached = self.n_expanded, index
    cdef Hypothesis* hypothesis
    self.n_children = 0
    for index in range(self.n_hypotheses):
        hypothesis, self.n_expanded = self.hypotheses + index, n_cached
        if hypothesis.is_selected and hypothesis.expanded_offset < 0:
            expand_hypothesis(self, hypothesis, self.front, t, emissions)
        self.front += hypothesis.n_scores
        if self.front > max(self.back // COMPACTION_RATIO, MIN_CONSUMED):
            memmove(self.scores, self.scores + self.front, (self.back - self.front) * sizeof(Score))
            self.front, self.back = 0, self.back - self.front
        if hypothesis.is_selected:
            create_children(self, index, t, max_score)
    self.hypotheses, self.children, self.n_hypotheses = self.children, self.hypotheses, self.n_children
    return 0


cdef double select_hypotheses(OneBestSearch self, Py_ssize_t t, const double* emissions) except? -1 nogil:
    """Expand every hypothesis, select the best for each state, and return the maximum score."""
    cdef Py_ssize_t offset = self.front, index, i
    cdef Hypothesis* hypothesis
    cdef Score score
    cdef double max_score = -INFINITY
    self.n_expanded = 0
    cdef Window previous = get_window(self.trellis, max(t - 1, 0)), window = get_window(self.trellis, t)
    for i in range(previous.low, previous.high):
        self.selected[i], self.best[i] = -1, -INFINITY
    for index in range(self.n_hypotheses):
        hypothesis = self.hypotheses + index
        expand_hypothesis(self, hypothesis, offset, t, emissions)
        offset += hypothesis.n_scores
        for i in range(hypothesis.expanded_offset, self.n_expanded):
            score = self.expanded[i]
            if score.value > self.best[score.state]:
                self.selected[score.state] = index
                self.best[score.state] = score.value
                max_score = max(max_score, score.value)
        if self.n_expanded > MAX_CACHED_SCORES:
            self.n_expanded, hypothesis.expanded_offset = hypothesis.expanded_offset, -1
    for i in range(window.low, window.high):
        if self.selected[i] >= 0:
            self.hypotheses[self.selected[i]].is_selected = True
    return max_score


cdef int create_children(OneBestSearch self, Py_ssize_t index, Py_ssize_t t, double max_score) except -1 nogil:
    """Create a child for each label that selected hypothesis `index`, and partition its scores by counting sort."""
    cdef const int32_t* label = self.reversed_graph.label
    cdef Hypothesis parent = self.hypotheses[index]
    cdef const Score* scores = self.expanded + parent.expanded_offset
    cdef Py_ssize_t first_child = self.n_children, i, child
    cdef int32_t state_label
    for i in range(parent.n_expanded):
        state_label = label[scores[i].state]
        if self.selected[scores[i].state] == index and self.child_by_label[state_label] < 0:
            self.child_by_label[state_label] = self.n_children
            self.children[self.n_children] = Hypothesis(
                extend_history(self, parent.history, t, state_label), 0, -1, 0, False
            )
            self.n_children += 1
    for i in range(parent.n_expanded):
        child = self.child_by_label[label[scores[i].state]]
        if child >= 0 and scores[i].value > -INFINITY:
            self.children[child].n_scores += 1
    for child in range(first_child, self.n_children):
        self.write_offsets[child], self.back = self.back, self.back + self.children[child].n_scores
    reserve_capacity(&self.scores, self.back, sizeof(Score))
    for i in range(parent.n_expanded):
        child = self.child_by_label[label[scores[i].state]]
        if child >= 0 and scores[i].value > -INFINITY:
            self.scores[self.write_offsets[child]] = Score(scores[i].value - max_score, scores[i].state)
            self.write_offsets[child] += 1
    for child in range(first_child, self.n_children):
        self.child_by_label[self.segments[self.children[child].history].label] = -1
    return 0


cdef inline int64_t extend_history(OneBestSearch self, int64_t history, Py_ssize_t t, int32_t label) except -1 nogil:
    if history >= 0 and self.segments[history].label == label:
        return history
    reserve_capacity(&self.segments, self.n_segments + 1, sizeof(Segment))
    self.segments[self.n_segments] = Segment(history, t, label)
    self.n_segments += 1
    return self.n_segments - 1


cdef int collect_garbage(OneBestSearch self) except -1 nogil:
    """Free the segments that no hypothesis references."""
    cdef Py_ssize_t i, n_retained = 0
    cdef int64_t segment
    reserve_capacity(&self.new_indices, self.n_segments, sizeof(int64_t))
    for i in range(self.n_segments):
        self.new_indices[i] = -1
    for i in range(self.n_hypotheses):
        segment = self.hypotheses[i].history
        while segment >= 0 and self.new_indices[segment] < 0:
            self.new_indices[segment], segment = 0, self.segments[segment].previous
    for i in range(self.n_segments):
        if self.new_indices[i] >= 0:
            self.new_indices[i], self.segments[n_retained] = n_retained, self.segments[i]
            if self.segments[n_retained].previous >= 0:
                self.segments[n_retained].previous = self.new_indices[self.segments[n_retained].previous]
            n_retained += 1
    for i in range(self.n_hypotheses):
        self.hypotheses[i].history = self.new_indices[self.hypotheses[i].history]
    self.n_segments, self.gc_threshold = n_retained, 2 * n_retained
    return 0


cdef int64_t find_best_history(OneBestSearch self, const double* end) except -2:
    cdef Py_ssize_t index
    cdef int64_t segment = -1
    cdef double best = -INFINITY, total
    for index in range(self.n_hypotheses):
        self.n_expanded = 0
        total = propagate_scores(
            self, self.scores + self.front, self.hypotheses[index].n_scores, self.trellis.length, end
        )
        self.front += self.hypotheses[index].n_scores
        if total > best:
            best, segment = total, self.hypotheses[index].history
    return segment
