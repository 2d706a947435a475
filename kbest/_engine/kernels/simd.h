/* A vector of LANES doubles, for the instruction set that this module is compiled with.
 *
 * vpermute_window(p, pattern): lane i is p[pattern[2i] / 2]. It may read all of p[0 .. LANES). The pattern indexes
 *                              32-bit halves, as the x86 permutes require.
 * vselect_above(v, x, limit):  v where x > limit, else 0.
 * vload_partial(p, n):         the first n < LANES items, then zeros. Like vstore_partial, it accesses no others.
 * vbroadcast_lane(v, i):       lane i in every lane.
 * vslide(a, b, k):             LANES lanes of a followed by b, from lane k. k is a constant, and 0 < k < LANES.
 * vtranspose(v):               transposes LANES vectors in place.
 * vequal(a, b):                a bit mask of the lanes that are equal.
 * vscale(v, k):                v * 2^k, for integer k >= -2040. It underflows as a product does.
 */
#ifndef KBEST_SIMD_H
#define KBEST_SIMD_H
#include <stdint.h>
#include <string.h>

/* The kernels are specialised by inlining, so it must not be left to the compiler's size limits. */
#undef CYTHON_INLINE
#ifdef _MSC_VER
#define CYTHON_INLINE __forceinline
#define FENCE() _ReadWriteBarrier()
#define prefetch(p) ((void)(p))
#include <intrin.h>
#else
#define CYTHON_INLINE inline __attribute__((always_inline))
#define FENCE() __asm__ volatile("" ::: "memory")
#define prefetch __builtin_prefetch
#endif

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#if KBEST_LANES == 8
typedef __m512d vec;
#define OP(name) _mm512_##name##_pd
#define vfma _mm512_fmadd_pd
#define vsum _mm512_reduce_add_pd
#define vreduce_max _mm512_reduce_max_pd
#define EACH(f, a, b) OP(setr)(f(a, b, 0), f(a, b, 1), f(a, b, 2), f(a, b, 3), \
                               f(a, b, 4), f(a, b, 5), f(a, b, 6), f(a, b, 7))
#define vpermute_window(p, pattern) \
    _mm512_castps_pd(_mm512_permutexvar_ps(_mm512_loadu_si512(pattern), _mm512_loadu_ps(p)))
#define vselect_above(v, x, limit) _mm512_maskz_mov_pd(_mm512_cmp_pd_mask(x, limit, _CMP_GT_OQ), v)
#define vequal(a, b) _mm512_cmp_pd_mask(a, b, _CMP_EQ_OQ)
#define vload_partial(p, n) _mm512_maskz_loadu_pd((__mmask8)((1u << (n)) - 1), p)
#define vstore_partial(p, v, n) _mm512_mask_storeu_pd(p, (__mmask8)((1u << (n)) - 1), v)
#define EVEN_PAIRS(a, b) _mm512_shuffle_f64x2(a, b, 0x88)
#define ODD_PAIRS(a, b) _mm512_shuffle_f64x2(a, b, 0xdd)
#define vbroadcast_lane(v, i) _mm512_permutexvar_pd(_mm512_set1_epi64(i), v)
#define vslide(a, b, k) \
    _mm512_permutex2var_pd(a, _mm512_add_epi64(_mm512_set1_epi64(k), _mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7)), b)
#define vscale _mm512_scalef_pd
#elif KBEST_LANES == 4
typedef __m256d vec;
#define OP(name) _mm256_##name##_pd
#define vfma _mm256_fmadd_pd
#define HALVES(op, v) op(_mm256_castpd256_pd128(v), _mm256_extractf128_pd(v, 1))
#define EACH(f, a, b) OP(setr)(f(a, b, 0), f(a, b, 1), f(a, b, 2), f(a, b, 3))
#define vpermute_window(p, pattern) _mm256_castps_pd(_mm256_permutevar8x32_ps( \
    _mm256_loadu_ps((const float *)(p)), _mm256_loadu_si256((const __m256i *)(pattern))))
