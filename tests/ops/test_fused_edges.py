"""Values that only some of oneDNN's implementations get wrong."""

import numpy as np
import pytest
from generators.programs import assert_agree, compiled

import onednn_ops as dnn
from onednn_ops.ops.matmul import ACTIVATIONS


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_fused_activation_keeps_special_values_in_a_grouped_convolution(name, layout, device):
    """With a residual, oneDNN leaves two filters a group to its scalar reference."""
    x = np.linspace(0.5, 2, 2 * 17 * 17, dtype=np.float32).reshape(2, 17, 17)
    x[0, 0, 0], x[0, 5, 5], x[1, 9, 9] = np.nan, np.inf, -np.inf
    w = np.ones((34, 1, 1), np.float32)
    residual = np.ones((2, 34, 17) if layout == "NCHW" else (2, 17, 34), np.float32)

    def f(x, residual):
        return [ACTIVATIONS[name](dnn.conv(x, w, groups=17, layout=layout) + residual)]

    with dnn.device("numpy"), np.errstate(all="ignore"):
        expected = f(x, residual)
    program = compiled(f, [x, residual], device=device)
    assert_agree(program(x, residual), expected)
    assert device == "auto" or program.explain()[0].backend == device


def test_layer_norm_of_rows_far_from_zero(device):
    x = 1000 + np.random.default_rng(0).standard_normal((50, 3), np.float32)
    wide = x.astype(float)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    with dnn.device(device, strict=True):
        np.testing.assert_allclose(dnn.layer_norm(x), expected, rtol=0, atol=1e-6)
