"""OpTest, as tests that were written for Paddle use it."""

import numpy as np
import pytest
from support import BF16, F32, needs_onednn, normal

import onednn_ops as dnn
from onednn_ops.testing import OpTest

torch = pytest.importorskip("torch")
nn = torch.nn.functional

X, Y = normal((2, 4, 5, 6)), normal((2, 4, 5, 6), seed=1)
ROW, FILTERS, WEIGHTS = Y[0, 0, 0], normal((6, 2, 3, 3), seed=2), normal((30, 7), seed=3)
BIAS, LAST = WEIGHTS[0], X.transpose(0, 2, 3, 1).copy()
PLACE = object()  # in Paddle, a CPUPlace


def bits(x):
    """Paddle's way to bf16: the upper half of each fp32."""
    return (np.asarray(x, F32).view(np.uint32) >> 16).astype(np.uint16)


def declared(op_type, inputs, outputs, attrs=None, **fields):
    fields |= {"op_type": op_type, "inputs": inputs, "outputs": outputs, "attrs": attrs}
    return type("Case", (OpTest,), fields)()


def backends(check, *args, **options):
    with dnn.record() as calls:
        check(*args, **options)
    return {call.backend for call in calls}


def same_conv(x, w):
    return nn.conv2d(nn.pad(x, (0, 1, 1, 1)), w, stride=2, groups=2)


# The type, its float inputs, its attributes, and the same in PyTorch.
TYPES = [
    ("flatten2", {"X": X}, {"axis": 3}, lambda x: x.reshape(40, 6)),
    (
        "flatten_contiguous_range",
        {"X": X},
        {"start_axis": 1, "stop_axis": -2},
        lambda x: x.flatten(1, 2),
    ),
    ("reshape2", {"X": X}, {"shape": [0, -1, 3]}, lambda x: x.reshape(2, 40, 3)),
    ("squeeze2", {"X": X[:1, :, :1]}, {"axes": [-2, 1]}, lambda x: x.squeeze(2)),
    ("unsqueeze2", {"X": X}, {"axes": [0, -1]}, lambda x: x[None, ..., None]),
    (
        "transpose2",
        {"X": X},
        {"axis": [2, 0, 3, 1], "data_format": "NCHW"},
        lambda x: x.permute(2, 0, 3, 1),
    ),
    (
        "expand_v2",
        {"X": X[:, :1]},
        {"shape": [2, -1, 3, 5, -1]},
        lambda x: x.expand(2, -1, 3, 5, -1),
    ),
    ("relu", {"X": X}, {"use_cudnn": False}, torch.relu),
    ("relu6", {"X": 4 * X}, {}, nn.relu6),
    ("gelu", {"X": X}, {"approximate": True}, lambda x: nn.gelu(x, approximate="tanh")),
    ("swish", {"X": X}, {"beta": 0.3}, lambda x: x * torch.sigmoid(0.3 * x)),
    ("softplus", {"X": X}, {"beta": 2, "threshold": 3}, lambda x: nn.softplus(x, 2, 3)),
    ("scale", {"X": X}, {"scale": 3, "bias": 1, "bias_after_scale": False}, lambda x: 3 * (x + 1)),
    ("softmax", {"X": X}, {"axis": 1, "is_test": True}, lambda x: x.softmax(1)),
    ("elementwise_sub", {"Y": Y[0, :, :, 0], "X": X}, {"axis": 1}, lambda y, x: x - y[..., None]),
    (
        "elementwise_div",
        {"X": X[0, :, 0, 0], "Y": abs(Y) + 1},
        {"axis": 1},
        lambda x, y: x[:, None, None] / y,
    ),
    ("reduce_sum", {"X": X}, {}, lambda x: x.sum(0)),
    ("reduce_mean", {"X": X}, {"dim": [-1, 1], "keep_dim": True}, lambda x: x.mean((1, 3), True)),
    ("reduce_max", {"X": X}, {"dim": [1], "reduce_all": True}, torch.max),
    ("matmul_v2", {"X": X, "Y": Y[0]}, {"trans_y": True}, lambda x, y: x @ y.mT),
    ("matmul", {"X": X, "Y": Y}, {"transpose_X": True, "alpha": 0.5}, lambda x, y: x.mT @ y / 2),
    ("mul", {"X": X, "Y": WEIGHTS}, {"x_num_col_dims": 2}, lambda x, w: x.flatten(2) @ w),
    (
        "fc",
        {"Input": X, "Bias": BIAS, "W": WEIGHTS},
        {"in_num_col_dims": 2, "activation_type": "relu"},
        lambda x, b, w: torch.relu(x.flatten(2) @ w + b),
    ),
    (
        "conv2d",
        {"Input": X, "Filter": FILTERS},
        {"groups": 2, "strides": [2, 2], "padding_algorithm": "SAME"},
        same_conv,
    ),
    (
        "conv2d",
        {"Input": X, "Filter": FILTERS},
        {"groups": 2, "strides": [2, 2], "paddings": [1, 1, 0, 1], "fuse_activation": "relu"},
        lambda x, w: same_conv(x, w).relu(),
    ),
    (
        "pool2d",
        {"X": X},
        {"pooling_type": "avg", "ksize": [3, 3], "paddings": [1, 1]},
        lambda x: nn.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    ),
    (
        "pool2d",
        {"X": LAST},
        {"pooling_type": "max", "ksize": [1, 1], "global_pooling": True, "data_format": "NHWC"},
        lambda x: x.amax((1, 2), True),
    ),
    (
        "layer_norm",
        {"X": X, "Bias": ROW, "Scale": BIAS[:6]},
        {"begin_norm_axis": 3},
        lambda x, b, w: nn.layer_norm(x, (6,), w, b),
    ),
]
every_type = pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "f"), TYPES, ids=[row[0] for row in TYPES]
)


