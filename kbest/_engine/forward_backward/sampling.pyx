"""Forward filtering, backward sampling from P(path given input), with all samples in lockstep. O(n E + k n).

Sampling without replacement uses Gumbel top-k (Kool, van Hoof and Welling 2019), in its exponential race form. Each
path has an exponential arrival time with its probability as the rate, and the k earliest are the sample, in order. A
suffix's time is the minimum over its paths. At each branch, the sampled edge inherits that time and the others draw
later times; one that is among the k earliest replaces the latest sample.
"""

from libc.math cimport INFINITY, exp, fabs, log, log1p
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from kbest._engine.forward_backward.forward cimport run_forward, run_log_forward
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.kernels.weights cimport LOG_SUM, SUM_PRODUCT
from kbest._engine.pathset cimport PathRun, PathSet, create_path_set, write_state
from kbest._engine.support.heap cimport HeapEntry, sift_down, sift_up
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.graph cimport get_cell_key
from kbest._engine.trellis.rows cimport PositionScores, RowBuffer, get_state_score, read_position_scores
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, get_final_edges, get_incoming_edges

import numpy as np

from kbest._engine.kernels.band import prune_for_distinct_samples, prune_for_posteriors


cdef struct CumulativeEdge:  # an edge into a cell
    double cumulative        # of the probabilities so far; the last is 1
    double log_probability
    double weight
    int64_t source


cdef struct CellEdges:
    int64_t position  # for which its edge distribution was built
    int32_t begin, count


cdef struct Sample:
    double score, partial_score  # summed in two stages, to reduce rounding error on long inputs
    int64_t visit                # its first silent cell so far, or -1
    int32_t state
    bint has_advanced            # it has reached the position being filled in


cdef struct GumbelKey:  # without replacement
    double log_probability, log_time


cdef struct Visit:
    int64_t key, next


cdef class Sampler:
    cdef Trellis trellis
    cdef CheckpointedTable table, upper_table
    cdef PathSet paths     # sample i is written to row i of its pool
    cdef Py_ssize_t k, count, estimated_ns
    cdef uint64_t random_state
    cdef bint has_pending  # a new sample is still at a silent state

    cdef Sample* samples
    cdef GumbelKey* keys
    cdef HeapEntry* heap   # a max-heap of the samples by arrival time
    cdef CellEdges* cells  # (m + 1,) the last is END
    cdef CumulativeEdge* cumulative_edges
    cdef Visit* visits
    cdef RowBuffer rows
    cdef Py_ssize_t n_edges, n_visits

    def __dealloc__(self):
        release_array(self.samples)
        release_array(self.keys)
        release_array(self.heap)
        release_array(self.cells)
        release_array(self.cumulative_edges)
        release_array(self.visits)


