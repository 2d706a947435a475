# The paths of `Stream.peek`, whose states are copied from the tree only when they are first read.
#
# The traceback records each vertex as a slice of the tree's state blocks, so its cost does not depend on the length of
# the paths. The slices remain valid while the block pool defers its frees; a SnapshotRegistry limits that time.

cimport cython
from libc.stdint cimport int32_t

from kbest._engine.list_viterbi.tree cimport StateSlice, Tree
from kbest._engine.pathset cimport PathSet


@cython.final
cdef class SnapshotRegistry:
    cdef Tree tree
    cdef list references             # weak, to the snapshots since the retired blocks were last freed
    cdef object latest               # that to the snapshot of the tree as it is now, or None
    cdef Py_ssize_t unloaded_size    # the sum of `get_size` over the live snapshots that are not loaded
    cdef Py_ssize_t retained_bytes   # of `references`, and of the retired blocks from `counted_block` on
    cdef int32_t counted_block       # or -1

    cdef PathSnapshot get_latest(self)
    # Prepare the tree for a `feed` of `n_positions`.
    cdef int prepare_feed(self, Py_ssize_t n_positions) except -1


@cython.final
cdef class PathSnapshot(PathSet):
    cdef SnapshotRegistry registry  # None once the states are loaded
    cdef object lock                # held by whoever modifies the tree
    cdef StateSlice* slices         # in the order of the runs
    cdef int32_t n_slices
    cdef object __weakref__

    # Take over the slices that the tree's last traceback recorded, and become the registry's latest snapshot.
    cdef int adopt_slices(self) except -1
    # As `load_states`, for a caller that holds the lock.
    cdef int copy_states(self) except -1
