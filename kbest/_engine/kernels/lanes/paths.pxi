# Viterbi decoding of a lane batch; see forward.pxi.

from libc.math cimport INFINITY
from libc.stdint cimport uint8_t

from kbest._engine.kernels.interface cimport LaneBatch
from kbest._engine.kernels.simd cimport LANES, vec, vload, vsplat, vstore
from kbest._engine.kernels.weights cimport PackedWeights


cdef void decode_lanes(PackedWeights packed, LaneBatch* batch, uint8_t** states) noexcept nogil:
    cdef Py_ssize_t m = packed.n_states, stride = packed.stride, t, lane, i, state
    # Local copies, which the byte stores cannot alias.
    cdef const double* square = packed.square if packed.weights != NULL else NULL
    cdef Py_ssize_t lengths[LANES]
    cdef const double* rows[LANES]
    cdef double sources[LANES]
    cdef double scores[LANES]
    cdef vec best, source, score
    run_lane_forward(<MaxPlus*>NULL, packed, batch, False, batch.scores)
    for lane in range(LANES):
        rows[lane], lengths[lane] = packed.exit, batch.lengths[lane]
    for t in range(batch.lengths[0] - 1, -1, -1):
        transpose_to_lanes(rows, m, batch.emissions)
        best, source = vsplat(-INFINITY), vsplat(0)
        for i in range(m):
            score = vadd(vload(batch.forward + (t * m + i) * LANES), vload(batch.emissions + i * LANES))
            source, best = vmax(source, vselect_above(vsplat(i), score, best)), vmax(best, score)
        vstore(sources, source)
        vstore(scores, best)
        for lane in range(LANES):
            if t < lengths[lane]:
                state = <Py_ssize_t>sources[lane]
                states[lane][t] = <uint8_t>state
                if square != NULL:
                    rows[lane] = square + state * stride
                elif t:
                    rows[lane] = batch.steps[lane].weights + (t - 1) * batch.steps[lane].stride + state * m
                if t == lengths[lane] - 1:
                    batch.scores[lane] = scores[lane] + 0.0
