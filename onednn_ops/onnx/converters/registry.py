"""How converters are declared and found, and what they share.

A converter is a function from a node's inputs to its output, or a tuple of them. It is called on
values before their shapes are known, again on shapes if it asks for one, and on arrays if it asks
for data. Its parameters are named after the attributes that it honours, and a `Literal` lists the
values that it honours; it is never given a node with any other. One that can give several outputs
has the parameter `outputs`, their count.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import numpy as np
import onnx

from onednn_ops.base.dtypes import BF16, F32, DType
from onednn_ops.compiler.graph import Function
from onednn_ops.onnx.schemas import check_inputs
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.views import INDEX, RESHAPE

Code = TypeVar("Code", bound=Callable[..., Any])
Ints = tuple[int, ...]
F16 = np.dtype(np.float16)
WHOLE = (None, None, None)
# onnx.reference answers some of these wrongly, so what we cannot honour in them is refused.
ALWAYS_OURS = ("If", "Loop", "Scan", "Softmax", "LogSoftmax", "Reduce", "MaxPool", "AveragePool")


class Converter(NamedTuple):
    since: int
    code: Callable[..., Any]
    opaque: bool


CONVERTERS: dict[str, list[Converter]] = defaultdict(list)


def converter(*op_types: str, since: int = 1, opaque: bool = False) -> Callable[[Code], Code]:
    """Declare a converter for opsets from `since` on. An `opaque` one only ever sees arrays."""

    def declare(code: Code) -> Code:
        for op_type in op_types:
            CONVERTERS[op_type].append(Converter(since, code, opaque))
        return code

    return declare


def find_converter(
    schema: onnx.defs.OpSchema, attrs: dict[str, Any], count: int
) -> Function | None:
    """Our code for a node with these attributes and `count` outputs, if we honour them all."""
    known = [c for c in CONVERTERS.get(schema.name, ()) if c.since <= schema.since_version]
    if not known:
        return None
    _, code, opaque = max(known, key=lambda c: c.since)
    parameters = _parameters(code)
    if "outputs" in parameters or count > 1:
        attrs = {**attrs, "outputs": count}
    refused = [
        f"{name}={value!r}"
        for name, value in attrs.items()
        if name not in parameters or (parameters[name] and value not in parameters[name])
    ]
    if refused and schema.name.startswith(ALWAYS_OURS):
        raise NotImplementedError(f"cannot honour {', '.join(refused)}")
    if refused:
        return None
    # Subgraphs are given at each call, compiled.
    attrs = {name: x for name, x in attrs.items() if not isinstance(x, onnx.GraphProto)}

    def run(*args: Any, **bodies: Any) -> tuple[Any, ...]:
        check_inputs(schema, args)
        results = code(*args, **attrs, **bodies)
        return results[:count] if type(results) is tuple else (results,)

    items = [
        (name, (x.dtype, x.shape, x.tobytes()) if type(x) is np.ndarray and x.size < 2 else x)
        for name, x in sorted(attrs.items())
    ]
    distinct = opaque or any(type(x) is np.ndarray for _, x in items) or schema.name == "Dropout"
    return Function(schema.name, run, opaque, key=None if distinct else (code, repr(items)))


@cache
def _parameters(code: Callable[..., Any]) -> dict[str, tuple[Any, ...]]:
    """Each name, with the values that it is limited to, if it is."""
    return {
        name: get_args(p.annotation) if get_origin(p.annotation) is Literal else ()
        for name, p in inspect.signature(code).parameters.items()
    }


def cast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else ASTYPE(x, dtype=dtype, saturate=False)


def widening(*narrow: DType) -> Callable[[Code], Code]:
    """If the first input has one of these dtypes, compute in fp32 and round once at the end."""

    def decorate(code: Any) -> Any:
        @wraps(code)
        def widened(*args: Any, **attrs: Any) -> Any:
            if (dtype := args[0].dtype) not in narrow:
                return code(*args, **attrs)
            wide = (x if x is None or x.dtype not in narrow else cast(x, F32) for x in args)
            results = code(*wide, **attrs)
            if type(results) is tuple:
                return tuple(cast(y, dtype) if y.dtype == F32 else y for y in results)
            return cast(results, dtype) if results.dtype == F32 else results

        return widened

    return decorate


# For converters of several steps; and for single operators, which already do this for bf16.
in_fp32, fp16_in_fp32 = widening(F16, BF16), widening(F16)


def ints(values: Any) -> Ints:
    """What older opsets give as an attribute, and newer ones as an input."""
    return values if type(values) is tuple else tuple(np.asarray(values).ravel().tolist())


def from_end(x: Any, axis: int) -> int:
    """The axis as a negative number if the rank is known, so that passes can tell the last."""
    rank = x.ndim if type(x) is np.ndarray else x.known_ndim
    return axis - rank if rank and 0 <= axis < rank else axis


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The key that applies `part` to one axis, whatever the rank."""
    return (*[WHOLE] * axis, part) if axis >= 0 else (..., part, *[WHOLE] * (-axis - 1))


def cut(x: Any, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Any:
    return INDEX(x, key=along(axis, (start, stop, step)))


def reshape(x: Any, *shape: int) -> Any:
    return RESHAPE(x, shape=shape)


def per_channel(values: Any, rank: int) -> Any:
    """A vector shaped to broadcast along axis 1."""
    return reshape(values, -1, *[1] * (rank - 2))
