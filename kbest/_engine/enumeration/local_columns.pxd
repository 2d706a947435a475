# Masked Viterbi columns for the local search.
#
# A local path differs from the best path at every position of one interval, and nowhere else. In a traceback it may
# take any edge inside the interval, and the Viterbi tree then completes it, because the tree never leaves the best path
# after joining it. So the unmasked scores apply, with these exceptions:
#
# - Silent cells just after the interval must be reached from off the best path: OFF_BEST_PATH.
# - Silent cells outside the interval must be reached from the best path: ON_BEST_PATH.
# - An interval that overlaps `overlap_range` and stops after it includes the range's last position. From there on the
#   best path's cells are masked, up to a `search_limit` that no interval within the cost limit passes.
# - In a product graph, the other copies of the best path's state are masked, because they would split the interval.

from kbest._engine.kernels.backward_table cimport BackwardTable
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.trellis cimport Trellis

cdef enum TracebackMode:  # the constraint on the preceding emitting cell
    UNRESTRICTED = -1
    OFF_BEST_PATH = -2
    ON_BEST_PATH = -3


cdef class MaskedTable(CheckpointedTable):  # Viterbi scores of the paths that avoid the masked cells
    cdef CheckpointedTable unmasked
    cdef PathSet paths
    cdef Py_ssize_t first                   # the first masked position; no earlier column is computed
    cdef Py_ssize_t range_end               # the range's last position, or n if that is the input's last
    cdef Py_ssize_t stop                    # the columns before it have been computed


cdef class LocalColumns:
    cdef Trellis trellis
    cdef MaskedTable masked
    cdef Py_ssize_t start, search_limit  # bounds on an interval's stop: start < stop <= search_limit
    cdef double min_cost_past_limit      # a lower bound on the cost of an interval that stops later
    # Survivors that never coalesce with the best path keep that bound at 0. Backward scores make it tight, and are
    # computed once `n_extended`, the number of positions past the ranges, has cost about as much.
    cdef BackwardTable backward
    cdef Py_ssize_t n_extended, n_seeks

    cdef double* scratch  # (m,) the last OFF_BEST_PATH or ON_BEST_PATH column
    cdef Py_ssize_t scratch_position
    cdef TracebackMode scratch_mode

    # Select the range [start, stop). It must not stop before the previous one.
    cdef int set_range(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    # Return column t under `mode`. It is valid until the next call.
    cdef const double* get_masked_column(self, Py_ssize_t t, TracebackMode mode) except NULL nogil
    # Advance `search_limit` if an interval past it may cost at most `max_cost`. Return whether it advanced.
    cdef bint extend_search_limit(self, double max_cost) except -1 nogil


# `overlap_range` is a non-empty range within the input. `n_seeks` is as for CheckpointedTable.prepare_pass.
cdef LocalColumns create_local_columns(
    CheckpointedTable table, Trellis trellis, PathSet paths, overlap_range, Py_ssize_t n_seeks
)
