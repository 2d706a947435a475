"""The best path of each of the k best labellings or outputs, however many paths share one.

This is A* search with on-the-fly determinization over suffixes, with the Viterbi scores as an exact heuristic (Mohri
and Riley 2002); suffixes.pxd defines a suffix. The child of a labelling's suffix is keyed by position and label, so its
cells share one position. The child of an output's suffix is keyed by label alone, so its cells are the ends of a
segment at many positions. After a pop, the cheapest cell follows the Viterbi tree to position 0, and only the other
children on the way are queued, so each pop yields one result even under ties. Spans without a sidetrack below the limit
are skipped.

Without a limit, each suffix of an output would have cells at all positions, and with few labels the k cheapest suffixes
are found late. So outputs are searched by iterative deepening. Ties do not depend on the limit.

A local search needs no additional states. In the first result's suffixes, the cheapest cell is the best path's, and its
interval is still to come. Any other cell on the best path has rejoined it, and must remain on it.
"""

cimport cython
from libc.math cimport INFINITY, nextafter, pow
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.enumeration.best_output cimport BestOutput
from kbest._engine.enumeration.local_columns cimport UNRESTRICTED, create_local_columns
from kbest._engine.enumeration.relaxation cimport Step, relax_edges, relax_pending_cell, relax_state
from kbest._engine.enumeration.spans cimport N_LEVELS, Span, SpanCache, get_span_length
from kbest._engine.enumeration.suffixes cimport (
    SidetrackNode, SuffixCell, SuffixQueue, SuffixState, add_child_cell, record_sidetrack, reserve_nodes,
)
from kbest._engine.enumeration.traceback cimport Traceback, filter_active_edges, get_best_path_edges, get_source_column
from kbest._engine.kernels.simd cimport prefetch
from kbest._engine.kernels.table cimport get_column
from kbest._engine.pathset cimport PathSet, create_path_set, exceeds_threshold, get_search_margin, read_state
from kbest._engine.support.heap cimport HeapEntry
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph, get_cell_key
from kbest._engine.trellis.trellis cimport (
    TRACEBACK_BUFFER, EdgeList, Trellis, find_best_edge, get_final_edges, get_incoming_edges,
    get_step_weights, get_window,
)


def decode(Trellis trellis, Py_ssize_t k, double within, overlap_range, encoder, double initial_limit=0):
    """Return the k best outputs, or labellings if `encoder` is None.

    In a local search, the changed interval must overlap `overlap_range`. `initial_limit` affects only the speed.
    """
    cdef Traceback traceback = Traceback()
    cdef PathSet paths = create_path_set(trellis.graph, trellis.length)
    cdef Py_ssize_t n_seeks = 4 * (k - 1)
    traceback.select_table(trellis, overlap_range is not None and len(overlap_range) < trellis.length)
    with nogil:
        traceback.trace_best_path(trellis, paths, 1, 0, n_seeks)
    if not paths.count or k == 1:
        return paths
    if overlap_range is not None:
        traceback.local = create_local_columns(traceback.table, trellis, paths, overlap_range, n_seeks)
    cdef DistinctSearch search = DistinctSearch(traceback, trellis, paths, encoder)
    search.initial_limit = initial_limit
    search.find_paths(k, within)
    paths.retain_paths(search.entries, search.n_results)
    return paths


