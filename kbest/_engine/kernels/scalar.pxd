from libc.stdint cimport int64_t

from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis

# Compute column t from `previous`, which is NULL at the first step. In a backward pass, `graph` is the trellis's
# reversed graph and `edge_index` is its `order`; otherwise `edge_index` is NULL. Each column stores the Window of its
# position. `pre_emission` is as in Kernels.advance_columns.
cdef void compute_scalar_column(
    PackedWeights packed, Graph graph, const int64_t* edge_index, Trellis trellis, Py_ssize_t t, const double* previous,
    double* out, double* pre_emission,
) noexcept nogil
