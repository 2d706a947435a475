"""The inputs that one kernel call processes; see input_chunk.pxd."""

cimport cython
from cpython.object cimport PyObject_LengthHint
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis

import numpy as np

cdef enum:
    MAX_LANES = 8
    MAX_STEP_WEIGHTS = 250_000  # they are copied, and should still be cached when they are used


@cython.final
cdef class InputChunk:
    def __cinit__(self):
        self.errors, self.owned = {}, []

    def __dealloc__(self):
        release_array(self.items)

    cpdef add(self, item):
        """Add a trellis, or the exception raised while reading one."""
        if type(item) is not Trellis:
            self.errors[self.count] = item
            append_slice(self, InputSlice(NULL, 0, True, 0, NULL))
            return
        self.representative = item
        self.owned.append(item)
        append_slice(self, InputSlice(<PyObject*>item, self.representative.length, False, 0, NULL))
        self.n_step_weights += self.representative.length * self.representative.by_step.stride

    cpdef bint is_full(self, double cost_per_input, double cost_per_position):
        cdef double cost = self.count * cost_per_input + self.positions * cost_per_position
        return cost >= get_cost_limit(self.count) or self.n_step_weights >= MAX_STEP_WEIGHTS

    def replace(self, transform):
        """Replace each trellis that is not shared by `transform(trellis)`, a trellis of the same input."""
        cdef Py_ssize_t index
        for index in range(self.count):
            if self.items[index].trellis != NULL and self.items[index].trellis != <PyObject*>self.shared:
                transformed = transform(<Trellis>self.items[index].trellis)
                self.owned.append(transformed)
                self.items[index].trellis = <PyObject*>transformed

    def get_graphs(self):
        """Return the distinct graphs of the inputs."""
        return {(<Trellis>trellis).graph for trellis in (*self.owned, self.shared) if trellis is not None}

    def get_trellises(self):
        """Return (index, trellis) for each valid input. Requires `copy_input`, which prevents sharing."""
        return [(index, <Trellis>self.items[index].trellis) for index in range(self.count) if self.items[index].length]

    def get_shapes(self):
        """Return (length, column count, has time-varying weights) for each input. There must be no errors."""
        shapes = np.zeros((self.count, 3), np.int64)
        cdef int64_t* shape = <int64_t*>get_data_pointer(shapes)
        cdef Trellis trellis
        cdef Py_ssize_t index
        for index in range(self.count):
            trellis = <Trellis>self.get_trellis(index)
            shape[3 * index], shape[3 * index + 1] = trellis.length, trellis.matrix.n_columns
            shape[3 * index + 2] = trellis.by_step.stride > 0
        return shapes

    cdef int add_shared(self, Py_ssize_t length, const char* cells) except -1:
        if self.view is None:
            self.representative = self.view = self.shared.clone()
        append_slice(self, InputSlice(<PyObject*>self.shared, length, False, self.shared.length, cells))
        self.shared.length += length
        return 0

    cdef Trellis unshare(self, Py_ssize_t index):
        cdef Trellis trellis = (<Trellis>self.get_trellis(index)).clone()
        self.owned.append(trellis)
        self.items[index].trellis = <PyObject*>trellis
        return trellis

    cdef int add_score_offsets(self, double* scores) except -1:
        cdef PyObject* trellis
        cdef Py_ssize_t index
        for index in range(self.count):
            trellis = self.items[index].trellis
            if trellis != NULL and ((<Trellis>trellis).matrix.has_offsets or (<Trellis>trellis).matrix.cells == NULL):
                scores[index] += (<Trellis>trellis).score_offset
        return 0

    cdef PyObject* get_trellis(self, Py_ssize_t index) noexcept nogil:
        cdef InputSlice item = self.items[index]
        if item.trellis != <PyObject*>self.shared:
            return item.trellis
        self.view.length, self.view.matrix.rows = item.length, self.shared.matrix.rows
        if item.cells != NULL:
            self.view.matrix.cells = item.cells
        elif self.view.matrix.rows.narrow != NULL:
            self.view.matrix.rows.narrow += item.first
        else:
            self.view.matrix.rows.wide += item.first
        return <PyObject*>self.view


cdef inline int append_slice(InputChunk inputs, InputSlice item) except -1:
    reserve_capacity(&inputs.items, max(inputs.count + 1, 16), sizeof(InputSlice))
    inputs.items[inputs.count] = item
    inputs.count += 1
    inputs.positions += item.length
    return 0


cdef inline double get_cost_limit(Py_ssize_t input_count) noexcept:
    """A chunk is full at a cost of 1. Up to 2 is allowed while its last lane batch is incomplete."""
    return 2 if input_count > MAX_LANES and input_count % MAX_LANES else 1


def find_chunk_stop(xs, lengths, Py_ssize_t start, double cost_per_input, double cost_per_position):
    """Estimate where the chunk from index `start` will be full, without reading the inputs. `lengths` is int64."""
    cdef const int64_t* length = NULL if lengths is None else <int64_t*>get_data_pointer(lengths)
    cdef Py_ssize_t stop = start, count = len(xs), padded_length = xs.shape[1] if getattr(xs, "ndim", 1) > 1 else -1
    cdef double cost = 0
    while stop < count and cost < get_cost_limit(stop - start):
        cost += cost_per_input + cost_per_position * (
            length[stop] if length != NULL else padded_length if padded_length >= 0 else estimate_length(xs[stop])
        )
        stop += 1
    return stop


cdef inline Py_ssize_t estimate_length(x) except -1:
    if type(x) is Trellis:
        return (<Trellis>x).length
    is_pair = type(x) is tuple and len(x) == 2
    return PyObject_LengthHint(x[0] if is_pair else x, 0)
