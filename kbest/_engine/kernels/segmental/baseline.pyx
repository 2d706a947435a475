"""The semi-Markov kernel for any x86-64 or 64-bit Arm CPU."""

include "block.pxi"
