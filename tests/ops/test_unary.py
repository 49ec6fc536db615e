import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    DEVICES,
    F32,
    FORMS,
    UNARY,
    arrays,
    assert_same_bits,
    assert_within,
    cast,
    check,
    every_bf16,
    normal,
    random_bits,
    run_op,
    shapes,
    ulp,
)

from onednn_ops.ops.arithmetic import COS, SIN
from onednn_ops.ops.elementwise import UFUNC

VARIANTS = [(name, {}) for name in UNARY if name != "clip"]
VARIANTS += [("gelu", {"approximate": "tanh"}), ("clip", {"min": -0.5, "max": 1.5})]
every_op = pytest.mark.parametrize(
    ("name", "attrs"), VARIANTS, ids=["-".join([n, *map(str, a.values())]) for n, a in VARIANTS]
)
EDGES = [np.nan, np.inf, 0, 1e-45, 1e-40, 1.1754944e-38, 1e-20, 1, 1.0000001, 0.99999994]
EDGES += [80.5, 86.99, 87.4, 88.72283, 88.72284, 104, 1e13, 2e19, 3.4028235e38]
FLOAT32_SWEEP = np.concatenate(
    [
        random_bits(30_000, F32),
        np.linspace(-90, 90, 20_001, dtype=F32),
        np.linspace(-6, 6, 30_001, dtype=F32),
        1 + np.arange(-2000, 2000, dtype=F32) * 2**-23,
    ]
)


@every_op
@settings(max_examples=8)
@given(data=st.data())
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_generated_inputs(name, attrs, dtype, data):
    x = data.draw(arrays(dtype, data.draw(shapes())))
    for device in DEVICES:
        check(device, name, x, **attrs)


@every_op
def test_memory_forms(device, dtype, name, attrs):
    for label, form in FORMS.items():
        check(device, name, form(normal((5, 1, 9), dtype)), label=label, **attrs)


@every_op
def test_degenerate_shapes(device, dtype, name, attrs):
    for shape in [(), (1,), (1, 1, 1), (0,), (3, 0, 2), (2,) + (1,) * 12 + (3,)]:
        check(device, name, normal(shape, dtype), **attrs)


@every_op
def test_special_values(device, dtype, name, attrs):
    x = cast(EDGES + [-value for value in EDGES], dtype)
    check(device, name, x, **attrs)
    # A guard that sees a NaN may take another path, so try the rest without it.
    check(device, name, x[np.isfinite(cast(x, F32))], label="finite", **attrs)


@every_op
def test_every_bf16_value(device, name, attrs):
    check(device, name, every_bf16(), **attrs)


@every_op
def test_float32_accuracy(device, name, attrs):
    check(device, name, FLOAT32_SWEEP[np.isfinite(FLOAT32_SWEEP)], **attrs)


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("leaky_relu", {"alpha": 0.0}),
        ("leaky_relu", {"alpha": -0.5}),
        ("leaky_relu", {"alpha": 3}),
        ("elu", {"alpha": 0.5}),
        ("elu", {"alpha": -2.0}),
        ("clip", {}),
        ("clip", {"min": 0}),
        ("clip", {"max": -1}),
        ("clip", {"min": 2, "max": 1}),
        ("clip", {"min": np.nan, "max": 1}),
        ("clip", {"min": -np.inf, "max": np.inf}),
    ],
    ids=str,
)
def test_attributes(device, dtype, name, attrs):
    x = normal(37, dtype)
    x[:3] = [np.nan, np.inf, -np.inf]
    check(device, name, x, **attrs)


@pytest.mark.parametrize("op", [SIN, COS], ids=str)
def test_sines_of_any_angle(op):
    quarter_turns = np.pi / 2 * np.r_[:20_000, np.geomspace(2e4, 1e8, 20_000).round()]
    x = np.concatenate(
        [cast(quarter_turns, F32), random_bits(50_000, F32), cast(every_bf16(), F32)]
    )
    with np.errstate(all="ignore"):
        expected = op.reference(cast(x, np.float64))
        assert_within(run_op(op, x), expected, op.tolerance.ulps * ulp(expected))
    assert_same_bits(run_op(op, np.float32([-0.0])), op.reference(np.float32([-0.0])))


@pytest.mark.parametrize("name", ["floor", "ceil", "rint", "trunc", "sign", "isinf", "isfinite"])
def test_rounding_and_classifying_are_exact(name):
    ufunc, halves = getattr(np, name), np.r_[-9:9:0.25, 2**23 - 4 : 2**23 + 4 : 0.5]
    x = np.concatenate([cast(halves, F32), random_bits(50_000, F32), cast(every_bf16(), F32)])
    x = x[~np.isnan(x)]
    assert_same_bits(run_op(UFUNC, x, ufunc=ufunc), ufunc(x))


@pytest.mark.parametrize("name", ["logical_and", "bitwise_or", "bitwise_xor", "invert"])
def test_logic_on_booleans(name):
    ufunc = getattr(np, name)
    args = [np.array([False, False, True, True]), np.array([False, True] * 2)][: ufunc.nin]
    assert_same_bits(run_op(UFUNC, *args, ufunc=ufunc), ufunc(*args))
