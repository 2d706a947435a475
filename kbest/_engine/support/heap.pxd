# Binary min-heaps and max-heaps.

from libc.stdint cimport int32_t, int64_t


cdef struct HeapEntry:                     # ordered by ascending cost, then descending key, then ascending source
    double cost
    int64_t key
    int32_t source
    int32_t item                           # the caller's payload


cdef inline bint is_ordered_before(const HeapEntry* a, const HeapEntry* b) noexcept nogil:
    if a.cost != b.cost:
        return a.cost < b.cost
    return a.key > b.key if a.key != b.key else a.source < b.source


cdef inline void sift_down(HeapEntry* heap, Py_ssize_t size, Py_ssize_t index, bint is_min_heap) noexcept nogil:
    cdef HeapEntry moved = heap[index]
    cdef Py_ssize_t child = 2 * index + 1
    while child < size:
        if child + 1 < size:
            child += is_ordered_before(heap + child + 1, heap + child) == is_min_heap
        if is_ordered_before(heap + child, &moved) != is_min_heap:
            break
        heap[index] = heap[child]
        index, child = child, 2 * child + 1
    heap[index] = moved


cdef inline void sift_up(HeapEntry* heap, Py_ssize_t index, bint is_min_heap) noexcept nogil:
    cdef HeapEntry moved = heap[index]
    while index and is_ordered_before(&moved, heap + (index - 1) // 2) == is_min_heap:
        heap[index] = heap[(index - 1) // 2]
        index = (index - 1) // 2
    heap[index] = moved


cdef inline void make_heap(HeapEntry* heap, Py_ssize_t size, bint is_min_heap) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(size // 2 - 1, -1, -1):
        sift_down(heap, size, index, is_min_heap)
