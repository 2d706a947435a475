"""The Viterbi pass over one input. A long input is cut into chunks, which run in SIMD lanes and on threads.

Each chunk starts early, from a flat column. Once the survivors have coalesced, its column differs from the true one by
a constant, which rescaling removes. A chunk is accepted only from the first checkpoint at which its column is exactly
equal to the true one, and the blocks before that are recomputed. The table, the score and the traceback are therefore
bitwise identical to those of a sequential pass, however the input is cut.
"""

cimport cython
from libc.string cimport memcpy

from kbest._engine.enumeration.speculation cimport TracebackOutput, speculate_block, trace_block
from kbest._engine.enumeration.viterbi_worker cimport ViterbiTask, ViterbiWorker, can_use_lanes
from kbest._engine.kernels.interface cimport LOG_PERIOD
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport Trellis

from kbest._engine.support.cpu import LANES
from kbest._support.threads import get_thread_budget, ordered_map

cdef enum:
    MIN_WARM_UP = 512
    MAX_WARM_UP = 4096
    CHUNK_PER_WARM_UP = 16      # the ratio of their lengths
    MAX_CHUNK_CELLS = 1 << 16   # if a chunk's scores or sidetrack costs are stored
    MIN_TASKS = 3               # a shorter input would gain little
    TASKS_PER_THREAD = 2        # at most 1 / this of a thread's part of the remaining blocks is one task
    MAX_TASK_LENGTH = 1 << 21
    MIN_NS_PER_THREAD = 1_000_000
    BACKOFF_FACTOR = 24         # after a failed task, this multiple of its length is computed sequentially


cdef int run_viterbi_pass(CheckpointedTable table, Trellis trellis, TracebackOutput output) except -1 nogil:
    cdef Py_ssize_t next_block = 0
    if (
        table.checkpointed and (<Py_ssize_t>1 << table.block_bits) >= LOG_PERIOD and trellis.windows == NULL
        and trellis.by_step.computed == NULL
    ):
        with gil:
            next_block = run_chunks(table, trellis, output)
    return append_blocks(table, trellis, output, next_block, table.n_blocks)


cdef int append_blocks(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t first, Py_ssize_t stop
) except -1 nogil:
    cdef Py_ssize_t block
    for block in range(first, stop):
        if table.driver.state.has_no_path:
            break
        table.append_block(trellis, block)
        if block and is_cached(table, block - 1):
            speculate_block(table, trellis, output, block - 1, True)
    return 0


cdef inline bint is_cached(CheckpointedTable table, Py_ssize_t block) noexcept nogil:
    """Return whether the latest block was computed in `table`, and so is not yet traced."""
    return table.cached_blocks[block & table.slot_mask] == block


