"""Compiles every .pyx file. KBEST_SANITIZE=1 adds bounds checks and sanitizers."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

IS_MSVC = os.name == "nt"
IS_X86 = sysconfig.get_platform().endswith(("x86_64", "amd64"))
SANITIZE = os.environ.get("KBEST_SANITIZE") == "1"
CORE_COUNT = min(os.process_cpu_count() or 1, 16)
BUILD_DIRECTORY = "build/sanitized" if SANITIZE else "build"
SIMD_HEADER = next(Path("kbest").rglob("simd.h"))
# Cython's runtime support code, such as memoryviews, is compiled once into this module.
SHARED_MODULE = "kbest._engine._cython_runtime"

# Only these modules may use wider instructions; one of them is imported after a CPU check.
SIMD_FLAGS = {
    "avx2": ["/arch:AVX2"] if IS_MSVC else ["-mavx2", "-mfma"],
    "avx512": ["/arch:AVX512"] if IS_MSVC else ["-mavx512f", "-mavx512dq", "-mfma"],
}
LANE_COUNTS = {"avx2": "4", "avx512": "8"}
# Fused multiply-adds chosen by the compiler would make scores depend on the instruction set.
GCC_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-unused"]
COMPILE_FLAGS = ["/O2", "/fp:precise"] if IS_MSVC else GCC_FLAGS
SANITIZER_FLAGS = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": SANITIZE,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,  # with the next, compiles functions to built-ins, which have less call overhead
    "always_allow_keywords": False,
    "embedsignature": True,  # with the next, gives help() and stubtest the signatures of those built-ins
    "embedsignature.format": "clinic",
    "warn.unreachable": False,  # specializing a fused function leaves branches that never run
}


def create_extension(name: str, source: str) -> Extension:
    instruction_set = name.rpartition(".")[2]
    flags = COMPILE_FLAGS + SANITIZER_FLAGS + SIMD_FLAGS.get(instruction_set, [])
    if SANITIZE:  # -Og compiles much faster, but would slow the vector kernels down.
        flags.append("-O1" if instruction_set in ("baseline", *SIMD_FLAGS) else "-Og")
    return Extension(
        name,
        [source],
        include_dirs=[SIMD_HEADER.parent.as_posix()],
        extra_compile_args=flags,
        extra_link_args=SANITIZER_FLAGS,
        define_macros=[("KBEST_LANES", LANE_COUNTS.get(instruction_set, "2"))],
    )


def list_extensions() -> list[Extension]:
    sources = [source for source in sorted(Path("kbest").rglob("*.pyx")) if IS_X86 or source.stem not in SIMD_FLAGS]
    extensions = [create_extension(".".join(source.with_suffix("").parts), source.as_posix()) for source in sources]
    return [*extensions, create_extension(SHARED_MODULE, f"{SHARED_MODULE.replace('.', '/')}.c")]


class BuildExtensions(build_ext):
    """Cython runs only here, so that reading the metadata or making an sdist does not wait for it."""

    def run(self) -> None:
        translated = cythonize(
            self.extensions,
            compiler_directives=DIRECTIVES,
            build_dir=f"{BUILD_DIRECTORY}/c",
            nthreads=CORE_COUNT,
            shared_utility_qualified_name=SHARED_MODULE,
        )
        sources_by_name = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources_by_name[extension.name]
            if f'#include "{SIMD_HEADER.name}"' in Path(extension.sources[0]).read_text("utf-8"):
                extension.depends = [SIMD_HEADER.as_posix()]
        super().run()
        if not SANITIZE:
            self.copy_extensions_to_source()  # Python started in a checkout imports the checkout.


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        cmdclass={"build_ext": BuildExtensions},
        ext_modules=list_extensions(),
        options={"build": {"build_base": BUILD_DIRECTORY, "parallel": CORE_COUNT}},
    )
