"""The expected counts of a model's starts, edges and ends: the E step of training, and the gradient of log Z."""

from libc.math cimport INFINITY, exp, isnan, log
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.forward_backward.chunked_sums cimport MIN_CHUNKED_LENGTH, ChunkedSums, compute_chunked_sums
from kbest._engine.forward_backward.edge_probabilities cimport compute_edge_probabilities
from kbest._engine.forward_backward.emission_counts cimport EmissionCounts
from kbest._engine.forward_backward.forward cimport ForwardBackward
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.interface cimport ColumnBlock
from kbest._engine.kernels.lanes.batcher cimport COUNTS, LaneBatcher
from kbest._engine.kernels.plan cimport MAX_LANES
from kbest._engine.kernels.table cimport get_column
from kbest._engine.kernels.weights cimport SUM_PRODUCT, PackedWeights, get_packed_weights
from kbest._engine.support.memory cimport release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.large_scores cimport has_large_cell
from kbest._engine.trellis.scores cimport ColumnMap
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, Window, get_incoming_edges

from functools import partial

from kbest._engine.forward_backward.emission_counts import ScoreGradients
from kbest._engine.kernels.band import has_bandable_input, prune_for_posteriors
from kbest._engine.kernels.weights import overwrite_probabilities, reweight_graph
from kbest._engine.trellis.reader import ScoreReader

include "../support/arrays.pxi"

cdef object zeros = np.zeros


