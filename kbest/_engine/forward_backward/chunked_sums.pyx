"""Forward-backward over one long input, cut into chunks that run in SIMD lanes and on threads.

The recursions forget their starting column, so each chunk starts from a flat one, a *warm-up* before its boundary.
The column at each boundary is then compared with the one that leaves the neighbouring chunk, and a chunk is recomputed
from that column unless they are parallel. The chunks depend only on the model and the input, and their results are
added in order of position, so neither the number of threads nor the CPU affects any bit.
"""

cimport cython
from libc.math cimport M_LN2
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from kbest._engine.forward_backward.sum_worker cimport (
    BACKWARD, FORWARD, WARM_UP_STEP, ChunkRecords, Direction, SumWorker, are_parallel, get_chunk_start, has_failed,
)
from kbest._engine.kernels.chunks.interface cimport MAX_CHUNK_STATES, MAX_SUM_STATES
from kbest._engine.kernels.chunks.reader cimport supports_lanes
from kbest._engine.kernels.interface cimport LOG_PERIOD
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.scores cimport ActiveStates
from kbest._engine.trellis.trellis cimport Trellis, get_active_states

import math
from functools import partial

import numpy as np

from kbest._engine.support.logarithm import log
from kbest._support.threads import get_thread_budget, ordered_map

cdef enum:
    PROBE_COUNT = 8             # positions at which the warm-up is measured
    MAX_FAILED_PROBES = 2
    POSITIONS_PER_PROBE_STEP = 512  # so that probing adds about 3% to a forward pass
    WARM_UP_MARGIN = 2          # times the measured length, since a failed boundary repeats a group
    MAX_WARM_UP = 4096
    MAX_SHORT_WARM_UP = 128     # a longer one varies more along the input, so it takes all that its chunk allows
    CHUNK_PER_WARM_UP = 8       # the ratio of their lengths
    MIN_CHUNK_LENGTH = 1024
    MAX_CHUNK_LENGTH = 8192
    MAX_CHUNK_COUNT = 16384     # unless the chunks have their maximum length; it bounds the boundary columns' memory
    GROUP_CELLS = 1 << 16       # amortizes a call of `summarize`
    TASKS_PER_THREAD = 4
    MIN_CELLS_PER_THREAD = 1 << 19


cdef ChunkedSums compute_chunked_sums(Trellis trellis, output, summarize, bint counts_edges):
    # Beyond MAX_CHUNK_STATES, the sequential passes over each symbol's few active states are 1.5x as fast as lanes.
    cdef const ActiveStates* active = get_active_states(trellis)
    cdef Py_ssize_t max_states = MAX_CHUNK_STATES if active != NULL and active.max_active else MAX_SUM_STATES
    if trellis.length < MIN_CHUNKED_LENGTH or trellis.graph.n_states > max_states or not supports_lanes(trellis):
        return None
    cdef ChunkedSums sums = ChunkedSums()
    sums.records, sums.idle_workers = ChunkRecords(trellis), []
    sums.output, sums.summarize, sums.counts_edges = output, summarize, counts_edges
    sums.has_backward = output is not None or summarize is not None
    try:
        return sums if sums.run_passes() else None
    except ValueError:  # the sequential pass raises the error of the first position
        return None


