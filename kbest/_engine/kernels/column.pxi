# One step of the recursion, in any semiring. In MaxPlus, every layout computes max(score + weight) + emission with the
# same two roundings, so results are bitwise identical across instruction sets.

from libc.float cimport DBL_MAX
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from kbest._engine.kernels.plan cimport MAX_TERMS_PER_RUN, PANEL, Panel, Plan, TargetBlock
from kbest._engine.kernels.simd cimport LANES, vec, vequal, vgather, vload, vpermute_window, vsplat, vstore
from kbest._engine.kernels.weights cimport PackedWeights


cdef struct TermCursor:  # a cursor into a Plan
    const int32_t* offset
    const int32_t* pattern
    const double* weight


cdef struct ColumnOutput:  # the emissions to apply to each total, and the output buffers
    const double* emissions
    double floor
    double* pre_emission
    double* out


cdef inline TermCursor create_term_cursor(Plan plan, const double* weights) noexcept nogil:
    cdef TermCursor terms
    terms.offset, terms.pattern, terms.weight = plan.offsets, plan.patterns, weights
    return terms


cdef inline void skip_terms(TermCursor* terms, Py_ssize_t count, bint windows) noexcept nogil:
    terms.offset += count * windows
    terms.pattern += count * (2 * LANES if windows else LANES)
    terms.weight += count * LANES


cdef inline Py_ssize_t get_run_source(const TermCursor* terms, int term, int lane) noexcept nogil:
    """The terms of a unit-stride run are windows, except with two lanes, which have only gathers."""
    if LANES == 2:
        return terms.pattern[term * LANES + lane]
    return terms.offset[term] + (terms.pattern[2 * (term * LANES + lane)] >> 1)


cdef inline vec add_terms(
    SemiringType* tag, vec total, int32_t n_windows, int32_t n_gathers, TermCursor* terms, const double* column
) noexcept nogil:
    cdef int32_t _
    for _ in range(n_windows):
        total = vaccumulate(tag, total, vpermute_window(column + terms.offset[0], terms.pattern), vload(terms.weight))
        skip_terms(terms, 1, True)
    for _ in range(n_gathers):
        total = vaccumulate(tag, total, vgather(column, terms.pattern), vload(terms.weight))
        skip_terms(terms, 1, False)
    return total


