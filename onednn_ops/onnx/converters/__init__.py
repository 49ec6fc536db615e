"""ONNX's operators written in ours, one file for each family."""

from onednn_ops.onnx.converters import (  # noqa: F401  (importing a family declares it)
    attention,
    control,
    elementwise,
    indexing,
    layers,
    quantised,
    random,
    rare,
    recurrent,
    reductions,
    resize,
    shapes,
)
from onednn_ops.onnx.converters.registry import find_converter

__all__ = ["find_converter"]
