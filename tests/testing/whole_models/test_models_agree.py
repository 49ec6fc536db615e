"""`assert_models_agree`, on faults planted in models and in our runtime."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from model_pairs import IN_OUT, LAYERS, U, V, W, X, build, culprit, reproduced, save
from onnxruntime import quantization

import onednn_ops as dnn
import onednn_ops.onnx
from onednn_ops.backends.native.formula import times
from onednn_ops.bench import models
from onednn_ops.cli.main import main
from onednn_ops.compiler.chains import Chain
from onednn_ops.compiler.passes.rounding import PRECISIONS
from onednn_ops.onnx import InferenceSession
from onednn_ops.testing import assert_models_agree
from onednn_ops.testing.models import pieces


def scrambled(model):
    """Each inner tensor gets the name of another, as when an exporter numbers them afresh."""
    outer = {x.name for x in (*model.graph.input, *model.graph.output)}
    inner = [x for node in model.graph.node for x in node.output if x not in outer]
    names = dict(zip(inner, np.roll(inner, 1), strict=True))
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [names.get(x, x) for x in each] for each in (node.input, node.output)
        )
    return model


def theirs(model, **entries):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    is_proto = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_proto else model, options)


def failure(candidate, reference, feeds=X, **options):
    with pytest.raises(AssertionError) as caught:
        assert_models_agree(candidate, reference, feeds, **options)
    return str(caught.value)


def ops(graph):
    return [node.op_type for node in graph.node]


def test_a_pass_runs_each_side_once_and_reads_no_model():
    path, runs = save(build()), []
    ours, other = InferenceSession(path), theirs(path)
    for session in (ours, other):
        session.run = lambda *args, run=session.run: runs.append(run) or run(*args)
    os.remove(path)
    result = assert_models_agree(ours, other, [X, {"x": X["x"][:2]}])
    assert (result.feeds, result.values, len(runs)) == (2, 7 * 32, 4)
    assert result.largest_error < 1e-6 and not os.listdir()


@pytest.mark.parametrize("name", ["make_a", "make_c", "make_y"])
def test_a_fault_in_our_runtime_is_named_and_reproduced(name, plant, capsys):
    plant(name)
    report = failure(path := save(build()), theirs(path))
    assert culprit(report) == name and "--against onnxruntime" in report
    (graph,) = reproduced(report, capsys)
    assert (ops(graph), len(graph.initializer)) == (["MatMul"], 1)


def test_one_wrong_item_among_many_is_seen_beside_a_mask(plant):
    x = np.tile(X["x"], (4000, 1))
    x[:, 16:] = -1e9
    plant("make_y", lambda y: y.__setitem__((77, 3), y[77, 3] + 0.05))
    model = build("y = MatMul(x, w)", w=np.eye(32, dtype=np.float32))
    assert "at index (77, 3)" in failure(model, theirs(model), {"x": x})


def test_a_fault_that_needs_a_fusion_gives_the_smallest_group(monkeypatch, capsys):
    term = Chain.term
    monkeypatch.setattr(
        Chain, "term", lambda self, of: times(term(self, of), 1.0 + (len(self.links) > 1))
    )
    model = build("a = MatMul(x, w) b = Softmax(a) c = Mul(b, x) d = Sub(c, x) y = Softmax(d)")
    report = failure(InferenceSession(model, device="native"), theirs(model))
    assert "rounded: 'make_c' (Mul), 'make_d' (Sub)." in report
    assert [*map(ops, reproduced(report, capsys))] == [["Mul", "Sub"]]


def test_onnxruntimes_own_options_hold_for_its_pieces(capsys):
    gelu = "b = Div(a, root) c = Erf(b) d = Add(c, one) e = Mul(a, d) f = Mul(e, half)"
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "bias": [-3] * 32}
    model = build(
        f"z = Tanh(x) a = Add(z, bias) {gelu} y = MatMul(f, w)",
        "(float[5, 32] x) => (float[5, 32] y)",
        opset=17,
        **{name: np.float32(number) for name, number in numbers.items()},
    )
    assert_models_agree(theirs(model), model, X)
    report = failure(theirs(model, **{"optimization.enable_gelu_approximation": "1"}), model)
    (graph,) = reproduced(report, capsys)
    assert "when they are fused" in report and "Erf" in ops(graph)
    assert not {"Tanh", "MatMul"} & set(ops(graph))


def noise(y):
    y *= 1 + np.float32(2e-7) * np.resize(np.float32([1, -1, -1]), y.shape)


@pytest.mark.parametrize(
    ("body", "output", "magnifier"),
    [
        ("a = MatMul(x, w) b = MatMul(x, near) y = Sub(a, b)", "float[n, 32]", "make_y"),
        ("a = MatMul(x, tied) b = Mul(a, big) y = Softmax(b)", "float[n, 32]", "make_y"),
        ("a = MatMul(x, tied) y = ArgMin<axis = 1>(a)", "int64[n, 1]", "make_y"),
    ],
    ids=["cancellation", "large logits", "tie"],
)
def test_what_magnifies_rounding_is_not_blamed(body, output, magnifier, plant):
    plant("make_a", noise)
    weights = {"near": W * np.float32(1.00001), "tied": W[:, :1].repeat(32, 1)}
    model = build(body, f"(float[n, 32] x) => ({output} y)", big=np.float32(1e5), **weights)
    report = failure(model, theirs(model))
    assert "No node is to blame" in report and f"the most at {magnifier!r}" in report


def test_a_small_fault_is_blamed_and_not_what_magnifies_it(plant, capsys):
    plant("make_a", lambda y: np.multiply(y, 1.00005, out=y))
    body = "a = MatMul(x, w) t = Tanh(a) b = MatMul(x, near) s = Tanh(b) y = Sub(t, s)"
    model = build(body, near=W * np.float32(1.01))
    report = failure(model, theirs(model))
    assert culprit(report) == "make_a" and "--tolerance=1e-05" in report
    reproduced(report, capsys)


def test_tiny_probabilities_agree_and_other_tiny_numbers_need_not():
    model = build("a = Sub(x, k) y = Sigmoid(a)", k=np.float32(14))
    assert_models_agree(model, theirs(model), X)
    new, old = (build("a = Sub(x, k) y = Exp(a)", k=np.float32(k)) for k in (30, 30.01))
    assert culprit(failure(new, old)) == "make_a"


def test_a_wrong_rounding_of_ties_is_no_matter_of_noise():
    body = "a = Mul(x, two) b = Round(a) y = MatMul(b, w)"
    wrong = body.replace("b = Round(a)", "h = Add(a, half) b = Floor(h)")
    numbers = {"two": np.float32(2), "half": np.float32(0.5)}
    x = X["x"].copy()
    x[0, 0] = 0.25
    report = failure(build(wrong, **numbers), build(body, **numbers), {"x": x})
    assert "(Round)" in report and culprit(report) in ("make_h", "make_b")


VERSIONS = {
    "weight": (LAYERS, {"v": V + 0.001}, "make_c", "the weight 'v' differs", 1, 1),
    "other weight": (LAYERS, {"v": U}, "make_c", "the weight 'v' differs", 1, 1),
    "attribute": (LAYERS.replace("0.1", "0.3"), {}, "make_b", "'alpha' is 0.3, against 0.1", 1, 1),
    "operator": (LAYERS.replace("Tanh", "Cos"), {}, "make_d", "(Cos) where the", 1, 1),
    "inserted": (
        LAYERS.replace("d = Tanh(c)", "i = Neg(c) d = Tanh(i)"),
        *({}, "make_i", "Only the candidate has", 1, 1),
    ),
    "removed": (
        LAYERS.replace("d = Tanh(c)", "").replace("(d, x)", "(c, x)"),
        *({}, "make_d", "Only the reference has", 1, 2),
    ),
    "rewired": (LAYERS.replace("(d, x)", "(d, a)"), {}, "make_e", "connect them", 1, 1),
    "fused": (
        "b = com.microsoft.FusedMatMul<alpha = 1.0>(x, w) r = LeakyRelu<alpha = 0.1>(b)"
        " c = MatMul(r, v) d = Tanh(c) e = Add(d, x) y = Gemm<alpha = 1.5>(e, u)",
        *({}, "make_y", "(Gemm) where the", 1, 1),
    ),
}


@pytest.mark.parametrize("rename", [lambda model: model, scrambled], ids=["named", "renamed"])
@pytest.mark.parametrize("change", VERSIONS)
def test_two_versions(change, rename, capsys):
    body, weights, name, words, *sizes = VERSIONS[change]
    report = failure(save(rename(build(body, **weights)), "new.onnx"), save(build()))
    assert culprit(report) == name and words in report
    for graph, size in zip(reproduced(report, capsys), sizes, strict=True):
        assert len(graph.node) <= size


def random_layers(rng, count):
    """Lines of a graph in which every node counts towards the output."""
    lines, names = [], ["x"]
    for i in range(count):
        a, b = names[-1], rng.choice(names)
        calls = [f"MatMul({a}, {rng.choice([*'wvu'])})", f"Add({a}, {b})", f"Add({b}, {a})"]
        call = str(rng.choice([*calls, f"Tanh({a})", f"Sin({a})", f"Elu({a})"]))
        names.append("y" if i == count - 1 else f"t{i}")
        lines.append((names[-1], call))
    return lines


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONEDNN_OPS_SEEDS", 12))))
def test_a_random_edit_of_a_renamed_model_is_found(seed):
    rng = np.random.default_rng(seed)
    lines = random_layers(rng, 14)
    name, call = lines[place := rng.integers(len(lines))]
    operand = re.search(r"\((\w+)", call)[1]
    edit, blamed = [
        ([(name, f"Softsign({operand})")], name),
        ([("new", call), (name, "Mul(new, k)")], name),
        ([("new", f"Mul({operand}, k)"), (name, call.replace(f"({operand}", "(new"))], "new"),
    ][seed % 3]
    edited = [*lines[:place], *edit, *lines[place + 1 :]]
    k = np.float32(rng.choice([1.02, -3]))
    new, old = (build(" ".join(map(" = ".join, each)), k=k) for each in (edited, lines))
    assert culprit(failure(scrambled(new), theirs(old))) == f"make_{blamed}"


def test_a_difference_that_does_no_harm_is_passed_over():
    body = "m = Mul(mask, low) a = MatMul(x, w) b = Add(a, m) y = Softmax(b)"
    mask = {"mask": np.float32(np.arange(32) > 20)}
    signature = "(float[n, 32] x, float[32] mask) => (float[n, 32] y)"
    new = build(body, signature, low=np.float32(-1e4), w=W * 1.1)
    assert culprit(failure(new, build(body, signature, low=np.float32(-1e9)), X | mask)) == "make_a"


def test_a_quantised_version_and_its_one_broken_layer(capsys):
    quantization.quantize_dynamic(save(build()), "int8.onnx", per_channel=True, reduce_range=True)
    assert_models_agree("int8.onnx", theirs("int8.onnx"), X)
    assert_models_agree("int8.onnx", "m.onnx", X, atol=0.2)
    report = failure("int8.onnx", "m.onnx")
    assert culprit(report).startswith("make_a") and "One version rounds more" in report
    model = onnx.load("int8.onnx")
    scale = next(x for x in model.graph.initializer if x.name == "v_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * 3, scale.name))
    report = failure(model, "m.onnx", atol=0.2)
    assert culprit(report).startswith("make_c")
    ours, reference = reproduced(report, capsys)
    assert "MatMulInteger" in ops(ours) and ops(reference) == ["MatMul"]


def test_a_version_in_fp16(capsys):
    inner = LAYERS.replace("x", "h").replace("y =", "z =")
    body = f"h = Cast<to = 10>(x) {inner} y = Cast<to = 1>(z)"
    halves = build(body, w=np.float16(W), v=np.float16(-V), u=np.float16(U))
    report = failure(halves, build(), atol=0.02)
    assert culprit(report) == "make_c"
    reproduced(report, capsys)


def test_our_precision_and_kept_nodes_hold_for_the_pieces(capsys):
    model = build()
    assert_models_agree(InferenceSession(model, precision="bf16"), theirs(model), X)
    session = InferenceSession(model, precision="bf16-weights", keep_fp32=["make_a", "make_y"])
    report = failure(session, theirs(model), rtol=1e-4, atol=1e-5)
    assert culprit(report) == "make_c"
    reproduced(report, capsys)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_a_fault_smaller_than_the_rounding_of_the_whole_is_found(precision, capsys):
    faulty = build(LAYERS.replace("d = Tanh(c)", "t = Tanh(c) d = Mul(t, k)"), k=np.float32(1.03))
    report = failure(InferenceSession(faulty, precision=precision), theirs(build()))
    assert culprit(report) == "make_d"
    reproduced(report, capsys)


def test_a_small_fault_of_our_runtime_is_found_in_a_quantised_model(plant):
    body = LAYERS.replace("MatMul(b, v)", "MatMul(b, v) s = Softmax(c)").replace("h(c)", "h(s)")
    quantization.quantize_dynamic(save(build(body)), "int8.onnx", reduce_range=True)
    plant("make_s")
    report = failure("int8.onnx", theirs("int8.onnx"))
    assert culprit(report) == "make_s" and "not all of it rounding" in report


def test_rounding_that_swamps_the_outputs_fails_and_blames_no_node():
    def cancelling(near):
        model = build("a = MatMul(x, w) b = MatMul(x, near) y = Sub(a, b)", near=W + near * V)
        return InferenceSession(model, precision="bf16"), theirs(model)

    report = failure(*cancelling(0.02))
    assert "No node is to blame" in report and "the most at 'make_y' (Sub)" in report
    assert "over 0.1" in failure(*cancelling(0.02), tolerance=0.1)
    assert assert_models_agree(*cancelling(0.02), X, tolerance=0.3).largest_error > 0.1


def test_a_folded_scale_is_no_fault_amid_rounding():
    plain = build("a = MatMul(x, w) b = Mul(a, k) y = Tanh(b)", k=np.float32(1.3))
    folded = build("a = MatMul(x, w) y = Tanh(a)", w=W * np.float32(1.3))
    result = assert_models_agree(InferenceSession(plain, precision="bf16"), theirs(folded), X)
    assert result.largest_error > 1e-3


def test_an_overflow_is_blamed_only_if_it_does_harm():
    def in_fp16(end):
        model = build(f"a = MatMul(x, w) b = Exp(a) y = {end}(b)")
        return InferenceSession(model, precision="fp16"), theirs(model), feeds

    feeds = {"x": X["x"] * 10}
    assert_models_agree(*in_fp16("Tanh"))
    assert "'make_b' (Exp), 'make_y' (Softmax)." in failure(*in_fp16("Softmax"))


def test_a_mask_that_a_piece_rounds_to_infinity_is_no_fault():
    body = "m = Mul(mask, low) a = MatMul(x, w) b = Add(a, m) y = Softmax(b)"
    signature = "(float[n, 32] x, float[32] mask) => (float[n, 32] y)"
    model = build(body, signature, low=np.finfo(np.float32).min)
    session = InferenceSession(model, precision="bf16-every-op")
    feeds = X | {"mask": np.float32(np.arange(32) > 20)}
    assert assert_models_agree(session, theirs(model), feeds).largest_error > 1e-3


def test_a_mask_that_fp16_saturates_is_not_blamed_for_other_rounding():
    body = """n = Neg(mask) m = Mul(n, high) a = MatMul(x, w) b = MatMul(x, near) c = Sub(a, b)
        d = Mul(c, k) e = Add(d, m) y = Softmax(e)"""
    signature = "(float[n, 32] x, float[32] mask) => (float[n, 32] y)"
    model = build(body, signature, high=np.float32(1e30), near=W + V / 100, k=np.float32(100))
    feeds = X | {"mask": np.float32(np.arange(32) > 20)}
    report = failure(InferenceSession(model, precision="fp16"), theirs(model), feeds)
    assert "No node is to blame" in report and "the most at 'make_c' (Sub)" in report


def test_a_pass_says_if_the_nodes_could_not_be_compared():
    session = InferenceSession(path := save(build()), precision="bf16")
    os.remove(path)
    with pytest.warns(UserWarning, match="only the outputs were compared"):
        assert_models_agree(session, build(), X)


BRANCH = """go = Constant<value = float {0}>() s = ReduceMax<keepdims = 0>(x) p = Greater(s, go)
    a = Tanh(x) y, more = If(p) <
    then_branch = t () => (float[n, 32] r, float[n, 32] q) {
        q = MatMul(a, w) r = Elu<alpha = 1.0>(q) },
    else_branch = e () => (float[n, 32] z, float[n, 32] o) {
        z = Neg(a) o = Abs(a) }>"""
LOOP = """a = Tanh(x) y = Loop(trips, "", x) <body = b (int64 i, bool c, float[n, 32] s) =>
    (bool d, float[n, 32] t) { d = Identity(c) r = Add(s, a) t = Elu<alpha = 1.0>(r) }>"""
FUNCTION = """<domain: "local", opset_import: ["": 20]>
    f (p) => (r) { q = Sin(p) r = Elu<alpha = 1.0>(q) }"""
SEQUENCE = """s = SplitToSequence<axis = 0>(x) c = ConcatFromSequence<axis = 0>(s)
    y = Elu<alpha = 1.0>(c)"""


@pytest.mark.parametrize(
    ("body", "more", "name"),
    [
        ("a = Sin(x) b = Elu<alpha = 1.0>(a) y = Cos(b)", "", "Elu_b"),
        (BRANCH, "", "Elu_r"),
        (LOOP, "", "Loop_y"),
        ("a = MatMul(x, w) y = local.f(a)", FUNCTION, "f_y/Elu_r"),
        (SEQUENCE, "", "Elu_y"),
    ],
    ids=["plain", "If", "Loop", "function", "sequence"],
)
def test_nodes_without_names_wherever_they_are(body, more, name, capsys):
    new, old = (
        build(body.replace("1.0", alpha), IN_OUT, more.replace("1.0", alpha), named=False, trips=3)
        for alpha in ("2.0", "1.0")
    )
    report = failure(new, theirs(old))
    assert culprit(report) == name
    reproduced(report, capsys)


def test_sequences_and_strings_as_inputs_and_outputs(capsys):
    signature = "(seq(float[2]) s, string[1] t) => (seq(float[2]) r, string[1] z)"
    body = "z = Identity(t) r = SequenceInsert(s, k)"
    new, old = (build(body, signature, k=np.float32([1, k])) for k in (2, 3))
    feeds = {"s": [np.float32([1, 2])], "t": np.array(["né"], object)}
    assert assert_models_agree(old, theirs(old), feeds).values == 5
    report = failure(new, old, feeds)
    assert culprit(report) == "make_r" and "item 1: " in report
    reproduced(report, capsys)


def test_external_data_is_read_and_written_and_the_users_files_stay(monkeypatch, capsys):
    monkeypatch.setattr(pieces, "_MAX_INLINE", 0)
    os.mkdir("mine")
    for name, v in (("new", U), ("old", V)):
        save(build(v=v), f"mine/{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "mine/optimised.onnx", 4
    reference = onnxruntime.InferenceSession("mine/old.onnx", options)
    before = {path: path.read_bytes() for path in Path("mine").iterdir()}
    report = failure("mine/new.onnx", reference, folder="kept/here")
    assert {path: path.read_bytes() for path in Path("mine").iterdir()} == before
    assert culprit(report) == "make_c" and len([*Path("kept/here").glob("*/*.onnx.data")]) == 2
    reproduced(report, capsys)


def test_under_install_onnxruntime_is_still_itself(plant, capsys):
    plant("make_c")
    path = save(build())
    with dnn.onnx.install():
        assert culprit(failure(path, theirs(path))) == "make_c"
        assert culprit(failure(theirs(path), path)) == "make_c"
        assert culprit(failure(theirs(path), theirs(path))) == "make_c"
        assert main(["run", path, "--against", "onnxruntime"]) == 1
    assert "'make_c'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("signature", "body", "words"),
    [
        ("float[n, 32] z", "z = Abs(x)", "different names: the candidate gives ['z']"),
        ("float[32, n] y", "a = Abs(x) y = Transpose(a)", "shape (32, 5), expected (5, 32)"),
        ("double[n, 32] y", "a = Abs(x) y = Cast<to = 11>(a)", "dtype float64, expected float32"),
        ("float[n, 32] y", "a = Sqrt(x) y = Mul(a, a)", "differ in NaN or infinity"),
        ("seq(float[1, 32]) y", "y = SplitToSequence(x)", "a sequence of 5"),
    ],
)
def test_outputs_of_another_kind(signature, body, words):
    report = failure(build(body, f"(float[n, 32] x) => ({signature})"), build("y = Abs(x)"))
    assert words in report and "stopped" not in report


def test_nothing_finite_proves_nothing():
    model, nan = build(), {"x": X["x"] * np.nan}
    assert "all NaN or infinite" in failure(model, theirs(model), nan)
    assert "are empty" in failure(model, theirs(model), {"x": X["x"][:0]})
    assert assert_models_agree(model, theirs(model), [nan, X]).values == 160


def test_the_failing_feed_is_named():
    new, old = build("y = Relu(x)"), build("y = Abs(x)")
    assert "differ on feed 1 in" in failure(new, old, ({"x": x} for x in (abs(X["x"]), X["x"])))


def test_the_outputs_fail_even_if_the_search_cannot_run():
    session = InferenceSession(path := save(build(v=U)))
    save(build(w=U, v=W, body=LAYERS + " z = Neg(y)"), path)
    assert re.search("differ in output 'y'.*\n.*stopped.*has changed", failure(session, build()))


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((len, "m.onnx", X), {}, TypeError, "the candidate must be a session"),
        (("m.onnx", "none.onnx", X), {}, FileNotFoundError, "none.onnx"),
        (("m.onnx", "m.onnx", []), {}, ValueError, "feeds is empty"),
        (("m.onnx", "m.onnx", X["x"]), {}, TypeError, "got ndarray"),
        (("m.onnx", "m.onnx", X | {"z": 1}), {}, ValueError, "an input 'z'"),
        (("m.onnx", "m.onnx", X), {"rtol": -1}, ValueError, "rtol must be 0 or more"),
        (("m.onnx", "m.onnx", X), {"tolerance": 1, "atol": 1}, ValueError, "not both"),
    ],
)
def test_bad_arguments(arguments, options, kind, words):
    save(build())
    with pytest.raises(kind, match=words):
        assert_models_agree(*arguments, **options)


def test_minilm_against_its_optimised_self_with_and_without_a_fault():
    path, feeds = models.path("minilm"), models.feeds("minilm", length=8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimised.onnx"
    reference = onnxruntime.InferenceSession(path, options)
    assert_models_agree("optimised.onnx", reference, feeds)
    model = onnx.load("optimised.onnx")
    node = [node for node in model.graph.node if node.op_type == "Softmax"][3]
    node.attribute[0].i = 2
    assert culprit(failure(scrambled(model), path, feeds)) == node.name
