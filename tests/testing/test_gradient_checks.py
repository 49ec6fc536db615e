import numpy as np
import pytest
import scipy.special

import onednn_ops as dnn
from onednn_ops.testing import assert_gradient_checks
from onednn_ops.workspace import Operator

F32 = np.float32


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


RIGHT = {
    "relu": (dnn.relu, [(30, 40)]),
    "softmax": (dnn.softmax, [(4, 1000)]),
    "max": (lambda x: dnn.max(x, axis=1), [(20, 50)]),
    "layer_norm": (dnn.layer_norm, [(4, 16), (16,), (16,)]),
    "loss": (lambda x, w: dnn.mean(dnn.relu(x @ w)), [(8, 64), (64, 5)]),
    "numpy": (lambda x: (np.tanh(x) * x, x.argmax(), x + 1), [(7,)]),
    "partly undefined": (dnn.sqrt, [(30,)]),
    "scalar": (dnn.exp, [()]),
    "cast": (lambda x: dnn.astype(x, dnn.bfloat16), [(50,)]),
    "operator": (Operator("Mul", ["a", "b"], ["c"]), [(3, 4), (4,)]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_gradients_pass(name, dtype):
    f, shapes = RIGHT[name]
    assert_gradient_checks(f, [normal(*s, dtype=dtype, seed=i) for i, s in enumerate(shapes)])


def only(dtype, f):
    """A kernel that takes one dtype, so that differences must be taken in it."""

    def kernel(x):
        if x.dtype != dtype:
            raise TypeError(x.dtype)
        return f(x.astype(F32)).astype(dtype)

    return kernel


def softmax_grad(g, x):
    y = scipy.special.softmax(x, -1)
    return y * (g - (g * y).sum(-1, keepdims=True))


OWN = {
    "tanh": (np.tanh, lambda g, x: g / np.cosh(x) ** 2),
    "relu": (lambda x: np.maximum(x, 0), lambda g, x: g * (x > 0)),
    "softmax": (lambda x: scipy.special.softmax(x, -1), softmax_grad),
}
FAULTS = {
    "doubled": lambda g: 2 * g,
    "negated": np.negative,
    "permuted": lambda g: np.roll(g, 1, -1),
    "zero": np.zeros_like,
    "last row lost": lambda g: g * (np.arange(len(g)) < len(g) - 1)[:, None],
    "NaN": lambda g: g * np.nan,
}


@pytest.mark.parametrize("one_dtype", [False, True])
@pytest.mark.parametrize("name", OWN)
def test_a_users_gradient_is_told_from_wrong_ones(name, one_dtype, dtype):
    f, grad = OWN[name]
    f, x = only(dtype, f) if one_dtype else f, normal(6, 40, dtype=dtype)

    def changed(fault):
        return lambda g, x: fault(grad(g.astype(F32), x.astype(F32))).astype(dtype)

    assert_gradient_checks(f, [x], grad=changed(np.positive))
    for fault in FAULTS.values():
        with pytest.raises(AssertionError, match="gradient of input 0 is wrong"):
            assert_gradient_checks(f, [x], grad=changed(fault))


def test_a_small_error_shows_in_fp32():
    with pytest.raises(AssertionError, match=r"relative error 0\.00"):
        assert_gradient_checks(np.sin, [normal(100)], grad=lambda g, x: 1.003 * g * np.cos(x))


@pytest.mark.parametrize("f", [dnn.relu, dnn.abs, dnn.max, lambda x: dnn.sum(dnn.relu(x))])
def test_inputs_on_a_kink_pass(f, dtype):
    assert_gradient_checks(f, [np.round(normal(40) / 2).astype(dtype)])


def test_a_mean_as_the_loss_is_refused_for_softmax():
    x = normal(4, 10)
    uniform = softmax_grad(np.full_like(x, 1 / x.size), x)
    assert np.allclose(uniform, np.roll(uniform, 1))
    with pytest.raises(AssertionError, match="zero everywhere"):
        assert_gradient_checks(lambda x: dnn.mean(dnn.softmax(x)), [x])


def test_shapes_and_positions():
    a, b = normal(3, 4), normal(4, seed=1)
    assert_gradient_checks(np.add, [a, b], grad=lambda g, a, b: (g, g.sum(0)))
    assert_gradient_checks(np.add, [a, b], grad=lambda g, a, b: (g, None), wrt=0)
    with pytest.raises(AssertionError, match=r"input 1 is float32 of shape \(3, 4\)"):
        assert_gradient_checks(np.add, [a, b], grad=lambda g, a, b: (g, g))
    with pytest.raises(ValueError, match=r"cannot check inputs \[2\]"):
        assert_gradient_checks(np.add, [a, b], wrt=[2])


def test_torch_autograd_is_checked(dtype):
    torch = pytest.importorskip("torch")

    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: torch.clone(x))
        backward = staticmethod(lambda context, g: 2 * g)

    x = normal(5, 9, dtype=dtype)
    assert_gradient_checks(torch.nn.functional.gelu, [x])
    with pytest.raises(AssertionError, match="is wrong"):
        assert_gradient_checks(Doubled.apply, [x])


def test_jax_autodiff_is_checked(dtype):
    jax = pytest.importorskip("jax")
    x = normal(5, 9, dtype=dtype)
    assert_gradient_checks(jax.numpy.sin, [x])
    with pytest.raises(AssertionError, match="is wrong"):
        assert_gradient_checks(lambda x: x * jax.lax.stop_gradient(x), [x])
