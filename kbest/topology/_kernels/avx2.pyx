"""The kernels for CPUs with AVX2 and FMA."""

include "matrix_product.pxi"
include "layers.pxi"
