"""Workspaces, operators, nets and ONNXWhile."""

import numpy as np
import pytest
import support
from support import BF16, F32, assert_same_bits, assert_within, normal

import onednn_ops as dnn
from onednn_ops.core.op import OPERATORS
from onednn_ops.workspace import Net, Operator, Workspace, as_function
from onednn_ops.workspace.translations import functions

A, B, IMAGE = normal((5, 5)), normal((5, 5), seed=1), normal((2, 3, 4, 5))
B[0] = A[0]


def fed(**blobs):
    ws = Workspace()
    for name, value in blobs.items():
        ws.feed(name, value)
    return ws


def apply(type, *inputs, **attrs):
    blobs = {f"x{i}": x for i, x in enumerate(inputs)}
    ws = fed(**blobs)
    ws.run(Operator(type, list(blobs), ["y"], **attrs))
    return ws.fetch("y")


@pytest.mark.parametrize(
    ("type", "inputs", "expected"),
    [
        ("NCHW2NHWC", [IMAGE], IMAGE.transpose(0, 2, 3, 1)),
        ("NHWC2NCHW", [IMAGE], IMAGE.transpose(0, 3, 1, 2)),
        ("Add", [A, B], A + B),
        ("Sub", [A, B], A - B),
        ("Mul", [A, B], A * B),
        ("Div", [A, B], A / B),
        ("MatMul", [A.round(), B.round()], A.round() @ B.round()),
        ("Relu", [A], np.maximum(A, 0)),
        ("LT", [A, B], A < B),
        ("GT", [A, B], A > B),
        ("EQ", [A, B], A == B),
        ("Flatten", [IMAGE], IMAGE.reshape(2, 60)),
    ],
)
def test_caffe2_types_run_on_the_operators_device(type, inputs, expected, device):
    with dnn.record() as calls:
        y = apply(type, *inputs, device=device)
    np.testing.assert_array_equal(y, expected, strict=True)
    assert len(calls) == 1
    assert device in ("auto", calls[0].backend)


def test_every_public_operator_is_a_type_and_nothing_else_of_ours():
    public = {name for name in dnn.__all__ if name in OPERATORS}
    assert public >= {*support.FORMULAS, "astype", "transpose", "convert_layout", "flatten"}
    assert all(functions()[name] is getattr(dnn, name) for name in public - {"cross"})
    assert not {"pack", "loop", "product", "unary"} & set(functions())


def test_attributes_and_absent_inputs():
    assert_same_bits(apply("astype", A, dtype=BF16), A.astype(BF16))
    assert_same_bits(apply("max", IMAGE, axis=[0, 2], keepdims=True), IMAGE.max((0, 2), None, True))
    assert_same_bits(apply("convert_layout", A, source="HW", target="WH"), A.T)
    ws = fed(x=A, high=B, w=dnn.pack(np.eye(5, dtype=F32)))
    ws.run(Operator("clip", ["x", "", "high"], "y"))
    ws.run(Operator("linear", ["y", "w"], "y", activation="relu"))
    np.testing.assert_array_equal(ws.fetch("y"), np.maximum(np.minimum(A, B), 0))


def test_constant_fill():
    assert_same_bits(apply("ConstantFill", shape=[2, 1], value=1.5), np.full((2, 1), 1.5, F32))
    assert_same_bits(apply("ConstantFill"), np.zeros((), F32))
    assert_same_bits(apply("ConstantFill", A, value=2, dtype=BF16), np.full((5, 5), 2, BF16))
    assert_same_bits(apply("ConstantFill", shape=1, value=2**60, dtype=10), np.array([2**60]))


def test_print(capsys):
    fed(x=[1, 2]).run(Operator("Print", ["x"], []))
    assert capsys.readouterr().out == "x: array([1, 2])\n"


def test_a_net_mixes_devices_and_reruns_with_other_batch_sizes():
    net = Net(
        [
            Operator("MatMul", ["x", "w"], ["h"], device="native"),
            Operator("tanh", ["h"], ["h"]),
            Operator("softmax", ["h"], ["y"], device="native"),
        ],
        ["x", "w"],
        ["y"],
    )
    ws = fed(w=A)
    for batch in (1, 64, 7, 64):
        x = normal((batch, 5), seed=batch)
        ws.feed("x", x)
        with dnn.device("numpy"), dnn.record() as calls:
            ws.run(net)
        assert [call.backend for call in calls] == ["native", "numpy", "native"]
        expected = support.FORMULAS["softmax"](np.tanh(x.astype(float) @ A))
        assert_within(ws.fetch("y"), expected, 1e-5)


def test_strictness_reaches_an_operators_own_device():
    with dnn.device("auto", strict=True), pytest.raises(dnn.UnsupportedError, match="erf"):
        apply("erf", A, device="onednn")


def test_blobs_are_copied_in_and_out():
    x = A.copy()
    ws = fed(x=x)
    x[:] = 0
    ws.fetch("x")[:] = 1
    assert_same_bits(ws.fetch("x"), A)


