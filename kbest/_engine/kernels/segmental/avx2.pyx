"""The semi-Markov kernel for CPUs with AVX2 and FMA."""

include "block.pxi"
