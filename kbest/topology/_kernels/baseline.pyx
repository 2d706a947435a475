"""The kernels for any CPU."""

include "matrix_product.pxi"
include "layers.pxi"
