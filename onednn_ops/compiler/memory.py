"""Where each value lies as a graph is lowered, and so what may be overwritten."""

from collections import defaultdict
from collections.abc import Mapping

from onednn_ops.backends import native
from onednn_ops.base.sizes import hint, same
from onednn_ops.base.spec import Ints
from onednn_ops.compiler.graph import Value
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import ARENA, Buffer, Tensor


class Memory(dict[Value, Tensor]):
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._holders: dict[Buffer, list[Value]] = defaultdict(list)
        self.writable: set[Buffer] = set()  # among the call's arrays

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        super().__setitem__(value, tensor)
        self._holders[tensor.buffer].append(value)

    def _live(self, buffer: Buffer, last_read: Mapping[Value, int], place: int) -> list[Value]:
        """The values in a buffer that are read after this place."""
        live = self._holders[buffer]
        live[:] = [value for value in live if last_read.get(value, place) > place]
        return live

    def vacate(self, buffer: Buffer, last_read: Mapping[Value, int], place: int) -> None:
        """Move whatever is still needed out of a buffer that is about to be written to."""
        for value in self._live(buffer, last_read, place):
            self[value] = native.copy(self._b, self[value], self[value].order)
        self._holders[buffer].clear()
        buffer.overwritten = True

    def claim(
        self, x: Tensor, order: Ints | None, last_read: Mapping[Value, int], place: int
    ) -> Tensor:
        """x's values, in memory that may be overwritten: its own, unless a copy is cheaper.

        If x only repeats values, the copy has its axes in `order`.
        """
        buffer = x.buffer
        ours = buffer.slot == ARENA or buffer.made or buffer in self.writable
        axes = zip(x.shape, x.strides, strict=True)
        repeats = any(same(stride, 0) and not same(n, 1) for n, stride in axes)
        needed = sum(hint(self[value].size) for value in self._live(buffer, last_read, place))
        if not ours or repeats or needed >= hint(x.size):
            x = native.copy(self._b, x, order if repeats else x.order)
        self.vacate(x.buffer, last_read, place)
        return x
