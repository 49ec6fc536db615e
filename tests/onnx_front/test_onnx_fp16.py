"""fp16 models: fp32's fused steps, weights at half size, and one rounding for each step."""

import numpy as np
import pytest
from building import assert_ended_on, assert_near, floats, model, one_node, peer
from onnxruntime.transformers.float16 import convert_float_to_float16
from scipy import special

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession

F16 = np.float16
EVERY = np.arange(1 << 16, dtype=np.uint16).view(F16)


def halves(*shape, seed=0):
    return floats(*shape, seed=seed).astype(F16)


def run(source, feeds, device="auto", backend=None, **options):
    session = InferenceSession(source, device=device, **options)
    results = session.run(None, feeds)
    assert_ended_on(backend or device, session)
    return results, [step.op for step in session.explain()]


def assert_rounded_once(actual, exact):
    """Half of fp16's last place, and what a sum in fp32 may be off by."""
    slack = np.spacing(np.abs(exact).astype(F16)).astype(float) / 2 + 4e-6 * np.abs(exact).max()
    assert actual.dtype == F16 and (np.abs(actual - exact) <= slack).all()


def test_casts_have_numpys_bits():
    wide = EVERY.astype(np.float32)
    finite = np.unique(wide[np.isfinite(wide)])
    ties = np.float32([*(finite[1:] + finite[:-1]) / 2, 65520, -65520, 1e-45, 3e38])
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    for source, dtype in (EVERY, np.float32), (x, F16), (np.arange(-70000, 70000), F16):
        with dnn.device("native", strict=True), np.errstate(all="ignore"):
            actual, expected = dnn.astype(source, dtype), source.astype(dtype)
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert (np.signbit(actual) == np.signbit(expected)).all()


def test_float64_is_not_rounded_twice(device):
    source, feeds = one_node("Cast", [np.full(2000, 1 + 2.0**-11 + 2.0**-40)], to=10)
    assert (run(source, feeds, device, backend="numpy")[0][0] == 1 + 2.0**-10).all()


@pytest.mark.parametrize("fed", [False, True], ids=["frozen", "fed"])
@pytest.mark.parametrize("rows", [1, 2, 5, 23, 24, 200])
def test_a_product_and_its_ending_are_rounded_once(rows, fed):
    for k, n in (7, 5), (64, 48), (300, 150), (1000, 277):
        x, w, bias, skip = halves(rows, k), halves(k, n), halves(n), halves(rows, n, seed=1)
        source = model(
            f"""g (float16[N, {k}] x, float16[N, {n}] s {f", float16[{k}, {n}] w" * fed}) => (y) {{
            p = MatMul(x, w)  q = Add(p, b)  r = Add(q, s)  y = Relu(r) }}""",
            b=bias,
            **({} if fed else {"w": w}),
        )
        (y,), steps = run(source, {"x": x, "s": skip, **({"w": w} if fed else {})}, device="native")
        assert steps == ["linear+relu"]
        assert_rounded_once(y, np.maximum(x.astype(float) @ w + bias + skip, 0))


