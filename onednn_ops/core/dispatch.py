"""The eager path: one cache lookup, one allocation and one C call."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from onednn_ops.backends import native, threads
from onednn_ops.backends.extension import ffi, lib
from onednn_ops.backends.packed import Packed
from onednn_ops.backends.plan import Builder, Misaligned, Plan, is_regular
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import F32, SCALARS, Array, bfloat16
from onednn_ops.base.errors import UnsupportedError, named
from onednn_ops.base.settings import PLAIN, current
from onednn_ops.base.spec import Spec, spec_of
from onednn_ops.core import reference, routing
from onednn_ops.core.operands import as_operand, check_out
from onednn_ops.core.tracer import innermost

if TYPE_CHECKING:
    from onednn_ops.core.op import Op

ndarray, run_plan, NULL = np.ndarray, lib.ops_run, ffi.NULL
# Plans that hold oneDNN primitives are a hundred times larger than the rest.
_routes, _primitive_routes = Cache(2048), Cache(128)
_watched: weakref.WeakSet[Packed] = weakref.WeakSet()


class Route:
    """How calls with one signature are run."""

    __slots__ = ("choice", "handle", "has_numbers", "output", "plan", "result")

    def __init__(self, op: Op, args: Sequence[Any], attrs: dict[str, Any], device: str) -> None:
        self.result: Spec = op.result_spec([*map(spec_of, args)], attrs)
        self.has_numbers = any(type(arg) in SCALARS for arg in args)
        self.plan = self.handle = None
        if device == "auto" and is_tiny(op, args):
            self.choice = routing.Choice("numpy", "reference", "NumPy is faster on tiny inputs")
            return
        if any(type(arg) is ndarray and not _is_usable(op, arg) for arg in args):
            raise Misaligned
        b = Builder()
        tensors = [*map(b.argument, args)]
        tensor, self.choice = routing.lower(op, b, device, self.result, tensors, attrs)
        if tensor is not None:
            # Elementwise results keep their operands' memory order, as NumPy's do.
            if not b.owns(tensor) or not (op.formula or tensor.is_dense()):
                tensor = native.copy(b, tensor)
                self.choice = self.choice._replace(kernel=b.kernel_name())
            self.plan = Plan(b, [tensor])
            self.output = self.plan.outputs[0]
            self.handle = None if self.has_numbers else self.plan.handle

    def run(self, op: Op, args: Sequence[Any], attrs: dict[str, Any], out: Any) -> Any:
        plan = self.plan
        target = None if out is None else check_out(op.name, out, self.result)
        if plan is None:
            try:
                result = reference.evaluate(op, args, attrs)
            except (TypeError, ValueError, IndexError, OverflowError) as error:
                raise named(op.name, error) from None
        else:
            if self.has_numbers:
                args = [np.array(arg, F32) if type(arg) in SCALARS else arg for arg in args]
            direct = target is not None and _can_write(plan, target, args)
            result = target if direct else ndarray(*self.output)  # type: ignore[assignment]
            plan.run((*args, result))
        if target is None:
            return result
        if result is not target:
            np.copyto(target, result, casting="unsafe")
        return out


def is_tiny(op: Op, args: Sequence[Any]) -> bool:
    """bf16 never is: its casts are slow in NumPy at any size."""
    return op.tiny >= 0 and all(
        type(arg) in SCALARS
        or (type(arg) is ndarray and arg.size <= op.tiny and arg.dtype.type is not bfloat16)
        for arg in args
    )


def _is_usable(op: Op, array: Array) -> bool:
    return is_regular(array) and (op.moves or array.dtype.isnative)


def _usable_copy(op: Op, arg: Any) -> Any:
    if type(arg) is not ndarray or (arg.flags.aligned and _is_usable(op, arg)):
        return arg
    return np.array(arg, arg.dtype if op.moves else arg.dtype.newbyteorder("="))


def _can_write(plan: Plan, out: Array, args: Sequence[Any]) -> bool:
    """Whether the plan can write straight into `out`."""
    shape, dtype, *layout = plan.outputs[0]
    fits = out.strides == layout[-1] if layout else out.flags.c_contiguous
    if (out.shape, out.dtype) != (shape, dtype) or not fits or not out.flags.aligned:
        return False
    return not any(
        type(arg) is ndarray
        and not (plan.in_place and arg is out)
        and np.may_share_memory(arg, out)
        for arg in args
    )


def _view(op: Op, args: Sequence[Any], attrs: dict[str, Any]) -> Array:
    try:
        return reference.evaluate(op, args, attrs)
    except (TypeError, ValueError, IndexError) as error:
        raise named(op.name, error) from None


def _forget(token: object) -> None:
    for cache in (_routes, _primitive_routes):
        for key in list(cache):
            if any(part is token for part in key):  # type: ignore[attr-defined]
                cache.pop(key, None)


def _remember(key: tuple[Any, ...], route: Route, args: Sequence[Any]) -> Route:
    for arg in args:
        # A plan holds its packed weights, so it has to go when they do.
        if type(arg) is Packed and arg not in _watched:
            _watched.add(arg)
            weakref.finalize(arg, _forget, arg.token).atexit = False
    heavy = route.plan and route.plan.has_primitives
    return (_primitive_routes if heavy else _routes).put(key, route)


def call(op: Op, *args: Any, out: Any = None, **attrs: Any) -> Any:
    """Op.__call__. The common cases are spelled out here, since each function call costs 0.1 us."""
    settings = current()
    if settings is PLAIN and out is None:
        tiny = op.tiny
        for arg in args:  # is_tiny
            if type(arg) is ndarray:
                if arg.size > tiny or arg.dtype.type is bfloat16:
                    break
            elif type(arg) not in SCALARS or tiny < 0 or not op.formula:
                break
        else:
            try:
                result = op.reference(*args, **attrs) if attrs else op.reference(*args)  # type: ignore[misc]
                return result if type(result) is ndarray else np.asarray(result)
            except (TypeError, ValueError, IndexError, OverflowError):
                pass  # the long way gives the error in our words

    key: tuple[Any, ...] = (op, settings.device, threads.count)
    if attrs:
        key += (*attrs.items(),)
    addresses = []
    for arg in args:
        kind = type(arg)
        addresses.append(id(arg))
        if kind is ndarray:
            key += arg.shape, arg.strides, arg.dtype
        elif kind is Packed:
            key += (arg.token,)
        elif arg is None or (kind in SCALARS and op.formula):
            key += (kind,)
        elif trace := innermost(op.name, (*args, out)):
            return trace.apply(
                op, [as_operand(op.name, a, bool(op.formula)) for a in args], attrs, out
            )
        else:
            converted = [as_operand(op.name, arg, bool(op.formula)) for arg in args]
            return call(op, *converted, out=out, **attrs)
    route = _routes.get(key) or _primitive_routes.get(key)
    if route and route.handle and out is None and not settings.recorders:
        result = ndarray(*route.output)
        addresses.append(id(result))
        if not run_plan(route.handle, addresses, 0, NULL):
            return result

    if out is not None and (trace := innermost(op.name, [out])):
        return trace.apply(op, args, attrs, out)
    if op.view:
        return _view(op, args, attrs)
    try:
        if route is None:
            if args[0] is None:
                raise TypeError(f"{op.name}: expected an array, got None")
            route = _remember(key, Route(op, args, attrs, settings.device), args)
        if settings.strict and settings.device not in ("auto", route.choice.backend):
            raise UnsupportedError(f"{op.name}: not on {settings.device}: {route.choice.reason}")
        if not settings.recorders:
            return route.run(op, args, attrs, out)
        start = perf_counter()
        result = route.run(op, args, attrs, out)
        settings.report(op.name, route.choice, perf_counter() - start)
        return result
    except Misaligned:
        return call(op, *(_usable_copy(op, arg) for arg in args), out=out, **attrs)
