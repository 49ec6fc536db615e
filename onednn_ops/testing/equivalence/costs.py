"""How long an axis can be afforded, going by bytes and by lines of Python, never by time."""

import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

MOST_BYTES = 300 << 20
MOST_LINES = 1_000_000
# Work that hides a square behind a larger linear term must stay well short of the limit.
MOST_LINEAR_BYTES = 64 << 20
BYTES_PER_ITEM = 64  # that it takes to make an input, or to compare a result
MEASURED_LENGTHS = (64, 256, 1024)
TOO_COSTLY = "takes too much memory or work"


class Cost(NamedTuple):
    bytes: int
    lines: int
    fused: bool  # whether PyTorch ran, whose operators can hide any amount of work

    def share(self) -> float:
        return max(self.bytes / MOST_BYTES, self.lines / MOST_LINES)


@contextmanager
def _torch_results(sizes: list[int]) -> Iterator[None]:
    """PyTorch's allocations are hidden from tracemalloc."""
    if "torch" not in sys.modules:
        yield
        return
    torch = sys.modules["torch"]

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = f(*args, **(kwargs or {}))
            sizes.append(result.nbytes if type(result) is torch.Tensor else 0)
            return result

    with Recorder():
        yield


def measured(call: Callable[[], object]) -> Cost:
    lines, tensors = 0, [0]

    def count(*_: Any) -> Any:
        nonlocal lines
        lines += 1
        return count

    tracer, tracing = sys.gettrace(), tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        with _torch_results(tensors):
            sys.settrace(count)
            call()
    finally:
        sys.settrace(tracer)
        peak = tracemalloc.get_traced_memory()[1] - before
        if not tracing:
            tracemalloc.stop()
    return Cost(peak + 3 * max(tensors), lines, any(tensors))


class Forecast:
    """The share of the budget that each length would take."""

    def __init__(self, cost_at: Callable[[int], Cost | None], mixes: bool, inputs: int) -> None:
        """`mixes` tells of a sequence whose items all meet, in so many `inputs`."""
        self.quadratic = mixes
        self.known: list[tuple[int, Cost]] = []
        for length in MEASURED_LENGTHS:
            if len(self.known) > 1 and self.share(length) > 0.1:
                break
            if cost := cost_at(length):
                self.known.append((length, cost))
        if inputs == 1 and len(self.known) > 1:
            # Only a loop or a fused operator could hide a square; a mean over rows has neither.
            (short, before), (long, after) = self.known[-2:]
            self.quadratic &= after.fused or after.lines - before.lines > long - short

    def share(self, length: int) -> float:
        unseen = 16 * length**2 / MOST_BYTES if self.quadratic else 0
        if len(self.known) < 2:
            return unseen
        (short, before), (long, after) = self.known[-2:]

        def grown(old: int, new: int) -> tuple[float, bool]:
            if new > 1.5 * old * long / short:
                return new * (length / long) ** 2, True
            return new + max(new - old, 0) * (length - long) / (long - short), False

        size, squared = grown(before.bytes, after.bytes)
        lines, _ = grown(before.lines, after.lines)
        return max(
            unseen, size / (MOST_BYTES if squared else MOST_LINEAR_BYTES), lines / MOST_LINES
        )
