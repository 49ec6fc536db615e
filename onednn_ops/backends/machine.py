"""A description of the library and the CPU that we run on."""

import platform
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from onednn_ops.backends.onednn import library
from onednn_ops.base import settings
from onednn_ops.runtime import extension, threads

VERSION = "0.1.0"
FEATURES = ("sse4", "avx", "fma", "f16c", "amx", "asimd", "sve", "bf16", "i8mm")


def info() -> dict[str, Any]:
    """Which oneDNN and kernels are in use, on what CPU, with how many threads."""
    fields: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            fields.setdefault(name.strip(), value.strip())
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    loaded = library.LIBRARY
    return {
        "version": VERSION,
        "onednn": loaded and {"version": loaded.version, "path": loaded.path, "isa": loaded.isa},
        "onednn_error": library.ERROR,
        "cpu": fields.get("model name") or platform.machine(),
        "cpu_features": [flag for flag in flags if flag.startswith(FEATURES)],
        "kernels": extension.ISA,
        "threads": threads.count,
        "native_bf16": library.NATIVE_BF16,
        "device": settings.current().device,
    }


def peak_flops() -> float:
    """The fp32 operations a second that our threads can do, when they touch no memory."""

    def rate() -> float:
        start = time.perf_counter()
        return extension.lib.ops_spin(1 << 21, threads.count) / (time.perf_counter() - start)

    return max(rate() for _ in range(30))
