"""The tests behind array validation. On a small array, each is many times faster than its Python or NumPy form."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

cdef enum:
    MAX_SCALAR_SIZE = 8192  # NumPy's vectorised reductions amortise their calls on a larger array

ctypedef fused Number:
    float
    double
    int32_t
    int64_t


def has_shape(array, tuple shapes):
    """Return whether `array` has one of `shapes`. A string in a shape matches any size."""
    cdef tuple actual = array.shape
    cdef Py_ssize_t axis
    for shape in shapes:
        if len(shape) == len(actual):
            for axis in range(len(actual)):
                if not isinstance(shape[axis], str) and shape[axis] != actual[axis]:
                    break
            else:
                return True
    return False


def is_in_range(array, double low, double high):
    """Return whether low <= value < high for every value of a real `array`. NaN is in no range."""
    cdef Py_buffer view
    cdef Py_ssize_t size = array.size
    if size <= MAX_SCALAR_SIZE and array.dtype.isnative:
        PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
        try:
            if PyBuffer_IsContiguous(&view, c"A") and not view.format[1]:
                if view.format[0] == c"d":
                    return are_in_range(<const double*>view.buf, size, low, high)
                if view.format[0] == c"f":
                    return are_in_range(<const float*>view.buf, size, low, high)
                if view.format[0] in b"ilq" and view.itemsize == sizeof(int32_t):
                    return are_in_range(<const int32_t*>view.buf, size, low, high)
                if view.format[0] in b"lq":
                    return are_in_range(<const int64_t*>view.buf, size, low, high)
        finally:
            PyBuffer_Release(&view)
    return not size or (float(array.max()) < high and (low == -INFINITY or float(array.min()) >= low))


cdef inline bint are_in_range(const Number* values, Py_ssize_t count, double low, double high) noexcept:
    cdef Py_ssize_t i
    for i in range(count):
        if not low <= <double>values[i] < high:
            return False
    return True
