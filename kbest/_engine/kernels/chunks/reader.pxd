# Reads the rows of one trellis at a different position in each lane.

cimport cython
from cpython.ref cimport PyObject

from kbest._engine.kernels.chunks.interface cimport ChunkKernels, LaneRows
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis


@cython.final
cdef class LaneReader:                     # serves one thread
    cdef ChunkKernels kernels
    cdef Trellis trellis
    cdef Py_ssize_t n_lanes
    cdef bint is_linear                    # symbols are read as probabilities
    cdef Py_ssize_t starts[MAX_LANES]      # the position of offset 0 in each lane; the caller sets it
    cdef LaneRows rows
    cdef const double* symbol_rows[256]
    cdef list owned_buffers
    cdef PyObject* buffers[MAX_LANES]      # a RowBuffer for each lane
    cdef dict blocks                       # the blocks of computed scores, by start; adjacent lanes share them

    # Point `rows` at `count` positions from `offset`. They must lie within one multiple of LOG_PERIOD and the next.
    cdef int read_rows(self, Py_ssize_t offset, Py_ssize_t count) except -1 nogil
    # Release the computed scores outside positions `start` to `stop`.
    cdef int retain_blocks(self, Py_ssize_t start, Py_ssize_t stop) except -1


cdef ChunkKernels get_chunk_kernels()
# Return whether the chunk kernels can read the graph and the scores of `trellis`, apart from its number of states.
cdef bint supports_lanes(Trellis trellis) noexcept nogil
# Write the log weights as (m, m) [target, source], with -inf where there is no edge.
cdef void fill_dense_weights(Graph graph, double* weights) noexcept nogil
