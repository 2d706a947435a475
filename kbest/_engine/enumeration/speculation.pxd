# Traces the blocks of a checkpointed Viterbi table while they are cached, before the best path's end is known.
#
# The traceback of the best path verifies each speculation. It recomputes a block only if the speculation was wrong or
# the block has a sidetrack below the cost bound, so a long input costs one pass instead of two.

from kbest._engine.kernels.interface cimport SpeculativeTraceback
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.trellis.trellis cimport Trellis


cdef struct TracebackOutput:
    void* states                           # (n,) the start of a PathSet's pool
    int width                              # bytes per state
    bint track_costs                       # `min_cost` is needed, since k > 1
    SpeculativeTraceback* speculations     # (n_blocks,), or NULL for no speculation


cdef inline bint can_trace(Trellis trellis) noexcept nogil:
    return not trellis.graph.n_silent and trellis.windows == NULL


# Follow the tree through positions `top` down to `bottom`, whose predecessors lie in one block.
cdef int trace_interval(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t top, Py_ssize_t bottom,
    SpeculativeTraceback* result,
) except -1 nogil
# Trace `block` from `state` at its last position. This and the next do nothing for block 0, or without `speculations`.
cdef int trace_block(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t block, Py_ssize_t state
) except -1 nogil
# Trace `block` from the best cell at its last position, or with `has_successor`, a short distance into the next block.
cdef int speculate_block(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t block, bint has_successor
) except -1 nogil
