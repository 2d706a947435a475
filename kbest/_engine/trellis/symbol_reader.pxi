# The reader of text and integer codes.

from cpython.buffer cimport PyBuffer_Release
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.large_scores cimport MIN_NOGIL_CELLS
from kbest._engine.trellis.scores cimport RowIndex, SymbolTable
from kbest._engine.trellis.trellis cimport Trellis

from kbest._support.threads import get_thread_budget, ordered_map

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL

cdef enum:
    CODE_BLOCK_SIZE = 4096
    TEXT_BLOCK_SIZE = 1 << 21
    MAX_CONCATENATED_LENGTH = 4096


cdef class SymbolReader(Reader):
    """Reads the symbols of an HMM. ASCII text is used in place; integer codes are copied to the smallest type."""

    cdef SymbolTable table

    def __init__(self, Graph graph, SymbolTable table, convert):
        """`convert` may return the table's last row, for a missing symbol. The caller's codes may not use it."""
        self.graph, self.source, self.table, self.convert = graph, table, table, convert

    def read(self, x, bint copy_input):
        cdef Trellis trellis = self.try_read(x, copy_input)
        cdef Py_buffer view
        if trellis is not None:
            return trellis
        if try_get_buffer(self.convert(x), &view):
            try:
                trellis = self.from_codes(&view, self.table.n_rows)
            finally:
                PyBuffer_Release(&view)
        return require_trellis(trellis)

    cdef Trellis try_read(self, x, bint copy_input):
        cdef Py_ssize_t length
        cdef const char* text
        if type(x) is bytes:
            return self.from_text(x, x, len(x))
        if type(x) is str and x.isascii():
            text = PyUnicode_AsUTF8AndSize(x, &length)
            return self.from_text(x, text, length)
        return Reader.try_read(self, x, copy_input)

    cdef Trellis from_text(self, owner, const char* text, Py_ssize_t length):
        cdef Trellis trellis = self.create_trellis(length)
        if trellis is None or not is_valid_text(<const uint8_t*>text, length, self.table.char_to_row):
            return None
        trellis.matrix, trellis.owner = self.table.matrix, owner
        trellis.matrix.rows = RowIndex(<const uint8_t*>text, &self.table.char_to_row[0], NULL)
        return trellis

    cdef Trellis from_view(self, owner, const Py_buffer* view, bint copy_input):
        return self.from_codes(view, self.table.n_rows - 1)

    cdef Trellis from_codes(self, const Py_buffer* view, Py_ssize_t n_rows):
        cdef Trellis trellis = self.create_trellis(view.shape[0]) if is_code_array(view) else None
        return trellis if trellis is not None and self.append_codes(view, n_rows, trellis, 0) else None

    cdef bint add_view(self, InputChunk inputs, owner, const Py_buffer* view, bint copy_input) except -1:
        if copy_input or not is_code_array(view) or not 0 < view.shape[0] <= MAX_CONCATENATED_LENGTH:
            return Reader.add_view(self, inputs, owner, view, copy_input)
        if inputs.shared is None:
            inputs.shared = self.create_trellis(1)
            inputs.shared.length = 0
        if not self.append_codes(view, self.table.n_rows - 1, inputs.shared, inputs.shared.length):
            return False
        inputs.add_shared(view.shape[0], NULL)
        return True

    cdef bint append_codes(self, const Py_buffer* view, Py_ssize_t n_rows, Trellis trellis, Py_ssize_t start) except -1:
        """Copy codes into `trellis` from position `start`. Return False unless all are in [0, n_rows)."""
        cdef Py_ssize_t size = 1 if n_rows <= 256 else sizeof(int32_t)
        reserve_capacity(&trellis.input_copy, start + view.shape[0], size)
        trellis.matrix = self.table.matrix
        if size == 1:
            trellis.matrix.rows.narrow = <uint8_t*>trellis.input_copy
        else:
            trellis.matrix.rows.wide = <int32_t*>trellis.input_copy
        cdef char* out = <char*>trellis.input_copy + start * size
        if view.itemsize == 1:
            return copy_codes(<const uint8_t*>view.buf, view.strides[0], view.shape[0], n_rows, out)
        if view.itemsize == 4:
            return copy_codes(<const int32_t*>view.buf, view.strides[0], view.shape[0], n_rows, out)
        return copy_codes(<const int64_t*>view.buf, view.strides[0], view.shape[0], n_rows, out)


cdef inline bint is_code_array(const Py_buffer* view) noexcept:
    return view.ndim == 1 and not view.format[1] and view.format[0] in b"Bilq"


cdef bint is_valid_text(const uint8_t* text, Py_ssize_t length, const int32_t* char_to_row) except -1:
    if length < MIN_NOGIL_CELLS:
        return are_symbols(text, length, char_to_row)
    if length > TEXT_BLOCK_SIZE:
        return is_valid_long_text(text, length, char_to_row)
    with nogil:
        return are_symbols(text, length, char_to_row)


cdef bint is_valid_long_text(const uint8_t* text, Py_ssize_t length, const int32_t* char_to_row) except -1:
    """Validate on threads, since one thread would take a tenth of the time of decoding a chromosome."""

    def is_valid_block(Py_ssize_t start):
        cdef bint is_valid
        with nogil:
            is_valid = are_symbols(text + start, min(length - start, TEXT_BLOCK_SIZE), char_to_row)
        return is_valid

    # The list waits for every thread, which reads `text` without owning it.
    return all(list(ordered_map(is_valid_block, range(0, length, TEXT_BLOCK_SIZE), get_thread_budget())))


cdef inline bint are_symbols(const uint8_t* text, Py_ssize_t length, const int32_t* char_to_row) noexcept nogil:
    cdef Py_ssize_t t
    cdef int32_t rows = 0
    cdef int i
    for t in range(0, length - 7, 8):
        for i in range(8):
            rows |= char_to_row[text[t + i]]
        if rows < 0:  # it also keeps the compiler from vectorizing the look-ups, which is twice as slow
            return False
    for t in range(length // 8 * 8, length):
        rows |= char_to_row[text[t]]
    return rows >= 0


ctypedef fused Code:
    uint8_t
    int32_t
    int64_t


cdef bint copy_codes(const Code* codes, Py_ssize_t step, Py_ssize_t n, int64_t n_rows, char* out) except -1:
    cdef uint8_t* narrow = <uint8_t*>out
    cdef int32_t* wide = <int32_t*>out
    cdef Py_ssize_t block, t, estimated_ns = 0
    cdef int64_t code
    cdef uint64_t signs = 0
    step //= <Py_ssize_t>sizeof(Code)
    for block in range((n + CODE_BLOCK_SIZE - 1) // CODE_BLOCK_SIZE):
        for t in range(block * CODE_BLOCK_SIZE, min((block + 1) * CODE_BLOCK_SIZE, n)):
            code = codes[t * step]
            signs |= <uint64_t>code | (<uint64_t>n_rows - 1 - <uint64_t>code)
            if n_rows <= 256:
                narrow[t] = <uint8_t>code
            else:
                wide[t] = <int32_t>code
        poll_interrupt(&estimated_ns, CODE_BLOCK_SIZE)
    return not signs >> 63
