"""What the package costs beyond its kernels: a call, a second thread pool, and the import."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import onednn_ops as dnn
from onednn_ops.base.dtypes import Array
from onednn_ops.bench.case import NUMPY, OURS, Call, Case, Side, Suite, normal, plain
from onednn_ops.bench.suites.operators import exact_gelu

GELU_ALONE = Side("gelu alone", "onednn_ops")


def _small_calls(device: str | None = None) -> list[Case]:
    def case(name: str, arity: int) -> Case:
        with_numpy = getattr(np, name)
        return Case(
            f"{name} fp32 8x8" + (f" on {device}" if device else ""),
            lambda: [normal((8, 8), seed=seed) for seed in range(arity)],
            {OURS: plain(getattr(dnn, name)), NUMPY: plain(with_numpy)},
            reference=lambda *inputs: with_numpy(*(x.astype(np.float64) for x in inputs)),
            tolerance=1e-5,
            device=device,
        )

    return [case("exp", 1), case("add", 2), case("matmul", 2)]


def _matmul_alone(a: Array) -> None:
    np.matmul(a, a)


def _gelu_alone(a: Array) -> Call:
    product = np.einsum("ij,jk", a, a)  # without BLAS, whose threads would go on spinning
    return lambda: dnn.gelu(product)


def _import(module: str) -> None:
    # Started beside this very package, so that no other copy of it is found first.
    folder = Path(dnn.__file__).parents[1]
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True, cwd=folder)


_MIXED_LOOP = Case(
    "a @ a then gelu fp32 512x512",
    lambda: [normal((512, 512)) / 5],
    {
        OURS: plain(lambda a: dnn.gelu(a @ a)),
        NUMPY: plain(_matmul_alone),
        GELU_ALONE: _gelu_alone,
    },
    reference=lambda a: exact_gelu(a.astype(np.float64) @ a),
    tolerance=1e-5,
)
_IMPORT = Case(
    "start Python and import",
    lambda: [],
    {OURS: plain(lambda: _import("onednn_ops")), NUMPY: plain(lambda: _import("numpy"))},
    reference=None,
)

SUITES = [
    Suite("call", "64 values, against NumPy", _small_calls(), [NUMPY], extra_seconds=1.5e-6),
    Suite(
        "call-onednn",
        "64 values forced through oneDNN, against NumPy",
        _small_calls("onednn"),
        against=[NUMPY],
        extra_seconds=6e-6,
    ),
    Suite(
        "thread-pools",
        "NumPy's matmul and our gelu in turn, against the sum of the two alone",
        [_MIXED_LOOP],
        against=[NUMPY, GELU_ALONE],
        baseline=sum,
        floor_speedup=1 / 1.3,
    ),
    Suite("import", "a fresh interpreter, against NumPy", [_IMPORT], [NUMPY], extra_seconds=0.1),
]
