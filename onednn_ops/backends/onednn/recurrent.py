"""oneDNN's recurrent layers, on operands laid out as ops/recurrent.py describes."""

from collections.abc import Hashable
from typing import Literal

import numpy as np

from onednn_ops.backends.onednn.lowerings import plain
from onednn_ops.backends.onednn.memory import Memory, memory
from onednn_ops.backends.onednn.probes import INFERENCE
from onednn_ops.backends.onednn.steps import Call, Operands, Relaid
from onednn_ops.base.dtypes import F32
from onednn_ops.base.layouts import dense_strides
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant

Cell = Literal["vanilla_rnn", "gru", "lbr_gru", "lstm"]


def layer(
    b: Builder,
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    peepholes: Tensor | None,
    first: tuple[Tensor | None, Tensor | None],
    backwards: bool,
) -> tuple[Tensor, ...]:
    """The outputs as (steps, batch, ways, size), and then the last states."""
    (steps, batch, inputs), (ways, gates, size, _) = x.shape, r.shape
    state = 1, ways, batch, size
    x, y = plain(b, x, F32, x.shape), b.empty((steps, batch, ways * size), F32)
    w = plain(b, w, F32, (1, ways, inputs, gates, size))
    r = plain(b, r, F32, (1, *r.shape)).permute((0, 1, 3, 2, 4))
    bias = bias or constant(np.zeros((ways, gates, size), F32))  # it will not do without
    bias, peepholes = (t and plain(b, t, F32, (1, *t.shape)) for t in (bias, peepholes))
    h, c = (t and plain(b, t, F32, state) for t in first)
    last = [b.empty(state, F32) for _ in range(1 + (cell == "lstm"))]

    def described(*tensors: Tensor | None) -> list[Memory | None]:
        return [memory(t) if t else None for t in tensors]

    way = (
        "bidirectional_concat"
        if ways == 2
        else f"unidirectional_{'right2left' if backwards else 'left2right'}"
    )
    # Left to choose, a GRU may want a layout that oneDNN does not describe, and is slow to make.
    weights = [
        Memory(t.shape, F32, dense_strides(t.shape) if "gru" in cell else None) for t in (w, r)
    ]
    args: tuple[Hashable, ...]
    if cell == "lstm":
        ends = described(peepholes, None, bias, y, *last)
        args = INFERENCE, way, *described(x, h, c), *weights, *ends, 0
    else:
        args = INFERENCE, way, *described(x, h), *weights, *described(bias, y, *last), 0
    if cell == "vanilla_rnn":
        args = INFERENCE, "eltwise_tanh", *args[1:], 0.0, 0.0
    operands: Operands = {
        "SRC": x,
        "SRC_ITER": h,
        "SRC_ITER_C": c,
        "WEIGHTS": Relaid(w),
        "WEIGHTS_ITER": Relaid(r),
        "WEIGHTS_PEEPHOLE": peepholes,
        "BIAS": bias,
        "DST": y,
        **dict(zip(("DST_ITER", "DST_ITER_C"), last, strict=False)),
    }
    # Its threads meet at every step.
    Call(f"{cell}_forward", args, operands, batch * (w.size + r.size) // ways // 16 + 1).emit(b)
    return y.dense_as(steps, batch, ways, size), *(t.dense_as(*state[1:]) for t in last)
