# The log-likelihoods of a lane batch on a sparse graph; see forward.pxi. It uses the plans and weights of column.pxi,
# but each target of a block is a full vector. It needs no permutes and no prefix scan, and each weight is broadcast to
# all lanes: a 1.3-1.8x speedup. Columns are (stride, LANES).

from libc.string cimport memset

from kbest._engine.kernels.interface cimport SLOW_PERIOD, LaneBatch
from kbest._engine.kernels.plan cimport MAX_TERMS_PER_RUN, Plan, SilentChain, TargetBlock
from kbest._engine.kernels.simd cimport LANES, vadd, vec, vfma, vgather_rows, vload, vmul, vsplat, vstore, vtranspose
from kbest._engine.kernels.weights cimport PackedWeights


cdef inline void store_lane_block(
    bint silent, const double** rows, Py_ssize_t target, const vec* totals, double* out
) noexcept nogil:
    cdef vec emissions[LANES]
    cdef int j
    out += target * LANES
    if silent:
        for j in range(LANES):
            vstore(out + j * LANES, vadd(vload(out + j * LANES), totals[j]))
        return
    for j in range(LANES):
        emissions[j] = vload(rows[j] + target)
    vtranspose(emissions)
    for j in range(LANES):
        vstore(out + j * LANES, vmul(totals[j], emissions[j]))


cdef inline void add_lane_terms(
    vec* totals, Py_ssize_t count, bint windows, TermCursor* terms, const double* column
) noexcept nogil:
    cdef Py_ssize_t source, _
    cdef int j
    for _ in range(count):
        for j in range(LANES):
            source = terms.offset[0] + (terms.pattern[2 * j] >> 1) if windows else terms.pattern[j]
            totals[j] = vfma(vload(column + source * LANES), vsplat(terms.weight[j]), totals[j])
        skip_terms(terms, 1, windows)


cdef inline void run_lane_blocks(
    bint silent, int n_terms, const TargetBlock* first, const TermCursor* terms, const double* column,
    const double** rows, double* out,
) noexcept nogil:
    cdef const double* sources[MAX_TERMS_PER_RUN]
    cdef Py_ssize_t steps[MAX_TERMS_PER_RUN]
    # the score of a term's single source, repeated for each target
    cdef double shared[MAX_TERMS_PER_RUN][LANES * LANES]
    cdef const double* weights = terms.weight
    cdef Py_ssize_t target = first.target, stop = target + <Py_ssize_t>first.run * LANES
    cdef vec totals[LANES]
    cdef int i, j
    for i in range(n_terms):
        sources[i], steps[i] = column + get_run_source(terms, i, 0) * LANES, LANES * LANES
        if get_run_source(terms, i, 0) == get_run_source(terms, i, 1):
            for j in range(LANES):
                vstore(shared[i] + j * LANES, vload(sources[i]))
            sources[i], steps[i] = shared[i], 0
    while target < stop:
        for j in range(LANES):
            totals[j] = vmul(vload(sources[0] + j * LANES), vsplat(weights[j]))
            for i in range(1, n_terms):
                totals[j] = vfma(vload(sources[i] + j * LANES), vsplat(weights[i * LANES + j]), totals[j])
        store_lane_block(silent, rows, target, totals, out)
        for i in range(n_terms):
            sources[i] += steps[i]
        weights += n_terms * LANES
        target += LANES


cdef inline vec reduce_lane_hub(const TargetBlock* hub, TermCursor* terms, const double* column) noexcept nogil:
    cdef const double* sources = column + get_run_source(terms, 0, 0) * LANES if hub.run else NULL
    cdef vec totals[LANES]
    cdef Py_ssize_t i
    cdef int j
    for j in range(LANES):
        totals[j] = vsplat(0)
    for i in range(hub.run):
        for j in range(LANES):
            totals[j] = vfma(vload(sources + (i * LANES + j) * LANES), vsplat(terms.weight[i * LANES + j]), totals[j])
    skip_terms(terms, hub.run, LANES > 2)
    add_lane_terms(totals, hub.n_windows + hub.n_gathers - hub.run, hub.n_windows > 0, terms, column)
    for j in range(1, LANES):
        totals[0] = vadd(totals[0], totals[j])
    return totals[0]


