# The Viterbi recursion with back pointers, and their traceback.

from libc.math cimport INFINITY
from libc.stdint cimport UINT8_MAX, UINT32_MAX, int32_t, uint64_t
from libc.string cimport memcpy

from kbest._engine.kernels.chunks.interface cimport (
    MAX_CHUNK_STATES, TARGETS_PER_WORD, LaneRows, TracebackLanes, ViterbiLanes, count_pointer_words,
)
from kbest._engine.kernels.interface cimport LOG_PERIOD
from kbest._engine.kernels.simd cimport LANES, vadd, vec, vload, vmax, vmin, vselect_above, vsplat, vstore, vsub

cdef extern from * nogil:
    """
    /* A vector of 64-bit integers. ishift_right has a count for each lane. */
    #if KBEST_LANES == 8
    typedef __m512i ivec;
    #define iload _mm512_loadu_si512
    #define istore _mm512_storeu_si512
    #define ior _mm512_or_si512
    #define imask(v, bits) _mm512_and_si512(v, _mm512_set1_epi64(bits))
    #define ishift_left _mm512_slli_epi64
    #define ishift_right _mm512_srlv_epi64
    #elif KBEST_LANES == 4
    typedef __m256i ivec;
    #define iload(p) _mm256_loadu_si256((const ivec *)(p))
    #define istore(p, v) _mm256_storeu_si256((ivec *)(p), v)
    #define ior _mm256_or_si256
    #define imask(v, bits) _mm256_and_si256(v, _mm256_set1_epi64x(bits))
    #define ishift_left _mm256_slli_epi64
    #define ishift_right _mm256_srlv_epi64
    #else
    typedef struct { uint64_t low, high; } ivec;
    static CYTHON_INLINE ivec iload(const void *p) { ivec v; memcpy(&v, p, 16); return v; }
    static CYTHON_INLINE void istore(void *p, ivec v) { memcpy(p, &v, 16); }
    static CYTHON_INLINE ivec ior(ivec a, ivec b) { return (ivec){a.low | b.low, a.high | b.high}; }
    static CYTHON_INLINE ivec imask(ivec v, uint64_t bits) { return (ivec){v.low & bits, v.high & bits}; }
    static CYTHON_INLINE ivec ishift_left(ivec v, int n) { return (ivec){v.low << n, v.high << n}; }
    static CYTHON_INLINE ivec ishift_right(ivec v, ivec n) { return (ivec){v.low >> n.low, v.high >> n.high}; }
    #endif
    """
    ctypedef struct ivec:
        pass

    ivec iload(const void* source)
    void istore(void* target, ivec v)
    ivec ior(ivec a, ivec b)
    ivec imask(ivec v, uint64_t bits)
    ivec ishift_left(ivec v, int count)
    ivec ishift_right(ivec v, ivec counts)


cdef inline vec maximize_target(
    int m, const vec* scores, const vec* weights, double unit, vec* word, double* gap
) noexcept nogil:
    """Return the best score into one target, and add `unit` times its lowest best source to `word`."""
    cdef vec best = vadd(scores[0], weights[0]), second_best = vsplat(-INFINITY), pointer = vsplat(0), score, source
    cdef int i
    for i in range(1, m):
        score = vadd(scores[i], weights[i])
        source = vselect_above(vsplat(i * unit), score, best)
        pointer = vmax(pointer, source) if i > 1 else source
        second_best = vmax(second_best, vmin(score, best))
        best = vmax(best, score)
    word[0] = vadd(word[0], pointer)
    if gap != NULL:
        vstore(gap, vsub(best, second_best))
    return best


