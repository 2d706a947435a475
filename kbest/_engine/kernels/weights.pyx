"""Converts a graph's weights to a semiring and packs them in a layout; see weights.pxd."""

from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from kbest._engine.kernels.plan cimport PANEL, Plan, TransitionLayout, build_label_plan
from kbest._engine.support.interrupts cimport check_interrupt, poll_interrupt
from kbest._engine.support.logarithm cimport compute_log
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.predecessors cimport PredecessorLists, append_boundary_rows
from kbest._engine.trellis.scores cimport MIN_LINEAR_LOG

import numpy as np

from kbest._engine.support.cpu import LANES
from kbest._engine.trellis.graph import copy_with_weights

cdef double SLOW_DECAY_THRESHOLD = 1e-8
cdef double MAX_LOG_GROWTH = 1e-4  # per step, of a graph that counts as normalized


cdef class CompiledGraph:
    """The per-graph cache of the kernels. Each entry is built on first use."""

    cdef dict layouts  # by direction; shared by graphs that differ only in their weights. None if not needed
    cdef dict packed_weights
    cdef object growth
    cdef Plan label_plan

    def __cinit__(self, dict layouts):
        self.layouts, self.packed_weights = layouts, {}


cdef CompiledGraph get_compiled(Graph graph):
    if graph.compiled is None:
        graph.compiled = CompiledGraph({})
    return graph.compiled


cdef PackedWeights get_packed_weights(Graph graph, Semiring semiring, bint backward):
    cdef dict packed_weights = get_compiled(graph).packed_weights
    key = 2 * semiring + backward
    return packed_weights.get(key) or packed_weights.setdefault(key, PackedWeights(graph, semiring, backward))


cdef Plan get_label_plan(Graph graph, Py_ssize_t n_labels):
    if get_compiled(graph).label_plan is None:
        get_compiled(graph).label_plan = build_label_plan(graph, n_labels)
    return get_compiled(graph).label_plan


def reweight_graph(Graph graph, weights, start, end):
    """Return `graph` with new weights, as `copy_with_weights` does. It shares the existing layout."""
    cdef Graph clone = copy_with_weights(graph, weights, start, end)
    clone.compiled = CompiledGraph(get_compiled(graph).layouts)
    return clone


def overwrite_probabilities(Graph graph, probabilities, bint has_end):
    """Set the weights of a private, constant graph without silent states in place, and repack them.

    `probabilities` concatenates the float64 starts, edges and ends; the ends apply only with `has_end`. Return False if
    an edge's probability is 0, in which case the graph is invalid until the next call.
    """
    cdef PredecessorLists lists = graph.buffers[0]
    cdef Py_ssize_t m = graph.n_states, i
    if len(probabilities) != 2 * m + graph.n_edges or graph.n_silent or graph.varying:
        raise ValueError(f"{len(probabilities)} probabilities cannot overwrite this graph's weights")
    cdef const double* values = <double*>get_data_pointer(probabilities)
    for i in range(graph.n_edges):
        if not values[m + i] > 0:
            return False
        lists.weight[i] = compute_log(values[m + i])
    for i in range(m):
        lists.start[i] = compute_log(values[i])
        if has_end:
            lists.end[i] = compute_log(values[m + graph.n_edges + i])
    append_boundary_rows(lists)
    cdef CompiledGraph compiled = get_compiled(graph)
    cdef PackedWeights packed
    compiled.growth = None
    for packed in compiled.packed_weights.values():
        packed.underflows = False
        fill_ends(packed, graph)
        fill_weights(packed, graph)
    return True


def skip_layout(Graph graph):
    """Disable the SIMD layout of a graph that is used only in banded trellises."""
    graph.compiled = CompiledGraph(None)


