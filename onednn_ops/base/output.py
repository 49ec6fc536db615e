"""What commands print: results go to stdout as tables or JSON, progress goes to stderr."""

import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from onednn_ops.base.files import naming

T = TypeVar("T")

JSON_VERSION = 1
_LOG_INTERVAL_SECONDS = 5.0
_NUMBER = re.compile(r"-|[-+]?\d[\d,.]*(e[-+]?\d+)?( ?[^\d\s]{1,7}(/s)?)?")  # perhaps with a unit


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay rows out in columns. Columns of numbers align right, and None shows as a dash."""
    body = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    columns = []
    for header, *cells in zip(headers, *body, strict=True):
        width = max(map(len, [header, *cells]))
        numeric = all(_NUMBER.fullmatch(cell) for cell in cells if cell)
        align = str.rjust if numeric else str.ljust
        columns.append([align(cell, width) for cell in [header, "-" * width, *cells]])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    scale, unit = (1e6, "us") if abs(seconds) < 1e-3 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f} {unit}"


def size(nbytes: float) -> str:
    power = min(int(math.log10(max(nbytes, 1)) // 3), 3)
    value = nbytes / 1000**power
    return f"{value:.{1 if power and value < 100 else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"


def printable(text: str) -> str:
    """With control characters written out, so that a name cannot steer what displays it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: str) -> None:
    """Print a result now, so that a closed pipe or a full disk is met here and not at exit."""
    try:
        with naming("stdout"):
            print(text, flush=True)
    except OSError:
        # Python flushes again at exit, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def as_json(payload: Mapping[str, object]) -> str:
    """One JSON object with the format's version. NaN and infinities become null."""
    return json.dumps(_finite({"version": JSON_VERSION, **payload}), indent=2, allow_nan=False)


def print_json(payload: Mapping[str, object]) -> None:
    show(as_json(payload))


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Give a function that shows what is under way.

    A terminal gets one line that is rewritten; a log gets a new line every few seconds.
    """
    terminal = sys.stderr.isatty()
    logged = time.monotonic()

    def update(line: str) -> None:
        nonlocal logged
        if terminal:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - logged >= _LOG_INTERVAL_SECONDS:
            logged = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        if terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class ProgressBar(ExitStack):
    """Call it with (stage, done, total). It shows how long the stage has left, until that ends."""

    _WIDTH = 24

    def __init__(self) -> None:
        super().__init__()
        self._update: Callable[[str], None] | None = None
        self._marks: list[tuple[float, int]] = []  # times, and what was done by each

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._update is None:
            self._update, self._marks = self.enter_context(status()), []
        self._marks.append((now := time.monotonic(), done))
        began, first = self._marks[(len(self._marks) - 1) // 2]  # early items include compiling
        bar = ("#" * (self._WIDTH * done // total)).ljust(self._WIDTH, ".")
        line = f"[{bar}] [{done}/{total}] {stage}"
        if done > first:
            seconds = math.ceil((now - began) / (done - first) * (total - done))
            line += f", about {seconds // 60}:{seconds % 60:02} left"
        self._update(line)
        if done >= total:
            self._update = None
            self.close()


def progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """Yield the items, showing which one is under way."""
    with status() as update:
        for number, item in enumerate(items, 1):
            update(f"[{number}/{len(items)}] {label(item)}")
            yield item
