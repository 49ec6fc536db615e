"""Writing a file so that it is either whole or as it was, and never one that is being read."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

AnyPath = str | os.PathLike[str]


def is_descriptor(path: AnyPath, descriptor: int) -> bool:
    """Whether the path leads to what the descriptor has open, as /dev/stdout does for 1."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False


@contextmanager
def naming(path: AnyPath) -> Iterator[None]:
    """Make the system's errors name this file. That of a full disk names none by itself."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _identity(path: AnyPath) -> Hashable:
    """The same for every link to a file and every spelling of it, even before it exists."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def refuse_overwriting(written: Mapping[str, AnyPath], read: Iterable[tuple[str, AnyPath]]) -> None:
    """Raise if a path to be written is also read, or written twice. Each comes with its role."""
    roles: dict[Hashable, str] = {}
    for role, path in written.items():
        identity = _identity(path)
        if identity != _identity(os.devnull) and roles.setdefault(identity, role) != role:
            raise ValueError(f"{os.fspath(path)} is given as both {roles[identity]} and {role}")
    for contents, path in read if roles else ():
        # A terminal or a socket may be both read and written, and loses nothing.
        if os.path.isfile(path) and (role := roles.get(_identity(path), "")):
            raise ValueError(f"{os.fspath(written[role])} is given as {role}, but holds {contents}")


class _Abandoned(Exception):
    pass


def require_writable(path: AnyPath) -> None:
    """Raise now what `replacing` would raise after the work."""
    with suppress(_Abandoned), replacing(path):
        raise _Abandoned


@contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """Give a temporary path to write to, which becomes `path` if the block ends without an error.

    An existing file keeps its permissions, and a link goes on pointing to it. A device, a pipe or
    a standard stream cannot be replaced, so it is sent the finished bytes. The block should only
    write, since its system errors are reported as this file's.
    """
    name, status = os.fspath(path), None
    with suppress(FileNotFoundError):
        status = os.stat(name)
    if not os.path.basename(name) or (status and stat.S_ISDIR(status.st_mode)):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, not a folder", name)
    stream = next((descriptor for descriptor in (1, 2) if is_descriptor(name, descriptor)), None)
    is_sent = stream or (status and not stat.S_ISREG(status.st_mode))
    with _sending(name, stream) if is_sent else _renaming(name, status) as temporary:
        yield temporary


@contextmanager
def _sending(name: str, stream: int | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder, os.path.basename(name))
        with naming(temporary):  # it is that disk which may be full
            temporary.touch()
            yield temporary
        with (
            naming(name),
            temporary.open("rb") as source,
            open(stream or name, "wb", -1, closefd=not stream) as sink,
        ):
            shutil.copyfileobj(source, sink)


@contextmanager
def _renaming(name: str, status: os.stat_result | None) -> Iterator[Path]:
    if status and not os.access(name, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)
    target = Path(os.path.realpath(name))
    # The suffix is kept, since some writers add theirs to a name that lacks it.
    temporary = target.with_name(f".{os.urandom(8).hex()}{Path(name).suffix[:32]}")
    with naming(name):
        temporary.touch(0o600 if status else 0o666, exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            if status:
                with suppress(OSError):  # only root may give a file away
                    os.chown(temporary, status.st_uid, status.st_gid)
                temporary.chmod(stat.S_IMODE(status.st_mode))
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
