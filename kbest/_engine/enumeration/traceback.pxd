# Traceback through the Viterbi tree, from scores without back pointers, collecting Eppstein's sidetracks.
#
# The tree gives each cell its best predecessor, with ties broken by the lowest state. A sidetrack is any other edge
# into a cell, and its cost is its score deficit against the tree edge. Each traceback produces one run of the PathSet.
# Run 0 is the best path. Every other run starts at the source of a sidetrack and stops where it joins an earlier run,
# so no part of the tree is traced twice.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from kbest._engine.enumeration.cell_map cimport CellHashMap
from kbest._engine.enumeration.local_columns cimport UNRESTRICTED, LocalColumns, TracebackMode
from kbest._engine.kernels.interface cimport SpeculativeTraceback
from kbest._engine.kernels.segmental.table cimport SegmentTable
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.pathset cimport PathSet, read_state
from kbest._engine.support.heap cimport HeapEntry
from kbest._engine.trellis.scores cimport ActiveStates, get_row_index
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, get_active_states, get_final_edges, get_incoming_edges


# A sidetrack has a `cost`, the `key` of its target cell, and a `source`. Its `item` is the run from that source, or a
# TracebackMode until a path uses it. Sidetracks are ordered by cost, then descending key, then ascending source.
ctypedef HeapEntry Sidetrack


cdef enum:
    MAX_ACTIVE_SOURCES = 8


cdef class Traceback:
    cdef CheckpointedTable table
    cdef SegmentTable segments  # replaces `table` for a semi-Markov model, unless the search has a range; else None
    cdef LocalColumns local  # None unless the search is local, and the first path is known
    cdef TracebackMode mode
    cdef Py_ssize_t estimated_ns

    # A run retains its `max_sidetracks` cheapest sidetracks, among those whose paths cost less than `limit`.
    cdef Py_ssize_t max_sidetracks
    cdef double limit
    cdef double bound           # the exclusive cost bound for this run's next sidetrack
    cdef double base_cost       # the cost of the path being traced
    cdef Sidetrack* sidetracks  # grouped by run
    cdef Py_ssize_t n_sidetracks, run_begin

    cdef SpeculativeTraceback* speculations  # (n_blocks,) valid for blocks 1 to n_speculated
    cdef Py_ssize_t n_speculated
    # If the first pass had k > 1, `min_cost` bounds the best path's sidetracks in blocks 1 to n_measured_blocks.
    cdef Py_ssize_t n_measured_blocks
    cdef CellHashMap visited_cells           # maps cells to runs, except run 0
    cdef double active_weights[MAX_ACTIVE_SOURCES]  # scratch for `filter_active_edges`

    # Select `segments` if it supports the trellis and the search needs no masked columns, and otherwise `table`.
    cdef int select_table(self, Trellis trellis, bint masks_columns) except -1 nogil
    # Run the Viterbi pass and add the best path to `paths`. Return False if there is no path.
    cdef bint trace_best_path(
        self, Trellis trellis, PathSet paths, Py_ssize_t k, double within, Py_ssize_t n_seeks
    ) except -1 nogil
    # Add the run from the source of `sidetrack`. The first path to use it costs `base_cost`.
    cdef int trace_from_sidetrack(
        self, Trellis trellis, PathSet paths, Sidetrack sidetrack, double base_cost
    ) except -1 nogil
    # Discard all sidetracks and all paths but the best, and set the limits for `k` and `within`.
    cdef void reset_search(self, PathSet paths, Py_ssize_t k, double within) noexcept nogil
    # Collect the best path's sidetracks that end a local interval.
    cdef int collect_local_sidetracks(self, Trellis trellis, PathSet paths) except -1 nogil
    # Collect those that change only silent states, and keep a path of `base_cost` below `limit`.
    cdef int collect_silent_sidetracks(self, Trellis trellis, PathSet paths, double base_cost) except -1 nogil


cdef inline const double* get_source_column(
    Traceback traceback, Trellis trellis, EdgeList edges, TracebackMode mode
) except NULL nogil:
    """Return the score column of the sources of `edges`. With `traceback.segments`, only those cells are valid."""
    if traceback.segments is not None:
        return traceback.segments.get_source_scores(trellis, &edges, INFINITY)
    if traceback.local is None or (mode == UNRESTRICTED and edges.column < traceback.local.masked.first):
        return get_column(traceback.table, trellis, edges.column)
    return traceback.local.get_masked_column(edges.column, mode)


cdef inline EdgeList filter_active_edges(Traceback traceback, Trellis trellis, EdgeList edges) noexcept nogil:
    """Restrict dense `edges` to the sources that can emit their symbol. The result is valid until the next call.

    This makes a labelling search on DNA about 1.2 times as fast.
    """
    cdef const ActiveStates* active = get_active_states(trellis)
    if active == NULL or edges.count != trellis.graph.n_states or edges.column < 0:
        return edges
    cdef const int64_t* first = active.indptr + get_row_index(&trellis.matrix.rows, edges.column)
    cdef Py_ssize_t count = first[1] - first[0], i
    if count > MAX_ACTIVE_SOURCES:
        return edges
    for i in range(count):
        traceback.active_weights[i] = edges.weight[active.states[first[0] + i]]
    return EdgeList(count, active.states + first[0], &traceback.active_weights[0], edges.column)


cdef inline EdgeList get_best_path_edges(Trellis trellis, PathSet paths, Py_ssize_t t) noexcept nogil:
    """Return the edges into the best path's cell at t, or the final edges for t = n."""
    return get_final_edges(trellis) if t == trellis.length else get_incoming_edges(
        trellis, t, read_state(paths.pool, paths.width, t)
    )
