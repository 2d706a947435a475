"""The chunk kernels for CPUs with AVX-512."""

include "vector.pxi"
