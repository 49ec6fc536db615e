"""The cross product beside numpy.cross."""

import numpy as np
from numpy.typing import DTypeLike

import onednn_ops as dnn
from onednn_ops.bench.case import NUMPY, OURS, Case, Suite, normal, plain, shape_name

SHAPE = (100_000, 3)


def _case(label: str, dtype: DTypeLike, tolerance: float) -> Case:
    return Case(
        f"cross {label} {shape_name(SHAPE)}",
        lambda: [normal(SHAPE, dtype, seed) for seed in (0, 1)],
        {OURS: plain(dnn.cross), NUMPY: plain(np.cross)},
        reference=lambda a, b: np.cross(a.astype(np.float64), b.astype(np.float64)),
        tolerance=tolerance,
        bytes_moved=3 * SHAPE[0] * SHAPE[1] * np.dtype(dtype).itemsize,
    )


SUITES = [
    Suite(
        "cross",
        "cross products of 3-vectors, against NumPy",
        [
            _case("fp32", np.float32, 1e-6),
            _case("fp64", np.float64, 1e-14),
            _case("bf16", dnn.bfloat16, 2**-8),
        ],
        against=[NUMPY],
        floor_speedup=3.0,
    )
]
