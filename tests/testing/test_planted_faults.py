"""With default settings and one example, wrong code fails and right code passes."""

import numpy as np
import pytest
import scipy.special

import onednn_ops as dnn
from onednn_ops.testing import assert_equivalent

F32, BF16 = np.float32, dnn.bfloat16


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def relu(x):
    return np.maximum(x, 0)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def textbook_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def gelu(x):
    return x * (1 + scipy.special.erf(x * 0.5**0.5)) / 2


def to_bf16(x):
    return x.astype(BF16)


def truncated(x):
    return (x.view(np.uint32) >> 16).astype(np.uint16).view(BF16)


def ignores_strides(x):
    return relu(x.ravel("K").reshape(x.shape))


def forgets_tail(x):
    y = relu(x).ravel()
    y[y.size // 8 * 8 :] = 0
    return y.reshape(x.shape)


def one_pass_norm(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)


def row_sum(x):
    return x.sum(-1)


def row_max(x):
    return x.max(-1)


FAULTS = {
    "drops NaN": (lambda x: np.where(x > 0, x, 0), relu, "nan in input 0"),
    "ignores strides": (ignores_strides, relu, "transposed"),
    "truncates": (truncated, to_bf16, "rounded to one side"),
    "zeros": (np.zeros_like, softmax, "the example"),
    "overflows": (lambda x: np.sinh(x) / np.cosh(x), np.tanh, "inf"),
    "softmax without its maximum": (textbook_softmax, softmax, "NaN or infinity"),
    "forgets the tail": (forgets_tail, relu, "shapes"),
    "one-pass variance": (one_pass_norm, layer_norm, '"large"'),
    "wrong epsilon": (lambda x: layer_norm(x, 1e-6), layer_norm, "values differ"),
    "in place": (lambda x: np.maximum(x, 0, out=x), relu, "written to"),
    "widens": (lambda x: relu(x).astype(float), relu, "dtype float64"),
    "narrows": (lambda x: to_bf16(relu(x)), relu, "dtype bfloat16"),
    "computes in half": (lambda x: relu(x.astype("f2")).astype(F32), relu, "the example"),
    "squeezes": (lambda x: relu(x).squeeze(), relu, "shape"),
    "multiplies by a mask": (lambda x: x * (x > 0), relu, "-inf in input 0"),
    "clamps": (lambda x: np.clip(x, 0, 65504), relu, "inf in input 0"),
    "skips NaN": (lambda x: np.nanmax(x, -1), row_max, "nan in input 0"),
    "starts from zero": (lambda x: x.max(-1, initial=0), row_max, "fails on"),
    "approximates": (lambda x: dnn.gelu(x, approximate="tanh"), gelu, "the example"),
    "cancels": (lambda x: np.exp(x) - 1, np.expm1, '"tiny"'),
    "naive softplus": (lambda x: np.log1p(np.exp(x)), lambda x: np.logaddexp(x, 0), '"large"'),
    "sums in bf16": (lambda x: to_bf16(x).sum(-1).astype(F32), row_sum, "the example"),
    "one block only": (lambda x: x[:, :1024].sum(-1), row_sum, "1031"),
    "sign of zero": (lambda x: np.where(x == 0, 1, np.sign(x)), np.sign, "zero"),
    "returns nothing": (lambda x: None, relu, "shape"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_and_the_pasted_input_shows_it(name):
    candidate, reference, words = FAULTS[name]
    x = normal(8, 1000)
    with pytest.raises(AssertionError, match=words) as caught:
        assert_equivalent(candidate, reference, [x])
    np.testing.assert_array_equal(x, normal(8, 1000))
    pasted = {}
    exec(str(caught.value).partition("Smallest failing input:\n")[2], pasted)
    assert pasted["inputs"][0].size < 1100
    with pytest.raises(AssertionError, match="fails on the example"):
        assert_equivalent(candidate, reference, pasted["inputs"])


def one_by_one(a, b):
    return np.cumsum(a[:, :, None] * b, axis=1)[:, -1]


def in_float64(a, b):
    return a.astype(float) @ b.astype(float)


CORRECT = {
    "matmul": (dnn.matmul, np.matmul, [(16, 4096), (4096, 16)]),
    "matmul, term by term": (one_by_one, np.matmul, [(4, 4096), (4096, 5)]),
    "matmul, wide reference": (np.matmul, in_float64, [(8, 4096), (4096, 8)]),
    "sum, backwards": (lambda x: np.cumsum(x.ravel()[::-1])[-1], np.sum, [(4096,)]),
    "softmax": (dnn.softmax, softmax, [(4, 1000)]),
    "expm1, cancelling reference": (np.expm1, lambda x: np.exp(x) - 1, [(50,)]),
    "layer_norm": (dnn.layer_norm, layer_norm, [(8, 64)]),
    "gelu": (dnn.gelu, gelu, [(8, 64)]),
    "cast": (lambda x: dnn.astype(x, BF16), to_bf16, [(8, 64)]),
    "add": (dnn.add, np.add, [(2, 3, 4, 4), (4,)]),
    "scalar": (dnn.tanh, np.tanh, [()]),
    "tuple": (lambda x: (dnn.max(x), x.argmax()), lambda x: (x.max(), x.argmax()), [(5, 6)]),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_passes(name, seed):
    candidate, reference, shapes = CORRECT[name]
    inputs = [normal(*shape, seed=10 * seed + i) for i, shape in enumerate(shapes)]
    assert_equivalent(candidate, reference, inputs, seed=seed, skip=["long"] * seed)


@pytest.mark.parametrize(
    "candidate, reference", [(dnn.softmax, softmax), (dnn.sum, np.sum), (dnn.exp, np.exp)]
)
def test_correct_bf16_passes(candidate, reference, device):
    with dnn.device(device):
        assert_equivalent(candidate, reference, [normal(8, 300, dtype=BF16)], skip=["long"])


def test_a_reference_that_overflows_is_not_believed():
    assert_equivalent(dnn.softmax, textbook_softmax, [normal(4, 100)], skip=["inf"])
    with pytest.raises(AssertionError, match="times 100"):
        assert_equivalent(textbook_softmax, dnn.softmax, [normal(4, 100)], skip=["inf"])


def test_torch_functions_work_as_they_are():
    torch = pytest.importorskip("torch")
    x, strides = normal(8, 33), set()

    def watched(t):
        strides.add(t.stride())
        return t.relu()

    assert_equivalent(watched, relu, [x])
    assert {(33, 1), (1, 8), (0, 1)} <= strides
    assert_equivalent(torch.relu, relu, [x.astype(BF16)])
    assert_equivalent(dnn.relu, torch.relu, [torch.from_numpy(x).bfloat16()])
    assert_equivalent(lambda x: torch.from_numpy(x).relu().numpy(), relu, [x])
    assert_equivalent(lambda t: torch.softmax(t, -1), softmax, [x])
    for example in x, x.astype(BF16):
        assert_equivalent(lambda t: torch.layer_norm(t, t.shape[-1:]), layer_norm, [example])
    assert_equivalent(torch.matmul, np.matmul, [normal(8, 4096), normal(4096, 9, seed=1)])
    with pytest.raises(AssertionError, match="written to"):
        assert_equivalent(torch.relu_, relu, [x])


def test_jax_functions_work_as_they_are():
    jax = pytest.importorskip("jax")
    x = normal(33)
    assert_equivalent(jax.nn.relu, relu, [x])
    assert_equivalent(jax.jit(jax.nn.softmax), softmax, [x])
    assert_equivalent(lambda x: x.at[:].max(0), relu, [x.astype(BF16)], skip=["sizes"])
    with pytest.raises(AssertionError, match="NaN"):
        assert_equivalent(lambda x: jax.numpy.where(x > 0, x, 0), relu, [x], skip=["sizes"])


@pytest.mark.parametrize(
    "fault, kind",
    [
        ("ignores strides", "layouts"),
        ("forgets the tail", "sizes"),
        ("drops NaN", "nan"),
        ("multiplies by a mask", "inf"),
        ("naive softplus", "large"),
        ("cancels", "tiny"),
    ],
)
def test_each_kind_of_case_can_be_turned_off(fault, kind):
    assert_equivalent(*FAULTS[fault][:2], [normal(8, 64)], skip=[kind])


def test_only_the_reference_may_reject_a_case():
    def picky(x):
        return relu(np.asarray_chkfinite(x))

    assert_equivalent(FAULTS["drops NaN"][0], picky, [normal(9)])
    with pytest.raises(AssertionError, match="candidate raised ValueError"):
        assert_equivalent(picky, relu, [normal(9)])
    with pytest.raises(ValueError, match="infs or NaNs"):
        assert_equivalent(relu, picky, [np.array([np.nan])])


def test_the_failing_input_is_shrunk_to_one_value():
    with pytest.raises(AssertionError, match=r"x0 = np.array\(\[\[nan\]\], 'float32'\)"):
        assert_equivalent(*FAULTS["drops NaN"][:2], [normal(64, 64)])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="cannot skip 'nans'"):
        assert_equivalent(relu, relu, [normal(3)], skip=["nans"])
    with pytest.raises(TypeError, match="list of arrays, got ndarray"):
        assert_equivalent(relu, relu, normal(3))
