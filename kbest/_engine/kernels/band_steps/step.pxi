# The body of this package's modules, which differ only in their compiler flags.

from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kbest._engine.kernels.band_graph cimport BAND_BLOCK, BandStep, DiagonalGraph
from kbest._engine.kernels.simd cimport (
    LANES, vadd, vdiv, vec, vfma, vload, vmax, vmin, vmul, vreduce_max, vsplat, vstore, vsub,
)

cdef extern from * nogil:
    """
    #if KBEST_LANES == 2
    #define vload_pairs(row, offsets) vload((row) + (offsets)[0])
    #else
    #define TWO_PAIRS(row, offsets) _mm256_loadu2_m128d((row) + (offsets)[1], (row) + (offsets)[0])
    #if KBEST_LANES == 4
    #define vload_pairs TWO_PAIRS
    #else
    #define vload_pairs(row, offsets) \\
        _mm512_insertf64x4(_mm512_castpd256_pd512(TWO_PAIRS(row, offsets)), TWO_PAIRS(row, (offsets) + 2), 1)
    #endif
    #endif
    """
    vec vload_pairs(const double* row, const int32_t* offsets)  # lanes 2i and 2i + 1 are loaded from row + offsets[i]

SOFTPLUS_ERROR = 1.3e-5  # the maximum absolute error of `approximate_logaddexp`


cdef inline vec approximate_logaddexp(vec a, vec b) noexcept nogil:
    """log(1 + exp(gap)) is approximated by q(gap) ** -4, where q is a minimax polynomial for -64 <= gap <= 0."""
    cdef vec larger = vmax(a, b)
    cdef vec gap = vmax(vsub(vmin(a, b), larger), vsplat(-64))  # also replaces the NaN of -inf - -inf
    cdef vec q = vfma(gap, vsplat(-4.59182017e-05), vsplat(-0.000238349689))
    q = vfma(vfma(q, gap, vsplat(-0.00329348792)), gap, vsplat(0.0400842866))
    q = vfma(vfma(q, gap, vsplat(-0.197525365)), gap, vsplat(1.09596201))
    q = vmul(q, q)
    return vadd(larger, vdiv(vsplat(1), vmul(q, q)))


cdef inline vec advance_block(
    double* column, const double* weights, Py_ssize_t stride, const double* row, const int32_t* pair_offsets,
    bint is_weighted, bint is_sum,
) noexcept nogil:
    """Update the BAND_BLOCK states at `column`, `weights` and `pair_offsets`. Return their maxima by lane."""
    cdef vec maximum, stay, move, skip, total
    cdef Py_ssize_t vector, j
    for vector in range(BAND_BLOCK // LANES):
        j = BAND_BLOCK - (vector + 1) * LANES
        stay, move = vload(column + j), vload(column + j - 1)
        if is_weighted:
            stay, move = vadd(stay, vload(weights + j)), vadd(move, vload(weights + stride + j))
        skip = vadd(vload(column + j - 2), vload(weights + 2 * stride + j))
        if is_sum:
            total = approximate_logaddexp(approximate_logaddexp(stay, move), skip)
        else:
            total = vmax(vmax(stay, move), skip)
        total = vadd(total, vload_pairs(row, pair_offsets + j // 2))
        vstore(column + j, total)
        maximum = vmax(maximum, total) if vector else total
    return maximum


cdef inline double advance_column(
    DiagonalGraph graph, double* column, const double* row, Py_ssize_t low, Py_ssize_t high, bint is_sum
) noexcept nogil:
    """The order is descending, so that no source is overwritten before it is read."""
    cdef const double* weights = graph.weights
    cdef const int32_t* pair_offsets = graph.pair_offsets
    cdef Py_ssize_t stride = graph.stride, block = (high - 1) // BAND_BLOCK, first_block = low // BAND_BLOCK, stop, j
    cdef vec maximum = vsplat(-INFINITY)
    while block >= first_block:
        stop = max(graph.weighted_blocks[block], first_block - 1)
        while block > stop:
            j, block = block * BAND_BLOCK, block - 1
            maximum = vmax(
                maximum, advance_block(column + j, weights + j, stride, row, pair_offsets + (j >> 1), False, is_sum)
            )
        if block >= first_block:
            j, block = block * BAND_BLOCK, block - 1
            maximum = vmax(
                maximum, advance_block(column + j, weights + j, stride, row, pair_offsets + (j >> 1), True, is_sum)
            )
    return vreduce_max(maximum)


cdef class VectorBandStep(BandStep):
    cdef double advance_column(
        self, DiagonalGraph graph, double* column, const double* row, Py_ssize_t low, Py_ssize_t high, bint is_sum
    ) noexcept nogil:
        if is_sum:
            return advance_column(graph, column, row, low, high, True)
        return advance_column(graph, column, row, low, high, False)
