"""The abstract base class of the SIMD kernels; see interface.pxd."""

from libc.stdint cimport uint8_t

from kbest._engine.kernels.plan cimport Plan
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.rows cimport RowBuffer, RowView
from kbest._engine.trellis.trellis cimport Trellis


cdef class Kernels:
    cdef bint subtract_row_maxima(self, RowBuffer buffer, bint exponentiate) noexcept nogil:
        pass

    cdef void advance_columns(
        self, PackedWeights packed, Trellis trellis, ScalingState* state, const RowView* rows, Py_ssize_t step,
        Py_ssize_t count, const double* previous, double* out, double* pre_emission,
    ) noexcept nogil:
        pass

    cdef void trace_back(
        self, PackedWeights packed, Trellis trellis, Py_ssize_t top, Py_ssize_t bottom, const double* column,
        bint track_costs, SpeculativeTraceback* result, uint8_t* states,
    ) noexcept nogil:
        pass

    cdef bint normalise_posteriors(self, PackedWeights packed, Trellis trellis, ColumnBlock* block) noexcept nogil:
        pass

    cdef void sum_labels(
        self, Plan plan, Py_ssize_t stride, const ColumnBlock* block, Py_ssize_t n_labels, double* scratch, double* out
    ) noexcept nogil:
        pass

    cdef void count_edges(
        self, PackedWeights packed, Trellis trellis, ColumnBlock* block, double weight, double* edges
    ) noexcept nogil:
        pass

    cdef void count_steps(
        self, PackedWeights packed, Trellis trellis, const ColumnBlock* block, double weight, double* scratch,
        double* steps,
    ) noexcept nogil:
        pass

    cdef void count_symbols(
        self, Trellis trellis, const ColumnBlock* block, double weight, double* table
    ) noexcept nogil:
        pass

    cdef void decode_lanes(self, PackedWeights packed, LaneBatch* batch, uint8_t** states) noexcept nogil:
        pass

    cdef bint run_lane_passes(self, PackedWeights packed, PackedWeights backward, LaneBatch* batch) noexcept nogil:
        pass

    cdef void add_lane_counts(self, PackedWeights packed, LaneBatch* batch, double* edges, double* ends) noexcept nogil:
        pass

    cdef void copy_rows(
        self, const double* rows, Py_ssize_t step, double* out, Py_ssize_t out_step, Py_ssize_t count, Py_ssize_t width
    ) noexcept nogil:
        pass

    cdef void advance_layers(
        self, PackedWeights layered, Trellis trellis, ScalingState* state, Py_ssize_t t, const double* row,
        const double* forward, double scale, Py_ssize_t n_layers, const double* previous, double* out,
        double* pre_emission, double* masses, double* scratch,
    ) noexcept nogil:
        pass
