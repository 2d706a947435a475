# The priority queue of a DistinctSearch, and the paths that its suffixes refer to.
#
# A suffix of a labelling or an output is a weighted set of cells: those from which a path continues with that suffix. A
# cell's cost is the score deficit of the best complete path that does so. Each queued suffix yields a different result
# at the cost of its cheapest cell, so the k cheapest suffixes give a limit for pruning.

cimport cython
from libc.stdint cimport int32_t, int64_t

from kbest._engine.support.heap cimport HeapEntry
from kbest._engine.support.memory cimport reserve_capacity


cdef struct SidetrackNode:  # a sidetrack that follows those of `parent`; node 0 is the best path
    int64_t parent, key
    int64_t entry           # its path in the PathSet, or -1
    int32_t source


cdef struct SuffixState:  # a state at the current position, with its best path to the end
    double cost
    int64_t node
    int64_t key           # the target cell of a sidetrack that has no node yet, or 0
    int32_t state
    int32_t successor     # the lowest wins a tie


cdef struct SuffixCell:
    double cost
    int64_t node
    int64_t position      # -1 if the suffix is complete
    int64_t previous      # in `child_cells`, the index of the same child's previous cell, or -1
    int32_t state


cdef struct CellList:
    SuffixCell* cells
    Py_ssize_t count


cdef struct Child:     # a suffix with one more label
    int64_t last, best  # indices in `child_cells`; `last` is -1 if there is none


cdef struct Suffix:
    int64_t begin, count, best  # its cells in `stored`, and the cheapest one's offset from `begin`


@cython.final
cdef class SuffixQueue:
    cdef Py_ssize_t n_alternatives  # k - 1
    cdef double limit               # only cells that cost less can affect the results

    cdef CellList pending           # the cells of the current suffix that are yet to be visited, by ascending position
    cdef Py_ssize_t best_pending    # the index of its cheapest cell
    cdef CellList results           # the cheapest cell of each popped suffix

    cdef CellList child_cells       # of all children of the current suffix, by descending position
    cdef Child* children            # by label
    cdef int32_t* child_labels      # those that have a cell
    cdef Py_ssize_t n_children, n_expanded

    cdef SidetrackNode* nodes
    cdef Suffix* suffixes
    cdef CellList stored
    cdef HeapEntry* heap            # of suffixes: by cost, then earlier parent, then label
    cdef HeapEntry* cheapest        # a max-heap of the `n_alternatives` cheapest suffixes ever queued
    cdef int64_t* scratch
    cdef Py_ssize_t n_nodes, gc_threshold, n_suffixes, n_queued, n_cheapest

    # Empty the queue, and record the best path as the first result.
    cdef int reset(self, Py_ssize_t k, double limit) except -1 nogil
    # Queue the children. That of `best_label` (-1 for none) becomes the current suffix instead, with `best_cell`, an
    # index in `child_cells`, as its cheapest.
    cdef int push_children(self, int32_t best_label, Py_ssize_t best_cell) except -1 nogil
    # Make the cheapest queued suffix the current one, and add it to `results`.
    cdef int pop_suffix(self) except -1 nogil
    # Free the nodes that neither a suffix nor `states` references, so that memory does not grow with the input length.
    cdef int collect_garbage(self, SuffixState* states, Py_ssize_t count) except -1 nogil


cdef inline int append_cell(CellList* cells, SuffixCell cell) except -1 nogil:
    reserve_capacity(&cells.cells, max(cells.count + 1, 64), sizeof(SuffixCell))
    cells.cells[cells.count] = cell
    cells.count += 1
    return 0


cdef inline int reserve_nodes(SuffixQueue queue, Py_ssize_t count) except -1 nogil:
    return reserve_capacity(&queue.nodes, queue.n_nodes + count, sizeof(SidetrackNode))


cdef inline void record_sidetrack(SuffixQueue queue, SuffixState* item) noexcept nogil:
    """Give the sidetrack of `item`, if any, a reserved node. A branch here would be unpredictable."""
    cdef int64_t index = queue.n_nodes, is_new = item.key != 0
    cdef SidetrackNode* node = queue.nodes + index
    node.parent, node.key, node.entry, node.source = item.node, item.key, -1, item.state
    item.node, item.key, queue.n_nodes = item.node + is_new * (index - item.node), 0, index + is_new


cdef inline int add_child_cell(SuffixQueue queue, int32_t label, Py_ssize_t t, const SuffixState* item) except -1 nogil:
    """Add `item` to the child of `label`. Ties for its cheapest cell go to the later position, then the lower state."""
    cdef Child* child = queue.children + label
    cdef Py_ssize_t index = queue.child_cells.count
    append_cell(&queue.child_cells, SuffixCell(item.cost, item.node, t, child.last, item.state))
    if child.last < 0:
        queue.child_labels[queue.n_children], child.best = label, index
        queue.n_children += 1
    cdef const SuffixCell* best = queue.child_cells.cells + child.best
    if item.cost < best.cost or (item.cost == best.cost and t == best.position and item.state < best.state):
        child.best = index
    child.last = index
    return 0
