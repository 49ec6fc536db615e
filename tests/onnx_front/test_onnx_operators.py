"""Attributes and old opsets that ONNX's node tests leave out, against onnxruntime."""

import numpy as np
import onnx
import pytest
from building import ML, assert_agrees, assert_near, floats, model, one_node
from onnx.reference import ReferenceEvaluator

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession

X, F32 = floats(2, 4, 7, 10), np.float32


def agrees(*args, **attrs):
    return assert_agrees(*one_node(*args, **attrs))


def run(*args, **attrs):
    made, feeds = one_node(*args, **attrs)
    return InferenceSession(made).run(None, feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "how",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(mode, how):
    attrs = {"mode": mode, "coordinate_transformation_mode": how}
    for scales in ([1, 1, 2, 3], [1, 1, 1.5, 0.7]):
        agrees("Resize", [X, None, F32(scales)], 19, **attrs)
    agrees("Resize", [X, None, None, [2, 4, 24, 7]], 19, nearest_mode="floor", **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizes(mode):
    agrees("Upsample", [X], 7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    agrees("Upsample", [X, F32([1, 1, 2, 1.5])], 9, mode=mode)
    agrees("Resize", [X, F32([1, 1, 0.6, 1.5])], 10, mode=mode)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("RNN", {"clip": 0.8}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}),
        ("LSTM", {"clip": 0.8}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "LeakyRelu", "Softsign"]}),
    ],
)
def test_recurrent(op, attrs, direction):
    ways, rows = 1 + (direction == "bidirectional"), 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    inputs = [floats(6, 3, 4), floats(ways, rows, 4), floats(ways, rows, 5) / 2]
    inputs += [floats(ways, 2 * rows), np.int32([6, 2, 4]), floats(ways, 3, 5)]
    inputs += [floats(ways, 3, 5, seed=1), floats(ways, 15)] * (op == "LSTM")
    if "activations" in attrs:
        attrs = {"activations": attrs["activations"] * ways}
        attrs |= {"activation_alpha": [0.3, 0.1] * ways, "activation_beta": [0.4] * ways}
    agrees(op, inputs, outputs=2 + (op == "LSTM"), hidden_size=5, direction=direction, **attrs)


@pytest.mark.parametrize("fed", [1, 3])
def test_indexing(fed):
    rng = np.random.default_rng(0)
    agrees("GatherElements", [X, rng.integers(-7, 7, (2, 3, 9, 5))], fed=fed, axis=2)
    agrees("GatherND", [X, rng.integers(-4, 4, (2, 5, 2))], fed=fed, batch_dims=1)
    agrees("GatherND", [X, [1, 2, 3, -4]], fed=fed)
    agrees("ScatterND", [X, [[0, 1], [1, -1], [0, 1]], floats(3, 7, 10)], fed=fed, reduction="add")
    ties = rng.integers(0, 30, (5, 100))
    for x in (ties, ties.astype(F32), floats(5, 100)):
        for largest in (0, 1):
            agrees("TopK", [x, [4]], outputs=2, fed=fed, largest=largest)


@pytest.mark.parametrize("fed", [1, 3])
@pytest.mark.parametrize(
    ("op", "rest"),
    [
        ("Gather", [2]),
        ("Gather", [[0, -3]]),
        ("GatherElements", [[[5, 0]]]),
        ("GatherND", [[[0, 9]]]),
        ("ScatterND", [[[0, 9]], F32([1])]),
        ("ScatterElements", [[[7]], F32([[1]])]),
    ],
)
def test_index_out_of_range(op, rest, fed):
    with pytest.raises(IndexError, match=rf"{op}_y0.*index -?\d is out of"):
        run(op, [floats(2, 3), *rest], fed=fed)


@pytest.mark.parametrize("opset", [10, 13, 21])
def test_quantisation(opset):
    scale, zero = F32(0.02), np.int8(-3)
    if opset > 10:
        scale, zero = F32([0.01, 0.02, 0.5, 1]), np.int8([0, 1, -5, 9])
    agrees("QuantizeLinear", [X, scale, zero], opset)
    agrees("DequantizeLinear", [np.int8(X * 20), scale, zero], opset)
    x, w = np.uint8(np.abs(X) * 50), np.uint8(np.abs(floats(3, 4, 3, 3)) * 50)
    agrees("ConvInteger", [x, w, np.uint8(9), np.uint8(30)], opset, pads=[1, 0, 1, 2])


