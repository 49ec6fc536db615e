"""Seeded ONNX models with weights, some quantised, that take inputs of any size."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from onednn_ops.base.dtypes import F32, Array

WIDTHS = (16, 32, 96, 160)
BLOCK = 32


class Weighted(NamedTuple):
    model: onnx.ModelProto
    feeds: Callable[[np.random.Generator], dict[str, Array]]  # at a new size on each call
    precision: str = "fp32"


def _model(shape: str, body: str, **weights: Array) -> onnx.ModelProto:
    opsets = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{opsets} g (float[{shape}] x) => (float[] y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def _rows(width: int) -> Callable[[np.random.Generator], dict[str, Array]]:
    return lambda rng: {"x": rng.standard_normal((rng.integers(1, 90), width), F32)}


def _images(channels: int) -> Callable[[np.random.Generator], dict[str, Array]]:
    return lambda rng: {"x": rng.standard_normal((1, channels, *rng.integers(3, 30, 2)), F32)}


def _layers(rng: np.random.Generator, k: int, n: int) -> Weighted:
    w, v = (rng.standard_normal(shape, F32) / 8 for shape in ((k, n), (n, k)))
    body = "a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, v)  y = Add(c, x)"
    precision = str(rng.choice(["fp32", "bf16-weights", "int8-weights", "int4-weights"]))
    return Weighted(_model(f"rows, {k}", body, w=w, v=v), _rows(k), precision)


def _in_blocks(rng: np.random.Generator, k: int, n: int) -> Weighted:
    bits, count = rng.choice([4, 8]), -(-k // BLOCK)
    codes = rng.integers(0, 256, (n, count, BLOCK * bits // 8), np.uint8)
    attrs = f"K = {k}, N = {n}, bits = {bits}, block_size = {BLOCK}"
    body = f"y = com.microsoft.MatMulNBits<{attrs}>(x, w, scales)"
    return Weighted(
        _model(f"rows, {k}", body, w=codes, scales=rng.random((n, count), F32)), _rows(k)
    )


def _dynamically_quantised(rng: np.random.Generator, k: int, n: int) -> Weighted:
    body = """q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
        real = Cast<to = 1>(sums)  y = Mul(real, scale)"""
    return Weighted(
        _model(f"rows, {k}", body, w=rng.integers(-127, 128, (k, n), np.int8)), _rows(k)
    )


def _convolution(rng: np.random.Generator, k: int, n: int) -> Weighted:
    w = rng.standard_normal((n, k, 3, 3), F32) / 16
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Relu(a)"
    return Weighted(_model(f"1, {k}, height, width", body, w=w), _images(k))


def _quantised_convolution(rng: np.random.Generator, k: int, n: int) -> Weighted:
    body = """q = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(q, scale, zero)
        v = DequantizeLinear(w, scale)  y = Conv<pads = [1, 1, 1, 1]>(a, v)"""
    w, grid = rng.integers(-127, 128, (n, k, 3, 3), np.int8), np.array(1 / 32, F32)
    model = _model(f"1, {k}, height, width", body, w=w, scale=grid, zero=np.array(128, np.uint8))
    return Weighted(model, _images(k))


FAMILIES = (_layers, _in_blocks, _dynamically_quantised, _convolution, _quantised_convolution)


def weighted_model(seed: int) -> Weighted:
    widths = random.Random(seed).choices(WIDTHS, k=2)
    return FAMILIES[seed % len(FAMILIES)](np.random.default_rng(seed), *widths)
