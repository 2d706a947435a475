# Prepares rows of log scores for forward-backward: subtracts each row's maximum, and exponentiates for SumProduct.

from libc.math cimport INFINITY

from kbest._engine.kernels.simd cimport (
    LANES, prefetch, vec, vgather_rows, vload, vload_partial, vsplat, vstore, vtranspose,
)
from kbest._engine.trellis.rows cimport MAX_NARROW_WIDTH, RowBuffer, RowView

cdef double ZEROS[MAX_NARROW_WIDTH]  # the row of a lane past the last position


cdef inline double subtract_max(SemiringType* tag, const double* logs, double* out, Py_ssize_t size) noexcept nogil:
    """Write logs - shift, exponentiated for SumProduct, and return the shift."""
    cdef double shift = find_max(logs, size)
    cdef Py_ssize_t v
    cdef vec shifted
    if shift == -INFINITY:
        shift = 0
    for v in range(size // LANES):
        shifted = vsub(vload(logs + v * LANES), vsplat(shift))
        vstore(out + v * LANES, vexp(shifted) if SemiringType is SumProduct else shifted)
    return shift


cdef inline void prefetch_row(const RowView* rows, Py_ssize_t t) noexcept nogil:
    """Prefetch row t. The table of a large alphabet exceeds the cache, and is accessed randomly."""
    cdef Py_ssize_t line
    for line in range((rows.step + 7) // 8 if rows.index.wide != NULL and rows.first <= t < rows.stop else 0):
        prefetch(rows.table + rows.index.wide[t] * rows.step + 8 * line)


cdef inline void transpose_to_lanes(const double** rows, Py_ssize_t m, double* out) noexcept nogil:
    """Transpose one row per lane into `out`, (m, LANES). It may write up to m rounded up to a multiple of LANES."""
    cdef vec block[LANES]
    cdef Py_ssize_t offset = 0
    cdef int lane
    while m - offset > 3 or (m - offset > 1 and LANES < 8):
        for lane in range(LANES):
            block[lane] = (
                vload(rows[lane] + offset) if m - offset >= LANES else vload_partial(rows[lane] + offset, m - offset)
            )
        vtranspose(block)
        for lane in range(LANES):
            vstore(out + (offset + lane) * LANES, block[lane])
        offset += LANES
    while offset < m:
        vstore(out + offset * LANES, vgather_rows(rows, offset))
        offset += 1


cdef inline vec find_lane_maxima(const double* logs, Py_ssize_t m) noexcept nogil:
    """Return each lane's maximum, or 0 where all its scores are -inf."""
    cdef vec shift = vload(logs)
    cdef Py_ssize_t j
    for j in range(1, m):
        shift = vmax(shift, vload(logs + j * LANES))
    return vselect_above(shift, shift, vsplat(-INFINITY))


cdef inline void exponentiate_narrow_rows(
    Py_ssize_t m, RowView logs, Py_ssize_t stride, double* out, double* shifts
) noexcept nogil:
    """Process one position per lane, since a narrow row would leave most lanes empty."""
    cdef const double* rows[LANES]
    cdef double transposed[MAX_NARROW_WIDTH * LANES]
    cdef vec block[LANES]
    cdef vec shift
    cdef Py_ssize_t start = 0, count = logs.stop - logs.first, v
    cdef int lane
    while start < count:
        for lane in range(LANES):
            rows[lane] = logs.table + (start + lane) * logs.step if start + lane < count else ZEROS
        transpose_to_lanes(rows, m, transposed)
        shift = find_lane_maxima(transposed, m)
        vstore(shifts + start, shift)
        for v in range(m):
            vstore(transposed + v * LANES, vexp(vsub(vload(transposed + v * LANES), shift)))
        for v in range(stride // LANES):
            for lane in range(LANES):
                block[lane] = vload(transposed + (v * LANES + lane) * LANES) if v * LANES + lane < m else vsplat(0)
            vtranspose(block)
            for lane in range(LANES):
                vstore(out + (start + lane) * stride + v * LANES, block[lane])
        start += LANES


cdef inline void subtract_row_maxima(SemiringType* tag, RowBuffer buffer) noexcept nogil:
    cdef Py_ssize_t stride = (buffer.width + buffer.by_column + LANES - 1) // LANES * LANES, i
    if SemiringType is SumProduct and buffer.width <= MAX_NARROW_WIDTH:
        exponentiate_narrow_rows(buffer.width, buffer.rows, stride, buffer.cells, buffer.shifts)
        buffer.rows.table, buffer.rows.step = buffer.cells, stride
        return
    for i in range(buffer.rows.stop - buffer.rows.first):
        buffer.shifts[i] = subtract_max(tag, buffer.cells + i * stride, buffer.cells + i * stride, stride)
