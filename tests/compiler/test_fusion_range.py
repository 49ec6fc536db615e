"""A fusion never moves an overflow or an underflow, and leaves other dtypes as they are written."""

import numpy as np
import pytest
from scipy import special
from support import BF16, F32, assert_same_bits, assert_within, cast, normal

import onednn_ops as dnn
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import patterns
from onednn_ops.onnx import InferenceSession

DENORMAL = 2.0**-149
both_paths = pytest.mark.parametrize("queries", [1, 64], ids=["in place", "packed"])


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rms_norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def layer_norm(x, eps):
    return rms_norm(x - x.mean(-1, keepdims=True), eps)


def full(value, dtype=F32, rows=64):
    return cast(np.full((rows, 64), value), dtype)


def assert_close(actual, expected, rtol=2e-5):
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_allclose(cast(actual, float), expected, rtol=rtol, atol=DENORMAL)
    assert (cast(actual, float) != 0)[expected != 0].all()


def assert_last_bits(device, actual, expected):
    """The kernels take float64 sums in another order than NumPy."""
    if device in ("numpy", "onednn") or expected.dtype != np.float64:
        assert_same_bits(actual, expected)
    assert actual.dtype == expected.dtype
    assert_within(actual, expected, 16 * np.spacing(np.abs(expected).max()))


def check(device, f, *inputs, step, plain=None, rtol=2e-5):
    """Compares with plain NumPy, which works on bf16 as fp32. `step` must be one of the steps."""
    with np.errstate(all="ignore"):
        expected = (plain or f)(*(cast(x, F32) if x.dtype == BF16 else x for x in inputs))
        with dnn.device(device):
            jitted = dnn.jit(f, strict=True)
            actual, steps = jitted(*inputs), jitted.explain(*inputs)
    assert_close(actual, expected, 2.0**-7 if inputs[0].dtype == BF16 else rtol)
    ran = {each.op: each.backend for each in steps}
    assert step in ran if step else "attention" not in ran, ran
    assert not step or device != "native" or ran[step] == "native"


def attention(q, k, v, q_scale=None, k_scale=None):
    if q.dtype == BF16:  # NumPy's own arithmetic would widen it
        q, k = (dnn.multiply(x, by) if by else x for x, by in ((q, q_scale), (k.T, k_scale)))
        return dnn.matmul(dnn.softmax(dnn.matmul(q, k)), v)
    q, k = (x * by if by else x for x, by in ((q, q_scale), (k.T, k_scale)))
    return softmax(q @ k) @ v


SCALED = {
    "q": lambda q, k, v: attention(q, k, v, 0.125),
    "k": lambda q, k, v: attention(q, k, v, None, 0.125),
    "both": lambda q, k, v: attention(q, k, v, 0.35, 0.35),
}


@both_paths
@pytest.mark.parametrize("name", SCALED)
def test_a_scale_stays_ahead_of_the_product(device, dtype, name, queries):
    q, k, v = full(3e18, dtype, queries), full(3e18, dtype), full(1, dtype)
    check(device, SCALED[name], q, k, v, step="attention")


@pytest.mark.parametrize("name", SCALED)
def test_float16_attention_runs_as_written(device, name):
    check(device, SCALED[name], *(full(n, np.float16) for n in (40, 40, 1)), step=None)


@both_paths
@pytest.mark.parametrize(
    ("q_size", "k_size", "scores", "fuses"),
    [
        (1e-30, 1e30, lambda q, k: (q * 1e30) @ (k * 1e-30), True),
        (1e-30, 1e-30, lambda q, k: (q * 1e30) @ (k * 1e30), True),
        (1e30, 1e30, lambda q, k: (q * 1e-30) @ (k * 1e-30), True),
        (1e-30, 1e30, lambda q, k: q @ (k * 1e-20) * 1e20, True),
        (1e20, 1e-35, lambda q, k: q @ (k * 1e20) * 1e-5, True),
        (1e30, 1e-38, lambda q, k: q @ (k * 1e10) / 100, True),
        (1e30, 1e20, lambda q, k: (q * 1e-25 * 1e-25) @ k, True),
        (1e-20, 1e-20, lambda q, k: q @ k * 1e20 * 1e20, False),
        (1e-20, 1e-20, lambda q, k: q @ k / 1e-40, False),
        (1, 1, lambda q, k: q @ k * 2 / 8, True),
    ],
)
def test_scales_merge_only_within_range(device, queries, q_size, k_size, scores, fuses):
    q, k = normal((2, queries, 9), scale=q_size), normal((2, 21, 9), seed=1, scale=k_size / 4)
    q[1] = 0  # beside rows that cannot take the keys' scale, some that can

    def f(q, k, v):
        return softmax(scores(q, k.mT)) @ v

    v = np.abs(normal((21, 5), seed=2))
    check(device, f, q, k, v, step="attention" if fuses else None, rtol=1e-3)


