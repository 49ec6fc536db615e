"""The device, thread count and recorders in force, per thread and per async task."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

DEVICES = ("auto", "onednn", "native", "numpy")


@dataclass(frozen=True)
class Call:
    """One operator call: what ran it, why another route was declined, and how long it took."""

    op: str
    backend: str
    kernel: str
    reason: str
    seconds: float


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    strict: bool = False
    recorders: tuple[list[Call], ...] = ()
    # Takes every call, even one on plain arrays, while a graph is being built.
    receiver: Callable[..., object] | None = None
    threads: int = 0  # 0 for the process's count

    def report(self, op: str, choice: tuple[str, str, str], seconds: float) -> None:
        for calls in self.recorders:
            calls.append(Call(op, *choice, seconds))


def checked_device(name: str, source: str = "device") -> str:
    if not isinstance(name, str) or name not in DEVICES:
        raise ValueError(f"{source}: unknown device {name!r}; choose from {', '.join(DEVICES)}")
    return name


# The dispatcher tests for this very object, to send tiny calls to NumPy with nothing else to do.
PLAIN = Settings()
_default = checked_device(os.environ.get("ONEDNN_OPS_DEVICE") or "auto", "ONEDNN_OPS_DEVICE")
_settings = ContextVar("onednn_ops", default=PLAIN if _default == "auto" else Settings(_default))
current = _settings.get


@contextmanager
def using(settings: Settings) -> Iterator[None]:
    token = _settings.set(PLAIN if settings == PLAIN else settings)
    try:
        yield
    finally:
        _settings.reset(token)


@contextmanager
def device(name: str, strict: bool = False) -> Iterator[None]:
    """Run operators on "auto", "onednn", "native" or "numpy".

    With `strict`, a call that the device declines raises UnsupportedError instead of going to
    NumPy.
    """
    with using(replace(current(), device=checked_device(name), strict=bool(strict))):
        yield


@contextmanager
def record() -> Iterator[list[Call]]:
    """Collect a list of the calls made, each with op, backend, kernel, reason and seconds."""
    calls: list[Call] = []
    with using(replace(current(), recorders=(*current().recorders, calls))):
        yield calls