cdef class PackedWeights:
    def __init__(self, Graph forward, Semiring semiring, bint backward, Py_ssize_t first_target=0):
        """States below `first_target`, a multiple of LANES, are read but never written."""
        cdef Py_ssize_t lanes = LANES, j
        self.semiring, self.backward = semiring, backward
        self.n_states, self.n_edges, self.stride = forward.n_states, forward.n_edges, forward.stride
        self.zero = 0 if semiring == SUM_PRODUCT else -INFINITY
        for j in range(lanes):
            self.edge_padding[j] = 0 if j < self.n_edges % lanes else -INFINITY
        fill_ends(self, forward)
        if (layouts := get_compiled(forward).layouts) is None:
            return
        self.layout = layouts.get(backward)
        if self.layout is None:
            self.layout = layouts.setdefault(backward, TransitionLayout(forward, backward, first_target))
            check_interrupt()
        cdef bint slow = semiring == LOG_SUM or forward.varying
        self.column_ns = 5 + (self.layout.n_weights + self.stride) * (4 if slow else 1) // 2
        if not forward.varying:
            fill_weights(self, forward)

    def __dealloc__(self):
        release_array(self.weights)
        release_array(self.tile_extremes)
        release_array(self.square)
        release_array(self.prologue)
        release_array(self.entry)
        release_array(self.exit)


cdef double find_shift(const double* logs, Py_ssize_t count) noexcept:
    cdef double largest = -INFINITY
    cdef Py_ssize_t i
    for i in range(count):
        largest = max(largest, logs[i])
    return largest if largest > -INFINITY else 0


cdef inline double exponentiate(double exponent) noexcept:
    return exp(exponent) if exponent > MIN_LINEAR_LOG else 0


cdef double compute_log_growth(Graph forward, double* total) except? -1:
    """Return the log of the maximum total weight leaving one state. `total`, (m,), is scratch."""
    if not forward.n_edges:
        return 0
    memset(total, 0, forward.n_states * sizeof(double))
    cdef double largest = find_shift(forward.weight, forward.n_edges)
    cdef Py_ssize_t e, estimated_ns = 0
    for e in range(forward.n_edges):
        total[forward.source[e]] += exponentiate(forward.weight[e] - largest)
        poll_interrupt(&estimated_ns, 10)
    return largest + log(find_shift(total, forward.n_states))


cdef object shift_emitting_edges(PackedWeights packed, Graph forward):
    """Set `step_shift` and `unbounded` for a graph with silent states. Return the shifted log weights, or None.

    A step can take any number of edges, but exactly one into an emitting state, so only those are shifted. Paths must
    start in emitting states, since the backward pass would otherwise include one more such edge.
    """
    cdef double growth = packed.step_shift
    packed.unbounded, packed.step_shift = growth > MAX_LOG_GROWTH, 0
    if not packed.unbounded:
        return None
    arrays = forward.arrays
    start_labels = arrays.label[arrays.start > -INFINITY]
    if not len(start_labels) or start_labels.min() < 0:
        return None
    log_weights = arrays.weights - growth * (arrays.label[arrays.targets] >= 0)
    if np.bincount(arrays.sources, np.exp(log_weights.clip(MIN_LINEAR_LOG, 1))).max() > exp(MAX_LOG_GROWTH):
        return None
    packed.unbounded, packed.step_shift = False, growth
    return log_weights


cdef object compute_linear_weights(PackedWeights packed, Graph forward):
    """Return the shifted weight of each edge for SUM_PRODUCT, and set the fields of `packed` that describe them."""
    weights = np.empty(max(forward.n_edges, forward.n_states))
    cdef double* weight = <double*>get_data_pointer(weights)
    if get_compiled(forward).growth is None:
        get_compiled(forward).growth = compute_log_growth(forward, weight)
    packed.step_shift = get_compiled(forward).growth
    log_weights = shift_emitting_edges(packed, forward) if forward.n_silent else None
    cdef const double* log_weight = forward.weight if log_weights is None else <double*>get_data_pointer(log_weights)
    cdef double shift = 0 if forward.n_silent else packed.step_shift
    cdef double min_weight = 1
    cdef Py_ssize_t m = forward.n_states, e, estimated_ns = 0
    for e in range(forward.n_edges):  # overflows only if unbounded, in which case the weights are unused
        weight[e] = exponentiate(log_weight[e] - shift)
        min_weight = min(min_weight, weight[e])
        poll_interrupt(&estimated_ns, 10)
    packed.underflows |= min_weight == 0
    packed.decays_slowly = forward.n_edges == m * m and not forward.n_silent and min_weight > SLOW_DECAY_THRESHOLD
    return weights


