"""Sorts short inputs into batches of similar length, for the lane kernels."""

from cpython.ref cimport PyObject
from libc.string cimport memset

from kbest._engine.kernels.interface cimport MAX_LANE_PATH_LENGTH, get_rescale_period
from kbest._engine.kernels.weights cimport SUM_PRODUCT, PackedWeights
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk, InputSlice
from kbest._engine.trellis.rows cimport RowBuffer
from kbest._engine.trellis.scores cimport ActiveStates, SymbolTable
from kbest._engine.trellis.trellis cimport Trellis, get_active_states, has_symbols, has_underflow, is_constrained

from kbest._engine.support.cpu import LANES

cdef enum:
    MAX_INPUT_LENGTH = 2048
    MAX_OPERATIONS = 80_000_000    # positions times edges, since a lane batch cannot be interrupted
    MAX_CELLS = 32_768             # per lane, if all columns are stored; more would not fit the cache
    MAX_COUNTING_STATES = 256      # the cache limit for edge counts
    MAX_VARYING_STATES = 32        # the cache limit for one step's weights
    MAX_SPARSE_CELLS = 32_768      # the cache limit for one column of a sparse graph, over all lanes
    TWO_STATE_STEPS_PER_LANE = 10  # longer inputs are faster individually: 1.5x at 200 positions
    DENSE_FILL_PERCENT = 50        # the occupancy above which a batch is faster than individual inputs
    SPARSE_FILL_PERCENT = 66


cdef class LaneBatcher:
    def __dealloc__(self):
        release_array(self.pending)
        release_array(self.batch.forward)

    cdef bint load_next_batch(self) except -1 nogil:
        cdef Py_ssize_t lane, positions, fill
        while self.n_consumed < self.n_pending:
            self.n_occupied, positions = min(self.lanes, self.n_pending - self.n_consumed), 0
            for lane in range(self.n_occupied):
                self.lane_inputs[lane] = self.pending[self.n_consumed + lane]
                positions += self.inputs.items[self.lane_inputs[lane]].length
            fill = DENSE_FILL_PERCENT if self.packed.layout.emitting is None else SPARSE_FILL_PERCENT
            if 100 * positions > fill * self.lanes * self.inputs.items[self.lane_inputs[0]].length:
                for lane in range(self.lanes):
                    self.batch.lengths[lane] = 0
                for lane in range(self.n_occupied):
                    fill_lane(self, lane, <Trellis>self.inputs.get_trellis(self.lane_inputs[lane]))
                self.n_consumed += self.n_occupied
                poll_interrupt(&self.estimated_ns, 2 * self.packed.column_ns * self.batch.lengths[0])
                return True
            self.n_consumed += 1  # occupancy is too low, so the longest input is processed individually
        return False


cdef inline int fill_lane(LaneBatcher self, Py_ssize_t lane, Trellis trellis) except -1 nogil:
    self.batch.linear = has_symbols(trellis) and self.packed.semiring == SUM_PRODUCT
    self.batch.period = get_rescale_period(self.packed, trellis)
    (<RowBuffer>self.buffers[lane]).read_all_rows(trellis, self.batch.linear)
    self.batch.rows[lane] = (<RowBuffer>self.buffers[lane]).rows
    self.batch.lengths[lane], self.batch.steps[lane] = trellis.length, trellis.by_step
    return 0


