"""Builds the states and edges of a transcript's alignments.

A transcript is a DAG. Node 0 is the start, and node i + 1 is the i-th token or wildcard in reading order. A node has a
state for its token, and then one for the blanks after it, so a choice of alternatives and an alignment are one path.
A node that both ends a word and continues it, depending on the next alternative, has a blank state for each case.
"""

from cpython.long cimport PyLong_AsLongAndOverflow
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity

import operator

import numpy as np

from kbest._support.arrays import as_array, check_shape
from kbest._support.limits import MAX_COLUMNS, MAX_STATES, ROW_MAXIMUM, require_memory
from kbest.ctc._transcript import WILDCARD, OneOf

cdef enum:
    BLANK = -1            # the label of blanks and free ends
    ABSENT = -1           # as a state
    BYTES_PER_LINK = 200  # two edges, in all the arrays of a Chain
    MAX_NESTING = 100

BLANK_LABEL = BLANK

cdef object empty = np.empty, wildcard = WILDCARD, INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64)
cdef long max_columns = MAX_COLUMNS
cdef int32_t row_maximum = ROW_MAXIMUM
cdef Py_ssize_t max_tokens = (MAX_STATES - 1) // 2


cdef struct Node:
    int32_t column
    int32_t token_state
    int32_t inner_blank  # the blank state before a token of the same word
    int32_t outer_blank  # the blank state before any other successor
    int64_t label
    int64_t first_link   # its predecessors are links[first_link:next node's first_link], ascending


cdef class TranscriptGraph:
    cdef Node* nodes     # followed by the end node, and by a sentinel for its `first_link`
    cdef int32_t* links
    cdef Py_ssize_t n_nodes, n_links, n_edges, estimated_ns
    cdef int64_t blank
    # The output arrays of `build_arrays`.
    cdef int32_t* sources
    cdef int32_t* targets
    cdef double* scores
    cdef int32_t* columns
    cdef int64_t* labels

    def __init__(self, tokens, int64_t blank):
        self.blank = blank
        append_node(self, row_maximum, [])
        append_node(self, row_maximum, append_items(self, tokens, [0], "tokens", 0))
        self.nodes[self.n_nodes].first_link = self.n_links

    def __dealloc__(self):
        release_array(self.nodes)
        release_array(self.links)

    @property
    def n_tokens(self):
        """The number of tokens and wildcards, in all alternatives."""
        return self.n_nodes - 2

    def build_arrays(self, words, bint free_ends, double wildcard_penalty):
        """Return (sources, targets, scores, start, end, labels, columns). `words` is (n_tokens,) int64, or None."""
        cdef Py_ssize_t m = number_states(self, words, free_ends), last = self.n_nodes - 1, i, link
        cdef Py_ssize_t max_edges = 2 * (m + self.n_links)
        sources, targets, scores = empty(max_edges, INT32), empty(max_edges, INT32), empty(max_edges)
        start_array, end_array, labels, columns = empty(m), empty(m), empty(m, INT64), empty(m, INT32)
        self.sources, self.targets = <int32_t*>get_data_pointer(sources), <int32_t*>get_data_pointer(targets)
        self.labels, self.columns = <int64_t*>get_data_pointer(labels), <int32_t*>get_data_pointer(columns)
        self.scores, self.n_edges = <double*>get_data_pointer(scores), 0
        cdef double* start = <double*>get_data_pointer(start_array)
        cdef double* end = <double*>get_data_pointer(end_array)
        cdef Node node
        cdef double score
        for i in range(m):
            start[i] = end[i] = -INFINITY
        for i in range(self.n_nodes):
            node = self.nodes[i]
            if node.token_state != ABSENT:
                score = 0 - wildcard_penalty if node.column == row_maximum else 0
                add_token_state(self, i, score)
                if i == 0 or (i < last and self.links[node.first_link] == 0):
                    start[node.token_state] = score
            add_blank_state(self, node.inner_blank, node.token_state, node.label)
            add_blank_state(self, node.outer_blank, node.token_state, BLANK)
        start[self.nodes[0].outer_blank] = 0
        for link in range(self.nodes[last].first_link, self.n_links):
            node = self.nodes[self.links[link]]
            end[node.outer_blank] = 0
            if node.token_state != ABSENT:
                end[node.token_state] = 0
        if free_ends:
            end[m - 1] = 0
        return (
            sources[:self.n_edges], targets[:self.n_edges], scores[:self.n_edges], start_array, end_array, labels,
            columns,
        )


cdef list append_items(TranscriptGraph self, items, list frontier, str name, int depth):
    """Append a node for each token in `items`, after the nodes in `frontier`. Return the nodes that can end them."""
    cdef Py_ssize_t index = -1
    for item in as_items(items, name):
        index += 1
        if type(item) is not int and isinstance(item, OneOf):
            frontier = append_alternatives(
                self, item.alternatives, frontier or [self.n_nodes - 1], f"{name}[{index}]", depth + 1
            )
            continue
        if self.n_nodes > max_tokens:
            raise ValueError(f"a transcript has at most {max_tokens:,} tokens")
        append_node(self, row_maximum if item is wildcard else as_column(self, item, name, index), frontier)
        frontier = None
    return frontier or [self.n_nodes - 1]


cdef list append_alternatives(TranscriptGraph self, alternatives, list frontier, str name, int depth):
    if not alternatives:
        raise ValueError(f"{name} is a OneOf without alternatives: pass at least one list of tokens")
    if depth > MAX_NESTING:
        raise ValueError(f"{name.partition('.')[0]} nests OneOf more than {MAX_NESTING} deep")
    ends = set()
    for index, alternative in enumerate(alternatives):
        ends.update(append_items(self, alternative, frontier, f"{name}.alternatives[{index}]", depth))
    require_memory(
        BYTES_PER_LINK * float(self.n_links), f"up to {name}, too many consecutive items are optional: require some"
    )
    return sorted(ends)


