# A left-to-right graph in the layout of the passes that compute a band; see band.pyx.

cimport cython
from libc.stdint cimport int32_t, int64_t

from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    N_DIAGONALS = 3                        # edges that advance by 0, 1 or 2 states are stored densely
    BAND_BLOCK = 8                         # the states that are updated together: the maximum number of lanes


cdef struct LongEdge:                      # an edge that advances by at least N_DIAGONALS states
    int32_t source, target
    double weight


@cython.final
cdef class DiagonalGraph:                  # one direction. The backward one is mirrored: its state j is m - 1 - j
    cdef Py_ssize_t stride                 # m rounded up to a multiple of BAND_BLOCK
    cdef double* weights                   # (N_DIAGONALS, stride) [d, j] is the weight of the edge j - d -> j, or -inf
    cdef double* entry                     # (stride,) the weights of the first state of a pass
    cdef double* exit                      # (stride,) and of the last
    # By block: the last block up to it that has a nonzero weight on the first two diagonals, or -1.
    cdef int32_t* weighted_blocks
    cdef int32_t* columns                  # (stride,) each state's column of the matrix
    # A position's scores are read into a *row of pairs*, so that one load serves two adjacent states. It has each
    # distinct pair of columns once.
    cdef int32_t* pair_offsets             # (stride / 2,) the index in that row of the states 2i and 2i + 1
    cdef int32_t* row_columns              # (row_length,) the column at each index of that row
    cdef Py_ssize_t row_length
    cdef LongEdge* long_edges              # by ascending source
    cdef int64_t* long_indptr              # (m + 1,) the offset of each source's long edges


@cython.final
cdef class BandGraph:
    cdef DiagonalGraph forward, backward
    cdef double* steps_left                # (m,) the minimum steps to the end from this or a lower state
    cdef double min_steps                  # of a complete path
    cdef double max_weight, max_start, max_end
    # An edge is *ambiguous* if its target reads the same symbol as another successor of its source, or if it enters or
    # leaves a state that reads the row maximum. A self-loop is never ambiguous.
    cdef Py_ssize_t n_ambiguous_sources
    cdef Py_ssize_t max_ambiguous_degree


cdef class BandStep:                       # one subclass per instruction set; see band_steps/step.pxi
    # Advance `column` by one position along the diagonals, in place, for the states from `low` to `high`. It may also
    # write the states up to the enclosing multiples of BAND_BLOCK. `row` is a row of pairs. Return their maximum.
    cdef double advance_column(
        self, DiagonalGraph graph, double* column, const double* row, Py_ssize_t low, Py_ssize_t high, bint is_sum
    ) noexcept nogil


# Return the cached BandGraph of a trellis with shared columns, or None unless its edges all lead left to right.
cdef BandGraph get_band_graph(Trellis trellis)
