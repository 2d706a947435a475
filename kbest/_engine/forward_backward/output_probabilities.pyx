"""The posterior probabilities of outputs, in one backward pass over the trie of their suffixes.

The forward table gives P(predecessor | cell, input). A backward pass propagates the posterior probability of each pair
of a state and a trie node, the output from that position on. Pairs below a threshold are pruned, so each position holds
only the nodes that are plausible there. The pruned mass bounds the error, and the pass is repeated with a lower
threshold until that bound is negligible.
"""

cimport cython
from libc.math cimport INFINITY, exp
from libc.stdint cimport int32_t, int64_t, uint8_t

from kbest._engine.forward_backward.forward cimport run_log_forward
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.trellis cimport EdgeList, Trellis, find_best_edge, get_final_edges, get_incoming_edges

import numpy as np

from kbest._engine.kernels.band import prune_for_posteriors

cdef double INITIAL_THRESHOLD = 1e-30, MIN_THRESHOLD = 1e-305, MAX_RELATIVE_ERROR = 1e-10


cdef struct TrieNode:
    int64_t first_child, next_sibling  # or 0, which is the root
    int64_t last_item                  # in `reached`, or -1
    int32_t label


cdef struct Item:     # a state of one node
    double probability
    int64_t previous  # the same node's previous item, or -1
    int32_t state


cdef struct ActiveNode:
    int64_t node, last_item


cdef struct Frontier:  # the items of one position, as a linked list for each active node
    Item* items
    ActiveNode* nodes
    Py_ssize_t n_items, n_nodes


cdef struct Predecessor:
    double probability
    int32_t state


cdef struct PredecessorRange:  # in `predecessors`; valid if `step` is the current one
    int64_t step, begin, end


@cython.final
cdef class OutputPass:
    cdef Trellis trellis
    cdef CheckpointedTable table
    cdef const uint8_t* starts  # (m,) by state of the base graph, or NULL
    cdef int32_t blank_label
    cdef double threshold, pruned_probability
    cdef Py_ssize_t estimated_ns

    cdef TrieNode* trie
    cdef Py_ssize_t n_nodes
    cdef Frontier current, reached

    cdef PredecessorRange* ranges  # (m + 1,) by state, and for the end; all nodes share them
    cdef Predecessor* predecessors
    cdef Py_ssize_t step, n_predecessors

    cdef double* sums              # (m,) the probabilities of the predecessors of one node
    cdef int32_t* summed_states    # those with a nonzero sum
    cdef Py_ssize_t n_summed, n_silent_pending, highest_rank

    def __dealloc__(self):
        release_array(self.trie)
        release_array(self.current.items)
        release_array(self.current.nodes)
        release_array(self.reached.items)
        release_array(self.reached.nodes)
        release_array(self.ranges)
        release_array(self.predecessors)
        release_array(self.sums)
        release_array(self.summed_states)


def compute_output_probabilities(Trellis trellis, segments, encoder):
    """Return P(output | input) of each path in `segments`, rows of (rank, label, start, stop) from `get_segments`."""
    cdef OutputPass self = OutputPass()
    cdef Py_ssize_t m = trellis.graph.n_states, state
    self.trellis, self.table, self.blank_label = prune_for_posteriors(trellis), CheckpointedTable(), encoder.blank_index
    if encoder.segment_starts is not None:
        self.starts = <uint8_t*>get_data_pointer(encoder.segment_starts)
    reserve_capacity(&self.ranges, m + 1, sizeof(PredecessorRange))
    reserve_capacity(&self.sums, m + 1, sizeof(double))
    reserve_capacity(&self.summed_states, m, sizeof(int32_t))
    for state in range(m + 1):
        self.ranges[state].step, self.sums[state] = 0, 0
    leaves = build_trie(self, segments)
    cdef double log_z
    with nogil:
        log_z = run_log_forward(self.table, self.trellis, 0)
    if not log_z > -INFINITY:
        raise ValueError("the input changed after decoding: decode again, and do not rewrite a memory-mapped input")
    node_probabilities = np.empty(self.n_nodes)
    cdef double* output = <double*>get_data_pointer(node_probabilities)
    cdef double max_error
    self.threshold = INITIAL_THRESHOLD
    while True:
        with nogil:
            run_backward_pass(self, output)
        probabilities = node_probabilities[leaves]
        max_error = MAX_RELATIVE_ERROR * probabilities.min(initial=1)
        if self.pruned_probability <= max_error or self.threshold == MIN_THRESHOLD:
            return np.minimum(probabilities, 1)
        self.threshold *= 1e-3 * max_error / self.pruned_probability if max_error else self.threshold
        self.threshold = max(self.threshold, MIN_THRESHOLD)


