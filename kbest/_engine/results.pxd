cimport cython

from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.trellis cimport Trellis


cdef class Result:
    cdef readonly PathSet _path_set
    cdef readonly Trellis _trellis         # the input, or None
    cdef readonly object _label_encoder
    cdef readonly Py_ssize_t offset        # the position of the first state: 0, except at the end of a stream
    cdef readonly bint _repeats            # a path may occur twice
    cdef readonly object _ranks            # in a slice, the range of ranks in `_path_set`; else None
    cdef object built_states
    cdef dict cache

    cdef PathSet require_states(self)


@cython.final
cdef class PathsFactory:
    cdef object result_type
    cdef readonly object encoder

    cpdef Result create_paths(self, PathSet paths, Trellis trellis, bint repeats)
