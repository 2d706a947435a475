"""The kernels for CPUs with AVX-512."""

include "matrix_product.pxi"
include "layers.pxi"