@cython.final
cdef class DistinctSearch:
    def __cinit__(self, Traceback traceback, Trellis trellis, PathSet paths, encoder):
        cdef Graph graph = trellis.graph
        cdef Py_ssize_t m = graph.n_states, state
        cdef const uint8_t* base_starts = NULL
        self.traceback, self.trellis, self.paths, self.by_output = traceback, trellis, paths, encoder is not None
        self.queue, self.best_output, self.blank_label = SuffixQueue(graph.n_labels + 1), BestOutput(), -1
        if self.by_output:
            self.blank_label = encoder.blank_index
            if encoder.segment_starts is not None:
                base_starts = <uint8_t*>get_data_pointer(encoder.segment_starts)
        reserve_capacity(&self.current, (1 + self.by_output) * m, sizeof(SuffixState))
        reserve_capacity(&self.reached, (1 + self.by_output) * m, sizeof(SuffixState))
        reserve_capacity(&self.state_index, 2 * m, sizeof(int32_t))
        reserve_capacity(&self.starts_segment, m + 1, sizeof(uint8_t))
        self.starts_segment[m] = False  # the end of the path
        for state in range(m):
            self.state_index[state] = self.state_index[m + state] = -1
            self.starts_segment[state] = graph.label[state] >= 0 and (
                graph.label[state] == self.blank_label
                or (base_starts != NULL and base_starts[state if graph.origin == NULL else graph.origin[state]])
            )

    def __dealloc__(self):
        release_array(self.entries)
        release_array(self.starts_segment)
        release_array(self.current)
        release_array(self.reached)
        release_array(self.state_index)
        release_array(self.node_stack)

    cdef int find_paths(self, Py_ssize_t k, double within) except -1:
        self.spans = SpanCache(self.traceback, self.trellis)
        self.spans.starts_segment, self.spans.blank_label = self.starts_segment, self.blank_label
        cdef double max_cost = self.initial_limit if self.by_output else INFINITY
        cdef Py_ssize_t i, previous_steps = 0
        with nogil:
            if self.traceback.local is not None:
                self.traceback.local.extend_search_limit(min(max_cost, within))
            while True:
                max_cost = min(max_cost, within)
                search_suffixes(self, k, max_cost, within)
                if self.traceback.local is not None and self.traceback.local.extend_search_limit(
                    self.queue.results.cells[k - 1].cost if self.n_results == k else max_cost
                ):
                    continue
                if self.traceback.local is not None:
                    self.min_pruned_cost = min(self.min_pruned_cost, self.traceback.local.min_cost_past_limit)
                if self.n_results == k or max_cost == within or self.min_pruned_cost == INFINITY:
                    break
                max_cost, previous_steps = choose_next_limit(self, k, max_cost, previous_steps), self.n_steps
            reserve_capacity(&self.entries, self.n_results, sizeof(int64_t))
            for i in range(self.n_results):
                self.entries[i] = build_path(self, self.queue.results.cells[i].node)
                self.paths.entries[self.entries[i]].score = (
                    self.paths.entries[0].score - self.queue.results.cells[i].cost
                )
        return 0


cdef double choose_next_limit(
    DistinctSearch self, Py_ssize_t k, double limit, Py_ssize_t previous_steps
) noexcept nogil:
    """Extrapolate the limit that gives k results, but cautiously, since the work grows much faster than the limit."""
    cdef double factor = pow(<double>k / self.n_results, 0.8)
    if self.n_results == 1 and self.n_steps < 2 * previous_steps:
        factor = 3
    return max(self.min_pruned_cost, limit * min(max(factor, 1.2), 3))


cdef int search_suffixes(DistinctSearch self, Py_ssize_t k, double max_cost, double within) except -1 nogil:
    """Fill `queue.results` with up to k results that cost at most `max_cost`, plus a margin."""
    cdef double best = self.paths.entries[0].score
    cdef Py_ssize_t t = self.trellis.length if self.traceback.local is None else self.traceback.local.search_limit
    self.queue.reset(k, nextafter(get_search_margin(max_cost), INFINITY))
    self.constant_until, self.change_cost, self.min_pruned_cost, self.n_steps = 0, INFINITY, INFINITY, 0
    self.current[0], self.n_current, self.has_best = SuffixState(0, 0, 0, get_best_path_state(self, t), 0), 1, True
    self.label = -1 if t == self.trellis.length else self.trellis.graph.label[self.current[0].state]
    self.n_results = 1
    while self.n_results < k:
        extend_suffix(self, t, self.queue.results.cells[self.n_results - 1].cost)
        if not self.queue.n_queued or exceeds_threshold(best - self.queue.heap[0].cost, best, within):
            break
        self.queue.pop_suffix()
        self.n_results, self.n_current, self.has_best = self.n_results + 1, 0, False
        self.label = self.trellis.graph.label[self.queue.pending.cells[0].state]
    return 0


