"""A ceiling on what one call may allocate, for the growth that no forecast foresees."""

import os
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A BLAS or OpenMP pool may start during the call, and reserves a stack and a buffer per thread.
FOR_THREADS = (48 << 20) * (os.cpu_count() or 1)
_STATM = Path("/proc/self/statm")
_lock = threading.RLock()  # the limit is the whole process's


@contextmanager
def ceiling(room: int) -> Iterator[None]:
    """Within it, an allocation past about `room` more bytes is refused, and takes nothing."""
    if not _STATM.exists():
        yield
        return
    with _lock:
        before = resource.getrlimit(resource.RLIMIT_DATA)
        used = int(_STATM.read_bytes().split()[5]) * resource.getpagesize()
        limits = [used + room + FOR_THREADS, *(n for n in before if n != resource.RLIM_INFINITY)]
        resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
