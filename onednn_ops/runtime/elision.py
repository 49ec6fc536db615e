"""Has steps write where that saves work: into a concatenation, or over an operand."""

from collections import defaultdict
from collections.abc import Sequence

from onednn_ops.base.layouts import collapse
from onednn_ops.base.sizes import Dim, all_same, at_most, exact_quotient, same
from onednn_ops.runtime.builder import Step
from onednn_ops.runtime.tensor import ARENA, Buffer, Tensor


def avoid_copies(steps: Sequence[Step]) -> set[int]:
    """Moves buffers, by changing the steps' operands. Returns the copies that are now idle."""
    if not any(step.avoidable for step in steps):
        return set()
    uses: dict[Buffer, list[tuple[int, int, Tensor]]] = defaultdict(list)
    for index, step in enumerate(steps):
        for place, tensor in enumerate(step.operands):
            if tensor and tensor.buffer.slot == ARENA:
                uses[tensor.buffer].append((index, place, tensor))
    idle = set()
    # Last first, so that the parts of a concatenation follow it into a larger one.
    for index in reversed([i for i, step in enumerate(steps) if step.avoidable]):
        window, source = steps[index].operands
        assert window and source
        if source.buffer not in uses or not source.fills_arena_buffer or not source.is_dense():
            continue
        if source.buffer.overwritten or window.buffer.overwritten:
            continue
        others = [use for use in uses[source.buffer] if use[0] != index]
        moved = [_moved(tensor, window, steps[i].pitched) for i, _, tensor in others]
        if all(moved):
            for (i, place, _), tensor in zip(others, moved, strict=True):
                steps[i].operands[place] = tensor
            del uses[source.buffer]
            idle.add(index)
    return idle


def overlays(steps: Sequence[Step]) -> dict[Buffer, Buffer]:
    """For each result that can take the place of an operand which is not read again, that place."""
    if not any(step.over for step in steps):
        return {}
    last = {t.buffer: i for i, step in enumerate(steps) for t in step.operands if t}
    places: dict[Buffer, Buffer] = {}
    for index, step in enumerate(steps):
        if not (step.over and (old := step.operands[step.over]) and last[old.buffer] == index):
            continue
        new, readers = step.operands[0], sum(t.buffer is old.buffer for t in step.operands if t)
        assert new
        alike = new.dtype == old.dtype and all_same(new.strides, old.strides)
        if readers == 1 and alike and new.fills_arena_buffer and old.fills_arena_buffer:
            places[new.buffer] = places.get(old.buffer, old.buffer)
    return places


def _moved(tensor: Tensor, window: Tensor, pitched: bool) -> Tensor | None:
    """A view of a dense buffer, as it would be if the buffer's items lay in `window`."""
    (*rows, run), (*pitch, step) = collapse(window.shape, window.strides)
    if len(rows) > 1 or not same(step, 1):
        return None
    if not rows:
        offset = window.offset + tensor.offset
        return Tensor(tensor.shape, tensor.dtype, tensor.strides, window.buffer, offset)
    if not pitched or tensor.dtype != window.dtype:
        return None
    strides: list[Dim] = []
    low = high = tensor.offset // tensor.dtype.itemsize
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        whole_rows = exact_quotient(stride, run)
        strides.append(stride if whole_rows is None else whole_rows * pitch[0])
        if whole_rows is None and at_most(0, stride):
            high += (size - 1) * stride
        elif whole_rows is None:
            low += (size - 1) * stride
    # In rows of one item, an axis that kernels take to be dense would not be.
    if same(run, 1) or not (at_most(0, low) and at_most(low, high) and at_most(high + 1, run)):
        return None
    offset = window.offset + tensor.offset
    return Tensor(tensor.shape, tensor.dtype, tuple(strides), window.buffer, offset)
