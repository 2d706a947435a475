# Accumulates a stream's score offset, and detects a loss of precision as kernels/failure.pxd does.

cimport cython

from kbest._engine.trellis.trellis cimport Trellis


@cython.final
cdef class PrecisionMonitor:
    cdef public double score_offset   # the score offset of all chunks; see trellis/scores.pxd
    cdef double min_magnitude  # of their scores

    cpdef add_chunk(self, Trellis trellis)
    cpdef check_score(self, double score, Py_ssize_t length)
