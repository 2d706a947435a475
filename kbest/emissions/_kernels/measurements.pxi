# The inner loops of StudentT, NegativeBinomial, Gamma, VonMises and Regression. The callers validate shapes and values.

from libc.math cimport frexp
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from kbest._engine.kernels.simd cimport vmin
from kbest._engine.support.interrupts cimport poll_interrupt

cdef enum:
    STUDENT_MOMENT_COUNT = 8
    MIN_BINNED_EXPONENT = 6  # counts below 2 ** 6 have one histogram bin each
    BINS_PER_OCTAVE = 4
    POWERS_PER_BIN = 8
    EXACT_COUNT_LIMIT = 1 << MIN_BINNED_EXPONENT
    BIN_COUNT = BINS_PER_OCTAVE * (54 - MIN_BINNED_EXPONENT)

COUNT_HISTOGRAM_LAYOUT = EXACT_COUNT_LIMIT, BINS_PER_OCTAVE, POWERS_PER_BIN


cdef inline void compute_tile_logs(const double* values, double* logs) noexcept nogil:
    """The logs of TILE values from 0 to 1e290, to 2 ulp. It has no branch, so that the compiler vectorizes it."""
    cdef uint64_t SQRT_HALF_BITS = 0x3FE6A09E667F3BCDULL, bits, exponent_bits
    cdef double mantissa, exponent, ratio, square, fourth, even, odd
    cdef Py_ssize_t t
    for t in range(TILE):
        mantissa = values[t] * 2.0 ** 54  # normalizes a subnormal value
        memcpy(&bits, &mantissa, 8)
        bits += (1023ULL << 52) - SQRT_HALF_BITS
        exponent_bits = (bits >> 52) | (1075ULL << 52)  # as a double, 2 ** 52 plus the biased exponent
        bits = (bits & ((1ULL << 52) - 1)) + SQRT_HALF_BITS
        memcpy(&exponent, &exponent_bits, 8)
        memcpy(&mantissa, &bits, 8)
        ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) is 2 atanh(ratio)
        square = ratio * ratio
        fourth = square * square
        even = 2 + fourth * (2.0 / 5 + fourth * (2.0 / 9 + fourth * (2.0 / 13 + fourth * (2.0 / 17))))
        odd = 2.0 / 3 + fourth * (2.0 / 7 + fourth * (2.0 / 11 + fourth * (2.0 / 15 + fourth * (2.0 / 19))))
        logs[t] = (exponent - (2.0 ** 52 + 1023 + 54)) * 0.6931471805599453 + ratio * (even + square * odd)


cdef inline void compute_tile_sines(const double* angles, double* cosines, double* sines) noexcept nogil:
    """For TILE angles of at most 2 pi: Taylor series at an eighth of the angle, which is then doubled three times."""
    cdef double eighth, square, sine, cosine
    cdef Py_ssize_t t, _
    for t in range(TILE):
        eighth = angles[t] * 0.125
        square = eighth * eighth
        sine = 1.0 / 39916800 - square * (1.0 / 6227020800.0 - square * (1.0 / 1307674368000.0))
        sine = 1.0 / 362880 - square * sine
        sine = eighth * (1 - square * (1.0 / 6 - square * (1.0 / 120 - square * (1.0 / 5040 - square * sine))))
        cosine = 1.0 / 479001600 - square * (1.0 / 87178291200.0 - square * (1.0 / 20922789888000.0))
        cosine = 1.0 / 720 - square * (1.0 / 40320 - square * (1.0 / 3628800 - square * cosine))
        cosine = 1 - square * (0.5 - square * (1.0 / 24 - square * cosine))
        for _ in range(3):
            sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
        cosines[t], sines[t] = cosine, sine


