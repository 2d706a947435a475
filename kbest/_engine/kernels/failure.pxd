# Diagnoses an input without a result: either no path exists, or every path has a score of such magnitude that
# floating-point addition absorbs the other scores.

from libc.math cimport fabs

from kbest._engine.trellis.trellis cimport Trellis


cdef double find_min_magnitude(Trellis trellis) except -1 nogil
cpdef object diagnose_failure(Trellis trellis)
cdef object create_precision_error(double total, double level, Py_ssize_t position)


cdef inline double get_precision_limit(Py_ssize_t length) noexcept nogil:
    """Return the largest total that still resolves score differences of 1e-6, or of 1e-11 per position."""
    return 1e10 + 1e5 * length


cdef inline bint has_precision_loss(Trellis trellis, double total) except -1 nogil:
    """Return whether `total` (finite, without the score offset) is too large to resolve the smallest score."""
    if fabs(total) <= get_precision_limit(trellis.length):
        return False
    return fabs(total) > get_precision_limit(trellis.length) * find_min_magnitude(trellis)
