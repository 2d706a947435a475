# A checkpointed table of backward columns, which include their position's emissions.

from kbest._engine.kernels.table cimport CheckpointedTable, get_stored_column
from kbest._engine.kernels.weights cimport Semiring
from kbest._engine.trellis.trellis cimport Trellis, Window


cdef class BackwardTable(CheckpointedTable):  # BackwardTable(trellis)
    cdef Trellis original
    cdef Trellis mirrored                  # for the inherited methods: its position t is position n - 1 - t
    cdef Window* mirrored_windows

    # Run the backward pass, and return its Viterbi score or log Z. `n_seeks` and `floor` are as for `prepare_pass`.
    cdef double run_pass(self, Semiring semiring, Py_ssize_t n_seeks, double floor) except? -1 nogil


cdef inline const double* get_backward_column(BackwardTable table, Py_ssize_t t) except NULL nogil:
    """Return the column of position t, starting at the left edge of its window."""
    return get_stored_column(table, table.mirrored, table.length - 1 - t)
