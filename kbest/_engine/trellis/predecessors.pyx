"""Builds predecessor lists from an edge list or from matrices; see predecessors.pxd."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cython cimport floating
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer, release_array, reserve_capacity

import numpy as np

from kbest._support.limits import MAX_SCORE

cdef enum:
    CELLS_PER_STRIP = 16384  # a strip of a matrix's columns stays in the L2 cache between its copy and its validation
    ROWS_PER_TILE = 4

cdef double max_score = MAX_SCORE
cdef object as_contiguous = np.ascontiguousarray, INT32 = np.dtype(np.int32), FLOAT64 = np.dtype(np.float64)


class DuplicateEdgeError(ValueError):
    """Two edges have the same source and target. `args` holds their indices."""


class SilentCycleError(ValueError):
    """The silent states form a cycle. `args` holds its states."""


@cython.final
cdef class ReadOnlyBuffer:
    """Exports `size` bytes of an array of `owner`."""

    cdef PredecessorLists owner
    cdef const void* data
    cdef Py_ssize_t size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.data, self.size, True, flags)


cdef class PredecessorLists:
    def __dealloc__(self):
        release_array(self.indptr)
        release_array(self.source)
        release_array(self.weight)
        release_array(self.input_order)
        release_array(self.start)
        release_array(self.end)
        release_array(self.label)
        release_array(self.rank)
        release_array(self.silent_order)
        release_array(self.origin)
        release_array(self.origin_run_ends)

    cdef int reserve_edges(self, Py_ssize_t count) except -1:
        """Reserve `count` edges, and the start and end edges that `finish` adds."""
        reserve_capacity(&self.source, count + 2 * self.n_states, sizeof(int32_t))
        return reserve_capacity(&self.weight, count + 2 * self.n_states, sizeof(double))

    cdef bint append_matrix(self, const Py_buffer* view, Py_ssize_t first_source, Py_ssize_t first_target) except -1:
        """Append the lists of the next targets from a float [source, target] matrix, without its -inf entries.

        Return False if a score is NaN or >= MAX_SCORE.
        """
        cdef Py_ssize_t height = view.shape[0], left = 0, width
        cdef const char* cells
        while left < view.shape[1]:
            width = min(view.shape[1] - left, CELLS_PER_STRIP // (height + 1) + 1)
            cells = <const char*>view.buf + left * view.strides[1]
            self.reserve_edges(self.n_edges + height * width)
            if view.itemsize == sizeof(float):
                copy_transposed(<const float*>cells, view.strides, height, width, self.weight + self.n_edges)
            else:
                copy_transposed(<const double*>cells, view.strides, height, width, self.weight + self.n_edges)
            if not index_strip(self, first_source, first_target + left, height, width):
                return False
            left += width
            poll_interrupt(&self.estimated_ns, 2 * height * width)
        return True

    cdef int finish(self, start, end, label, origin) except -1:
        cdef Py_ssize_t m = self.n_states, j, run_count = 0
        cdef int32_t max_label = -1, n_silent = 0
        copy_vector(&self.start, start, FLOAT64, m, sizeof(double))
        copy_vector(&self.label, label, INT32, m, sizeof(int32_t))
        if end is None:
            reserve_capacity(&self.end, m, sizeof(double))
            for j in range(m):
                self.end[j] = 0 if self.label[j] >= 0 else -INFINITY
        else:
            copy_vector(&self.end, end, FLOAT64, m, sizeof(double))
        for j in range(m):
            max_label = max(max_label, self.label[j])
            n_silent += self.label[j] < 0
        self.n_labels, self.n_silent = max_label + 1, n_silent
        if origin is not None:
            copy_vector(&self.origin, origin, INT32, m, sizeof(int32_t))
            for j in range(1, m + 1):
                if j == m or self.origin[j] != self.origin[j - 1] + 1:
                    reserve_capacity(&self.origin_run_ends, run_count + 1, sizeof(int64_t))
                    self.origin_run_ends[run_count] = j
                    run_count += 1
        append_boundary_rows(self)
        return sort_silent_states(self)

    cdef object create_view(self, const void* data, Py_ssize_t count, dtype):
        """Return `count` items of one of these arrays as a read-only NumPy array."""
        cdef ReadOnlyBuffer buffer = ReadOnlyBuffer.__new__(ReadOnlyBuffer)
        buffer.owner, buffer.data, buffer.size = self, data, count * dtype.itemsize
        return np.frombuffer(buffer, dtype)


cdef PredecessorLists create_lists(Py_ssize_t n_states):
    cdef PredecessorLists lists = PredecessorLists.__new__(PredecessorLists)
    lists.n_states = n_states
    allocate_zeros(&lists.indptr, 2 * n_states + 2, sizeof(int64_t))
    return lists


cdef int allocate_zeros(void* slot, Py_ssize_t count, Py_ssize_t size) except -1:
    reserve_capacity(slot, count, size)
    memset((<void**>slot)[0], 0, count * size)
    return 0


cdef object as_vector(values, dtype, Py_ssize_t count):
    vector = as_contiguous(values, dtype)
    if len(vector) != count:
        raise ValueError(f"an array of the graph must have {count} items, not {len(vector)}")
    return vector


cdef int copy_vector(void* slot, values, dtype, Py_ssize_t count, Py_ssize_t size) except -1:
    vector = as_vector(values, dtype, count)
    reserve_capacity(slot, count, size)
    memcpy((<void**>slot)[0], get_data_pointer(vector), count * size)
    return 0


def read_matrix(matrix):
    """Return the lists of a square array of validated log scores."""
    cdef PredecessorLists lists = create_lists(len(matrix))
    cdef Py_buffer view
    if (matrix.dtype is not FLOAT64 and matrix.dtype != np.float32) or not matrix.flags.aligned:
        matrix = matrix.astype(FLOAT64)
    PyObject_GetBuffer(matrix, &view, PyBUF_RECORDS_RO)
    try:
        if not lists.append_matrix(&view, 0, 0):
            raise ValueError("transitions changed while it was read: do not modify it from another thread")
    finally:
        PyBuffer_Release(&view)
    return lists


cdef inline void copy_tile(
    const floating* cells, Py_ssize_t row_bytes, Py_ssize_t column_bytes, int row_count, Py_ssize_t width, double* out,
    Py_ssize_t height,
) noexcept:
    cdef double column[ROWS_PER_TILE]
    cdef Py_ssize_t j
    cdef int i
    for j in range(width):
        for i in range(row_count):
            column[i] = (<const floating*>(<const char*>cells + i * row_bytes + j * column_bytes))[0]
        for i in range(row_count):
            out[j * height + i] = column[i]


cdef inline void copy_transposed(
    const floating* cells, const Py_ssize_t* strides, Py_ssize_t height, Py_ssize_t width, double* out
) noexcept:
    """Read a few rows at a time, which the hardware prefetches. Reading by column is twice as slow from memory."""
    cdef Py_ssize_t i = 0
    cdef const floating* row
    while i < height:
        row = <const floating*>(<const char*>cells + i * strides[0])
        if height - i >= ROWS_PER_TILE:
            copy_tile(row, strides[0], strides[1], ROWS_PER_TILE, width, out + i, height)
            i += ROWS_PER_TILE
        else:
            copy_tile(row, strides[0], strides[1], 1, width, out + i, height)
            i += 1


cdef inline bint are_finite_scores(const double* scores, Py_ssize_t count) noexcept:
    """Return whether every magnitude is below MAX_SCORE. It uses integer operations, which vectorise on every CPU."""
    cdef uint64_t sign = <uint64_t>1 << 63, margin = sign - (<const uint64_t*>&max_score)[0], flags = 0
    cdef Py_ssize_t i
    for i in range(count):
        flags |= ((<const uint64_t*>scores)[i] & (sign - 1)) + margin
    return not flags & sign


cdef bint index_strip(
    PredecessorLists lists, int32_t first_source, Py_ssize_t first_target, int32_t height, Py_ssize_t width
) noexcept:
    """Turn the (width, height) scores after the last edge into lists. Return False if a score is invalid."""
    cdef Py_ssize_t count = lists.n_edges, j
    cdef int32_t* source = lists.source
    cdef double* weight = lists.weight
    cdef const double* scores = weight + count
    cdef bint is_complete = are_finite_scores(scores, height * width)
    cdef double score, limit = max_score
    cdef int32_t i
    for j in range(width):
        if is_complete:
            for i in range(height):
                source[count + i] = first_source + i
            count += height
        else:
            for i in range(height):
                score = scores[j * height + i]
                if not score < limit:
                    return False
                source[count], weight[count] = first_source + i, score
                count += score > -INFINITY
        lists.indptr[first_target + j + 1] = count
    lists.n_edges = count
    return True


def read_edges(Py_ssize_t n_states, sources, targets, weights):
    """Return the lists of an edge list in any order. `weights` is None if they are time-varying."""
    cdef PredecessorLists lists = create_lists(n_states)
    cdef Py_ssize_t count = len(sources), j, e, index
    sources, targets = as_vector(sources, INT32, count), as_vector(targets, INT32, count)
    weights = None if weights is None else as_vector(weights, FLOAT64, count)
    cdef const int32_t* source = <int32_t*>get_data_pointer(sources)
    cdef const int32_t* target = <int32_t*>get_data_pointer(targets)
    cdef const double* weight = NULL if weights is None else <double*>get_data_pointer(weights)
    lists.n_edges, lists.varying = count, weights is None
    lists.reserve_edges(count)
    if not is_strictly_ascending(target, source, count):
        sort_edges(lists, source, target)
    cdef const int64_t* order = lists.input_order
    cdef int64_t* indptr = lists.indptr
    for e in range(count):
        index = e if order == NULL else order[e]
        lists.source[e], lists.weight[e] = source[index], 0 if weight == NULL else weight[index]
        indptr[target[index] + 1] = e + 1
        if order != NULL:
            if e and source[index] == source[order[e - 1]] and target[index] == target[order[e - 1]]:
                raise DuplicateEdgeError(order[e - 1], index)
            poll_interrupt(&lists.estimated_ns, 10)
    for j in range(n_states):  # an empty list ends where the previous one does
        indptr[j + 1] = max(indptr[j + 1], indptr[j])
    return lists


cdef bint is_strictly_ascending(const int32_t* major, const int32_t* minor, Py_ssize_t count) noexcept:
    """Return whether the pairs (major, minor) are strictly ascending."""
    cdef Py_ssize_t i
    cdef bint is_ascending = True
    for i in range(1, count):
        is_ascending &= major[i] + (minor[i] > minor[i - 1]) > major[i - 1]
    return is_ascending


cdef int sort_edges(PredecessorLists lists, const int32_t* source, const int32_t* target) except -1:
    """Set `input_order` by a radix sort. The order by source is temporarily stored in `weight`."""
    cdef int64_t* by_source = NULL
    if not is_strictly_ascending(source, target, lists.n_edges):
        by_source = <int64_t*>lists.weight
        sort_by_key(lists, source, NULL, by_source)
    reserve_capacity(&lists.input_order, lists.n_edges, sizeof(int64_t))
    return sort_by_key(lists, target, by_source, lists.input_order)


cdef int sort_by_key(PredecessorLists lists, const int32_t* key, const int64_t* order, int64_t* out) except -1:
    """Write `order` (NULL for the identity) to `out`, stably sorted by `key`. It borrows `indptr`, which is all 0."""
    cdef int64_t* next_index = lists.indptr
    cdef Py_ssize_t i, edge
    for i in range(lists.n_edges):
        next_index[key[i] + 1] += 1
    for i in range(lists.n_states):
        next_index[i + 1] += next_index[i]
    for i in range(lists.n_edges):
        edge = i if order == NULL else order[i]
        out[next_index[key[edge]]] = edge
        next_index[key[edge]] += 1
        poll_interrupt(&lists.estimated_ns, 4)
    memset(next_index, 0, (lists.n_states + 1) * sizeof(int64_t))
    return 0


cdef inline Py_ssize_t append_edge(PredecessorLists lists, Py_ssize_t count, int32_t source, double weight) noexcept:
    lists.source[count], lists.weight[count] = source, weight
    return count + 1


cdef int append_boundary_rows(PredecessorLists lists) except -1:
    cdef Py_ssize_t m = lists.n_states, count = lists.n_edges, j, e
    for e in range(lists.n_edges if lists.n_silent else 0):
        count += lists.label[lists.source[e]] < 0
    lists.reserve_edges(count)
    count = lists.n_edges
    for j in range(m):
        if lists.n_silent:
            for e in range(lists.indptr[j], lists.indptr[j + 1]):
                if lists.label[lists.source[e]] < 0:
                    count = append_edge(lists, count, lists.source[e], lists.weight[e])
        if lists.start[j] > -INFINITY:
            count = append_edge(lists, count, m, lists.start[j])
        lists.indptr[m + j + 1] = count
    for j in range(m):
        if lists.end[j] > -INFINITY:
            count = append_edge(lists, count, j, lists.end[j])
    lists.indptr[2 * m + 1] = count
    return 0


cdef int sort_silent_states(PredecessorLists lists) except -1:
    """Topological sort by depth-first search over predecessors, which preserves an already valid order.

    The search's stack grows down from the end of `silent_order`. While a state is on it, its `rank` is -1 minus the
    number of predecessors visited.
    """
    cdef Py_ssize_t n_silent = lists.n_silent, top = n_silent, n_sorted = 0, root, state, source, e
    allocate_zeros(&lists.rank, lists.n_states, sizeof(int32_t))
    reserve_capacity(&lists.silent_order, n_silent, sizeof(int32_t))
    cdef int32_t* order = lists.silent_order
    cdef int32_t* rank = lists.rank
    for root in range(lists.n_states if n_silent else 0):
        if lists.label[root] < 0 and not rank[root]:
            top -= 1
            order[top], rank[root] = root, -1
        while top < n_silent:
            state = order[top]
            e = lists.indptr[state] - 1 - rank[state]
            if e == lists.indptr[state + 1]:
                order[n_sorted], rank[state] = state, n_sorted + 1
                n_sorted, top = n_sorted + 1, top + 1
                continue
            source = lists.source[e]
            rank[state] -= 1
            if rank[source] < 0:
                path = [order[e] for e in range(top, n_silent)]
                raise SilentCycleError(*path[:path.index(source) + 1])
            if lists.label[source] < 0 and not rank[source]:
                top -= 1
                order[top], rank[source] = source, -1
    return 0
