"""Float64 formulas, error bounds, awkward inputs and a subprocess runner for the tests.

Nothing here uses the package's own reference or checking code, so the two can disagree.
"""

import os
import subprocess
import sys
import textwrap
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import special

import onednn_ops as dnn

F32, BF16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)
EPS = 2.0**-23
TINY = 1e-35  # smaller results are promised no relative accuracy
HAS_ONEDNN = dnn.info()["onednn"] is not None
DEVICES = ["auto", "onednn", "native", "numpy"] if HAS_ONEDNN else ["auto", "native", "numpy"]
needs_onednn = pytest.mark.skipif(not HAS_ONEDNN, reason="oneDNN is not loaded")


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * special.ndtr(x)


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def linear(x, w, bias=None, activation=None):
    y = x @ w + (0 if bias is None else bias)
    return y if activation is None else ACTIVATIONS[activation](y)


UNARY = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": gelu,
    "silu": lambda x: x * special.expit(x),
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "erf": special.erf,
    "clip": lambda x, min=None, max=None: np.minimum(
        np.maximum(x, -np.inf if min is None else min), np.inf if max is None else max
    ),
}
ACTIVATIONS = {name: UNARY[name] for name in UNARY if name != "clip"}
ACTIVATIONS["gelu_tanh"] = partial(gelu, approximate="tanh")
BINARY = {
    n: getattr(np, n) for n in ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
}
REDUCTIONS = {name: getattr(np, name) for name in ["sum", "mean", "max", "min"]}
FORMULAS = {
    **UNARY,
    **BINARY,
    **REDUCTIONS,
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
    "layer_norm": layer_norm,
    "matmul": np.matmul,
    "linear": linear,
}
EXACT = {"relu", "abs", "sqrt", "clip", "max", "min", *BINARY}
ONEDNN_ABSOLUTE_ERROR = {"log": 4e-6, "softplus": 1e-5, "elu": 1e-6}


def ulp(y):
    """The gap between float32 values at `y`."""
    return np.ldexp(1.0, np.maximum(np.frexp(y)[1] - 24, -149)) * (y != 0)


def unary_bound(device, name, y):
    if name in EXACT:
        return 0.0
    bound = np.where(np.abs(y) < TINY, TINY, 8 * ulp(y))
    if name in ("gelu", "gelu_tanh", "silu"):
        return np.maximum(bound, 1e-6)
    return bound + (ONEDNN_ABSOLUTE_ERROR.get(name, 0) if device == "onednn" else 0)


def linear_bound(device, x, w, bias=None, activation=None):
    bound = 8 * EPS * linear(np.abs(x), np.abs(w), None if bias is None else np.abs(bias))
    if activation is None:
        return bound
    f, z = ACTIVATIONS[activation], linear(x, w, bias)
    carried = np.fmax(np.abs(f(z + bound) - f(z)), np.abs(f(z - bound) - f(z)))
    return np.nan_to_num(carried) + unary_bound(device, activation, f(z))


def error_bound(device, name, y, args, attrs):
    """How far a float32 computation of `y` may stray, before any rounding to bf16."""
    x = args[0]
    if name in EXACT or name in UNARY:
        return unary_bound(device, name, y)
    if name in ("sum", "mean"):
        return 16 * EPS * FORMULAS[name](np.abs(x), **attrs)
    if name == "softmax":
        return EPS * y * (32 - np.log(y + TINY)) + TINY
    if name == "log_softmax":
        return EPS * (16 + 4 * np.abs(y)) + (4e-6 if device == "onednn" else 0)
    if name == "layer_norm":
        weight = args[1] if len(args) > 1 and args[1] is not None else 1
        deviation = np.sqrt(x.var(-1, keepdims=True) + attrs.get("eps", 1e-5))
        conditioning = np.abs(x).max(-1, keepdims=True) / deviation
        return 8 * EPS * (conditioning * np.abs(weight) + np.abs(y))
    return linear_bound(device, *args, **attrs)


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


def assert_within(actual, expected, bound=0.0, label=""):
    """`actual` is the rounding of some value within `bound` of the float64 `expected`.

    Rounding both ends of the interval, instead of widening it for bf16, rejects truncation.
    """
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"{label}: shape {actual.shape}, not {expected.shape}"
    if actual.tobytes() == cast(expected, actual.dtype).tobytes():
        return
    expected = cast(expected, np.float64)
    with np.errstate(all="ignore"):
        bound = np.where(np.isfinite(expected) & np.isfinite(bound), bound, 0)
        low, high = (cast(expected + sign * bound, actual.dtype) for sign in (-1, 1))
        got, low, high = (cast(a, np.float64) for a in (actual, low, high))
        good = np.where(np.isnan(expected), np.isnan(got), (low <= got) & (got <= high))
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        raise AssertionError(
            f"{label}: {np.sum(~good)} of {good.size} wrong; at {at} got {got[at]:.9g}, "
            f"expected {expected[at]:.9g} within {bound[at]:.3g}"
        )


