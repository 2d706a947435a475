"""The Viterbi pass and its tracebacks; traceback.pxd has the design."""

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, nextafter
from libc.stdint cimport INT64_MAX, int64_t

from kbest._engine.enumeration.cell_map cimport CellHashMap, get_or_insert
from kbest._engine.enumeration.chunked_viterbi cimport run_viterbi_pass
from kbest._engine.enumeration.local_columns cimport OFF_BEST_PATH, ON_BEST_PATH, UNRESTRICTED, TracebackMode
from kbest._engine.enumeration.speculation cimport TracebackOutput, can_trace, trace_interval
from kbest._engine.kernels.interface cimport SpeculativeTraceback
from kbest._engine.kernels.segmental.table cimport get_segment_table
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.kernels.weights cimport MAX_PLUS
from kbest._engine.pathset cimport PathRun, PathSet, get_search_margin, read_state, write_state
from kbest._engine.support.heap cimport HeapEntry, make_heap, sift_down
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport is_expanded
from kbest._engine.trellis.graph cimport get_cell_key
from kbest._engine.trellis.trellis cimport (
    BestEdge, EdgeList, Trellis, find_best_edge, get_final_edges, get_incoming_edges,
)

cdef enum:
    DENSE_SPACING = 2    # positions between hashed cells: the maximum delay in detecting a join
    SPARSE_SPACING = 64  # the spacing after LONG_RUN_LENGTH positions
    LONG_RUN_LENGTH = 512


