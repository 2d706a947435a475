# The end-point list of thesis 4.2.2: the interval graph of the tree's vertices, held implicitly.
#
# A vertex covers the half-open interval from its start point to its end point. The list is circular, doubly linked and
# sorted by position, and every update is O(1). A leaf may still grow, so its end point is OPEN and not in the list.

from libc.stdint cimport int32_t, int64_t

cdef enum:
    SENTINEL = 0  # the list's sentinel node; there is no vertex 0
    OPEN = -1


cdef struct EndPoint:
    int64_t position
    int32_t previous, next


cdef inline int32_t get_start_point(int32_t vertex) noexcept nogil:
    return 2 * vertex


cdef inline int32_t get_end_point(int32_t vertex) noexcept nogil:
    return 2 * vertex + 1


cdef inline int32_t get_point_vertex(int32_t point) noexcept nogil:
    return point // 2


cdef inline void append_point(EndPoint* points, int32_t point, int64_t position) noexcept nogil:
    cdef int32_t last = points[SENTINEL].previous
    points[point] = EndPoint(position, last, SENTINEL)
    points[last].next = point
    points[SENTINEL].previous = point


cdef inline void remove_point(EndPoint* points, int32_t point) noexcept nogil:
    cdef int32_t previous = points[point].previous, next = points[point].next
    points[previous].next = next
    points[next].previous = previous


cdef inline void open_interval(EndPoint* points, int32_t vertex, int64_t start) noexcept nogil:
    append_point(points, get_start_point(vertex), start)
    points[get_end_point(vertex)].position = OPEN


cdef inline void remove_interval(EndPoint* points, int32_t vertex) noexcept nogil:
    remove_point(points, get_start_point(vertex))
    if points[get_end_point(vertex)].position != OPEN:
        remove_point(points, get_end_point(vertex))


cdef inline void join_intervals(EndPoint* points, int32_t parent, int32_t child) noexcept nogil:
    """Make the child's interval begin where the parent's did."""
    cdef int32_t start = get_start_point(child)
    remove_point(points, get_end_point(parent))
    remove_point(points, start)
    points[start] = points[get_start_point(parent)]
    points[points[start].previous].next = start
    points[points[start].next].previous = start


cdef inline list find_singly_covered(const EndPoint* points, int64_t length):
    """Return the (start, stop) ranges that exactly one interval covers.

    A start followed directly by its own end is not sufficient, since a longer interval may span both.
    """
    cdef list intervals = []
    cdef Py_ssize_t depth = 0
    cdef int64_t start, stop
    cdef int32_t point = points[SENTINEL].next
    while point != SENTINEL:
        depth += -1 if point & 1 else 1
        start = points[point].position
        point = points[point].next
        stop = length if point == SENTINEL else points[point].position
        if depth == 1 and start < stop:
            intervals.append((start, stop))
    return intervals
