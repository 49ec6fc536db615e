"""The bf16 modes round where the manual says, by PyTorch's account."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import LOWEST, drawn, named_model

from onednn_ops.bench import models
from onednn_ops.onnx import InferenceSession

MODES = ["bf16-weights", "bf16"]


def rounded(x):
    return torch.as_tensor(x).bfloat16().float()


def run(model, feeds, precision="bf16", keep=(), **options):
    return InferenceSession(model, precision=precision, keep_fp32=keep, **options).run(None, feeds)


def distance(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert a.shape == b.shape
    return np.linalg.norm(a - b) / np.linalg.norm(b)


BLOCK = {name: drawn(16, 16, seed=i, scale=0.25) for i, name in enumerate(["wq", "wk", "wv", "wo"])}
BLOCK |= {"w1": drawn(16, 32, scale=0.25), "w2": drawn(32, 16, scale=0.2), "b1": drawn(32)}
BLOCK |= {"g": drawn(16, seed=1), "b": drawn(16, seed=2), "bo": drawn(16, seed=3)}
TRANSFORMER = named_model(
    """(float[B, T, 16] x, float[B, 1, 1, T] mask) => (float[B, T, 16] y) {
    n = LayerNormalization(x, g, b)
    q = MatMul(n, wq)  q4 = Reshape(q, heads)  qt = Transpose<perm=[0,2,1,3]>(q4)
    k = MatMul(n, wk)  k4 = Reshape(k, heads)  kt = Transpose<perm=[0,2,3,1]>(k4)
    v = MatMul(n, wv)  v4 = Reshape(v, heads)  vt = Transpose<perm=[0,2,1,3]>(v4)
    off = Sub(one, mask)  bias = Mul(off, lowest)
    s = MatMul(qt, kt)  scaled = Mul(s, half)  masked = Add(scaled, bias)
    p = Softmax(masked)  a = MatMul(p, vt)
    at = Transpose<perm=[0,2,1,3]>(a)  a3 = Reshape(at, joined)
    o = MatMul(a3, wo)  ob = Add(o, bo)  r = Add(ob, x)
    m = LayerNormalization(r, g, b)
    h = MatMul(m, w1)  hb = Add(h, b1)  act = Gelu(hb)
    z = MatMul(act, w2)  y = Add(z, r) }""",
    **BLOCK,
    heads=[0, 0, 2, 8],
    joined=[0, 0, 16],
    one=1.0,
    half=0.5,
    lowest=LOWEST,
)
TOKENS = {"x": drawn(2, 5, 16), "mask": np.float32([[[[1] * 5]], [[[1, 1, 1, 0, 0]]]])}


def torch_transformer(step, weight):
    c = SimpleNamespace(**{name: torch.tensor(w) for name, w in BLOCK.items()})
    x, mask = map(torch.tensor, TOKENS.values())
    n = step("n", F.layer_norm(x, (16,), c.g, c.b))
    q, k, v = (
        step(name, n @ weight(name, w)).view(2, 5, 2, 8).transpose(1, 2)
        for name, w in zip("qkv", (c.wq, c.wk, c.wv), strict=True)
    )
    a = step("a", F.scaled_dot_product_attention(q, k, v, mask.bool(), scale=0.5))
    r = step("r", a.transpose(1, 2).reshape(2, 5, 16) @ weight("r", c.wo) + c.bo + x)
    m = step("m", F.layer_norm(r, (16,), c.g, c.b))
    return step("act", F.gelu(m @ weight("act", c.w1) + c.b1)) @ weight("y", c.w2) + r


NET = {"w1": drawn(8, 3, 3, 3, scale=0.2), "w2": drawn(8, 8, 3, 3, scale=0.1), "b2": drawn(8)}
NET |= {name: 1 + drawn(8, seed=i, scale=0.2) for i, name in enumerate(["g", "b", "mu", "var"])}
NET |= {"fc": drawn(10, 16), "fb": drawn(10)}
CONVOLUTIONAL = named_model(
    """(float[N, 3, 8, 8] x) => (float[N, 10] y) {
    c1 = Conv<pads=[1,1,1,1]>(x, w1)  bn = BatchNormalization(c1, g, b, mu, var)  a = Relu(bn)
    c2 = Conv<auto_pad="SAME_UPPER">(a, w2, b2)  sum = Add(c2, a)  r = Relu(sum)
    most = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    mean = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)
    both = Concat<axis=1>(most, mean)  pooled = GlobalAveragePool(both)
    flat = Flatten(pooled)  y = Gemm<transB=1>(flat, fc, fb) }""",
    **NET,
)
IMAGES = {"x": drawn(4, 3, 8, 8)}


def torch_convolutional(step, weight):
    c = SimpleNamespace(**{name: torch.tensor(w) for name, w in NET.items()})
    scale = c.g / torch.sqrt(c.var + 1e-5)
    folded = weight("a", c.w1 * scale[:, None, None, None])
    a = step("a", F.conv2d(torch.tensor(IMAGES["x"]), folded, c.b - c.mu * scale, padding=1).relu())
    r = step("r", (F.conv2d(a, weight("r", c.w2), c.b2, padding=1) + a).relu())
    pools = step("most", F.max_pool2d(r, 2)), step("mean", F.avg_pool2d(a, 2))
    pooled = step("pooled", step("both", torch.cat(pools, 1)).mean((2, 3)))
    return F.linear(pooled, weight("y", c.fc), c.fb)


NETWORKS = {
    "transformer": (TRANSFORMER, TOKENS, torch_transformer),
    "convolutional": (CONVOLUTIONAL, IMAGES, torch_convolutional),
}


def assert_matches_torch(network, mode, keep=(), step=None, **options):
    model, feeds, reference = NETWORKS[network]

    def rounding(on):
        return lambda name, x: rounded(x) if on and name != step else x

    expected = reference(rounding(mode == "bf16"), rounding(True))
    (y,) = run(model, feeds, mode, keep, **options)
    assert y.dtype == np.float32
    # Another order of summation may tip a rare value to the other side of a rounding.
    assert distance(y, expected) < 0.1 * distance(expected, reference(*[rounding(False)] * 2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("network", NETWORKS)
def test_modes_match_pytorch(network, mode, device):
    assert_matches_torch(network, mode, device=device)
    model, feeds, _ = NETWORKS[network]
    steps = InferenceSession(model, precision=mode, device=device).explain(feeds)
    products = [s for s in steps if s.op.startswith(("linear", "conv"))]
    assert products
    for step in products:
        assert step.backend == device or device == "auto"
        assert step.precision.split()[0] == ("bf16-weights" if step.name == "y" else mode)
        assert step.precision.split()[1] in ("(native)", "(emulated)")


FUSED = [("transformer", "a", node) for node in ["s", "scaled", "masked", "p", "a"]]
FUSED += [("transformer", "r", node) for node in ["o", "ob", "r"]]
FUSED += [("transformer", "act", node) for node in ["h", "hb", "act"]]
FUSED += [("convolutional", "a", node) for node in ["c1", "bn", "a"]]
FUSED += [("convolutional", "r", node) for node in ["c2", "sum", "r"]]


@pytest.mark.parametrize(("network", "step", "node"), FUSED)
def test_keeping_any_node_keeps_its_whole_step(network, step, node):
    assert_matches_torch(network, "bf16", [node], step)


@pytest.mark.parametrize("node", ["product", "biased", "act"])
def test_a_step_that_only_shapes_can_fuse_is_kept_whole(node, device):
    w, x = drawn(8, 8), drawn(2, 3, 8)
    model = named_model(
        """(float[B, T, 8] x) => (float[B, T, 8] y) {
        size = Shape(x)  flat = Reshape(x, rows)  product = MatMul(flat, w)
        back = Reshape(product, size)  biased = Add(back, one)
        act = Relu(biased)  y = Neg(act) }""",
        w=w,
        rows=[-1, 8],
        one=np.ones(8, np.float32),
    )
    (y,) = run(model, {"x": x}, keep=[node], device=device)
    assert distance(y, -np.maximum(x @ w + 1, 0)) < 1e-6


@pytest.mark.parametrize("network", NETWORKS)
def test_keeping_every_node_is_fp32(network):
    model, feeds, _ = NETWORKS[network]
    everything = [node.name for node in model.graph.node]
    np.testing.assert_array_equal(run(model, feeds, keep=everything), run(model, feeds, "fp32"))


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("product", ["x, w", "w, x"])
def test_weights_are_rounded_on_either_side_and_with_the_passes_off(product, level):
    x, w = drawn(8, 8), drawn(8, 8, seed=1)
    model = named_model(f"(float[8, 8] x) => (float[8, 8] y) {{ y = MatMul({product}) }}", w=w)
    options = SimpleNamespace(intra_op_num_threads=0, graph_optimization_level=level)
    (y,) = run(model, {"x": x}, "bf16-weights", sess_options=options)
    narrow = rounded(w).numpy()
    assert distance(y, x @ narrow if product == "x, w" else narrow @ x) < 1e-6


@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_mask_constant_saturates(repeats, device):
    text = "(float[N] x) => (float[N] y) { off = Sub(one, x)  m = Mul(off, lowest) %s }"
    feeds, expected = {"x": np.float32([1, 0] * repeats)}, np.float32([-0.0, -3.3895314e38])
    model = named_model(text % "n = Mul(m, one) y = Mul(n, one)", one=1.0, lowest=LOWEST)
    for keep in ([], ["m"]):
        (y,) = run(model, feeds, keep=keep, device=device)
        assert y.tobytes() == np.tile(expected, repeats).tobytes()
    assert run(model, feeds, keep=["m", "n", "y"], device=device)[0][1] == LOWEST


def test_two_masks_that_overflow_together_give_no_nan(device):
    model = named_model(
        """(float[3, 3] x, float[3] pad) => (float[3, 3] y) {
        padding = Mul(pad, lowest)  a = Add(x, causal)  b = Add(a, padding)  y = Softmax(b) }""",
        lowest=LOWEST,
        causal=np.triu(np.full((3, 3), LOWEST), 1),
    )
    feeds = {"x": drawn(3, 3), "pad": np.float32([1, 0, 1])}
    assert distance(run(model, feeds, device=device), run(model, feeds, "fp32")) < 0.01


def test_outputs_keep_their_dtype_and_are_not_rounded(device):
    model = named_model(
        """(float[2, 3] x) => (float[3, 2] y, float16[2, 3] h, int64[2, 1] i) {
        a = Add(x, x)  b = Mul(a, x)  y = Transpose(b)  h = Cast<to=10>(a)
        i = ArgMax<axis=1>(x) }"""
    )
    x = drawn(2, 3)
    y, h, i = run(model, {"x": x}, device=device)
    np.testing.assert_array_equal(y, (rounded(x + x).numpy() * x).T, strict=True)
    np.testing.assert_array_equal(h, rounded(x + x).half().numpy(), strict=True)
    np.testing.assert_array_equal(i, x.argmax(1)[:, None], strict=True)


@pytest.mark.parametrize(("keep", "total"), [([], 256), (["y"], 300), (["next"], 300)])
def test_a_loop_rounds_its_state_on_every_trip(keep, total, device):
    model = named_model(
        """(float[1] x) => (float[1] y) { y = Loop(trips, , x) <body = b
        (int64 i, bool c, float[1] s) => (bool d, float[1] next) {
            d = Identity(c)  next = Add(s, one) }> }""",
        trips=300,
        one=1.0,
    )
    assert run(model, {"x": np.float32([0])}, keep=keep, device=device) == [total]


@pytest.mark.parametrize("is_output", [True, False])
def test_a_branch_follows_the_mode(is_output, device):
    x, w = drawn(4, 8), drawn(8, 8)
    model = named_model(
        """(float[4, 8] x, bool c) => (float[4, 8] y) { z = If(c) <
        then_branch = t () => (float[4, 8] b) { a = MatMul(x, w)  b = Mul(a, x) },
        else_branch = e () => (float[4, 8] n) { n = Neg(x) }>  y = %s(z) }"""
        % ("Identity" if is_output else "Abs"),
        w=w,
    )
    feeds = {"x": x, "c": np.array(True)}
    b = rounded(torch.tensor(x) @ rounded(w)) * torch.tensor(x)
    assert (
        distance(run(model, feeds, device=device)[0], b if is_output else rounded(b).abs()) < 1e-6
    )
    (kept,) = run(model, feeds, keep=["z"], device=device)
    assert distance(abs(kept), abs(x @ w * x)) < 1e-6


@pytest.mark.parametrize(
    "loop",
    [
        "every, y = RNN<hidden_size = 8>(a, turn, turn)",
        "y = Scan<num_scan_inputs = 1, body = b (r) => (n) { n = Neg(r) }>(a)",
    ],
)
def test_what_a_loop_only_counts_is_still_rounded(loop):
    text = f"(float[T, 1, 8] x) => (y) {{ a = MatMul(x, w)  {loop} }}"
    model = named_model(text, w=drawn(8, 8), turn=drawn(1, 8, 8))
    steps = InferenceSession(model, precision="bf16").explain({"x": drawn(5, 1, 8)})
    assert (steps[0].name, steps[0].precision.split()[0]) == ("a", "bf16")


def padded(name):
    feeds = models.feeds(name, batch=3, length=12)
    feeds["attention_mask"][1, 4:] = feeds["attention_mask"][2, 9:] = 0
    return feeds


def test_minilm_survives_padding_with_half_the_weights():
    feeds, pooled, memory = padded("minilm"), [], []
    for precision in ("fp32", "bf16"):
        session = InferenceSession(models.path("minilm"), precision=precision)
        (y,) = session.run(None, feeds)
        assert np.isfinite(y).all()
        pooled.append(torch.tensor((y * feeds["attention_mask"][..., None]).sum(1)))
        memory.append(session._latest.weight_bytes)
    assert 0.999 < F.cosine_similarity(*pooled).min() < 1
    assert memory[1] <= 0.51 * memory[0]


@pytest.mark.skipif(not os.environ.get("ONEDNN_OPS_HEAVY_MODELS"), reason="needs exporting")
@pytest.mark.parametrize("exporter", models.EXPORTERS)
def test_causal_masks_give_no_nan(exporter):
    feeds, path = padded("distilgpt2"), models.path("distilgpt2", exporter)
    feeds["attention_mask"][0, :3] = 0
    (y,) = run(path, feeds)
    assert np.isfinite(y).all()
    real = feeds["attention_mask"] == 1
    assert distance(y[real], run(path, feeds, "fp32")[0][real]) < 0.05
