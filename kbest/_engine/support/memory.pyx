"""The engine's allocator; see memory.pxd."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport free, realloc
from libc.string cimport memmove

from kbest._support.limits import require_memory

cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/mman.h>
    #define prefer_huge_pages(start, size) madvise((void*)((size_t)(start) & ~(size_t)4095), size, MADV_HUGEPAGE)
    #else
    #define prefer_huge_pages(start, size)
    #endif
    static void allocate_and_free(size_t size) { void* volatile block = malloc(size); free(block); }
    """
    void allocate_and_free(size_t size)
    void prefer_huge_pages(void* start, size_t size) nogil

cdef enum:
    HUGE_PAGE_THRESHOLD = 4 * 1024 * 1024      # faulting in small pages costs as much as the pass that fills them
    MAX_RETAINING_BLOCK = 31 * 1024 * 1024     # glibc ignores a freed block above 32 MiB
    ALIGNMENT = 64
    MEMORY_CHECK_INTERVAL = 128 * 1024 * 1024  # bytes of growth between queries of the available memory

# glibc returns freed memory to the system once it exceeds twice the largest block freed so far. A call with two tables
# would then incur page faults every time, which doubles the time of `annotate` on a protein.
allocate_and_free(HUGE_PAGE_THRESHOLD)

ADVICE = "request fewer paths, use the default method, or split the input"

cdef bint is_retaining = False
cdef double unchecked_bytes = 0  # the growth since the last check

# For tests: the allocations remaining until one fails (negative: never), and the number of allocated arrays.
cdef Py_ssize_t countdown = -1
cdef Py_ssize_t n_allocated = 0
cdef bint is_counting = False


def retain_freed_memory():
    """Raise glibc's threshold, as above, to its maximum. Page faults are slow, and do not scale with threads."""
    global is_retaining
    if not is_retaining:
        allocate_and_free(MAX_RETAINING_BLOCK)
    is_retaining = True


def fail_allocation(Py_ssize_t allocation_count):
    """Make one allocation fail after `allocation_count` succeed (negative: never). Return the previous countdown."""
    global countdown, is_counting
    is_counting = True
    remaining, countdown = countdown, allocation_count
    return remaining


def count_allocated_arrays():
    """Return allocations minus releases since fault injection was first enabled. It is not thread-safe."""
    return n_allocated


cdef int reallocate_array(void* slot, Py_ssize_t count, Py_ssize_t size) except -1 nogil:
    global countdown, n_allocated, unchecked_bytes
    cdef ArrayHeader* array = (<ArrayHeader**>slot)[0]
    cdef Py_ssize_t old_capacity = (array - 1).capacity if array != NULL else 0
    cdef Py_ssize_t old_offset = (array - 1).offset if array != NULL else 0
    cdef double capacity = max(<double>count * size, 1.5 * old_capacity)
    unchecked_bytes += capacity - old_capacity  # a race between threads only shifts the next check
    if unchecked_bytes >= MEMORY_CHECK_INTERVAL:
        unchecked_bytes = 0
        with gil:
            require_memory(max(capacity - old_capacity, MEMORY_CHECK_INTERVAL), ADVICE)

    cdef char* raw = NULL
    if countdown != 0 and count >= 0 and capacity < 2.0 ** 62:
        raw = <char*>array - old_offset if old_offset else NULL
        raw = <char*>realloc(raw, <size_t>capacity + ALIGNMENT + sizeof(ArrayHeader))
    if countdown >= 0:
        countdown -= 1
    if raw == NULL:
        with gil:
            raise MemoryError(f"could not allocate {int(capacity):,} bytes: {ADVICE}")

    if capacity >= HUGE_PAGE_THRESHOLD:
        prefer_huge_pages(raw, <size_t>capacity)
    cdef Py_ssize_t offset = sizeof(ArrayHeader) + (-(<size_t>raw + sizeof(ArrayHeader))) % ALIGNMENT
    if not old_offset:
        if old_capacity:
            memmove(raw + offset, array, old_capacity)
        if is_counting:
            n_allocated += 1
    elif offset != old_offset:
        memmove(raw + offset, raw + old_offset, old_capacity)
    (<ArrayHeader*>(raw + offset) - 1)[0] = ArrayHeader(offset, <Py_ssize_t>capacity)
    (<char**>slot)[0] = raw + offset
    return 0


cdef void release_array(void* array) noexcept nogil:
    global n_allocated, unchecked_bytes
    if array != NULL and (<ArrayHeader*>array - 1).offset:
        unchecked_bytes = max(unchecked_bytes - (<ArrayHeader*>array - 1).capacity, 0)
        if is_counting:
            n_allocated -= 1
        free(<char*>array - (<ArrayHeader*>array - 1).offset)


cdef void* get_data_pointer(object array) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data