#define vselect_above(v, x, limit) OP(and)(v, OP(cmp)(x, limit, _CMP_GT_OQ))
#define vequal(a, b) OP(movemask)(OP(cmp)(a, b, _CMP_EQ_OQ))
#define vbroadcast_lane(v, i) _mm256_castps_pd(_mm256_permutevar8x32_ps( \
    _mm256_castpd_ps(v), _mm256_set1_epi64x((int64_t)(2 * (i) + 1) << 32 | 2 * (i))))
#define MIDDLE(a, b) _mm256_permute2f128_pd(a, b, 0x21)
#define vslide(a, b, k) \
    ((k) == 2 ? MIDDLE(a, b) : (k) == 1 ? OP(shuffle)(a, MIDDLE(a, b), 5) : OP(shuffle)(MIDDLE(a, b), b, 5))
#define FIRST(n) _mm256_cmpgt_epi64(_mm256_set1_epi64x(n), _mm256_setr_epi64x(0, 1, 2, 3))
#define vload_partial(p, n) _mm256_maskload_pd(p, FIRST(n))
#define vstore_partial(p, v, n) _mm256_maskstore_pd(p, FIRST(n), v)
#define EVEN_PAIRS(a, b) _mm256_permute2f128_pd(a, b, 0x20)
#define ODD_PAIRS(a, b) _mm256_permute2f128_pd(a, b, 0x31)
#define POWER(k) _mm256_castsi256_pd(_mm256_slli_epi64(_mm256_castpd_si256(k), 52))
#else
typedef __m128d vec;
#define OP(name) _mm_##name##_pd
#define vfma(a, b, c) vadd(vmul(a, b), c)
#define HALVES(op, v) (v)
#define EACH(f, a, b) OP(setr)(f(a, b, 0), f(a, b, 1))
#define vselect_above(v, x, limit) OP(and)(v, OP(cmpgt)(x, limit))
#define vequal(a, b) OP(movemask)(OP(cmpeq)(a, b))
#define vslide(a, b, k) OP(shuffle)(a, b, 1)
#define vload_partial(p, n) _mm_load_sd(p)
#define vstore_partial(p, v, n) _mm_store_sd(p, v)
#define POWER(k) _mm_castsi128_pd(_mm_slli_epi64(_mm_castpd_si128(k), 52))
#endif
#ifdef HALVES
#define FOLD(name, op) static CYTHON_INLINE double name(vec v) { \
    __m128d pair = HALVES(op, v); return _mm_cvtsd_f64(op(pair, _mm_unpackhi_pd(pair, pair))); }
FOLD(vsum, _mm_add_pd)
FOLD(vreduce_max, _mm_max_pd)
#endif
#define vload OP(loadu)
#define vstore OP(storeu)
#define vsplat OP(set1)
#define vadd OP(add)
#define vsub OP(sub)
#define vmul OP(mul)
#define vdiv OP(div)
#define vmax OP(max)
#define vmin OP(min)
#define vlow OP(unpacklo)
#define vhigh OP(unpackhi)

/* Between these two calls, denormal results are flushed to zero, and underflow and overflow are recorded. */
#define OUT_OF_RANGE (_MM_EXCEPT_UNDERFLOW | _MM_EXCEPT_OVERFLOW)
static CYTHON_INLINE unsigned begin_underflow_check(void) {
    unsigned saved = _mm_getcsr();
    _mm_setcsr((saved | _MM_FLUSH_ZERO_ON) & ~OUT_OF_RANGE);
    FENCE();
    return saved;
}
static CYTHON_INLINE int end_underflow_check(unsigned saved) {
    FENCE();
    unsigned status = _mm_getcsr();
    _mm_setcsr(saved);
    return (status & OUT_OF_RANGE) != 0;
}

