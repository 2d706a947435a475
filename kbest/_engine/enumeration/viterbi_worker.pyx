"""The Viterbi recursion over chunks of a long input; see viterbi_worker.pxd."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.enumeration.speculation cimport speculate_block
from kbest._engine.kernels.chunks.interface cimport MAX_CHUNK_STATES, TracebackLanes, count_pointer_words
from kbest._engine.kernels.chunks.reader cimport LaneReader, fill_dense_weights, supports_lanes
from kbest._engine.kernels.interface cimport LOG_PERIOD, SpeculativeTraceback
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.kernels.table cimport CheckpointedTable, get_stored_column
from kbest._engine.kernels.weights cimport MAX_PLUS, MAX_SQUARE_STATES
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.scores cimport SymbolTable
from kbest._engine.trellis.trellis cimport Trellis, get_active_states, is_constrained

cdef enum:
    MAX_PAIR_SYMBOLS = 32  # the cache limit for the table of symbol pairs
    SCRATCH_SLOTS = 4      # tracing a block reads both of its neighbours
    MAX_SKIPPED_BATCHES = 8


cdef bint has_few_active_states(Trellis trellis) noexcept nogil:
    return (
        get_active_states(trellis) != NULL and get_active_states(trellis).max_active
        and 3 < trellis.graph.n_states <= MAX_SQUARE_STATES and not is_constrained(trellis)
        and (<SymbolTable>trellis.column_map).n_rows <= MAX_PAIR_SYMBOLS
    )


cdef bint can_use_lanes(Trellis trellis) noexcept nogil:
    return supports_lanes(trellis) and (trellis.graph.n_states <= MAX_CHUNK_STATES or has_few_active_states(trellis))


@cython.final
cdef class ViterbiTask:
    def __init__(self, CheckpointedTable table, first_block, n_chunks, chunk_blocks, warm_up, lookahead):
        self.first_block, self.n_chunks, self.chunk_blocks = first_block, n_chunks, chunk_blocks
        self.warm_up, self.lookahead = warm_up, lookahead
        reserve_capacity(&self.entry_columns, self.n_chunks * table.stride, sizeof(double))
        reserve_capacity(
            &self.maxima, (self.n_chunks * self.chunk_blocks << table.block_bits) // LOG_PERIOD, sizeof(double)
        )
        reserve_capacity(&self.is_complete, self.n_chunks, 1)
        memset(self.is_complete, False, self.n_chunks)

    def __dealloc__(self):
        release_array(self.entry_columns)
        release_array(self.maxima)
        release_array(self.is_complete)


@cython.final
cdef class ViterbiWorker:
    def __init__(self, CheckpointedTable table, Trellis trellis):
        self.table, self.trellis = table, trellis
        if not can_use_lanes(trellis):
            return
        self.reader = LaneReader(trellis, False)
        if has_few_active_states(trellis):
            build_pair_rows(self, trellis, <SymbolTable>trellis.column_map)
        else:
            self.lanes.n_states = trellis.graph.n_states
            fill_dense_weights(trellis.graph, self.lanes.weights)

    def __dealloc__(self):
        release_array(self.pointers)
        release_array(self.gaps)
        release_array(self.pair_rows)

    cdef int run_task(self, ViterbiTask task) except -1:
        cdef Py_ssize_t size = 1 if self.reader is None else self.reader.n_lanes, first = 0, count, chunk, n_failed
        cdef Py_ssize_t n_skipped = 0
        with nogil:
            while first < task.n_chunks:
                count, n_failed = min(size, task.n_chunks - first), 0
                if count > 1 and not n_skipped:
                    run_lane_batch(self, task, first, count)
                for chunk in range(first, first + count):
                    if not task.is_complete[chunk]:  # in a lane, an ambiguous symbol may have too many active states
                        run_single_chunk(self, task, chunk)
                        n_failed += 1
                n_skipped = n_skipped - 1 if n_skipped else MAX_SKIPPED_BATCHES * (2 * n_failed > count)
                first += count
        return 0


cdef inline Py_ssize_t get_chunk_start(ViterbiWorker self, ViterbiTask task, Py_ssize_t chunk) noexcept nogil:
    return (task.first_block + chunk * task.chunk_blocks) << self.table.block_bits


cdef inline double* get_maximum_slot(ViterbiWorker self, ViterbiTask task, Py_ssize_t t) noexcept nogil:
    return task.maxima + (t - get_chunk_start(self, task, 0)) // LOG_PERIOD


cdef inline double* get_boundary_column(
    ViterbiWorker self, ViterbiTask task, Py_ssize_t chunk, Py_ssize_t stop
) noexcept nogil:
    """Return the storage for the chunk's column before position `stop`, or NULL if that column is not retained."""
    cdef Py_ssize_t offset = stop - get_chunk_start(self, task, chunk), block = stop >> self.table.block_bits
    if not 0 <= offset <= task.chunk_blocks << self.table.block_bits or block << self.table.block_bits != stop:
        return NULL
    if offset:
        return self.table.checkpoints + (block - 1) * self.table.stride
    return task.entry_columns + chunk * self.table.stride