cdef object build_trie(OutputPass self, segments):
    """Insert each path's output, last label first, and return the node of each."""
    cdef const int64_t* rows = <int64_t*>get_data_pointer(segments)
    cdef Py_ssize_t row, node = 0, child
    cdef int32_t label
    reserve_capacity(&self.trie, 1, sizeof(TrieNode))
    self.trie[0], self.n_nodes, leaves = TrieNode(0, 0, -1, -1), 1, []
    for row in range(len(segments) - 1, -1, -1):
        if (label := rows[4 * row + 1]) != self.blank_label:
            if not (child := find_child(self, node, label)):
                reserve_capacity(&self.trie, self.n_nodes + 1, sizeof(TrieNode))
                child, self.trie[self.n_nodes] = self.n_nodes, TrieNode(0, self.trie[node].first_child, -1, label)
                self.trie[node].first_child = child
                self.n_nodes += 1
            node = child
        if not row or rows[4 * row - 4] != rows[4 * row]:
            leaves.append(node)
            node = 0
        poll_interrupt(&self.estimated_ns, 10)
    return np.array(leaves[::-1], np.intp)


cdef inline Py_ssize_t find_child(OutputPass self, Py_ssize_t node, int32_t label) noexcept nogil:
    cdef Py_ssize_t child = self.trie[node].first_child
    while child and self.trie[child].label != label:
        child = self.trie[child].next_sibling
    return child


cdef int run_backward_pass(OutputPass self, double* node_probabilities) except -1 nogil:
    """Set the probability that each node is the complete output."""
    cdef Py_ssize_t t, i, item
    cdef ActiveNode active
    self.pruned_probability, self.step, self.n_predecessors = 0, self.step + 1, 0
    add_predecessors(self, self.trellis.length, self.trellis.graph.n_states, 1)
    distribute_sums(self, self.trellis.length - 1, 0, True)
    advance_frontier(self)
    for t in range(self.trellis.length - 1, 0, -1):
        if not self.current.n_nodes:
            break
        for i in range(self.current.n_nodes):
            propagate_node(self, t, self.current.nodes[i], False)
            if self.blank_label >= 0 or self.starts != NULL:
                propagate_node(self, t, self.current.nodes[i], True)
        advance_frontier(self)
    for i in range(self.n_nodes):
        node_probabilities[i] = 0
    for i in range(self.current.n_nodes):
        active = self.current.nodes[i]
        item = active.last_item
        while item >= 0:
            node_probabilities[active.node] += self.current.items[item].probability
            item = self.current.items[item].previous
    return 0


cdef inline void advance_frontier(OutputPass self) noexcept nogil:
    cdef Py_ssize_t i
    cdef ActiveNode* active
    for i in range(self.reached.n_nodes):
        active = self.reached.nodes + i
        active.last_item, self.trie[active.node].last_item = self.trie[active.node].last_item, -1
    self.current, self.reached = self.reached, self.current
    self.reached.n_items = self.reached.n_nodes = self.n_predecessors = 0
    self.step += 1


cdef inline int propagate_node(OutputPass self, Py_ssize_t t, ActiveNode active, bint starts_segment) except -1 nogil:
    """Propagate the node's items whose states start a segment whatever the label before them, or the other items."""
    cdef const int32_t* origin = self.trellis.graph.origin
    cdef Py_ssize_t index = active.last_item, state
    while index >= 0:
        state = self.current.items[index].state
        if starts_segment == (
            self.trellis.graph.label[state] == self.blank_label
            or (self.starts != NULL and self.starts[state if origin == NULL else origin[state]] != 0)
        ):
            add_predecessors(self, t, state, self.current.items[index].probability)
        index = self.current.items[index].previous
    return distribute_sums(self, t - 1, active.node, starts_segment)


