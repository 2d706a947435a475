# The body of baseline.pyx, avx2.pyx and avx512.pyx; interface.pxd has the design.

from libc.math cimport INFINITY

from kbest._engine.kernels.segmental.interface cimport (
    BLOCK_LENGTH, SOURCES_PER_STEP, SegmentKernel, SegmentPass, get_run_start,
)
from kbest._engine.kernels.simd cimport LANES, vadd, vec, vequal, vload, vmax, vmin, vreduce_max, vsplat, vstore


cdef class VectorKernel(SegmentKernel):
    cdef void advance_block(self, SegmentPass* state, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
        cdef double* convolved = state.scratch                        # by position: the exits of earlier segments
        cdef double* recent = convolved + BLOCK_LENGTH * state.stride  # by start: the block's own open segments
        cdef double* sums = recent + BLOCK_LENGTH * state.stride       # of the block's emissions so far
        cdef double* maxima = state.block_maxima + first // BLOCK_LENGTH * state.n_states
        cdef Py_ssize_t i, j
        for j in range(state.n_states):
            convolve_lengths(state, j, first, convolved + j)
            sums[j] = 0
        for i in range(count):
            advance_position(state[0], first + i, i, convolved + i * state.stride, recent, sums)
        for j in range(state.n_states if count == BLOCK_LENGTH else 0):
            maxima[j] = shift_open_segments(state, j, first, recent + j, sums[j])


cdef inline Py_ssize_t count_open_segments(const SegmentPass* state, Py_ssize_t j, Py_ssize_t first) noexcept nogil:
    """Return the number of ages that a segment of state j can have at position `first` - 1."""
    return min(state.offsets[j + 1] - state.offsets[j], first)


cdef inline void convolve_lengths(const SegmentPass* state, Py_ssize_t j, Py_ssize_t first, double* out) noexcept nogil:
    """Write the best open segment of state j that ends at each position of the block, without the block's emissions."""
    cdef const double* lengths = state.lengths + get_run_start(state, j) + 1
    cdef const double* open_scores = state.open_scores + get_run_start(state, j)
    cdef vec best[BLOCK_LENGTH]
    cdef vec score
    cdef double values[BLOCK_LENGTH]
    cdef Py_ssize_t count = count_open_segments(state, j, first), group, youngest, age, v
    for v in range(BLOCK_LENGTH // LANES):
        best[v] = vsplat(-INFINITY)
    for group in range((count + BLOCK_LENGTH - 1) // BLOCK_LENGTH):
        youngest = group * BLOCK_LENGTH
        if youngest and is_dominated(state, get_run_start(state, j) + youngest, best):
            break
        for age in range(youngest, min(youngest + BLOCK_LENGTH, count)):
            score = vsplat(open_scores[age])
            for v in range(BLOCK_LENGTH // LANES):
                best[v] = vmax(best[v], vadd(score, vload(lengths + age + v * LANES)))
    for v in range(BLOCK_LENGTH // LANES):
        vstore(values + v * LANES, best[v])
    for v in range(BLOCK_LENGTH):
        out[v * state.stride] = values[v]


cdef inline bint is_dominated(const SegmentPass* state, Py_ssize_t index, const vec* best) noexcept nogil:
    """Return whether no open segment from `index` on can exceed `best` at any position of the block."""
    cdef vec lowest = best[0]
    cdef Py_ssize_t v
    for v in range(1, BLOCK_LENGTH // LANES):
        lowest = vmin(lowest, best[v])
    cdef vec bound = vsplat(vreduce_max(vload(state.open_bounds + index)) + state.length_bounds[index + 1])
    return vequal(vmax(bound, lowest), lowest) == (1 << LANES) - 1


cdef inline void advance_position(
    SegmentPass state, Py_ssize_t t, Py_ssize_t index, const double* convolved, double* recent, double* sums
) noexcept nogil:
    """Compute position t, which has `index` in its block, one vector of states at a time."""
    cdef Py_ssize_t stride = state.stride, n_vectors = (state.n_states + LANES - 1) // LANES, v, j, start
    cdef double* entries = state.entries + t * state.n_states
    cdef vec emissions, best, score
    for v in range(n_vectors):
        score = compute_entries(&state, v * LANES) if t else vload(state.start + v * LANES)
        vstore(entries + v * LANES, score)  # the next row overwrites the padding
        vstore(recent + index * stride + v * LANES, score)
    for v in range(n_vectors):
        j = v * LANES
        emissions = vload(state.emissions + index * stride + j)
        score = vadd(vload(sums + j), emissions)
        vstore(sums + j, score)
        best = vadd(vload(convolved + j), score)
        for start in range(index + 1):
            score = vadd(vload(recent + start * stride + j), emissions)
            vstore(recent + start * stride + j, score)
            best = vmax(best, vadd(score, vload(state.short_lengths + (index - start) * stride + j)))
        vstore(state.last_exits + j, best)
        vstore(state.exits + t * state.n_states + j, best)


cdef inline vec compute_entries(const SegmentPass* state, Py_ssize_t target) noexcept nogil:
    cdef const double* weights = state.transitions + target
    cdef vec best[SOURCES_PER_STEP]
    cdef Py_ssize_t step, i
    for i in range(SOURCES_PER_STEP):
        best[i] = vsplat(-INFINITY)
    for step in range((state.n_states + SOURCES_PER_STEP - 1) // SOURCES_PER_STEP):
        for i in range(SOURCES_PER_STEP):
            best[i] = vmax(best[i], vadd(vsplat(state.last_exits[step * SOURCES_PER_STEP + i]), vload(weights)))
            weights += state.stride
    return vmax(vmax(best[0], best[1]), vmax(best[2], best[3]))


cdef inline double shift_open_segments(
    const SegmentPass* state, Py_ssize_t j, Py_ssize_t first, const double* recent, double emission_sum
) noexcept nogil:
    """Age state j's open segments by one block, and add the block's own. Return their maximum score."""
    cdef double* open_scores = state.open_scores + get_run_start(state, j)
    cdef double* open_bounds = state.open_bounds + get_run_start(state, j)
    cdef Py_ssize_t oldest = count_open_segments(state, j, first + BLOCK_LENGTH) - 1, group, v, age
    cdef vec best = vsplat(-INFINITY), score
    cdef double largest = -INFINITY
    for group in range(oldest // BLOCK_LENGTH, 0, -1):
        age = group * BLOCK_LENGTH
        for v in range(BLOCK_LENGTH // LANES):
            score = vadd(vload(open_scores + age - BLOCK_LENGTH + v * LANES), vsplat(emission_sum))
            vstore(open_scores + age + v * LANES, score)
            best = vmax(best, score)
        vstore(open_bounds + age, best)
    for age in range(BLOCK_LENGTH):
        open_scores[age] = recent[(BLOCK_LENGTH - 1 - age) * state.stride]
        largest = max(largest, open_scores[age])
    return max(largest, vreduce_max(best))
