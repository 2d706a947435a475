"""Converts a DAG to a graph of states, and the graph's paths back to the DAG's edges.

With V nodes and E edges, state v < V is a node, V + e is edge e, V + E is the entry state and V + E + 1 the exit state.
A state for each edge allows parallel edges. Only the entry state emits, so one position holds every path.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from kbest._engine.pathset cimport Int64Table, PathSet
from kbest._engine.results cimport Result
from kbest._engine.support.interrupts cimport check_interrupt
from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.predecessors cimport PredecessorLists, create_lists

import numpy as np

from kbest._engine.trellis.graph import create_graph
from kbest._support.limits import MAX_STATES

cdef object empty = np.empty, INT32 = np.dtype(np.int32)


def count_nodes(sources, targets):
    """Return the highest node plus 1, for two int32 arrays of equal length."""
    cdef const int32_t* source = <int32_t*>get_data_pointer(sources)
    cdef const int32_t* target = <int32_t*>get_data_pointer(targets)
    cdef int32_t highest = 0
    cdef Py_ssize_t e
    for e in range(len(sources)):
        highest = max(highest, source[e], target[e])
    return highest + 1


def create_dag_graph(sources, targets, scores, Py_ssize_t node_count, int32_t start, int32_t end):
    """Return the graph of states. The state of an edge whose score is -inf has no transitions."""
    cdef const int32_t* source = <int32_t*>get_data_pointer(sources)
    cdef const int32_t* target = <int32_t*>get_data_pointer(targets)
    cdef const double* score = <double*>get_data_pointer(scores)
    cdef Py_ssize_t edge_count = len(sources), entry = node_count + edge_count, m = entry + 2, e, j
    if m > MAX_STATES:
        raise ValueError(f"a Dag has at most {MAX_STATES - 2:,} nodes and edges together, not {entry:,}")

    # A counting sort: indptr[j + 2] counts the predecessors of state j, and then indptr[j + 1] is its write cursor.
    cdef PredecessorLists lists = create_lists(m)
    cdef int64_t* indptr = lists.indptr
    indptr[start + 2] = indptr[entry + 3] = 1
    for e in range(edge_count):
        indptr[target[e] + 2] += score[e] > -INFINITY
        indptr[node_count + e + 2] = score[e] > -INFINITY
    for j in range(m):
        indptr[j + 2] += indptr[j + 1]
    lists.n_edges = indptr[m + 1]
    lists.reserve_edges(2 * lists.n_edges)  # `finish` repeats the edges from silent states
    for e in range(edge_count):
        if score[e] > -INFINITY:
            add_transition(lists, source[e], node_count + e, score[e])
            add_transition(lists, node_count + e, target[e], 0)
    add_transition(lists, entry, start, 0)
    add_transition(lists, end, entry + 1, 0)

    start_weights, end_weights, labels = empty(m), empty(m), empty(m, INT32)
    cdef double* start_weight = <double*>get_data_pointer(start_weights)
    cdef double* end_weight = <double*>get_data_pointer(end_weights)
    cdef int32_t* label = <int32_t*>get_data_pointer(labels)
    for j in range(m):
        start_weight[j], end_weight[j], label[j] = -INFINITY, -INFINITY, -1
    start_weight[entry], end_weight[entry + 1], label[entry] = 0, 0, 0
    return create_graph(lists, start_weights, end_weights, labels)


cdef inline void add_transition(PredecessorLists lists, Py_ssize_t source, Py_ssize_t target, double weight) noexcept:
    cdef int64_t index = lists.indptr[target + 1]
    lists.source[index], lists.weight[index], lists.indptr[target + 1] = source, weight, index + 1


def list_edge_values(Result paths not None, ranks, Py_ssize_t node_count, values):
    """For each path of `ranks` in the PathSet, return the tuple of `values[edge]` over its edges, without None.

    `values` has an item for each edge. Edge states may be silent or emitting.
    """
    cdef PathSet path_set = paths.require_states()
    cdef const int32_t* silent_order = <int32_t*>get_data_pointer(paths._label_encoder.silent_order)
    cdef const int32_t* state = NULL
    cdef Py_ssize_t edge_count = len(values), t, i, edge
    cdef Int64Table silent_cells
    cdef list results = [], items
    for rank in ranks:
        silent_cells, t, items = path_set.read_silent_cells(rank), 1, []
        if path_set.length > 1:
            states = np.ascontiguousarray(path_set.get_states(rank), INT32)
            state = <int32_t*>get_data_pointer(states)
        # The last silent cell is the end node or the exit state, so it follows every edge.
        for i in range(silent_cells.size - 2, -1, -2):
            while t < silent_cells.cells[i]:
                items.append(values[state[t] - node_count])  # only labelled edges emit
                t += 1
            edge = silent_order[silent_cells.cells[i + 1]] - node_count
            if 0 <= edge < edge_count and (value := values[edge]) is not None:
                items.append(value)
        results.append(tuple(items))
        check_interrupt()
    return results
