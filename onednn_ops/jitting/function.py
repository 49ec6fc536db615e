"""The function that `jit` returns: finds or makes the trace for a call, or runs it as written."""

import functools
import sys
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import Array
from onednn_ops.base.errors import UnsupportedError, advice_on
from onednn_ops.base.settings import current
from onednn_ops.compiler.explain import Explanation
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.core.operands import as_operand
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.compiled import Compiled
from onednn_ops.jitting.copying import DIFFERENTIATED
from onednn_ops.jitting.guard import Args, Kwargs
from onednn_ops.jitting.ledger import Place
from onednn_ops.jitting.tracing import History, home_of, trace
from onednn_ops.runtime import extension
from onednn_ops.runtime.extension import Diverged

# So many traces are kept; and so many may be made in a row that no second call uses.
KEPT_TRACES, PATIENCE = 64, 8


def _signature(x: Any) -> object:
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype
    return (type(x), x) if type(x) in (bool, int, str) else type(x)


def _form(x: Any) -> object:
    return (x.ndim, x.dtype) if type(x) is np.ndarray else type(x)


def _is_foreign(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__") and not issubclass(type(x), np.ndarray | np.generic)


def _imported(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """With other libraries' tensors as NumPy's arrays."""
    return trees.map_leaves(lambda x: as_operand("jit", x) if _is_foreign(x) else x, (args, kwargs))


class Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(
        self, f: Callable[..., Any], precision: str, keep_fp32: Collection[str], strict: bool
    ) -> None:
        if not callable(f):
            raise TypeError(f"jit: expected a function, got {f!r}")
        functools.update_wrapper(self, f, updated=())
        self._precision, self._strict = Precision.checked(precision, keep_fp32), bool(strict)
        self._insists = self._strict or self._precision.narrows  # on being compiled
        self._traces: list[tuple[Hashable, Compiled]] = []  # with their forms, the latest first
        self._latest: Compiled | None = None
        self._histories = Cache(KEPT_TRACES)  # by form
        self._failures = Cache(KEPT_TRACES)  # by signature
        self._untraced = Cache(16 * KEPT_TRACES)  # by signature: whether it has had a late trace
        self._patience = PATIENCE
        self._arenas: list[Array] = []
        self._warned: set[Place] = set()
        self._unmatched = bool(self._precision.keep_fp32)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, compiled = self.__wrapped__, self._latest
        if compiled is None or (values := compiled.guard(f, args, kwargs)) is None:
            return self._dispatch(args, kwargs)
        if not compiled.reused:
            self._reward(compiled)
        return self._run(compiled, values, args, kwargs)

    def _reward(self, compiled: Compiled) -> None:
        compiled.reused, self._patience = True, min(self._patience + 1, PATIENCE)

    def _is_compiled(self, compiled: Compiled) -> bool:
        return not compiled.as_written or self._insists or current().device != "auto"

    def _run(self, compiled: Compiled, values: list[Any], args: Args, kwargs: Kwargs) -> Any:
        f = self.__wrapped__
        compiled.ran = not compiled.as_written or self._is_compiled(compiled)
        if not compiled.ran:
            return f(*args, **kwargs)
        inputs = values[: compiled.count]
        if compiled.written and extension.overlap(inputs, compiled.written):
            self._give_up(home_of(f), "it writes to arrays that share memory")
            return f(*args, **kwargs)
        try:
            outputs = compiled.program(*inputs)
        except Diverged as error:
            if compiled.symbolic:  # a guess at how a size follows from the others was wrong
                self._forget(compiled)
                return self(*args, **kwargs)
            place = compiled.places[error.args[0]]
            self._give_up(place, "the shape or dtype of a result depends on data")
            return f(*args, **kwargs)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            why = f"a step raised {error!r}"
        else:
            return compiled.finish(outputs, values)
        # Nothing is written yet: it raises NumPy's error, or handles it.
        result = f(*args, **kwargs)
        self._give_up(home_of(f), why)
        return result

    def _forget(self, compiled: Compiled) -> None:
        for form in [form for form, each in self._traces if each is compiled]:
            self._histories.put(form, History(self._insists, symbolic=False))
        self._traces, self._latest = [x for x in self._traces if x[1] is not compiled], None

    def _dispatch(self, args: Args, kwargs: Kwargs) -> Any:
        f = self.__wrapped__
        leaves, structure = trees.flatten((args, kwargs))
        if any(isinstance(x, Tracer) for x in leaves):
            return f(*args, **kwargs)  # it becomes part of the outer jit or grad
        if any(map(_is_foreign, leaves)):
            args, kwargs = _imported(args, kwargs)
            leaves = trees.flatten((args, kwargs))[0]
        form = structure, *map(_form, leaves)
        for own, compiled in self._traces:
            if own == form and (values := compiled.guard(f, args, kwargs)) is not None:
                self._latest = compiled
                if not compiled.reused:
                    self._reward(compiled)
                return self._run(compiled, values, args, kwargs)
        self._latest, signature = None, (structure, *map(_signature, leaves))
        if failure := self._failures.get(signature):
            self._give_up(*failure)
        elif self._may_trace(signature):
            return self._trace(form, signature, args, kwargs)
        return f(*args, **kwargs)

    def _may_trace(self, signature: Hashable) -> bool:
        """With no patience left, arguments have to come a second time, and then get one trace."""
        if self._patience > 0:
            return True
        if not self._warned:
            place = home_of(self.__wrapped__)
            ending = "" if self._insists else "; it runs as written until its arguments repeat"
            self._warn(place, f"jit: {self._name} would be traced again on every call{ending}")
        met = self._untraced.get(signature)
        self._untraced.put(signature, met is not None)
        return met is False or self._insists

    def _trace(self, form: Hashable, signature: Hashable, args: Args, kwargs: Kwargs) -> Any:
        f, precision = self.__wrapped__, self._precision
        history = self._histories.get(form) or self._histories.put(form, History(self._insists))
        attempt = trace(f, args, kwargs, history)
        compiled, failure = attempt.compiled, attempt.failure
        if compiled is None:
            assert failure
            if failure[1] == DIFFERENTIATED:
                return f(*args, **kwargs)
            # The error may be the function's own, in which case it is raised again here.
            runs_first = attempt.has_own_error or (attempt.error and not self._strict)
            result = self._as_written(args, kwargs) if runs_first else None
            self._patience -= 1
            self._failures.put(signature, failure)
            self._give_up(*failure)
            return result if runs_first else self._as_written(args, kwargs)
        # A name may belong to a branch that this call did not take, so one match is enough.
        if self._unmatched and precision.keep_fp32.isdisjoint(compiled.names):
            name = min(precision.keep_fp32, key=str)
            raise ValueError(f"keep_fp32: the function has no step named {name!r}")
        self._unmatched, self._patience = False, max(self._patience - 1, 0)
        compiled.build(precision, self._arenas)
        self._traces, self._latest = [(form, compiled), *self._traces[: KEPT_TRACES - 1]], compiled
        values = compiled.guard(f, args, kwargs)
        if values is not None and self._is_compiled(compiled):
            attempt.commit()
        attempt.release()
        return f(*args, **kwargs) if values is None else self._run(compiled, values, args, kwargs)

    def _as_written(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except (AttributeError, TypeError) as error:
            if advice := advice_on(self.__wrapped__):
                raise TypeError(f"jit: the module is called on NumPy arrays{advice}") from error
            raise

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", "the function")

    def _give_up(self, place: Place, why: str) -> None:
        message = f"jit: cannot trace {self._name} at {place[0]}, line {place[1]}: {why}"
        if self._strict:
            raise UnsupportedError(message) from None
        self._warn(place, f"{message}; it runs as written")

    def _warn(self, place: Place, message: str) -> None:
        if place not in self._warned:
            self._warned.add(place)
            warnings.warn_explicit(message, UserWarning, *place)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The steps of a call with these arguments; or, with none, those of the latest call."""
        if args or kwargs:
            self(*args, **kwargs)
        if (compiled := self._latest) is not None:
            return compiled.explain()
        why = "it runs as written: it would be traced again on every call"
        if self._failures or not self._untraced:
            failures = [*self._failures.values()]
            why = f"it runs as written: {failures[-1][1]}" if failures else "it has not been called"
        raise ValueError(f"explain: the function has no steps, since {why}")

    def traced(self, args: Args, kwargs: Kwargs) -> tuple[Compiled, list[Any]]:
        """For an audit: a trace that is not built, and its inputs."""
        args, kwargs = _imported(args, kwargs)
        attempt = trace(self.__wrapped__, args, kwargs, History(insists=True))
        attempt.release()
        if attempt.error and attempt.has_own_error:
            raise attempt.error
        compiled = attempt.compiled
        if compiled and (values := compiled.guard(self.__wrapped__, args, kwargs)) is not None:
            inputs = values[: compiled.count]
            if not extension.overlap(inputs, compiled.written):
                return compiled, inputs
        (file, line), why = attempt.failure or (home_of(self), "its arrays share memory")
        raise UnsupportedError(f"audit: cannot trace the function at {file}, line {line}: {why}")

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Bound(self, instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        if found is self and not (self.__module__ == "__main__" and _by_value()):
            return self.__qualname__
        precision = self._precision
        return Jitted, (self.__wrapped__, precision.mode, precision.keep_fp32, self._strict)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


def _by_value() -> bool:
    """Whether cloudpickle is at work, whose reader will not have this __main__."""
    return "cloudpickle" in sys._getframe(2).f_globals.get("__name__", "")


class Bound(functools.partial[Any]):
    """A jitted method of one object."""

    def __get__(self, instance: object, owner: type | None = None) -> "Bound":
        return self  # from Python 3.14, a partial that a class holds would be bound once more

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        own = self.args if args or kwargs else ()
        return self.func.explain(*own, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)
