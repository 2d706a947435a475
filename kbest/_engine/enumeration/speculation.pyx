"""Speculative traceback of a Viterbi table's blocks; see speculation.pxd."""

from libc.math cimport INFINITY
from libc.stdint cimport uint8_t

from kbest._engine.kernels.interface cimport SpeculativeTraceback
from kbest._engine.kernels.table cimport CheckpointedTable, get_column
from kbest._engine.pathset cimport write_state
from kbest._engine.trellis.trellis cimport BestEdge, EdgeList, Trellis, find_best_edge, get_incoming_edges

cdef enum:
    MAX_LOOKAHEAD = 128


cdef int trace_interval(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t top, Py_ssize_t bottom,
    SpeculativeTraceback* result,
) except -1 nogil:
    if top < bottom:
        return 0
    cdef const double* column = get_column(table, trellis, top - 1)
    cdef Py_ssize_t state = result.predecessor, t
    cdef EdgeList edges
    cdef BestEdge best_edge
    if table.driver.packed.square != NULL:
        table.driver.kernels.trace_back(
            table.driver.packed, trellis, top, bottom, column, output.track_costs, result, <uint8_t*>output.states
        )
        return 0
    for t in range(top, bottom - 1, -1):
        write_state(output.states, output.width, t, state)
        edges = get_incoming_edges(trellis, t, state)
        if edges.count == 1:
            state = edges.source[0]
        else:
            best_edge = find_best_edge(edges, column)
            state, result.min_cost = best_edge.source, min(result.min_cost, best_edge.best - best_edge.second_best)
        column -= table.stride
    result.predecessor = state
    return 0


cdef int trace_block(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t block, Py_ssize_t state
) except -1 nogil:
    cdef Py_ssize_t start = block << table.block_bits, stop = (block + 1) << table.block_bits
    cdef SpeculativeTraceback result = SpeculativeTraceback(INFINITY, state)
    if block and output.speculations != NULL:
        trace_interval(table, trellis, output, stop - 1, start + 1, &result)
        trace_interval(table, trellis, output, start, start, &result)
        output.speculations[block] = result
    return 0


cdef int speculate_block(
    CheckpointedTable table, Trellis trellis, TracebackOutput output, Py_ssize_t block, bint has_successor
) except -1 nogil:
    if not block or output.speculations == NULL:
        return 0
    cdef Py_ssize_t size = <Py_ssize_t>1 << table.block_bits, stop = (block + 1) * size, j
    cdef Py_ssize_t top = min(stop + min(size // 8, MAX_LOOKAHEAD), trellis.length - 1) if has_successor else stop - 1
    cdef const double* column = get_column(table, trellis, top)
    cdef SpeculativeTraceback result = SpeculativeTraceback(INFINITY, 0)
    for j in range(trellis.graph.n_states):
        if column[j] > column[result.predecessor]:
            result.predecessor = j
    if has_successor:
        trace_interval(table, trellis, output, top, stop + 1, &result)
        trace_interval(table, trellis, output, stop, stop, &result)
    return trace_block(table, trellis, output, block, result.predecessor)
