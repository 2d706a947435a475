"""The chunk kernels for CPUs with AVX2 and FMA."""

include "vector.pxi"