@cython.final
cdef class ChunkedSums:
    cdef bint run_passes(self) except -1:
        cdef Py_ssize_t m = self.records.n_states, warm_up = choose_warm_up(self), length = MIN_CHUNK_LENGTH
        if not warm_up or has_failed(self.records):
            return False
        while length < min(
            max(CHUNK_PER_WARM_UP * warm_up, self.records.trellis.length // MAX_CHUNK_COUNT), MAX_CHUNK_LENGTH
        ):
            length *= 2
        if warm_up > MAX_SHORT_WARM_UP:
            warm_up = max(warm_up, length // CHUNK_PER_WARM_UP)
        self.records.allocate_chunks(warm_up, length, self.has_backward)
        self.group_size = max(GROUP_CELLS // (m * length * MAX_LANES), 1) * MAX_LANES
        cdef Py_ssize_t n_groups = (self.records.n_chunks - 1) // self.group_size + 1
        self.summaries, self.end_counts = [None] * n_groups, np.zeros((2, m))
        self.products = np.zeros((n_groups * self.counts_edges, m, m))

        run_groups(self, range(n_groups), True)
        stale_groups = correct_boundaries(self, FORWARD)
        if self.has_backward:
            run_groups(self, sorted(stale_groups | correct_boundaries(self, BACKWARD)), False)
        if has_failed(self.records) or (self.has_backward and not are_backward_columns_consistent(self.records)):
            return False
        self.log_z = sum_gains(self.records)
        self.edge_counts = self.products.sum(axis=0) * copy_matrix(self.records.weights[<int>BACKWARD], m, m)
        return True

    cdef SumWorker acquire_worker(self):
        return self.idle_workers.pop() if self.idle_workers else SumWorker(self.records)

    def run_task(self, bint speculates, groups):
        cdef SumWorker worker = self.acquire_worker()
        for group in groups:
            if not has_failed(self.records):
                run_group(self, worker, group, speculates)
        self.idle_workers.append(worker)


cdef Py_ssize_t choose_warm_up(ChunkedSums self) except -1:
    """Return a warm-up that suffices at most positions, or 0 if the recursion forgets too slowly."""
    cdef Py_ssize_t n = self.records.trellis.length, first = 0, i
    cdef Py_ssize_t limit = min(n // POSITIONS_PER_PROBE_STEP, MAX_WARM_UP // WARM_UP_MARGIN)
    cdef Py_ssize_t starts[PROBE_COUNT]
    cdef Py_ssize_t lengths[PROBE_COUNT]
    cdef SumWorker worker = self.acquire_worker()
    for i in range(PROBE_COUNT):
        starts[i] = (2 * i + 1) * n // (2 * PROBE_COUNT) & -LOG_PERIOD
    while first < PROBE_COUNT:
        with nogil:
            worker.measure_coalescence(&starts[first], worker.reader.n_lanes, limit, &lengths[first])
        first += worker.reader.n_lanes
    self.idle_workers.append(worker)
    measured = sorted([lengths[i] for i in range(PROBE_COUNT) if lengths[i] <= limit])
    if len(measured) < PROBE_COUNT - MAX_FAILED_PROBES:
        return 0
    # The longest probe, since too short a warm-up costs serial recomputation; but an outlier counts only in part.
    cdef Py_ssize_t length = min(max(measured), 2 * measured[PROBE_COUNT - 1 - MAX_FAILED_PROBES])
    return (WARM_UP_MARGIN * length + WARM_UP_STEP - 1) // WARM_UP_STEP * WARM_UP_STEP


cdef int run_groups(ChunkedSums self, groups, bint speculates) except -1:
    """Give each task consecutive groups, which share blocks of computed scores."""
    cdef Py_ssize_t count = len(groups)
    cdef Py_ssize_t cells = count * self.group_size * self.records.chunk_length * self.records.n_states
    cdef Py_ssize_t n_threads = min(get_thread_budget(), max(cells // MIN_CELLS_PER_THREAD, 1))
    cdef Py_ssize_t n_tasks = min(count, TASKS_PER_THREAD * n_threads if n_threads > 1 else 1)
    tasks = [groups[count * task // n_tasks:count * (task + 1) // n_tasks] for task in range(n_tasks)]
    list(ordered_map(partial(self.run_task, speculates), tasks, n_threads))
    return 0


cdef int run_group(ChunkedSums self, SumWorker worker, Py_ssize_t group, bint speculates) except -1:
    cdef Py_ssize_t m = self.records.n_states, first = group * self.group_size
    cdef Py_ssize_t stop = min(first + self.group_size, self.records.n_chunks)
    cdef Py_ssize_t start = get_chunk_start(self.records, first), length = get_chunk_start(self.records, stop) - start
    cdef double* cells = NULL
    cdef double* products = NULL
    if self.output is not None:
        cells = <double*>get_data_pointer(self.output) + start * m
    elif self.summarize is not None:
        if worker.posteriors is None:
            worker.posteriors = np.empty(((self.group_size + 1) * self.records.chunk_length, m))
        cells = <double*>get_data_pointer(worker.posteriors)
    if self.counts_edges:
        products = <double*>get_data_pointer(self.products) + group * m * m
        memset(products, 0, m * m * sizeof(double))
    with nogil:
        worker.run_chunks(first, stop, speculates, cells, products)
    if self.summarize is None or has_failed(self.records):
        return 0
    if not first:
        self.end_counts[0] = worker.posteriors[0]
    if stop == self.records.n_chunks:
        self.end_counts[1] = worker.posteriors[length - 1]
    self.summaries[group] = self.summarize(start, worker.posteriors[:length])
    return 0


cdef set correct_boundaries(ChunkedSums self, Direction direction):
    """Replace each entering column that differs from its neighbour's leaving one. Return the groups that changed."""
    cdef ChunkRecords records = self.records
    cdef Py_ssize_t m = records.n_states, step = 1 if direction == FORWARD else -1, chunk, i
    cdef SumWorker worker = self.acquire_worker()
    cdef const double* expected
    cdef set groups = set()
    with nogil:
        for i in range(1, records.n_chunks):
            if has_failed(records):
                break
            chunk = i if direction == FORWARD else records.n_chunks - 1 - i
            expected = records.leaving[<int>direction] + (chunk - step) * m
            if are_parallel(expected, records.entering[<int>direction] + chunk * m, m, 1):
                continue
            memcpy(records.entering[<int>direction] + chunk * m, expected, m * sizeof(double))
            if direction == FORWARD:
                worker.run_chunks(chunk, chunk + 1, False, NULL, NULL)
            else:
                worker.repeat_backward(chunk)
            with gil:
                groups.add(chunk // self.group_size)
    self.idle_workers.append(worker)
    return groups


cdef bint are_backward_columns_consistent(ChunkRecords records) noexcept:
    """`repeat_backward` does not check for underflow, so its columns are compared with those of the full pass."""
    cdef Py_ssize_t m = records.n_states, chunk
    cdef const double* leaving = records.leaving[<int>BACKWARD]
    for chunk in range(records.n_chunks - 1):
        if not are_parallel(leaving + (chunk + 1) * m, records.entering[<int>BACKWARD] + chunk * m, m, 1):
            return False
    return True


cdef object copy_matrix(const double* cells, Py_ssize_t n_rows, Py_ssize_t n_columns):
    matrix = np.empty((n_rows, n_columns))
    memcpy(get_data_pointer(matrix), cells, n_rows * n_columns * sizeof(double))
    return matrix


cdef double sum_gains(ChunkRecords records) except? -1:
    gains = copy_matrix(records.gains, records.n_chunks, 4)
    mantissas, exponents = np.frexp(gains[:, 0])
    exponent = (exponents - 1 + gains[:, 1]).sum()
    shifts = gains[:, 2:].ravel().tolist()
    return math.fsum([records.log_scale, exponent * M_LN2, *log(2 * mantissas).tolist(), *shifts])


cdef int sum_columns(posteriors, const int32_t* indices, double weight, out) except -1:
    cdef Py_ssize_t count = posteriors.shape[0], m = posteriors.shape[1], width = out.shape[1], t, j
    cdef const double* source = <double*>get_data_pointer(posteriors)
    cdef double* target = <double*>get_data_pointer(out)
    with nogil:
        if indices == NULL:
            for t in range(count * m):
                target[t] = weight * source[t]
        else:
            memset(target, 0, count * width * sizeof(double))
            for t in range(count):
                for j in range(m):
                    target[t * width + indices[j]] += weight * source[t * m + j]
    return 0
