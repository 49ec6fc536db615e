"""Loads our C extension and chooses its instruction set."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar

import numpy as np

from onednn_ops.base.dtypes import Array

__all__ = [
    "ISA",
    "ON_ARM",
    "BadIndex",
    "Diverged",
    "address_of",
    "ffi",
    "lib",
    "short_spins",
]

# C adds these to this module; csrc/runtime/module.c and driver.c describe them.
run: Callable[..., bool]
drive: Callable[..., list[Array]]
overlap: Callable[[list[object], list[int]], bool]

# Where steps call Python: NumPy gives no floating-point warnings there, as kernels give none.
QUIET = Context()
QUIET.run(np.seterr, all="ignore")
# Called now and then between the steps of a long call. It stops the call by raising.
stop_check = ContextVar[Callable[[], None] | None]("onednn_ops stop", default=None)


def check_for_stop() -> None:
    if check := stop_check.get():
        check()


class BadIndex(IndexError):
    """A kernel met an index that is out of range. The arguments: it, the length, and the step."""

    def __str__(self) -> str:
        return f"index {self.args[0]} is out of bounds for an axis of size {self.args[1]}"


class Diverged(Exception):
    """A step in Python gave another shape or dtype than was planned. The argument: that step."""


def address_of(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))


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
    from onednn_ops.runtime._native import ffi, lib

_wanted = os.environ.get("ONEDNN_OPS_KERNELS") or "auto"
_choices = ("portable", "avx2", "auto")
if _wanted not in _choices:
    raise ValueError(f"ONEDNN_OPS_KERNELS must be 'auto', 'avx2' or 'portable', got {_wanted!r}")
_vectorised = lib.ops_select(_choices.index(_wanted))
ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
ISA = "portable" if not _vectorised else "neon" if ON_ARM else "avx2"
AVX512 = bool(lib.ops_is_wide(lib.K_MAP))  # most of the "avx2" kernels then run in that form

if lib.ops_install(id(sys.modules[__name__])):
    raise ImportError("onednn_ops needs NumPy 2's C interface")
