"""Reads rows of scores for the chunk kernels; see reader.pxd."""

cimport cython
from cpython.ref cimport PyObject
from libc.math cimport INFINITY

from kbest._engine.kernels.chunks.interface cimport ChunkKernels
from kbest._engine.kernels.interface cimport LOG_PERIOD
from kbest._engine.trellis.expanded cimport is_expanded
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.rows cimport LINEAR, UNPADDED, RowBuffer, get_row
from kbest._engine.trellis.scores cimport ComputedScores, ScoreMatrix
from kbest._engine.trellis.trellis cimport Trellis, has_symbols, is_constrained

from importlib import import_module

from kbest._engine.support.cpu import ACTIVE, LANES

cdef enum:
    ROWS_PER_READ = 512  # copies of this many rows in every lane fit the L2 cache

cdef ChunkKernels kernels = None


cdef ChunkKernels get_chunk_kernels():
    global kernels
    if kernels is None:  # only long inputs need this module
        kernels = import_module(f"kbest._engine.kernels.chunks.{ACTIVE}").VectorChunkKernels()
    return kernels


cdef bint supports_lanes(Trellis trellis) noexcept nogil:
    if trellis.matrix.cells == NULL and (<ComputedScores>trellis.column_map).block_length < LOG_PERIOD:
        return False
    return not (
        trellis.graph.n_states < 2 or trellis.graph.n_silent or trellis.graph.varying or trellis.graph.origin != NULL
        or trellis.windows != NULL or trellis.matrix.rows.wide != NULL or is_expanded(trellis)
    )


cdef void fill_dense_weights(Graph graph, double* weights) noexcept nogil:
    cdef Py_ssize_t m = graph.n_states, j, e
    for j in range(m * m):
        weights[j] = -INFINITY
    for j in range(m):
        for e in range(graph.indptr[j], graph.indptr[j + 1]):
            weights[j * m + graph.source[e]] = graph.weight[e]


cdef class ScoreBlock:
    cdef ScoreMatrix matrix
    cdef object owner


@cython.final
cdef class LaneReader:
    def __init__(self, Trellis trellis, bint is_linear):
        self.kernels, self.trellis, self.n_lanes, self.blocks = get_chunk_kernels(), trellis, LANES, {}
        self.is_linear = is_linear and has_symbols(trellis)
        self.owned_buffers = [RowBuffer() for _ in range(LANES)]
        cdef Py_ssize_t i
        for i in range(self.n_lanes):
            self.buffers[i] = <PyObject*>self.owned_buffers[i]
        cdef const double* table = trellis.matrix.linear if self.is_linear else <const double*>trellis.matrix.cells
        if trellis.matrix.rows.narrow != NULL and not is_constrained(trellis):
            for i in range(256):
                self.symbol_rows[i] = table + max(trellis.matrix.rows.byte_to_row[i], 0) * trellis.graph.stride
            self.rows.symbol_rows = self.symbol_rows

    cdef int read_rows(self, Py_ssize_t offset, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t lane
        for lane in range(self.n_lanes):
            if self.rows.symbol_rows != NULL:
                self.rows.symbols[lane] = self.trellis.matrix.rows.narrow + self.starts[lane] + offset
            else:
                read_lane(self, lane, <RowBuffer>self.buffers[lane], self.starts[lane] + offset, count)
        return 0

    cdef int retain_blocks(self, Py_ssize_t start, Py_ssize_t stop) except -1:
        for first in list(self.blocks):
            if not start - (<ComputedScores>self.trellis.column_map).block_length < first < stop:
                del self.blocks[first]
        return 0


cdef inline int read_lane(
    LaneReader self, Py_ssize_t lane, RowBuffer buffer, Py_ssize_t t, Py_ssize_t count
) except -1 nogil:
    cdef Py_ssize_t start
    if t < buffer.rows.first or t + count > buffer.rows.stop:
        if self.trellis.matrix.cells == NULL:
            start = t & -(<ComputedScores>self.trellis.column_map).block_length
            if buffer.block.cells == NULL or buffer.block_start != start:
                with gil:
                    attach_block(self, buffer, start)
        buffer.read_rows(self.trellis, t & -LOG_PERIOD, ROWS_PER_READ, LINEAR if self.is_linear else UNPADDED)
        buffer.expand_rows(self.trellis, 0 if self.is_linear else -INFINITY)
    self.rows.rows[lane], self.rows.steps[lane] = get_row(&buffer.rows, t), buffer.rows.step
    return 0


cdef int attach_block(LaneReader self, RowBuffer buffer, Py_ssize_t start) except -1:
    cdef ScoreBlock block = self.blocks.get(start)
    if block is None:
        block = ScoreBlock()
        block.owner = (<ComputedScores>self.trellis.column_map).compute_block(start, &block.matrix)
        self.blocks[start] = block
    buffer.block, buffer.block_start, buffer.block_owner = block.matrix, start, block.owner
    return 0
