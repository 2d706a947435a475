# Combines forward and backward columns into posteriors, expected counts and the masses of segment-count layers.

from libc.math cimport log

from kbest._engine.kernels.interface cimport ColumnBlock, ScalingState, get_rescale_period
from kbest._engine.kernels.plan cimport PANEL, Plan, SilentChain, TargetBlock, get_weight_index
from kbest._engine.kernels.simd cimport LANES, vec, vgather, vload, vpermute_window, vsplat, vstore
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.rows cimport RowView, get_row
from kbest._engine.trellis.trellis cimport RECURSION_BUFFER, ComputedSteps, Trellis, get_step_weights


cdef inline bint normalise_posteriors(
    SemiringType* tag, Py_ssize_t stride, PackedWeights packed, Trellis trellis, ColumnBlock* block
) noexcept nogil:
    cdef Py_ssize_t t = block.start + block.count, phase = get_rescale_period(packed, trellis) - 1, i, v
    cdef const double* forward = block.forward + block.count * stride
    cdef double* pre_emission = block.pre_emission
    cdef double total, factor = 0
    cdef vec posterior
    cdef bint is_reliable = True
    for i in range(block.count):
        forward -= stride
        t -= 1
        # dot(alpha, beta) is constant across positions, except where one of them was rescaled.
        if SemiringType is LogSum or not i or not (t + 2) & phase or not (trellis.length - 1 - t) & phase:
            total = compute_dot_product(tag, forward, pre_emission, stride)
            is_reliable &= SemiringType is LogSum or 1e-200 < total < 1e300
            factor = invert_score(tag, total)
        block.factors[i] = factor
        for v in range(stride // LANES):
            posterior = vtimes(
                tag, vtimes(tag, vload(forward + v * LANES), vload(pre_emission + v * LANES)), vsplat(factor)
            )
            # removes the upper bound's floor, so that impossible states have posterior 0
            if SemiringType is SumProduct:
                posterior = vselect_above(posterior, posterior, vsplat(1e-250))
            vstore(pre_emission + v * LANES, vto_probability(tag, posterior))
        if SemiringType is LogSum:  # renormalise, since a score such as -1e30 may have absorbed the other terms
            total = 0
            for v in range(stride):
                total += pre_emission[v]
            for v in range(stride // LANES):
                vstore(
                    pre_emission + v * LANES, vmul(vload(pre_emission + v * LANES), vsplat(1 / total if total else 0))
                )
        pre_emission += stride
    return is_reliable


cdef inline void add_counts(SemiringType* tag, double* counts, const double* weights, vec total) noexcept nogil:
    vstore(counts, vadd(vload(counts), vto_probability(tag, vtimes(tag, total, vload(weights)))))


cdef inline void count_sources(
    SemiringType* tag, int n_sources, int width, PackedWeights packed, Py_ssize_t count, const double* forward,
    const double* backward, Py_ssize_t index, double* counts,
) noexcept nogil:
    cdef vec totals[4][PANEL]
    cdef Py_ssize_t stride = packed.stride, i
    cdef int source, v
    for source in range(n_sources):
        for v in range(width):
            totals[source][v] = vsplat(get_zero(tag))
    for i in range(count):
        for source in range(n_sources):
            add_row(tag, width, totals[source], forward[source - i * stride], backward + i * stride)
    for source in range(n_sources):
        for v in range(width):
            add_counts(tag, counts + index, packed.weights + index, totals[source][v])
            index += LANES


cdef inline void count_panel(
    SemiringType* tag, int width, PackedWeights packed, Py_ssize_t count, const double* forward,
    const double* backward, Py_ssize_t offset, double* counts,
) noexcept nogil:
    """Process as many sources at a time as fit in registers, so that they share each load."""
    cdef Py_ssize_t m = packed.n_states, size = width * LANES, source = 0
    while SemiringType is not LogSum and m - source >= 4 and (LANES == 8 or width <= 2):
        count_sources(
            tag, 4, width, packed, count, forward + source, backward + offset, offset * m + source * size, counts
        )
        source += 4
    while SemiringType is not LogSum and m - source >= 2:
        count_sources(
            tag, 2, width, packed, count, forward + source, backward + offset, offset * m + source * size, counts
        )
        source += 2
    while source < m:
        count_sources(
            tag, 1, width, packed, count, forward + source, backward + offset, offset * m + source * size, counts
        )
        source += 1


cdef void count_sparse_panels(
    SemiringType* tag, PackedWeights packed, Py_ssize_t count, const double* forward, const double* backward,
    double* counts,
) noexcept nogil:
    cdef const int32_t* first = packed.layout.tile_sources
    cdef Py_ssize_t index = packed.layout.panel_offset, p, target, source, _
    for p in range(packed.layout.n_panels):
        target = packed.layout.panels[p].target
        for _ in range(packed.layout.panels[p].n_tiles):
            for source in range(first[0], first[0] + LANES, 2):
                count_sources(tag, 2, PANEL, packed, count, forward + source, backward + target, index, counts)
                index += 2 * PANEL * LANES
            first += 1


cdef void count_plan(
    SemiringType* tag, Plan plan, const double* weights, Py_ssize_t stride, Py_ssize_t count, const double* forward,
    const double* backward, double* counts,
) noexcept nogil:
    cdef TermCursor terms = create_term_cursor(plan, weights)
    cdef TargetBlock block
    cdef Py_ssize_t b, term, i
    cdef vec total, source, target
    for b in range(plan.n_blocks + plan.n_hubs):
        block = plan.blocks[b]
        for term in range(block.n_windows + block.n_gathers):
            total = vsplat(get_zero(tag))
            for i in range(count):
                if term < block.n_windows:
                    source = vpermute_window(forward - i * stride + terms.offset[0], terms.pattern)
                else:
                    source = vgather(forward - i * stride, terms.pattern)
                if b < plan.n_blocks:
                    target = vload(backward + i * stride + block.target)
                else:
                    target = vsplat(backward[i * stride + block.target])
                total = vaccumulate(tag, total, source, target)
            add_counts(tag, counts, terms.weight, total)
            counts += LANES
            skip_terms(&terms, 1, term < block.n_windows)


cdef void count_chain(
    SemiringType* tag, SilentChain chain, const double* weights, Py_ssize_t stride, Py_ssize_t count,
    const double* forward, const double* backward, double* counts,
) noexcept nogil:
    cdef Py_ssize_t link, source, target, offset, i
    cdef double total
    for link in range(chain.n_links):
        source = chain.source + link * chain.step
        total, target, offset = get_zero(tag), source + chain.step, get_weight_index(chain, link)
        for i in range(count):
            total = add_scores(
                tag, total, multiply_scores(tag, forward[source - i * stride], backward[target + i * stride])
            )
        counts[offset] += to_probability(tag, multiply_scores(tag, total, weights[offset]))


cdef inline void count_symbols(
    Py_ssize_t stride, Trellis trellis, ColumnBlock block, double weight, double* table
) noexcept nogil:
    cdef RowView rows = RowView(table, trellis.matrix.rows, 0, trellis.length, stride)
    cdef Py_ssize_t last = block.start + block.count - 1, i, v
    cdef double* row
    for i in range(block.count):
        prefetch_row(&rows, last - i - 2 * PREFETCH_DISTANCE)
        row = <double*>get_row(&rows, last - i)
        for v in range(stride // LANES):
            vstore(row, vfma(vload(block.pre_emission + i * stride + v * LANES), vsplat(weight), vload(row)))
            row += LANES


cdef void count_steps(
    SemiringType* tag, PackedWeights packed, Trellis trellis, const ColumnBlock* block, double weight,
    double* posteriors, double* steps,
) noexcept nogil:
    """A time-varying graph has no silent states, so the posteriors of one step's edges sum to 1."""
    cdef Py_ssize_t stride = packed.stride, size = (packed.n_edges + LANES - 1) // LANES * LANES, i, t, j, e
    cdef const double* forward
    cdef const double* backward
    cdef const double* log_weights
    cdef double total
    for i in range(block.start + block.count == trellis.length, block.count if size else 0):
        t = block.start + block.count - 1 - i
        forward, backward = block.forward + (t - block.start) * stride, block.next_backward + i * stride
        log_weights = get_step_weights(trellis, t, RECURSION_BUFFER)
        for e in range(size):
            posteriors[e] = log_weights[e] if e < packed.n_edges else -INFINITY
        subtract_max(tag, posteriors, posteriors, size)
        for j in range(packed.n_states):
            for e in range(trellis.graph.indptr[j], trellis.graph.indptr[j + 1]):
                posteriors[e] = multiply_scores(
                    tag, multiply_scores(tag, forward[trellis.graph.source[e]], backward[j]), posteriors[e]
                )
        if SemiringType is LogSum:
            subtract_max(<SumProduct*>NULL, posteriors, posteriors, size)
        total = 0
        for e in range(packed.n_edges):
            total += posteriors[e]
        if trellis.by_step.computed != NULL:
            (<ComputedSteps>trellis.by_step.computed).add_counts(t, posteriors, weight / total if total else 0, steps)
            continue
        for e in range(packed.n_edges if total else 0):
            steps[t * trellis.by_step.stride + e] += posteriors[e] / total * weight


cdef inline void count_edges(
    SemiringType* tag, Py_ssize_t stride, PackedWeights packed, Trellis trellis, ColumnBlock* block, double weight,
    double* edges,
) noexcept nogil:
    """An edge's count is its weight times the sum over positions of forward[source] * backward[target] / Z."""
    cdef Py_ssize_t count = block.count, i
    cdef Py_ssize_t skipped = block.start + count == trellis.length  # no edge leaves the last position
    cdef double factor = weight if SemiringType is SumProduct else log(weight)
    cdef ColumnBlock local_block = block[0]  # a local copy, which stores cannot alias
    for i in range(skipped, count):
        scale_column(
            tag, local_block.next_backward + i * stride, stride, multiply_scores(tag, factor, local_block.factors[i])
        )

    count -= skipped
    cdef const double* forward = block.forward + (count - 1) * stride
    cdef const double* backward = block.next_backward + skipped * stride
    cdef Py_ssize_t offset = 0
    if packed.layout.emitting is not None:
        count_plan(tag, packed.layout.emitting, packed.weights, stride, count, forward, backward, edges)
        count_sparse_panels(tag, packed, count, forward, backward, edges)
    else:
        while stride - offset >= PANEL * LANES:
            count_panel(tag, PANEL, packed, count, forward, backward, offset, edges)
            offset += PANEL * LANES
        if stride - offset == LANES:
            count_panel(tag, 1, packed, count, forward, backward, offset, edges)
        elif stride - offset == 2 * LANES:
            count_panel(tag, 2, packed, count, forward, backward, offset, edges)
        elif stride - offset == 3 * LANES:
            count_panel(tag, 3, packed, count, forward, backward, offset, edges)
    if packed.layout.silent is not None:
        offset = packed.layout.silent_offset
        count_plan(tag, packed.layout.silent, packed.weights + offset, stride, count, forward, backward, edges + offset)
    for i in range(packed.layout.n_chains):
        count_chain(tag, packed.layout.chains[i], packed.weights, stride, count, forward, backward, edges)


cdef inline double compute_layer_mass(
    SemiringType* tag, const double* forward, const double* backward, Py_ssize_t stride
) noexcept nogil:
    """The dot product with four accumulators, which hide the latency: 12% less time on a graph of 118 states."""
    cdef Py_ssize_t offset = 0
    cdef vec totals[4]
    cdef int v
    if SemiringType is LogSum or stride < 8 * LANES:
        return compute_dot_product(tag, forward, backward, stride)
    totals[0] = totals[1] = totals[2] = totals[3] = vsplat(get_zero(tag))
    while offset + 4 * LANES <= stride:
        for v in range(4):
            totals[v] = vaccumulate(tag, totals[v], vload(forward + offset), vload(backward + offset))
            offset += LANES
    while offset < stride:
        totals[0] = vaccumulate(tag, totals[0], vload(forward + offset), vload(backward + offset))
        offset += LANES
    return vreduce(tag, vplus(tag, vplus(tag, totals[0], totals[1]), vplus(tag, totals[2], totals[3])))


cdef void advance_layers(
    SemiringType* tag, PackedWeights layered, Trellis trellis, ScalingState* state, Py_ssize_t t, const double* row,
    const double* forward, double scale, Py_ssize_t n_layers, const double* previous, double* out, double* pre_emission,
    double* masses, double* emissions,
) noexcept nogil:
    """`layered` reads two adjacent layers and writes the upper one. The pointers address the layer below the first."""
    cdef Py_ssize_t size = layered.stride // 2, stride = trellis.graph.stride, layer, v
    cdef const double* weights = layered.weights
    cdef vec scaled
    cdef ColumnOutput output
    for v in range(size // LANES):
        scaled = vsplat(get_zero(tag))
        if v * LANES < stride:
            scaled = vtimes(tag, vload(row + v * LANES), vsplat(scale))
            if SemiringType is SumProduct:  # unreachable cells could grow without bound
                scaled = vselect_above(scaled, vload(forward + v * LANES), vsplat(0))
        vstore(emissions + size + v * LANES, scaled)
    if weights == NULL and previous != NULL:
        weights = pack_step_weights(tag, layered, trellis, state, t)
    output.emissions, output.floor = emissions, 0
    for layer in range(n_layers):
        output.out, output.pre_emission = out + layer * size, pre_emission + layer * size
        if previous != NULL:
            run_plan(tag, False, layered.layout.emitting, weights, previous + layer * size, output)
        else:  # the caller has stored the entry weights in `pre_emission`
            for v in range(size // LANES, 2 * size // LANES):
                store_vector(tag, output, v * LANES, vload(output.pre_emission + v * LANES))
        if layered.layout.silent is not None:
            compute_silent_states(tag, layered, output.out)
        masses[layer] = compute_layer_mass(tag, forward, output.pre_emission + size, stride)
