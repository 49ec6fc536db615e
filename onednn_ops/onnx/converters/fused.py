"""onnxruntime's fusions of a few standard operators."""

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters.registry import MICROSOFT, converter
from onednn_ops.ops.activations import GELU


@converter("Gelu", domain=MICROSOFT)
def gelu(x: Array) -> Array:
    return GELU(x, approximate="none")
