# The SIMD kernel of the Viterbi pass over segments. One subclass per instruction set implements it, from block.pxi.
#
# The *open* segments of a state are those that may continue, and a segment's *age* is its length so far minus 1. Within
# a block of positions, all segments that began before the block add the same emissions. So their best score at each
# position is a max-plus convolution with the length scores, plus one running sum. Only the segments that begin in the
# block are updated at each position. Unlike prefix sums, this subtracts nothing, so -inf and -1e30 are no special case.
#
# The convolution runs from young to old, and stops once an upper bound on all older segments cannot change its result.

from libc.stdint cimport int32_t

cdef enum:
    BLOCK_LENGTH = 16                      # positions; fixed, so that rounding does not depend on the instruction set
    SOURCES_PER_STEP = 4


cdef struct SegmentPass:
    Py_ssize_t n_states                    # m, of the model
    Py_ssize_t stride                      # m rounded up to a multiple of LANES and of SOURCES_PER_STEP
    const int32_t* offsets                 # (m + 1,) state j's maximum length is offsets[j + 1] - offsets[j]

    # Arrays with a stride are padded with -inf.
    double* start                          # (stride,)
    double* transitions                    # (stride, stride) [source, target]
    double* short_lengths                  # (BLOCK_LENGTH, stride) the length scores by age
    double* lengths                        # all length scores by age; see `get_run_start`
    double* length_bounds                  # the maximum of `lengths` from each age on

    # These two are laid out as `lengths`.
    double* open_scores                    # by age at the last position, without the length score
    double* open_bounds                    # at each multiple of BLOCK_LENGTH, a vector that bounds that age and older
    double* last_exits                     # (stride,) the last position's row of `exits`
    double* emissions                      # (BLOCK_LENGTH, stride) the block's log scores
    double* scratch                        # (2 * BLOCK_LENGTH + 1, stride)

    # (n, m), followed by `stride` cells of padding.
    double* entries                        # the best score before a segment that starts at t
    double* exits                          # the best score of a segment that ends at t
    double* block_maxima                   # (blocks, m) an upper bound on `open_scores` after each complete block


cdef class SegmentKernel:
    # Compute `count` positions from `first`, a multiple of BLOCK_LENGTH.
    cdef void advance_block(self, SegmentPass* state, Py_ssize_t first, Py_ssize_t count) noexcept nogil


cdef inline Py_ssize_t get_run_start(const SegmentPass* state, Py_ssize_t j) noexcept nogil:
    """Return the index of state j's age 0. Each state's ages are followed by two blocks of padding."""
    return state.offsets[j] + 2 * BLOCK_LENGTH * j