def compute_features(const double[::1] x, bint is_circular):
    """Return the (n, 2) pairs (cos x, sin x) if `is_circular`, and otherwise (x, log x). log 0 is finite."""
    cdef Py_ssize_t n = x.shape[0], first = 0, t
    result = np.empty((n, 2))
    cdef double[:, ::1] out = result
    cdef double tile[TILE]
    cdef double left[TILE]
    cdef double right[TILE]
    cdef double* pairs
    with nogil:
        while first < n:
            transpose_to_tile(&x[first], n - first, 1, TILE, left)
            if is_circular:
                memcpy(tile, left, sizeof(tile))
                compute_tile_sines(tile, left, right)
            else:
                compute_tile_logs(left, right)
            pairs = &out[first, 0]
            for t in range(min(n - first, <Py_ssize_t>TILE)):
                pairs[2 * t], pairs[2 * t + 1] = left[t], right[t]
            first += TILE
    return result


def compute_affine_scores(const double[:, ::1] x, const double[:, :, ::1] maps, const double[::1] constants):
    """Return (n, m) scores from each state's rows of `maps`, which are an intercept and then a slope per feature.

    The score is constants - |maps (1, x)|^2. If `constants` is None, it is the value of the state's only row.
    """
    cdef Py_ssize_t n = x.shape[0], d = x.shape[1], m = maps.shape[0], first = 0, state, row, i, v
    cdef bint is_squared = constants is not None
    result = np.empty((n, m))
    cdef double[:, ::1] out = result
    cdef double[::1] scratch = np.empty((d + m + LANES + 1) * TILE)
    cdef double* tile = align_pointer(&scratch[0])
    cdef double* scores = tile + d * TILE
    cdef double* line
    cdef vec total[VECTORS]
    with nogil:
        while first < n:
            transpose_to_tile(&x[first, 0], n - first, d, TILE, tile)
            for state in range(m):
                line = scores + state * TILE
                for row in range(maps.shape[1]):
                    for v in range(VECTORS):
                        total[v] = vsplat(maps[state, row, 0])
                    for i in range(d):
                        for v in range(VECTORS):
                            total[v] = vfma(
                                vload(tile + i * TILE + v * LANES), vsplat(maps[state, row, 1 + i]), total[v]
                            )
                    for v in range(VECTORS):
                        if is_squared:
                            total[v] = vsub(
                                vload(line + v * LANES) if row else vsplat(constants[state]), vmul(total[v], total[v])
                            )
                        vstore(line + v * LANES, total[v])
            transpose_from_tile(scores, n - first, m, &out[first, 0])
            first += TILE
    return result


cdef inline void standardize_tile(
    const double* tile, double mean, double inverse_width, double* residuals, double* bases
) noexcept nogil:
    """Set t = (x - mean) * inverse_width, limited so that its square is finite, and bases = 1 + t^2."""
    cdef Py_ssize_t v
    cdef vec t
    for v in range(VECTORS):
        t = vmul(vsub(vload(tile + v * LANES), vsplat(mean)), vsplat(inverse_width))
        t = vmax(vmin(t, vsplat(1e140)), vsplat(-1e140))
        vstore(residuals + v * LANES, t)
        vstore(bases + v * LANES, vfma(t, t, vsplat(1)))


def compute_student_densities(const double[::1] x, const double[:, :] parameters):
    """Return (n, m) constant - exponent * log(1 + t^2). `parameters` is (mean, inverse width, exponent, constant)."""
    cdef Py_ssize_t n = x.shape[0], m = parameters.shape[0], first = 0, state, t
    result = np.empty((n, m))
    cdef double[:, ::1] out = result
    cdef double[::1] scratch = np.empty((m + LANES + 1) * TILE)
    cdef double* densities = align_pointer(&scratch[0])
    cdef double tile[TILE]
    cdef double residuals[TILE]
    cdef double bases[TILE]
    cdef double logs[TILE]
    cdef double exponent, constant
    with nogil:
        while first < n:
            transpose_to_tile(&x[first], n - first, 1, TILE, tile)
            for state in range(m):
                standardize_tile(tile, parameters[state, 0], parameters[state, 1], residuals, bases)
                compute_tile_logs(bases, logs)
                exponent, constant = parameters[state, 2], parameters[state, 3]
                for t in range(TILE):
                    densities[state * TILE + t] = constant - exponent * logs[t]
            transpose_from_tile(densities, n - first, m, &out[first, 0])
            first += TILE
    return result