def assert_same_bits(actual, expected, label=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    same = actual.tobytes() == expected.tobytes()
    assert same, f"{label}: the bits of a {actual.dtype} {actual.shape} array differ"


def run(device, name, *args, backend=None, **attrs):
    """Call an operator on a device; check which backend ran and that the inputs are intact."""
    inputs = [a for a in args if isinstance(a, np.ndarray)]
    before = [a.tobytes() for a in inputs]
    if backend is None and device != "auto":
        routed = all(a.size for a in inputs) and (name, device) != ("erf", "onednn")  # it has none
        backend = device if routed else "numpy"
    with dnn.device(device), dnn.record() as calls, np.errstate(all="ignore"):
        result = getattr(dnn, name)(*args, **attrs)
    assert len(calls) == 1, calls
    assert calls[0].backend in ([backend] if backend else set(DEVICES) - {"auto"}), calls
    assert type(result) is np.ndarray
    if "out" not in attrs:
        intact = [a.tobytes() for a in inputs] == before
        assert intact, f"{name} on {device} wrote to an input"
        assert result.flags.writeable
        assert not any(np.may_share_memory(result, a) for a in inputs)
    return result


def run_op(op, *args, device="native", backend=None, kernels=None, **attrs):
    """Call an operator that has no public function; check which backend and kernels ran."""
    with dnn.device(device), dnn.record() as calls, np.errstate(all="ignore"):
        result = op(*args, **attrs)
    assert [call.backend for call in calls] == [backend or device], calls
    assert kernels in (None, [name.split(":")[0] for name in calls[0].kernel.split("+")]), calls
    return result


def check(device, name, *args, label="", **attrs):
    """Run an operator on fp32 or bf16 arrays and compare it with its float64 formula."""
    wide = [cast(a, np.float64) if isinstance(a, np.ndarray) else a for a in args]
    arrays = [a for a in args if isinstance(a, np.ndarray)]
    result = run(device, name, *args, **attrs)
    label = f"{name} on {device} {label} {[(a.shape, a.strides) for a in arrays]} {attrs}"
    assert result.dtype == (BF16 if all(a.itemsize == 2 for a in arrays) else F32), label
    with np.errstate(all="ignore"):
        expected = FORMULAS[name](*wide, **attrs)
        assert_within(result, expected, error_bound(device, name, expected, wide, attrs), label)
    return result


def normal(shape, dtype=F32, seed=0, scale=2.0):
    return cast(np.random.default_rng(seed).standard_normal(shape) * scale, dtype)


def random_bits(shape, dtype, seed=0):
    """Arbitrary bit patterns, so NaN payloads and denormals too."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape)


def every_bf16():
    return np.arange(2**16, dtype=np.uint16).view(BF16)


def _stored_in(x, shape, index):
    """`x` as a view of a larger array of all-ones bytes, so a stray read finds a NaN."""
    size = int(np.prod(shape)) * x.itemsize
    view = np.full(size, 255, np.uint8).view(x.dtype).reshape(shape)[(*index, ...)]
    view[...] = x
    return view


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def _big_endian(x):
    # ml_dtypes has no dependable byte-swapped bf16.
    return x if x.dtype == BF16 else x.astype(x.dtype.newbyteorder(">"))


def _unaligned(x):
    view = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    view[...] = x
    return view


def _odd_unit_strides(x):
    x = x.copy()
    strides = [45 * x.itemsize if n == 1 else s for n, s in zip(x.shape, x.strides, strict=True)]
    return np.ndarray(x.shape, x.dtype, x, strides=strides) if x.size else x


def _record_field(x):
    field = np.zeros(x.shape, [("tag", np.uint8), ("value", x.dtype)])["value"]
    field[...] = x
    return field


# Each keeps the shape, and all but "broadcast" keep the values.
FORMS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.copy(order="F"),
    "axes rotated": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0) if x.ndim else x,
    "sliced": lambda x: _stored_in(x, [n + 3 for n in x.shape], [slice(1, -2)] * x.ndim),
    "stepped": lambda x: _stored_in(
        x, [max(2 * n - 1, 0) for n in x.shape], [slice(None, None, 2)] * x.ndim
    ),
    "reversed": lambda x: _stored_in(x, x.shape, [slice(None, None, -1)] * x.ndim),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape) if x.ndim else x,
    "read-only": _read_only,
    "big-endian": _big_endian,
    "unaligned": _unaligned,
    "odd unit strides": _odd_unit_strides,
    "record field": _record_field,
}
SIDES = st.sampled_from([3, 1, 2, 5, 7, 8, 9, 16, 17, 33])


def shapes(min_dims=0, max_dims=4):
    sides = st.lists(SIDES, min_size=min_dims, max_size=max_dims)
    return sides.filter(lambda shape: np.prod(shape) <= 5000).map(tuple)


@st.composite
def arrays(draw, dtype, shape):
    """Seeded normal values, in any memory form, now and then with NaN and infinities."""
    x = normal(shape, dtype, draw(st.integers(0, 2**16)), draw(st.sampled_from([2, 0.01, 10])))
    for value in draw(st.lists(st.sampled_from([0.0, np.nan, np.inf, -np.inf]), max_size=2)):
        x.reshape(-1)[draw(st.integers(0, x.size - 1))] = value
    return FORMS[draw(st.sampled_from(list(FORMS)))](x)


def python(*code, flags=(), **env):
    """Run code in a fresh interpreter, with `env` set (None unsets), and return its output."""
    env = {**os.environ, "ONEDNN_OPS_DEVICE": None, **env}
    done = subprocess.run(
        [sys.executable, *flags, "-c", "\n".join(map(textwrap.dedent, code))],
        env={name: str(value) for name, value in env.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()
