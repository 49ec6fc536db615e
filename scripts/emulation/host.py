"""This machine's tools, and the cache of what is fetched and built with them."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("EMULATE_CACHE") or CHECKOUT / ".emulate_cache").resolve()


class EmulationError(Exception):
    """A failure of the setup or of an emulator, as opposed to one of the command."""


def say(message: str) -> None:
    print(f"emulate: {message}", file=sys.stderr, flush=True)


def require(*names: str, purpose: str) -> str:
    """The first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    raise EmulationError(f"{' or '.join(names)} is needed {purpose}")


def call(*command: str | Path, **options: Any) -> str:
    """Run a tool and return its output, which is shown only if it fails."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, errors="surrogateescape", **options
    )
    if done.returncode:
        raise EmulationError(f"this failed: {shlex.join(words)}\n{done.stdout}{done.stderr}")
    return str(done.stdout)


def cached(name: str, inputs: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, once for each `inputs`.

    A finished folder gains nothing but bytecode, so runs and checkouts can share it.
    """
    folder = CACHE / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:10]}"
    finished = folder / ".finished"
    if not finished.exists():
        (CACHE / "locks").mkdir(parents=True, exist_ok=True)
        with open(CACHE / "locks" / folder.name, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not finished.exists():
                say(f"preparing {folder}")
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                finished.touch()
    return folder


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder of one's own. It is in the cache, since /tmp may be small or forbid programs."""
    (CACHE / "scratch").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=CACHE / "scratch") as folder:
        yield Path(folder)


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(text))
    path.chmod(mode)
