# Moves rows into and out of lanes, two scores at a time, so that no access extends past a row.

from kbest._engine.kernels.chunks.interface cimport LaneRows
from kbest._engine.kernels.simd cimport LANES, vec, vgather_rows, vstore

cdef extern from * nogil:
    """
    #include "simd.h"
    /* Only some CPUs can fuse a multiply-add, and it rounds differently. */
    #undef vfma
    #define vfma(a, b, c) vadd(vmul(a, b), c)

    /* LOAD_PAIRS and STORE_PAIRS access two doubles from index i in every second row of r. */
    #define LOAD_TWO(r, i) _mm256_loadu2_m128d((r)[2] + (i), (r)[0] + (i))
    #define STORE_TWO(r, i, v) _mm256_storeu2_m128d((r)[2] + (i), (r)[0] + (i), v)
    #if KBEST_LANES == 8
    #define LOAD_PAIRS(r, i) _mm512_insertf64x4(_mm512_castpd256_pd512(LOAD_TWO(r, i)), LOAD_TWO((r) + 4, i), 1)
    #define STORE_PAIRS(r, i, v) \
        (STORE_TWO(r, i, _mm512_castpd512_pd256(v)), STORE_TWO((r) + 4, i, _mm512_extractf64x4_pd(v, 1)))
    #elif KBEST_LANES == 4
    #define LOAD_PAIRS LOAD_TWO
    #define STORE_PAIRS STORE_TWO
    #else
    #define LOAD_PAIRS(r, i) vload((r)[0] + (i))
    #define STORE_PAIRS(r, i, v) vstore((r)[0] + (i), v)
    #endif
    static CYTHON_INLINE void load_two_columns(const double **rows, Py_ssize_t index, vec *out) {
        vec even = LOAD_PAIRS(rows, index), odd = LOAD_PAIRS(rows + 1, index);
        out[0] = vlow(even, odd), out[1] = vhigh(even, odd);
    }
    static CYTHON_INLINE void store_two_columns(double **rows, Py_ssize_t index, const vec *columns) {
        vec even = vlow(columns[0], columns[1]), odd = vhigh(columns[0], columns[1]);
        STORE_PAIRS(rows, index, even);
        STORE_PAIRS(rows + 1, index, odd);
    }
    /* The polynomial of vexp. */
    static const double EXP_SERIES[] = {
        1, 1.0000000000000013, 0.5000000000000006, 0.1666666666661561, 0.04166666666657308, 0.008333333367329769,
        0.0013888888932511072, 0.0001984119061989548, 2.4801504318888373e-05, 2.7632653620967225e-06,
        2.7626368812298987e-07,
    };
    #define EXP_DEGREE 10
    #ifndef POWER
    #define POWER(k) _mm512_castsi512_pd(_mm512_slli_epi64(_mm512_castpd_si512(k), 52))
    #endif
    #ifdef OP
    #define vand OP(and)
    #else
    #define vand(a, b) vreinterpretq_f64_u64(vandq_u64(vreinterpretq_u64_f64(a), vreinterpretq_u64_f64(b)))
    #endif
    """
    void load_two_columns(const double** rows, Py_ssize_t index, vec* out)
    void store_two_columns(double** rows, Py_ssize_t index, const vec* columns)
    enum: EXP_DEGREE
    const double* EXP_SERIES
    vec vand(vec a, vec b)
    vec vshift_to_exponent "POWER"(vec v)  # the doubles whose exponent fields are the low bits of `v`


cdef inline void locate_rows(const LaneRows* source, bint by_symbol, Py_ssize_t t, const double** rows) noexcept nogil:
    cdef int lane
    for lane in range(LANES):
        if by_symbol:
            rows[lane] = source.symbol_rows[source.symbols[lane][t]]
        else:
            rows[lane] = source.rows[lane] + t * source.steps[lane]


cdef inline void load_columns(const double** rows, int width, vec* columns) noexcept nogil:
    cdef int pair
    for pair in range(width // 2):
        load_two_columns(rows, 2 * pair, columns + 2 * pair)
    if width % 2:
        columns[width - 1] = vgather_rows(rows, width - 1)


cdef inline void store_columns(double** rows, Py_ssize_t offset, int width, const vec* columns) noexcept nogil:
    cdef double last[LANES]
    cdef int pair, lane
    for pair in range(width // 2):
        store_two_columns(rows, offset + 2 * pair, columns + 2 * pair)
    if width % 2:
        vstore(last, columns[width - 1])
        for lane in range(LANES):
            rows[lane][offset + width - 1] = last[lane]
