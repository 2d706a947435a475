"""The Viterbi or forward table with checkpoints; see table.pxd."""

from libc.string cimport memcpy

from kbest._engine.kernels.driver cimport RecursionDriver
from kbest._engine.kernels.interface cimport ScalingState
from kbest._engine.kernels.weights cimport Semiring
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.trellis cimport Trellis, get_window

cdef enum:
    SINGLE_BLOCK_BITS = 40   # a block of 2 ** this positions holds any input
    BAND_BUDGET_FACTOR = 16  # a banded table is stored in full up to this multiple of the usual limit
    MAX_CACHED_COLUMN = 512  # bytes; wider blocks exceed the cache rather than become too short to trace
    BLOCKS_PER_SEEK = 4      # so that all seeks together recompute at most a quarter of the pass
    POSITIONS_PER_BYTE = 4   # per byte of checkpoints, on a long input

cdef double table_bytes = 4 << 20    # a table up to this size is stored in full
cdef double block_bytes = 128 << 10  # the target size of a block, which fits the L2 cache


def set_budgets(double table, double block):
    """Set the size limits in bytes, and return the previous ones. Tests use this to checkpoint short inputs."""
    global table_bytes, block_bytes
    previous = table_bytes, block_bytes
    table_bytes, block_bytes = table, block
    return previous


cdef int choose_block_bits(double n, double column_bytes, Py_ssize_t n_seeks) noexcept nogil:
    cdef int bits = 0
    if n_seeks == SCORE_ONLY:
        while (2 << bits) * column_bytes <= block_bytes / 4:
            bits += 1
        return bits
    if n * column_bytes <= table_bytes:
        return SINGLE_BLOCK_BITS
    # Each seek recomputes a block, which favours small blocks; checkpoint memory favours large ones.
    cdef double preferred = min(
        block_bytes / min(column_bytes, <double>MAX_CACHED_COLUMN), n / (BLOCKS_PER_SEEK * n_seeks + 1.0)
    )
    cdef double minimum = n * column_bytes / max(table_bytes, n / POSITIONS_PER_BYTE)
    while (
        (1 << bits) < max(preferred, minimum, 4) and 2.0 * (1 << bits) * (1 << bits) < max(n, 2 * preferred * preferred)
    ):
        bits += 1
    return bits


cdef void measure_blocks(CheckpointedTable table, Trellis trellis) noexcept nogil:
    cdef Py_ssize_t block, start, stop
    table.stride = table.slot_size = 0
    for block in range(table.n_blocks):
        start, stop = block << table.block_bits, min((block + 1) << table.block_bits, table.length)
        table.slot_size = max(table.slot_size, trellis.windows[stop].start - trellis.windows[start].start)
        if stop < table.length:
            table.stride = max(table.stride, trellis.windows[stop - 1].width)


