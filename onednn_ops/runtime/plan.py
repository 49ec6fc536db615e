"""A builder's steps as the tables of csrc/runtime/api.h, which one C call runs."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import Array
from onednn_ops.base.layouts import dense_strides
from onednn_ops.base.sizes import Dim, hint
from onednn_ops.base.spec import Shape
from onednn_ops.runtime import extension, threads
from onednn_ops.runtime.builder import Builder, Step
from onednn_ops.runtime.elision import avoid_copies, overlays
from onednn_ops.runtime.extension import address_of, ffi, lib
from onednn_ops.runtime.numbers import Numbers, Reader
from onednn_ops.runtime.packed import Packed, aligned_empty
from onednn_ops.runtime.tensor import MADE, TYPES, Buffer, Tensor

_ABSENT = (0,) * 7
_by_purpose = Cache(64)


class Misaligned(Exception):
    """An array does not start on a multiple of its alignment. Nothing was run."""


def is_regular(array: Array) -> bool:
    """Whether the strides are whole numbers of items."""
    return not any(stride % (array.itemsize or 1) for stride in array.strides)


class _Tables:
    def __init__(self, reader: Reader | None, overlaid: Mapping[Buffer, Buffer]) -> None:
        self.numbers, self._overlaid = Numbers(), overlaid
        if reader:
            self.numbers.read(reader)
        self.lists: list[int] = []
        self.operands: list[tuple[int, ...]] = []
        self.buffers: dict[Buffer, list[int]] = {}  # each one's index, first step and last
        self.kept: list[object] = []  # whatever the tables point to
        self._listed: dict[Shape, int] = {}
        self._forms: dict[tuple[int, Shape, Shape], tuple[int, ...]] = {}

    def listed(self, sizes: Shape) -> int:
        start = self._listed.get(sizes)
        if start is None:
            start = self._listed[sizes] = len(self.lists)
            self.lists += map(self.numbers.__getitem__, sizes)
        return start

    def add_operand(self, t: Tensor | None, step: int) -> None:
        if t is None:
            self.operands.append(_ABSENT)
            return
        span = self.buffers.get(buffer := self._overlaid.get(t.buffer, t.buffer))
        if span is None:
            span = self.buffers[buffer] = [len(self.buffers), step, step]
        span[2] = step
        form = self._forms.get(key := (id(t.dtype), t.shape, t.strides))
        if form is None:
            self.kept.append(dtype := t.dtype)
            kind, axes = TYPES.get(dtype, lib.T_OTHER), self.listed(t.shape + t.strides)
            form = self._forms[key] = id(dtype), kind, dtype.itemsize, t.ndim, axes
        self.operands.append((*form, span[0], self.numbers[t.offset]))

    def add_step(self, step: Step, index: int) -> tuple[int, ...]:
        operands = len(step.operands), len(self.operands)
        for tensor in step.operands:
            self.add_operand(tensor, index)
        self.kept.append(options := step.options)
        is_function = step.kernel in (lib.K_HOST, lib.K_ONEDNN)
        address = id(options) if is_function else address_of(options or ffi.NULL)
        sizes = len(step.sizes), self.listed((*step.sizes,))
        return step.kernel, *operands, *sizes, step.results, step.guarded, step.batched, address

    def buffer_row(self, buffer: Buffer, end: int) -> tuple[int, ...]:
        """No buffer's space is used again before step `end`."""
        (_, first, last), source, address = self.buffers[buffer], buffer.constant, 0
        if source is not None:
            self.kept.append(array := source.array() if isinstance(source, Packed) else source)
            address = array.__array_interface__["data"][0]
        made = buffer.made is not None
        return buffer.slot, self.numbers[buffer.nbytes], first, max(last, end), made, address


