"""The eager path: one cache lookup, one allocation and one C call."""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from onednn_ops.backends import native
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import F32, SCALARS, Array, DType, Number, bfloat16
from onednn_ops.base.errors import Refusal, UnsupportedError, named
from onednn_ops.base.settings import PLAIN, current
from onednn_ops.base.spec import spec_of
from onednn_ops.core import reference, routing
from onednn_ops.core.op import Attrs, Op
from onednn_ops.core.operands import as_operand, check_out
from onednn_ops.core.tracer import Operand, innermost
from onednn_ops.runtime import extension, threads
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import BadIndex, lib
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.plan import Misaligned, Plan, is_regular
from onednn_ops.runtime.tensor import Tensor

ndarray, run_plan = np.ndarray, extension.run
# Plans that hold oneDNN primitives are a hundred times larger than the rest.
_routes, _primitive_routes = Cache(2048), Cache(128)


class Route:
    """How calls with one signature are run."""

    __slots__ = (
        "address",
        "choice",
        "elementwise",
        "numbers",
        "output",
        "outputs",
        "plan",
        "results",
    )

    def __init__(
        self, op: Op, args: Sequence[Array | Packed | Number | None], attrs: Attrs, device: str
    ) -> None:
        self.results = op.result_specs([*map(spec_of, args)], attrs)
        self.numbers: DType | None = None  # what Python's numbers become, if there are any
        self.elementwise = bool(op.formula)
        self.plan: Plan | None = None
        self.address = 0  # of the plan, if the arguments and one output are all that it needs
        if device == "auto" and is_tiny(op, args):
            self.choice = routing.Choice("numpy", "reference", "NumPy is faster on tiny inputs")
            return
        if any(type(arg) is ndarray and not _is_usable(op, arg) for arg in args):
            raise Misaligned
        b = Builder()
        if any(type(arg) in SCALARS for arg in args):
            try:
                self.numbers = routing.working_dtype(self.results[0], [*map(spec_of, args)])
            except Refusal as refusal:
                self.choice = routing.Choice("numpy", "reference", str(refusal))
                return
        tensors = [b.argument(arg, F32 if self.numbers is None else self.numbers) for arg in args]
        made, self.choice = routing.lower(op, b, device, self.results, tensors, attrs)
        if made:
            # Elementwise results keep their operands' memory order, as NumPy's do.
            fit = [t.fills_arena_buffer and bool(op.formula or t.is_dense()) for t in made]
            owned = [t if fits else native.copy(b, t) for t, fits in zip(made, fit, strict=True)]
            self.choice = self.choice._replace(kernel=b.kernel_name())
            self.plan = Plan(b, owned)
            self.outputs = [*map(_allocation, self.plan.outputs)]
            self.output = self.outputs[0]
            self.address = 0 if self.numbers is not None or op.results > 1 else self.plan.address

    def run(self, op: Op, args: Sequence[Operand], attrs: Attrs, out: Array | None) -> object:
        target = None if out is None else check_out(op.name, out, self.results[0])
        try:
            results = (self.plan and self._planned(args, target)) or reference.results(
                op, args, attrs
            )
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise named(op.name, error) from None
        if target is None:
            return results if op.results > 1 else results[0]
        if results[0] is not target:
            np.copyto(target, results[0], casting="unsafe")
        return out

    def _planned(self, args: Sequence[Operand], target: Array | None) -> tuple[Array, ...] | None:
        assert self.plan
        if (numbers := self.numbers) is not None:
            try:
                args = [np.array(arg, numbers) if type(arg) in SCALARS else arg for arg in args]
            except OverflowError:  # what an integer does beyond a dtype's range is for NumPy to say
                return None
        if target is not None and self._can_write(target, args):
            results: tuple[Array, ...] = (target,)
        else:
            results = tuple([ndarray(*output) for output in self.outputs])
        self.plan.run(*args, *results)
        return results

    def _can_write(self, out: Array, args: Sequence[Operand]) -> bool:
        """Whether the plan can write straight into `out`."""
        shape, dtype, *layout = self.output
        fits = out.strides == layout[-1] if layout else out.flags.c_contiguous
        if (out.shape, out.dtype) != (shape, dtype) or not fits or not out.flags.aligned:
            return False
        # One map reads each tile before it writes it, so its output may be one of its inputs.
        in_place = self.plan and self.plan.kernels == [lib.K_MAP] and self.elementwise
        return not any(
            type(arg) is ndarray and not (in_place and arg is out) and np.may_share_memory(arg, out)
            for arg in args
        )


