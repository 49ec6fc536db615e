"""Single operators beside NumPy and PyTorch, each in its best plain spelling."""

import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import onednn_ops as dnn
from onednn_ops.base.dtypes import Array
from onednn_ops.bench.case import (
    NUMPY,
    OURS,
    Call,
    Case,
    Setup,
    Side,
    Suite,
    normal,
    plain,
    shape_name,
)

DTYPES: dict[str, DTypeLike] = {"fp32": np.float32, "bf16": dnn.bfloat16}


def _from_torch(tensor: Any) -> Array:
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dnn.bfloat16)
    return tensor.numpy()


TORCH = Side("PyTorch", "torch", _from_torch)


def _torch(
    function: Callable[..., object], arrange: Callable[..., Sequence[Array]] = lambda *x: x
) -> Setup:
    """The set-up for `function(torch, *tensors)`, on memory that PyTorch itself allocated."""

    def setup(*arrays: Array) -> Call:
        import torch

        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # MKL may have chosen fewer
        tensors = [
            torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).clone()
            if x.dtype == dnn.bfloat16
            else torch.from_numpy(x).clone()
            for x in arrange(*arrays)
        ]
        return lambda: function(torch, *tensors)

    return setup


def _layout(nchw: tuple[int, ...], source: str, target: str, dtype: str) -> Case:
    shape = [nchw["NCHW".index(letter)] for letter in source]
    axes = [source.index(letter) for letter in target]
    bits = np.dtype(f"u{np.dtype(DTYPES[dtype]).itemsize}")

    def with_numpy(x: Array) -> Array:  # NumPy moves its own types faster than ml_dtypes'
        return np.ascontiguousarray(x.view(bits).transpose(axes)).view(x.dtype)

    return Case(
        f"{source} to {target} {dtype} {shape_name(nchw)}",
        lambda: [normal(shape, DTYPES[dtype])],
        {
            OURS: plain(lambda x: dnn.convert_layout(x, source, target)),
            NUMPY: plain(with_numpy),
            TORCH: _torch(lambda torch, x: x.permute(axes).contiguous()),
        },
        reference=with_numpy,
        bytes_moved=2 * math.prod(shape) * bits.itemsize,
    )


def _softmax(x: Array) -> Array:
    y = np.exp(x - x.max(axis=-1, keepdims=True))
    y /= y.sum(axis=-1, keepdims=True)
    return y


def _scipy_gelu(x: Array) -> Call:
    from scipy.special import ndtr

    return lambda: x * ndtr(x)


