"""What elementwise operators share: inference, the native lowering, and factories."""

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native import ufuncs
from onednn_ops.backends.native.formula import Formula, Term, within
from onednn_ops.base.dtypes import F32, Array, Number, floating
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, Undecided, at_most, varies
from onednn_ops.base.spec import Ints, Spec, broadcast_shapes
from onednn_ops.core import table
from onednn_ops.core.op import Attrs, Op, Sample
from onednn_ops.core.reference import in_chunks, result_dtype
from onednn_ops.core.routing import working_dtype
from onednn_ops.core.table import STREAMED
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

SHAPES = [(), (1,), (7,), (3, 1, 5), (33, 67), (2, 3, 50, 130)]
PAIRS: list[tuple[Ints, Ints | float]] = [
    ((), ()),
    ((5, 1, 9), ()),
    ((2, 1), (1, 3)),
    ((33, 67), (33, 67)),
    ((70, 300), (300,)),
    ((3,), (40, 200, 3)),
    ((4, 1, 1), (4, 5, 24)),
    ((9, 17), 2.5),
]


def elementwise(
    name: str,
    reference: Callable[..., object],
    formula: Callable[..., Term] | None = None,
    required: int | None = None,
    **rest: Any,
) -> Op:
    """An op whose operands broadcast. By default its formula is the opcode of its name.

    Operands after the first `required` may be None.
    """
    terms = formula or partial(Formula, name)

    def infer(*specs: Spec, **attrs: object) -> Spec:
        if None in specs[:required]:
            raise TypeError("expected an array, got None")
        shape = broadcast_shapes(*(spec.shape for spec in specs if spec))
        return Spec(shape, result_dtype(reference, *specs, **attrs))

    def lower(b: Builder, out: Spec, *tensors: Tensor, **attrs: object) -> Tensor:
        working = working_dtype(out, tensors)
        if any(t and t.weak and t.dtype != working for t in tensors):
            raise Refusal(f"a Python number is out of range for {working}, or has no kernel")
        term = within(working, terms(*tensors, **attrs), out.dtype)
        return native.evaluate(b, term, out.shape, out.dtype)

    rest = {"others_from": STREAMED, "auto": table.FORMULAS, **rest}
    return Op(name, infer, reference, native=lower, formula=terms, arithmetic=None, **rest)


def when_large(b: Builder, *tensors: Tensor, **attrs: object) -> table.Row:
    """For ops whose kernel gains on NumPy's loop only once it has been planned and has threads."""
    large = any(at_most(STREAMED, t.size) for t in tensors) and b.threads > 1
    return table.FORMULAS if large else table.NUMPY_FIRST


def is_plain(*tensors: Tensor, least: int = STREAMED) -> bool:
    """Whether oneDNN needs no copies, no casts and no new primitive for each size, and has work."""
    shape = tensors[0].shape
    plain = all(t.dtype == F32 and t.shape == shape and t.is_dense() for t in tensors)
    return plain and not varies(*shape) and tensors[0].size >= least


def when_plain(b: Builder, *tensors: Tensor, **attrs: object) -> table.Row:
    """For ops that oneDNN gets right, and is as fast at as we are."""
    return table.PLAIN_ARITHMETIC if is_plain(*tensors) else table.FORMULAS


def _spelled(op: Op, spelling: Callable[..., onednn.Spelling]) -> None:
    """Equal calls share a `Function`, which is probed once."""

    @lru_cache(maxsize=64)
    def function(**attrs: object) -> onednn.Function:
        assert op.formula and op.reference
        formula, exact = partial(op.formula, **attrs), partial(op.reference, **attrs)
        return onednn.Function(formula, spelling(**attrs), exact, op.tolerance, op.onednn_tolerance)

    op.spelled = function


def unary(
    name: str,
    reference: Callable[..., object],
    spelling: Callable[..., onednn.Spelling] | str | None = None,
    positive: bool = False,
    variants: tuple[Attrs, ...] = ({},),
    **rest: Any,
) -> Op:
    """`spelling` gives oneDNN's for some attributes, or is the name of its algorithm."""

    def lower(b: Builder, out: Spec, x: Tensor, **attrs: object) -> Tensor:
        assert op.spelled
        return onednn.eltwise(b, x, op.spelled(**attrs), out.dtype)

    samples = [Sample(shape, positive=positive, **v) for v in variants for shape in SHAPES]
    op = elementwise(name, reference, samples=samples, onednn=spelling and lower, **rest)
    if spelling:
        _spelled(op, (lambda: (spelling, 0.0, 0.0)) if isinstance(spelling, str) else spelling)
    return op


def binary(
    name: str, ufunc: np.ufunc, algorithm: str | None = None, drops_nan: bool = False, **rest: Any
) -> Op:
    def lower(b: Builder, out: Spec, x: Tensor, y: Tensor) -> Tensor:
        assert algorithm
        result = onednn.binary(b, x, y, algorithm, out.shape)[0]
        if drops_nan:
            native.guard(b, result, [x, y], native.NOT_NAN, lambda: Formula(name, x, y))
        return native.convert(b, result, out.shape, out.dtype)

    samples = [Sample(*pair) for pair in PAIRS]
    rest.setdefault("on_sizes", ufunc)
    op = elementwise(name, ufunc, onednn=algorithm and lower, samples=samples, tiny=8192, **rest)
    if algorithm and not drops_nan:
        _spelled(op, lambda: algorithm)
    return op


def in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make a formula a reference: worked in fp64, in silence, and typed as numpy.exp's result."""

    def reference(x: Array | Number, **attrs: object) -> Array:
        def piece(values: Array) -> Array:
            with np.errstate(all="ignore"):
                wide = values.astype(np.result_type(dtype, np.float64))
                return np.asarray(function(wide, **attrs), dtype)

        dtype = floating(np.asarray(x).dtype)
        return in_chunks(piece, np.asarray(x))

    return reference


def _truncated_remainder(a: Dim, b: Dim) -> Dim:
    return a % abs(b) if a >= 0 else -(-a % abs(b))


_ON_SIZES: dict[np.ufunc, Callable[..., object]] = {
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.fmod: _truncated_remainder,
    np.logical_and: lambda a, b: bool(a and b),
    np.logical_or: lambda a, b: bool(a or b),
    np.logical_not: operator.not_,
}


def _ufunc_on_sizes(*args: Array, ufunc: np.ufunc) -> object:
    if ufunc not in _ON_SIZES:
        raise Undecided
    return np.frompyfunc(_ON_SIZES[ufunc], len(args), 1)(*args)


def _ufunc_formula(*terms: Term, ufunc: np.ufunc) -> Term:
    if ufunc is np.bitwise_count:
        raise Refusal("bitwise_count cannot be computed in the dtype of its result")
    if ufunc.__name__.startswith("logical_"):
        if any(getattr(t, "weak", None) for t in terms):
            raise Refusal(f"{ufunc.__name__} does not cast a Python number to the array's dtype")
        terms = tuple(bool(t) if np.isscalar(t) else t for t in terms)
    return Formula(ufuncs.as_operation(ufunc), *terms)


# Any other of NumPy's ufuncs, so that a graph knows the shape of its result.
UFUNC = elementwise(
    "ufunc",
    lambda *args, ufunc: ufunc(*args),
    _ufunc_formula,
    auto=when_large,
    tiny=8192,
    on_sizes=_ufunc_on_sizes,
    samples=[
        Sample(*[shape] * ufunc.nin, ufunc=ufunc)
        for ufunc in (np.floor, np.ceil, np.rint, np.sign, np.isnan, np.logical_and, np.fmax)
        for shape in [(), (9, 67)]
    ],
)
