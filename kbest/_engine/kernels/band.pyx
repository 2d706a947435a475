"""Exact pruning of a long alignment to a band: the states at each position that a requested path can use.

It applies to left-to-right chains with shared columns, as in CTC. A beam search gives a lower bound on the best score.
A cell is pruned if its score, plus an upper bound on the remaining input, is below that. The first upper bound comes
from the row maxima, and gives a wide band. Passes then alternate in direction, and each bounds the next: by its column
maxima at every position, and exactly at its checkpoints, which become denser as the band narrows.

For forward-backward, the same passes sum over paths, and prune cells whose posterior is below the rounding error.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs, log, log1p
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from kbest._engine.kernels.band_graph cimport (
    BAND_BLOCK, N_DIAGONALS, BandGraph, BandStep, DiagonalGraph, LongEdge, get_band_graph,
)
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport is_expanded
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.rows cimport compute_row_offset
from kbest._engine.trellis.scores cimport ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis, is_allowed, is_constrained

from importlib import import_module

import numpy as np

from kbest._engine.support.cpu import ACTIVE

MIN_STATES = 1024           # below this, full SIMD columns are equally fast
CHECKPOINT_CELLS = 1 << 21  # stored by one pass

cdef enum:
    INITIAL_BEAM = 50   # nats
    BEAM_RATIO = 32     # a beam this many times narrower than the first band has negligible cost
    STABLE_RATIO = 256  # the same, once a wider beam has not raised the lower bound
    INITIAL_SLACK = 16  # nats below the best path in which the k best are searched first
    SUM_SLACK = 50      # nats; a pruned cell has a posterior below exp(-SUM_SLACK)
    NARROW_WIDTH = 4    # states per position; another pass would cost more than it saves
    MAX_GAP = 16        # nats; a smaller term of a row's sum is rounded up

cdef object step_module = import_module(f"kbest._engine.kernels.band_steps.{ACTIVE}")
cdef BandStep band_step = step_module.VectorBandStep()
cdef double softplus_error = step_module.SOFTPLUS_ERROR


@cython.final
cdef class PassRecord:
    """The results of one pass that bound the next pass, in the opposite direction."""

    cdef double* maxima       # (n,) an upper bound on each column's maximum or sum
    cdef Py_ssize_t interval  # the positions divisible by it are checkpoints; 0 if there are none
    cdef double* cells        # the windows of the checkpoints, concatenated
    cdef int64_t* offsets     # by checkpoint: state j of the pass is at cells[offset + j]
    cdef Py_ssize_t n_cells

    def __dealloc__(self):
        release_array(self.maxima)
        release_array(self.cells)
        release_array(self.offsets)


@cython.final
cdef class BandPruner:
    cdef Trellis trellis
    cdef BandGraph graph
    cdef bint is_sum
    cdef double* row             # the scores of one position, as a row of pairs
    cdef double* column_buffer   # BAND_BLOCK cells, then the column: -inf outside the active states
    cdef double* long_scores     # by long edge, the score of its source plus its weight
    cdef double* row_bounds      # (n,) an upper bound on the score of the positions after t
    cdef double max_magnitude    # of `row_bounds`
    cdef double lower_bound      # on the Viterbi score or on log Z
    cdef double error            # the maximum error of a pass's total, besides rounding
    cdef double beam_slack       # the current windows, from the beam search, have all paths this close to the best
    cdef PassRecord current, previous
    cdef object band             # (2, n) the owner of the next two
    cdef int32_t* lows
    cdef int32_t* highs
    cdef Py_ssize_t n_cells      # in the band

    def __init__(self, Trellis trellis, bint is_sum):
        cdef Py_ssize_t n = trellis.length, m = trellis.graph.n_states
        self.trellis, self.graph, self.is_sum = trellis, get_band_graph(trellis), is_sum
        self.lower_bound, self.error = -INFINITY, softplus_error * n * (N_DIAGONALS - 1) * is_sum
        self.band, self.current, self.previous = np.empty((2, n), np.int32), PassRecord(), PassRecord()
        self.lows = <int32_t*>get_data_pointer(self.band)
        self.highs = self.lows + n
        if self.graph.min_steps >= n:
            return
        cdef Py_ssize_t row_length = max(self.graph.forward.row_length, self.graph.backward.row_length)
        reserve_capacity(&self.row, row_length, sizeof(double))
        memset(self.row, 0, row_length * sizeof(double))  # the lanes outside a window must not read NaN
        reserve_capacity(&self.column_buffer, BAND_BLOCK + self.graph.forward.stride, sizeof(double))
        reserve_capacity(&self.long_scores, self.graph.forward.long_indptr[m] + 1, sizeof(double))
        reserve_capacity(&self.row_bounds, n, sizeof(double))
        reserve_capacity(&self.current.maxima, n, sizeof(double))
        reserve_capacity(&self.previous.maxima, n, sizeof(double))
        with nogil:
            search_beams(self, compute_row_bounds(self))

    def __dealloc__(self):
        release_array(self.row)
        release_array(self.column_buffer)
        release_array(self.long_scores)
        release_array(self.row_bounds)

    cdef Trellis compute_band(self, double slack):
        """Return a band with all paths within `slack` of the best; for sums, all cells within `slack` of log Z."""
        cdef Py_ssize_t max_cells = CHECKPOINT_CELLS
        if self.lower_bound == -INFINITY:
            self.band.fill(0)
        else:
            with nogil:
                narrow_band(self, slack, max_cells)
        return self.trellis.with_band(self.band[0], self.band[1])


cdef inline double widen_margin(double nats, double factor) noexcept nogil:
    return nats * factor if nats < 1e5 else INFINITY


cdef inline double logaddexp(double a, double b) noexcept nogil:
    cdef double larger = max(a, b), smaller = min(a, b)
    return larger + log1p(exp(smaller - larger)) if smaller > larger - 40 else larger


cdef struct ScoreRow:  # one position of the matrix
    const char* cells
    Py_ssize_t column_bytes
    bint is_float32
    double offset


cdef inline ScoreRow get_score_row(Trellis trellis, Py_ssize_t t) noexcept nogil:
    cdef const ScoreMatrix* matrix = &trellis.matrix
    return ScoreRow(
        matrix.cells + t * matrix.row_bytes, matrix.column_bytes, matrix.is_float32, compute_row_offset(trellis, t)
    )


cdef inline double get_score(ScoreRow scores, Py_ssize_t column) noexcept nogil:
    cdef const char* cell = scores.cells + column * scores.column_bytes
    return ((<const float*>cell)[0] if scores.is_float32 else (<const double*>cell)[0]) - scores.offset


cdef double compute_row_bounds(BandPruner self) except? -1 nogil:
    """Fill `row_bounds`, and return an upper bound on the best score.

    For sums, the paths from a state along unambiguous edges read distinct symbols, so row sums bound them. Weighting
    the ambiguous edges by `discount` raises each row's bound by a factor of only 1 + degree * discount, and lowers
    a path by at most discount ** n_ambiguous_sources, because a path leaves each state once.
    """
    cdef Py_ssize_t n = self.trellis.length, n_used = self.trellis.column_map.n_used, t, index, estimated_ns = 0
    cdef double bound = self.graph.max_end, step_bound = self.graph.max_weight, discount, row_max, row_sum, gap
    cdef const int32_t* columns = self.trellis.column_map.used_columns
    cdef ScoreRow scores
    if self.is_sum and self.graph.n_ambiguous_sources:
        discount = min(<double>self.graph.n_ambiguous_sources / self.graph.max_ambiguous_degree / n, 1)
        bound -= self.graph.n_ambiguous_sources * log(discount)
        step_bound += log1p(self.graph.max_ambiguous_degree * discount)
    for t in range(n - 1, -1, -1):
        self.row_bounds[t], scores, row_max = bound, get_score_row(self.trellis, t), -INFINITY
        self.max_magnitude = max(self.max_magnitude, fabs(bound))
        for index in range(n_used):
            row_max = max(row_max, get_score(scores, columns[index]))
        bound += row_max + (step_bound if t else self.graph.max_start)
        if self.is_sum and row_max > -INFINITY:
            row_sum = 0
            for index in range(columns[0] < 0, n_used):  # without the row maximum
                gap = row_max - get_score(scores, columns[index])
                row_sum += exp(-gap) if gap < MAX_GAP else exp(-MAX_GAP)
            bound += log(max(row_sum, 1))
        poll_interrupt(&estimated_ns, 4 * n_used)
    return bound


cdef void reset_band(BandPruner self) noexcept nogil:
    """Allow all states from which the end is reachable in the remaining steps."""
    cdef Py_ssize_t n = self.trellis.length, m = self.trellis.graph.n_states, low = 0, t
    self.n_cells = 0
    for t in range(n):
        while low < m and self.graph.steps_left[low] > n - 1 - t:
            low += 1
        self.lows[t], self.highs[t] = low, m
        self.n_cells += m - low


cdef int search_beams(BandPruner self, double upper_bound) except -1 nogil:
    """Set `lower_bound` by beam search, with wider beams while they cost far less than the first band would."""
    cdef double beam = INITIAL_BEAM, total, ratio
    while True:
        reset_band(self)
        total = run_pass(self, self.graph.forward, -INFINITY, beam, False) - self.error
        ratio = STABLE_RATIO if fabs(total - self.lower_bound) < 1 else BEAM_RATIO
        self.lower_bound = max(self.lower_bound, total)
        if beam == INFINITY or ratio * beam >= upper_bound - self.lower_bound or upper_bound == -INFINITY:
            self.beam_slack = -1 if self.is_sum else beam - (upper_bound - total)
            return 0
        beam = widen_margin(beam, 4)


cdef int narrow_band(BandPruner self, double slack, Py_ssize_t max_cells) except -1 nogil:
    cdef Py_ssize_t n = self.trellis.length, n_cells
    cdef double error = self.error + 1e-6 + 1e-15 * n * (fabs(self.lower_bound) + self.max_magnitude)
    cdef double threshold, total
    cdef bint backward = slack + error < self.beam_slack, has_previous = backward
    self.beam_slack = -1
    if not has_previous:
        reset_band(self)
    while True:
        with gil:
            self.previous, self.current = self.current, self.previous
        n_cells, self.current.interval = self.n_cells, self.n_cells // max_cells + 1
        threshold = self.lower_bound - slack - error
        if backward:
            total = run_pass(self, self.graph.backward, threshold, INFINITY, has_previous)
        else:
            total = run_pass(self, self.graph.forward, threshold, INFINITY, has_previous)
        self.lower_bound = max(self.lower_bound, total - error)
        if self.n_cells <= NARROW_WIDTH * n or (
            has_previous and (self.previous.interval == 1 or 4 * self.n_cells > 3 * n_cells)
        ):
            return 0
        backward, has_previous = not backward, True


cdef struct ActiveWindow:  # in the state order of the pass
    Py_ssize_t low, high
    double maximum


cdef double run_pass(
    BandPruner self, DiagonalGraph graph, double threshold, double beam, bint has_previous
) except? -1 nogil:
    """Run one pass within `lows` and `highs`, and narrow them. Fill `current`, and return the total score."""
    cdef bint backward = graph is self.graph.backward
    cdef Py_ssize_t n = self.trellis.length, m = self.trellis.graph.n_states, step, t, j, low, high, estimated_ns = 0
    cdef double* column = self.column_buffer + BAND_BLOCK
    cdef ActiveWindow window = ActiveWindow(0, m, -INFINITY)
    cdef ScoreRow scores
    cdef double bound, total = -INFINITY
    for j in range(-BAND_BLOCK, graph.stride):
        column[j] = -INFINITY
    self.n_cells = self.current.n_cells = 0
    for step in range(n):
        t = n - 1 - step if backward else step
        low = m - self.highs[t] if backward else self.lows[t]
        high = m - self.lows[t] if backward else self.highs[t]
        scores = get_score_row(self.trellis, t)
        if step:
            advance_window(self, graph, scores, high, &window)
        for j in range(0 if step else m):
            column[j] = graph.entry[j] + get_score(scores, graph.columns[j])
            window.maximum = max(window.maximum, column[j])
        restrict_window(self, backward, t, low, high, &window)
        if window.maximum == -INFINITY:
            return -INFINITY
        poll_interrupt(&estimated_ns, 50 + window.high - window.low)

        if not has_previous:
            bound = self.row_bounds[t]
        elif step == n - 1:
            bound = self.graph.max_start if backward else self.graph.max_end
        else:
            bound = self.previous.maxima[t - 1 if backward else t + 1] + self.graph.max_weight
        trim_window(column, threshold - bound if threshold > -INFINITY else window.maximum - beam, &window)
        if has_previous and self.previous.interval and not t % self.previous.interval:
            trim_at_checkpoint(self, graph, t, scores, threshold, &window)

        self.lows[t] = m - window.high if backward else window.low
        self.highs[t] = m - window.low if backward else window.high
        self.n_cells += window.high - window.low
        self.current.maxima[t] = window.maximum + (log(window.high - window.low) if self.is_sum else 0)
        if self.current.interval and not t % self.current.interval:
            store_checkpoint(self.current, t // self.current.interval, column, window)
    for j in range(window.low, window.high):
        bound = column[j] + graph.exit[j]
        total = logaddexp(total, bound) if self.is_sum else max(total, bound)
    return total


cdef inline void advance_window(
    BandPruner self, DiagonalGraph graph, ScoreRow scores, Py_ssize_t max_high, ActiveWindow* window
) noexcept nogil:
    """Compute the next column in place. Long edges to states at or above `max_high` are skipped."""
    cdef Py_ssize_t high = min(window.high + N_DIAGONALS - 1, self.trellis.graph.n_states), j, e
    cdef Py_ssize_t first_edge = graph.long_indptr[window.low], stop_edge = graph.long_indptr[window.high]
    cdef double* column = self.column_buffer + BAND_BLOCK
    cdef double score
    cdef LongEdge edge
    cdef double* row = self.row
    cdef const int32_t* columns = graph.columns
    cdef const int32_t* pair_offsets = graph.pair_offsets
    if high - window.low < graph.row_length:
        for j in range(window.low, high):
            row[pair_offsets[j >> 1] + (j & 1)] = get_score(scores, columns[j])
    else:
        columns = graph.row_columns
        for j in range(graph.row_length):
            row[j] = get_score(scores, columns[j])
    for e in range(first_edge, stop_edge):
        self.long_scores[e] = column[graph.long_edges[e].source] + graph.long_edges[e].weight
    window.maximum = band_step.advance_column(graph, column, row, window.low, high, self.is_sum)
    for e in range(first_edge, stop_edge):
        edge = graph.long_edges[e]
        if edge.target < max_high:
            score = self.long_scores[e] + get_score(scores, graph.columns[edge.target])
            score = logaddexp(column[edge.target], score) if self.is_sum else max(column[edge.target], score)
            column[edge.target], window.maximum, high = score, max(window.maximum, score), max(high, edge.target + 1)
    window.high = high


cdef inline void restrict_window(
    BandPruner self, bint backward, Py_ssize_t t, Py_ssize_t low, Py_ssize_t high, ActiveWindow* window
) noexcept nogil:
    """Remove the states outside [low, high), and those that the constraints forbid."""
    cdef double* column = self.column_buffer + BAND_BLOCK
    cdef double removed = -INFINITY  # the maximum of the removed scores
    cdef Py_ssize_t j
    while window.low < min(low, window.high):
        removed, column[window.low] = max(removed, column[window.low]), -INFINITY
        window.low += 1
    while window.high > max(high, window.low):
        window.high -= 1
        removed, column[window.high] = max(removed, column[window.high]), -INFINITY
    for j in range(window.low, window.high if is_constrained(self.trellis) else 0):
        if not is_allowed(self.trellis, t, self.trellis.graph.n_states - 1 - j if backward else j):
            removed, column[j] = max(removed, column[j]), -INFINITY
    if removed == window.maximum:
        window.maximum = -INFINITY
        for j in range(window.low, window.high):
            window.maximum = max(window.maximum, column[j])


cdef inline void trim_window(double* column, double cutoff, ActiveWindow* window) noexcept nogil:
    cdef Py_ssize_t low = window.low, last = window.high - 1
    while low < last and (column[low] < cutoff or column[low] == -INFINITY):
        column[low], low = -INFINITY, low + 1
    while low < last and (column[last] < cutoff or column[last] == -INFINITY):
        column[last], last = -INFINITY, last - 1
    window.low, window.high = low, last + 1


cdef inline void trim_at_checkpoint(
    BandPruner self, DiagonalGraph graph, Py_ssize_t t, ScoreRow scores, double threshold, ActiveWindow* window
) noexcept nogil:
    """Remove the cells whose two directions total less than `threshold`. Both include the cell's own score."""
    cdef double* column = self.column_buffer + BAND_BLOCK
    cdef Py_ssize_t mirror = self.previous.offsets[t // self.previous.interval] + self.trellis.graph.n_states - 1, j
    for j in range(window.low, window.high):
        if column[j] - get_score(scores, graph.columns[j]) + self.previous.cells[mirror - j] < threshold:
            column[j] = -INFINITY
    trim_window(column, -INFINITY, window)


cdef inline int store_checkpoint(
    PassRecord record, Py_ssize_t index, const double* column, ActiveWindow window
) except -1 nogil:
    cdef Py_ssize_t width = window.high - window.low
    reserve_capacity(&record.offsets, index + 1, sizeof(int64_t))
    reserve_capacity(&record.cells, record.n_cells + width, sizeof(double))
    memcpy(record.cells + record.n_cells, column + window.low, width * sizeof(double))
    record.offsets[index] = record.n_cells - window.low
    record.n_cells += width
    return 0


def is_bandable(Trellis trellis):
    cdef Graph graph = trellis.graph
    if not trellis.column_map.shared or graph.n_states < MIN_STATES or trellis.matrix.cells == NULL:
        return False
    if graph.n_silent or graph.varying or graph.origin != NULL or trellis.windows != NULL or not graph.n_edges:
        return False
    return not is_expanded(trellis) and get_band_graph(trellis) is not None


def has_bandable_input(InputChunk inputs):
    cdef Trellis trellis = inputs.representative
    return trellis is not None and trellis.column_map.shared and any(map(is_bandable, inputs.owned))


def is_too_short(Trellis trellis):
    """Return whether the trellis is an alignment with too few positions to reach a final state."""
    return is_bandable(trellis) and get_band_graph(trellis).min_steps >= trellis.length


def prune_for_posteriors(Trellis trellis):
    """Return a trellis with the same log Z and posteriors, up to rounding."""
    return BandPruner(trellis, True).compute_band(SUM_SLACK) if is_bandable(trellis) else trellis


def prune_for_distinct_samples(Trellis trellis, Py_ssize_t k):
    """Return a trellis from which k draws without replacement have the same distribution, up to rounding."""
    if not is_bandable(trellis):
        return trellis
    cdef BandPruner viterbi = BandPruner(trellis, False), sums = BandPruner(trellis, True)
    viterbi.compute_band(0)
    band = sums.compute_band(SUM_SLACK)
    # The pruned paths remain negligible only if the draws cannot exhaust the probability of the others.
    return band if log(k) + viterbi.lower_bound < sums.lower_bound - 1 else trellis


def prune_for_viterbi(Trellis trellis):
    return BandPruner(trellis, False).compute_band(0) if is_bandable(trellis) else trellis


def search_in_band(Trellis trellis, Py_ssize_t k, double within, search):
    """Return `search(trellis)`, up to k paths within `within` of the best, computed in a sufficiently wide band."""
    if not is_bandable(trellis):
        return search(trellis)
    cdef BandPruner pruner = BandPruner(trellis, False)
    cdef double slack = min(INITIAL_SLACK if k > 1 else 0, within)
    while True:
        paths = search(pruner.compute_band(slack))
        if (
            slack >= within or not paths.count
            or (paths.count >= k and paths.get_score(0) - paths.get_score(k - 1) <= slack)
        ):
            return paths
        slack = min(widen_margin(slack, 16), within)
