"""Pruning for `max_lag`; lag_pruner.pxd has the design."""

cimport cython
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from kbest._engine.list_viterbi.end_points cimport SENTINEL, get_point_vertex, get_start_point
from kbest._engine.list_viterbi.path_nodes cimport PathNodes, get_choices, release_choices
from kbest._engine.list_viterbi.tree cimport Edge, Tree, close_leaf, enqueue_for_pruning, remove_edge
from kbest._engine.pathset cimport read_state, write_state
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity


@cython.final
cdef class LagPruner:
    def __cinit__(self, Tree tree not None):
        self.tree = tree

    def __dealloc__(self):
        release_array(self.keep_mask)
        release_array(self.mask_offsets)

    cdef int prune_disagreeing(self, Py_ssize_t state, Py_ssize_t stop) except -1 nogil:
        cdef int32_t vertex, point, anchor = self.tree.leaves[state].vertex
        cdef Py_ssize_t i, count, mask_size
        while self.tree.points[get_start_point(anchor)].position >= stop:
            anchor = <int32_t>self.tree.get_best_parent(anchor)
        # Retain the paths through the anchor's first path node.
        reserve_capacity(&self.mask_offsets, self.tree.vertex_allocator.size, sizeof(Py_ssize_t))
        for vertex in range(self.tree.vertex_allocator.size):
            self.mask_offsets[vertex] = -1
        self.mask_offsets[anchor], mask_size = 0, self.tree.vertices[anchor].nodes.count
        reserve_capacity(&self.keep_mask, mask_size, 1)
        memset(self.keep_mask, 0, mask_size)
        self.keep_mask[0] = True
        if mask_size > 1:
            self.tree.truncate_nodes(anchor, 1)
        point = self.tree.points[get_start_point(anchor)].next
        while point != SENTINEL:  # in this order, parents precede their children
            vertex = get_point_vertex(point)
            if point == get_start_point(vertex):
                count = self.tree.vertices[vertex].nodes.count
                reserve_capacity(&self.keep_mask, mask_size + count, 1)
                if self.filter_nodes(vertex, self.keep_mask + mask_size):
                    self.mask_offsets[vertex] = mask_size
                    mask_size += count
                poll_interrupt(&self.tree.estimated_ns, 20 + 2 * count)
            point = self.tree.points[point].next
        for i in range(self.tree.n_leaves):
            state = self.tree.leaf_states[i]
            if self.tree.graph.rank[state] or self.get_keep_mask(state) == NULL:
                close_leaf(self.tree, self.tree.leaves[state].vertex, self.tree.length)
        return 0

    cdef const uint8_t* get_keep_mask(self, Py_ssize_t state) noexcept nogil:
        cdef Py_ssize_t first = self.mask_offsets[self.tree.leaves[state].vertex]
        return NULL if first < 0 else self.keep_mask + first

    cdef Py_ssize_t filter_nodes(self, int32_t vertex, uint8_t* keep_mask) except -1 nogil:
        """Mark and count the path nodes that extend retained ones. If there are any, remove the others."""
        cdef PathNodes* nodes = &self.tree.vertices[vertex].nodes
        cdef uint8_t* choices = <uint8_t*>get_choices(nodes)
        cdef int32_t* slot = &self.tree.vertices[vertex].parents
        cdef int32_t edge = slot[0], n_parents = 0, n_retained = 0
        cdef Py_ssize_t rank, first, choice = self.tree.edges[edge].choice
        cdef Edge* edges = self.tree.edges
        cdef Edge* parent_edge
        while edge:
            self.tree.by_choice[edges[edge].choice] = edge
            edges[edge].n_used = 0
            edge = edges[edge].next_parent
        for rank in range(nodes.count):  # this restores each edge's `n_used`
            if choices != NULL:
                choice = read_state(choices, nodes.width, rank)
            parent_edge = &edges[self.tree.by_choice[choice]]
            first = self.mask_offsets[parent_edge.parent]
            keep_mask[rank] = first >= 0 and self.keep_mask[first + parent_edge.n_used]
            parent_edge.n_used += 1
            n_retained += keep_mask[rank]
        if not n_retained or n_retained == nodes.count:
            return n_retained

        n_retained = 0
        for rank in range(nodes.count):
            if choices != NULL:
                choice = read_state(choices, nodes.width, rank)
                write_state(choices, nodes.width, n_retained, choice)
            edges[self.tree.by_choice[choice]].n_used -= not keep_mask[rank]
            n_retained += keep_mask[rank]
        nodes.count = n_retained
        while slot[0]:
            edge = slot[0]
            enqueue_for_pruning(self.tree, edges[edge].parent)
            if edges[edge].n_used:
                slot, n_parents = &edges[edge].next_parent, n_parents + 1
            else:
                slot[0] = remove_edge(self.tree, edge)
        if n_parents == 1:
            release_choices(nodes)
        return n_retained