cdef inline double draw_uniform(uint64_t* state) noexcept nogil:
    """In (0, 1), by SplitMix64 (Steele, Lea and Flood 2014)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = (state[0] ^ (state[0] >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return (<int64_t>((bits ^ (bits >> 31)) >> 12) + 0.5) * (1.0 / 4503599627370496.0)


cdef inline Py_ssize_t find_upper_bound(
    const double* ascending, Py_ssize_t stride, Py_ssize_t count, double value
) noexcept nogil:
    cdef Py_ssize_t low = 0, half
    while count > 1:
        half = count // 2
        low += half * (ascending[(low + half - 1) * stride] <= value)
        count -= half
    return low


def draw_from_rows(cumulative, rows, bit_generator):
    """For each of `rows` (int32), draw a column index from that row of the `cumulative` weights."""
    drawn = np.empty(len(rows), np.uint8 if cumulative.shape[1] <= 256 else np.uint32)
    cdef const double* table = <double*>get_data_pointer(cumulative)
    cdef const int32_t* row = <int32_t*>get_data_pointer(rows)
    cdef const double* sums
    cdef void* out = get_data_pointer(drawn)
    cdef Py_ssize_t size = cumulative.shape[1], count = len(rows), i, estimated_ns = 0
    cdef int width = drawn.itemsize
    cdef uint64_t random_state = bit_generator.random_raw()
    with nogil:
        for i in range(count):
            sums = table + row[i] * size
            write_state(out, width, i, find_upper_bound(sums, 1, size, draw_uniform(&random_state) * sums[size - 1]))
            poll_interrupt(&estimated_ns, 10)
    return drawn


def sample_paths(Trellis trellis, Py_ssize_t k, bint replace, bit_generator):
    cdef Sampler self = Sampler()
    cdef double log_z
    self.trellis = trellis = prune_for_posteriors(trellis) if replace else prune_for_distinct_samples(trellis, k)
    self.table, self.upper_table, self.rows, self.k = CheckpointedTable(), CheckpointedTable(), RowBuffer(), k
    self.paths, self.random_state = create_path_set(trellis.graph, trellis.length), bit_generator.random_raw()
    self.table.bind_graph(trellis.graph, SUM_PRODUCT if replace else LOG_SUM)
    with nogil:
        if replace:
            log_z = run_forward(self.table, self.upper_table, trellis, 0)
        else:  # the least probable paths may be needed, and scaled sums would lose them
            log_z = run_log_forward(self.table, trellis, 0)
        if log_z > -INFINITY:
            init_samples(self, replace)
            draw_paths(self, replace)
            write_paths(self, replace)
    return self.paths


cdef int init_samples(Sampler self, bint replace) except -1 nogil:
    cdef Py_ssize_t m = self.trellis.graph.n_states, i
    reserve_capacity(&self.paths.pool, self.k, self.trellis.length * self.paths.width)
    reserve_capacity(&self.samples, self.k, sizeof(Sample))
    reserve_capacity(&self.cells, m + 1, sizeof(CellEdges))
    for i in range(m + 1):
        self.cells[i].position = -2
    self.count = self.k if replace else 1
    for i in range(self.count):
        self.samples[i] = Sample(0, 0, -1, m, False)
    if not replace:
        reserve_capacity(&self.keys, self.k, sizeof(GumbelKey))
        reserve_capacity(&self.heap, self.k, sizeof(HeapEntry))
        self.keys[0] = GumbelKey(0, -INFINITY)  # times are relative to the first arrival
        self.heap[0] = HeapEntry(-INFINITY, 0, 0, 0)
    return 0


cdef int draw_paths(Sampler self, bint replace) except -1 nogil:
    cdef Py_ssize_t n = self.trellis.length, t, i
    cdef PositionScores emissions
    cdef Sample* sample
    for t in range(n - 1, -2, -1):  # move every sample to its emitting state at t, and at last to START
        self.n_edges, self.has_pending = 0, True
        while self.has_pending:
            self.has_pending, i = False, 0
            while i < self.count:
                while not self.samples[i].has_advanced:
                    sample_predecessor(self, i, t, replace)
                i += 1
        if t < 0:
            break
        read_position_scores(&emissions, self.rows, self.trellis, t, -n)
        for i in range(self.count):
            sample = self.samples + i
            write_state(self.paths.pool, self.paths.width, i * n + t, sample.state)
            sample.partial_score += get_state_score(&emissions, self.trellis, sample.state)
            sample.has_advanced = False
            if not t & 255:
                sample.score, sample.partial_score = sample.score + sample.partial_score, 0
        poll_interrupt(&self.estimated_ns, 10 * (self.count + self.n_edges))
    return 0


cdef inline int sample_predecessor(Sampler self, Py_ssize_t i, Py_ssize_t t, bint replace) except -1 nogil:
    """Move sample i back by one edge, to column t."""
    cdef CellEdges* cell = self.cells + self.samples[i].state
    if cell.position != t:
        build_edge_distribution(self, self.samples[i].state, t)
    cdef const CumulativeEdge* chosen = self.cumulative_edges + cell.begin
    if cell.count > 1:
        chosen += find_upper_bound(
            &chosen.cumulative, sizeof(CumulativeEdge) // sizeof(double), cell.count, draw_uniform(&self.random_state)
        )
        if not replace:
            branch_sample(self, i, t, cell, chosen)
    return follow_edge(self, self.samples + i, chosen, t)


cdef inline int follow_edge(Sampler self, Sample* sample, const CumulativeEdge* edge, Py_ssize_t t) except -1 nogil:
    sample.state, sample.has_advanced = edge.source, True
    sample.partial_score += edge.weight
    if self.trellis.graph.n_silent and edge.source < self.trellis.graph.n_states:
        if self.trellis.graph.rank[edge.source]:
            reserve_capacity(&self.visits, self.n_visits + 1, sizeof(Visit))
            self.visits[self.n_visits] = Visit(get_cell_key(self.trellis.graph, t, edge.source), sample.visit)
            sample.visit, sample.has_advanced = self.n_visits, False
            self.n_visits += 1
    return 0


cdef int build_edge_distribution(Sampler self, Py_ssize_t state, Py_ssize_t t) except -1 nogil:
    cdef EdgeList edges = get_final_edges(self.trellis)
    if state < self.trellis.graph.n_states:
        edges = get_incoming_edges(self.trellis, t if self.trellis.graph.rank[state] else t + 1, state)
    cdef const double* column = get_column(self.table, self.trellis, t)
    cdef bint scaled = self.table.driver.packed.semiring == SUM_PRODUCT and t >= 0
    cdef Py_ssize_t count = 0, e
    cdef double max_score = -INFINITY, total = 0, score
    reserve_capacity(&self.cumulative_edges, self.n_edges + edges.count, sizeof(CumulativeEdge))
    cdef CumulativeEdge* cumulative_edges = self.cumulative_edges + self.n_edges
    for e in range(edges.count):
        score = edges.weight[e] if scaled else edges.weight[e] + column[edges.source[e]]
        if score > -INFINITY and (not scaled or column[edges.source[e]]):
            cumulative_edges[count] = CumulativeEdge(
                column[edges.source[e]] if scaled else 1, score, edges.weight[e], edges.source[e]
            )
            max_score = max(max_score, score)
            count += 1
    self.cells[state] = CellEdges(t, self.n_edges, count)
    self.n_edges += count
    if count == 1:
        return 0
    for e in range(count):
        cumulative_edges[e].log_probability -= max_score
        total += cumulative_edges[e].cumulative * (
            exp(cumulative_edges[e].log_probability) if cumulative_edges[e].log_probability else 1
        )
        cumulative_edges[e].cumulative = total
    score = 0 if scaled else log(total)
    for e in range(count):
        cumulative_edges[e].cumulative /= total
        cumulative_edges[e].log_probability -= score
    return 0


cdef int branch_sample(
    Sampler self, Py_ssize_t i, Py_ssize_t t, const CellEdges* cell, const CumulativeEdge* chosen
) except -1 nogil:
    """Draw a time for each edge other than `chosen`, and add a sample for each that is among the k earliest."""
    cdef Py_ssize_t n = self.trellis.length, width = self.paths.width, e, slot
    cdef GumbelKey parent = self.keys[i], key
    cdef const CumulativeEdge* edge
    cdef double max_log_time, log_delay
    for e in range(cell.count):
        edge = self.cumulative_edges + cell.begin + e
        key.log_probability = parent.log_probability + edge.log_probability
        max_log_time = self.heap[0].cost if self.count == self.k else INFINITY
        if edge == chosen or key.log_probability + max_log_time < -38:  # no 52-bit draw is that early
            continue
        log_delay = log(-log(draw_uniform(&self.random_state))) - key.log_probability
        if log_delay >= max_log_time:
            continue
        key.log_time = max(log_delay, parent.log_time) + log1p(exp(-fabs(log_delay - parent.log_time)))
        if key.log_time >= max_log_time:
            continue
        if self.count < self.k:
            slot = self.count
            self.count += 1
            self.heap[slot] = HeapEntry(key.log_time, 0, slot, slot)
            sift_up(self.heap, slot, False)
        else:
            slot, self.heap[0].cost = self.heap[0].item, key.log_time
            sift_down(self.heap, self.k, 0, False)
        self.keys[slot], self.samples[slot] = key, self.samples[i]
        memcpy(get_row(self, slot) + (t + 1) * width, get_row(self, i) + (t + 1) * width, (n - t - 1) * width)
        follow_edge(self, self.samples + slot, edge, t)
        self.has_pending |= not self.samples[slot].has_advanced
        poll_interrupt(&self.estimated_ns, 100 + (n - t) // 8)
    self.keys[i].log_probability += chosen.log_probability
    return 0


cdef inline char* get_row(Sampler self, Py_ssize_t i) noexcept nogil:
    return <char*>self.paths.pool + i * self.trellis.length * self.paths.width


cdef int write_paths(Sampler self, bint replace) except -1 nogil:
    """Sample 0 is always the first drawn, so the pool begins with the first path, as a PathSet must."""
    cdef Py_ssize_t rank, i, begin, n = self.trellis.length
    cdef int64_t visit
    for rank in range(0 if replace else self.count - 1, 0, -1):  # heapsort
        self.heap[0], self.heap[rank] = self.heap[rank], self.heap[0]
        sift_down(self.heap, rank, 0, False)
    self.paths.n_pooled = self.count * n
    for rank in range(self.count):
        i = rank if replace else self.heap[rank].item
        begin, visit = self.paths.n_visits, self.samples[i].visit
        while visit >= 0:
            self.paths.stack_visit(self.visits[visit].key)
            visit = self.visits[visit].next
        self.paths.add_stacked_visits()
        self.paths.add_run(PathRun(0, -1, i * n, begin, self.paths.n_visits))
        self.paths.add_entry(self.samples[i].score + self.samples[i].partial_score, -1, INT64_MAX, rank)
    return 0