cdef Py_ssize_t run_chunks(CheckpointedTable table, Trellis trellis, TracebackOutput output) except -1:
    """Return the first block that remains to be computed."""
    cdef ChunkScheduler scheduler = ChunkScheduler()
    scheduler.table, scheduler.trellis, scheduler.output = table, trellis, output
    cdef Py_ssize_t estimated_ns = table.length * table.driver.packed.column_ns
    scheduler.n_threads = min(get_thread_budget(), 1 + estimated_ns // MIN_NS_PER_THREAD)
    scheduler.n_lanes = LANES if can_use_lanes(trellis) else 1
    if (
        scheduler.n_threads * scheduler.n_lanes == 1
        or table.length < MIN_TASKS * scheduler.n_lanes * CHUNK_PER_WARM_UP * MIN_WARM_UP
    ):
        return 0
    reserve_capacity(&scheduler.speculated_column, table.stride, sizeof(double))
    if not scheduler.probe_input():
        return scheduler.n_verified
    results = ordered_map(scheduler.run_task, iter(scheduler.create_task, None), scheduler.n_threads)
    try:
        for task in results:
            scheduler.verify_task(task)
    finally:
        results.close()  # the workers write to the table, so they must stop before an exception propagates
    return scheduler.n_verified


@cython.final
cdef class ChunkScheduler:
    """Creates tasks in order of position, and verifies them in that order. It adapts to how the input coalesces."""

    cdef CheckpointedTable table
    cdef Trellis trellis
    cdef TracebackOutput output
    cdef Py_ssize_t n_threads, n_lanes
    cdef list idle_workers
    cdef Py_ssize_t warm_up                 # positions
    cdef Py_ssize_t n_assigned, n_verified  # blocks
    cdef Py_ssize_t n_accepted              # blocks since the last failed task, which bound the next task's length
    cdef double* speculated_column

    def __cinit__(self):
        self.idle_workers, self.warm_up = [], MIN_WARM_UP

    def __dealloc__(self):
        release_array(self.speculated_column)

    cdef bint probe_input(self) except -1:
        """Advance until one short chunk coalesces, so that no thread starts in vain. Return False if none does."""
        while not self.n_accepted:
            if (task := self.create_task(is_probe=True)) is None:
                return False
            self.verify_task(self.run_task(task))
        return True

    def create_task(self, bint is_probe=False):
        cdef int bits = self.table.block_bits
        cdef Py_ssize_t first = max(self.n_assigned, (self.warm_up >> bits) + 1), lookahead = self.warm_up // 2
        cdef Py_ssize_t n_remaining = ((self.table.length - lookahead) >> bits) - first
        if n_remaining <= 0 or self.table.driver.state.has_no_path:
            return None
        if is_probe:
            self.n_assigned = first + 1
            return ViterbiTask(self.table, first, 1, 1, self.warm_up, lookahead)
        cdef Py_ssize_t length = CHUNK_PER_WARM_UP * self.warm_up
        cdef Py_ssize_t n_blocks = min(
            2 * self.n_accepted, MAX_TASK_LENGTH >> bits, n_remaining // (TASKS_PER_THREAD * self.n_threads)
        )
        if self.n_lanes == 1:  # memory does not grow with the chunk, so one chunk is the entire task
            length = max(length, n_blocks << bits)
        elif self.output.track_costs or self.trellis.matrix.cells == NULL:
            length = min(length, MAX_CHUNK_CELLS // self.trellis.graph.n_states)
        cdef Py_ssize_t chunk_blocks = max(min(length >> bits, n_remaining // self.n_lanes), 1)
        cdef Py_ssize_t n_chunks = min(max(n_blocks // (self.n_lanes * chunk_blocks), 1) * self.n_lanes, n_remaining)
        self.n_assigned = first + n_chunks * chunk_blocks
        return ViterbiTask(self.table, first, n_chunks, chunk_blocks, self.warm_up, lookahead)

    def run_task(self, ViterbiTask task):
        cdef ViterbiWorker worker
        if self.idle_workers:
            worker = self.idle_workers.pop()
        else:
            worker = ViterbiWorker(self.table, self.trellis)
            worker.output = self.output
        try:
            worker.run_task(task)
        except ValueError:  # the remaining chunks are recomputed in order, which raises the error of the first position
            return task
        self.idle_workers.append(worker)
        return task

    cdef int verify_task(self, ViterbiTask task) except -1:
        cdef Py_ssize_t n_blocks = task.n_chunks * task.chunk_blocks, n_recomputed = 0, n_mismatched = 0, chunk, count
        cdef Py_ssize_t bits = self.table.block_bits, length
        with nogil:
            append_blocks(self.table, self.trellis, self.output, self.n_verified, task.first_block)
            for chunk in range(task.n_chunks):
                count = self.verify_chunk(task, chunk)
                n_recomputed, n_mismatched = n_recomputed + count, n_mismatched + (count > 0)
        self.n_verified = task.first_block + n_blocks
        if 4 * n_recomputed > 3 * n_blocks:
            # Earlier gains have paid for the rest of a long task.
            length = min(n_blocks << bits, self.n_lanes * CHUNK_PER_WARM_UP * task.warm_up) + task.warm_up
            self.n_assigned += BACKOFF_FACTOR * length >> bits
            self.n_accepted = 0
        else:
            self.n_accepted += n_blocks
        if 8 * n_mismatched > task.n_chunks:
            self.warm_up = max(self.warm_up, min(2 * task.warm_up, MAX_WARM_UP))
        elif not n_mismatched and task.n_chunks >= 32:
            self.warm_up = max(task.warm_up // 2, MIN_WARM_UP)
        return 0

    cdef Py_ssize_t verify_chunk(self, ViterbiTask task, Py_ssize_t chunk) except -1 nogil:
        """Recompute the chunk's blocks until its column is the true one, and return their number."""
        cdef Py_ssize_t first = task.first_block + chunk * task.chunk_blocks, stop = first + task.chunk_blocks
        cdef Py_ssize_t block = first, stride = self.table.stride, period
        cdef Py_ssize_t periods = (<Py_ssize_t>1 << self.table.block_bits) // LOG_PERIOD
        cdef const double* column = task.entry_columns + chunk * stride
        while block < stop and not (task.is_complete[chunk] and self.matches_checkpoint(column, block - 1)):
            memcpy(self.speculated_column, self.table.checkpoints + block * stride, stride * sizeof(double))
            append_blocks(self.table, self.trellis, self.output, block, block + 1)
            block, column = block + 1, self.speculated_column
        if block == stop:
            return block - first
        if self.output.speculations != NULL and is_cached(self.table, block - 1):
            trace_block(self.table, self.trellis, self.output, block - 1, self.output.speculations[block].predecessor)
        for period in range((block - task.first_block) * periods, (stop - task.first_block) * periods):
            add_compensated(&self.table.driver.state.offset, &self.table.driver.state.offset_error, task.maxima[period])
        return block - first

    cdef bint matches_checkpoint(self, const double* column, Py_ssize_t block) noexcept nogil:
        cdef Py_ssize_t j
        if self.table.driver.state.has_no_path:
            return False
        for j in range(self.trellis.graph.n_states):
            if column[j] != self.table.checkpoints[block * self.table.stride + j]:
                return False
        return True
