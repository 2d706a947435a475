"""Stores paths as shared runs, and extracts their states, silent cells, segments and differences."""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memmove

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport (
    ArrayHeader, get_data_pointer, init_inline_buffer, release_array, reserve_capacity,
)
from kbest._engine.trellis.graph cimport Graph

import numpy as np

from kbest._support.limits import require_memory

cdef object empty = np.empty
cdef object UINT8 = np.dtype(np.uint8), UINT16 = np.dtype(np.uint16), UINT32 = np.dtype(np.uint32)


cdef inline object get_state_dtype(PathSet paths):
    return UINT8 if paths.width == 1 else UINT16 if paths.width == 2 else UINT32


cdef PathSet create_path_set(Graph graph, Py_ssize_t length):
    cdef PathSet paths = PathSet.__new__(PathSet)
    paths.entries = <PathEntry*>init_inline_buffer(&paths.inline_storage.entries, sizeof(PathEntry))
    paths.runs = <PathRun*>init_inline_buffer(&paths.inline_storage.runs, sizeof(PathRun))
    paths.pool = init_inline_buffer(&paths.inline_storage.pool, sizeof(paths.inline_storage.states))
    paths.length = length
    paths.width = get_index_width(graph.n_states)
    paths.keys_per_position = graph.n_silent + 1
    return paths


