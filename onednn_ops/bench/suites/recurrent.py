"""Recurrent layers as PyTorch and Keras export them, beside onnxruntime."""

from functools import partial

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.bench import engines
from onednn_ops.bench.case import OURS, Case, Suite, normal
from onednn_ops.bench.engines import ENGINES, ONNXRUNTIME, Feeds

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _layer(
    op: str, steps: int, batch: int, size: int, ways: int, ragged: int
) -> tuple[bytes, Feeds]:
    """The number of steps is left open, unless there is only one."""
    from onnx import TensorProto, helper, numpy_helper

    rows, states = GATES[op] * size, ["h", "c"][: 1 + (op == "LSTM")]
    shapes = {"w": (ways, rows, size), "r": (ways, rows, size), "b": (ways, 2 * rows)}
    weights = [
        numpy_helper.from_array(normal(shape, seed=seed) / np.float32(2 * size**0.5), name)
        for seed, (name, shape) in enumerate(shapes.items())
    ]
    feeds = {"x": normal((steps, batch, size))} | dict.fromkeys(states, normal((ways, batch, size)))
    if ragged:
        feeds["lengths"] = _lengths(steps, batch, ragged)
    declared = {name: [*x.shape] for name, x in feeds.items()}
    declared["x"][0] = "steps" if steps > 1 else 1
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), declared[name]
        )
        for name, x in feeds.items()
    ]
    names = ["y", *(f"last_{name}" for name in states)]
    attrs = {"linear_before_reset": 1} if op == "GRU" else {}
    direction = "bidirectional" if ways == 2 else "forward"
    operands = ["x", *shapes, "lengths" * ragged, *states]
    node = helper.make_node(op, operands, names, hidden_size=size, direction=direction, **attrs)
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    graph = helper.make_graph([node], op, inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString(), feeds


def _lengths(steps: int, batch: int, ragged: int) -> Array:
    return np.linspace(steps // 2 if ragged else steps, steps, batch, dtype=np.int32)


def _case(op: str, steps: int, batch: int, size: int, ways: int = 1, ragged: int = 0) -> Case:
    return Case(
        f"{op} length {steps}, batch {batch}, {size} units"
        + ", both ways" * (ways - 1)
        + ", ragged" * ragged,
        partial(_layer, op, steps, batch, size, ways, ragged),
        {side: partial(engines.warm, ENGINES[side]) for side in (OURS, ONNXRUNTIME)},
        reference=lambda model, feeds: engines.reference(model)(feeds),
        tolerance=1e-4,
        flops=4 * int(_lengths(steps, batch, ragged).sum()) * ways * GATES[op] * size * size,
    )


SUITES = [
    Suite(
        "recurrent",
        "LSTM, GRU and RNN layers, against onnxruntime",
        [
            _case(op, *sizes)
            for op in reversed(GATES)
            for sizes in [
                (1, 1, 128),
                (100, 1, 128),
                (100, 1, 256, 2),
                (100, 1, 512),
                (50, 32, 256),
                (50, 16, 128, 2, 1),
            ]
        ],
        against=[ONNXRUNTIME],
        mean_speedup=1.15,
        only_when_named=True,
    )
]
