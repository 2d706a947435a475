from kbest._engine.enumeration.speculation cimport TracebackOutput
from kbest._engine.kernels.table cimport CheckpointedTable
from kbest._engine.trellis.trellis cimport Trellis


# Fill `table` after its `prepare_pass`, and speculate on every block but the first and the last.
cdef int run_viterbi_pass(CheckpointedTable table, Trellis trellis, TracebackOutput output) except -1 nogil
