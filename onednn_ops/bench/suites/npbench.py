"""The NumPy kernels of the user's checkout of NPBench, with `jit` as the only change."""

import json
import os
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import onednn_ops as dnn
from onednn_ops.base import trees
from onednn_ops.bench.case import NUMBA, NUMPY, OURS, Case, Resetting, Setup, Side, Suite

Program = Callable[..., object]

VARIABLE = "ONEDNN_OPS_NPBENCH"
PRESET = "S"
TOLERANCE = 1e-5  # NPBench's own, unless a kernel allows more


@dataclass(frozen=True)
class Kernel:
    """What a file in bench_info/ says."""

    name: str
    module: Path  # without a suffix such as "_numpy.py"
    function: str
    arguments: Sequence[str]
    parameters: Mapping[str, object]
    initializer: str
    initializer_arguments: Sequence[str]
    initializer_results: Sequence[str]
    tolerance: float

    def file(self, suffix: str) -> Path:
        return Path(f"{self.module}{suffix}.py")

    def load(self, suffix: str) -> Program:
        return runpy.run_path(str(self.file(suffix)))[self.function]

    def inputs(self) -> list[object]:
        initialize = runpy.run_path(str(self.file("")))[self.initializer]
        np.random.seed(0)  # some draw from the global generator, and every process must agree
        made = initialize(*(self.parameters[name] for name in self.initializer_arguments))
        results = made if len(self.initializer_results) > 1 else [made]
        values = {**self.parameters, **dict(zip(self.initializer_results, results, strict=True))}
        return [values[name] for name in self.arguments]


def _read(path: Path) -> Kernel | None:
    """None for a kernel that takes no array, as nothing of it could be traced."""
    info = json.loads(path.read_text())["benchmark"]
    if not info["array_args"]:
        return None
    return Kernel(
        path.stem,
        path.parents[1] / "npbench" / "benchmarks" / info["relative_path"] / info["module_name"],
        info["func_name"],
        info["input_args"],
        info["parameters"][PRESET],
        info["init"]["func_name"],
        info["init"]["input_args"],
        info["init"]["output_args"],
        max(TOLERANCE, info.get("rtol", 0), info.get("norm_error", 0)),
    )


def _kernels(checkout: str | None) -> list[Kernel]:
    if not checkout:
        raise ValueError(f"set {VARIABLE} to a checkout of https://github.com/spcl/npbench")
    kernels = []
    for path in sorted(Path(checkout).expanduser().glob("bench_info/*.json")):
        try:
            kernel = _read(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"cannot read {path}: {type(error).__name__}: {error}") from None
        if kernel:
            kernels.append(kernel)
    if not kernels:
        raise ValueError(f"{VARIABLE} is {checkout}, which has no kernels in bench_info/")
    return kernels


def _on_fresh_values(program: Program, *inputs: object) -> Resetting:
    arguments = [x.copy("K") if isinstance(x, np.ndarray) else x for x in inputs]
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    originals = [x for x in inputs if isinstance(x, np.ndarray)]

    def reset() -> None:
        for array, original in zip(arrays, originals, strict=True):
            np.copyto(array, original)

    def call() -> list[object]:
        returned = trees.flatten(program(*arguments))[0]
        # A kernel's forms differ in whether they return an argument that they write to.
        new = [x for x in returned if x is not None and not any(x is array for array in arrays)]
        return [*new, *arrays]  # all, as some kernels write to more than their files declare

    return Resetting(call, reset)


def _case(kernel: Kernel) -> Case:
    sides: dict[Side, Setup] = {
        OURS: lambda *inputs: _on_fresh_values(dnn.jit(kernel.load("_numpy")), *inputs),
        NUMPY: lambda *inputs: _on_fresh_values(kernel.load("_numpy"), *inputs),
    }
    if kernel.file("_numba_n").is_file():
        sides[NUMBA] = lambda *inputs: _on_fresh_values(kernel.load("_numba_n"), *inputs)
    return Case(
        f"npbench {kernel.name}",
        kernel.inputs,
        sides,
        reference=lambda *inputs: sides[NUMPY](*inputs)(),
        tolerance=kernel.tolerance,
    )


def _first_call(case: Case) -> Case:
    """Without Numba, which would compile for many seconds in every round."""
    sides = {side: case.sides[side] for side in (OURS, NUMPY)}
    return replace(case, name=f"first call of {case.name}", sides=sides, timing="first")


def suites(checkout: str | None) -> list[Suite]:
    try:
        cases, why_empty = [_case(kernel) for kernel in _kernels(checkout)], None
    except ValueError as error:  # every command imports this module, so it must not raise
        cases, why_empty = [], str(error)
    suite = partial(Suite, against=[NUMPY], only_when_named=True, why_empty=why_empty)
    return [
        suite(
            "npbench",
            f"NPBench's kernels at preset {PRESET}, against NumPy",
            cases,
            mean_speedup=1.5,
            floor_speedup=0.85,
        ),
        suite(
            "npbench-first",
            "the first call of each of NPBench's kernels in a new process, against NumPy's",
            [_first_call(case) for case in cases],
            extra_seconds=2.0,
        ),
    ]


SUITES = suites(os.environ.get(VARIABLE))
