"""The storage of method="tree", and of streams. A column costs O(k m), amortised."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.kernels.simd cimport prefetch
from kbest._engine.list_viterbi.allocator cimport Allocator, allocate_item, append_item, free_item
from kbest._engine.list_viterbi.back_pointers cimport BackPointers, Fork, Node
from kbest._engine.list_viterbi.column cimport Cell, Column, Link, count_choices
from kbest._engine.list_viterbi.end_points cimport (
    OPEN, SENTINEL, EndPoint, find_singly_covered, get_end_point, get_start_point, join_intervals, open_interval,
    remove_interval,
)
from kbest._engine.list_viterbi.path_nodes cimport PathNodes, get_choices, release_choices, store_choices
from kbest._engine.list_viterbi.state_lists cimport (
    BLOCK_BYTES, BlockPool, StateBlock, StateList, append_state, append_states, free_list, init_list, join_lists,
)
from kbest._engine.pathset cimport PathSet, get_index_width, read_state, write_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph, get_cell_key

import numpy as np

cdef object empty = np.empty

cdef enum:
    # With more parents or fewer path nodes, one histogram beats a vectorised count for each parent.
    MAX_VECTOR_COUNT_LINKS = 8
    MIN_VECTOR_COUNT_NODES = 16
    # An array of at least MIN_SHRINK_CAPACITY choices is reallocated when at most 1 / SHRINK_RATIO of it is used.
    MIN_SHRINK_CAPACITY = 128
    SHRINK_RATIO = 4
    # With thousands of states the tree exceeds the cache, so each pointer is loaded this many items before its use.
    PREFETCH_DISTANCE = 6


cdef inline int add_edge(Tree tree, int32_t parent, int32_t child, int32_t n_used, int32_t choice) except -1 nogil:
    cdef int32_t edge = allocate_item(&tree.edges, &tree.edge_allocator, sizeof(Edge))
    cdef int32_t sibling = tree.vertices[parent].children
    tree.edges[edge] = Edge(parent, child, n_used, choice, tree.vertices[child].parents, 0, sibling)
    tree.edges[sibling].previous_child = edge
    tree.vertices[parent].children = edge
    tree.vertices[child].parents = edge
    return 0


cdef inline void free_vertex(Tree tree, int32_t vertex) noexcept nogil:
    tree.vertices[vertex].nodes.count = tree.vertices[vertex].nodes.capacity = 0
    free_item(&tree.vertices[vertex], &tree.vertex_allocator)


cdef inline void prefetch_queued(Tree tree) noexcept nogil:
    """Prefetch a queued vertex, the edges of an earlier one, and the neighbours of a still earlier one."""
    cdef int32_t index = tree.queue[get_queue_slot(tree, 3 * PREFETCH_DISTANCE)]
    prefetch(&tree.vertices[index])
    prefetch(&tree.vertices[index].children)
    prefetch(&tree.points[get_start_point(index)])
    index = tree.queue[get_queue_slot(tree, 2 * PREFETCH_DISTANCE)]
    cdef const Vertex* vertex = &tree.vertices[index]
    prefetch(&tree.edges[vertex.parents])
    prefetch(&tree.edges[vertex.children])
    prefetch(&tree.pool.blocks[vertex.states.tail])
    prefetch(&tree.points[tree.points[get_start_point(index)].previous])
    prefetch(&tree.points[tree.points[get_start_point(index)].next])
    vertex = &tree.vertices[tree.queue[get_queue_slot(tree, PREFETCH_DISTANCE)]]
    prefetch(&tree.vertices[tree.edges[vertex.parents].parent])
    prefetch(&tree.edges[tree.edges[vertex.parents].next_parent])
    prefetch(&tree.vertices[tree.edges[vertex.children].child])
    prefetch(&tree.points[get_start_point(tree.edges[vertex.children].child)])
    prefetch(&tree.edges[tree.edges[vertex.children].next_child])


cdef inline void prefetch_leaves(Tree tree, const Column* column, Py_ssize_t cell) noexcept nogil:
    """Prefetch the leaf that a later cell extends, and the last block of an earlier one."""
    cdef const Link* link = &column.links[column.cells[cell + 4 * PREFETCH_DISTANCE].first_link]
    prefetch(&tree.vertices[tree.leaves[link.source].vertex].states)
    link = &column.links[column.cells[cell + 2 * PREFETCH_DISTANCE].first_link]
    prefetch(&tree.pool.blocks[tree.vertices[tree.leaves[link.source].vertex].states.tail])


@cython.final
cdef class Tree(BackPointers):
    def __cinit__(self, Graph graph not None):
        cdef Py_ssize_t m = graph.n_states
        self.graph = graph
        self.max_choices = m + 1
        self.dtype = np.dtype(f"u{get_index_width(m)}")
        self.pool = BlockPool(
            NULL, Allocator(0, 0, 0), get_index_width(m), BLOCK_BYTES // get_index_width(m), False, StateList(-1, -1)
        )
        reserve_capacity(&self.leaves, m + 1, sizeof(Leaf))
        reserve_capacity(&self.new_leaves, m + 1, sizeof(Leaf))
        reserve_capacity(&self.leaf_states, m + 1, sizeof(int32_t))
        reserve_capacity(&self.by_choice, m + 1, sizeof(int32_t))
        reserve_capacity(&self.points, 2, sizeof(EndPoint))
        self.points[SENTINEL] = EndPoint(0, SENTINEL, SENTINEL)
        allocate_item(&self.edges, &self.edge_allocator, sizeof(Edge))
        memset(self.edges, 0, sizeof(Edge))
        allocate_item(&self.vertices, &self.vertex_allocator, sizeof(Vertex))
        memset(self.vertices, 0, sizeof(Vertex))

    def __dealloc__(self):
        cdef int32_t vertex
        for vertex in range(self.vertex_allocator.size):
            release_choices(&self.vertices[vertex].nodes)
        release_array(self.vertices)
        release_array(self.edges)
        release_array(self.points)
        release_array(self.queue)
        release_array(self.pool.blocks)
        release_array(self.leaves)
        release_array(self.new_leaves)
        release_array(self.leaf_states)
        release_array(self.by_choice)
        release_array(self.slices)

    cdef int add_column(self, const Column* column) except -1 nogil:
        cdef Leaf* leaves = self.leaves
        cdef Leaf* new_leaves = self.new_leaves
        cdef const Cell* cells = column.cells
        cdef const Link* links = column.links
        cdef Py_ssize_t i, n_emitting = column.n_emitting
        cdef Leaf* leaf
        if column.position < 0:
            self.root = self.create_vertex(self.offset)
            self.vertices[self.root].nodes.count = 1
            new_leaves[self.graph.n_states] = Leaf(self.root, 0)
        else:
            for i in range(cells[n_emitting].first_link if n_emitting < column.n_cells else column.n_links):
                leaves[links[i].source].ref_count += links[i].n_used > 0
            # Extend the parent in place where a new leaf would be merged with it immediately.
            for i in range(n_emitting):
                if i + 4 * PREFETCH_DISTANCE < n_emitting:
                    prefetch_leaves(self, column, i)
                leaf = &leaves[links[cells[i].first_link].source]
                new_leaves[cells[i].state] = Leaf(0, 0)
                if cells[i].n_links == 1 and leaf.ref_count == 1 and not self.vertices[leaf.vertex].children:
                    append_state(&self.pool, &self.vertices[leaf.vertex].states, cells[i].state)
                    new_leaves[cells[i].state].vertex = leaf.vertex
                    leaf.vertex = 0
            for i in range(self.n_leaves - 1, -1, -1):
                leaf = &leaves[self.leaf_states[i]]
                if leaf.vertex:
                    close_leaf(self, leaf.vertex, column.position)
            for i in range(n_emitting):
                if not new_leaves[cells[i].state].vertex:
                    self.add_leaf(column, &cells[i], False)
        self.leaves, self.new_leaves = new_leaves, leaves
        self.length = column.position + 1
        return self.add_silent_leaves(column)

    cdef int add_silent_leaves(self, const Column* column) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(column.n_emitting, column.n_cells):
            self.add_leaf(column, &column.cells[i], True)
        for i in range(column.n_cells):
            self.leaf_states[i] = column.cells[i].state
        self.n_leaves = column.n_cells
        return self.prune_vertices() if self.queue_length else 0

    cdef int extend_leaves(self, const void* states, int width, Py_ssize_t step, Py_ssize_t count) except -1 nogil:
        if not count:
            return 0
        cdef Py_ssize_t i
        cdef int32_t vertex
        cdef const char* first
        for i in range(self.n_leaves):
            vertex, first = self.leaves[self.leaf_states[i]].vertex, <const char*>states + i * width
            append_states(&self.pool, &self.vertices[vertex].states, first, width, step, count)
            self.leaf_states[i] = <int32_t>read_state(first, width, (count - 1) * step)
            self.new_leaves[self.leaf_states[i]] = Leaf(vertex, 0)
        self.leaves, self.new_leaves = self.new_leaves, self.leaves
        self.length += count
        return 0

    cdef int32_t create_vertex(self, int64_t start) except -1 nogil:
        reserve_capacity(&self.points, 2 * (<Py_ssize_t>self.vertex_allocator.size + 1), sizeof(EndPoint))
        reserve_capacity(&self.queue, self.vertex_allocator.size + 1, sizeof(int32_t))
        cdef int32_t vertex = allocate_item(&self.vertices, &self.vertex_allocator, sizeof(Vertex))
        memset(&self.vertices[vertex], 0, sizeof(Vertex))
        init_list(&self.pool, &self.vertices[vertex].states)
        open_interval(self.points, vertex, start)
        return vertex

    cdef int add_leaf(self, const Column* column, const Cell* cell, bint silent) except -1 nogil:
        cdef int32_t choice, vertex = self.create_vertex(column.position + silent)
        cdef Leaf* leaves = self.leaves if silent else self.new_leaves  # swapped before the silent cells
        cdef const Link* links = column.links + cell.first_link
        cdef PathNodes* nodes = &self.vertices[vertex].nodes
        leaves[cell.state] = Leaf(vertex, 0)
        append_state(&self.pool, &self.vertices[vertex].states, cell.state)
        nodes.count = cell.length
        if cell.n_links > 1:
            store_choices(nodes, column.choices + cell.first_choice, cell.width)
        for choice in range(cell.n_links - 1, -1, -1):
            if links[choice].n_used:
                add_edge(self, self.leaves[links[choice].source].vertex, vertex, links[choice].n_used, choice)
        return 0

    cdef int prune_vertices(self) except -1 nogil:
        """Process the pruning queue until it is empty."""
        cdef Edge* edges = self.edges
        cdef Vertex* vertex
        cdef int32_t index, edge, n_used
        while self.queue_length:
            if self.queue_length > 3 * PREFETCH_DISTANCE:
                prefetch_queued(self)
            index = self.queue[self.queue_head]
            vertex = &self.vertices[index]
            self.queue_head, self.queue_length = get_queue_slot(self, 1), self.queue_length - 1
            vertex.is_queued = False
            if self.points[get_end_point(index)].position == OPEN:  # a leaf's path nodes are all live
                continue
            edge = vertex.children
            if not edge:
                self.delete_vertex(index)
                continue
            n_used = 0
            while edge and n_used < vertex.nodes.count:
                n_used = max(n_used, edges[edge].n_used)
                edge = edges[edge].next_child
            if n_used < vertex.nodes.count:
                self.truncate_nodes(index, n_used)
            edge = vertex.children
            if not edges[edge].next_child and not self.vertices[edges[edge].child].nodes.width:
                self.merge_with_child(index)
        self.queue_head = 0  # so that the ring does not wrap while vertices are added
        return 0

    cdef int truncate_nodes(self, int32_t vertex, int32_t count) except -1 nogil:
        """Remove the path nodes from rank `count` on, and enqueue the parents that lose references."""
        cdef PathNodes* nodes = &self.vertices[vertex].nodes
        cdef Edge* edges = self.edges
        cdef int32_t* slot = &self.vertices[vertex].parents
        cdef int32_t edge = slot[0], n_lost, n_parents = 0, n_removed = nodes.count - count
        cdef const uint8_t* choices = get_choices(nodes)
        cdef Py_ssize_t rank
        nodes.count = count
        if choices == NULL:
            edges[edge].n_used = count
            enqueue_for_pruning(self, edges[edge].parent)
            return 0

        while edge:
            self.by_choice[edges[edge].choice] = 0
            n_parents += 1
            edge = edges[edge].next_parent
        cdef bint by_histogram = (
            nodes.width > 1 or n_parents > MAX_VECTOR_COUNT_LINKS or n_removed < MIN_VECTOR_COUNT_NODES
        )
        if by_histogram:
            for rank in range(count, count + n_removed):
                self.by_choice[read_state(choices, nodes.width, rank)] += 1
        cdef int32_t n_remaining = n_removed
        while slot[0]:
            edge = slot[0]
            if by_histogram:
                n_lost = self.by_choice[edges[edge].choice]
            elif edges[edge].next_parent and n_remaining:
                n_lost = <int32_t>count_choices(choices + count, n_removed, <uint8_t>edges[edge].choice)
            else:
                n_lost = n_remaining
            n_remaining -= n_lost
            if n_lost:
                edges[edge].n_used -= n_lost
                enqueue_for_pruning(self, edges[edge].parent)
            if edges[edge].n_used:
                slot = &edges[edge].next_parent
            else:
                slot[0] = remove_edge(self, edge)
                n_parents -= 1

        if n_parents == 1:
            release_choices(nodes)
            enqueue_for_pruning(self, edges[self.vertices[vertex].parents].parent)  # the two may merge now
        elif nodes.capacity >= MIN_SHRINK_CAPACITY and count <= nodes.capacity // SHRINK_RATIO:
            store_choices(nodes, choices, nodes.width)
        return poll_interrupt(&self.estimated_ns, 30 + n_removed // 8)

    cdef void delete_vertex(self, int32_t vertex) noexcept nogil:
        cdef int32_t edge = self.vertices[vertex].parents
        while edge:
            enqueue_for_pruning(self, self.edges[edge].parent)
            edge = remove_edge(self, edge)
        release_choices(&self.vertices[vertex].nodes)
        free_list(&self.pool, self.vertices[vertex].states)
        remove_interval(self.points, vertex)
        free_vertex(self, vertex)

    cdef void merge_with_child(self, int32_t vertex) noexcept nogil:
        """The child takes over the vertex's states, parents and path nodes, which match its own by rank."""
        cdef Vertex* parent = &self.vertices[vertex]
        cdef int32_t edge = parent.children, child_index = self.edges[edge].child
        cdef Vertex* child = &self.vertices[child_index]
        remove_edge(self, edge)
        child.states = join_lists(&self.pool, parent.states, child.states)
        child.nodes = parent.nodes
        child.parents = edge = parent.parents
        while edge:
            self.edges[edge].child = child_index
            edge = self.edges[edge].next_parent
        join_intervals(self.points, vertex, child_index)
        free_vertex(self, vertex)
        if vertex == self.root:
            self.root = child_index

    cdef int64_t get_stop(self, int32_t vertex) noexcept nogil:
        cdef int64_t stop = self.points[get_end_point(vertex)].position
        return self.length if stop == OPEN else stop

    cdef int trace_paths(
        self, const Column* column, const Cell* end, const double* scores, Py_ssize_t count, PathSet paths
    ) except -1 nogil:
        cdef int32_t vertex
        for vertex in range(self.vertex_allocator.size):  # a stream may have been traced before
            self.vertices[vertex].run = -1
        return BackPointers.trace_paths(self, column, end, scores, count, paths)

    cdef Node get_leaf(self, Py_ssize_t state) noexcept nogil:
        return self.leaves[state].vertex

    cdef Node get_best_parent(self, Node node) noexcept nogil:
        cdef PathNodes* nodes = &self.vertices[node].nodes
        cdef int32_t edge = self.vertices[node].parents
        if nodes.width:
            while self.edges[edge].choice != read_state(get_choices(nodes), nodes.width, 0):
                edge = self.edges[edge].next_parent
        return self.edges[edge].parent if edge else -1

    cdef Fork load_fork(self, Node node) noexcept nogil:
        cdef int32_t edge = self.vertices[node].parents
        while edge:
            self.by_choice[self.edges[edge].choice] = self.edges[edge].parent
            edge = self.edges[edge].next_parent
        return Fork(get_choices(&self.vertices[node].nodes), self.vertices[node].nodes.width)

    cdef Node get_parent(self, Node node, Py_ssize_t choice) noexcept nogil:
        return self.by_choice[choice]

    cdef int64_t get_last_key(self, Node node) noexcept nogil:
        cdef StateBlock* tail = &self.pool.blocks[self.vertices[node].states.tail]
        if tail.count == 0:
            return 0
        cdef Py_ssize_t state = read_state(tail.states, self.pool.width, tail.count - 1)
        return get_cell_key(self.graph, self.get_stop(<int32_t>node) - 1 - self.offset, state)

    cdef int copy_cells(self, Node node, PathSet paths, int64_t base) except -1 nogil:
        cdef StateList states = self.vertices[node].states
        cdef int64_t position = self.points[get_start_point(<int32_t>node)].position - self.offset
        self.vertices[node].run = <int32_t>paths.n_runs
        cdef StateSlice source = StateSlice(states, self.pool.blocks[states.tail].count, paths.n_runs, position, base)
        if not self.defers_copy:
            return self.copy_slice(source, paths)
        cdef int32_t index = append_item(&self.slices, &self.n_slices, sizeof(StateSlice))
        self.slices[index] = source
        return 0

    cdef int copy_slice(self, StateSlice source, PathSet paths) except -1 nogil:
        cdef Py_ssize_t i, state, position = source.position
        cdef int32_t block = source.states.head
        cdef bint is_tail = False
        while not is_tail:
            is_tail = block == source.states.tail
            for i in range(source.tail_count if is_tail else self.pool.blocks[block].count):
                state = read_state(self.pool.blocks[block].states, self.pool.width, i)
                if self.graph.rank[state]:
                    paths.stack_visit(get_cell_key(self.graph, position - 1, state))
                else:
                    write_state(paths.pool, paths.width, source.base + position, state)
                    position += 1
            block = self.pool.blocks[block].next
            poll_interrupt(&self.estimated_ns, 2 * BLOCK_BYTES)
        return paths.add_stacked_visits()

    cdef int64_t find_run(self, Node node, PathSet paths) noexcept nogil:
        return self.vertices[node].run

    def pop_final_states(self):
        """Remove and return the root's emitting states: the prefix that all surviving paths share."""
        cdef int width = self.pool.width
        cdef Py_ssize_t n = self.get_stop(self.root) - self.offset if self.root else 0
        final = empty(n, self.dtype)
        if n == 0:
            return final
        cdef char* states = <char*>get_data_pointer(final)
        cdef StateList root_states = self.vertices[self.root].states, remainder
        cdef Py_ssize_t i, count, state, n_written = 0
        cdef int32_t block = root_states.head
        with nogil:
            init_list(&self.pool, &remainder)
            while block >= 0:
                count = self.pool.blocks[block].count
                if not self.graph.n_silent:
                    memcpy(states + n_written * width, self.pool.blocks[block].states, count * width)
                    n_written += count
                else:
                    for i in range(count):
                        state = read_state(self.pool.blocks[block].states, width, i)
                        if n_written == n:
                            append_state(&self.pool, &remainder, state)  # silent states that begin the rest
                        elif not self.graph.rank[state]:
                            write_state(states, width, n_written, state)
                            n_written += 1
                block = self.pool.blocks[block].next
                poll_interrupt(&self.estimated_ns, 2 * BLOCK_BYTES)
            free_list(&self.pool, root_states)
        self.vertices[self.root].states = remainder
        self.offset += n
        self.points[get_start_point(self.root)].position = self.offset
        return final

    def find_coalescence_intervals(self):
        """Return the (start, stop) intervals that exactly one vertex covers, in order."""
        return find_singly_covered(self.points, self.length)

    def describe_vertices(self):
        """Return the vertices as dictionaries, for tests."""
        cdef Vertex vertex
        cdef int32_t index, edge
        vertices = {}
        leaves = {self.leaves[self.leaf_states[i]].vertex for i in range(self.n_leaves)}
        for index in range(self.vertex_allocator.size):
            vertex = self.vertices[index]
            if vertex.nodes.count == 0:
                continue
            vertices[index] = entry = {
                "interval": (self.points[get_start_point(index)].position, self.get_stop(index)),
                "leaf": index in leaves,
                "count": vertex.nodes.count,
                "choices": None if not vertex.nodes.width else [
                    read_state(get_choices(&vertex.nodes), vertex.nodes.width, i) for i in range(vertex.nodes.count)
                ],
                "parents": [],
                "children": [],
            }
            edge = vertex.parents
            while edge:
                entry["parents"].append(self.edges[edge])
                edge = self.edges[edge].next_parent
            edge = vertex.children
            while edge:
                entry["children"].append(self.edges[edge])
                edge = self.edges[edge].next_child
        return vertices