def in_torch(f, inputs):
    """The result, a cotangent, and the gradients for that."""
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs.values()]
    y = f(*tensors)
    seed = normal(tuple(y.shape), seed=9)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(seed))
    return y.detach().numpy(), seed, [g.numpy() for g in gradients]


@every_type
def test_paddles_types_agree_with_pytorch(op_type, inputs, attrs, f):
    y, seed, gradients = in_torch(f, inputs)
    case = declared(op_type, inputs, {"Out": y}, attrs)
    assert {"native", "numpy"} <= backends(case.check_output, check_dygraph=False, check_pir=True)
    case.check_grad(
        [*inputs], "Out", user_defined_grads=gradients, user_defined_grad_outputs=[seed], atol=2e-5
    )
    with pytest.raises(AssertionError, match=f"{op_type} on auto, output Out"):
        declared(op_type, inputs, {"Out": y + F32.type(0.01)}, attrs).check_output()


@needs_onednn
@every_type
@pytest.mark.parametrize("form", [np.asarray, bits])
def test_they_run_on_onednn_in_bf16_bits(op_type, inputs, attrs, f, form):
    y, seed, gradients = in_torch(f, inputs)
    given = {slot: bits(x) for slot, x in inputs.items()}
    attrs = attrs | {"use_mkldnn": True, "mkldnn_data_type": "bfloat16"}
    case = declared(op_type, given, {"Out": form(y)}, attrs)
    assert "onednn" in backends(case.check_output_with_place, PLACE, no_check_set=["XShape"])
    expected = {"user_defined_grads": [*map(form, gradients)]}
    case.check_grad_with_place(
        PLACE, [*inputs], "Out", **expected, user_defined_grad_outputs=[form(seed)]
    )
    with pytest.raises(AssertionError, match="on onednn, output Out"):
        declared(op_type, given, {"Out": form(1.1 * y)}, attrs).check_output()
    with pytest.raises(AssertionError, match=r"on onednn: .*differ"):
        case.check_grad([*inputs], "Out", **expected, user_defined_grad_outputs=[form(1.2 * seed)])


@needs_onednn
class TestInPaddlesOwnManner(OpTest):
    def setUp(self):
        self.op_type, self.use_onednn, self.dtype = "transpose2", True, np.float32
        self.inputs = {"X": X}
        self.attrs = {"axis": [1, 0, 2, 3], "onednn_data_type": "float32"}
        self.outputs = {"XShape": Y, "Out": X.swapaxes(0, 1)}

    def test_only_onednn_runs_it(self):
        assert not self.is_bfloat16_op()
        for place in self._get_places():
            ran = backends(self.check_output_with_place, place, 1e-5, no_check_set=["XShape"])
            assert ran == {"onednn"}

    def test_a_declared_xshape_is_checked_unless_left_out(self):
        with pytest.raises(AssertionError, match="output XShape: shape"):
            self.check_output(no_check_set=None)
        self.outputs["XShape"] = np.empty((0, *X.shape), F32)
        self.check_output(check_pir_onednn=self.check_pir_onednn)

    def test_gradients_by_differences(self):
        self.check_grad_with_place(PLACE, {"X"}, "Out", None, 0.005, False, 0.02, check_pir=True)


