cdef double compute_log(double x) noexcept nogil
