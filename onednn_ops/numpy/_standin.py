"""An object that passes for one of NumPy's functions, and costs a small call next to nothing."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


class StandIn(functools.partial[Any]):
    """Equal to `original`, an instance of its class, and with its attributes; calls go to `call`.

    A partial is entered in C, which is sooner than a `__call__` written in Python.
    """

    __wrapped__: Any

    @staticmethod
    def of(original: Any, call: Callable[..., Any]) -> "StandIn":
        self = StandIn(call)
        functools.update_wrapper(self, original, updated=())
        vars(self).update(__module__="onednn_ops.numpy", __qualname__=original.__name__)
        with contextlib.suppress(ValueError):  # older NumPy has none for functions written in C
            vars(self)["__signature__"] = inspect.signature(original)
        if isinstance(original, np.ufunc):  # __getattr__ would add a microsecond to each call
            for method in ("reduce", "accumulate", "reduceat", "outer", "at"):
                vars(self)[method] = getattr(original, method)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Binds as a method only if the original does."""
        bind = getattr(type(self.__wrapped__), "__get__", None)
        return self if instance is None or bind is None else functools.partial(self, instance)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
