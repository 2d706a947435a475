# The readers of arrays of log scores, alone or paired with transitions.

from cpython.buffer cimport PyBuffer_IsContiguous, PyBuffer_Release
from cython cimport floating
from libc.math cimport NAN, isnan
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity
from kbest._engine.trellis.borrowed_input cimport borrow_matrix
from kbest._engine.trellis.graph cimport Graph
from kbest._engine.trellis.input_chunk cimport InputChunk, InputSlice
from kbest._engine.trellis.large_scores cimport MIN_NOGIL_CELLS, has_large_cell
from kbest._engine.trellis.row_maxima cimport copy_with_row_maxima, reads_row_maxima
from kbest._engine.trellis.scores cimport ColumnMap, ComputedScores, RowIndex, ScoreMatrix, validate_scores
from kbest._engine.trellis.trellis cimport StepWeights, Trellis

from kbest._support.arrays import is_immutable_buffer
from kbest._support.limits import MAX_SCORE, require_memory

cdef enum:
    LARGE_COPY_BYTES = 1 << 20
    TRANSPOSE_BLOCK_SIZE = 256
    STRIP_WIDTH = 8  # columns

COPY_ADVICE = "a result stores a copy of a writable input, so pass a read-only memory map or split the input"

cdef double max_score = MAX_SCORE


cdef class ScoreReader(Reader):
    """Reads arrays of log scores: float64 or float32, with any strides."""

    cdef public PairReader pairs  # or None

    def __init__(self, Graph graph, ColumnMap source, convert):
        self.graph, self.source, self.convert = graph, source, convert

    def create_computed_trellis(self, Py_ssize_t length, compute):
        """Return a trellis whose scores are computed on demand, one block at a time, by `compute(start, stop)`."""
        cdef Trellis trellis = require_trellis(self.create_trellis(length))
        trellis.column_map = ComputedScores(self.source, length, compute)
        return trellis

    def read_concatenated(self, scores, list offsets):
        """Return the chunk of the inputs `scores[offsets[i]:offsets[i + 1]]`, which are validated together.

        Return None if they must be read one by one, since a score is invalid or a row needs an offset.
        """
        cdef Trellis joined = self.try_read(scores, False)
        if joined is None or joined.matrix.has_offsets or joined.owner is None:
            return None
        cdef InputChunk inputs = InputChunk()
        cdef Py_ssize_t index, start, stop
        inputs.shared = joined.clone()
        for index in range(len(offsets) - 1):
            start, stop = offsets[index], offsets[index + 1]
            if not 0 <= start < stop <= joined.length:
                return None
            inputs.add_shared(stop - start, joined.matrix.cells + start * joined.matrix.row_bytes)
            if self.source.shared:  # a band needs its own trellis
                inputs.unshare(index)
        return inputs

    cdef Trellis try_read(self, x, bint copy_input):
        if type(x) is tuple and self.pairs is not None:
            return self.pairs.try_read(x, copy_input)
        return Reader.try_read(self, x, copy_input)

    def read_chunk(
        self, xs, lengths, Py_ssize_t start, bint copy_input, fallback_reader, double cost_per_input,
        double cost_per_position,
    ):
        """Like `Reader.read_chunk`. The short inputs are copied and validated together, without the GIL."""
        cdef InputChunk inputs = Reader.read_chunk(
            self, xs, lengths, start, copy_input, fallback_reader, cost_per_input, cost_per_position
        )
        if finish_pending_inputs(inputs, copy_input):
            return inputs
        indices, inputs = range(start, start + inputs.count), InputChunk()
        for index in indices:
            inputs.add(fallback_reader(index))
        return inputs

    cdef bint add_view(self, InputChunk inputs, owner, const Py_buffer* view, bint copy_input) except -1:
        """Leave a short, contiguous input to `finish_pending_inputs`: shared, or with a `matrix_offset` of NaN."""
        if not self.supports_view(view):
            return False
        cdef Py_ssize_t length = view.shape[0], width = view.shape[1], size = view.itemsize
        if (
            length * width >= MIN_NOGIL_CELLS or view.strides[0] != width * size or view.strides[1] != size
            or width > self.source.n_columns or reads_row_maxima(self.source)
        ):
            return Reader.add_view(self, inputs, owner, view, copy_input)
        # A result retains its own trellis, and so does a band, which needs shared columns.
        cdef bint can_share = not copy_input and not self.source.shared
        if can_share and inputs.shared is None:
            inputs.shared = self.wrap_view([], view, 0)
        if can_share and inputs.shared.matrix.column_bytes == size:
            (<list>inputs.shared.owner).append(owner)
            inputs.add_shared(length, <char*>view.buf)
        else:
            inputs.add(self.wrap_view(owner, view, NAN))
        return True

    cdef bint supports_view(self, const Py_buffer* view) noexcept:
        if view.ndim != 2 or view.format[1] or view.format[0] not in b"df" or not 0 < view.shape[0] <= max_length:
            return False
        return view.shape[1] == self.source.n_columns or (view.shape[1] > self.source.n_columns and self.source.shared)

    cdef Trellis wrap_view(self, owner, const Py_buffer* view, double matrix_offset):
        """Return a trellis on the unvalidated scores of `view`."""
        cdef Trellis trellis = self.create_trellis(view.shape[0])
        trellis.owner, trellis.matrix_offset = owner, matrix_offset
        trellis.matrix = ScoreMatrix(
            <char*>view.buf, NULL, RowIndex(NULL, NULL, NULL), view.strides[0], view.strides[1], view.shape[1],
            view.itemsize == sizeof(float), False,
        )
        return trellis

    cdef Trellis from_view(self, owner, const Py_buffer* view, bint copy_input):
        if not self.supports_view(view):
            return None
        cdef Trellis trellis = self.wrap_view(None, view, 0)
        cdef Py_ssize_t width = view.shape[1], size = view.itemsize
        if reads_row_maxima(self.source):
            copy_with_row_maxima(trellis)
        elif not copy_input:
            trellis.owner = owner
        elif <double>trellis.length * width * size >= LARGE_COPY_BYTES and is_immutable_buffer(owner):
            borrow_matrix(trellis, owner, &trellis.matrix, size)
        else:
            copy_scores(trellis, size)
        is_valid = validate_scores(&trellis.matrix, self.source, trellis.length, &trellis.matrix_offset)
        return trellis if is_valid else None


