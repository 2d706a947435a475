# The parallel list Viterbi decoder (Golod 2009, chapter 3): the k best paths to every cell, one column at a time.
#
# A cell's scores are its best score and a list of gaps below it. The best predecessor's gaps are unchanged, so a list
# that comes entirely from that predecessor is shared, and rounding does not depend on the sharing.

cimport cython
from libc.stdint cimport int32_t, uint8_t

from kbest._engine.list_viterbi.back_pointers cimport BackPointers
from kbest._engine.list_viterbi.column cimport Cell, Column
from kbest._engine.list_viterbi.merge cimport Merger
from kbest._engine.pathset cimport PathSet
from kbest._engine.streaming.lag_pruner cimport LagPruner
from kbest._engine.streaming.snapshot cimport SnapshotRegistry
from kbest._engine.streaming.survivors cimport SurvivorTracker
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport RowBuffer
from kbest._engine.trellis.trellis cimport EdgeList, Trellis


cdef struct GapList:   # see merge.pxd
    double* gaps
    Py_ssize_t length, capacity
    int32_t ref_count  # cells that share it
    int32_t next_free  # or -1


cdef struct ScoreColumn:  # the scores of one column, by state; m is START
    double* best          # (m + 1,) less the decoder's offset; -inf without a path
    int32_t* lists        # (m + 1,) into Decoder.lists
    Cell* cells           # (m + 1,) those with a path
    Py_ssize_t n_cells


@cython.final
cdef class Decoder:
    cdef Graph graph
    cdef Py_ssize_t k
    cdef double within                     # paths further than this below the best are not returned
    cdef double max_gap                    # `within` plus a rounding margin; finite
    cdef BackPointers storage              # None keeps no back pointers
    cdef Merger merger
    cdef LagPruner lag_pruner              # None except in a stream
    cdef SurvivorTracker survivor_tracker  # replaces `advance_column` in a stream with k = 1; else None
    cdef readonly Py_ssize_t length        # positions done
    cdef readonly bint has_no_path                # no path reaches position `length`
    cdef SnapshotRegistry snapshots        # None before the first `create_snapshot`

    cdef ScoreColumn previous, current
    cdef Column column                # the back pointers of `current`
    cdef double offset, offset_error  # the compensated sum of what renormalisation subtracted
    cdef GapList* lists               # the first is START's, with the one gap 0
    cdef int32_t n_lists, first_free
    cdef RowBuffer rows
    cdef double* scores               # of the result
    cdef int32_t* last_states         # scratch: the edges of `finish` where any state may be last
    cdef double* last_weights
    cdef Py_ssize_t estimated_ns

    cdef int trace_results(self, PathSet paths, bint extra, bint open_end) except -1
    cdef int init_start_column(self) except -1 nogil
    cdef int advance_column(self, Trellis trellis, Py_ssize_t t, const int32_t* only_state) except -1 nogil
    cdef int advance_survivors(self, Trellis trellis, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    cdef int end_column(self) except -1 nogil
    cdef int add_silent_cells(self) except -1 nogil
    cdef int filter_paths(self, Cell* cell, const uint8_t* keep_mask) except -1 nogil
    cdef EdgeList get_open_end_edges(self) noexcept nogil
    cdef int32_t merge_paths(
        self, Cell* cell, EdgeList edges, const ScoreColumn* sources, Py_ssize_t best_edge, Py_ssize_t max_paths
    ) except -1 nogil
    cdef int32_t allocate_list(self, Py_ssize_t length) except -1 nogil
