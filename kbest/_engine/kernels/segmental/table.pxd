# The Viterbi table of a semi-Markov model, with two scores per position and model state.
#
# It replaces the CheckpointedTable of the expanded graph (see trellis/expanded.pxd) in a traceback, which reads scores
# only at the end of a segment. The score of a cell inside a segment is recomputed from that at the segment's start.

from kbest._engine.kernels.segmental.interface cimport SegmentPass
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport EdgeList, Trellis


cdef class SegmentTable:                   # reusable for the inputs of one graph
    cdef Graph graph
    cdef SegmentPass state
    cdef double* survival                  # by emitting state of the graph: the sum of the weights along its run
    cdef double* shifts                    # by block: the offset that is subtracted from its first row of emissions
    cdef double* column                    # by state of the graph; START is last
    cdef Py_ssize_t estimated_ns

    # Run the Viterbi pass, and return the best score without the trellis's score offset.
    cdef double run_pass(self, Trellis trellis) except? -1 nogil
    # Return a column in which the sources of `edges` are valid, up to a common offset, until the next call. This may
    # remove trailing edges that score more than `max_cost` below the best.
    cdef const double* get_source_scores(self, Trellis trellis, EdgeList* edges, double max_cost) except NULL nogil


# Return the table for an expanded trellis, which may be `previous`; or None if the kernel does not support its graph.
cdef SegmentTable get_segment_table(Trellis trellis, SegmentTable previous)