@pytest.mark.parametrize("where", ["attrs", "test"])
@pytest.mark.parametrize("flag", ["use_mkldnn", "use_onednn"])
@pytest.mark.parametrize(
    ("op_type", "x", "f"), [("erf", X, torch.erf), ("tanh", X.astype(float), torch.tanh)]
)
def test_asking_for_onednn_fails_if_it_does_not_do_the_work(op_type, x, f, flag, where):
    def case(on):
        given = {"attrs": {flag: on}} if where == "attrs" else {flag: on}
        return declared(op_type, {"X": x}, {"Out": f(torch.tensor(x)).numpy()}, **given)

    case(False).check_output()
    for check in case(True).check_output, case(True).check_grad:
        with pytest.raises(
            AssertionError, match=f"oneDNN is asked for, but {op_type} ran on numpy"
        ):
            check()


def test_a_place_may_name_a_device():
    case = declared("relu", {"X": X}, {"Out": X.clip(0)})
    assert backends(case.check_output_with_place, "native") == {"native"}
    with pytest.raises(ValueError, match="relu: unknown device 'gpu'"):
        case.check_output_with_place("gpu")


@pytest.mark.parametrize("op_type", ["flatten2", "Flatten2", "flatten"])
def test_xshape_need_not_be_declared(op_type):
    case = declared(op_type, {"X": X}, {"Out": X.reshape(2, -1)})
    case.check_output()
    case.check_output(no_check_set=["XShape"])
    case.check_grad(["X"], "Out")


@pytest.mark.parametrize("dtype", [np.uint16, "uint16", np.dtype("uint16"), "bfloat16", BF16])
def test_uint16_is_bf16_where_dtype_says_so(dtype):
    inputs = {"X": bits(X), "Y": bits(Y)}
    as_integers = {"Out": bits(X) + bits(Y)}
    declared("add", inputs, {"Out": bits(X + Y)}, dtype=dtype).check_output()
    declared("add", inputs, as_integers).check_output()
    with pytest.raises(AssertionError, match="output Out"):
        declared("add", inputs, as_integers, dtype=dtype).check_output()


def test_moved_bits_must_match_exactly():
    wrong = bits(X).reshape(2, -1)
    wrong[1, 7] ^= 2
    with pytest.raises(AssertionError, match="1 of 240"):
        declared("flatten", {"X": bits(X)}, {"Out": wrong}, dtype=np.uint16).check_output()


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_zeros_prove_nothing(dtype):
    x = np.random.default_rng(0).random((3, 4)).astype(dtype)
    case = declared("flatten2", {"X": x}, {"Out": x}, {"use_mkldnn": True}, dtype=dtype)
    with pytest.raises(AssertionError, match="all zeros, which proves nothing"):
        case.check_output()


@pytest.mark.parametrize(
    ("op_type", "x", "attrs", "right", "wrong"),
    [
        ("sum", X, {}, float(X.sum(dtype=float)), 1.0),
        ("max", X.astype(BF16), {"keepdims": True}, float(X.astype(BF16).max()), 0),
        ("max", np.arange(5, dtype=np.int8), {"keepdims": True}, 4, 4.5),
        ("min", np.arange(3, 9, dtype=np.uint8), {}, 3.0, 259),
    ],
)
def test_an_output_of_one_item_may_be_a_number(op_type, x, attrs, right, wrong):
    declared(op_type, {"X": x}, {"Out": right}, attrs).check_output()
    with pytest.raises(AssertionError, match="output Out"):
        declared(op_type, {"X": x}, {"Out": wrong}, attrs).check_output()


def test_only_pythons_numbers_take_the_results_shape():
    with pytest.raises(AssertionError, match="shape"):
        declared("max", {"X": X}, {"Out": X.max()}, {"keepdims": True}).check_output()


def test_a_number_does_not_stand_for_many_items():
    with pytest.raises(AssertionError, match="shape"):
        declared("abs", {"X": -np.ones(3, F32)}, {"Out": 1.0}).check_output()


