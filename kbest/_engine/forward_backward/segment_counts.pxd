from libc.stdint cimport int32_t

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.trellis cimport Trellis


cdef class CountLayers:                  # reusable across the inputs of one graph
    cdef object layers                   # the graph's LayerPair
    cdef CheckpointedTable table, upper_table
    cdef double log_z                    # without the trellis's score offset
    cdef RecursionDriver driver          # fetches the rows, and holds the scratch of `layered`
    cdef PackedWeights layered, unlayered
    cdef Py_ssize_t size                 # of a layer
    cdef Py_ssize_t min_count, n_layers  # the count of the first active layer, and the number of active layers
    cdef Py_ssize_t n_skipped            # pruned layers at the start of the arrays
    # Layer i begins at (i + 1) * size, with a zero-probability layer on either side of the active ones.
    cdef double* previous
    cdef double* current
    cdef double* pre_emission
    cdef double* masses
    cdef double* scratch

    # Fill `table` and set `log_z`. Bind `table` to the graph in SUM_PRODUCT before releasing the GIL.
    cdef int run_forward_pass(self, Trellis trellis) except -1 nogil
    # After the forward pass, write P(first label, count) to the dynamic array `joint`, and return its number of counts.
    # `layered_steps` is the result of `layers.with_layer_weights`. It may be called for several tolerances.
    cdef Py_ssize_t count_segments(
        self, Trellis trellis, Trellis layered_steps, int32_t label, double tolerance, double** joint
    ) except -1 nogil
