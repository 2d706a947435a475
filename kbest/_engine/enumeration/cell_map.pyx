"""Memory management of CellHashMap; cell_map.pxd has the lookups."""

cimport cython
from libc.string cimport memset

from kbest._engine.support.memory cimport release_array, reserve_capacity

cdef enum:
    MIN_SLOTS = 256


@cython.final
cdef class CellHashMap:
    def __dealloc__(self):
        release_array(self.slots)
        release_array(self.scratch)

    cdef int grow_table(self) except -1 nogil:
        cdef Py_ssize_t n_slots = max(2 * self.n_slots, MIN_SLOTS), i
        reserve_capacity(&self.scratch, n_slots, sizeof(CellSlot))
        memset(self.scratch, 0, n_slots * sizeof(CellSlot))
        for i in range(self.n_slots):
            if self.slots[i].cell:
                find_slot(self.scratch, n_slots, self.slots[i].cell)[0] = self.slots[i]
        self.slots, self.scratch, self.n_slots = self.scratch, self.slots, n_slots
        return 0
