# The scaled forward and backward recursions, and the sums for the edge counts.

from libc.float cimport DBL_MIN
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from kbest._engine.kernels.chunks.interface cimport MAX_SUM_STATES, SEGMENT_LENGTH, LaneRows, SumLanes
from kbest._engine.kernels.simd cimport (
    LANES, prefetch, vadd, vdiv, vec, vfma, vload, vmax, vmin, vmul, vreduce_max, vselect_above, vsplat, vstore, vsub,
)
from kbest._engine.support.arithmetic cimport add_compensated

cdef enum:
    RESCALE_PERIOD = 8
    RESCALES_PER_SEGMENT = SEGMENT_LENGTH >> 3
    INTERLEAVED_VECTORS = 8
    TILE_WIDTH = 8  # targets whose totals stay in registers; with more states, the last tile overlaps the one before it


cdef inline void exponentiate_vectors(double* values) noexcept nogil:
    """Compute `vexp` of INTERLEAVED_VECTORS vectors in place. One alone would be latency-bound."""
    cdef double MAGIC = 6755399441055744.0 + 1023  # adding it rounds to an integer, which is a biased exponent
    cdef vec powers[INTERLEAVED_VECTORS]
    cdef vec remainders[INTERLEAVED_VECTORS]
    cdef vec series[INTERLEAVED_VECTORS]
    cdef vec x, rounded
    cdef int v, degree
    for v in range(INTERLEAVED_VECTORS):
        x = vmax(vsplat(-708.6), vload(values + v * LANES))  # the result for this bound still underflows
        rounded = vfma(x, vsplat(1.4426950408889634), vsplat(MAGIC))
        remainders[v] = vfma(vsub(rounded, vsplat(MAGIC)), vsplat(-0.6931471805599453), x)
        powers[v] = vselect_above(vshift_to_exponent(rounded), vload(values + v * LANES), vsplat(-INFINITY))
        series[v] = vsplat(EXP_SERIES[EXP_DEGREE])
    for degree in range(EXP_DEGREE - 1, -1, -1):
        for v in range(INTERLEAVED_VECTORS):
            series[v] = vfma(series[v], remainders[v], vsplat(EXP_SERIES[degree]))
    for v in range(INTERLEAVED_VECTORS):
        vstore(values + v * LANES, vmul(series[v], powers[v]))


