"""The probability, the overlap probability and the boundary quantiles of segments.

The forward and the backward columns are stored in checkpointed tables. A scan is a masked pass that starts from a
column of one table. At each position, its product with the other table's column is the posterior over the states, given
that the path has satisfied the mask so far. That gives the hazard of a boundary, and it needs no scale factors. A scan
ends when its survival probability no longer matters, so the segments of one path cost about three passes in total.
"""

cimport cython
from libc.math cimport INFINITY, exp, isfinite, log
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcmp, memcpy

from kbest._engine.forward_backward.forward cimport FLOOR, get_max_column_width, has_lost_precision, is_bound_tight
from kbest._engine.forward_backward.masked_pass cimport (
    ANY_ROLE, CONTINUING, OPENING, OUTSIDE, MaskedPass, StateSelection, get_role,
)
from kbest._engine.kernels.backward_table cimport BackwardTable, get_backward_column
from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.simd cimport LANES, vadd, vec, vfma, vload, vmul, vsplat, vsum
from kbest._engine.kernels.table cimport CheckpointedTable, get_stored_column
from kbest._engine.kernels.weights cimport LOG_SUM, SUM_PRODUCT, Semiring
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window

import numpy as np

from kbest._engine.kernels.band import prune_for_posteriors

cdef enum:
    MIN_BLOCK_LENGTH = 4
    ROW_MARGIN = 16  # positions before a segment whose rows are fetched with it
    MAX_BLOCK_LENGTH = 128
    MAX_BLOCK_CELLS = 2048
    SEEK_COUNT = 16  # the tables cache twice as many blocks, which the scans of one segment revisit

cdef double TIE_TOLERANCE = 1e-9  # relative; so that rounding does not decide between equal probabilities
cdef double NEGLIGIBLE = 1e-17
# Underflow and band pruning have a bounded absolute error, so they may distort conditioning on a less probable anchor.
cdef double MIN_SCALED_POSTERIOR = 1e-6, MIN_PRUNED_POSTERIOR = 1e-12


cdef struct Segment:
    int64_t label, start, stop


cdef struct Summary:
    double probability, overlap_probability
    double anchor_posterior  # -1 if scaled arithmetic failed
    int64_t start_low, start_high, stop_low, stop_high


cdef object SUMMARY_DTYPE = np.dtype(
    [(name, float) for name in ("probability", "overlap_probability", "anchor_posterior")]
    + [(name, np.int64) for name in ("start_low", "start_high", "stop_low", "stop_high")]
)


cdef struct RoleMasses:  # in the semiring, and up to a common factor
    double outside, opening, continuing


