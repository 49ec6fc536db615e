"""What the CPU can do at best."""

import time

from onednn_ops.runtime import extension, threads


def peak_flops() -> float:
    """The fp32 operations a second that our threads can do, when they touch no memory."""

    def rate() -> float:
        start = time.perf_counter()
        return extension.lib.ops_spin(1 << 21, threads.count) / (time.perf_counter() - start)

    return max(rate() for _ in range(30))
