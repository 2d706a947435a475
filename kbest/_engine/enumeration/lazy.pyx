"""Lazy k-best path enumeration; lazy.pxd has the design."""

from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t

from kbest._engine.enumeration.traceback cimport Sidetrack, Traceback
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.pathset cimport PathEntry, PathRun, PathSet, create_path_set, exceeds_threshold
from kbest._engine.support.heap cimport is_ordered_before, make_heap, sift_down
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport is_expanded
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    # Capacity is reserved for the expected number of paths, because incremental growth costs a sixth of the time.
    MAX_RESERVED_PATHS = 4096
    PATHS_PER_SIDETRACK = 8  # of the best path
    SIDETRACKS_PER_PATH = 4
    STATES_PER_PATH = 8


cdef class PathEnumerator:
    def __cinit__(self):
        self.traceback = Traceback()

    def __dealloc__(self):
        release_array(self.links)
        release_array(self.merges)
        release_array(self.stack)
        release_array(self.queue)
        release_array(self.costs)


def decode(Trellis trellis, Py_ssize_t k, double within):
    """Return the k best paths that score at most `within` below the best."""
    cdef PathSet paths = create_path_set(trellis.graph, trellis.length)
    cdef PathEnumerator enumerator = PathEnumerator()
    if not is_expanded(trellis):
        enumerator.traceback.table.bind_graph(trellis.graph, MAX_PLUS)
    with nogil:
        search_paths(enumerator, trellis, paths, k, within)
    return paths


cdef int search_paths(PathEnumerator self, Trellis trellis, PathSet paths, Py_ssize_t k, double within) except -1 nogil:
    self.traceback.select_table(trellis, False)
    if self.traceback.trace_best_path(trellis, paths, k, within, k - 1) and k > 1:
        enumerate_paths(self, trellis, paths, k, within, False)
    return 0


cdef int enumerate_paths(
    PathEnumerator self, Trellis trellis, PathSet paths, Py_ssize_t k, double within, bint local
) except -1 nogil:
    cdef double best = paths.entries[0].score
    cdef Py_ssize_t next_unexpanded = 0  # the first path whose best child is not yet queued
    cdef int32_t run
    cdef Candidate top
    self.n_links = self.n_queued = 0
    reserve_paths(self, paths, min(k, MAX_RESERVED_PATHS, PATHS_PER_SIDETRACK * self.traceback.n_sidetracks + 1))
    self.costs[0] = 0
    init_sidetrack_list(self, paths, 0)
    if local:  # a run that rejoins the best path inherits no sidetracks from it
        self.merges[0].lowest_key = INT64_MAX
    while paths.count < k:
        # A child costs at least as much as its parent and loses ties, so a tie defers its expansion.
        while next_unexpanded < paths.count and (not self.n_queued or self.costs[next_unexpanded] < self.queue[0].cost):
            run = paths.entries[next_unexpanded].run
            push_candidate(self, next_unexpanded, get_next_link(self, paths, run, self.merges[run].head), False)
            next_unexpanded += 1
        if not self.n_queued or exceeds_threshold(best - self.queue[0].cost, best, within):
            break
        top = self.queue[0]
        append_top_path(self, trellis, paths)
        push_candidate(self, top.parent, get_next_link(self, paths, paths.entries[top.parent].run, top.link), True)
    return 0


cdef int reserve_paths(PathEnumerator self, PathSet paths, Py_ssize_t count) except -1 nogil:
    reserve_capacity(&paths.entries, count, sizeof(PathEntry))
    reserve_capacity(&paths.runs, count, sizeof(PathRun))
    reserve_capacity(&paths.pool, paths.length + STATES_PER_PATH * count, paths.width)
    reserve_capacity(&self.costs, count, sizeof(double))
    reserve_capacity(&self.merges, count, sizeof(SidetrackMerge))
    reserve_capacity(&self.stack, count, sizeof(int32_t))
    reserve_capacity(&self.queue, count, sizeof(Candidate))
    reserve_capacity(&self.links, SIDETRACKS_PER_PATH * count, sizeof(SidetrackLink))
    return reserve_capacity(&self.traceback.sidetracks, SIDETRACKS_PER_PATH * count, sizeof(Sidetrack))


cdef int append_top_path(PathEnumerator self, Trellis trellis, PathSet paths) except -1 nogil:
    cdef Candidate top = self.queue[0]
    cdef int64_t index = self.links[top.link].sidetrack
    cdef Sidetrack sidetrack = self.traceback.sidetracks[index]
    if sidetrack.item < 0:
        self.traceback.trace_from_sidetrack(trellis, paths, sidetrack, top.cost)
        sidetrack.item = self.traceback.sidetracks[index].item = paths.n_runs - 1
        init_sidetrack_list(self, paths, sidetrack.item)
    reserve_capacity(&self.costs, paths.count + 1, sizeof(double))
    self.costs[paths.count] = top.cost
    paths.add_entry(paths.entries[0].score - top.cost, top.parent, sidetrack.key, sidetrack.item)
    return poll_interrupt(&self.estimated_ns, 200)


