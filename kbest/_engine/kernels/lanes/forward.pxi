# The step and the forward pass for short inputs of a dense model, one input per SIMD lane; see sparse.pxi for sparse
# models. A single such input is latency-bound and leaves lanes empty, so batching gives a 1.4-2x speedup with four
# lanes. Arrays are (positions, m, LANES). A batch that underflows falls back to the single-input kernels. In MaxPlus,
# rounding and tie-breaking match those kernels.

from libc.math cimport INFINITY, M_LN2
from libc.stdint cimport int64_t

from kbest._engine.kernels.interface cimport LaneBatch
from kbest._engine.kernels.plan cimport PANEL
from kbest._engine.kernels.simd cimport LANES, prefetch, vec, vload, vsplat, vstore
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.rows cimport RowView, get_row

cdef enum:
    ROW_BLOCK_SIZE = 32  # positions whose rows are looked up together


cdef struct LaneStep:
    const double* previous       # the previous column, or NULL
    const double* entry_weights  # (m,) the weights of the paths that begin here, or NULL
    double entry_scales[LANES]   # their factor in each lane
    const double* emissions
    double* out
    const double* forward        # in the backward pass: this position's forward column, and the output
    double* posteriors


cdef inline void look_up_rows(
    LaneBatch* batch, const RowView* inputs, Py_ssize_t start, const double* past_end, const double** rows
) noexcept nogil:
    """Look up each input's rows for ROW_BLOCK_SIZE positions from `start`."""
    cdef Py_ssize_t lane, t, count
    cdef RowView view
    for lane in range(LANES):
        count, view = max(min(batch.lengths[lane] - start, ROW_BLOCK_SIZE), 0), inputs[lane]
        for t in range(count):
            rows[t * LANES + lane] = get_row(&view, start + t)
        for t in range(count, min(batch.lengths[0] - start, ROW_BLOCK_SIZE)):
            rows[t * LANES + lane] = past_end


cdef inline vec exponentiate_lanes(const double** rows, Py_ssize_t count, double* values) noexcept nogil:
    """Subtract each lane's maximum from `values`, exponentiate, and return the maxima. `rows` is for prefetching."""
    cdef vec shift = find_lane_maxima(values, count)
    cdef Py_ssize_t j
    for j in range(count):
        prefetch(rows[j % LANES] + 2 * count + j)  # a Chain's rows are uncached, in up to eight streams
        vstore(values + j * LANES, vexp(vsub(vload(values + j * LANES), shift)))
    return shift


cdef vec load_lane_weights(
    SemiringType* tag, PackedWeights packed, LaneBatch* batch, Py_ssize_t t, const double* impossible, double* out
) noexcept nogil:
    """Write each input's weights from position t - 1 to t, and return the log shifts subtracted from them."""
    cdef const double* rows[LANES]
    cdef int lane
    for lane in range(LANES):
        rows[lane] = impossible
        if t < batch.lengths[lane]:
            rows[lane] = batch.steps[lane].weights + (t - 1) * batch.steps[lane].stride
    transpose_to_lanes(rows, packed.n_edges, out)
    return exponentiate_lanes(rows, packed.n_edges, out) if SemiringType is SumProduct else vsplat(0)


cdef inline void add_source(SemiringType* tag, int count, vec* totals, vec score, const double* weights) noexcept nogil:
    cdef int j
    for j in range(count):
        totals[j] = vaccumulate(tag, totals[j], score, vsplat(weights[j]))


cdef inline void init_targets(
    SemiringType* tag, int count, vec* totals, Py_ssize_t first, const LaneStep* step
) noexcept nogil:
    cdef int j
    for j in range(count):
        totals[j] = vsplat(get_zero(tag))
    if step.entry_weights != NULL:
        add_source(tag, count, totals, vload(step.entry_scales), step.entry_weights + first)


cdef inline void store_lane_targets(
    SemiringType* tag, bint backward, int count, const vec* totals, Py_ssize_t first, LaneStep step
) noexcept nogil:
    cdef Py_ssize_t offset
    cdef int j
    for j in range(count):
        offset = (first + j) * LANES
        vstore(step.out + offset, vtimes(tag, totals[j], vload(step.emissions + offset)))
        if backward:
            vstore(step.posteriors + offset, vmul(totals[j], vload(step.forward + offset)))


