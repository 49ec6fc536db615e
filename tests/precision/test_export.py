import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper, parser

from onednn_ops.bench import models
from onednn_ops.onnx import InferenceSession
from onednn_ops.precision import editing
from onednn_ops.precision.export import export_mix

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def build(text, opset=17, **weights):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "own" : 1]>'
    model = parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def dense(opset):
    """Unnamed nodes, a duplicate, a chain, and weights that three products share."""
    text = """g (float[n, 32] x) => (float[n, 32] y, float[n, 32] early) {
        a = MatMul(x, w)  b = Add(a, bias)  c = Relu(b)
        d = Gemm<transB = 1>(c, w, bias)
        s = Sin(d)  twin = Sin(d)  e = Mul(s, x)  f = Sub(e, twin)
        early = Softmax<axis = 1>(f)
        t = Transpose(v)  g = MatMul(early, t)  h = Mul(g, g)  y = MatMul(h, w)
    }"""
    model = build(text, opset, w=normal(32, 32) / 6, v=normal(32, 32), bias=normal(32))
    return model, {"x": normal(5, 32)}


def convolutional():
    text = """g (float[n, 8, 6, 6] x) => (float[n, 8, 1, 1] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = BatchNormalization(a, scale, shift, mean, var)
        c = Mul(gain, b)  d = Add(c, x)  e = Relu(d)
        f = Conv(e, w, shift)  g = MaxPool<kernel_shape = [2, 2]>(f)  y = GlobalAveragePool(g)
    }"""
    vectors = {name: normal(8) ** 2 + 0.5 for name in ("scale", "shift", "mean", "var")}
    model = build(text, w=normal(8, 8, 3, 3), gain=normal(8, 1, 1), **vectors)
    return model, {"x": normal(2, 8, 6, 6)}


def with_functions():
    text = """g (float[n, 32] x) => (float[n, 32] y) { a = own.F(x, w)  y = own.F(a, w) }
    <domain: "own", opset_import: ["" : 17]>
    F (p, q) => (r) { m = MatMul(p, q)  s = Sin(m)  r = Mul(s, p) }"""
    return build(text, w=normal(32, 32)), {"x": normal(5, 32)}


def contraction():
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        a = Einsum<equation = "nk,mk->nm">(x, w)  b = CumSum(a, axis)  y = Sin(b) }"""
    return build(text, w=normal(32, 32), axis=np.array(1)), {"x": normal(5, 32)}


def distance(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs])


def runs_of(path, feeds):
    onnx.checker.check_model(path, full_check=True)
    peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return peer.run(None, feeds), InferenceSession(path).run(None, feeds)


def check(model, feeds, path, precision, kept=(), closer=20):
    export_mix(model, path, precision, kept, feeds)
    mixed = InferenceSession(model, precision=precision, keep_fp32=kept).run(None, feeds)
    gap = distance(InferenceSession(model).run(None, feeds), mixed)
    for outputs in runs_of(path, feeds):
        assert distance(outputs, mixed) < gap / closer
    return onnx.load(path)


@pytest.mark.parametrize("precision", ["bf16", "bf16-weights", "fp16"])
@pytest.mark.parametrize(
    ("case", "kept"),
    [
        (dense(17), []),
        (dense(9), []),
        (dense(17), ["Add_b", "Mul_e"]),
        (convolutional(), []),
        (convolutional(), ["BatchNormalization_b"]),
        (contraction(), []),
        (with_functions(), []),
        (with_functions(), ["F_a/MatMul_m"]),
    ],
)
def test_the_export_reproduces_the_mix(tmp_path, case, kept, precision):
    check(*case, tmp_path / "mix.onnx", precision, kept)


@pytest.mark.parametrize(("kept", "wide"), [([], 0), (["Gemm_d"], 1)])
def test_shared_weights_are_stored_once_in_each_precision(tmp_path, kept, wide):
    exported = check(*dense(17), tmp_path / "mix.onnx", "bf16", kept)
    kinds = [t.data_type for t in exported.graph.initializer if len(t.dims) == 2]
    assert (kinds.count(TensorProto.BFLOAT16), kinds.count(TensorProto.FLOAT)) == (2, wide)


@pytest.mark.parametrize(
    "constant",
    [
        "low = Constant<value = float {-3.4028234e38}>()",
        "low = Constant<value_float = -3.4028234e38>()",
        "s = Shape(x)  low = ConstantOfShape<value = float[1] {-3.4028234e38}>(s)",
    ],
)
def test_constants_saturate(tmp_path, constant):
    model = build(f"g (float[n] x) => (float[n] y) {{ {constant}  a = Mul(x, low)  y = Neg(a) }}")
    export_mix(model, tmp_path / "mix.onnx")
    for (y,) in runs_of(tmp_path / "mix.onnx", {"x": np.float32([0, 1])}):
        assert y.tolist() == [0, 255 * 2.0**120]


def test_external_data_is_taken_in(tmp_path):
    model, feeds = dense(17)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "elsewhere").mkdir()
    check(tmp_path / "m.onnx", feeds, tmp_path / "elsewhere/mix.onnx", "bf16", ["Gemm_d"])


def test_subgraphs_stay_in_fp32_with_a_warning(tmp_path):
    model = build("""g (float[n] x, bool c) => (float[n] y) { a = Sin(x)
        y = If(c) <then_branch = t () => (float[n] p) { p = Neg(a) },
                   else_branch = e () => (float[n] q) { q = Abs(a) }> }""")
    with pytest.warns(UserWarning, match="subgraphs of 'If_y' stay in fp32"):
        check(model, {"x": normal(9), "c": np.array(True)}, tmp_path / "mix.onnx", "bf16")


def test_a_refusal_leaves_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "mix.onnx").write_bytes(b"old")
    with pytest.raises(ValueError, match="no node named 'absent'"):
        export_mix(dense(17)[0], path, "bf16", ["absent"])
    with pytest.raises(ValueError, match="one of bf16-weights, bf16, fp16, got 'fp8'"):
        export_mix(dense(17)[0], path, "fp8")
    monkeypatch.setattr(editing, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="an ONNX file holds 2 GB"):
        export_mix(InferenceSession(dense(17)[0]), path)
    assert path.read_bytes() == b"old"


@pytest.mark.slow
def test_minilm(tmp_path):
    source, path = models.path("minilm"), tmp_path / "mix.onnx"
    feeds = models.feeds("minilm", batch=2, length=12)
    feeds["attention_mask"][1, 7:] = 0
    check(source, feeds, path, "bf16-weights", closer=100)
    assert path.stat().st_size < 0.8 * source.stat().st_size  # the embeddings are half of it

    # A last-bit difference flips a few roundings, and each layer multiplies those: after six, two
    # right runs are nearly as far apart as from fp32. So the first layer is what can be compared.
    model = onnx.load(source)
    model.graph.output[0].name = "/encoder/layer.0/output/LayerNorm/Add_1_output_0"
    check(model, feeds, path, "bf16", closer=4)
    export_mix(source, path, "bf16", feeds=feeds)
    exact = InferenceSession(source).run(None, feeds)
    for outputs in runs_of(path, feeds):
        assert 0.003 < distance(outputs, exact) < 0.02
