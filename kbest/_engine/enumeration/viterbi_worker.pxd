# Runs the Viterbi recursion over chunks that start from a flat column. chunked_viterbi.pyx verifies the results.

cimport cython
from libc.stdint cimport int32_t, uint8_t

from kbest._engine.enumeration.speculation cimport TracebackOutput
from kbest._engine.kernels.chunks.interface cimport ViterbiLanes
from kbest._engine.kernels.chunks.reader cimport LaneReader
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.trellis.trellis cimport Trellis


@cython.final
cdef class ViterbiTask:                    # consecutive chunks of equal length
    cdef Py_ssize_t first_block, n_chunks, chunk_blocks
    cdef Py_ssize_t warm_up, lookahead     # positions before and after each chunk: multiples of LOG_PERIOD
    cdef double* entry_columns             # (n_chunks, stride) the column before each chunk
    cdef double* maxima                    # the score subtracted by each rescaling, by position
    cdef uint8_t* is_complete              # (n_chunks,) whether the chunk's results were written


@cython.final
cdef class ViterbiWorker:                  # serves one thread
    cdef CheckpointedTable table           # shared; a worker writes only the checkpoints of its task
    cdef Trellis trellis
    cdef TracebackOutput output
    cdef CheckpointedTable scratch_table   # the latest blocks of a chunk that does not run in a lane
    cdef Py_ssize_t estimated_ns

    cdef LaneReader reader                 # None if the trellis cannot use lanes
    cdef ViterbiLanes lanes
    cdef double* pointers                  # of one batch of chunks, like `gaps`
    cdef double* gaps

    # If each symbol has two or three active states, a lane holds only those: a 3x speedup on CpG islands.
    cdef double* pair_rows                 # (rows, rows, row size) by previous and current symbol, or NULL
    cdef int32_t pair_offsets[256]
    cdef uint8_t active_states[256][4]     # the active states of each byte

    cdef int run_task(self, ViterbiTask task) except -1


cdef bint can_use_lanes(Trellis trellis) noexcept nogil
