# The three semirings, on doubles and on vectors. A kernel takes a null pointer to one of these tag types, and is
# specialised for each.

from libc.math cimport INFINITY, exp, fabs, log1p

from kbest._engine.kernels.simd cimport (
    vadd, vdiv, vec, vfma, vmax, vmul, vreduce_max, vscale, vselect_above, vsplat, vsub, vsum,
)


cdef struct MaxPlus:
    char unused

cdef struct SumProduct:
    char unused

cdef struct LogSum:
    char unused

ctypedef fused SemiringType:
    MaxPlus
    SumProduct
    LogSum


cdef inline vec vexp(vec x) noexcept nogil:
    """exp(x) for x <= 700, to 1e-15 plus the rounding of x. It underflows like libm; -inf gives 0 and sets no flag."""
    cdef double MAGIC = 6755399441055744.0  # adding it rounds to an integer
    cdef vec finite = vmax(vsplat(-1400), x)
    cdef vec k = vsub(vfma(finite, vsplat(1.4426950408889634), vsplat(MAGIC)), vsplat(MAGIC))
    cdef vec r = vfma(k, vsplat(-0.6931471805599453), finite), square = vmul(r, r)
    # The Taylor series after Chebyshev economisation, evaluated as independent even and odd polynomials.
    cdef vec even = vfma(square, vsplat(2.7626368812298987e-07), vsplat(2.4801504318888373e-05))
    cdef vec odd = vfma(square, vsplat(2.7632653620967225e-06), vsplat(0.0001984119061989548))
    even, odd = vfma(even, square, vsplat(0.0013888888932511072)), vfma(odd, square, vsplat(0.008333333367329769))
    even, odd = vfma(even, square, vsplat(0.04166666666657308)), vfma(odd, square, vsplat(0.1666666666661561))
    even, odd = vfma(even, square, vsplat(0.5000000000000006)), vfma(odd, square, vsplat(1.0000000000000013))
    cdef vec series = vfma(odd, r, vfma(even, square, vsplat(1)))
    return vscale(vselect_above(series, x, vsplat(-INFINITY)), k)


cdef vec vlog_add(vec a, vec b) noexcept nogil:
    """log(exp a + exp b), with log(1 + x) as 2 atanh(x / (2 + x))."""
    cdef vec larger = vmax(a, b)
    cdef vec x = vexp(vmax(vsub(vsplat(0), vmax(vsub(a, b), vsub(b, a))), vsplat(-INFINITY)))
    cdef vec s = vdiv(x, vadd(x, vsplat(2))), square = vmul(s, s), series = vsplat(2.0 / 33)
    cdef int term
    for term in range(15, -1, -1):
        series = vfma(series, square, vsplat(2.0 / (2 * term + 1)))
    return vfma(series, s, larger)


cdef inline double get_zero(SemiringType* tag) noexcept nogil:
    return 0 if SemiringType is SumProduct else -INFINITY


cdef inline double multiply_scores(SemiringType* tag, double a, double b) noexcept nogil:
    return a * b if SemiringType is SumProduct else a + b


cdef inline double add_scores(SemiringType* tag, double a, double b) noexcept nogil:
    if SemiringType is SumProduct:
        return a + b
    cdef double larger = a if a > b else b
    if SemiringType is LogSum:
        return larger + log1p(exp(-fabs(a - b))) if larger > -INFINITY else larger
    return larger


cdef inline double invert_score(SemiringType* tag, double a) noexcept nogil:
    return 1 / a if SemiringType is SumProduct else -a


cdef inline double to_probability(SemiringType* tag, double a) noexcept nogil:
    return a if SemiringType is SumProduct else exp(a)


cdef inline vec vtimes(SemiringType* tag, vec a, vec b) noexcept nogil:
    return vmul(a, b) if SemiringType is SumProduct else vadd(a, b)


cdef inline vec vplus(SemiringType* tag, vec a, vec b) noexcept nogil:
    if SemiringType is SumProduct:
        return vadd(a, b)
    return vmax(a, b) if SemiringType is MaxPlus else vlog_add(a, b)


cdef inline vec vaccumulate(SemiringType* tag, vec total, vec a, vec b) noexcept nogil:
    return vfma(a, b, total) if SemiringType is SumProduct else vplus(tag, total, vadd(a, b))


cdef inline vec vto_probability(SemiringType* tag, vec a) noexcept nogil:
    return a if SemiringType is SumProduct else vexp(a)


cdef inline double vreduce(SemiringType* tag, vec v) noexcept nogil:
    if SemiringType is SumProduct:
        return vsum(v)
    cdef double largest = vreduce_max(v)
    if SemiringType is MaxPlus or largest == -INFINITY:
        return largest
    return largest + log1p(vsum(vexp(vsub(v, vsplat(largest)))) - 1)