@cython.final
cdef class SegmentScanner:
    cdef Trellis trellis
    cdef CheckpointedTable forward
    cdef BackwardTable backward
    cdef MaskedPass masked
    cdef RecursionDriver ascending, descending
    cdef bint scaled
    cdef bint is_reliable  # whether all scaled values of the current segment were in range
    cdef Py_ssize_t max_width, max_block_length, estimated_ns

    # The current scan.
    cdef bint is_descending
    cdef StateSelection selection
    cdef Py_ssize_t position, stop  # of the next step, and one past the last
    cdef Py_ssize_t expected_stop   # blocks end here, and then grow with the distance from it
    cdef Py_ssize_t n_buffered, n_consumed
    cdef double* previous           # the column before the next block
    cdef double* pre_emission       # (max_block_length, max_width) of the current block
    cdef double* indicators         # (3, stride) of the roles for the current label, if `scaled`

    def __init__(self, Trellis trellis, segment_starts):
        self.trellis, self.masked = trellis, MaskedPass(trellis, segment_starts)
        self.forward, self.backward = CheckpointedTable(), BackwardTable(trellis)
        self.ascending = RecursionDriver()
        self.descending = RecursionDriver(self.ascending.buffer)
        self.max_width = get_max_column_width(trellis)
        self.max_block_length = min(max(MAX_BLOCK_CELLS // self.max_width, MIN_BLOCK_LENGTH), MAX_BLOCK_LENGTH)
        if trellis.windows != NULL:
            self.max_block_length = 1
        reserve_capacity(&self.previous, self.max_width, sizeof(double))
        reserve_capacity(&self.pre_emission, self.max_block_length * self.max_width, sizeof(double))
        reserve_capacity(&self.indicators, 3 * self.max_width, sizeof(double))

    def __dealloc__(self):
        release_array(self.previous)
        release_array(self.pre_emission)
        release_array(self.indicators)


cdef bint fill_tables(SegmentScanner self, Semiring semiring) except -1 nogil:
    """Return False if there is no path, or if `semiring` is not accurate enough; see forward.pyx."""
    self.scaled = semiring == SUM_PRODUCT
    self.forward.bind_graph(self.trellis.graph, semiring)
    if self.scaled and self.forward.driver.packed.unbounded:
        return False
    self.forward.fill_columns(self.trellis, SEEK_COUNT, 0)
    cdef double log_z = self.forward.compute_score(self.trellis)
    if not isfinite(log_z) or has_lost_precision(self.forward, self.trellis):
        return False
    cdef double upper_bound = self.backward.run_pass(
        semiring, SEEK_COUNT, FLOOR if self.forward.driver.state.underflowed else 0
    )
    self.ascending.bind_graph(self.trellis.graph, semiring, False)
    self.descending.bind_graph(self.trellis.graph, semiring, True)
    self.ascending.begin_pass(self.trellis, 0)
    self.descending.begin_pass(self.trellis, 0)
    return not self.scaled or is_bound_tight(log_z, upper_bound, self.trellis.length)


cdef inline const double* get_table_column(SegmentScanner self, bint backward, Py_ssize_t t) except NULL nogil:
    return get_backward_column(self.backward, t) if backward else get_stored_column(self.forward, self.trellis, t)


cdef int begin_scan(
    SegmentScanner self, Py_ssize_t first, Py_ssize_t expected_stop, Py_ssize_t stop, int roles
) except -1 nogil:
    """Prepare to scan from `first` towards `stop`, which is excluded. Only the states with `roles` may emit."""
    self.is_descending, self.selection.roles, self.position, self.stop = stop < first, roles, first, stop
    self.expected_stop, self.n_buffered, self.n_consumed = expected_stop, 0, 0
    cdef Py_ssize_t t = first + 1 if self.is_descending else first - 1
    if 0 <= t < self.trellis.length:
        memcpy(
            self.previous, get_table_column(self, self.is_descending, t),
            get_window(self.trellis, t).width * sizeof(double),
        )
    return 0


cdef int compute_next_block(SegmentScanner self, RecursionDriver driver) except -1 nogil:
    cdef Py_ssize_t remaining = self.position - self.stop if self.is_descending else self.stop - self.position
    cdef Py_ssize_t distance = max(self.expected_stop - self.position, self.position - self.expected_stop, 2)
    self.n_buffered, self.n_consumed = min(distance, remaining, self.max_block_length), 0
    cdef const double* last = self.masked.advance_columns(
        driver, &driver.state, self.position, self.n_buffered, self.selection, self.previous, self.pre_emission
    )
    cdef Py_ssize_t width = get_window(self.trellis, self.position).width
    memcpy(self.previous, last, width * sizeof(double))
    return poll_interrupt(
        &self.estimated_ns, self.n_buffered * (driver.packed.column_ns if self.trellis.windows == NULL else 20 * width)
    )


cdef inline int advance_scan(SegmentScanner self, RoleMasses* masses) except -1 nogil:
    """Compute the masses at the next position, before its mask is applied."""
    if self.n_consumed == self.n_buffered:
        if self.is_descending:
            compute_next_block(self, self.descending)
        else:
            compute_next_block(self, self.ascending)
    cdef const double* pre_emission = self.pre_emission + self.n_consumed * self.max_width
    cdef const double* opposite = get_table_column(self, not self.is_descending, self.position)
    if self.scaled:
        if self.masked.starts == NULL:
            masses[0] = sum_scaled_masses(self, pre_emission, opposite, False)
        else:
            masses[0] = sum_scaled_masses(self, pre_emission, opposite, True)
        self.is_reliable &= 1e-200 < masses.outside + masses.opening + masses.continuing < 1e300
    else:
        masses[0] = sum_log_masses(self, pre_emission, opposite)
    self.n_consumed += 1
    self.position += -1 if self.is_descending else 1
    return 0


cdef inline RoleMasses sum_scaled_masses(
    SegmentScanner self, const double* a, const double* b, bint has_starts
) noexcept nogil:
    cdef Py_ssize_t stride = self.max_width, n_vectors = (self.trellis.graph.n_states + LANES - 1) // LANES, v
    cdef const double* indicators = self.indicators
    cdef vec even[3]
    cdef vec odd[3]  # separate sums halve the dependency chains
    for v in range(3):
        even[v] = odd[v] = vsplat(0)
    for v in range(0, n_vectors - 1, 2):
        add_role_terms(even, a, b, indicators, stride, v * LANES, has_starts)
        add_role_terms(odd, a, b, indicators, stride, (v + 1) * LANES, has_starts)
    if n_vectors & 1:
        add_role_terms(even, a, b, indicators, stride, (n_vectors - 1) * LANES, has_starts)
    return RoleMasses(
        vsum(vadd(even[0], odd[0])), vsum(vadd(even[1], odd[1])) if has_starts else 0, vsum(vadd(even[2], odd[2]))
    )


cdef inline void add_role_terms(
    vec* sums, const double* a, const double* b, const double* indicators, Py_ssize_t stride, Py_ssize_t j,
    bint has_starts,
) noexcept nogil:
    cdef vec terms = vmul(vload(a + j), vload(b + j))
    sums[0] = vfma(terms, vload(indicators + j), sums[0])
    if has_starts:
        sums[1] = vfma(terms, vload(indicators + stride + j), sums[1])
    sums[2] = vfma(terms, vload(indicators + 2 * stride + j), sums[2])


cdef RoleMasses sum_log_masses(SegmentScanner self, const double* a, const double* b) noexcept nogil:
    cdef Window window = get_window(self.trellis, self.position)
    cdef double maxima[3]
    cdef double sums[3]
    cdef double term
    cdef Py_ssize_t j, role_index
    for role_index in range(3):
        maxima[role_index], sums[role_index] = -INFINITY, 0
    for j in range(window.low, window.high):
        term, role_index = a[j - window.left] + b[j - window.left], get_role(self.masked, j, self.selection.label) >> 1
        if self.trellis.graph.rank[j] or not term > maxima[role_index] - 40:
            continue
        if term > maxima[role_index]:
            sums[role_index], maxima[role_index] = sums[role_index] * exp(maxima[role_index] - term) + 1, term
        else:
            sums[role_index] += exp(term - maxima[role_index])
    for role_index in range(3):
        if sums[role_index] > 1:
            maxima[role_index] += log(sums[role_index])
    return RoleMasses(maxima[0], maxima[1], maxima[2])


cdef inline RoleMasses normalise_masses(SegmentScanner self, RoleMasses masses) noexcept nogil:
    """Return probabilities that sum to 1, or zeros."""
    cdef double maximum, total
    if not self.scaled:
        maximum = max(masses.outside, masses.opening, masses.continuing, -1e308)
        masses = RoleMasses(
            exp(masses.outside - maximum), exp(masses.opening - maximum), exp(masses.continuing - maximum)
        )
    total = masses.outside + masses.opening + masses.continuing
    if not total > 0:
        return RoleMasses(0, 0, 0)
    return RoleMasses(masses.outside / total, masses.opening / total, masses.continuing / total)


cdef inline double compute_odds(SegmentScanner self, RoleMasses masses) noexcept nogil:
    """Return the odds of the label in the semiring. Unlike a probability, they resolve values near 0 and near 1."""
    if self.scaled:
        return (masses.opening + masses.continuing) / masses.outside
    cdef double high = max(masses.opening, masses.continuing), low = min(masses.opening, masses.continuing)
    return high + (log(1 + exp(low - high)) if low > -INFINITY else 0) - masses.outside


cdef Py_ssize_t find_anchor(SegmentScanner self, Segment segment, RoleMasses* anchor_masses) except -1 nogil:
    """Return the first position of `segment` with the label's highest posterior. Posteriors that round to 1 tie."""
    cdef Py_ssize_t anchor = segment.start, t
    cdef double threshold = -INFINITY, max_odds = 1 / NEGLIGIBLE if self.scaled else -log(NEGLIGIBLE), odds
    cdef RoleMasses masses
    begin_scan(self, segment.start, segment.stop, segment.stop, ANY_ROLE)
    for t in range(segment.start, segment.stop):
        advance_scan(self, &masses)
        odds = compute_odds(self, masses)
        if odds > threshold or t == segment.start:
            anchor, anchor_masses[0] = t, masses
            threshold = odds * (1 + TIE_TOLERANCE) if self.scaled else odds + TIE_TOLERANCE
            if odds >= max_odds:
                break
    return anchor


cdef double compute_probability(SegmentScanner self, Segment segment) except -1 nogil:
    """The result of segment_probabilities.pyx, whose own forward-backward run would add a third to the time."""
    cdef Py_ssize_t first = min(segment.stop, self.trellis.length - 1), stop = max(segment.start - 2, -1)
    cdef double survival = 1, probability = 0
    cdef RoleMasses masses
    begin_scan(self, first, stop, first - 1, OUTSIDE | OPENING)
    if first == segment.stop:
        advance_scan(self, &masses)
        masses = normalise_masses(self, masses)
        survival = masses.outside + masses.opening
    self.stop, self.selection.roles = stop, CONTINUING
    while self.position >= segment.start and survival:
        advance_scan(self, &masses)
        masses = normalise_masses(self, masses)
        probability = survival * masses.opening if self.position < segment.start else 0
        survival *= masses.continuing
    if segment.start and survival:
        advance_scan(self, &masses)
        survival *= normalise_masses(self, masses).outside
    return min(probability + survival, 1)


cdef double compute_overlap_probability(SegmentScanner self, Segment segment) except -1 nogil:
    cdef double survival = 1, probability = 0
    cdef RoleMasses masses
    begin_scan(self, segment.start, segment.start + MIN_BLOCK_LENGTH, segment.stop, OUTSIDE)
    while self.position < segment.stop and survival > NEGLIGIBLE:
        advance_scan(self, &masses)
        masses = normalise_masses(self, masses)
        probability += survival * (masses.opening + masses.continuing)
        survival *= masses.outside
    return 1 - survival if survival < 0.5 else probability


cdef int find_start_quantiles(SegmentScanner self, Py_ssize_t anchor, double tail, Summary* summary) except -1 nogil:
    """The q-quantile is the lowest position t with P(start <= t) >= q."""
    cdef double survival = 1, high = (1 - tail) * (1 - TIE_TOLERANCE), low = tail * (1 - TIE_TOLERANCE)
    cdef RoleMasses masses
    cdef Py_ssize_t t
    begin_scan(self, anchor, summary.start_low - 2, -1, CONTINUING)
    summary.start_low = summary.start_high = anchor
    for t in range(anchor, -1, -1):
        advance_scan(self, &masses)
        if t == anchor:
            masses.outside = self.descending.packed.zero
        masses = normalise_masses(self, masses)
        if survival * (masses.opening + masses.continuing) >= high:
            summary.start_high = t
        if survival * (masses.opening + masses.continuing) >= low:
            summary.start_low = t
        survival *= masses.continuing
        if survival < low:
            break
    return 0


cdef int find_stop_quantiles(SegmentScanner self, Py_ssize_t anchor, double tail, Summary* summary) except -1 nogil:
    """The q-quantile is the lowest position t with P(stop > t) <= 1 - q."""
    cdef double survival = 1, low = 1 - tail * (1 - TIE_TOLERANCE), high = tail * (1 + TIE_TOLERANCE)
    cdef RoleMasses masses
    cdef Py_ssize_t t
    begin_scan(self, anchor, summary.stop_high + 1, anchor + 1, OPENING | CONTINUING)
    summary.stop_low = summary.stop_high = anchor + 1
    advance_scan(self, &masses)
    self.stop, self.selection.roles = self.trellis.length, CONTINUING
    for t in range(anchor + 1, self.trellis.length):
        advance_scan(self, &masses)
        survival *= normalise_masses(self, masses).continuing
        if survival > low:
            summary.stop_low = t + 1
        if not survival > high:
            break
        summary.stop_high = t + 1
    return 0


cdef void select_label(SegmentScanner self, int32_t label) noexcept nogil:
    cdef Py_ssize_t stride = self.max_width, j
    self.selection.label = label
    for j in range(3 * stride if self.scaled else 0):
        self.indicators[j] = 0
    for j in range(self.trellis.graph.n_states if self.scaled else 0):
        self.indicators[(get_role(self.masked, j, label) >> 1) * stride + j] = not self.trellis.graph.rank[j]


cdef int prefetch_rows(SegmentScanner self, Segment segment) except -1 nogil:
    """Fetch the rows around a short segment, which each change of direction would otherwise fetch again."""
    cdef Py_ssize_t n = self.trellis.length
    if self.trellis.windows == NULL and self.ascending.buffer.rows.stop < min(segment.stop + ROW_MARGIN, n):
        self.ascending.buffer.rows.stop = 0
        self.ascending.fetch_rows(self.trellis, max(segment.start - ROW_MARGIN, 0), n)
    return 0


cdef int summarize_segment(SegmentScanner self, Segment segment, double tail, Summary* summary) except -1 nogil:
    cdef RoleMasses masses
    select_label(self, segment.label)
    prefetch_rows(self, segment)
    self.is_reliable = True
    cdef Py_ssize_t anchor = find_anchor(self, segment, &masses)
    cdef bint is_possible = max(masses.opening, masses.continuing) > self.ascending.packed.zero
    masses = normalise_masses(self, masses)
    summary[0] = Summary(
        0, 1, masses.opening + masses.continuing, segment.start, segment.start, segment.stop, segment.stop
    )
    if masses.outside > NEGLIGIBLE:
        summary.overlap_probability = compute_overlap_probability(self, segment)
    if is_possible:
        summary.probability = compute_probability(self, segment)
        find_start_quantiles(self, anchor, tail, summary)
        find_stop_quantiles(self, anchor, tail, summary)
    if not self.is_reliable:
        summary.anchor_posterior = -1
    return 0


cdef bint summarize_rows(SegmentScanner scanner, Semiring semiring, segments, indices, double tail, results) except -1:
    """Fill `results` at `indices`. Return False if the tables cannot be computed."""
    cdef const Segment* rows = <Segment*>get_data_pointer(segments)
    cdef const int64_t* index = <int64_t*>get_data_pointer(indices)
    cdef Summary* summaries = <Summary*>get_data_pointer(results)
    cdef Py_ssize_t count = len(indices), i
    with nogil:
        if not fill_tables(scanner, semiring):
            return False
        for i in range(count):
            if i and not memcmp(rows + index[i], rows + index[i - 1], sizeof(Segment)):
                summaries[index[i]] = summaries[index[i - 1]]
            else:
                summarize_segment(scanner, rows[index[i]], tail, summaries + index[i])
    return True


def compute_segment_summaries(Trellis trellis, segments, segment_starts, double level):
    """Return a record with the fields of Summary for each int64 row (label index, start, stop).

    `segment_starts` is as for MaskedPass. If no path has the label within a segment, its quantiles are its boundaries.
    """
    segments = np.ascontiguousarray(segments, np.int64)
    results = np.zeros(len(segments), SUMMARY_DTYPE)
    pending = np.lexsort(segments.T[[0, 2, 1]]).astype(np.int64)  # by start, so that scans share cached blocks
    cdef Trellis banded = prune_for_posteriors(trellis)
    attempts = [(trellis, LOG_SUM, 0)]
    if banded is not trellis:
        attempts.insert(0, (banded, LOG_SUM, MIN_PRUNED_POSTERIOR))
    elif trellis.windows == NULL:
        attempts.insert(0, (trellis, SUM_PRODUCT, MIN_SCALED_POSTERIOR))
    for variant, semiring, min_posterior in attempts:
        scanner = SegmentScanner(variant, segment_starts)
        if summarize_rows(scanner, semiring, segments, pending, (1 - level) / 2, results):
            pending = pending[results["anchor_posterior"][pending] < min_posterior]
        if not len(pending):
            return results
    raise diagnose_failure(trellis)
