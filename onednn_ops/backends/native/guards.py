"""Guards: steps that mend a primitive's result, in the rare calls that need it."""

from collections.abc import Callable, Sequence

from onednn_ops.backends.native.formula import Term
from onednn_ops.backends.native.maps import dense, evaluate_into
from onednn_ops.base.dtypes import F32, FLOATS
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

Bounds = tuple[float, float]  # NaN is between none
FINITE = -3.4028234e38, 3.4028234e38
NOT_NAN = -float("inf"), float("inf")


def guard(
    b: Builder, y: Tensor, watched: Sequence[Tensor], bounds: Bounds, again: Callable[[], Term]
) -> Tensor:
    """Should any watched item be out of bounds, `y` is replaced by what `again` computes."""
    for x in [dense(b, x, x.dtype if x.dtype in FLOATS else F32, x.order) for x in watched]:
        b.emit("lookout", {"x": x.dense_as(x.size)}, {"low": bounds[0], "high": bounds[1]})
    with b.if_alarmed():
        if (made := again()) is not y:
            evaluate_into(b, y, made)
    return y
