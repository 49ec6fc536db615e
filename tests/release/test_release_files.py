"""Files that release 0.1.0 wrote still load, and give NumPy's values."""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import release_cases as cases
from release_cases import BIAS, W1, W2, X
from support import BF16, BINARY, F32, FORMULAS, UNARY

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession

STORED = Path(__file__).parent / "stored"
HIDDEN = np.maximum(X @ W1 + BIAS, 0)


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def part(file, name):
    return pickle.loads(load(file)[name])


def rounded(x):
    return x.astype(BF16).astype(F32)


def assert_near(actual, expected):
    """Far tighter than bf16, so that a lost precision setting shows."""
    assert type(actual) is np.ndarray
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


# With `second` kept in fp32. Its input is the rounded result of the step before.
HIDDEN_BF16 = rounded(np.maximum(X @ rounded(W1) + BIAS, 0))


@pytest.mark.parametrize("name", ["fp32", "bf16", "external", "unoptimised"])
def test_sessions(name):
    session = load(f"session_{name}")
    expected = (HIDDEN_BF16 if name == "bf16" else HIDDEN) @ W2
    assert isinstance(session, InferenceSession)
    assert_near(session.run(["logits"], {"x": X})[0], expected)
    assert_near(pickle.loads(pickle.dumps(session)).run(None, {"x": X[:1]})[0], expected[:1])


def test_sessions_keep_their_options():
    def steps(name):
        return load(f"session_{name}").explain({"x": X})

    assert max(len(step.nodes) for step in steps("fp32")) > 1
    assert max(len(step.nodes) for step in steps("unoptimised")) == 1
    assert {step.backend for step in steps("external")} == {"numpy"}


def test_a_prepared_model():
    assert_near(load("prepared").run([X])["logits"], HIDDEN @ W2)


@pytest.mark.parametrize(("name", "dtype"), [("fp32", F32), ("bf16", BF16)])
def test_packed_weights(name, dtype):
    packed, w = load(f"packed_{name}"), W1.astype(dtype)
    assert isinstance(packed, type(dnn.pack(w)))
    np.testing.assert_array_equal(np.asarray(packed), w, strict=True)
    assert_near(dnn.matmul(X, packed), X @ w.astype(F32))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("by reference", HIDDEN),
        ("wrapped", HIDDEN),
        ("bf16", HIDDEN_BF16),
        ("kept", HIDDEN),
        ("method", HIDDEN * 2),
    ],
)
def test_jitted_functions(name, expected):
    f = part("jitted", name)
    assert_near(f(X), expected)
    assert f.explain()


def test_jit_keeps_its_options():
    assert_near(part("jitted", "decorator")(cases.layer)(X), HIDDEN_BF16)
    with pytest.raises(dnn.UnsupportedError):
        part("jitted", "strict")(X)


def test_a_jitted_function_by_value():
    pytest.importorskip("cloudpickle")
    path = STORED / f"jitted_{sys.implementation.cache_tag}.cloudpickle"
    if not path.exists():
        pytest.skip("the file holds another Python's bytecode")
    assert_near(pickle.loads(path.read_bytes())(X), np.maximum(X @ rounded(W1), 0) + 1)


@pytest.mark.parametrize("name", load("names"))
def test_public_names(name):
    module, attribute = name.split(":")
    assert part("names", name) == getattr(importlib.import_module(module), attribute)


@pytest.mark.parametrize("name", [*UNARY, *BINARY, "sum", "mean", "max", "min", "softmax"])
def test_public_operators(name):
    args = [abs(X) + 0.5, X + 2][: 2 if name in BINARY else 1]
    options = {"min": 0.7, "max": 1.2} if name == "clip" else {}
    actual = part("names", f"onednn_ops:{name}")(*args, **options)
    np.testing.assert_allclose(actual, FORMULAS[name](*args, **options), rtol=1e-5)


@pytest.mark.parametrize("name", load("ops"))
def test_op_objects(name):
    op = part("ops", name)
    assert callable(op) and op.name == name
    if name in BINARY:
        assert_near(op(X, X + 2), BINARY[name](X, X + 2))
    elif name in ("relu", "tanh", "exp", "abs"):
        assert_near(op(X), UNARY[name](X))


def test_workspaces_and_nets():
    stored = load("workspace")
    child, loop = stored["child"], stored["loop"]
    assert_near(child.fetch("z"), X * 8)
    assert_near(child.scopes[loop][1].fetch("b"), X * 4)
    with dnn.record() as calls:
        child.run(stored["net"])
    assert calls[0].backend == "numpy"
    assert_near(child.fetch("y"), FORMULAS["softmax"](X @ W1, 0))
    stored["parent"].feed("n", 2)
    child.run(loop)
    assert_near(child.fetch("z"), X * 4)


def test_an_explanation():
    steps = part("results", "explanation")
    assert [(step.name, step.shape) for step in steps] == [("relu", (3, 6)), ("second", (3, 4))]
    assert (steps[0].nodes, steps[0].backend) == (("first", "shift", "relu"), "numpy")
    assert steps[0].precision == "fp32" and "second" in str(steps)


def test_what_a_session_says_of_its_model():
    (x,) = part("results", "inputs")
    assert (x.name, x.shape, x.type) == ("x", ["N", 8], "tensor(float)")
    assert part("results", "metadata").graph_name == "g"


def test_recorded_calls():
    (call,) = part("results", "calls")
    assert (call.op, call.backend, call.kernel) == ("relu", "numpy", "reference")
    assert call.seconds > 0 and "relu" in repr(call)  # which reads any field added since


def test_the_rows_of_an_audit():
    assert [row.name for row in part("results", "outputs")] == ["y", "z"]
    step = next(row for row in part("results", "nodes") if row.name == "product")
    np.testing.assert_allclose([step.low, step.high], [(X @ W1).min(), (X @ W1).max()], 1e-5)
    assert part("results", "nonfinite").name == "log"
    assert [(row.name, row.value) for row in part("results", "saturated")] == [
        ("mask", np.finfo(F32).min)
    ]
    assert [row.precision for row in part("results", "modes")] == ["fp32", "bf16-weights", "bf16"]


def test_errors():
    error, missed = part("results", "unsupported"), part("results", "missed budget")
    assert type(error) is dnn.UnsupportedError and str(error) == "relu: not on native"
    assert isinstance(missed, ValueError) and "budget of 0.5" in str(missed)


def test_saved_arrays():
    loaded = dnn.load(STORED / "arrays.safetensors")
    assert [*loaded] == sorted(cases.SAVED)
    for name, expected in cases.SAVED.items():
        actual = loaded[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes(), name
