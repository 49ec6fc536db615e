"""Models on each engine: which steps run where, and what they give beside onnxruntime."""

import numpy as np
import pytest
from building import assert_near, floats, model, one_node, peer
from support import assert_same_bits, needs_onednn, python

from onednn_ops.onnx import InferenceSession

F32 = np.float32


def steps_of(made, feeds, device, **options):
    """As (op, backend), once the results are known to be onnxruntime's."""
    session = InferenceSession(made, device=device, **options)
    assert_near(session.run(None, feeds), peer(made).run(None, feeds))
    return [(step.op, step.backend) for step in session.explain()]


def assert_one_step(name, made, feeds, device):
    backends = [backend for op, backend in steps_of(made, feeds, device) if op == name]
    assert backends in ([["onednn"], ["native"]] if device == "auto" else [[device]])


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", ["nothing", "states", "lengths"])
@pytest.mark.parametrize(
    ("op", "attrs"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
)
def test_a_recurrent_layer_is_one_step(op, attrs, given, direction, device):
    ways, rows = 1 + (direction == "bidirectional"), 20 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    inputs = [floats(6, 9, 7), floats(ways, rows, 7) / 2, floats(ways, rows, 20) / 4]
    if given != "nothing":
        lengths = np.arange(9, dtype=np.int32) % 6 + 1 if given == "lengths" else None
        inputs += [floats(ways, 2 * rows), lengths, floats(ways, 9, 20)]
        inputs += [floats(ways, 9, 20, seed=1), floats(ways, 60)] * (op == "LSTM")
    attrs = {"outputs": 2 + (op == "LSTM"), "hidden_size": 20, "direction": direction, **attrs}
    assert_one_step(op.lower(), *one_node(op, inputs, **attrs), device)


@pytest.mark.parametrize(
    "attrs",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"strides": [3, 2], "output_padding": [2, 1], "dilations": [1, 2]},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "output_shape": [11, 13]},
    ],
)
@pytest.mark.parametrize("group", [1, 2])
def test_a_transposed_convolution_is_one_step(attrs, group, device):
    inputs = [floats(2, 32, 5, 6), floats(32, 16, 4, 4), floats(16 * group)]
    assert_one_step(
        "conv_transpose", *one_node("ConvTranspose", inputs, group=group, **attrs), device
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_enlarging_by_whole_factors_is_one_step(mode, device):
    inputs = [floats(2, 5, 7, 9), None, F32([1, 1, 2, 4])]
    assert_one_step("resample", *one_node("Resize", inputs, mode=mode), device)


@needs_onednn
@pytest.mark.parametrize(
    ("body", "step"),
    [
        ("a = Mul(x, r) b = Add(r, a) y = Relu(b)", ("multiply+add+relu", "onednn")),
        ("a = Exp(x) b = Mul(a, a) y = Sub(r, b)", ("exp+multiply+subtract", "onednn")),
        ("a = Add(x, c) b = Sigmoid(a) y = Div(a, b)", ("add+sigmoid+divide", "onednn")),
        ("a = Erf(x) y = Add(a, r)", ("erf+add", "native")),
        ("y = Erf(x)", ("erf", "numpy")),
    ],
)
def test_the_onednn_device_fuses_a_chain(body, step):
    text = f"g (float[N, 40] x) => (float[N, 40] y) {{ {body} }}"
    made, x = model(text, r=floats(40), c=floats(1, 1)), floats(500, 40)
    assert steps_of(made, {"x": x}, "onednn") == [step]
    x[321, :3] = np.nan, np.inf, -np.inf
    found, expected = (
        InferenceSession(made, device=d).run(None, {"x": x})[0] for d in ("onednn", "numpy")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16-weights", "bf16"])
def test_a_sessions_weights_hold_one_layout_at_any_rows(device, precision):
    w = floats(256, 512)
    made = model("g (float[N, 256] x) => (float[N, 512] y) { a = Abs(x) y = MatMul(a, w) }", w=w)
    session = InferenceSession(made, device=device, precision=precision)
    for rows in 1, 3, 200, 64:
        feeds = {"x": floats(rows, 256)}
        fresh = InferenceSession(made, device=device, precision=precision)
        assert_same_bits(session.run(None, feeds)[0], fresh.run(None, feeds)[0])
    assert session._latest.weight_bytes == w.nbytes // (1 if precision == "fp32" else 2)


@needs_onednn
def test_frozen_weights_are_read_packed_on_avx2_in_any_version():
    code = """
        import numpy as np, onednn_ops as dnn
        w = dnn.pack(np.ones((96, 96), np.float32))
        with dnn.device("onednn"), dnn.record() as calls:
            assert (dnn.matmul(np.ones((50, 96), np.float32), w) == 96).all()
        print(dnn.info()["onednn"]["isa"], calls[0].kernel)
    """
    isa, kernel = python(code, ONEDNN_MAX_CPU_ISA="AVX2").split()
    assert kernel.startswith(("brg", "jit_1x1")) or isa != "avx2"


@needs_onednn
def test_one_primitive_with_run_time_rows_serves_every_length():
    code = """
        import numpy as np, onnx
        from onednn_ops.onnx import InferenceSession
        w = np.arange(64 * 48, dtype=np.float32).reshape(64, 48) % 7
        text = '<ir_version: 10, opset_import: ["": 17]> g (float[N, 64] x, float[64, 48] w)'
        text += " => (float[N, 48] y) { y = MatMul(x, w) }"
        session = InferenceSession(onnx.parser.parse_model(text), device="onednn")
        for rows in range(3, 30):
            x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64) % 5
            assert (session.run(None, {"x": x, "w": w})[0] == x @ w).all()
    """
    log = python(code, ONEDNN_MAX_CPU_ISA="AVX", ONEDNN_VERBOSE=2).splitlines()
    assert sum(",create:" in line and ",matmul," in line for line in log) == 1


@pytest.mark.parametrize(
    "layer", ["Conv<pads=[1,1,1,1], strides=[2,2]>", "ConvTranspose<strides=[2,2]>"]
)
def test_heavy_convolutions_take_any_batch_with_one_layout(layer, device):
    body = f"a = {layer}(x, w, b) c = Conv(a, v) d = Add(c, a) y = Relu(d)"
    weights = {"w": floats(128, 128, 4, 4) / 32, "b": floats(128), "v": floats(128, 128, 1, 1) / 8}
    made = model(f"g (float[N, 128, 36, 36] x) => (float[N, 128, H, W] y) {{ {body} }}", **weights)
    session, theirs = InferenceSession(made, device=device), peer(made)
    for batch in 3, 1, 2:
        x = floats(batch, 128, 36, 36)
        assert_near(session.run(None, {"x": x}), theirs.run(None, {"x": x}))
    x[1, 7, 20, 20] = np.nan
    spoilt = np.isnan(session.run(None, {"x": x})[0])
    assert spoilt[1].any() and not spoilt[0].any()
    assert session._latest.weight_bytes <= 1.2 * sum(w.nbytes for w in weights.values())
