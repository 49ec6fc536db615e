"""One worker process for each side, of which only one runs at a time."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from typing import Any

from onednn_ops.bench.case import Side

_THREAD_VARIABLES = ["OMP", "OPENBLAS", "MKL", "NUMEXPR"]

# A process group of its own keeps the terminal's signals away: `fg` would wake every worker.
_BOOTSTRAP = """\
import os, sys
os.setpgid(0, 0)
sys.path[:] = {path!r}
import numpy, {side.module}
from onednn_ops.bench.worker import serve
serve({side.name!r}, {descriptor})
"""


class SideError(Exception):
    """A side raised an error, or its process ended."""


def _environment(threads: int, device: str) -> dict[str, str]:
    environment = dict(os.environ, ONEDNN_OPS_DEVICE=device, CI="true")  # CI: no peer telemetry
    environment.update({f"{name}_NUM_THREADS": str(threads) for name in _THREAD_VARIABLES})
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they can hold NumPy's BLAS back
        environment.pop(name, None)
    return environment


class _Worker:
    def __init__(self, side: Side, environment: dict[str, str]) -> None:
        reading, writing = os.pipe()
        self._replies = os.fdopen(reading, "rb")
        try:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP.format(path=sys.path, side=side, descriptor=writing),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # a peer's chatter must not end up in our JSON
                pass_fds=[writing],
                env=environment,
                bufsize=0,
            )
        finally:
            os.close(writing)

    def exchange(self, request: object = None) -> Any:
        """Let the process run until it has replied. Idle threads spin, so it is then stopped."""
        assert self.process.stdin
        try:
            self.process.send_signal(signal.SIGCONT)
            if request:
                self.process.stdin.write(pickle.dumps(request))
            value, error = pickle.load(self._replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise SideError(f"its process ended with code {self.process.wait()}") from None
        self.process.send_signal(signal.SIGSTOP)
        if error:
            raise SideError(error)
        return value

    def close(self) -> None:
        with self.process, contextlib.closing(self._replies):  # may be called twice
            self.process.kill()  # the one signal that ends a stopped process


class Workers(contextlib.ExitStack):
    """Starts a side's process on first use, reuses it between cases, and ends all on exit."""

    def __init__(self, threads: int, device: str) -> None:
        super().__init__()
        self.device = device
        self._environment = _environment(threads, device)
        self._workers: dict[Side, _Worker] = {}

    def ask(self, side: Side, method: str, *arguments: object) -> Any:
        """Call a method of the side's `Runner`."""
        worker = self._workers.get(side)
        if worker is None or worker.process.poll() is not None:
            worker = self._workers[side] = _Worker(side, self._environment)
            self.callback(worker.close)
            worker.exchange()
        return worker.exchange((method, arguments))

    def end(self, side: Side) -> None:
        """End the side's process, so that its next request meets no cache of any kind."""
        if worker := self._workers.pop(side, None):
            worker.close()
