"""The kernels that process chunks of one long input, one chunk per SIMD lane."""
