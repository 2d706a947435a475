# Fixed-lag decoding prunes a stream's tree to the paths that share one prefix, which makes that prefix final.

cimport cython
from libc.stdint cimport int32_t, uint8_t

from kbest._engine.list_viterbi.tree cimport Tree


@cython.final
cdef class LagPruner:
    cdef Tree tree
    cdef uint8_t* keep_mask        # whether each path node of a vertex is kept
    cdef Py_ssize_t* mask_offsets  # by vertex, into `keep_mask`; -1 if no path node is retained

    # Prune the paths that differ before `stop` from the best path to `state`, and all that end in a silent state.
    # `get_keep_mask` then gives each old leaf's retained ranks. The caller must then call `Tree.add_silent_leaves`.
    cdef int prune_disagreeing(self, Py_ssize_t state, Py_ssize_t stop) except -1 nogil
    cdef const uint8_t* get_keep_mask(self, Py_ssize_t state) noexcept nogil  # NULL if no rank is retained
    cdef Py_ssize_t filter_nodes(self, int32_t vertex, uint8_t* keep_mask) except -1 nogil