cdef int create_scratch_table(ViterbiWorker self) except -1:
    cdef CheckpointedTable table = CheckpointedTable()
    table.bind_graph(self.trellis.graph, MAX_PLUS)
    table.length, table.stride, table.slot_size = self.table.length, self.table.stride, self.table.slot_size
    table.block_bits, table.n_blocks, table.slot_mask = self.table.block_bits, self.table.n_blocks, SCRATCH_SLOTS - 1
    reserve_capacity(&table.cached_blocks, SCRATCH_SLOTS, sizeof(Py_ssize_t))
    reserve_capacity(&table.columns, SCRATCH_SLOTS * table.slot_size, sizeof(double))
    self.scratch_table = table
    return 0


cdef inline double* claim_column(CheckpointedTable table, Trellis trellis, Py_ssize_t t) except NULL nogil:
    """Mark the block of position t as cached, and return the storage for column t."""
    table.cached_blocks[(t >> table.block_bits) & table.slot_mask] = t >> table.block_bits
    return get_stored_column(table, trellis, t)


cdef int run_single_chunk(ViterbiWorker self, ViterbiTask task, Py_ssize_t chunk) except -1 nogil:
    """Compute one chunk with the single-input kernels, which support every graph."""
    if self.scratch_table is None:
        with gil:
            create_scratch_table(self)
    cdef Py_ssize_t start = get_chunk_start(self, task, chunk), stop = get_chunk_start(self, task, chunk + 1)
    cdef Py_ssize_t t = start - task.warm_up, stride = self.table.stride, j
    cdef int bits = self.table.block_bits
    cdef double* previous = claim_column(self.scratch_table, self.trellis, t - 1)
    cdef double* out
    for j in range(stride):
        previous[j] = 0 if j < self.trellis.graph.n_states else -INFINITY
    self.scratch_table.driver.begin_pass(self.trellis, 0)
    while t < stop:
        out = claim_column(self.scratch_table, self.trellis, t)
        self.scratch_table.driver.state.offset = 0
        self.scratch_table.driver.advance_columns(self.trellis, t, LOG_PERIOD, previous, out, NULL)
        if self.scratch_table.driver.state.has_no_path:
            return 0
        if t >= start:
            get_maximum_slot(self, task, t)[0] = self.scratch_table.driver.state.offset
        t, previous = t + LOG_PERIOD, out + (LOG_PERIOD - 1) * stride
        out = get_boundary_column(self, task, chunk, t)
        if out != NULL:
            memcpy(out, previous, stride * sizeof(double))
            if (t - start) >> bits > 1:
                speculate_block(self.scratch_table, self.trellis, self.output, (t >> bits) - 2, True)
    speculate_block(self.scratch_table, self.trellis, self.output, (stop >> bits) - 1, False)
    task.is_complete[chunk] = True
    return 0


cdef int build_pair_rows(ViterbiWorker self, Trellis trellis, SymbolTable symbols) except -1:
    """Tabulate the scores of each pair of symbols. A symbol with too many active states scores -inf."""
    cdef Py_ssize_t m = trellis.graph.n_states, n_rows = symbols.n_rows, previous, row, byte, i, j
    cdef Py_ssize_t n_active = symbols.active.max_active, row_size = n_active * (n_active + 1)
    cdef double weights[MAX_SQUARE_STATES * MAX_SQUARE_STATES]
    cdef const int32_t* sources
    cdef const int32_t* targets
    cdef double* out
    fill_dense_weights(trellis.graph, weights)
    reserve_capacity(&self.pair_rows, n_rows * n_rows * row_size, sizeof(double))
    for previous in range(n_rows):
        for row in range(n_rows):
            sources, targets = symbols.active.padded_states + 4 * previous, symbols.active.padded_states + 4 * row
            out = self.pair_rows + (previous * n_rows + row) * row_size
            for j in range(row_size):
                out[j] = -INFINITY
            for j in range(n_active if sources[0] >= 0 and targets[0] >= 0 else 0):
                out[n_active * n_active + j] = symbols.logs[row * trellis.graph.stride + targets[j]]
                for i in range(n_active):
                    out[n_active * j + i] = weights[targets[j] * m + sources[i]]
    for byte in range(256):
        row = min(max(trellis.matrix.rows.byte_to_row[byte], 0), n_rows - 1)
        self.reader.symbol_rows[byte] = self.pair_rows + row * row_size
        self.pair_offsets[byte] = row * n_rows * row_size
        targets = symbols.active.padded_states + 4 * row
        for j in range(n_active):
            self.active_states[byte][j] = targets[j] if targets[0] >= 0 else j
    self.lanes.n_states, self.lanes.pair_offsets = n_active, self.pair_offsets
    return 0


cdef inline Py_ssize_t get_lane_state(ViterbiWorker self, Py_ssize_t t, Py_ssize_t index) noexcept nogil:
    """Return the state that a lane holds at `index` of column t."""
    return index if self.pair_rows == NULL else self.active_states[self.trellis.matrix.rows.narrow[t]][index]


