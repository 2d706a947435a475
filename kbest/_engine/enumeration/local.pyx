"""The k best paths that differ from the best path in exactly one interval; local_columns.pxd has their scoring.

The first stage enumerates *core* paths, which also share the best path's silent states outside their interval. It is
the lazy enumeration, with no sidetracks after a path rejoins the best path. If several silent routes connect two states
of the best path, a second stage enumerates the *variants* of each core that differ in those routes.
"""

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from kbest._engine.enumeration.lazy cimport (
    END, Candidate, PathEnumerator, append_top_path, enumerate_paths, get_next_link, init_sidetrack_list,
    push_candidate,
)
from kbest._engine.enumeration.local_columns cimport create_local_columns
from kbest._engine.enumeration.traceback cimport Sidetrack, Traceback
from kbest._engine.pathset cimport PathEntry, PathSet, create_path_set, exceeds_threshold
from kbest._engine.support.heap cimport make_heap, sift_down
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis


cdef struct KeyRange:  # of the cells that a core changes: low <= key <= high
    int64_t low, high


cdef class SilentVariants:
    cdef PathEnumerator enumerator
    cdef PathSet paths
    cdef KeyRange* core_keys        # for each entry of `paths`, those of its core
    cdef int64_t* results           # entries, best first
    cdef PathEntry* sorted_entries  # scratch
    cdef Py_ssize_t n_results

    def __dealloc__(self):
        release_array(self.core_keys)
        release_array(self.results)
        release_array(self.sorted_entries)


def decode(Trellis trellis, Py_ssize_t k, double within, overlap_range):
    """Return the k best local paths whose changed interval overlaps `overlap_range`."""
    cdef PathSet paths = create_path_set(trellis.graph, trellis.length)
    cdef Graph graph = trellis.graph
    cdef PathEnumerator enumerator = PathEnumerator()
    cdef Traceback traceback = enumerator.traceback
    cdef bint has_range = len(overlap_range) < trellis.length
    traceback.select_table(trellis, has_range)
    # If every sidetrack of the best path ends a local interval, one traceback suffices. The silent states that end
    # segments allow that, since only one route through them joins two emitting states.
    cdef bint all_sidetracks_local = (
        not has_range and graph.origin == NULL and (not graph.n_silent or traceback.segments is not None)
    )
    with nogil:
        traceback.trace_best_path(trellis, paths, k if all_sidetracks_local else 1, within, k - 1)
    if not paths.count or k == 1:
        return paths
    if all_sidetracks_local:
        with nogil:
            enumerate_paths(enumerator, trellis, paths, k, within, True)
        return paths
    traceback.local = create_local_columns(traceback.table, trellis, paths, overlap_range, k - 1)
    LocalSearch(enumerator, trellis, paths).find_paths(k, within)
    return paths


@cython.final
cdef class LocalSearch:
    def __cinit__(self, PathEnumerator enumerator, Trellis trellis, PathSet paths):
        self.enumerator, self.trellis, self.paths, self.n_silent_sidetracks = enumerator, trellis, paths, -1

    def __dealloc__(self):
        release_array(self.silent_sidetracks)

    cdef int find_paths(self, Py_ssize_t k, double within) except -1:
        cdef Traceback traceback = self.enumerator.traceback
        with nogil:
            traceback.local.extend_search_limit(within)
            while True:
                traceback.reset_search(self.paths, k, within)
                traceback.collect_local_sidetracks(self.trellis, self.paths)
                enumerate_paths(self.enumerator, self.trellis, self.paths, k, within, True)
                if not traceback.local.extend_search_limit(
                    self.enumerator.costs[k - 1] if self.paths.count == k else within
                ):
                    break
        if self.trellis.graph.n_silent and self.paths.count > 1:
            add_silent_variants(self, k, within)
        return 0


cdef int add_silent_variants(LocalSearch search, Py_ssize_t k, double within) except -1:
    cdef SilentVariants self = SilentVariants()
    cdef Traceback traceback = search.enumerator.traceback
    cdef Py_ssize_t i
    self.enumerator, self.paths = search.enumerator, search.paths
    if self.paths.count == k:
        traceback.limit = self.enumerator.costs[k - 1]
    with nogil:
        if search.n_silent_sidetracks < 0:
            sort_silent_sidetracks(search, traceback)
        if select_silent_sidetracks(self, search, traceback, k):
            enumerate_variants(self, search.trellis, k, within)
        for i in range(self.n_results):
            self.results[i] = sort_sidetracks(self, self.results[i])
    return self.paths.retain_paths(self.results, self.n_results) if self.n_results else 0


cdef int sort_silent_sidetracks(LocalSearch search, Traceback traceback) except -1 nogil:
    """Scan the best path, and move its silent sidetracks to `search.silent_sidetracks`."""
    cdef double limit = traceback.limit
    traceback.limit = INFINITY if search.is_reused else limit
    traceback.collect_silent_sidetracks(search.trellis, search.paths, search.enumerator.costs[1])
    cdef Sidetrack* heap = traceback.sidetracks + traceback.run_begin
    cdef Py_ssize_t count = traceback.n_sidetracks - traceback.run_begin, i
    reserve_capacity(&search.silent_sidetracks, count, sizeof(Sidetrack))
    make_heap(heap, count, True)
    for i in range(count):
        search.silent_sidetracks[i], heap[0] = heap[0], heap[count - 1 - i]
        sift_down(heap, count - 1 - i, 0, True)
        poll_interrupt(&traceback.estimated_ns, 100)
    search.n_silent_sidetracks, traceback.limit, traceback.n_sidetracks = count, limit, traceback.run_begin
    return 0


