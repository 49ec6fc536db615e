"""One thread count for the whole process, and safety across fork."""

import math
import operator
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import threadpoolctl

from onednn_ops.runtime.extension import lib

CGROUP = Path("/sys/fs/cgroup")


def cpu_quota(root: Path = CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float:
    """How many CPUs' worth of time a container allows, under cgroup v2 or v1."""
    quota, groups = math.inf, [Path(".")]
    with suppress(OSError):
        own = [line[4:] for line in membership.read_text().splitlines() if line.startswith("0::/")]
        groups += [group for path in own for group in (Path(path), *Path(path).parents)]
    sources = [[root / group / "cpu.max"] for group in groups]
    for files in [*sources, [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]:
        with suppress(OSError, ValueError):
            allowed, period = map(int, " ".join(file.read_text() for file in files).split())
            quota = min(quota, allowed / period) if allowed > 0 else quota
    return quota


def _usable(threads: float) -> int:
    # libgomp exits the process if it cannot start a thread.
    ceiling = max(64, 4 * (os.cpu_count() or 1))
    return max(1, math.ceil(min(threads, ceiling, lib.ops_thread_limit())))


def _default() -> float:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    threads = min(lib.ops_default_threads(), cpu_quota())
    # OpenMP read the affinity when it was loaded, maybe long ago. If it binds threads, it has
    # narrowed ours to one place.
    if os.environ.keys().isdisjoint({"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}):
        with suppress(AttributeError):
            return min(threads, len(os.sched_getaffinity(0)))
    return threads


count = _usable(_default())


def get_num_threads() -> int:
    """How many threads an operator may use."""
    return count


def set_num_threads(n: int) -> None:
    """Set the thread count for every calling thread, and for NumPy's BLAS, which is a route too."""
    if not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: expected an integer, got {n!r}")
    if n < 1:
        raise ValueError(f"set_num_threads: expected at least 1, got {n}")
    _set_count(n)
    threadpoolctl.threadpool_limits(count, user_api="blas")


def _set_count(n: int) -> None:
    global count
    count = _usable(operator.index(n))


class _Controller(threadpoolctl.LibController):
    """Lets threadpoolctl.threadpool_limits reach us."""

    user_api, internal_api = "openmp", "onednn_ops"
    filename_prefixes, check_symbols = ("_native",), ("ops_install",)

    def get_num_threads(self) -> int:
        return count

    def set_num_threads(self, num_threads: int) -> None:
        _set_count(num_threads)

    def get_version(self) -> Any:
        return None


threadpoolctl.register(_Controller)

# Held while oneDNN builds a primitive, so that a child never inherits its locks taken.
building = threading.RLock()


def _before_fork() -> None:
    building.acquire()
    lib.ops_stop_workers()  # or the child waits for workers that it does not have


os.register_at_fork(
    before=_before_fork, after_in_parent=building.release, after_in_child=building.release
)
