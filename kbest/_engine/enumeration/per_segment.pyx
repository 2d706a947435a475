"""A local search for each segment of the best path, on one Viterbi table, with all results in one PathSet."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from kbest._engine.enumeration.distinct cimport DistinctSearch
from kbest._engine.enumeration.lazy cimport PathEnumerator
from kbest._engine.enumeration.local cimport LocalSearch
from kbest._engine.enumeration.local_columns cimport create_local_columns
from kbest._engine.enumeration.traceback cimport Traceback
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.pathset cimport PathEntry, PathRun, PathSet, create_path_set
from kbest._engine.support.interrupts cimport check_interrupt
from kbest._engine.support.memory cimport reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis

from types import SimpleNamespace

import numpy as np

cdef enum:
    POSITIONS_PER_SEEK = 1024  # gives short blocks, since a search recomputes those near each boundary


@cython.final
cdef class SegmentResults:
    """Segment i has the ranks from `offsets[i]` to `offsets[i + 1]` in `paths`, and the first is the best path.

    `count` and `get_score` are minima over the segments, so a band that suffices for them suffices for each segment.
    """

    cdef readonly PathSet paths
    cdef readonly object offsets

    @property
    def count(self):
        return int(np.diff(self.offsets).min()) if self.paths.count else 0

    def get_score(self, Py_ssize_t rank):
        return float(self.paths.get_scores()[self.offsets[:len(self.offsets) - 1] + rank].min())


def decode(Trellis trellis, Py_ssize_t k, double within, distinct, encoder):
    """Return the k best local paths, labellings or outputs for each segment that the LabelEncoder `encoder` defines."""
    cdef PathEnumerator enumerator = PathEnumerator()
    cdef Traceback traceback = enumerator.traceback
    cdef PathSet paths = create_path_set(trellis.graph, trellis.length)
    cdef SegmentResults results = SegmentResults()
    cdef Py_ssize_t n_seeks = trellis.length // POSITIONS_PER_SEEK + 1, index, start, stop
    cdef bint by_path = distinct == "path"
    traceback.table.bind_graph(trellis.graph, MAX_PLUS)
    with nogil:
        traceback.trace_best_path(trellis, paths, 2 if by_path else 1, 0, n_seeks)  # see `n_measured_blocks`
    if not paths.count:
        results.paths, results.offsets = paths, np.zeros(1, np.int64)
        return results

    intervals = find_segments(trellis, paths, encoder).tolist()
    results.paths, results.offsets = copy_best_path(trellis, paths), np.zeros(len(intervals) + 1, np.int64)
    traceback.local = create_local_columns(traceback.table, trellis, paths, range(*intervals[0]), n_seeks)
    cdef PathEntry best = paths.entries[0]
    cdef LocalSearch local_search = LocalSearch(enumerator, trellis, paths)
    cdef DistinctSearch distinct_search = (
        None if by_path else DistinctSearch(traceback, trellis, paths, encoder if distinct == "output" else None)
    )
    local_search.is_reused = True
    for index, (start, stop) in enumerate(intervals):
        paths.entries[0] = best  # `retain_paths` gives it a copy of its run
        traceback.reset_search(paths, 1, 0)
        if k > 1:
            traceback.local.set_range(start, stop)
            if by_path:
                local_search.find_paths(k, within)
            else:
                distinct_search.find_paths(k, within)
                paths.retain_paths(distinct_search.entries, distinct_search.n_results)
        append_paths(results.paths, paths)
        results.offsets[index + 1] = results.paths.count
        check_interrupt()
    return results


cdef object find_segments(Trellis trellis, PathSet paths, encoder):
    """Return rows of (start, stop) for the best path, whose states may be those of a product graph."""
    origin, starts = trellis.graph.arrays.origin, encoder.segment_starts
    if origin is not None:
        encoder = SimpleNamespace(
            state_labels=encoder.state_labels[origin], segment_starts=None if starts is None else starts[origin]
        )
    return paths.get_segments(encoder, [0])[:, 2:]


cdef PathSet copy_best_path(Trellis trellis, PathSet paths):
    """Return a PathSet with run 0 of `paths`, and no entry."""
    cdef PathSet copy = create_path_set(trellis.graph, trellis.length)
    append_cells(copy, paths, 0, paths.length, 0, paths.runs[0].visits_end)
    copy.add_run(paths.runs[0])
    return copy


cdef int append_cells(
    PathSet target, PathSet source, Py_ssize_t first_state, Py_ssize_t n_states, Py_ssize_t first_visit,
    Py_ssize_t n_visits,
) except -1:
    cdef Py_ssize_t width = source.width
    reserve_capacity(&target.pool, target.n_pooled + n_states, width)
    memcpy(<char*>target.pool + target.n_pooled * width, <char*>source.pool + first_state * width, n_states * width)
    if n_visits:
        reserve_capacity(&target.visits, target.n_visits + n_visits, 1)
        memcpy(target.visits + target.n_visits, source.visits + first_visit, n_visits)
    target.n_pooled, target.n_visits = target.n_pooled + n_states, target.n_visits + n_visits
    return 0


cdef int append_paths(PathSet target, PathSet source) except -1:
    """Append all paths of `source` to `target`. Both have the same run 0, which is not copied."""
    cdef int64_t n = source.length, n_best_visits = source.runs[0].visits_end
    cdef int64_t pool_shift = target.n_pooled - n, visit_shift = target.n_visits - n_best_visits
    cdef int64_t run_shift = target.n_runs - 1, entry_shift = target.count, i
    cdef PathRun run
    cdef PathEntry entry
    append_cells(target, source, n, source.n_pooled - n, n_best_visits, source.n_visits - n_best_visits)
    for i in range(1, source.n_runs):
        run = source.runs[i]
        run.base += pool_shift if run.base else 0
        run.earlier += run_shift if run.earlier > 0 else 0
        if run.visits_end > n_best_visits:
            run.visits_begin, run.visits_end = run.visits_begin + visit_shift, run.visits_end + visit_shift
        target.add_run(run)
    for i in range(source.count):
        entry = source.entries[i]
        entry.parent += entry_shift if entry.parent >= 0 else 0
        target.add_entry(entry.score, entry.parent, entry.cut, entry.run + run_shift if entry.run else 0)
    return 0
