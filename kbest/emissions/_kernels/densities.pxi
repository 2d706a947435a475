# Densities and moments of (positions, features) arrays. The callers validate the shapes.
#
# A matrix product would expand (x - mean)^2, which cancels catastrophically if the means are far apart, and its
# rounding would depend on a row's index in its block. Here a tile is transposed, so that positions fill the lanes.

from libc.math cimport lgamma
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from kbest._engine.kernels.simd cimport (
    LANES, vload, vload_partial, vpermute_window, vstore, vstore_partial, vtranspose,
)
from kbest._engine.support.memory cimport release_array, reserve_capacity

include "../../_engine/kernels/semiring.pxi"
include "../../_engine/support/arrays.pxi"

cdef enum:
    VECTORS = 8       # accumulators that fit in registers
    TILE = VECTORS * LANES
    MOMENT_TILE = 64  # longer, since the sums are stored to memory after each tile
    FACTORIAL_TABLE_SIZE = 1024
    MAX_UNIVARIATE_STATES = 8

cdef double log_factorial[FACTORIAL_TABLE_SIZE]
for _count in range(FACTORIAL_TABLE_SIZE):
    log_factorial[_count] = lgamma(_count + 1)


cdef inline void transpose_to_tile(
    const double* rows, Py_ssize_t count, Py_ssize_t width, Py_ssize_t size, double* tile
) noexcept nogil:
    """Transpose the first `size` of (count, width) rows into a zero-padded tile. It may overrun by LANES lines."""
    cdef Py_ssize_t group, v, i, t
    cdef vec square[LANES]
    if count < size + LANES:  # full vectors would read past the end
        for i in range(width):
            for v in range(count // LANES, size // LANES):
                vstore(tile + i * size + v * LANES, vsplat(0))
            for t in range(min(count, size)):
                tile[i * size + t] = rows[t * width + i]
    elif width == 1:
        for v in range(size // LANES):
            vstore(tile + v * LANES, vload(rows + v * LANES))
    else:
        for group in range((width + LANES - 1) // LANES):
            for v in range(size // LANES):
                for i in range(LANES):
                    square[i] = vload(rows + (v * LANES + i) * width + group * LANES)
                vtranspose(square)
                for i in range(LANES):
                    vstore(tile + (group * LANES + i) * size + v * LANES, square[i])


cdef inline void transpose_from_tile(
    const double* tile, Py_ssize_t count, Py_ssize_t width, double* rows
) noexcept nogil:
    """Transpose a tile into rows. The last columns are written first, since they overrun into the next row."""
    cdef Py_ssize_t group, v, i, t
    cdef vec square[LANES]
    if count < TILE + LANES:
        for i in range(width):
            for t in range(min(count, <Py_ssize_t>TILE)):
                rows[t * width + i] = tile[i * TILE + t]
        return
    for group in range((width - 1) // LANES, -1, -1):
        for v in range(VECTORS):
            for i in range(LANES):
                square[i] = vload(tile + (group * LANES + i) * TILE + v * LANES)
            vtranspose(square)
            for i in range(LANES):
                vstore(rows + (v * LANES + i) * width + group * LANES, square[i])


cdef inline void subtract_squares(
    vec* total, const double* tile, Py_ssize_t d, const double* mean, const double* scale
) noexcept nogil:
    cdef Py_ssize_t i, v
    cdef vec z
    for i in range(d):
        for v in range(VECTORS):
            z = vmul(vsub(vload(tile + i * TILE + v * LANES), vsplat(mean[i])), vsplat(scale[i]))
            total[v] = vsub(total[v], vmul(z, z))


cdef inline void subtract_whitened_squares(
    vec* total, const double* tile, Py_ssize_t d, const double* mean, const double* lower, double* centred
) noexcept nogil:
    cdef Py_ssize_t i, j, v
    cdef vec z[VECTORS]
    for i in range(d):
        for v in range(VECTORS):
            vstore(centred + i * TILE + v * LANES, vsub(vload(tile + i * TILE + v * LANES), vsplat(mean[i])))
    for i in range(d):
        for v in range(VECTORS):
            z[v] = vmul(vload(centred + v * LANES), vsplat(lower[i * d]))
        for j in range(1, i + 1):
            for v in range(VECTORS):
                z[v] = vfma(vload(centred + j * TILE + v * LANES), vsplat(lower[i * d + j]), z[v])
        for v in range(VECTORS):
            total[v] = vsub(total[v], vmul(z[v], z[v]))


cdef inline void compute_univariate_densities(
    const double* x, Py_ssize_t n, int m, const double* means, const double* scales, const double* constants,
    double* out,
) noexcept nogil:
    """Compute the m vectors of LANES rows in memory order, which avoids the transposition. The rounding is the same."""
    cdef Py_ssize_t group, cell, v
    cdef double parameters[3][MAX_UNIVARIATE_STATES * LANES]
    cdef int32_t patterns[MAX_UNIVARIATE_STATES][2 * LANES]
    cdef double last_values[LANES]
    cdef double last_rows[MAX_UNIVARIATE_STATES * LANES]
    cdef const double* values
    cdef double* rows
    cdef vec z
    for cell in range(m * LANES):
        parameters[0][cell], parameters[1][cell] = means[cell % m], scales[cell % m]
        parameters[2][cell] = constants[cell % m]
        if LANES == 2:  # see vpermute_window
            patterns[cell // LANES][cell % LANES] = cell // m
        else:
            for v in range(2):
                patterns[cell // LANES][2 * (cell % LANES) + v] = 2 * (cell // m) + v
    for cell in range(LANES):
        last_values[cell] = x[n // LANES * LANES + cell] if cell < n % LANES else 0
    for group in range((n + LANES - 1) // LANES):
        values, rows = x + group * LANES, out + group * m * LANES
        if group == n // LANES:
            values, rows = last_values, last_rows
        for v in range(m):
            z = vsub(vpermute_window(values, patterns[v]), vload(&parameters[0][v * LANES]))
            z = vmul(z, vload(&parameters[1][v * LANES]))
            vstore(rows + v * LANES, vsub(vload(&parameters[2][v * LANES]), vmul(z, z)))
    memcpy(out + n // LANES * LANES * m, last_rows, n % LANES * m * sizeof(double))


def compute_gaussian_densities(x, means, whitening, constants):
    """Return (n, m) constants - |whitening (x - means)|^2. A `whitening` row is a diagonal or a flat lower triangle."""
    cdef Py_ssize_t n = len(x), m = len(constants), d = means.size // m, first = 0, state, v
    cdef Py_ssize_t width = d if whitening.size == m * d else d * d
    cdef const double* rows
    cdef const double* mean
    cdef const double* factors
    cdef const double* constant
    cdef double* out
    x, means = read_floats(x, n * d, &rows), read_floats(means, m * d, &mean)
    whitening, constants = read_floats(whitening, m * width, &factors), read_floats(constants, m, &constant)
    result = create_floats((n, m), &out)
    if d == 1 and m <= MAX_UNIVARIATE_STATES:
        with nogil:
            if m == 2:  # a constant keeps the parameters in registers
                compute_univariate_densities(rows, n, 2, mean, factors, constant, out)
            elif m == 3:
                compute_univariate_densities(rows, n, 3, mean, factors, constant, out)
            elif m == 4:
                compute_univariate_densities(rows, n, 4, mean, factors, constant, out)
            else:
                compute_univariate_densities(rows, n, m, mean, factors, constant, out)
        return result
    cdef double* tile = NULL
    reserve_capacity(&tile, (2 * d + m + LANES) * TILE, sizeof(double))
    cdef double* densities = tile + 2 * d * TILE
    cdef vec total[VECTORS]
    with nogil:
        while first < n:
            transpose_to_tile(rows + first * d, n - first, d, TILE, tile)
            for state in range(m):
                for v in range(VECTORS):
                    total[v] = vsplat(constant[state])
                if width == d:
                    subtract_squares(total, tile, d, mean + state * d, factors + state * d)
                else:
                    subtract_whitened_squares(
                        total, tile, d, mean + state * d, factors + state * width, tile + d * TILE
                    )
                for v in range(VECTORS):
                    vstore(densities + state * TILE + v * LANES, total[v])
            transpose_from_tile(densities, n - first, m, out + first * m)
            first += TILE
    release_array(tile)
    return result


def compute_linear_scores(x, slopes, constants, bint factorials):
    """Return (n, m) constants + x . slopes for counts x, with 0 * -inf = 0. `factorials` subtracts each log(x!)."""
    cdef Py_ssize_t n = len(x), m = len(constants), d = slopes.size // m, first = 0, state, i, t, v
    cdef const double* rows
    cdef const double* slope
    cdef const double* constant
    cdef double* out
    x, slopes = read_floats(x, n * d, &rows), read_floats(slopes, m * d, &slope)
    constants, result = read_floats(constants, m, &constant), create_floats((n, m), &out)
    cdef double* tile = NULL
    reserve_capacity(&tile, (d + m + LANES) * TILE, sizeof(double))
    cdef double* densities = tile + d * TILE
    cdef double common[TILE]
    cdef double count
    cdef vec total[VECTORS]
    cdef vec counts
    with nogil:
        while first < n:
            transpose_to_tile(rows + first * d, n - first, d, TILE, tile)
            for t in range(TILE):
                common[t] = 0
            for i in range(d if factorials else 0):
                for t in range(TILE):
                    count = tile[i * TILE + t]
                    common[t] -= log_factorial[<int>count] if 0 <= count < FACTORIAL_TABLE_SIZE else lgamma(count + 1)
            for state in range(m):
                for v in range(VECTORS):
                    total[v] = vadd(vload(common + v * LANES), vsplat(constant[state]))
                for i in range(d):
                    for v in range(VECTORS):
                        counts = vload(tile + i * TILE + v * LANES)
                        total[v] = vadd(
                            total[v], vselect_above(vmul(counts, vsplat(slope[state * d + i])), counts, vsplat(0))
                        )
                for v in range(VECTORS):
                    vstore(densities + state * TILE + v * LANES, total[v])
            transpose_from_tile(densities, n - first, m, out + first * m)
            first += TILE
    release_array(tile)
    return result


def compute_moments(x, posteriors, means, bint full):
    """Return the (m, d) weighted sums of 1, of x - means, and of its squares; with `full`, of its outer products."""
    cdef Py_ssize_t n = len(x), m = len(means), d = means.size // m, first = 0, state, i, j
    cdef Py_ssize_t padded = (d + LANES - 1) // LANES * LANES, sum_count = (1 + 2 * d) * LANES
    cdef const double* rows
    cdef const double* posterior
    cdef const double* mean
    cdef double* out[3]
    x, posteriors = read_floats(x, n * d, &rows), read_floats(posteriors, n * m, &posterior)
    means = read_floats(means, m * d, &mean)
    results = create_floats((m, d), out), create_floats((m, d), out + 1), create_floats((m, d) + (d,) * full, out + 2)
    # Each lane has its own sums until the end.
    cdef Py_ssize_t zero_count = m * sum_count + (padded * (m * padded + 2 * MOMENT_TILE) if full else 0)
    cdef double* tile = NULL
    reserve_capacity(&tile, (padded + m + LANES) * MOMENT_TILE + zero_count, sizeof(double))
    cdef double* weights = tile + padded * MOMENT_TILE
    cdef double* sums = weights + (m + LANES) * MOMENT_TILE
    cdef double* centred = sums + m * sum_count
    cdef double* weighted = centred + padded * MOMENT_TILE * full
    cdef double* products = weighted + padded * MOMENT_TILE * full
    with nogil:
        memset(sums, 0, zero_count * sizeof(double))
        while first < n:
            transpose_to_tile(rows + first * d, n - first, d, MOMENT_TILE, tile)
            transpose_to_tile(posterior + first * m, n - first, m, MOMENT_TILE, weights)
            for state in range(m):
                add_row_sum(weights + state * MOMENT_TILE, sums + state * sum_count)
                for i in range(d):
                    add_moments(
                        tile + i * MOMENT_TILE, weights + state * MOMENT_TILE, mean[state * d + i],
                        sums + state * sum_count + (1 + 2 * i) * LANES, centred + i * MOMENT_TILE if full else NULL,
                        weighted + i * MOMENT_TILE * full,
                    )
                if full:
                    add_products(weighted, centred, d, padded, products + state * padded * padded)
            first += MOMENT_TILE
        for state in range(m):
            for i in range(d):
                out[0][state * d + i] = sum_lanes(sums + state * sum_count)
                out[1][state * d + i] = sum_lanes(sums + state * sum_count + (1 + 2 * i) * LANES)
                if not full:
                    out[2][state * d + i] = sum_lanes(sums + state * sum_count + (2 + 2 * i) * LANES)
                for j in range(d if full else 0):
                    out[2][(state * d + i) * d + j] = products[(state * padded + max(i, j)) * padded + min(i, j)]
    release_array(tile)
    return results


cdef inline double sum_lanes(const double* lanes) noexcept nogil:
    cdef double total = lanes[0]
    cdef int lane
    for lane in range(1, LANES):
        total += lanes[lane]
    return total


cdef inline void add_row_sum(const double* line, double* sums) noexcept nogil:
    cdef vec even = vload(sums), odd = vsplat(0)
    cdef Py_ssize_t v
    for v in range(MOMENT_TILE // LANES // 2):
        even, odd = vadd(even, vload(line + 2 * v * LANES)), vadd(odd, vload(line + (2 * v + 1) * LANES))
    vstore(sums, vadd(even, odd))


cdef inline void add_moments(
    const double* line, const double* weights, double mean, double* sums, double* centred, double* weighted
) noexcept nogil:
    """Accumulate two vectors of `sums`. Unless `centred` is NULL, it and `weighted` receive the terms."""
    cdef vec first[2]
    cdef vec second[2]
    cdef vec z, y
    cdef Py_ssize_t v, half, at
    first[0], first[1], second[0], second[1] = vload(sums), vsplat(0), vload(sums + LANES), vsplat(0)
    for v in range(MOMENT_TILE // LANES // 2):
        for half in range(2):
            at = (2 * v + half) * LANES
            z = vsub(vload(line + at), vsplat(mean))
            y = vmul(z, vload(weights + at))
            first[half], second[half] = vadd(first[half], y), vfma(y, z, second[half])
            if centred != NULL:
                vstore(centred + at, z)
                vstore(weighted + at, y)
    vstore(sums, vadd(first[0], first[1]))
    vstore(sums + LANES, vadd(second[0], second[1]))


cdef inline void add_products(
    const double* left, const double* right, Py_ssize_t d, Py_ssize_t padded, double* products
) noexcept nogil:
    """Add the lower triangle of `left` times the transpose of `right` to `products`, in blocks of (2, LANES)."""
    cdef vec dots[2][LANES]
    cdef vec total
    cdef double* out
    cdef Py_ssize_t pair, group, v, i, j
    for pair in range((d + 1) // 2):
        for group in range(2 * pair // LANES + 1):
            for i in range(2):
                for j in range(LANES):
                    dots[i][j] = vsplat(0)
            for v in range(MOMENT_TILE // LANES):
                for i in range(2):
                    for j in range(LANES):
                        dots[i][j] = vfma(
                            vload(left + (2 * pair + i) * MOMENT_TILE + v * LANES),
                            vload(right + (group * LANES + j) * MOMENT_TILE + v * LANES),
                            dots[i][j],
                        )
            for i in range(2):
                vtranspose(dots[i])
                out = products + (2 * pair + i) * padded + group * LANES
                total = vload(out)
                for j in range(LANES):
                    total = vadd(total, dots[i][j])
                vstore(out, total)


def are_valid_values(values, double low, double high, bint are_integers):
    """Return whether all `values` are from `low` to `high`, and with `are_integers`, have no fraction."""
    cdef Py_ssize_t count = values.size, i
    cdef const double* cells
    cdef int64_t is_invalid = 0
    cdef double shift = 2.0 ** 52  # adding it rounds a smaller non-negative value to an integer
    values = read_floats(values, count, &cells)
    with nogil:
        for i in range(count):
            is_invalid |= (not cells[i] >= low) | (not cells[i] <= high)
        for i in range(count if are_integers else 0):
            is_invalid |= (cells[i] < shift) & (cells[i] + shift - shift != cells[i])
    return not is_invalid


def log_add(double[::1] total, const double[::1] component):
    """Set total = log(exp(total) + exp(component))."""
    cdef Py_ssize_t n = total.shape[0], n_full = n // LANES * LANES, v
    cdef vec remainder
    with nogil:
        for v in range(n // LANES):
            vstore(&total[v * LANES], vlog_add(vload(&total[v * LANES]), vload(&component[v * LANES])))
        if n_full < n:
            remainder = vlog_add(
                vload_partial(&total[n_full], n - n_full), vload_partial(&component[n_full], n - n_full)
            )
            vstore_partial(&total[n_full], remainder, n - n_full)


def compute_responsibilities(double[::1] component, const double[::1] total, const double[::1] weights):
    """Set component = weights * exp(component - total), or 0 where both are -inf."""
    cdef Py_ssize_t n = component.shape[0], n_full = n // LANES * LANES, n_left = n - n_full, v
    cdef vec posterior
    with nogil:
        for v in range(n // LANES):
            posterior = compute_ratio(vload(&component[v * LANES]), vload(&total[v * LANES]))
            vstore(&component[v * LANES], vmul(posterior, vload(&weights[v * LANES])))
        if n_left:
            posterior = compute_ratio(vload_partial(&component[n_full], n_left), vload_partial(&total[n_full], n_left))
            vstore_partial(&component[n_full], vmul(posterior, vload_partial(&weights[n_full], n_left)), n_left)


cdef inline vec compute_ratio(vec component, vec total) noexcept nogil:
    return vexp(vmax(vsub(component, total), vsplat(-INFINITY)))


cdef inline double* align_pointer(double* scratch) noexcept nogil:
    """Round `scratch` up to the next cache line."""
    return <double*>((<size_t>scratch + 63) // 64 * 64)
