"""onnxruntime's own operators, against onnxruntime; or against PyTorch where it has no CPU code."""

import itertools

import numpy as np
import pytest
import torch
from building import assert_agrees, assert_near, floats, model, one_node, peer

from onednn_ops.backends.onednn import library
from onednn_ops.compiler import planning
from onednn_ops.onnx import InferenceSession

MS = "com.microsoft"
SEEDS = range(40)


class Draws:
    """One case in four is in fp16."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.float16 if seed % 4 == 3 else np.float32

    def __call__(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, x):
        return self.one_of(x, None)

    def ints(self, low, high, *shape):
        return self.rng.integers(low, high, shape).astype(np.int32)


def node(op, inputs, fed=99, domain=MS, **rest):
    attrs = {name: x for name, x in rest.items() if x is not None}
    while inputs[-1] is None:
        inputs = inputs[:-1]
    return one_node(op, inputs, fed=fed, domain=domain, **attrs)


def ours(made, feeds):
    session = InferenceSession(made)
    results = session.run(None, feeds)
    assert {step.backend for step in session.explain()} <= {"native", "onednn"}
    return results


def check(op, inputs, **rest):
    made, feeds = node(op, inputs, **rest)
    halves = any(x is not None and x.dtype == np.float16 for x in inputs)
    assert_near(ours(made, feeds), peer(made).run(None, feeds), 3e-3 if halves else 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_gelus(seed):
    d = Draws(seed)
    x = 3 * d(*(2, 3, 20)[seed % 3 :])
    check("Gelu", [x])
    check("BiasGelu", [x, d(20)], fed=1)
    check("FastGelu", [x, d(20) if seed % 2 else None], fed=1)
    check("QuickGelu", [x], alpha=(None, 1.0, -0.5, None)[seed])


@pytest.mark.parametrize("flags", [*itertools.product((0, 1), repeat=4)])
def test_fused_matmul(flags):
    def stored(x, matrices, batch):
        x = x.swapaxes(-1, -2) if matrices else x
        return np.moveaxis(x, -2, 0).copy() if batch else x.copy()

    attrs = dict(zip(("transA", "transBatchA", "transB", "transBatchB"), flags, strict=True))
    a, b = stored(floats(2, 3, 4, 5), *flags[:2]), stored(floats(2, 3, 5, 6), *flags[2:])
    check("FusedMatMul", [a, b], alpha=0.3, **attrs)


@pytest.mark.parametrize("shapes", [[(5,), (5,)], [(5,), (2, 5, 3)], [(2, 4, 5), (5,)]])
def test_fused_matmul_of_vectors(shapes):
    made, feeds = node(
        "FusedMatMul", [floats(*shape) for shape in shapes], transA=len(shapes[0]) == 1
    )
    (y,) = peer(made).run(None, feeds)
    assert_near(ours(made, feeds), [y])
    assert len(InferenceSession(made).get_outputs()[0].shape) == y.ndim


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        *((name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 1.2}),
    ],
)
def test_fused_gemm(activation, numbers):
    attrs = {f"activation_{name}": x for name, x in numbers.items()}
    operands = [floats(3, 5), floats(4, 5), floats(4)]
    check("FusedGemm", operands, fed=1, activation=activation, alpha=0.5, transB=1, **attrs)


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        *((name, None) for name in (None, "Relu", "Tanh", "Sigmoid")),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, numbers):
    operands = [floats(2, 4, 6, 5), floats(6, 2, 3, 3), floats(6), floats(2, 6, 3, 5)]
    attrs = {"activation": activation, "activation_params": numbers, "strides": [2, 1]}
    for count in 2, 4:
        check("FusedConv", operands[:count], fed=1, group=2, pads=[1] * 4, **attrs)


def test_those_of_diffusion_models():
    x, skip, w = floats(2, 5, 3, 8), floats(2, 8), floats(6, 3, 3, 8)
    gamma, beta, bias = (floats(8, seed=i) for i in range(3))
    t, f = torch.from_numpy, torch.nn.functional

    def grouped(x):
        return f.group_norm(t(x).permute(0, 3, 1, 2), 2, t(gamma), t(beta)).permute(0, 2, 3, 1)

    total, (left, right) = x + skip[:, None, None] + bias, t(x[0] + bias).chunk(2, -1)
    convolved = f.conv2d(t(x).permute(0, 3, 1, 2), t(w).permute(0, 3, 1, 2), padding=1)
    norm, first = {"groups": 2, "activation": 0}, x.transpose(0, 3, 1, 2)
    for op, inputs, attrs, expected in [
        ("BiasSplitGelu", [x[0], bias], {}, [left * f.gelu(right)]),
        ("BiasAdd", [x[0], bias, x[1]], {}, [x[0] + bias + x[1]]),
        ("NhwcConv", [x, w], {"pads": [1] * 4}, [convolved.permute(0, 2, 3, 1)]),
        ("GroupNorm", [x, gamma, beta], norm | {"activation": 1}, [f.silu(grouped(x))]),
        (
            "GroupNorm",
            [first, gamma, beta],
            norm | {"channels_last": 0},
            [grouped(x).permute(0, 3, 1, 2)],
        ),
        ("SkipGroupNorm", [x, gamma, beta, skip, bias], norm, [grouped(total), total]),
    ]:
        made, feeds = node(op, inputs, fed=1, outputs=len(expected), **attrs)
        assert_near(ours(made, feeds), [*map(np.asarray, expected)])


@pytest.mark.parametrize("seed", range(12))
def test_norms_in_the_default_domain(seed):
    d = Draws(seed)
    x, axis = d(2, 3, 10), d.one_of(-1, 2, 1)
    how = {"domain": "", "opset": 14, "axis": axis, "epsilon": d.maybe(0.1), "fed": 1}
    gamma, beta = d(*x.shape[axis:]), d(*x.shape[axis:])
    check("SimplifiedLayerNormalization", [x, gamma], outputs=d.one_of(1, 2), **how)
    check("LayerNormalization", [x, gamma, d.maybe(beta)], outputs=d.one_of(1, 3), **how)


@pytest.mark.parametrize("seed", range(16))
def test_skip_norms(seed):
    d = Draws(seed)
    x = d(*d.one_of((2, 3, 10), (3, 10)))
    skip = d(*d.one_of(x.shape, (3, 10), (1, 3, 10)[3 - x.ndim :]))
    how = {"epsilon": d.maybe(0.1), "fed": 2, "outputs": d.one_of(1, 4)}
    check("SkipLayerNormalization", [x, skip, d(10), d.maybe(d(10)), d.maybe(d(10))], **how)
    check("SkipSimplifiedLayerNormalization", [x, skip, d(10), d.maybe(d(10))], **how)


@pytest.mark.parametrize("seed", range(16))
def test_embedding_norm(seed):
    d = Draws(seed)
    batch, length, segments = d.one_of(1, 3), d.one_of(1, 5), d.maybe(d(2, 8))
    ids = [d.ints(0, 9, batch, length), None if segments is None else d.ints(0, 2, batch, length)]
    mask, positions = d.ints(0, 2, batch, length), d.ints(0, 7, d.one_of(1, batch), length)
    inputs = [*ids, d(9, 8), d(7, 8), segments, d(8), d(8), d.maybe(mask), d.maybe(positions)]
    check("EmbedLayerNormalization", inputs, outputs=d.one_of(2, 3), fed=d.one_of(2, 99))


def some_mask(d, batch, queries, keys, kinds):
    raw = d.ints(0, 2, batch, queries, keys)
    raw[..., 0] = 1  # in a row that sees nothing, only the rounding of -10000 + score is left
    ends = d.ints(1, keys + 1, batch)
    starts = np.minimum(d.ints(0, keys, batch), np.minimum(ends - 1, keys - queries).clip(0))
    masks = {"ends": ends, "both": np.concatenate([ends, starts]), "2d": raw[:, 0], "3d": raw}
    return masks.get(d.one_of(None, *kinds))


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    d = Draws(seed)
    batch, length, heads, seen = (
        d.one_of(1, 2),
        d.one_of(1, 5),
        d.one_of(1, 3),
        d.one_of(None, 0, 4),
    )
    sizes = d.maybe([heads * 4, heads * 4, heads * 6]) if seen is None else None
    keys, columns = length + (seen or 0), sum(sizes or [heads * 12])
    past = None if seen is None else d(2, batch, heads, seen, 4)
    bias = d(d.one_of(1, batch), d.one_of(1, heads), length, keys) if seen is None else None
    mask = some_mask(d, batch, length, keys, ["ends", "both", "2d", "3d"])
    check(
        "Attention",
        [d(batch, length, 7), d(7, columns) / 2, d(columns), mask, past, d.maybe(bias)],
        fed=d.one_of(1, 99),
        outputs=1 + (seen is not None),
        num_heads=heads,
        qkv_hidden_sizes=sizes,
        unidirectional=d.one_of(0, 1),
        scale=d.maybe(0.3),
        mask_filter_value=d.one_of(None, -2.0, -3.4e38),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(seed):
    d = Draws(seed)
    batch, length, heads = d.one_of(1, 2), d.one_of(1, 5), d.one_of(1, 3)
    form = d.one_of("self", "past", "cross", "by head")
    new, seen = (7 if form in ("cross", "by head") else length), 3 * (form == "past")
    width = 4 if form in ("past", "by head") else d.one_of(4, 6)
    k, v = (
        d(batch, heads, new, n) if form == "by head" else d(batch, new, heads * n)
        for n in (4, width)
    )
    past = [d(batch, heads, seen, 4) if seen else None for _ in "kv"]
    mask = some_mask(d, batch, length, new + seen, ["ends", "2d", "3d"])
    added = d.maybe(d(d.one_of(1, batch), d.one_of(1, heads), length, new + seen))
    check(
        "MultiHeadAttention",
        [d(batch, length, heads * 4), k, v, d.maybe(d(heads * (8 + width))), mask, added, *past],
        outputs=3 if seen or (form == "self" and width == 4) else 1,
        num_heads=heads,
        unidirectional=d.one_of(0, 1),
        scale=d.maybe(0.3),
        mask_filter_value=d.maybe(-2.0),
    )


def test_packed_inputs_are_as_separate_ones():
    qkv = floats(2, 5, 3, 3, 4)
    q, k, v = (qkv[:, :, :, i].reshape(2, 5, 12) for i in range(3))
    made, feeds = node("MultiHeadAttention", [q, k, v], num_heads=3)
    for inputs in [qkv], [q, qkv[:, :, :, 1:]]:
        assert_near(
            ours(*node("MultiHeadAttention", inputs, num_heads=3)), peer(made).run(None, feeds)
        )


@pytest.mark.parametrize("seed", range(24))
def test_rotary_embedding(seed):
    d = Draws(seed)
    batch, length, turned = d.one_of(1, 2), d.one_of(1, 5), d.maybe(4)
    x = d(*d.one_of((batch, length, 24), (batch, 3, length, 8)))
    positions = d.one_of(d.ints(0, 5, 1), d.ints(0, 10, batch, length)).astype(np.int64)
    check(
        "RotaryEmbedding",
        [x, positions, *(d(10, (turned or 8) // 2) for _ in "cs")],
        fed=2,
        interleaved=d.one_of(0, 1),
        rotary_embedding_dim=turned,
        num_heads=3 if turned else d.maybe(3),
        scale=d.maybe(0.5),
    )


def grouped_case(d, heads=4, groups=2, depth=32):
    phase = d.one_of("prompt", "token", "token", "chunk")
    batch, new = 1 if phase == "chunk" else d.one_of(1, 3), 1 if phase == "token" else 5
    seen, spare = 0 if phase == "prompt" else d.one_of(1, 6), d.one_of(0, 0, new, new + 4)
    lengths = np.full(batch, seen + new, np.int32)
    lengths[1:] = d.one_of(seen + new, d.ints(1, seen + new + 1, batch - 1))
    qkv = [d(batch, new, n * depth) for n in (heads, groups, groups)]
    qkv = d.one_of(qkv, [np.concatenate(qkv, 2), None, None])
    past = [d(batch, groups, seen + spare, depth) for _ in "kv"]
    past = d.one_of(past, [None, None]) if not seen else past
    half = d.one_of(None, depth // 2, depth // 4)
    angles = half and d(20, half)
    caches = [np.cos(angles), np.sin(angles)] if half else [None, None]
    positions = d.maybe(d.ints(0, 15, batch, new).astype(np.int64)) if half else None
    bias = d.maybe(d(d.one_of(1, batch), d.one_of(1, heads), new, seen + new))
    inputs = [*qkv, *past, lengths - 1, np.array(seen + new, np.int32), *caches, positions, bias]
    causal = d.one_of(None, None, None, 0)
    # In a window, what padding sees differs among onnxruntime's own kernels.
    windows = causal is None and lengths.min() >= new
    return [*inputs, d.one_of(None, None, None, d(heads))], {
        "num_heads": heads,
        "kv_num_heads": groups,
        "causal": causal,
        "do_rotary": int(bool(half)),
        "rotary_interleaved": d.one_of(0, 1),
        "local_window_size": d.one_of(-1, 1, 3) if windows else -1,
        "scale": d.maybe(0.3),
        "softcap": d.one_of(0.0, 0.0, 2.0),
        "smooth_softmax": d.one_of(0, 0, 0, 1),
    }


@pytest.mark.parametrize("seed", range(80))
def test_group_query_attention(seed):
    d = Draws(seed)
    inputs, attrs = grouped_case(d, groups=d.one_of(1, 2, 4))
    check("GroupQueryAttention", inputs, outputs=3, fed=d.one_of(5, 99, 99), **attrs)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("options", "limit"),
    [({"device": "numpy"}, 1e-5), ({"device": "onednn"}, 1e-5), ({"precision": "bf16"}, 2e-2)],
)
def test_other_devices_and_precisions(seed, options, limit):
    if options.get("device") == "onednn" and not library.LIBRARY:
        pytest.skip("needs oneDNN")
    inputs, attrs = grouped_case(Draws(4 * seed))
    made, feeds = node("GroupQueryAttention", inputs, outputs=3, **attrs)
    session = InferenceSession(made, **options)
    assert_near(session.run(None, feeds), peer(made).run(None, feeds), limit)
    (*_, product) = (step for step in session.explain() if step.op in ("attention", "matmul"))
    assert product.backend in ({options["device"]} if "device" in options else {"native", "onednn"})


@pytest.mark.parametrize("seed", range(8))
def test_a_cache_that_another_layer_filled(seed):
    d = Draws(seed)
    new, angles = d.one_of(1, 3, 6), d(9, 8)
    qkv, past = [d(1, new, 32), d(1, 0, 16), d(1, 0, 16)], [d(1, 1, 6, 16) for _ in "kv"]
    inputs = [*qkv, *past, np.int32([5]), np.int32([6]), np.cos(angles), np.sin(angles)]
    how = {"do_rotary": d.one_of(0, 1), "local_window_size": d.one_of(-1, 2)}
    check("GroupQueryAttention", inputs, outputs=3, num_heads=2, kv_num_heads=1, **how)


def test_an_fp16_cache_is_read_where_it_lies():
    d = Draws(3)
    inputs = [d(1, 1, 64), None, None, d(1, 1, 4, 16), d(1, 1, 4, 16), np.int32([4]), np.int32(5)]
    made, feeds = node("GroupQueryAttention", inputs, outputs=3, num_heads=2, kv_num_heads=1)
    assert "map" not in assert_agrees(made, feeds, limit=3e-3).explain()[-1].kernel


def test_what_lies_unused_in_a_cache_is_never_read():
    past = floats(2, 1, 8, 16)
    lengths = [np.int32([4, 2]), np.int32([5])]
    made, feeds = node(
        "GroupQueryAttention",
        [floats(2, 1, 64), None, None, past, past, *lengths],
        outputs=3,
        num_heads=2,
        kv_num_heads=1,
    )
    expected = peer(made).run(None, feeds)
    past[0, :, 4:] = past[1, :, 2:] = np.nan
    assert_near(ours(made, feeds), expected)


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], planning._Draft.lower
    monkeypatch.setattr(planning._Draft, "lower", lambda self: made.append(0) or plan(self))
    return made


def test_an_encoder_lands_on_fused_steps(plans):
    weights = {"words": (30, 16), "places": (20, 16), "g": (16,), "b": (16,), "qkv": (16, 48)}
    weights |= {"c": (48,), "out": (16, 16), "up": (16, 48), "down": (48, 16)}
    made = model(
        """g (int32[B, S] ids, int32[B, S] mask) => (y) {
        e, n = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, b, mask)
        a = com.microsoft.Attention <num_heads = 2> (e, qkv, c, n)
        o = MatMul(a, out)  h = com.microsoft.SkipLayerNormalization(o, e, g, b, b)
        u = MatMul(h, up)  f = com.microsoft.BiasGelu(u, c)
        d = MatMul(f, down)  y = com.microsoft.SkipLayerNormalization(h, d, g, b, b) }""",
        **{name: floats(*shape, seed=len(name)) / 3 for name, shape in weights.items()},
    )
    ids = [Draws(0).ints(0, 30, 2 + n % 2, n) for n in (5, 9, 12, 17)]
    session = assert_agrees(made, *({"ids": x, "mask": np.int32(x < 25)} for x in ids))
    steps = [step.op for step in session.explain()]
    assert steps[-6:] == [
        "attention",
        "linear",
        "layer_norm",
        "linear+gelu",
        "linear",
        "layer_norm",
    ]
    assert steps.count("linear") == 3
    assert len(plans) == 1


@pytest.mark.parametrize("lengths", [[6], [6, 3, 5]])
def test_a_decoder_has_few_plans_and_steps(plans, lengths):
    angles, batch = floats(30, 8), len(lengths)
    layer = """y{1}, k{1}, v{1} = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = 9>
        ({0}, "", "", k, v, last, total, cos, sin)"""
    made = model(
        f"""g (float[B, S, 128] x, int32[B, T] mask, float[B, 2, P, 16] k, float[B, 2, P, 16] v)
        => (y2, k1, v1, k2, v2) <int64[1] axis = {{1}}, int32 one = {{1}}> {{
        n = ReduceSum <keepdims = 0> (mask, axis)  last = Sub(n, one)
        t = Shape <start = 1> (mask)  total = Cast <to = 6> (t)
        {layer.format("x", 1)}  h = MatMul(y1, w)  {layer.format("h", 2)} }}""",
        cos=np.cos(angles),
        sin=np.sin(angles),
        w=floats(64, 128) / 8,
    )
    session, theirs = InferenceSession(made), peer(made)
    mask, k = np.int32(np.arange(6) < np.c_[lengths]), floats(batch, 2, 0, 16)
    feeds = {"x": floats(batch, 6, 128), "mask": mask, "k": k, "v": k}
    for step in range(12):
        assert_near(session.run(None, feeds), expected := theirs.run(None, feeds))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        x = floats(batch, 1, 128, seed=step)
        feeds = {"x": x, "mask": mask, "k": expected[1], "v": expected[2]}
    assert len(plans) <= 4  # two stages, for the prompt and for tokens
    steps = session.explain()
    assert {step.backend for step in steps} <= {"native", "onednn"}
    if batch == 1:
        ops = [step.op for step in steps[-6:]]
        assert ops == ["matmul", "rotary", "rotary", "concatenate", "concatenate", "attention"]


X, VECTOR, CACHE, PAST = floats(2, 3, 8), floats(8), floats(5, 2), floats(2, 1, 4, 4)
W, IDS, SEEN = floats(8, 24), np.zeros((2, 3), np.int32), [np.int32([4, 4]), np.int32(5)]
TOKEN, HEADS = [floats(2, 1, 16), None, None, PAST, PAST], {"num_heads": 2}
GROUPS = HEADS | {"kv_num_heads": 1}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "error", "cause"),
    [
        ("Gelu", [IDS], {}, TypeError, "floats.*int32"),
        ("BiasGelu", [X, floats(7)], {}, ValueError, r"\(7,\)"),
        ("BiasGelu", [X, floats(3, 8)], {}, ValueError, r"vector.*\(3, 8\)"),
        ("BiasGelu", [X, np.float16(VECTOR)], {}, TypeError, "float32, float16"),
        ("BiasSplitGelu", [floats(2, 7), floats(7)], {}, ValueError, "halves"),
        ("FusedConv", [X, X], {"activation": "Clip"}, ValueError, "activation_params"),
        ("FusedGemm", [W, W.T], {"activation": "Gelu"}, NotImplementedError, "'Gelu'"),
        ("SkipLayerNormalization", [X, X, VECTOR, floats(1)], {}, ValueError, r"\(1,\)"),
        ("SkipLayerNormalization", [X, X, floats(7)], {}, ValueError, r"\(7,\)"),
        ("EmbedLayerNormalization", [IDS + 8, None, W, W, None, W[0], W[0]], {}, IndexError, "8"),
        (
            "EmbedLayerNormalization",
            [IDS, None, W, W[:2], None, W[0], W[0]],
            {},
            ValueError,
            "3 tok",
        ),
        ("Attention", [X, W], {}, ValueError, "'num_heads' is missing"),
        ("Attention", [X, W], {"num_heads": 2.0}, ValueError, "'num_heads' must be INT"),
        ("Attention", [X, W], {"num_heads": 3}, ValueError, "3 heads"),
        (
            "Attention",
            [X, W, VECTOR],
            HEADS,
            ValueError,
            r"bias must have shape \(24\), got \(8,\)",
        ),
        ("Attention", [X, W], HEADS | {"qkv_hidden_sizes": [8, 4, 12]}, ValueError, "8, 4, 12"),
        ("Attention", [X, W, None, IDS[:, :2]], HEADS, ValueError, r"mask.*got \(2, 2\)"),
        ("Attention", [X, W], HEADS | {"do_rotary": 1}, NotImplementedError, "do_rotary=1"),
        ("Attention", [X, W, *[None] * 4, IDS], HEADS, NotImplementedError, "past_sequence_length"),
        ("MultiHeadAttention", [X, X, X[:, :2]], HEADS, ValueError, "values must have shape"),
        ("MultiHeadAttention", [X, X, X, None, None, X], HEADS, ValueError, "attention_bias"),
        ("RotaryEmbedding", [X, IDS + 5, CACHE, CACHE], {}, IndexError, "index 5"),
        ("RotaryEmbedding", [PAST, IDS, W, W], {}, ValueError, r"\(8, 24\) cannot turn 4"),
        ("GroupQueryAttention", TOKEN + SEEN, GROUPS | {"kv_num_heads": 3}, ValueError, "share 3"),
        ("GroupQueryAttention", TOKEN + SEEN, GROUPS | {"do_rotary": 1}, ValueError, "cos_cache"),
        ("GroupQueryAttention", [*TOKEN, np.int32([4, 9]), SEEN[1]], GROUPS, ValueError, "4 to 9"),
        (
            "GroupQueryAttention",
            [*TOKEN, np.int32([-1, 4]), SEEN[1]],
            GROUPS,
            ValueError,
            "-1 to 4",
        ),
        ("GroupQueryAttention", [*TOKEN, np.int32([4]), SEEN[1]], GROUPS, ValueError, "batch of 2"),
        ("GroupQueryAttention", [*TOKEN[:4], X, *SEEN], GROUPS, ValueError, "past_value"),
        (
            "GroupQueryAttention",
            [*TOKEN, *SEEN, CACHE[:4], CACHE[:4]],
            GROUPS | {"do_rotary": 1},
            ValueError,
            "5 positions",
        ),
    ],
)
def test_what_does_not_fit(op, inputs, attrs, error, cause):
    with pytest.raises(error, match=f"{op}.*{cause}"):
        ours(*node(op, inputs, **attrs))
