# Unrolled linked lists of states, joined in O(1) (thesis 2.1.2).
#
# A join packs the two adjacent blocks into one if they fit, so a list built from many short lists still takes one or
# two bytes per state.

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy

from kbest._engine.list_viterbi.allocator cimport Allocator, allocate_item, free_item
from kbest._engine.pathset cimport read_state, write_state

cdef enum:
    BLOCK_BYTES = 24


cdef struct StateBlock:
    int32_t next  # or -1
    int32_t count
    uint8_t states[BLOCK_BYTES]


cdef struct StateList:  # an empty list has one empty block
    int32_t head, tail


cdef struct BlockPool:
    StateBlock* blocks  # the owner releases it
    Allocator allocator
    int32_t width       # bytes per state
    int32_t capacity    # states per block
    # While `defers_frees` is set, freed blocks keep their states and wait in `retired`; see streaming/snapshot.pxd.
    bint defers_frees
    StateList retired   # its head is -1 if it has no blocks


cdef inline int32_t allocate_block(BlockPool* pool) except -1 nogil:
    cdef int32_t block = allocate_item(&pool.blocks, &pool.allocator, sizeof(StateBlock))
    pool.blocks[block].next = -1
    pool.blocks[block].count = 0
    return block


cdef inline int init_list(BlockPool* pool, StateList* states) except -1 nogil:
    states.head = allocate_block(pool)
    states.tail = states.head
    return 0


cdef inline void free_list(BlockPool* pool, StateList states) noexcept nogil:
    if pool.defers_frees:
        pool.blocks[states.tail].next = pool.retired.head
        pool.retired = StateList(states.head, states.tail if pool.retired.head < 0 else pool.retired.tail)
        return
    cdef int32_t block = -1, next = states.head
    while block != states.tail:
        block, next = next, pool.blocks[next].next
        free_item(&pool.blocks[block], &pool.allocator)


cdef inline void free_retired(BlockPool* pool) noexcept nogil:
    """Stop deferring frees, and free the retired blocks."""
    pool.defers_frees = False
    if pool.retired.head >= 0:
        free_list(pool, pool.retired)
        pool.retired.head = -1


cdef inline StateBlock* reserve_tail(BlockPool* pool, StateList* states) except NULL nogil:
    cdef int32_t block
    if pool.blocks[states.tail].count == pool.capacity:
        block = allocate_block(pool)
        pool.blocks[states.tail].next = block
        states.tail = block
    return &pool.blocks[states.tail]


cdef inline int append_state(BlockPool* pool, StateList* states, Py_ssize_t state) except -1 nogil:
    cdef StateBlock* tail = reserve_tail(pool, states)
    tail.count += 1
    write_state(tail.states, pool.width, tail.count - 1, state)
    return 0


cdef inline int append_states(
    BlockPool* pool, StateList* states, const char* source, int width, Py_ssize_t step, Py_ssize_t count
) except -1 nogil:
    """Append `count` states from `source`, which have `width` bytes each and a stride of `step` states."""
    cdef int pool_width = pool.width
    cdef Py_ssize_t size, i
    cdef StateBlock* tail
    cdef uint8_t* out
    while count:
        tail = reserve_tail(pool, states)
        size, out = min(count, pool.capacity - tail.count), tail.states + tail.count * pool_width
        if step == 1 and width == pool_width:
            memcpy(out, source, size * width)
        else:
            for i in range(size):
                write_state(out, pool_width, i, read_state(source, width, i * step))
        tail.count += size
        source, count = source + size * step * width, count - size
    return 0


cdef inline StateList join_lists(BlockPool* pool, StateList first, StateList second) noexcept nogil:
    cdef StateBlock* left = &pool.blocks[first.tail]
    cdef StateBlock* right = &pool.blocks[second.head]
    # Packing overwrites `right.next`, which a snapshot may still follow.
    if left.count + right.count > pool.capacity or (pool.defers_frees and second.head != second.tail):
        left.next = second.head
        return StateList(first.head, second.tail)
    memcpy(left.states + left.count * pool.width, right.states, right.count * pool.width)
    left.count += right.count
    left.next = right.next
    free_list(pool, StateList(second.head, second.head))
    return first if second.head == second.tail else StateList(first.head, second.tail)