cdef bint finish_pending_inputs(InputChunk inputs, bint copy_input) except -1:
    """Copy and validate the inputs that `ScoreReader.add_view` left pending. Return False if one is invalid."""
    cdef list pending = [trellis for trellis in inputs.owned if isnan((<Trellis>trellis).matrix_offset)]
    if not pending and inputs.shared is None:
        return True
    if copy_input:
        grow_heap(pending)
    cdef bytearray flags = bytearray(inputs.count)
    cdef char* has_large_score = flags
    cdef Py_ssize_t index
    with nogil:
        for index in range(inputs.count):
            if is_pending(inputs.items[index]):
                has_large_score[index] = scan_input(<Trellis>inputs.get_trellis(index), copy_input)
    cdef Trellis own
    if copy_input:
        for own in pending:
            own.owner = None
    for index in range(inputs.count):
        if has_large_score[index]:
            own = inputs.unshare(index) if inputs.items[index].cells != NULL else <Trellis>inputs.items[index].trellis
            if not validate_scores(&own.matrix, own.column_map, own.length, &own.matrix_offset):
                return False
    return True


cdef int grow_heap(list trellises) except -1:
    """Grow the heap once for all copies. In a worker thread, glibc would make a system call for each: 1.5x the time."""
    cdef Py_ssize_t size = 0
    cdef Trellis trellis
    cdef void* block = NULL
    for trellis in trellises:
        size += trellis.length * trellis.matrix.row_bytes
    reserve_capacity(&block, size, 1)
    release_array(block)
    return 0


cdef inline bint is_pending(InputSlice item) noexcept nogil:
    return item.cells != NULL or (item.trellis != NULL and isnan((<Trellis>item.trellis).matrix_offset))


cdef inline bint scan_input(Trellis trellis, bint copy_input) except -1 nogil:
    """Copy contiguous scores if `copy_input`, and return whether they need `validate_scores`."""
    cdef ScoreMatrix* matrix = &trellis.matrix
    if copy_input:
        reserve_capacity(&trellis.input_copy, trellis.length, matrix.row_bytes)
        matrix.cells = <char*>memcpy(trellis.input_copy, matrix.cells, trellis.length * matrix.row_bytes)
    trellis.matrix_offset = 0
    return has_large_cell(matrix, matrix.cells, trellis.length * matrix.n_columns)


