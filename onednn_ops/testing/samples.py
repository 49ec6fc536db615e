"""The device checks: every operator's samples, on every device, against float64."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onednn_ops.base.dtypes import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    KERNEL_FLOATS,
    NARROW,
    Array,
    DType,
    is_float,
)
from onednn_ops.base.errors import UnsupportedError
from onednn_ops.base.settings import DEVICES, device, record
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.program import Program
from onednn_ops.core import reference
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.ops.rounding import ROUND
from onednn_ops.runtime.packed import Packed
from onednn_ops.testing import coded, forms

STATUSES = ("passed", "failed", "unsupported")


class Outcome(NamedTuple):
    op: str
    dtype: str
    device: str
    case: str
    status: str  # one of STATUSES
    detail: str  # the backend and kernel, or what went wrong
    digest: str = ""  # of the result's bits, if there was a result


def operands(sample: Sample, dtype: DType, rng: np.random.Generator) -> list[Any]:
    def draw(shape: tuple[int, ...]) -> Array:
        values = sample.spread * rng.standard_normal(shape)
        return np.asarray(np.abs(values) + 0.01 if sample.positive else values).astype(dtype)

    return [draw(operand) if type(operand) is tuple else operand for operand in sample.operands]


def _named(operand: object) -> str:
    large = type(operand) is np.ndarray and operand.size > 8
    return f"{operand.dtype}{operand.shape}" if large else str(operand)  # type: ignore[attr-defined]


def cases(op: Op, dtype: DType) -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
    """Each sample as it is, in every memory form, and with special values."""
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    for sample in op.samples:
        args = operands(sample, dtype, rng)
        label = " ".join(
            [*map(_named, sample.operands), *(f"{k}={v}" for k, v in sample.attrs.items())]
        )
        floats = [i for i, a in enumerate(args) if type(a) is np.ndarray and is_float(a.dtype)]

        def changed(change: Any, which: list[int], args: list[Any] = args) -> list[Any]:
            return [change(arg) if i in which else arg for i, arg in enumerate(args)]

        yield label, args, sample.attrs
        layouts = {**forms.MEMORY_FORMS, "broadcast": forms.broadcast}
        for name, form in layouts.items() if dtype != F16 else ():  # each would be planned anew
            yield f"{label}, {name}", changed(form, floats), sample.attrs
        for value in (np.nan, np.inf, -np.inf):
            for i in floats if np.isnan(value) else floats[:1]:
                special = changed(lambda x, value=value: forms.planted(x, value, rng), [i])
                yield f"{label}, {value} in operand {i}", special, sample.attrs
        if weights := [i for i in op.weights if i]:
            yield f"{label}, packed", changed(lambda x: Packed(x.copy()), weights), sample.attrs
        for name, given in coded.variants(op, args, sample.attrs, rng):
            yield f"{label}, {name}", given, sample.attrs
        if weights and 0 in floats:
            special = changed(lambda x: Packed(x.copy()), weights)
            special[0] = forms.planted(forms.planted(args[0], np.inf, rng), np.nan, rng)
            yield f"{label}, packed, inf and nan in operand 0", special, sample.attrs
        if op.formula and len(args) == 1 and args[0].ndim == 0 and dtype in NARROW:
            yield (
                f"{label}, every value",
                [np.arange(65536, dtype=np.uint16).view(dtype)],
                sample.attrs,
            )
        if op.formula and len(args) == 1 and args[0].ndim == 1 and dtype != F16:
            yield f"{label}, empty", [args[0][:0]], sample.attrs


def exact_result(op: Op, args: list[Any], attrs: dict[str, Any]) -> Array:
    """The reference in float64; or as it is, for an op that must not change a bit."""
    args = [np.asarray(a) if type(a) is Packed else a for a in args]
    wide = [
        a.astype(F64) if type(a) is np.ndarray and is_float(a.dtype) and not op.moves else a
        for a in args
    ]
    return reference.evaluate(op, wide, attrs)


def mismatch(actual: Array, exact: Array, tolerance: Tolerance, scale: float = 0) -> str | None:
    """What is wrong with a result, if it is not the rounding of a value near enough to `exact`.

    `scale` is the size that a sum has when its terms do not happen to cancel.
    """
    if actual.shape != exact.shape:
        return f"shape {actual.shape}, expected {exact.shape}"
    got, wanted = actual.astype(F64), exact.astype(F64)
    size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    if tolerance.scaled:
        size = size.max(initial=scale)
    ulp = np.spacing(np.minimum(size, ml_dtypes.finfo(BF16).max.astype(F64)).astype(F32))
    slack = np.maximum(tolerance.ulps * ulp.astype(F64) * (1 + 1e-6), tolerance.absolute)
    low, high = wanted - slack, wanted + slack
    if is_float(actual.dtype):
        rounded = [bound.astype(F32).astype(actual.dtype).astype(F64) for bound in (low, high)]
        low, high = rounded if actual.dtype in NARROW else map(_overflowed, (low, high), rounded)
    wrong = ~((got >= low) & (got <= high) | np.isnan(got) & np.isnan(wanted))
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return f"{wrong.sum()} of {wrong.size} wrong; at {at}: {got[at]:.9g}, expected {wanted[at]:.9g}"


def _overflowed(bound: Array, rounded: Array) -> Array:
    return np.where(np.isinf(rounded), rounded, bound)


def digest(result: Array) -> str:
    """Any NaN may stand for a NaN, so all count as one."""
    bits = result.copy()
    if is_float(bits.dtype):
        bits[np.isnan(bits)] = np.nan
    return hashlib.blake2b(bits.tobytes(), digest_size=8).hexdigest()


def _call(op: Op, args: list[Any], attrs: dict[str, Any]) -> Any:
    """Kernels take fp16 in a model. In a single call it is NumPy's."""
    arrays = [arg for arg in args if type(arg) is np.ndarray]
    if op.moves or all(array.dtype != F16 for array in arrays):
        return op(*args, **attrs)
    with Graph() as graph:
        values = [graph.input(x.dtype, x.shape) if type(x) is np.ndarray else x for x in args]
        graph.outputs = [*graph.call(op, values, attrs)]
    results = Program(graph)(*arrays)
    return results if op.results > 1 else results[0]


