# The search for distinct labellings or outputs; distinct.pyx has the design.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.enumeration.best_output cimport BestOutput
from kbest._engine.enumeration.spans cimport SpanCache
from kbest._engine.enumeration.suffixes cimport SuffixQueue, SuffixState
from kbest._engine.enumeration.traceback cimport Traceback
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.trellis cimport Trellis


# DistinctSearch(traceback, trellis, paths, encoder) needs the best path in `paths`. It searches outputs as the
# LabelEncoder `encoder` defines them, or labellings if that is None.
@cython.final
cdef class DistinctSearch:
    cdef int64_t* entries           # the results in `paths`, best first
    cdef Py_ssize_t n_results

    cdef Traceback traceback
    cdef SpanCache spans
    cdef SuffixQueue queue
    cdef PathSet paths
    cdef Trellis trellis
    cdef Py_ssize_t estimated_ns
    cdef Py_ssize_t n_steps         # the work since the search began: states visited or skipped

    cdef bint by_output
    cdef int32_t blank_label        # or -1
    cdef uint8_t* starts_segment    # (m,) whether a segment ends before the state even if the label continues
    cdef double initial_limit       # of the iterative deepening
    cdef double min_pruned_cost
    cdef BestOutput best_output     # read on first use, by a local search

    cdef Py_ssize_t constant_until  # every label change before this position exceeds the limit
    cdef double change_cost         # the minimum cost of a label change at that position

    cdef int32_t label              # the first label of the suffix being extended
    cdef int32_t best_child         # once its cheapest cell has reached a child, the child's label
    cdef Py_ssize_t best_child_cell
    cdef SuffixState* current       # its states at the current position
    cdef bint has_best              # whether current[0] continues its cheapest cell
    cdef SuffixState* reached       # their predecessors
    cdef Py_ssize_t n_current
    # (2, m) each state's index in `reached`, or -1. Row 1 is for predecessors of the start of a segment.
    cdef int32_t* state_index
    cdef int64_t* node_stack

    # Append the k best results to `paths`, and set `entries`. It can be called again for another `traceback.local`.
    cdef int find_paths(self, Py_ssize_t k, double within) except -1
