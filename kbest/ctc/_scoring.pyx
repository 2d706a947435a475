"""The CTC forward algorithm for many similar transcripts, one token at a time.

Transcripts are visited in sorted order, so each prefix is computed once. A prefix stores only the window of frames in
which it is not negligible. Each frame is divided by an upper bound on the probability that one state passes on, so a
cell's value bounds its contribution to any transcript, and the best alignments give the threshold.
"""

cimport cython
from libc.math cimport INFINITY, NAN, exp, log
from libc.stdint cimport int32_t, int64_t

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity

import numpy as np

cdef double RELATIVE_THRESHOLD = 1e-15  # of a pruned cell, to the least probable best alignment
cdef double MIN_LOG_PROBABILITY = -650  # of a scaled best alignment, so that the threshold is a normal number


cdef struct Cell:       # the probability of all alignments of a prefix up to one frame
    double total
    double after_blank  # of those that end in a blank


cdef struct Prefix:
    int64_t start, stop  # its window of frame counts: 0 is before the first frame
    int64_t end          # the end of that window in `cells`


@cython.final
cdef class Scorer:
    cdef const void* log_probs
    cdef bint is_float32
    cdef Py_ssize_t n, width, estimated_ns
    cdef double threshold
    cdef double* log_scales     # (n,)
    cdef int32_t* symbols       # those in use; the first is the blank
    cdef int32_t* symbol_index  # (width,) into `symbols`, or -1
    cdef Py_ssize_t n_symbols
    cdef double* probabilities  # (n_symbols, n) scaled; -1 until first used
    cdef Prefix* prefixes       # a stack, by length
    cdef Cell* cells

    def __dealloc__(self):
        release_array(self.log_scales)
        release_array(self.symbols)
        release_array(self.symbol_index)
        release_array(self.probabilities)
        release_array(self.prefixes)
        release_array(self.cells)


def score_transcripts(log_probs, int32_t blank, segments, alignment_scores):
    """Return each transcript's log probability, or NaN if it is too small for scaled arithmetic.

    `segments` has rows of (rank, symbol, start, stop) without blanks, and `alignment_scores` the log probability of one
    alignment of each rank. `log_probs` is C-contiguous.
    """
    cdef Scorer self = Scorer()
    self.log_probs, self.is_float32 = get_data_pointer(log_probs), log_probs.itemsize == sizeof(float)
    self.n, self.width = log_probs.shape
    cdef Py_ssize_t count = len(alignment_scores), n_rows = len(segments), rank, i
    tokens, bounds, results = np.empty(n_rows, np.int32), np.zeros(count + 1, np.int64), np.full(count, NAN)
    cdef const int64_t* rows = <int64_t*>get_data_pointer(segments)
    cdef const double* lower_bound = <double*>get_data_pointer(alignment_scores)
    cdef int32_t* token = <int32_t*>get_data_pointer(tokens)
    cdef int64_t* bound = <int64_t*>get_data_pointer(bounds)
    cdef double* result = <double*>get_data_pointer(results)
    reserve_capacity(&self.symbols, self.width, sizeof(int32_t))
    reserve_capacity(&self.symbol_index, self.width, sizeof(int32_t))
    for i in range(self.width):
        self.symbol_index[i] = -1
    index_symbol(self, blank)
    for i in range(n_rows):
        token[i] = index_symbol(self, rows[4 * i + 1])
        bound[rows[4 * i] + 1] += 1
    for rank in range(count):
        bound[rank + 1] += bound[rank]

    cdef double log_scale = compute_scales(self), min_log_probability = 0
    keyed_ranks = []
    for rank in range(count):
        if lower_bound[rank] - log_scale >= MIN_LOG_PROBABILITY:
            min_log_probability = min(min_log_probability, lower_bound[rank] - log_scale)
            keyed_ranks.append(((<char*>token)[bound[rank] * sizeof(int32_t):bound[rank + 1] * sizeof(int32_t)], rank))
    if not keyed_ranks:
        return results
    order = np.array([item[1] for item in sorted(keyed_ranks)], np.int64)
    cdef const int64_t* ranks = <int64_t*>get_data_pointer(order)
    cdef const int32_t* previous = token
    cdef Py_ssize_t n_scored = len(order), length = 0, depth, max_depth
    self.threshold = RELATIVE_THRESHOLD * exp(min_log_probability)
    with nogil:
        init_empty_prefix(self)
        for i in range(n_scored):
            rank, depth = ranks[i], 0
            max_depth, length = length, bound[rank + 1] - bound[rank]
            while depth < min(max_depth, length) and previous[depth] == token[bound[rank] + depth]:
                depth += 1
            previous = token + bound[rank]
            for depth in range(depth, length):
                extend_prefix(self, depth, previous[depth], depth and previous[depth] == previous[depth - 1])
            result[rank] = log(self.cells[self.prefixes[length].end - 1].total) + log_scale
    return results


