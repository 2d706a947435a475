"""The kernels for any CPU."""

include "densities.pxi"
include "measurements.pxi"
