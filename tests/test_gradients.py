"""dnn.grad and dnn.vjp against PyTorch's autograd in float64."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import BF16, DEVICES, EPS, F32, FORMS, assert_same_bits, assert_within, normal

import onednn_ops as dnn
from onednn_ops.core.op import OPERATORS
from onednn_ops.ops.control import loop

torch = pytest.importorskip("torch")
F = torch.nn.functional
F64 = np.dtype(np.float64)
M, T, IMAGE = (6, 11), (4, 3, 5), (2, 3, 4, 5)
ROWS, PICKS = np.array([0, 2, 2, -1]), np.array([[1, 0], [1, 2]])


class Case(NamedTuple):
    """`theirs` is None where one function serves both libraries."""

    ours: Any
    theirs: Any = None
    shapes: Any = (M,)
    positive: bool = False


def same(name, theirs=None, shapes=(M,), positive=False, **attrs):
    ours = partial(getattr(dnn, name), **attrs)
    return Case(ours, theirs or partial(getattr(F, name, None) or getattr(torch, name), **attrs),
                shapes, positive)  # fmt: skip


def our_linear(activation):
    return lambda x, w, b: dnn.linear(x, w, b, activation)


PRODUCTS = [(M, (11, 4)), ((5,), (5,)), ((5,), (2, 5, 3)), (T, (5,)), (T, (5, 2)),
            ((2, 1, 3, 5), (4, 5, 2)), ((2, 3), T)]  # fmt: skip
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
OPERATOR_CASES = {
    **{n: same(n) for n in "relu leaky_relu elu gelu silu sigmoid softplus".split()},  # noqa: SIM905
    **{n: same(n) for n in ("tanh", "exp", "abs", "erf")},
    **{n: same(n, positive=True) for n in ("log", "sqrt")},
    "leaky_relu alpha": same("leaky_relu", lambda x: F.leaky_relu(x, 0.3), alpha=0.3),
    "elu alpha": same("elu", alpha=1.7),
    "gelu tanh": same("gelu", approximate="tanh"),
    "softplus": same("softplus", partial(F.softplus, threshold=700)),
    "clip": same("clip", min=-1, max=0.5),
    "clip arrays": same("clip", shapes=(M, (11,), (6, 1))),
    "clip above": Case(lambda x, b: dnn.clip(x, None, b), lambda x, b: x.clip(None, b), (M, M)),
    **{
        f"{name} {shapes}": same(name, shapes=shapes)
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
        for shapes in [(M, M), ((4, 1, 5), (3, 1)), ((), M)]
    },
    **{
        f"{name} {axis} {keep}": same(
            name, partial(f, dim=axis, keepdim=keep), [T], axis=axis, keepdims=keep
        )
        for name, f in REDUCTIONS.items()
        for axis, keep in [(None, False), (1, False), ((0, -1), True)]
    },
    **{
        f"{name} {axis}": same(name, partial(getattr(torch, name), dim=axis), [T], axis=axis)
        for name in ("softmax", "log_softmax")
        for axis in (0, -1)
    },
    "cumprod": same("cumprod", lambda x: x.cumprod(-2), [T], axis=-2),
    "layer_norm": same("layer_norm", lambda x: F.layer_norm(x, [11], eps=0.1), eps=0.1),
    "layer_norm affine": same(
        "layer_norm", lambda x, w, b: F.layer_norm(x, [5], w, b), [T, (5,), (5,)]
    ),
    **{f"matmul {shapes}": same("matmul", shapes=shapes) for shapes in PRODUCTS},
    **{
        f"linear {name}": Case(
            our_linear(name), lambda x, w, b, f=f: f(x @ w + b), [T, (5, 7), (7,)]
        )
        for name, f in [(None, torch.clone), ("relu", F.relu), ("gelu", F.gelu), ("silu", F.silu)]
    },
    "conv": same(
        "conv",
        partial(F.conv2d, stride=2, padding=1, groups=3),
        [IMAGE, (6, 1, 3, 2), (6,)],
        stride=2,
        padding=1,
        groups=3,
    ),
    "conv dilated": same("conv", partial(F.conv1d, dilation=2), [T, (2, 3, 2)], dilation=2),
    "max_pool": same("max_pool", lambda x: F.max_pool2d(x, 2, 1), [IMAGE], kernel=2, stride=1),
    "avg_pool": same(
        "avg_pool", lambda x: F.avg_pool2d(x, 2, ceil_mode=True), [IMAGE], kernel=2, ceil_mode=True
    ),
    "transpose": same("transpose", lambda x: x.permute(2, 0, 1), [T], axes=(-1, 0, 1)),
    "nchw_to_nhwc": same("nchw_to_nhwc", lambda x: x.permute(0, 2, 3, 1), [IMAGE]),
    "nhwc_to_nchw": same("nhwc_to_nchw", lambda x: x.permute(0, 3, 1, 2), [IMAGE]),
    "convert_layout": same(
        "convert_layout", lambda x: x.permute(1, 2, 0), [T], source="CHW", target="HWC"
    ),
    "flatten": same("flatten", lambda x: x.reshape(6, 20), [IMAGE], axis=2),
    "astype": Case(lambda x: dnn.astype(x, x.dtype, saturate=True), torch.clone),
    "cross": same("cross", torch.linalg.cross, [(7, 3), (7, 3)]),
    "cross axis": same("cross", partial(torch.linalg.cross, dim=1), [T, (1, 3, 5)], axis=1),
    "cross ranks": same(
        "cross", lambda a, b: torch.linalg.cross(a, b[:, None], dim=0), [(3, 2, 5), (3, 5)], axis=0
    ),
}


def attention(lib, softmax, q, k, v):
    return lib.matmul(softmax(lib.matmul(q, k.mT) * 0.25, -1), v)


def recurrence(lib, h, w):
    for _ in range(4):
        h = lib.tanh(h @ w * 0.2) + h * 0.5
    return h


def accumulated(x):
    total = x[0]
    for row in x:
        total = total + row * row if row.sum() > 0 else total - row
    return total


COMPOSED_CASES = {
    "attention": Case(
        partial(attention, dnn, dnn.softmax), partial(attention, torch, torch.softmax), [T] * 3
    ),
    "recurrence": Case(partial(recurrence, dnn), partial(recurrence, torch), [M, (11, 11)]),
    "block": Case(
        lambda x, w: dnn.layer_norm(x + dnn.linear(x, w, activation="gelu")),
        lambda x, w: F.layer_norm(x + F.gelu(x @ w), [11]),
        [M, (11, 11)],
    ),
    "cross entropy": Case(
        lambda x: -dnn.log_softmax(x)[np.arange(4), ROWS].mean(),
        lambda x: F.cross_entropy(x, torch.tensor(ROWS % 11)),
        [(4, 11)],
    ),
    "control flow": Case(accumulated),
    "operators": Case(lambda a, b: (2 - a) * -b / (abs(a) + 1) + 3 / (b * b + 1), None, [M, M]),
    "powers": Case(lambda a: a**2 + a**3 + a**0.5 + a**-1 + a**1.7 + 2**a, positive=True),
    "power of arrays": Case(lambda a, b: a**b, None, [M, (11,)], True),
    "methods": Case(lambda a: (a.T @ a).reshape(-1, 11).clip(-9, 9).sum(0) + a.mean() * a.max()),
    "views": Case(lambda a: a.swapaxes(0, 2)[None].squeeze().ravel() * a.flatten(), None, [T]),
    **{
        f"index {key}": Case(lambda a, key=key: a[key], None, [T])
        for key in [1, np.s_[1:, ::2], np.s_[..., None, -1], np.s_[2, 1, 0], np.s_[3:1], ROWS,
                    np.s_[:, PICKS], np.s_[ROWS, ROWS], [0, 0]]
    },
    "reversed": Case(lambda a: a[::-1, 8:2:-2], lambda a: a.flip(0)[:, [8, 6, 4]]),
    **{
        f"np.{name}": Case(getattr(np, name), getattr(torch, name), positive=True)
        for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "log1p", "expm1", "square")
    },
    **{
        f"np.{name}": Case(partial(f, np), partial(f, torch), shapes)
        for name, f, shapes in [
            ("where", lambda lib, a, b: lib.where(a > b, a * b, b), [M, (11,)]),
            ("concatenate", lambda lib, a, b: lib.concatenate([a, b, a], -1), [M, (6, 2)]),
            ("stack", lambda lib, a, b: lib.stack([a, b], 1), [M, M]),
            ("einsum", lambda lib, a, b: lib.einsum("bij,jkb->kbi", a, b), [T, (5, 2, 4)]),
            ("tensordot", lambda lib, a, b: lib.tensordot(a, b, 2), [T, (3, 5, 2)]),
            ("outer", lambda lib, a, b: lib.outer(a, b), [(4,), (5,)]),
            ("dot", lambda lib, a, b: lib.dot(a, b), [(5,), (5,)]),
            ("broadcast_to", lambda lib, a: lib.broadcast_to(a, T), [(3, 1)]),
            ("moveaxis", lambda lib, a: lib.moveaxis(a, 0, -1), [T]),
            ("argmax", lambda lib, a: a[lib.argmax(a)], [(9,)]),
            ("norm", lambda lib, a: lib.linalg.norm(a), [M]),
        ]
    },
    "np.var": Case(
        lambda a: np.var(a, 1, ddof=1) + a.std(), lambda a: a.var(1) + a.std(None, False)
    ),
    "np.cumsum": Case(lambda a: a.cumsum(-2), None, [T]),
    **{f"np.cumprod {n}": Case(lambda a, n=n: a.cumprod(n), None, [T]) for n in (0, 1, -1)},
    "np.cumprod flat": Case(np.cumprod, lambda a: a.ravel().cumprod(0), [(3, 6)]),
    "np.split": Case(lambda a: np.multiply(*np.split(a, 2)), lambda a: a[:3] * a[3:]),
    "np.take": Case(lambda a: np.take(a, PICKS), lambda a: a.take(torch.tensor(PICKS))),
}  # fmt: skip
CASES = OPERATOR_CASES | COMPOSED_CASES


def inputs_of(case, dtype):
    inputs = [normal(shape, dtype, seed) for seed, shape in enumerate(case.shapes)]
    return [np.asarray(abs(x) + 0.25, dtype) for x in inputs] if case.positive else inputs


def torch_vjp(f, inputs, cotangent):
    tensors = [torch.tensor(x.astype(F64), requires_grad=True) for x in inputs]
    y = f(*tensors)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(cotangent.astype(F64)))
    return y.detach().numpy(), [g.numpy() for g in gradients]


def assert_near(actual, expected, dtype, roundings=0):
    """Within 32 ULP of the largest value before the last rounding, and any to bf16 on the way."""
    assert type(actual) is np.ndarray
    assert actual.dtype == dtype
    relative = 32 * (2.0**-52 if dtype == F64 else EPS) + roundings * 2.0**-8 * (dtype == BF16)
    assert_within(actual, expected, relative * np.abs(expected).max(initial=0))


def compare(case, inputs, roundings=0):
    """Returns the calls of the backward pass."""
    before = [x.tobytes() for x in inputs]
    y, pullback = dnn.vjp(case.ours, *inputs)
    cotangent = normal(y.shape, y.dtype, seed=99)
    if y.ndim and not all(x.ndim for x in inputs):
        # A scalar's gradient is one sum. If its terms cancel, even their exact sum is far off.
        cotangent = np.copysign(cotangent, y)
    with dnn.record() as calls:
        gradients = pullback(cotangent)
    value, expected = torch_vjp(case.theirs or case.ours, inputs, cotangent)
    assert_near(y, value, y.dtype, roundings)
    for x, gradient, wanted in zip(inputs, gradients, expected, strict=True):
        assert_near(gradient, wanted, x.dtype, roundings)
        assert not any(np.shares_memory(gradient, other) for other in (*inputs, cotangent, y))
    assert [x.tobytes() for x in inputs] == before
    return calls


def assert_ran_on(device, calls):
    """Each call ran on the device, unless its operator has no route there."""
    assert calls
    if device != "auto":
        assert device in {call.backend for call in calls}
        strays = [c for c in calls if c.backend != device and getattr(OPERATORS[c.op], device)]
        # A power compares its exponent with 0, and two Python numbers are NumPy's work.
        numbers = "arithmetic", "Python integer"
        strays = [
            c for c in strays if c.op != "not_equal" or all(n not in c.reason for n in numbers)
        ]
        assert {c.reason for c in strays} <= {"an array is empty", "there is no kernel for it"}


# These gradients are worked out from the result, which has been rounded to bf16.
FROM_RESULT = ("exp", "sqrt", "softmax", "divide")


@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_every_operator(name, device, dtype):
    with dnn.device(device):
        roundings = name.split()[0] in FROM_RESULT
        assert_ran_on(device, compare(CASES[name], inputs_of(CASES[name], dtype), roundings))


@pytest.mark.parametrize("name", COMPOSED_CASES)
def test_compositions(name, device):
    with dnn.device(device):
        assert_ran_on(device, compare(CASES[name], inputs_of(CASES[name], F32)))


@pytest.mark.parametrize("name", CASES)
def test_fp64_is_never_narrowed(name, device):
    with dnn.device(device):
        calls = compare(CASES[name], inputs_of(CASES[name], F64))
    computed = [call for call in calls if not OPERATORS[call.op].moves and call.op != "cross"]
    on_kernels = {call.op for call in computed if call.backend != "numpy"}
    assert {call.backend for call in computed} <= {"numpy", "native"}
    if device == "native":
        assert on_kernels >= {call.op for call in computed} & {"add", "multiply", "sum", "exp"}
    else:  # these arrays are small, but NumPy has no sigmoid and no erf
        assert on_kernels <= ({"sigmoid", "erf"} if device == "auto" else set())


@pytest.mark.parametrize("name", ["block", "operators", "cross entropy", "np.einsum"])
def test_compositions_in_bf16(name, device):
    with dnn.device(device):
        assert_ran_on(device, compare(CASES[name], inputs_of(CASES[name], BF16), roundings=4))


def test_no_public_operator_goes_untested():
    tested = {name.split()[0] for name in OPERATOR_CASES}
    public = [OPERATORS[name] for name in dnn.__all__ if name in OPERATORS]
    assert {op.name for op in public if op.grad or op.expand} <= tested


def test_auto_accelerates_a_large_backward_pass():
    case = CASES["block"]
    calls = compare(case, [normal((96, 11, 11)), normal((11, 11), seed=1, scale=0.3)])
    assert {c.backend for c in calls if c.op in ("multiply", "erf", "exp")} <= {"native", "onednn"}


@given(
    mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=1, max_side=4),
    st.sampled_from(DEVICES),
    st.sampled_from([form for form in FORMS if form != "big-endian"]),
)
def test_any_broadcast_is_undone(shapes, device, form):
    case = Case(lambda a, b, c: a * b - c, None, shapes.input_shapes)
    with dnn.device(device):
        compare(case, [FORMS[form](x) for x in inputs_of(case, F32)])


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "elu", "abs", "clip", "max 1 False", "min None False"]
)
def test_kinks_and_ties_follow_pytorch(name, device, dtype):
    with dnn.device(device):
        compare(CASES[name], [np.array([[0, -1, 0.5, 0.5], [-1, 2, 2, 2]], dtype)])


@pytest.mark.parametrize("length", [0, 1, 2, 4, 5])
def test_the_gradient_of_running_products_holds_at_zeros(length, device, dtype):
    zeros = (np.arange(32)[:, None] >> np.arange(length)) % 2 == 1  # in every pattern
    x = normal(zeros.shape, dtype)
    x[zeros] = 0
    with dnn.device(device):
        compare(same("cumprod", lambda x: x.cumprod(1), axis=1), [x])


def test_a_tie_in_maximum_is_shared(device):
    with dnn.device(device):
        for name in ("maximum", "minimum"):
            compare(same(name), [np.array([1, 2, 3], F32), np.array([1, 5, 0], F32)])


def test_bf16_gradients_accumulate_in_fp32():
    one = np.ones((), BF16)
    assert dnn.grad(lambda b: dnn.sum(np.ones(1000, BF16) + b))(one) == 1000
    assert dnn.grad(lambda b: sum(b * 1 for _ in range(300)))(one) == 300


def test_each_gradient_has_its_arguments_dtype():
    case = Case(lambda a, b, c: a * b * c, None, [M] * 3)
    compare(case, [normal(M, dtype, seed) for seed, dtype in enumerate([BF16, F32, F32])])
    gradients = dnn.grad(lambda a, b: (a * b).sum(), (0, 1))(normal(M), normal(M, F64))
    assert [g.dtype for g in gradients] == [F32, F64]


def test_packed_weights_pass_a_gradient_to_the_other_operand(dtype):
    w = normal((11, 20), dtype)
    packed, theirs = dnn.pack(w), torch.tensor(w.astype(F64))
    compare(Case(lambda x: dnn.matmul(x, packed), lambda x: x @ theirs), [normal(M, dtype)])
    compare(Case(lambda x: dnn.linear(x, packed), lambda x: x @ theirs), [normal(M, dtype)])


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(name):
    case, inputs = CASES[name], inputs_of(CASES[name], F64)
    argnums = tuple(range(len(inputs)))

    def ours(*args):
        gradients = dnn.grad(lambda *x: np.sin(case.ours(*x) * 0.1).sum(), argnums)(*args)
        return sum((g * g).sum() for g in gradients)

    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    loss = torch.sin((case.theirs or case.ours)(*tensors) * 0.1).sum()
    first = torch.autograd.grad(loss, tensors, create_graph=True)
    second = torch.autograd.grad(sum((g * g).sum() for g in first), tensors)
    for actual, expected in zip(dnn.grad(ours, argnums)(*inputs), second, strict=True):
        assert_within(actual, expected.numpy(), 1e-11 * np.abs(expected.numpy()).max())


def test_nested_derivatives_are_not_confused():
    assert dnn.grad(lambda x: x * dnn.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert dnn.grad(lambda x: x * dnn.grad(lambda y: x * y)(2.0))(3.0) == 6
    assert dnn.grad(dnn.grad(dnn.grad(lambda x: x**4)))(2.0) == 48


def test_nested_arguments_and_results():
    def f(params, x):
        return {"y": x @ params["layers"][0] + params["bias"], "same": (x, x)}

    x, w, b, g = normal((2, 3)), normal((3, 4), seed=1), normal(4, seed=2), normal((2, 4), seed=3)
    result, pullback = dnn.vjp(f, {"layers": [w, w], "bias": b}, x)
    assert_near(result["y"], x.astype(F64) @ w + b, F32)
    for cotangent in ({"y": g, "same": (x, x)}, {"same": (x, x), "y": g}):
        params, dx = pullback(cotangent)
        assert_near(params["layers"][0], x.T.astype(F64) @ g, F32)
        assert_same_bits(params["layers"][1], np.zeros_like(w))
        assert_near(params["bias"], g.sum(0), F32)
        assert_near(dx, g.astype(F64) @ w.T + 2 * x, F32)


def test_argnums_and_other_arguments():
    def f(a, label, b, scale=1):
        return (a * b * b).sum() * scale * len(label)

    assert dnn.grad(f)(2.0, "xy", 3.0, scale=5) == 90
    assert dnn.grad(f, argnums=-1)(2.0, "x", 3.0) == 12
    assert dnn.grad(f, argnums=(2, 0))(2.0, "x", 3.0) == (12, 9)
    assert_same_bits(dnn.grad(lambda x: 1.0)(normal(3)), np.zeros(3, F32))


def test_a_pullback_can_be_reused_after_its_results_are_overwritten():
    x = normal(M)
    y, pullback = dnn.vjp(dnn.softmax, x)
    y[:] = 0
    for seed in (1, 2, 1):
        g = normal(M, seed=seed)
        (actual,) = pullback(g)
        assert_near(actual, torch_vjp(lambda t: t.softmax(-1), [x], g)[1][0], F32)
        actual[:] = 0


@pytest.mark.parametrize(
    ("f", "error", "text"),
    [
        (dnn.relu, ValueError, r"grad: .*one number, got shape \(3,\)"),
        (lambda x: (x.sum(), x.sum()), ValueError, "grad: .*got a tuple"),
        (lambda x: None, TypeError, "grad: expected arrays, got None"),
        (lambda x: np.asarray(x).sum(), TypeError, "would lose the gradient"),
        (lambda x: float(x.sum()), TypeError, "would lose the gradient"),
        (lambda x: np.sort(x)[0], TypeError, "numpy.sort has no gradient"),
        (lambda x: np.arctan(x).sum(), TypeError, "numpy.arctan has no gradient"),
        (lambda x: (x * 1j).sum(), TypeError, "multiply with a complex64 result"),
        (lambda x: dnn.exp(x, out=np.ones(3, F32)), TypeError, "exp: out="),
        (lambda x: x + np.ones(2, F32), ValueError, "add: .*broadcast"),
        (lambda x: loop(lambda i, c, v: (c, v), 1, None, [x]), TypeError, "loop: .*differentiated"),
    ],
)
def test_what_has_no_gradient_is_refused(f, error, text):
    with pytest.raises(error, match=text):
        dnn.grad(f)(normal(3))
    assert dnn.grad(lambda x: x * x)(3.0) == 6  # and no trace is left behind


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(np.zeros((2, 2), F32), x),
        lambda x: np.copyto(x, 0),
        lambda x: np.fill_diagonal(x, 0),
        lambda x: np.cumsum(x, 0, None, x),
        lambda x: np.nan_to_num(x, copy=False),
    ],
)
def test_a_write_is_refused_and_changes_no_input(write):
    x = np.array([[1, 2], [np.inf, 4]], F32)
    slope = dnn.grad(lambda x: (write(x), x.sum())[1])
    with pytest.raises(TypeError, match="has no gradient"):
        slope(x)
    assert x.tolist() == [[1, 2], [np.inf, 4]]


def test_jit_does_not_drop_an_assignment_of_a_differentiated_value():
    def f(x):
        y = np.zeros_like(scale)
        y[:] = x
        return (y * x).sum()

    scale = normal(3)
    with pytest.raises((TypeError, dnn.UnsupportedError), match="gradient"):
        dnn.jit(dnn.grad(f), strict=True)(normal(3))


def test_questions_about_an_array_need_no_gradient():
    def f(x):
        assert np.allclose(x, x) and not np.iscomplexobj(x)
        return (x * np.ones(3, np.result_type(x))).sum()

    assert_same_bits(dnn.grad(f)(normal(3)), np.ones(3, F32))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"grad: only floats .* int64"):
        dnn.grad(dnn.sum)(np.arange(3, dtype=np.int64))
    for argnums in (1, (0, 0), -2):
        with pytest.raises(ValueError, match="grad: argnums"):
            dnn.grad(dnn.sum, argnums)(normal(3))
    with pytest.raises(ValueError, match=r"vjp: .*\(3, 1\).*\(3,\)"):
        dnn.vjp(dnn.exp, normal(3))[1](normal((3, 1)))
    with pytest.raises(ValueError, match="vjp: the cotangent must be a tuple or list of 2"):
        dnn.vjp(lambda x: (x, x), normal(3))[1]([normal(3)])
    with pytest.raises(ValueError, match="vjp: the cotangent must be a dict"):
        dnn.vjp(lambda x: {"a": x}, normal(3))[1]({"b": normal(3)})


def test_a_tracer_that_escapes_is_refused():
    kept = []
    dnn.vjp(lambda x: kept.append(x) or x, normal(3))
    with pytest.raises(TypeError, match="exp: a traced array was kept"):
        dnn.exp(kept[0])
