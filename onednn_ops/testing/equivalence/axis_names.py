"""Reads `axes=["n d", "n"]`."""

import re
from collections.abc import Mapping
from typing import Any

from onednn_ops.testing.equivalence.arguments import Arguments
from onednn_ops.testing.equivalence.domains import Axis
from onednn_ops.testing.trees import Path

TERM = re.compile(r"(?:([1-9]\d*)\*)?([^\W\d]\w*|\.\.\.\d+)(?:/([1-9]\d*))?")


def declared(arguments: Arguments, axes: object) -> tuple[list[tuple[list[Axis], int]], set[int]]:
    """The axes that share each name in `axes=` with its value, and the arrays that it describes."""
    name, values = arguments.name, arguments.values
    if isinstance(axes, list | tuple):
        owners = [*arguments.given]
        if len(axes) > len(owners):
            raise ValueError(f"{name}: axes has {len(axes)} entries for {len(owners)} inputs")
        axes = dict(zip(owners, axes, strict=False))
    if not isinstance(axes, Mapping):
        raise TypeError(f'{name}: axes must be a list such as ["n d", "n"], got {axes!r}')
    named: dict[str, list[Axis]] = {}
    sizes: dict[str, int] = {}
    described = set()
    for owner, entry in axes.items():
        for i in arguments.arrays_in(owner, "axes"):
            where = f"{name}: axes for {arguments.names[i]} of shape {values[i].shape}"
            terms = _terms(where, entry, arguments.places[i][1], values[i].ndim)
            for axis, term in enumerate(terms):
                described.add(i)
                length, parts = values[i].shape[axis], TERM.fullmatch(term)
                if term in ("_", str(length)):
                    continue
                if not parts or length % int(parts[1] or 1):
                    raise ValueError(f"{where}: {term!r} does not describe a length of {length}")
                size = length * int(parts[3] or 1) // int(parts[1] or 1)
                if sizes.setdefault(parts[2], size) != size:
                    raise ValueError(f"{where}: {parts[2]} is {size}, but was {sizes[parts[2]]}")
                named.setdefault(parts[2], []).append((i, axis))
    return [(group, sizes[key]) for key, group in named.items() if sizes[key]], described


def _terms(where: str, entry: Any, path: Path, ndim: int) -> list[str]:
    """One term for each axis. A string stands for all of the arrays in a list or dict."""
    try:
        for key in path:
            entry = entry if entry is None or isinstance(entry, str) else entry[key.at]
    except (LookupError, TypeError):
        raise ValueError(f"{where}: not in {entry!r}") from None
    if entry is None:
        return []
    if not isinstance(entry, str):
        raise TypeError(f'{where}: expected a string such as "n d", got {entry!r}')
    terms = entry.split()
    if "..." in terms:
        at = terms.index("...")
        terms[at : at + 1] = [f"...{n}" for n in range(ndim - len(terms) + 1, 0, -1)]
    if len(terms) != ndim:
        raise ValueError(f"{where}: {entry!r} names {len(terms)} axes")
    return terms