cdef LaneBatcher create_batcher(InputChunk inputs, Graph graph, PackedWeights packed, LaneTask task):
    cdef LaneBatcher batcher = LaneBatcher()
    cdef Py_ssize_t offsets[MAX_INPUT_LENGTH + 1]
    cdef Py_ssize_t limit = get_length_limit(graph, packed, task), index, length, max_length = 0
    batcher.inputs, batcher.lanes, batcher.packed = inputs, LANES, packed
    for index in range(inputs.count if inputs.count >= batcher.lanes else 0):
        max_length = max(max_length, get_lane_length(inputs.items[index], graph, packed, limit))
    if not max_length:
        return batcher

    memset(offsets, 0, (max_length + 1) * sizeof(Py_ssize_t))
    for index in range(inputs.count):
        if length := get_lane_length(inputs.items[index], graph, packed, limit):
            offsets[max_length + 1 - length] += 1
    for length in range(1, max_length + 1):
        offsets[length] += offsets[length - 1]
    batcher.n_pending = offsets[max_length]
    reserve_capacity(&batcher.pending, batcher.n_pending, sizeof(Py_ssize_t))
    for index in range(inputs.count):
        if length := get_lane_length(inputs.items[index], graph, packed, limit):
            batcher.pending[offsets[max_length - length]] = index
            offsets[max_length - length] += 1

    cdef Py_ssize_t column = graph.n_states * batcher.lanes, padded = graph.stride * batcher.lanes
    cdef Py_ssize_t forward = 2 * padded if task == LIKELIHOODS else column * max_length
    cdef Py_ssize_t emissions = padded + (column * max_length if task >= POSTERIORS else 0)
    cdef Py_ssize_t posteriors = forward if task == COUNTS else padded
    cdef Py_ssize_t n_weights = graph.n_edges if graph.varying else 0
    cdef Py_ssize_t steps = (n_weights * (max_length if task >= POSTERIORS else 1) + batcher.lanes) * batcher.lanes
    cdef Py_ssize_t scratch = padded + graph.stride + n_weights
    reserve_capacity(&batcher.batch.forward, forward + emissions + posteriors + steps + scratch, sizeof(double))
    batcher.batch.emissions = batcher.batch.forward + forward
    batcher.batch.posteriors = batcher.batch.emissions + emissions
    batcher.batch.step_weights = batcher.batch.posteriors + posteriors
    batcher.batch.scratch = batcher.batch.step_weights + steps
    batcher.batch.defers_posteriors = task == COUNTS
    batcher.owned_buffers = [RowBuffer() for _ in range(LANES)]
    for index in range(batcher.lanes):
        batcher.buffers[index] = <PyObject*>batcher.owned_buffers[index]
    return batcher


cdef Py_ssize_t get_length_limit(Graph graph, PackedWeights packed, LaneTask task) noexcept:
    cdef Py_ssize_t m = graph.n_states, cells = m * m if graph.varying else m
    if packed.layout is None or graph.origin != NULL or packed.underflows or packed.unbounded:
        return 0
    if packed.layout.emitting is not None:
        if task != LIKELIHOODS or graph.varying or packed.layout.n_panels:
            return 0
        fits_cache = m * packed.layout.emitting.lanes <= MAX_SPARSE_CELLS
        return min(MAX_INPUT_LENGTH, MAX_OPERATIONS // packed.column_ns) if fits_cache else 0
    if graph.n_silent or (graph.varying and (graph.n_edges < m * m or m > MAX_VARYING_STATES)):
        return 0
    if task == BEST_PATHS and m == 2 and not graph.varying:
        return TWO_STATE_STEPS_PER_LANE * <Py_ssize_t>LANES if packed.square != NULL else 0
    if task == BEST_PATHS:
        return MAX_LANE_PATH_LENGTH if graph.varying or packed.square != NULL else 0
    if task == COUNTS and (m > MAX_COUNTING_STATES or graph.varying):
        return 0
    return min(
        MAX_INPUT_LENGTH, MAX_OPERATIONS // (m * m), MAX_INPUT_LENGTH if task == LIKELIHOODS else MAX_CELLS // cells
    )


cdef inline Py_ssize_t get_lane_length(InputSlice item, Graph graph, PackedWeights packed, Py_ssize_t limit) noexcept:
    """Return the input's length, or 0 if it must be processed individually."""
    return item.length if 0 < item.length <= limit and can_use_lanes(<Trellis>item.trellis, graph, packed) else 0


cdef inline bint can_use_lanes(Trellis trellis, Graph graph, PackedWeights packed) noexcept:
    if trellis.by_step.computed != NULL:  # the lane kernels read stored weights
        return False
    if trellis.graph is not graph or trellis.matrix.cells == NULL or trellis.windows != NULL or has_underflow(trellis):
        return False
    if packed.layout.emitting is not None:
        return has_symbols(trellis) and not is_constrained(trellis)  # other rows would have to be copied
    cdef const ActiveStates* active = get_active_states(trellis)
    if active == NULL:
        return True
    # The single-input kernel skips inactive sources, which is faster if most are inactive.
    cdef Py_ssize_t n_codes = (<SymbolTable>trellis.column_map).n_rows - 1
    return 4 * active.indptr[n_codes] >= n_codes * (graph.n_states - 16)
