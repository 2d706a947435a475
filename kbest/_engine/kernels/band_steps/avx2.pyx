"""The band step for CPUs with AVX2 and FMA."""

include "step.pxi"
