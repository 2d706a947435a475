# The paths that a decoder returns, stored with structural sharing.
#
# A path consists of its parent's cells with keys >= `cut`, preceded by a linked list of runs (see get_cell_key).
# PathRun and PathEntry are pickled as bytes, so their layout is a stored format.

from libc.float cimport DBL_MAX
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t

from kbest._engine.support.memory cimport ArrayHeader
from kbest._engine.trellis.graph cimport Graph


cdef struct PathRun:
    int64_t low                            # the run supplies the cells with keys >= low
    int64_t earlier                        # the run that supplies the preceding cells, or -1
    int64_t base                           # its state at position t is pool[base + t]; 0 on the first path
    int64_t visits_begin, visits_end       # its silent cells in `visits`


cdef struct PathEntry:
    double score
    int64_t parent                         # or -1
    int64_t cut
    int64_t run


cdef struct RunSlice:                      # the cells of one run with low <= key < high
    int64_t run, low, high


cdef struct InlinePath:                    # inline storage for one short path, which avoids allocations in batches
    ArrayHeader entries
    PathEntry entry
    ArrayHeader runs
    PathRun run
    ArrayHeader pool
    char states[128]


cdef class Int64Table:                     # a growable table of int64
    cdef int64_t* cells
    cdef Py_ssize_t size
    cdef int64_t* append_row(self, Py_ssize_t width) except NULL
    cdef object to_array(self, Py_ssize_t width)


cdef class PathSet:
    cdef readonly Py_ssize_t length        # n; may be 0 at the end of a stream
    cdef readonly Py_ssize_t count
    cdef readonly int width                # bytes per state: 1, 2 or 4
    cdef Py_ssize_t keys_per_position      # n_silent + 1

    cdef InlinePath inline_storage
    cdef PathEntry* entries                # (count,)
    cdef PathRun* runs
    cdef void* pool                        # emitting states, starting with those of the first path
    # The keys of silent cells, descending within each run. Each is XORed with the previous key of its run and stored as
    # a varint (7 bits per byte), so most take one byte.
    cdef uint8_t* visits
    cdef int64_t last_visit
    cdef int64_t* stacked
    cdef object silent_indices             # after `project_to_base`: each silent state's index in the base graph
    cdef Py_ssize_t n_runs, n_pooled, n_visits, n_stacked

    cdef Int64Table boundaries             # the first path's label boundaries, computed on first use

    cdef int add_run(self, PathRun run) except -1 nogil
    cdef int add_entry(self, double score, int64_t parent, int64_t cut, int64_t run) except -1 nogil
    cdef int add_visit(self, int64_t key) except -1 nogil
    # For keys in ascending order: push them on a stack, then add them all.
    cdef int stack_visit(self, int64_t key) except -1 nogil
    cdef int add_stacked_visits(self) except -1 nogil
    # Retain only the paths `ranks`, in that order, each with its own list of runs. Path 0 must remain first.
    cdef int retain_paths(self, const int64_t* ranks, Py_ssize_t count) except -1
    cdef object build_states(self, ranks)
    cdef int write_path(self, Py_ssize_t rank, char* row) except -1


cdef PathSet create_path_set(Graph graph, Py_ssize_t length)


cdef inline double get_search_margin(double within) noexcept nogil:
    """Return `within` plus a margin, so that rounding excludes no path that is within the threshold."""
    return min(within * (1 + 1e-9) + 1e-6, DBL_MAX)


cdef inline bint exceeds_threshold(double score, double best, double within) noexcept nogil:
    """Return whether `score` is more than `within` below `best` by both subtractions, which can round differently."""
    return score == -INFINITY or (best - score > within and score < best - within)


cdef inline int get_index_width(Py_ssize_t n_states) noexcept nogil:
    return 1 if n_states <= 1 << 8 else 2 if n_states <= 1 << 16 else 4


cdef inline Py_ssize_t read_state(const void* states, int width, Py_ssize_t index) noexcept nogil:
    if width == 1:
        return (<const uint8_t*>states)[index]
    return (<const uint16_t*>states)[index] if width == 2 else (<const uint32_t*>states)[index]


cdef inline void write_state(void* states, int width, Py_ssize_t index, Py_ssize_t state) noexcept nogil:
    if width == 1:
        (<uint8_t*>states)[index] = <uint8_t>state
    elif width == 2:
        (<uint16_t*>states)[index] = <uint16_t>state
    else:
        (<uint32_t*>states)[index] = <uint32_t>state
