"""A checkpointed table of backward columns; see backward_table.pxd."""

from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.kernels.weights cimport Semiring
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window


cdef class BackwardTable(CheckpointedTable):
    def __init__(self, Trellis trellis):
        cdef Py_ssize_t n = trellis.length, start = 0, t
        self.original, self.mirrored = trellis, trellis.clone()
        if trellis.windows != NULL:
            reserve_capacity(&self.mirrored_windows, n + 1, sizeof(Window))
            for t in range(n + 1):
                self.mirrored_windows[t] = trellis.windows[n - 1 - t if t < n else n]
                self.mirrored_windows[t].start = start
                start += self.mirrored_windows[t].width
            self.mirrored.windows = self.mirrored_windows

    def __dealloc__(self):
        release_array(self.mirrored_windows)

    cdef double run_pass(self, Semiring semiring, Py_ssize_t n_seeks, double floor) except? -1 nogil:
        self.driver.bind_graph(self.original.graph, semiring, True)
        self.fill_columns(self.mirrored, n_seeks, floor)
        self.driver.last_window = get_window(self.original, 0)
        return self.compute_score(self.mirrored)

    cdef int compute_block(self, Trellis trellis, Py_ssize_t block, const double* previous) except -1 nogil:
        return CheckpointedTable.compute_block(self, self.original, block, previous)