def test_a_child_reads_its_parent_and_writes_to_itself():
    parent = fed(x=1.0)
    child = parent.child().child()
    parent.feed("late", 2.0)
    child.run(Operator("Add", ["x", "late"], ["x"]))
    assert (child.fetch("x"), parent.fetch("x")) == (3, 1)
    child.reset()
    assert child.fetch("x") == 1
    parent.reset()
    with pytest.raises(KeyError, match="no blob named 'x'"):
        child.fetch("x")


def test_a_sum_that_starts_with_integers_is_not_cut_down_to_them():
    whole = np.ones(5, np.int32)
    assert_same_bits(apply("Sum", whole, A), whole + A)


@pytest.mark.parametrize(
    ("last", "error", "text"),
    [
        (Operator("Relu", "wieght", "y"), KeyError, "Relu: .*'wieght'.*nearest is 'weight'"),
        (Operator("Sofmax", "x", "y"), ValueError, "'Sofmax'.*nearest is 'softmax'"),
        (Operator("softmax", "x", "y", axes=1), TypeError, "softmax: .*'axes'.*nearest is 'axis'"),
        (Operator("relu", "x", "y", out=A), TypeError, "relu: unknown attribute 'out'"),
        (Operator("Relu", "x", "y", alpha=1), TypeError, "unknown attribute 'alpha'$"),
        (Operator("MaxPool", "weight", "y", kernel=2, pads=[1] * 3), ValueError, r"pads .*1, 1, 1"),
        (Operator("Conv", ["weight"] * 2, "y", kernels=[4, 5, 1]), ValueError, "Conv: the kernel"),
        (Operator("Add", "x", "y"), TypeError, r"Add: missing .*\['x'\]"),
        (Operator("Relu", ["x", "x"], "y"), TypeError, "Relu: too many"),
        (Operator("Relu", "x", ["y", "z"]), ValueError, "Relu: gives 1 outputs"),
        (Operator("Add", ["x", "weight"], "y"), ValueError, "add: .*broadcast"),
        (Operator("ConstantFill", [], "y", shape=[-1]), ValueError, "ConstantFill: negative"),
        (Operator("ConstantFill", [], "y", dtype=4), TypeError, "ConstantFill: .*4"),
        (Operator("ConstantFill", "x", "y", shape=[1]), TypeError, "ConstantFill: .*not both"),
        (Operator("Relu", "x", "z"), KeyError, "Net output: no blob named 'y'"),
    ],
)
def test_a_failed_run_says_why_and_changes_nothing(last, error, text):
    ws = fed(x=A, weight=IMAGE)
    child = ws.child()
    net = Net([Operator("exp", "x", "x"), Operator("exp", "x", "new"), last], ["x"], ["y"])
    with pytest.raises(error, match=text):
        ws.run(net)
    for scope in (ws, child):
        assert_same_bits(scope.fetch("x"), A)
        with pytest.raises(KeyError):
            scope.fetch("new")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Operator("Relu", "x", "y", device="gpu"), ValueError, "Relu: .*'gpu'"),
        (lambda: Operator("Relu", [A], "y"), TypeError, "Relu: inputs must be names"),
        (lambda: Operator(dnn.relu, "x", "y"), TypeError, "must be a string"),
        (lambda: Net(["Relu"], [], []), TypeError, "expected Operators, got 'Relu'"),
        (lambda: Workspace().run("Relu"), TypeError, "got str"),
        (lambda: Workspace().run(Net([], ["x"], [])), KeyError, "Net input: no blob named 'x'"),
        (lambda: Workspace().feed(1, A), TypeError, "got 1"),
        (lambda: Workspace().feed("x", None), TypeError, "'x' must be an array"),
        (lambda: Workspace().feed("x", {}), TypeError, "got dict"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_as_function_takes_tracers_and_ignores_the_operators_device():
    f = as_function(Operator("Mul", ["x", "x"], ["y"], device="numpy"))
    with dnn.device("native"), dnn.record() as calls:
        (y,), pullback = dnn.vjp(f, A, B)
    assert {call.backend for call in calls} == {"native"}
    assert_same_bits(y, A * B)
    assert_same_bits(pullback((np.ones_like(A),))[0], B)
    with pytest.raises(TypeError, match="Mul: expected the inputs"):
        f(A)


FIBONACCI = Net(
    [
        Operator("Add", ["first", "second"], ["third"]),
        Operator("ConstantFill", [], ["limit"], shape=[1], value=100.0, dtype=np.float32),
        Operator("LT", ["third", "limit"], ["go_on"]),
    ],
    ["i", "cond", "first", "second"],
    ["go_on", "second", "third", "third"],
)
SUMS = [2, 3, 5, 8, 13, 21, 34, 55, 89, 144]
SCOPES = [{}, {"save_scopes": True}, {"disable_scopes": True}]


def fibonacci(count=100, start=True, outputs=("a", "b", "sums"), **attrs):
    ws = fed(count=np.array([count]), start=np.array([start]), one=np.ones(1, F32))
    attrs = {"body": FIBONACCI, "has_trip_count": True, "has_cond": True} | attrs
    return ws, Operator("ONNXWhile", ["count", "start", "one", "one"], outputs, **attrs)


@pytest.mark.parametrize("scopes", SCOPES, ids=str)
@pytest.mark.parametrize("start", [True, False])
def test_fibonacci(start, scopes):
    for count in range(101):
        ws, op = fibonacci(count, start, **scopes)
        ws.run(op)
        sums = SUMS[: count * start]
        assert_same_bits(ws.fetch("sums"), np.array(sums, F32))
        assert [ws.fetch(name).tolist() for name in "ab"] == [[n] for n in [1, 1, *sums][-2:]]


def test_the_loops_device_is_the_bodys(device):
    ws, op = fibonacci(device=device)
    with dnn.record() as calls:
        ws.run(op)
    assert ws.fetch("sums").tolist() == SUMS
    assert {call.backend for call in calls} == {"numpy" if device == "auto" else device}


def test_only_the_declared_inputs_stop_the_loop():
    ws, op = fibonacci(count=0, has_trip_count=False)
    ws.run(op)
    assert ws.fetch("sums").tolist() == SUMS
    ws, op = fibonacci(count=12, start=False, has_cond=False)
    ws.run(op)
    assert ws.fetch("sums").tolist() == [*SUMS, 233, 377]


def test_where_each_scope_mode_leaves_the_bodys_blobs():
    (plain, _), (saving, op), (shared, _) = runs = [fibonacci(**scopes) for scopes in SCOPES]
    for ws, operator in runs * 2:
        ws.run(operator)
    assert [scope.fetch("third")[0] for scope in saving.scopes[op]] == SUMS
    assert shared.fetch("third") == 144
    assert plain.scopes == shared.scopes == {}
    for ws in (plain, saving):
        with pytest.raises(KeyError):
            ws.fetch("third")


@pytest.mark.parametrize("scopes", SCOPES, ids=str)
def test_nested_loops_read_outer_blobs_and_swap_values(scopes):
    step = Net([Operator("Add", ["p", "step"], ["r"])], ["j", "d", "p", "q"], ["d", "q", "r"])
    attrs = {"has_trip_count": True, **scopes}
    inner = Operator("ONNXWhile", ["i", "", "u", "v"], ["u", "v"], body=step, **attrs)
    body = Net([inner], ["i", "c", "u", "v"], ["c", "u", "v", "u", "i"])
    ws = fed(n=4, x=[0, 0], y=[100, 100], step=[1, 2])
    inputs, outputs = ["n", "", "x", "y", "step"], ["x", "y", "firsts", "trips"]
    ws.run(Operator("ONNXWhile", inputs, outputs, body=body, num_loop_carried_deps=2, **attrs))
    assert ws.fetch("firsts").tolist() == [[0, 0], [100, 100], [101, 102], [3, 6]]
    assert ws.fetch("y").tolist() == [103, 106]
    assert_same_bits(ws.fetch("trips"), np.arange(4, dtype=np.int64))


@pytest.mark.parametrize(
    ("attrs", "error", "text"),
    [
        ({"has_trip_count": False, "has_cond": False}, ValueError, "never end"),
        ({"save_scopes": True, "disable_scopes": True}, ValueError, "cannot both"),
        ({"body": None}, TypeError, "must be a Net"),
        ({"body": Net([], ["i", "c"], ["c"])}, ValueError, "must take .* 2 carried"),
        ({"outputs": ["a"]}, ValueError, "2 values are carried"),
        ({"outputs": ["a", "b"]}, ValueError, "must give the condition"),
        ({"num_loop_carried_deps": 3}, ValueError, "is 3, with 2"),
        ({"has_condition": True}, TypeError, "nearest is 'has_cond'"),
    ],
)
def test_loop_errors(attrs, error, text):
    ws, op = fibonacci(**attrs)
    with pytest.raises(error, match=f"^ONNXWhile: .*{text}"):
        ws.run(op)


def test_an_interrupted_loop_changes_nothing():
    class Interrupting:
        def __array__(self, *args, **kwargs):
            raise KeyboardInterrupt

    stop = Operator("clip", ["third"], ["third"], max=Interrupting())
    body = Net([*FIBONACCI.operators, stop], FIBONACCI.inputs, FIBONACCI.outputs)
    ws, op = fibonacci(body=body, disable_scopes=True)
    ws.feed("third", -1)
    with pytest.raises(KeyboardInterrupt):
        ws.run(op)
    assert ws.fetch("third") == -1


def test_a_loop_refuses_gradients():
    f, one = as_function(fibonacci()[1]), np.ones(1, F32)
    assert f(3, True, one, one)[2].tolist() == SUMS[:3]
    with pytest.raises(TypeError, match="a loop cannot be differentiated"):
        dnn.vjp(lambda x: f(3, True, x, x), one)
