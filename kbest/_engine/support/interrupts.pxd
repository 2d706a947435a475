cdef enum:
    POLL_INTERVAL_NS = 4_000_000

# Raises KeyboardInterrupt after Ctrl-C, also in the worker threads of a batch.
cdef int check_interrupt() except -1 nogil


cdef inline int poll_interrupt(Py_ssize_t* counter, Py_ssize_t estimated_ns) except -1 nogil:
    """Add `estimated_ns` to the caller's `counter`, and check for Ctrl-C once per POLL_INTERVAL_NS."""
    counter[0] += estimated_ns
    if counter[0] >= POLL_INTERVAL_NS:
        counter[0] = 0
        check_interrupt()
    return 0
