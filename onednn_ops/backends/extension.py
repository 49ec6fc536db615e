"""Loads our C extension and chooses its instruction set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

__all__ = ["ISA", "WIDE_PRODUCTS", "ffi", "lib", "short_spins"]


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
_choices = ("portable", "avx2", "auto")
if _wanted not in _choices:
    raise ValueError(f"ONEDNN_OPS_KERNELS must be 'auto', 'avx2' or 'portable', got {_wanted!r}")
_level = lib.ops_select(_choices.index(_wanted))
ISA, WIDE_PRODUCTS = "avx2" if _level else "portable", _level == 2

_probe = np.empty(1)
if lib.ops_array_data(id(_probe)) != _probe.__array_interface__["data"][0]:
    raise ImportError("onednn_ops needs CPython and NumPy 2's array layout")
