"""Collects the steps of a plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from onednn_ops.base.dtypes import F32, Array, DType, Number
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import dense_strides
from onednn_ops.base.sizes import Dim, hint
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime import threads
from onednn_ops.runtime.extension import ISA, ffi, lib
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.tensor import ARENA, MADE, Buffer, Tensor, constant

Result = TypeVar("Result")
# What else the same weights may meet: other single calls, other calls of a traced function,
# nothing in a model of one size, or any size in a model that leaves some open.
Sizes = Literal["call", "traced", "one", "open"]


@cache
def _kernel(name: str) -> tuple[int, str]:
    """Its number, and what explain() calls it."""
    code = getattr(lib, f"K_{name.upper()}")
    return code, f"{name}:{'avx512' if lib.ops_is_wide(code) else ISA}"


class Step(NamedTuple):
    kernel: int
    name: str
    operands: list[Tensor | None]
    options: object  # a C struct; or for Python and oneDNN a function, as csrc/runtime/api.h says
    sizes: Sequence[Dim]
    # Whether its operands' rows may lie any distance apart.
    pitched: bool = False
    # A copy that is the only write to its destination, so that its source could be made there.
    avoidable: bool = False
    # The place of an operand that the result may be written over, if any.
    over: int = 0
    # How many of its operands a Python function returns.
    results: int = 0
    guarded: bool = False
    batched: int = 0


class Builder:
    def __init__(self, sizes: Sizes = "call", team: int | None = None) -> None:
        self.threads, self.sizes = team or threads.team(), sizes
        self.steps: list[Step] = []
        self.inputs: list[Tensor | None] = []
        self.only_fast = False  # whether oneDNN's reference implementations are refused
        self.guarding = False
        self.remarks: list[str] = []  # what lowerings want explain() to say

    def input(self, shape: Shape, dtype: DType, strides: Shape) -> Tensor:
        """Declare that the call's next argument is such an array."""
        self.inputs.append(tensor := Tensor(shape, dtype, strides, Buffer(len(self.inputs) + 1)))
        return tensor

    def array(self, like: Array) -> Tensor:
        strides = tuple(stride // (like.itemsize or 1) for stride in like.strides)
        return self.input(like.shape, like.dtype, strides)

    def argument(self, like: Array | Packed | Number | None, numbers: DType = F32) -> Tensor | None:
        """Declare any argument. A Python number will arrive as a 0-d array of dtype `numbers`."""
        if isinstance(like, np.ndarray):
            return self.array(like)
        if like is None or isinstance(like, Packed):
            self.inputs.append(None)
            return None if like is None else constant(like)
        number = self.input((), numbers, ())
        number.weak = type(like)
        return number

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Tensor:
        """Arena space, dense with its axes in `order`."""
        tensor = Tensor(shape, dtype, dense_strides(shape, order), Buffer(ARENA))
        tensor.buffer.nbytes = tensor.size * dtype.itemsize
        if hint(tensor.buffer.nbytes) >> 48:  # the executor has the same limit, for later sizes
            raise MemoryError(f"cannot allocate {tensor.buffer.nbytes} bytes for {tensor}")
        return tensor

    def emit(
        self,
        kernel: str,
        operands: Mapping[str, Tensor | list[Tensor] | None],
        options: Mapping[str, object] | None = None,
        sizes: Sequence[Dim] = (),
        pitched: bool = False,
        avoidable: bool = False,
        over: str = "out",
    ) -> None:
        """Add one of our kernels, with its operands and options by their names in api.h."""
        prefix = kernel.upper()
        tensors: list[Tensor | None] = []
        for name in sorted(operands, key=lambda name: getattr(lib, f"{prefix}_{name.upper()}")):
            assert getattr(lib, f"{prefix}_{name.upper()}") == len(tensors), "one is left out"
            given = operands[name]
            tensors += given if isinstance(given, list) else [given]
        if any(tensor and tensor.ndim > lib.MAX_DIMS for tensor in tensors):
            raise Refusal(f"more than {lib.MAX_DIMS} axes that cannot be merged")
        if len(tensors) > lib.MAX_OPERANDS:
            raise Refusal(f"more than {lib.MAX_OPERANDS} operands")
        struct = None if options is None else ffi.new(f"{kernel}_options *", options)
        place = getattr(lib, f"{prefix}_{over.upper()}", 0)
        self.steps.append(Step(*_kernel(kernel), tensors, struct, sizes, pitched, avoidable, place))

    def emit_map(self, tensors: list[Tensor], options: object, parts: Sequence[Dim] = ()) -> None:
        """Add a program of the register machine. Only a reduction has `parts`."""
        if tensors[0].ndim > lib.MAX_DIMS:
            raise Refusal(f"more than {lib.MAX_DIMS} axes that cannot be merged")
        self.steps.append(Step(*_kernel("map"), [*tensors], options, parts, not parts))

    def emit_host(
        self,
        function: Callable[..., object],
        tensors: Sequence[Tensor],
        sizes: Sequence[Dim] = (),
        results: Sequence[tuple[Shape, DType, Ints | None]] = (),
    ) -> list[Tensor]:
        """Add a Python function, as `step` in csrc/runtime/api.h describes it.

        Each of its results has a shape, a dtype and the likely order of its axes in memory.
        """
        made = []
        for shape, dtype, order in results:
            strides = dense_strides(shape, order)
            made.append(Tensor(shape, dtype, strides, Buffer(MADE, made=(shape, strides))))
        operands: list[Tensor | None] = [*made, *tensors]
        self.steps.append(
            Step(lib.K_HOST, "reference", operands, function, sizes, results=len(made))
        )
        return made

    @contextmanager
    def if_alarmed(self) -> Iterator[None]:
        """The steps added meanwhile are `guarded`, as `step` in csrc/runtime/api.h describes."""
        first, self.guarding = len(self.steps), True
        try:
            yield
        finally:
            self.guarding = False
        self.steps[first:] = [step._replace(guarded=True) for step in self.steps[first:]]

    def attempt(self, lower: Callable[..., Result], *args: object, **attrs: object) -> Result:
        """Run a lowering, and take its steps back if it refuses."""
        steps, remarks = len(self.steps), len(self.remarks)
        try:
            return lower(*args, **attrs)
        except Refusal:
            del self.steps[steps:], self.remarks[remarks:]
            raise

    def kernel_name(self, since: int = 0) -> str:
        """oneDNN's names for the primitives among these steps, or else ours for the kernels."""
        steps = [step for step in self.steps[since:] if not step.guarded]
        if len(steps) == 1:
            return steps[0].name
        primitives = [step for step in steps if step.kernel == lib.K_ONEDNN]
        return "+".join(dict.fromkeys(step.name for step in primitives or steps))
