# The body of baseline.pyx, avx2.pyx and avx512.pyx, which differ only in their compiler flags.

from kbest._engine.kernels.chunks.interface cimport (
    TARGETS_PER_WORD, ChunkKernels, LaneRows, SumLanes, TracebackLanes, ViterbiLanes,
)
from kbest._engine.kernels.simd cimport begin_underflow_check, end_underflow_check, vreduce_max, vsplat

include "../semiring.pxi"
include "rows.pxi"
include "viterbi.pxi"
include "sums.pxi"


# The arguments of each kernel that is specialized for the number of states.
cdef struct ViterbiCall:
    ViterbiLanes* lanes
    const LaneRows* rows
    double* pointers
    double* gaps

cdef struct AdvanceCall:
    SumLanes* lanes
    const LaneRows* rows
    Py_ssize_t count
    bint backward
    double* emissions
    double* columns

cdef struct PosteriorCall:
    SumLanes* lanes
    Py_ssize_t count
    double* emissions
    const double* columns
    double** outputs

cdef struct ProductCall:
    Py_ssize_t count
    const double* left
    const double* right
    double* products

ctypedef fused KernelCall:
    ViterbiCall
    AdvanceCall
    PosteriorCall
    ProductCall


cdef inline void run_kernel(int m, KernelCall call) noexcept nogil:
    if KernelCall is ViterbiCall:
        dispatch_rows(m, call.lanes, call.rows, call.pointers, call.gaps)
    elif KernelCall is AdvanceCall:
        load_emissions(m, call.lanes, call.rows, call.count, call.backward, call.emissions)
        advance_segment(m, call.lanes, call.count, call.emissions, call.columns)
    elif KernelCall is PosteriorCall:
        compute_segment_posteriors(m, call.lanes, call.count, call.emissions, call.columns, call.outputs)
    else:
        add_outer_products(m, call.count, call.left, call.right, call.products)


cdef inline void dispatch_states(int m, KernelCall call) noexcept nogil:
    """Pass a small m as a constant, so that the loops over states are unrolled."""
    if m == 2:
        run_kernel(2, call)
    elif m == 3:
        run_kernel(3, call)
    elif m == 4:
        run_kernel(4, call)
    elif m == 5:
        run_kernel(5, call)
    elif m == 6:
        run_kernel(6, call)
    elif m == 7:
        run_kernel(7, call)
    elif m <= 8 or KernelCall is ViterbiCall:
        run_kernel(8, call)
    else:
        run_kernel(m, call)


cdef class VectorChunkKernels(ChunkKernels):
    cdef void advance_viterbi(
        self, ViterbiLanes* lanes, const LaneRows* rows, double* pointers, double* gaps
    ) noexcept nogil:
        cdef ViterbiCall call = ViterbiCall(lanes, rows, pointers, gaps)
        dispatch_states(lanes.n_states, call)

    cdef void trace_back(
        self, Py_ssize_t n_states, TracebackLanes* lanes, const double* pointers, const double* gaps
    ) noexcept nogil:
        if n_states <= TARGETS_PER_WORD:
            trace_period(1, n_states, lanes, pointers, gaps)
        else:
            trace_period(2, n_states, lanes, pointers, gaps)

    cdef void advance_sums(
        self, SumLanes* lanes, const LaneRows* rows, Py_ssize_t count, bint backward, double* emissions, double* columns
    ) noexcept nogil:
        cdef AdvanceCall call = AdvanceCall(lanes, rows, count, backward, emissions, columns)
        cdef unsigned saved = begin_underflow_check()
        dispatch_states(lanes.n_states, call)
        lanes.underflowed |= end_underflow_check(saved)

    cdef void compute_posteriors(
        self, SumLanes* lanes, Py_ssize_t count, double* emissions, const double* columns, double** outputs
    ) noexcept nogil:
        cdef PosteriorCall call = PosteriorCall(lanes, count, emissions, columns, outputs)
        cdef unsigned saved = begin_underflow_check()
        dispatch_states(lanes.n_states, call)
        lanes.underflowed |= end_underflow_check(saved)

    cdef void add_outer_products(
        self, Py_ssize_t n_states, Py_ssize_t count, const double* left, const double* right, double* products
    ) noexcept nogil:
        cdef ProductCall call = ProductCall(count, left, right, products)
        cdef unsigned saved = begin_underflow_check()
        dispatch_states(n_states, call)
        end_underflow_check(saved)

    cdef void exponentiate(self, double* values, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            values[i] = vreduce_max(vexp(vsplat(values[i])))
