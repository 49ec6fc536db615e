"""Matrix products, plain and fused."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native import panels
from onednn_ops.backends.native.formula import Fused, Term
from onednn_ops.backends.onednn import library
from onednn_ops.base.dtypes import BF16, F32, F64, KERNEL_FLOATS, NARROW, Array, in_kernels
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import last_two_swapped
from onednn_ops.base.sizes import Dim, same, varies
from onednn_ops.base.spec import Shape, Spec, broadcast_shapes, spec_of
from onednn_ops.core import table
from onednn_ops.core.op import Attrs, Lowering, Op, Sample, Tolerance
from onednn_ops.core.operands import as_operand
from onednn_ops.core.reference import result_dtype
from onednn_ops.ops import activations, arithmetic
from onednn_ops.ops.views import RESHAPE, swap_last
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.tensor import Tensor, constant

DOTTED = Tolerance(ulps=32, scaled=True)
FEW_ROWS, FEW_WEIGHTS = 64, 1 << 12


class Activation(NamedTuple):
    """An elementwise op with all but its first operand fixed: the end of a fused product.

    Its result may `then` go through a few more, each a multiplication or an addition by a number.
    """

    op: Op
    constants: tuple[float | None, ...] = ()
    attrs: tuple[tuple[str, Hashable], ...] = ()
    then: tuple[tuple[Op, float], ...] = ()

    def calls(self) -> list[tuple[Op, tuple[float | None, ...], Attrs]]:
        """Each op in turn, with its other operands and its attributes."""
        return [(self.op, self.constants, dict(self.attrs)), *((f, (n,), {}) for f, n in self.then)]

    def __call__(self, x: Array) -> Array:
        for op, constants, attrs in self.calls():
            x = op(x, *constants, **attrs)
        return x

    def formula(self, x: Term) -> Term:
        for op, constants, attrs in self.calls():
            assert op.formula
            x = op.formula(x, *(None if c is None else float(c) for c in constants), **attrs)
        return x

    def function(self) -> onednn.Function:
        if self.then or not self.op.spelled:
            return onednn.Function(self.formula)
        return self.op.spelled(*self.constants, **dict(self.attrs))

    def spec(self, x: Spec) -> Spec:
        return self.op.spec(x, *map(spec_of, self.constants), **dict(self.attrs))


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


def with_epilogue(
    y: Array, bias: Array | None, residual: Array | None, activation: Activation | None
) -> Array:
    for addend in (bias, residual):
        y = y if addend is None else arithmetic.ADD(y, addend)
    return activation(y) if activation else y


def epilogue_spec(
    y: Spec, bias: Spec | None, residual: Spec | None, activation: Activation | None
) -> Spec:
    for addend in (bias, residual):
        y = arithmetic.ADD.spec(y, addend) if addend else y
    return activation.spec(y) if activation else y


def post_ops(
    residual: Tensor | None, activation: Activation | None, gate: Tensor | None = None
) -> list[onednn.PostOp]:
    assert arithmetic.ADD.spelled and arithmetic.MULTIPLY.spelled
    ending = (
        residual and onednn.PostOp(arithmetic.ADD.spelled(), residual),
        activation and onednn.PostOp(activation.function()),
        gate and onednn.PostOp(arithmetic.MULTIPLY.spelled(), gate),
    )
    return [each for each in ending if each]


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
    gate: Tensor | None = None,
) -> Tensor:
    x, w, shape, bias, residual = _as_matrices(b, out, x, w, bias, residual)
    epilogue, gate = activation and activation.formula, gate and native.reshape(b, gate, shape)
    y = native.products.product(b, x, w, shape, out.dtype, bias, residual, epilogue, gate)
    return native.reshape(b, y, out.shape)


def _onednn(
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    x, w, shape, bias, residual = _as_matrices(b, out, x, w, bias, residual)
    gate = gate and native.reshape(b, gate, shape)
    # The larger operand is the one to cut, should it need widening.
    axis = -2 if BF16 in (x.dtype, w.dtype) and x.size > w.size else -1

    def piece(start: Dim, length: Dim) -> Tensor:
        def cut(t: Any) -> Any:
            return t and t.narrow(t.ndim + axis, start, length)

        left, right, shift = (cut(x), w, bias) if axis == -2 else (x, cut(w), cut(bias))
        part = (*shape[:-2], left.shape[-2], right.shape[-1])
        ending = post_ops(cut(residual), activation, cut(gate))
        return onednn.matmul(b, left, right, part, out.dtype, shift, ending)

    pieces = onednn.widening_pieces(x if axis == -2 else w, shape[axis])
    pieces = [(0, shape[axis])] if library.NATIVE_BF16 and x.dtype == w.dtype else pieces
    y = native.join(b, (piece(*p) for p in pieces), shape, len(shape) + axis)
    return native.reshape(b, y, out.shape)


def stored_narrow(w: Tensor) -> bool:
    """Only our kernels read such weights as they are, beside an fp32 operand."""
    return w.dtype in NARROW or panels.halves(w.packed)


def _auto(
    b: Builder, x: Tensor, w: Tensor, *addends: Tensor | None, activation: Activation | None = None
) -> table.Row:
    if panels.coding_of(w):
        return table.CODED_PRODUCT
    if x.dtype == w.dtype == BF16 and (w.packed or not varies(x.size, w.size)):
        return table.BF16_PRODUCT
    if stored_narrow(w):
        return table.HALF_PRODUCT
    if varies(x.size, w.size) or (w.packed and b.sizes == "open"):  # oneDNN has code for each size
        return table.CHANGING_PRODUCT
    rows = x.size // x.shape[-1] if w.ndim < 3 else x.shape[max(-2, -x.ndim)]
    if w.packed:
        return (
            table.FIXED_PRODUCT if b.sizes == "one" and rows >= FEW_ROWS else table.PACKED_PRODUCT
        )
    if x.dtype != w.dtype or x.packed:
        return table.CHANGING_PRODUCT
    # Plain weights are packed on every call, which pays for itself over a few dozen rows.
    fused = activation or any(addends)
    few = w.ndim < 3 and ((rows < FEW_ROWS and w.size > FEW_WEIGHTS) or _matrix(x, w) is not None)
    if few and not (fused and b.sizes == "call"):
        return table.FEW_ROWS
    work = rows * w.size
    if b.sizes == "traced" and work < 1 << 24:  # a primitive for a new size would cost far more
        return table.CHANGING_PRODUCT
    if fused or b.sizes != "call":
        return table.FUSED_PRODUCT
    if w.size > 1 << 18 or work >= 1 << 26:  # past the caches BLAS is as fast as any
        return table.LARGE_PRODUCT
    thin = w.ndim == 1 or w.shape[-1] < 12 or rows < 32
    return table.THIN_PRODUCT if thin else table.FRESH_PRODUCT


def _matrix(x: Spec, w: Spec) -> int | None:
    """Which operand is the matrix, in a product with a vector or with a stack of vectors."""
    if w.ndim == 1 or same(w.shape[-1], 1):
        return 0
    rows = x.shape[:-1] if w.ndim == 2 else x.shape[-2:-1]
    return 1 if all(same(n, 1) for n in rows) else None


def _fusable(x: Spec, w: Spec) -> int | None:
    plain = x.dtype == w.dtype and x.dtype in (F32, F64) and x.size and w.size
    return _matrix(x, w) if plain else None


def _by_vector(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor] | None:
    """The product as a row times a matrix, if it is one that is read afresh where it lies."""
    if (place := _fusable(x, w)) is None or varies(x.size, w.size):
        return None
    if (x, w)[place].packed and x.dtype == F32:  # it has a faster layout
        return None
    x = x if x.ndim > 1 else x.broadcast((1, x.size))
    w = w if w.ndim > 1 else w.view((w.size, 1), (*w.strides, 0))
    if place == 0:
        x, w = (t.permute(last_two_swapped(t.ndim)) for t in (w, x))
    return (x, w) if native.products.streams(w) else None


def _by_items(x: Tensor | Fused, w: Tensor | Fused) -> bool:
    """Whether it is for the register machine: it ends a chain, or BLAS has no routine for it."""
    if isinstance(x, Fused) or isinstance(w, Fused) or x.dtype.kind == w.dtype.kind == "i":
        return True
    rows, columns = x.shape[-2:-1], w.shape[1:][-1:]
    dots = all(same(n, 1) for n in rows + columns)
    return dots and _fusable(x, w) is not None and not (x.packed or w.packed)


def _matmul_native(b: Builder, out: Spec, x: Tensor | Fused, w: Tensor | Fused) -> Tensor:
    if _by_items(x, w):
        total = native.contract(b, x, w, in_kernels(out.dtype))
    else:
        assert isinstance(x, Tensor) and isinstance(w, Tensor)
        if (
            out.dtype in KERNEL_FLOATS  # NumPy too sums float16 in fp32, and rounds once
            and {x.dtype.kind, w.dtype.kind} <= {*"biufV"}
            and not _by_vector(x, w)
        ):
            return _native(b, out, x, w)
        if not (pair := _by_vector(x, w)):
            raise Refusal(f"BLAS or NumPy multiplies matrices of {out.dtype}")
        total = native.products.by_vector(b, *pair)
    return native.reshape(b, native.convert(b, total, total.shape, out.dtype), out.shape)


def _matmul_auto(b: Builder, x: Tensor | Fused, w: Tensor | Fused) -> table.Row:
    if _by_items(x, w):
        return table.FORMULAS if x.dtype.kind == "i" else table.VECTOR_PRODUCT
    assert isinstance(x, Tensor) and isinstance(w, Tensor)
    return table.VECTOR_PRODUCT if _by_vector(x, w) else _auto(b, x, w)


def _in_blas(b: Builder, out: Spec, x: Tensor, w: Tensor) -> Tensor:
    """On the operands where they lie, and straight into the result's place."""
    if BF16 in (x.dtype, w.dtype, out.dtype) or np.result_type(x.dtype, w.dtype) != out.dtype:
        raise Refusal("NumPy would not follow the rule for 16-bit floats")
    y = result = b.empty(out.shape, out.dtype)
    if (
        w.ndim <= 2 < x.ndim
        and x.size
        and (rows := x.reshaped((x.size // x.shape[-1], x.shape[-1])))
    ):
        x, y = rows, y.dense_as(rows.shape[0], *w.shape[1:])  # NumPy would call BLAS for each
    b.emit_host(np.matmul, [x, w, y])
    return result


def _grad(i: int, g: Array, y: Array, x: Array, w: Array) -> Array:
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
    native=_matmul_native,
    onednn=_onednn,
    host=_in_blas,
    auto=_matmul_auto,
    arithmetic=None,
    fuses=_fusable,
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
    x: Spec, w: Spec, bias: Spec | None, residual: Spec | None, activation: Activation | None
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


def _gated_spec(
    x: Spec, w: Spec, bias: Spec | None, gate: Spec, activation: Activation | None
) -> Spec:
    y = _linear_spec(x, w, bias, None, activation)
    if gate.shape != y.shape:
        raise ValueError(f"the gate must have the product's shape {y.shape}, got {gate.shape}")
    return arithmetic.MULTIPLY.spec(y, gate)


def _gated(lower: Lowering) -> Lowering:
    return lambda b, out, x, w, bias, gate, activation: lower(
        b, out, x, w, bias, None, activation, gate
    )


# activation(x @ w + bias) * gate: the middle of a gated feed-forward layer.
GATED_LINEAR = Op(
    "gated_linear",
    _gated_spec,
    expand=lambda x, w, bias, gate, activation: arithmetic.MULTIPLY(
        LINEAR(x, w, bias, None, activation=activation), gate
    ),
    native=_gated(_native),
    onednn=_gated(_onednn),
    auto=_auto,
    weights=(1,),
    samples=[
        Sample((1, 40), (40, 80), None, (1, 80), activation=ACTIVATIONS["silu"]),
        Sample((2, 7, 33), (33, 19), (19,), (2, 7, 19), activation=ACTIVATIONS["elu"]),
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
    tensor = constant(packed)
    is_matrix = packed.dtype in KERNEL_FLOATS and packed.ndim == 2 and packed.size
    if is_matrix and _auto(Builder(), tensor, tensor).backends(False)[0] == "native":
        panels.panels_of(Builder(), tensor)
    return packed
