from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.scores cimport ColumnMap
from kbest._engine.trellis.trellis cimport Trellis


# Return whether `x` is an ndarray that supports the buffer protocol. If so, the caller must release `view`.
cdef bint try_get_buffer(x, Py_buffer* view) noexcept


cdef class Reader:
    cdef readonly Graph graph
    cdef readonly ColumnMap source
    cdef object convert                    # the fallback: converts an input to a supported format, or raises

    # The fast path. These return None or False if the input has an unsupported format or is invalid.
    cdef Trellis try_read(self, x, bint copy_input)
    cdef Trellis from_view(self, owner, const Py_buffer* view, bint copy_input)
    cdef bint add_item(self, InputChunk inputs, x, bint copy_input) except -1
    cdef bint add_view(self, InputChunk inputs, owner, const Py_buffer* view, bint copy_input) except -1

    cdef Trellis create_trellis(self, Py_ssize_t length)