cdef inline int32_t index_symbol(Scorer self, int32_t symbol) noexcept nogil:
    if self.symbol_index[symbol] < 0:
        self.symbol_index[symbol], self.symbols[self.n_symbols] = self.n_symbols, symbol
        self.n_symbols += 1
    return self.symbol_index[symbol]


cdef inline double get_log_probability(Scorer self, Py_ssize_t t, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t cell = t * self.width + self.symbols[index]
    return (<const float*>self.log_probs)[cell] if self.is_float32 else (<const double*>self.log_probs)[cell]


cdef double compute_scales(Scorer self) except? -1:
    """Scale each frame by its three largest probabilities, since a state has at most three successors. Return the sum.
    """
    cdef double total = 0, first, second, third, score
    cdef Py_ssize_t t, index
    reserve_capacity(&self.log_scales, self.n, sizeof(double))
    for t in range(self.n):
        first = second = third = -INFINITY
        for index in range(self.n_symbols):
            if (score := get_log_probability(self, t, index)) > third:
                first, second, third = max(first, score), max(second, min(first, score)), min(second, score)
        self.log_scales[t] = first + log(1 + exp(second - first) + exp(third - first))
        total += self.log_scales[t]
        poll_interrupt(&self.estimated_ns, 30 + self.n_symbols)
    return total


cdef inline double get_probability(Scorer self, double* row, Py_ssize_t t, Py_ssize_t index) noexcept nogil:
    if row[t] < 0:
        row[t] = exp(get_log_probability(self, t, index) - self.log_scales[t])
    return row[t]


cdef int init_empty_prefix(Scorer self) except -1 nogil:
    cdef Py_ssize_t t, i
    cdef double probability = 1
    reserve_capacity(&self.probabilities, self.n_symbols * self.n, sizeof(double))
    reserve_capacity(&self.prefixes, self.n + 1, sizeof(Prefix))
    reserve_capacity(&self.cells, self.n + 1, sizeof(Cell))
    for i in range(self.n_symbols * self.n):
        self.probabilities[i] = -1
    for t in range(self.n):
        get_probability(self, self.probabilities, t, 0)
    t = 0
    while t <= self.n and probability >= self.threshold:
        self.cells[t] = Cell(probability, probability)
        probability *= self.probabilities[t] if t < self.n else 0
        t += 1
    self.prefixes[0] = Prefix(0, t, t)
    return 0


cdef inline int extend_prefix(Scorer self, Py_ssize_t length, Py_ssize_t index, bint is_repeat) except -1 nogil:
    """Append the symbol `index` to the prefix of `length`. A repeated symbol can only follow a blank."""
    cdef Prefix parent = self.prefixes[length]
    reserve_capacity(&self.cells, parent.end + self.n + 1, sizeof(Cell))
    cdef const Cell* source = self.cells + parent.end - (parent.stop - parent.start)
    cdef Cell* target = self.cells + parent.end
    cdef const double* blank_row = self.probabilities
    cdef double* row = self.probabilities + index * self.n
    cdef double after_token = 0, after_blank, total = 0, entering, threshold = self.threshold
    cdef Py_ssize_t t = parent.start, n = self.n, count = 0
    while t < n and (t < parent.stop or total >= threshold):
        entering = 0
        if t < parent.stop:
            entering = source[t - parent.start].after_blank if is_repeat else source[t - parent.start].total
        after_blank = total * blank_row[t]
        after_token = (after_token + entering) * get_probability(self, row, t, index)
        total = after_token + after_blank
        target[count] = Cell(total, after_blank)
        count += (count > 0) | (total >= threshold)
        t += 1
        if total < threshold * RELATIVE_THRESHOLD:  # avoids slow denormal numbers
            after_token = total = 0
    self.prefixes[length + 1] = Prefix(t + 1 - count, t + 1, parent.end + count)
    return poll_interrupt(&self.estimated_ns, 4 * (t - parent.start))
