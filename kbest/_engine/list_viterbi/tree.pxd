# The k-best tree of thesis 3.3; with k = 1, the compressed tree of 2.1.2.
#
# Invariants after every column: each path node lies on a path to a leaf, each vertex has a path node, and only a leaf
# can be the sole parent of its sole child.
#
# A child that extends a vertex's r-th path also extends the better ones. So a vertex's surviving path nodes are a
# prefix of its ranks, stored as an array, and one count per edge replaces their reference counts.

cimport cython
from libc.stdint cimport int32_t, int64_t

from kbest._engine.list_viterbi.allocator cimport Allocator, free_item
from kbest._engine.list_viterbi.back_pointers cimport BackPointers
from kbest._engine.list_viterbi.column cimport Cell, Column
from kbest._engine.list_viterbi.end_points cimport EndPoint, append_point, get_end_point
from kbest._engine.list_viterbi.path_nodes cimport PathNodes
from kbest._engine.list_viterbi.state_lists cimport BlockPool, StateList
from kbest._engine.pathset cimport PathSet


cdef struct Vertex:   # vertices and edges are indexes into pools, and 0 is none
    bint is_queued    # in the pruning queue
    int32_t run       # see BackPointers.find_run
    PathNodes nodes
    StateList states  # its cells in order, silent ones included
    int32_t parents   # the first edge to a parent
    int32_t children  # the first edge to a child


cdef struct Edge:
    int32_t parent, child
    int32_t n_used                      # the child's path nodes extend this many of the parent's best
    int32_t choice                      # the value that those path nodes store
    int32_t next_parent                 # among the child's edges
    int32_t previous_child, next_child  # among the parent's edges


cdef struct Leaf:      # a state of the last column
    int32_t vertex
    int32_t ref_count  # emitting cells of the next column that extend it


cdef struct StateSlice:  # a vertex's states at the time of a traceback
    StateList states
    int32_t tail_count   # the last block may grow afterwards
    int32_t run          # of the PathSet
    int64_t position     # of its first emitting state, relative to `offset`
    int64_t base         # as in PathRun


@cython.final
cdef class Tree(BackPointers):
    cdef readonly Py_ssize_t length  # positions added
    cdef readonly Py_ssize_t offset  # positions returned by `pop_final_states`; keys are relative to it

    cdef Vertex* vertices
    cdef Edge* edges
    cdef EndPoint* points                # two for each vertex
    cdef BlockPool pool
    cdef Allocator vertex_allocator, edge_allocator
    cdef int32_t root
    # The pruning queue of vertices that may have lost references: a ring buffer with one slot for each vertex.
    cdef int32_t* queue
    cdef int32_t queue_head, queue_length

    cdef Leaf* leaves           # (m + 1,) by state
    cdef Leaf* new_leaves       # the same for the column being added
    cdef int32_t* leaf_states   # (n_leaves,)
    cdef Py_ssize_t n_leaves
    cdef int32_t* by_choice     # (m + 1,) scratch
    cdef readonly object dtype  # of the states that `pop_final_states` returns
    cdef StateSlice* slices     # recorded by a traceback with `defers_copy`
    cdef int32_t n_slices

    # Add `count` columns in which no leaf branches. Leaf i, in the order of the last column, takes the states at i, i +
    # step, and so on, which have `width` bytes each.
    cdef int extend_leaves(self, const void* states, int width, Py_ssize_t step, Py_ssize_t count) except -1 nogil

    cdef int add_silent_leaves(self, const Column* column) except -1 nogil
    cdef int copy_slice(self, StateSlice source, PathSet paths) except -1 nogil

    cdef int32_t create_vertex(self, int64_t start) except -1 nogil
    cdef int add_leaf(self, const Column* column, const Cell* cell, bint silent) except -1 nogil
    cdef int prune_vertices(self) except -1 nogil
    cdef int truncate_nodes(self, int32_t vertex, int32_t count) except -1 nogil
    cdef void delete_vertex(self, int32_t vertex) noexcept nogil
    cdef void merge_with_child(self, int32_t vertex) noexcept nogil
    cdef int64_t get_stop(self, int32_t vertex) noexcept nogil


cdef inline int32_t get_queue_slot(Tree tree, int32_t offset) noexcept nogil:
    cdef int32_t slot = tree.queue_head + offset
    return slot if slot < tree.vertex_allocator.size else slot - tree.vertex_allocator.size


cdef inline void enqueue_for_pruning(Tree tree, int32_t vertex) noexcept nogil:
    if not tree.vertices[vertex].is_queued:
        tree.vertices[vertex].is_queued = True
        tree.queue[get_queue_slot(tree, tree.queue_length)] = vertex
        tree.queue_length += 1


cdef inline void close_leaf(Tree tree, int32_t vertex, int64_t stop) noexcept nogil:
    append_point(tree.points, get_end_point(vertex), stop)
    enqueue_for_pruning(tree, vertex)


cdef inline int32_t remove_edge(Tree tree, int32_t index) noexcept nogil:
    """Take an edge from its parent's list, and return the child's next edge."""
    cdef Edge edge = tree.edges[index]
    if edge.previous_child:
        tree.edges[edge.previous_child].next_child = edge.next_child
    else:
        tree.vertices[edge.parent].children = edge.next_child
    tree.edges[edge.next_child].previous_child = edge.previous_child
    free_item(&tree.edges[index], &tree.edge_allocator)
    return edge.next_parent
