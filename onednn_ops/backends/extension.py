"""Loads our C extension and chooses its instruction set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

__all__ = ["ISA", "ffi", "lib", "short_spins"]


@contextmanager
def short_spins() -> Iterator[None]:
    """Have libgomp, if it loads now, idle briefly: long spins starve NumPy's BLAS threads."""
    ours = "GOMP_SPINCOUNT" not in os.environ and "OMP_WAIT_POLICY" not in os.environ
    if ours:
        os.environ["GOMP_SPINCOUNT"] = "1000"
    try:
        yield
    finally:
        if ours:
            del os.environ["GOMP_SPINCOUNT"]


with short_spins():
    from onednn_ops.backends._native import ffi, lib

_wanted = os.environ.get("ONEDNN_OPS_KERNELS") or "auto"
if _wanted not in ("auto", "portable"):
    raise ValueError(f"ONEDNN_OPS_KERNELS must be 'auto' or 'portable', got {_wanted!r}")
ISA = "avx2" if lib.ops_select_avx2(_wanted == "auto") else "portable"

_probe = np.empty(1)
if lib.ops_array_data(id(_probe)) != _probe.__array_interface__["data"][0]:
    raise ImportError("onednn_ops needs CPython and NumPy 2's array layout")