cdef int32_t get_next_link(PathEnumerator self, PathSet paths, int32_t run, int32_t link) except -3 nogil:
    if self.links[link].next == UNKNOWN:
        extend_list(self, paths, run)
    return self.links[link].next


cdef inline bint has_higher_priority(Candidate a, Candidate b) noexcept nogil:
    # non-negative doubles order as integers
    return (<int64_t*>&a.cost)[0] < (<int64_t*>&b.cost)[0] + (a.parent < b.parent)


cdef int push_candidate(PathEnumerator self, Py_ssize_t parent, int32_t link, bint replace) except -1 nogil:
    cdef Candidate candidate = Candidate(INFINITY, parent, link)
    cdef Py_ssize_t index = 0, child = 1
    if candidate.link != END:
        candidate.cost = self.costs[parent] + self.traceback.sidetracks[self.links[candidate.link].sidetrack].cost
    # The best path's children are exempt: the most expensive of them defines the limit.
    if candidate.link == END or (parent and not candidate.cost < self.traceback.limit):
        if not replace:
            return 0
        self.n_queued -= 1
        candidate = self.queue[self.n_queued]
    if replace:  # move the hole to the bottom, where most candidates belong
        while child + 1 < self.n_queued:
            child += has_higher_priority(self.queue[child + 1], self.queue[child])
            self.queue[index] = self.queue[child]
            index, child = child, 2 * child + 1
        if child < self.n_queued:
            self.queue[index], index = self.queue[child], child
    else:
        index = self.n_queued
        self.n_queued += 1
        reserve_capacity(&self.queue, self.n_queued, sizeof(Candidate))
    while index and has_higher_priority(candidate, self.queue[(index - 1) // 2]):
        self.queue[index] = self.queue[(index - 1) // 2]
        index = (index - 1) // 2
    self.queue[index] = candidate
    return 0


cdef inline int32_t create_link(PathEnumerator self, int64_t sidetrack) except -1 nogil:
    if self.n_links == INT32_MAX:
        with gil:
            raise MemoryError("the search exceeds 2**31 - 1 sidetrack links: use a smaller k")
    reserve_capacity(&self.links, self.n_links + 1, sizeof(SidetrackLink))
    self.links[self.n_links] = SidetrackLink(sidetrack, UNKNOWN)
    self.n_links += 1
    return self.n_links - 1


cdef int init_sidetrack_list(PathEnumerator self, PathSet paths, Py_ssize_t run) except -1 nogil:
    cdef Py_ssize_t joined = paths.runs[run].earlier, i
    cdef SidetrackMerge merge
    merge.begin, merge.size = self.traceback.run_begin, self.traceback.n_sidetracks - self.traceback.run_begin
    merge.head = merge.tail = create_link(self, -1)
    merge.lowest_key, merge.inherited = INT64_MAX, END
    for i in range(merge.begin, merge.begin + merge.size):
        merge.lowest_key = min(merge.lowest_key, self.traceback.sidetracks[i].key)
    if joined >= 0 and self.merges[joined].lowest_key < paths.runs[run].low:
        merge.lowest_key, merge.inherited = self.merges[joined].lowest_key, self.merges[joined].head
    reserve_capacity(&self.merges, run + 1, sizeof(SidetrackMerge))
    reserve_capacity(&self.stack, run + 1, sizeof(int32_t))
    self.merges[run] = merge
    return 0


cdef int extend_list(PathEnumerator self, PathSet paths, int32_t run) except -1 nogil:
    """Append one link to the list of `run`, first extending the lists of the runs that it joins if necessary."""
    cdef Sidetrack* sidetracks = self.traceback.sidetracks
    cdef Sidetrack* heap
    cdef SidetrackMerge* merge
    cdef Py_ssize_t depth = 0
    cdef int32_t inherited_link, added
    while True:
        merge, inherited_link = self.merges + run, END
        if merge.inherited != END:
            inherited_link = self.links[merge.inherited].next
            while inherited_link >= 0 and sidetracks[self.links[inherited_link].sidetrack].key >= paths.runs[run].low:
                # it lies after the join
                merge.inherited, inherited_link = inherited_link, self.links[inherited_link].next
                poll_interrupt(&self.estimated_ns, 2)
        if inherited_link == UNKNOWN:
            self.stack[depth], run = run, paths.runs[run].earlier
            depth += 1
            continue

        heap = sidetracks + merge.begin
        if merge.head == merge.tail:
            make_heap(heap, merge.size, True)
        added = END
        if (
            merge.size
            and (inherited_link == END or is_ordered_before(heap, sidetracks + self.links[inherited_link].sidetrack))
        ):
            merge.size -= 1
            heap[0], heap[merge.size] = heap[merge.size], heap[0]
            sift_down(heap, merge.size, 0, True)
            added = create_link(self, merge.begin + merge.size)
        elif inherited_link != END:
            added = create_link(self, self.links[inherited_link].sidetrack)
            merge.inherited = inherited_link
        self.links[merge.tail].next, merge.tail = added, added
        if not depth:
            return 0
        depth -= 1
        run = self.stack[depth]