cdef void exponentiate_array(double* values, Py_ssize_t n_vectors) noexcept nogil:
    """Exponentiate in place. It may overwrite up to INTERLEAVED_VECTORS - 1 more vectors."""
    cdef Py_ssize_t i
    for i in range(n_vectors, (n_vectors + INTERLEAVED_VECTORS - 1) & -INTERLEAVED_VECTORS):
        vstore(values + i * LANES, vsplat(0))
    for i in range((n_vectors + INTERLEAVED_VECTORS - 1) // INTERLEAVED_VECTORS):
        exponentiate_vectors(values + i * INTERLEAVED_VECTORS * LANES)


cdef inline void load_emissions(
    int m, SumLanes* lanes, const LaneRows* lane_rows, Py_ssize_t count, bint backward, double* emissions
) noexcept nogil:
    """Write the emission probabilities in the order of the pass. Each row of log scores loses its maximum first."""
    cdef LaneRows source = lane_rows[0]
    cdef const double* rows[LANES]
    cdef vec scores[MAX_SUM_STATES]
    cdef double totals[LANES]
    cdef double minima[SEGMENT_LENGTH * LANES]
    cdef vec shift, total = vsplat(0)
    cdef bint is_linear = lanes.is_linear
    cdef Py_ssize_t t
    cdef int j, lane
    for t in range(count):
        locate_rows(&source, source.symbol_rows != NULL, count - 1 - t if backward else t, rows)
        load_columns(rows, m, scores)
        if not is_linear:
            shift = scores[0]
            for j in range(1, m):
                shift = vmax(shift, scores[j])
            shift = vselect_above(shift, shift, vsplat(-INFINITY))
            total = vadd(total, shift)
            for j in range(m):
                scores[j] = vsub(scores[j], shift)
            if m == 2:
                vstore(&minima[t * LANES], vmin(scores[0], scores[1]))
            for lane in range(LANES if m > 4 or not t % (8 // m) else 0):  # once per cache line
                prefetch(rows[lane] + 2 * SEGMENT_LENGTH * m)
        for j in range(m):
            vstore(emissions + (t * m + j) * LANES, scores[j])
    if is_linear:
        return
    if m == 2:  # one of the two probabilities is 1, or both are 0
        exponentiate_array(minima, count)
        for t in range(count):
            for j in range(2):
                scores[j] = vselect_above(vsplat(1), vload(emissions + (2 * t + j) * LANES), vsplat(-DBL_MIN))
                vstore(emissions + (2 * t + j) * LANES, vmax(scores[j], vload(&minima[t * LANES])))
    else:
        exponentiate_array(emissions, count * m)
    vstore(totals, total)
    for lane in range(LANES):
        add_compensated(&lanes.shifts[lane], &lanes.shift_errors[lane], totals[lane])


cdef inline void multiply_matrix(int m, const double* weights, const vec* column, vec* out) noexcept nogil:
    multiply_tile(m, min(m, TILE_WIDTH), weights, column, out)
    if m > TILE_WIDTH + 4:
        multiply_tile(m, TILE_WIDTH, weights + (m - TILE_WIDTH) * m, column, out + m - TILE_WIDTH)
    elif m > TILE_WIDTH:
        multiply_tile(m, 4, weights + (m - 4) * m, column, out + m - 4)


cdef inline void multiply_tile(int m, int width, const double* weights, const vec* column, vec* out) noexcept nogil:
    cdef vec totals[TILE_WIDTH]
    cdef int i, j
    for j in range(width):
        totals[j] = vmul(column[0], vsplat(weights[j * m]))
    for i in range(1, m):
        for j in range(width):
            totals[j] = vfma(column[i], vsplat(weights[j * m + i]), totals[j])
    for j in range(width):
        out[j] = totals[j]


cdef inline vec compute_rescale_factor(int m, const vec* column) noexcept nogil:
    """Return the power of two that moves the maximum to about 2 ** 100."""
    cdef vec largest = vsplat(1e-270)
    cdef int j
    for j in range(m):
        largest = vmax(column[j], largest)
    return vdiv(vsplat(2.0 ** 100), vand(largest, vsplat(INFINITY)))


cdef inline void advance_segment(
    int m, SumLanes* lanes, Py_ssize_t count, double* emissions, double* columns
) noexcept nogil:
    """Rescale through the emissions, so that `compute_segment_posteriors` needs no normalization."""
    cdef const double* weights = lanes.weights
    cdef double factors[RESCALES_PER_SEGMENT * LANES]
    cdef vec totals[MAX_SUM_STATES]
    cdef vec scores[MAX_SUM_STATES]
    cdef vec factor, smallest = vsplat(lanes.min_cell)
    cdef Py_ssize_t t
    cdef int64_t bits
    cdef int j
    for j in range(m):
        totals[j] = vload(lanes.column + j * LANES)
    for t in range(count):
        if not t % RESCALE_PERIOD:
            factor = compute_rescale_factor(m, totals)
            vstore(&factors[t // RESCALE_PERIOD * LANES], factor)
            for j in range(m):
                vstore(emissions + (t * m + j) * LANES, vmul(vload(emissions + (t * m + j) * LANES), factor))
        for j in range(m):
            scores[j] = vmul(totals[j], vload(emissions + (t * m + j) * LANES))
            vstore(columns + (t * m + j) * LANES, scores[j])
        multiply_matrix(m, weights, scores, totals)
        for j in range(m):
            smallest = vmin(smallest, totals[j])
    for j in range(m):
        vstore(lanes.column + j * LANES, totals[j])
    lanes.min_cell = -vreduce_max(vsub(vsplat(0), smallest))
    for t in range((count + RESCALE_PERIOD - 1) // RESCALE_PERIOD * LANES):
        memcpy(&bits, &factors[t], sizeof(double))
        lanes.exponents[t % LANES] -= (bits >> 52) - 1023


cdef inline void compute_segment_posteriors(
    int m, SumLanes* lanes, Py_ssize_t count, double* emissions, const double* columns, double** outputs
) noexcept nogil:
    cdef const double* weights = lanes.weights
    cdef double* rows[LANES]
    cdef vec totals[MAX_SUM_STATES]
    cdef vec scores[MAX_SUM_STATES]
    cdef Py_ssize_t t
    cdef int j, lane
    for lane in range(LANES):
        rows[lane] = outputs[lane]
    for j in range(m):
        totals[j] = vload(lanes.column + j * LANES)
    for t in range(count - 1, -1, -1):
        for j in range(m):
            scores[j] = vmul(totals[j], vload(columns + (t * m + j) * LANES))
        store_columns(rows, t * m, m, scores)
        for j in range(m):
            scores[j] = vmul(totals[j], vload(emissions + (t * m + j) * LANES))
            vstore(emissions + (t * m + j) * LANES, scores[j])
        multiply_matrix(m, weights, scores, totals)
    for j in range(m):
        vstore(lanes.column + j * LANES, totals[j])


cdef inline void add_outer_products(
    int m, Py_ssize_t count, const double* left, const double* right, double* products
) noexcept nogil:
    cdef vec totals[TILE_WIDTH]
    cdef Py_ssize_t t
    cdef int width = min(m, TILE_WIDTH), i, j, tile, first
    for i in range(m):
        for tile in range(1 + (m > TILE_WIDTH)):
            first = tile * (m - width)
            for j in range(width):
                totals[j] = vload(products + (i * m + first + j) * LANES)
            for t in range(count):
                for j in range(width):
                    totals[j] = vfma(
                        vload(left + (t * m + i) * LANES), vload(right + (t * m + first + j) * LANES), totals[j]
                    )
            for j in range(width):
                if first + j >= tile * width:
                    vstore(products + (i * m + first + j) * LANES, totals[j])
