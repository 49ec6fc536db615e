"""A plan is a list of steps that one C call runs; a builder collects them and plans memory."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from time import perf_counter
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.backends import threads
from onednn_ops.backends.extension import ISA, ffi, lib
from onednn_ops.backends.packed import Packed, aligned_empty
from onednn_ops.backends.tensor import Buffer, Tensor
from onednn_ops.base.dtypes import F32, U8, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import dense_strides
from onednn_ops.base.spec import Shape

HOST = -1  # in place of a kernel: a step that Python runs


class Misaligned(Exception):
    """An array does not start on a multiple of its alignment. Nothing was run."""


class Step(NamedTuple):
    kernel: int
    name: str
    params: Any
    operands: Sequence[Tensor | None]
    tasks: int  # for a oneDNN primitive, its threads
    scratch: int
    owner: Any  # keeps alive what params points to


def is_regular(array: Array) -> bool:
    """Whether the strides are whole numbers of items."""
    return not any(stride % (array.itemsize or 1) for stride in array.strides)


def constant(value: Array | Packed) -> Tensor:
    """Values that the plan keeps."""
    if not (isinstance(value, Packed) or (value.flags.c_contiguous and value.flags.aligned)):
        value = np.require(value, requirements=["C", "A"])
    return Tensor(value.shape, value.dtype, dense_strides(value.shape), Buffer(-1, 0, value))


class Builder:
    def __init__(self) -> None:
        self.threads = threads.count
        self.steps: list[Step] = []
        self.alignments: list[int] = []

    def argument(self, value: Any) -> Any:
        """Declare the call's next argument. A Python number will arrive as a 0-d fp32 array."""
        slot = len(self.alignments) + 1
        if type(value) is np.ndarray:
            self.alignments.append(value.dtype.alignment)
            strides = tuple(stride // (value.itemsize or 1) for stride in value.strides)
            return Tensor(value.shape, value.dtype, strides, Buffer(slot))
        self.alignments.append(1)
        if value is None or isinstance(value, Packed):
            return value and constant(value)
        number = Tensor((), F32, (), Buffer(slot))
        number.weak = type(value)
        return number

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Tensor:
        """Arena space, dense with its axes in `order`."""
        tensor = Tensor(shape, dtype, dense_strides(shape, order), Buffer(0))
        tensor.buffer.nbytes = tensor.size * dtype.itemsize
        if tensor.buffer.nbytes >> 48:  # also keeps sums of sizes inside C's integers
            raise MemoryError(f"cannot allocate {tensor.buffer.nbytes} bytes for {tensor}")
        return tensor

    def emit(
        self,
        name: str,
        params: Any,
        operands: Sequence[Tensor | None],
        tasks: int,
        scratch: int = 0,
        owner: Any = None,
    ) -> None:
        """Add one of our kernels; `scratch` is bytes for each thread."""
        kernel = getattr(lib, f"K_{name.upper()}")
        self.steps.append(Step(kernel, f"{name}:{ISA}", params, operands, tasks, scratch, owner))

    def emit_host(self, function: Callable[..., None], operands: Sequence[Any]) -> None:
        """Add a Python function, to be called with each tensor among `operands` as an array."""
        tensors = [operand for operand in operands if type(operand) is Tensor]
        self.steps.append(Step(HOST, "reference", ffi.NULL, tensors, 1, 0, (function, operands)))

    def attempt(self, lower: Callable[..., Any], *args: Any, **attrs: Any) -> Any:
        """Run a lowering, and take its steps back if it refuses."""
        mark = len(self.steps)
        try:
            return lower(*args, **attrs)
        except Refusal:
            del self.steps[mark:]
            raise

    def kernel_name(self, since: int = 0) -> str:
        """oneDNN's names for the primitives among these steps, or else ours for the kernels."""
        steps = self.steps[since:]
        primitives = [step for step in steps if step.kernel == lib.K_ONEDNN]
        return "+".join(dict.fromkeys(step.name for step in primitives or steps))

    def owns(self, tensor: Tensor) -> bool:
        """Whether the tensor fills an arena buffer, which can then become an output array."""
        nbytes = tensor.size * tensor.dtype.itemsize
        whole = tensor.buffer.slot == 0 and tensor.buffer.nbytes == nbytes and not tensor.offset
        return whole and tensor.is_dense(tensor.order)


def _round_up(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


def _place(steps: list[Step], reuse: bool) -> int:
    """Give each arena buffer the lowest offset that is free while it lives. Returns the total."""
    used = [[t.buffer for t in step.operands if t and t.buffer.slot == 0] for step in steps]
    last = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    sizes: dict[Buffer, int] = {}  # of those that are live
    gaps = [(0, 1 << 62)]  # free ranges, in order; the last has no end to speak of
    total = 0
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in sizes:
                size = sizes[buffer] = _round_up(buffer.nbytes)
                i = next(i for i, (start, end) in enumerate(gaps) if end - start >= size)
                buffer.offset, end = gaps[i]
                start = buffer.offset + size
                gaps[i : i + 1] = [(start, end)] if start < end else []
                total = max(total, start)
        for buffer in buffers:
            if reuse and last[buffer] == index and (size := sizes.pop(buffer, 0)):
                _release(gaps, buffer.offset, buffer.offset + size)
    return total


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    i = bisect(gaps, (start, end))
    if gaps[i][0] == end:
        end = gaps.pop(i)[1]
    if i and gaps[i - 1][1] == start:
        start = gaps.pop(i := i - 1)[0]
    gaps.insert(i, (start, end))


def _as_array(tensor: Tensor, address: int) -> Array:
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    reaches = [stride * (n - 1) for stride, n in zip(strides, tensor.shape, strict=True) if n]
    below = sum(reach for reach in reaches if reach < 0)
    span = sum(map(abs, reaches)) + tensor.dtype.itemsize
    memory = ffi.buffer(ffi.cast("char *", address + below), span)
    return np.ndarray(tensor.shape, tensor.dtype, memory, -below, strides)


class Plan:
    """Runs on arrays with the shapes, strides and dtypes that the builder was told of."""

    def __init__(self, builder: Builder, outputs: Sequence[Tensor], reuse: bool = True) -> None:
        """`outputs` are distinct buffers that the builder owns; they follow the arguments."""
        steps = builder.steps
        masks = [alignment - 1 for alignment in builder.alignments]
        self.outputs: list[tuple[Any, ...]] = []  # the arguments of numpy.ndarray for each
        for tensor in outputs:
            masks.append(tensor.dtype.alignment - 1)
            tensor.buffer.slot = len(masks)
            layout: tuple[Any, ...] = ()
            if not tensor.is_dense():
                strides = dense_strides(tensor.shape, tensor.order)
                layout = None, 0, tuple(stride * tensor.dtype.itemsize for stride in strides)
            self.outputs.append((tensor.shape, tensor.dtype, *layout))
        self.has_primitives = any(step.kernel == lib.K_ONEDNN for step in steps)
        # One map reads each block before it writes it, so its output may be one of its inputs.
        self.in_place = [step.kernel for step in steps] == [lib.K_MAP]

        temporaries = _place(steps, reuse)
        scratch = _round_up(max((step.scratch for step in steps), default=0))
        team = builder.threads if any(step.tasks > 1 for step in steps) else 1
        needed = temporaries + scratch * team
        self.arena_bytes = needed and needed + 64
        self._kept: list[Any] = [(step.params, step.owner) for step in steps]
        table = ffi.new(
            "step[]",
            [
                (s.kernel, len(s.operands), s.tasks, s.params, [*map(self._locate, s.operands)])
                if s.kernel != HOST
                else ()
                for s in steps
            ],
        )
        mask_table = ffi.new("uint8_t[]", masks)
        self._kept += table, mask_table
        sizes = len(masks), self.arena_bytes, temporaries, scratch, team
        self.length = len(steps)

        # Runs of steps for C, each with its first index, between the steps for Python.
        self._segments: list[tuple[int, Any]] = []
        for on_host, group in groupby(range(len(steps)), lambda i: steps[i].kernel == HOST):
            first, *rest = group
            if on_host:
                self._segments += ((i, self._bind(*steps[i].owner)) for i in (first, *rest))
            else:
                self.handle = ffi.new("plan *", (1 + len(rest), *sizes, table + first, mask_table))
                self._segments.append((first, self.handle))

    def _bind(self, function: Callable[..., None], operands: Sequence[Any]) -> Callable[..., None]:
        places = [type(t) is Tensor and self._locate(t) for t in operands]

        def call(arrays: Sequence[Any], arena: int) -> None:
            values = list(operands)
            for i, place in enumerate(places):
                if place:
                    slot, offset = place
                    base = (
                        lib.ops_array_data(id(arrays[slot - 1])) if slot > 0 else _round_up(arena)
                    )
                    values[i] = _as_array(operands[i], offset + (0 if slot < 0 else base))
            function(*values)

        return call

    def _locate(self, tensor: Tensor | None) -> tuple[int, int]:
        if tensor is None:
            return -1, 0
        buffer = tensor.buffer
        if buffer.constant is None:
            return buffer.slot, buffer.offset + tensor.offset
        array = buffer.constant.array() if isinstance(buffer.constant, Packed) else buffer.constant
        self._kept.append(array)
        return -1, lib.ops_array_data(id(array)) + tensor.offset

    def run(self, arrays: Sequence[Any]) -> None:
        """Run steps that are all C's. `arrays` are the arguments and then the outputs."""
        if status := lib.ops_run(self.handle, [*map(id, arrays)], 0, ffi.NULL):
            raise self._failure(status)

    def run_with(self, arrays: Sequence[Any], arenas: list[Array], timed: bool) -> Any:
        """Run any steps, borrowing an arena from a pool. If `timed`, returns each one's seconds."""
        arena, address = None, 0
        if self.arena_bytes:
            with suppress(IndexError):
                arena = arenas.pop()
            if arena is None or arena.size < self.arena_bytes:
                arena = None  # free it first
                arena = np.empty(self.arena_bytes, U8)
            address = lib.ops_array_data(id(arena))
        seconds = ffi.new("double[]", self.length) if timed else None
        addresses = [*map(id, arrays)]
        for first, segment in self._segments:
            if type(segment) is FunctionType:
                start = perf_counter()
                segment(arrays, address)
                if seconds:
                    seconds[first] = perf_counter() - start
            elif status := lib.ops_run(
                segment, addresses, address, seconds + first if seconds else ffi.NULL
            ):
                raise self._failure(status)
        if arena is not None:
            arenas.append(arena)
        return seconds

    def _failure(self, status: int) -> Exception:
        if status == lib.OUT_OF_MEMORY:
            return MemoryError(f"cannot allocate {self.arena_bytes} bytes of working memory")
        if status == lib.MISALIGNED:
            return Misaligned()
        return RuntimeError("oneDNN failed to run a primitive that it had accepted")


def compute(lower: Callable[..., Tensor], *arrays: Array) -> Array:
    """Run a lowering once, now. Its result must be a buffer that the builder owns."""
    builder = Builder()
    arrays = tuple(a if a.flags.aligned and is_regular(a) else a.copy() for a in arrays)
    result = lower(builder, *map(builder.argument, arrays))
    plan = Plan(builder, [result])
    output = aligned_empty(result.shape, result.dtype)
    plan.run([*arrays, output])
    return output
