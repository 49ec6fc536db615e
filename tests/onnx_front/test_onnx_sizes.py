"""Each family of converters plans once, and that plan serves every size."""

from typing import NamedTuple

import numpy as np
import pytest
from building import assert_near, floats, model, peer

from onednn_ops.compiler.planning import Planned
from onednn_ops.onnx import InferenceSession
from onednn_ops.onnx.importer import import_model

# Values of N and M. The first may each need a plan, on either side of a guard; the rest may not.
FIRST, FURTHER = [(6, 9), (9, 6), (7, 7), (8, 11)], [(10, 13), (23, 12), (16, 16), (11, 40)]
WITHOUT_KERNELS = {"draw", "top_k"}
END = 2**63 - 1
CONSTANTS = {
    **{f"i{n}": np.array(n) for n in range(4)},
    **{f"v{n}": np.array([n]) for n in range(4)},
    "back": np.array([-1]),
    "end": np.array([END]),
    "beginning": np.array([-END]),
    "zero": np.array(0, np.float32),
    "step": np.array(0.3, np.float32),
}
SIZES = (
    "s = Shape(x) n = Gather(s, i0) m = Gather(s, i1) nn = Unsqueeze(n, v0) mm = Unsqueeze(m, v0)"
)
MATRIX, SIGNAL, IMAGE = "N,M", "N,4,M", "2,4,N,M"


class Case(NamedTuple):
    """Nodes from x to y. They may read x's shape s, and its first two sizes: n and m, nn and mm."""

    nodes: str
    shape: str = MATRIX
    weights: dict | None = None
    least: int = 0  # of N
    opset: int = 21


def resize(attributes, scales=None):
    if scales:
        weights = {"by": np.array([1, 1, *scales], np.float32)}
        return Case(f'y = Resize<{attributes}>(x, "", by)', IMAGE, weights, least=2)
    nodes = f'to = Add(s, more) y = Resize<{attributes}>(x, "", "", to)'
    return Case(nodes, IMAGE, {"more": np.array([0, 0, 5, -2])}, least=1)


def window(node, **weights):
    return Case(f"y = {node}", IMAGE, {k: floats(*shape) for k, shape in weights.items()}, least=3)


ORDER = "v, order = TopK(x, mm)"
PLACES = f"""{ORDER} rows = Range(i0, n, i1) r = Unsqueeze(rows, v1) c = Slice(order, v0, v1, v1)
    at = Concat<axis=1>(r, c)"""
