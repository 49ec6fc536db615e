"""The process that runs one side. It answers pickled requests on its standard input."""

import contextlib
import ctypes
import os
import pickle
import signal
import statistics
import sys
import timeit
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import onednn_ops as dnn
from onednn_ops.bench.case import OURS, Call, Case, Own, Ran, Resetting, Series, Side
from onednn_ops.bench.limits import limit_now
from onednn_ops.bench.suites import SUITES
from onednn_ops.bench.suites.whole_models import own_model

_PR_SET_PDEATHSIG = 1


def evidence(case: Case, result: Any) -> Any:
    """What is compared of a result. Exact ones can be huge, so a checksum stands for them."""
    if case.tolerance:
        return result if isinstance(result, list) else result.astype(np.float64)
    if isinstance(result, list):
        return [evidence(case, item) for item in result]
    checksum = zlib.crc32(result.reshape(-1).view(np.uint8).data)
    return result.shape, result.dtype.name, result.flags.c_contiguous, checksum


def _memory(field: str) -> int:
    """Bytes, from Linux; 0 elsewhere. getrusage would give the parent's peak if that is higher."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
    return 0


class _ResettingTimer(timeit.Timer):
    """A plain timer would reset only once for a number of calls."""

    def __init__(self, call: Resetting) -> None:
        self._once = timeit.Timer(call.call, setup=call.reset)

    def timeit(self, number: int = 1) -> float:
        return sum(self._once.timeit(1) for _ in range(number))


class Runner:
    """The requests that a worker answers."""

    limit_now = staticmethod(limit_now)  # here, so that it has the threads that our side has

    def __init__(self, side_name: str) -> None:
        self._side_name = side_name
        self._loaded = contextlib.ExitStack()
        self._timer = timeit.Timer()
        self._seconds = 0.0
        self._others: dict[str, timeit.Timer] = {}
        self._series: list[timeit.Timer] = []

    def _set_up(self, suite_name: str, own: Own | None, case_name: str) -> tuple[Case, Side, Call]:
        self._loaded.close()
        self._others, self._series = {}, []
        self._timer, self._seconds = timeit.Timer(), 0.0  # frees the last case's arrays
        suite = own_model(*own) if own else SUITES[suite_name]
        case = next(case for case in suite.cases if case.name == case_name)
        side = next(side for side in case.sides if side.name == self._side_name)
        if case.device and side == OURS:
            self._loaded.enter_context(dnn.device(case.device, strict=True))
        inputs = case.inputs()
        call = case.sides[side](*inputs)
        self._timer = _ResettingTimer(call) if isinstance(call, Resetting) else timeit.Timer(call)
        if case.shared:
            self._others = {s.name: timeit.Timer(make(*inputs)) for s, make in case.sides.items()}
        return case, side, call

    def load(self, suite_name: str, own: Own | None, case_name: str) -> tuple[object, Ran]:
        """Set a case up and run it once. Gives its evidence, and the backends and kernels run."""
        case, side, call = self._set_up(suite_name, own, case_name)
        with dnn.record() as calls:
            result = call()
        routes = list(dict.fromkeys((call.backend, call.kernel) for call in calls))
        if result is None:
            return None, routes
        return evidence(case, result if isinstance(result, list) else side.to_numpy(result)), routes

    def first(self, suite_name: str, own: Own | None, case_name: str) -> tuple[float, int]:
        """In a new process: the seconds of a case's first call, and how far memory has risen."""
        before = _memory("VmRSS")
        self._set_up(suite_name, own, case_name)
        return self._timer.timeit(1), _memory("VmHWM") - before

    def prepare(self, suite_name: str, own: Own | None, case_name: str) -> None:
        """In a new process: set up a case that gives a `Series`, and make none of its calls."""
        _, _, series = self._set_up(suite_name, own, case_name)
        assert isinstance(series, Series)
        self._series = [timeit.Timer(call) for call in series.calls]

    def time_series(self, extra: bool) -> float:
        """Seconds per call; or, if `extra`, what a call takes over the same one made again."""
        if extra:
            return statistics.median(call.timeit(1) - call.timeit(1) for call in self._series)
        return statistics.mean(call.timeit(1) for call in self._series)

    def time_side(self, name: str, budget: float) -> float:
        """`time`, for any side of a shared case."""
        self._timer, self._seconds = self._others[name], 0.0
        return self.time(budget)

    def time(self, budget: float) -> float:
        """Seconds per call, over about `budget` seconds of calls."""
        if self._seconds < budget:  # wake threads and caches, unless one call dwarfs that cost
            self._seconds = self._timer.timeit(1)
            if self._seconds >= budget:
                return self._seconds
        calls, elapsed = 0, 0.0
        while elapsed < budget:
            number = max(1, int((budget - elapsed) / self._seconds))
            elapsed += self._timer.timeit(number)
            calls += number
            self._seconds = elapsed / calls
        return self._seconds


def serve(side_name: str, replies_descriptor: int) -> None:
    if sys.platform == "linux":  # a stopped process could not notice that its parent was killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    runner = Runner(side_name)
    with contextlib.suppress(EOFError, BrokenPipeError), os.fdopen(replies_descriptor, "wb") as out:
        reply: tuple[object, str | None] = None, None  # the first one says that we are ready
        while True:
            pickle.dump(reply, out)
            out.flush()
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(runner, method)(*arguments), None
            except Exception as error:  # reported with its row; the other rows still run
                reply = None, f"{type(error).__name__}: {error}"
