"""int8 operators and files: against exact sums, onnx.reference and onnxruntime."""

import logging

import numpy as np
import onnx
import pytest
import torch
from building import assert_ended_on, assert_near, floats, model, one_node, peer
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization as tools

import onednn_ops as dnn
from onednn_ops.bench import models
from onednn_ops.cli import divergence
from onednn_ops.cli.main import main
from onednn_ops.onnx import InferenceSession

F32, U8, I8 = np.float32, np.uint8, np.int8
MS = {"domain": "com.microsoft"}


def integers(rng, shape, dtype, shift=0):
    """Each `shift` halves their spread round the middle of the dtype."""
    values = rng.integers(-128, 128, shape) >> shift
    return np.asarray(values + 128 * (dtype == U8)).astype(dtype)


def run(made, feeds):
    return InferenceSession(made).run(None, feeds)


def assert_within_a_step(ours, theirs, share=0.02):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind == "f":
            assert_near([a], [b])
        else:
            assert abs(a.astype(int) - b).max() <= 1
            assert (a != b).mean() <= share


def agrees(*args, share=0.02, **attrs):
    made, feeds = one_node(*args, **attrs)
    session = InferenceSession(made)
    assert_within_a_step(session.run(None, feeds), peer(made).run(None, feeds), share)
    assert {step.backend for step in session.explain()} <= {"native", "onednn"}


def sums(op, x, w, x_zero, w_zero, device, **attrs):
    made, feeds = one_node(op, [x, w, x_zero, w_zero], **attrs)
    session = InferenceSession(made, device=device)
    (y,) = session.run(None, feeds)
    refused = device == "onednn" and (w.dtype == U8 or w_zero.any())
    assert_ended_on("numpy" if refused else device, session)
    return y


@pytest.mark.parametrize("seed", range(24))
def test_sums_of_products_are_exact(seed, device):
    rng = np.random.default_rng(seed)
    m, k, n = (int(rng.choice(sizes)) for sizes in ([1, 5, 50], [1, 7, 64, 777], [1, 17, 64, 200]))
    x_type, w_type = rng.choice([U8, I8]), rng.choice([U8, I8, I8])
    x, w = integers(rng, (2, m, k), x_type), integers(rng, (k, n), w_type, seed % 3)
    x_zero = integers(rng, (), x_type)
    w_zero = integers(rng, [(), (n,)][seed % 2], w_type) * w_type(seed % 4 < 2)
    y = sums("MatMulInteger", x, w, x_zero, w_zero, device)
    np.testing.assert_array_equal(y, (x.astype(int) - x_zero) @ (w.astype(int) - w_zero))
    assert y.dtype == np.int32


@pytest.mark.parametrize("weight", [127, -128, 64, 65, -64, -65, 32, 33, -33])
@pytest.mark.parametrize("terms", [64, 30_001])
def test_the_largest_sums_do_not_saturate(weight, terms, device):
    x, w = np.full((7, terms), 255, U8), np.full((terms, 64), weight, I8)
    made, feeds = one_node("MatMulInteger", [x, w])
    session = InferenceSession(made, device=device)
    assert (session.run(None, feeds)[0] == 255 * weight * terms).all()
    assert_ended_on("numpy" if device == "onednn" and terms > 64 else device, session)
    if terms == 64 and device != "auto":
        assert [step.backend for step in session.explain()] == [device]


