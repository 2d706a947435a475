# The search for local paths; local.pyx has the design.

cimport cython

from kbest._engine.enumeration.lazy cimport PathEnumerator
from kbest._engine.enumeration.traceback cimport Sidetrack
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.trellis cimport Trellis


# LocalSearch(enumerator, trellis, paths) needs the best path in `paths`, and `enumerator.traceback.local`.
@cython.final
cdef class LocalSearch:
    cdef PathEnumerator enumerator
    cdef Trellis trellis
    cdef PathSet paths
    cdef bint is_reused                # for many ranges, which then share one scan for `silent_sidetracks`
    cdef Sidetrack* silent_sidetracks  # those of the best path that change only silent states, cheapest first
    cdef Py_ssize_t n_silent_sidetracks  # -1 before the scan

    # Replace all paths but the best by its alternatives in the current range.
    cdef int find_paths(self, Py_ssize_t k, double within) except -1
