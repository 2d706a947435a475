"""The base class of the semi-Markov kernels; see interface.pxd."""


cdef class SegmentKernel:
    cdef void advance_block(self, SegmentPass* state, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
        pass
