"""The loops of a search that visit every sequence. In Python they would dominate it, and hold the GIL.

A row is a sequence as the caller gave it, bytes or an ASCII str. It is read in place.
"""

cimport cython
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.math cimport log1p, logf, roundf
from libc.stdint cimport uint8_t
from libc.string cimport memset

from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity

import numpy as np


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)

cdef extern from * nogil:
    """
    #if defined(__x86_64__) || defined(_M_X64)
    #include <emmintrin.h>
    typedef __m128i ByteVector;
    #define load_bytes(p) _mm_loadu_si128((const __m128i *)(p))
    #define store_bytes(p, v) _mm_storeu_si128((__m128i *)(p), v)
    #define splat_byte(x) _mm_set1_epi8((char)(x))
    #define add_saturating_signed _mm_adds_epi8
    #define max_unsigned _mm_max_epu8
    #else
    #include <arm_neon.h>
    typedef uint8x16_t ByteVector;
    #define load_bytes vld1q_u8
    #define store_bytes vst1q_u8
    #define splat_byte vdupq_n_u8
    #define add_saturating_signed(a, b) vreinterpretq_u8_s8(vqaddq_s8(vreinterpretq_s8_u8(a), vreinterpretq_s8_u8(b)))
    #define max_unsigned vmaxq_u8
    #endif
    """
    ctypedef struct ByteVector:
        pass

    ByteVector load_bytes(const uint8_t* source)
    void store_bytes(uint8_t* target, ByteVector v)
    ByteVector splat_byte(uint8_t x)
    ByteVector add_saturating_signed(ByteVector a, ByteVector b)
    ByteVector max_unsigned(ByteVector a, ByteVector b)

cpdef enum:  # the flags of a character
    TYPICAL = 1
    IRREGULAR = 2

cpdef enum:  # the results of the MSV filter
    REJECTED
    PASSED
    OVERFLOWED

cdef enum:
    VECTOR_BYTES = 16
    BAND_VECTORS = 6  # With their maxima, they fit 16 registers.
    BAND_WIDTH = BAND_VECTORS * VECTOR_BYTES
    ZERO_SCORE = 128  # A diagonal's score is offset by the lowest signed byte, so saturation keeps it nonnegative.


cdef struct Row:
    const uint8_t* text
    Py_ssize_t length


cdef inline bint is_row(item) noexcept:
    return type(item) is bytes or (type(item) is str and PyUnicode_IS_ASCII(item))


cdef inline Row get_row(item) except *:
    cdef Row row
    if type(item) is str:
        row.text = <const uint8_t*>PyUnicode_AsUTF8AndSize(item, &row.length)
    else:
        row.text, row.length = <bytes?>item, len(<bytes>item)
    return row


@cython.final
@cython.internal
cdef class RowArray:
    """Pointers to the text of rows, for use without the GIL. The caller keeps the rows alive."""

    cdef Row* rows
    cdef Py_ssize_t count

    def __cinit__(self, list rows not None):
        reserve_capacity(&self.rows, len(rows) + 1, sizeof(Row))
        for item in rows:
            self.rows[self.count] = get_row(item)
            self.count += 1

    def __dealloc__(self):
        release_array(self.rows)


def read_rows(items, Py_ssize_t index, Py_ssize_t max_length, convert_item):
    """Consume the iterator `items` until the rows total `max_length`. Return the items and their rows, as two lists.

    An item that is neither a row nor (name, row) is replaced by the pair `convert_item(index, item)`.
    """
    cdef list block = [], rows = []
    for item in items:
        row = (<tuple>item)[1] if isinstance(item, tuple) and len(item) == 2 else item
        if not is_row(row):
            item = convert_item(index + len(rows), item)
            row = item[1]
        block.append(item)
        rows.append(row)
        max_length -= get_row(row).length + 1
        if max_length <= 0:
            break
    return block, rows


