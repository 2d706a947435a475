"""The graph, and its NumPy views; see graph.pxd. predecessors.pyx builds and owns its arrays."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

from kbest._engine.support.memory cimport get_data_pointer
from kbest._engine.trellis.predecessors cimport PredecessorLists, create_lists

from collections import namedtuple

import numpy as np

from kbest._engine.support.cpu import LANES
from kbest._engine.trellis.predecessors import read_edges

# `weights` is None if they are time-varying; `label` is -1 for silent states; `origin` is None or an array.
GraphArrays = namedtuple("GraphArrays", "sources targets weights start end label origin", defaults=[None])

cdef object INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64), FLOAT64 = np.dtype(np.float64)


@cython.final
cdef class LazyGraphArrays:
    """The GraphArrays of a graph, with edges in CSR order. Each is read-only, and is created on first access."""

    cdef PredecessorLists lists
    cdef dict cache

    def __getattr__(self, name):
        return self.get_array(name)

    cdef object get_array(self, str name):
        return self.cache[name] if name in self.cache else self.cache.setdefault(name, create_array(self.lists, name))

    def __iter__(self):
        return iter([getattr(self, name) for name in GraphArrays._fields])

    def _replace(self, **changes):
        return GraphArrays(*[changes[name] if name in changes else getattr(self, name) for name in GraphArrays._fields])


cdef object create_array(PredecessorLists lists, str name):
    if name == "sources":
        return lists.create_view(lists.source, lists.n_edges, INT32)
    if name == "targets":
        return expand_targets(lists)
    if name == "weights":
        return None if lists.varying else lists.create_view(lists.weight, lists.n_edges, FLOAT64)
    if name in ("start", "end"):
        return lists.create_view(lists.start if name == "start" else lists.end, lists.n_states, FLOAT64)
    if name == "label":
        return lists.create_view(lists.label, lists.n_states, INT32)
    if name == "origin":
        return None if lists.origin == NULL else lists.create_view(lists.origin, lists.n_states, INT32)
    raise AttributeError(name)


cdef object expand_targets(PredecessorLists lists):
    targets = np.empty(lists.n_edges, INT32)
    cdef int32_t* target = <int32_t*>get_data_pointer(targets)
    cdef Py_ssize_t j, e
    for j in range(lists.n_states):
        for e in range(lists.indptr[j], lists.indptr[j + 1]):
            target[e] = j
    targets.setflags(False)
    return targets


cdef int bind_lists(Graph graph, PredecessorLists lists, start, end, label, origin) except -1:
    cdef Py_ssize_t lanes = LANES
    cdef LazyGraphArrays arrays = LazyGraphArrays.__new__(LazyGraphArrays)
    lists.finish(start, end, label, origin)
    arrays.lists, arrays.cache, graph.arrays, graph.buffers = lists, {}, arrays, (lists,)
    graph.n_states, graph.stride = lists.n_states, (lists.n_states + lanes - 1) // lanes * lanes
    graph.n_edges, graph.n_silent, graph.n_labels = lists.n_edges, lists.n_silent, lists.n_labels
    graph.varying, graph.indptr, graph.source, graph.weight = lists.varying, lists.indptr, lists.source, lists.weight
    graph.silent_order, graph.rank, graph.label = lists.silent_order, lists.rank, lists.label
    graph.origin, graph.origin_run_ends = lists.origin, lists.origin_run_ends
    return 0


def create_graph(PredecessorLists lists not None, start, end, label):
    """Return the graph of `lists`, which no other graph may use. Without `end`, emitting states end with 0."""
    cdef Graph graph = Graph.__new__(Graph)
    bind_lists(graph, lists, start, end, label, None)
    return graph


def copy_with_weights(Graph graph, weights, start, end):
    """Return `graph` with new contiguous float64 weights, in CSR order. A None `end` keeps the end weights."""
    cdef Py_ssize_t edge_count = graph.n_edges
    if weights is not None and len(weights) != edge_count:
        raise ValueError(f"weights must have {edge_count} items, not {len(weights)}")
    cdef PredecessorLists lists = create_lists(graph.n_states)
    cdef LazyGraphArrays arrays = graph.arrays
    lists.n_edges, lists.varying = edge_count, weights is None
    lists.reserve_edges(edge_count)
    memcpy(lists.indptr, graph.indptr, (graph.n_states + 1) * sizeof(int64_t))
    memcpy(lists.source, graph.source, edge_count * sizeof(int32_t))
    if weights is None:
        memset(lists.weight, 0, edge_count * sizeof(double))
    else:
        memcpy(lists.weight, get_data_pointer(weights), edge_count * sizeof(double))
    cdef Graph clone = Graph.__new__(Graph)
    end = arrays.get_array("end") if end is None else end
    bind_lists(clone, lists, start, end, arrays.get_array("label"), arrays.get_array("origin"))
    return clone


cdef class Graph:
    def __init__(self, arrays):
        """Copy the GraphArrays `arrays`, whose edges may be in any order."""
        sources, targets, weights, start, end, label, origin = arrays
        bind_lists(self, read_edges(len(label), sources, targets, weights), start, end, label, origin)

    @property
    def order(self):
        """(E,) the index of each edge in the arrays passed to the constructor."""
        cdef PredecessorLists lists = self.buffers[0]
        if self.input_order is None:
            order = (
                np.arange(self.n_edges, dtype=INT64) if lists.input_order == NULL
                else lists.create_view(lists.input_order, self.n_edges, INT64)
            )
            if self.input_order is None:  # another thread may have set it, and may hold a pointer into it
                self.input_order = order
        return self.input_order

    @property
    def silent_states(self):
        """The silent states in topological order."""
        return (<PredecessorLists>self.buffers[0]).create_view(self.silent_order, self.n_silent, INT32)

    def get_reversed(self):
        """Return the transposed graph. Its `order` gives each edge's index in this graph."""
        if self.reverse is None:
            sources, targets, weights, start, end, label, origin = self.arrays
            transposed = Graph((targets, sources, weights, end, start, label, origin))
            self.reverse = self.reverse or transposed  # another thread may have set it
        return self.reverse

    def find_coaccessible_states(self):
        """Return a mask of the states from which a final state is reachable."""
        reached, stack_array = self.arrays.end > -INFINITY, np.empty(self.n_states, np.int32)
        cdef Py_ssize_t depth = np.count_nonzero(reached), state, e
        stack_array[:depth] = np.flatnonzero(reached)
        cdef uint8_t* seen = <uint8_t*>get_data_pointer(reached)
        cdef int32_t* stack = <int32_t*>get_data_pointer(stack_array)
        while depth:
            depth -= 1
            state = stack[depth]
            for e in range(self.indptr[state], self.indptr[state + 1]):
                if not seen[self.source[e]]:
                    seen[self.source[e]], stack[depth] = True, self.source[e]
                    depth += 1
        return reached
