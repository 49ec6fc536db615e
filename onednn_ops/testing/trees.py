"""Takes nested arguments and results apart, and pairs the leaves of two results."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

LONGEST_SETTING = 8  # a longer list of plain numbers is data, not a shape or a window


class Key(NamedTuple):
    """One step down a tree."""

    at: Any
    text: str
    name: str = ""
    binding: bool = False  # a named tuple has names, but may stand for any other tuple


Path = tuple[Key, ...]


def spelled(path: Path) -> str:
    return "".join(key.text for key in path)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic | type)


def is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def children(node: Any) -> list[tuple[Key, Any]]:
    if isinstance(node, Mapping):
        keys = sorted(node, key=lambda k: (0, k) if isinstance(k, int | float) else (1, str(k)))
        return [(Key(k, f"[{k!r}]", str(k), True), node[k]) for k in keys]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return [(Key(i, f".{name}", name), node[i]) for i, name in enumerate(node._fields)]
    if isinstance(node, list | tuple):
        return [(Key(i, f"[{i}]"), item) for i, item in enumerate(node)]
    if is_tensor(node) or callable(node):
        return []
    names = [f.name for f in dataclasses.fields(node)] if is_record(node) else None
    names = names or [*getattr(node, "__dict__", ())]
    return [(Key(name, f".{name}", name, True), getattr(node, name)) for name in sorted(names)]


def holds_tensors(node: Any, depth: int = 6) -> bool:
    """`depth` ends the search in an object that refers to itself."""
    if is_tensor(node):
        return True
    return depth > 0 and any(holds_tensors(child, depth - 1) for _, child in children(node))


def mapped(change: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """A copy of nested arguments, with `change(path, leaf)` in place of each leaf."""
    if isinstance(node, dict | list | tuple):
        nested = len(node) <= LONGEST_SETTING or holds_tensors(node)
    else:
        nested = (isinstance(node, Mapping) or is_record(node)) and holds_tensors(node)
    if not nested:
        return change(path, node)
    items = {key.at: mapped(change, child, (*path, key)) for key, child in children(node)}
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(items.values())
    if isinstance(node, Mapping) and not hasattr(node, "__setitem__"):
        return {key: items[key] for key in node}
    twin: Any = copy.copy(node)
    for at, item in items.items():
        if isinstance(node, Mapping):
            twin[at] = item
        else:
            object.__setattr__(twin, at, item)  # the record may be frozen
    return twin


def result_leaves(node: Any, path: Path = (), above: Sequence[int] = ()) -> list[tuple[Path, Any]]:
    """The arrays in a result. A list of plain numbers is one array, and any other object, such as
    a cache of keys and values, stands for the arrays that it holds."""
    if id(node) in above:
        return []
    parts = children(node)
    if isinstance(node, list):
        if not any(x is None or isinstance(x, Mapping) or holds_tensors(x) for x in node):
            return [(path, node)]
    elif not (isinstance(node, tuple | Mapping) or is_record(node)):
        held = [(key, child) for key, child in parts if holds_tensors(child)]
        has_value = not parts or any("__eq__" in vars(base) for base in type(node).__mro__[:-1])
        if hasattr(node, "__array__") or (has_value and not held):
            return [(path, node)]
        parts = held
    above = (*above, id(node))
    return [leaf for key, child in parts for leaf in result_leaves(child, (*path, key), above)]


class DifferentKeys(Exception):
    pass


def paired(actual: Sequence[Path], expected: Sequence[Path]) -> list[int]:
    """The order that puts the actual leaves beside the expected ones: by name, or else as given."""
    ours, theirs = (
        [tuple(key.name for key in path if key.name) for path in side]
        for side in (actual, expected)
    )
    if sorted(ours) == sorted(theirs):
        ranked = (sorted(range(len(names)), key=names.__getitem__) for names in (theirs, ours))
        return [i for _, i in sorted(zip(*ranked, strict=True))]
    keyed = all(any(key.binding for path in side for key in path) for side in (actual, expected))
    if keyed and set(ours) != set(theirs):
        lacks = [spelled(p) for p, name in zip(expected, theirs, strict=True) if name not in ours]
        adds = [spelled(p) for p, name in zip(actual, ours, strict=True) if name not in theirs]
        parts = [f"{verb} {', '.join(x)}" for verb, x in (("lacks", lacks), ("adds", adds)) if x]
        raise DifferentKeys(f"the keys differ: the result {' and '.join(parts)}")
    return [*range(len(actual))]
