"""The forward and backward recursions over chunks of a long input; see sum_worker.pxd."""

cimport cython
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, fabs
from libc.string cimport memcpy, memset

from kbest._engine.kernels.chunks.interface cimport MAX_SUM_STATES, SEGMENT_LENGTH, SumLanes
from kbest._engine.kernels.chunks.reader cimport LaneReader, fill_dense_weights, get_chunk_kernels
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.scores cimport MIN_LINEAR_LOG
from kbest._engine.trellis.trellis cimport Trellis, has_underflow

cdef enum:
    PROBE_STEP = 16

# The relative error at a boundary. Later steps cannot amplify it, since they contract Hilbert's projective metric.
cdef double TOLERANCE = 2.0 ** -42
cdef double MIN_RELIABLE_CELL = 1e-100  # a cell loses at most about 1e-270 to underflow


cdef bint are_parallel(const double* first, const double* second, Py_ssize_t m, Py_ssize_t step) noexcept nogil:
    cdef double first_sum = sum_column(first, m, step), second_sum = sum_column(second, m, step), expected
    cdef Py_ssize_t j
    for j in range(m):
        expected = first[j * step] / first_sum
        if not fabs(second[j * step] / second_sum - expected) <= TOLERANCE * expected:
            return False
    return True


cdef inline double sum_column(const double* column, Py_ssize_t m, Py_ssize_t step) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t j
    for j in range(m):
        total += column[j * step]
    return total


cdef inline double compute_strided_dot_product(
    const double* weights, const double* column, Py_ssize_t m, Py_ssize_t step
) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t j
    for j in range(m):
        total += weights[j] * column[j * step]
    return total


cdef double exponentiate_weights(ChunkRecords records, double* values, Py_ssize_t count) except? -1:
    """Convert log weights in place to weights with a maximum of 1, and return the log of the scale."""
    cdef double shift = -INFINITY
    cdef Py_ssize_t i
    for i in range(count):
        shift = max(shift, values[i])
    records.has_no_path |= shift == -INFINITY
    for i in range(count):
        values[i] -= shift
        if -INFINITY < values[i] <= MIN_LINEAR_LOG:
            values[i], records.underflowed = -INFINITY, True
    get_chunk_kernels().exponentiate(values, count)
    return shift


@cython.final
cdef class ChunkRecords:
    def __init__(self, Trellis trellis):
        cdef Py_ssize_t m = trellis.graph.n_states, i, j
        self.trellis, self.n_states, self.underflowed = trellis, m, has_underflow(trellis)
        fill_dense_weights(trellis.graph, self.weights[<int>FORWARD])
        self.log_scale = (trellis.length - 1) * exponentiate_weights(self, self.weights[<int>FORWARD], m * m)
        for j in range(m):
            for i in range(m):
                self.weights[<int>BACKWARD][i * m + j] = self.weights[<int>FORWARD][j * m + i]
        for i, log_weights in enumerate((trellis.graph.arrays.start, trellis.graph.arrays.end)):
            memcpy(self.ends[i], get_data_pointer(log_weights), m * sizeof(double))
            self.log_scale += exponentiate_weights(self, self.ends[i], m)

    def __dealloc__(self):
        cdef int direction
        for direction in range(2):
            release_array(self.entering[direction])
            release_array(self.leaving[direction])
        release_array(self.gains)

    cdef int allocate_chunks(self, Py_ssize_t warm_up, Py_ssize_t chunk_length, bint has_backward) except -1:
        cdef int direction
        self.warm_up, self.chunk_length, self.n_chunks = warm_up, chunk_length, self.trellis.length // chunk_length
        for direction in range(1 + has_backward):
            reserve_capacity(&self.entering[direction], self.n_chunks * self.n_states, sizeof(double))
            reserve_capacity(&self.leaving[direction], self.n_chunks * self.n_states, sizeof(double))
        return reserve_capacity(&self.gains, 4 * self.n_chunks, sizeof(double))


cdef struct ChunkBatch:  # chunks of equal length, one per lane; the remaining lanes repeat the last one
    Py_ssize_t first, count, length