def test_slots_hold_lists_and_take_the_place_of_attributes():
    parts = [("a", X), ("b", Y), ("c", X)]
    declared("sum", {"X": parts}, {"Out": X + Y + X}).check_grad(["b"], "Out")
    declared("stack", {"X": parts}, {"Y": np.stack([X, Y, X], -1)}, {"axis": -1}).check_output()
    inputs = {"AxisTensor": np.array([2]), "X": parts}
    declared("concat", inputs, {"Out": np.concatenate([X, Y, X], 2)}, {"axis": 0}).check_output()
    sizes = [("rows", np.array([-1])), ("columns", np.array([8]))]
    inputs = {"X": X, "ShapeTensor": sizes}
    declared("reshape2", inputs, {"Out": X.reshape(30, 8)}, {"shape": [240]}).check_output()
    inputs = {"X": X, "Max": np.array([0.5], F32)}
    declared("clip", inputs, {"Out": X.clip(-1, 0.5)}, {"min": -1.0, "max": 9.0}).check_output()


def test_layer_norm_gives_its_statistics():
    rows = X.reshape(8, 30).astype(float)
    outputs = {"Variance": rows.var(1), "Mean": rows.mean(1)}
    declared("layer_norm", {"X": X}, outputs, {"begin_norm_axis": 2}).check_output()


def test_casts_and_fp32_outputs():
    declared("cast", {"X": X}, {"Out": bits(X)}, {"in_dtype": 5, "out_dtype": 22}).check_output()
    x = bits(X).view(BF16).astype(F32)
    inputs, attrs = {"X": bits(X), "Y": bits(X)}, {"trans_y": True, "force_fp32_output": True}
    case = declared("matmul_v2", inputs, {"Out": x @ x.swapaxes(2, 3)}, attrs)
    with dnn.record() as calls:
        case.check_output_with_place("native")
    assert [call.op for call in calls][:3] == ["astype", "astype", "matmul"]


@pytest.mark.parametrize(
    ("op_type", "attrs", "error", "text"),
    [
        ("relu", {"scale_out": 2.0}, TypeError, "relu: unknown attribute 'scale_out'"),
        ("reduce_sum", {"keepdim": True}, TypeError, "'keepdim'; the nearest is 'keep_dim'"),
        ("max_pool", {"kernel": 2, "data_format": "NHWC"}, TypeError, "'data_format'"),
        ("scale", {"fuse_relu_before_depthwise_conv": True}, TypeError, "'fuse_relu_before"),
        ("elementwise_add", {}, TypeError, "elementwise_add: missing .*'Y'"),
        ("reshape2", {}, TypeError, "shape: it is given neither"),
        ("cast", {"out_dtype": 99}, ValueError, "cast: out_dtype 99"),
        ("pool2d", {"pooling_type": "lp", "ksize": [2, 2]}, ValueError, "'lp'"),
        (
            "pool2d",
            {"pooling_type": "max", "ksize": [2, 2], "adaptive": True},
            ValueError,
            "divide",
        ),
    ],
)
def test_what_could_change_values_is_refused(op_type, attrs, error, text):
    with pytest.raises(error, match=text):
        declared(op_type, {"X": X}, {"Out": X}, attrs).check_output()


def test_an_unknown_option_is_refused():
    case = declared("abs", {"X": X}, {"Out": abs(X)})
    for check in case.check_output, case.check_grad:
        with pytest.raises(TypeError, match="no option 'tolerance'"):
            check(tolerance=1)


@pytest.mark.parametrize("shape", [(0, 3, 3), (3, 0, 3)])
def test_empty_arrays_have_outputs_and_gradients(shape):
    x, row = np.zeros(shape, F32), ROW[:3]
    case = declared("cross", {"X": x, "Y": row}, {"Out": x}, {"dim": -1})
    case.check_output()
    case.check_grad(["X", "Y"], "Out")
    with pytest.raises(AssertionError, match="shape"):
        case.check_grad(["X"], "Out", user_defined_grads=[row])
    with pytest.raises(ValueError, match="no input is left"):
        case.check_grad(["X"], "Out", no_grad_set={"X"})


@needs_onednn
@pytest.mark.parametrize(("attrs", "alpha"), [({}, 0.01), ({"use_onednn": True}, 0.02)])
def test_a_test_that_is_plainly_paddles_gets_its_defaults(attrs, alpha):
    x = OpTest.np_dtype_to_base_dtype(X)
    declared("leaky_relu", {"X": x}, {"Out": np.maximum(X, alpha * X)}, attrs).check_output()


def test_only_one_item_may_have_a_gradient_of_zero():
    declared("softmax", {"X": X[0, 0, 0, :1]}, {"Out": 1.0}).check_grad(["X"], "Out")
    with pytest.raises(AssertionError, match="zero everywhere"):
        declared("relu", {"X": -abs(X) - 1}, {"Out": 0 * X}).check_grad(["X"], "Out")
