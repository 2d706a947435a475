# The storage of emission scores.
#
# Scores are stored in a matrix. The position selects a row, and the state selects a column:
#
#   input               matrix                           row             column
#   symbols             the model's SymbolTable          the symbol      the state
#   an array            the caller's array               the position    the state, or its mapped column
#   computed densities  one block at a time, by Python   the position    the state, or its mapped column
#
# A row whose maximum has a large magnitude (padding of -1e30, an extreme outlier) would absorb the scores of the other
# rows in floating-point addition. That maximum is the row's *offset*: kernels read the row with it subtracted, and
# callers add the trellis's total score offset to the result.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef enum:
    MIN_LINEAR_LOG = -700                  # below this log score, a probability is close to denormal
    OFFSET_THRESHOLD_BITS = 20             # a row maximum below 2 ** this causes a rounding error under 1e-9
    OFFSET_THRESHOLD = 1 << OFFSET_THRESHOLD_BITS


cdef struct RowIndex:                      # maps a position to a row
    const uint8_t* narrow                  # (n,) keys into `byte_to_row`, for example the caller's text
    const int32_t* byte_to_row             # (256,)
    const int32_t* wide                    # (n,) row indices. If both arrays are NULL, the row is the position


cdef struct ScoreMatrix:
    const char* cells                      # log scores; NULL if they are computed on demand
    const double* linear                   # the same as probabilities in a SymbolTable; else NULL
    RowIndex rows
    Py_ssize_t row_bytes, column_bytes, n_columns
    bint is_float32
    bint has_offsets                       # some row has a nonzero offset


cdef class ColumnMap:                         # maps each state to a column of the matrix
    cdef readonly Py_ssize_t n_used        # the number of distinct columns in use
    cdef readonly Py_ssize_t n_columns     # the matrix's required width: exact, or a minimum if `shared`
    cdef readonly bint shared              # the model specifies the columns
    cdef const int32_t* used_columns       # (n_used,) ascending; NULL, like `column_index`, for the identity
    cdef const int32_t* column_index       # (stride,) each state's index in `used_columns`; n_used if not emitting
    cdef tuple buffers


cdef struct ActiveStates:                  # for each symbol, the states that can emit it and the silent states
    int64_t* indptr                        # (rows + 1,) the offset of each list; NULL if all states are active
    int32_t* states
    int max_active                         # 2 or 3 if no unambiguous symbol has more active states; else 0
    int32_t* padded_states                 # (rows, 4) `max_active` ascending states with all active ones, or -1


cdef class SymbolTable(ColumnMap):
    cdef readonly Py_ssize_t n_rows        # one row per code, and a last row for a missing symbol
    cdef ScoreMatrix matrix                # (n_rows, stride), -inf for silent states and padding; `rows` is unset
    cdef double* logs
    cdef double* linear
    cdef bint underflows                   # some probability is too small for `linear`
    cdef bint decays_slowly                # each symbol is probable in some state, so rescaling can be infrequent
    cdef ActiveStates active
    cdef int32_t char_to_row[256]          # -1 for a byte that is not a symbol


cdef class ComputedScores(ColumnMap):         # the scores of one input, computed on demand
    cdef readonly Py_ssize_t block_length  # a power of two. Blocks are fixed, so rows are reproducible
    cdef Py_ssize_t length
    cdef object compute, block_offsets

    # Point `matrix` at the block that contains t, indexed by position. The caller must retain the returned array.
    cdef object compute_block(self, Py_ssize_t t, ScoreMatrix* matrix)
    cdef double sum_offsets(self) except? -1


cdef const int32_t* get_identity_map() noexcept  # a `byte_to_row` for bytes that are row indices

# Return False if a score in use is NaN or >= MAX_SCORE. Set `has_offsets`, and add the row offsets to `offset`.
cdef bint validate_scores(ScoreMatrix* matrix, ColumnMap source, Py_ssize_t length, double* offset) except -1


cdef inline Py_ssize_t get_row_index(const RowIndex* index, Py_ssize_t t) noexcept nogil:
    if index.narrow != NULL:
        return index.byte_to_row[index.narrow[t]]
    return index.wide[t] if index.wide != NULL else t


cdef inline double get_matrix_score(
    const ScoreMatrix* matrix, ColumnMap source, Py_ssize_t t, Py_ssize_t index
) noexcept nogil:
    """Return the stored score at position t, in the used column `index`."""
    cdef const char* cell = matrix.cells + get_row_index(&matrix.rows, t) * matrix.row_bytes
    cell += (index if source.used_columns == NULL else source.used_columns[index]) * matrix.column_bytes
    return (<const float*>cell)[0] if matrix.is_float32 else (<const double*>cell)[0]


cdef inline double select_row_offset(double row_max) noexcept nogil:
    """Return the offset to subtract from a row whose maximum is `row_max`."""
    return row_max if OFFSET_THRESHOLD <= fabs(row_max) < INFINITY else 0
