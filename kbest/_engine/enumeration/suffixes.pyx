"""The priority queue of suffixes; suffixes.pxd has the design."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memcpy, memmove

from kbest._engine.support.heap cimport HeapEntry, make_heap, sift_down, sift_up
from kbest._engine.support.memory cimport release_array, reserve_capacity

cdef enum:
    GC_INTERVAL = 1 << 12


@cython.final
cdef class SuffixQueue:
    def __cinit__(self, Py_ssize_t label_count):
        cdef Py_ssize_t label
        reserve_capacity(&self.child_labels, label_count, sizeof(int32_t))
        reserve_capacity(&self.children, label_count, sizeof(Child))
        for label in range(label_count):
            self.children[label].last = -1

    def __dealloc__(self):
        release_array(self.pending.cells)
        release_array(self.results.cells)
        release_array(self.child_cells.cells)
        release_array(self.children)
        release_array(self.child_labels)
        release_array(self.nodes)
        release_array(self.suffixes)
        release_array(self.stored.cells)
        release_array(self.heap)
        release_array(self.cheapest)
        release_array(self.scratch)

    cdef int reset(self, Py_ssize_t k, double limit) except -1 nogil:
        reserve_capacity(&self.nodes, 256, sizeof(SidetrackNode))
        self.nodes[0], self.n_nodes, self.gc_threshold = SidetrackNode(0, 0, 0, 0), 1, GC_INTERVAL
        self.n_alternatives, self.limit = k - 1, limit
        self.pending.count = self.results.count = self.stored.count = 0
        self.n_suffixes = self.n_queued = self.n_cheapest = self.n_expanded = 0
        return append_cell(&self.results, SuffixCell(0, 0, 0, 0, 0))

    cdef int push_children(self, int32_t best_label, Py_ssize_t best_cell) except -1 nogil:
        cdef Py_ssize_t i
        cdef int32_t label
        self.n_expanded += 1
        for i in range(self.n_children):
            label = self.child_labels[i]
            if label == best_label:
                self.best_pending = copy_child(self, self.children[label].last, best_cell, &self.pending)
            elif self.child_cells.cells[self.children[label].best].cost <= self.limit:  # an earlier child may lower it
                push_child(self, label)
            self.children[label].last = -1
        self.n_children = self.child_cells.count = 0
        return 0

    cdef int pop_suffix(self) except -1 nogil:
        cdef Suffix suffix = self.suffixes[self.heap[0].item]
        self.n_queued -= 1
        self.heap[0] = self.heap[self.n_queued]
        sift_down(self.heap, self.n_queued, 0, True)
        reserve_capacity(&self.pending.cells, suffix.count, sizeof(SuffixCell))
        memcpy(self.pending.cells, self.stored.cells + suffix.begin, suffix.count * sizeof(SuffixCell))
        self.pending.count, self.best_pending = suffix.count, suffix.best
        return append_cell(&self.results, self.pending.cells[suffix.best])

    cdef int collect_garbage(self, SuffixState* states, Py_ssize_t count) except -1 nogil:
        prune_suffixes(self)
        reserve_capacity(&self.scratch, self.n_nodes, sizeof(int64_t))
        cdef int64_t* new_index = self.scratch
        cdef CellList[4] roots = [self.pending, self.results, self.child_cells, self.stored]
        cdef Py_ssize_t i, root, n_retained = 0, n_roots = 0
        for i in range(self.n_nodes):
            new_index[i] = not i
        for i in range(count):
            new_index[states[i].node] = True
        for root in range(4):
            n_roots += roots[root].count
            for i in range(roots[root].count):
                new_index[roots[root].cells[i].node] = True
        for i in range(self.n_nodes - 1, 0, -1):
            new_index[self.nodes[i].parent] |= new_index[i]
        for i in range(self.n_nodes):
            if new_index[i]:
                new_index[i], self.nodes[n_retained] = n_retained, self.nodes[i]
                self.nodes[n_retained].parent = new_index[self.nodes[n_retained].parent]
                n_retained += 1
        for i in range(count):
            states[i].node = new_index[states[i].node]
        for root in range(4):
            for i in range(roots[root].count):
                roots[root].cells[i].node = new_index[roots[root].cells[i].node]
        self.n_nodes, self.gc_threshold = n_retained, 2 * n_retained + n_roots + GC_INTERVAL
        return 0


cdef inline Py_ssize_t copy_child(SuffixQueue self, int64_t last, int64_t best, CellList* target) except -1 nogil:
    """Append the linked list that ends at `last` to `target`. Return the offset of `best` within that list."""
    cdef Py_ssize_t begin = target.count, best_offset = 0
    while last >= 0:
        if last == best:
            best_offset = target.count - begin
        append_cell(target, self.child_cells.cells[last])
        last = self.child_cells.cells[last].previous
    return best_offset


cdef int push_child(SuffixQueue self, int32_t label) except -1 nogil:
    if self.n_suffixes == INT32_MAX:
        with gil:
            raise MemoryError("the search exceeds 2**31 - 1 queued suffixes: use a smaller k")
    cdef Child child = self.children[label]
    cdef Py_ssize_t begin = self.stored.count, best = copy_child(self, child.last, child.best, &self.stored)
    cdef HeapEntry entry = HeapEntry(self.child_cells.cells[child.best].cost, -self.n_expanded, label, self.n_suffixes)
    reserve_capacity(&self.suffixes, self.n_suffixes + 1, sizeof(Suffix))
    self.suffixes[self.n_suffixes] = Suffix(begin, self.stored.count - begin, best)
    self.n_suffixes += 1
    reserve_capacity(&self.heap, self.n_queued + 1, sizeof(HeapEntry))
    self.heap[self.n_queued] = entry
    sift_up(self.heap, self.n_queued, True)
    self.n_queued += 1
    if self.n_cheapest < self.n_alternatives:
        reserve_capacity(&self.cheapest, self.n_cheapest + 1, sizeof(HeapEntry))
        self.cheapest[self.n_cheapest] = entry
        sift_up(self.cheapest, self.n_cheapest, False)
        self.n_cheapest += 1
    else:
        self.cheapest[0] = entry
        sift_down(self.cheapest, self.n_alternatives, 0, False)
    if self.n_cheapest == self.n_alternatives:
        self.limit = self.cheapest[0].cost
    return 0


cdef int prune_suffixes(SuffixQueue self) except -1 nogil:
    """Discard the suffixes that were popped or now exceed the limit."""
    cdef Py_ssize_t i, n_retained = 0
    cdef Suffix suffix
    cdef CellList* stored = &self.stored
    reserve_capacity(&self.scratch, self.n_suffixes, sizeof(int64_t))
    cdef int64_t* heap_index = self.scratch  # of each suffix, or -1
    for i in range(self.n_suffixes):
        heap_index[i] = -1
    for i in range(self.n_queued):
        if self.heap[i].cost <= self.limit:
            heap_index[self.heap[i].item], self.heap[n_retained] = n_retained, self.heap[i]
            n_retained += 1
    self.n_queued, stored.count, n_retained = n_retained, 0, 0
    for i in range(self.n_suffixes):
        if heap_index[i] >= 0:
            suffix = self.suffixes[i]
            memmove(stored.cells + stored.count, stored.cells + suffix.begin, suffix.count * sizeof(SuffixCell))
            self.suffixes[n_retained] = Suffix(stored.count, suffix.count, suffix.best)
            self.heap[heap_index[i]].item = n_retained
            stored.count, n_retained = stored.count + suffix.count, n_retained + 1
    self.n_suffixes = n_retained
    make_heap(self.heap, self.n_queued, True)
    return 0