#elif defined(__aarch64__) || defined(_M_ARM64)
#include <arm_neon.h>
#include <fenv.h>
typedef float64x2_t vec;
#define vload vld1q_f64
#define vstore vst1q_f64
#define vsplat vdupq_n_f64
#define vadd vaddq_f64
#define vsub vsubq_f64
#define vmul vmulq_f64
#define vdiv vdivq_f64
#define vmax(a, b) vbslq_f64(vcgtq_f64(a, b), a, b) /* as on x86, b where either is NaN */
#define vmin vminq_f64
#define vload_partial(p, n) vcombine_f64(vld1_f64(p), vdup_n_f64(0))
#define vstore_partial(p, v, n) vst1q_lane_f64(p, v, 0)
#define vslide(a, b, k) vextq_f64(a, b, 1)
#define vlow vzip1q_f64
#define vhigh vzip2q_f64
#define vequal(a, b) ((vgetq_lane_u64(vceqq_f64(a, b), 0) & 1) | (vgetq_lane_u64(vceqq_f64(a, b), 1) & 2))
#define vfma(a, b, c) vfmaq_f64(c, a, b)
#define vsum vaddvq_f64
#define vreduce_max vmaxvq_f64
#define EACH(f, a, b) vcombine_f64(vdup_n_f64(f(a, b, 0)), vdup_n_f64(f(a, b, 1)))
#define vselect_above(v, x, limit) vbslq_f64(vcgtq_f64(x, limit), v, vsplat(0))
#define POWER(k) vreinterpretq_f64_u64(vshlq_n_u64(vreinterpretq_u64_f64(k), 52))
#define OUT_OF_RANGE (FE_UNDERFLOW | FE_OVERFLOW)
static CYTHON_INLINE unsigned begin_underflow_check(void) { feclearexcept(OUT_OF_RANGE); FENCE(); return 0; }
static CYTHON_INLINE int end_underflow_check(unsigned saved) { FENCE(); return fetestexcept(OUT_OF_RANGE) != 0; }

#else
#error "kbest needs x86-64 or 64-bit Arm"
#endif

#define GATHERED(values, pairs, lane) (values)[(int32_t)((pairs)[(lane) / 2] >> (lane) % 2 * 32)]
#define ACROSS(rows, index, lane) (rows)[lane][index]
static CYTHON_INLINE vec vgather(const double *values, const int32_t *indices) {
    uint64_t pairs[KBEST_LANES / 2]; /* loads are the bottleneck, so each reads two indices */
    for (int i = 0; i < KBEST_LANES / 2; i++) memcpy(pairs + i, indices + 2 * i, 8);
    return EACH(GATHERED, values, pairs);
}
static CYTHON_INLINE vec vgather_rows(const double **rows, Py_ssize_t index) { return EACH(ACROSS, rows, index); }
static CYTHON_INLINE void vtranspose(vec *v) {
    for (int i = 0; i < KBEST_LANES; i += 2) {
        vec low = vlow(v[i], v[i + 1]);
        v[i + 1] = vhigh(v[i], v[i + 1]), v[i] = low;
    }
#ifdef EVEN_PAIRS
    for (int gap = 2; gap < KBEST_LANES; gap *= 2)
        for (int i = 0; i < KBEST_LANES; i++)
            if (!(i & gap)) {
                vec even = EVEN_PAIRS(v[i], v[i + gap]);
                v[i + gap] = ODD_PAIRS(v[i], v[i + gap]), v[i] = even;
            }
#endif
}
#ifndef vscale
static CYTHON_INLINE vec vscale(vec v, vec k) { /* adding `magic` leaves a double's exponent in the low bits */
    vec magic = vsplat(6755399441055744.0 + 1023), half = vfma(k, vsplat(0.5), magic);
    return vmul(vmul(v, POWER(half)), POWER(vadd(vsub(k, vsub(half, magic)), magic)));
}
#endif
#ifndef vbroadcast_lane
#define vbroadcast_lane(v, i) ((i) ? vhigh(v, v) : vlow(v, v))
#endif
#ifndef vpermute_window
#define vpermute_window vgather /* plans for two lanes hold no windows */
#endif

/* The index of the first item equal to `target`. `size` is a multiple of LANES, and at most 64. */
static CYTHON_INLINE int find_first_equal(const double *values, Py_ssize_t size, double target) {
    uint64_t matches = (uint64_t)1 << (size - 1);
    for (Py_ssize_t offset = 0; offset < size; offset += KBEST_LANES)
        matches |= (uint64_t)vequal(vload(values + offset), vsplat(target)) << offset;
#ifdef _MSC_VER
    unsigned long index;
    _BitScanForward64(&index, matches);
    return (int)index;
#else
    return __builtin_ctzll(matches);
#endif
}
#endif
