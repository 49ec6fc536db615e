"""How many threads a call takes, and safety across fork. csrc/runtime/teams.c has the threads."""

import math
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import threadpoolctl

from onednn_ops.base.settings import current, using
from onednn_ops.runtime.extension import lib

CGROUP = Path("/sys/fs/cgroup")


def _own_groups(root: Path, membership: Path) -> Iterator[Path]:
    """The folders of the process's groups that can limit its CPU time, and of their parents."""
    lines = ["0::/", "1:cpu:/"]
    with suppress(OSError):
        lines += membership.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "cpu" in controllers.split(","):
            mounts = dict.fromkeys([controllers, "cpu"] if controllers else [""])
            # A container may have one of the parents mounted as the root.
            parts = Path(path).parts[1:]
            tails = [Path(*parts[i:]) for i in range(len(parts) + 1)]
            for mount in mounts:
                own = next((tail for tail in tails if os.path.isdir(root / mount / tail)), Path())
                yield from (root / mount / group for group in (own, *own.parents))


def cpu_quota(root: Path = CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float:
    """How many CPUs' worth of time a container allows, under cgroup v2 or v1."""
    quota = math.inf
    for group in set(_own_groups(root, membership)):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                text = " ".join((group / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                quota = min(quota, allowed / period) if allowed > 0 else quota
    return quota


def usable(threads: float) -> int:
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


count = usable(_default())
lib.ops_begin_teams(count)


def team() -> int:
    """The count for a call made here: a session's own, or the process's."""
    return current().threads or count


def limited(threads: int) -> AbstractContextManager[None]:
    """Calls inside it have this count, unless that is 0."""
    if threads in (0, team()):
        return nullcontext()
    return using(replace(current(), threads=usable(threads)))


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
    count = usable(operator.index(n))


class _Controller(threadpoolctl.LibController):
    """Lets threadpoolctl.threadpool_limits reach us."""

    user_api, internal_api = "openmp", "onednn_ops"
    filename_prefixes, check_symbols = ("_native",), ("ops_install",)

    def get_num_threads(self) -> int:
        return count

    def set_num_threads(self, num_threads: int) -> None:
        _set_count(num_threads)

    def get_version(self) -> None:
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