@pytest.mark.parametrize("seed", range(30))
def test_sums_of_convolutions_are_exact(seed, device):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, int(rng.choice([1, 1, 2, 11]))
    inputs, outputs = (1, 1) if groups == 11 else rng.choice([1, 3, 8, 20, 70], 2)
    kernel, strides, dilations = rng.integers(1, [[4], [3], [3]], (3, rank)).tolist()
    attrs = {"strides": strides, "dilations": dilations, "group": groups}
    attrs["pads"] = rng.integers(0, 3, 2 * rank).tolist()
    x_type, w_type = rng.choice([U8, I8]), rng.choice([U8, I8, I8])
    x = integers(rng, (2, groups * inputs, *rng.integers(5, 9, rank)), x_type)
    w = integers(rng, (groups * outputs, inputs, *kernel), w_type, seed % 3)
    zeros = integers(rng, (), x_type), integers(rng, len(w), w_type) * w_type(seed % 2)
    y = sums("ConvInteger", x, w, *zeros, device, **attrs)

    centred = x.astype(float) - zeros[0], (w.astype(float).T - zeros[1]).T
    pads = [attrs["pads"][axis + rank * end] for axis in reversed(range(rank)) for end in (0, 1)]
    padded = torch.nn.functional.pad(torch.from_numpy(centred[0]), pads)
    conv = getattr(torch, f"conv{rank}d")
    expected = conv(padded, torch.from_numpy(centred[1]), None, strides, 0, dilations, groups)
    np.testing.assert_array_equal(y, expected)


def test_operands_that_both_change_and_a_zero_point_for_each_row():
    rng = np.random.default_rng(0)
    a, b = integers(rng, (3, 4, 600), U8), integers(rng, (3, 600, 5), I8)
    zeros = integers(rng, (3, 4, 1), U8), integers(rng, (3, 1, 5), I8)
    (y,) = run(*one_node("MatMulInteger", [a, b, *zeros], fed=2))
    np.testing.assert_array_equal(y, (a.astype(int) - zeros[0]) @ (b.astype(int) - zeros[1]))


@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize("by_output", [False, True])
def test_qlinear_products(kind, by_output):
    """The weights are small, since onnxruntime's own sums would saturate."""
    rng = np.random.default_rng(1)
    w_scale = F32(rng.uniform(0.01, 0.02, 24 if by_output else ()))
    grids = (F32(0.03), kind(9)), (w_scale, np.zeros_like(w_scale, I8)), (F32(0.2), kind(40))

    def inputs(x, w):
        return [integers(rng, x, kind), *grids[0], integers(rng, w, I8, 2), *grids[1]]

    bias = rng.integers(-9999, 9999, 24).astype(np.int32)
    agrees("QLinearMatMul", [*inputs((2, 9, 50), (50, 24)), *grids[2]])
    agrees("QLinearConv", [*inputs((2, 6, 9, 9), (24, 6, 3, 3)), *grids[2], bias], pads=[1] * 4)
    agrees("QLinearConv", [*inputs((1, 24, 9, 9), (24, 1, 3, 3)), *grids[2], bias], group=24)
    agrees("QLinearConv", [*inputs((1, 1, 4), (24, 1, 1)), *grids[2]])
    agrees("QGemm", [*inputs((9, 50), (24, 50)), bias, *grids[2]], transB=1, alpha=0.5, **MS)
    agrees("QGemm", [*inputs((50, 9), (50, 24)), bias[None]], transA=1, **MS)


