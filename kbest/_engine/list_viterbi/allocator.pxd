# A next-fit allocator for the tree's arrays of vertices, edges and state blocks.
#
# It reuses free items in address order, so that pruning a column reads memory almost sequentially. With a LIFO free
# list, a tree of 20,000 states is over twice as slow. An array grows unless over a third of it is free, so a search
# takes amortised O(1).

from libc.stdint cimport INT32_MAX, int32_t

from kbest._engine.support.memory cimport reserve_capacity

cdef enum:
    FREE = -2  # in the first field of a free item, which must be an int32


cdef struct Allocator:  # all zero for an empty array
    int32_t size, n_free, cursor


cdef inline int32_t append_item(void* slot, int32_t* count, Py_ssize_t item_size) except -1 nogil:
    """Add an item to the array at `slot`, and return its index."""
    if count[0] >= INT32_MAX // 2:
        with gil:
            raise MemoryError("the k-best tree exceeds 2**30 nodes: use method='lazy' or a smaller k")
    reserve_capacity(slot, count[0] + 1, item_size)
    count[0] += 1
    return count[0] - 1


cdef inline int32_t allocate_item(void* slot, Allocator* allocator, Py_ssize_t item_size) except -1 nogil:
    """Return the index of an unused item of the array at `slot`. The caller must set its first field."""
    if allocator.n_free <= allocator.size // 3:
        return append_item(slot, &allocator.size, item_size)
    cdef const char* items = (<const char**>slot)[0]
    cdef int32_t index = allocator.cursor
    while True:
        index = index + 1 if index + 1 < allocator.size else 0
        if (<const int32_t*>(items + index * item_size))[0] == FREE:
            allocator.cursor, allocator.n_free = index, allocator.n_free - 1
            return index


cdef inline void free_item(void* item, Allocator* allocator) noexcept nogil:
    (<int32_t*>item)[0] = FREE
    allocator.n_free += 1
