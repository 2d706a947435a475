"""Validates inputs and converts them to trellises, copying only where necessary."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release
from cpython.exc cimport PyErr_Clear
from libc.stdint cimport int64_t

from kbest._engine.support.memory cimport get_data_pointer, init_inline_buffer
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

from kbest._support.limits import MAX_LENGTH
from kbest.errors import InvalidInputError

cdef extern from "Python.h":
    int get_buffer "PyObject_GetBuffer"(object owner, Py_buffer* view, int flags)

cdef object ndarray = np.ndarray
cdef Py_ssize_t max_length = MAX_LENGTH


cdef bint try_get_buffer(x, Py_buffer* view) noexcept:
    if type(x) is not ndarray:
        return False
    if not get_buffer(x, view, PyBUF_RECORDS_RO):
        return True
    PyErr_Clear()  # for example datetime64; the fallback raises a specific error
    return False


cdef Trellis require_trellis(Trellis trellis):
    if trellis is None:
        raise InvalidInputError("the input changed while it was read: do not modify it from another thread")
    return trellis


cdef class Reader:
    cdef Trellis from_view(self, owner, const Py_buffer* view, bint copy_input):
        return None

    cdef bint add_view(self, InputChunk inputs, owner, const Py_buffer* view, bint copy_input) except -1:
        cdef Trellis trellis = self.from_view(owner, view, copy_input)
        if trellis is not None:
            inputs.add(trellis)
        return trellis is not None

    cdef Trellis try_read(self, x, bint copy_input):
        cdef Py_buffer view
        if not try_get_buffer(x, &view):
            return None
        try:
            return self.from_view(x, &view, copy_input)
        finally:
            PyBuffer_Release(&view)

    def read(self, x, bint copy_input):
        """Return the trellis of `x`. With `copy_input`, later changes to the caller's buffer do not affect it."""
        cdef Trellis trellis = self.try_read(x, copy_input)
        return require_trellis(self.try_read(self.convert(x), copy_input) if trellis is None else trellis)

    def read_chunk(
        self, xs, lengths, Py_ssize_t start, bint copy_input, fallback_reader, double cost_per_input,
        double cost_per_position,
    ):
        """Read a list or a padded array from index `start` until the chunk is full, and return the chunk.

        An array may have int64 `lengths`. `fallback_reader(index)` returns the trellis, or the exception, of an input
        that the fast path does not support.
        """
        cdef const int64_t* length = NULL if lengths is None else <int64_t*>get_data_pointer(lengths)
        cdef Py_buffer view, row
        cdef Py_ssize_t shape[2]
        cdef Py_ssize_t index = start, count = len(xs)
        cdef bint padded = try_get_buffer(xs, &view), added
        cdef InputChunk inputs = InputChunk()
        try:
            while index < count and not inputs.is_full(cost_per_input, cost_per_position):
                added = False
                if padded and 2 <= view.ndim <= 3 and (length == NULL or length[index] <= view.shape[1]):
                    shape[0] = view.shape[1] if length == NULL else length[index]
                    shape[1] = view.shape[view.ndim - 1]
                    row = view
                    row.buf = <char*>view.buf + index * view.strides[0]
                    row.ndim, row.shape, row.strides = view.ndim - 1, &shape[0], view.strides + 1
                    added = self.add_view(inputs, xs, &row, copy_input)
                elif length == NULL:
                    added = self.add_item(inputs, xs[index], copy_input)
                if not added:
                    inputs.add(fallback_reader(index))
                index += 1
        finally:
            if padded:
                PyBuffer_Release(&view)
        return inputs

    cdef bint add_item(self, InputChunk inputs, x, bint copy_input) except -1:
        cdef Py_buffer view
        if not try_get_buffer(x, &view):
            trellis = self.try_read(x, copy_input)
            if trellis is not None:
                inputs.add(trellis)
            return trellis is not None
        try:
            return self.add_view(inputs, x, &view, copy_input)
        finally:
            PyBuffer_Release(&view)

    cdef Trellis create_trellis(self, Py_ssize_t length):
        if not 0 < length <= max_length:
            return None
        cdef Trellis trellis = Trellis.__new__(Trellis)
        trellis.graph, trellis.base, trellis.column_map = self.graph, self.graph, self.source
        trellis.length = length
        trellis.input_copy = init_inline_buffer(&trellis.inline_storage.header, sizeof(trellis.inline_storage.codes))
        return trellis


include "symbol_reader.pxi"
include "score_reader.pxi"