def test_operators_that_the_reference_lacks():
    agrees("STFT", [floats(2, 100), 5, floats(20), 20])
    rois = F32([[0, 1, 1, 12, 9], [1, -3, 4, 30, 5], [1, 40, 40, 50, 50]])
    agrees("MaxRoiPool", [X, rois], pooled_shape=[2, 3], spatial_scale=0.5)
    (y,) = run("Multinomial", [np.log(F32([[1, 3], [9, 1]]))], sample_size=9999, seed=1.0)
    np.testing.assert_allclose(y.mean(1), [0.75, 0.1], atol=0.02)
    assert run("ZipMap", [F32([[1, 2]])], 1, domain=ML, classlabels_int64s=[4, 7]) == [
        [{4: 1, 7: 2}]
    ]


def test_integer_product_is_exact():
    a, b = np.full((3, 1001), 255, np.uint8), np.full((1001, 5), -128, np.int8)
    (y,) = run("MatMulInteger", [a, b, np.uint8(0), np.int8(127)])
    assert_near([y], [np.full((3, 5), -1001 * 255 * 255, np.int32)])


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset(opset):
    def old(since, inputs, **attrs):
        """Arguments that moved from attributes to inputs."""
        return ([X], attrs) if opset < since else ([X, *inputs], {})

    flat = np.exp(X).sum((1, 2, 3) if opset < 13 else 1, keepdims=True)
    for op, (inputs, attrs), expected in [
        ("Softmax", ([X], {"axis": 1}), np.exp(X) / flat),
        ("Clip", old(11, F32([0, 1]), min=0.0, max=1.0), X.clip(0, 1)),
        ("Slice", old(10, [[1], [3], [2]], starts=[1], ends=[3], axes=[2]), X[:, :, 1:3]),
        ("Unsqueeze", old(13, [[0, 2]], axes=[0, 2]), X[None, :, None]),
        ("ReduceSum", old(13, [[1]], axes=[1]), X.sum(1, keepdims=True)),
        ("ReduceMax", old(18, [[1]], axes=[1]), X.max(1, keepdims=True)),
        ("Pad", old(11, [[1] * 8], pads=[1] * 8), np.pad(X, 1)),
        ("TopK", old(10, [[2]], k=2), -np.sort(-X)[..., :2]),
        ("Dropout", old(12, [F32(0.5)], ratio=0.5), X),
    ]:
        assert_near(run(op, inputs, opset, 1 + (op == "TopK"), **attrs)[:1], [expected])


def test_attention_is_fused_and_keeps_nan():
    q, k, v = floats(2, 4, 5, 8), floats(2, 2, 6, 8), floats(2, 2, 6, 8, seed=1)
    mask = floats(5, 6) > -0.5
    mask[3] = False
    made, feeds = one_node("Attention", [q, k, v, mask], 23, fed=4, is_causal=1)
    session = InferenceSession(made)
    assert_near(session.run(None, feeds), ReferenceEvaluator(made).run(None, feeds))
    assert "attention" in [step.op for step in session.explain()]
    q[0, 0, 4, 0] = np.nan
    assert np.isnan(session.run(None, feeds)[0]).sum() == 8


def test_random_numbers_are_drawn_on_every_run():
    session = InferenceSession(one_node("RandomNormal", [], shape=[9999], mean=3.0, scale=2.0)[0])
    (a,), (b,) = session.run(None, {}), session.run(None, {})
    assert a.dtype == F32 and not np.array_equal(a, b)
    (y,) = run("RandomUniformLike", [X], low=2.0, high=3.0, seed=1.0)
    assert y.shape == X.shape and 2 <= y.min() < 2.1 < 2.9 < y.max() <= 3