def compute_student_moments(const double[::1] x, const double[:, ::1] posteriors, const double[:, :] parameters):
    """Return (m, 8) weighted sums of log(1 + t^2), a, v, v^2, v^3, g, g v and g v^2.

    a = 1 / (1 + t^2), g = a t and v = a t^2.
    """
    cdef Py_ssize_t n = x.shape[0], m = parameters.shape[0], first = 0, state, i, vector, at
    lanes = np.zeros((m, STUDENT_MOMENT_COUNT, LANES))
    cdef double[:, :, ::1] sums = lanes
    cdef double[::1] scratch = np.empty((m + LANES + 1) * TILE)
    cdef double* weights = align_pointer(&scratch[0])
    cdef double tile[TILE]
    cdef double residuals[TILE]
    cdef double bases[TILE]
    cdef double logs[TILE]
    cdef vec total[STUDENT_MOMENT_COUNT]
    cdef vec weight, a, g, v
    with nogil:
        while first < n:
            transpose_to_tile(&x[first], n - first, 1, TILE, tile)
            transpose_to_tile(&posteriors[first, 0], n - first, m, TILE, weights)
            for state in range(m):
                standardize_tile(tile, parameters[state, 0], parameters[state, 1], residuals, bases)
                compute_tile_logs(bases, logs)
                for i in range(STUDENT_MOMENT_COUNT):
                    total[i] = vload(&sums[state, i, 0])
                for vector in range(VECTORS):
                    at = vector * LANES
                    weight, a = vload(weights + state * TILE + at), vdiv(vsplat(1), vload(bases + at))
                    g = vmul(a, vload(residuals + at))
                    v = vmul(g, vload(residuals + at))
                    total[0], total[1] = vfma(weight, vload(logs + at), total[0]), vfma(weight, a, total[1])
                    for i in range(3):
                        total[5 + i] = vfma(weight, g, total[5 + i])
                        weight = vmul(weight, v)
                        total[2 + i] = vadd(total[2 + i], weight)
                for i in range(STUDENT_MOMENT_COUNT):
                    vstore(&sums[state, i, 0], total[i])
            first += TILE
    return lanes.sum(axis=2)


cdef inline vec compute_stirling_remainder(vec inverse) noexcept nogil:
    """log gamma(z) minus Stirling's approximation, from 1 / z. It is exact to rounding for z >= 256."""
    return vmul(inverse, vfma(vmul(inverse, inverse), vsplat(-1.0 / 360), vsplat(1.0 / 12)))


cdef inline vec compute_log_correction(vec ratio, vec ratio_minus_1) noexcept nogil:
    """The term that restores the precision of the log of a `ratio` near 1."""
    return vselect_above(vsub(ratio_minus_1, vsub(ratio, vsplat(1))), vsplat(2), ratio)


cdef inline void evaluate_large_counts(
    const double* counts, double mean, double size, double constant, double* densities
) noexcept nogil:
    """Negative binomial log probabilities in the saddle-point form of Loader (2000), which has no cancellation."""
    cdef double arguments[3][TILE]
    cdef double logs[3][TILE]
    cdef vec count, total, inverse, excess, ratio, mean_ratio, rest
    cdef Py_ssize_t v, i, at
    for v in range(VECTORS):
        at = v * LANES
        count = vmax(vload(counts + at), vsplat(1))
        total, inverse = vadd(count, vsplat(size)), vdiv(vsplat(1), count)
        excess = vmul(vsub(count, vsplat(mean)), vsplat(1 / (mean + size)))
        ratio = vmul(total, vsplat(1 / (mean + size)))
        mean_ratio = vmul(vmul(ratio, inverse), vsplat(mean))
        rest = vsub(compute_stirling_remainder(vdiv(vsplat(1), total)), compute_stirling_remainder(inverse))
        rest = vfma(compute_log_correction(ratio, excess), vsplat(size), vadd(rest, vsplat(constant)))
        rest = vfma(compute_log_correction(mean_ratio, vmul(vmul(excess, inverse), vsplat(-size))), count, rest)
        vstore(densities + at, rest)
        vstore(&arguments[0][at], ratio)
        vstore(&arguments[1][at], mean_ratio)
        vstore(&arguments[2][at], vmul(count, total))
    for i in range(3):
        compute_tile_logs(arguments[i], logs[i])
    for at in range(TILE):
        densities[at] += size * logs[0][at] + counts[at] * logs[1][at] - 0.5 * logs[2][at]


