cdef inline void add_compensated(double* total, double* error, double addend) noexcept nogil:
    """Add `addend` to `total`, and the rounding error to `error` (Knuth's TwoSum)."""
    cdef double rounded = total[0] + addend, rounded_addend = rounded - total[0]
    error[0] += (total[0] - (rounded - rounded_addend)) + (addend - rounded_addend)
    total[0] = rounded
