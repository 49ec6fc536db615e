"""What each pass does, as explain() shows it, and what a compiled program promises."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from generators.programs import assert_agree, compiled
from support import BF16, assert_same_bits, needs_onednn, normal

import onednn_ops as dnn
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.program import Program
from onednn_ops.core.op import Op
from onednn_ops.ops.normalization import CHANNEL_AFFINE
from onednn_ops.ops.sizes import ARANGE
from onednn_ops.ops.views import UPDATE
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.packed import Packed

X, W, B = normal((6, 16)), normal((16, 16), seed=1, scale=0.2), normal(16, seed=2)
IMAGE, FILTERS = normal((2, 8, 6, 6)), normal((8, 8, 3, 3), seed=1, scale=0.05)
SCALE, SHIFT = np.abs(normal((8, 1, 1), seed=2)) + 0.5, normal((8, 1, 1), seed=3)
Q, K, V = (normal((2, 3, 5, 8), seed=seed, scale=1) for seed in range(3))
CAUSAL = np.triu(np.full((5, 5), -np.inf, np.float32), 1)
PADDING = np.float32([[0, 0, 0, -1e9, -1e9], [0, 0, 0, 0, 0]]).reshape(2, 1, 1, 5)


@pytest.fixture(params=[True, False], ids=["shapes known", "shapes later"])
def known(request):
    return request.param


def explained(f, *inputs, device="numpy", **options):
    """The steps of a function with one result, once that is found to be NumPy's."""
    program = compiled(lambda *args: [f(*args)], inputs, device=device, **options)
    with dnn.device("numpy"), np.errstate(all="ignore"):
        expected = f(*inputs)
    assert_agree(program(*inputs), [expected])
    return program.explain()


def ops(f, *inputs, **options):
    return [step.op for step in explained(f, *inputs, **options)]


def deferred(code, *inputs, **options):
    """A program whose code is only traced once it has shapes, as a front end's converters are."""
    with Graph() as graph:
        values = [graph.input(x.dtype) for x in inputs]
        graph.outputs = [*graph.call(Op("code", expand=code), values, {})]
    return Program(prepare(graph), **options)


def plans(program):
    return [stage.planned.plan for stage in program._latest.latest_path()]


def conv(x):
    return dnn.conv(x, FILTERS, padding=1)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def guarded(weights):
    return np.where(np.isnan(weights), 0, weights)


def test_constants_and_shape_arithmetic_fold():
    program = deferred(lambda x: x.reshape(-1, 2) * dnn.sqrt(np.float32(x.shape[0])), X)
    for x in (X, X[:4]):
        assert_agree(program(x), [x.reshape(-1, 2) * np.sqrt(np.float32(len(x)))])
        assert [step.op for step in program.explain()] == ["multiply"]


def test_dead_nodes_are_dropped():
    def f(x):
        return [x @ W, np.exp(x)][1:]

    assert len(compiled(f, [X]).routine.nodes) == 1
    assert ops(lambda x: f(x)[0], X) == ["exp"]


def test_duplicates_are_merged(known):
    def f(x):
        return np.tanh(x) - np.tanh(x)

    assert ops(f, X, shapes_known=known) == ["tanh", "subtract"]
    assert ops(f, X, disabled=["merge_duplicates"]) == ["tanh", "tanh", "subtract"]


def test_masks_that_each_layer_makes_from_shapes_are_merged():
    def layers(x, keep):
        for _ in range(3):
            below = ARANGE(length=x.shape[1]) <= ARANGE(length=x.shape[0])[:, None]
            x = np.where(np.logical_and(keep, below), x, 0) + 1
        return x

    program = deferred(layers, X, B > 0, device="numpy")
    assert_agree(program(X, B > 0), [layers(X, B > 0)])
    assert [step.op for step in program.explain()] == [
        "arange",
        "arange",
        "less_equal",
        "logical_and",
        *["where", "add"] * 3,
    ]


def test_constants_that_differ_late_or_in_sign_are_not_merged():
    other = X.copy()
    other[-1, -1] += 1
    assert ops(lambda x: x * X - x * other, X).count("multiply") == 2
    assert ops(lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), X).count("multiply") == 2


