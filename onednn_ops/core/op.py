"""The one block that defines an operator."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, TypeVar

from onednn_ops.backends.native.formula import Term
from onednn_ops.backends.onednn import Function
from onednn_ops.base.dtypes import F32, Array, DType, Number
from onednn_ops.base.errors import named
from onednn_ops.base.spec import Ints, Spec
from onednn_ops.base.tolerance import Tolerance as Tolerance
from onednn_ops.core.table import UNMEASURED, Row
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

Given = TypeVar("Given")
Attrs = Mapping[str, Hashable]
# (cotangent, result, *operands, **attrs) -> an operand's cotangent, before broadcasting is undone.
Pullback = Callable[..., Array]

OPERATORS: dict[str, Op] = {}


class Lowering(Protocol):
    """(builder, result, *tensors, **attrs) -> the result, unless it raises Refusal.

    For an op with several results, the specs that it takes and the tensors it gives are tuples.
    """

    def __call__(self, b: Builder, /, *args: Any, **attrs: Any) -> Tensor | tuple[Tensor, ...]: ...


class Sample:
    """A call to check: a shape, an array, a number or None for each operand, and the attributes."""

    centre, spread = 0.0, 2.0  # of the values that are drawn for a shape

    def __init__(
        self, *operands: Ints | Array | Number | None, positive: bool = False, **attrs: Hashable
    ) -> None:
        self.operands, self.positive, self.attrs = operands, positive, attrs


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """Operands are positional and may be None; attributes are hashable keywords.

    Sizes, in shapes and among the attributes, may be symbolic: see base/sizes.py. A front end's
    own functions are ops too, with no `infer`. A graph replaces such a one with what it `expand`s
    to once shapes are known; failing that, it ends a stage and is called on arrays.
    """

    name: str
    # (*specs, **attrs) -> Spec, or a tuple of them. Validates, raising what NumPy would.
    infer: Callable[..., Spec | tuple[Spec, ...]] | None = None
    # (*arrays, **attrs) -> array, or a tuple. bf16 arrives widened, unless the op `moves` data.
    reference: Callable[..., object] | None = None
    # The same function written in other ops. It is the reference if there is none.
    expand: Callable[..., object] | None = None
    results: int = 1
    # Whether it is among OPERATORS. One that a front end makes for a function is not.
    listed: bool = True

    native: Lowering | None = None
    onednn: Lowering | None = None
    # Its row of the routing table, or a function of (builder, *tensors, **attrs) that gives one.
    auto: Row | Callable[..., Row] = UNMEASURED
    # On `auto`, NumPy is faster while no operand has more items than this.
    tiny: int = -1
    # What to report when the reference runs.
    fallback: str = "numpy"
    # On `auto`, other dtypes than fp32 and bf16 leave NumPy from this many items.
    others_from: int | None = None

    # Elementwise ops only: (*terms, **attrs) -> the same function for the register machine, or a
    # Refusal. It is computed in the `working_dtype`.
    formula: Callable[..., Term] | None = None
    # (*specs, **attrs) -> the operand that the native lowering can take `Fused`, or None.
    fuses: Callable[..., int | None] | None = None
    # For an op that gives a changed copy of its first operand: (builder, *tensors, **attrs) makes
    # the change in that operand itself, once a program has seen to it that nothing else minds.
    in_place: Callable[..., None] | None = None
    # (builder, result, *tensors, **attrs) calls NumPy inside a program, sooner than `reference`.
    host: Lowering | None = None
    # It raises an error on some values.
    fails: bool = False
    # What explain() says of it.
    remark: str = ""
    # (**attrs) -> the same function as oneDNN spells it, alone or at the end of a primitive.
    spelled: Callable[..., Function] | None = None
    # Values are moved or cast as they are, in any dtype, with no rounding of bf16.
    moves: bool = False
    # The lowering of an op that only changes shape and strides; it belongs to no device.
    view: Callable[..., Tensor] | None = None
    # The same function on arrays of objects that are integers or symbolic sizes. With it, a graph
    # does arithmetic on shapes as it is planned.
    on_sizes: Callable[..., object] | None = None
    # The operands that are packed, and rounded in bf16 modes, where a graph has them as constants.
    weights: Sequence[int] = ()
    # The operands that give sizes or indices though they may be floats, and those that are angles.
    # Rounding what they are computed from would do harm out of all proportion.
    addresses: Sequence[int] = ()
    angles: Sequence[int] = ()
    # Each call gives other results, so none is folded or merged with another.
    varies: bool = False
    # It makes weights wider, so a call on a constant matrix is left for the passes to fuse or fold.
    widens: bool = False
    # A precision adds it to a program, on fp32 values alone. There no device is held to it.
    rounds: bool = False
    # It is one of those in compiler/control.py, which C runs.
    flow: Literal["branch", "loop"] | None = None
    # The dtypes that the native lowering computes in; None if it refuses for itself.
    arithmetic: Sequence[DType] | None = (F32,)
    onednn_arithmetic: Sequence[DType] | None = (F32,)

    # For each operand its pullback, or None; or one function with the operand's index first.
    # Without it, an op is differentiated through `expand`.
    grad: Sequence[Pullback | None] | Pullback | None = None

    samples: Sequence[Sample] = ()
    # The same function, written apart from the reference and however slowly. The device checks
    # expect its answer, so that an op with no kernel has something to disagree with.
    restated: Callable[..., object] | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
    onednn_tolerance: Tolerance | None = None

    # The dispatcher makes these two its own `call`. Public functions use this name for it, which
    # Python enters 0.3 us sooner than `__call__`. Tracers come out where they go in.
    call: ClassVar[Callable[..., Array]]
    __call__: ClassVar[Callable[..., Array]]

    def __post_init__(self) -> None:
        if self.infer and self.listed:
            OPERATORS[self.name] = self

    def numbers(self, operands: Sequence[Given]) -> Sequence[Given]:
        """The operands that take part in its arithmetic, and so decide the dtype of that."""
        if not self.addresses:
            return operands
        return [x for i, x in enumerate(operands) if i not in self.addresses]

    def result_specs(self, specs: Sequence[Spec | None], attrs: Attrs) -> tuple[Spec, ...]:
        assert self.infer
        try:
            inferred = self.infer(*specs, **attrs)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise named(self.name, error) from None
        return inferred if isinstance(inferred, tuple) else (inferred,)

    def spec(self, *specs: Spec | None, **attrs: Hashable) -> Spec:
        """That of the only result, for an op whose own `infer` builds on this one."""
        inferred = self.infer and self.infer(*specs, **attrs)
        assert isinstance(inferred, Spec)
        return inferred

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.name,)


def _find(name: str) -> Op:
    return OPERATORS[name]
