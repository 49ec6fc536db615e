"""Gives an object of onnxruntime's our methods, while it stays an instance of its own class."""

from functools import cache


def blend(instance: object, theirs: type, ours: type) -> None:
    """Put `ours` just ahead of `theirs` among the classes of `instance`.

    So a subclass of theirs keeps its own methods, and its `super()` reaches ours.
    """
    if not isinstance(instance, ours):
        instance.__class__ = _blended(type(instance), theirs, ours)  # type: ignore[arg-type]


@cache
def _blended(kind: type, theirs: type, ours: type) -> type:
    bases = (ours, theirs) if kind is theirs else (kind, _blended(theirs, theirs, ours))
    module = ours.__module__ if kind is theirs else kind.__module__
    return type(kind.__name__, bases, {"__module__": module, "_unblended": kind})
