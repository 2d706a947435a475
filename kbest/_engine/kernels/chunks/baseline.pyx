"""The chunk kernels for any x86-64 or 64-bit Arm CPU."""

include "vector.pxi"