cdef inline void compute_lane_targets(
    SemiringType* tag, bint backward, int count, Py_ssize_t m, PackedWeights packed, Py_ssize_t first,
    const LaneStep* step,
) noexcept nogil:
    """Compute `count` targets of one panel from `first`, in two halves: compilers unroll at most 16 iterations."""
    cdef Py_ssize_t begin = first & -(PANEL * LANES), i
    cdef Py_ssize_t width = min(PANEL * LANES, packed.stride - begin)
    cdef const double* weights = packed.weights + begin * m + first - begin
    cdef const double* previous = step.previous
    cdef int half = count // 2
    cdef vec low[10]
    cdef vec high[10]
    init_targets(tag, half, low, first, step)
    init_targets(tag, count - half, high, first + half, step)
    cdef Py_ssize_t done = 0 if previous != NULL else m
    if count == 1 and m >= 16 and not done:  # a single target, so interleave its sources over four accumulators
        high[1] = high[2] = high[3] = vsplat(get_zero(tag))
        while m - done >= 4:
            for i in range(4):
                add_source(tag, 1, &high[i], vload(previous + (done + i) * LANES), weights + i * width)
            done, weights = done + 4, weights + 4 * width
        high[0] = vplus(tag, vplus(tag, high[0], high[1]), vplus(tag, high[2], high[3]))
    for i in range(done, m):
        add_source(tag, half, low, vload(previous + i * LANES), weights)
        add_source(tag, count - half, high, vload(previous + i * LANES), weights + half)
        weights += width
    store_lane_targets(tag, backward, half, low, first, step[0])
    store_lane_targets(tag, backward, count - half, high, first + half, step[0])


cdef inline void dispatch_lane_targets(
    SemiringType* tag, bint backward, int min_count, Py_ssize_t count, PackedWeights packed, Py_ssize_t first,
    const LaneStep* step,
) noexcept nogil:
    """Specialise for each `count`, so that the accumulators stay in registers."""
    if count == min_count:
        compute_lane_targets(tag, backward, min_count, packed.n_states, packed, first, step)
    elif count == min_count + 1:
        compute_lane_targets(tag, backward, min_count + 1, packed.n_states, packed, first, step)
    elif count == min_count + 2:
        compute_lane_targets(tag, backward, min_count + 2, packed.n_states, packed, first, step)
    else:
        compute_lane_targets(tag, backward, min_count + 3, packed.n_states, packed, first, step)


cdef inline void advance_lanes(
    SemiringType* tag, bint backward, PackedWeights packed, const LaneStep* step
) noexcept nogil:
    """Fewer than eight targets would be latency-bound, so a panel's remainder is merged with the preceding targets."""
    cdef Py_ssize_t first = 0, count
    while first < packed.n_states:
        count = min(packed.n_states, (first | (PANEL * LANES - 1)) + 1) - first
        if count > (20 if LANES == 8 else 12):  # the number of available registers
            count = 16 if count >= 24 else 8
        if count <= 4:
            dispatch_lane_targets(tag, backward, 1, count, packed, first, step)
        elif count <= 8 or LANES == 2:
            dispatch_lane_targets(tag, backward, 5, count, packed, first, step)
        elif count <= 12 or LANES == 4:
            dispatch_lane_targets(tag, backward, 9, count, packed, first, step)
        elif count <= 16:
            dispatch_lane_targets(tag, backward, 13, count, packed, first, step)
        else:
            dispatch_lane_targets(tag, backward, 17, count, packed, first, step)
        first += count


cdef void advance_varying_lanes(
    SemiringType* tag, const double* weights, bint backward, Py_ssize_t m, const LaneStep* step
) noexcept nogil:
    """Compute a step with per-lane `weights`, (target, source, LANES). Transposing the weights dominates the cost."""
    cdef Py_ssize_t by_target = LANES if backward else m * LANES, by_source = m * LANES if backward else LANES, i, j
    cdef vec total, weight
    for j in range(m):
        init_targets(tag, 1, &total, j, step)
        for i in range(0 if step.previous == NULL else m):
            weight = vload(weights + j * by_target + i * by_source)
            total = vaccumulate(tag, total, vload(step.previous + i * LANES), weight)
        store_lane_targets(tag, backward, 1, &total, j, step[0])