cdef int fill_weights(PackedWeights packed, Graph forward) except -1:
    cdef Py_ssize_t m = packed.n_states, stride = packed.stride, i, j, e
    cdef const int32_t* edge_index = packed.layout.edge_index
    cdef double zero = packed.zero
    linear = compute_linear_weights(packed, forward) if packed.semiring == SUM_PRODUCT else None
    cdef const double* weight = forward.weight if linear is None else <double*>get_data_pointer(linear)
    reserve_capacity(&packed.weights, packed.layout.n_weights, sizeof(double))
    for i in range(packed.layout.n_weights):
        packed.weights[i] = weight[edge_index[i]] if edge_index[i] >= 0 else zero
    if packed.semiring == MAX_PLUS and packed.layout.n_tiles:
        fill_tile_extremes(packed)
    if packed.layout.emitting is None and m <= MAX_SQUARE_STATES and not forward.n_silent:
        reserve_capacity(&packed.square, m * stride, sizeof(double))
        for i in range(m * stride):
            packed.square[i] = zero
        for j in range(m):
            for e in range(forward.indptr[j], forward.indptr[j + 1]):
                i = forward.source[e]
                packed.square[i * stride + j if packed.backward else j * stride + i] = weight[e]
    return 0


cdef int fill_tile_extremes(PackedWeights packed) except -1:
    cdef Py_ssize_t lanes = LANES, row, index, j
    cdef const double* weights = packed.weights + packed.layout.panel_offset
    cdef double lowest, highest
    reserve_capacity(&packed.tile_extremes, 2 * lanes * packed.layout.n_tiles, sizeof(double))
    for row in range(lanes * packed.layout.n_tiles):
        lowest, highest, index = INFINITY, -INFINITY, row + row // lanes * lanes
        for j in range(row * PANEL * lanes, (row + 1) * PANEL * lanes):
            lowest, highest = min(lowest, weights[j]), max(highest, weights[j])
        packed.tile_extremes[index], packed.tile_extremes[index + lanes] = lowest, highest
    return 0


cdef void to_semiring(PackedWeights packed, double* logs, Py_ssize_t count, double shift) noexcept:
    cdef Py_ssize_t i
    for i in range(count if packed.semiring == SUM_PRODUCT else 0):
        packed.underflows |= -INFINITY < logs[i] - shift <= MIN_LINEAR_LOG
        logs[i] = exponentiate(logs[i] - shift)


cdef double compute_initial_score(PackedWeights packed, Graph graph, Py_ssize_t state) noexcept:
    cdef Py_ssize_t row = graph.n_states + state, e
    cdef double best = -INFINITY, total = 0
    for e in range(graph.indptr[row], graph.indptr[row + 1]):
        best = max(best, packed.prologue[graph.source[e]] + graph.weight[e])
    if packed.semiring == MAX_PLUS or best == -INFINITY:
        return best
    for e in range(graph.indptr[row], graph.indptr[row + 1]):
        total += exp(packed.prologue[graph.source[e]] + graph.weight[e] - best)
    return best + log(total)


cdef int fill_ends(PackedWeights packed, Graph forward) except -1:
    cdef Graph graph = forward.get_reversed() if packed.backward and forward.n_silent else forward
    cdef PredecessorLists lists = forward.buffers[0]
    cdef const double* start = lists.end if packed.backward else lists.start
    cdef const double* end = lists.start if packed.backward else lists.end
    cdef Py_ssize_t m = graph.n_states, j
    reserve_capacity(&packed.prologue, m + 1, sizeof(double))
    reserve_capacity(&packed.entry, packed.stride, sizeof(double))
    reserve_capacity(&packed.exit, packed.stride, sizeof(double))
    cdef double* prologue = packed.prologue
    cdef double* entry = packed.entry
    for j in range(m):
        prologue[j], entry[j] = -INFINITY, 0.0 + start[j]
    prologue[m] = 0
    memcpy(packed.exit, end, m * sizeof(double))
    for j in range(m, packed.stride):
        entry[j] = packed.exit[j] = -INFINITY
    for j in range(graph.n_silent):
        prologue[graph.silent_order[j]] = compute_initial_score(packed, graph, graph.silent_order[j])
    for j in range(m if graph.n_silent else 0):
        entry[j] = -INFINITY if graph.rank[j] else compute_initial_score(packed, graph, j)
    if packed.semiring == MAX_PLUS:
        return 0
    packed.entry_shift, packed.exit_shift = find_shift(packed.entry, m), find_shift(packed.exit, m)
    to_semiring(packed, packed.entry, packed.stride, packed.entry_shift)
    to_semiring(packed, packed.exit, packed.stride, packed.exit_shift)
    return 0
