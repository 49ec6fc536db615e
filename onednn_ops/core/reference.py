"""Runs an operator's NumPy reference under the bf16 rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16, F32, Array, DType, bfloat16, rounds_to_bf16, widened
from onednn_ops.base.settings import Settings, using
from onednn_ops.base.spec import Spec, broadcast_shapes, spec_of
from onednn_ops.core.op import Attrs, Op
from onednn_ops.core.tracer import Operand
from onednn_ops.runtime.packed import Packed

CHUNK = 1 << 16


def evaluate(op: Op, args: Sequence[Operand], attrs: Attrs) -> Array:
    """The result of an op that has one."""
    return results(op, args, attrs)[0]


def results(op: Op, args: Sequence[Operand], attrs: Attrs) -> tuple[Array, ...]:
    function = partial(op.reference or partial(_expanded, op), **attrs)
    args = [arg.array() if type(arg) is Packed else arg for arg in args]
    dtypes = [arg.dtype for arg in op.numbers(args) if type(arg) is np.ndarray]
    if op.moves or not any(dtype.type is bfloat16 for dtype in dtypes):
        return as_arrays(function(*args))
    narrow = [rounds_to_bf16(dtypes)] * op.results
    if op.results > 1 and op.infer:  # one may stay fp32, as the scale of a quantised array does
        narrow = [spec.dtype == BF16 for spec in op.result_specs([*map(spec_of, args)], attrs)]

    def widely(*values: Operand) -> tuple[Array, ...]:
        wide = (
            v.astype(widened(v.dtype), copy=False) if type(v) is np.ndarray else v for v in values
        )
        made = zip(as_arrays(function(*wide)), narrow, strict=True)
        with np.errstate(all="ignore"):
            return tuple(y.astype(BF16) if rounds and y.dtype == F32 else y for y, rounds in made)

    return (in_chunks(lambda *pieces: widely(*pieces)[0], *args),) if op.formula else widely(*args)


def as_arrays(made: object) -> tuple[Array, ...]:
    return tuple(map(np.asarray, made)) if type(made) is tuple else (np.asarray(made),)


def _expanded(op: Op, *args: Operand, **attrs: Hashable) -> object:
    assert op.expand
    with using(Settings("numpy")):
        return op.expand(*args, **attrs)


def in_chunks(function: Callable[..., Array], *args: Operand) -> Array:
    """Apply an elementwise function a piece at a time, so that its wide temporaries stay small."""
    arrays = [arg for arg in args if type(arg) is np.ndarray]
    if not arrays or math.prod(broadcast_shapes(*(a.shape for a in arrays))) <= CHUNK:
        return function(*args)

    def on(pieces: Sequence[Array]) -> Array:
        supply = iter(pieces)
        return function(*(next(supply) if type(arg) is np.ndarray else arg for arg in args))

    dtypes = [*(a.dtype for a in arrays), on([np.empty(0, a.dtype) for a in arrays]).dtype]
    roles: Any = [["readonly"]] * len(arrays) + [["writeonly", "allocate"]]
    flags: Any = ["external_loop", "buffered", "refs_ok"]
    with np.nditer([*arrays, None], flags, roles, dtypes, buffersize=CHUNK) as chunks:
        for *pieces, target in chunks:
            target[...] = on(pieces)
        return chunks.operands[-1]


def result_dtype(function: Callable[..., Any], *specs: Spec | None, **attrs: Any) -> DType:
    """The dtype that a reference returns, found by trying it on one item of each operand."""
    kinds = tuple(spec and (spec.weak, spec.dtype) for spec in specs)
    return _probe(function, kinds, tuple(attrs.items()))


@lru_cache(maxsize=1024)
def _probe(function: Callable[..., Any], kinds: tuple[Any, ...], attrs: tuple[Any, ...]) -> DType:
    values = [k and (k[0](1) if k[0] else np.ones((1,), widened(k[1]))) for k in kinds]
    with np.errstate(all="ignore"):
        dtype = np.asarray(function(*values, **dict(attrs))).dtype
    if any(k and k[1].hasobject for k in kinds) and dtype.kind != "b":
        return np.dtype(object)
    narrow = dtype == F32 and rounds_to_bf16([k[1] for k in kinds if k and not k[0]])
    return BF16 if narrow else dtype