def compute_count_densities(const double[::1] counts, const double[:, ::1] table, const double[:, :] parameters):
    """Return (n, m) negative binomial log probabilities: rows of `table`, or from (mean, size, constant) beyond it."""
    cdef Py_ssize_t n = counts.shape[0], m = table.shape[1], first = 0, state, t, stop
    result = np.empty((n, m))
    cdef double[:, ::1] out = result
    cdef double[::1] scratch = np.empty((m + LANES + 1) * TILE)
    cdef double* densities = align_pointer(&scratch[0])
    cdef double tile[TILE]
    cdef double limit = table.shape[0]
    cdef bint is_in_table
    with nogil:
        while first < n:
            stop, is_in_table = min(first + TILE, n), True
            for t in range(first, stop):
                is_in_table &= 0 <= counts[t] < limit
            if not is_in_table:
                transpose_to_tile(&counts[first], n - first, 1, TILE, tile)
                for state in range(m):
                    evaluate_large_counts(
                        tile, parameters[state, 0], parameters[state, 1], parameters[state, 2], densities + state * TILE
                    )
                transpose_from_tile(densities, n - first, m, &out[first, 0])
            for t in range(first, stop):
                if 0 <= counts[t] < limit:
                    for state in range(m):
                        out[t, state] = table[<Py_ssize_t>counts[t], state]
            first += TILE
    return result


def compute_count_histogram(const double[::1] counts, const double[:, ::1] posteriors):
    """Return each state's weight of each small count, and then POWERS_PER_BIN moments for each bin of larger counts.

    The moments are the weighted sums of the powers of a count's coordinate in its bin, which runs from -1 to 1.
    """
    cdef Py_ssize_t m = posteriors.shape[1], t, state, i, index
    exact, binned = np.zeros((EXACT_COUNT_LIMIT, m)), np.zeros((BIN_COUNT, m, POWERS_PER_BIN))
    cdef double[:, ::1] weights = exact
    cdef double[:, :, ::1] moments = binned
    cdef double powers[POWERS_PER_BIN]
    cdef double coordinate, weight
    cdef double* sums
    cdef int exponent
    powers[0] = 1
    with nogil:
        for t in range(counts.shape[0]):
            if not EXACT_COUNT_LIMIT <= counts[t] <= 2.0 ** 53:
                index = <Py_ssize_t>counts[t] if 0 <= counts[t] < EXACT_COUNT_LIMIT else 0
                for state in range(m):
                    weights[index, state] += posteriors[t, state]
                continue
            coordinate = (2 * frexp(counts[t], &exponent) - 1) * BINS_PER_OCTAVE
            index = <Py_ssize_t>coordinate
            powers[1] = 2 * (coordinate - index) - 1
            for i in range(2, POWERS_PER_BIN):
                powers[i] = powers[i // 2] * powers[i - i // 2]
            index += BINS_PER_OCTAVE * (exponent - 1 - MIN_BINNED_EXPONENT)
            for state in range(m):
                sums, weight = &moments[index, state, 0], posteriors[t, state]
                for i in range(POWERS_PER_BIN):
                    sums[i] += weight * powers[i]
    return np.concatenate([exact.T, binned.swapaxes(0, 1).reshape(m, -1)], axis=1)


def add_lag_terms(double[:, ::1] values, const Py_ssize_t[::1] states, const double[:, :, :, ::1] coefficients):
    """Run an autoregression in place. The first `lags` rows of `values` are its history, and have no state."""
    cdef Py_ssize_t lags = coefficients.shape[1], d = values.shape[1], estimated_ns = 0, t, lag, i, j
    for t in range(states.shape[0]):
        for lag in range(lags):
            for i in range(d):
                for j in range(d):
                    values[lags + t, i] += coefficients[states[t], lag, i, j] * values[lags + t - 1 - lag, j]
        poll_interrupt(&estimated_ns, lags * d * d)
