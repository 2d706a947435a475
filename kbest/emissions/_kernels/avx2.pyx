"""The kernels for CPUs with AVX2 and FMA."""

include "densities.pxi"
include "measurements.pxi"
