"""The one block that defines an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onednn_ops.base.dtypes import F32, DType
from onednn_ops.base.errors import named
from onednn_ops.base.spec import Spec
from onednn_ops.core import dispatch

OPERATORS: dict[str, Op] = {}


class Sample:
    """A call to check: a shape, a Python number or None for each operand, and the attributes."""

    def __init__(self, *operands: Any, positive: bool = False, **attrs: Any) -> None:
        self.operands, self.positive, self.attrs = operands, positive, attrs


class Tolerance(NamedTuple):
    """The error allowed in fp32. `scaled` counts ULPs of the largest result, as sums need."""

    ulps: float = 0
    absolute: float = 0
    scaled: bool = False


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """Operands are positional and may be None; attributes are hashable keywords."""

    name: str
    # (*specs, **attrs) -> Spec. Validates, raising what NumPy would.
    infer: Callable[..., Spec]
    # (*arrays, **attrs) -> array. bf16 arrives widened, unless the op `moves` data.
    reference: Callable[..., Any] | None = None
    # The same function written in other ops. It is the reference if there is none.
    expand: Callable[..., Any] | None = None

    # Lowerings: (builder, result spec, *tensors, **attrs) -> Tensor, or raise Refusal.
    native: Callable[..., Any] | None = None
    onednn: Callable[..., Any] | None = None
    # The backends that `auto` tries in turn, or a function of (*tensors, **attrs) that gives them.
    auto: Sequence[str] | Callable[..., Sequence[str]] = ("native", "onednn")
    # On `auto`, NumPy is faster while no operand has more items than this.
    tiny: int = -1

    # Elementwise ops only: (*terms, **attrs) -> the same function for the register machine.
    formula: Callable[..., Any] | None = None
    # (**attrs) -> the oneDNN post-op that computes it, if that keeps NaN and accuracy.
    post_op: Callable[..., Any] | None = None
    # Values are moved or cast as they are, in any dtype, with no rounding of bf16.
    moves: bool = False
    # The lowering of an op that only changes shape and strides; it belongs to no device.
    view: Callable[..., Any] | None = None
    # The operands that are packed, and rounded in bf16 modes, where a graph has them as constants.
    weights: Sequence[int] = ()
    # The dtypes that the lowerings compute in.
    arithmetic: Sequence[DType] = (F32,)

    # For each operand, (cotangent, result, *operands, **attrs) -> its cotangent before broadcasting
    # is undone, or None; or one such function with the operand's index first. Without it, an op
    # is differentiated through `expand`.
    grad: Any = None

    samples: Sequence[Sample] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    onednn_tolerance: Tolerance | None = None

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    # Public functions use `call`, which Python enters 0.3 us sooner than `__call__`.
    call = __call__ = dispatch.call

    def result_spec(self, specs: Sequence[Spec | None], attrs: dict[str, Any]) -> Spec:
        try:
            return self.infer(*specs, **attrs)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise named(self.name, error) from None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.name,)


def _find(name: str) -> Op:
    return OPERATORS[name]