cdef class EdgeCounts(ForwardBackward):
    cdef Graph graph
    cdef EmissionCounts emissions
    cdef Py_ssize_t first  # the index of the current chunk's first input
    cdef const double* weights  # of its inputs
    cdef object counts  # the result: the counts of the starts, the edges and the ends, concatenated
    cdef double* edges  # the result's edges: (E,) in CSR order, or rows of E if the weights vary by step
    cdef const int64_t* row_offsets  # in that case, the first row of each input
    cdef double* packed_edges  # edge counts in the layout of the packed weights
    cdef double* pairs  # (m, m, lanes) edge counts from lane batches, without the edge weight factor
    cdef double* ends  # (2, stride) posteriors of the first position and of the last
    cdef double* scratch
    cdef Py_ssize_t size, packed_size, lanes  # the lengths of `counts` and `packed_edges`, and the last axis of `pairs`

    def __init__(self, Graph graph, EmissionCounts emissions, step_rows):
        cdef Py_ssize_t row_count = 1
        self.graph, self.emissions = graph, emissions
        if graph.varying:
            self.row_offsets = <int64_t*>get_data_pointer(step_rows)
            row_count = self.row_offsets[len(step_rows) - 1]
            reserve_capacity(&self.scratch, graph.n_edges + MAX_LANES, sizeof(double))
        else:
            self.packed_size = get_packed_weights(graph, SUM_PRODUCT, False).layout.n_weights
        self.size = 2 * graph.n_states + row_count * graph.n_edges

    def __dealloc__(self):
        release_array(self.packed_edges)
        release_array(self.pairs)
        release_array(self.ends)
        release_array(self.scratch)

    cdef object count_chunks(self, list chunks, const double* weights, double* log_z_values, Py_ssize_t input_count):
        """Return new `counts`."""
        cdef bytearray flags = bytearray(input_count)
        cdef uint8_t* use_log_space = flags
        cdef bint is_valid
        # The need for log space is detected only after an input has added to the counts, so all inputs restart.
        while True:
            self.counts, self.first, self.lanes, is_valid = zeros(self.size), 0, 0, True
            self.edges = <double*>get_data_pointer(self.counts) + self.graph.n_states
            allocate_zeros(&self.packed_edges, self.packed_size)
            allocate_zeros(&self.ends, 2 * self.graph.stride)
            for inputs in chunks:
                is_valid &= self.add_chunk(
                    inputs, weights + self.first, log_z_values + self.first, use_log_space + self.first
                )
            if is_valid:
                return self.collect_counts()
            self.emissions.restart()

    cdef bint add_chunk(
        self, InputChunk inputs, const double* weights, double* log_z_values, uint8_t* use_log_space
    ) except -1:
        """Count a chunk. Return False if an input invalidated the counts; `use_log_space` then marks it."""
        cdef bint has_bands = has_bandable_input(inputs)
        if has_bands:
            inputs.replace(prune_for_posteriors)
            reserve_capacity(&self.scratch, self.graph.n_states, sizeof(double))
        cdef LaneBatcher batcher = (
            self.create_lane_batcher(inputs, COUNTS) if self.emissions.supports_lanes else LaneBatcher()
        )
        cdef bint is_valid = True
        cdef Py_ssize_t index
        if batcher.n_pending and not self.lanes:
            self.lanes = batcher.lanes
            allocate_zeros(&self.pairs, self.graph.n_states * self.graph.n_states * self.lanes)
        self.weights = weights
        for index in range(inputs.count):
            inputs.items[index].done = (
                inputs.items[index].length >= MIN_CHUNKED_LENGTH and not use_log_space[index]
                and self.add_long_input(<Trellis>inputs.get_trellis(index), index, log_z_values + index)
            )
        with nogil:
            self.run_lane_batches(batcher, weights, log_z_values)
            for index in range(inputs.count):
                if not inputs.items[index].done:
                    log_z_values[index] = self.run_forward_backward(
                        <Trellis>inputs.get_trellis(index), index, use_log_space[index] or has_bands
                    )
                    if log_z_values[index] == INFINITY and not use_log_space[index]:
                        is_valid, use_log_space[index] = False, True
        for index in range(inputs.count):
            if isnan(log_z_values[index]):
                inputs.errors[index] = diagnose_failure(<Trellis>inputs.get_trellis(index))
        inputs.add_score_offsets(log_z_values)
        self.first += inputs.count
        return is_valid

    cdef bint add_long_input(self, Trellis trellis, Py_ssize_t index, double* log_z) except -1:
        """Count one input in chunks. Return False, with nothing counted, if it needs the sequential passes."""
        if not self.emissions.supports_intervals(trellis):
            return False
        cdef double weight = self.weights[index]
        cdef ChunkedSums sums = compute_chunked_sums(
            trellis, None, partial(self.emissions.summarize_interval, trellis, self.first + index, weight), True
        )
        if sums is None:
            self.emissions.discard_intervals(trellis, self.first + index)
            return False
        for summary in sums.summaries:
            self.emissions.add_summary(summary)
        cdef const double* pairs = <double*>get_data_pointer(sums.edge_counts)
        cdef const double* ends = <double*>get_data_pointer(sums.end_counts)
        cdef Graph graph = self.graph
        cdef Py_ssize_t m = graph.n_states, j, e
        for j in range(m):
            for e in range(graph.indptr[j], graph.indptr[j + 1]):
                self.edges[e] += weight * pairs[graph.source[e] * m + j]
            self.ends[j] += weight * ends[j]
            self.ends[graph.stride + j] += weight * ends[m + j]
        log_z[0] = sums.log_z
        return True

    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil:
        cdef Py_ssize_t stride = self.table.stride, j
        cdef double weight = self.weights[index]
        if trellis.windows != NULL:
            self.count_window(trellis, block, weight)
            return self.emissions.add_block(self.backward.kernels, trellis, self.first + index, block, weight)
        if not block.start:
            for j in range(stride):
                self.ends[j] += weight * block.pre_emission[(block.count - 1) * stride + j]
        if block.start + block.count == trellis.length:
            for j in range(stride):
                self.ends[stride + j] += weight * block.pre_emission[j]
        if self.graph.varying:
            self.backward.kernels.count_steps(
                self.table.driver.packed, trellis, block, weight, self.scratch,
                self.edges + self.row_offsets[self.first + index] * self.graph.n_edges,
            )
        else:
            self.backward.kernels.count_edges(self.table.driver.packed, trellis, block, weight, self.packed_edges)
        return self.emissions.add_block(self.backward.kernels, trellis, self.first + index, block, weight)

    cdef int count_window(self, Trellis trellis, const ColumnBlock* block, double weight) except -1 nogil:
        """Distribute the posteriors of one position of a banded trellis over their incoming edges."""
        cdef Py_ssize_t t = block.start, j, e
        cdef Window window = trellis.windows[t]
        cdef EdgeList edges
        cdef double count
        for j in range(window.low, window.high):
            count = weight * block.pre_emission[j - window.left]
            if t == trellis.length - 1:
                self.ends[self.graph.stride + j] += count
            if not t:
                self.ends[j] += count
            elif count:
                edges = get_incoming_edges(trellis, t, j)
                compute_edge_probabilities(edges, get_column(self.table, trellis, t - 1), self.scratch)
                for e in range(edges.count):
                    self.edges[self.graph.indptr[j] + e] += count * self.scratch[e]
        return 0

    cdef void set_output_buffers(self, LaneBatcher batcher) noexcept nogil:
        self.emissions.set_output_buffers(batcher, self.first)

    cdef void consume_batch(self, LaneBatcher batcher) noexcept nogil:
        self.backward.kernels.add_lane_counts(batcher.packed, &batcher.batch, self.pairs, self.ends)

    cdef object collect_counts(self):
        cdef Graph graph = self.graph
        cdef Py_ssize_t m = graph.n_states, size = self.size, i, j, e
        cdef double total
        memcpy(self.edges - m, self.ends, m * sizeof(double))
        memcpy(self.edges + size - 2 * m, self.ends + graph.stride, m * sizeof(double))
        if graph.varying:
            return self.counts
        cdef PackedWeights packed = get_packed_weights(graph, SUM_PRODUCT, False)
        cdef const int32_t* edge_index = packed.layout.edge_index
        for i in range(packed.layout.n_weights):
            if edge_index[i] >= 0:
                self.edges[edge_index[i]] += self.packed_edges[i]
        for j in range(m if self.lanes else 0):
            for e in range(graph.indptr[j], graph.indptr[j + 1]):
                total = 0
                for i in range(self.lanes):
                    total += self.pairs[(graph.source[e] * m + j) * self.lanes + i]
                self.edges[e] += total * exp(graph.weight[e] - packed.step_shift)
        if graph.n_silent:
            backward, edges = graph.get_reversed(), self.counts[m:size - m]
            edges += distribute_start_counts(graph, packed, self.counts[:m])
            edges[backward.order] += distribute_start_counts(
                backward, get_packed_weights(graph, SUM_PRODUCT, True), self.counts[size - m:]
            )
        return self.counts


