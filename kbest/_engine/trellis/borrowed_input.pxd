from kbest._engine.trellis.scores cimport ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis


# Make `trellis` own `owner`, whose memory `matrix` describes, and record its checksum for `check_borrowed_input`.
cdef int borrow_matrix(Trellis trellis, object owner, const ScoreMatrix* matrix, Py_ssize_t itemsize) except -1
