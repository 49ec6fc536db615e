"""What this machine can do at best, with the threads in use.

Each figure is the best of many short bursts, so that a busy moment does not lower it.
"""

import timeit
from collections.abc import Callable

import numpy as np

import onednn_ops as dnn
from onednn_ops.backends import machine, native
from onednn_ops.base.dtypes import F32, Array
from onednn_ops.bench.case import Case
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.plan import Plan

# Bytes read plus bytes written: a size that fits in cache, and one that does not.
COPY_SIZES = (1 << 20, 1 << 28)
FP32_TOLERANCE = 1e-4  # a row that is allowed more may do its products in a narrower type
_BYTES_A_BURST, _BYTES_A_PROBE, _LEAST_BURSTS = 1 << 21, 1 << 26, 3
_PAGE_ITEMS = 1024

Pass = Callable[[Array], Callable[[], object]]  # takes a source and a target, as one array


def _copying(pair: Array) -> Callable[[], object]:
    b, (source, target) = Builder(), pair
    plan = Plan(b, [native.copy(b, b.array(source))])
    return lambda: plan.run(source, target)


def _storing(pair: Array) -> Callable[[], object]:
    """Plain vector stores keep in cache what memcpy may write past it."""
    source, target = pair
    return lambda: dnn.relu(source, out=target)


def _reading(pair: Array) -> Callable[[], object]:
    rows, ones = pair.reshape(-1, _PAGE_ITEMS), np.ones(_PAGE_ITEMS, F32)
    return lambda: dnn.matmul(rows, ones)


def _best_rate(bytes_moved: int, *passes: Pass) -> float:
    # Whole pages apart. Two allocations often lie 16 bytes further, where Zen 3's memcpy crawls.
    pages = max(bytes_moved // (2 * _PAGE_ITEMS * F32.itemsize), 1)
    pair = np.ones((2, pages * _PAGE_ITEMS), F32)
    number = max(_BYTES_A_BURST // pair.nbytes, 1)
    repeat = max(_BYTES_A_PROBE // (number * pair.nbytes), _LEAST_BURSTS)
    with dnn.device("native"):
        times = [min(timeit.repeat(each(pair), number=number, repeat=repeat)) for each in passes]
    return pair.nbytes * number / min(times)


def movement_rate(bytes_moved: int) -> float:
    """Bytes a second of the fastest way through that much memory, or through half of it.

    Half, since where its pages happen to lie decides how much of an array a cache can hold.
    """
    size = min(bytes_moved, max(COPY_SIZES))
    return max(_best_rate(n, _copying, _storing, _reading) for n in (size, size // 2))


def has_limit(case: Case, flops: int) -> bool:
    """We know the machine's limits for fp32 arithmetic and for movement, and no others."""
    return case.tolerance <= FP32_TOLERANCE if flops else case.bytes_moved > 0


def limit_now(flops: int, bytes_moved: int) -> float:
    """A row's limit at this moment, in flops or else bytes a second."""
    return machine.peak_flops() if flops else movement_rate(bytes_moved)


class Limits:
    """A description of the machine. Each row measures its own limit, beside its times."""

    def __init__(self) -> None:
        self.peak_flops = machine.peak_flops()
        self.copy_rates = {size: _best_rate(size, _copying) for size in COPY_SIZES}

    def as_json(self) -> dict[str, object]:
        copies = [{"bytes_moved": n, "bytes_per_second": r} for n, r in self.copy_rates.items()]
        return {"peak_flops": self.peak_flops, "copy": copies}

    def __str__(self) -> str:
        copies = (f"{r / 1e9:.1f} GB/s over {n >> 20} MiB" for n, r in self.copy_rates.items())
        return f"Limits: FMA {self.peak_flops / 1e9:.1f} GFLOP/s; copy {', '.join(copies)}."