cdef int allocate_zeros(double** array, Py_ssize_t count) except -1:
    reserve_capacity(array, count, sizeof(double))
    memset(array[0], 0, count * sizeof(double))
    return 0


def count_chunk_expectations(Graph graph, list chunks, weights, EmissionCounts emissions, step_rows=None):
    """Return the concatenated counts of starts, edges and ends, and the log-likelihoods, of error-free `chunks`.

    On a varying graph the edge counts are rows of E, and `step_rows` (int64) holds each input's first row, followed by
    the row count. An input with a loss of precision gets an entry in its chunk's `errors`.
    """
    cdef const double* weight
    cdef double* log_z
    cdef Py_ssize_t count = len(weights)
    log_z_values, weights = create_floats(count, &log_z), read_floats(weights, count, &weight)
    return EdgeCounts(graph, emissions, step_rows).count_chunks(chunks, weight, log_z, count), log_z_values


cdef class RepeatedCounter:
    """Counts the same inputs under changing parameters, and reuses its copy of `graph` and all of its buffers.

    Input i has the rows from `offsets[i]` to `offsets[i + 1]`. `graph` is constant and has no silent states.
    """

    cdef readonly object posteriors  # (n, m), weighted, from the last call
    cdef EdgeCounts edges
    cdef InputChunk inputs
    cdef object score_array, weight_array, log_z_array
    cdef double* scores
    cdef const double* weights
    cdef double* log_z_values
    cdef bint has_end

    def __init__(self, Graph graph, bint has_end, list offsets, weights):
        graph = reweight_graph(graph, graph.arrays.weights, graph.arrays.start, None)
        cdef ColumnMap columns = ColumnMap(graph)
        shape = offsets[len(offsets) - 1], graph.n_states
        self.score_array, self.posteriors, self.has_end = zeros(shape), empty(shape), has_end
        self.scores = <double*>get_data_pointer(self.score_array)
        self.inputs = ScoreReader(graph, columns, None).read_concatenated(self.score_array, offsets)
        self.edges = EdgeCounts(graph, ScoreGradients(columns, self.posteriors, offsets), None)
        self.weight_array = read_floats(weights, len(offsets) - 1, &self.weights)
        self.log_z_array = create_floats(len(offsets) - 1, &self.log_z_values)

    def compute_counts(self, probabilities, scores):
        """Return the counts of `count_chunk_expectations`, and the weighted sum of the log-likelihoods.

        `probabilities` is as for `overwrite_probabilities`, and `scores` is (n, m). Return None for an edge of
        probability 0, a score that is invalid or needs an offset, or an input without a finite log-likelihood.
        """
        cdef Py_ssize_t cell_count = self.inputs.positions * self.edges.graph.n_states, index
        cdef const double* cells
        cdef double total = 0
        scores = read_floats(scores, cell_count, &cells)
        if has_large_cell(&self.inputs.shared.matrix, <const char*>cells, cell_count):
            return None
        if not overwrite_probabilities(self.edges.graph, probabilities, self.has_end):
            return None
        memcpy(self.scores, cells, cell_count * sizeof(double))
        counts = self.edges.count_chunks([self.inputs], self.weights, self.log_z_values, self.inputs.count)
        for index in range(self.inputs.count):
            total += self.weights[index] * self.log_z_values[index]
        return (counts, total) if total > -INFINITY else None


cdef object distribute_start_counts(Graph graph, PackedWeights packed, counts):
    """Return the edge counts of the silent routes to position 0, and reduce `counts` in place to the start counts."""
    edges = np.zeros(graph.n_edges)
    cdef double* edge = <double*>get_data_pointer(edges)
    cdef double* count = <double*>get_data_pointer(counts)
    cdef const double* start = <double*>get_data_pointer(graph.arrays.start)
    cdef Py_ssize_t m = graph.n_states, i, state, e
    cdef double max_score, total
    for i in range(m + graph.n_silent):  # emitting states, then silent ones from last to first
        state = i if i < m else graph.silent_order[m + graph.n_silent - 1 - i]
        if (i < m and graph.rank[state]) or not count[state]:
            continue
        max_score = start[state]
        for e in range(graph.indptr[state], graph.indptr[state + 1]):
            max_score = max(max_score, packed.prologue[graph.source[e]] + graph.weight[e])
        total = exp(start[state] - max_score)
        for e in range(graph.indptr[state], graph.indptr[state + 1]):
            total += exp(packed.prologue[graph.source[e]] + graph.weight[e] - max_score)
        total = max_score + log(total)
        for e in range(graph.indptr[state], graph.indptr[state + 1]):
            edge[e] = count[state] * exp(packed.prologue[graph.source[e]] + graph.weight[e] - total)
            count[graph.source[e]] += edge[e]
        count[state] *= exp(start[state] - total)
    return edges
