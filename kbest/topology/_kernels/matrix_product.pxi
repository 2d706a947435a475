# Products of float32 matrices. Unlike a call to NumPy, they need no GIL, and a convolution reads its taps in place.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer

import numpy as np


cdef extern from "simd.h" nogil:
    """
    #if defined(__aarch64__) || defined(_M_ARM64)
    typedef float32x4_t float_vec;
    #define load_floats vld1q_f32
    #define store_floats vst1q_f32
    #define splat_float vdupq_n_f32
    #define fma_floats(a, b, c) vfmaq_f32(c, a, b)
    #else
    #if KBEST_LANES == 8
    typedef __m512 float_vec;
    #define FLOAT_OP(name) _mm512_##name##_ps
    #define fma_floats FLOAT_OP(fmadd)
    #elif KBEST_LANES == 4
    typedef __m256 float_vec;
    #define FLOAT_OP(name) _mm256_##name##_ps
    #define fma_floats FLOAT_OP(fmadd)
    #else
    typedef __m128 float_vec;
    #define FLOAT_OP(name) _mm_##name##_ps
    #define fma_floats(a, b, c) _mm_add_ps(_mm_mul_ps(a, b), c)
    #endif
    #define load_floats FLOAT_OP(loadu)
    #define store_floats FLOAT_OP(storeu)
    #define splat_float FLOAT_OP(set1)
    #endif
    """
    enum: FLOAT_LANES "(2 * KBEST_LANES)"

    ctypedef struct float_vec:
        pass

    float_vec load_floats(const float* source)
    void store_floats(float* target, float_vec v)
    float_vec splat_float(float x)
    float_vec fma_floats(float_vec a, float_vec b, float_vec c)


cdef enum:
    TILE_ROWS = 6  # with two vectors per row, the accumulators and operands fit 16 registers

cdef object empty = np.empty, FLOAT32 = np.dtype(np.float32)


cdef struct Windows:  # row t is the concatenation of the rows t + tap * dilation of `cells`, for 0 <= tap < tap_count
    const float* cells
    Py_ssize_t width, tap_count, dilation


cdef float* get_floats(array, Py_ssize_t count) except NULL:
    """Return the data of `array`, to which the caller must keep a reference."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef float* data = <float*>view.buf
    cdef bint is_valid = view.format[0] == b"f" and view.len == count * <Py_ssize_t>sizeof(float)
    PyBuffer_Release(&view)
    if not is_valid:
        raise ValueError(f"expected {count} float32 values, not {array.size} {array.dtype}: construct a new Network")
    return data


cdef inline void multiply_tile(
    Windows windows, const float* rows, const float* matrix, Py_ssize_t width, float* out
) noexcept nogil:
    cdef float_vec totals[TILE_ROWS][2]
    cdef float_vec left, right, factor
    cdef Py_ssize_t row, k, _
    for row in range(TILE_ROWS):
        totals[row][0] = totals[row][1] = splat_float(0)
    for _ in range(windows.tap_count):
        for k in range(windows.width):
            left, right = load_floats(matrix), load_floats(matrix + FLOAT_LANES)
            for row in range(TILE_ROWS):
                factor = splat_float(rows[row * windows.width + k])
                totals[row][0] = fma_floats(factor, left, totals[row][0])
                totals[row][1] = fma_floats(factor, right, totals[row][1])
            matrix += width
        rows += windows.dilation * windows.width
    for row in range(TILE_ROWS):
        store_floats(out + row * width, totals[row][0])
        store_floats(out + row * width + FLOAT_LANES, totals[row][1])


cdef inline void multiply_row(
    Windows windows, const float* row, const float* matrix, Py_ssize_t width, float* out
) noexcept nogil:
    cdef Py_ssize_t column, k, _
    cdef float factor
    for column in range(width):
        out[column] = 0
    for _ in range(windows.tap_count):
        for k in range(windows.width):
            factor = row[k]
            for column in range(width):
                out[column] += factor * matrix[column]
            matrix += width
        row += windows.dilation * windows.width


cdef void multiply_windows(
    Windows windows, Py_ssize_t row_count, const float* matrix, Py_ssize_t width, float* out
) noexcept nogil:
    """Write the (row_count, width) product of `windows` and `matrix`. The last tiles overlap their predecessors."""
    cdef Py_ssize_t tile_width = 2 * FLOAT_LANES, tile_row, tile_column, row, column
    if row_count < TILE_ROWS or width < tile_width:
        for row in range(row_count):
            multiply_row(windows, windows.cells + row * windows.width, matrix, width, out + row * width)
        return
    for tile_row in range((row_count + TILE_ROWS - 1) // TILE_ROWS):
        row = min(tile_row * TILE_ROWS, row_count - TILE_ROWS)
        for tile_column in range((width + tile_width - 1) // tile_width):
            column = min(tile_column * tile_width, width - tile_width)
            multiply_tile(
                windows, windows.cells + row * windows.width, matrix + column, width, out + row * width + column
            )


def multiply_matrices(rows, matrix):
    """Return `rows @ matrix` for C-contiguous float32 matrices, on the calling thread."""
    cdef Py_ssize_t row_count = len(rows), depth = len(matrix), width = matrix.shape[1]
    product = empty((row_count, width), FLOAT32)
    cdef Windows windows = Windows(get_floats(rows, row_count * depth), depth, 1, 0)
    cdef const float* cells = get_floats(matrix, depth * width)
    cdef float* out = get_floats(product, row_count * width)
    with nogil:
        multiply_windows(windows, row_count, cells, width, out)
    return product
