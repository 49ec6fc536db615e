"""Where the steps of a model first part from those on another device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from onednn_ops.base.distance import relative_error
from onednn_ops.base.dtypes import F16
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.testing.models.tolerances import AFTER_BYTES, after_rounding, between

if TYPE_CHECKING:  # the other commands run without onnx
    from onednn_ops.onnx import InferenceSession

RUNTIMES = ("onnxruntime", "openvino")  # what --against takes in place of a file
_TO_BYTES = {"quantise", "dynamic_quantise", "snap", "integer_linear", "integer_conv"}


class Comparison(NamedTuple):
    kind: str  # "step" or "output"
    name: str
    error: float
    tolerance: float


def _carried(step: StepInfo) -> float:
    """The tolerance from this step on, for a file that rounds within itself."""
    if "int8 inputs" in step.precision or _TO_BYTES.intersection(step.op.split("+")):
        return AFTER_BYTES
    return after_rounding(F16) if step.precision.startswith("fp16 ") else 0


def compare(
    session: InferenceSession,
    reference: InferenceSession,
    feeds: Mapping[str, object],
    tolerance: float | None,
) -> list[Comparison]:
    """Every step that both sessions have, in order, and then the outputs of an ordinary run.

    The outputs are needed too: steps are observed with their elementwise chains taken apart.
    """

    def results(of: InferenceSession) -> dict[tuple[str, str], object]:
        program, inputs = of._bind(feeds)
        steps = {("step", name): value for name, value in program.observe(*inputs).items()}
        outputs = zip(of.get_outputs(), of.run(None, feeds), strict=True)
        return steps | {("output", output.name): value for output, value in outputs}

    actual, expected = results(session), results(reference)
    carried = {name: _carried(step) for step in session.explain() for name in step.nodes}
    precision = Precision(session._precision)
    compared, floor = [], between(precision, precision)
    for key, value in actual.items():
        floor = max(floor, carried.get(key[1], 0))
        allowed = max(floor, after_rounding(getattr(value, "dtype", None)))
        if key in expected:
            error = relative_error(value, expected[key])
            compared.append(Comparison(*key, error, allowed if tolerance is None else tolerance))
    return compared


def check(
    session: InferenceSession,
    reference: InferenceSession,
    feeds: Mapping[str, object],
    tolerance: float | None,
) -> tuple[dict[str, object], str]:
    """The verdict, for JSON and in words."""
    compared = compare(session, reference, feeds, tolerance)
    first = next((c for c in compared if c.error > c.tolerance), None)
    steps = session.explain(feeds) if first and first.kind == "step" else ()
    step = next((s for s in steps if first and first.name in (s.name, *s.nodes)), None)
    route = {key: getattr(step, key, None) for key in ("op", "backend", "kernel")}
    count = sum(c.kind == "step" for c in compared)
    largest = max((c.error for c in compared), default=0.0)
    verdict: dict[str, object] = {
        "passed": first is None,
        "steps": count,
        "largest_error": largest,
        "first_divergence": first and first._asdict() | route,
    }
    if first:
        return verdict, _failure(first, step)
    return verdict, (
        "Check passed: the outputs and steps agree with the NumPy device "
        f"(steps: {count}, largest relative error: {largest:.2g})."
    )


def _failure(first: Comparison, step: StepInfo | None) -> str:
    route = f" ({step.op}, on {step.backend}, {step.kernel})" if step else ""
    size = f"relative error {first.error:.2g}, over {first.tolerance:.2g}"
    if first.error == float("inf"):
        size = "its shape, zeros, NaN or infinities differ"
    hint = " Each step agrees when run apart, so the fault is in a fused chain or a shared buffer."
    return (
        f"Check FAILED: the first {first.kind} to diverge from the NumPy device is "
        f"{first.name!r}{route}: {size}.{hint if first.kind == 'output' else ''}"
    )
