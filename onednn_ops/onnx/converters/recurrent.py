"""RNN, GRU and LSTM. The inputs' share of every step is one product; the rest is a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters import elementwise
from onednn_ops.onnx.converters.registry import converter, in_fp32
from onednn_ops.ops.activations import RELU, SIGMOID, SOFTPLUS, TANH
from onednn_ops.ops.matmul import MATMUL, pack

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Array], Array]
# Takes the input's share of the gates and the state, and gives the next state.
Step = Callable[..., Sequence[Array]]
# Each function, and which of alpha and beta it takes.
ACTIVATIONS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "relu": (RELU, ()),
    "tanh": (TANH, ()),
    "sigmoid": (SIGMOID, ()),
    "softplus": (SOFTPLUS, ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "elu": (elementwise.elu, ("alpha",)),
    "leakyrelu": (elementwise.leaky_relu, ("alpha",)),
    "thresholdedrelu": (elementwise.thresholded_relu, ("alpha",)),
    "hardsigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * TANH(beta * x), ("alpha", "beta")),
}


def _activations(names: Sequence[str], **given: Sequence[float]) -> list[Activation]:
    left, functions = {key: list(values) for key, values in given.items()}, list[Activation]()
    for name in names:
        if name.lower() not in ACTIVATIONS:
            raise ValueError(f"unknown activation {name!r}")
        function, keys = ACTIVATIONS[name.lower()]
        functions.append(partial(function, **{key: left[key].pop(0) for key in keys if left[key]}))
    return functions


def _product(w: Array) -> Activation:
    packed = pack(w.T)
    return lambda h: MATMUL(h, packed)


def _rnn(r: Array, bias: Array, clip: Activation, f: Activation) -> Step:
    product = _product(r)
    return lambda x, h: [f(clip(x + product(h) + bias))]


def _gru(r: Array, bias: Array, clip: Activation, f: Any, g: Any, *, reset_last: int) -> Step:
    n = r.shape[1]
    gates, candidate = _product(r[: 2 * n]), _product(r[2 * n :])

    def step(x: Array, h: Array) -> list[Array]:
        both = f(clip(x[:, : 2 * n] + gates(h) + bias[: 2 * n]))
        keep, reset = both[:, :n], both[:, n:]
        if reset_last:
            past = reset * (candidate(h) + bias[2 * n :])
        else:
            past = candidate(reset * h) + bias[2 * n :]
        return [(1 - keep) * g(clip(x[:, 2 * n :] + past)) + keep * h]

    return step


def _lstm(
    r: Array, bias: Array, clip: Activation, f: Any, g: Any, last: Any, *, p: Any, coupled: int
) -> Step:
    n, product = r.shape[1], _product(r)

    def step(x: Array, h: Array, c: Array) -> list[Array]:
        z = x + product(h) + bias
        into, out, forget, new = (slice(i * n, (i + 1) * n) for i in range(4))
        if p is not None:
            z[:, into] += p[into] * c
            z[:, forget] += p[forget] * c
        gates = f(clip(z))
        kept = 1 - gates[:, into] if coupled else gates[:, forget]
        c = kept * c + gates[:, into] * g(clip(z[:, new]))
        shown = gates[:, out] if p is None else f(clip(z[:, out] + p[out] * c))
        return [shown * last(c), c]

    return step


def _recurrent(gates: int, defaults: tuple[str, ...], make: Callable[..., Step]) -> Any:
    @in_fp32
    def code(
        x: Any,
        w: Any,
        r: Any,
        bias: Any = None,
        lengths: Any = None,
        h: Any = None,
        c: Any = None,
        peepholes: Any = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
        outputs: int,
    ) -> Any:
        if layout:
            x, h, c = (a if a is None else a.swapaxes(0, 1) for a in (x, h, c))
        ways, n = 1 + (direction == "bidirectional"), hidden_size or r.shape[-1]
        _check("X", x, (*x.shape, 0, 0, 0)[:3])
        (count, batch, width), each = x.shape, len(defaults)
        _check("W", w, (ways, gates * n, width))
        _check("R", r, (ways, gates * n, n))
        _check("B", bias, (ways, 2 * gates * n))
        _check("P", peepholes, (ways, 3 * n))
        _check("sequence_lens", lengths, (batch,))
        if lengths is not None and ((lengths < 0) | (lengths > count)).any():
            raise ValueError(f"sequence_lens {lengths.tolist()} are out of range for {count} steps")
        names = activations or defaults * ways
        functions = _activations(names, alpha=activation_alpha, beta=activation_beta)
        if len(functions) < ways * each:
            raise ValueError(f"expected {ways * each} activations, got {names}")
        bias = np.zeros((ways, 2 * gates * n), x.dtype) if bias is None else bias
        given = [h, c][: 1 + (make is _lstm)]
        states = [np.zeros((ways, batch, n), x.dtype) if s is None else s.copy() for s in given]
        for state in states:
            _check("the initial state", state, (ways, batch, n))
        y = np.zeros((count, ways, batch, n), x.dtype)
        bound = (lambda z: z) if clip is None else (lambda z: z.clip(-clip, clip))
        for way in range(ways):
            p = None if peepholes is None else peepholes[way]
            options: dict[str, Any] = {"reset_last": linear_before_reset} if make is _gru else {}
            options |= {"p": p, "coupled": input_forget} if make is _lstm else {}
            own, carried = np.split(bias[way], 2)
            step = make(r[way], carried, bound, *functions[way * each :][:each], **options)
            shares = MATMUL(x, w[way].T) + own
            order = range(count)[:: -1 if way or direction == "reverse" else 1]
            _walk(step, shares, order, lengths, [s[way] for s in states], y[:, way])
        if layout:
            return y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)
        return y, *states

    return code


def _check(name: str, x: Any, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}")


def _walk(step: Step, x: Array, order: range, lengths: Any, states: list[Array], y: Array) -> None:
    """Fill `y`, and leave the last state in `states`. A row past its length stands still."""
    for t in order:
        rows = ... if lengths is None or t < lengths.min(initial=t + 1) else t < lengths
        for state, new in zip(states, step(x[t], *states), strict=True):
            state[rows] = new[rows]
        y[t][rows] = states[0][rows]


converter("RNN", opaque=True)(_recurrent(1, ("Tanh",), _rnn))
converter("GRU", opaque=True)(_recurrent(3, ("Sigmoid", "Tanh"), _gru))
converter("LSTM", opaque=True)(_recurrent(4, ("Sigmoid", "Tanh", "Tanh"), _lstm))
