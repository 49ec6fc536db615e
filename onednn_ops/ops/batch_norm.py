"""Batch norm at inference, which keeps its four vectors apart until a precision has seen them."""

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array, DType
from onednn_ops.base.spec import Spec, broadcast_shapes
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.normalization import CHANNEL_AFFINE, along_channels


def scale_and_shift(*vectors: Array, eps: float, dtype: DType) -> tuple[Array, Array]:
    """From the weight, the bias, the mean and the variance."""
    weight, bias, mean, variance = (ASTYPE(v, dtype=F64, saturate=False) for v in vectors)
    scale = DIVIDE(weight, SQRT(ADD(variance, eps)))
    shift = SUBTRACT(bias, MULTIPLY(mean, scale))
    return ASTYPE(scale, dtype=dtype, saturate=False), ASTYPE(shift, dtype=dtype, saturate=False)


def _infer(x: Spec, *vectors: Spec, eps: float, dtype: DType) -> Spec:
    shapes = [v.shape for v in vectors]
    scale, shift = broadcast_shapes(shapes[0], shapes[3]), broadcast_shapes(*shapes)
    return CHANNEL_AFFINE.spec(x, Spec(scale, dtype), Spec(shift, dtype))


def _expanded(x: Array, *vectors: Array, eps: float, dtype: DType) -> Array:
    scale, shift = scale_and_shift(*vectors, eps=eps, dtype=dtype)
    if type(scale) is np.ndarray and np.isfinite(scale).all():
        return CHANNEL_AFFINE(x, scale, shift)
    # An infinite scale would make the shift infinite too, and their sum NaN.
    bias, mean = (ASTYPE(v, dtype=dtype, saturate=False) for v in vectors[1:3])
    centred = SUBTRACT(x, along_channels(mean, x))
    return CHANNEL_AFFINE(centred, scale, bias)


def _by_definition(x: Array, *vectors: Array, eps: float, dtype: DType) -> Array:
    weight, bias, mean, variance = vectors
    return ((x.swapaxes(1, -1) - mean) / (variance + eps) ** 0.5 * weight + bias).swapaxes(1, -1)


_VALUES = np.cos(np.arange(70, dtype=F32))
_VECTORS = _VALUES[:20].reshape(4, 5) + 1
_INFINITE = np.array([1, np.inf, 2, -np.inf, 3], F32)

# Along axis 1. The scales and the shifts that the vectors come to are of `dtype`.
BATCH_NORM = Op(
    "batch_norm",
    _infer,
    expand=_expanded,
    restated=_by_definition,
    samples=[
        Sample(_VALUES.reshape(shape), *_VECTORS, eps=1e-3, dtype=F32)
        for shape in [(14, 5), (2, 5, 1, 7)]
    ]
    + [Sample(_VALUES.reshape(14, 5), _INFINITE, *_VECTORS[1:], eps=1e-3, dtype=F32)],
    tolerance=Tolerance(ulps=4, scaled=True),
)
