# The kernels for chunks of one long input, one chunk per SIMD lane. One subclass per instruction set implements them.
#
# Lanes never interact and no multiply-add is fused, so a chunk's results are bitwise identical on every CPU. A column
# is (m, lanes), and with up to MAX_CHUNK_STATES it stays in registers during a call.

from libc.stdint cimport int32_t, uint8_t

from kbest._engine.kernels.plan cimport MAX_LANES


cdef enum:
    MAX_CHUNK_STATES = 8                   # with more, the single-input kernels fill the lanes as well
    MAX_SUM_STATES = 16                    # the sums gain from lanes up to this many
    SEGMENT_LENGTH = 64                    # the maximum number of positions per call of a sum-product kernel
    TARGETS_PER_WORD = 4                   # a back pointer is one byte of a double


cdef struct LaneRows:                      # the emission scores of consecutive positions in each lane
    const double* rows[MAX_LANES]          # the first row
    Py_ssize_t steps[MAX_LANES]            # the row stride
    const uint8_t* symbols[MAX_LANES]      # used instead of those, unless `symbol_rows` is NULL
    const double** symbol_rows             # (256,) the row of each byte


cdef struct ViterbiLanes:
    Py_ssize_t n_states
    double weights[MAX_CHUNK_STATES * MAX_CHUNK_STATES]  # (m, m) [target, source]
    # If not NULL, m is 2 or 3, and the weights depend on the symbols. The (256,) offset of the previous symbol is
    # added to the row of the current one, which then holds (m, m) weights and m emission scores.
    const int32_t* pair_offsets
    double column[MAX_CHUNK_STATES * MAX_LANES]
    double maxima[MAX_LANES]               # subtracted from `column` by the last call


cdef struct TracebackLanes:
    uint8_t states[MAX_LANES]              # of the last position before a call, and of the preceding position after it
    uint8_t* outputs[MAX_LANES]
    double min_costs[MAX_LANES]            # the running minimum of the sidetrack costs


cdef struct SumLanes:
    Py_ssize_t n_states
    const double* weights                  # (m, m) [target, source] in the direction of the pass
    bint is_linear                         # the rows are probabilities, not log scores
    double column[MAX_SUM_STATES * MAX_LANES]  # of the next position, before its emissions
    # The true values are those stored, times 2 ** `exponents`, times exp(`shifts` + `shift_errors`).
    double exponents[MAX_LANES]
    double shifts[MAX_LANES]
    double shift_errors[MAX_LANES]
    double min_cell                        # the minimum of `column` over all steps and lanes
    bint underflowed


cdef inline Py_ssize_t count_pointer_words(Py_ssize_t n_states) noexcept nogil:
    return (n_states + TARGETS_PER_WORD - 1) // TARGETS_PER_WORD


cdef class ChunkKernels:
    # Advance by LOG_PERIOD positions and rescale, with the same rounding and tie rule as the single-input kernels.
    # `pointers` is (positions, words, lanes). `gaps`, (positions, m, lanes) or NULL, receives each cell's cheapest
    # sidetrack cost.
    cdef void advance_viterbi(
        self, ViterbiLanes* lanes, const LaneRows* rows, double* pointers, double* gaps
    ) noexcept nogil
    # Follow the back pointers of one call of `advance_viterbi`.
    cdef void trace_back(
        self, Py_ssize_t n_states, TracebackLanes* lanes, const double* pointers, const double* gaps
    ) noexcept nogil
    # Advance by `count` positions, in descending order if `backward`. `emissions` and `columns`, (count, m, lanes),
    # receive each step's rescaled emission probabilities and its column after them. `emissions` needs 3 more positions
    # as scratch.
    cdef void advance_sums(
        self, SumLanes* lanes, const LaneRows* rows, Py_ssize_t count, bint backward, double* emissions, double* columns
    ) noexcept nogil
    # Run the backward pass over the results of a forward `advance_sums`, and write (count, m) posteriors to each of
    # `outputs`. `emissions` is multiplied by beta. The dot product of alpha and `lanes.column` must be 1.
    cdef void compute_posteriors(
        self, SumLanes* lanes, Py_ssize_t count, double* emissions, const double* columns, double** outputs
    ) noexcept nogil
    # Add the outer products of `count` pairs of columns to `products`, (m, m, lanes).
    cdef void add_outer_products(
        self, Py_ssize_t n_states, Py_ssize_t count, const double* left, const double* right, double* products
    ) noexcept nogil
    # Replace each value, which is at most 0, by its exponential.
    cdef void exponentiate(self, double* values, Py_ssize_t count) noexcept nogil
