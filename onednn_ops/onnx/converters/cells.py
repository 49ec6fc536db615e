"""One step of an RNN, a GRU or an LSTM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters.elementwise import ACTIVATIONS
from onednn_ops.ops.arithmetic import CLIP
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.views import PERMUTE, cut

Activation = Callable[[Array], Array]
# A recurrent layer has only alphas and betas to give, and may spell a name in any case.
BY_NAME = {
    name.lower(): (function, keys)
    for name, (function, keys) in ACTIVATIONS.items()
    if name and {*keys} <= {"alpha", "beta"}
}


def activations_named(names: Sequence[str], **given: Sequence[float]) -> list[Activation]:
    left, functions = {key: list(values) for key, values in given.items()}, list[Activation]()
    for name in names:
        if name.lower() not in BY_NAME:
            raise ValueError(f"unknown activation {name!r}")
        function, keys = BY_NAME[name.lower()]
        functions.append(partial(function, **{key: left[key].pop(0) for key in keys if left[key]}))
    return functions


def projected(x: Array, w: Array, bias: Array | None) -> Array:
    y = MATMUL(x, PERMUTE(w, axes=(1, 0)))
    return y if bias is None else y + bias


class Cell(NamedTuple):
    """One direction's settings. Its steps take the input's share of the gates, and the state."""

    size: int
    functions: Sequence[Activation]
    clip: float | None
    resets_last: bool
    coupled: bool
    r: Array
    bias: Array | None
    peepholes: Array | None

    def activate(self, function: int, z: Array) -> Array:
        return self.functions[function](z if self.clip is None else CLIP(z, -self.clip, self.clip))

    def gate(self, z: Array, index: int) -> Array:
        return cut(z, -1, index * self.size, (index + 1) * self.size)

    def recurred(self, h: Array, first: int, stop: int) -> Array:
        """The state's share of these gates."""
        rows = slice(first * self.size, stop * self.size)
        return projected(h, self.r[rows], None if self.bias is None else self.bias[rows])


def rnn(cell: Cell, x: Array, h: Array) -> list[Array]:
    return [cell.activate(0, x + cell.recurred(h, 0, 1))]


def gru(cell: Cell, x: Array, h: Array) -> list[Array]:
    both = cell.activate(0, cut(x, -1, 0, 2 * cell.size) + cell.recurred(h, 0, 2))
    keep, reset = cell.gate(both, 0), cell.gate(both, 1)
    past = reset * cell.recurred(h, 2, 3) if cell.resets_last else cell.recurred(reset * h, 2, 3)
    return [(1 - keep) * cell.activate(1, cell.gate(x, 2) + past) + keep * h]


def lstm(cell: Cell, x: Array, h: Array, c: Array) -> list[Array]:
    z = x + cell.recurred(h, 0, 4)

    def opened(index: int, seen: Array) -> Array:
        own, peepholes = cell.gate(z, index), cell.peepholes
        return cell.activate(
            0, own if peepholes is None else own + cell.gate(peepholes, index) * seen
        )

    admitted = opened(0, c)
    kept = 1 - admitted if cell.coupled else opened(2, c)
    c = kept * c + admitted * cell.activate(1, cell.gate(z, 3))
    return [opened(1, c) * cell.functions[2](c), c]
