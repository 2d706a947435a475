# The log-likelihoods, posteriors and expected counts of a lane batch; see forward.pxi.

from libc.math cimport log
from libc.stdint cimport int32_t

from kbest._engine.kernels.interface cimport LaneBatch
from kbest._engine.kernels.simd cimport LANES, prefetch, vec, vload, vsplat, vstore, vstore_partial, vtranspose
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.rows cimport get_row


cdef inline void transpose_from_lanes(const double* column, Py_ssize_t m, double** rows, bint add) noexcept nogil:
    """Transpose `column` into one row per lane. It may access up to m rounded up to LANES, also in `rows` if `add`."""
    cdef vec block[LANES]
    cdef Py_ssize_t offset = 0
    cdef int lane
    while m - offset > 1:
        for lane in range(LANES):
            block[lane] = vload(column + (offset + lane) * LANES) if offset + lane < m else vsplat(0)
        vtranspose(block)
        for lane in range(LANES):
            if add:
                vstore(rows[lane] + offset, vadd(vload(rows[lane] + offset), block[lane]))
            elif m - offset >= LANES:
                vstore(rows[lane] + offset, block[lane])
            else:
                vstore_partial(rows[lane] + offset, block[lane], m - offset)
        offset += LANES
    if offset < m:
        for lane in range(LANES):
            rows[lane][offset] = (
                column[offset * LANES + lane] + rows[lane][offset] if add else column[offset * LANES + lane]
            )


cdef inline void write_posteriors(
    LaneBatch* batch, Py_ssize_t t, Py_ssize_t m, const double* posteriors
) noexcept nogil:
    cdef double* rows[LANES]
    cdef double* sums = batch.forward + t * m * LANES  # reuses a forward column that is no longer needed
    cdef const int32_t* label = batch.label
    cdef Py_ssize_t width = batch.width, j
    cdef int lane
    if label != NULL:
        for j in range(width):
            vstore(sums + j * LANES, vsplat(0))
        for j in range(m):
            vstore(sums + label[j] * LANES, vadd(vload(sums + label[j] * LANES), vload(posteriors + j * LANES)))
    for lane in range(LANES):
        rows[lane] = <double*>get_row(&batch.results[lane], t) if t < batch.lengths[lane] else batch.scratch
    if batch.accumulates:
        transpose_from_lanes(posteriors, width, rows, True)
        return
    transpose_from_lanes(posteriors if label == NULL else sums, width, rows, False)
    for j in range((width + 7) // 8 if t else 0):
        for lane in range(LANES):
            prefetch(rows[lane] - 2 * width + 8 * j)


cdef void run_lane_backward(PackedWeights backward, LaneBatch* batch, const double* end_weights) noexcept nogil:
    """`batch.scores` holds the scaled likelihoods, and `end_weights` the end weights of the forward pass."""
    cdef Py_ssize_t size = backward.n_states * LANES, t, lane
    cdef SumProduct* tag = NULL
    cdef const double* weights
    cdef LaneStep step
    step.previous = NULL
    for t in range(batch.lengths[0] - 1, -1, -1):
        step.emissions = step.out = batch.emissions + t * size
        step.forward, step.posteriors = batch.forward + t * size, batch.posteriors + t * size * batch.defers_posteriors
        step.entry_weights = end_weights if has_input_ending(batch, t) else NULL
        for lane in range(0 if step.entry_weights == NULL else LANES):
            step.entry_scales[lane] = batch.weights[lane] / batch.scores[lane] if t == batch.lengths[lane] - 1 else 0
        if backward.weights == NULL:
            weights = batch.step_weights + backward.n_edges * LANES * (t + 1)
            advance_varying_lanes(tag, weights, True, backward.n_states, &step)
        else:
            advance_lanes(tag, True, backward, &step)
        step.previous = step.out
        if not batch.defers_posteriors:
            write_posteriors(batch, t, backward.n_states, batch.posteriors)


cdef bint run_lane_passes(PackedWeights packed, PackedWeights backward, LaneBatch* batch) noexcept nogil:
    """Compute the log-likelihoods, and run the backward pass unless `backward` is None; see LaneBatch."""
    cdef double shifts[LANES]
    cdef Py_ssize_t lane
    if packed.layout.emitting is None:
        run_lane_forward(<SumProduct*>NULL, packed, batch, backward is not None, shifts)
    else:
        run_sparse_lane_forward(packed, batch, shifts)
    for lane in range(LANES):
        if batch.lengths[lane] and not 1e-150 < batch.scores[lane] < 1e150:
            return False
    if backward is not None:
        run_lane_backward(backward, batch, packed.exit)
    for lane in range(LANES):
        if batch.lengths[lane]:
            shifts[lane] += (batch.lengths[lane] - 1) * packed.step_shift + (packed.entry_shift + packed.exit_shift)
            batch.scores[lane] = log(batch.scores[lane] * compute_power_of_two(-RESCALE_EXPONENT)) + shifts[lane]
    return True


cdef inline void count_lane_edges(
    int n_sources, int n_targets, LaneBatch* batch, Py_ssize_t m, Py_ssize_t source, Py_ssize_t target, double* edges
) noexcept nogil:
    cdef vec totals[4][4]
    cdef const double* before = batch.forward + source * LANES
    cdef const double* backward = batch.emissions + (m + target) * LANES
    cdef Py_ssize_t _
    cdef int i, j
    edges += (source * m + target) * LANES
    for i in range(n_sources):
        for j in range(n_targets):
            totals[i][j] = vload(edges + (i * m + j) * LANES)
    for _ in range(1, batch.lengths[0]):
        for i in range(n_sources):
            for j in range(n_targets):
                totals[i][j] = vfma(vload(before + i * LANES), vload(backward + j * LANES), totals[i][j])
        before += m * LANES
        backward += m * LANES
    for i in range(n_sources):
        for j in range(n_targets):
            vstore(edges + (i * m + j) * LANES, totals[i][j])


cdef inline void count_lane_sources(
    int n_sources, LaneBatch* batch, Py_ssize_t m, Py_ssize_t source, double* edges
) noexcept nogil:
    cdef Py_ssize_t target
    for target in range(m // 4):
        count_lane_edges(n_sources, 4, batch, m, source, 4 * target, edges)
    for target in range(m // 4 * 4, m):
        count_lane_edges(n_sources, 1, batch, m, source, target, edges)


cdef void add_lane_counts(PackedWeights packed, LaneBatch* batch, double* edges, double* ends) noexcept nogil:
    cdef Py_ssize_t m = packed.n_states, stride = packed.stride, t, source
    cdef int tile_size = 4 if LANES == 8 else 2, lane
    cdef double* rows[LANES]
    cdef const double* posteriors
    for source in range(m // tile_size):
        count_lane_sources(tile_size, batch, m, tile_size * source, edges)
    for source in range(m // tile_size * tile_size, m):
        count_lane_sources(1, batch, m, source, edges)
    for t in range(batch.lengths[0]):
        posteriors = batch.posteriors + t * m * LANES
        write_posteriors(batch, t, m, posteriors)
        if not t:
            for lane in range(LANES):
                rows[lane] = ends
            transpose_from_lanes(posteriors, m, rows, True)
        if has_input_ending(batch, t):
            for lane in range(LANES):
                rows[lane] = ends + stride if t + 1 == batch.lengths[lane] else batch.scratch
            transpose_from_lanes(posteriors, m, rows, True)