SPELLED = {
    "layer_norm": lambda x: rms_norm(x - x.mean(-1, keepdims=True)) * B + B,
    "rms_norm": lambda x: B * rms_norm(x),
    "gelu": lambda x: x * (dnn.erf(x / 2**0.5) + 1) * 0.5,
    "gelu tanh": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "silu": lambda x: dnn.sigmoid(x) * x,
    "softmax": softmax,
}


@pytest.mark.parametrize("name", SPELLED)
def test_spelled_out_forms_are_one_step(name, known):
    assert ops(SPELLED[name], X, shapes_known=known) == name.split()[:1]
    assert len(ops(SPELLED[name], X, disabled=["recognise"])) > 1


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("gelu", lambda x: x * (dnn.erf(x / 1.41) + 1) * 0.5),
        ("gelu", lambda x: x * (dnn.erf(x / np.float64(2**0.5)) + 1) * 0.5),
        ("silu", lambda x: dnn.sigmoid(x * 1.702) * x),
        ("layer_norm", lambda x: rms_norm(x - x.mean(0, keepdims=True))),
        ("softmax", lambda x: np.exp(x) / np.exp(x).sum(0, keepdims=True)),
    ],
)
def test_near_misses_are_left_alone(name, f):
    assert name not in ops(f, X)


def regrouped(q, k, v):
    q, k, v = (x.reshape(6, 5, 8) for x in (q, k, v))
    scores = ((q * 0.3) @ k.mT).reshape(2, 3, 5, 5) + PADDING
    return softmax(scores.reshape(6, 5, 5)) @ v


