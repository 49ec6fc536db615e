"""ONNX's operators written in ours, one file for each family."""

from onednn_ops.onnx.converters import control, elementwise, layers, reductions, shapes
from onednn_ops.onnx.converters.registry import find_converter

__all__ = ["control", "elementwise", "find_converter", "layers", "reductions", "shapes"]