@cython.no_gc
cdef class Int64Table:
    def __dealloc__(self):
        release_array(self.cells)

    cdef int64_t* append_row(self, Py_ssize_t width) except NULL:
        reserve_capacity(&self.cells, self.size + width, sizeof(int64_t))
        self.size += width
        return self.cells + self.size - width

    cdef object to_array(self, Py_ssize_t width):
        table = empty((self.size // width, width), np.int64)
        if self.size:
            memcpy(get_data_pointer(table), self.cells, self.size * sizeof(int64_t))
        return table


cdef struct InlineSlices:
    ArrayHeader header
    RunSlice items[16]


@cython.no_gc
cdef class SliceList:
    """The run slices of one path, in order. Each reader has its own, since threads may share a PathSet."""

    cdef InlineSlices inline_storage
    cdef RunSlice* items
    cdef Py_ssize_t count

    def __dealloc__(self):
        release_array(self.items)


cdef struct SegmentRule:
    const int32_t* label  # (m,)
    const uint8_t* starts  # (m,) or NULL


cdef inline bint begins_segment(SegmentRule rule, Py_ssize_t state, int32_t previous_label) noexcept nogil:
    return rule.label[state] != previous_label or (rule.starts != NULL and rule.starts[state])


cdef struct VisitCursor:  # a read position in one run's `visits`
    int64_t begin, offset, key


@cython.no_gc
cdef class PathSet:
    def __dealloc__(self):
        release_array(self.entries)
        release_array(self.runs)
        release_array(self.pool)
        release_array(self.visits)
        release_array(self.stacked)

    cdef int add_run(self, PathRun run) except -1 nogil:
        reserve_capacity(&self.runs, self.n_runs + 1, sizeof(PathRun))
        self.runs[self.n_runs] = run
        self.n_runs, self.last_visit = self.n_runs + 1, 0
        return 0

    cdef int add_entry(self, double score, int64_t parent, int64_t cut, int64_t run) except -1 nogil:
        reserve_capacity(&self.entries, self.count + 1, sizeof(PathEntry))
        self.entries[self.count] = PathEntry(score, parent, cut, run)
        self.count += 1
        return 0

    cdef int add_visit(self, int64_t key) except -1 nogil:
        cdef uint64_t delta = key ^ self.last_visit
        reserve_capacity(&self.visits, max(self.n_visits + 10, 64), 1)
        while delta >> 7:
            self.visits[self.n_visits] = <uint8_t>(delta | 128)
            self.n_visits, delta = self.n_visits + 1, delta >> 7
        self.visits[self.n_visits] = <uint8_t>delta
        self.n_visits, self.last_visit = self.n_visits + 1, key
        return 0

    cdef int stack_visit(self, int64_t key) except -1 nogil:
        reserve_capacity(&self.stacked, self.n_stacked + 1, sizeof(int64_t))
        self.stacked[self.n_stacked] = key
        self.n_stacked += 1
        return 0

    cdef int add_stacked_visits(self) except -1 nogil:
        while self.n_stacked:
            self.n_stacked -= 1
            self.add_visit(self.stacked[self.n_stacked])
        return 0

    cdef int retain_paths(self, const int64_t* ranks, Py_ssize_t count) except -1:
        cdef Py_ssize_t old_size = self.count, i, slice_index, estimated_ns = 0
        cdef SliceList slices
        cdef PathRun run
        for i in range(count):
            slices = split_path(self, ranks[i])
            for slice_index in range(slices.count):
                run = self.runs[slices.items[slice_index].run]
                run.low, run.earlier = slices.items[slice_index].low, self.n_runs - 1 if slice_index else -1
                self.add_run(run)
            self.add_entry(self.entries[ranks[i]].score, -1, INT64_MAX, self.n_runs - 1)
            poll_interrupt(&estimated_ns, 50 * slices.count)
        memmove(self.entries, self.entries + old_size, count * sizeof(PathEntry))
        self.count = count
        return 0

    cdef int write_path(self, Py_ssize_t rank, char* row) except -1:
        cdef SliceList slices = split_path(self, rank)
        cdef Py_ssize_t i
        for i in range(slices.count):
            copy_slice(self, slices.items[i], row)
        return 0

    def get_score(self, Py_ssize_t rank):
        return self.entries[rank].score

    def get_scores(self):
        scores = empty(self.count)
        cdef double* out = <double*>get_data_pointer(scores)
        cdef Py_ssize_t rank
        for rank in range(self.count):
            out[rank] = self.entries[rank].score
        return scores

    def load_states(self):
        """Called when the states are read but absent. A subclass may load them."""
        raise ValueError('method="no_backtrack" returns only scores: use another method to get the paths')

    cdef object build_states(self, ranks):
        """Return the states of the paths `ranks`. For None, build all paths, each from its parent's row."""
        cdef Py_ssize_t size = self.length * self.width, rank, cut, estimated_ns = 0
        cdef Py_ssize_t count = self.count if ranks is None else len(ranks)
        cdef int64_t run, high
        cdef PathEntry entry
        if <double>count * size > 1e8:
            require_memory(count * <double>size, "read .segments or .differences of each path instead")
        states = empty((count, self.length), get_state_dtype(self))
        cdef char* rows = <char*>get_data_pointer(states)
        for rank in range(count):
            poll_interrupt(&estimated_ns, size)
            if ranks is not None:
                self.write_path(ranks[rank], rows + rank * size)
                continue
            entry = self.entries[rank]
            if entry.parent >= 0:
                cut = get_first_position(self, entry.cut) * self.width
                memcpy(rows + rank * size + cut, rows + entry.parent * size + cut, size - cut)
            run, high = entry.run, entry.cut
            while high > 0:
                if self.runs[run].low < high:
                    copy_slice(self, RunSlice(run, self.runs[run].low, high), rows + rank * size)
                    high = self.runs[run].low
                run = self.runs[run].earlier
        return states

    def get_states(self, Py_ssize_t rank):
        states = empty(self.length, get_state_dtype(self))
        self.write_path(rank, <char*>get_data_pointer(states))
        return states

    def get_silent_cells(self, Py_ssize_t rank):
        """Return rows of (number of preceding symbols, index among the silent states), in path order."""
        table = (<Int64Table>self.read_silent_cells(rank)).to_array(2)[::-1]
        if self.silent_indices is not None:
            table[:, 1] = self.silent_indices[table[:, 1]]
        return table

    def read_silent_cells(self, Py_ssize_t rank):
        """As `get_silent_cells`, but as an Int64Table in reverse order, and with the indices of a product graph."""
        cdef Int64Table cells = Int64Table()
        cdef SliceList slices = split_path(self, rank)
        cdef VisitCursor first_cursor = VisitCursor(0, 0, 0), other_cursor = first_cursor
        cdef Py_ssize_t i
        reserve_capacity(&cells.cells, 2 * min(self.n_visits, 512), sizeof(int64_t))  # a visit takes at least a byte
        for i in range(slices.count - 1, -1, -1):
            # A path re-enters the first run repeatedly, so that run has its own cursor.
            read_visits(
                self, slices.items[i], &other_cursor if self.runs[slices.items[i].run].visits_begin else &first_cursor,
                cells,
            )
        return cells

    def get_differences(self, Py_ssize_t rank):
        """Return the (start, stop) intervals in which path `rank` differs from the first path."""
        cdef Int64Table intervals = find_differences(self, split_path(self, rank))
        return [(intervals.cells[i], intervals.cells[i + 1]) for i in range(0, intervals.size, 2)]

    def get_segments(
        self, encoder, ranks, *, Py_ssize_t start=0, Py_ssize_t stop=INT64_MAX, int only=-1,
        bint differences=False, Py_ssize_t best_rank=0,
    ):
        """Return rows of (rank, label, start, stop). `encoder` must be the same LabelEncoder in every call."""
        labels, starts = encoder.state_labels, encoder.segment_starts
        cdef SegmentRule rule = SegmentRule(<int32_t*>get_data_pointer(labels), NULL)
        if starts is not None:
            rule.starts = <uint8_t*>get_data_pointer(starts)
        cdef Int64Table rows = Int64Table(), intervals
        cdef SliceList slices
        cdef Py_ssize_t rank, i, slice_index, estimated_ns = 0, old_size
        if self.boundaries is None:
            self.boundaries = find_boundaries(self, rule)
        for rank in ranks:
            old_size, slice_index, slices = rows.size, 0, split_path(self, rank)
            if differences and rank != best_rank:
                intervals = find_differences(self, slices)
                for i in range(0, intervals.size, 2):
                    slice_index = add_segments(
                        self, rows, rank, slices, slice_index, intervals.cells[i], intervals.cells[i + 1], rule, only
                    )
            else:
                add_segments(self, rows, rank, slices, 0, start, min(stop, self.length), rule, only)
            poll_interrupt(&estimated_ns, 1000 + self.length // 16 + rows.size - old_size)
        return rows.to_array(4)

    def project_to_base(self, Graph product, Graph base):
        """Project paths through the `product` graph onto the `base` graph, in place."""
        cdef Py_ssize_t i, step, estimated_ns = 0
        cdef int width = get_index_width(base.n_states)
        if width > self.width:
            reserve_capacity(&self.pool, self.n_pooled, width)
        for step in range(self.n_pooled):  # in the order that overwrites no unread state
            i = self.n_pooled - 1 - step if width > self.width else step
            write_state(self.pool, width, i, product.origin[read_state(self.pool, self.width, i)])
            if not step & 0xFFFFF:
                poll_interrupt(&estimated_ns, 0xFFFFF)
        self.width = width
        if product.n_silent:
            indices = np.zeros(base.n_states, np.int64)
            indices[base.silent_states] = np.arange(base.n_silent)
            self.silent_indices = indices[product.arrays.origin[product.silent_states]]
        return self

    def __reduce__(self):
        return restore, (
            self.length, self.width, self.keys_per_position, self.silent_indices,
            (<char*>self.entries)[:self.count * sizeof(PathEntry)],
            (<char*>self.runs)[:self.n_runs * sizeof(PathRun)] if self.n_runs else b"",
            (<char*>self.pool)[:self.n_pooled * self.width] if self.n_pooled else b"",
            (<char*>self.visits)[:self.n_visits] if self.n_visits else b"",
        )


def restore(length, width, keys_per_position, silent_indices, bytes entries, bytes runs, bytes pool, bytes visits):
    """Rebuild a PathSet from the arguments in `__reduce__`. Pickles store them, so their order is fixed."""
    cdef PathSet paths = PathSet.__new__(PathSet)
    paths.length, paths.width, paths.keys_per_position = length, width, keys_per_position
    paths.silent_indices = silent_indices
    paths.count = load_array(&paths.entries, entries, sizeof(PathEntry))
    paths.n_runs = load_array(&paths.runs, runs, sizeof(PathRun))
    paths.n_pooled = load_array(&paths.pool, pool, width)
    paths.n_visits = load_array(&paths.visits, visits, 1)
    return paths


cdef Py_ssize_t load_array(void* slot, bytes data, Py_ssize_t size) except -1:
    reserve_capacity(slot, len(data), 1)
    memcpy((<void**>slot)[0], <const char*>data, len(data))
    return len(data) // size


cdef inline Py_ssize_t get_first_position(PathSet paths, int64_t key) noexcept nogil:
    """Return the first position whose emitting cell has a key >= `key`."""
    if paths.keys_per_position > 1 and key < INT64_MAX:
        key = (key + paths.keys_per_position - 1) // paths.keys_per_position
    return min(max(key - 1, 0), paths.length)


cdef inline void copy_slice(PathSet paths, RunSlice run_slice, char* row) noexcept nogil:
    cdef Py_ssize_t start = get_first_position(paths, run_slice.low), stop = get_first_position(paths, run_slice.high)
    cdef Py_ssize_t width = paths.width, base = paths.runs[run_slice.run].base
    if stop > start:
        memcpy(row + start * width, <char*>paths.pool + (base + start) * width, (stop - start) * width)


cdef SliceList split_path(PathSet paths, Py_ssize_t rank):
    cdef SliceList slices = SliceList.__new__(SliceList)
    cdef Py_ssize_t count = 0, start, i
    cdef int64_t floor = 0, high, run
    cdef PathEntry entry
    slices.items = <RunSlice*>init_inline_buffer(&slices.inline_storage.header, sizeof(slices.inline_storage.items))
    while rank >= 0:
        entry, start = paths.entries[rank], count
        run, high = entry.run, entry.cut
        while high > floor:
            if paths.runs[run].low < high:
                reserve_capacity(&slices.items, count + 1, sizeof(RunSlice))
                slices.items[count] = RunSlice(run, max(paths.runs[run].low, floor), high)
                count += 1
                high = paths.runs[run].low
            run = paths.runs[run].earlier
        for i in range((count - start) // 2):
            slices.items[start + i], slices.items[count - 1 - i] = slices.items[count - 1 - i], slices.items[start + i]
        floor, rank = entry.cut, entry.parent
    slices.count = count
    return slices


cdef int read_visits(PathSet paths, RunSlice run_slice, VisitCursor* cursor, Int64Table cells) except -1:
    """Append the silent cells of `run_slice` to `cells`, in reverse order."""
    cdef PathRun run = paths.runs[run_slice.run]
    cdef int64_t key, offset, shift
    cdef int64_t* cell
    if cursor.begin != run.visits_begin:
        cursor[0] = VisitCursor(run.visits_begin, run.visits_begin, 0)
    while cursor.offset < run.visits_end:
        key, offset, shift = cursor.key, cursor.offset, 0
        while not shift or paths.visits[offset - 1] >> 7:
            key ^= <int64_t>(paths.visits[offset] & 127) << shift
            offset, shift = offset + 1, shift + 7
        if key < run_slice.low:
            break
        cursor.offset, cursor.key = offset, key
        if key < run_slice.high:
            cell = cells.append_row(2)
            cell[0], cell[1] = key // paths.keys_per_position, key % paths.keys_per_position - 1
    return 0


cdef Int64Table find_boundaries(PathSet paths, SegmentRule rule):
    cdef Int64Table boundaries = Int64Table()
    cdef Py_ssize_t t = 0
    while t < paths.length:
        t = find_segment_stop(paths, 0, t, paths.length, rule)
        boundaries.append_row(1)[0] = t
    return boundaries


cdef Py_ssize_t find_segment_stop(
    PathSet paths, int64_t base, Py_ssize_t t, Py_ssize_t stop, SegmentRule rule
) noexcept nogil:
    cdef const void* pool = paths.pool
    cdef int width = paths.width
    cdef int32_t current = rule.label[read_state(pool, width, base + t)]
    t += 1
    while t < stop and not begins_segment(rule, read_state(pool, width, base + t), current):
        t += 1
    return t


cdef Py_ssize_t find_next_boundary(PathSet paths, Py_ssize_t t) noexcept nogil:
    """Return the index in `boundaries` of the first boundary > t."""
    cdef Py_ssize_t low = 0, high = paths.boundaries.size - 1, middle
    while low < high:
        middle = (low + high) // 2
        if paths.boundaries.cells[middle] > t:
            high = middle
        else:
            low = middle + 1
    return low


cdef Py_ssize_t add_segments(
    PathSet paths, Int64Table rows, Py_ssize_t rank, SliceList slices, Py_ssize_t slice_index,
    Py_ssize_t start, Py_ssize_t stop, SegmentRule rule, int only,
) except -1:
    """Append a path's segments within [start, stop). Return the index of the slice at which to resume."""
    cdef Py_ssize_t t = start, segment_stop, slice_stop, boundary, state
    cdef int64_t base
    cdef int64_t* row = NULL
    cdef int32_t current, last = -1
    while t < stop:
        slice_stop = min(get_first_position(paths, slices.items[slice_index].high), stop)
        if slice_stop <= t:
            slice_index += 1
            continue
        base = paths.runs[slices.items[slice_index].run].base
        boundary = 0 if base else find_next_boundary(paths, t)
        while t < slice_stop:
            state = read_state(paths.pool, paths.width, base + t)
            current = rule.label[state]
            if base:
                segment_stop = find_segment_stop(paths, base, t, slice_stop, rule)
            else:
                segment_stop = min(paths.boundaries.cells[boundary], slice_stop)
                boundary += 1
            if only < 0 or current == only:
                if begins_segment(rule, state, last):
                    row = rows.append_row(4)
                    row[0], row[1], row[2] = rank, current, t
                row[3] = segment_stop
            t, last = segment_stop, current
    return slice_index


cdef Int64Table find_differences(PathSet paths, SliceList slices):
    cdef Int64Table intervals = Int64Table()
    cdef Py_ssize_t i, t, stop, start
    cdef int64_t base
    for i in range(slices.count):
        base = paths.runs[slices.items[i].run].base
        t, stop = get_first_position(paths, slices.items[i].low), get_first_position(paths, slices.items[i].high)
        while base and t < stop:
            start = skip_states(paths, base, t, stop, True)
            t = skip_states(paths, base, start, stop, False)
            if t == start:
                break
            if not intervals.size or intervals.cells[intervals.size - 1] != start:
                intervals.append_row(2)[0] = start
            intervals.cells[intervals.size - 1] = t
    return intervals


cdef inline Py_ssize_t skip_states(
    PathSet paths, int64_t base, Py_ssize_t t, Py_ssize_t stop, bint while_equal
) noexcept nogil:
    cdef const char* pool = <const char*>paths.pool
    cdef int width = paths.width
    cdef uint64_t states, first, ONES = 0x0101010101010101
    while width == 1 and t + 8 <= stop:  # eight states at a time: paths can differ over millions of positions
        memcpy(&states, pool + base + t, 8)
        memcpy(&first, pool + t, 8)
        states ^= first
        if states if while_equal else (states - ONES) & ~states & (ONES << 7):
            break
        t += 8
    while t < stop and (read_state(pool, width, base + t) == read_state(pool, width, t)) == while_equal:
        t += 1
    return t
