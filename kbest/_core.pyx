"""The parallel list Viterbi decoder: a k-way merge of predecessor lists, with a matrix, a tree, or no back pointers.

It takes O(k E) time per position at worst, and O(k m) memory in addition to the back pointers.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, uint8_t

from kbest._engine.kernels.simd cimport prefetch
from kbest._engine.list_viterbi.back_pointers cimport BackPointers
from kbest._engine.list_viterbi.column cimport Cell, Column, Link
from kbest._engine.list_viterbi.merge cimport Input, Merger
from kbest._engine.list_viterbi.pointer_matrix cimport PointerMatrix
from kbest._engine.list_viterbi.tree cimport Tree
from kbest._engine.pathset cimport PathSet, create_path_set, exceeds_threshold, get_search_margin
from kbest._engine.streaming.chunks cimport IncomingEdges, get_position_edges, get_state_edges
from kbest._engine.streaming.lag_pruner cimport LagPruner
from kbest._engine.streaming.snapshot cimport PathSnapshot, SnapshotRegistry
from kbest._engine.streaming.survivors cimport RENORMALISATION_PERIOD, SurvivorTracker, renormalise_column
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport RowBuffer, get_emission_row
from kbest._engine.trellis.scores cimport ActiveStates, get_row_index
from kbest._engine.trellis.trellis cimport BestEdge, EdgeList, Trellis, find_best_edge, get_active_states, get_row_edges

from kbest._support.limits import require_memory

cdef enum:
    PREFETCH_DISTANCE = 12  # states; in a large sparse model, a state's predecessors are usually near it


def decode(Trellis trellis not None, Py_ssize_t k, str method, bint extra, double within):
    """The k best paths, by "matrix", "tree" or "no_backtrack"."""
    cdef Graph graph = trellis.graph
    cdef BackPointers storage = None
    if method == "matrix":
        storage = PointerMatrix(trellis)
        if within == INFINITY:  # else the lists may be far shorter than k
            require_memory((<PointerMatrix>storage).estimate_bytes(k), 'use a smaller k, or method="tree" or "lazy"')
    elif method == "tree":
        storage = Tree(graph)
    elif method != "no_backtrack":
        raise ValueError(f'method must be "matrix", "tree" or "no_backtrack", not {method!r}')
    decoder = Decoder(graph, k, storage, within)
    decoder.feed(trellis, 0, trellis.length)
    return decoder.finish(extra, 0, False)


cdef inline int link_single_edge(
    Column* column, Cell* cell, EdgeList edges, Py_ssize_t edge, Py_ssize_t n
) except -1 nogil:
    """Describe a cell whose n paths all come through one edge."""
    reserve_capacity(&column.links, column.n_links + 1, sizeof(Link))
    column.links[column.n_links] = Link(edges.source[edge], <int32_t>edge, <int32_t>n)
    cell[0] = Cell(cell.state, <int32_t>n, 1, 1, column.n_links, 0)
    column.n_links += 1
    return 0


cdef inline int add_cell(
    Decoder decoder, Py_ssize_t state, EdgeList edges, const ScoreColumn* sources, double emission
) except -1 nogil:
    cdef ScoreColumn* current = &decoder.current
    cdef BestEdge choice = find_best_edge(edges, sources.best)
    decoder.estimated_ns += 10 + 2 * edges.count
    cdef double best = choice.best + emission
    if not best > -INFINITY:
        return 0
    cdef Cell* cell = &current.cells[current.n_cells]
    cell.state = <int32_t>state
    if decoder.k == 1:
        link_single_edge(&decoder.column, cell, edges, choice.edge, 1)
    else:
        current.lists[state] = decoder.merge_paths(cell, edges, sources, choice.edge, decoder.k)
    current.best[state] = best
    current.n_cells += 1
    return 0


cdef inline void release_list(Decoder decoder, int32_t index) noexcept nogil:
    if index:
        decoder.lists[index].ref_count -= 1
        if decoder.lists[index].ref_count == 0:
            decoder.lists[index].next_free = decoder.first_free
            decoder.first_free = index


cdef inline void clear_cell(Decoder decoder, ScoreColumn* scores, Py_ssize_t state) noexcept nogil:
    scores.best[state] = -INFINITY
    release_list(decoder, scores.lists[state])


cdef inline void clear_column(Decoder decoder, ScoreColumn* scores) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(scores.n_cells):
        clear_cell(decoder, scores, scores.cells[i].state)
    scores.n_cells = 0


cdef int allocate_column(ScoreColumn* scores, Py_ssize_t size) except -1:
    reserve_capacity(&scores.best, size, sizeof(double))
    reserve_capacity(&scores.lists, size, sizeof(int32_t))
    reserve_capacity(&scores.cells, size, sizeof(Cell))
    cdef Py_ssize_t state
    for state in range(size):
        scores.best[state] = -INFINITY
        scores.lists[state] = 0
    return 0


cdef void release_column(ScoreColumn* scores) noexcept:
    release_array(scores.best)
    release_array(scores.lists)
    release_array(scores.cells)


@cython.final
cdef class Decoder:
    """Decodes an input in any number of chunks. After an exception it must not be used again."""

    def __cinit__(self, Graph graph not None, Py_ssize_t k, BackPointers storage, double within=INFINITY):
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        self.graph = graph
        self.k = min(k, INT32_MAX)
        self.storage = storage
        self.within = within
        self.max_gap = get_search_margin(within)
        self.rows = RowBuffer()
        self.merger = Merger(self.k, graph.n_states + 1)
        allocate_column(&self.previous, graph.n_states + 1)
        allocate_column(&self.current, graph.n_states + 1)
        self.first_free = -1
        self.allocate_list(1)
        self.lists[0].gaps[0] = 0
        self.lists[0].gaps[1] = INFINITY
        self.lists[0].length = 1

    @staticmethod
    def from_tree(Tree tree not None, Py_ssize_t k):
        cdef Decoder decoder = Decoder(tree.graph, k, tree)
        reserve_capacity(&decoder.last_states, tree.graph.n_states, sizeof(int32_t))
        reserve_capacity(&decoder.last_weights, tree.graph.n_states, sizeof(double))
        decoder.lag_pruner = LagPruner(tree)
        if k == 1:
            decoder.survivor_tracker = SurvivorTracker(tree)
        return decoder

    def __dealloc__(self):
        cdef int32_t index
        for index in range(self.n_lists):
            release_array(self.lists[index].gaps)
        release_array(self.lists)
        release_column(&self.previous)
        release_column(&self.current)
        release_array(self.column.links)
        release_array(self.column.choices)
        release_array(self.scores)
        release_array(self.last_states)
        release_array(self.last_weights)

    def feed(self, Trellis trellis not None, Py_ssize_t start, Py_ssize_t stop):
        """Process positions `start` to `stop` of `trellis`, which may have its own edges, or until no path remains."""
        if trellis.graph.n_states != self.graph.n_states or not 0 <= start < stop <= trellis.length:
            raise ValueError(
                f"trellis must have {self.graph.n_states} states and contain positions {start} to {stop}, "
                f"but has {trellis.graph.n_states} states and {trellis.length} positions"
            )
        if self.has_no_path:
            return
        if self.snapshots is not None:
            self.snapshots.prepare_feed(stop - start)
        self.rows.invalidate()
        with nogil:
            if self.survivor_tracker is not None:
                self.advance_survivors(trellis, start, stop)
            else:
                if self.length == 0:
                    self.init_start_column()
                while start < stop and not self.has_no_path:
                    self.advance_column(trellis, start, NULL)
                    start += 1

    def start_from_state(self, Py_ssize_t state, Py_ssize_t position):
        """Initialise a new stream's decoder at one emitting cell, with score 0."""
        cdef int32_t start = <int32_t>self.graph.n_states
        cdef double weight = 0
        (<Tree?>self.storage).offset = position
        self.init_start_column()
        self.previous, self.current = self.current, self.previous
        self.column.position, self.column.n_links, self.length = position, 0, position + 1
        add_cell(self, state, EdgeList(1, &start, &weight, -1), &self.previous, 0)
        self.end_column()

    def feed_states(self, Trellis trellis not None, Py_ssize_t start, states):
        """As `feed`, but constrained to `states`, an int32 array."""
        cdef const int32_t* state = <int32_t*>get_data_pointer(states)
        cdef Py_ssize_t i
        self.rows.invalidate()
        for i in range(len(states)):
            self.advance_column(trellis, start + i, state + i)

    @property
    def best_score(self):
        """The best score at the last position, without end scores."""
        cdef double best = -INFINITY
        cdef Py_ssize_t i
        for i in range(self.column.n_emitting):
            best = max(best, self.current.best[self.current.cells[i].state])
        return self.offset + (self.offset_error + best)

    def force_decision(self, Py_ssize_t stop, priorities):
        """Prune the paths that differ from the best one before position `stop`.

        The best path is selected among those whose last state has the highest of `priorities`, a uint8 array.
        """
        cdef LagPruner lag_pruner = <LagPruner?>self.lag_pruner
        cdef const uint8_t* priority = <uint8_t*>get_data_pointer(priorities)
        cdef Cell* cells = self.current.cells
        cdef Py_ssize_t n_cells = self.current.n_cells, best = cells[0].state, i, state
        with nogil:
            for i in range(self.column.n_emitting):
                state = cells[i].state
                if priority[state] > priority[best] or (
                    priority[state] == priority[best] and self.current.best[state] > self.current.best[best]
                ):
                    best = state
            lag_pruner.prune_disagreeing(best, stop)
            self.current.n_cells = self.column.n_links = self.column.n_choice_bytes = 0
            for i in range(n_cells):
                state = cells[i].state
                if self.graph.rank[state] or lag_pruner.get_keep_mask(state) == NULL:
                    clear_cell(self, &self.current, state)
                else:
                    cells[self.current.n_cells] = cells[i]
                    self.filter_paths(&cells[self.current.n_cells], lag_pruner.get_keep_mask(state))
                    self.current.n_cells += 1
            self.add_silent_cells()  # recomputed from the retained paths
            lag_pruner.tree.add_silent_leaves(&self.column)

    def finish(self, bint extra, Py_ssize_t offset, bint open_end):
        """Merge the lists of the final states (thesis 3.3.2), and trace the paths back to `offset`.

        With `open_end`, every emitting state of the last reachable column is final, with no end score. More input may
        follow.
        """
        cdef PathSet paths = create_path_set(self.graph, self.length - offset)
        self.trace_results(paths, extra, open_end)
        return paths

    def create_snapshot(self, lock):
        """Return a stream's `finish(False, tree.offset, True)`, but copy the states only when they are read.

        The caller holds `lock` now and while it modifies the tree, and calls `feed` before any other modification.
        """
        cdef Tree tree = <Tree?>self.storage
        if self.snapshots is None:
            self.snapshots = SnapshotRegistry(tree)
        cdef PathSnapshot snapshot = self.snapshots.get_latest()
        if snapshot is not None:
            return snapshot
        snapshot = PathSnapshot(self.snapshots, lock)
        tree.defers_copy, tree.n_slices = True, 0
        try:
            self.trace_results(snapshot, False, True)
        finally:
            tree.defers_copy = False
        snapshot.adopt_slices()
        return snapshot

    cdef int trace_results(self, PathSet paths, bint extra, bint open_end) except -1:
        cdef EdgeList edges = get_row_edges(self.graph, 2 * self.graph.n_states, self.length - 1)
        if open_end:
            edges = self.get_open_end_edges()
        cdef BestEdge choice = find_best_edge(edges, self.current.best)
        cdef double best = self.offset + (self.offset_error + choice.best)
        if not best > -INFINITY or (self.has_no_path and not open_end):
            return 0

        cdef Cell end
        cdef int32_t index
        cdef Py_ssize_t rank, count = 0
        cdef double score
        end.state = -1  # the end of the path is one more cell
        self.column.n_links = self.column.n_choice_bytes = 0
        with nogil:
            index = self.merge_paths(&end, edges, &self.current, choice.edge, INT32_MAX if extra else self.k)
            reserve_capacity(&self.scores, end.length, sizeof(double))
            while count < end.length:
                score = best - self.lists[index].gaps[count]
                if exceeds_threshold(score, best, self.within):
                    break
                self.scores[count] = score
                count += 1
            release_list(self, index)
            if self.storage is not None:
                self.storage.trace_paths(&self.column, &end, self.scores, count, paths)
            else:
                for rank in range(count):
                    paths.add_entry(self.scores[rank], -1, 0, -1)
        return 0

    cdef EdgeList get_open_end_edges(self) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.column.n_emitting):
            self.last_states[i], self.last_weights[i] = self.current.cells[i].state, 0
        return EdgeList(self.column.n_emitting, self.last_states, self.last_weights, self.length - 1)

    cdef int init_start_column(self) except -1 nogil:
        """Create the column before the first symbol."""
        self.current.best[self.graph.n_states] = 0
        self.current.cells[0] = Cell(<int32_t>self.graph.n_states, 1, 0, 1, 0, 0)
        self.current.n_cells = 1
        self.column.position = -1
        return self.end_column()

    cdef int advance_column(self, Trellis trellis, Py_ssize_t t, const int32_t* only_state) except -1 nogil:
        """Compute the next column from position t of `trellis`: for every state, or for `only_state` if not NULL."""
        clear_column(self, &self.previous)
        self.previous, self.current = self.current, self.previous
        self.column.position = self.length
        self.column.n_links = self.column.n_choice_bytes = 0

        cdef const double* emissions = get_emission_row(self.rows, trellis, t, trellis.length)
        cdef const int32_t* active = NULL
        cdef Py_ssize_t i, row, state, n_candidates = self.graph.n_states
        cdef IncomingEdges incoming = get_position_edges(trellis, t, self.length > 0)
        cdef const ActiveStates* lists = get_active_states(trellis)
        if only_state != NULL:
            active, n_candidates = only_state, 1
        elif lists != NULL:
            row = get_row_index(&trellis.matrix.rows, t)
            active, n_candidates = lists.states + lists.indptr[row], lists.indptr[row + 1] - lists.indptr[row]
        for i in range(n_candidates):
            state = i if active == NULL else active[i]
            if state + 2 * PREFETCH_DISTANCE < self.graph.n_states:
                prefetch(&self.lists[self.previous.lists[state + 2 * PREFETCH_DISTANCE]])
                prefetch(self.lists[self.previous.lists[state + PREFETCH_DISTANCE]].gaps)
            if emissions[state] > -INFINITY:
                add_cell(self, state, get_state_edges(incoming, state), &self.previous, emissions[state])
        if self.current.n_cells == 0:
            # the last paths can still be read
            self.previous, self.current = self.current, self.previous
            self.has_no_path = True
            return 0

        self.end_column()
        self.length += 1
        if self.length % RENORMALISATION_PERIOD == 0:
            renormalise_column(
                self.current.best, self.current.cells, self.current.n_cells, &self.offset, &self.offset_error
            )
        return poll_interrupt(&self.estimated_ns, n_candidates)

    cdef int advance_survivors(self, Trellis trellis, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Compute many columns for k = 1. In the last column's cells, only the states are valid."""
        cdef Py_ssize_t reached, state, silent
        reached = self.survivor_tracker.feed_positions(
            trellis, start, stop, self.current.best, &self.offset, &self.offset_error
        )
        self.length, self.has_no_path = self.length + reached - start, reached < stop
        self.column.position, self.current.n_cells = self.length - 1, 0
        for silent in range(2):
            self.column.n_emitting = self.current.n_cells
            for state in range(self.graph.n_states if self.graph.n_silent or not silent else 0):
                if self.current.best[state] > -INFINITY and (self.graph.rank[state] > 0) == silent:
                    self.current.cells[self.current.n_cells] = Cell(<int32_t>state, 1, 1, 1, 0, 0)
                    self.current.n_cells += 1
        return 0

    cdef int end_column(self) except -1 nogil:
        self.add_silent_cells()
        return 0 if self.storage is None else self.storage.add_column(&self.column)

    cdef int add_silent_cells(self) except -1 nogil:
        cdef Py_ssize_t t = self.column.position, first_row = self.graph.n_states if t < 0 else 0, i, state
        self.column.n_emitting = self.current.n_cells
        for i in range(self.graph.n_silent):
            state = self.graph.silent_order[i]
            add_cell(self, state, get_row_edges(self.graph, first_row + state, t), &self.current, 0)
        self.column.cells = self.current.cells
        self.column.n_cells = self.current.n_cells
        return 0

    cdef int filter_paths(self, Cell* cell, const uint8_t* keep_mask) except -1 nogil:
        """Give a cell of the last column an unshared list, with only the ranks in `keep_mask`."""
        cdef Py_ssize_t rank, count = 0, first = 0
        if cell.length == 1:
            return 0
        cdef int32_t old_index = self.current.lists[cell.state], index = self.allocate_list(cell.length)
        cdef const double* gaps = self.lists[old_index].gaps
        while not keep_mask[first]:
            first += 1
        for rank in range(first, cell.length):
            self.lists[index].gaps[count] = gaps[rank] - gaps[first]
            count += keep_mask[rank]
        self.lists[index].gaps[count] = INFINITY
        self.lists[index].length, self.lists[index].ref_count, cell.length = count, 1, <int32_t>count
        self.current.best[cell.state] -= gaps[first]
        self.current.lists[cell.state] = index
        release_list(self, old_index)
        return 0

    cdef int32_t merge_paths(
        self, Cell* cell, EdgeList edges, const ScoreColumn* sources, Py_ssize_t best_edge, Py_ssize_t max_paths
    ) except -1 nogil:
        """Merge up to `max_paths` paths into `cell`, record their back pointers, and return their list's index."""
        cdef double best = sources.best[edges.source[best_edge]] + edges.weight[best_edge]
        cdef int32_t index = sources.lists[edges.source[best_edge]]
        cdef GapList* source = &self.lists[index]
        # If the best edge supplies k paths, another edge must improve on the last of them.
        cdef bint is_full = source.length == self.k
        cdef double shift, limit = source.gaps[self.k - 1] if is_full else self.max_gap
        cdef Py_ssize_t edge, n_inputs = 0, n_candidates = 0
        for edge in range(edges.count):
            shift = best - (sources.best[edges.source[edge]] + edges.weight[edge])
            if shift < limit or shift == limit and (edge <= best_edge or not is_full):
                source = &self.lists[sources.lists[edges.source[edge]]]
                self.merger.inputs[n_inputs] = Input(
                    source.gaps, source.length, shift, Link(edges.source[edge], <int32_t>edge, 0), -1
                )
                n_inputs += 1
                n_candidates += source.length

        if n_inputs <= 1:
            link_single_edge(&self.column, cell, edges, best_edge, self.lists[index].length)
        else:
            index = self.allocate_list(min(max_paths, n_candidates))
            self.merger.n_inputs = n_inputs
            self.merger.merge_inputs(&self.column, cell, self.lists[index].gaps, min(max_paths, n_candidates), limit)
            self.lists[index].length = cell.length
        self.lists[index].ref_count += index > 0
        return index

    cdef int32_t allocate_list(self, Py_ssize_t length) except -1 nogil:
        cdef int32_t index = self.first_free
        if index < 0:
            index = self.n_lists
            reserve_capacity(&self.lists, index + 1, sizeof(GapList))
            self.lists[index] = GapList(NULL, 0, 0, 0, -1)
            self.n_lists += 1
        cdef GapList* gap_list = &self.lists[index]
        self.first_free = gap_list.next_free
        if gap_list.capacity < length:
            # Growing the old array would copy it, and might double it past k.
            release_array(gap_list.gaps)
            gap_list.gaps = NULL
            reserve_capacity(&gap_list.gaps, length + 1, sizeof(double))
            gap_list.capacity = length
        return index
