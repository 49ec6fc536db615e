"""How much a piece of a model magnifies rounding, found by shaking every tensor in it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx import types
from onednn_ops.testing.models.alignment import Trial
from onednn_ops.testing.models.pieces import Piece, fresh, renamed
from onednn_ops.testing.models.runtimes import Runtime, load
from onednn_ops.testing.models.tolerances import Value, Values

_WHOLE = 1 << 16  # below it, a whole number is taken for a size, an exponent or a mask


def _is_shaken(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.char in "efd"


def _with_factors(piece: Piece, tensors: Mapping[str, Array]) -> tuple[Piece, dict[str, str]]:
    """Each of these tensors is read times a new input. Also gives the names of those."""
    taken = set(piece.names)
    factors = {name: fresh(f"{name}_factor", taken) for name in tensors}
    shaken: dict[str, str] = {}
    nodes = []

    def shake(names: list[str]) -> None:
        for name in filter(tensors.__contains__, names):
            shaken[name] = fresh(f"{name}_shaken", taken)
            nodes.append(helper.make_node("Mul", [name, factors[name]], [shaken[name]]))

    shake(list(piece.inputs))
    for node in piece.nodes:
        nodes.append(renamed(node, shaken))
        shake(list(node.output))
    inputs = {**piece.inputs, **{factors[x]: types.type_of(tensors[x]) for x in tensors}}
    return replace(piece, nodes=nodes, inputs=inputs), factors


def _factor(x: Array, noise: float, rng: np.random.Generator) -> Array:
    wobble = max(noise, float(np.finfo(x.dtype).eps)) * rng.uniform(-1.7, 1.7, x.shape)
    exact = (x == np.round(x)) & (np.abs(x) < float(min(_WHOLE, np.finfo(x.dtype).max)))
    return np.asarray(np.where(exact, 1, 1 + wobble), x.dtype)


def shaken_runs(
    runtime: Runtime, trial: Trial, seen: Values, noise: float
) -> Iterator[tuple[Values, Values]]:
    """The reference's outputs with that relative noise and without, for one draw after another.

    `seen` has the values of its tensors, near enough.
    """
    piece = trial.reference
    read = {name for operands in piece.operands for name in operands} - piece.fixed
    values = seen | trial.feeds
    tensors = {x: np.asarray(values[x]) for x in sorted(read) if _is_shaken(values.get(x))}
    shaken, factors = _with_factors(piece, tensors)
    run, rng = load(runtime, shaken), np.random.default_rng(0)
    still = run(trial.feeds | {factors[name]: np.ones_like(x) for name, x in tensors.items()})
    while True:
        moved = run(trial.feeds | {factors[x]: _factor(tensors[x], noise, rng) for x in tensors})
        yield moved, still