cdef object as_items(items, str name):
    if isinstance(items, (list, tuple)):
        return items
    if items is WILDCARD or isinstance(items, (OneOf, int, np.integer)):
        raise ValueError(f"{name} must be a list of tokens, not {items!r}: pass [{items!r}]")
    array = as_array(items, name)
    if array.size and array.dtype.kind not in "iuO":
        raise ValueError(f"{name} must be the numbers of the symbols' columns, not {array.dtype}")
    if array.ndim != 1:
        check_shape(array, name, ("length",))
    return array.tolist()


cdef int32_t as_column(TranscriptGraph self, item, str name, Py_ssize_t index) except -1:
    if type(item) is not int:
        try:
            if type(item) is bool or getattr(item, "ndim", 0):
                raise TypeError
            item = operator.index(item)
        except TypeError:
            raise ValueError(
                f"{name}[{index}] is {item!r}, but items must be the numbers of the symbols' columns, WILDCARD or OneOf"
            ) from None
    cdef int overflow
    cdef long column = PyLong_AsLongAndOverflow(item, &overflow)
    if overflow > 0 or column >= max_columns:
        raise ValueError(f"{name}[{index}] is {item}, but a column index must be below {MAX_COLUMNS:,}")
    if column < 0:
        raise ValueError(f"{name}[{index}] is {item}, but a column index must be non-negative: remove any padding")
    if column == self.blank:
        raise ValueError(f"{name}[{index}] is {item}, which is the blank: remove any padding, or pass blank=")
    return column


cdef int append_node(TranscriptGraph self, int32_t column, list predecessors) except -1:
    """If `predecessors` is None, the only one is the last node."""
    cdef Py_ssize_t count = 1 if predecessors is None else len(predecessors), i
    reserve_capacity(&self.nodes, max(self.n_nodes + 2, 256), sizeof(Node))
    reserve_capacity(&self.links, max(self.n_links + count, 256), sizeof(int32_t))
    self.nodes[self.n_nodes].column, self.nodes[self.n_nodes].first_link = column, self.n_links
    for i in range(count):
        self.links[self.n_links + i] = self.n_nodes - 1 if predecessors is None else <int32_t>predecessors[i]
    self.n_nodes, self.n_links = self.n_nodes + 1, self.n_links + count
    return poll_interrupt(&self.estimated_ns, 50 + 5 * count)


cdef inline bint is_same_word(const Node* first, const Node* second) noexcept:
    return first.label == second.label != BLANK


cdef Py_ssize_t number_states(TranscriptGraph self, words, bint free_ends) except -1:
    """Set each node's label and states, and return the number of states."""
    cdef const int64_t* word = NULL if words is None else <int64_t*>get_data_pointer(words)
    cdef Py_ssize_t last = self.n_nodes - 1, m = 0, i, link
    cdef Node* node
    cdef Node* predecessor
    for i in range(self.n_nodes):  # a blank state is 0 if it is needed
        node = self.nodes + i
        node.label = BLANK if i == 0 or i == last else i - 1 if word == NULL else word[i - 1]
        node.token_state = 0 if free_ends or 0 < i < last else ABSENT
        node.inner_blank = node.outer_blank = ABSENT
        for link in range(node.first_link, self.nodes[i + 1].first_link):
            predecessor = self.nodes + self.links[link]
            if is_same_word(predecessor, node):
                predecessor.inner_blank = 0
            else:
                predecessor.outer_blank = 0
    for i in range(self.n_nodes):
        assign_state(&self.nodes[i].token_state, &m)
        assign_state(&self.nodes[i].inner_blank, &m)
        assign_state(&self.nodes[i].outer_blank, &m)
    return m


cdef inline void assign_state(int32_t* state, Py_ssize_t* n_states) noexcept:
    if state[0] != ABSENT:
        state[0] = n_states[0]
        n_states[0] += 1


cdef inline void add_edge(TranscriptGraph self, int32_t source, int32_t target, double score) noexcept:
    if source != ABSENT:
        self.sources[self.n_edges], self.targets[self.n_edges], self.scores[self.n_edges] = source, target, score
        self.n_edges += 1


cdef int add_token_state(TranscriptGraph self, Py_ssize_t index, double score) except -1:
    """Add the state of a node's token, and the edges into it, which all have `score`."""
    cdef const Node* node = self.nodes + index
    cdef const Node* predecessor
    cdef Py_ssize_t link
    cdef bint needs_blank
    self.columns[node.token_state], self.labels[node.token_state] = node.column, node.label
    for link in range(node.first_link, self.nodes[index + 1].first_link):
        predecessor = self.nodes + self.links[link]
        # A blank separates equal tokens, and also the two free ends, whose boundary would be ambiguous.
        needs_blank = predecessor.column == node.column and (
            node.column != row_maximum or (predecessor == self.nodes and index == self.n_nodes - 1)
        )
        add_edge(self, ABSENT if needs_blank else predecessor.token_state, node.token_state, score)
        add_edge(
            self, predecessor.inner_blank if is_same_word(predecessor, node) else predecessor.outer_blank,
            node.token_state, score,
        )
    add_edge(self, node.token_state, node.token_state, score)
    return poll_interrupt(&self.estimated_ns, 10 + 5 * (self.nodes[index + 1].first_link - node.first_link))


cdef inline void add_blank_state(TranscriptGraph self, int32_t state, int32_t token_state, int64_t label) noexcept:
    if state != ABSENT:
        self.columns[state], self.labels[state] = self.blank, label
        add_edge(self, token_state, state, 0)
        add_edge(self, state, state, 0)
