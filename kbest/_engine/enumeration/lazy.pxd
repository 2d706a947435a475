# The default decoder: one Viterbi pass, then k-best enumeration, in about O(n E + k log k).
#
# This is Eppstein's algorithm (1998), in the lazy form of Jiménez and Marzal (2003). A path is its parent path plus one
# sidetrack, at an earlier position than the parent's sidetracks. The candidates are the sidetracks of the path's last
# run (see traceback.pxd) and of the runs that it joins. Each run merges them lazily into a sorted list, so popping a
# path pushes only two candidates: its next sibling and its first child.

from libc.stdint cimport int32_t, int64_t

from kbest._engine.enumeration.traceback cimport Traceback
from kbest._engine.pathset cimport PathSet
from kbest._engine.trellis.trellis cimport Trellis

cdef enum:
    UNKNOWN = -2  # as a link's `next`: the list has not been merged this far
    END = -1


cdef struct SidetrackLink:
    int64_t sidetrack
    int32_t next


cdef struct SidetrackMerge:  # the sorted sidetrack list of one run
    int64_t begin, size      # its own unmerged sidetracks; a heap after the first merge step
    int64_t lowest_key       # the minimum key of any sidetrack in the list
    int32_t head, tail       # links; the head is a sentinel
    int32_t inherited        # the last link consumed from the joined run's list, or END


cdef struct Candidate:
    double cost
    int32_t parent, link


cdef class PathEnumerator:       # the workspace, which a batch reuses
    cdef Traceback traceback
    cdef SidetrackLink* links
    cdef SidetrackMerge* merges  # one per run
    cdef int32_t* stack
    cdef Candidate* queue        # a heap, with at most one candidate for each parent
    cdef double* costs           # of each path
    cdef Py_ssize_t n_links, n_queued, estimated_ns


# Run the Viterbi pass, and add the k best paths that score at most `within` below the best.
cdef int search_paths(PathEnumerator self, Trellis trellis, PathSet paths, Py_ssize_t k, double within) except -1 nogil

# The steps of `search_paths`, for local.pyx. This one requires the best path and its sidetracks.
cdef int enumerate_paths(
    PathEnumerator self, Trellis trellis, PathSet paths, Py_ssize_t k, double within, bint local
) except -1 nogil
# Initialise the list of `run`, whose sidetracks were the last to be collected.
cdef int init_sidetrack_list(PathEnumerator self, PathSet paths, Py_ssize_t run) except -1 nogil
# Return the link after `link` in the list of `run`, or END.
cdef int32_t get_next_link(PathEnumerator self, PathSet paths, int32_t run, int32_t link) except -3 nogil
# Push the child of `parent` through `link`, unless that is END. With `replace`, also pop the top candidate.
cdef int push_candidate(PathEnumerator self, Py_ssize_t parent, int32_t link, bint replace) except -1 nogil
# Add the top candidate to `paths` without popping it.
cdef int append_top_path(PathEnumerator self, Trellis trellis, PathSet paths) except -1 nogil