cdef class PairReader(Reader):
    """Reads a Chain's (scores, transitions). The transitions must be contiguous, and are copied in CSR order."""

    cdef ScoreReader scores
    cdef const int64_t* edge_order  # (E,) the graph's `order`: each edge's index in one step's transitions
    cdef int dimensions             # of one step's transitions: 2 for (m, m), 1 for (E,)

    def __init__(self, Graph graph, ColumnMap source, int dimensions, convert):
        self.graph, self.scores, self.convert = graph, ScoreReader(graph, source, None), convert
        self.edge_order, self.dimensions = <int64_t*>get_data_pointer(graph.order), dimensions

    cdef Trellis try_read(self, x, bint copy_input):
        cdef Trellis trellis = self.scores.try_read(x[0], copy_input) if len(x) == 2 else None
        cdef Py_buffer view
        if trellis is None or not try_get_buffer(x[1], &view):
            return None
        try:
            return trellis if self.read_step_weights(&view, trellis) else None
        finally:
            PyBuffer_Release(&view)

    cdef bint read_step_weights(self, Py_buffer* view, Trellis trellis) except -1:
        cdef Py_ssize_t n_edges = self.graph.n_edges, varying = view.ndim - self.dimensions, axis
        cdef Py_ssize_t count = trellis.length - 1 if varying else 1
        if varying not in (0, 1) or (varying and view.shape[0] != count):
            return False
        for axis in range(varying, view.ndim):
            if view.shape[axis] != (n_edges if self.dimensions == 1 else self.graph.n_states):
                return False
        if view.format[1] or view.format[0] not in b"df" or not PyBuffer_IsContiguous(view, c"C"):
            return False
        reserve_capacity(&trellis.steps_copy, max(count * n_edges, 1), sizeof(double))
        cdef double* out = trellis.steps_copy
        trellis.by_step = StepWeights(out, n_edges * varying, NULL)
        if view.itemsize == sizeof(float):
            return copy_steps(<const float*>view.buf, count, n_edges, self.edge_order, out)
        return copy_steps(<const double*>view.buf, count, n_edges, self.edge_order, out)


cdef bint copy_steps(
    const floating* weights, Py_ssize_t count, Py_ssize_t n_edges, const int64_t* edge_order, double* out
) except -1:
    """Return False if a score is NaN or >= MAX_SCORE."""
    cdef Py_ssize_t step, e, estimated_ns = 0
    cdef double score, limit = max_score
    for step in range(count):
        for e in range(n_edges):
            score = out[step * n_edges + e] = weights[step * n_edges + edge_order[e]]
            if not score < limit:
                return False
        poll_interrupt(&estimated_ns, n_edges)
    return True


cdef int copy_scores(Trellis trellis, Py_ssize_t size) except -1:
    """Replace the trellis's matrix by a row-major copy."""
    cdef ScoreMatrix* matrix = &trellis.matrix
    cdef Py_ssize_t n = trellis.length, row_bytes = matrix.n_columns * size, t = 0, count, estimated_ns = 0
    if <double>n * row_bytes >= LARGE_COPY_BYTES:
        require_memory(<double>n * row_bytes, COPY_ADVICE)
    reserve_capacity(&trellis.input_copy, n, row_bytes)
    cdef char* out = <char*>trellis.input_copy
    while t < n:
        count = min(n - t, max(LARGE_COPY_BYTES // row_bytes, TRANSPOSE_BLOCK_SIZE))
        if matrix.column_bytes == size and matrix.row_bytes == row_bytes:
            memcpy(out + t * row_bytes, matrix.cells + t * row_bytes, count * row_bytes)
        elif matrix.is_float32:
            copy_strips(matrix, t, count, <float*>(out + t * row_bytes))
        else:
            copy_strips(matrix, t, count, <double*>(out + t * row_bytes))
        t += count
        poll_interrupt(&estimated_ns, count * matrix.n_columns)
    matrix.cells, matrix.row_bytes, matrix.column_bytes = out, row_bytes, size
    return 0


cdef void copy_strips(const ScoreMatrix* matrix, Py_ssize_t first, Py_ssize_t count, floating* out) noexcept:
    """Copy non-contiguous columns in strips, so that both source and destination are accessed in full cache lines."""
    cdef Py_ssize_t width = matrix.n_columns, column_bytes = matrix.column_bytes, left = 0, right, i, j
    cdef const char* row
    while left < width:
        right = width if column_bytes == sizeof(floating) else min(left + STRIP_WIDTH, width)
        for i in range(count):
            row = matrix.cells + (first + i) * matrix.row_bytes
            for j in range(left, right):
                out[i * width + j] = (<const floating*>(row + j * column_bytes))[0]
        left = right