def test_a_scale_that_widens_the_keys_stays(device):
    def f(q, k, v):
        return softmax(q @ (k * np.float32(1000))) @ v

    check(device, f, full(1), full(100, np.float16), full(1), step="attention")


@both_paths
def test_weights_are_normalised_before_they_mix(device, dtype, queries):
    q, k, v = full(0, dtype, queries), full(0, dtype), full(1e37, dtype)
    check(device, attention, q, k, v, step="attention")


@both_paths
def test_tiny_weights_meet_huge_values(device, dtype, queries):
    k = cast([[0], [-80], [-88], [-90], [-95], [-1e9]], dtype)
    v = cast(np.diag([1, *[1e38] * 5]), dtype)
    check(device, attention, np.ones((queries, 1), dtype), k, v, step="attention", rtol=1e-3)


def run_model(device, body, rows, opset=17, **feeds):
    onnx = pytest.importorskip("onnx")
    kind = {"float16": "float16", "float32": "float", "float64": "double"}[feeds["q"].dtype.name]
    inputs = ", ".join(f"{kind}[{rows}, 64] {name}" for name in feeds)
    text = f"""<ir_version: 10, opset_import: ["": {opset}]>
        g ({inputs}) => ({kind}[{rows}, 64] y) {{ {body} }}"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(7, feeds["q"].dtype), "c"))
    session = InferenceSession(model, device=device)
    return session.run(None, feeds)[0], session.explain()


MIX = "w = Softmax(s)  y = MatMul(w, v)"
ON_Q, ON_K = f"a = Div(q, c)  s = MatMul(a, k)  {MIX}", f"a = Div(k, c)  s = MatMul(q, a)  {MIX}"


@pytest.mark.parametrize("rows", [64, "N"])
@pytest.mark.parametrize("body", [ON_Q, ON_K], ids=["q", "k"])
@pytest.mark.parametrize(
    ("kind", "size", "value"), [(np.float16, 40, 1), (F32, 3e18, 1), (F32, 0, 1e37)]
)
def test_a_model_keeps_its_range(device, rows, body, kind, size, value):
    q, v = full(size, kind), full(value, kind)
    y, steps = run_model(device, body, rows, q=q, k=q, v=v)
    assert_close(y, softmax((q / 7) @ q) @ v)
    assert [step.op for step in steps] == ["attention"]


@pytest.mark.parametrize("rows", [64, "N"])
def test_a_float64_model_is_not_narrowed(device, rows):
    body = """m = ReduceMean<axes=[-1]>(q)  d = Sub(q, m)  s = Mul(d, d)
        v = ReduceMean<axes=[-1]>(s)  e = Add(v, c)  r = Sqrt(e)  y = Div(d, r)"""
    x = normal((64, 64), np.float64)
    y, steps = run_model(device, body, rows, q=x)
    assert "layer_norm" not in [step.op for step in steps]
    assert_last_bits(device, y, layer_norm(x, 7))


def test_softmax_reaches_the_denormals(device):
    x = np.float32([[90, 0, 0], [0, -87.5, -95], [-88, -100, 0]])
    check(device, lambda x: np.log(softmax(x)), x, step="softmax")
    x = np.float32([0, 0, 0, -np.inf, -1e9, *np.linspace(-110, -80, 61)])
    check(device, softmax, x, step="softmax")


TAIL = np.linspace(-103, -80, 64, dtype=F32).reshape(8, 8)
TAILS = {
    "exp": (dnn.exp, np.exp, TAIL),
    "sigmoid": (dnn.sigmoid, special.expit, TAIL),
    "softplus": (dnn.softplus, lambda x: np.logaddexp(0, x), TAIL),
    "silu": (lambda x: x * dnn.sigmoid(x), lambda x: x * cast(special.expit(x), F32), TAIL),
}


@pytest.mark.parametrize("product", [False, True], ids=["alone", "after a product"])
@pytest.mark.parametrize("name", TAILS)
def test_activations_reach_the_denormals(device, name, product):
    f, wide, x = TAILS[name]
    eye = np.eye(8, dtype=F32)
    check(
        device,
        (lambda x: f(x @ eye)) if product else f,
        x,
        step="linear+" * product + name,
        plain=lambda x: cast(wide(cast(x, float)), F32),
        rtol=0.5 if name == "silu" else 2e-5,  # as written, x multiplies a denormal's rounding
    )


@pytest.mark.parametrize(("approximate", "end"), [("none", -14.3), ("tanh", -10.6)])
def test_gelu_reaches_the_denormals(approximate, end):
    with dnn.device("native", strict=True):
        y = dnn.gelu(np.float32([-3e38, -20, *np.linspace(end, -5, 200)]), approximate)
    assert not y[:2].any() and (y[2:] < 0).all() and (np.diff(y) <= 0).all()


SPELLED_GELUS = {
    "none": lambda x: 0.5 * x * (1 + special.erf(x / 2**0.5)),
    "tanh": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
}
GELU_TAIL = cast(np.linspace(-16, -4, 64 * 64).reshape(64, 64), F32)


def assert_cancels(y, approximate):
    """Denormals in place of those zeros would slow the next product."""
    assert not SPELLED_GELUS[approximate](np.float64(-8.5))
    assert not y[GELU_TAIL < -8.5].any() and y[SPELLED_GELUS[approximate](GELU_TAIL) != 0].all()
    np.testing.assert_allclose(y, SPELLED_GELUS[approximate](cast(GELU_TAIL, float)), atol=1e-6)


@pytest.mark.parametrize("product", [False, True], ids=["alone", "after a product"])
@pytest.mark.parametrize("approximate", SPELLED_GELUS)
def test_a_spelled_out_gelu_keeps_its_zeros(device, approximate, product):
    f, eye = SPELLED_GELUS[approximate], np.eye(64, dtype=F32)
    with dnn.device(device):
        jitted = dnn.jit(lambda x: f(x @ eye if product else x), strict=True)
        y, (step,) = jitted(GELU_TAIL), jitted.explain(GELU_TAIL)
    assert step.op == "linear+" * product + "gelu" and device in ("auto", step.backend)
    assert_cancels(y, approximate)


@pytest.mark.parametrize("approximate", SPELLED_GELUS)
def test_a_models_gelu_has_the_zeros_of_its_definition(device, approximate):
    y, (step,) = run_model(device, f'y = Gelu<approximate="{approximate}">(q)', 64, 20, q=GELU_TAIL)
    assert step.op == "gelu" and device in ("auto", step.backend)
    assert_cancels(y, approximate)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
@pytest.mark.parametrize(("size", "eps"), [(1e18, 1e-5), (1e-20, 0), (1e-30, 1e-5), (1e-40, 1e-5)])
def test_norms_of_huge_and_tiny_rows(device, norm, size, eps):
    x = cast(np.resize([1, -2, 3, -1, 0.75], (3, 37)) * size, F32)
    check(device, lambda x: norm(x, eps), x, step=norm.__name__, rtol=1e-3)


@pytest.mark.parametrize("device", ["auto", "native", "numpy"])
def test_the_order_of_a_norms_sum_does_not_overflow(device):
    x, bias = np.float32([[3e38, -3e38, 3e38, -3e38]]), normal(4)
    check(device, lambda x: layer_norm(x, 1e-5) + bias, x, step="layer_norm")


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_scale_is_not_folded_out_of_range(device, size):
    x, w = np.full((1, 2, 3, 3), 1 / size, F32), np.full((2, 2, 1, 1), size, F32)
    check(
        device,
        lambda x: dnn.conv(x, w) * size,
        x,
        step="conv",
        plain=lambda x: np.einsum("nchw,oc->nohw", x, w[..., 0, 0]) * size,
    )


@pytest.mark.parametrize("kind", [np.float64, np.float16])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: layer_norm(x, 1e-5) * x[0] + x[1],
        lambda x: x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)),
        lambda x: softmax((x / 3) @ x / 7) @ x,
    ],
)
def test_other_dtypes_are_not_narrowed(device, kind, f):
    x = normal((16, 16), kind)
    with dnn.device(device):
        assert_last_bits(device, dnn.jit(f, strict=True)(x), f(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x - x[0]) / np.sqrt(x * x + 1e-5) * x[1] + x[2],
        lambda x: x * (1 / np.sqrt(x * x + 1e-5)),
        lambda x: x / 3 * x.T / 7 + 0.1 + 0.2,
    ],
)
def test_float64_arithmetic_keeps_its_bits(device, f):
    x = normal((64, 64), np.float64)
    with dnn.device(device):
        jitted = dnn.jit(f, strict=True)
        assert_same_bits(jitted(x), f(x))
        backends = {step.backend for step in jitted.explain(x)}
    assert "onednn" not in backends and (device != "native" or backends == {"native"})


def test_a_float64_graph_is_not_searched(monkeypatch):
    monkeypatch.setattr(Graph, "uses", None)
    with Graph() as graph:
        graph.outputs = [layer_norm(graph.input(np.dtype(float), (4, 4)), 1e-5)]
    patterns.recognise(graph)
