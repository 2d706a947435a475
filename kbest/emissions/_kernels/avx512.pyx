"""The kernels for CPUs with AVX-512."""

include "densities.pxi"
include "measurements.pxi"