cdef inline int add_predecessors(OutputPass self, Py_ssize_t t, Py_ssize_t state, double probability) except -1 nogil:
    """Divide `probability` among the predecessors of a cell, in `sums`. State m is the end of the path."""
    cdef PredecessorRange* edges = self.ranges + state
    cdef Py_ssize_t e, source, rank
    cdef double term
    if edges.step != self.step:
        compute_predecessors(self, t, state)
    for e in range(edges.begin, edges.end):
        source, term = self.predecessors[e].state, probability * self.predecessors[e].probability
        if term > 0 and not self.sums[source]:
            if rank := self.trellis.graph.rank[source]:
                self.n_silent_pending, self.highest_rank = self.n_silent_pending + 1, max(self.highest_rank, rank)
            else:
                self.summed_states[self.n_summed] = source
                self.n_summed += 1
        self.sums[source] += term
    return poll_interrupt(&self.estimated_ns, 10 + 3 * (edges.end - edges.begin))


cdef int compute_predecessors(OutputPass self, Py_ssize_t t, Py_ssize_t state) except -1 nogil:
    cdef EdgeList edges = (
        get_final_edges(self.trellis) if t == self.trellis.length else get_incoming_edges(self.trellis, t, state)
    )
    cdef const double* column = get_column(self.table, self.trellis, edges.column)
    cdef double best = find_best_edge(edges, column).best, total = 0, score
    cdef Py_ssize_t begin = self.n_predecessors, e
    reserve_capacity(&self.predecessors, begin + edges.count, sizeof(Predecessor))
    for e in range(edges.count):
        if (score := column[edges.source[e]] + edges.weight[e]) > -INFINITY:
            self.predecessors[self.n_predecessors] = Predecessor(exp(score - best), edges.source[e])
            total += self.predecessors[self.n_predecessors].probability
            self.n_predecessors += 1
    for e in range(begin, self.n_predecessors):
        self.predecessors[e].probability /= total
    self.ranges[state] = PredecessorRange(self.step, begin, self.n_predecessors)
    return poll_interrupt(&self.estimated_ns, 10 * edges.count)


cdef int distribute_sums(OutputPass self, Py_ssize_t t, Py_ssize_t node, bint ends_segment) except -1 nogil:
    """Pass `sums` through the silent states of column t, and then move them to `node` or its children."""
    cdef Py_ssize_t i, state, target
    cdef int32_t label
    cdef double probability
    while self.n_silent_pending:  # in reverse topological order, so that each sum is complete
        self.highest_rank -= 1
        state = self.trellis.graph.silent_order[self.highest_rank]
        if probability := self.sums[state]:
            self.n_silent_pending, self.sums[state] = self.n_silent_pending - 1, 0
            add_predecessors(self, t, state, probability)
    for i in range(self.n_summed):
        state, target = self.summed_states[i], node
        label, probability, self.sums[state] = self.trellis.graph.label[state], self.sums[state], 0
        if label != self.blank_label and (ends_segment or label != self.trie[node].label):
            if not (target := find_child(self, node, label)):
                continue
        if probability < self.threshold:
            self.pruned_probability += probability
        else:
            add_item(self, target, state, probability)
    self.n_summed = self.highest_rank = 0
    return 0


cdef inline int add_item(OutputPass self, Py_ssize_t node, int32_t state, double probability) except -1 nogil:
    cdef Frontier* reached = &self.reached
    if self.trie[node].last_item < 0:
        reserve_capacity(&reached.nodes, reached.n_nodes + 1, sizeof(ActiveNode))
        reached.nodes[reached.n_nodes].node = node
        reached.n_nodes += 1
    reserve_capacity(&reached.items, reached.n_items + 1, sizeof(Item))
    reached.items[reached.n_items] = Item(probability, self.trie[node].last_item, state)
    self.trie[node].last_item = reached.n_items
    reached.n_items += 1
    return 0
