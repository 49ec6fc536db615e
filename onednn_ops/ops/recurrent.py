"""Recurrent layers, which only ONNX graphs call. Their operands are:

x          (steps, batch, inputs)
w          (ways, inputs, gates * size)
r          (ways, gates, size, size), each of which multiplies the state from the right
bias       (ways, gates, size). A GRU may have a fourth row: it then resets last, which is to
           say after the state's share of its candidate has been worked out, and that row added.
lengths    (batch,). A row past its length stands still, and gives zeros.
h, c       (ways, batch, size)
peepholes  (ways, 3, size), for the input, forget and output gates

Gates are in oneDNN's order: update, reset, candidate; and input, forget, candidate, output.
The results are the outputs as (steps, ways, batch, size), and then the last states.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import varies
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.reference import result_dtype
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.plan import compute
from onednn_ops.runtime.tensor import Tensor

# (the input's share of each gate, r, a late bias or peepholes, h, c) -> the next h and c.
Step = Callable[[Array, Array, Array | None, Array, Array], tuple[Array, Array]]
Product = Callable[..., Tensor]


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _plain(x: Array, r: Array, nothing: Array | None, h: Array, c: Array) -> tuple[Array, Array]:
    return np.tanh(x[0] + h @ r[0]), c


def _gru(x: Array, r: Array, late: Array | None, h: Array, c: Array) -> tuple[Array, Array]:
    keep, reset = _sigmoid(x[:2] + h @ r[:2])
    past = (reset * h) @ r[2] if late is None else reset * (h @ r[2] + late)
    return (1 - keep) * np.tanh(x[2] + past) + keep * h, c


def _lstm(x: Array, r: Array, peepholes: Array | None, h: Array, c: Array) -> tuple[Array, Array]:
    def opened(z: Array, peephole: int) -> Array:
        return _sigmoid(z if peepholes is None else z + peepholes[peephole] * c)

    admit, keep, candidate, show = x + h @ r
    c = opened(keep, 1) * c + opened(admit, 0) * np.tanh(candidate)
    return opened(show, 2) * np.tanh(c), c


STEPS: dict[int, Step] = {1: _plain, 3: _gru, 4: _lstm}


@np.errstate(all="ignore")
def _reference(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    backwards: bool,
) -> tuple[Array, ...]:
    (steps, batch, _), (ways, gates, size, _) = x.shape, r.shape
    dtype = np.result_type(x, w, r)
    y = np.zeros((steps, ways, batch, size), dtype)
    h, c = (np.zeros(y.shape[1:], dtype) if s is None else s.astype(dtype) for s in (h, c))
    for way in range(ways):
        shares = (x @ w[way]).reshape(steps, batch, gates, size)
        shares = shares if bias is None else shares + bias[way, :gates]
        late = None if bias is None or len(bias[way]) == gates else bias[way, gates]
        extra = late if peepholes is None else peepholes[way]
        for t in reversed(range(steps)) if way or backwards else range(steps):
            rows = slice(None) if lengths is None else t < lengths
            new = STEPS[gates](shares[t].swapaxes(0, 1), r[way], extra, h[way], c[way])
            y[t, way, rows] = h[way, rows] = new[0][rows]
            c[way, rows] = new[1][rows]
    return (y, h, c) if gates == 4 else (y, h)


def _infer(
    gates: int, x: Spec, w: Spec, r: Spec, *rest: Spec | None, backwards: bool
) -> tuple[Spec, ...]:
    if x.ndim != 3 or r.ndim != 4 or r.shape[0] not in (1, 2):
        raise ValueError(f"cannot run a layer with r of shape {r.shape} on x of shape {x.shape}")
    (steps, batch, inputs), (ways, _, size, _) = x.shape, r.shape
    late = bool(gates == 3 and rest[0] and rest[0].shape[1:2] == (4,))
    state = ways, batch, size
    wanted: dict[str, Shape | None] = {
        "w": (ways, inputs, gates * size),
        "r": (ways, gates, size, size),
        "bias": (ways, gates + late, size),
        "lengths": (batch,),
        "h": state,
        "c": state if gates == 4 else None,
        "peepholes": (ways, 3, size) if gates == 4 else None,
    }
    for (name, shape), given in zip(wanted.items(), (w, r, *rest), strict=True):
        if given and given.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {given.shape}")
    dtype = result_dtype(np.matmul, x, w)
    return Spec((steps, *state), dtype), *[Spec(state, dtype)] * (1 + (gates == 4))


def _in_steps(
    product: Product,
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    backwards: bool,
) -> tuple[Tensor, ...]:
    """The input's share of every step is one product, and our kernel does the rest."""
    (steps, batch, inputs), (ways, gates, size, _) = x.shape, r.shape
    rows, shape = native.reshape(b, x, (steps * batch, inputs)), (ways, steps * batch, gates * size)
    early = bias and native.reshape(b, bias.narrow(1, 0, gates), (ways, 1, gates * size))
    late = bias.narrow(1, gates, 1) if bias and bias.shape[1] > gates else None
    shares = product(b, rows, w, shape, early).dense_as(ways, steps, batch, gates * size)
    return native.recurrent.steps(b, shares, r, late, peepholes, lengths, (h, c), backwards)


