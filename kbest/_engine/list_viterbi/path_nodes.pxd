# The path nodes of one vertex of the tree, by rank. Each is only a choice of parent edge (see column.pxd).

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy

from kbest._engine.support.memory cimport release_array, reserve_capacity

cdef enum:
    INLINE_BYTES = 8  # so that a small k needs no allocation for each vertex


cdef union Choices:
    uint8_t inline_bytes[INLINE_BYTES]
    uint8_t* array


cdef struct PathNodes:
    Choices choices   # read through `get_choices`
    int32_t count
    int32_t capacity  # of choices.array; 0 where there is no array
    int32_t width     # bytes per choice; 0 with one parent


cdef inline const uint8_t* get_choices(const PathNodes* nodes) noexcept nogil:
    """Return the choices, or NULL with one parent. Reallocating the vertices invalidates the pointer."""
    if nodes.capacity:
        return nodes.choices.array
    return <const uint8_t*>nodes.choices.inline_bytes if nodes.width else NULL


cdef inline void release_choices(PathNodes* nodes) noexcept nogil:
    if nodes.capacity:
        release_array(nodes.choices.array)
    nodes.capacity = nodes.width = 0


cdef inline int store_choices(PathNodes* nodes, const uint8_t* choices, int32_t width) except -1 nogil:
    """Store an exact-size copy of `choices`, which may alias the nodes' own array."""
    cdef Py_ssize_t i, size = <Py_ssize_t>nodes.count * width
    cdef uint8_t* old_array = nodes.choices.array if nodes.capacity else NULL
    cdef uint8_t* new_array = NULL
    if size > INLINE_BYTES:
        reserve_capacity(&new_array, size, 1)
        memcpy(new_array, choices, size)
        nodes.choices.array, nodes.capacity = new_array, nodes.count
    else:
        for i in range(size):
            nodes.choices.inline_bytes[i] = choices[i]
        nodes.capacity = 0
    nodes.width = width
    if old_array != NULL:
        release_array(old_array)
    return 0