ATTENTIONS = {
    "plain": lambda q, k, v: softmax(q @ k.mT) @ v,
    "scaled operands": lambda q, k, v: softmax((q * 0.5) @ (k.mT / 3) + CAUSAL) @ v,
    "two masks": lambda q, k, v: softmax(PADDING + (q @ k.mT / 3 + CAUSAL)) @ v,
    "guarded": lambda q, k, v: guarded(softmax(q @ k.mT + CAUSAL[:, :1] + CAUSAL[0, :, None])) @ v,
    "regrouped": regrouped,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_step(name, known):
    steps = explained(ATTENTIONS[name], Q, K, V, shapes_known=known, device="native")
    assert [(step.op, step.backend) for step in steps] == [("attention", "native")]


def test_a_selected_out_score_cannot_bring_nan_in(device):
    k = K.copy()
    k[..., 4, :] = np.nan
    keep = np.arange(5) < 4
    explained(lambda q, k, v: softmax(np.where(keep, q @ k.mT, -1e30)) @ v, Q, k, V, device=device)


@pytest.mark.parametrize("low", [-1e9, -np.inf, 3.0])
def test_a_mask_that_replaces_scores_joins_attention(low, known):
    def kept(q, k, v):
        return softmax(np.where(np.tri(q.shape[-2], 5, dtype=bool), q @ k.mT / 2, low)) @ v

    def filled(q, k, v, hidden):
        return softmax(np.where(hidden, low, q @ k.mT)) @ v

    assert ops(kept, Q, K, V, shapes_known=known) == ["attention"]
    assert ops(filled, Q, K, V, np.arange(5) > 2, shapes_known=known) == ["where", "attention"]


def test_zero_padding_folds_into_a_convolution(known):
    rng = np.random.default_rng(0)
    x, w = rng.random((2, 3, 6, 7), np.float32), rng.random((4, 3, 3, 3), np.float32)

    def padded_conv(fill, x):
        blank = np.broadcast_to(np.float32(fill), (2, 3, 9, 8))
        return dnn.conv(UPDATE(blank, x, key=(..., (1, 7, None), (0, 7, None))), w, padding=1)

    assert ops(lambda x: padded_conv(0, x), x, shapes_known=known) == ["conv"]
    assert ops(lambda x: padded_conv(1, x), x, shapes_known=known) == ["update", "conv"]


def test_attention_weights_that_are_an_output_survive():
    def f(q, k, v):
        weights = softmax(q @ k.mT)
        return [weights @ v, weights]

    assert_agree(compiled(f, [Q, K, V])(Q, K, V), f(Q, K, V))


BATCH_NORMS = {
    "affine": lambda x: CHANNEL_AFFINE(conv(x), SCALE.ravel(), SHIFT.ravel()),
    "multiply and add": lambda x: SHIFT[None] + SCALE * conv(x),
    "by the book": lambda x: (conv(x) - SHIFT) / SCALE * 0.5 + SHIFT,
    "channels last": lambda x: (
        dnn.conv(x.transpose(0, 2, 3, 1), FILTERS, layout="NHWC") * SCALE.ravel() + SHIFT.ravel()
    ),
}


@pytest.mark.parametrize("name", BATCH_NORMS)
def test_batch_norm_folds_into_the_weights(name, known):
    assert ops(BATCH_NORMS[name], IMAGE, shapes_known=known) == ["conv"]
    assert len(ops(BATCH_NORMS[name], IMAGE, disabled=["fold_batch_norm"])) > 1


@pytest.mark.parametrize("scale", [normal(6), SCALE * np.inf], ids=["by column", "infinite"])
def test_other_scales_are_not_folded(scale):
    assert ops(lambda x: conv(x) * scale, IMAGE) == ["conv", "multiply"]


def test_bias_residual_and_activation_are_fused(known, device):
    def f(x):
        return dnn.relu(x + (x @ W + B))

    (step,) = explained(f, X, shapes_known=known, device=device)
    assert (step.op, step.nodes) == ("linear+relu", ("matmul_0", "add_1", "add_2", "relu_3"))
    assert step.backend == device or (device == "auto" and step.backend != "numpy")
    assert ops(f, X, disabled=["fuse_epilogues"]) == ["matmul", "add", "add", "relu"]
    assert ops(lambda x: dnn.relu(conv(x) + x), IMAGE, shapes_known=known) == ["conv+relu"]


def between_reshapes(x):
    return dnn.gelu((x.reshape(-1, 16) @ W.T + B).reshape(2, 3, 16) + x)


def test_a_reshape_does_not_part_a_product_from_its_epilogue(known):
    assert ops(between_reshapes, X.reshape(2, 3, 16), shapes_known=known) == ["linear+gelu"]
    assert ops(lambda x: (x @ W).reshape(16, 6) + X.T, X, shapes_known=known) == ["matmul", "add"]


def test_a_kept_node_keeps_the_product_that_it_joins():
    x = X.reshape(2, 3, 16)
    options = {"shapes_known": False, "precision": "bf16", "keep_fp32": ["gelu_5"]}
    program = compiled(lambda x: [between_reshapes(x)], [x], **options)
    steps = [(step.op, step.precision.split()[0]) for step in program.explain(x)]
    assert steps == [("linear+gelu", "fp32")]


@needs_onednn
@pytest.mark.parametrize("shape", [(2, 8, 1, 1), (6,), (3, 2, 8, 6, 6)])
def test_a_residual_that_broadcasts_leaves_the_convolution_its_kernel(shape, known):
    def f(x, addend):
        return dnn.relu(conv(x) + addend)

    steps = explained(f, IMAGE, normal(shape), shapes_known=known, device="onednn")
    assert (steps[0].op, steps[0].backend) == ("conv", "onednn")


def test_elementwise_chains_are_one_pass():
    def f(x):
        return np.tanh(x * 2 + B) - x

    assert ops(f, X, device="native") == ["multiply+add+tanh+subtract"]
    assert len(ops(f, X, device="native", disabled=["fuse_chains"])) == 4


@pytest.mark.parametrize("f", [lambda x: ~(x > 0), lambda x: np.floor(x) / x])
def test_links_whose_names_spell_another_opcode_stay_apart(f):
    assert len(ops(f, X, device="native")) == 1


def test_transposes_become_strides():
    program = compiled(lambda a, b: [a @ b.T[::-1][::-1]], [X, X], device="native")
    assert_agree(program(X, X), [X @ X.T])
    assert [len(plan.kernels) for plan in plans(program)] == [1]


@needs_onednn
def test_layouts_are_kept_between_convolutions():
    def length(depth):
        def f(x):
            for _ in range(depth):
                x = conv(x)
            return [x]

        program = compiled(f, [IMAGE], device="onednn")
        assert {step.backend for step in program.explain(IMAGE)} == {"onednn"}
        return plans(program)[0].kernels.count(lib.K_COPY)

    assert length(4) == length(2)


def network(x):
    for _ in range(6):
        x = dnn.layer_norm(dnn.gelu(x @ W.T + B) + x)
    return [x]


def test_buffers_are_reused():
    def arena(*disabled):
        x = normal((512, 16))
        program = compiled(network, [x], disabled, device="native")
        assert_agree(program(x), network(x))
        return program._caller.arenas[0].nbytes

    assert arena() < arena("reuse_buffers") / 3


def test_a_run_is_one_c_call():
    program = compiled(network, [X])
    assert len(program.explain(X)) > 6
    (plan,) = plans(program)
    assert lib.K_HOST not in plan.kernels


def test_a_weight_is_packed_once_for_all_its_uses_and_shapes(monkeypatch):
    packs, form = [], Packed.layout

    def counted(self, key, make, undo=None):
        return form(self, key, lambda w: packs.append(w.shape) or make(w), undo)

    monkeypatch.setattr(Packed, "layout", counted)
    program = compiled(network, [X], shapes_known=False, device="native")
    for rows in (1, 6, 50, 400):
        with dnn.device("numpy"):
            assert_agree(program(normal((rows, 16))), network(normal((rows, 16))))
    assert packs == [(16, 16)]
    assert W.nbytes <= program.weight_bytes < 2 * W.nbytes


@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
def test_the_original_of_a_packed_weight_is_freed(precision):
    weights = [W.copy()]
    original = weakref.ref(weights[0])
    program = compiled(lambda x: [x @ weights.pop() + B], [X], device="native", precision=precision)
    program(X)
    assert original() is None


def test_results_alias_nothing(device):
    def f(x):
        y = np.tanh(x)
        return [y, y, np.tanh(x), y.T, y[1:], x, x.reshape(-1), B]

    program = compiled(f, [X], shapes_known=False, device=device)
    first, second = program(X), program(X)
    everything = [X, B, *first, *second]
    for i, result in enumerate(everything):
        assert not any(np.may_share_memory(result, other) for other in everything[:i])
    for result in first:
        result[...] = 0
    assert_agree(program(X), f(X))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("last", [dnn.relu, dnn.elu, lambda y: np.clip(y, 0, 6), *SPELLED.values()])
def test_nan_does_not_vanish(device, last, value):
    x, image = X.copy(), normal((1, 8, 4, 16))
    x[1, 3] = image[0, 2, 1, 1] = value
    explained(last, x, device=device)
    explained(lambda x: last(x @ W + B), x, device=device)
    explained(lambda x, r: last(x @ W + r), X, x, device=device)
    explained(lambda x: dnn.max_pool(last(conv(x)), 2), image, device=device)


def test_bf16_steps_of_a_chain_each_round(device):
    def f(x):
        return [dnn.subtract(dnn.multiply(dnn.add(x, 0.3), x), x)]

    x = X.astype(BF16)
    with dnn.device("numpy"):
        (expected,) = f(x)
    assert_same_bits(compiled(f, [x], device=device)(x)[0], expected)


def test_one_program_serves_four_threads():
    program = compiled(network, [X], shapes_known=False)
    inputs = [normal((1 + i % 9, 16), seed=i) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(program, inputs), strict=True):
            assert_agree(results, network(x))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"unknown passes \['fuse'\]"):
        compiled(network, [X], ["fuse"])
    with pytest.raises(ValueError, match=r"node 'gelu_2'.*\(6, 15\)"):
        compiled(network, [X], shapes_known=False)(X[:, 1:])
