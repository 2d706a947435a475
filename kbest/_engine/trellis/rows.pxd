# Converts an interval of a trellis's matrix to the rows that kernels read: float64, with one score per state, and the
# semiring's zero for forbidden states, silent states and padding. A matrix in that format is read in place.

from libc.math cimport INFINITY

from kbest._engine.trellis.scores cimport RowIndex, ScoreMatrix, get_matrix_score, get_row_index, select_row_offset
from kbest._engine.trellis.trellis cimport Trellis, is_allowed


cdef enum:
    MAX_NARROW_WIDTH = 32                  # rows up to this width may be processed LANES rows at a time,
    PADDING_CELLS = 8 * 40                 # so this many cells are allocated after the last row


cdef struct RowView:                       # row t begins at table[get_row_index(index, t - first) * step]
    const double* table
    RowIndex index
    Py_ssize_t first, stop, step           # valid for first <= t < stop


cdef enum RowFormat:
    PADDED                                 # log scores, padded with -inf
    UNPADDED                               # log scores, followed by arbitrary scores
    LINEAR                                 # the probabilities of a SymbolTable


cdef class RowBuffer:                      # serves one reader of one trellis at a time
    cdef RowView rows
    cdef Py_ssize_t width                  # scores per row: by state, or by shared column before `expand_rows`
    cdef bint by_column
    cdef double* cells                     # the rows, unless they are read in place
    cdef double* scratch
    cdef double* shifts                    # the maximum subtracted from each row, from `rows.first`
    cdef ScoreMatrix block                 # the current block of a ComputedScores
    cdef Py_ssize_t block_start
    cdef object block_owner

    # Call this before reading another trellis, or the same trellis in another format.
    cdef void invalidate(self) noexcept nogil
    # Read `count` positions from t, backward if `count` is negative. The count is adjusted to fit the cache.
    cdef int read_rows(self, Trellis trellis, Py_ssize_t t, Py_ssize_t count, RowFormat row_format) except -1 nogil
    # Expand the rows to one score per state. A caller may modify the unexpanded rows in `cells` before this call.
    cdef int expand_rows(self, Trellis trellis, double impossible) except -1 nogil
    # Read and expand all rows of a short input. They must not be read past their last score.
    cdef int read_all_rows(self, Trellis trellis, bint linear) except -1 nogil


cdef inline const double* get_row(const RowView* rows, Py_ssize_t t) noexcept nogil:
    return rows.table + get_row_index(&rows.index, t - rows.first) * rows.step


# Return the log scores at t. `lookahead` is the number of positions to be read next: negative if backward.
cdef const double* get_emission_row(
    RowBuffer buffer, Trellis trellis, Py_ssize_t t, Py_ssize_t lookahead
) except NULL nogil


# A banded trellis has too many states for full rows, and is read cell by cell.

cdef inline double compute_row_offset(Trellis trellis, Py_ssize_t t) noexcept nogil:
    cdef double row_max = -INFINITY
    cdef Py_ssize_t index
    for index in range(trellis.column_map.n_used if trellis.matrix.has_offsets else 0):
        row_max = max(row_max, get_matrix_score(&trellis.matrix, trellis.column_map, t, index))
    return select_row_offset(row_max)


cdef inline double get_emission_score(Trellis trellis, Py_ssize_t t, Py_ssize_t state, double offset) noexcept nogil:
    """Return the log score of an emitting state. `offset` is the result of `compute_row_offset`."""
    if not is_allowed(trellis, t, state):
        return -INFINITY
    cdef Py_ssize_t index = state if trellis.column_map.column_index == NULL else trellis.column_map.column_index[state]
    return get_matrix_score(&trellis.matrix, trellis.column_map, t, index) - offset


cdef struct PositionScores:                # the log scores of one position, in a banded or a full trellis
    const double* row                      # NULL if banded
    Py_ssize_t t
    double offset


cdef inline int read_position_scores(
    PositionScores* scores, RowBuffer buffer, Trellis trellis, Py_ssize_t t, Py_ssize_t lookahead
) except -1 nogil:
    if trellis.windows == NULL:
        scores[0] = PositionScores(get_emission_row(buffer, trellis, t, lookahead), t, 0)
    else:
        scores[0] = PositionScores(NULL, t, compute_row_offset(trellis, t))
    return 0


cdef inline double get_state_score(const PositionScores* scores, Trellis trellis, Py_ssize_t state) noexcept nogil:
    """Return the log score of `state`, which must be in the position's Window."""
    return scores.row[state] if scores.row != NULL else get_emission_score(trellis, scores.t, state, scores.offset)
