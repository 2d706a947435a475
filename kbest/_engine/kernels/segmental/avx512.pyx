"""The semi-Markov kernel for CPUs with AVX-512."""

include "block.pxi"
