"""Selects the instruction set at import."""

import os
from importlib.util import find_spec

cdef extern from *:
    """
    #if defined(_MSC_VER) && defined(_M_X64)
    #include <intrin.h>
    static int get_max_lanes(void) {
        int basic[4], extended[4];
        __cpuid(basic, 1);
        if ((basic[2] & 0x18001000) != 0x18001000) return 2;  /* FMA, OSXSAVE, AVX */
        __cpuidex(extended, 7, 0);
        if ((extended[1] & 0xc0030000) == 0xc0030000 && (_xgetbv(0) & 0xe6) == 0xe6) return 8;
        return (extended[1] & 0x20) && (_xgetbv(0) & 6) == 6 ? 4 : 2;
    }
    #elif defined(__x86_64__)
    static int get_max_lanes(void) {
        if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 2;
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 8 : 4;
    }
    #else
    static int get_max_lanes(void) { return 2; }
    #endif
    """
    int get_max_lanes()

_LANES = {"baseline": 2, "avx2": 4, "avx512": 8}

# A build for several architectures, such as universal2, has only the baseline kernels.
AVAILABLE = tuple([
    name for name in _LANES if _LANES[name] <= get_max_lanes() and find_spec(f"kbest._engine.kernels.{name}")
])
ACTIVE = os.environ.get("KBEST_SIMD") or AVAILABLE[len(AVAILABLE) - 1]
if ACTIVE not in AVAILABLE:
    raise ValueError(f"KBEST_SIMD is {ACTIVE!r}, but this CPU and this build support only {', '.join(AVAILABLE)}")
LANES = _LANES[ACTIVE]