cdef Py_ssize_t select_silent_sidetracks(
    SilentVariants self, LocalSearch search, Traceback traceback, Py_ssize_t k
) except -1 nogil:
    """Set `core_keys`, give `traceback` the silent sidetracks that the k best paths may use, and return their number.

    A sidetrack outside all cores gives each core a variant, so no sidetrack after the k-th such one is needed.
    """
    cdef KeyRange hull = KeyRange(INT64_MAX, 0)
    cdef Py_ssize_t n_outside = 0, core, i
    cdef Sidetrack sidetrack
    reserve_capacity(&self.core_keys, self.paths.count, sizeof(KeyRange))
    for core in range(1, self.paths.count):
        self.core_keys[core] = get_key_range(self, core)
        hull = KeyRange(min(hull.low, self.core_keys[core].low), max(hull.high, self.core_keys[core].high))
    traceback.run_begin, traceback.max_sidetracks = traceback.n_sidetracks, PY_SSIZE_T_MAX
    for i in range(search.n_silent_sidetracks):
        sidetrack = search.silent_sidetracks[i]
        if n_outside == k or not self.enumerator.costs[1] + sidetrack.cost < traceback.limit:
            break
        reserve_capacity(&traceback.sidetracks, traceback.n_sidetracks + 1, sizeof(Sidetrack))
        traceback.sidetracks[traceback.n_sidetracks] = sidetrack
        traceback.n_sidetracks += 1
        n_outside += not hull.low <= sidetrack.key <= hull.high
    return traceback.n_sidetracks - traceback.run_begin


cdef int enumerate_variants(SilentVariants self, Trellis trellis, Py_ssize_t k, double within) except -1 nogil:
    """Merge the cores with their variants, which are appended as entries. A core wins a tie."""
    cdef Py_ssize_t n_cores = self.paths.count, core, entry
    cdef double best = self.paths.entries[0].score
    cdef Candidate top
    cdef int32_t run
    self.enumerator.n_queued = 0
    init_sidetrack_list(self.enumerator, self.paths, 0)
    for core in range(1, n_cores):
        push_variant(self, core, 0, self.enumerator.merges[0].head, False)
    core = 0
    while self.n_results < k:
        if (
            core < n_cores
            and not (self.enumerator.n_queued and self.enumerator.queue[0].cost < self.enumerator.costs[core])
        ):
            entry, core = core, core + 1
        elif self.enumerator.n_queued and not exceeds_threshold(best - self.enumerator.queue[0].cost, best, within):
            entry, top = self.paths.count, self.enumerator.queue[0]
            append_top_path(self.enumerator, trellis, self.paths)
            reserve_capacity(&self.core_keys, entry + 1, sizeof(KeyRange))
            self.core_keys[entry] = self.core_keys[top.parent]
            run = 0 if top.parent < n_cores else self.paths.entries[top.parent].run
            push_variant(self, top.parent, run, top.link, True)
            run = self.paths.entries[entry].run
            push_variant(self, entry, run, self.enumerator.merges[run].head, False)
        else:
            break
        reserve_capacity(&self.results, self.n_results + 1, sizeof(int64_t))
        self.results[self.n_results] = entry
        self.n_results += 1
    return 0


cdef KeyRange get_key_range(SilentVariants self, Py_ssize_t core) noexcept nogil:
    cdef PathEntry entry = self.paths.entries[core]
    cdef int64_t run = entry.run
    while self.paths.runs[run].earlier > 0:
        run = self.paths.runs[run].earlier
    return KeyRange(self.paths.runs[run].low, self.core_keys[entry.parent].high if entry.parent else entry.cut)


cdef int push_variant(SilentVariants self, Py_ssize_t parent, int32_t run, int32_t link, bint replace) except -1 nogil:
    """Push the next sidetrack in the list of `run` that lies outside the core of `parent`."""
    cdef KeyRange core = self.core_keys[parent]
    while (link := get_next_link(self.enumerator, self.paths, run, link)) != END:
        if not core.low <= self.enumerator.traceback.sidetracks[self.enumerator.links[link].sidetrack].key <= core.high:
            break
        poll_interrupt(&self.enumerator.estimated_ns, 4)
    return push_candidate(self.enumerator, parent, link, replace)


cdef int64_t sort_sidetracks(SilentVariants self, int64_t entry) except -1 nogil:
    """Add a copy of `entry` with its sidetracks in descending key order, as PathSet requires, and return it."""
    cdef double score = self.paths.entries[entry].score
    cdef Py_ssize_t depth = 0, i
    while entry:
        reserve_capacity(&self.sorted_entries, depth + 1, sizeof(PathEntry))
        i = depth
        while i and self.sorted_entries[i - 1].cut > self.paths.entries[entry].cut:
            self.sorted_entries[i], i = self.sorted_entries[i - 1], i - 1
        self.sorted_entries[i], entry, depth = self.paths.entries[entry], self.paths.entries[entry].parent, depth + 1
    for i in range(depth - 1, -1, -1):
        self.paths.add_entry(score, entry, self.sorted_entries[i].cut, self.sorted_entries[i].run)
        entry = self.paths.count - 1
    return entry
