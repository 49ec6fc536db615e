"""onednn_ops.numpy against NumPy itself, from one value to 64M, on easy and awkward layouts."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

import onednn_ops.numpy as ours
from onednn_ops.base.dtypes import Array
from onednn_ops.bench.case import NUMPY, OURS, Case, Setup, Suite, normal

Layout = Callable[[int, int], Array]  # from a count of values and a seed
Make = Callable[[], Array]
Operands = Callable[[Make, Make], Sequence[object]]


def _matrix(size: int, seed: int, dtype: DTypeLike = np.float32, width: int = 0) -> Array:
    width = min(size, width or 1 << (size.bit_length() // 2))
    return (normal((size // width, width), seed=seed) + 2).astype(dtype, copy=False)


LAYOUTS: dict[str, Layout] = {
    "fp32": _matrix,
    "Fortran": lambda size, seed: _matrix(size, seed).T,
    "strided": lambda size, seed: _matrix(2 * size, seed)[:, ::2],
    "broadcast": lambda size, seed: _matrix(size, seed)[: 1 if seed else None].copy(),
    "short rows": lambda size, seed: _matrix(size, seed, width=3),
    "float64": lambda size, seed: _matrix(size, seed, np.float64),
    "int32": lambda size, seed: _matrix(size, seed, np.int32),
}


def _case(
    name: str,
    size: int,
    layout: str = "fp32",
    operands: Operands = lambda a, b: (a(),),
    **options: int,
) -> Case:
    """`operands` makes the arguments from two functions that each make an array."""

    def inputs() -> Sequence[object]:
        return operands(lambda: LAYOUTS[layout](size, 0), lambda: LAYOUTS[layout](size, 1))

    def side(module: ModuleType) -> Setup:
        function = getattr(module, name)
        return lambda *args: lambda: function(*args, **options)

    detail = "".join(f" {key}={value}" for key, value in options.items())
    return Case(
        f"np.{name}{detail} {layout} {size}",
        inputs,
        {OURS: side(ours), NUMPY: side(np)},
        reference=lambda *args: getattr(np, name)(*args, **options),
        tolerance=1e-4,
        shared=True,
    )


def _pair(a: Make, b: Make) -> tuple[Array, ...]:
    return a(), b()


def _square(a: Make, b: Make) -> tuple[Array, ...]:
    side = math.isqrt((x := a()).size)
    return x.reshape(side, side), b().reshape(side, side)


# Each function is measured on both sides of the size at which it changes hands.
_CASES = [
    *(_case("add", 1 << n, "fp32", _pair) for n in (0, 12, 19, 20, 26)),
    *(_case("exp", 1 << n) for n in (0, 12, 15, 16, 26)),
    *(_case("sum", 1 << n) for n in (0, 12, 18, 19, 26)),
    *(_case("add", 1 << 20, layout, _pair) for layout in LAYOUTS if layout != "fp32"),
    *(_case("tanh", 1 << 20, layout) for layout in ("fp32", "Fortran", "strided", "float64")),
    *(_case("mean", 1 << 19, axis=axis) for axis in (0, 1)),
    *(_case("max", 1 << 19, layout, axis=1) for layout in ("fp32", "short rows")),
    _case("min", 1 << 19, "fp32", lambda a, b: (a().reshape(-1, 128),), axis=1),
    _case("where", 1 << 18, "fp32", lambda a, b: (a() > 2, a(), b())),
    *(_case("ascontiguousarray", 1 << 19, layout) for layout in ("fp32", "Fortran", "strided")),
    *(_case("matmul", 1 << n, "fp32", _square) for n in (0, 16, 18, 20)),
    *(_case("einsum", 1 << n, "fp32", lambda a, b: ("ij,kj->ik", a(), b())) for n in (0, 17)),
    _case("einsum", 1 << 18, "fp32", lambda a, b: ("ij,ij->i", a(), b())),
    *(_case("cross", size, "short rows", _pair) for size in (3, 3 << 17)),
]

SUITES = [
    Suite(
        "namespace",
        "onednn_ops.numpy, against NumPy; extra time within 10% counts as none",
        _CASES,
        against=[NUMPY],
        extra_seconds=1.5e-6,
        extra_share=0.1,
    )
]
