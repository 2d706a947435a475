"""A PathSet that loads its states from a stream's tree on first use; snapshot.pxd has the design."""

cimport cython
from libc.stdint cimport int32_t

from kbest._engine.list_viterbi.state_lists cimport BlockPool, StateBlock, free_retired
from kbest._engine.list_viterbi.tree cimport Tree
from kbest._engine.pathset cimport PathEntry, PathRun, PathSet
from kbest._engine.support.memory cimport release_array, reserve_capacity

from weakref import ref

cdef enum:
    REFERENCE_BYTES = 100


@cython.final
cdef class SnapshotRegistry:
    """Loads the snapshots of a tree once deferring that takes more memory than their states would."""

    def __cinit__(self, Tree tree not None):
        self.tree, self.references, self.counted_block = tree, [], -1

    cdef PathSnapshot get_latest(self):
        return None if self.latest is None else self.latest()

    cdef int prepare_feed(self, Py_ssize_t n_positions) except -1:
        cdef BlockPool* pool = &self.tree.pool
        cdef PathSnapshot latest = self.get_latest(), snapshot
        cdef Py_ssize_t feed_size = n_positions * self.tree.graph.n_states
        cdef int32_t block = pool.retired.head
        while block != self.counted_block:  # blocks are retired at the head
            block, self.retained_bytes = pool.blocks[block].next, self.retained_bytes + sizeof(StateBlock)
        self.counted_block = pool.retired.head
        # The latest snapshot needs none of the blocks retired so far, so `paths = stream.peek()` in a loop loads none.
        if self.unloaded_size == get_size(latest):
            self.references, self.retained_bytes = [] if latest is None else [self.latest], 0
        if self.retained_bytes + feed_size > self.unloaded_size:
            for reference in self.references:
                if (snapshot := reference()) is not None:
                    snapshot.copy_states()
            self.references, self.retained_bytes = [], 0
        if not self.retained_bytes:
            free_retired(pool)
            self.counted_block = -1
        pool.defers_frees, self.latest = self.unloaded_size > 0, None
        return 0


cdef inline Py_ssize_t get_size(PathSnapshot snapshot) noexcept:
    """Return about the bytes that loading takes: positive for a snapshot that is not loaded, and otherwise 0."""
    return 0 if snapshot is None or snapshot.registry is None else (snapshot.length + 1) * snapshot.width


@cython.final
@cython.no_gc_clear
cdef class PathSnapshot(PathSet):
    def __cinit__(self, SnapshotRegistry registry not None, lock):
        cdef Tree tree = registry.tree
        self.registry, self.lock = registry, lock
        self.length, self.width = tree.length - tree.offset, tree.pool.width
        self.keys_per_position = tree.graph.n_silent + 1
        registry.unloaded_size += get_size(self)
        reserve_capacity(&self.entries, 1, sizeof(PathEntry))

    def __dealloc__(self):
        if self.registry is not None:
            self.registry.unloaded_size -= get_size(self)
        release_array(self.slices)

    def __reduce__(self):
        self.load_states()
        return PathSet.__reduce__(self)

    def load_states(self):
        with self.lock:
            self.copy_states()

    cdef int adopt_slices(self) except -1:
        cdef SnapshotRegistry registry = self.registry
        self.slices, self.n_slices = registry.tree.slices, registry.tree.n_slices
        registry.tree.slices, registry.tree.n_slices = NULL, 0
        self.entries[0].run = -1  # makes a reader call `load_states`
        registry.references.append(ref(self))
        registry.latest, registry.retained_bytes = ref(self), registry.retained_bytes + REFERENCE_BYTES
        return 0

    cdef int copy_states(self) except -1:
        if self.registry is None:
            return 0
        cdef Py_ssize_t i
        cdef PathRun* run
        self.n_visits = self.n_stacked = 0  # an earlier call may have been interrupted
        with nogil:
            reserve_capacity(&self.pool, self.n_pooled + 1, self.width)
            for i in range(self.n_slices):
                run = self.runs + self.slices[i].run
                if not i or self.slices[i].run != self.slices[i - 1].run:
                    run.visits_begin, self.last_visit = self.n_visits, 0
                self.registry.tree.copy_slice(self.slices[i], self)
                run.visits_end = self.n_visits
        self.registry.unloaded_size -= get_size(self)
        self.entries[0].run, self.registry = 0, None
        return 0
