# The vectorised scan for scores that are invalid or need a row offset.

from libc.stdint cimport uint32_t, uint64_t

from kbest._engine.trellis.scores cimport OFFSET_THRESHOLD_BITS, ScoreMatrix

cdef enum:
    CELLS_PER_SCAN = 512
    MIN_NOGIL_CELLS = 1 << 14  # a smaller scan is not worth releasing the GIL


ctypedef fused Bits:
    uint32_t
    uint64_t


cdef inline bint has_large_cell(const ScoreMatrix* matrix, const char* cells, Py_ssize_t count) noexcept nogil:
    if matrix.is_float32:
        return has_large_score(<const uint32_t*>cells, count)
    return has_large_score(<const uint64_t*>cells, count)


cdef inline bint has_large_score(const Bits* scores, Py_ssize_t count) noexcept nogil:
    """Return whether a score other than -inf is NaN or has magnitude >= OFFSET_THRESHOLD.

    It uses integer operations, which vectorise on every CPU.
    """
    cdef int fraction = 23 if Bits is uint32_t else 52
    cdef Bits one = 1, sign = one << (8 * sizeof(Bits) - 1), minus_infinity = ~((one << fraction) - 1)
    cdef Bits threshold = (((sign - 1) >> (fraction + 1)) + OFFSET_THRESHOLD_BITS) << fraction, flags = 0, other
    cdef Bits mask = sign - 1, bias = sign - threshold
    cdef Py_ssize_t quarter = CELLS_PER_SCAN // 4, i
    while count >= CELLS_PER_SCAN:  # several times as fast, until the first -inf
        for i in range(quarter):
            flags |= (
                (((scores[i] & mask) + bias) | ((scores[i + quarter] & mask) + bias))
                | (((scores[i + 2 * quarter] & mask) + bias) | ((scores[i + 3 * quarter] & mask) + bias))
            )
        if flags & sign:
            break
        scores, count = scores + CELLS_PER_SCAN, count - CELLS_PER_SCAN
    flags = 0
    for i in range(count):
        other = scores[i] ^ minus_infinity
        flags |= ((scores[i] & mask) + bias) & (other | (0 - other))
    return (flags & sign) != 0