def verdict(
    op: Op, name: str, args: list[Any], attrs: dict[str, Any], exact: Array, scale: float = 0
) -> tuple[str, str, str]:
    """One call's status, detail and digest, by its first result. `scale` is as for `mismatch`."""
    arrays = [arg for arg in args if type(arg) is np.ndarray]
    before = [array.tobytes() for array in arrays]
    try:
        with device(name, strict=True), record() as calls:
            made = _call(op, args, attrs)
    except UnsupportedError as error:
        return "unsupported", str(error), ""
    except Exception as error:
        return "failed", repr(error), ""
    actual = made[0] if op.results > 1 else made
    backends = {call.backend for call in calls}
    floats = (array.dtype.type for array in arrays if is_float(array.dtype))
    dtype = exact.dtype if op.moves or not is_float(exact.dtype) else next(floats)
    problem: str | None
    if name != "auto" and backends != {name}:
        problem = f"ran on {sorted(backends)}"
    elif actual.dtype != dtype:
        problem = f"dtype {actual.dtype}, expected {np.dtype(dtype)}"
    elif before != [array.tobytes() for array in arrays]:
        problem = "an input was written to"
    elif any(np.shares_memory(actual, array) for array in arrays):
        problem = "the result shares memory with an input"
    else:
        tolerance = (name == "onednn" and op.onednn_tolerance) or op.tolerance
        problem = mismatch(actual, exact, tolerance, scale)
    if problem:
        return "failed", problem, digest(actual)
    return "passed", f"{calls[-1].backend} {calls[-1].kernel}", digest(actual)


def check(op: Op, devices: tuple[str, ...] = DEVICES) -> Iterator[Outcome]:
    for dtype in FLOATS if op is ROUND else KERNEL_FLOATS:  # a model has no such node
        for label, args, attrs in cases(op, dtype):
            with np.errstate(all="ignore"):
                exact = exact_result(op, args, attrs)
                verdicts = [verdict(op, name, args, attrs, exact) for name in devices]
            for name, found in zip(devices, verdicts, strict=True):
                yield Outcome(op.name, dtype.name, name, label, *found)