cdef class Traceback:
    def __cinit__(self):
        self.table, self.visited_cells = CheckpointedTable(), CellHashMap()

    def __dealloc__(self):
        release_array(self.sidetracks)
        release_array(self.speculations)

    cdef int select_table(self, Trellis trellis, bint masks_columns) except -1 nogil:
        if is_expanded(trellis) and not masks_columns:
            with gil:
                self.segments = get_segment_table(trellis, self.segments)
        return self.table.bind_graph(trellis.graph, MAX_PLUS) if self.segments is None else 0

    cdef bint trace_best_path(
        self, Trellis trellis, PathSet paths, Py_ssize_t k, double within, Py_ssize_t n_seeks
    ) except -1 nogil:
        self.reset_search(paths, k, within)
        reserve_capacity(&paths.pool, trellis.length + (1024 + trellis.length // 64) * (n_seeks > 0), paths.width)
        cdef double score
        if self.segments is None:
            fill_table(self, trellis, paths, n_seeks)
            score = self.table.compute_score(trellis)
        else:
            self.n_speculated, score = 0, self.segments.run_pass(trellis)
        if not score > -INFINITY:
            return False
        cdef EdgeList last = get_final_edges(trellis)
        cdef int64_t end_key = (trellis.length + 1) * paths.keys_per_position
        trace_run(self, trellis, paths, last.column, select_predecessor(self, trellis, last, end_key), True)
        self.n_measured_blocks = self.n_speculated if k > 1 else 0
        self.limit = self.bound  # k - 1 paths that cost no more than this are now known
        paths.add_entry(score, -1, INT64_MAX, 0)
        return True

    cdef int trace_from_sidetrack(
        self, Trellis trellis, PathSet paths, Sidetrack sidetrack, double base_cost
    ) except -1 nogil:
        cdef int64_t per_position = paths.keys_per_position, t = sidetrack.key - 2
        if per_position > 1:
            t = sidetrack.key // per_position - (1 if sidetrack.key % per_position else 2)
        self.base_cost, self.run_begin, self.mode = base_cost, self.n_sidetracks, <TracebackMode>sidetrack.item
        self.bound = self.limit if base_cost < self.limit else 0
        return trace_run(self, trellis, paths, t, sidetrack.source, False)

    cdef void reset_search(self, PathSet paths, Py_ssize_t k, double within) noexcept nogil:
        self.max_sidetracks, self.base_cost, self.mode = k - 1, 0, UNRESTRICTED
        self.limit = self.bound = nextafter(get_search_margin(within), INFINITY) if k > 1 else 0
        self.n_sidetracks = self.run_begin = self.visited_cells.count = self.visited_cells.n_slots = 0
        paths.count = paths.n_runs = min(paths.count, 1)
        paths.n_pooled, paths.n_visits = paths.length, paths.runs[0].visits_end if paths.count else 0

    cdef int collect_local_sidetracks(self, Trellis trellis, PathSet paths) except -1 nogil:
        cdef Py_ssize_t t = self.local.search_limit + 1, e, best_state, block
        cdef const double* column
        cdef double best, cost
        cdef EdgeList edges
        while (t := t - 1) > self.local.start:
            block = t >> self.table.block_bits
            if 0 < block <= self.n_measured_blocks and not self.speculations[block].min_cost < self.bound:
                t = block << self.table.block_bits
                continue
            edges, best_state = get_best_path_edges(trellis, paths, t), read_state(paths.pool, paths.width, t - 1)
            best = find_best_edge(edges, get_column(self.table, trellis, t - 1)).best
            column = self.local.get_masked_column(
                t - 1, OFF_BEST_PATH if has_silent_source(trellis, edges) else UNRESTRICTED
            )
            for e in range(edges.count):
                cost = best - (column[edges.source[e]] + edges.weight[e])
                if cost < self.bound and edges.source[e] != best_state:
                    add_sidetrack(
                        self, HeapEntry(cost, (t + 1) * paths.keys_per_position, edges.source[e], OFF_BEST_PATH)
                    )
            poll_interrupt(&self.estimated_ns, 4 * edges.count + trellis.graph.n_silent)
        self.limit = self.bound
        return 0

    cdef int collect_silent_sidetracks(self, Trellis trellis, PathSet paths, double base_cost) except -1 nogil:
        cdef Py_ssize_t t, state
        cdef EdgeList edges
        self.base_cost, self.run_begin, self.mode, self.bound = base_cost, self.n_sidetracks, ON_BEST_PATH, self.limit
        self.max_sidetracks = PY_SSIZE_T_MAX  # these are not results by themselves, so none may evict another
        for t in range(trellis.length, -1, -1):
            edges = get_best_path_edges(trellis, paths, t)
            if has_silent_source(trellis, edges):
                state = select_predecessor(self, trellis, edges, (t + 1) * paths.keys_per_position)
                while state < trellis.graph.n_states and trellis.graph.rank[state]:
                    edges = get_incoming_edges(trellis, t - 1, state)
                    state = select_predecessor(self, trellis, edges, get_cell_key(trellis.graph, t - 1, state))
            poll_interrupt(&self.estimated_ns, 4 * edges.count + trellis.graph.n_silent)
        return 0


cdef inline bint has_silent_source(Trellis trellis, EdgeList edges) noexcept nogil:
    cdef Py_ssize_t e
    for e in range(edges.count if trellis.graph.n_silent else 0):
        if edges.source[e] < trellis.graph.n_states and trellis.graph.rank[edges.source[e]]:
            return True
    return False


cdef inline Py_ssize_t select_predecessor(Traceback self, Trellis trellis, EdgeList edges, int64_t key) except -1 nogil:
    """Return the source of the best edge, and record the other edges below the cost bound as sidetracks."""
    return edges.source[0] if edges.count == 1 else scan_edges(self, trellis, &edges, key)


cdef Py_ssize_t scan_edges(Traceback self, Trellis trellis, const EdgeList* edge_list, int64_t key) except -1 nogil:
    cdef EdgeList edges = edge_list[0]
    cdef const double* column = (
        get_source_column(self, trellis, edges, self.mode) if self.segments is None
        else self.segments.get_source_scores(trellis, &edges, max(self.bound, get_search_margin(self.bound)))
    )
    cdef BestEdge best_edge = find_best_edge(edges, column)
    cdef Py_ssize_t e
    cdef double cost
    if best_edge.best - best_edge.second_best < self.bound:
        for e in range(edges.count):
            cost = best_edge.best - (column[edges.source[e]] + edges.weight[e])
            if cost < self.bound and self.base_cost + cost < self.limit and edges.source[e] != best_edge.source:
                add_sidetrack(self, HeapEntry(cost, key, edges.source[e], self.mode))
    return best_edge.source


cdef int add_sidetrack(Traceback self, Sidetrack sidetrack) except -1 nogil:
    """At `max_sidetracks`, the run's sidetracks form a max-heap by cost, and a new one replaces the top."""
    cdef Py_ssize_t count = self.n_sidetracks - self.run_begin
    if count == self.max_sidetracks:
        self.sidetracks[self.run_begin] = sidetrack
        sift_down(self.sidetracks + self.run_begin, count, 0, False)
    else:
        reserve_capacity(&self.sidetracks, max(self.n_sidetracks + 1, 64), sizeof(Sidetrack))
        self.sidetracks[self.n_sidetracks] = sidetrack
        self.n_sidetracks += 1
        if count + 1 < self.max_sidetracks:
            return 0
        make_heap(self.sidetracks + self.run_begin, self.max_sidetracks, False)
    self.bound = self.sidetracks[self.run_begin].cost
    return 0


cdef inline int trace_run(
    Traceback self, Trellis trellis, PathSet paths, Py_ssize_t t, Py_ssize_t state, bint first
) except -1 nogil:
    cdef Py_ssize_t m = trellis.graph.n_states, pool_begin = paths.n_pooled, top = t, block, i, swapped
    cdef Py_ssize_t n_speculated = self.n_speculated if first else 0
    cdef int width = paths.width, bits = self.table.block_bits
    cdef PathRun run = PathRun(0, -1, 0, paths.n_visits, 0)
    cdef SpeculativeTraceback result = SpeculativeTraceback(INFINITY, 0)
    cdef int64_t key
    cdef EdgeList edges
    while state != m:
        key = get_cell_key(trellis.graph, t, state)
        if trellis.graph.rank[state]:
            paths.add_visit(key)
        elif first:
            block = t >> bits
            if 0 < block <= n_speculated and (t + 1) >> bits > block:
                if read_state(paths.pool, width, t) != state:
                    self.speculations[block].min_cost = 0  # it was measured on another path
                elif not self.speculations[block].min_cost < self.bound:
                    t, state = (block << bits) - 1, self.speculations[block].predecessor
                    continue
            if t > block << bits and not self.max_sidetracks and can_trace(trellis):  # k = 1
                result.predecessor = state
                trace_interval(self.table, trellis, get_output(self, paths, False), t, (block << bits) + 1, &result)
                t, state = block << bits, result.predecessor
                continue
            write_state(paths.pool, width, t, state)
        else:
            self.mode = UNRESTRICTED
            if read_state(paths.pool, width, t) == state:
                run.earlier = 0
            elif not t & ((DENSE_SPACING if top - t < LONG_RUN_LENGTH else SPARSE_SPACING) - 1):
                run.earlier = get_or_insert(self.visited_cells, t * m + state + 1, paths.n_runs)
            if run.earlier >= 0:
                run.low = key + 1
                break
            reserve_capacity(&paths.pool, paths.n_pooled + 1, width)
            write_state(paths.pool, width, paths.n_pooled, state)
            paths.n_pooled += 1
        edges = get_incoming_edges(trellis, t, state)
        t, state = edges.column, select_predecessor(self, trellis, edges, key)
        poll_interrupt(&self.estimated_ns, 4 + edges.count)

    if not first:  # its states were written last to first, and end just after position t
        for i in range((paths.n_pooled - pool_begin) // 2):
            swapped = read_state(paths.pool, width, pool_begin + i)
            write_state(paths.pool, width, pool_begin + i, read_state(paths.pool, width, paths.n_pooled - 1 - i))
            write_state(paths.pool, width, paths.n_pooled - 1 - i, swapped)
        run.base = pool_begin - (t + 1)
    run.visits_end = paths.n_visits
    return paths.add_run(run)


cdef inline TracebackOutput get_output(Traceback self, PathSet paths, bint speculates) noexcept nogil:
    cdef SpeculativeTraceback* speculations = self.speculations if speculates else NULL
    return TracebackOutput(paths.pool, paths.width, self.max_sidetracks > 0, speculations)


cdef int fill_table(Traceback self, Trellis trellis, PathSet paths, Py_ssize_t n_seeks) except -1 nogil:
    """Run the Viterbi pass. If the table is checkpointed, trace each block speculatively; see speculation.pxd."""
    self.table.prepare_pass(trellis, n_seeks, 0)
    cdef bint speculates = self.table.checkpointed and can_trace(trellis) and self.table.n_blocks > self.max_sidetracks
    self.n_speculated = self.table.n_blocks - 2 if speculates else 0
    if speculates:
        reserve_capacity(&self.speculations, self.table.n_blocks, sizeof(SpeculativeTraceback))
    return run_viterbi_pass(self.table, trellis, get_output(self, paths, speculates))
