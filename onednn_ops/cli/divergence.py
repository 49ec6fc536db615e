"""Where two runs of a model first part."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onednn_ops.base.distance import relative_error
from onednn_ops.base.dtypes import is_float
from onednn_ops.compiler.explain import StepInfo

# Near a tie two right routes round a whole step apart, and in a deep model that spreads until they
# differ by as much as the rounding itself costs.
AFTER_BYTES, AFTER_FP16 = 0.25, 8 * 2.0**-10
_TO_BYTES = {"quantise", "dynamic_quantise", "snap", "integer_linear", "integer_conv"}


class Comparison(NamedTuple):
    kind: str  # "step" or "output"
    name: str
    error: float
    tolerance: float


def _default_tolerance(expected: Any, precision: str) -> float:
    """In 16 bits, two right routes round a few values apart, and later steps carry that on."""
    dtype = getattr(expected, "dtype", None)
    if precision == "bf16":
        dtype = np.dtype(ml_dtypes.bfloat16)
    if dtype is not None and is_float(dtype) and dtype.itemsize == 2:
        return 8 * float(ml_dtypes.finfo(dtype).eps)
    return 1e-4


def _carried(step: StepInfo) -> float:
    """The tolerance from this step on, for a file that rounds within itself."""
    if "int8 inputs" in step.precision or _TO_BYTES.intersection(step.op.split("+")):
        return AFTER_BYTES
    return AFTER_FP16 if step.precision.startswith("fp16 ") else 0


def compare(
    session: Any, reference: Any, feeds: dict[str, Any], tolerance: float | None
) -> list[Comparison]:
    """Every step that both sessions have, in order, and then the outputs of an ordinary run.

    The outputs are needed too: steps are observed with their elementwise chains taken apart.
    """

    def results(of: Any) -> dict[tuple[str, str], Any]:
        program, inputs = of._bind(feeds)
        steps = {("step", name): value for name, value in program.observe(*inputs).items()}
        outputs = zip(of.get_outputs(), of.run(None, feeds), strict=True)
        return steps | {("output", output.name): value for output, value in outputs}

    actual, expected = results(session), results(reference)
    carried = {name: _carried(step) for step in session.explain() for name in step.nodes}
    compared, floor = [], 0.0
    for key, value in actual.items():
        floor = max(floor, carried.get(key[1], 0))
        allowed = max(floor, _default_tolerance(value, session._precision))
        if key in expected:
            error = relative_error(value, expected[key])
            compared.append(Comparison(*key, error, allowed if tolerance is None else tolerance))
    return compared
