# The Viterbi or forward table, with checkpointing.
#
# A short input stores all columns. A long input stores the last column of each block as a checkpoint, and recomputes a
# block on demand, with bitwise identical results. Columns t and t - 1 can be cached together.

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.weights cimport Semiring
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    SCORE_ONLY = -1                        # as `n_seeks`: no column is read back, except from `external_columns`


cdef class CheckpointedTable:              # reusable: `prepare_pass` retains the arrays of the previous input
    cdef RecursionDriver driver
    cdef Py_ssize_t length
    cdef Py_ssize_t stride                 # of the columns; if banded, only of the checkpoints

    cdef int block_bits                    # a block is 2 ** block_bits positions
    cdef Py_ssize_t n_blocks
    cdef Py_ssize_t slot_mask              # block b is cached in slot b & slot_mask
    cdef Py_ssize_t* cached_blocks         # the block in each slot
    cdef Py_ssize_t slot_size
    cdef double* columns                   # (slots, slot_size) each block's columns, concatenated
    cdef double* checkpoints               # (n_blocks, stride), if `checkpointed`
    cdef bint checkpointed
    cdef double* external_columns          # (n, m) the caller's storage, which avoids recomputation; or NULL

    # Acquires the GIL if `graph` or `semiring` has changed, so call it once before releasing the GIL.
    cdef int bind_graph(self, Graph graph, Semiring semiring) except -1 nogil
    # `n_seeks` is the expected number of random accesses, in addition to one traceback from the end to the start.
    cdef int prepare_pass(self, Trellis trellis, Py_ssize_t n_seeks, double floor) except -1 nogil
    cdef int append_block(self, Trellis trellis, Py_ssize_t block) except -1 nogil
    cdef int fill_columns(self, Trellis trellis, Py_ssize_t n_seeks, double floor) except -1 nogil
    cdef int compute_block(self, Trellis trellis, Py_ssize_t block, const double* previous) except -1 nogil
    cdef int restore_block(self, Trellis trellis, Py_ssize_t block) except -1 nogil
    cdef double compute_score(self, Trellis trellis) except? -1 nogil


cdef inline double* get_stored_column(CheckpointedTable table, Trellis trellis, Py_ssize_t t) except NULL nogil:
    """Return column t as stored, starting at the left edge of its window."""
    cdef Py_ssize_t block = t >> table.block_bits, slot = block & table.slot_mask
    if table.cached_blocks[slot] != block:
        if table.checkpointed and (t + 1) >> table.block_bits > block and block + 1 < table.n_blocks:
            return table.checkpoints + block * table.stride
        table.restore_block(trellis, block)
    cdef double* columns = table.columns + slot * table.slot_size
    if trellis.windows == NULL:
        return columns + (t - (block << table.block_bits)) * table.stride
    return columns + (trellis.windows[t].start - trellis.windows[block << table.block_bits].start)


cdef inline const double* get_column(CheckpointedTable table, Trellis trellis, Py_ssize_t t) except NULL nogil:
    """Return column t indexed by state, up to a common offset. Column -1 is in log space in every semiring.

    In a banded trellis, only the states of the position's Window may be read.
    """
    if t < 0:
        return table.driver.packed.prologue
    return get_stored_column(table, trellis, t) - (0 if trellis.windows == NULL else trellis.windows[t].left)
