"""`jit`: the example programs, elementwise chains beside other compilers, and a cached call."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import onednn_ops as dnn
from onednn_ops.base import trees
from onednn_ops.base.dtypes import Array
from onednn_ops.bench.case import NUMBA, NUMPY, OURS, Call, Case, Setup, Side, Suite, normal
from onednn_ops.runtime import extension

BY_HAND = Side("NumPy by hand", "numpy")
NUMEXPR = Side("numexpr", "numexpr")
JAX = Side("jax.jit", "jax")
BARE = Side("bare kernels", "onednn_ops")
CHAIN_SIZE = 2_000_000


def _example(name: str) -> ModuleType:
    """Imported late, or `jit` would be loaded before the rows that time a first call."""
    return import_module(f"onednn_ops.bench.examples.{name}")


def _program(name: str, label: str, peers: dict[Side, str] | None = None) -> Case:
    """The peers name functions of the example; without them, NumPy runs it undecorated."""

    def side(function: str, undecorated: bool = False) -> Setup:
        def set_up(*inputs: Array) -> Call:
            f = getattr(_example(name), function)
            f = f.__wrapped__ if undecorated else f
            return lambda: trees.flatten(f(*inputs))[0]

        return set_up

    others = {peer: side(f) for peer, f in peers.items()} if peers else {NUMPY: side(name, True)}
    return Case(
        f"{name} {label}",
        lambda: _example(name).inputs(),
        {OURS: side(name), **others},
        reference=lambda *inputs: others[NUMPY](*inputs)(),
        tolerance=1e-5,
    )


def _function(expression: str, module: ModuleType) -> Callable[..., Any]:
    names = {name: getattr(module, name) for name in ("exp", "log", "sqrt", "tanh")}
    return eval(f"lambda a, b, c: {expression}", names)


def _jitted(expression: str, *inputs: Array) -> Call:
    return partial(dnn.jit(_function(expression, np), strict=True), *inputs)


def _numexpr(expression: str, *inputs: Array) -> Call:
    import numexpr

    numexpr.set_num_threads(dnn.get_num_threads())
    return partial(numexpr.evaluate, expression, dict(zip("abc", inputs, strict=True)))


def _jax(expression: str, *inputs: Array) -> Call:
    os.environ["PJRT_NPROC"] = str(dnn.get_num_threads())  # read when the first array is made
    import jax

    # Set for every row, as one process runs them all.
    jax.config.update("jax_enable_x64", inputs[0].dtype == np.float64)
    f, arrays = jax.jit(_function(expression, jax.numpy)), jax.device_put(inputs)
    return lambda: f(*arrays).block_until_ready()


def _numba(expression: str, *inputs: object) -> Call:
    import numba

    return partial(numba.njit(_function(expression, np)), *inputs)


def _plain(expression: str, *inputs: Array) -> Call:
    return partial(_function(expression, np), *inputs)


def _bare(expression: str, *inputs: Array) -> Call:
    """The very plan that `jit` runs: its outputs are allocated, and C is called once."""
    f = dnn.jit(_function(expression, np), strict=True)
    f(*inputs)
    caller, entry = f._latest.program._caller, f._latest.program._latest
    arguments = f._latest.guard(f.__wrapped__, inputs, {})[: f._latest.count]
    return lambda: extension.drive(entry, arguments, caller.arenas, caller, False)[0]


def _expression(
    name: str,
    text: str,
    shape: tuple[int, ...],
    peers: dict[Side, Setup],
    dtype: DTypeLike = np.float32,
) -> Case:
    """Constants are whole numbers, because numexpr would compute in fp64 beside any other."""
    return Case(
        name,
        lambda: [normal(shape, dtype, seed) for seed in range(3)],
        {side: partial(set_up, text) for side, set_up in {OURS: _jitted, **peers}.items()},
        reference=lambda *inputs: _function(text, np)(*(x.astype(np.float64) for x in inputs)),
        tolerance=1e-12 if dtype == np.float64 else 1e-6,
        bytes_moved=4 * np.dtype(dtype).itemsize * int(np.prod(shape)),
    )


_CHAINS = {
    "arithmetic": "2 * a + 3 * b * c - a * b",
    "roots and quotients": "(a - b) / sqrt(1 + c * c)",
    "transcendental": "tanh(a) * exp(-b * b) + log(1 + c * c)",
}
_CHAIN_DTYPES: dict[str, DTypeLike] = {"fp32": np.float32, "float64": np.float64}
_CALLS = {"chain": "tanh(a * b + c)", "layer": "tanh(a @ b + c)"}
_CHAIN_PEERS: dict[Side, Setup] = {NUMEXPR: _numexpr, JAX: _jax, NUMPY: _plain, NUMBA: _numba}

SUITES = [
    Suite(
        "jit",
        "the programs in examples/, against the faster form in NumPy",
        [
            _program("preprocess", "uint8 32x224x224x3"),
            _program("attention", "fp32 4x512x512, 8 heads"),
            _program(
                "mlp_step", "fp32 128x784-512-256-10", {NUMPY: "undecorated", BY_HAND: "by_hand"}
            ),
            _program("rbf", "fp32 2000x2000x64"),
        ],
        against=[NUMPY, BY_HAND],
        mean_speedup=2.5,
        floor_speedup=1.5,
    ),
    Suite(
        "jit-chain",
        "elementwise chains, against the faster of numexpr and jax.jit",
        [
            _expression(f"{name} chain {label} 2M", text, (CHAIN_SIZE,), _CHAIN_PEERS, dtype)
            for label, dtype in _CHAIN_DTYPES.items()
            for name, text in _CHAINS.items()
        ],
        against=[NUMEXPR, JAX],
        floor_speedup=1.0,
    ),
    Suite(
        "jit-call",
        "a cached call on 64 values, against its kernels alone",
        [
            _expression(f"jitted {name} fp32 8x8", text, (8, 8), {BARE: _bare})
            for name, text in _CALLS.items()
        ],
        against=[BARE],
        extra_seconds=10e-6,
    ),
]
