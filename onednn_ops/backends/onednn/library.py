"""Finds and loads oneDNN, and says what it can do on this CPU."""

import os
import platform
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
    "EXACT_BYTES",
    "LEVEL",
    "LIBRARY",
    "NATIVE_BF16",
    "READS_PAST_ROWS",
    "VERSION",
    "ffi",
]

SONAME = "libdnnl.3.dylib" if sys.platform == "darwin" else "libdnnl.so.3"
EXECUTOR_CALLS = (
    "stream_create stream_destroy memory_create memory_destroy primitive_execute "
    "memory_set_data_handle"
)
# oneDNN numbers Arm's instruction sets as it does x86's, and has only x86's names for the numbers.
ARM_ISAS = {0x1: "asimd", 0x3: "sve_128", 0x7: "sve_256", 0x27: "sve_512"}
# Instruction sets that we treat alike, by a part of their names. The first that matches counts.
LEVELS = {
    "amx": "amx",
    "avx10": "avx512_bf16",
    "avx512_core_bf16": "avx512_bf16",
    "avx512_core_fp16": "avx512_bf16",
    "avx512": "avx512",
    "avx2": "avx2",
    "sve": "sve",
    "asimd": "neon",
}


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
    ffi.dlopen(path, ffi.RTLD_NODELETE)  # as Python exits, objects may outlive `api`
    api.dnnl_set_primitive_cache_capacity(0)  # ours is bounded more tightly
    calls = [getattr(api, f"dnnl_{name}") for name in EXECUTOR_CALLS.split()]
    extension.lib.ops_bind_onednn(engine[0], [ffi.cast("void *", call) for call in calls])
    return Library(api, engine[0], path, version, isa_name(api, api.dnnl_get_effective_cpu_isa()))


def isa_name(api: Any, number: int) -> str:
    if extension.ON_ARM:
        return ARM_ISAS.get(number, "default")
    return ffi.string(api.dnnl_cpu_isa2str(number)).decode().removeprefix("cpu_isa_")


def level_of(isa: str) -> str:
    return next((level for part, level in LEVELS.items() if part in isa), "basic")


def _newest_first(folder: str | Path) -> list[str]:
    versions = {str(path): path.suffix[1:].zfill(4) for path in Path(folder).glob(f"{SONAME}.*")}
    return sorted(versions, key=versions.__getitem__, reverse=True)


def candidates() -> Iterator[str]:
    """The environment's own libraries, newest first, and then the system's."""
    yield from _newest_first(Path(sys.prefix, "lib"))
    from importlib import metadata  # slow to import, and only a --user install needs it

    for package in metadata.distributions(name="onednn-cpu-gomp"):
        yield from (str(file.locate()) for file in package.files or () if file.name == SONAME)
    yield SONAME
    # Debian's carries its minor version in its name, so the loader does not find it by ours.
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += ["/usr/local/lib", f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64"]
    for folder in filter(os.path.isabs, [*folders, "/usr/lib"]):
        yield from _newest_first(folder)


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
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):  # elsewhere pip has none to offer
        warnings.warn(f"{reason}; using our own kernels and NumPy", RuntimeWarning, stacklevel=1)
    return None, reason


with extension.short_spins():
    LIBRARY, ERROR = load()

LEVEL = level_of(LIBRARY.isa if LIBRARY else "")
VERSION = tuple(map(int, LIBRARY.version.split(".")[:2])) if LIBRARY else (0, 0)
# Early AVX-512 accepts bf16 but emulates it, at a third of fp32's speed.
NATIVE_BF16 = LEVEL in ("avx512_bf16", "amx")
# Whether its products of bytes are summed in 32 bits from the start, and so cannot saturate.
EXACT_BYTES = NATIVE_BF16 or extension.ON_ARM or bool(LIBRARY and "vnni" in LIBRARY.isa)
# bf16 kernels sum this many items at once. Some fill a short block with whatever follows it in
# memory, times zero, and so spread a NaN or an infinity that is there.
BF16_BLOCK = 32 if LEVEL == "amx" else 2
# Convolutions do so in every version; matrix products on AMX in 3.13, but not in 3.2.
READS_PAST_ROWS = LEVEL == "amx" and VERSION > (3, 2)
