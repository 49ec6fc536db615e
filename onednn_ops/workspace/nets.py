"""Descriptions of work. They hold names, not arrays or shapes, so they can be run on any."""

import difflib
from collections.abc import Iterable
from typing import Any

from onednn_ops.base.settings import checked_device

Names = str | Iterable[str]


class Operator:
    """One call of the operator `type`, from the blobs named in `inputs` to those in `outputs`.

    An input named "" is left out. Without a `device`, the one in force at the run is used.
    """

    def __init__(
        self, type: str, inputs: Names, outputs: Names, device: str | None = None, **attrs: Any
    ) -> None:
        if not isinstance(type, str):
            raise TypeError(f"Operator: the type must be a string, got {type!r}")
        self.type, self.attrs = type, attrs
        self.inputs, self.outputs = _names(type, "inputs", inputs), _names(type, "outputs", outputs)
        self.device = None if device is None else checked_device(device, type)

    def __repr__(self) -> str:
        keywords = ({"device": self.device} if self.device else {}) | self.attrs
        rest = "".join(f", {key}={value!r}" for key, value in keywords.items())
        return f"Operator({self.type!r}, {self.inputs}, {self.outputs}{rest})"


class Net:
    """Operators to run in order. `inputs` must exist before they run, and `outputs` after."""

    def __init__(
        self, operators: Iterable[Operator] = (), inputs: Names = (), outputs: Names = ()
    ) -> None:
        self.operators = list(operators) if isinstance(operators, Iterable) else [operators]
        for operator in self.operators:
            if not isinstance(operator, Operator):
                raise TypeError(f"Net: expected Operators, got {operator!r}")
        self.inputs = _names("Net", "inputs", inputs)
        self.outputs = _names("Net", "outputs", outputs)

    def __repr__(self) -> str:
        return f"Net({self.operators}, {self.inputs}, {self.outputs})"


def _names(owner: str, role: str, names: Names) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{owner}: {role} must be names of blobs, got {type(name).__name__}")
    return listed


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    folded = {other.lower(): other for other in reversed([*known])}  # the first spelling wins
    matches = difflib.get_close_matches(str(name).lower(), folded, n=1, cutoff=0)
    return f"; the nearest is {folded[matches[0]]!r}" if matches else ""
