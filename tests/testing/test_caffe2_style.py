"""Operators and checks, as tests that were written for Caffe2 use them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F32, HAS_ONEDNN, normal

import onednn_ops as dnn
from onednn_ops.testing import OpTest, assert_reference_checks
from onednn_ops.workspace import Net, Operator, Workspace

torch = pytest.importorskip("torch")
nn = torch.nn.functional

X, Y = normal((2, 4, 5, 6)), normal((2, 4, 5, 6), seed=1)
FILTERS, WEIGHTS, BIAS = normal((6, 2, 3, 3), seed=2), normal((6, 30), seed=3), Y[0, 0, 0]
DEVICES = ["numpy", "native", *["onednn"] * HAS_ONEDNN]
CHECKS = OpTest()


def last(x):
    return np.moveaxis(x, 1, -1).copy()


def conv_last(x, w):
    x, w = nn.pad(x.movedim(-1, 1), (0, 2, 1, 0)), w.movedim(-1, 1)
    return nn.conv2d(x, w, stride=(1, 2), groups=2).movedim(1, -1)


TYPES = [
    ("Softmax", [X], {}, lambda x: x.flatten(1).softmax(1).reshape(x.shape)),
    ("LeakyRelu", [X], {"alpha": 0.3, "engine": "CUDNN"}, lambda x: nn.leaky_relu(x, 0.3)),
    ("Gelu", [X], {"fast_gelu": True}, lambda x: nn.gelu(x, approximate="tanh")),
    ("Transpose", [X], {"axes": np.array([3, 0, 2, 1])}, lambda x: x.permute(3, 0, 2, 1)),
    ("NCHW2NHWC", [X[0]], {}, lambda x: x.movedim(1, -1)),
    ("NHWC2NCHW", [X[None]], {}, lambda x: x.movedim(-1, 1)),
    ("Reshape", [X], {"shape": (0, -1, 3)}, lambda x: x.reshape(2, 40, 3)),
    ("Squeeze", [X[:1, :, :1]], {"dims": [2]}, lambda x: x.squeeze(2)),
    ("ExpandDims", [X], {"dims": [5, 0]}, lambda x: x[None, ..., None]),
    ("Concat", [X, Y], {"order": "NHWC"}, lambda x, y: torch.cat([x, y], 3)),
    ("Concat", [X, Y], {"axis": 1, "add_axis": 1}, lambda x, y: torch.stack([x, y], 1)),
    ("Mul", [X, Y[0, :, :, 0]], {"broadcast": 1, "axis": 1}, lambda x, y: x * y[..., None]),
    (
        "Sub",
        [X, Y[0, :, 0, 0]],
        {"broadcast": 1, "axis_str": "C"},
        lambda x, y: x - y[:, None, None],
    ),
    ("Sum", [X, Y, 2 * X], {}, lambda x, y, z: x + y + z),
    ("Max", [X, Y, -X], {}, lambda x, y, z: x.maximum(y).maximum(z)),
    ("ReduceMean", [X], {"axes": [0, 2]}, lambda x: x.mean((0, 2), True)),
    ("MatMul", [X, WEIGHTS], {"axis_a": 2, "trans_b": 1}, lambda x, w: x.reshape(8, 30) @ w.T),
    ("BatchMatMul", [X, Y], {"trans_a": 1}, lambda x, y: x.mT @ y),
    ("FC", [X, WEIGHTS, BIAS], {"axis": 2}, lambda x, w, b: nn.linear(x.flatten(2), w, b)),
    (
        "Conv",
        [X, FILTERS, BIAS],
        {"kernel": 3, "pad": 1, "group": 2},
        lambda x, w, b: nn.conv2d(x, w, b, 1, 1, 1, 2),
    ),
    (
        "Conv",
        [last(X), last(FILTERS)],
        {"order": "NHWC", "group": 2, "stride_w": 2, "pad_t": 1, "pad_r": 2},
        conv_last,
    ),
    ("MaxPool", [X], {"kernel": 2}, lambda x: nn.max_pool2d(x, 2, 1)),
    (
        "AveragePool2D",
        [X],
        {"kernels": [3, 2], "pads": [1, 0, 1, 0], "stride": 2},
        lambda x: nn.avg_pool2d(x, (3, 2), 2, (1, 0), count_include_pad=False),
    ),
    ("AveragePool", [X], {"global_pooling": True}, lambda x: x.mean((2, 3), True)),
]


@pytest.mark.parametrize(("type", "inputs", "attrs", "f"), TYPES, ids=[row[0] for row in TYPES])
def test_caffe2s_types_agree_with_pytorch(type, inputs, attrs, f):
    op = Operator(type, [f"x{i}" for i in range(len(inputs))], ["y"], **attrs)

    def reference(*arrays):
        return [f(*map(torch.tensor, arrays)).numpy()]

    def gradients(cotangent, outputs, arrays):
        made = torch.autograd.functional.vjp(
            f, (*map(torch.tensor, arrays),), torch.tensor(cotangent)
        )
        return [g.numpy() for g in made[1]]

    with dnn.record() as calls:
        CHECKS.assertDeviceChecks(DEVICES, op, inputs, [0])
    assert {call.backend for call in calls} == {*DEVICES}
    CHECKS.assertReferenceChecks(
        "native", op, inputs, reference, None, 1e-4, output_to_grad="y", grad_reference=gradients
    )


def test_each_check_can_fail():
    op = Operator("Tanh", ["x"], ["y"])
    with pytest.raises(AssertionError, match="values differ"):
        CHECKS.assertReferenceChecks("native", op, [X], lambda x: [np.sin(x)])
    wrong = {"output_to_grad": "y", "grad_reference": lambda g, outputs, inputs: [g]}
    with pytest.raises(AssertionError, match="values differ"):
        CHECKS.assertReferenceChecks("native", op, [X], lambda x: [np.tanh(x)], **wrong)
    with pytest.raises(AssertionError, match="same backend"):
        CHECKS.assertDeviceChecks(["numpy", "onednn"], Operator("Erf", ["x"], ["y"]), [X], [0])
    with pytest.raises(AssertionError, match="gradient of input 0"):
        CHECKS.assertGradientChecks("native", op, [X], 0, [0], threshold=1e-12)


def test_any_reference_may_give_python_numbers_for_one_item():
    def f(x):
        return dnn.sum(x, keepdims=True), dnn.max(x)

    x = np.arange(12, dtype=F32).reshape(3, 4)
    assert_reference_checks(f, [x], lambda x: (66, 11.0))
    with pytest.raises(AssertionError, match="got 66, expected 65"):
        assert_reference_checks(f, [x], lambda x: (65, 11.0))
    with pytest.raises(AssertionError, match="shape"):
        assert_reference_checks(f, [x], lambda x: (x.sum(), 11.0))
    with pytest.raises(AssertionError, match="shape"):
        assert_reference_checks(dnn.abs, [x], lambda x: 1)


class TestInCaffe2sOwnManner(OpTest):
    @given(rows=st.integers(0, 3), sign=st.sampled_from([-1, 1]), gc=st.sampled_from(DEVICES))
    @settings(max_examples=15)
    def test_drawn_inputs_may_be_empty_or_flat(self, rows, sign, gc):
        op, x = Operator("Relu", ["X"], ["X"]), sign * (abs(X[0, 0, :rows]) + 1)
        self.assertDeviceChecks(DEVICES, op, [x], [0], threshold=0.01)
        self.assertGradientChecks(gc, op, [x], 0, [0], stepsize=0.05)
        (y,) = self.assertReferenceChecks(gc, op, [x, 0], lambda x, least: (x.clip(least),))
        assert y.shape == x.shape

    def test_a_loop_whose_reference_counts_in_python(self):
        body = Net()
        body.inputs.extend(["i", "go", "value"])
        body.outputs.extend(["go", "doubled", "value"])
        body.operators.extend([Operator("Add", ["value", "value"], ["doubled"])])
        op = Operator("ONNXWhile", ["n", "go", "x"], ["y", "all"], body=body, has_trip_count=True)
        inputs = [np.array(5), np.array(True), np.ones(1, F32)]

        def doubling(n, go, x):
            return 2 ** int(n), [2**i for i in range(n)]

        self.assertReferenceChecks("native", op, inputs, doubling)
        with pytest.raises(AssertionError, match="got 32, expected 16"):
            self.assertReferenceChecks("native", op, inputs, lambda *x: (16, doubling(*x)[1]))

    def test_second_outputs(self):
        ws = Workspace()
        ws.feed("x", X, "numpy")
        ws.feed("shape", np.array([-1, 12], np.int32))
        ws.run(Operator("Reshape", ["x", "shape"], ["y", "old_shape"]))
        ws.run(Operator("Concat", ["x", "x"], ["z", "lengths"]))
        assert ws.fetch("y").shape == (20, 12)
        assert (ws.fetch("old_shape").tolist(), ws.fetch("lengths").tolist()) == (
            [2, 4, 5, 6],
            [4, 4],
        )


@pytest.mark.parametrize(
    ("type", "inputs", "attrs", "error", "text"),
    [
        ("MaxPool", "x", {"kernel": 2, "legacy_pad": 3}, TypeError, "MaxPool: .*'legacy_pad'"),
        (
            "MaxPool",
            "x",
            {"kernel": 2, "pad": 1, "pad_t": 0},
            TypeError,
            "repeated attribute 'pad'",
        ),
        ("Conv", "xw", {"kernel": 5, "group": 2}, ValueError, r"kernel is 5, but .*\(3, 3\)"),
        ("Add", "xx", {"axis": 1}, ValueError, "needs broadcast=1"),
        ("Add", "xb", {"axis": 4, "broadcast": 1}, ValueError, "does not fit"),
        ("Concat", "xx", {"order": "HW"}, ValueError, "got 'HW'"),
        ("Reshape", "x", {}, TypeError, "Reshape: give the shape once"),
    ],
)
def test_bad_attributes_are_named(type, inputs, attrs, error, text):
    ws = Workspace()
    for name, value in {"x": X, "w": FILTERS, "b": BIAS}.items():
        ws.feed(name, value)
    with pytest.raises(error, match=text):
        ws.run(Operator(type, [*inputs], ["y"], **attrs))
