"""fp16, fp8 and every-op bf16 round where the manual says, by PyTorch's account."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from generators.programs import compiled, random_program
from small_models import LOWEST, drawn, named_model
from test_modes import BLOCK, IMAGES, NET, NETWORKS, TOKENS, TRANSFORMER, distance, run
from torch import nn

import onednn_ops as dnn
from onednn_ops.compiler.passes.rounding import PRECISIONS
from onednn_ops.onnx import InferenceSession
from onednn_ops.ops.rounding import ROUND_FP8

EVERY_OP = "bf16-every-op"


def halved(x):
    return torch.as_tensor(x).half().float()


def in_fp8(x):
    x = torch.as_tensor(x)
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def assert_products_ran_on(device, session, feeds, label):
    products = [s for s in session.explain(feeds) if s.op.startswith(("linear", "conv", "matmul"))]
    assert products
    for step in products:
        assert step.backend == device or device == "auto"
        assert step.precision.startswith(label)


@pytest.mark.parametrize("network", NETWORKS)
def test_fp16_has_the_rounding_points_of_bf16(network, device):
    model, feeds, reference = NETWORKS[network]
    expected = reference(*[lambda name, x: halved(x)] * 2)
    session = InferenceSession(model, precision="fp16", device=device)
    (y,) = session.run(None, feeds)
    assert y.dtype == np.float32
    assert distance(y, expected) < 0.2 * distance(expected, reference(*[lambda name, x: x] * 2))
    assert_products_ran_on(device, session, feeds, "fp16")


def test_fp16_overflows_where_bf16_does_not_and_only_masks_saturate(device):
    model = named_model(
        "(float[N] x) => (float[N] y) { a = Mul(x, big)  b = Div(a, big)  y = Add(b, mask) }",
        big=1e5,
        mask=np.float32([0, 0, LOWEST]),
    )
    feeds = {"x": np.float32([0.5, 1, 0])}
    (y,) = run(model, feeds, "fp16", device=device)
    np.testing.assert_array_equal(y, [halved(halved(5e4) / 1e5), np.inf, -65504])
    assert np.isfinite(run(model, feeds, "bf16", device=device)).all()


@pytest.mark.parametrize("seed", range(4))
def test_fp8_rounds_as_pytorch_does(seed, device):
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    ties = (grid[1:] + grid[:-1]) / 2
    near = [grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    edges = np.concatenate([*near, *(-x for x in near)])
    for x in edges * np.float32(2.0 ** (7 * seed - 14)), drawn(50, 70, seed=seed) ** 3:
        with dnn.device("numpy" if device == "numpy" else "native"), dnn.record() as calls:
            y = ROUND_FP8(x)
        assert calls[0].backend == ("numpy" if device == "numpy" else "native")
        np.testing.assert_array_equal(y, in_fp8(x))


@pytest.mark.parametrize("x", [[0, 0], [1, np.inf, -np.inf, np.nan], [3e38, -3e38], [1e-42], []])
def test_fp8_keeps_what_has_no_scale(x, device):
    x = np.float32(x)
    with dnn.device(device):
        np.testing.assert_allclose(ROUND_FP8(x), x, rtol=1e-6, atol=1e-40)


def test_fp8_rounds_both_operands_of_every_product(device):
    c = {name: torch.tensor(w) for name, w in BLOCK.items()}
    x, mask = map(torch.tensor, TOKENS.values())

    def block(product):
        n = F.layer_norm(x, (16,), c["g"], c["b"])
        q, k, v = (product(n, c[f"w{a}"]).view(2, 5, 2, 8).transpose(1, 2) for a in "qkv")
        weights = (product(q, k.mT) * 0.5 + (1 - mask) * LOWEST).softmax(-1)
        r = product(product(weights, v).transpose(1, 2).flatten(2), c["wo"]) + c["bo"] + x
        hidden = product(F.layer_norm(r, (16,), c["g"], c["b"]), c["w1"]) + c["b1"]
        return product(F.gelu(hidden), c["w2"]) + r

    session = InferenceSession(TRANSFORMER, precision="fp8", device=device)
    expected = block(lambda a, b: in_fp8(a) @ in_fp8(b))
    assert distance(session.run(None, TOKENS)[0], expected) < 1e-5
    assert distance(block(torch.matmul), expected) > 0.01
    assert_products_ran_on(device, session, TOKENS, "fp8 (emulated)")


def test_fp8_convolution_leaves_its_bias_and_a_kept_node_alone(device):
    text = "(float[N, 3, 8, 8] x) => (y) { a = Conv(x, w1, b2)  y = Conv(a, w2) }"
    model = named_model(text, **{name: NET[name] for name in ("w1", "w2", "b2")})
    a = F.conv2d(in_fp8(IMAGES["x"]), in_fp8(NET["w1"]), torch.tensor(NET["b2"]))
    (y,) = run(model, IMAGES, "fp8", ["y"], device=device)
    assert distance(y, F.conv2d(a, torch.tensor(NET["w2"]))) < 1e-5


def with_statistics(norm):
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


MODULES = {
    "perceptron": lambda: (
        nn.Sequential(
            nn.Linear(32, 64),
            nn.GELU(),
            Residual(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh()),
            nn.Linear(64, 10),
            nn.Softmax(-1),
        ),
        torch.randn(50, 32),
    ),
    "convolutional": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 8, 3),
            with_statistics(nn.BatchNorm2d(8)),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(72, 10),
        ),
        torch.randn(20, 3, 8, 8),
    ),
    "embedding": lambda: (
        nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 16), nn.Sigmoid()),
        torch.randint(1000, (40,)),
    ),
}


def assert_is_pytorchs_bfloat16(y, module, x):
    narrow = copy.deepcopy(module).bfloat16()
    expected = narrow(x.bfloat16() if x.is_floating_point() else x).float()
    assert distance(y, expected) < 0.2 * distance(module(x), expected)
    assert np.mean(np.asarray(y) == expected.numpy()) > 0.97


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_every_op_is_pytorchs_bfloat16(name, device):
    torch.manual_seed(0)
    module, x = MODULES[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "do_constant_folding": False, "input_names": ["x"]}
        torch.onnx.export(module.eval(), (x,), file := io.BytesIO(), **options)
    session = InferenceSession(file.getvalue(), precision=EVERY_OP, device=device)
    assert_is_pytorchs_bfloat16(session.run(None, {"x": x.numpy()})[0], module, x)
    assert_products_ran_on(device, session, {"x": x.numpy()}, "bf16 (")


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_every_op_under_torch_compile(name):
    torch.manual_seed(0)
    torch.compiler.reset()
    module, x = MODULES[name]()
    fast = torch.compile(module.eval(), backend="onednn_ops", options={"precision": EVERY_OP})
    assert_is_pytorchs_bfloat16(fast(x), module, x)


W, BIAS, ROWS = drawn(24, 24, scale=0.2), drawn(24), drawn(30, 24)


def layer(x):
    return np.tanh(x @ W.T + BIAS) - x


@pytest.mark.parametrize("precision", [EVERY_OP, "fp16", "fp8"])
def test_jit(precision, device):
    x, w, bias = map(torch.tensor, (ROWS, W.T, BIAS))
    expected = {
        EVERY_OP: (x.bfloat16() @ w.bfloat16() + bias.bfloat16()).tanh() - x.bfloat16(),
        "fp16": halved((x @ halved(w) + bias).tanh()) - x,
        "fp8": (in_fp8(x) @ in_fp8(w) + bias).tanh() - x,
    }[precision].float()
    with dnn.device(device):
        y = (jitted := dnn.jit(layer, precision=precision))(ROWS)
    assert distance(y, expected) < 0.1 * distance(layer(ROWS), expected)
    (product,) = [s for s in jitted.explain() if s.op.startswith(("linear", "matmul"))]
    assert product.backend == device or device == "auto"


def test_every_op_reaches_into_a_branch_and_spares_a_kept_node():
    model = named_model(
        """(float[N] x, bool c) => (float[N] y) { y = If(c) <
        then_branch = t () => (float[N] b) { b = Mul(x, w) },
        else_branch = e () => (float[N] n) { n = Neg(x) }> }""",
        w=BIAS,
    )
    feeds = {"x": ROWS[0], "c": np.array(True)}
    expected = torch.tensor(ROWS[0]).bfloat16() * torch.tensor(BIAS).bfloat16()
    np.testing.assert_array_equal(run(model, feeds, EVERY_OP)[0], expected.float())
    np.testing.assert_array_equal(run(model, feeds, EVERY_OP, ["b"])[0], ROWS[0] * BIAS)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_sizes_and_angles_stay_in_fp32(precision):
    model = named_model(
        """(float[1, 1, N] x, float[3] scales, int64[P] at) => (y, z, turned) {
        y = Resize(x, , scales)  z = Resize(x, , stored)
        real = Cast<to=1>(at)  column = Unsqueeze(real, last)
        angle = MatMul(column, frequencies)  turned = Cos(angle) }""",
        stored=np.float32([1, 1, 1.003]),
        last=[1],
        frequencies=(frequencies := np.float32([[1, 0.3163, 0.0101]])),
    )
    feeds = {"x": drawn(1, 1, 1001), "scales": np.float32([1, 1, 2.003]), "at": np.arange(4100)}
    y, z, turned = run(model, feeds, precision)
    assert (y.shape[-1], z.shape[-1]) == (2005, 1004)
    assert np.abs(turned - np.cos(feeds["at"][:, None] * frequencies)).max() < 0.005


@pytest.mark.parametrize("precision", [EVERY_OP, "fp16", "fp8"])
def test_generated_graphs_round_alike_on_every_device(precision, device):
    near = []
    for seed in range(40):
        f = random_program(seed)
        ours, numpys = (
            compiled(f, f.inputs, (), seed % 2, device=on, precision=precision)(*f.inputs)
            for on in (device, "numpy")
        )
        for y, expected in zip(ours, numpys, strict=True):
            assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
            near.append(np.allclose(*np.float64([y, expected]), 0.02, 0.02, equal_nan=True))
    assert np.mean(near) > 0.97  # a value may tip over a rounding, or a comparison after it
