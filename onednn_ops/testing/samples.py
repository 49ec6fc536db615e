"""The device checks: every operator's samples, on every device, against a second opinion."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onednn_ops.backends.onednn import library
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
from onednn_ops.core.reference import as_arrays
from onednn_ops.core.tracer import Operand
from onednn_ops.runtime.packed import Packed
from onednn_ops.testing import coded, forms

STATUSES = ("passed", "failed", "unsupported", "unchecked")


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
        values = sample.centre + sample.spread * rng.standard_normal(shape)
        return np.asarray(np.abs(values) + 0.01 if sample.positive else values).astype(dtype)

    return [draw(operand) if type(operand) is tuple else operand for operand in sample.operands]


def _named(operand: object) -> str:
    if isinstance(operand, np.ndarray) and operand.size > 8:
        return f"{operand.dtype}{operand.shape}"
    return str(operand)


def cases(op: Op, dtype: DType) -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
    """Each sample as it is, in every memory form, and with special values."""
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    for sample in op.samples:
        if dtype != F32 and tuple not in map(type, sample.operands):
            continue  # nothing is drawn, so these would be the same calls again
        args = operands(sample, dtype, rng)
        label = " ".join(
            [*map(_named, sample.operands), *(f"{k}={v}" for k, v in sample.attrs.items())]
        )
        arrays = [i for i, arg in enumerate(args) if type(arg) is np.ndarray]
        floats = [i for i in arrays if is_float(args[i].dtype)]

        def changed(
            change: Callable[..., object], which: list[int], args: list[Any] = args
        ) -> list[Any]:
            return [change(arg) if i in which else arg for i, arg in enumerate(args)]

        yield label, args, sample.attrs
        layouts = {**forms.MEMORY_FORMS, "broadcast": forms.broadcast}
        for name, form in layouts.items() if arrays and dtype != F16 else ():  # fp16 plans each
            yield f"{label}, {name}", changed(form, arrays), sample.attrs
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
            every_value = np.arange(65536, dtype=np.uint16).view(dtype)
            yield f"{label}, every value", [every_value], sample.attrs
        if op.formula and len(args) == 1 and args[0].ndim == 1 and dtype != F16:
            yield f"{label}, empty", [args[0][:0]], sample.attrs


def _widened(x: Operand) -> Operand:
    return x.astype(F64 if is_float(x.dtype) else x.dtype.type) if type(x) is np.ndarray else x


def exact_results(op: Op, args: list[Any], attrs: dict[str, Any]) -> tuple[Array, ...]:
    """In float64; or in the operands' own dtypes, for an op that must not change a bit."""
    args = [np.asarray(a) if type(a) is Packed else a for a in args]
    wide = args if op.moves else [*map(_widened, args)]
    if op.restated:
        return as_arrays(op.restated(*wide, **attrs))
    return reference.results(op, wide, attrs)


def mismatch(actual: Array, exact: Array, tolerance: Tolerance, scale: float = 0) -> str | None:
    """What is wrong with a result, if it is not the rounding of a value near enough to `exact`.

    `scale` is the size that a sum has when its terms do not happen to cancel.
    """
    if actual.shape != exact.shape:
        return f"shape {actual.shape}, expected {exact.shape}"
    if not is_float(actual.dtype):  # float64 does not hold every integer
        return _first_wrong(actual != exact, actual, exact)
    got, wanted = actual.astype(F64), exact.astype(F64)
    size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    if tolerance.scaled:
        size = size.max(initial=scale)
    ulp = np.spacing(np.minimum(size, ml_dtypes.finfo(BF16).max.astype(F64)).astype(F32))
    slack = np.maximum(tolerance.ulps * ulp.astype(F64) * (1 + 1e-6), tolerance.absolute)
    low, high = wanted - slack, wanted + slack
    rounded = [bound.astype(F32).astype(actual.dtype).astype(F64) for bound in (low, high)]
    low, high = rounded if actual.dtype in NARROW else map(_overflowed, (low, high), rounded)
    right = (got >= low) & (got <= high) | np.isnan(got) & np.isnan(wanted)
    return _first_wrong(~right, got, wanted)


def _first_wrong(wrong: Array, got: Array, wanted: Array) -> str | None:
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return f"{wrong.sum()} of {wrong.size} wrong; at {at}: {got[at]}, expected {wanted[at]}"


def _overflowed(bound: Array, rounded: Array) -> Array:
    return np.where(np.isinf(rounded), rounded, bound)


