# An open-addressing hash map from cell keys to integers. A traceback uses it to detect cells that were visited before.

cimport cython
from libc.stdint cimport int64_t, uint64_t


cdef struct CellSlot:
    int64_t cell  # 0 in an empty slot
    int64_t value


@cython.final
cdef class CellHashMap:
    cdef CellSlot* slots
    cdef CellSlot* scratch
    cdef Py_ssize_t count, n_slots  # set both to 0 to clear the map

    cdef int grow_table(self) except -1 nogil


cdef inline CellSlot* find_slot(CellSlot* slots, Py_ssize_t n_slots, int64_t cell) noexcept nogil:
    cdef uint64_t slot = (<uint64_t>cell * 0x9E3779B97F4A7C15ULL) >> 24
    while slots[slot & (n_slots - 1)].cell and slots[slot & (n_slots - 1)].cell != cell:
        slot += 1
    return slots + (slot & (n_slots - 1))


cdef inline int64_t find_value(CellHashMap visited_cells, int64_t cell) noexcept nogil:
    """Return the value of `cell`, a positive key, or -1 if it is absent."""
    cdef CellSlot* slot = find_slot(visited_cells.slots, visited_cells.n_slots, cell) if visited_cells.count else NULL
    return slot.value if slot != NULL and slot.cell else -1


cdef inline int64_t get_or_insert(CellHashMap visited_cells, int64_t cell, int64_t value) except -2 nogil:
    """Return the value of `cell`. If it is absent, insert `value` and return -1."""
    if 2 * visited_cells.count >= visited_cells.n_slots:
        visited_cells.grow_table()
    cdef CellSlot* slot = find_slot(visited_cells.slots, visited_cells.n_slots, cell)
    if slot.cell:
        return slot.value
    slot[0] = CellSlot(cell, value)
    visited_cells.count += 1
    return -1