def exact_gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def _elementwise() -> list[Case]:
    shape = (1024, 1024)
    size = math.prod(shape)

    def case(
        name: str, with_numpy: Callable[[Array], Array], with_torch: Callable[..., object]
    ) -> Case:
        return Case(
            f"{name} fp32 {shape_name(shape)}",
            lambda: [np.abs(normal(shape)) + 0.01 if name == "log" else normal(shape)],
            {OURS: plain(getattr(dnn, name)), NUMPY: plain(with_numpy), TORCH: _torch(with_torch)},
            reference=lambda x: with_numpy(x.astype(np.float64)),
            tolerance=1e-5,
            bytes_moved=8 * size,
        )

    gelu = {OURS: plain(dnn.gelu), TORCH: _torch(lambda torch, x: torch.nn.functional.gelu(x))}
    if importlib.util.find_spec("scipy"):  # NumPy alone has no erf
        gelu[NUMPY] = _scipy_gelu
    return [
        case("relu", lambda x: np.maximum(x, 0), lambda torch, x: x.relu()),
        case("exp", np.exp, lambda torch, x: x.exp()),
        case("tanh", np.tanh, lambda torch, x: x.tanh()),
        case("sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda torch, x: x.sigmoid()),
        case("log", np.log, lambda torch, x: x.log()),
        case("softmax", _softmax, lambda torch, x: x.softmax(-1)),
        Case(
            f"gelu fp32 {shape_name(shape)}",
            lambda: [normal(shape)],
            gelu,
            reference=lambda x: exact_gelu(x.astype(np.float64)),
            tolerance=1e-5,
            bytes_moved=8 * size,
        ),
        Case(
            f"cast fp32 to bf16 {shape_name(shape)}",
            lambda: [normal(shape)],
            {
                OURS: plain(lambda x: dnn.astype(x, dnn.bfloat16)),
                NUMPY: plain(lambda x: x.astype(dnn.bfloat16)),
                TORCH: _torch(lambda torch, x: x.bfloat16()),
            },
            reference=lambda x: x.astype(dnn.bfloat16),
            bytes_moved=6 * size,
        ),
    ]


def _packed_matmul(a: Array, b: Array) -> Call:
    weights = dnn.pack(b)
    return lambda: dnn.matmul(a, weights)


def _matmul(m: int, k: int, n: int, dtype: str = "fp32", packed: bool = False) -> Case:
    def numpy_fp32(*inputs: Array) -> Call:
        a, b = (x.astype(np.float32, copy=False) for x in inputs)
        return lambda: a @ b

    torch_matmul = _torch(lambda torch, a, b: a @ b)
    torch_linear = _torch(  # how PyTorch stores the weights of a layer
        lambda torch, a, b: torch.nn.functional.linear(a, b), lambda a, b: (a, b.T.copy())
    )
    sides = {OURS: _packed_matmul if packed else plain(dnn.matmul), NUMPY: numpy_fp32}
    if dtype == "fp32" or m * k * n < 2**28:  # without bf16 hardware, PyTorch takes seconds a call
        sides[TORCH] = torch_linear if packed else torch_matmul
    return Case(
        f"{'packed ' if packed else ''}matmul {dtype} {m}x{k}x{n}",
        lambda: [normal((m, k), DTYPES[dtype]), normal((k, n), DTYPES[dtype], seed=1)],
        sides,
        reference=lambda a, b: a.astype(np.float64) @ b.astype(np.float64),
        tolerance=1e-5 if dtype == "fp32" else 2**-8,  # one rounding to bf16
        flops=2 * m * k * n,
    )


_IMAGES = [
    (8, 3, 224, 224),
    (32, 3, 224, 224),
    (7, 37, 61, 67),
    (8, 64, 56, 56),
    (16, 256, 56, 56),
    (64, 64, 128, 128),
]
_FEW_ROWS = [(2, 768, 3072), (4, 3072, 768), (8, 768, 3072), (12, 384, 1536), (16, 768, 3072)]

SUITES = [
    Suite(
        "layout",
        "NCHW to NHWC and back, against the faster peer",
        [
            _layout(shape, source, target, dtype)
            for shape in _IMAGES
            for dtype in DTYPES
            for source, target in [("NCHW", "NHWC"), ("NHWC", "NCHW")]
        ],
        against=[NUMPY, TORCH],
        mean_speedup=2.0,
        floor_speedup=1.2,
    ),
    Suite(
        "elementwise",
        "activations, softmax and casts, against the faster peer",
        _elementwise(),
        against=[NUMPY, TORCH],
        mean_speedup=1.3,
        floor_speedup=0.9,
    ),
    Suite(
        "matmul",
        "square fp32 matrices, against the faster peer",
        [_matmul(n, n, n) for n in (64, 128, 256, 512, 1024, 2048)],
        against=[NUMPY, TORCH],
        floor_speedup=0.95,
    ),
    Suite(
        "packed",
        "a few rows times packed fp32 weights, against NumPy",
        [_matmul(m, k, n, packed=True) for m, k, n in _FEW_ROWS],
        against=[NUMPY],
        floor_speedup=1.5,
    ),
    Suite(
        "matmul-bf16",
        "bf16 matrices, against NumPy in fp32",
        [_matmul(128, 384, 1536, "bf16"), _matmul(1024, 1024, 1024, "bf16")],
        against=[NUMPY],
        floor_speedup=0.85,
    ),
    Suite(
        "packed-bf16",
        "one row times packed bf16 weights, against NumPy in fp32",
        [_matmul(1, 4096, 4096, "bf16", packed=True)],
        against=[NUMPY],
        floor_speedup=1.6,
    ),
]
