"""Runs a generated NumPy program as written, through the namespace and through `jit`.

How far a value may stray is found by running the program with each rounded result nudged by one
epsilon. A value that no nudge reaches must be equal.
"""

import importlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

import onednn_ops as dnn
from generators.numpy_programs import Program
from onednn_ops.base import trees

CALLS = 3  # the last finds the program in the cache
NUDGED_RUNS = 3
NUDGES = 16  # exp and its kin may be 8 ULP out, on either side


class Outcome(NamedTuple):
    """One call: what must be equal, and the results and inputs, which must be close."""

    facts: dict[str, Any]
    arrays: dict[str, Any]
    bodies: list[type]  # the type of the first argument, each time Python ran the function


class Verdict(NamedTuple):
    problem: str | None
    compiled: bool  # the last call did not run the Python function at all


def _largest(x: Any) -> float:
    return float(np.abs(np.asarray(x, float)).max(initial=0, where=np.isfinite(x)))


def _typical(x: Any) -> float:
    sizes = np.asarray(x)[np.isfinite(x) & (x > 0)]
    return float(np.median(sizes[:: 1 + sizes.size // 99])) if sizes.size else 0


def _nudger(seed: int) -> Any:
    rng = np.random.default_rng(seed)

    def nudge(y: Any, operands: list[Any], terms: list[Any]) -> Any:
        if y.dtype.kind != "f":
            return y
        # A statement may round in the narrowest type that it reads, and may cancel what it adds.
        epsilon = max(float(np.finfo(x.dtype).eps) for x in (y, *operands) if x.dtype.kind == "f")
        size = np.abs(np.asarray(y, float))
        size = size + _typical(size) / 4
        if terms:
            count = max(max((4, x.size / max(y.size, 1), *x.shape)) for x in terms)
            size = size + max(map(_largest, terms)) * count**0.5
        noise = rng.uniform(0.6, 1.4, y.shape) * rng.choice([-1, 1], y.shape)
        moved = np.where(np.isfinite(y), y + epsilon * size * noise, y).astype(y.dtype)
        if isinstance(y, np.generic):
            return moved[()]
        if y.flags.writeable:
            y[...] = moved
        return y

    return nudge


def _outcome(f: Any, program: Program, values: dict[str, Any], bodies: list[type]) -> Outcome:
    arrays = {x.name: values[x.name] for x in program.inputs}
    try:
        leaves, structure = trees.flatten(eval(f"f({program.signature[2]})", {"f": f, **values}))
    except Exception as error:
        return Outcome({"exception": type(error), "message": str(error)}, arrays, bodies[:])
    facts = {"exception": None, "structure": structure, "types": [*map(type, leaves)]}
    facts["other results"] = [y for y in leaves if not hasattr(y, "dtype")]
    arrays |= {f"result {i}": y for i, y in enumerate(leaves) if hasattr(y, "dtype")}
    whole = [(name, x) for name, x in arrays.items() if type(x) is np.ndarray]
    facts["shared memory"] = [
        (first, second)
        for (first, a), (second, b) in combinations(whole, 2)
        if np.shares_memory(a, b)
    ]
    return Outcome(facts, arrays, bodies[:])


def _exact_einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    """NumPy's own adds its terms one by one, and drifts along a long axis."""
    y = np.einsum(subscripts, *operands, **options)
    if y.dtype.kind != "f" or len(operands) == 1:
        return y
    return np.einsum(subscripts, *(np.asarray(x, np.longdouble) for x in operands)).astype(y.dtype)


def _module(route: str) -> Any:
    if route == "exact":
        return SimpleNamespace(**vars(np) | {"einsum": _exact_einsum})
    return importlib.import_module("onednn_ops.numpy") if route == "namespace" else np


def _run(program: Program, route: str = "numpy", nudge: Any = None) -> list[Outcome]:
    bodies: list[type] = []
    captured = {name: x for name, x in program.values(0).items() if name[0] == "c"}
    scope: dict[str, Any] = {"np": _module(route), "special": special, "nudge": nudge, **captured}
    scope["entered"] = lambda x: bodies.append(type(x))
    exec(program.source(nudged=bool(nudge)), scope)
    f = dnn.jit(scope["f"]) if route == "jit" else scope["f"]
    outcomes = []
    for call in range(CALLS):
        values = program.values(call)
        for name, x in captured.items():
            if x.shape == values[name].shape:
                x[...] = values[name]
            else:
                scope[name] = captured[name] = values[name]
        bodies.clear()
        outcomes.append(outcome := _outcome(f, program, values | captured, bodies))
        outcome.arrays.update({name: x.copy() for name, x in captured.items()})
    return outcomes


def _unequal(a: Any, b: Any) -> Any:
    return (a != b) & ((a == a) | (b == b))


def _distance(a: Any, b: Any) -> Any:
    apart = np.abs(np.asarray(a, float) - np.asarray(b, float))
    return np.where(_unequal(a, b), np.where(np.isnan(apart), np.inf, apart), 0)


def _problems(program: Program, outcomes: list[Outcome]) -> Iterator[str]:
    nudged: list[list[Outcome]] = []
    for call, (actual, expected) in enumerate(zip(outcomes, _run(program), strict=True)):
        for fact, wanted in expected.facts.items():
            if fact != "message" and (got := actual.facts[fact]) != wanted:
                said = actual.facts.get("message") or expected.facts.get("message", "")
                yield f"{fact} in call {call}: got {got}, expected {wanted}. {said}"
        for name, wanted in expected.arrays.items():
            got = actual.arrays[name]
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                specs = [f"{x.dtype}{list(x.shape)}" for x in (got, wanted)]
                yield f"spec in call {call}: {name} is {specs[0]}, expected {specs[1]}"
            wrong = _unequal(got, wanted)
            if wrong.any() and wanted.dtype.kind == "f":
                nudged = nudged or [_run(program, nudge=_nudger(i)) for i in range(NUDGED_RUNS)]
                spread = np.max([_distance(run[call].arrays[name], wanted) for run in nudged], 0)
                if typical := _typical(spread):  # for the values whose nudges happened to cancel
                    spread = np.fmax(spread + typical, np.spacing(np.abs(wanted)))
                wrong = _distance(got, wanted) > NUDGES * spread
                if wrong.any() and "einsum" in program.source():
                    exact = _run(program, "exact")[call].arrays[name]
                    wrong &= _distance(got, exact) > NUDGES * spread
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                yield (
                    f"values in call {call}: {wrong.sum()} of {wrong.size} in {name}; "
                    f"at {at} got {got[at]!r}, expected {wanted[at]!r}"
                )


def check(program: Program, route: str) -> Verdict:
    """Compare the route "namespace" or "jit" with the program as written."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcomes = _run(program, route)
        problem = next(_problems(program, outcomes), None)
    return Verdict(problem, not outcomes[-1].bodies)


def _smaller(program: Program) -> Iterator[Program]:
    plain = Program(
        program.seed, program.inputs, program.statements, program.results, grows=program.grows
    )
    if plain != program:
        yield plain
    statements = program.statements
    for end, statement in enumerate(statements, 1):
        if end < len(statements) or program.results != (statement.target,):
            yield replace(program, statements=statements[:end], results=(statement.target,))
    for i, statement in enumerate(statements):
        rest = statements[:i] + statements[i + 1 :]
        needed = {*program.results, *(name for s in rest for name in s.reads)}
        if statement.target in statement.reads or statement.target not in needed:
            yield replace(program, statements=rest)
    for i in range(len(program.results) if len(program.results) > 1 else 0):
        yield replace(program, results=program.results[:i] + program.results[i + 1 :])


def reduced(program: Program, route: str) -> str:
    """The smallest part of a failing program that still fails, and how."""
    while smaller := next((p for p in _smaller(program) if check(p, route).problem), None):
        program = smaller
    return f"{program}\n# {route}: {check(program, route).problem}"
