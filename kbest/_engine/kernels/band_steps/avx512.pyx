"""The band step for CPUs with AVX-512."""

include "step.pxi"
