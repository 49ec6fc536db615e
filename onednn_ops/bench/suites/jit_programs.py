"""Whole NumPy programs with `jit` as the only change, against themselves and beside Numba."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import onednn_ops as dnn
from onednn_ops.base import trees
from onednn_ops.bench.case import NUMBA, NUMPY, OURS, Call, Case, Suite
from onednn_ops.bench.programs import everyday, for_numba, scientific

Program = Callable[..., object]
Inputs = Callable[[], Sequence[object]]

EXACT, FP32, FLOAT64 = 0.0, 1e-5, 1e-9


def _call(program: Program, *inputs: object) -> Call:
    return lambda: trees.flatten(program(*inputs))[0]


def _numba(program: Program, *inputs: object) -> Call:
    import numba

    return _call(numba.njit(program), *inputs)


def _imported_late(
    name: str, load: Callable[[], Program], inputs: Inputs, tolerance: float, numba_form: Program
) -> Case:
    return Case(
        name,
        inputs,
        {
            # Not strict: a program that runs as written is measured as its user would meet it.
            OURS: lambda *inputs: _call(dnn.jit(load()), *inputs),
            NUMPY: lambda *inputs: _call(load(), *inputs),
            NUMBA: partial(_numba, numba_form),
        },
        reference=lambda *inputs: _call(load(), *inputs)(),
        tolerance=tolerance,
    )


def _case(
    name: str,
    program: Program,
    inputs: Inputs,
    tolerance: float = FLOAT64,
    numba_form: Program | None = None,
) -> Case:
    return _imported_late(name, lambda: program, inputs, tolerance, numba_form or program)


def _black_scholes() -> Program:
    from onednn_ops.bench.programs.options import black_scholes

    return black_scholes


_EVERYDAY = [
    _imported_late(
        "option prices float64 500k",
        _black_scholes,
        partial(everyday.option_inputs, size=500_000),
        FLOAT64,
        for_numba.black_scholes,
    ),
    _case(
        "reaction-diffusion float64 256x256, 30 steps",
        everyday.reaction_diffusion,
        partial(everyday.reaction_inputs, size=256, steps=30),
    ),
    _case(
        "nearest centres float64 20000x16x8",
        everyday.nearest_centres,
        partial(everyday.centre_inputs, size=20_000, centres=16, features=8),
        EXACT,
    ),
    _case(
        "pairwise distances float64 1000x1000x3",
        everyday.pairwise_distances,
        partial(everyday.point_inputs, size=1000),
    ),
    _case(
        "game of life int64 256x256, 30 steps",
        everyday.life,
        partial(everyday.life_inputs, size=256, steps=30),
        EXACT,
        for_numba.life,
    ),
    _case(
        "logistic regression float64 20000x50, 40 steps",
        everyday.logistic_regression,
        partial(everyday.regression_inputs, size=20_000, features=50, steps=40),
    ),
]

_SCIENTIFIC = [
    _case(
        "wave in place float64 150x150, 200 steps",
        scientific.wave,
        partial(scientific.wave_inputs, size=150, steps=200),
    ),
    _case(
        "row recurrence float64 1000x1000",
        scientific.cheapest_paths,
        partial(scientific.matrices, size=1000, count=1),
    ),
    _case(
        "filled rows float64 1200x1200",
        scientific.oscillations,
        partial(scientific.oscillation_inputs, size=1200),
    ),
    _case(
        "matrix-vector products fp32 3000x3000, 4 steps",
        scientific.least_squares,
        partial(scientific.least_squares_inputs, size=3000, steps=4),
        FP32,
    ),
    _case(
        "network on unpacked weights fp32 8x2048-2048-2048-1000",
        scientific.network,
        partial(scientific.network_inputs, size=8, widths=(2048, 2048, 2048, 1000)),
        FP32,
        for_numba.network,
    ),
    _case(
        "chain of 3 products float64 900x900",
        scientific.product_chain,
        partial(scientific.matrices, size=900, count=4),
    ),
    _case(
        "solve, invert and sort float64 500x500",
        scientific.factor_and_sort,
        partial(scientific.matrices, size=500, count=2),
    ),
    _case(
        "scalar double loop float64 150x150",
        scientific.time_warping,
        partial(scientific.series_inputs, size=150),
    ),
]

SUITES = [
    Suite(
        "jit-everyday",
        "everyday float64 and integer programs, against NumPy",
        _EVERYDAY,
        against=[NUMPY],
        mean_speedup=2.5,
        floor_speedup=1.0,
        only_when_named=importlib.util.find_spec("scipy") is None,
    ),
    Suite(
        "jit-loops",
        "scientific kernels with long loops or little to gain, against NumPy",
        _SCIENTIFIC,
        against=[NUMPY],
        floor_speedup=0.85,
    ),
]
