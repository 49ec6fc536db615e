"""What this machine can do at best, with the threads in use."""

import timeit

import numpy as np

from onednn_ops.backends import machine, native
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.plan import Plan

# Bytes read plus bytes written: a size that fits in cache, and one that does not.
COPY_SIZES = (1 << 20, 1 << 28)
_BYTES_A_TIMING = 1 << 27
_PAGE_ITEMS = 1024


def copy_rate(bytes_moved: int) -> float:
    """Bytes read and written a second by a plain threaded copy into an array that exists."""
    items = max(bytes_moved // 8, 1)
    # Whole pages apart. Two allocations often lie 16 bytes further, where Zen 3's memcpy crawls.
    source, target = np.ones((2, items + -items % _PAGE_ITEMS), np.float32)[:, :items]
    b = Builder()
    plan = Plan(b, [native.copy(b, b.array(source))])
    number = min(max(_BYTES_A_TIMING // bytes_moved, 1), 1000)
    seconds = min(timeit.repeat(lambda: plan.run(source, target), number=number, repeat=5))
    return 2 * source.nbytes * number / seconds


class Limits:
    def __init__(self) -> None:
        self.peak_flops: float = machine.peak_flops()
        self.copy_rates = {size: copy_rate(size) for size in COPY_SIZES}

    def of(self, flops: int, bytes_moved: int) -> float | None:
        """A row's limit, in flops or bytes a second. Caches make a copy's depend on its size."""
        return self.peak_flops if flops else copy_rate(bytes_moved) if bytes_moved else None

    def as_json(self) -> dict[str, object]:
        copies = [{"bytes_moved": n, "bytes_per_second": r} for n, r in self.copy_rates.items()]
        return {"peak_flops": self.peak_flops, "copy": copies}

    def __str__(self) -> str:
        copies = (f"{r / 1e9:.1f} GB/s over {n >> 20} MiB" for n, r in self.copy_rates.items())
        return f"Limits: FMA {self.peak_flops / 1e9:.1f} GFLOP/s; copy {', '.join(copies)}."