cdef inline double reduce_hub(
    SemiringType* tag, const TargetBlock* hub, TermCursor* terms, const double* column
) noexcept nogil:
    cdef Py_ssize_t done = 0 if SemiringType is LogSum else hub.run & -4, i
    cdef vec totals[4]  # independent accumulators hide the latency
    cdef int v
    totals[0] = totals[1] = totals[2] = totals[3] = vsplat(get_zero(tag))
    cdef const double* sources = column + get_run_source(terms, 0, 0) if done else NULL
    for i in range(done // 4):
        for v in range(4):
            totals[v] = vaccumulate(
                tag, totals[v], vload(sources + (4 * i + v) * LANES), vload(terms.weight + (4 * i + v) * LANES)
            )
    if done:
        totals[0] = vplus(tag, vplus(tag, totals[0], totals[1]), vplus(tag, totals[2], totals[3]))
        skip_terms(terms, done, LANES > 2)
    if LANES == 2:
        return vreduce(tag, add_terms(tag, totals[0], 0, hub.n_gathers - done, terms, column))
    return vreduce(tag, add_terms(tag, totals[0], hub.n_windows - done, hub.n_gathers, terms, column))


cdef inline void store_vector(SemiringType* tag, ColumnOutput output, Py_ssize_t offset, vec total) noexcept nogil:
    if SemiringType is SumProduct:
        vstore(output.out + offset, vfma(total, vload(output.emissions + offset), vsplat(output.floor)))
    else:
        vstore(output.out + offset, vadd(total, vload(output.emissions + offset)))
    if SemiringType is not MaxPlus and output.pre_emission != NULL:
        vstore(output.pre_emission + offset, total)


cdef inline void store_cell(SemiringType* tag, ColumnOutput output, Py_ssize_t offset, double total) noexcept nogil:
    output.out[offset] = multiply_scores(tag, total, output.emissions[offset])
    if SemiringType is SumProduct:
        output.out[offset] += output.floor
    if SemiringType is not MaxPlus and output.pre_emission != NULL:
        output.pre_emission[offset] = total


cdef inline void store_targets(
    SemiringType* tag, bint silent, ColumnOutput output, Py_ssize_t offset, vec total
) noexcept nogil:
    if silent:
        vstore(output.out + offset, vplus(tag, vload(output.out + offset), total))
    else:
        store_vector(tag, output, offset, total)


cdef inline void run_blocks(
    SemiringType* tag, bint silent, bint unit_stride, int n_terms, const TargetBlock* first, const TermCursor* terms,
    const double* column, ColumnOutput output,
) noexcept nogil:
    cdef const double* sources[MAX_TERMS_PER_RUN]
    cdef Py_ssize_t steps[MAX_TERMS_PER_RUN]
    cdef int32_t patterns[MAX_TERMS_PER_RUN][2 * LANES]
    cdef vec shared[MAX_TERMS_PER_RUN]  # the broadcast score of a term with a single source
    cdef const double* weights = terms.weight
    cdef Py_ssize_t offset = first.target, stop = offset + <Py_ssize_t>first.run * LANES
    cdef vec total = vsplat(get_zero(tag)), scores
    cdef int i
    for i in range(n_terms):
        if not unit_stride:
            sources[i], steps[i] = column + terms.offset[i], terms.offset[n_terms + i] - terms.offset[i]
            memcpy(patterns[i], terms.pattern + i * 2 * LANES, 2 * LANES * sizeof(int32_t))
        elif get_run_source(terms, i, 0) == get_run_source(terms, i, 1):
            shared[i] = vsplat(column[get_run_source(terms, i, 0)])
            sources[i], steps[i] = <double*>&shared[i], 0
        else:
            sources[i], steps[i] = column + get_run_source(terms, i, 0), LANES
    while offset < stop:
        for i in range(n_terms):
            scores = vload(sources[i]) if unit_stride else vpermute_window(sources[i], patterns[i])
            total = vaccumulate(tag, total, scores, vload(weights)) if i else vtimes(tag, scores, vload(weights))
            sources[i] += steps[i]
            weights += LANES
        store_targets(tag, silent, output, offset, total)
        offset += LANES


cdef inline void fill_vectors(double* cells, Py_ssize_t n_vectors, double value) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(n_vectors):
        vstore(cells + v * LANES, vsplat(value))


# A 1.9x speedup on a CTC graph with alternating blanks and tokens. Profiles are mostly unit-stride runs.
cdef inline void dispatch_run(
    SemiringType* tag, bint silent, bint unit_stride, const TargetBlock* first, const TermCursor* terms,
    const double* column, ColumnOutput output,
) noexcept nogil:
    cdef int n_terms = first.n_windows + first.n_gathers
    if n_terms == 1:
        run_blocks(tag, silent, unit_stride, 1, first, terms, column, output)
    elif n_terms == 2:
        run_blocks(tag, silent, unit_stride, 2, first, terms, column, output)
    elif n_terms == 3:
        run_blocks(tag, silent, unit_stride, 3, first, terms, column, output)
    elif n_terms == 4:
        run_blocks(tag, silent, unit_stride, 4, first, terms, column, output)
    elif not silent:  # no incoming edges, as for silent states, so the emissions are not read
        fill_vectors(
            output.out + first.target, first.run, output.floor if SemiringType is SumProduct else get_zero(tag)
        )
        if SemiringType is SumProduct and output.pre_emission != NULL:
            fill_vectors(output.pre_emission + first.target, first.run, 0)


cdef inline void run_plan(
    SemiringType* tag, bint silent, Plan plan, const double* weights, const double* column, ColumnOutput output
) noexcept nogil:
    cdef TermCursor terms = create_term_cursor(plan, weights)
    cdef const TargetBlock* block = plan.blocks
    cdef const TargetBlock* hubs = block + plan.n_blocks
    cdef const TargetBlock* stop = hubs + plan.n_hubs
    cdef vec totals
    cdef double total
    while block < hubs:
        if SemiringType is LogSum or not block.run:
            totals = add_terms(tag, vsplat(get_zero(tag)), block.n_windows, block.n_gathers, &terms, column)
            store_targets(tag, silent, output, block.target, totals)
            block += 1
            continue
        if LANES == 2 or block.unit_stride:
            dispatch_run(tag, silent, True, block, &terms, column, output)
        else:
            dispatch_run(tag, silent, False, block, &terms, column, output)
        skip_terms(&terms, <Py_ssize_t>block.run * (block.n_windows + block.n_gathers), LANES > 2)
        block += block.run
    while block < stop:
        total = reduce_hub(tag, block, &terms, column)
        if silent:
            output.out[block.target] = add_scores(tag, output.out[block.target], total)
        else:
            store_cell(tag, output, block.target, total)
        block += 1


cdef inline void add_row(
    SemiringType* tag, int width, vec* totals, double factor, const double* row
) noexcept nogil:
    cdef int v
    for v in range(width):
        totals[v] = vaccumulate(tag, totals[v], vsplat(factor), vload(row + v * LANES))


cdef inline void compute_panel(
    SemiringType* tag, int width, const int32_t* active, Py_ssize_t n_active, const double* previous,
    const double* weights, Py_ssize_t offset, ColumnOutput output,
) noexcept nogil:
    """Compute `width` vectors of targets from the sources in `active`, or from the first `n_active` if it is NULL."""
    cdef vec totals[PANEL]
    cdef vec odd_totals[PANEL]  # a second set of accumulators hides the latency
    cdef Py_ssize_t i, source
    cdef int v
    for v in range(width):
        totals[v] = odd_totals[v] = vsplat(get_zero(tag))
    for i in range(n_active // 2):
        source = 2 * i if active == NULL else active[2 * i]
        add_row(tag, width, totals, previous[source], weights + source * width * LANES)
        source = 2 * i + 1 if active == NULL else active[2 * i + 1]
        add_row(tag, width, odd_totals, previous[source], weights + source * width * LANES)
    if n_active % 2:
        source = n_active - 1 if active == NULL else active[n_active - 1]
        add_row(tag, width, odd_totals, previous[source], weights + source * width * LANES)
    for v in range(width):
        store_vector(tag, output, offset + v * LANES, vplus(tag, totals[v], odd_totals[v]))


cdef inline void compute_dense_column(
    SemiringType* tag, PackedWeights packed, const double* weights, const int32_t* active, Py_ssize_t n_active,
    const double* previous, ColumnOutput output,
) noexcept nogil:
    cdef Py_ssize_t offset = 0, stride = packed.stride, m = packed.n_states
    while stride - offset >= PANEL * LANES:
        compute_panel(tag, PANEL, active, n_active, previous, weights + offset * m, offset, output)
        offset += PANEL * LANES
    if stride - offset == LANES:
        compute_panel(tag, 1, active, n_active, previous, weights + offset * m, offset, output)
    elif stride - offset == 2 * LANES:
        compute_panel(tag, 2, active, n_active, previous, weights + offset * m, offset, output)
    elif stride - offset == 3 * LANES:
        compute_panel(tag, 3, active, n_active, previous, weights + offset * m, offset, output)


cdef inline double compute_panel_bound(
    const int32_t* sources, Py_ssize_t n_tiles, const double* extremes, const double* previous
) noexcept nogil:
    """Return a lower bound on the MaxPlus total of every target in a panel, or -DBL_MAX if there is none."""
    cdef vec floor = vsplat(-DBL_MAX)
    cdef Py_ssize_t tile
    for tile in range(n_tiles):
        floor = vmax(floor, vadd(vload(previous + sources[tile]), vload(extremes + 2 * tile * LANES)))
    return vreduce_max(floor)


# A 1.8x speedup on forward-backward over a pitch tracker's band, and 3x on Viterbi, which also skips tiles.
cdef void compute_sparse_panels(
    SemiringType* tag, PackedWeights packed, const double* previous, ColumnOutput output
) noexcept nogil:
    """MaxPlus skips a tile that cannot reach the panel's lower bound. This is exact, since rounding is monotonic."""
    cdef const int32_t* sources = packed.layout.tile_sources
    cdef const double* weights = packed.weights + packed.layout.panel_offset
    cdef const double* extremes = packed.tile_extremes
    cdef const double* scores
    cdef const double* row
    cdef vec totals[PANEL]
    cdef vec odd_totals[PANEL]
    cdef vec floor, upper_bound
    cdef Panel panel
    cdef Py_ssize_t p, tile
    cdef int v, pair
    for p in range(packed.layout.n_panels):
        panel = packed.layout.panels[p]
        for v in range(PANEL):
            totals[v] = odd_totals[v] = vsplat(get_zero(tag))
        if SemiringType is MaxPlus:
            floor = vsplat(compute_panel_bound(sources, panel.n_tiles, extremes, previous))
        for tile in range(panel.n_tiles):
            scores = previous + sources[tile]
            if SemiringType is MaxPlus:
                upper_bound = vadd(vload(scores), vload(extremes + (2 * tile + 1) * LANES))
                if not vequal(vmax(upper_bound, floor), upper_bound):
                    continue
            for pair in range(LANES // 2):
                row = weights + (tile * LANES + 2 * pair) * PANEL * LANES
                add_row(tag, PANEL, totals, scores[2 * pair], row)
                add_row(tag, PANEL, odd_totals, scores[2 * pair + 1], row + PANEL * LANES)
        for v in range(PANEL):
            store_vector(tag, output, panel.target + v * LANES, vplus(tag, totals[v], odd_totals[v]))
        sources += panel.n_tiles
        weights += <Py_ssize_t>panel.n_tiles * LANES * PANEL * LANES
        if SemiringType is MaxPlus:
            extremes += 2 * LANES * panel.n_tiles


cdef inline double find_max(const double* column, Py_ssize_t stride) noexcept nogil:
    cdef vec largest = vload(column)
    cdef Py_ssize_t v
    for v in range(1, stride // LANES):
        largest = vmax(largest, vload(column + v * LANES))
    return vreduce_max(largest)


cdef inline double compute_dot_product(
    SemiringType* tag, const double* a, const double* b, Py_ssize_t stride
) noexcept nogil:
    cdef vec total = vtimes(tag, vload(a), vload(b))
    cdef Py_ssize_t v
    for v in range(1, stride // LANES):
        total = vaccumulate(tag, total, vload(a + v * LANES), vload(b + v * LANES))
    return vreduce(tag, total)


cdef inline void scale_column(SemiringType* tag, double* column, Py_ssize_t stride, double factor) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(stride // LANES):
        vstore(column + v * LANES, vtimes(tag, vload(column + v * LANES), vsplat(factor)))
