# The base class of the pointer matrix and the tree: both store columns, and share one traceback.
#
# A node is a chain of cells that paths enter only at the first and leave only at the last: one cell of the matrix, or a
# vertex of the tree. Subclasses implement the methods from `add_column` to `find_run`.

from libc.stdint cimport int32_t, int64_t

from kbest._engine.list_viterbi.column cimport Cell, Column
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.graph cimport Graph

ctypedef int64_t Node  # -1 is none


cdef struct Fork:        # the choices of a node's paths, by rank
    const void* choices  # NULL if the node has one parent
    int width


cdef struct Branch:        # a path being traced
    Node node              # its first node after diverging from its parent path
    int64_t cut            # the key of the first cell that it shares with its parent
    int32_t parent         # the best path with the same cells from there on, or -1
    int32_t next_in_group  # the next path with the same suffix so far, or -1


cdef class BackPointers:
    cdef Graph graph
    cdef Py_ssize_t max_choices        # an exclusive upper bound on a choice
    cdef Branch* branches              # (paths,)
    cdef int32_t* last_path_by_choice  # (max_choices,) scratch, -1 between uses
    cdef Py_ssize_t estimated_ns
    cdef bint defers_copy  # `copy_cells` only records the nodes, so the traceback allocates no states

    cdef int add_column(self, const Column* column) except -1 nogil
    cdef Node get_leaf(self, Py_ssize_t state) noexcept nogil
    cdef Node get_best_parent(self, Node node) noexcept nogil
    cdef Fork load_fork(self, Node node) noexcept nogil
    # `node` must be the argument of the last `load_fork`.
    cdef Node get_parent(self, Node node, Py_ssize_t choice) noexcept nogil
    cdef int64_t get_last_key(self, Node node) noexcept nogil
    # Write the node's cells into the run that `paths` will add next: its position t is pool[base + t].
    cdef int copy_cells(self, Node node, PathSet paths, int64_t base) except -1 nogil
    # Return a run that contains `node` and the best path to it, or -1.
    cdef int64_t find_run(self, Node node, PathSet paths) noexcept nogil

    # Add to `paths` the first `count` paths of `end`, a cell whose links lead from the last column.
    cdef int trace_paths(
        self, const Column* column, const Cell* end, const double* scores, Py_ssize_t count, PathSet paths
    ) except -1 nogil
    cdef int add_best_path_run(self, Node node, PathSet paths) except -1 nogil
    cdef void split_group(self, int32_t representative, Node node, Fork fork) noexcept nogil
