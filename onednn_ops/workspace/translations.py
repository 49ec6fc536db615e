"""Operator types as functions: inputs are their positional arguments, attributes their keywords."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from onednn_ops import ops
from onednn_ops.core.op import OPERATORS
from onednn_ops.workspace import caffe2, paddle


@cache
def functions() -> dict[str, Callable[..., Any]]:
    """Ours are the functions of `ops` that bear an Op's name, so a new one needs no entry here."""
    found = pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    table: dict[str, Callable[..., Any]] = {
        name: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name in OPERATORS and function.__module__ == module.__name__
    }
    table |= dict.fromkeys(["flatten2", "Flatten2"], paddle.flatten2)
    return table | dict.fromkeys(["cross", "Cross"], paddle.cross_along) | caffe2.TYPES