class Plan:
    """Runs on any arrays that pass the reader's guards; or with no reader, on arrays with the
    shapes, strides and dtypes that the builder was told of."""

    def __init__(
        self,
        builder: Builder,
        outputs: Sequence[Tensor],
        reader: Reader | None = None,
        reuse: bool = True,
        reported: Sequence[Dim] = (),
    ) -> None:
        """Each of `outputs` fills a buffer of its own, which becomes an array of the call.

        `reported` are the sizes that `latest` will be asked about.
        """
        self.outputs = [*map(_as_output, outputs)]
        for slot, tensor in enumerate(outputs, len(builder.inputs) + 1):
            tensor.buffer.slot = slot
        idle = avoid_copies(builder.steps)
        # For each of its steps, that step's place among the builder's.
        self.origins = [i for i in range(len(builder.steps)) if i not in idle]
        steps = [builder.steps[i] for i in self.origins]
        self.kernels = [step.kernel for step in steps]

        tables = _Tables(reader, overlays(steps) if reuse else {})
        for array in (*builder.inputs, *self.outputs):
            tables.add_operand(array, 0)
        step_rows = [tables.add_step(step, index) for index, step in enumerate(steps)]
        slots = len(builder.inputs) + len(outputs)
        for buffer in tables.buffers:
            if buffer.slot == MADE:
                buffer.slot = slots = slots + 1
        buffer_rows = [tables.buffer_row(b, 0 if reuse else len(steps)) for b in tables.buffers]
        numbers = tables.numbers
        self._reported = {size: numbers[size] for size in reported}
        arrays = {
            "numbers": ffi.new("int64_t[]", numbers.values),
            "lists": ffi.new("int[]", tables.lists),
            "readings": ffi.new("reading[]", numbers.readings),
            "lines": ffi.new("size_line[]", numbers.lines),
            "buffers": ffi.new("buffer[]", buffer_rows or 1),
            "operands": ffi.new("operand[]", tables.operands),
            "steps": ffi.new("step[]", step_rows),
        }
        counts = {
            "number_count": len(numbers.values),
            "reading_count": len(numbers.readings),
            "line_count": len(numbers.lines),
            "buffer_count": len(buffer_rows),
            "step_count": len(steps),
            "inputs": len(builder.inputs),
            "outputs": len(outputs),
            "slots": slots,
            "threads": builder.threads,
        }
        self.handle = ffi.gc(ffi.new("plan *", arrays | counts), lib.ops_release_plan)
        self.address = address_of(self.handle)
        self._kept = arrays, tables.kept
        self.constants = [item for item in tables.kept if isinstance(item, np.ndarray)]

    def run(self, *arrays: object) -> None:
        """Run a plan that has no reader, on its arguments and then its outputs."""
        if not extension.run(self.address, *arrays):
            raise Misaligned

    def latest(self) -> Callable[[Dim], int]:
        """Gives the values that sizes had in the latest call."""
        numbers = ffi.new("int64_t[]", self.handle.number_count)
        if not lib.ops_latest_numbers(self.handle, numbers):
            return hint
        return lambda size: numbers[self._reported[size]]


def _as_output(tensor: Tensor) -> Tensor:
    """With the strides that NumPy would give its unit axes."""
    order = None if tensor.is_dense() else tensor.order
    return tensor.view(tensor.shape, dense_strides(tensor.shape, order))


def compute(lower: Callable[..., Tensor], *arrays: Array, purpose: Hashable = None) -> Array:
    """Run a lowering now. Its result must fill an arena buffer, in C order.

    Calls with one `purpose` lower alike, so on arrays that are alike they share a plan.
    """
    arrays = tuple(a if a.flags.aligned and is_regular(a) else a.copy() for a in arrays)
    key = purpose, threads.team(), *((a.shape, a.strides, a.dtype) for a in arrays)
    if not (plan := _by_purpose.get(key)):
        builder = Builder()
        plan = Plan(builder, [lower(builder, *map(builder.array, arrays))])
        if purpose:
            _by_purpose.put(key, plan)
    plan.run(*arrays, output := aligned_empty(plan.outputs[0].shape, plan.outputs[0].dtype))
    return output