cdef inline void advance_period(
    int m, bint by_symbol, bint by_pair, bint has_gaps, ViterbiLanes* lanes, const LaneRows* lane_rows,
    double* pointers, double* gaps,
) noexcept nogil:
    cdef LaneRows source = lane_rows[0]  # a local copy, which the stores cannot alias
    cdef const int32_t* pair_offsets = lanes.pair_offsets
    cdef const double* rows[LANES]
    cdef vec weights[MAX_CHUNK_STATES * MAX_CHUNK_STATES]
    cdef vec scores[MAX_CHUNK_STATES]
    cdef vec totals[MAX_CHUNK_STATES]
    cdef vec emissions[MAX_CHUNK_STATES]
    cdef vec word, largest
    cdef Py_ssize_t t
    cdef int i, j, lane
    for j in range(m):
        scores[j] = vload(lanes.column + j * LANES)
        for i in range(m):
            weights[j * m + i] = vsplat(lanes.weights[j * m + i])
    for t in range(LOG_PERIOD):
        locate_rows(&source, by_symbol, t, rows)
        if by_pair:
            for lane in range(LANES):
                rows[lane] += pair_offsets[source.symbols[lane][t - 1]]
            load_columns(rows, m * m + m, weights)
        for j in range(m):
            if not j % TARGETS_PER_WORD:
                word = vsplat(2.0 ** 52)  # the low bytes of the sum are then those of an integer
            totals[j] = maximize_target(
                m, scores, &weights[j * m], 8 << 8 * (j % TARGETS_PER_WORD), &word,
                gaps + (t * m + j) * LANES if has_gaps else NULL,
            )
            if j == m - 1 or j % TARGETS_PER_WORD == TARGETS_PER_WORD - 1:
                vstore(pointers + (t * count_pointer_words(m) + j // TARGETS_PER_WORD) * LANES, word)
        if not by_pair:
            load_columns(rows, m, emissions)
        for j in range(m):
            scores[j] = vadd(totals[j], weights[m * m + j] if by_pair else emissions[j])
    largest = scores[0]
    for j in range(1, m):
        largest = vmax(largest, scores[j])
    vstore(lanes.maxima, largest)
    for j in range(m):
        vstore(lanes.column + j * LANES, vsub(scores[j], largest))


cdef inline void dispatch_gaps(
    int m, bint by_symbol, bint by_pair, ViterbiLanes* lanes, const LaneRows* rows, double* pointers, double* gaps
) noexcept nogil:
    if gaps == NULL:
        advance_period(m, by_symbol, by_pair, False, lanes, rows, pointers, NULL)
    else:
        advance_period(m, by_symbol, by_pair, True, lanes, rows, pointers, gaps)


cdef inline void dispatch_rows(
    int m, ViterbiLanes* lanes, const LaneRows* rows, double* pointers, double* gaps
) noexcept nogil:
    if m > 3:  # the arithmetic dominates, so the branch on the row type may stay in the loop
        dispatch_gaps(m, rows.symbol_rows != NULL, False, lanes, rows, pointers, gaps)
    elif rows.symbol_rows == NULL:
        dispatch_gaps(m, False, False, lanes, rows, pointers, gaps)
    elif lanes.pair_offsets != NULL:
        dispatch_gaps(m, True, True, lanes, rows, pointers, gaps)
    else:
        dispatch_gaps(m, True, False, lanes, rows, pointers, gaps)


cdef inline void trace_period(
    Py_ssize_t n_words, Py_ssize_t m, TracebackLanes* lanes, const double* pointers, const double* gaps
) noexcept nogil:
    """A back pointer is stored as the bit offset of its source's own pointer, so a step is one shift and one mask."""
    cdef uint64_t values[LANES]
    cdef Py_ssize_t group, t
    cdef int lane, i
    for lane in range(LANES):
        values[lane] = 8 * lanes.states[lane]
    cdef ivec offsets = iload(values), word, states = offsets
    for group in range(LOG_PERIOD // 8 - 1, -1, -1):
        for i in range(7, -1, -1):
            states = ior(ishift_left(states, 8), offsets)
            t = 8 * group + i
            word = iload(pointers + t * n_words * LANES)
            if n_words > 1:
                word = ior(imask(word, UINT32_MAX), ishift_left(iload(pointers + (2 * t + 1) * LANES), 32))
            offsets = imask(ishift_right(word, offsets), UINT8_MAX)
        istore(values, states)
        for lane in range(LANES):
            values[lane] >>= 3
            memcpy(lanes.outputs[lane] + 8 * group, &values[lane], 8)
    istore(values, offsets)
    for lane in range(LANES):
        lanes.states[lane] = values[lane] // 8
    cdef double min_costs[LANES]
    if gaps != NULL:
        vstore(min_costs, vload(lanes.min_costs))
        for t in range(LOG_PERIOD):
            for lane in range(LANES):
                min_costs[lane] = min(min_costs[lane], gaps[(t * m + lanes.outputs[lane][t]) * LANES + lane])
        vstore(lanes.min_costs, vload(min_costs))