def _our_product(b: Builder, x: Tensor, w: Tensor, shape: Shape, bias: Tensor | None) -> Tensor:
    return native.products.product(b, x, w, shape, F32, None, bias and bias.broadcast(shape))


def _onednn_product(b: Builder, x: Tensor, w: Tensor, shape: Shape, bias: Tensor | None) -> Tensor:
    return onednn.matmul(b, x, w, shape, F32, bias)


@cache
def _keeps_special_values(cell: onednn.recurrent.Cell, gates: int) -> bool:
    """Some of oneDNN's forms of tanh and the sigmoid lose NaN. Each unit tries one in one gate."""
    values = [np.nan, np.inf, -np.inf, 1e30, -1e30, 90, -90, 0]
    size = gates * len(values)
    bias = np.full((1, gates + (cell == "lbr_gru"), size), 0.5, F32)
    bias[0, np.arange(size) // len(values), np.arange(size)] = values * gates
    x, state = np.zeros((1, 1, 1), F32), np.ones((1, 1, size), F32)
    w, r = np.zeros((1, 1, gates * size), F32), np.zeros((1, gates, size, size), F32)

    def lower(b: Builder, *operands: Tensor) -> Tensor:
        x, w, r, bias, state = operands
        first = state, state if gates == 4 else None
        return onednn.recurrent.layer(b, cell, x, w, r, bias, None, first, False)[0]

    expected = _reference(x.astype(F64), w, r, bias, None, state, state, None, False)[0]
    found = compute(lower, x, w, r, bias, state)
    return np.allclose(found.ravel(), expected.ravel(), rtol=0, atol=1e-6, equal_nan=True)


def _onednn(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    backwards: bool,
) -> tuple[Tensor, ...]:
    gates = int(r.shape[1])
    cells: dict[int, onednn.recurrent.Cell] = {1: "vanilla_rnn", 3: "gru", 4: "lstm"}
    cell = "lbr_gru" if bias and bias.shape[1] > gates else cells[gates]
    with suppress(Refusal):
        if not lengths and _keeps_special_values(cell, gates):  # its layers take no lengths
            return b.attempt(
                onednn.recurrent.layer, b, cell, x, w, r, bias, peepholes, (h, c), backwards
            )
    return _in_steps(_onednn_product, b, x, w, r, bias, lengths, h, c, peepholes, backwards)


def _lower(
    backend: Callable[..., tuple[Tensor, ...]],
    b: Builder,
    outs: tuple[Spec, ...],
    *operands: Tensor | None,
    backwards: bool,
) -> tuple[Tensor, ...]:
    y, *last = backend(b, *operands, backwards)
    made = zip((y.permute((0, 2, 1, 3)), *last), outs, strict=True)
    return tuple(native.convert(b, t, out.shape, out.dtype) for t, out in made)


def _auto(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    *rest: Tensor | None,
    backwards: bool,
) -> table.Row:
    frozen = r.packed and r.dtype == F32 and b.sizes != "open" and not varies(x.size)
    if r.shape[1] != 4 or lengths or not frozen:
        return table.OTHER_RECURRENT
    return table.FIXED_LSTM if x.shape[1] >= 8 or r.shape[-1] >= 512 else table.OTHER_RECURRENT


def _sample(
    gates: int,
    x: Ints,
    ways: int,
    size: int,
    bias: int = 0,
    states: bool = False,
    lengths: Array | None = None,
    backwards: bool = False,
) -> Sample:
    state, lstm = (ways, x[1], size) if states else None, gates == 4
    weights = (
        (ways, x[2], gates * size),
        (ways, gates, size, size),
        (ways, bias, size) if bias else None,
    )
    peepholes = (ways, 3, size) if lstm and backwards else None
    last = state if lstm else None
    sample = Sample(x, *weights, lengths, state, last, peepholes, backwards=backwards)
    sample.spread = 0.25  # large weights make a layer chaotic, and no rounding error stays small
    return sample


def _layer(name: str, gates: int) -> Op:
    most = 4 if gates == 3 else gates
    return Op(
        name,
        partial(_infer, gates),
        _reference,
        results=2 + (gates == 4),
        native=partial(_lower, partial(_in_steps, _our_product)),
        onednn=partial(_lower, _onednn),
        auto=_auto,
        weights=(1, 2),
        addresses=(4,),
        samples=[
            _sample(gates, (1, 1, 1), 1, 1),
            _sample(gates, (5, 3, 7), 2, 19, gates, states=True),
            _sample(gates, (4, 9, 33), 1, 16, most, states=True, backwards=True),
            _sample(gates, (6, 4, 5), 2, 8, most, states=True, lengths=np.array([6, 0, 1, 4])),
        ],
        tolerance=Tolerance(ulps=32, absolute=1e-6, scaled=True),
    )


RNN, GRU, LSTM = _layer("rnn", 1), _layer("gru", 3), _layer("lstm", 4)