cdef inline int32_t get_best_path_state(DistinctSearch self, Py_ssize_t t) noexcept nogil:
    """Return the best path's state at t, or m for t = n."""
    if t == self.trellis.length:
        return self.trellis.graph.n_states
    return read_state(self.paths.pool, self.paths.width, t)


cdef inline bint is_fixed_to_best_path(DistinctSearch self, Py_ssize_t t, int32_t state, bint is_best) noexcept nogil:
    """Whether a state of a local search must follow the best path: its interval is complete, or would miss the range.
    """
    if self.traceback.local is None or state != get_best_path_state(self, t):
        return False
    return self.n_results > 1 or not is_best or t <= self.traceback.local.start


cdef inline bint is_past_range(DistinctSearch self, Py_ssize_t t) noexcept nogil:
    """Whether a local search is following the best path, and the cells before t are masked."""
    return self.traceback.local is not None and self.n_results == 1 and t > self.traceback.local.masked.range_end


cdef inline Py_ssize_t get_pending_position(DistinctSearch self) noexcept nogil:
    """Return the position of the current suffix's next cell, or -1."""
    return self.queue.pending.cells[self.queue.pending.count - 1].position if self.queue.pending.count else -1


cdef inline bint has_single_state(DistinctSearch self) noexcept nogil:
    """Whether only the cheapest cell's path remains of the current suffix."""
    return self.n_current == 1 and not self.queue.pending.count and not self.queue.n_children


cdef int extend_suffix(DistinctSearch self, Py_ssize_t t, double cost) except -1 nogil:
    """Extend the current suffix, of `cost`, to a complete result, and queue the alternative suffixes."""
    cdef Py_ssize_t n_skipped, i
    while cost < self.queue.limit:
        if not self.n_current:
            if not self.queue.pending.count:
                self.label = self.best_child
                self.queue.push_children(self.best_child, self.best_child_cell)
                if self.traceback.local is not None:
                    skip_common_segments(self)
                continue
            if not (t := get_pending_position(self) + 1):
                break
        elif not t:
            if not self.by_output:
                break
            for i in range(self.n_current):  # the last child has no further label
                add_child(self, self.trellis.graph.n_labels, -1, self.current + i, self.has_best and not i)
            self.n_current = 0
            continue
        elif has_single_state(self) and is_fixed_to_best_path(self, t, self.current[0].state, True):
            break
        elif not t & (get_span_length(0) - 1) and t < self.trellis.length and not is_past_range(self, t):
            if n_skipped := skip_longest_span(self, t):
                t -= n_skipped
                continue
            if not self.by_output and is_last_segment(self, t):
                break
        step_backward(self, t)
        t -= 1
        if self.queue.n_nodes > self.queue.gc_threshold:
            self.queue.collect_garbage(self.current, self.n_current)
    return 0


cdef int skip_common_segments(DistinctSearch self) except -1 nogil:
    """If all cells of the current suffix are fixed to the best path, move them back while their labels agree."""
    cdef SuffixCell* cells = self.queue.pending.cells
    cdef Py_ssize_t i
    for i in range(self.queue.pending.count):
        if cells[i].position < 0 or not is_fixed_to_best_path(
            self, cells[i].position, cells[i].state, i == self.queue.best_pending
        ):
            return 0
    if self.best_output.length < 0:
        self.best_output.read_segments(self.trellis, self.paths, self.starts_segment, self.blank_label)
    self.best_output.skip_common_segments(cells, self.queue.pending.count)
    self.label = self.trellis.graph.label[cells[0].state]
    return 0