@pytest.mark.parametrize(
    ("filters", "group"),
    [((24, 16, 3, 3), 1), ((40, 16, 1, 1), 1), ((16, 1, 3, 3), 16), ((8, 8, 3, 3), 2)],
    ids=["winograd", "pointwise", "depthwise", "narrow"],
)  # fmt: skip
def test_convolutions_are_rounded_once(device, filters, group):
    operands = halves(2, 16, 13, 14), halves(*filters), halves(filters[0])
    attrs = {"group": group, "pads": [filters[-1] // 2] * 4}
    wide, feeds = one_node("Conv", [x.astype(np.float32) for x in operands], **attrs)
    (y,), _ = run(*one_node("Conv", operands, **attrs), device=device)
    assert_rounded_once(y, peer(wide).run(None, feeds)[0].astype(float))


@pytest.mark.parametrize("rare", [{}, {"clip": 2.0}], ids=["fused", "as a loop"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers(device, op, gates, rare):
    w, r = (halves(1, gates * 32, 32, seed=seed) / 8 for seed in (0, 1))
    operands = halves(9, 2, 32), w, r, halves(1, gates * 64)
    source, feeds = one_node(op, operands, hidden_size=32, outputs=2, **rare)
    session = InferenceSession(source, device=device)
    assert_near(session.run(None, feeds), peer(source).run(None, feeds), 1e-3)
    assert_ended_on("numpy" if rare else device, session)
    assert rare or session._latest.weight_bytes == w.nbytes + r.nbytes


def test_batch_norm_is_folded():
    source = model(
        """g (float16[1, 4, 6, 6] x) => (y) {
        c = Conv(x, w)  n = BatchNormalization(c, a, b, b, v)  y = Relu(n) }""",
        w=halves(9, 4, 3, 3),
        a=halves(9),
        b=halves(9, seed=1),
        v=np.abs(halves(9, seed=2)),
    )
    results, steps = run(source, feeds := {"x": halves(1, 4, 6, 6)})
    assert steps == ["conv+relu"]
    assert_near(results, peer(source).run(None, feeds), 1e-3)


def test_each_step_is_rounded_and_a_chain_is_one_step(device):
    source = model(
        """g (float16[1, 2] x) => (y, z) {
        p = MatMul(x, w)  y = MatMul(p, v)  s = Mul(x, x)  z = Div(s, x) }""",
        w=F16([[1, 1], [1, 0]]),
        v=F16([[1], [-1]]),
    )
    (y, z), _ = run(source, {"x": F16([[2048, 1]])}, device=device)
    assert y == 0  # 2049 is not in fp16
    assert z.tolist() == [[np.inf if device == "numpy" else 2048, 1]]  # which fuses no chains


@pytest.mark.parametrize("source", ["x", "d"], ids=["an input", "computed"])
def test_a_cast_there_and_back_rounds(device, source):
    text = f"""g (float[N] x) => (y) {{
        d = Neg(x)  h = Cast<to=10>({source})  w = Cast<to=1>(h)  y = Abs(w) }}"""
    x = np.float32([2049, 1e-8, 3e-7, 7e4, np.nan, *floats(20)])
    with np.errstate(over="ignore"):
        expected = np.abs(x.astype(F16).astype(np.float32))
    backend = "native" if (device, source) == ("onednn", "d") else device  # a chain with a Neg
    np.testing.assert_array_equal(run(model(text), {"x": x}, device, backend)[0][0], expected)


def test_arithmetic_in_fp32_is_not_merged_with_its_twin_in_fp16(device):
    source = model("""g (float16[N] x) => (a, b) {
        a = Mul(x, x)  w = Cast<to=1>(x)  b = Mul(w, w) }""")
    (a, b), _ = run(source, {"x": F16([300, 47])}, device=device)
    assert (a.tolist(), b.tolist()) == ([np.inf, 2208], [90000, 2209])


def test_a_loop_rounds_its_state(device):
    source = model(
        """g (float16[1] x) => (y) { y = Loop(trips, , x) <body = b
        (int64 i, bool c, float16[1] s) => (bool d, float16[1] next) {
            d = Identity(c)  next = Add(s, one) }> }""",
        trips=np.array(20),
        one=F16([1]),
    )
    (y,), _ = run(source, {"x": F16([2040])}, device=device)
    np.testing.assert_array_equal(y, F16([2048]), strict=True)


def encoder():
    """A layer as exporters spell it out, in fp32."""
    numbers = {"two": 2, "eps": 1e-5, "eight": 8, "root": 2**0.5, "one": 1, "half": 0.5}
    return model(
        """g (int64[N] ids, float[N] mask) => (float[N, 64] y) {
        x = Gather(table, ids)
        m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  u = ReduceMean<axes=[-1]>(p)
        e = Add(u, eps)  r = Sqrt(e)  n = Div(d, r)  g = Mul(n, gain)  h = Add(g, shift)
        q = MatMul(h, wq)  k = Transpose(h)  s = MatMul(q, k)  t = Div(s, eight)  z = Add(t, mask)
        a = Softmax(z)  o = MatMul(a, h)
        f = MatMul(o, wf)  b = Add(f, shift)
        c = Div(b, root)  l = Erf(c)  j = Add(l, one)  i = Mul(b, j)  y = Mul(i, half) }""",
        table=floats(50, 64),
        wq=floats(64, 64) / 8,
        wf=floats(64, 64, seed=1) / 8,
        gain=floats(64),
        shift=floats(64, seed=1),
        **{name: np.array(number, np.float32) for name, number in numbers.items()},
    )


@pytest.mark.parametrize("keep_io_types", [False, True])
@pytest.mark.parametrize(
    "blocked", [None, ["Pow", "ReduceMean", "Sqrt", "Softmax", "Erf"]], ids=str
)
def test_a_converted_model_has_the_steps_of_fp32(device, keep_io_types, blocked):
    converted = convert_float_to_float16(
        encoder(), keep_io_types=keep_io_types, op_block_list=blocked
    )
    feeds = {"ids": np.arange(30), "mask": np.float32([0] * 25 + [-65504] * 5)}
    (exact,) = peer(encoder()).run(None, feeds)
    feeds["mask"] = feeds["mask"].astype(np.float32 if keep_io_types else F16)
    session = InferenceSession(converted, device=device)
    results, steps = session.run(None, feeds), session.explain()
    assert_near(results, peer(converted).run(None, feeds), 2e-3)
    assert_near(results, [exact.astype(feeds["mask"].dtype)], 2e-3)
    fused = [step.op for step in steps if step.op != "astype"]
    assert fused == ["take", "layer_norm", "matmul", "attention", "linear+gelu"]
    assert {step.precision for step in steps} == {"fp16 (emulated)"}
    if device in ("auto", "native"):
        assert "numpy" not in {step.backend for step in steps}
        assert session._latest.weight_bytes == 2 * 2 * 64 * 64


def test_the_bf16_modes_leave_fp16_alone():
    converted = convert_float_to_float16(encoder())
    feeds = {"ids": np.arange(30), "mask": np.zeros(30, F16)}
    plain, rounded = (run(converted, feeds, precision=mode)[0] for mode in ("fp32", "bf16"))
    np.testing.assert_array_equal(plain, rounded, strict=True)


@pytest.mark.parametrize("never", [-65504, -np.inf])
@pytest.mark.parametrize("twice", [False, True], ids=["one mask", "two, and not fused"])
def test_masks(device, never, twice):
    source = model(
        f"""g (float16[9, 8] q, float16[8, 9] k, float16[9, 8] v, float16[9, 9] mask) => (y) {{
        s = MatMul(q, k)  c = {"Where(causal, s, never)" if twice else "Identity(s)"}
        m = Add(c, mask)  w = Softmax(m)  y = MatMul(w, v) }}""",
        causal=np.tri(9, dtype=bool),
        never=np.array(never, F16),
    )
    q, k, v = np.abs(halves(9, 8)) + 2, -np.abs(halves(8, 9)) - 2, halves(9, 8, seed=1)
    mask = np.zeros((9, 9), F16)
    mask[:, 5:] = mask[3] = never  # with the scores, the row is beyond fp16's range
    (y,), steps = run(source, {"q": q, "k": k, "v": v, "mask": mask}, device=device)
    assert ("attention" in steps) != twice
    scores = np.where(np.tri(9, dtype=bool) | (not twice), q.astype(float) @ k, never) + mask
    with np.errstate(invalid="ignore"):
        expected = special.softmax(scores, -1) @ v
    np.testing.assert_allclose(y, expected, atol=5e-3)


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_attention_reads_fp16_where_it_lies(queries):
    q, k, v = halves(2, 4, queries, 20), halves(2, 2, 37, 20), halves(2, 2, 37, 20, seed=1)
    source, feeds = one_node("Attention", [q, k, v], opset=23, fed=3)
    session = InferenceSession(source, device="native")
    (y,), (step,) = session.run(None, feeds), session.explain()
    assert "map" not in step.kernel
    k, v = (x.astype(float).repeat(2, 1) for x in (k, v))
    assert_rounded_once(y, special.softmax(q @ k.mT / 20**0.5, -1) @ v)


def test_steps_are_observed_in_their_own_dtype():
    source = convert_float_to_float16(encoder())
    program, inputs = InferenceSession(source)._bind(
        {"ids": np.arange(9), "mask": np.zeros(9, F16)}
    )
    assert {y.dtype for y in program.observe(*inputs).values()} == {np.dtype(F16)}