cdef class CheckpointedTable:
    def __cinit__(self):
        self.driver = RecursionDriver()

    def __dealloc__(self):
        release_array(self.cached_blocks)
        release_array(self.columns)
        release_array(self.checkpoints)

    cdef int bind_graph(self, Graph graph, Semiring semiring) except -1 nogil:
        return self.driver.bind_graph(graph, semiring, False)

    cdef int prepare_pass(self, Trellis trellis, Py_ssize_t n_seeks, double floor) except -1 nogil:
        """Prepare for calls of `append_block` on each block in order. Call `bind_graph` first."""
        cdef Py_ssize_t n = trellis.length, cells = get_window(trellis, n).start, slots = 2, slot
        cdef double column_bytes = <double>cells / n * sizeof(double)
        self.length, self.stride = n, self.driver.packed.stride
        self.block_bits = choose_block_bits(n, column_bytes, n_seeks)
        if (
            trellis.windows != NULL
            and cells * sizeof(double) <= max(BAND_BUDGET_FACTOR * table_bytes, 64.0 * self.stride)
        ):
            # the scalar pass is too slow to repeat, and a lattice is already this large
            self.block_bits = SINGLE_BLOCK_BITS
        cdef Py_ssize_t block = <Py_ssize_t>1 << self.block_bits
        self.n_blocks = (n + block - 1) >> self.block_bits
        self.slot_size = min(block, n) * self.stride
        if trellis.windows != NULL:
            measure_blocks(self, trellis)
        cdef double cache = max(table_bytes, min(64 * table_bytes, 1024 * column_bytes))
        while slots < min(2 * n_seeks, self.n_blocks) and 2.0 * slots * self.slot_size * sizeof(double) <= cache:
            slots *= 2
        self.slot_mask = slots - 1
        self.checkpointed = n_seeks != SCORE_ONLY and self.n_blocks > slots
        reserve_capacity(&self.cached_blocks, slots, sizeof(Py_ssize_t))
        reserve_capacity(&self.columns, min(slots, self.n_blocks) * self.slot_size, sizeof(double))
        if self.checkpointed:
            reserve_capacity(&self.checkpoints, self.n_blocks * self.stride, sizeof(double))
        for slot in range(slots):
            self.cached_blocks[slot] = -1
        self.driver.buffer.invalidate()
        return self.driver.begin_pass(trellis, floor)

    cdef int append_block(self, Trellis trellis, Py_ssize_t block) except -1 nogil:
        cdef Py_ssize_t start = block << self.block_bits, stop = (block + 1) << self.block_bits
        cdef Py_ssize_t m = self.driver.packed.n_states
        self.compute_block(trellis, block, get_stored_column(self, trellis, start - 1) if start else NULL)
        if self.checkpointed and stop < self.length:
            memcpy(
                self.checkpoints + block * self.stride, get_stored_column(self, trellis, stop - 1),
                get_window(trellis, stop - 1).width * sizeof(double),
            )
        if self.external_columns != NULL and block + 2 < self.n_blocks:  # the last two remain cached
            self.driver.kernels.copy_rows(
                get_column(self, trellis, start), self.stride, self.external_columns + start * m, m, stop - start, m
            )
        return 0

    cdef int fill_columns(self, Trellis trellis, Py_ssize_t n_seeks, double floor) except -1 nogil:
        cdef Py_ssize_t block
        self.prepare_pass(trellis, n_seeks, floor)
        for block in range(self.n_blocks):
            if not self.driver.state.has_no_path:
                self.append_block(trellis, block)
        return 0

    cdef int compute_block(self, Trellis trellis, Py_ssize_t block, const double* previous) except -1 nogil:
        cdef Py_ssize_t start = block << self.block_bits, stop = min((block + 1) << self.block_bits, self.length)
        cdef Py_ssize_t slot = block & self.slot_mask
        self.cached_blocks[slot] = -1
        self.driver.advance_columns(trellis, start, stop - start, previous, self.columns + slot * self.slot_size, NULL)
        self.cached_blocks[slot] = block
        return 0

    cdef int restore_block(self, Trellis trellis, Py_ssize_t block) except -1 nogil:
        cdef Py_ssize_t m = self.driver.packed.n_states, size = <Py_ssize_t>1 << self.block_bits
        cdef Py_ssize_t slot = block & self.slot_mask
        if self.external_columns != NULL:  # the slot's padding remains valid from an earlier block
            self.cached_blocks[slot] = block
            self.driver.kernels.copy_rows(
                self.external_columns + block * size * m, m, self.columns + slot * size * self.stride, self.stride,
                size, m,
            )
            return 0
        cdef ScalingState finished = self.driver.state
        self.compute_block(trellis, block, self.checkpoints + max(block - 1, 0) * self.stride)
        self.driver.state = finished
        return 0

    cdef double compute_score(self, Trellis trellis) except? -1 nogil:
        """Return the Viterbi score or log Z of a filled table, without the trellis's score offset."""
        cdef const double* last = (
            NULL if self.driver.state.has_no_path else get_stored_column(self, trellis, self.length - 1)
        )
        return self.driver.compute_score(last, self.length)