def digest(*results: Array) -> str:
    """Any NaN may stand for a NaN, so all count as one."""
    hashed = hashlib.blake2b(digest_size=8)
    for result in results:
        bits = result.copy()
        if is_float(bits.dtype):
            bits[np.isnan(bits)] = np.nan
        hashed.update(bits.tobytes())
    return hashed.hexdigest()


def _planned(op: Op, args: list[Any], attrs: dict[str, Any]) -> tuple[Array, ...]:
    """The results of a program of this one node."""
    with Graph() as graph:
        values = [graph.input(x.dtype, x.shape) if type(x) is np.ndarray else x for x in args]
        graph.outputs = [*graph.call(op, values, attrs)]
    return tuple(Program(graph)(*(arg for arg in args if type(arg) is np.ndarray)))


def _ran(
    op: Op, name: str, args: list[Any], attrs: dict[str, Any], planned: bool
) -> tuple[tuple[Array, ...], list[tuple[str, str]]]:
    """The results on a device, and the backend and kernel of each step."""
    if op.view and name == "onednn":
        raise UnsupportedError(f"{op.name}: a view is no work for oneDNN")
    if planned and name == "onednn" and not library.LIBRARY:  # our kernels would take its chains
        raise UnsupportedError(f"{op.name}: oneDNN is not loaded")
    with device(name, strict=True), record() as calls:
        made = _planned(op, args, attrs) if planned else op(*args, **attrs)
    unrecorded = ("native", "view") if op.view and planned else ("numpy", "reference")
    return as_arrays(made), [(call.backend, call.kernel) for call in calls] or [unrecorded]


def verdict(
    op: Op,
    name: str,
    args: list[Any],
    attrs: dict[str, Any],
    exact: Array | tuple[Array, ...],
    scale: float = 0,
    planned: bool = False,
) -> tuple[str, str, str]:
    """One call's status, detail and digest, by as many of its results as `exact` has.

    `scale` is as for `mismatch`.
    """
    arrays = [arg for arg in args if type(arg) is np.ndarray]
    before = [array.tobytes() for array in arrays]
    if op.view:  # a single call is NumPy's, but a program works out the strides for itself
        planned = name != "numpy"
    elif not op.moves and any(array.dtype == F16 for array in arrays):
        planned = True  # kernels take fp16 only in a program
    try:
        results, steps = _ran(op, name, args, attrs, planned)
    except UnsupportedError as error:
        return "unsupported", str(error), ""
    except Exception as error:
        return "failed", repr(error), ""
    backends = {backend for backend, _ in steps}
    floats = [array.dtype.type for array in arrays if is_float(array.dtype)]
    tolerance = (name == "onednn" and op.onednn_tolerance) or op.tolerance

    def fault(actual: Array, wanted: Array) -> str | None:
        dtype = floats[0] if wanted.dtype == F64 and not op.moves else wanted.dtype
        if actual.dtype != (np.dtype(dtype).type if planned else dtype):  # not big-endian
            return f"dtype {actual.dtype}, expected {np.dtype(dtype)}"
        if not op.view and any(np.shares_memory(actual, array) for array in arrays):
            return "the result shares memory with an input"
        return mismatch(actual, wanted, tolerance, scale)

    problem: str | None
    if name != "auto" and backends != {name}:
        problem = f"ran on {sorted(backends)}"
    elif before != [array.tobytes() for array in arrays]:
        problem = "an input was written to"
    else:
        problem = next(filter(None, map(fault, results, as_arrays(exact))), None)
    return "failed" if problem else "passed", problem or " ".join(steps[-1]), digest(*results)


def _judged(
    op: Op, name: str, args: list[Any], attrs: dict[str, Any], exact: tuple[Array, ...]
) -> tuple[str, str, str]:
    """As `verdict`, except that the reference does not pass by agreeing with itself.

    It can still fail, by straying from its own float64 result.
    """
    # Where `auto` leaves a single call to NumPy, a program may still use a kernel.
    for planned in (False, True) if name == "auto" else (False,):
        status, detail, bits = verdict(op, name, args, attrs, exact, planned=planned)
        if status != "passed" or op.restated or not detail.startswith("numpy "):
            return status, detail, bits
    return "unchecked", "the reference ran, and has only itself to agree with", bits


def check(op: Op, devices: tuple[str, ...] = DEVICES) -> Iterator[Outcome]:
    for dtype in FLOATS if op.rounds else KERNEL_FLOATS:
        for label, args, attrs in cases(op, dtype):
            with np.errstate(all="ignore"):
                exact = exact_results(op, args, attrs)
                verdicts = [_judged(op, name, args, attrs, exact) for name in devices]
            for name, found in zip(devices, verdicts, strict=True):
                yield Outcome(op.name, dtype.name, name, label, *found)
