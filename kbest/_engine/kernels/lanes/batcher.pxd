from cpython.ref cimport PyObject

from kbest._engine.kernels.interface cimport LaneBatch
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk

cdef enum LaneTask:
    BEST_PATHS, LIKELIHOODS, POSTERIORS, COUNTS


cdef class LaneBatcher:
    cdef InputChunk inputs
    cdef PackedWeights packed
    cdef list owned_buffers
    cdef PyObject* buffers[MAX_LANES]      # a RowBuffer for each lane
    cdef Py_ssize_t lanes, estimated_ns
    cdef Py_ssize_t* pending               # indices of the inputs that can use lanes, longest first
    cdef Py_ssize_t n_pending, n_consumed
    cdef LaneBatch batch
    cdef Py_ssize_t lane_inputs[MAX_LANES]  # the index of the input in each lane of `batch`
    cdef Py_ssize_t n_occupied

    # Set `lane_inputs`, and `batch` except for its weights and results. Return False if no efficient batch remains.
    cdef bint load_next_batch(self) except -1 nogil


# Return a batcher for the inputs on `graph`. `packed` holds the graph's forward weights.
cdef LaneBatcher create_batcher(InputChunk inputs, Graph graph, PackedWeights packed, LaneTask task)
