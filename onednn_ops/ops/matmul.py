"""Matrix products, plain and fused."""

import math
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.backends import extension, gemm, library, native, onednn
from onednn_ops.backends.formula import Term
from onednn_ops.backends.packed import Packed
from onednn_ops.backends.plan import Builder, constant
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import BF16, F32, FLOATS, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Shape, Spec, broadcast_shapes, spec_of
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.operands import as_operand
from onednn_ops.core.reference import result_dtype
from onednn_ops.ops import activations, arithmetic
from onednn_ops.ops.views import RESHAPE, swap_last

DOTTED = Tolerance(ulps=32, scaled=True)


class Activation(NamedTuple):
    """An elementwise op with all but its first operand fixed: the end of a fused product."""

    op: Op
    constants: tuple[Any, ...] = ()
    attrs: tuple[tuple[str, Any], ...] = ()

    def __call__(self, x: Any) -> Any:
        return self.op(x, *self.constants, **dict(self.attrs))

    def formula(self, x: Term) -> Term:
        assert self.op.formula
        numbers = (None if c is None else float(c) for c in self.constants)
        return self.op.formula(x, *numbers, **dict(self.attrs))

    def post_op(self) -> onednn.PostOp | None:
        return self.op.post_op(**dict(self.attrs)) if self.op.post_op else None

    def spec(self, x: Spec) -> Spec:
        return self.op.infer(x, *map(spec_of, self.constants), **dict(self.attrs))


ACTIVATIONS = {
    "gelu": Activation(activations.GELU, attrs=(("approximate", "none"),)),
    "gelu_tanh": Activation(activations.GELU, attrs=(("approximate", "tanh"),)),
    "leaky_relu": Activation(activations.LEAKY_RELU, attrs=(("alpha", 0.01),)),
    "elu": Activation(activations.ELU, attrs=(("alpha", 1.0),)),
    **{
        name: Activation(getattr(activations, name.upper()))
        for name in ("relu", "silu", "sigmoid", "softplus", "tanh", "exp", "log", "erf")
    },
    "abs": Activation(arithmetic.ABS),
    "sqrt": Activation(arithmetic.SQRT),
}


def with_epilogue(y: Any, bias: Any, residual: Any, activation: Activation | None) -> Any:
    for addend in (bias, residual):
        y = y if addend is None else arithmetic.ADD(y, addend)
    return activation(y) if activation else y


def epilogue_spec(y: Spec, bias: Spec | None, residual: Spec | None, activation: Any) -> Spec:
    for addend in (bias, residual):
        y = arithmetic.ADD.infer(y, addend) if addend else y
    return activation.spec(y) if activation else y


def finish_onednn(b: Builder, out: Spec, y: Tensor, activation: Activation | None) -> Tensor:
    """Apply an activation that could not be a post-op, and round."""
    pending = activation and not activation.post_op()
    return native.convert(
        b, activation.formula(y) if activation and pending else y, y.shape, out.dtype
    )


def _product_spec(x: Spec, w: Spec | None) -> Spec:
    if w is None:
        raise TypeError("expected an array, got None")
    if not x.ndim or not w.ndim:
        raise ValueError(f"operands need at least one axis, got shapes {x.shape} and {w.shape}")
    if x.shape[-1] != w.shape[max(-2, -w.ndim)]:
        raise ValueError(f"the inner sizes of shapes {x.shape} and {w.shape} differ")
    batch = broadcast_shapes(x.shape[:-2], w.shape[:-2])
    shape = batch + x.shape[-2:-1] + (w.shape[-1:] if w.ndim > 1 else ())
    return Spec(shape, result_dtype(np.matmul, x, w))


