# The forward pass, and the base class of forward-backward consumers; forward.pyx explains the underflow check.

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.interface cimport ColumnBlock
from kbest._engine.kernels.lanes.batcher cimport LaneBatcher, LaneTask
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.trellis cimport Trellis

cdef double FLOOR  # added to every cell by a scaled pass that gives an upper bound

# Whether a lower and an upper bound on log Z agree up to rounding.
cdef bint is_bound_tight(double lower, double upper, Py_ssize_t length) noexcept nogil
# Fill `table` with forward sums, scaled if that is accurate and otherwise in log space. Return log Z without the score
# offset. `upper_table` is scratch for the upper bound; `n_seeks` is as for CheckpointedTable.prepare_pass.
cdef double run_forward(
    CheckpointedTable table, CheckpointedTable upper_table, Trellis trellis, Py_ssize_t n_seeks
) except? -1 nogil
cdef double run_log_forward(CheckpointedTable table, Trellis trellis, Py_ssize_t n_seeks) except? -1 nogil
# Whether a filled table has suffered a loss of precision; see kernels/failure.pxd.
cdef bint has_lost_precision(CheckpointedTable table, Trellis trellis) except -1 nogil
cdef Py_ssize_t get_max_column_width(Trellis trellis) noexcept nogil


cdef class ForwardBackward:  # a subclass consumes the posteriors
    cdef CheckpointedTable table
    cdef RecursionDriver backward
    cdef double* columns

    # Call `consume_block` on each block in descending order, and return log Z: -inf if there is no path, NaN after a
    # loss of precision, and +inf if the consumed posteriors are unreliable and must be recomputed in log space.
    cdef double run_forward_backward(self, Trellis trellis, Py_ssize_t index, bint use_log_space) except? -1 nogil
    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil
    cdef Py_ssize_t get_min_block_start(self, Py_ssize_t stop) noexcept nogil  # of the block that ends at `stop`

    # Process the inputs that fit SIMD lanes, and mark them as done. Either array may be NULL.
    cdef LaneBatcher create_lane_batcher(self, InputChunk inputs, LaneTask task)
    cdef int run_lane_batches(self, LaneBatcher batcher, const double* weights, double* log_z_values) except -1 nogil
    cdef void set_output_buffers(self, LaneBatcher batcher) noexcept nogil  # for the posteriors
    cdef void consume_batch(self, LaneBatcher batcher) noexcept nogil
