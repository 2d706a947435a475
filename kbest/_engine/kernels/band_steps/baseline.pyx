"""The band step for any x86-64 or 64-bit Arm CPU."""

include "step.pxi"
