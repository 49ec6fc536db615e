"""What mobile networks are made of: hard-swish as exporters spell it, and sums over residuals."""

import numpy as np
import pytest
from building import assert_agrees, assert_ended_on, assert_near, model, one_node, peer

import onednn_ops as dnn
from onednn_ops.bench import networks
from onednn_ops.onnx import InferenceSession

RNG = np.random.default_rng(0)
NUMBERS = {"zero": 0, "three": 3, "six": 6, "sixth": 1 / 6, "five": 5, "gain": 0.75, "lift": -2}
RAMP = "s = Add(c, three) r = Clip(s, zero, six)"
SWISHES = {
    "operator": "y = HardSwish(c)",
    "gated": "g = HardSigmoid<alpha = 0.2>(c) y = Mul(g, c)",
    "divided last": f"{RAMP} p = Mul(c, r) y = Div(p, six)",
    "divided first": f"{RAMP} g = Div(r, six) y = Mul(c, g)",
    "multiplied": f"{RAMP} p = Mul(r, c) y = Mul(sixth, p)",
}
OTHERS = {
    "another divisor": f"{RAMP} p = Mul(c, r) y = Div(p, five)",
    "another floor": "s = Add(c, three) r = Clip(s, lift, six) p = Mul(c, r) y = Div(p, six)",
    "another operand": "g = HardSigmoid(x) y = Mul(c, g)",
}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def after_conv(text, groups=1, result="y"):
    numbers = {name: np.array(n, np.float32) for name, n in NUMBERS.items()}
    return model(
        f"""g (float[n, 24, 12, 17] x) => (float[n, 24, 12, 17] {result}) {{
            c = Conv<pads = [1, 1, 1, 1], group = {groups}>(x, w) {text}
        }}""",
        w=normal(24, 24 // groups, 3, 3) * groups**0.5 / 4,
        **numbers,
    )


@pytest.mark.parametrize("groups", [1, 24])
@pytest.mark.parametrize("spelling", SWISHES)
def test_hard_swish_and_a_learned_scale_end_the_convolution(device, spelling, groups):
    source = after_conv(f"{SWISHES[spelling]} t = Mul(gain, y) z = Add(t, lift)", groups, "z")
    with dnn.device(device):
        session = assert_agrees(source, {"x": normal(2, 24, 12, 17)})
    assert session.explain()[0].op == "conv+hard_swish+multiply+add"
    assert device == "numpy" or session.explain()[0].backend != "numpy"
    assert device == "auto" or session.explain()[0].backend == device


@pytest.mark.parametrize("spelling", OTHERS)
def test_what_only_looks_like_hard_swish_is_left(spelling):
    session = assert_agrees(after_conv(OTHERS[spelling]), {"x": normal(2, 24, 12, 17)})
    assert "hard_swish" not in session.explain()


def test_hard_swish_keeps_special_values(device):
    x = np.resize(np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, -3, 1e-30], np.float32), 4096)
    source, feeds = one_node("HardSwish", [x])
    session = InferenceSession(source, device=device)
    with np.errstate(all="ignore"):
        expected = x * np.clip(x.astype(float) / 6 + 0.5, 0, 1)
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, rtol=1e-6)
    assert_ended_on(device, session)


@pytest.mark.parametrize(
    "text",
    [
        "p = MatMul(a, w) q = Add(p, r) y = Neg(q)",  # nothing else reads it
        "p = MatMul(a, w) q = Add(p, r) y = Mul(q, r)",
        "p = MatMul(r, w) q = Add(p, r) y = Neg(q)",
        "t = Transpose(r) p = MatMul(a, w) q = Add(p, t) y = Neg(q)",
        "t = Transpose(r) p = MatMul(a, w) q = Add(p, r) y = Sub(q, t)",
        "p = MatMul(a, w) q = Add(p, r) u = MatMul(a, w2) v = Add(u, q) y = Neg(v)",
    ],
)
def test_a_residual_is_overwritten_only_when_it_is_done_with(text):
    side = 800  # more terms than one pass sums
    source = model(
        f"g (float[{side}, {side}] x) => (float[{side}, {side}] y) "
        f"{{ a = Tanh(x) r = Abs(x) {text} }}",
        w=normal(side, side),
        w2=normal(side, side),
    )
    feeds = {"x": normal(side, side)}
    session = InferenceSession(source, device="native")
    assert_near(session.run(None, feeds), peer(source).run(None, feeds))
    assert_ended_on("native", session)


def test_a_window_far_wider_than_its_image_is_pooled_by_a_kernel():
    window = {"kernel_shape": [1280, 1280], "strides": [1280, 1280], "ceil_mode": 1}
    source, feeds = one_node("AveragePool", [x := normal(1, 64, 7, 7)], **window)
    session = InferenceSession(source)
    assert_near(session.run(None, feeds), [x.mean((2, 3), keepdims=True)])
    assert_ended_on("auto", session)


def test_a_whole_mobile_network_has_no_pass_for_an_activation():
    session = assert_agrees(networks.mobile(), {"image": normal(1, 3, 224, 224)}, limit=1e-4)
    passes = {step.op for step in session.explain() if not step.op.startswith("conv")}
    assert passes == {"mean", "multiply"}