cdef inline vec rescale_lanes(
    LaneBatch* batch, Py_ssize_t t, Py_ssize_t m, const double* previous, double* emissions
) noexcept nogil:
    """Rescale each lane through its emissions, so that the backward pass matches. Return the log shifts."""
    cdef double factors[LANES]
    cdef double logs[LANES]
    cdef vec largest = vsplat(0)
    cdef Py_ssize_t j
    cdef int64_t bits
    for j in range(m):
        largest = vmax(largest, vload(previous + j * LANES))
    vstore(factors, largest)
    for j in range(LANES):
        bits = get_rescale_bits(factors[j]) if t < batch.lengths[j] else 0
        factors[j], logs[j] = compute_power_of_two(bits), -bits * M_LN2
    for j in range(m):
        vstore(emissions + j * LANES, vmul(vload(emissions + j * LANES), vload(factors)))
    return vload(logs)


cdef inline void store_lane_scores(
    PackedWeights packed, LaneBatch* batch, Py_ssize_t t, const double* column
) noexcept nogil:
    """Store the scaled likelihoods of the inputs that end at t in `batch.scores`."""
    cdef double sums[LANES]
    cdef vec total = vsplat(0)
    cdef Py_ssize_t j
    for j in range(packed.n_states):
        total = vfma(vload(column + j * LANES), vsplat(packed.exit[j]), total)
    vstore(sums, total)
    for j in range(LANES):
        if batch.lengths[j] == t + 1:
            batch.scores[j] = sums[j]


cdef inline bint has_input_ending(LaneBatch* batch, Py_ssize_t t) noexcept nogil:
    cdef bint has_ending = False
    cdef int lane
    for lane in range(LANES):
        has_ending |= batch.lengths[lane] == t + 1
    return has_ending


cdef inline void run_lane_forward(
    SemiringType* tag, PackedWeights packed, LaneBatch* batch, bint has_backward, double* shifts
) noexcept nogil:
    """Run the forward pass. `shifts` receives the total log shift of each input."""
    cdef Py_ssize_t m = packed.n_states, size = m * LANES, period = batch.period, t
    cdef const double* rows[ROW_BLOCK_SIZE * LANES]
    cdef double* impossible = batch.scratch + LANES * packed.stride
    cdef bint varying = packed.weights == NULL
    cdef double* emissions
    cdef double* weights
    cdef vec shift, total = vsplat(0), error = vsplat(0), rounded
    cdef LaneStep step
    step.previous, step.entry_weights = NULL, packed.entry
    vstore(step.entry_scales, vsplat(compute_power_of_two(RESCALE_EXPONENT) if SemiringType is SumProduct else 0))
    for t in range(max(m, packed.n_edges) if varying else m):
        impossible[t] = 0 if batch.linear else -INFINITY
    for t in range(batch.lengths[0]):
        if not t % ROW_BLOCK_SIZE:
            look_up_rows(batch, batch.rows, t, impossible, rows)
        step.out = batch.forward + size * (t if has_backward or SemiringType is MaxPlus else t % 2)
        step.emissions = emissions = batch.emissions + size * t * has_backward
        transpose_to_lanes(&rows[t % ROW_BLOCK_SIZE * LANES], m, emissions)
        shift = vsplat(0)
        if SemiringType is SumProduct and not batch.linear:
            shift = exponentiate_lanes(&rows[t % ROW_BLOCK_SIZE * LANES], m, emissions)
        if SemiringType is SumProduct and t and not t & (period - 1):
            shift = vadd(shift, rescale_lanes(batch, t, m, step.previous, emissions))
        if varying:
            weights = batch.step_weights + packed.n_edges * LANES * t * has_backward
            if t:
                shift = vadd(shift, load_lane_weights(tag, packed, batch, t, impossible, weights))
            advance_varying_lanes(tag, weights, False, m, &step)
        else:
            advance_lanes(tag, False, packed, &step)
        step.previous, step.entry_weights = step.out, NULL
        if SemiringType is SumProduct:
            shift = vadd(shift, error)  # Kahan summation
            rounded = vadd(total, shift)
            error, total = vsub(shift, vsub(rounded, total)), rounded
            if has_input_ending(batch, t):
                store_lane_scores(packed, batch, t, step.out)
    vstore(shifts, total)
