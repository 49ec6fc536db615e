"""How far a reference's results move when its inputs do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array, DType
from onednn_ops.testing.closeness import Slack, epsilon, exact, is_inexact, magnitudes
from onednn_ops.testing.subject import Subject, is_array, is_float_array, with_floats_as


def shapes(arrays: Sequence[Array]) -> list[tuple[int, ...]]:
    return [x.shape for x in arrays]


def is_numeric(dtype: DType) -> bool:
    return is_inexact(dtype) or dtype.kind in "biu"


def row_maxima(x: Array) -> Array:
    if x.ndim and x.shape[-1] < 16:  # NumPy is slow along a short last axis
        return np.moveaxis(x, -1, 0).copy().max(0, initial=0)[..., None]
    return x.max(-1, keepdims=True, initial=0) if x.ndim else x


def ask(reference: Subject, inputs: Sequence[Any], like: Sequence[Array]) -> list[Array] | None:
    """The reference's results, unless it rejects the inputs or answers in other shapes."""
    try:
        results = reference.run(inputs).results
    except Exception:
        return None
    return results if shapes(results) == shapes(like) else None


def _apart(a: Array, b: Array) -> Slack:
    return magnitudes(exact(a) - exact(b)) if is_numeric(a.dtype) else 0


def _direction(x: Array, rng: np.random.Generator, keep_ties: bool) -> Array:
    if not keep_ties:
        return rng.uniform(-1, 1, x.shape)
    values, places = np.unique(x, return_inverse=True)
    return rng.uniform(-1, 1, values.size)[places].reshape(x.shape)


def to_floats(
    reference: Subject,
    inputs: Sequence[Any],
    expected: Sequence[Array],
    epsilons: float,
    keep_ties: bool,
) -> list[Slack]:
    """How far each result moves when the floats move by a rounding error.

    A sum that cancels is small beside its terms, and only this shows how large they were.
    """
    rng = np.random.default_rng(0)
    inputs = with_floats_as(F32, inputs)
    floats = {i: x for i, x in enumerate(inputs) if is_float_array(x)}
    noise: list[Slack] = [0] * len(expected)
    centre = ask(reference, inputs, expected) if floats else None
    # Both ways, to cross any step nearby. The short move crosses only the nearest.
    for reach in (epsilons, epsilons, epsilons, epsilons, 8) if centre else ():
        moves = {
            i: reach * epsilon(x.dtype) * _direction(x, rng, keep_ties) for i, x in floats.items()
        }
        for sign in 1, -1:
            shaken = list(inputs)
            for i, x in floats.items():
                shaken[i] = np.asarray(x * (1 + sign * moves[i]), x.dtype)
            moved = ask(reference, shaken, expected) or ()
            for i, (y, usual) in enumerate(zip(moved, centre or (), strict=False)):
                noise[i] = np.maximum(noise[i], _apart(y, usual))
    return noise


def to_positions(
    reference: Subject, inputs: Sequence[Any], expected: Sequence[Array]
) -> list[Slack]:
    """How far each row moves when integers that are used as floats move by a few epsilons.

    A reference that indexes with them rejects floats, and one that compares them jumps.
    """
    noise: list[Slack] = [0] * len(expected)
    for at, x in enumerate(inputs):
        if not (is_array(x) and x.dtype.kind in "iu" and x.itemsize >= 4):
            continue
        down, centre, up = (
            ask(reference, [*inputs[:at], x.astype(F64) * factor, *inputs[at + 1 :]], expected)
            for factor in 1 + 16 * epsilon(F32) * np.arange(-1, 2)
        )
        for i, ys in enumerate(zip(down or (), centre or (), up or (), strict=False)):
            if is_inexact(expected[i].dtype):
                low, middle, high = map(exact, ys)
                slope, bend = np.abs(high - low), np.abs(high + low - 2 * middle)
                noise[i] = noise[i] + row_maxima(np.where(bend < slope / 2, slope, 0)) / 8
    return noise
