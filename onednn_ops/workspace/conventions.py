"""What Caffe2's and Paddle's operators have in common, written in ours."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from onednn_ops.base.dtypes import F32, NARROW, Array
from onednn_ops.base.spec import Ints, as_integer, as_integers
from onednn_ops.ops.arithmetic import add
from onednn_ops.ops.casts import astype
from onednn_ops.ops.matmul import linear
from onednn_ops.ops.movement import flatten
from onednn_ops.ops.views import RESHAPE, swap_last
from onednn_ops.workspace.nets import nearest

Integers = int | Sequence[int] | Array

_signature = cache(inspect.signature)


def checked_call(
    label: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    attrs: Mapping[str, Any],
    inputs: Sequence[str],
) -> Any:
    """An operator type's result, or an error that names what it does not take."""
    signature = _signature(function)
    parameters = signature.parameters.values()
    keywords = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    keywords.discard("out")  # blobs are replaced, never written into
    unknown = [name for name in attrs if name not in keywords]
    if unknown and not any(p.kind == p.VAR_KEYWORD for p in parameters):
        inputs_given = [*signature.parameters][: len(args)]
        hint = nearest(unknown[0], keywords.difference(inputs_given))
        raise TypeError(f"{label}: unknown attribute {unknown[0]!r}{hint}")
    try:
        signature.bind(*args, **attrs)
    except TypeError as error:
        raise TypeError(f"{label}: {error}, with the inputs {inputs}") from None
    # Caffe2 and Paddle write axes as lists, which NumPy's rules refuse.
    return function(
        *args, **{name: tuple(x) if type(x) is list else x for name, x in attrs.items()}
    )


def copied_as(x: Array, shape: Ints) -> Array:
    """Not a view, as it is none in either library, and so that a device has work to do."""
    return RESHAPE(flatten(x, 0), shape=shape)


def reshaped(x: Array, shape: Integers) -> Array:
    """A 0 keeps x's own size."""
    sizes = as_integers("reshape", "shape", shape)
    kept = tuple(x.shape[i] if n == 0 and i < x.ndim else n for i, n in enumerate(sizes))
    return copied_as(x, kept)


def squeezed(x: Array, axes: Integers) -> Array:
    """Without those of the axes that have length 1."""
    gone = normalize_axis_tuple(as_integers("squeeze", "axes", axes), x.ndim, allow_duplicate=True)
    shape = tuple(n for axis, n in enumerate(x.shape) if n != 1 or axis not in gone)
    return copied_as(x, shape)


def with_axis(x: Array, axis: int) -> Array:
    """A view with a new axis of length 1."""
    (axis,) = normalize_axis_tuple(axis, x.ndim + 1)
    return RESHAPE(x, shape=(*x.shape[:axis], 1, *x.shape[axis:]))


def unsqueezed(x: Array, axes: Ints) -> Array:
    """The axes are added in turn."""
    return copied_as(x, reduce(with_axis, axes, x).shape)


def lined_up(a: Array, b: Array, axis: int) -> tuple[Array, Array]:
    """The operand of lower rank starts at `axis` of the other; with -1 both end together."""
    if as_integer("broadcast", "axis", axis) == -1 or a.ndim == b.ndim:
        return a, b
    if a.ndim < b.ndim:
        b, a = lined_up(b, a, axis)
        return a, b
    if not 0 <= axis <= a.ndim - b.ndim:
        raise ValueError(f"broadcast: shape {b.shape} does not fit {a.shape} from axis {axis}")
    return a, RESHAPE(b, shape=(*b.shape, *[1] * (a.ndim - b.ndim - axis)))


def image_size(x: Array, layout: str) -> Ints:
    return x.shape[1:-1] if layout.endswith("C") else x.shape[2:]


def transposed_if(wanted: bool, x: Array) -> Array:
    return swap_last(x) if wanted and x.ndim > 1 else x


def fully_connected(
    x: Array, w: Array, bias: Array | None, axis: int, activation: str | None = None
) -> Array:
    """x's axes from `axis` on count as one."""
    bias = bias if bias is None else RESHAPE(bias, shape=(-1,))
    y = linear(flatten(x, axis), w, bias, activation)
    return RESHAPE(y, shape=(*x.shape[:axis], y.shape[1]))


def wide(x: Array) -> Array:
    """For a type of several steps, whose 16-bit result must be rounded only once."""
    return astype(x, F32) if x.dtype in NARROW else x


def like(x: Array, y: Array) -> Array:
    """y in x's dtype."""
    return y if y.dtype == x.dtype else astype(y, x.dtype)


def total(first: Array, *rest: Array) -> Array:
    if not rest:
        return astype(first, first.dtype)
    y = reduce(add, rest, wide(first))
    return like(first, y) if first.dtype in NARROW else y
