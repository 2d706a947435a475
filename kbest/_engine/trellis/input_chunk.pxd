cimport cython
from cpython.ref cimport PyObject

from kbest._engine.trellis.trellis cimport Trellis


cdef struct InputSlice:                    # one input
    PyObject* trellis                      # NULL if the input could not be read
    Py_ssize_t length
    bint done
    # If `trellis` is the chunk's shared one: the position of the input's codes in it, or the address of its scores.
    Py_ssize_t first
    const char* cells


@cython.final
cdef class InputChunk:                     # a chunk of a batch, processed without the GIL
    cdef InputSlice* items                 # (count,)
    cdef readonly Py_ssize_t count
    cdef readonly Py_ssize_t positions     # the total length of the inputs
    cdef Py_ssize_t n_step_weights         # time-varying weights passed with the inputs
    cdef readonly dict errors              # by input index; kernels add to it
    cdef list owned
    # Short inputs share one trellis, since an object for each costs as much as decoding it and needs the GIL.
    cdef Trellis shared
    cdef Trellis view                      # a clone of `shared`, repositioned by `get_trellis`
    cdef Trellis representative            # the trellis of any one input, or None

    cpdef add(self, item)
    cpdef bint is_full(self, double cost_per_input, double cost_per_position)
    # Add an input of `shared`: the scores at `cells`, or if that is NULL, the codes just appended to its buffer.
    cdef int add_shared(self, Py_ssize_t length, const char* cells) except -1
    cdef Trellis unshare(self, Py_ssize_t index)  # give an input of `shared` its own trellis
    cdef int add_score_offsets(self, double* scores) except -1  # to one score per input; see scores.pxd
    # Return the trellis of input `index`. It is valid until the next call.
    cdef PyObject* get_trellis(self, Py_ssize_t index) noexcept nogil
