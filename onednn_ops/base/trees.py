"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The leaves, and a hashable description of what holds them."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves)


def _describe(node: Any, leaves: list[Any]) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep the leaves alive."""
    kind = type(node)
    if kind is dict:
        return kind, tuple(node), tuple([_describe(item, leaves) for item in node.values()])
    if kind is list or kind is tuple or (isinstance(node, tuple) and hasattr(node, "_make")):
        return kind, None, tuple([_describe(item, leaves) for item in node])
    leaves.append(node)
    return None


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind)(items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
