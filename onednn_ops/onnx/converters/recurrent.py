"""RNN, GRU and LSTM: our operators of those names, or for their rare variants a loop of others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import BOOL, F32, INT64, KERNEL_FLOATS, Array
from onednn_ops.base.spec import Shape, Spec
from onednn_ops.compiler import control
from onednn_ops.compiler.graph import Graph, Value
from onednn_ops.core.op import Op
from onednn_ops.onnx.converters import cells
from onednn_ops.onnx.converters.cells import Cell
from onednn_ops.onnx.converters.registry import (
    cast,
    check_shape,
    converter,
    counting,
    in_fp32,
    part,
    reshape,
    single,
)
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.logic import LESS, MASK, WHERE
from onednn_ops.ops.recurrent import GRU, LSTM, RNN
from onednn_ops.ops.reductions import SUM
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, PERMUTE, cut

Direction = Literal["forward", "reverse", "bidirectional"]
Step = Callable[..., list[Array]]
Shapes = tuple[Shape, ...]
SWAPPED = (1, 0, 2)


def _check_weights(weights: Sequence[Array | None], shapes: Shapes, width: Shape) -> None:
    """W's shape is given without its last axis, whose size is the `width`."""
    for name, weight, shape in zip("WRBP", weights, shapes, strict=True):
        check_shape(name, weight, *shape, *(width if name == "W" else ()))


def _faults(x: Array, lengths: Array | None, *, layout: int) -> Array:
    """How many of the lengths are out of range."""
    check_shape("X", x, None, None, None)
    if lengths is None:
        return as_values(0)
    check_shape("sequence_lens", lengths, x.shape[1 - layout])
    lengths = cast(lengths, INT64)
    wrong = np.logical_or(LESS(lengths, as_values(0)), LESS(as_values(x.shape[layout]), lengths))
    return SUM(cast(wrong, INT64), axis=0, keepdims=False)


def _time_first(
    x: Array, lengths: Array | None, faults: Array, *fed: Array | None, layout: int, shapes: Shapes
) -> Array:
    """x, once its lengths and the weights that are `fed` are known to fit."""
    if single(faults):
        given = np.asarray(lengths).tolist()
        raise ValueError(f"sequence_lens {given} are out of range for {x.shape[layout]} steps")
    _check_weights(fed, shapes, x.shape[2:])
    return PERMUTE(x, axes=SWAPPED) if layout else x


def _initial(x: Array, state: Array | None, *, layout: int, ways: int, size: int) -> Array:
    if state is None:
        return BROADCAST(np.zeros((), x.dtype), shape=(ways, x.shape[1], size))
    state = PERMUTE(state, axes=SWAPPED) if layout else state
    check_shape("the initial state", state, ways, x.shape[1], size)
    return state


def _unfinished(x: Array, lengths: Array) -> Array:
    """For each step, a column that tells which rows are within their length."""
    return LESS(counting(x.shape[0], 2), reshape(cast(lengths, INT64), x.shape[1], 1))


def _trip(step: Step, cell: Callable[..., Cell], number: Array, *args: Array) -> list[Array]:
    """The next state, and the step's output. A row past its length stands still."""
    *state, shares, unfinished, r, bias, peepholes = args
    new = step(cell(r, bias, peepholes), TAKE(shares, number, axis=0), *state)
    if unfinished is None:
        return [*new, new[0]]
    going = TAKE(unfinished, number, axis=0)
    return [*map(partial(WHERE, going), new, state), MASK(new[0], going)]


def _looped(
    name: str, trip: Step, count: Array, state: list[Array], *fixed: Array | None
) -> Sequence[Array]:
    """The last state, and the outputs of `trip(number, *state, *fixed)`, stacked."""
    rows = control.Rows((Spec((0,), F32),), True)
    operands: list[object] = [count, *state, *fixed]
    outer = next((x.trace for x in operands if isinstance(x, Value)), None)
    if not isinstance(outer, Graph):
        bodies = [lambda number, going, *args: [going, *trip(number, *args, *fixed)]]
        return control.run_loop(count, None, *state, bodies=bodies, carried=len(state), rows=rows)
    with Graph().receiving() as body:
        number, going = body.input(INT64), body.input(BOOL)
        own = [body.input() for _ in state]
        captured = [body.input() if isinstance(x, Value) else x for x in fixed]
        body.names = outer.names
        body.outputs, body.names = [going, *trip(number, *own, *captured)], ()
    args = count, None, *state, *(x for x in fixed if isinstance(x, Value))
    op = control.loop_op(name, len(state) + 1)
    return tuple(op(*args, bodies=(body,), carried=len(state), rows=rows))


def _like_steps(y: Array, x: Array, *, size: int) -> Array:
    """After no trips a loop cannot tell the shape or the dtype of its rows."""
    return cast(reshape(y, x.shape[0], 1, x.shape[1], size), x.dtype)


