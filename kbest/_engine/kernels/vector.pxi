# The body of baseline.pyx, avx2.pyx and avx512.pyx, which differ only in their compiler flags.

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from kbest._engine.kernels.interface cimport ColumnBlock, Kernels, LaneBatch, ScalingState, SpeculativeTraceback
from kbest._engine.kernels.plan cimport Plan
from kbest._engine.kernels.simd cimport begin_underflow_check, end_underflow_check, vstore_partial
from kbest._engine.kernels.weights cimport MAX_PLUS, SUM_PRODUCT, PackedWeights
from kbest._engine.trellis.rows cimport RowBuffer, RowView
from kbest._engine.trellis.trellis cimport Trellis

include "semiring.pxi"
include "column.pxi"
include "silent.pxi"
include "rows.pxi"
include "advance.pxi"
include "trace.pxi"
include "join.pxi"
include "lanes/forward.pxi"
include "lanes/sparse.pxi"
include "lanes/paths.pxi"
include "lanes/sums.pxi"


cdef class VectorKernels(Kernels):
    cdef bint subtract_row_maxima(self, RowBuffer buffer, bint exponentiate) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        if exponentiate:
            subtract_row_maxima(<SumProduct*>NULL, buffer)
        else:
            subtract_row_maxima(<LogSum*>NULL, buffer)
        return end_underflow_check(saved) and exponentiate

    cdef void advance_columns(
        self, PackedWeights packed, Trellis trellis, ScalingState* state, const RowView* rows, Py_ssize_t step,
        Py_ssize_t count, const double* previous, double* out, double* pre_emission,
    ) noexcept nogil:
        if packed.semiring == MAX_PLUS:
            advance_columns(<MaxPlus*>NULL, packed, trellis, state, rows[0], step, count, previous, out, NULL)
            return
        cdef unsigned saved = begin_underflow_check()
        if packed.semiring == SUM_PRODUCT:
            advance_columns(
                <SumProduct*>NULL, packed, trellis, state, rows[0], step, count, previous, out, pre_emission
            )
        else:
            advance_columns(<LogSum*>NULL, packed, trellis, state, rows[0], step, count, previous, out, pre_emission)
        state.underflowed |= end_underflow_check(saved) and packed.semiring == SUM_PRODUCT

    cdef void trace_back(
        self, PackedWeights packed, Trellis trellis, Py_ssize_t top, Py_ssize_t bottom, const double* column,
        bint track_costs, SpeculativeTraceback* result, uint8_t* states,
    ) noexcept nogil:
        if track_costs:
            trace_back(packed, trellis, top, bottom, column, True, result, states)
        else:
            trace_back(packed, trellis, top, bottom, column, False, result, states)

    cdef bint normalise_posteriors(self, PackedWeights packed, Trellis trellis, ColumnBlock* block) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        cdef bint is_reliable
        if packed.semiring != SUM_PRODUCT:
            is_reliable = normalise_posteriors(<LogSum*>NULL, block.stride, packed, trellis, block)
        elif packed.stride == LANES:
            is_reliable = normalise_posteriors(<SumProduct*>NULL, LANES, packed, trellis, block)
        else:
            is_reliable = normalise_posteriors(<SumProduct*>NULL, block.stride, packed, trellis, block)
        end_underflow_check(saved)
        return is_reliable

    cdef void sum_labels(
        self, Plan plan, Py_ssize_t stride, const ColumnBlock* block, Py_ssize_t n_labels, double* scratch, double* out
    ) noexcept nogil:
        cdef Py_ssize_t size = plan.n_blocks * LANES, i
        cdef ColumnOutput output = ColumnOutput(scratch + size, 0, NULL, scratch)
        for i in range(size):
            scratch[size + i] = 1
        for i in range(block.count):
            run_plan(<SumProduct*>NULL, False, plan, plan.ones, block.pre_emission + i * stride, output)
            memcpy(out + (block.start + block.count - 1 - i) * n_labels, scratch, n_labels * sizeof(double))

    cdef void count_edges(
        self, PackedWeights packed, Trellis trellis, ColumnBlock* block, double weight, double* edges
    ) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        if packed.semiring == SUM_PRODUCT and packed.stride == LANES:
            count_edges(<SumProduct*>NULL, LANES, packed, trellis, block, weight, edges)
        elif packed.semiring == SUM_PRODUCT:
            count_edges(<SumProduct*>NULL, packed.stride, packed, trellis, block, weight, edges)
        else:
            count_edges(<LogSum*>NULL, packed.stride, packed, trellis, block, weight, edges)
        end_underflow_check(saved)

    cdef void count_steps(
        self, PackedWeights packed, Trellis trellis, const ColumnBlock* block, double weight, double* scratch,
        double* steps,
    ) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        if packed.semiring == SUM_PRODUCT:
            count_steps(<SumProduct*>NULL, packed, trellis, block, weight, scratch, steps)
        else:
            count_steps(<LogSum*>NULL, packed, trellis, block, weight, scratch, steps)
        end_underflow_check(saved)

    cdef void count_symbols(
        self, Trellis trellis, const ColumnBlock* block, double weight, double* table
    ) noexcept nogil:
        if trellis.graph.stride == LANES:
            count_symbols(LANES, trellis, block[0], weight, table)
        else:
            count_symbols(trellis.graph.stride, trellis, block[0], weight, table)

    cdef void advance_layers(
        self, PackedWeights layered, Trellis trellis, ScalingState* state, Py_ssize_t t, const double* row,
        const double* forward, double scale, Py_ssize_t n_layers, const double* previous, double* out,
        double* pre_emission, double* masses, double* scratch,
    ) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        if layered.semiring == SUM_PRODUCT:
            advance_layers(
                <SumProduct*>NULL, layered, trellis, state, t, row, forward, scale, n_layers, previous, out,
                pre_emission, masses, scratch,
            )
        else:
            advance_layers(
                <LogSum*>NULL, layered, trellis, state, t, row, forward, scale, n_layers, previous, out, pre_emission,
                masses, scratch,
            )
        end_underflow_check(saved)

    cdef void decode_lanes(self, PackedWeights packed, LaneBatch* batch, uint8_t** states) noexcept nogil:
        decode_lanes(packed, batch, states)

    cdef bint run_lane_passes(self, PackedWeights packed, PackedWeights backward, LaneBatch* batch) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        cdef bint is_reliable = run_lane_passes(packed, backward, batch)
        return not end_underflow_check(saved) and is_reliable

    cdef void add_lane_counts(self, PackedWeights packed, LaneBatch* batch, double* edges, double* ends) noexcept nogil:
        cdef unsigned saved = begin_underflow_check()
        add_lane_counts(packed, batch, edges, ends)
        end_underflow_check(saved)

    cdef void copy_rows(
        self, const double* rows, Py_ssize_t step, double* out, Py_ssize_t out_step, Py_ssize_t count, Py_ssize_t width
    ) noexcept nogil:
        cdef Py_ssize_t n_full = width // LANES * LANES, v, _
        for _ in range(count):
            for v in range(width // LANES):
                vstore(out + v * LANES, vload(rows + v * LANES))
            if n_full < width:
                vstore_partial(out + n_full, vload_partial(rows + n_full, width - n_full), width - n_full)
            rows += step
            out += out_step
