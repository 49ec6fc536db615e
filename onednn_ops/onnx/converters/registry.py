"""How converters are declared and found, and what they share.

A converter is a function from a node's inputs to its output, or a tuple of them. It is called on
values before their shapes are known, again on shapes if it asks for one, and on arrays if it asks
for data. The sizes in those shapes may be symbolic, and so may what `ints` gives: see
base/sizes.py. Its parameters are named after the attributes that it honours, and a `Literal` lists
the values that it honours; it is never given a node with any other. One that can give several
outputs has the parameter `outputs`, their count.

An operator that onnx does not define is declared with its `domain`, and the converter's signature
is its schema. Positional parameters are the inputs: optional if they may be None, and not honoured
if they can only be None. Keyword-only ones are the attributes, typed by their annotations.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
import onnx

from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import F32, NARROW, Array, DType, is_float
from onednn_ops.base.sizes import Dim, hint
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.compiler.graph import Value
from onednn_ops.core.op import Op
from onednn_ops.onnx.schemas import check_inputs
from onednn_ops.onnx.signatures import Rule, schema_of
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.sizes import ARANGE
from onednn_ops.ops.views import RESHAPE

Code = TypeVar("Code", bound=Callable[..., Any])
Floats = tuple[float, ...]
Strings = tuple[str, ...]
Given: TypeAlias = Array | Shape  # an input, or the attribute that older opsets have in its place
MICROSOFT = "com.microsoft"
# onnx.reference answers some of these wrongly, so what we cannot honour in them is refused.
ALWAYS_OURS = (
    "If",
    "Loop",
    "Scan",
    "Softmax",
    "LogSoftmax",
    "Reduce",
    "MaxPool",
    "AveragePool",
    "LpPool",
)


class Converter(NamedTuple):
    since: int
    code: Callable[..., object]
    opaque: bool
    addresses: Ints
    varies: bool


class Foreign(NamedTuple):
    """An operator that onnx does not define."""

    schema: onnx.defs.OpSchema
    converter: Converter
    dtypes: Rule
    ranks: Rule

    @property
    def honoured_inputs(self) -> list[bool]:
        parameters = inspect.signature(self.converter.code).parameters
        return [parameters[x.name].annotation is not None for x in self.schema.inputs]


CONVERTERS: dict[str, list[Converter]] = defaultdict(list)
FOREIGN: dict[tuple[str, str], Foreign] = {}  # by domain and name
_ops = Cache(1024)  # nodes that are alike share an op, so that duplicates can be merged


def converter(
    *op_types: str,
    since: int = 1,
    opaque: bool = False,
    addresses: Ints = (),
    varies: bool = False,
    domain: str | None = None,
    dtypes: Rule = lambda x, *_: x.dtype,
    ranks: Rule = lambda x, *_: x.ndim,
) -> Callable[[Code], Code]:
    """Declare a converter for opsets from `since` on. An `opaque` one only ever sees arrays.

    `addresses` and `varies` are its op's. With a `domain`, the rules `dtypes` and `ranks` tell
    later nodes about its outputs before shapes are known. Each is given all the inputs, and gives
    one answer or a tuple with one for each output; None says nothing.
    """

    def declare(code: Code) -> Code:
        made = Converter(since, code, opaque, addresses, varies)
        for op_type in op_types:
            if domain is None:
                CONVERTERS[op_type].append(made)
            else:
                schema = schema_of(code, op_type, domain)
                FOREIGN[domain, op_type] = Foreign(schema, made, dtypes, ranks)
        return code

    return declare


def part(op_type: str, addresses: Ints = (), results: int = 1) -> Callable[[Code], Op]:
    """Declare a step of a converter that waits for shapes or sizes, so that the others need not."""
    return lambda code: Op(op_type, expand=in_range()(code), addresses=addresses, results=results)


def find_foreign(domain: str, op_type: str, version: int) -> Foreign | None:
    """In ONNX's own domain, such an operator gives way from the opset that has one of its name."""
    standard = not domain and onnx.defs.has(op_type, version, domain)
    return None if standard else FOREIGN.get((domain, op_type))


def _converter_of(schema: onnx.defs.OpSchema) -> Converter | None:
    if (foreign := FOREIGN.get((schema.domain, schema.name))) and foreign.schema is schema:
        return foreign.converter
    known = [c for c in CONVERTERS.get(schema.name, ()) if c.since <= schema.since_version]
    return max(known, key=lambda c: c.since, default=None)


def has_converter(schema: onnx.defs.OpSchema) -> bool:
    return _converter_of(schema) is not None


