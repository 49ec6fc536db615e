"""Weights in 4-bit and 8-bit blocks, from files and from `precision`."""

import pickle

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from building import assert_agrees, assert_near, floats, model, one_node, peer

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession

F32, U8, MS = np.float32, np.uint8, {"domain": "com.microsoft"}


def packed(codes, bits):
    """Each row's codes as bytes, lowest bits first."""
    digits = np.unpackbits(codes[..., None].astype(U8), -1, bits, "little")
    return np.packbits(digits.reshape(*codes.shape[:-1], -1), -1, "little")


def blocks(rng, k, n, bits, block, zeros="none", dtype=F32):
    """MatMulNBits's inputs after A, its attributes, and the weights that they stand for."""
    count = -(-k // block)
    codes = rng.integers(0, 1 << bits, (n, count, block))
    scales = rng.uniform(-0.1, 0.1, (n, count)).astype(dtype)
    points = {
        "none": np.full((n, count), 1 << bits - 1),
        "packed": rng.integers(0, 1 << bits, (n, count)),
        "real": rng.uniform(0, 1 << bits, (n, count)).astype(dtype),
    }[zeros]
    given = {"none": None, "packed": packed(points.astype(int), bits), "real": points}[zeros]
    w = (codes - points[..., None].astype(float)) * scales[..., None]
    attrs = {"K": k, "N": n, "bits": bits, "block_size": block, **MS}
    return [packed(codes, bits), scales, given], attrs, w.reshape(n, -1)[:, :k].T


def drawn(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, 2, 3, 9, 50], [5, 32, 100, 576, 1000], [2, 16, 37, 300]
    m, k, n = (int(rng.choice(each)) for each in sizes)
    bits, block = int(rng.choice([4, 4, 8, 2])), int(rng.choice([16, 32, 64, 128, 256, 8, 24, 6]))
    return floats(m, k), *blocks(rng, k, n, bits, block, ["none", "packed", "real"][seed % 3])


@pytest.mark.parametrize("seed", range(60))
def test_products_are_in_fp32_unless_the_file_allows_less(seed):
    x, inputs, attrs, w = drawn(seed)
    bias = floats(w.shape[1])
    made, feeds = one_node(
        "MatMulNBits", [x, *inputs, None, bias], accuracy_level=seed % 4, **attrs
    )
    session = InferenceSession(made)
    assert_near(session.run(None, feeds), [F32(x @ w + bias)], 2e-6)
    if attrs["block_size"] % 8 == 0:
        (step,) = session.explain()
        assert (step.backend, step.precision) == ("native", f"int{max(attrs['bits'], 4)}-weights")


@pytest.mark.parametrize("seed", range(60))
def test_level_4_rounds_each_span_of_the_input_to_bytes(seed):
    x, inputs, attrs, w = drawn(seed)
    span = np.gcd(attrs["block_size"], 32)
    spans = np.pad(x, [(0, 0), (0, -x.shape[1] % span)]).reshape(len(x), -1, span)
    largest = abs(spans).max(-1, keepdims=True)
    rounded = (np.rint(spans * (127 / largest)) * largest / 127).reshape(len(x), -1)[:, : len(w)]
    made, feeds = one_node("MatMulNBits", [x, *inputs], accuracy_level=4, **attrs)
    expected = (x if span < 8 else rounded) @ w
    assert_near(InferenceSession(made).run(None, feeds), [F32(expected)], 1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["none", "packed"])
@pytest.mark.parametrize("block", [16, 32, 128])
def test_against_onnxruntime(bits, zeros, block, device):
    inputs, attrs, w = blocks(np.random.default_rng(0), 300, 70, bits, block, zeros)
    x = floats(2, 5, 300)
    for level in 0, 4:
        made, feeds = one_node("MatMulNBits", [x, *inputs], accuracy_level=level, **attrs)
        session = InferenceSession(made, device=device)
        packing = onnxruntime.InferenceSession(made.SerializeToString())  # or it stays in fp32
        (ours,), (theirs,) = session.run(None, feeds), packing.run(None, feeds)
        if level:
            assert np.linalg.norm(ours - x @ w) <= 1.01 * np.linalg.norm(theirs - x @ w)
        else:
            assert_near([ours], [theirs])
        assert session.explain()[0].backend == {"auto": "native"}.get(device, device)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("rows", [1, 20])
def test_fp16_and_special_values(level, rows):
    inputs, attrs, w = blocks(np.random.default_rng(1), 96, 40, 4, 32, "packed", np.float16)
    x = floats(rows, 96).astype(np.float16)
    made, feeds = one_node("MatMulNBits", [x, *inputs], accuracy_level=level, **attrs)
    session = InferenceSession(made)
    assert_near(session.run(None, feeds), [np.float16(x @ w)], 1e-2 if level else 1e-3)
    assert session.explain()[0].precision.startswith("int4-weights")
    x[0, 40] = np.nan
    np.testing.assert_array_equal(np.isnan(session.run(None, feeds)[0]), np.isnan(x @ w))
    assert not session.run(None, {"x0": np.zeros_like(x)})[0].any()


def test_weights_that_are_fed_or_reordered():
    rng, x = np.random.default_rng(2), floats(3, 64)
    inputs, attrs, _ = blocks(rng, 64, 20, 4, 16, "real")
    assert_agrees(*one_node("MatMulNBits", [x, *inputs], fed=4, **attrs))
    order = rng.permutation(np.arange(64, dtype=np.int32) // 16)
    assert_agrees(*one_node("MatMulNBits", [x, *inputs, order], **attrs))


def held(session):
    weights = session._usual[0].weights()
    return 8 * sum(w.nbytes for w in weights) / sum(w.size for w in weights)


def test_weights_stay_packed_and_take_the_usual_endings():
    (b, scales, _), *_ = blocks(np.random.default_rng(3), 256, 256, 4, 32)
    node = "com.microsoft.MatMulNBits<K=256, N=256, block_size=32>"
    text = f"""g (float[N,256] x) => (y) {{ g = {node}(x, b, s) u = {node}(x, b, t)
        e = Sigmoid(g) a = Mul(g, e) m = Mul(a, u) d = {node}(m, b, s) y = Add(d, x) }}"""
    made = model(text, b=b, s=scales, t=-scales)
    session = assert_agrees(made, *({"x": floats(rows, 256)} for rows in (1, 7, 40)))
    assert [step.op for step in session.explain()] == ["matmul", "gated_linear+silu", "linear"]
    assert held(session) == 5
    feeds = {"x": floats(2, 256)}
    again = pickle.loads(pickle.dumps(session))
    np.testing.assert_array_equal(again.run(None, feeds), session.run(None, feeds))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (np.int8, 8)]
)
@pytest.mark.parametrize(("terms", "block"), [(128, 32), (100, 32), (100, 0)])
def test_weights_that_a_file_only_dequantises(dtype, bits, terms, block):
    rng, limits = np.random.default_rng(4), ml_dtypes.iinfo(dtype)
    shape = (-(-terms // block), 48) if block else (48,)
    codes, zeros = (rng.integers(limits.min, limits.max + 1, s) for s in ((terms, 48), shape))
    scales, x = floats(*shape), floats(5, terms)
    text = f"""g (float[N,{terms}] x) => (y) {{
        w = DequantizeLinear<axis={int(not block)}, block_size={block}>(q, s, z)
        y = MatMul(x, w) }}"""
    session = InferenceSession(
        model(text, 21, q=codes.astype(dtype), s=scales, z=zeros.astype(dtype))
    )
    rows = np.arange(terms) // block if block else ...
    assert_near(session.run(None, {"x": x}), [F32(x @ ((codes - zeros[rows]) * scales[rows]))])
    assert [step.precision for step in session.explain()] == [f"int{bits}-weights"]


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_from_bytes(bits, with_zeros):
    rng, ids = np.random.default_rng(5), np.array([[0, 29], [-1, 7]])
    data = packed(rng.integers(0, 1 << bits, (30, 80)), bits)
    zeros = packed(rng.integers(0, 1 << bits, (30, 3)), bits) if with_zeros else None
    made, _ = one_node(
        "GatherBlockQuantized",
        [data, ids, floats(30, 3), zeros],
        fed=0,
        bits=bits,
        block_size=32,
        **MS,
    )
    session = assert_agrees(*fed_indices(made, ids))
    assert {step.backend for step in session.explain()} == {"native"}
    with pytest.raises(IndexError, match="30"):
        session.run(None, {"x1": ids + 1})


def fed_indices(made, ids):
    del made.graph.initializer[1]
    made.graph.input.extend(one_node("Identity", [None, ids], fed=2)[0].graph.input)
    return made, {"x1": ids}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("picked", range(3))
@pytest.mark.parametrize("axis", range(3))
def test_gathering_4_bit_items_along_any_axis(dtype, picked, axis):
    rng, shape, ids = np.random.default_rng(6), [18, 20, 35], np.array([[0, 17], [-1, 7]])
    data = (rng.integers(0, 16, shape) + ml_dtypes.iinfo(dtype).min).astype(dtype)
    shape[axis] = -(-shape[axis] // 16)
    inputs = [data, ids, floats(*shape), data[tuple(map(slice, shape))].copy()][: 3 + axis % 2]
    attrs = {"block_size": 16, "gather_axis": picked, "quantize_axis": axis, **MS}
    assert_agrees(
        *fed_indices(one_node("GatherBlockQuantized", inputs, 21, fed=0, **attrs)[0], ids)
    )


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (
            0,
            lambda b: b[:, :, :-1],
            r"block_size=32, B must have shape \(20, 2, 16\), got \(20, 2, 15\)",
        ),
        (1, lambda s: s[:, :1], r"scales must have shape \(20, 2\), got \(20, 1\)"),
        (1, lambda s: s.T, r"scales must have shape \(20, 2\), got \(2, 20\)"),
        (2, lambda z: z[1:], r"zero_points must have shape \(20, 1\), got \(19, 1\)"),
        ("block_size", lambda _: 0, "must be positive, got 64, 20 and 0"),
        ("block_size", lambda _: 16, "block_size=16, B must have shape"),
        ("K", lambda _: 60, r"\(3, 64\) and \(60, 20\)"),
    ],
)
def test_blocks_that_do_not_fit_are_a_clear_error(place, change, message):
    inputs, attrs, _ = blocks(np.random.default_rng(7), 64, 20, 4, 32, "packed")
    holder = attrs if isinstance(place, str) else inputs
    holder[place] = change(holder[place])
    made, feeds = one_node("MatMulNBits", [floats(3, 64), *inputs], **attrs)
    with pytest.raises(ValueError, match=f"MatMulNBits.*{message}"):
        InferenceSession(made).run(None, feeds)


def test_a_table_whose_scales_do_not_fit_is_a_clear_error():
    inputs = [np.zeros((9, 32), U8), np.array([1]), floats(9, 3)]
    made, _ = one_node("GatherBlockQuantized", inputs, fed=0, block_size=32, **MS)
    with pytest.raises(
        ValueError, match=r"GatherBlockQuantized.*\(9, 3\).*\(9, 64\) in blocks of 32"
    ):
        InferenceSession(made)


def symmetric(rows, precision):
    """A row for each output, rounded by the definition."""
    most, block = (127, rows.shape[1]) if precision == "int8-weights" else (7, 32)
    parts = np.split(rows, range(block, rows.shape[1], block), axis=1)
    steps = [abs(part).max(1, keepdims=True) / F32(most) for part in parts]
    return np.hstack([np.rint(part / step) * step for part, step in zip(parts, steps, strict=True)])


PRECISIONS = pytest.mark.parametrize("precision", ["int8-weights", "int4-weights"])


@PRECISIONS
@pytest.mark.parametrize("rows", [1, 2, 33])
@pytest.mark.parametrize("terms", [100, 512])
def test_precision_of_a_product(precision, rows, terms, device):
    x, w = floats(rows, terms), floats(terms, 80)
    made, feeds = one_node("MatMul", [x, w])
    session = InferenceSession(made, precision=precision, device=device)
    assert_near(session.run(None, feeds), [x @ symmetric(w.T, precision).T])
    (step,) = session.explain()
    assert (step.backend, step.precision) == ({"auto": "native"}.get(device, device), precision)
    if terms == 512 and device == "native":
        assert held(session) <= {"int8-weights": 8.1, "int4-weights": 5}[precision]


@PRECISIONS
@pytest.mark.parametrize(("groups", "side"), [(1, 3), (1, 1), (2, 3), (32, 3)])
def test_precision_of_a_convolution(precision, groups, side):
    x, w = floats(2, 32, 12, 12), floats(32, 32 // groups, side, side)
    last = w.transpose(0, 2, 3, 1)
    rounded = symmetric(last.reshape(32, -1), precision).reshape(last.shape).transpose(0, 3, 1, 2)
    (made, feeds), (expected, _) = (
        one_node("Conv", [x, each], group=groups) for each in (w, rounded)
    )
    ours = InferenceSession(made, precision=precision).run(None, feeds)
    assert_near(ours, peer(expected).run(None, feeds))


@PRECISIONS
def test_precision_under_jit_and_what_it_leaves_alone(precision):
    x, w = floats(4, 64), floats(64, 48)
    frozen, expected = dnn.pack(w), x @ symmetric(w.T, precision).T
    for function in (lambda x: dnn.matmul(x, frozen)), (lambda x: x @ w), (lambda x: (w.T @ x.T).T):
        assert_near([dnn.jit(function, precision=precision)(x)], [expected])
    made, feeds = one_node("MatMul", [x, w], name="head")
    kept = InferenceSession(made, precision=precision, keep_fp32=["head"])
    assert_near(kept.run(None, feeds), [x @ w])
    w[3, 5], w[:, 7] = np.inf, 0
    (y,) = InferenceSession(one_node("MatMul", [x, w])[0], precision=precision).run(None, feeds)
    np.testing.assert_allclose(y, x @ w, atol=1e-5)
