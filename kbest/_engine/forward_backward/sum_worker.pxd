# Runs the scaled forward and backward recursions over chunks of one input. chunked_sums.pyx verifies the results.

cimport cython

from kbest._engine.kernels.chunks.interface cimport MAX_SUM_STATES, SumLanes
from kbest._engine.kernels.chunks.reader cimport LaneReader
from kbest._engine.trellis.trellis cimport Trellis


cdef enum Direction:
    FORWARD, BACKWARD

cdef enum:
    WARM_UP_STEP = 32                      # a warm-up is a multiple of this


@cython.final
cdef class ChunkRecords:                   # shared by the workers, each of which writes the records of its own chunks
    cdef Trellis trellis
    cdef Py_ssize_t n_states
    cdef double weights[2][MAX_SUM_STATES * MAX_SUM_STATES]  # by Direction: (m, m) [target, source]
    cdef double ends[2][MAX_SUM_STATES]    # by Direction: the start weights, and the end weights
    cdef double log_scale                  # subtracted from every path's score by those weights

    cdef Py_ssize_t warm_up, chunk_length
    cdef Py_ssize_t n_chunks               # the last one also takes the remainder of the input
    # By Direction, (n_chunks, m): the column that enters each chunk and the one that leaves it, up to a factor.
    # A forward column is that of a chunk's first position before its emissions, and a backward one that after them.
    cdef double* entering[2]
    cdef double* leaving[2]
    cdef double* gains                     # (n_chunks, 4): the growth of the forward sum, as the fields of SumLanes

    # These only change from False to True, so the final values do not depend on the order of the chunks.
    cdef bint underflowed, has_small_cell, has_no_path

    cdef int allocate_chunks(self, Py_ssize_t warm_up, Py_ssize_t chunk_length, bint has_backward) except -1


@cython.final
cdef class SumWorker:                      # serves one thread
    cdef ChunkRecords records
    cdef LaneReader reader
    cdef SumLanes lanes
    cdef double* emissions                 # (positions + 1, m, lanes) of one batch, like `columns`
    cdef double* columns
    cdef object posteriors                 # a buffer for the caller
    cdef Py_ssize_t estimated_ns

    # For each of `count` positions in `starts`, find after how many steps two different columns there become parallel.
    # The result is above `limit` if they do not.
    cdef int measure_coalescence(
        self, const Py_ssize_t* starts, Py_ssize_t count, Py_ssize_t limit, Py_ssize_t* lengths
    ) except -1 nogil
    # Compute chunks `first` to `stop`. If `speculates`, warm-ups first set their entering columns. `posteriors` is
    # (positions, m), or NULL for a forward pass. `products`, (m, m) or NULL, accumulates the edge counts, as
    # [source, target] and without the factor of the edge weight.
    cdef int run_chunks(
        self, Py_ssize_t first, Py_ssize_t stop, bint speculates, double* posteriors, double* products
    ) except -1 nogil
    # Recompute the column that leaves one chunk backward.
    cdef int repeat_backward(self, Py_ssize_t chunk) except -1 nogil


# Return whether two columns are equal up to a factor and rounding error, in every state.
cdef bint are_parallel(const double* first, const double* second, Py_ssize_t m, Py_ssize_t step) noexcept nogil


cdef inline bint has_failed(ChunkRecords records) noexcept nogil:
    """Underflow is harmless if every cell of the next column is far larger than the loss."""
    return records.has_no_path or (records.underflowed and records.has_small_cell)


cdef inline Py_ssize_t get_chunk_start(ChunkRecords records, Py_ssize_t chunk) noexcept nogil:
    return chunk * records.chunk_length if chunk < records.n_chunks else records.trellis.length