def _allocation(tensor: Tensor) -> tuple[Any, ...]:
    """The arguments of numpy.ndarray for an output."""
    if tensor.is_dense():
        return tensor.shape, tensor.dtype
    strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
    return tensor.shape, tensor.dtype, None, 0, strides


def is_tiny(op: Op, args: Sequence[Operand]) -> bool:
    """bf16 never is: its casts are slow in NumPy at any size."""
    return op.tiny >= 0 and all(
        type(arg) in SCALARS
        or (type(arg) is ndarray and arg.size <= op.tiny and arg.dtype.type is not bfloat16)
        for arg in args
    )


def _is_usable(op: Op, array: Array) -> bool:
    return is_regular(array) and (op.moves or array.dtype.isnative)


def _usable_copy(op: Op, arg: Operand) -> Operand:
    if type(arg) is not ndarray or (arg.flags.aligned and _is_usable(op, arg)):
        return arg
    return np.array(arg, arg.dtype if op.moves else arg.dtype.newbyteorder("="))


def _as_written(op: Op, args: Sequence[Operand], attrs: Attrs) -> object:
    """A view, or a front end's function: there is no route to choose."""
    try:
        if op.view:
            return reference.evaluate(op, args, attrs)
        function = op.reference or op.expand
        assert function
        return function(*args, **attrs)
    except (TypeError, ValueError, IndexError) as error:
        raise named(op.name, error) from None


def _forget(token: object) -> None:
    for cache in (_routes, _primitive_routes):
        for key in list(cache):
            if any(part is token for part in key):  # type: ignore[attr-defined]
                cache.pop(key, None)


def _remember(key: tuple[Hashable, ...], route: Route, args: Sequence[Operand]) -> Route:
    for arg in args:
        # A plan holds its weights in one layout, so it has to go when that does.
        if type(arg) is Packed and not arg.on_relayout:
            arg.on_relayout = partial(_forget, arg.token)
            weakref.finalize(arg, _forget, arg.token).atexit = False
    heavy = route.plan and lib.K_ONEDNN in route.plan.kernels
    return (_primitive_routes if heavy else _routes).put(key, route)


def call(op: Op, *args: Any, out: Array | None = None, **attrs: Hashable) -> Any:
    """Op.__call__. The common cases are spelled out here, since each function call costs 0.1 us."""
    settings = current()
    if settings is PLAIN and out is None and (tiny := op.tiny) >= 0:
        for arg in args:  # is_tiny
            if type(arg) is ndarray:
                if arg.size > tiny or arg.dtype.type is bfloat16:
                    break
            elif type(arg) not in SCALARS or not op.formula:
                break
        else:
            try:
                result = op.reference(*args, **attrs) if attrs else op.reference(*args)  # type: ignore[misc]
                return result if type(result) in (ndarray, tuple) else np.asarray(result)
            except (TypeError, ValueError, IndexError, OverflowError):
                pass  # the long way gives the error in our words
    elif settings.receiver:
        return settings.receiver(op, args, attrs, out)

    key: tuple[Any, ...] = (op, settings.device, settings.threads or threads.count)
    if attrs:
        key += (*attrs.items(),)
    for arg in args:
        kind = type(arg)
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
    if route and route.address and out is None and not settings.recorders:
        result = ndarray(*route.output)
        try:
            if run_plan(route.address, *args, result):
                return result
        except BadIndex as error:
            raise named(op.name, error) from None

    if out is not None and (trace := innermost(op.name, [out])):
        return trace.apply(op, args, attrs, out)
    if op.view or not op.infer:
        return _as_written(op, args, attrs)
    try:
        if route is None:
            if args and args[0] is None:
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


Op.call = Op.__call__ = call
