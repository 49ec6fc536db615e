"""What a traced function gets in the place of builtins, libraries and random streams."""

import builtins
import io
import logging
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, MutableMapping
from functools import _lru_cache_wrapper, partial, wraps
from types import ModuleType
from typing import Any, cast

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import is_float
from onednn_ops.base.errors import Refusal
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.arrays import Traced, TracedNd, length, snapshot
from onednn_ops.jitting.cells import GaveUp
from onednn_ops.jitting.guard import Args, Kwargs
from onednn_ops.jitting.numbers import pinned
from onednn_ops.jitting.recording import Recording
from onednn_ops.numpy_rules import RULES, Rule
from onednn_ops.numpy_rules.rule import Function
from onednn_ops.ops.matmul import pack
from onednn_ops.ops.normalization import log_softmax, softmax
from onednn_ops.runtime.packed import Packed

RANDOM = "it draws random numbers"
_STREAMS = np.random.Generator, np.random.RandomState, random.Random
_RANDOM_MODULES = ("numpy.random", "random", "_random", "secrets", "uuid", "scipy.stats._qmc")
_BIT_GENERATORS = ("PCG64", "MT19937", "Philox", "SFC64")
_SEEDED = ("default_rng", "Generator", "RandomState", "Random", "SeedSequence", *_BIT_GENERATORS)
_TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson", "dropout", "Generator")
_LOGS = ("debug", "info", "warning", "error", "exception", "critical", "log")
_SPECIAL = {"softmax": softmax, "log_softmax": log_softmax}


