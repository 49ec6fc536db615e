"""The cffi build: our extension, and oneDNN's declarations for loading it at run time."""

import os
import sys
from pathlib import Path

import numpy as np
from cffi import FFI
from setuptools import setup

CSRC = Path("csrc")
# Apple's compiler has no OpenMP; the kernels then run on one thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]
# Without contraction a * b + c rounds twice, as in NumPy; kernels ask for FMA where they want it.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]


def extension(*flags: str) -> FFI:
    ffi = FFI()
    for part in ("kernels", "runtime"):
        ffi.cdef((CSRC / part / "api.h").read_text())
    ffi.set_source(
        "onednn_ops.runtime._native",
        '#include "kernels/kernel.h"\n#include "runtime/api.h"',
        sources=sorted(map(str, CSRC.rglob("*.c"))),
        depends=sorted(map(str, CSRC.rglob("*.h"))),
        include_dirs=[str(CSRC), np.get_include()],
        extra_compile_args=[*FLAGS, "-fno-strict-aliasing", *OPENMP, *flags],
        extra_link_args=[*OPENMP, *flags],
        libraries=["m"],
    )
    return ffi


native = extension(*["-O1"] * ("-DQUICK_BUILD" in os.environ.get("CFLAGS", "")))  # see simd.h

dnnl = FFI()
dnnl.cdef((CSRC / "dnnl_abi.h").read_text())
dnnl.set_source("onednn_ops.backends.onednn._dnnl", None)

if __name__ == "__main__":
    setup(cffi_modules=["setup.py:native", "setup.py:dnnl"])
