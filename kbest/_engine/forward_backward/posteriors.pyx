"""The posterior probabilities of states and of labels."""

from libc.math cimport INFINITY, isfinite
from libc.stdint cimport int32_t
from libc.string cimport memset

from kbest._engine.forward_backward.chunked_sums cimport MIN_CHUNKED_LENGTH, compute_chunked_sums, sum_columns
from kbest._engine.forward_backward.forward cimport ForwardBackward
from kbest._engine.kernels.failure cimport diagnose_failure
from kbest._engine.kernels.interface cimport ColumnBlock
from kbest._engine.kernels.lanes.batcher cimport POSTERIORS, LaneBatcher
from kbest._engine.kernels.weights cimport SUM_PRODUCT, get_label_plan
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.expanded cimport count_model_states, is_expanded, sum_by_model_state
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk
from kbest._engine.trellis.rows cimport RowView
from kbest._engine.trellis.scores cimport RowIndex
from kbest._engine.trellis.trellis cimport Trellis, Window, get_window

import numpy as np

from kbest._engine.kernels.band import has_bandable_input, prune_for_posteriors
from kbest._support.limits import require_memory

cdef object empty = np.empty


cdef class Posteriors(ForwardBackward):
    def __dealloc__(self):
        release_array(self.results)
        release_array(self.sums)

    cdef int bind_label_plan(self, Graph graph) except -1:
        self.plan_graph, self.label_plan = graph, get_label_plan(graph, self.width)
        return reserve_capacity(&self.sums, 2 * self.label_plan.n_blocks * self.label_plan.lanes, sizeof(double))

    cdef int bind_labels(self, Trellis trellis) except -1:
        self.by_label, self.width = True, trellis.base.n_labels
        self.table.bind_graph(trellis.graph, SUM_PRODUCT)
        self.backward.bind_graph(trellis.graph, SUM_PRODUCT, True)
        return self.bind_label_plan(trellis.graph)

    cdef int fill_label_posteriors(self, Trellis trellis, double* out) except -1 nogil:
        reserve_capacity(&self.results, 1, sizeof(double*))
        self.results[0] = out
        self.compute_input(trellis, 0)
        if self.results[0] == NULL:
            with gil:
                raise diagnose_failure(trellis)
        return 0

    cdef int compute_input(self, Trellis trellis, Py_ssize_t index) except -1 nogil:
        if self.by_label and trellis.windows == NULL and self.plan_graph is not trellis.graph:
            with gil:
                self.bind_label_plan(trellis.graph)
        # The result array stores the forward columns, and each is read before its posteriors overwrite it.
        if not self.by_label and trellis.graph.origin == NULL and trellis.windows == NULL and not is_expanded(trellis):
            self.table.external_columns = self.results[index]
        cdef double log_z = self.run_forward_backward(trellis, index, False)
        if log_z == INFINITY:
            log_z = self.run_forward_backward(trellis, index, True)
        self.table.external_columns = NULL
        if not isfinite(log_z):
            self.results[index] = NULL
        return 0

    cdef int consume_block(self, Trellis trellis, Py_ssize_t index, ColumnBlock* block) except -1 nogil:
        cdef Py_ssize_t stride = block.stride, width = self.width, i, j
        cdef double* row = self.results[index] + (block.start + block.count - 1) * width
        if trellis.windows == NULL and self.by_label:
            self.backward.kernels.sum_labels(self.label_plan, stride, block, width, self.sums, self.results[index])
            return 0
        if is_expanded(trellis):
            for i in range(block.count):
                sum_by_model_state(trellis, block.pre_emission + i * stride, row - i * width)
            return 0
        if trellis.windows == NULL and trellis.graph.origin == NULL:
            self.backward.kernels.copy_rows(block.pre_emission, stride, row, -width, block.count, width)
            return 0
        cdef Window window = get_window(trellis, block.start)
        cdef const int32_t* column = trellis.graph.label if self.by_label else trellis.graph.origin
        for i in range(block.count):
            memset(row, 0, width * sizeof(double))
            for j in range(window.low, window.high):
                if not trellis.graph.rank[j]:
                    row[j if column == NULL else column[j]] += block.pre_emission[i * stride + j - window.left]
            row -= width
        return 0

    cdef void set_output_buffers(self, LaneBatcher batcher) noexcept nogil:
        cdef Py_ssize_t lane
        batcher.batch.width = self.width
        batcher.batch.label = batcher.inputs.representative.graph.label if self.by_label else NULL
        for lane in range(batcher.n_occupied):
            batcher.batch.results[lane] = RowView(
                self.results[batcher.lane_inputs[lane]], RowIndex(NULL, NULL, NULL), 0, batcher.batch.lengths[lane],
                self.width,
            )


cdef bint run_chunked_passes(Trellis trellis, result, bint by_label) except -1:
    """Write the posteriors of a long input to `result`. Return False if it needs the sequential passes."""
    if not by_label:
        return compute_chunked_sums(trellis, result, None, False) is not None

    def write_labels(start, posteriors):
        sum_columns(posteriors, trellis.graph.label, 1, result[start:start + len(posteriors)])

    return compute_chunked_sums(trellis, None, write_labels, False) is not None


def compute_chunk_posteriors(InputChunk inputs, bint by_label):
    """Return the posteriors of each input. Failures go to `inputs.errors`."""
    if inputs.representative is None:
        return [None] * inputs.count
    cdef Posteriors passes = Posteriors()
    cdef list results = []
    cdef Py_ssize_t index
    passes.by_label = by_label
    passes.width = inputs.representative.base.n_labels if by_label else count_model_states(inputs.representative)
    require_memory(8.0 * passes.width * inputs.positions, 'use by="label", or split the input')
    originals = dict(inputs.get_trellises()) if has_bandable_input(inputs) else {}
    if originals:
        inputs.replace(prune_for_posteriors)
    reserve_capacity(&passes.results, inputs.count, sizeof(double*))
    for index in range(inputs.count):
        results.append(empty((inputs.items[index].length, passes.width)))
        passes.results[index] = <double*>get_data_pointer(results[index])
        if inputs.items[index].length >= MIN_CHUNKED_LENGTH:
            inputs.items[index].done = run_chunked_passes(<Trellis>inputs.get_trellis(index), results[index], by_label)
    cdef LaneBatcher batcher = passes.create_lane_batcher(inputs, POSTERIORS)
    with nogil:
        passes.run_lane_batches(batcher, NULL, NULL)
        for index in range(inputs.count):
            if not inputs.items[index].done:
                passes.compute_input(<Trellis>inputs.get_trellis(index), index)
    for index in range(inputs.count):
        if passes.results[index] == NULL and inputs.items[index].length:
            inputs.errors[index] = diagnose_failure(originals.get(index) or <Trellis>inputs.get_trellis(index))
    return results


def compute_posteriors(Trellis trellis, bint by_label):
    cdef InputChunk inputs = InputChunk()
    inputs.add(trellis)
    posteriors = compute_chunk_posteriors(inputs, by_label)[0]
    if inputs.errors:
        raise inputs.errors.pop(0)
    return posteriors


def compute_cell_posteriors(Trellis trellis):
    """(m,) for a banded trellis in which each state belongs to one position."""
    cdef Posteriors passes = Posteriors()  # with a width of 0, all positions share one row
    posteriors = np.zeros(trellis.graph.n_states)
    reserve_capacity(&passes.results, 1, sizeof(double*))
    passes.results[0] = <double*>get_data_pointer(posteriors)
    with nogil:
        passes.compute_input(trellis, 0)
    if passes.results[0] == NULL:
        raise diagnose_failure(trellis)
    return posteriors