CASES = {
    "size": Case("c = Size(x) f = Cast<to=1>(c) y = Mul(x, f)"),
    "constant of shape": Case("c = ConstantOfShape<value=float[1] {2}>(s) y = Add(x, c)"),
    "range": Case("t = Add(n, m) y = Range(n, t, i2)"),
    "range backwards": Case("d = Neg(i3) y = Range(n, i0, d)"),
    "range of floats": Case("f = Cast<to=1>(n) y = Range(zero, f, step)"),
    "range to a fraction": Case(
        "f = Cast<to=1>(m) g = Mul(f, step) one = Cast<to=1>(i1) y = Range(zero, g, one)"
    ),
    "reshape": Case("to = Concat<axis=0>(mm, back) y = Reshape(x, to)", least=1),
    "flatten": Case("y = Flatten<axis=2>(x)", SIGNAL),
    "squeeze": Case("u = Unsqueeze(x, v1) y = Squeeze(u, v1)"),
    "expand": Case(
        """to = Concat<axis=0>(mm, back, mm) e = Equal(to, back) w = Where(e, v1, to)
        y = Expand(x, w)"""
    ),
    "tile": Case("times = Concat<axis=0>(v2, nn) y = Tile(x, times)"),
    "slice": Case("h = Div(mm, v2) y = Slice(x, h, end, v1, v2)"),
    "slice backwards": Case("y = Slice(x, back, beginning, v1, back)"),
    "split": Case("a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)"),
    "split by sizes": Case("r = Sub(mm, v2) p = Concat<axis=0>(v2, r) a, y = Split<axis=1>(x, p)"),
    "arithmetic on sizes": Case(
        """a = Neg(mm) b = Div(a, v3) c = Mod<fmod=1>(a, v3) d = Mod(a, v3) e = Max(nn, mm)
        f = Min(nn, mm) p = ReduceProd(s) t = Sub(d, c) u = Sub(e, b) v = Add(f, t) w = Add(p, v1)
        to = Concat<axis=0>(u, v) z = ConstantOfShape(to) k = Cast<to=1>(w) y = Add(z, k)""",
        least=1,
    ),
    "logic on sizes": Case(
        """a = Equal(s, back) b = Not(a) c = Greater(s, back) d = And(b, c) to = Where(d, s, v1)
        y = ConstantOfShape(to)"""
    ),
    "gather": Case(f"{ORDER} y = Gather(table, order)", weights={"table": floats(40, 3)}, least=1),
    "gather the last": Case("i = Sub(m, i1) y = Gather<axis=1>(x, i)"),
    "gather elements": Case(f"{ORDER} y = GatherElements<axis=1>(x, order)", least=1),
    "gather nd": Case(f"{PLACES} y = GatherND(x, at)", least=1),
    "gather nd in batches": Case(f"{PLACES} y = GatherND<batch_dims=1>(x, c)", least=1),
    "scatter nd": Case(
        f'{PLACES} u = ReduceSum<keepdims=0>(x, v1) y = ScatterND<reduction="add">(x, at, u)',
        least=1,
    ),
    "scatter elements": Case(f"{ORDER} y = ScatterElements<axis=1>(x, order, x)", least=1),
    "trilu": Case("k = Sub(m, n) a = Trilu<upper=0>(x, k) y = Trilu(a)"),
    "cumsum": Case("a = CumSum(x, i1) y = CumSum<exclusive=1, reverse=1>(a, i1)"),
    "argmax": Case(
        "a = ArgMax<axis=1>(x) b = ArgMin<axis=1, select_last_index=1>(x) y = Sub(a, b)", least=1
    ),
    "top k": Case("h = Div(mm, v2) y, i = TopK<largest=0>(x, h)", least=1),
    "one hot": Case(
        "a = ArgMax<axis=1>(x) y = OneHot<axis=1>(a, m, pair)", weights={"pair": floats(2)}, least=1
    ),
    "non-zero": Case("a = Less(x, step) y = NonZero(a)"),
    "compress": Case("a = Less(x, step) f = Reshape(a, back) y = Compress(x, f)", least=1),
    "reductions": Case(
        "a = ReduceMax(x, v1) b = ReduceL2(x, v1) c = ReduceLogSumExp(x, v1) y = Sum(a, b, c)",
        least=1,
    ),
    "softmax": Case("a = Softmax<axis=0>(x) y = LogSoftmax(a)", least=1),
    "pad": Case("p = Concat<axis=0>(v1, nn, mm, back) y = Pad(x, p, step)", least=1),
    **{
        f"pad {mode}": Case(
            f'p = Concat<axis=0>(v0, v3, v0, v2) y = Pad<mode="{mode}">(x, p)', least=1
        )
        for mode in ("reflect", "edge", "wrap")
    },
    "conv 1-d": Case("y = Conv<pads=[2,2], dilations=[2]>(x, w)", SIGNAL, {"w": floats(6, 4, 3)}),
    "conv same": window('Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w)', w=(6, 4, 3, 3)),
    "conv transpose": window(
        "ConvTranspose<strides=[2,3], pads=[1,0,1,0], output_padding=[1,2]>(x, w, b)",
        w=(4, 3, 3, 3),
        b=(3,),
    ),
    "conv transpose same": window(
        'ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">(x, w)', w=(4, 3, 3, 4)
    ),
    "max pool": window("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)"),
    "average pool": window(
        'AveragePool<kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_UPPER">(x)'
    ),
    "average pool with padding": window(
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)"
    ),
    "lp pool": window("LpPool<kernel_shape=[2,2], strides=[2,2]>(x)"),
    "global average pool": window("GlobalAveragePool(x)"),
    "global max pool": window("GlobalMaxPool(x)"),
    "nearest, doubled": resize(
        'nearest_mode="floor", coordinate_transformation_mode="asymmetric"', (2, 2)
    ),
    "nearest": resize('mode="nearest"', (1.5, 0.5)),
    "nearest by any scale": resize('nearest_mode="ceil"', (1.7, 0.7)),
    "nearest to sizes": resize('nearest_mode="floor"'),
    "linear": resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', (2, 2)),
    "linear to sizes": resize('mode="linear", coordinate_transformation_mode="align_corners"'),
    "linear with antialias": resize('mode="linear", antialias=1, exclude_outside=1', (1, 0.5)),
    "cubic to sizes": resize('mode="cubic"'),
    "resize by computed scales": Case(
        """f = Cast<to=1>(s) g = Add(f, more) by = Div(g, f)
        y = Resize<mode="linear">(x, "", by)""",
        IMAGE,
        {"more": np.array([0, 0, 2.5, 3.5], np.float32)},
        least=1,
    ),
    "depth and space": Case(
        "a = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=2>(a)", IMAGE, least=1
    ),
    "layer norm": Case("w = ReduceMax(x, v0) y = LayerNormalization(x, w)", least=1),
    "rms norm": Case("w = ReduceMax(x, v0) y = RMSNormalization(x, w)", least=1, opset=23),
    "batch norm": Case("v = Abs(w) y = BatchNormalization(x, w, w, w, v)", IMAGE, {"w": floats(4)}),
    "instance norm": window("InstanceNormalization(x, w, w)", w=(4,)),
    "group norm": window("GroupNormalization<num_groups=2>(x, w, w)", w=(4,)),
    "lrn": window("LRN<size=3>(x)"),
    "gemm": Case("y = Gemm<transB=1, alpha=0.5>(x, x)", least=1),
    "einsum of one": Case('y = Einsum<equation="...ij->j...">(x)', SIGNAL, least=1),
    "einsum of three": Case('y = Einsum<equation="ab,cd,cb->ad">(x, x, x)', least=1),
    "attention": Case(
        """k = Slice(x, v0, v2, v1) y = Attention<is_causal=1>(x, k, k)""",
        "N,4,M,8",
        least=1,
        opset=23,
    ),
    "attention with a past": Case(
        """p = Slice(x, v0, v2, v1) k = Slice(p, v0, v3, v2) q = Slice(x, v0, v3, v2)
        l = Gather(s, v2) t = Add(l, v3) to = Concat<axis=0>(v3, t) mask = ConstantOfShape(to)
        y, pk, pv = Attention(q, k, k, mask, p, p)""",
        "N,4,M,8",
        least=1,
        opset=23,
    ),
    **{
        f"rotary {how}": Case(
            f"""r = Range(i0, m, i1) to = Concat<axis=0>(nn, mm) at = Expand(r, to)
            y = RotaryEmbedding<num_heads=2, {how}>(x, cos, sin, at)""",
            f"N,M,{width}",
            {"cos": floats(40, 2), "sin": floats(40, 2, seed=1)},
            least=1,
            opset=23,
        )
        for how, width in [("interleaved=1", 8), ("rotary_embedding_dim=4", 12)]
    },
    **{
        name: Case(
            f"""t = Sub(n, i1) all = Expand(t, mm) lengths = Cast<to=6>(all)
            o, h = {name}<hidden_size=3, direction="bidirectional">(x, w, r, b, {lengths})
            y = Add(o, h)""",
            "N,M,4",
            {"w": floats(2, rows, 4), "r": floats(2, rows, 3) / 2, "b": floats(2, 2 * rows)},
            least=2,
        )
        for name, rows, lengths in [("RNN", 3, '""'), ("GRU", 9, "lengths"), ("LSTM", 12, '""')]
    },
    "quantise": Case("q = QuantizeLinear(x, step) y = DequantizeLinear(q, step)"),
    "integer product": Case(
        "q, k, z = DynamicQuantizeLinear(x) t = Transpose(q) y = MatMulInteger(q, t, z, z)", least=1
    ),
    "random": Case("r = RandomUniformLike(x) f = Floor(r) y = Add(x, f)"),
}


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Planned.__init__
    monkeypatch.setattr(Planned, "__init__", lambda *args: made.append(plan(*args)))
    return made


