"""oneDNN's softmax and norms along the rows of a dense matrix, guarded, with fp32 results."""

from functools import partial

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula, Fused, Slot, Term, times
from onednn_ops.backends.onednn import probes
from onednn_ops.backends.onednn.functions import Function
from onednn_ops.backends.onednn.lowerings import in_best_dtype, plain, result_place
from onednn_ops.backends.onednn.memory import api, memory
from onednn_ops.backends.onednn.probes import INFERENCE
from onednn_ops.backends.onednn.steps import Call, Operands
from onednn_ops.base.dtypes import F32, DType
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# Along longer rows its sums drift beyond the tolerances, so we take them.
LONGEST = 2048
_ITEM, _MEAN = Slot(0, F32), Slot(1, F32)
_POWER, _GAP = Formula("exp", _ITEM), Formula("subtract", _ITEM, _MEAN)
_SQUARED_GAP = times(_GAP, _GAP)


def _sums(b: Builder, term: Term, *inputs: Tensor) -> Tensor:
    return native.reduce(b, "add", Fused(inputs[0].shape, F32, term, inputs), (1,))


def softmax(b: Builder, x: Tensor, log: bool, exp: Function) -> Tensor:
    def build(dtype: DType) -> Tensor:
        src = plain(b, x, dtype, x.shape)
        dst = result_place(b, src, x) if dtype == F32 else b.empty(x.shape, F32)
        args = INFERENCE, "softmax_log" if log else "softmax_accurate", memory(src), memory(dst), 1
        Call("softmax_forward", args, {"SRC": src, "DST": dst}).emit(b)
        return dst

    y = in_best_dtype(b, [x], build)
    if x.shape[1] > LONGEST and log:
        native.evaluate_into(b, y, Formula("subtract", y, Formula("log", _sums(b, _POWER, y))))
    elif x.shape[1] > LONGEST:
        native.evaluate_into(b, y, Formula("divide", y, _sums(b, _ITEM, y)))
    # It marks only the item that is NaN or +inf, and its exp is right only so far down.
    reach = min(16, -probes.alone(exp)[1][0] / 2)
    again = partial(native.by_rows, b, "softmax", x, y, {"log": log})
    return native.guard(b, y, [x], (-reach, reach), again)


def norm(
    b: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> Tensor:
    """The weight and the bias are dense fp32."""
    flags = api.dnnl_use_scale * bool(weight) | api.dnnl_use_shift * bool(bias)
    (rows, length), src = x.shape, plain(b, x, F32, x.shape)
    mean, variance = (b.empty((rows, 1), F32) for _ in range(2))
    if not center or length > LONGEST:
        count, flags = native.as_term(b, length), flags | api.dnnl_use_global_stats
        total: Term = _sums(b, _ITEM, src) if center else 0.0
        native.evaluate_into(b, mean, Formula("divide", total, count))
        native.evaluate_into(
            b, variance, Formula("divide", _sums(b, _SQUARED_GAP, src, mean), count)
        )
    y, mean, variance = result_place(b, src, x), mean.dense_as(rows), variance.dense_as(rows)
    args = "forward_training", memory(src), memory(y), memory(mean), eps, flags
    operands: Operands = {"SRC": src, "DST": y, "SCALE": weight, "SHIFT": bias}
    Call(
        "layer_normalization_forward", args, {**operands, "MEAN": mean, "VARIANCE": variance}
    ).emit(b)
    # It centres once, so the rounding of a mean that is large beside the spread would show.
    room = native.evaluate(b, Formula("subtract", variance, times(mean, mean)), (rows,), F32)
    options = {"eps": eps, "center": center}
    again = partial(native.by_rows, b, "norm", x, y, options, weight=weight, bias=bias)
    return native.guard(b, y, [room], (0, native.FINITE[1]), again)
