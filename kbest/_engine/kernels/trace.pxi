# Viterbi traceback for small dense graphs. The best edge is unpredictable and each step depends on the previous one, so
# these loops are branch-free and minimise the work that depends on the current state. On a long input's best path, each
# is 1.7-2.1x faster than the next more general one.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.kernels.interface cimport SpeculativeTraceback
from kbest._engine.kernels.simd cimport (
    LANES, find_first_equal, vadd, vec, vload, vmax, vmin, vselect_above, vsplat, vstore, vsub,
)
from kbest._engine.kernels.weights cimport MAX_SQUARE_STATES, PackedWeights
from kbest._engine.trellis.scores cimport RowIndex, get_row_index
from kbest._engine.trellis.trellis cimport Trellis, get_active_states

cdef enum:
    MAX_TARGETS = 8


cdef inline void trace_back(
    PackedWeights packed, Trellis trellis, Py_ssize_t top, Py_ssize_t bottom, const double* column, bint track_costs,
    SpeculativeTraceback* result, uint8_t* states,
) noexcept nogil:
    if packed.n_states == 2:
        trace_two_states(packed, top, bottom, column, track_costs, result, states)
    elif packed.n_states > MAX_TARGETS:
        trace_by_rows(packed, top, bottom, column, track_costs, result, states)
    elif get_active_states(trellis) != NULL:
        trace_all_targets(packed, trellis, True, top, bottom, column, track_costs, result, states)
    else:
        trace_all_targets(packed, trellis, False, top, bottom, column, track_costs, result, states)


cdef inline void trace_two_states(
    PackedWeights packed, Py_ssize_t top, Py_ssize_t bottom, const double* column, bint track_costs,
    SpeculativeTraceback* result, uint8_t* states,
) noexcept nogil:
    cdef Py_ssize_t stride = packed.stride, t
    cdef const double* incoming = packed.square
    cdef double a = incoming[0], b = incoming[1], c = incoming[stride], d = incoming[stride + 1]
    cdef double min_cost = result.min_cost
    cdef unsigned state = result.predecessor, pointers
    for t in range(top, bottom - 1, -1):
        states[t] = state
        pointers = (column[1] + b > column[0] + a) + 2 * (column[1] + d > column[0] + c)
        if track_costs:
            min_cost = min(
                min_cost, fabs((column[0] + incoming[state * stride]) - (column[1] + incoming[state * stride + 1]))
            )
        state = pointers >> state & 1
        column -= stride
    result.predecessor, result.min_cost = state, min_cost


cdef inline void trace_all_targets(
    PackedWeights packed, Trellis trellis, bint by_symbol, Py_ssize_t top, Py_ssize_t bottom, const double* column,
    bint track_costs, SpeculativeTraceback* result, uint8_t* states,
) noexcept nogil:
    """Compute every state's back pointer, which is independent of the current state, and then select one."""
    cdef Py_ssize_t stride = LANES if LANES == MAX_TARGETS else packed.stride, count = packed.n_states, t, v, i, source
    cdef const double* weights = packed.weights
    cdef const int64_t* active_indptr = get_active_states(trellis).indptr if by_symbol else NULL
    cdef const int32_t* active_states = get_active_states(trellis).states if by_symbol else NULL
    cdef const int32_t* active
    cdef RowIndex symbols = trellis.matrix.rows
    cdef int64_t pointers[MAX_TARGETS]
    cdef double gaps[MAX_TARGETS]
    cdef double min_cost = result.min_cost
    cdef Py_ssize_t state = result.predecessor
    cdef vec best, second_best, score, pointer
    for t in range(top, bottom - 1, -1):
        states[t] = state
        if by_symbol:
            i = get_row_index(&symbols, t - 1)
            active, count = active_states + active_indptr[i], active_indptr[i + 1] - active_indptr[i]
        for v in range(stride // LANES):
            best = second_best = vsplat(-INFINITY)
            pointer = vsplat(0)
            for i in range(count):
                source = active[i] if by_symbol else i
                score = vadd(vsplat(column[source]), vload(weights + source * stride + v * LANES))
                pointer = vmax(pointer, vselect_above(vsplat(ENCODED_INDICES[source]), score, best))
                if track_costs:
                    second_best = vmax(second_best, vmin(score, best))
                best = vmax(best, score)
            vstore(<double*>pointers + v * LANES, pointer)
            if track_costs:
                vstore(gaps + v * LANES, vsub(best, second_best))
        if track_costs:
            min_cost = min(min_cost, gaps[state])
        state = <uint8_t>pointers[state]
        column -= stride
    result.predecessor, result.min_cost = state, min_cost


cdef double ENCODED_INDICES[MAX_TARGETS]  # ascending doubles whose low byte is their index
ENCODED_INDICES[:] = [2.0 ** 52 + index for index in range(MAX_TARGETS)]


cdef inline void trace_by_rows(
    PackedWeights packed, Py_ssize_t top, Py_ssize_t bottom, const double* column, bint track_costs,
    SpeculativeTraceback* result, uint8_t* states,
) noexcept nogil:
    cdef Py_ssize_t stride = packed.stride, state = result.predecessor, t, v
    cdef double scores[MAX_SQUARE_STATES]
    cdef const double* incoming
    cdef double best
    for t in range(top, bottom - 1, -1):
        states[t], incoming = state, packed.square + state * stride
        for v in range(stride // LANES):
            vstore(scores + v * LANES, vadd(vload(column + v * LANES), vload(incoming + v * LANES)))
        best = find_max(scores, stride)
        state = find_first_equal(scores, stride, best)
        if track_costs:
            scores[state] = -INFINITY
            result.min_cost = min(result.min_cost, best - find_max(scores, stride))
        column -= stride
    result.predecessor = state
