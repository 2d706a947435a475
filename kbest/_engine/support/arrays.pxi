# Access to float64 arrays by pointer. A typed memoryview costs more than the whole loop over a small array.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release
from cpython.exc cimport PyErr_Clear

from kbest._engine.support.memory cimport get_data_pointer

import numpy as np

cdef extern from "Python.h":
    int try_get_buffer "PyObject_GetBuffer"(object owner, Py_buffer* view, int flags)

cdef object ndarray = np.ndarray, empty = np.empty, as_contiguous = np.ascontiguousarray, FLOAT64 = np.dtype(np.float64)


cdef object read_floats(values, Py_ssize_t size, const double** data):
    """Return `values` as a contiguous float64 array of `size` items, which the caller retains while it reads `data`."""
    cdef Py_buffer view
    cdef bint is_native = type(values) is ndarray and values.dtype is FLOAT64
    if is_native and not try_get_buffer(values, &view, PyBUF_SIMPLE):
        data[0], is_native = <double*>view.buf, view.len == size * <Py_ssize_t>sizeof(double)
        PyBuffer_Release(&view)
        if is_native:
            return values
    PyErr_Clear()
    values = as_contiguous(values, FLOAT64)
    if values.size != size:
        raise ValueError(f"expected an array of {size} values, not one of shape {values.shape}")
    data[0] = <double*>get_data_pointer(values)
    return values


cdef inline object create_floats(shape, double** data):
    """Return an uninitialized float64 array, and set `data` to its first item."""
    array = empty(shape)
    data[0] = <double*>get_data_pointer(array)
    return array
