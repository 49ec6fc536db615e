"""What the stored files were made from. They name this module and hold its values: only add."""

import numpy as np
import onnx
from onnx import numpy_helper

import onednn_ops as dnn


def values(*shape):
    """No random generator promises its stream. bf16 cannot hold most of these."""
    steps = np.arange(np.prod(shape)) * 37 % 101 - 50
    return (steps / 47).astype(np.float32).reshape(shape)


X, W1, W2, BIAS = values(3, 8), values(8, 6), values(6, 4), values(6)
SAVED = {
    **{name: abs(X * 9).astype(name) for name in ("bool", "uint8", "int32", "int64")},
    **{name: X.astype(name) for name in ("float16", "float32", "float64", "complex64")},
    **{name: X.astype(name) for name in ("bfloat16", "float8_e4m3fn", "float4_e2m1fn")},
    "transposed": X.T,
    "scalar": np.array(2.5, np.float32),
    "empty": X[:0],
}


def model(text, **weights):
    made = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]>' + text)
    made.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return made


def two_layers():
    text = """g (float[N, 8] x) => (float[N, 4] logits) {
        [first] a = MatMul(x, w1)  [shift] b = Add(a, bias)  [relu] c = Relu(b)
        [second] logits = MatMul(c, w2)
    }"""
    return model(text, w1=W1, w2=W2, bias=BIAS)


def overflowing():
    """Its audit has a row of every kind: bf16 clamps `most`, and the logarithm gives NaN."""
    text = """g (float[N, 8] x) => (float[N, 6] y, float[N, 6] z) {
        [product] a = MatMul(x, w1)  [mask] y = Add(a, most)  [log] z = Log(a)
    }"""
    return model(text, w1=W1, most=np.full(6, np.finfo(np.float32).min))


def layer(x):
    return np.maximum(x @ W1 + BIAS, 0)


@dnn.jit
def decorated(x):
    return layer(x)


def untraceable(x):
    return np.array(x.tolist())


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @dnn.jit
    def apply(self, x):
        return layer(x) * self.factor
