"""The steps of a recurrent layer, on operands laid out as ops/recurrent.py describes."""

from onednn_ops.backends.native.copies import zero_into
from onednn_ops.backends.native.maps import dense
from onednn_ops.backends.native.panels import PANEL, panels_of
from onednn_ops.base.dtypes import F32, INT64, KERNEL_FLOATS
from onednn_ops.base.sizes import ceil_div
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def steps(
    b: Builder,
    shares: Tensor,
    r: Tensor,
    late_bias: Tensor | None,
    peepholes: Tensor | None,
    lengths: Tensor | None,
    first: tuple[Tensor | None, Tensor | None],
    backwards: bool,
) -> tuple[Tensor, ...]:
    """The outputs as (steps, batch, ways, size), and then the last states.

    `shares` are the input's part of the gates, as (ways, steps, batch, gates * size). With a
    `late_bias`, a GRU's reset gate applies to the state's share of its candidate, plus that.
    """
    (ways, count, batch, _), (_, gates, size, _) = shares.shape, r.shape
    y = b.empty((count, batch, ways, size), F32)
    h, c = (b.empty((ways, batch, size), F32) for _ in range(2))
    # A line between rows keeps them out of one cache set.
    states = b.empty((3 * ways * batch, (ceil_div(size, PANEL) + 1) * PANEL), F32)
    meetings = b.empty((ways, 8), INT64)
    zero_into(b, states)
    zero_into(b, meetings)
    floats = {"bias": late_bias, "peepholes": peepholes, "first_h": first[0], "first_c": first[1]}
    operands = {
        "y": y,
        "h": h,
        "c": c if gates == 4 else None,
        "states": states,
        "meetings": meetings,
        "shares": dense(b, shares, F32),
        "panels": panels_of(b, r if r.dtype in KERNEL_FLOATS else dense(b, r, F32)),
        "lengths": lengths and dense(b, lengths, INT64),
        **{name: t and dense(b, t, F32) for name, t in floats.items()},
    }
    b.emit("recurrence", operands, {"backwards": backwards})
    return (y, h, c) if gates == 4 else (y, h)
