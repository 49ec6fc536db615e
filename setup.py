"""The cffi build: our extension, and oneDNN's declarations for loading it at run time."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cffi import FFI
from setuptools import setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
# Apple's compiler has no OpenMP; the kernels then run on one thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]
# Without contraction a * b + c rounds twice, as in NumPy; kernels ask for FMA where they want it.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
FLAGS += ["-fno-schedule-insns"]  # on Arm, GCC would load so far ahead that a tile's sums spill
QUICK = ["-O1", "-g1"] if "-DQUICK_BUILD" in os.environ.get("CFLAGS", "") else []  # see simd.h


class ParallelBuild(build_ext):
    """Compiles the sources side by side: setuptools does so only for separate extensions."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_together(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_together
        super().build_extensions()


native = FFI()
for part in ("kernels", "runtime"):
    native.cdef((CSRC / part / "api.h").read_text())
native.set_source(
    "onednn_ops.runtime._native",
    '#include "kernels/kernel.h"\n#include "runtime/api.h"',
    sources=sorted(map(str, CSRC.rglob("*.c"))),
    depends=sorted(map(str, CSRC.rglob("*.h"))),
    include_dirs=[str(CSRC), np.get_include()],
    extra_compile_args=[*FLAGS, "-fno-strict-aliasing", *OPENMP, *QUICK],
    extra_link_args=OPENMP,
    libraries=["m"],
)

dnnl = FFI()
dnnl.cdef((CSRC / "dnnl_abi.h").read_text())
dnnl.set_source("onednn_ops.backends.onednn._dnnl", None)

if __name__ == "__main__":
    setup(cffi_modules=["setup.py:native", "setup.py:dnnl"], cmdclass={"build_ext": ParallelBuild})
