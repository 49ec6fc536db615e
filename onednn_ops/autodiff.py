"""Reverse-mode differentiation. Each operator states its own gradient, in other operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import BF16, F32, Array, is_float
from onednn_ops.base.spec import Shape, as_integers, spec_of
from onednn_ops.core.op import Attrs, Op
from onednn_ops.core.operands import as_operand
from onednn_ops.core.tracer import Trace, Tracer
from onednn_ops.numpy_rules.array import TracedArray
from onednn_ops.numpy_rules.rule import Function, rule_for
from onednn_ops.ops.arithmetic import ADD
from onednn_ops.ops.casts import astype
from onednn_ops.ops.reductions import SUM
from onednn_ops.ops.views import BROADCAST, RESHAPE


class Entry(NamedTuple):
    """A call on the tape. `parents` has the place there of each operand that is watched."""

    op: Op
    parents: dict[int, int]
    result: Any
    operands: list[Any]
    attrs: Attrs


class Watched(TracedArray):
    """A value that depends on what is being differentiated, and its place on the tape."""

    __slots__ = ("dtype", "index", "shape", "trace", "value")
    trace: Tape

    def __init__(self, tape: Tape, value: Any, origin: Entry | None = None) -> None:
        self.trace, self.value, self.index = tape, value, len(tape.entries)
        self.shape, self.dtype = value.shape, value.dtype
        tape.entries.append(origin)

    def left_to_numpy(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], why: str
    ) -> Any:
        """Allowed if the result holds no floats, as an argmax does, and so needs no gradient."""
        role = rule_for(function).role
        if "out" not in kwargs and function.__name__ != "at" and role != "writes":
            # Another function may yet write to an argument, as nan_to_num(x, copy=False) does.
            only_reads = type(function) is np.ufunc or role == "describes"
            read = self.trace.value_of if only_reads else self.trace.copy_of
            args, kwargs = trees.map_leaves(read, (args, kwargs))
            result = function(*args, **kwargs)
            if role == "describes" or all(map(_is_discrete, trees.flatten(result)[0])):
                return result
        raise TypeError(f"grad: numpy.{function.__name__} has no gradient here: {why}")

    def __bool__(self) -> bool:
        return bool(self.value)

    def _rebind(self, other: Any) -> Any:
        return NotImplemented  # so that `total += x` makes a new value

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __imatmul__ = __ipow__ = _rebind

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("grad: converting to a plain array or number would lose the gradient")

    __float__ = __array__


def _is_discrete(x: object) -> bool:
    return type(x) in (bool, int) or getattr(x, "dtype", F32).kind in "biu"


def _widened(x: Any) -> Any:
    return astype(x, F32) if getattr(x, "dtype", None) is BF16 else x


def _summed_to(shape: Shape, g: Array) -> Array:
    """Undo broadcasting, for every operator."""
    if g.shape == shape:
        return g
    extra = g.ndim - len(shape)
    axes = tuple(i for i in range(g.ndim) if i < extra or g.shape[i] != shape[i - extra])
    return RESHAPE(SUM(g, axis=axes, keepdims=True), shape=shape)


class Tape(Trace):
    def __init__(self) -> None:
        self.entries: list[Entry | None] = []  # None for an input

    def watches(self, x: Any) -> bool:
        return type(x) is Watched and x.trace is self

    def value_of(self, x: Any) -> Any:
        return x.value if self.watches(x) else x

    def copy_of(self, x: Any) -> Any:
        return x.value.copy() if self.watches(x) else x

    def apply(self, op: Op, args: Sequence[Any], attrs: Attrs, out: object = None) -> Any:
        if out is not None:
            raise TypeError(f"{op.name}: out= cannot be differentiated")
        if op.results > 1:
            raise TypeError(f"grad: {op.name} has several results, and no gradient")
        if op.grad is None and op.expand:
            dtype = op.result_specs([*map(spec_of, args)], attrs)[0].dtype
            wide = cast(Array, op.expand(*map(_widened, args), **attrs))
            return wide if wide.dtype == dtype else astype(wide, dtype)
        values = [*map(self.value_of, args)]
        y = op(*values, **attrs)
        if y.dtype.kind in "biu":
            return y
        if op.grad is None or not is_float(y.dtype):
            raise TypeError(f"grad: {op.name} with a {y.dtype} result has no gradient")
        parents = {i: arg.index for i, arg in enumerate(args) if self.watches(arg)}
        return Watched(self, y, Entry(op, parents, y, values, attrs))

    def backward(self, seeds: Sequence[tuple[Any, Any]], inputs: Sequence[Watched]) -> list[Any]:
        """bf16 gradients are worked out in fp32 and rounded once."""
        totals: dict[int, Any] = {}

        def accumulate(index: int, g: Any) -> None:
            totals[index] = ADD(totals[index], g) if index in totals else g

        for output, g in seeds:
            if self.watches(output):
                accumulate(output.index, _widened(g))
        for index, entry in reversed([*enumerate(self.entries)]):
            if entry is None or index not in totals:
                continue
            op, parents, y, values, attrs = entry
            assert op.grad
            given = totals.pop(index), *((y, *values) if op.moves else map(_widened, (y, *values)))
            for i, parent in parents.items():
                rule = functools.partial(op.grad, i) if callable(op.grad) else op.grad[i]
                if rule:
                    accumulate(parent, _summed_to(values[i].shape, rule(*given, **attrs)))
        zero = np.zeros((), F32)
        found = (
            totals[x.index] if x.index in totals else BROADCAST(zero, shape=x.shape) for x in inputs
        )
        # The cast always copies, so no gradient shares memory with another or with a cotangent.
        return [astype(g, x.dtype) for g, x in zip(found, inputs, strict=True)]


def _array(name: str, x: Any) -> Any:
    value = as_operand(name, float(x) if getattr(x, "weak", None) else x)
    if type(value) is not np.ndarray and not isinstance(value, Tracer):
        raise TypeError(f"{name}: expected arrays, got {x!r}")
    return value


def _cotangents(name: str, result: Any, given: Any) -> list[Any]:
    """One for each of the result's arrays, in its order: a dict's are matched by key."""
    if type(result) is dict:
        if not isinstance(given, dict) or given.keys() != result.keys():
            raise ValueError(f"{name}: the cotangent must be a dict with the keys {list(result)}")
        result, given = list(result.values()), [given[key] for key in result]
    if not isinstance(result, tuple | list):
        return [_array(name, given)]
    if not isinstance(given, tuple | list) or len(given) != len(result):
        raise ValueError(f"{name}: the cotangent must be a tuple or list of {len(result)} items")
    return [g for pair in zip(result, given, strict=True) for g in _cotangents(name, *pair)]


def _vjp(name: str, f: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]]:
    leaves, structure = trees.flatten(tuple(args))
    with Tape() as tape:
        inputs = [Watched(tape, _array(name, leaf)) for leaf in leaves]
        if others := [x.dtype for x in inputs if not is_float(x.dtype)]:
            raise TypeError(f"{name}: only floats can be differentiated, got {others[0]}")
        outputs, returned = trees.flatten(f(*trees.unflatten(structure, inputs)))
        outputs = [_array(name, output) for output in outputs]

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = _cotangents(name, trees.unflatten(returned, outputs), cotangent)
        if (shapes := [g.shape for g in given]) != (wanted := [y.shape for y in outputs]):
            raise ValueError(
                f"{name}: the cotangent's shapes {shapes} are not the result's {wanted}"
            )
        seeds = [
            (y, g if g.dtype == y.dtype else astype(g, F32 if y.dtype == BF16 else y.dtype))
            for y, g in zip(outputs, given, strict=True)
        ]
        return trees.unflatten(structure, tape.backward(seeds, inputs))

    return trees.unflatten(returned, map(tape.value_of, outputs)), pullback


def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """f(*args), and a function from a cotangent of that result to a tuple of the args' own."""
    result, pullback = _vjp("vjp", f, args)
    # The pullback reads the results, so the caller gets copies.
    return trees.map_leaves(lambda y: astype(y, y.dtype), result), pullback


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of a function that returns one number, with respect to the chosen arguments.

    An argument may be nested tuples, lists and dicts of arrays; its gradient has the same form.
    """
    chosen = as_integers("grad", "argnums", argnums)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        places = [i % len(args) for i in chosen if -len(args) <= i < len(args)]
        if len(set(places)) != len(chosen):
            raise ValueError(f"grad: argnums {argnums} do not fit {len(args)} positional arguments")

        def of_chosen(*values: Any) -> Any:
            replaced = dict(zip(places, values, strict=True))
            return f(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        y, pullback = _vjp("grad", of_chosen, [args[i] for i in places])
        if getattr(y, "size", 0) != 1:
            got = f"shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise ValueError(f"grad: the function must return one number, got {got}; see vjp")
        gradients = pullback(np.ones(y.shape, y.dtype))
        return gradients if np.iterable(argnums) else gradients[0]

    return functools.update_wrapper(gradient, f, updated=())
