# Consumers of the state posteriors in the E step. expected_counts.pyx counts the edges itself.

from kbest._engine.kernels.interface cimport ColumnBlock, Kernels
from kbest._engine.kernels.lanes.batcher cimport LaneBatcher
from kbest._engine.trellis.trellis cimport Trellis


cdef class EmissionCounts:
    cdef bint supports_lanes

    # Reset the counts, because an input must be recomputed in log space.
    cdef int restart(self) except -1
    # Add the posteriors of one block of an input, times `weight`. Blocks arrive in descending position order.
    cdef int add_block(
        self, Kernels kernels, Trellis trellis, Py_ssize_t input_index, const ColumnBlock* block, double weight
    ) except -1 nogil
    # Set the output buffer of each lane. `first` is the index of the chunk's first input.
    cdef void set_output_buffers(self, LaneBatcher batcher, Py_ssize_t first) noexcept nogil