def find_irregular_rows(list rows, bytes flag_table not None, Py_ssize_t max_length):
    """Return the indices of the rows that exceed `max_length`, have an IRREGULAR character, or have no TYPICAL one."""
    cdef RowArray array = RowArray(rows)
    cdef const uint8_t* table = flag_table
    cdef bytearray results = bytearray(array.count)
    cdef uint8_t* flags = results
    cdef Py_ssize_t index
    with nogil:
        for index in range(array.count):
            flags[index] = combine_flags(array.rows[index], table) if array.rows[index].length <= max_length else 0
    return [index for index in range(array.count) if flags[index] != TYPICAL]


cdef uint8_t combine_flags(Row row, const uint8_t* table) noexcept nogil:
    """Return the OR of the flags of the characters."""
    cdef uint8_t lowest = 255, highest = 0, possible = 0, combined = 0
    cdef Py_ssize_t position, character
    for position in range(row.length):  # Unlike table look-ups, this is vectorized.
        lowest, highest = min(lowest, row.text[position]), max(highest, row.text[position])
    for character in range(lowest, highest + 1):
        possible |= table[character]
    for position in range(row.length):
        combined |= table[row.text[position]]
        if combined == possible:
            break
    return combined


@cython.final
cdef class MsvFilter:
    """HMMER's MSV filter (Eddy 2011), with its 8-bit arithmetic. pyhmmer's needs an object and a call per sequence.

    `profile` is a `pyhmmer.plan7.OptimizedProfile`, and `code_table` has Easel's code of each byte.
    """

    cdef object costs, scores
    cdef const uint8_t* cost_rows[256]  # by character: `bias` minus the score of each column
    cdef const uint8_t* score_rows[256]  # by character: the scores modulo 256, then a separator, repeated cyclically
    cdef Py_ssize_t column_count, step
    cdef int base, bias, entry_cost, exit_cost
    cdef float scale

    def __init__(self, profile, bytes code_table not None, bint is_reversed):
        self.column_count, self.step = profile.M, -1 if is_reversed else 1
        self.base, self.bias, self.scale = profile.base_b, profile.bias_b, profile.scale_b
        self.entry_cost, self.exit_cost = profile.tbm, profile.tec
        striped = np.asarray(profile.rbv)
        self.costs = striped.reshape(len(striped), -1, VECTOR_BYTES).swapaxes(1, 2).reshape(len(striped), -1).copy()
        scores = np.full((len(striped), self.column_count + 1), -ZERO_SCORE)
        scores[:, :self.column_count] = self.bias - self.costs[:, :self.column_count].astype(int)
        cycle = np.arange(self.column_count + 1 + BAND_WIDTH)
        self.scores = scores.clip(-ZERO_SCORE).astype(np.uint8).take(cycle, axis=1, mode="wrap")
        cdef const uint8_t* costs = <uint8_t*>get_data_pointer(self.costs)
        cdef const uint8_t* cyclic_scores = <uint8_t*>get_data_pointer(self.scores)
        cdef Py_ssize_t character, code, cost_stride = self.costs.shape[1], score_stride = len(cycle)
        for character, code in enumerate(code_table):
            self.cost_rows[character] = costs + code * cost_stride
            self.score_rows[character] = cyclic_scores + code * score_stride

    def classify_rows(self, list rows, double min_score, Py_ssize_t max_length):
        """Return (index, PASSED or OVERFLOWED) for each row that scores `min_score` nats above the null model.

        A row longer than `max_length` counts as OVERFLOWED.
        """
        cdef RowArray array = RowArray(rows)
        cdef bytearray results = bytearray(array.count), storage = bytearray(2 * (self.column_count + 1))
        cdef uint8_t* statuses = results
        cdef uint8_t* columns = storage
        cdef Py_ssize_t index
        cdef Row row
        with nogil:
            for index in range(array.count):
                row = array.rows[index]
                if row.length > max_length:
                    statuses[index] = OVERFLOWED
                elif row.length:
                    row.text += row.length - 1 if self.step < 0 else 0
                    statuses[index] = self.classify_row(row, min_score, columns)
        return [(index, statuses[index]) for index in range(array.count) if statuses[index] != REJECTED]

    cdef uint8_t classify_row(self, Row row, double min_score, uint8_t* columns) noexcept nogil:
        cdef double length = row.length
        cdef int flank_cost = <int>-roundf(self.scale * logf(<float>3 / <float>(row.length + 3)))
        cdef double null_score = -length * log1p(1 / length) - log1p(length)
        cdef double threshold = (min_score + null_score + 3) * self.scale + flank_cost + self.base
        # Up to `base`, the best path has one diagonal. Most rows have none that reaches the threshold.
        cdef int empty_score = self.base - flank_cost - self.entry_cost - self.exit_cost
        cdef double min_gain = min(min(threshold, self.base) - empty_score, 255 - ZERO_SCORE - self.bias)
        if empty_score > 0 and self.compute_best_diagonal(row) < min_gain:
            return REJECTED
        cdef int score = self.compute_msv_score(row, flank_cost, columns)
        return OVERFLOWED if score == 255 else PASSED if score >= threshold else REJECTED

    cdef int compute_best_diagonal(self, Row row) noexcept nogil:
        """Return the best score of an ungapped segment. One within `bias` of the 8-bit limit is a lower bound."""
        cdef ByteVector current[BAND_VECTORS]
        cdef ByteVector best[BAND_VECTORS]
        cdef uint8_t maxima[BAND_WIDTH]
        cdef const uint8_t* scores
        cdef const uint8_t* text
        cdef Py_ssize_t band, column, i, _, period = self.column_count + 1
        for i in range(BAND_VECTORS):
            best[i] = splat_byte(ZERO_SCORE)
        # Diagonals wrap around the profile, so each band of them spans the row and stays in registers.
        for band in range((period + BAND_WIDTH - 1) // BAND_WIDTH):
            for i in range(BAND_VECTORS):
                current[i] = splat_byte(ZERO_SCORE)
            column, text = band * BAND_WIDTH, row.text
            for _ in range(row.length):
                scores = self.score_rows[text[0]] + column
                for i in range(BAND_VECTORS):
                    current[i] = add_saturating_signed(current[i], load_bytes(scores + i * VECTOR_BYTES))
                    best[i] = max_unsigned(best[i], current[i])
                column, text = column + 1 if column + 1 < period else 0, text + self.step
        for i in range(BAND_VECTORS):
            store_bytes(maxima + i * VECTOR_BYTES, best[i])
        cdef uint8_t maximum = 0
        for i in range(BAND_WIDTH):
            maximum = max(maximum, maxima[i])
        return maximum - ZERO_SCORE

    cdef int compute_msv_score(self, Row row, int flank_cost, uint8_t* columns) noexcept nogil:
        """Return the score of HMMER's J state, or 255 if a cell overflows."""
        cdef Py_ssize_t position, column, column_count = self.column_count
        cdef uint8_t* previous = columns
        cdef uint8_t* current = columns + column_count + 1
        cdef const uint8_t* costs
        cdef uint8_t entry, cell, maximum, bias = self.bias
        cdef int score = 0
        memset(previous, 0, column_count + 1)
        for position in range(row.length):
            entry, maximum = max(max(self.base, score) - flank_cost - self.entry_cost, 0), 0
            costs = self.cost_rows[row.text[position * self.step]]
            for column in range(column_count):
                cell = min(max(previous[column], entry), <uint8_t>(255 - bias)) + bias
                cell = max(cell, costs[column]) - costs[column]
                current[column + 1], maximum = cell, max(maximum, cell)
            if maximum + bias >= 255:
                return 255
            score = max(score, maximum - self.exit_cost)
            previous, current = current, previous
        return score