@cython.final
cdef class SumWorker:
    def __init__(self, ChunkRecords records):
        self.records, self.reader = records, LaneReader(records.trellis, True)
        self.lanes.n_states, self.lanes.is_linear = records.n_states, self.reader.is_linear
        reserve_positions(self, SEGMENT_LENGTH)

    def __dealloc__(self):
        release_array(self.emissions)
        release_array(self.columns)

    cdef int measure_coalescence(
        self, const Py_ssize_t* starts, Py_ssize_t count, Py_ssize_t limit, Py_ssize_t* lengths
    ) except -1 nogil:
        cdef Py_ssize_t m = self.records.n_states, n_lanes = self.reader.n_lanes, n_pending = count, length = 0, lane, i
        reset_lanes(self, FORWARD)
        cdef SumLanes other = self.lanes
        for i in range(m * n_lanes):
            other.column[i] = 1 + i // n_lanes
        for lane in range(n_lanes):
            self.reader.starts[lane] = starts[min(lane, count - 1)]
        for lane in range(count):
            lengths[lane] = limit + 1
        while n_pending and length + PROBE_STEP <= limit:
            advance_segment(self, length, PROBE_STEP, False, 0)
            self.reader.kernels.advance_sums(&other, &self.reader.rows, PROBE_STEP, False, self.emissions, self.columns)
            length += PROBE_STEP
            for lane in range(count):
                if lengths[lane] > limit and are_parallel(&self.lanes.column[lane], &other.column[lane], m, n_lanes):
                    lengths[lane], n_pending = length, n_pending - 1
        return 0

    cdef int run_chunks(
        self, Py_ssize_t first, Py_ssize_t stop, bint speculates, double* posteriors, double* products
    ) except -1 nogil:
        cdef ChunkBatch batch
        while first < stop and not has_failed(self.records):
            batch = create_batch(self, first, stop)
            if speculates:
                run_warm_up(self, batch, FORWARD)
            run_forward(self, batch, posteriors != NULL)
            if posteriors != NULL:
                run_backward(self, batch, speculates, posteriors, products)
                posteriors += batch.count * batch.length * self.records.n_states
            record_range(self)
            first += batch.count
            poll_interrupt(&self.estimated_ns, 2 * batch.length * self.reader.n_lanes * self.records.n_states)
        return 0

    cdef int repeat_backward(self, Py_ssize_t chunk) except -1 nogil:
        cdef ChunkBatch batch = create_batch(self, chunk, chunk + 1)
        cdef Py_ssize_t stop = batch.length, start, count = 0
        locate_batch(self, batch)
        load_betas(self, batch)
        while stop:
            start = (stop - 1) // SEGMENT_LENGTH * SEGMENT_LENGTH
            stop, count = start, stop - start
            advance_segment(self, start, count, True, 0)
        store_lanes(self, batch, self.columns + get_offset(self, count - 1), self.records.leaving[<int>BACKWARD])
        return poll_interrupt(&self.estimated_ns, batch.length * self.reader.n_lanes * self.records.n_states)


cdef inline Py_ssize_t get_offset(SumWorker self, Py_ssize_t position) noexcept nogil:
    """Return the index of a position's column in `emissions` and `columns`."""
    return position * self.records.n_states * self.reader.n_lanes


cdef int reserve_positions(SumWorker self, Py_ssize_t count) except -1 nogil:
    reserve_capacity(&self.emissions, get_offset(self, count + 3), sizeof(double))
    return reserve_capacity(&self.columns, get_offset(self, count), sizeof(double))


cdef int record_range(SumWorker self) except -1 nogil:
    if self.lanes.underflowed:
        self.records.underflowed = True
    if not self.lanes.min_cell > MIN_RELIABLE_CELL:
        self.records.has_small_cell = True
    return 0