class Proxy:
    """Stands for an object, with each of its attributes as `change(name, attribute)` gives it."""

    def __init__(self, real: Any, change: Callable[[str, Any], Any]) -> None:
        vars(self).update(_real=real, _change=change)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return self._change(name, getattr(self._real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise TypeError(f"it sets {name} of a {type(self._real).__name__}")


class Refused:
    """Stands for what cannot be copied. It may be passed along, but any use ends the trace."""

    def __init__(self, fail: Callable[[], None]) -> None:
        object.__setattr__(self, "fail", fail)

    def __getattribute__(self, *args: Any, **kwargs: Any) -> Any:
        object.__getattribute__(self, "fail")()
        raise GaveUp


_USES = "setattr call bool len iter next getitem setitem contains hash repr str format neg abs"
_COMPARISONS, _ARITHMETIC = "eq ne lt le gt ge", "add sub mul truediv floordiv mod pow matmul"
_REFLECTED = [f"r{name}" for name in _ARITHMETIC.split()]
for _name in *_USES.split(), *_COMPARISONS.split(), *_ARITHMETIC.split(), *_REFLECTED:
    setattr(Refused, f"__{_name}__", Refused.__getattribute__)


class _Kind:
    """Passes for a class, in all but what calling it does."""

    def __init__(self, real: type, call: Function) -> None:
        self.real, self.call = real, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, self.real)

    def __getitem__(self, parameters: Any) -> Any:
        return self.real


def random_state() -> bytes:
    """That of the global streams, for the draws that a library makes on a function's behalf."""
    torch = sys.modules.get("torch")
    state = getattr(torch, "get_rng_state", lambda: None)()
    return pickle.dumps(
        [np.random.get_state(legacy=False), random.getstate(), state is not None and state.numpy()]
    )


class Library:
    def __init__(self, recording: Recording, constructs: bool) -> None:
        """With `constructs`, `np.ndarray` is a stand-in, so that what it makes is traced."""
        self.recording, self.constructs = recording, constructs
        self.met_ndarray = False
        self.originals: dict[int, tuple[str, Any]] = {}  # by each copy's id, with its variable
        self.effects: list[Callable[[], object]] = []  # they wait for the trace to succeed
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    def refused(self, why: str) -> Any:
        return Refused(partial(self.recording.fail, why))

    def builtins(self, imported: Callable[[ModuleType], Any]) -> dict[str, Any]:
        return vars(builtins) | {
            "len": length,
            "type": _Kind(type, self._type),
            "print": self._deferred(print),
            "open": self._open,
            "__import__": lambda *args, **kwargs: imported(__import__(*args, **kwargs)),
        }

    def module(self, real: ModuleType, scope: MutableMapping[str, Any]) -> Any:
        """One of the user's, whose globals are private."""
        return Proxy(real, lambda name, found: found if name.startswith("__") else scope[name])

    def captured(self, x: Any) -> Any:
        """For one of a library's objects that the user's code holds."""
        if (own := self.stand_in(x)) is not x:
            return own
        kind = type(x)
        follows = kind is Packed or callable(x) or isinstance(x, io.IOBase | ModuleType)
        if not follows and any(
            hasattr(kind, sign) for sign in ("__array__", "__next__", "__getitem__", "get", "shape")
        ):
            what = f"{kind.__name__} of {x.dtype}" if kind is np.ndarray else kind.__name__
            return self.refused(f"it reads a {what}, whose changes cannot be followed")
        if kind is np.vectorize:
            return self.refused("it hands NumPy a function to call")
        return x

    def stand_in(self, x: Any) -> Any:
        if id(x) not in self._stand_ins:
            self._stand_ins[id(x)] = self._made_for(x), x
        return self._stand_ins[id(x)][0]

    def _made_for(self, x: Any) -> Any:
        kind = type(x)
        if kind is ModuleType:
            return Proxy(x, lambda name, found: self.stand_in(found))
        if issubclass(kind, logging.Logger | io.IOBase):
            has_effects = issubclass(kind, logging.Logger) or x.writable()
            return Proxy(x, self._of_writer) if has_effects else x
        if hasattr(kind, "rvs"):  # one of SciPy's distributions
            return Proxy(x, partial(self._of_distribution, kind.__name__))
        owner = getattr(x, "__self__", None) if callable(x) else None
        home = x if callable(x) else kind
        module, name = str(getattr(home, "__module__", "")), str(getattr(home, "__name__", ""))
        drawn = module.startswith("torch") and name.startswith(_TORCH_DRAWS)
        if (
            module.startswith("numpy.random")
            or module in _RANDOM_MODULES
            or isinstance(owner, _STREAMS)
            or drawn
            or x is os.urandom
        ):
            seeded = callable(x) and name in _SEEDED and not drawn
            return _Kind(x, partial(self._seeded, x)) if seeded else self.refused(RANDOM)
        if not callable(x):
            return x
        if kind is _lru_cache_wrapper:
            return wraps(x)(lambda *args, **kwargs: self._cached(x, args, kwargs))
        if x is warnings.warn or (module == "logging" and name in _LOGS):
            return self._deferred(x)
        if x is logging.getLogger:
            return lambda *args: self.stand_in(x(*args))
        if x is pack:  # packed inside the function, weights are frozen for one call only
            return lambda w: w.copy() if type(w) is TracedNd else pack(w)
        if x is np.ndarray:
            self.met_ndarray = True
            return _Kind(x, self.stand_in(np.empty)) if self.constructs else x
        if module.startswith("scipy.special") and name in _SPECIAL:
            return partial(self._special, x, _SPECIAL[name])
        rule = RULES.get(x) if module.endswith("numpy") else None
        if rule and rule.role in ("makes", "converts"):
            function = cast(Function, rule.function)
            return wraps(x)(lambda *args, **kwargs: self.recording.call(function, args, kwargs))
        return x

    def _type(self, x: Any, *rest: Any) -> Any:
        if self.constructs and isinstance(x, np.ndarray):
            self.recording.fail("it asks for the type of an array")
        stands_in = not rest and issubclass(type(x), Tracer | Proxy | Refused)
        return x.__class__ if stands_in else type(x, *rest)

    def _cached(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """The function itself, whose cache must not be left holding copies or stand-ins."""

        def original(x: Any) -> Any:
            if id(x) not in self.originals or type(x) is TracedNd:
                return pinned(x)
            variable, real = self.originals[id(x)]
            self.recording.guard.require(f"{variable} is {self.recording.guard.constant(real)}")
            return real

        args, kwargs = trees.map_leaves(original, (args, kwargs))
        return trees.map_leaves(self.stand_in, function(*args, **kwargs))

    def _deferred(self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> None:
            args, kwargs = snapshot((args, kwargs))
            file = kwargs.get("file")
            if type(file) is Proxy:
                kwargs["file"] = file._real
            elif function is print and file is not None:
                return print(*args, **kwargs)
            elif function is print:
                kwargs["file"] = sys.stdout
            self.effects.append(partial(function, *args, **kwargs))

        return call

    def _of_writer(self, name: str, found: Any) -> Any:
        return self._deferred(found) if name in (*_LOGS, "write", "writelines") else found

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """To write a file afresh can be done twice, but to append cannot."""
        if "a" not in mode:
            return open(file, mode, *args, **kwargs)
        held: Any = io.BytesIO() if "b" in mode else io.StringIO()
        held.close = lambda: None

        def append() -> None:
            with open(file, mode, *args, **kwargs) as real:
                real.write(held.getvalue())

        self.effects.append(append)
        return held

    def _of_distribution(self, kind: str, name: str, found: Any) -> Any:
        def normal_cdf(*args: Any, **kwargs: Any) -> Any:
            standard = len(args) == 1 and not kwargs and type(args[0]) is TracedNd
            ndtr = sys.modules["scipy.special"].ndtr
            return (ndtr if standard and args[0].dtype == np.float64 else found)(*args, **kwargs)

        if name == "rvs":
            return self.refused(RANDOM)
        return normal_cdf if (kind, name) == ("norm_gen", "cdf") else found

    def _seeded(self, maker: Function, *args: Any, **kwargs: Any) -> Any:
        """A stream that the function seeds itself gives the same numbers on every call."""
        if all(x is None for x in (*args, *kwargs.values())):
            self.recording.fail(RANDOM)
        made = maker(*map(pinned, args), **{name: pinned(x) for name, x in kwargs.items()})
        if not isinstance(made, _STREAMS):
            return made
        # Given a tracer, shuffle would swap rows as it swaps a list's items, and lose some.
        return Proxy(
            made, lambda name, found: self.refused(RANDOM) if name in ("shuffle", "seed") else found
        )

    def _special(self, function: Function, ours: Function, x: Any, axis: Any = None) -> Any:
        def translation(x: Any, axis: Any) -> Any:
            if not is_float(x.dtype):
                raise Refusal(f"SciPy casts {x.dtype} in its own way")
            return ours(x, axis)

        if issubclass(type(x), Traced):
            rule = Rule(function, translation, total=True, listed=False)
            return self.recording.call(function, (x, axis), {}, rule)
        return ours(x, axis) if isinstance(x, Tracer) else function(x, axis)
