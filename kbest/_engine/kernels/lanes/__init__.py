"""Kernels for batches of short inputs, one input per SIMD lane."""