def find_converter(schema: onnx.defs.OpSchema, attrs: dict[str, object], count: int) -> Op | None:
    """Our code for a node with these attributes and `count` outputs, if we honour them all."""
    if not (found := _converter_of(schema)):
        return None
    _, code, opaque, addresses, varies = found
    parameters = _parameters(code)
    if "outputs" in parameters or count > 1:
        attrs = {**attrs, "outputs": count}
    refused = [
        f"{name}={value!r}"
        for name, value in attrs.items()
        if name not in parameters or (parameters[name] and value not in parameters[name])
    ]
    is_foreign = found not in CONVERTERS.get(schema.name, ())
    if refused and (is_foreign or schema.name.startswith(ALWAYS_OURS)):
        raise NotImplementedError(f"cannot honour {', '.join(refused)}")
    if refused:
        return None
    # Subgraphs are given at the call, imported.
    attrs = {name: x for name, x in attrs.items() if not isinstance(x, onnx.GraphProto)}

    def run(*args: object, **bodies: object) -> tuple[object, ...]:
        check_inputs(schema, args)
        with in_range():
            results = code(*args, **attrs, **bodies)
        return results[:count] if type(results) is tuple else (results,)

    if opaque:
        return Op(schema.name, reference=run, results=count)
    op = Op(schema.name, expand=run, results=count, addresses=addresses, varies=varies)
    if schema.name == "Constant":
        return op
    items = [
        (name, (x.dtype, x.shape, x.tobytes()) if type(x) is np.ndarray and x.size < 2 else x)
        for name, x in sorted(attrs.items())
    ]
    if any(type(x) is np.ndarray for _, x in items):
        return op
    key = schema.domain, schema.name, schema.since_version, count, repr(items)
    return _ops.get(key) or _ops.put(key, op)


@contextmanager
def in_range() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"an attribute or size is out of range: {error}") from None


@cache
def _parameters(code: Callable[..., object]) -> dict[str, tuple[object, ...]]:
    """Each name, with the values that it is limited to, if it is."""
    return {
        name: get_args(p.annotation) if get_origin(p.annotation) is Literal else ()
        for name, p in inspect.signature(code).parameters.items()
    }


def check_floats(x: Array, *others: Array | None) -> None:
    """For operators that onnx does not define, and so does not check."""
    dtypes = [each.dtype for each in (x, *others) if each is not None]
    if not is_float(x.dtype) or len({*dtypes}) > 1:
        raise TypeError(f"expected floats of one dtype, got {', '.join(map(str, dtypes))}")


def check_shape(name: str, x: Array | None, *sizes: Dim | Shape | None) -> None:
    """Each axis has this size, or one of these, or any."""
    if x is None:
        return
    choices = [n if isinstance(n, tuple) else () if n is None else (n,) for n in sizes]
    if x.ndim != len(sizes) or any(c and n not in c for n, c in zip(x.shape, choices, strict=True)):
        axes = (" or ".join(dict.fromkeys(str(hint(n)) for n in c)) or "any" for c in choices)
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {x.shape}")


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else ASTYPE(x, dtype=dtype, saturate=False)


def in_fp32(code: Code) -> Code:
    """For a converter of several steps: widen 16-bit floats, and round once at the end."""

    @wraps(code)
    def widened(*args: Any, **attrs: Any) -> Any:
        if (dtype := args[0].dtype) not in NARROW:
            return code(*args, **attrs)
        wide = (x if x is None or x.dtype not in NARROW else cast(x, F32) for x in args)
        results = code(*wide, **attrs)
        if type(results) is tuple:
            return tuple(cast(y, dtype) if y.dtype == F32 else y for y in results)
        return cast(results, dtype) if results.dtype == F32 else results

    return widened  # type: ignore[return-value]


def ints(values: Given | int) -> Shape:
    """The items of what gives sizes. Never ask this of data: each value would need its own plan."""
    if isinstance(values, tuple):
        return values
    items = values.items() if isinstance(values, Value) else np.asarray(values)
    return tuple(items.ravel().tolist())


def fixed_ints(values: Given) -> Ints:
    """For axes and the like, which a plan has to settle on."""
    return tuple(map(int, ints(values)))


def single(value: Array | int) -> Dim:
    if len(items := ints(value)) != 1:
        raise ValueError(f"expected one number, got {items}")
    return items[0]


def is_constant(x: Array, number: int) -> bool:
    return type(x) is np.ndarray and x.size == 1 and x.item() == number


def counting(length: Dim, trailing: int = 0) -> Array:
    """0, 1, ... length - 1, along an axis that so many others follow."""
    return reshape(ARANGE(length=length), length, *[1] * trailing)


def from_end(x: Array | Value, axis: int) -> int:
    """The axis as a negative number if the rank is known, so that passes can tell the last."""
    rank = x.known_ndim if isinstance(x, Value) else x.ndim
    return axis - rank if rank and 0 <= axis < rank else axis


def reshape(x: Array, *shape: Dim) -> Array:
    return RESHAPE(x, shape=shape)