cdef bint is_last_segment(DistinctSearch self, Py_ssize_t t) except -1 nogil:
    """Whether every label change at or before t exceeds the limit. The remaining cost budget never increases."""
    cdef const int32_t* label = self.trellis.graph.label
    cdef const double* column
    cdef Py_ssize_t state, e
    cdef EdgeList edges
    cdef double best
    if self.traceback.segments is not None:  # every segment ends in a silent state, which counts as a change
        return False
    while not self.current[0].cost + self.change_cost < self.queue.limit:
        if self.constant_until >= t:
            return True
        self.constant_until, self.change_cost = self.constant_until + 1, INFINITY
        for state in range(
            get_window(self.trellis, self.constant_until).low, get_window(self.trellis, self.constant_until).high
        ):
            edges = get_incoming_edges(self.trellis, self.constant_until, state)
            column = get_source_column(self.traceback, self.trellis, edges, UNRESTRICTED)
            best = find_best_edge(edges, column).best
            for e in range(edges.count if best > -INFINITY else 0):
                if label[edges.source[e]] != label[state]:
                    self.change_cost = min(self.change_cost, best - (column[edges.source[e]] + edges.weight[e]))
            poll_interrupt(&self.estimated_ns, 4 + 2 * edges.count)
    return self.constant_until > t


cdef Py_ssize_t skip_longest_span(DistinctSearch self, Py_ssize_t t) except -1 nogil:
    """Skip the longest span that `try_skip_span` accepts, and return its length, or 0."""
    cdef int level
    cdef Py_ssize_t length
    for level in range(N_LEVELS - 1, -1, -1):
        length = get_span_length(level)
        if not t & (length - 1) and get_pending_position(self) < t - length and try_skip_span(self, level, t):
            return length
    return 0


cdef bint try_skip_span(DistinctSearch self, int level, Py_ssize_t t) except -1 nogil:
    """Skip a span unless a state has a sidetrack below the limit, two states merge, or their suffixes may diverge."""
    cdef Py_ssize_t i, n_moved = 0
    cdef bint can_skip = True, is_fixed, is_single = has_single_state(self)
    cdef double limit = self.queue.limit
    cdef SuffixState item
    cdef Span span
    for i in range(self.n_current):
        item = self.current[i]
        if not item.cost < limit:
            continue
        is_fixed = is_fixed_to_best_path(self, t, item.state, self.has_best and not i)
        can_skip = (
            self.spans.get_span(level, t, item.state, 0 if is_fixed else limit - item.cost, &span)
            and (is_fixed or not item.cost + span.min_cost < limit)
            and (is_single or span.label >= 0)
            and self.state_index[span.state] < 0
        )
        if not can_skip:
            break
        if not is_fixed:
            self.min_pruned_cost = min(self.min_pruned_cost, item.cost + span.min_cost)
        item.state, self.state_index[span.state] = span.state, n_moved
        self.reached[n_moved] = item
        n_moved += 1
    for i in range(n_moved):
        self.state_index[self.reached[i].state] = -1
    if can_skip:
        self.current, self.reached, self.n_current = self.reached, self.current, n_moved
        if is_single:
            self.label = self.trellis.graph.label[self.current[0].state]
    self.n_steps += n_moved
    poll_interrupt(&self.estimated_ns, 20 * n_moved)
    return can_skip