cdef inline void run_lane_plan(
    bint silent, Plan plan, const double* weights, const double* column, const double** input_rows, double* out
) noexcept nogil:
    cdef TermCursor terms = create_term_cursor(plan, weights)
    cdef const TargetBlock* block = plan.blocks
    cdef const TargetBlock* hubs = block + plan.n_blocks
    cdef const double* rows[LANES]  # a local copy, which stores cannot alias
    cdef vec totals[LANES]
    cdef vec total
    cdef double* cell
    cdef Py_ssize_t n_terms, i
    cdef int j
    for j in range(0 if silent else LANES):
        rows[j] = input_rows[j]
    while block < hubs:
        n_terms = block.n_windows + block.n_gathers
        if not block.unit_stride:
            for j in range(LANES):
                totals[j] = vsplat(0)
            add_lane_terms(totals, block.n_windows, True, &terms, column)
            add_lane_terms(totals, block.n_gathers, False, &terms, column)
            store_lane_block(silent, rows, block.target, totals, out)
            block += 1
            continue
        if n_terms == 1:
            run_lane_blocks(silent, 1, block, &terms, column, rows, out)
        elif n_terms == 2:
            run_lane_blocks(silent, 2, block, &terms, column, rows, out)
        elif n_terms == 3:
            run_lane_blocks(silent, 3, block, &terms, column, rows, out)
        elif n_terms == 4:
            run_lane_blocks(silent, 4, block, &terms, column, rows, out)
        elif not silent:
            fill_vectors(out + <Py_ssize_t>block.target * LANES, <Py_ssize_t>block.run * LANES, 0)
        skip_terms(&terms, block.run * n_terms, LANES > 2)
        block += block.run
    for i in range(plan.n_hubs):
        total, cell = reduce_lane_hub(hubs + i, &terms, column), out + <Py_ssize_t>hubs[i].target * LANES
        vstore(cell, vadd(total, vload(cell)) if silent else vmul(total, vgather_rows(rows, hubs[i].target)))


cdef inline void propagate_lane_chain(SilentChain chain, const double* weights, double* column) noexcept nogil:
    """Two links per iteration shorten the dependency chain."""
    cdef Py_ssize_t step = <Py_ssize_t>chain.step * LANES, direction = 1 if step > 0 else -1, _
    cdef double* cell = column + <Py_ssize_t>chain.source * LANES
    cdef vec value = vload(cell), current, first, second
    weights += chain.weight
    for _ in range(chain.n_links // 2):
        current, first, second = vload(cell + step), vsplat(weights[0]), vsplat(weights[direction])
        vstore(cell + step, vfma(value, first, current))
        cell += 2 * step
        value = vfma(value, vmul(first, second), vfma(current, second, vload(cell)))
        vstore(cell, value)
        weights += 2 * direction
    if chain.n_links % 2:
        vstore(cell + step, vfma(value, vsplat(weights[0]), vload(cell + step)))


cdef void compute_lane_silent_states(PackedWeights packed, double* column) noexcept nogil:
    cdef Py_ssize_t c
    run_lane_plan(True, packed.layout.silent, packed.weights + packed.layout.silent_offset, column, NULL, column)
    for c in range(packed.layout.n_chains):
        propagate_lane_chain(packed.layout.chains[c], packed.weights, column)


cdef void run_sparse_lane_forward(PackedWeights packed, LaneBatch* batch, double* shifts) noexcept nogil:
    """The forward pass for log-likelihoods only. The rows must come from a SymbolTable."""
    cdef Py_ssize_t stride = packed.stride, t, j
    cdef const double* rows[ROW_BLOCK_SIZE * LANES]
    cdef double* column = batch.forward
    cdef double* previous = column + stride * LANES
    cdef vec shift = vsplat(0)
    memset(batch.scratch, 0, stride * sizeof(double))
    for t in range(batch.lengths[0]):
        if not t % ROW_BLOCK_SIZE:
            look_up_rows(batch, batch.rows, t, batch.scratch, rows)
        column, previous = previous, column
        if t:
            if not t % SLOW_PERIOD:  # if a lane has underflowed by then, the batch falls back
                shift = vadd(shift, rescale_lanes(batch, t, stride, previous, previous))
            run_lane_plan(
                False, packed.layout.emitting, packed.weights, previous, &rows[t % ROW_BLOCK_SIZE * LANES], column
            )
        else:
            for j in range(stride):
                vstore(
                    column + j * LANES,
                    vmul(vgather_rows(rows, j), vsplat(packed.entry[j] * compute_power_of_two(RESCALE_EXPONENT))),
                )
        if packed.layout.silent is not None:
            compute_lane_silent_states(packed, column)
        if has_input_ending(batch, t):
            store_lane_scores(packed, batch, t, column)
    vstore(shifts, shift)
