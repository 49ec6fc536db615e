"""The options that `run` and `audit` share: the model, its nodes, and the files to be written."""

import os
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from onednn_ops.base.files import is_descriptor, refuse_overwriting, require_writable

KEEP_FP32 = "--keep-fp32"


def model_at(path: str) -> Path | bytes:
    """The model in a form that can be read more than once, which a pipe cannot."""
    return Path(path) if os.path.isfile(path) else Path(path).read_bytes()


def files_to_write(
    options: Mapping[str, str | bool | None],
    models: Iterable[Path | bytes],
    read: Iterable[tuple[str, str]],
    folders: Collection[str] = (),
) -> list[str]:
    """The files that these options name. Refuses one that cannot be written or would lose another.

    `read` has the files besides the models' own, and `folders` the options that name no file.
    """
    from onednn_ops.onnx.loader import files_of

    paths = {option: path for option, path in options.items() if isinstance(path, str)}
    refuse_overwriting(paths, chain(read, files_of(*models)))
    files = [path for option, path in paths.items() if option not in folders]
    for path in files:
        require_writable(path)
    return files


def takes_stdout(written: Iterable[str]) -> bool:
    """Whether one of these files is stdout, so that the report must go to stderr."""
    return any(is_descriptor(path, 1) for path in written) and not is_descriptor(os.devnull, 1)


def kept_nodes(model: Path | bytes, arguments: Sequence[str]) -> list[str]:
    """Each argument of --keep-fp32 is a node's name, or else several apart by commas."""
    from onednn_ops.onnx.importer import import_model

    has_commas = any("," in argument for argument in arguments)
    nodes = import_model(model).node_names if has_commas else frozenset()
    groups = ([argument] if argument in nodes else argument.split(",") for argument in arguments)
    return [name for group in groups for name in group if name]


def keeping(names: Sequence[str]) -> str:
    """The options that keep these nodes in fp32, as a shell reads them."""
    if any(name.startswith("-") for name in names):  # apart, it would be taken for an option
        return " ".join(f"{KEEP_FP32}={_quoted(name)}" for name in names)
    return " ".join([KEEP_FP32, *map(_quoted, names)])


def _quoted(name: str) -> str:
    """Control characters must not reach a terminal, and a page would merge spaces."""
    if name.isprintable() and "  " not in name:
        return shlex.quote(name)
    escaped = (chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in name.encode())
    return f"$'{''.join(escaped)}'"