@pytest.mark.parametrize("kind", [U8, I8])
def test_other_qlinear_operators(kind):
    rng = np.random.default_rng(2)
    a = [integers(rng, (2, 5, 8, 9), kind), F32(0.031), kind(9)]
    b = [integers(rng, (2, 5, 8, 9), kind), F32(0.017), kind(70)]
    row, out = [integers(rng, 9, kind), F32(0.0213), kind(3)], [F32(0.0437), kind(20)]
    unit = [F32(1 / 256), kind(np.iinfo(kind).min)]
    for other in b, row:
        agrees("QLinearAdd", [*a, *other, *out], **MS)
        agrees("QLinearMul", [*a, *other, *out], **MS)
    agrees("QLinearSigmoid", [*a, *unit], **MS)
    agrees("QLinearLeakyRelu", [*a, *out], alpha=0.3, **MS)
    for last in 0, 1:
        agrees("QLinearGlobalAveragePool", [*a, *out], channels_last=last, share=0.1, **MS)
        window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
        agrees("QLinearAveragePool", [*a, *out], channels_last=last, **window, **MS)
    agrees("QLinearConcat", [*out, *a, *b], fed=3, axis=1, **MS)
    agrees("QLinearWhere", [rng.random(9) < 0.5, *a, *b, *out], fed=2, **MS)
    agrees("MaxPool", a[:1], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for opset, axis in (13, 1), (13, -1), (11, 2):
        made, feeds = one_node("QLinearSoftmax", [*a, *unit], axis=axis, **MS)
        made.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
        assert_within_a_step(run(made, feeds), peer(made).run(None, feeds))


def test_dynamic_operators():
    rng = np.random.default_rng(3)
    x, w = floats(2, 7, 32), integers(rng, (32, 96), I8, 2)
    scale, bias = F32(rng.uniform(0.001, 0.01, 96)), floats(96)
    for values in x, abs(x), -abs(x), 0 * x, floats(300, 301):
        agrees("DynamicQuantizeLinear", [values], outputs=3, share=0)
    agrees("DynamicQuantizeMatMul", [x, w, scale, None, bias], **MS)
    q, zeros = integers(rng, x.shape, U8), [U8(120), np.zeros(96, I8)]
    agrees("MatMulIntegerToFloat", [q, w, F32(0.02), scale, *zeros, bias], **MS)
    agrees(
        "QAttention", [q, w, bias, F32(0.02), scale, np.int32([7, 4]), *zeros], num_heads=4, **MS
    )


def test_nan_in_a_dynamic_input_is_not_lost():
    x = floats(300, 301)
    x[200, 7] = np.nan
    assert np.isnan(run(*one_node("DynamicQuantizeLinear", [x], outputs=3))[1])


def test_quantised_embeddings():
    rng = np.random.default_rng(4)
    ids = rng.integers(0, 9, (2, 5)).astype(np.int32)
    tables = [integers(rng, shape, U8) for shape in [(9, 16), (6, 16), (2, 16), (16,), (16,)]]
    grids = [*F32([0.01, 0.02, 0.03, 0.01, 0.005]), *U8([128, 100, 140, 0, 128])]
    agrees(
        "QEmbedLayerNormalization", [ids, ids % 2, *tables, 1 + 0 * ids, *grids], outputs=2, **MS
    )


def distance(ours, truth):
    return np.linalg.norm(ours - truth) / np.linalg.norm(truth)


def quantised(made, folder, feeds=None, **options):
    """As onnxruntime's quantiser writes it: statically if there are `feeds`."""

    class Reader(tools.CalibrationDataReader):
        def get_next(self, waiting=[feeds]):  # noqa: B006
            return waiting.pop() if waiting else None

    onnx.save(made, source := folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        if feeds:
            tools.quantize_static(source, folder / "int8.onnx", Reader(), **options)
        else:
            tools.quantize_dynamic(source, folder / "int8.onnx", **options)
    finally:
        logging.disable(logging.NOTSET)
    return folder / "int8.onnx"


def test_a_dynamically_quantised_lstm(tmp_path):
    weights = {"w": floats(2, 64, 20) / 4, "r": floats(2, 64, 16) / 4, "b": floats(2, 128)}
    text = """g (float[9,3,20] x) => (float[9,2,3,16] y)
        { y = LSTM<hidden_size=16, direction="bidirectional">(x, w, r, b) }"""
    made, feeds = model(text, **weights), {"x": floats(9, 3, 20)}
    (truth,) = peer(made).run(None, feeds)
    for per_channel in False, True:
        path = quantised(made, tmp_path, per_channel=per_channel, reduce_range=True)
        assert "DynamicQuantizeLSTM" in [node.op_type for node in onnx.load(path).graph.node]
        theirs = distance(peer(path).run(None, feeds)[0], truth)
        assert distance(run(path, feeds)[0], truth) <= 1.05 * theirs < 0.05


NETWORK = """g (float[N,3,20,20] x) => (float[N,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, stem, b) r = Relu(a)
    p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
    d = Conv<pads=[1,1,1,1], group=32>(p, depthwise, b) e = Clip(d, low, high)
    f = Conv(e, pointwise, b) s = Add(f, p) t = Relu(s)
    c = Concat<axis=1>(t, p) m = GlobalAveragePool(c) v = Flatten(m)
    y = Gemm<transB=1>(v, head, offset) }"""
STATIC = {
    "pairs": {},
    "pairs, by channel": {"per_channel": True, "activation_type": tools.QuantType.QUInt8},
    "pairs, symmetric": {"extra_options": {"ActivationSymmetric": True}},
    "operators": {
        "quant_format": tools.QuantFormat.QOperator,
        "activation_type": tools.QuantType.QUInt8,
    },
    "operators, unsigned": {
        "quant_format": tools.QuantFormat.QOperator,
        "activation_type": tools.QuantType.QUInt8,
        "weight_type": tools.QuantType.QUInt8,
    },
}


def network():
    shapes = {"stem": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "pointwise": (32, 32, 1, 1)}
    shapes |= {"b": (32,), "head": (10, 64), "offset": (10,)}
    weights = {name: floats(*shape) / 4 for name, shape in shapes.items()}
    return model(NETWORK, low=np.array(0, F32), high=np.array(6, F32), **weights)


@pytest.mark.parametrize("form", [*STATIC, "dynamic"])
def test_a_quantised_network_stays_in_integers(form, device, tmp_path):
    made, feeds = network(), {"x": floats(8, 3, 20, 20)}
    how = (
        {"feeds": feeds, **STATIC[form]}
        if form in STATIC
        else {"weight_type": tools.QuantType.QUInt8}
    )
    path = quantised(made, tmp_path, **how)
    session, (truth,) = InferenceSession(path, device=device), peer(made).run(None, feeds)
    (y,) = session.run(None, feeds)
    assert distance(y, truth) <= 1.1 * distance(peer(path).run(None, feeds)[0], truth)
    steps = session.explain()
    products = [step for step in steps if step.precision == "int8" and "integer_" in step.op]
    assert len(products) == 4
    assert not any("add" in step.op.split("+") for step in steps)
    if device in ("auto", "native"):
        assert {step.backend for step in steps} <= {"native", "onednn"}
    if device == "onednn" and form not in ("dynamic", "operators, unsigned"):
        assert {step.backend for step in products} == {"onednn"}
    elif device in ("onednn", "numpy"):
        assert {step.backend for step in products} == {"numpy"}


def test_auto_gives_onednn_a_plain_layer_where_it_has_avx512_vnni():
    info, rng = dnn.info(), np.random.default_rng(0)
    if not info["onednn"] or info["kernels"] != "avx2":
        pytest.skip("the choice is between oneDNN and our x86 kernels")
    text = """g (uint8[1,32,14,14] x) => (uint8[1,64,14,14] y)
        { y = QLinearConv(x, scale, zero, w, scale, w_zero, scale, zero) }"""
    grids = {"scale": np.array(2**-9, F32), "zero": np.array(120, U8), "w_zero": np.array(0, I8)}
    made = model(text, w=integers(rng, (64, 32, 1, 1), I8, 1), **grids)
    session, feeds = (
        InferenceSession(made, device="auto"),
        {"x": integers(rng, (1, 32, 14, 14), U8)},
    )
    np.testing.assert_array_equal(session.run(None, feeds), peer(made).run(None, feeds))
    (backend,) = (each.backend for each in session.explain() if "integer_conv" in each.op)
    isa = info["onednn"]["isa"]
    assert backend == ("onednn" if isa.startswith(("avx512_core_", "avx10")) else "native")


@pytest.mark.parametrize("form", ["pairs", "pairs, by channel", "pairs, symmetric"])
def test_fused_pairs_mean_what_they_say(form, tmp_path):
    feeds = {"x": floats(8, 3, 20, 20)}
    made = onnx.load(quantised(network(), tmp_path, feeds, **STATIC[form]))
    made = onnx.version_converter.convert_version(made, 21)
    (expected,) = ReferenceEvaluator(made).run(None, feeds)
    step = np.diff(np.unique(expected)).min()
    assert abs(run(made, feeds)[0] - expected).max() <= 1.01 * step


def test_minilm_is_as_near_to_fp32_as_in_onnxruntime_and_a_quarter_the_size():
    path, feeds = models.path("minilm-int8"), models.feeds("minilm", batch=4, length=24)
    session, (truth, *_) = InferenceSession(path), peer(models.path("minilm")).run(None, feeds)
    theirs = distance(peer(path).run(None, feeds)[0], truth)
    assert distance(session.run(None, feeds)[0], truth) <= 1.05 * theirs
    assert sum(step.precision == "int8" for step in session.explain()) == 36
    assert {step.backend for step in session.explain()} <= {"native", "onednn"}
    weights = session._usual[0].weights()
    assert sum(w.nbytes for w in weights) < 1.05 * sum(w.size for w in weights)


def test_a_table_is_widened_only_where_it_is_read():
    rng = np.random.default_rng(5)
    table, scales = integers(rng, (1000, 64), I8), floats(1000)
    text = "g (int64[N] i) => (y) { t = DequantizeLinear<axis=0>(table, scales) y = Gather(t, i) }"
    session, ids = InferenceSession(model(text, table=table, scales=scales)), np.array([3, -1, 3])
    np.testing.assert_array_equal(session.run(None, {"i": ids})[0], table[ids] * scales[ids, None])
    assert [step.op for step in session.explain()] == ["take", "take", "dequantise"]


X, W = np.ones((2, 8), U8), np.ones((8, 6), I8)
IMAGE, FILTERS, ONE = np.ones((1, 2, 4, 4), U8), np.ones((6, 2, 1, 1), I8), F32(1)
MISFITS = [
    ("DequantizeLinear", [X, np.ones(5, F32)], {}, r"scale of shape \(5,\) does not fit axis 1"),
    ("DequantizeLinear", [X, np.ones(8, F32), np.ones(3, U8)], {}, r"zero point of shape \(3,\)"),
    ("DequantizeLinear", [X, np.ones((2, 3), F32)], {"block_size": 4}, "in blocks of 4"),
    ("QuantizeLinear", [F32(X), np.ones((2, 2), F32)], {"block_size": -4}, "block_size .* -4"),
    ("QuantizeLinear", [F32(X), np.ones(2, F32)], {}, r"scale of shape \(2,\)"),
    ("MatMulInteger", [X, W, U8(0), np.ones(4, I8)], {}, r"B's zero point of shape \(4,\)"),
    ("MatMulInteger", [X, W, np.ones(3, U8)], {}, r"A's zero point of shape \(3,\)"),
    ("MatMulInteger", [X, W[:7]], {}, r"\(2, 8\) and \(7, 6\)"),
    ("ConvInteger", [IMAGE, FILTERS, U8(0), np.ones(5, I8)], {}, r"shape \(5,\) does not fit 6"),
    ("ConvInteger", [IMAGE, FILTERS, np.ones(2, U8)], {}, r"one zero point, got shape \(2,\)"),
    (
        "QLinearConv",
        [IMAGE, ONE, U8(0), FILTERS, np.ones(5, F32), I8(0), ONE, U8(0)],
        {},
        r"scale of shape \(5,\)",
    ),
    (
        "QLinearMatMul",
        [X, ONE, U8(0), W, np.ones(5, F32), I8(0), ONE, U8(0)],
        {},
        r"B's scale of shape \(5,\)",
    ),
    (
        "QLinearAdd",
        [X, np.ones(8, F32), U8(0), X, ONE, U8(0), ONE, U8(0)],
        MS,
        r"one number, got shape \(8,\)",
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "message"), MISFITS)
def test_what_does_not_fit_is_a_clear_error(op, inputs, attrs, message):
    with pytest.raises(ValueError, match=f"{op}.*{message}"):
        run(*one_node(op, inputs, 21, **attrs))


def test_the_check_allows_for_ties_only_once_a_model_has_rounded():
    assert main(["run", str(models.path("minilm-int8")), "--check", "--json"]) == 0
    session, feeds = InferenceSession(models.path("minilm-int8")), models.feeds("minilm", 1, 8)
    allowed = [each.tolerance for each in divergence.compare(session, session, feeds, None)]
    assert (allowed[0], allowed[-1]) == (1e-4, 0.25)
    assert allowed == sorted(allowed)