cdef int step_backward(DistinctSearch self, Py_ssize_t t) except -1 nogil:
    """Move `current` from position t to its predecessors, through silent states, and add the pending cells."""
    cdef Step step = Step(
        self.reached, self.state_index, 0, -1, self.trellis.graph.n_states, self.trellis.graph.label,
        -1 if self.label == self.blank_label else self.label, self.queue.limit, self.min_pruned_cost,
    )
    cdef Py_ssize_t i, n_current = self.n_current, n_scanned = 0, next_row = 0, n_silent_pending = 0, rank = 0
    cdef Py_ssize_t state_rank, index, lookahead = 2 * self.traceback.table.stride
    cdef Py_ssize_t best_index = 0 if self.has_best else -1
    cdef int64_t key = (t + 1) * self.paths.keys_per_position
    cdef const uint8_t* starts_segment = self.starts_segment
    cdef const int64_t* indptr = self.trellis.graph.indptr
    cdef SuffixState* item
    cdef bint is_best, row, is_regular = self.traceback.local is None and t < self.trellis.length
    cdef EdgeList edges = get_final_edges(self.trellis), all_edges
    cdef const double* column = NULL
    cdef bint has_columns = self.traceback.segments is None
    edges.column = t - 1
    if n_current and has_columns:
        column = get_source_column(self.traceback, self.trellis, edges, UNRESTRICTED)
    all_edges = EdgeList(0, self.trellis.graph.source, self.trellis.graph.weight, t - 1)
    if self.trellis.by_step.weights != NULL and t < self.trellis.length:
        all_edges.weight = get_step_weights(self.trellis, t - 1, TRACEBACK_BUFFER)
    i = -1
    while True:
        i += 1
        if i < n_current:
            item, is_best = self.current + i, i == best_index
            if not item.cost < step.limit:
                continue
            row = starts_segment[item.state]
            prefetch(column + item.state - lookahead)  # its sources are usually adjacent states
            if not is_regular and relax_local_edges(self, &step, t, item, row, is_best):
                continue
            if t < self.trellis.length:
                edges = EdgeList(
                    indptr[item.state + 1] - indptr[item.state], all_edges.source + indptr[item.state],
                    all_edges.weight + indptr[item.state], t - 1,
                )
        else:
            if not self.trellis.graph.n_silent:
                break
            while n_scanned < step.n_reached:
                if state_rank := self.trellis.graph.rank[step.reached[n_scanned].state]:
                    n_silent_pending, rank = n_silent_pending + 1, max(rank, state_rank)
                n_scanned += 1
            if not n_silent_pending:
                break
            # In reverse topological order, so that all successors are relaxed first.
            while (index := step.state_index[next_row * step.m + self.trellis.graph.silent_order[rank - 1]]) < 0:
                rank, next_row = rank - next_row, 1 - next_row
            item, is_best, row = step.reached + index, index == step.best_index, next_row
            rank, next_row, n_silent_pending = rank - next_row, 1 - next_row, n_silent_pending - 1
            reserve_nodes(self.queue, 1)
            record_sidetrack(self.queue, item)
            edges = get_incoming_edges(self.trellis, t - 1, item.state)
            key = get_cell_key(self.trellis.graph, t - 1, item.state)
        if not has_columns and edges.count > 1:
            column = get_source_column(self.traceback, self.trellis, edges, UNRESTRICTED)
        if edges.count > 4:
            self.estimated_ns += edges.count
            edges = filter_active_edges(self.traceback, self.trellis, edges)
        relax_edges(&step, item, edges, column, key, row, is_best)
    while get_pending_position(self) == t - 1:
        relax_pending_cell(self.queue, &step)
    self.min_pruned_cost, self.n_steps = step.min_pruned_cost, self.n_steps + n_current
    split_by_label(self, t - 1, step.n_reached, step.best_index)
    return poll_interrupt(&self.estimated_ns, 20 + 20 * step.n_reached)


