"""The products of quantised models. They run in fp32, since NumPy's integer product is slow."""

from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32
from onednn_ops.onnx.converters.registry import cast, converter, cut, reshape
from onednn_ops.ops.arithmetic import ADD, SUBTRACT
from onednn_ops.ops.matmul import MATMUL

I32 = np.dtype(np.int32)
# So many products of two differences of bytes still sum exactly in fp32.
EXACT_TERMS = 256


def _centred(x: Any, zero: Any) -> Any:
    return cast(x, F32) if zero is None else SUBTRACT(cast(x, F32), cast(zero, F32))


@converter("MatMulInteger")
def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    if a_zero is not None and a_zero.ndim == 1 and a.ndim > 1:
        a_zero = reshape(a_zero, -1, 1)  # one for each row
    a, b, inner = _centred(a, a_zero), _centred(b, b_zero), -min(b.ndim, 2)
    total, length = None, b.shape[inner]
    for start in range(0, max(length, 1), EXACT_TERMS):
        stop = start + EXACT_TERMS if start + EXACT_TERMS < length else None
        part = cast(MATMUL(cut(a, -1, start, stop), cut(b, inner, start, stop)), I32)
        total = part if total is None else ADD(total, part)
    return total
