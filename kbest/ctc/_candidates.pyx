"""Prunes a (frames, symbols) array to a lattice of its cheapest cells.

A cell's cost is its deficit against its frame's maximum, and an alignment's cost is the sum of those of its cells. So
the lattice has every alignment that is cheaper than the most expensive retained cell.
"""

cimport cython
from cython cimport floating
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kbest._engine.support.heap cimport HeapEntry, make_heap, sift_down
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.predecessors cimport PredecessorLists, create_lists

import numpy as np

from kbest._engine.kernels.weights import skip_layout
from kbest._engine.trellis.lattice import create_lattice_graph, create_lattice_trellis
from kbest._support.limits import MAX_EDGES, MAX_STATES

cdef enum:
    BLOCK_SIZE = 64  # symbols that one vectorized comparison can reject


@cython.final
cdef class CellHeap:
    """The cheapest cells so far, with the frame as `key` and the symbol as `source`. It is a max-heap once full."""

    cdef HeapEntry* entries
    cdef Py_ssize_t count, capacity
    cdef double limit  # on the cost of a new cell

    def __dealloc__(self):
        release_array(self.entries)


def build_pruned_lattice(log_probs, best_symbols, Py_ssize_t blank, Py_ssize_t cell_count):
    """Return a trellis of the cheapest cells, labelled by symbol, and a lower bound on the cost of any other cell.

    `log_probs` is C-contiguous, and `best_symbols` is its argmax by frame, at finite scores. `cell_count` excludes the
    cells that can merely move a boundary of the best alignment: the blank, and the best symbols of adjacent frames.
    """
    cdef Py_ssize_t n = log_probs.shape[0], width = log_probs.shape[1], i, t
    cdef CellHeap heap = CellHeap()
    heap.capacity, heap.limit = min(cell_count, n * width), INFINITY
    reserve_capacity(&heap.entries, heap.capacity + 4 * n, sizeof(HeapEntry))
    cdef void* cells = get_data_pointer(log_probs)
    cdef const Py_ssize_t* best = <Py_ssize_t*>get_data_pointer(best_symbols)
    cdef bint is_float32 = log_probs.itemsize == sizeof(float)
    with nogil:
        if is_float32:
            select_cells(heap, <const float*>cells, best, n, width, blank)
        else:
            select_cells(heap, <const double*>cells, best, n, width, blank)
    if heap.count > MAX_STATES:
        raise ValueError(f"the search needs over {MAX_STATES:,} cells: pass a smaller candidate_count, or fewer frames")
    offsets, symbols, scores = np.zeros(n + 1, np.int32), np.empty(heap.count, np.int32), np.empty(heap.count)
    cdef int32_t* offset = <int32_t*>get_data_pointer(offsets)
    cdef int32_t* symbol = <int32_t*>get_data_pointer(symbols)
    cdef double* score = <double*>get_data_pointer(scores)
    for i in range(heap.count):  # a counting sort by frame, which fills each frame from its end
        offset[heap.entries[i].key] += 1
    for t in range(n):
        offset[t + 1] += offset[t]
    for i in range(heap.count):
        t = heap.entries[i].key
        offset[t] -= 1
        symbol[offset[t]], score[offset[t]] = heap.entries[i].source, -heap.entries[i].cost
    graph = create_lattice_graph(connect_frames(offset, n), offsets, symbols)
    skip_layout(graph)
    return create_lattice_trellis(graph, offsets, scores, 0), heap.limit


cdef int select_cells(
    CellHeap heap, const floating* cells, const Py_ssize_t* best, Py_ssize_t n, Py_ssize_t width, Py_ssize_t blank
) except -1 nogil:
    cdef Py_ssize_t t, start, symbol, before, after, i, estimated_ns = 0
    cdef const floating* row
    cdef floating min_score  # rounding is monotonic, so no cell below it costs less than the limit
    cdef double cost
    for t in range(n):
        row, before, after, start = cells + t * width, best[max(t - 1, 0)], best[min(t + 1, n - 1)], 0
        while start < width:
            min_score = <floating>(row[best[t]] - heap.limit)
            while start + BLOCK_SIZE <= width and not count_at_least(row + start, min_score):
                start += BLOCK_SIZE
            for symbol in range(start, min(start + BLOCK_SIZE, width)):
                if row[symbol] >= min_score and symbol not in (best[t], before, after, blank):
                    if (cost := <double>row[best[t]] - row[symbol]) < heap.limit:
                        push_cell(heap, HeapEntry(cost, t, symbol, 0))
            start += BLOCK_SIZE
        poll_interrupt(&estimated_ns, 20 + width)
    cdef Py_ssize_t[4] symbols
    for t in range(n):  # the best cell is last, so it becomes its frame's first state and wins ties
        row, symbols = cells + t * width, [blank, best[max(t - 1, 0)], best[min(t + 1, n - 1)], best[t]]
        for i in range(4):
            symbol, cost = symbols[i], <double>row[best[t]] - row[symbols[i]]
            if i == 3 or (cost < heap.limit and not has_later_duplicate(symbols, i)):
                heap.entries[heap.count] = HeapEntry(cost, t, symbol, 0)
                heap.count += 1
    return 0


cdef inline bint has_later_duplicate(const Py_ssize_t* symbols, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(index + 1, 4):
        if symbols[i] == symbols[index]:
            return True
    return False


cdef inline int32_t count_at_least(const floating* block, floating min_score) noexcept nogil:
    cdef int32_t count = 0, i
    for i in range(BLOCK_SIZE):
        count += block[i] >= min_score
    return count


cdef void push_cell(CellHeap heap, HeapEntry entry) noexcept nogil:
    if heap.count == heap.capacity:
        heap.entries[0] = entry
        sift_down(heap.entries, heap.count, 0, False)
    else:
        heap.entries[heap.count] = entry
        heap.count += 1
        if heap.count < heap.capacity:
            return
        make_heap(heap.entries, heap.count, False)
    heap.limit = heap.entries[0].cost


cdef PredecessorLists connect_frames(const int32_t* offset, Py_ssize_t n):
    """Return an edge of score 0 from each cell to each cell of the next frame."""
    cdef PredecessorLists lists = create_lists(offset[n])
    cdef Py_ssize_t t, source, target, n_edges = 0
    for t in range(1, n):
        n_edges += <Py_ssize_t>(offset[t] - offset[t - 1]) * (offset[t + 1] - offset[t])
    if n_edges > MAX_EDGES:
        raise ValueError(f"the search needs over {MAX_EDGES:,} transitions: pass a smaller candidate_count")
    lists.reserve_edges(n_edges)
    for t in range(1, n):
        for target in range(offset[t], offset[t + 1]):
            for source in range(offset[t - 1], offset[t]):
                lists.source[lists.n_edges], lists.weight[lists.n_edges] = source, 0
                lists.n_edges += 1
            lists.indptr[target + 1] = lists.n_edges
            poll_interrupt(&lists.estimated_ns, offset[t] - offset[t - 1])
    return lists