cdef ChunkBatch create_batch(SumWorker self, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    return ChunkBatch(
        first, max(min(self.reader.n_lanes, min(stop, self.records.n_chunks - 1) - first), 1),
        get_chunk_start(self.records, first + 1) - get_chunk_start(self.records, first),
    )


cdef inline Py_ssize_t get_lane_chunk(ChunkBatch batch, Py_ssize_t lane) noexcept nogil:
    return batch.first + min(lane, batch.count - 1)


cdef int locate_batch(SumWorker self, ChunkBatch batch) except -1 nogil:
    cdef Py_ssize_t lane, warm_up = self.records.warm_up
    for lane in range(self.reader.n_lanes):
        self.reader.starts[lane] = get_chunk_start(self.records, get_lane_chunk(batch, lane))
    if self.records.trellis.matrix.cells == NULL:
        with gil:
            self.reader.retain_blocks(
                self.reader.starts[0] - warm_up, get_chunk_start(self.records, batch.first + batch.count) + warm_up
            )
    return 0


cdef void reset_lanes(SumWorker self, Direction direction) noexcept nogil:
    """Start a pass from a flat column."""
    cdef Py_ssize_t i
    self.lanes.weights, self.lanes.min_cell = self.records.weights[<int>direction], INFINITY
    self.lanes.underflowed = False
    for i in range(get_offset(self, 1)):
        self.lanes.column[i] = 1
    for i in range(MAX_LANES):
        self.lanes.exponents[i] = self.lanes.shifts[i] = self.lanes.shift_errors[i] = 0


cdef inline int advance_segment(
    SumWorker self, Py_ssize_t offset, Py_ssize_t count, bint backward, Py_ssize_t slot
) except -1 nogil:
    """Advance over `count` positions from `offset` in each lane, and store them from position `slot` of the buffers."""
    self.reader.read_rows(offset, count)
    self.reader.kernels.advance_sums(
        &self.lanes, &self.reader.rows, count, backward, self.emissions + get_offset(self, slot),
        self.columns + get_offset(self, slot),
    )
    return 0


cdef void store_lanes(SumWorker self, ChunkBatch batch, const double* column, double* out) noexcept nogil:
    """Copy each lane of `column` to its chunk's row of `out`, with a sum of 1."""
    cdef Py_ssize_t m = self.records.n_states, n_lanes = self.reader.n_lanes, lane, j
    cdef double total
    for lane in range(batch.count):
        total = sum_column(column + lane, m, n_lanes)
        for j in range(m):
            out[(batch.first + lane) * m + j] = column[j * n_lanes + lane] / total
            if 0 < column[j * n_lanes + lane] < DBL_MIN * total:
                self.records.underflowed = True


cdef int run_warm_up(SumWorker self, ChunkBatch batch, Direction direction) except -1 nogil:
    """Set the entering columns from the positions next to each chunk. It overwrites no stored forward column."""
    cdef Py_ssize_t warm_up = self.records.warm_up, slot = batch.length if direction == BACKWARD else 0, step
    cdef double* entering = self.records.entering[<int>direction]
    if direction == BACKWARD and batch.first == self.records.n_chunks - 1:
        memset(entering + batch.first * self.records.n_states, 0, self.records.n_states * sizeof(double))
        return 0
    locate_batch(self, batch)
    reset_lanes(self, direction)
    if direction == BACKWARD:
        for step in range(warm_up // WARM_UP_STEP - 1, -1, -1):
            advance_segment(self, batch.length + step * WARM_UP_STEP, WARM_UP_STEP, True, slot)
        store_lanes(self, batch, self.columns + get_offset(self, slot + WARM_UP_STEP - 1), entering)
        return 0
    for step in range(self.reader.n_lanes):  # the first chunk has no preceding positions, so its result is unused
        self.reader.starts[step] = max(self.reader.starts[step] - warm_up, 0)
    for step in range(warm_up // WARM_UP_STEP):
        advance_segment(self, step * WARM_UP_STEP, WARM_UP_STEP, False, slot)
    store_lanes(self, batch, self.lanes.column, entering)
    if not batch.first:
        memcpy(entering, self.records.ends[<int>FORWARD], self.records.n_states * sizeof(double))
    return 0


cdef int run_forward(SumWorker self, ChunkBatch batch, bint stores_columns) except -1 nogil:
    cdef Py_ssize_t m = self.records.n_states, n_lanes = self.reader.n_lanes, start = 0, count = 0, lane, j
    cdef const double* entering = self.records.entering[<int>FORWARD]
    cdef double* gain
    if stores_columns:
        reserve_positions(self, batch.length + WARM_UP_STEP)
    locate_batch(self, batch)
    reset_lanes(self, FORWARD)
    for lane in range(n_lanes):
        for j in range(m):
            self.lanes.column[j * n_lanes + lane] = entering[get_lane_chunk(batch, lane) * m + j]
    while start < batch.length:
        count = min(batch.length - start, SEGMENT_LENGTH)
        advance_segment(self, start, count, False, start * stores_columns)
        start += count
    cdef const double* last_column = self.columns + get_offset(self, (start if stores_columns else count) - 1)
    store_lanes(self, batch, self.lanes.column, self.records.leaving[<int>FORWARD])
    for lane in range(batch.count):
        gain = self.records.gains + 4 * (batch.first + lane)
        gain[0] = sum_column(&self.lanes.column[lane], m, n_lanes)
        if batch.first == self.records.n_chunks - 1:
            gain[0] = compute_strided_dot_product(self.records.ends[<int>BACKWARD], last_column, m, n_lanes)
        gain[1], gain[2], gain[3] = self.lanes.exponents[lane], self.lanes.shifts[lane], self.lanes.shift_errors[lane]
        if not MIN_RELIABLE_CELL < gain[0] < INFINITY:
            self.records.has_no_path = True
    return record_range(self)


cdef void load_betas(SumWorker self, ChunkBatch batch) noexcept nogil:
    """Start a backward pass, with the column of each chunk's last position before its emissions."""
    cdef Py_ssize_t m = self.records.n_states, n_lanes = self.reader.n_lanes, lane, chunk, j
    cdef const double* entering = self.records.entering[<int>BACKWARD]
    reset_lanes(self, BACKWARD)
    for lane in range(n_lanes):
        chunk = get_lane_chunk(batch, lane)
        for j in range(m):
            self.lanes.column[j * n_lanes + lane] = (
                self.records.ends[<int>BACKWARD][j] if chunk == self.records.n_chunks - 1
                else compute_strided_dot_product(self.lanes.weights + j * m, entering + chunk * m, m, 1)
            )


cdef int run_backward(
    SumWorker self, ChunkBatch batch, bint speculates, double* posteriors, double* products
) except -1 nogil:
    cdef Py_ssize_t m = self.records.n_states, n_lanes = self.reader.n_lanes, stop = batch.length, start, lane, j
    cdef double lane_products[MAX_SUM_STATES * MAX_SUM_STATES * MAX_LANES]
    cdef double* outputs[MAX_LANES]
    if speculates:
        run_warm_up(self, batch, BACKWARD)
    load_betas(self, batch)
    normalize_betas(self, batch)
    memset(lane_products, 0, m * m * n_lanes * sizeof(double))
    while stop:
        start = (stop - 1) // SEGMENT_LENGTH * SEGMENT_LENGTH
        for lane in range(n_lanes):
            outputs[lane] = posteriors + (min(lane, batch.count - 1) * batch.length + start) * m
        self.reader.kernels.compute_posteriors(
            &self.lanes, stop - start, self.emissions + get_offset(self, start), self.columns + get_offset(self, start),
            outputs,
        )
        if products != NULL:
            self.reader.kernels.add_outer_products(
                m, stop - start, self.columns + get_offset(self, start), self.emissions + get_offset(self, start + 1),
                lane_products,
            )
        stop = start
    store_lanes(self, batch, self.emissions, self.records.leaving[<int>BACKWARD])
    for lane in range(0 if products == NULL else batch.count):
        for j in range(m * m):
            products[j] += lane_products[j * n_lanes + lane]
    return 0


cdef void normalize_betas(SumWorker self, ChunkBatch batch) noexcept nogil:
    """Divide by the likelihood, and store the entering column as that of the position after each chunk."""
    cdef Py_ssize_t m = self.records.n_states, n_lanes = self.reader.n_lanes, lane, j
    cdef const double* alpha = self.columns + get_offset(self, batch.length - 1)
    cdef const double* entering = self.records.entering[<int>BACKWARD]
    cdef double* next_column = self.emissions + get_offset(self, batch.length)
    cdef double total
    for lane in range(n_lanes):
        total = 0
        for j in range(m):
            total += alpha[j * n_lanes + lane] * self.lanes.column[j * n_lanes + lane]
        if not MIN_RELIABLE_CELL < total < INFINITY:
            self.records.has_no_path = True
        for j in range(m):
            self.lanes.column[j * n_lanes + lane] /= total
            next_column[j * n_lanes + lane] = entering[get_lane_chunk(batch, lane) * m + j] / total
