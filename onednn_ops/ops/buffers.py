"""Arrays that a compiled function makes to write into, wraps round, or hands back to its caller."""

import numpy as np

from onednn_ops.backends import native
from onednn_ops.base.dtypes import BOOL, Array
from onednn_ops.base.spec import Ints, Spec
from onednn_ops.core.op import Op, Sample
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.views import cut
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# numpy.empty, with its axes in this order in memory.
EMPTY = Op(
    "empty",
    lambda shape, dtype, order: Spec(shape, dtype),
    lambda shape, dtype, order: np.zeros(shape, dtype),
    listed=False,
    native=lambda b, out, shape, dtype, order: b.empty(shape, dtype, order),
    moves=True,
    varies=True,
)

# (an input, its new values). Lowering does it, and from then on may update that input where it
# lies. The result means nothing, and is there to be an output.
STORE = Op(
    "store",
    lambda target, values: Spec((), BOOL),
    listed=False,
    fuses=lambda target, values: 1,
    moves=True,
    varies=True,
)


def _wrapped_spec(x: Spec, margins: Ints) -> Spec:
    if len(margins) != x.ndim or any(
        not 0 <= m <= n for m, n in zip(margins, x.shape, strict=True)
    ):
        raise ValueError(f"margins {margins} do not fit shape {x.shape}")
    return Spec(tuple(n + 2 * m for m, n in zip(margins, x.shape, strict=True)), x.dtype)


def _wrap(x: Array, margins: Ints) -> Array:
    dtype = x.dtype  # joining loses the byte order
    for axis, m in enumerate(margins):
        if m:
            x = CONCATENATE(cut(x, axis, -m, None), x, cut(x, axis, None, m), axis=axis)
    return ASTYPE(x, dtype=dtype)


def _wrap_native(b: Builder, out: Spec, x: Tensor, margins: Ints) -> Tensor:
    y = b.empty(out.shape, out.dtype, x.order)

    def inner(first: int) -> Tensor:
        """Without the margins of the axes from `first` on."""
        part = y
        for axis in range(first, x.ndim):
            part = part.narrow(axis, margins[axis], x.shape[axis])
        return part

    native.copy_into(b, inner(0), x, avoidable=True)
    for axis, (margin, size) in enumerate(zip(margins, x.shape, strict=True)):
        part = inner(axis + 1)
        for to, source in ((0, size), (size + margin, margin)) if margin else ():
            native.copy_into(b, part.narrow(axis, to, margin), part.narrow(axis, source, margin))
    return y


# x with margins that continue it periodically. Each short roll of x is a view of that.
WRAP = Op(
    "wrap",
    _wrapped_spec,
    expand=_wrap,
    native=_wrap_native,
    moves=True,
    samples=[Sample((9,), margins=(2,)), Sample((5, 1, 40), margins=(1, 0, 2))],
)
