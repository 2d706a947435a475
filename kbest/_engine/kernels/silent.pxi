# The silent states of a column. Their sources are in the same column, so they form a dependency chain.

from kbest._engine.kernels.plan cimport SilentChain, is_scanned
from kbest._engine.kernels.simd cimport LANES, vec, vfma, vload, vmul, vslide, vsplat, vstore
from kbest._engine.kernels.weights cimport PackedWeights


cdef inline void propagate_chain(
    SemiringType* tag, SilentChain chain, const double* weights, double* column
) noexcept nogil:
    cdef Py_ssize_t step = chain.step, direction = 1 if step > 0 else -1, _
    cdef double* cell = column + chain.source
    cdef double value = cell[0], current
    weights += chain.weight
    # Two links per iteration shorten the dependency chain. This is exact in MaxPlus, since rounding is monotonic.
    for _ in range(0 if SemiringType is LogSum else chain.n_links // 2):
        value, current = multiply_scores(tag, value, weights[0]), cell[step]
        cell[step] = add_scores(tag, value, current)
        cell += 2 * step
        current = add_scores(tag, multiply_scores(tag, current, weights[direction]), cell[0])
        value = cell[0] = add_scores(tag, multiply_scores(tag, value, weights[direction]), current)
        weights += 2 * direction
    for _ in range(chain.n_links if SemiringType is LogSum else chain.n_links % 2):
        cell += step
        value = cell[0] = add_scores(tag, multiply_scores(tag, value, weights[0]), cell[0])
        weights += direction


cdef inline vec shift_lanes(int step, vec before, vec current, int lag) noexcept nogil:
    """Return the value `lag` links before each lane."""
    return vslide(before, current, LANES - lag) if step > 0 else vslide(current, before, lag)


cdef inline void scan_chain(int step, SilentChain chain, const double* weights, double* column) noexcept nogil:
    """A SIMD prefix scan for SumProduct. It multiplies weights together, which would change the rounding in MaxPlus.

    Each round doubles the number of links in a lane's sum and weight product. After the last round, a lane depends only
    on the same lane of the previous vector. Lanes outside the chain have zero weight, and are unchanged.
    """
    cdef Py_ssize_t offset = chain.source & -LANES, last = (chain.source + step * chain.n_links) & -LANES
    cdef vec earlier_sums[3]  # of the previous vector, by round
    cdef vec earlier_products[3]
    cdef vec sums, products, done = vsplat(0), shifted
    cdef int rounds = 1 if LANES == 2 else 2 if LANES == 4 else 3, i
    weights += chain.weight - (chain.source + step - offset)
    for i in range(rounds):
        earlier_sums[i] = earlier_products[i] = vsplat(0)
    while offset != last + step * LANES:
        sums, products = vload(column + offset), vload(weights)
        for i in range(rounds):
            shifted, earlier_sums[i] = shift_lanes(step, earlier_sums[i], sums, 1 << i), sums
            sums = vfma(shifted, products, sums)
            shifted = shift_lanes(step, earlier_products[i], products, 1 << i) if i else vload(weights - step)
            products, earlier_products[i] = vmul(shifted, products), products
        done = vfma(done, products, sums)
        vstore(column + offset, done)
        offset += step * LANES
        weights += step * LANES


cdef void compute_silent_states(SemiringType* tag, PackedWeights packed, double* column) noexcept nogil:
    """Compute the silent states of a column whose emitting states are complete."""
    cdef ColumnOutput output = ColumnOutput(NULL, 0, NULL, column)
    cdef SilentChain chain
    cdef Py_ssize_t c
    run_plan(tag, True, packed.layout.silent, packed.weights + packed.layout.silent_offset, column, output)
    for c in range(packed.layout.n_chains):
        chain = packed.layout.chains[c]
        if SemiringType is not SumProduct or not is_scanned(chain):
            propagate_chain(tag, chain, packed.weights, column)
        elif chain.step > 0:
            scan_chain(1, chain, packed.weights, column)
        else:
            scan_chain(-1, chain, packed.weights, column)
