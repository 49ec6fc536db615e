"""The function that `jit` returns: finds or makes the trace for a call, or runs it as written."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.cache import Cache
from onednn_ops.base.errors import UnsupportedError
from onednn_ops.compiler.explain import Explanation
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.core.operands import as_operand
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.arrays import Traced
from onednn_ops.jitting.compiled import Compiled
from onednn_ops.jitting.reach import DIFFERENTIATED, MISSING, Path
from onednn_ops.jitting.recording import ACTIVE, THREADS, Place, plain
from onednn_ops.jitting.steps import Diverged
from onednn_ops.jitting.tracing import Attempt, home_of

SIGNATURES, VARIANTS = 64, 8
# Stand-ins sit in the user's globals and objects, so one thread traces at a time. The holder may be
# waiting for the very thread that wants a turn, which therefore gives up in the end.
_turn, PATIENCE = threading.RLock(), 10.0


def _new_turn() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_turn)


class Signature:
    """The traces for one form of arguments. They differ in what else the function reads."""

    def __init__(self) -> None:
        self.variants: list[Compiled] = []
        self.retries = 8
        self.floats: dict[Path, Any] = {}
        self.failure: tuple[Place, str] | None = None


def _key(x: Any) -> Any:
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype
    return (type(x), x) if type(x) in (bool, int, str) else type(x)


def _is_foreign(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__") and not issubclass(type(x), np.ndarray | np.generic)


class Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(
        self, f: Callable[..., Any], precision: str, keep_fp32: Collection[str], strict: bool
    ) -> None:
        if not callable(f):
            raise TypeError(f"jit: expected a function, got {f!r}")
        functools.update_wrapper(self, f, updated=())
        self._precision, self._strict = Precision.checked(precision, keep_fp32), bool(strict)
        self._signatures = Cache(SIGNATURES)
        self._latest: Compiled | None = None
        self._warned: set[Place] = set()
        self._unmatched = bool(self._precision.keep_fp32)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled = self._latest
        if compiled and (values := compiled.guard(self.__wrapped__, args, kwargs)) is not None:
            return self._run(compiled, values, args, kwargs)
        return self._dispatch(args, kwargs)

    def _run(self, compiled: Compiled, values: list[Any], args: Any, kwargs: Any) -> Any:
        if compiled.written and compiled.overlaps(values):
            self._give_up(home_of(self.__wrapped__), "it writes to arrays that share memory")
        else:
            count = compiled.count
            try:
                outputs = compiled.program(*values[:count])
            except (Diverged, ArithmeticError, LookupError, TypeError, ValueError) as error:
                # Nothing is written yet. The function raises NumPy's own error, or handles it.
                if type(error) is Diverged:
                    self._give_up(compiled.places[error.args[0]], error.args[1])
                    return self.__wrapped__(*args, **kwargs)
                why = f"a step raised {error!r}"
            else:
                return compiled.finish(outputs, values[count:])
            result = self.__wrapped__(*args, **kwargs)
            self._give_up(home_of(self.__wrapped__), why)
            return result
        return self.__wrapped__(*args, **kwargs)

    def _dispatch(self, args: Any, kwargs: Any) -> Any:
        f = self.__wrapped__
        leaves, structure = trees.flatten((args, kwargs))
        if not ACTIVE.get() and any(isinstance(x, Traced) for x in leaves):
            if (turn := _turn).acquire(timeout=PATIENCE):  # another thread's stand-ins are in them
                turn.release()
                leaves, structure = trees.flatten((args, kwargs))
            if any(isinstance(x, Traced) and x.recording.thread is None for x in leaves):
                args, kwargs = trees.unflatten(structure, leaves := [*map(plain, leaves)])
        if ACTIVE.get() or any(isinstance(x, Tracer) for x in leaves):
            return f(*args, **kwargs)  # it becomes part of the outer jit or grad
        if any(map(_is_foreign, leaves)):
            leaves = [as_operand("jit", x) if _is_foreign(x) else x for x in leaves]
            args, kwargs = trees.unflatten(structure, leaves)
        key = (structure, *map(_key, leaves))
        signature = self._signatures.get(key) or self._signatures.put(key, Signature())
        found = self._find(signature, args, kwargs)
        if not (found or signature.failure) and (turn := _turn).acquire(timeout=PATIENCE):
            try:
                found = self._find(signature, args, kwargs)
                if not (found or signature.failure):
                    found, result = self._trace(signature, args, kwargs)
                    if result is not MISSING:
                        return result
            finally:
                turn.release()
        if found:
            self._latest = found[0]
            return self._run(found[0], found[1], args, kwargs)
        self._latest = None
        self._give_up(*signature.failure or (home_of(f), "another thread is being traced"))
        return f(*args, **kwargs)

    def _find(self, signature: Signature, args: Any, kwargs: Any) -> Any:
        for compiled in signature.variants:
            if (values := compiled.guard(self.__wrapped__, args, kwargs)) is not None:
                return compiled, values
        return None

    def _trace(self, signature: Signature, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A new trace and its inputs; or else the call's result, if the function ran to its end."""
        f, self._latest = self.__wrapped__, None
        attempt = Attempt(f, args, kwargs, self._strict, signature.floats)
        compiled, kept = attempt.compiled, self._precision.keep_fp32
        if compiled is None:
            assert attempt.failure
            if attempt.failure[1] == DIFFERENTIATED:
                return None, f(*args, **kwargs)
            if attempt.failure[1] == THREADS and not self._strict and signature.retries:
                signature.retries -= 1  # that thread may have had nothing to do with this call
                return None, f(*args, **kwargs) if attempt.result is MISSING else attempt.result
            signature.failure = attempt.failure
            self._give_up(*attempt.failure)
            return None, attempt.result
        # A name may belong to a branch that this call did not take, so one match is enough.
        if self._unmatched and kept.isdisjoint(compiled.names):
            attempt.recording.undo_writes()
            raise ValueError(f"keep_fp32: the function has no step named {min(kept, key=str)!r}")
        self._unmatched = False
        compiled.build(self._precision.mode, kept)
        signature.variants = [compiled, *signature.variants[: VARIANTS - 1]]
        values = compiled.guard(f, args, kwargs)
        if values is None or (compiled.overlaps(values) and not self._strict):
            if values is not None:
                self._give_up(home_of(f), "it writes to arrays that share memory")
            return None, attempt.result
        attempt.recording.undo_writes()  # so that the first call gives the bits of all later ones
        return (compiled, values), MISSING

    def _give_up(self, place: Place, why: str) -> None:
        name = getattr(self, "__name__", "the function")
        message = f"jit: cannot trace {name} at {place[0]}, line {place[1]}: {why}"
        if self._strict:
            raise UnsupportedError(message) from None
        if place not in self._warned:
            self._warned.add(place)
            warnings.warn_explicit(f"{message}; it runs as written", UserWarning, *place)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The steps of a call with these arguments; or, with none, those of the latest call."""
        if args or kwargs:
            self(*args, **kwargs)
        if self._latest is None:
            failures = [s.failure for s in self._signatures.values() if s.failure]
            why = f"it runs as written: {failures[-1][1]}" if failures else "it has not been called"
            raise ValueError(f"explain: the function has no steps, since {why}")
        return self._latest.program.latest_steps()

    def traced(self, args: Any, kwargs: Any) -> tuple[Compiled, list[Any]]:
        """For an audit: a trace that is not built, and its inputs. No array is left changed."""
        args, kwargs = trees.map_leaves(
            lambda x: as_operand("jit", x) if _is_foreign(x) else x, (args, kwargs)
        )
        with _turn:
            attempt = Attempt(self.__wrapped__, args, kwargs, True, {})
        attempt.recording.undo_writes()
        compiled = attempt.compiled
        values = compiled.guard(self.__wrapped__, args, kwargs) if compiled else None
        if not compiled or values is None or compiled.overlaps(values):
            (file, line), why = attempt.failure or (home_of(self), "its arrays share memory")
            raise UnsupportedError(
                f"audit: cannot trace the function at {file}, line {line}: {why}"
            )
        return compiled, values[: compiled.count]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Bound(self, instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        if found is self and not (self.__module__ == "__main__" and _by_value()):
            return self.__qualname__
        return Jitted, (
            self.__wrapped__,
            self._precision.mode,
            self._precision.keep_fp32,
            self._strict,
        )

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


def _by_value() -> bool:
    """Whether cloudpickle is at work, whose reader will not have this __main__."""
    return "cloudpickle" in sys._getframe(2).f_globals.get("__name__", "")


class Bound(functools.partial[Any]):
    """A jitted method of one object."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        own = self.args if args or kwargs else ()
        return self.func.explain(*own, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)
