"""The package's exceptions."""

import sys
from typing import Any

from numpy.exceptions import AxisError


class UnsupportedError(NotImplementedError):
    """A strict device has no route for the call."""


class Refusal(Exception):
    """A backend declines a valid call. Nothing else makes the dispatcher try another route."""


def named(name: str, error: Exception) -> Exception:
    """The same kind of error, with a message that begins with an operator's name."""
    kinds: tuple[Any, ...] = type(error).__mro__
    kind = next(k for k in kinds if k is AxisError or k.__module__ == "builtins")
    if issubclass(kind, UnicodeError):  # its constructor takes no plain message
        kind = ValueError
    message = str(error)
    return kind(message if message.startswith(f"{name}:") else f"{name}: {message}")


def advice_on(model: object) -> str:
    """What to add to an error about a PyTorch module; nothing for anything else."""
    if (nn := sys.modules.get("torch.nn")) and isinstance(model, nn.Module):
        return '; run a PyTorch module with torch.compile(module, backend="onednn_ops")'
    return ""