cdef inline bint relax_local_edges(
    DistinctSearch self, Step* step, Py_ssize_t t, const SuffixState* item, bint row, bint is_best
) except -1 nogil:
    """Relax the edges into a cell of the best path that a local search restricts. Return False for any other cell."""
    cdef bint is_fixed = is_fixed_to_best_path(self, t, item.state, is_best)
    if not (is_fixed or (is_best and is_past_range(self, t))):
        return False
    relax_state(step, item, item.cost, 0, get_best_path_state(self, t - 1), row, is_best)
    if is_fixed:
        return True
    # An interval that ends here must extend back to the range.
    cdef EdgeList edges = get_best_path_edges(self.trellis, self.paths, t)
    cdef double best = find_best_edge(edges, get_column(self.traceback.table, self.trellis, t - 1)).best, cost
    cdef const double* column = self.traceback.local.get_masked_column(t - 1, UNRESTRICTED)
    cdef Py_ssize_t e
    for e in range(edges.count):
        cost = best - (column[edges.source[e]] + edges.weight[e])
        if cost < step.limit:
            relax_state(step, item, cost, (t + 1) * self.paths.keys_per_position, edges.source[e], row, False)
        else:
            step.min_pruned_cost = min(step.min_pruned_cost, cost)
    self.estimated_ns += edges.count
    return True


cdef inline int split_by_label(
    DistinctSearch self, Py_ssize_t t, Py_ssize_t n_reached, Py_ssize_t best_index
) except -1 nogil:
    """Move the states reached at t to `current`, or to the child of their label.

    For an output, a state remains current within the first segment and the blanks before it. For a labelling, each
    position completes the children, and that of the cheapest state becomes current.
    """
    cdef const int32_t* labels = self.trellis.graph.label
    cdef int32_t* state_index = self.state_index
    cdef SuffixState* reached = self.reached
    cdef SuffixState* item
    cdef Py_ssize_t i, state, count = n_reached
    if not self.by_output:
        self.label = labels[reached[best_index].state]
    cdef int32_t label, current_label = self.label
    reserve_nodes(self.queue, n_reached)
    for i in range(n_reached - 1, -1, -1):
        item = reached + i
        state = item.state
        label = labels[state]
        record_sidetrack(self.queue, item)
        if state_index[state] == i:
            state_index[state] = -1
            if label >= 0 and (label == current_label or label == self.blank_label):
                continue
        else:
            state_index[self.trellis.graph.n_states + state] = -1
        if label >= 0:
            add_child(self, label, t, item, i == best_index)
        count -= 1
        item[0], best_index = reached[count], -1 if i == best_index else i if count == best_index else best_index
    if best_index > 0:
        reached[0], reached[best_index] = reached[best_index], reached[0]
    self.current, self.reached, self.n_current, self.has_best = reached, self.current, count, best_index >= 0
    if self.queue.n_children and not self.by_output:
        self.queue.push_children(-1, -1)
    return 0


cdef inline int add_child(
    DistinctSearch self, int32_t label, Py_ssize_t t, const SuffixState* item, bint is_best
) except -1 nogil:
    if is_best:
        self.best_child, self.best_child_cell = label, self.queue.child_cells.count
    return add_child_cell(self.queue, label, t, item)


cdef int64_t build_path(DistinctSearch self, int64_t node) except -1 nogil:
    """Return the PathSet entry for the sidetracks up to `node`, tracing those that have no entry yet."""
    cdef Py_ssize_t depth = 0
    cdef SidetrackNode* sidetrack
    while self.queue.nodes[node].entry < 0:
        reserve_capacity(&self.node_stack, depth + 1, sizeof(int64_t))
        self.node_stack[depth], node = node, self.queue.nodes[node].parent
        depth += 1
    while depth:
        depth -= 1
        node = self.node_stack[depth]
        sidetrack = self.queue.nodes + node
        self.traceback.trace_from_sidetrack(
            self.trellis, self.paths, HeapEntry(0, sidetrack.key, sidetrack.source, UNRESTRICTED), 0
        )
        sidetrack.entry = self.paths.count
        self.paths.add_entry(0, self.queue.nodes[sidetrack.parent].entry, sidetrack.key, self.paths.n_runs - 1)
    return self.queue.nodes[node].entry