def _rearranged(
    w: Array,
    r: Array,
    bias: Array | None,
    peepholes: Array | None,
    ways: int,
    gates: int,
    size: int,
    late: bool,
) -> tuple[Array, Array, Array | None, Array | None]:
    """As ops/recurrent.py has them. With `late`, a GRU resets last."""

    def by_gate(x: Array, *rest: int, count: int = gates) -> Array:
        """ONNX has an LSTM's output gate second, and we have it last."""
        x = reshape(x, ways, count, size, *rest)
        return TAKE(x, np.array([0, *range(2, count), 1]), axis=1) if gates == 4 else x

    if bias is not None:
        bias = cast(bias, F32)  # its two halves are added
        own, carried = (
            by_gate(half) for half in (bias[:, : gates * size], bias[:, gates * size :])
        )
        bias = own + carried
        bias = CONCATENATE(bias[:, :2], own[:, 2:], carried[:, 2:], axis=1) if late else bias
    elif late:
        bias = np.zeros((ways, 4, size), F32)
    w = PERMUTE(reshape(by_gate(w, -1), ways, gates * size, -1), axes=(0, 2, 1))
    r = PERMUTE(by_gate(r, size), axes=(0, 1, 3, 2))
    return w, r, bias, None if peepholes is None else by_gate(peepholes, count=3)


def _batch_first(y: Array, *last: Array) -> tuple[Array, ...]:
    return PERMUTE(y, axes=(2, 0, 1, 3)), *(PERMUTE(s, axes=SWAPPED) for s in last)


def _declare(
    name: str, op: Op, gates: int, defaults: tuple[str, ...], step: Step
) -> Callable[..., tuple[Array, ...]]:
    states = op.results - 1
    own_part = part(name)
    faults, time_first, initial = own_part(_faults), own_part(_time_first), own_part(_initial)
    unfinished, like_steps = own_part(_unfinished), own_part(_like_steps)
    length = own_part(lambda x: as_values(x.shape[0]))

    @converter(name)
    def code(
        x: Array,
        w: Array,
        r: Array,
        bias: Array | None = None,
        lengths: Array | None = None,
        h: Array | None = None,
        c: Array | None = None,
        peepholes: Array | None = None,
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
    ) -> tuple[Array, ...]:
        ways, size = 1 + (direction == "bidirectional"), hidden_size or int(r.shape[-1])
        names, each, rows = activations or defaults * ways, len(defaults), gates * size
        functions = cells.activations_named(names, alpha=activation_alpha, beta=activation_beta)
        if len(functions) < ways * each:
            raise ValueError(f"expected {ways * each} activations, got {names}")
        shapes = (ways, rows), (ways, rows, size), (ways, 2 * rows), (ways, 3 * size)
        # Constants are checked now, so that no node keeps them after they have been packed.
        stored = [None if isinstance(a, Value) else a for a in (w, r, bias, peepholes)]
        fed = [a if isinstance(a, Value) else None for a in (w, r, bias, peepholes)]
        _check_weights(stored, shapes, () if stored[0] is None else w.shape[-1:])
        x = time_first(
            x, lengths, faults(x, lengths, layout=layout), *fed, layout=layout, shapes=shapes
        )
        first = [initial(x, s, layout=layout, ways=ways, size=size) for s in (h, c)[:states]]
        usual = [each.lower() for each in names] == [each.lower() for each in defaults * ways]
        if usual and clip is None and not input_forget and w.dtype in KERNEL_FLOATS:
            late = bool(linear_before_reset)
            w, r, bias, peepholes = _rearranged(w, r, bias, peepholes, ways, gates, size, late)
            h, c = (*first, None)[:2]
            y, *last = op(x, w, r, bias, lengths, h, c, peepholes, backwards=direction == "reverse")
            return _batch_first(y, *last) if layout else (y, *last)
        going = None if lengths is None else unfinished(x, lengths)

        @in_fp32
        def walk(
            x: Array,
            w: Array,
            r: Array,
            bias: Array | None,
            peepholes: Array | None,
            *first: Array,
            way: int,
        ) -> tuple[Array, ...]:
            order = partial(
                cut, axis=0, start=None, stop=None, step=-1 if way or direction == "reverse" else 1
            )
            own, carried = (None, None) if bias is None else (bias[way, :rows], bias[way, rows:])
            cell = partial(
                Cell,
                size,
                functions[way * each :],
                clip,
                bool(linear_before_reset),
                bool(input_forget),
            )
            *last, y = _looped(
                name,
                partial(_trip, step, cell),
                length(x),
                [state[way] for state in first],
                order(cells.projected(x, w[way], own)),
                None if going is None else order(going),
                r[way],
                carried,
                None if peepholes is None else peepholes[way],
            )
            return order(like_steps(y, x, size=size)), *(state[None] for state in last)

        walks = [walk(x, w, r, bias, peepholes, *first, way=way) for way in range(ways)]
        y, *last = (
            parts[0] if ways == 1 else CONCATENATE(*parts, axis=0 if i else 1)
            for i, parts in enumerate(zip(*walks, strict=True))
        )
        return _batch_first(y, *last) if layout else (y, *last)

    return code


_declare("RNN", RNN, 1, ("Tanh",), cells.rnn)
_declare("GRU", GRU, 3, ("Sigmoid", "Tanh"), cells.gru)
lstm = _declare("LSTM", LSTM, 4, ("Sigmoid", "Tanh", "Tanh"), cells.lstm)
