"""The score offset and the precision check of a stream."""

cimport cython
from libc.math cimport INFINITY, fabs

from kbest._engine.kernels.failure cimport create_precision_error, find_min_magnitude, get_precision_limit
from kbest._engine.trellis.trellis cimport Trellis


@cython.final
cdef class PrecisionMonitor:
    def __cinit__(self):
        self.min_magnitude = INFINITY

    cpdef add_chunk(self, Trellis trellis):
        self.score_offset += trellis.score_offset
        if self.min_magnitude > 1:
            self.min_magnitude = min(self.min_magnitude, find_min_magnitude(trellis))

    cpdef check_score(self, double score, Py_ssize_t length):
        """Raise ValueError if `score`, over `length` positions and without the offset, implies a loss of precision."""
        if not (
            fabs(score) <= get_precision_limit(length) * self.min_magnitude and score + self.score_offset > -INFINITY
        ):
            raise create_precision_error(score, self.score_offset, length - 1)
