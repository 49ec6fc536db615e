"""jit with grad, devices, threads, precision, audits and pickle."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import onednn_ops as dnn
from onednn_ops.jitting.function import KEPT_TRACES
from onednn_ops.precision import audit

pytestmark = pytest.mark.filterwarnings("error:jit")
RNG = np.random.default_rng(0)
X, W, V = (RNG.normal(size=s).astype(np.float32) for s in [(40, 32), (32, 32), (32, 16)])


def network(x):
    """Two layers."""
    hidden = np.tanh(x @ W / 4)
    return hidden @ V


@dnn.jit
def decorated(x):
    return x * 2 + 1


def test_a_chain_is_one_step_and_every_call_has_the_same_bits():
    f = dnn.jit(lambda x: np.tanh(x * 2 + 1) * scipy.special.erf(x))
    with dnn.record() as calls:
        first = f(X)
    assert [call.backend for call in calls] == ["native"]
    assert first.tobytes() == f(X).tobytes() == f(X).tobytes()
    assert [step.op for step in f.explain()] == [calls[0].op]
    assert "test_jit_features.py:" in f.explain(X[:3])


def test_devices():
    f = dnn.jit(network)
    for device in ("native", "numpy", "native"):
        with dnn.device(device):
            np.testing.assert_allclose(f(X), network(X), atol=1e-4)
        assert {step.backend for step in f.explain()} == {device}


def test_grad_both_ways_matches_pytorch():
    torch = pytest.importorskip("torch")
    w = torch.tensor(W, requires_grad=True)
    (torch.tanh(torch.tensor(X) @ w / 4) ** 2).mean().backward()

    def loss(w, x):
        return np.mean(np.tanh(x @ w / 4) ** 2)

    inner, compiled = dnn.jit(loss, strict=True), dnn.jit(dnn.grad(loss), strict=True)
    closing = dnn.grad(lambda w: dnn.jit(lambda x: loss(w, x), strict=True)(X))
    for f in (compiled, dnn.grad(inner), dnn.jit(dnn.grad(inner)), lambda w, x: closing(w)):
        for _ in range(2):
            np.testing.assert_allclose(f(W, X), w.grad.numpy(), atol=1e-6)
    assert sum("matmul" in step.op for step in compiled.explain()) == 2
    np.testing.assert_array_equal(inner(torch.tensor(W), X), inner(W, X))


def test_threads_share_one_function():
    f, params = dnn.jit(lambda p, x: network(x) @ p["v"].T, strict=True), {"v": V}
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda n: f(params, X[: n % 5 + 1]), range(40))]
    for n, y in enumerate(results):
        np.testing.assert_allclose(y, network(X[: n % 5 + 1]) @ V.T, atol=1e-3)


def test_work_in_another_thread_is_not_frozen():
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(np.exp, x).result() + x

    jitted = dnn.jit(f)
    with pytest.warns(UserWarning, match="another thread"):
        for x in (X, X / 2):
            np.testing.assert_array_equal(jitted(x), f(x))


def test_the_cache_is_bounded():
    f = dnn.jit(lambda x, name: x)
    for n in range(2 * KEPT_TRACES + 20):
        assert f(np.ones(3), str(n // 2)).shape == (3,)
    assert len(f._traces) == KEPT_TRACES


@pytest.mark.parametrize("freeze", [dnn.pack, np.asarray])
def test_bf16_weights(freeze):
    w = freeze(W)
    y = dnn.jit(lambda x: x @ w, precision="bf16-weights", strict=True)(X)
    np.testing.assert_allclose(y, X @ W.astype(dnn.bfloat16).astype(np.float32), atol=1e-4)


def test_an_audit_names_steps_that_jit_can_keep():
    report = audit(dnn.jit(network), [(X,), {"x": X[:7]}])
    assert all(node.name.startswith("test_jit_features.py:") for node in report.nodes)
    assert report.to_json()["modes"][0]["error"] == 0

    def error(keep):
        y = dnn.jit(network, precision="bf16", keep_fp32=keep)(X)
        return np.linalg.norm(y - network(X)) / np.linalg.norm(network(X))

    assert error(()) == pytest.approx(audit(network, (X,)).error, rel=1e-2)
    assert error(report.keep_fp32(1e-5)) < 1e-5 < error(())
    with pytest.raises(ValueError, match="no step named 'nothing'"):
        error(["nothing"])
    with pytest.raises(dnn.UnsupportedError, match="branches"):
        audit(lambda x: x if x.any() else -x, (X,))


def test_pickle_and_metadata():
    f = dnn.jit(network, precision="bf16")
    assert (f.__name__, f.__doc__, f.__wrapped__) == ("network", "Two layers.", network)
    np.testing.assert_array_equal(f(X), pickle.loads(pickle.dumps(f))(X))
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_cloudpickle_takes_a_script_s_function_by_value():
    pytest.importorskip("cloudpickle")
    script = (
        "import sys, cloudpickle, onednn_ops as dnn\n"
        "assert 'onednn_ops.compiler.program' not in sys.modules\n"
        "@dnn.jit\ndef f(x): return x * 3\n"
        "sys.stdout.buffer.write(cloudpickle.dumps(f))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    np.testing.assert_array_equal(pickle.loads(run.stdout)(X), X * 3)


def test_bad_arguments():
    with pytest.raises(TypeError, match="jit: expected a function, got 3"):
        dnn.jit(3)
    with pytest.raises(ValueError, match="'fp4'"):
        dnn.jit(network, precision="fp4")
    with pytest.raises(ValueError, match="has not been called"):
        dnn.jit(network).explain()
