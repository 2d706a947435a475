"""Single passes over an alignment, whose rows are bytes of equal length, without copying it.

In NumPy they would dominate the time of `kbest profile build` on a large family.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memset

import numpy as np

# The codes that an encoded row may have besides the indices of the alphabet's symbols.
cpdef enum:
    MISSING = 252  # beyond the ends of a fragment
    INVALID = 253
    AMBIGUOUS = 254
    GAP = 255

cdef enum:  # As in architecture.py.
    MATCH, INSERT, DELETE
    UNKNOWN  # beyond the ends of a fragment


def encode_rows(list texts not None, bytes table not None):
    """Return the rows translated by the 256-byte `table`. A `*` that only gaps follow becomes a gap.

    As in HMMER, a row that spans under half of the columns is a fragment. Its end gaps become MISSING.
    """
    cdef const unsigned char* code_table = get_row_pointer(table, 256)
    cdef Py_ssize_t column, width = len(texts[0])
    cdef const unsigned char* characters
    cdef unsigned char* codes
    cdef list rows = []
    for text in texts:
        characters = get_row_pointer(text, width)
        row = PyBytes_FromStringAndSize(NULL, width)
        codes = row
        for column in range(width):
            codes[column] = code_table[characters[column]]
        column = width - 1
        while column >= 0 and codes[column] == GAP:
            column -= 1
        if column >= 0 and characters[column] == c"*":
            codes[column] = GAP
        mark_fragment(codes, width)
        rows.append(row)
    return rows


cdef void mark_fragment(unsigned char* codes, Py_ssize_t width) noexcept:
    cdef Py_ssize_t start = 0, stop = width
    while start < stop and codes[start] == GAP:
        start += 1
    while start < stop and codes[stop - 1] == GAP:
        stop -= 1
    if 0 < 2 * (stop - start) < width:
        memset(codes, MISSING, start)
        memset(codes + stop, MISSING, width - stop)


def compute_checksum(list texts not None, bytes table not None):
    """Return Easel's checksum of an alignment: Jenkins's one-at-a-time hash of its codes in `table`."""
    cdef const unsigned char* code_table = get_row_pointer(table, 256)
    cdef Py_ssize_t column, width = len(texts[0])
    cdef const unsigned char* characters
    cdef uint32_t checksum = 0
    for text in texts:
        characters = get_row_pointer(text, width)
        for column in range(width):
            checksum += code_table[characters[column]]
            checksum += checksum << 10
            checksum ^= checksum >> 6
    checksum += checksum << 3
    checksum ^= checksum >> 11
    checksum += checksum << 15
    return checksum


def count_code(list rows not None, unsigned char code):
    """Return the number of rows that have `code` in each column."""
    cdef Py_ssize_t column, width = len(rows[0])
    counts = np.zeros(width, np.int32)
    cdef int32_t[::1] view = counts
    cdef int32_t* count = &view[0]
    cdef const unsigned char* codes
    for row in rows:
        codes = get_row_pointer(row, width)
        for column in range(width):
            count[column] += codes[column] == code
    return counts


def count_symbols(
    list rows not None, const Py_ssize_t[::1] columns, const double[::1] weights, Py_ssize_t symbol_count
):
    """Return weighted counts of shape (columns, symbols). Ambiguous residues are not counted."""
    cdef Py_ssize_t index, node, width = validate_width(rows, columns, len(weights))
    counts = np.zeros((len(columns), symbol_count + 1))  # The last column receives all other codes.
    cdef double[:, ::1] count = counts
    cdef const unsigned char* codes
    cdef double weight
    for index in range(len(rows)):
        codes, weight = get_row_pointer(rows[index], width), weights[index]
        for node in range(columns.shape[0]):
            count[node, min(<Py_ssize_t>codes[columns[node]], symbol_count)] += weight
    return np.ascontiguousarray(counts[:, :symbol_count])


def compute_row_means(list rows not None, const Py_ssize_t[::1] columns, symbol_values):
    """Return each row's mean of `symbol_values`, of shape (columns, symbols), over its symbols; 0 if it has none."""
    cdef Py_ssize_t index, node, code, residue_count, width = validate_width(rows, columns, len(rows))
    cdef Py_ssize_t symbol_count = symbol_values.shape[1]
    cdef double[:, ::1] value = np.zeros((len(columns), symbol_count + 1))
    np.asarray(value)[:, :symbol_count] = symbol_values
    means = np.empty(len(rows))
    cdef double[::1] mean = means
    cdef const unsigned char* codes
    cdef double total
    for index in range(len(rows)):
        codes, total, residue_count = get_row_pointer(rows[index], width), 0, 0
        for node in range(columns.shape[0]):
            code = codes[columns[node]]
            total += value[node, min(code, symbol_count)]
            residue_count += code < symbol_count
        mean[index] = total / max(residue_count, 1)
    return means


def count_transitions(list rows not None, const Py_ssize_t[::1] columns, const double[::1] weights):
    """Return weighted (node, source, target) counts of the rows' paths, given the ascending match `columns`."""
    cdef Py_ssize_t index, node, column, width = validate_width(rows, columns, len(weights)), length = len(columns)
    counts = np.zeros((length + 1, 3, 3))
    cdef double[:, :, ::1] count = counts
    cdef int32_t[::1] inserted = np.zeros(length + 1, np.int32)
    cdef const unsigned char* codes
    cdef int source, target
    cdef int32_t insert_count
    cdef double weight
    for index in range(len(rows)):
        codes, weight = get_row_pointer(rows[index], width), weights[index]
        column = 0
        for node in range(length):
            inserted[node] = count_residues(codes, column, columns[node])
            column = columns[node] + 1
        inserted[length] = count_residues(codes, column, width)

        source = UNKNOWN if codes[0] == MISSING else MATCH
        for node in range(length + 1):
            insert_count = inserted[node]
            target = DELETE if node < length and codes[columns[node]] == GAP else MATCH
            # No path joins an insertion and a deletion, so an inserted residue fills a deleted column:
            # one from after the column, or else one from before it.
            if target == DELETE and inserted[node + 1]:
                target = MATCH
                inserted[node + 1] -= 1
            elif target == DELETE and insert_count:
                target = MATCH
                insert_count -= 1
            if codes[columns[node] if node < length else width - 1] == MISSING:
                target = UNKNOWN
            elif source == UNKNOWN:
                pass
            elif insert_count:
                count[node, <int>MATCH, <int>INSERT] += weight
                count[node, <int>INSERT, <int>INSERT] += weight * (insert_count - 1)
                count[node, <int>INSERT, <int>MATCH] += weight
            else:
                count[node, source, target] += weight
            source = target
    return counts


cdef inline int32_t count_residues(const unsigned char* codes, Py_ssize_t start, Py_ssize_t stop) noexcept:
    cdef int32_t count = 0
    cdef Py_ssize_t column
    for column in range(start, stop):
        count += codes[column] != GAP and codes[column] != MISSING
    return count


cdef inline const unsigned char* get_row_pointer(bytes row, Py_ssize_t width) except NULL:
    if len(row) != width:
        raise ValueError(f"expected {width} bytes, not {len(row)}")
    return row


cdef Py_ssize_t validate_width(list rows, const Py_ssize_t[::1] columns, Py_ssize_t weight_count) except -1:
    cdef Py_ssize_t width = len(rows[0])
    if weight_count != len(rows) or not 0 <= np.min(columns) <= np.max(columns) < width:
        raise ValueError(f"expected {len(rows)} weights, and column indices from 0 to {width - 1}")
    return width
