"""A logarithm that is bitwise identical on every machine, for the tables that determine ties.

The results of NumPy and libm depend on the CPU. This one only adds and multiplies, and is accurate to 0.51 ulp. With x
= 2^k c (1 + r), where c is a multiple of 1/128, it is k log 2 + log c + log(1 + r), each as a double-double.
"""

from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from kbest._engine.support.arithmetic cimport add_compensated
from kbest._engine.support.interrupts cimport poll_interrupt
from kbest._engine.support.memory cimport get_data_pointer

import numpy as np

cdef enum:
    STEPS = 128
    MIN_STEP = 96   # c ranges from 0.75
    MAX_STEP = 192  # to 1.5


cdef struct Logarithm:
    double high, low  # `high` is a multiple of 2 ** -40, so a sum of 1,000 of them is exact


cdef Logarithm compute_log_ratio(numerator, denominator):
    """Return 2 atanh((a - b) / (a + b)) for `numerator` a and `denominator` b, in fixed point with 80 bits."""
    power = (abs(numerator - denominator) << 81) // (numerator + denominator)
    total, order = 0, 1
    while power:
        total += power // order
        power, order = power * (numerator - denominator) ** 2 // (numerator + denominator) ** 2, order + 2
    total = total if numerator > denominator else -total
    return Logarithm((total >> 40) * 2.0 ** -40, (total - (total >> 40 << 40)) * 2.0 ** -80)


cdef Logarithm LOG_2 = compute_log_ratio(2, 1)
cdef Logarithm LOG_C[MAX_STEP + 1]
cdef double INVERSE_C[MAX_STEP + 1]
for step in range(MIN_STEP, MAX_STEP + 1):
    LOG_C[step], INVERSE_C[step] = compute_log_ratio(step, STEPS), float(STEPS) / step


cdef double compute_log(double x) noexcept nogil:
    if not 0 < x < INFINITY:
        return -INFINITY if x == 0 else x if x > 0 else NAN
    cdef int64_t bits, k = 0
    if x < 2.0 ** -1000:
        x, k = x * 2.0 ** 100, -100
    memcpy(&bits, &x, 8)
    cdef int64_t exponent = ((bits + (1LL << 51)) >> 52) - 1023
    bits, k = bits - exponent * (1LL << 52), k + exponent
    memcpy(&x, &bits, 8)

    cdef int i = <int>(x * STEPS + 0.5)
    cdef double c = i * (1.0 / STEPS), r = (x - c) * INVERSE_C[i], head
    cdef uint64_t leading
    memcpy(&leading, &r, 8)
    leading = leading >> 24 << 24  # so that its product with c is exact
    memcpy(&head, &leading, 8)
    cdef double square = r * r
    cdef double series = (1.0 / 3 * r - 0.5) + square * (
        (1.0 / 5 * r - 0.25) + square * ((1.0 / 7 * r - 1.0 / 6) + square * (1.0 / 9 * r - 0.125))
    )
    cdef double high = k * LOG_2.high + LOG_C[i].high, low = k * LOG_2.low + LOG_C[i].low
    low += ((x - c) - head * c) * INVERSE_C[i]
    add_compensated(&high, &low, head)
    return high + (low + square * series)


def log(probabilities):
    """Return the natural log of each item, as a new float64 array. log(0) is -inf."""
    logs = np.array(probabilities, np.float64, order="C")
    cdef double* value = <double*>get_data_pointer(logs)
    cdef Py_ssize_t i, estimated_ns = 0
    for i in range(logs.size):
        value[i] = compute_log(value[i])
        poll_interrupt(&estimated_ns, 5)
    return logs
