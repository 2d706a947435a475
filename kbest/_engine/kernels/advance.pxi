# The recursion over positions: selects a step kernel for the graph, and rescales the columns.

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from kbest._engine.kernels.interface cimport ScalingState, get_rescale_period
from kbest._engine.kernels.simd cimport LANES, vbroadcast_lane, vgather, vload, vload_partial, vsplat, vstore
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.trellis.rows cimport RowView, get_row
from kbest._engine.trellis.scores cimport ActiveStates, RowIndex, get_row_index
from kbest._engine.trellis.trellis cimport RECURSION_BUFFER, Trellis, get_active_states, get_step_weights

cdef enum:
    PREFETCH_DISTANCE = 12   # in positions
    MAX_SCALAR_STATES = 3    # the limit of the scalar kernel
    MAX_REGISTER_STATES = 8  # the limit for a column in vector registers
    RESCALE_EXPONENT = 400   # a rescaled column's maximum is near 2 ** this, which delays underflow


cdef const double* pack_step_weights(
    SemiringType* tag, PackedWeights packed, Trellis trellis, ScalingState* state, Py_ssize_t step
) noexcept nogil:
    """Return the weights from position `step` to the next, packed for the kernels."""
    cdef const double* log_weights = get_step_weights(trellis, step, RECURSION_BUFFER)
    cdef double* weights = state.scratch
    cdef Py_ssize_t n_weights = packed.layout.n_weights, n_full = packed.n_edges // LANES * LANES, v
    cdef double* values = weights + n_weights + LANES
    (values - 1)[0] = get_zero(tag)  # for the lanes whose edge is -1
    for v in range(n_full // LANES):
        vstore(values + v * LANES, vload(log_weights + v * LANES))
    if n_full < packed.n_edges:
        vstore(
            values + n_full,
            vadd(vload_partial(log_weights + n_full, packed.n_edges - n_full), vload(packed.edge_padding)),
        )
        n_full += LANES
    if SemiringType is SumProduct and n_full:
        add_compensated(&state.offset, &state.offset_error, subtract_max(tag, values, values, n_full))
    cdef const int32_t* edge_index = packed.layout.edge_index
    for v in range(n_weights // LANES):
        vstore(weights + v * LANES, vgather(values, edge_index + v * LANES))
    return weights


cdef inline double compute_power_of_two(int64_t exponent) noexcept nogil:
    cdef double power
    exponent = (exponent + 1023) << 52
    memcpy(&power, &exponent, sizeof(double))
    return power


cdef inline int64_t get_rescale_bits(double largest) noexcept nogil:
    """Return the exponent by which to rescale. Multiplication by a power of two is exact."""
    cdef int64_t bits
    memcpy(&bits, &largest, sizeof(double))
    return min(RESCALE_EXPONENT + 1023 - (bits >> 52 & 2047), 1000)


cdef inline void rescale_column(
    SemiringType* tag, ScalingState* state, double* column, Py_ssize_t stride
) noexcept nogil:
    cdef double largest = find_max(column, stride)
    cdef int64_t bits
    if largest == get_zero(tag):
        state.has_no_path = True
    elif SemiringType is SumProduct:
        bits = get_rescale_bits(largest)
        scale_column(tag, column, stride, compute_power_of_two(bits))
        state.exponent -= bits
    else:
        scale_column(tag, column, stride, -largest)
        add_compensated(&state.offset, &state.offset_error, largest)


# A 2.2x speedup with two or three states, and 1.5x on CpG islands.
cdef inline Py_ssize_t advance_scalar(
    SemiringType* tag, int max_active, bint all_active, PackedWeights packed, Trellis trellis, ScalingState* state,
    Py_ssize_t t, Py_ssize_t count, RowView rows, const double* previous, double* out, double* pre_emission,
) noexcept nogil:
    """Compute up to `count` steps from t while at most `max_active` states are active. Return the number computed.

    Such a column is latency-bound and does not benefit from SIMD, so the active scores stay in scalar registers.
    """
    cdef Py_ssize_t stride = (max_active + LANES - 1) // LANES * LANES if all_active else packed.stride, done, v, row
    cdef Py_ssize_t direction = -1 if packed.backward else 1
    cdef const double* square = packed.square
    cdef const int32_t* padded_states = NULL if all_active else get_active_states(trellis).padded_states
    cdef const int32_t* active
    cdef const double* emissions
    cdef RowIndex symbols = trellis.matrix.rows
    cdef Py_ssize_t sources[MAX_SCALAR_STATES]
    cdef Py_ssize_t targets[MAX_SCALAR_STATES]
    cdef double scores[MAX_SCALAR_STATES]
    cdef double totals[MAX_SCALAR_STATES]
    cdef double terms[MAX_SCALAR_STATES]
    cdef double floor = state.floor
    cdef bint by_symbol = rows.index.narrow != NULL or rows.index.wide != NULL
    cdef int i, j
    if not all_active:
        active = padded_states + 4 * get_row_index(&symbols, t - direction)
        if active[0] < 0:
            return 0
    for i in range(max_active):
        sources[i] = i if all_active else active[i]
        scores[i] = previous[sources[i]]
    for done in range(count):
        if not all_active:
            row = get_row_index(&symbols, t)
            active = padded_states + 4 * row
            if active[0] < 0:
                return done
        emissions = rows.table + row * stride if not all_active and by_symbol else get_row(&rows, t)
        for j in range(max_active):
            targets[j] = j if all_active else active[j]
            for i in range(max_active):
                terms[i] = multiply_scores(tag, scores[i], square[targets[j] * stride + sources[i]])
            totals[j] = add_scores(tag, terms[0], terms[1])
            if max_active > 2:
                totals[j] = add_scores(tag, totals[j], terms[2])
        for v in range(stride // LANES):
            vstore(out + v * LANES, vsplat(get_zero(tag)))
            if SemiringType is SumProduct and pre_emission != NULL:
                vstore(pre_emission + v * LANES, vsplat(0))
        for j in range(max_active):
            sources[j] = targets[j]
            scores[j] = multiply_scores(tag, totals[j], emissions[targets[j]])
            if SemiringType is SumProduct:
                if floor:
                    scores[j] += floor
                if pre_emission != NULL:
                    pre_emission[targets[j]] = totals[j]
            out[targets[j]] = scores[j]
        out += stride
        if SemiringType is SumProduct and pre_emission != NULL:
            pre_emission += stride
        t += direction
    return count


# A speedup of about 1.5x with four to eight states.
cdef inline Py_ssize_t advance_in_registers(
    SemiringType* tag, int m, PackedWeights packed, Trellis trellis, ScalingState* state, Py_ssize_t t,
    Py_ssize_t count, RowView rows, const double* previous, double* out, double* pre_emission,
) noexcept nogil:
    """Compute `count` steps from t with the column in vector registers."""
    cdef int width = (m + LANES - 1) // LANES, v, i
    cdef Py_ssize_t direction = -1 if packed.backward else 1, _
    cdef const double* weights = packed.weights
    cdef const double* emissions
    cdef vec floor = vsplat(state.floor), total
    cdef vec scores[MAX_REGISTER_STATES]
    cdef vec sources[MAX_REGISTER_STATES]
    cdef vec terms[MAX_REGISTER_STATES]
    for v in range(width):
        scores[v] = vload(previous + v * LANES)
    for _ in range(count):
        emissions = get_row(&rows, t)
        for i in range(m):
            sources[i] = vbroadcast_lane(scores[i // LANES], i % LANES)
        for v in range(width):
            for i in range(m):
                terms[i] = vtimes(tag, sources[i], vload(weights + (i * width + v) * LANES))
            for i in range(4, m):  # a tree reduction shortens the dependency chain
                terms[i - 4] = vplus(tag, terms[i - 4], terms[i])
            total = vplus(tag, vplus(tag, terms[0], terms[1]), vplus(tag, terms[2], terms[3]))
            if SemiringType is SumProduct:
                scores[v] = vfma(total, vload(emissions + v * LANES), floor)
                if pre_emission != NULL:
                    vstore(pre_emission, total)
                    pre_emission += LANES
            else:
                scores[v] = vadd(total, vload(emissions + v * LANES))
            vstore(out, scores[v])
            out += LANES
        t += direction
    return count


cdef Py_ssize_t try_advance_small(
    SemiringType* tag, PackedWeights packed, Trellis trellis, ScalingState* state, Py_ssize_t t, Py_ssize_t count,
    RowView rows, const double* previous, double* out, double* pre_emission,
) noexcept nogil:
    if SemiringType is not LogSum:
        if packed.n_states == 2:
            return advance_scalar(tag, 2, True, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if packed.n_states == 3:
            return advance_scalar(tag, 3, True, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if get_active_states(trellis) != NULL and get_active_states(trellis).max_active == 2:
            return advance_scalar(tag, 2, False, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if get_active_states(trellis) != NULL and get_active_states(trellis).max_active == 3:
            return advance_scalar(tag, 3, False, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if packed.n_states == 4:
            return advance_in_registers(tag, 4, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if packed.n_states == 5:
            return advance_in_registers(tag, 5, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if packed.n_states == 6:
            return advance_in_registers(tag, 6, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if packed.n_states == 7:
            return advance_in_registers(tag, 7, packed, trellis, state, t, count, rows, previous, out, pre_emission)
        if packed.n_states == 8:
            return advance_in_registers(tag, 8, packed, trellis, state, t, count, rows, previous, out, pre_emission)
    return 0


cdef void advance_general(
    SemiringType* tag, PackedWeights packed, Trellis trellis, ScalingState* state, Py_ssize_t t, Py_ssize_t count,
    RowView rows, const ActiveStates* active, const double* previous, double* out, double* pre_emission,
) noexcept nogil:
    cdef Py_ssize_t direction = -1 if packed.backward else 1, stride = packed.stride, _
    cdef const double* weights = packed.weights
    cdef const int64_t* indptr
    cdef ColumnOutput output = ColumnOutput(NULL, state.floor, pre_emission, out)
    for _ in range(count):
        prefetch_row(&rows, t + PREFETCH_DISTANCE * direction)
        output.emissions = get_row(&rows, t)
        if packed.weights == NULL:
            weights = pack_step_weights(tag, packed, trellis, state, t if packed.backward else t - 1)
        if packed.layout.emitting is not None:
            run_plan(tag, False, packed.layout.emitting, weights, previous, output)
            if packed.layout.n_panels:
                compute_sparse_panels(tag, packed, previous, output)
        elif active != NULL:  # only states that can emit the previous symbol: a 3x speedup on a tagger
            indptr = active.indptr + get_row_index(&trellis.matrix.rows, t - direction)
            compute_dense_column(
                tag, packed, weights, active.states + indptr[0], indptr[1] - indptr[0], previous, output
            )
        else:
            compute_dense_column(tag, packed, weights, NULL, packed.n_states, previous, output)
        if packed.layout.silent is not None:
            compute_silent_states(tag, packed, output.out)
        previous = output.out
        output.out += stride
        if output.pre_emission != NULL:
            output.pre_emission += stride
        t += direction


cdef inline void compute_first_column(
    SemiringType* tag, PackedWeights packed, ScalingState* state, const double* emissions, double* out,
    double* pre_emission,
) noexcept nogil:
    cdef ColumnOutput output = ColumnOutput(emissions, state.floor, pre_emission, out)
    cdef double scale = 0
    cdef Py_ssize_t v
    if SemiringType is SumProduct:
        scale = compute_power_of_two(RESCALE_EXPONENT)
        state.exponent -= RESCALE_EXPONENT
    for v in range(packed.stride // LANES):
        store_vector(tag, output, v * LANES, vtimes(tag, vload(packed.entry + v * LANES), vsplat(scale)))
    if packed.layout.silent is not None:
        compute_silent_states(tag, packed, out)


cdef void advance_columns(
    SemiringType* tag, PackedWeights packed, Trellis trellis, ScalingState* state, RowView rows, Py_ssize_t step,
    Py_ssize_t count, const double* previous, double* out, double* pre_emission,
) noexcept nogil:
    cdef Py_ssize_t stride = packed.stride, stop = step + count, t, done
    cdef Py_ssize_t period = get_rescale_period(packed, trellis) if SemiringType is SumProduct else state.log_period
    cdef const ActiveStates* active = get_active_states(trellis)
    cdef bint is_small = SemiringType is not LogSum and packed.square != NULL and (
        2 <= packed.n_states <= MAX_REGISTER_STATES or (active != NULL and active.max_active)
    )
    while step < stop:
        t = trellis.length - 1 - step if packed.backward else step - state.first_position
        done = count = min(stop - step, period - (step & (period - 1)))
        if not step:
            compute_first_column(tag, packed, state, get_row(&rows, t), out, pre_emission)
            done = 1
        elif step == state.first_position:  # the previous symbol is in another chunk
            advance_general(tag, packed, trellis, state, t, 1, rows, NULL, previous, out, pre_emission)
            done = 1
        elif not is_small:
            advance_general(tag, packed, trellis, state, t, count, rows, active, previous, out, pre_emission)
        elif not (done := try_advance_small(tag, packed, trellis, state, t, count, rows, previous, out, pre_emission)):
            done = min(count, 4)  # an ambiguous symbol, possibly followed by more
            advance_general(tag, packed, trellis, state, t, done, rows, active, previous, out, pre_emission)
        step += done
        out += done * stride
        previous = out - stride
        if pre_emission != NULL:
            pre_emission += done * stride
        if not step & (period - 1):
            rescale_column(tag, state, out - stride, stride)
