"""Trading space for channels."""

from typing import Literal

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters.registry import converter, reshape
from onednn_ops.ops.views import PERMUTE


@converter("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, channels, height, width), b = x.shape, blocksize
    depth = channels // (b * b)
    parts, order = (b, b, depth), (0, 3, 4, 1, 5, 2)
    if mode == "CRD":
        parts, order = (depth, b, b), (0, 1, 4, 2, 5, 3)
    y = PERMUTE(reshape(x, batch, *parts, height, width), axes=order)
    return reshape(y, batch, depth, height * b, width * b)


@converter("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    (batch, channels, height, width), b = x.shape, blocksize
    y = reshape(x, batch, channels, height // b, b, width // b, b)
    y = PERMUTE(y, axes=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(y, batch, channels * b * b, height // b, width // b)
