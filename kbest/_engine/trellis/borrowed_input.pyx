"""Detects changes to an input that a result retains without a copy: the file of a read-only memory map can change."""

from cpython.buffer cimport PyBUF_STRIDED_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.trellis.scores cimport ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    N_HASHES = 8  # independent ones, which hide the latency of the multiplication
    BLOCK_BYTES = 1 << 16


cdef struct Axis:
    Py_ssize_t size, stride


cdef class BorrowedInput:
    cdef object owner
    cdef const char* cells
    cdef Axis outer, inner
    cdef Py_ssize_t itemsize
    cdef uint64_t checksum


cdef inline uint64_t mix_word(uint64_t state, uint64_t word) noexcept nogil:
    """It is a bijection in each argument, so a change of one word always changes the checksum."""
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ state >> 32


cdef uint64_t hash_bytes(uint64_t state, const char* data, Py_ssize_t size) noexcept nogil:
    cdef uint64_t hashes[N_HASHES]
    cdef uint64_t word
    cdef Py_ssize_t i
    if size >= 16 * N_HASHES:
        for i in range(N_HASHES):
            hashes[i] = i + 1
        while size >= 8 * N_HASHES:
            for i in range(N_HASHES):
                memcpy(&word, data + 8 * i, 8)
                hashes[i] = mix_word(hashes[i], word)
            data, size = data + 8 * N_HASHES, size - 8 * N_HASHES
        for i in range(N_HASHES):
            state = mix_word(state, hashes[i])
    while size >= 8:
        memcpy(&word, data, 8)
        state, data, size = mix_word(state, word), data + 8, size - 8
    for i in range(size):
        state = mix_word(state, data[i])
    return state


cdef uint64_t compute_checksum(BorrowedInput self) except? 0:
    cdef Axis outer = self.outer, inner = self.inner
    cdef Py_ssize_t run_bytes = self.itemsize, estimated_ns = 0, i, j, block, offset
    cdef uint64_t state = 1
    if inner.stride == run_bytes:  # merge contiguous axes into one run of bytes
        run_bytes, inner.size = run_bytes * inner.size, 1
        if outer.stride == run_bytes:
            run_bytes, outer.size = run_bytes * outer.size, 1
    with nogil:
        for i in range(outer.size):
            for j in range(inner.size):
                for block in range((run_bytes + BLOCK_BYTES - 1) // BLOCK_BYTES):
                    offset = block * BLOCK_BYTES
                    state = hash_bytes(
                        state, self.cells + i * outer.stride + j * inner.stride + offset,
                        min(run_bytes - offset, BLOCK_BYTES),
                    )
                    poll_interrupt(&estimated_ns, 2 + min(run_bytes, BLOCK_BYTES) // 8)
    return state


cdef int borrow_cells(
    Trellis trellis, owner, const char* cells, Axis rows, Axis columns, Py_ssize_t itemsize
) except -1:
    cdef BorrowedInput borrowed = BorrowedInput()
    cdef bint is_column_major = columns.size == 1 or rows.stride == itemsize
    borrowed.owner, borrowed.cells, borrowed.itemsize = owner, cells, itemsize
    borrowed.outer, borrowed.inner = columns if is_column_major else rows, rows if is_column_major else columns
    borrowed.checksum, trellis.owner = compute_checksum(borrowed), borrowed
    return 0


cdef int borrow_matrix(Trellis trellis, object owner, const ScoreMatrix* matrix, Py_ssize_t itemsize) except -1:
    return borrow_cells(
        trellis, owner, matrix.cells, Axis(trellis.length, matrix.row_bytes),
        Axis(matrix.n_columns, matrix.column_bytes), itemsize,
    )


def borrow_rows(Trellis trellis, rows):
    """Record the checksum of the 1-D or 2-D array from which a new `trellis` computes its scores, and return it."""
    cdef Py_buffer view
    table = rows[:, None] if rows.ndim == 1 else rows
    PyObject_GetBuffer(table, &view, PyBUF_STRIDED_RO)
    try:
        borrow_cells(
            trellis, table, <char*>view.buf, Axis(view.shape[0], view.strides[0]), Axis(view.shape[1], view.strides[1]),
            view.itemsize,
        )
    finally:
        PyBuffer_Release(&view)
    return trellis


def check_borrowed_input(Trellis trellis):
    """Raise ValueError if `trellis`, or the one that it was cloned from, has a borrowed input that changed."""
    owner = trellis.owner
    while isinstance(owner, (Trellis, tuple)):
        owner = owner[0] if isinstance(owner, tuple) else (<Trellis>owner).owner
    if isinstance(owner, BorrowedInput) and compute_checksum(owner) != (<BorrowedInput>owner).checksum:
        raise ValueError(
            "the input changed after decoding, because its memory-mapped file was rewritten: decode it again"
        )
