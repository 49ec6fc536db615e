"""Finds and loads oneDNN, and says what it can do on this CPU."""

import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onednn_ops.backends.onednn._dnnl import ffi
from onednn_ops.runtime import extension

__all__ = [
    "BF16_BLOCK",
    "ERROR",
    "LIBRARY",
    "NATIVE_BF16",
    "READS_PAST_ROWS",
    "WIDE_VECTORS",
    "ffi",
]

SONAME = "libdnnl.3.dylib" if sys.platform == "darwin" else "libdnnl.so.3"
EXECUTOR_CALLS = (
    "stream_create stream_destroy memory_create memory_destroy primitive_execute "
    "memory_set_data_handle"
)


@dataclass(frozen=True)
class Library:
    api: Any
    engine: Any
    path: str
    version: str
    isa: str


def open_library(path: str) -> Library:
    """Raises OSError or ffi.error, with the reason, unless `path` is a oneDNN that we can use."""
    api = ffi.dlopen(path)
    found = api.dnnl_version()
    version = f"{found.major}.{found.minor}.{found.patch}"
    if found.major != 3 or found.minor < 2:
        raise OSError(f"it is oneDNN {version}, and we need the C API of 3.2 or a later 3.x")
    if found.cpu_runtime not in (api.DNNL_RUNTIME_OMP, api.DNNL_RUNTIME_SEQ):
        raise OSError(
            "it is a SYCL, TBB or thread-pool build of oneDNN, and we need an OpenMP one: "
            "onednn-cpu-gomp from PyPI, or 'onednn=*=omp*' from conda-forge"
        )
    engine = ffi.new("dnnl_engine_t *")
    if api.dnnl_engine_create(engine, api.dnnl_cpu, 0):
        raise OSError("it has no CPU engine")
    api.dnnl_set_primitive_cache_capacity(0)  # ours is bounded more tightly
    calls = [getattr(api, f"dnnl_{name}") for name in EXECUTOR_CALLS.split()]
    extension.lib.ops_bind_onednn(engine[0], [ffi.cast("void *", call) for call in calls])
    isa = ffi.string(api.dnnl_cpu_isa2str(api.dnnl_get_effective_cpu_isa())).decode()
    return Library(api, engine[0], path, version, isa.removeprefix("cpu_isa_"))


def candidates() -> Iterator[str]:
    """The environment's own libraries, newest first, and then the system's."""
    versions = {p: p.suffix[1:] for p in Path(sys.prefix, "lib").glob(f"{SONAME}.*")}
    yield from map(str, sorted(versions, key=lambda p: versions[p].zfill(4), reverse=True))
    from importlib import metadata  # slow to import, and only a --user install needs it

    for package in metadata.distributions(name="onednn-cpu-gomp"):
        yield from (str(file.locate()) for file in package.files or () if file.name == SONAME)
    yield SONAME


def load() -> tuple[Library | None, str | None]:
    """The library, or why there is none."""
    chosen = os.environ.get("ONEDNN_OPS_LIBRARY")
    if chosen == "none":
        return None, "oneDNN is turned off by ONEDNN_OPS_LIBRARY=none"
    failures = []
    for path in [chosen] if chosen else candidates():
        try:
            return open_library(path), None
        except (OSError, ffi.error) as error:
            failures.append(f"{path}: {error}")
    if chosen:
        raise ImportError(f"ONEDNN_OPS_LIBRARY names a library that cannot be used. {failures[0]}")
    reason = f"oneDNN did not load ({failures[0]})"
    warnings.warn(f"{reason}; using our own kernels and NumPy", RuntimeWarning, stacklevel=1)
    return None, reason


with extension.short_spins():
    LIBRARY, ERROR = load()

_isa = LIBRARY.isa if LIBRARY else ""
# oneDNN's products are tuned for these CPUs, and ours only for AVX2.
WIDE_VECTORS = _isa.startswith(("avx512", "avx10"))
# Early AVX-512 accepts bf16 but emulates it, at a third of fp32's speed.
NATIVE_BF16 = WIDE_VECTORS and _isa not in ("avx512_core", "avx512_core_vnni")
# bf16 kernels sum this many items at once. Some fill a short block with whatever follows it in
# memory, times zero, and so spread a NaN or an infinity that is there.
BF16_BLOCK = 32 if "amx" in _isa else 2
# Convolutions do so in every version; matrix products on AMX in 3.13, but not in 3.2.
READS_PAST_ROWS = bool(LIBRARY and "amx" in _isa and not LIBRARY.version.startswith("3.2."))
