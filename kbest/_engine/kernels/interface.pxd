# The SIMD kernels. One subclass per instruction set implements them, from the same .pxi files.

from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.kernels.plan cimport MAX_LANES, Plan
from kbest._engine.kernels.weights cimport PackedWeights
from kbest._engine.trellis.rows cimport RowBuffer, RowView
from kbest._engine.trellis.scores cimport SymbolTable
from kbest._engine.trellis.trellis cimport StepWeights, Trellis, has_symbols


cdef enum:
    # Columns are rescaled at fixed steps, so results do not depend on how a pass is split into calls.
    LOG_PERIOD = 256
    SLOW_PERIOD = 32                       # for scaled probabilities that decay slowly
    FAST_PERIOD = 8
    MAX_LANE_PATH_LENGTH = LOG_PERIOD - 1  # longer inputs are rescaled in a single pass, which rounds differently


cdef struct ScalingState:                  # the running state of one pass over a trellis
    # The true log score is the stored score + `offset` + `offset_error` + `exponent` * log 2 + the shift.
    double offset, offset_error, exponent
    double shift, shift_error              # the compensated sum of the subtracted row maxima
    Py_ssize_t first_position              # in a stream's chunk, the step index of the trellis's position 0
    Py_ssize_t log_period                  # the rescaling period in log space
    double floor                           # added to every SUM_PRODUCT cell, to obtain an upper bound
    bint underflowed                       # some SUM_PRODUCT cell may be too low
    bint has_no_path                       # all cells of some column have zero probability
    double* scratch                        # one step's weights, if the graph is time-varying


cdef struct ColumnBlock:                   # the forward and backward columns of consecutive positions
    Py_ssize_t start, count
    Py_ssize_t stride, left                # of the columns. If banded, `count` is 1 and these describe its window
    const double* forward                  # (count, stride) alpha, by ascending position
    # By descending position. `next_backward` is the backward column of the next position, with its emissions.
    # `pre_emission` is beta, the backward column before emissions, and is overwritten with the posteriors.
    double* next_backward
    double* pre_emission
    const double* last                     # the backward column of position `start`
    double* factors                        # (count,) 1 / dot(alpha, beta), by descending position


cdef struct SpeculativeTraceback:          # the traceback of one interval of the Viterbi tree
    double min_cost                        # the minimum cost of a sidetrack in the interval
    int64_t predecessor                    # the state before the interval


cdef struct LaneBatch:                     # short inputs, one per SIMD lane; see lanes/forward.pxi
    Py_ssize_t lengths[MAX_LANES]          # descending; 0 in an empty lane
    RowView rows[MAX_LANES]
    StepWeights steps[MAX_LANES]
    bint linear                            # the rows are probabilities, not log scores
    Py_ssize_t period                      # the rescaling period
    double weights[MAX_LANES]              # the weight of each input's posteriors
    double scores[MAX_LANES]               # each input's Viterbi score or log-likelihood
    double* forward                        # (lengths[0], m, lanes) if all positions are needed, like the next two
    double* emissions                      # the backward pass multiplies these by beta * weight / Z
    double* posteriors                     # weighted; one position only, unless `defers_posteriors`
    double* step_weights                   # (lengths[0], E, lanes) the weights of a time-varying graph
    double* scratch                        # (lanes, stride), then a row of the semiring's zero

    bint defers_posteriors                 # `add_lane_counts` writes the posteriors to `results`

    # The output rows of the posteriors: `width` values by state, or by `label` if that is not NULL.
    RowView results[MAX_LANES]
    const int32_t* label
    Py_ssize_t width
    bint accumulates                       # add to rows padded to LANES, such as symbol counts


cdef class Kernels:
    # Move each row's maximum to `buffer.shifts`, and optionally exponentiate the row. Return True on underflow.
    cdef bint subtract_row_maxima(self, RowBuffer buffer, bint exponentiate) noexcept nogil
    # Write `count` columns to `out`, starting at `step`. `previous` is the preceding column, unless `step` is 0.
    # `pre_emission` is NULL, or receives the columns before emissions and rescaling.
    cdef void advance_columns(
        self, PackedWeights packed, Trellis trellis, ScalingState* state, const RowView* rows, Py_ssize_t step,
        Py_ssize_t count, const double* previous, double* out, double* pre_emission,
    ) noexcept nogil
    # Viterbi traceback for a graph with a `square` matrix, from position `top` down to `bottom` inclusive, into
    # `states`. `column` is that of position top - 1, and the earlier columns precede it in memory.
    cdef void trace_back(
        self, PackedWeights packed, Trellis trellis, Py_ssize_t top, Py_ssize_t bottom, const double* column,
        bint track_costs, SpeculativeTraceback* result, uint8_t* states,
    ) noexcept nogil
    # Return False if the scaled values are outside the numerically reliable range.
    cdef bint normalise_posteriors(self, PackedWeights packed, Trellis trellis, ColumnBlock* block) noexcept nogil
    cdef void sum_labels(
        self, Plan plan, Py_ssize_t stride, const ColumnBlock* block, Py_ssize_t n_labels, double* scratch, double* out
    ) noexcept nogil
    # Add the expected edge counts of a normalised `block` to `edges`, which has the layout of the forward weights.
    cdef void count_edges(
        self, PackedWeights packed, Trellis trellis, ColumnBlock* block, double weight, double* edges
    ) noexcept nogil
    # The same for a time-varying graph. `steps` has the layout of the trellis's step weights.
    cdef void count_steps(
        self, PackedWeights packed, Trellis trellis, const ColumnBlock* block, double weight, double* scratch,
        double* steps,
    ) noexcept nogil
    # Add the posteriors of `block` to `table`, which has the shape of the trellis's SymbolTable.
    cdef void count_symbols(
        self, Trellis trellis, const ColumnBlock* block, double weight, double* table
    ) noexcept nogil
    cdef void decode_lanes(self, PackedWeights packed, LaneBatch* batch, uint8_t** states) noexcept nogil
    # Compute the log-likelihoods, and the posteriors unless `backward` is None. Return False on underflow or overflow.
    cdef bint run_lane_passes(self, PackedWeights packed, PackedWeights backward, LaneBatch* batch) noexcept nogil
    # After `run_lane_passes`, write the posteriors and add the expected counts: to `edges`, (m, m, lanes), without the
    # factor of the edge weight; and to `ends`, (2, stride), those of the first and last states.
    cdef void add_lane_counts(self, PackedWeights packed, LaneBatch* batch, double* edges, double* ends) noexcept nogil
    # Copy the first `width` items of each row. `step` and `out_step` are the row strides.
    cdef void copy_rows(
        self, const double* rows, Py_ssize_t step, double* out, Py_ssize_t out_step, Py_ssize_t count, Py_ssize_t width
    ) noexcept nogil
    # Compute one position of the backward pass over segment-count layers; see segment_counts.pyx.
    cdef void advance_layers(
        self, PackedWeights layered, Trellis trellis, ScalingState* state, Py_ssize_t t, const double* row,
        const double* forward, double scale, Py_ssize_t n_layers, const double* previous, double* out,
        double* pre_emission, double* masses, double* scratch,
    ) noexcept nogil


cdef inline Py_ssize_t get_rescale_period(PackedWeights packed, Trellis trellis) noexcept nogil:
    """Return the SUM_PRODUCT rescaling period. Array rows have a maximum of 1, so only transitions cause decay."""
    if has_symbols(trellis):
        return SLOW_PERIOD if (<SymbolTable>trellis.column_map).decays_slowly else FAST_PERIOD
    return SLOW_PERIOD if packed.decays_slowly else FAST_PERIOD
