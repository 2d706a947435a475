"""Encodes integers as indices in order of first appearance, with an open-addressing hash table."""

from libc.stdint cimport int32_t, int64_t, uint64_t

from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer

import numpy as np

cdef uint64_t MULTIPLIER = 0x9E3779B97F4A7C15ULL  # 2 ** 64 over the golden ratio, for Fibonacci hashing
cdef object INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64)


def factorize_integers(values):
    """Return the distinct values of a signed integer vector, and each value's int32 index among them."""
    cdef Py_ssize_t size = len(values), distinct_count = 0, i, estimated_ns = 0
    cdef int bits = 1
    while (<Py_ssize_t>1 << bits) < 2 * size:
        bits += 1
    distinct, indices, slots = values.astype(INT64), np.empty(size, INT32), np.zeros(<Py_ssize_t>1 << bits, INT32)
    cdef int64_t* value = <int64_t*>get_data_pointer(distinct)  # compacted in place
    cdef int32_t* index = <int32_t*>get_data_pointer(indices)
    cdef int32_t* table = <int32_t*>get_data_pointer(slots)     # 1 + an index, or 0 if empty
    cdef uint64_t slot, mask = (<uint64_t>1 << bits) - 1
    for i in range(size):
        slot = (<uint64_t>value[i] * MULTIPLIER) >> (64 - bits)
        while table[slot] and value[table[slot] - 1] != value[i]:
            slot = (slot + 1) & mask
        if not table[slot]:
            value[distinct_count] = value[i]
            distinct_count += 1
            table[slot] = distinct_count
        index[i] = table[slot] - 1
        poll_interrupt(&estimated_ns, 20)
    return distinct[:distinct_count], indices
