"""Interrupt handling for kernels that have released the GIL."""

from cpython.exc cimport PyErr_CheckSignals

from kbest._support.threads import worker


cdef int check_interrupt() except -1 nogil:
    with gil:
        PyErr_CheckSignals()
        stop = worker.stop
        if stop is not None and stop.is_set():
            raise KeyboardInterrupt
    return 0
