"""Writing a file so that it is either whole or as it was."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def is_descriptor(path: str | os.PathLike[str], descriptor: int) -> bool:
    """Whether the path leads to what the descriptor has open, as /dev/stdout does for 1."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path to write to, which becomes `path` if the block ends without an error.

    An existing file keeps its permissions, and a link goes on pointing to it. A device, a pipe or
    a standard stream cannot be replaced, so it is sent the finished bytes.
    """
    name, status = os.fspath(path), None
    with suppress(FileNotFoundError):
        status = os.stat(name)
    if not os.path.basename(name) or (status and stat.S_ISDIR(status.st_mode)):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, not a folder", name)
    stream = next((descriptor for descriptor in (1, 2) if is_descriptor(name, descriptor)), None)
    if stream or (status and not stat.S_ISREG(status.st_mode)):
        with tempfile.TemporaryDirectory() as folder:
            temporary = Path(folder, os.path.basename(name))
            temporary.touch()
            yield temporary
            with (
                temporary.open("rb") as source,
                open(stream or name, "wb", -1, closefd=not stream) as sink,
            ):
                shutil.copyfileobj(source, sink)
        return
    if status and not os.access(name, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)

    target = Path(os.path.realpath(name))
    # The suffix is kept, since some writers add theirs to a name that lacks it.
    temporary = target.with_name(f".{os.urandom(8).hex()}{Path(name).suffix[:32]}")
    try:
        temporary.touch(0o600 if status else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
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