def built(case):
    text = f"g (float[{case.shape}] x) => (y) {{ {SIZES} {case.nodes} }}"
    return model(text, case.opset, **CONSTANTS, **case.weights or {})


def feeds_for(case, n, m):
    return {"x": floats(*(int({"N": n, "M": m}.get(size, size)) for size in case.shape.split(",")))}


@pytest.mark.parametrize("name", CASES)
def test_further_sizes_need_no_plan(name, plans):
    case = CASES[name]
    session, theirs = InferenceSession(source := built(case)), peer(source)

    def run(sizes):
        for feeds in (feeds_for(case, *pair) for pair in sizes):
            assert_near(session.run(None, feeds), theirs.run(None, feeds))

    run([(n, 5) for n in range(case.least, 3)] + FIRST)
    plans.clear()
    run(FURTHER)
    assert not plans
    steps = session.explain(feeds_for(case, 6, 9))
    assert {step.op for step in steps if step.backend == "numpy"} <= WITHOUT_KERNELS


def test_large_selections_agree():
    for name in ("non-zero", "compress"):
        session, theirs = InferenceSession(source := built(CASES[name])), peer(source)
        for feeds in (feeds_for(CASES[name], n, 70) for n in (3, 100, 4)):
            assert_near(session.run(None, feeds), theirs.run(None, feeds))


def test_random_nodes_are_neither_folded_nor_merged():
    text = """g (float[N] x) => (a, b, c, d) {
        a = RandomNormalLike(x) b = RandomNormalLike(x)
        c = Dropout(w, step, on) d = Dropout(w, step, on) }"""
    session = InferenceSession(model(text, w=floats(200), on=np.array(True), **CONSTANTS))
    results = [y for _ in range(2) for y in session.run(None, {"x": floats(9)})]
    assert len({y.tobytes() for y in results}) == len(results)


def test_transposed_weights_are_rearranged_as_the_model_loads():
    graph = import_model(built(CASES["conv transpose"]).SerializeToString()).graph
    (conv,) = (node for node in graph.nodes if node.op.weights)
    assert type(conv.args[1]) is np.ndarray


@pytest.mark.parametrize("name", ["range to a fraction", "resize by computed scales"])
def test_floats_that_give_sizes_are_not_rounded(name):
    source, feeds = built(CASES[name]), feeds_for(CASES[name], 3, 1117)
    results = InferenceSession(source, precision="bf16").run(None, feeds)
    assert_near(results, peer(source).run(None, feeds), 1e-2)