def test_attributes_are_honoured_or_refused():
    with pytest.raises(ValueError, match=r"Relu.*unknown attribute 'slope'"):
        run("Relu", [X], slope=0.5)
    with pytest.raises(NotImplementedError, match=r"MaxPool.*auto_pad='SIDEWAYS'"):
        run("MaxPool", [X], kernel_shape=[2, 2], auto_pad="SIDEWAYS")
    with pytest.raises(ValueError, match=r"Concat.*'axis' is missing"):
        run("Concat", [X, X])
    with pytest.raises((ValueError, NotImplementedError), match=r"Resize.*lanczos"):
        run("Resize", [X, None, F32([1, 1, 2, 2])], mode="lanczos")


def test_an_operator_we_lack_is_recorded():
    made, feeds = one_node("Det", [F32([[1, 2], [3, 4]])])
    with dnn.record() as calls:
        assert_near(InferenceSession(made).run(None, feeds), [np.array(-2, F32)])
    assert [(call.op, call.backend) for call in calls] == [("Det", "onnx.reference")]


@pytest.mark.parametrize("copies", [1, 5000])
def test_faults_of_other_runtimes(device, copies):
    nan, inf = np.nan, np.inf
    pool = {"kernel_shape": [2], "strides": [2]}
    for op, inputs, attrs, expected in [
        ("Relu", [[nan, -2, 3]], {}, [nan, 0, 3]),
        ("MaxPool", [[[nan, nan, -inf, -inf, 1, nan]]], pool, [[nan, -inf, nan]]),
        ("Softplus", [[-20, -60, 95]], {}, [2.0611537e-9, 8.7565109e-27, 95]),
        ("AveragePool", [[[2, 4, 9]]], pool | {"ceil_mode": 1, "count_include_pad": 1}, [[3, 9]]),
        ("LayerNormalization", [[50000, 50001, 50002], [1] * 3], {}, [-1.2247356, 0, 1.2247356]),
        ("Sub", [[[1], [5]], [[2, 3, 7]]], {}, [[-1, -2, -6], [3, 2, -2]]),
        ("MatMul", [np.ones((2, 0)), np.ones((0, 3))], {}, np.zeros((2, 3))),
    ]:
        with dnn.device(device):
            (y,) = run(op, [F32([inputs[0]] * copies), *map(F32, inputs[1:])], **attrs)
        slack = 1e-5 if (op, device) == ("Softplus", "onednn") else 0  # its declared tolerance
        np.testing.assert_allclose(y, F32([expected] * copies), 1e-6, slack, strict=True)
    with dnn.device(device):
        (y,) = run("ReduceSum", [np.ones((copies, 1000), dnn.bfloat16), [1]])
    assert y.dtype == dnn.bfloat16 and (y == 1000).all()


def test_a_mask_constant_saturates_in_bf16():
    text = "g (float[2] m) => (float[2] y) { a = Sub(one, m)  b = Mul(a, low)  y = Add(b, a) }"
    made = model(text, one=np.array(1, F32), low=np.array(np.finfo(F32).min))
    (y,) = InferenceSession(made, "bf16").run(None, {"m": F32([1, 0])})
    np.testing.assert_allclose(y, [0, -3.3895e38], 1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", dnn.bfloat16)])
def test_a_model_in_a_narrow_type(name, dtype):
    text = """g (T[N, 4, 8, 8] x) => (T[N, 6] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, k)
        b = BatchNormalization(a, v, v, v, v)
        c = Gelu(b)
        d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        e = Resize <mode = "linear"> (d, "", scales)
        f = GlobalAveragePool(e)
        g = Flatten(f)
        h = LayerNormalization(g, v, v)
        i = Gemm(h, w, v)
        y = Softmax(i)
    }"""
    weights = {"k": floats(6, 4, 3, 3) / 4, "v": np.abs(floats(6)) + 0.5, "w": floats(6, 6) / 8}
    weights, x = {key: w.astype(dtype) for key, w in weights.items()}, floats(3, 4, 8, 8)
    scales = F32([1, 1, 2, 2])
    narrow = InferenceSession(model(text.replace("T[", name + "["), 22, scales=scales, **weights))
    wide = model(
        text.replace("T[", "float["), 22, scales=scales, **{k: F32(w) for k, w in weights.items()}
    )
    (expected,) = assert_agrees(wide, {"x": x}).run(None, {"x": x})
    assert_near(narrow.run(None, {"x": x.astype(dtype)}), [expected.astype(dtype)], 0.02)