cdef int run_lane_batch(ViterbiWorker self, ViterbiTask task, Py_ssize_t first, Py_ssize_t count) except -1 nogil:
    """Compute `count` chunks from `first`, one per lane. The remaining lanes repeat the last one."""
    cdef Py_ssize_t m = self.lanes.n_states, n_lanes = self.reader.n_lanes, lane, period, t, j
    cdef Py_ssize_t length = task.chunk_blocks << self.table.block_bits
    cdef Py_ssize_t n_periods = (length + task.lookahead) // LOG_PERIOD
    cdef bint has_path[MAX_LANES]
    cdef double* column
    reserve_capacity(&self.pointers, n_periods * LOG_PERIOD * count_pointer_words(m) * n_lanes, sizeof(double))
    if self.output.track_costs and self.output.speculations != NULL:
        reserve_capacity(&self.gaps, n_periods * LOG_PERIOD * m * n_lanes, sizeof(double))
    for lane in range(n_lanes):
        self.reader.starts[lane], has_path[lane] = get_chunk_start(self, task, first + min(lane, count - 1)), True
    if self.trellis.matrix.cells == NULL:
        with gil:
            self.reader.retain_blocks(self.reader.starts[0] - task.warm_up, self.table.length)
    memset(self.lanes.column, 0, sizeof(self.lanes.column))
    for period in range(-(task.warm_up // LOG_PERIOD), n_periods):
        self.reader.read_rows(period * LOG_PERIOD, LOG_PERIOD)
        self.reader.kernels.advance_viterbi(
            &self.lanes, &self.reader.rows, get_pointers(self, max(period, 0)), get_gaps(self, max(period, 0))
        )
        for lane in range(count if period * LOG_PERIOD < length else 0):
            t = self.reader.starts[lane] + period * LOG_PERIOD
            has_path[lane] &= self.lanes.maxima[lane] > -INFINITY
            if period >= 0:
                get_maximum_slot(self, task, t)[0] = self.lanes.maxima[lane]
            column = get_boundary_column(self, task, first + lane, t + LOG_PERIOD)
            if column != NULL:
                for j in range(self.table.stride):
                    column[j] = -INFINITY
                for j in range(m):
                    column[get_lane_state(self, t + LOG_PERIOD - 1, j)] = self.lanes.column[j * n_lanes + lane]
    if self.output.speculations != NULL:
        trace_lane_batch(self, length, n_periods, count)
    for lane in range(count):
        task.is_complete[first + lane] = has_path[lane]
    return poll_interrupt(&self.estimated_ns, length * n_lanes * m)


cdef inline double* get_pointers(ViterbiWorker self, Py_ssize_t period) noexcept nogil:
    return self.pointers + period * LOG_PERIOD * count_pointer_words(self.lanes.n_states) * self.reader.n_lanes


cdef inline double* get_gaps(ViterbiWorker self, Py_ssize_t period) noexcept nogil:
    return NULL if self.gaps == NULL else self.gaps + period * LOG_PERIOD * self.lanes.n_states * self.reader.n_lanes


cdef void trace_lane_batch(
    ViterbiWorker self, Py_ssize_t length, Py_ssize_t n_periods, Py_ssize_t count
) noexcept nogil:
    """Trace each chunk from the best cell at the end of its lookahead."""
    cdef Py_ssize_t n_lanes = self.reader.n_lanes, lane, period, t, j
    cdef int bits = self.table.block_bits
    cdef uint8_t discarded[MAX_LANES][LOG_PERIOD]
    cdef uint8_t* states = <uint8_t*>self.output.states
    cdef TracebackLanes traceback
    cdef bint is_inside
    for lane in range(n_lanes):
        traceback.states[lane], traceback.min_costs[lane] = 0, INFINITY
        for j in range(self.lanes.n_states - 1, -1, -1):
            if self.lanes.column[j * n_lanes + lane] == 0:
                traceback.states[lane] = j
    for period in range(n_periods - 1, -1, -1):
        is_inside = period * LOG_PERIOD < length
        for lane in range(n_lanes):
            t = self.reader.starts[lane] + period * LOG_PERIOD
            traceback.outputs[lane] = states + t if is_inside and lane < count else &discarded[lane][0]
        self.reader.kernels.trace_back(
            self.lanes.n_states, &traceback, get_pointers(self, period), get_gaps(self, period) if is_inside else NULL
        )
        for lane in range(count if is_inside else 0):
            t = self.reader.starts[lane] + period * LOG_PERIOD
            if self.pair_rows != NULL:
                convert_to_states(&self.active_states[0][0], self.trellis.matrix.rows.narrow + t, states + t)
            if t >> bits << bits == t:
                self.output.speculations[t >> bits] = SpeculativeTraceback(
                    traceback.min_costs[lane], get_lane_state(self, t - 1, traceback.states[lane])
                )
                traceback.min_costs[lane] = INFINITY


cdef inline void convert_to_states(
    const uint8_t* active_states, const uint8_t* symbols, uint8_t* states
) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(LOG_PERIOD):
        states[t] = active_states[4 * <size_t>symbols[t] + states[t]]