def _as_matrices(
    b: Builder, out: Spec, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor, Shape, Tensor | None, Tensor | None]:
    """Two stacks of matrices, their product's shape, a row of bias and a full residual."""
    if (bias or residual) and _product_spec(x, w).shape != out.shape:
        raise Refusal("the bias has more items than the product")
    if w.ndim == 1:
        w = w.view((w.shape[0], 1), (w.strides[0], 1))
    if w.ndim == 2 or x.ndim == 1:  # one tall product is faster than a stack of short ones
        x = native.reshape(b, x, (x.size // x.shape[-1], x.shape[-1]))
    shape = (*broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1])
    if bias and (bias.shape[-1:] != shape[-1:] or bias.size != shape[-1]):
        if residual:
            raise Refusal("only one addend may vary from row to row")
        bias, residual = None, bias
    residual = residual and native.reshape(b, residual.broadcast(out.shape), shape)
    return x, w, shape, bias and native.reshape(b, bias, shape[-1:]), residual


def _native(
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    x, w, shape, bias, residual = _as_matrices(b, out, x, w, bias, residual)
    y = gemm.product(b, x, w, shape, out.dtype, bias, residual, activation and activation.formula)
    return native.reshape(b, y, out.shape)


def _onednn(
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    x, w, shape, bias, residual = _as_matrices(b, out, x, w, bias, residual)
    axis = -2 if x.size > w.size else -1

    def piece(start: int, length: int) -> Tensor:
        def cut(t: Any) -> Any:
            return t and t.narrow(t.ndim + axis, start, length)

        left, right, shift = (cut(x), w, bias) if axis == -2 else (x, cut(w), cut(bias))
        part = (*shape[:-2], left.shape[-2], right.shape[-1])
        post_op = activation and activation.post_op()
        y = onednn.matmul(b, left, right, part, shift, cut(residual), post_op)
        return finish_onednn(b, out, y, activation)

    pieces = onednn.widening_pieces(x if axis == -2 else w, shape[axis])
    pieces = [(0, shape[axis])] if library.NATIVE_BF16 and x.dtype == w.dtype else pieces
    y = native.join(b, (piece(*p) for p in pieces), shape, len(shape) + axis)
    return native.reshape(b, y, out.shape)


def product_backends(x: Spec, w: Spec) -> tuple[str, ...]:
    """Ours where it is the widest kernel there is, or the only one to read bf16 weights as such."""
    narrow_weights = w.dtype == BF16 and not (library.NATIVE_BF16 and x.dtype == BF16)
    if extension.ISA == "avx2" and (not library.WIDE_VECTORS or narrow_weights):
        return "native", "onednn"
    return "onednn", "native"


def _auto(x: Tensor, w: Tensor, *addends: Any, activation: Any = None) -> tuple[str, ...]:
    fused = activation or any(addends)
    backends = product_backends(x, w)
    if x.dtype == w.dtype == F32 and not w.packed and not fused:
        rows = x.size // x.shape[-1] if w.ndim < 3 else x.shape[max(-2, -x.ndim)]
        # Packing pays for itself over a few dozen rows; past the caches BLAS is as fast as any.
        if (
            backends[0] != "native"
            or w.ndim == 1
            or w.shape[-1] < 12
            or rows < 32
            or w.size > 1 << 18
            or rows * w.shape[-2] * w.shape[-1] >= 1 << 26
        ):
            return "numpy", *backends
    return backends


def _grad(i: int, g: Any, y: Any, x: Any, w: Any) -> Any:
    left = RESHAPE(x, shape=(1, x.size)) if x.ndim == 1 else x
    right = RESHAPE(w, shape=(w.size, 1)) if w.ndim == 1 else w
    if right.ndim == 2:  # one product over all the rows, instead of a stack to be summed
        left = RESHAPE(left, shape=(math.prod(left.shape[:-1]), left.shape[-1]))
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    g = RESHAPE(g, shape=(*batch, left.shape[-2], right.shape[-1]))
    own, part = (x, MATMUL(g, swap_last(right))) if i == 0 else (w, MATMUL(swap_last(left), g))
    return RESHAPE(part, shape=batch + own.shape) if own.ndim == 1 or not batch else part


def matmul(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """The matrix product, with numpy.matmul's shapes. b may come from `pack`."""
    return MATMUL.call(a, b, out=out)


MATMUL = Op(
    "matmul",
    _product_spec,
    np.matmul,
    native=_native,
    onednn=_onednn,
    auto=_auto,
    tiny=4000,
    grad=_grad,
    weights=(0, 1),
    samples=[
        Sample((1, 1), (1, 1)),
        Sample((9,), (9, 70)),
        Sample((13, 9), (9,)),
        Sample((2, 300), (300, 100)),
        Sample((67, 600), (600, 53)),
        Sample((3, 1, 7, 8), (1, 4, 8, 24)),
        Sample((5, 11, 40), (40, 32)),
    ],
    tolerance=DOTTED,
)


def linear(
    x: Any, w: Any, bias: Any = None, activation: str | None = None, *, out: Array | None = None
) -> Array:
    """activation(x @ w + bias) in one pass. w is (K, N), and may come from `pack`."""
    if activation is not None and (type(activation) is not str or activation not in ACTIVATIONS):
        raise ValueError(
            f"linear: activation {activation!r} is not one of {', '.join(ACTIVATIONS)}"
        )
    return LINEAR.call(x, w, bias, None, activation=activation and ACTIVATIONS[activation], out=out)


def _linear_spec(
    x: Spec, w: Spec, bias: Spec | None, residual: Spec | None, activation: Any
) -> Spec:
    if w and w.ndim != 2:
        raise ValueError(f"w must have shape (K, N), got {w.shape}")
    return epilogue_spec(_product_spec(x, w), bias, residual, activation)


LINEAR = Op(
    "linear",
    _linear_spec,
    expand=lambda x, w, *addends, **attrs: with_epilogue(MATMUL(x, w), *addends, **attrs),
    native=_native,
    onednn=_onednn,
    auto=_auto,
    weights=(1,),
    samples=[
        Sample((7, 33), (33, 19), None, None, activation=None),
        Sample((2, 5, 40), (40, 48), (48,), (2, 5, 48), activation=ACTIVATIONS["relu"]),
        Sample((3, 9), (9, 5), (3, 1), None, activation=ACTIVATIONS["elu"]),
        Sample((30, 64), (64, 100), (100,), None, activation=ACTIVATIONS["gelu"]),
    ],
    tolerance=DOTTED,
)


def pack(w: Any) -> Packed:
    """A frozen copy of a matrix, laid out for speed, to pass to `matmul` or `linear`."""
    if type(w) is Packed:
        return w
    array = as_operand("pack", w)
    if type(array) is not np.ndarray or not array.ndim:
        raise ValueError(f"pack: expected a matrix, got {w!r}")
    packed = Packed(np.array(array, array.dtype.newbyteorder("="), order="C"))
    ours = product_backends(packed, packed)[0] == "native"
    if ours and packed.dtype in FLOATS and packed.ndim == 2 and packed.size:
        gemm.panels_of(Builder(), constant(packed))
    return packed
