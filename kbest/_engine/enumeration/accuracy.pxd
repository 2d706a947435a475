from libc.stdint cimport int32_t

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis


# Return `graph` with all its edges and initial states scoring 0, or None if it is time-varying. The result is cached.
cdef Graph get_zero_weight_graph(Graph graph)


cdef class AccuracySearch:               # reusable across inputs and graphs
    cdef Trellis trellis
    cdef CheckpointedTable table         # None while the relaxed solution is verified by its score
    cdef RecursionDriver relaxed_driver  # None in the pass over feasible edges
    cdef const double* gains             # (n, labels)
    cdef double* rows                    # the gains of a few positions by state; -inf in a cell that no path reaches
    cdef double* sums           # (block + 1, stride) the best gain up to each cell, from the column before the block on
    cdef double* checkpoints             # (blocks, stride) the column before each block
    cdef int32_t* run_ends               # (m,) the end of the run of states with the same label as each state
    cdef Py_ssize_t stride, block_length, start, estimated_ns

    # Call this before each `decode_labels`.
    cdef int bind_trellis(self, Trellis trellis, Graph zero_weight_graph) except -1
    # Write the label index at each position to `labels`. `log_z` may be any upper bound on log Z.
    cdef int decode_labels(self, const double* gains, double log_z, int32_t* labels) except -1 nogil
