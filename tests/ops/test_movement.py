import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    DEVICES,
    F32,
    FORMS,
    assert_same_bits,
    every_bf16,
    normal,
    random_bits,
    run,
    shapes,
)

import onednn_ops as dnn

LIMITS = (128, 64, 128, 128)  # N, C, H, W
DTYPES = [
    F32,
    BF16,
    *map(np.dtype, ["u1", "i2", "f2", "i4", "i8", "f8", "c8", "c16", "M8[s]", "S3", "V5"]),
]
LAYOUT_PAIRS = [
    *itertools.product(["NCHW", "NHWC", "HWNC", "HWCN"], repeat=2),
    *itertools.product(["NCDHW", "NDHWC"], repeat=2),
    ("NCW", "NWC"),
    ("OIHW", "HWIO"),
]


def check_move(device, name, x, axes, *args, label=""):
    result = run(device, name, x, *args)
    assert result.flags.c_contiguous
    label = f"{name} on {device} {label} {x.shape} {x.strides}"
    assert_same_bits(result, x.transpose(axes), label)
    return result


def check_round_trip(device, x):
    nhwc = check_move(device, "nchw_to_nhwc", x, (0, 2, 3, 1))
    check_move(device, "nhwc_to_nchw", nhwc, (0, 3, 1, 2))


@st.composite
def image_shapes(draw):
    """Any side up to its limit, drawn in any order until the size budget runs out."""
    shape, budget = [1] * 4, 2**18
    for axis in draw(st.permutations(range(4))):
        shape[axis] = draw(st.integers(1, min(LIMITS[axis], budget)))
        budget //= shape[axis]
    return tuple(shape)


@settings(max_examples=40)
@given(shape=image_shapes())
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_generated_images_are_bit_exact(dtype, shape):
    x = random_bits(shape, dtype)
    for device in DEVICES:
        check_round_trip(device, x)


@pytest.mark.parametrize("axis", range(4), ids=list("NCHW"))
@pytest.mark.parametrize("forced", [d for d in DEVICES if d in ("onednn", "native")])
def test_every_length_of_each_side_is_bit_exact(forced, dtype, axis):
    for length in range(1, LIMITS[axis] + 1):
        shape = [2, (3, 8, 17)[length % 3], 3, 5]
        shape[axis] = length
        check_round_trip(forced, random_bits(shape, dtype))


@pytest.mark.parametrize("shape", [(1, 64, 128, 128), (128, 64, 7, 9), (9, 3, 127, 128)], ids=str)
def test_large_images_are_bit_exact(device, dtype, shape):
    check_round_trip(device, random_bits(shape, dtype))


def test_every_bf16_pattern_survives(device):
    check_round_trip(device, every_bf16().reshape(4, 16, 32, 32))


@settings(max_examples=80)
@given(data=st.data(), shape=shapes(0, 6), dtype=st.sampled_from(DTYPES))
def test_generated_transposes(data, shape, dtype):
    axes = data.draw(st.permutations(range(len(shape))))
    axes = tuple(axis - len(shape) * data.draw(st.booleans()) for axis in axes)
    x = FORMS[data.draw(st.sampled_from(list(FORMS)))](random_bits(shape, dtype))
    for device in DEVICES:
        check_move(device, "transpose", x, axes, axes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_memory_form(device, dtype):
    for label, form in FORMS.items():
        x = form(random_bits((2, 9, 1, 11), dtype))
        check_move(device, "nchw_to_nhwc", x, (0, 2, 3, 1), label=label)


def test_degenerate_shapes(device, dtype):
    for shape in [(), (1,), (5,), (1, 1), (3, 0, 2), (2,) * 11]:
        axes = tuple(reversed(range(len(shape))))
        check_move(device, "transpose", random_bits(shape, dtype), axes, axes)


def test_python_objects_go_to_numpy(device):
    x = np.array([[None, "a", 3], [(), 1.5, print]], dtype=object)
    assert run(device, "transpose", x, (1, 0), backend="numpy").tolist() == x.T.tolist()


@pytest.mark.parametrize(("source", "target"), LAYOUT_PAIRS)
def test_named_layouts(device, source, target):
    x = normal((2, 3, 4, 5, 6)[: len(source)])
    expected = np.einsum(f"{source}->{target}", x)
    result = run(device, "convert_layout", x, source, target)
    assert result.flags.c_contiguous
    assert_same_bits(result, expected)
    assert dnn.convert_shape(x.shape, source, target) == expected.shape


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("NCHW", "NHWX"),
        ("NCHW", "NDHWC"),
        ("NCDHW", "NDHWC"),
        ("NCW", "NWC"),
        ("NCHH", "NHHC"),
        ("NCHW", "NHWW"),
        ("NCHW", ""),
    ],
)
def test_bad_layouts(device, source, target):
    with dnn.device(device), pytest.raises(ValueError, match=r"^convert_layout"):
        dnn.convert_layout(normal((2, 3, 4, 5)), source, target)
    with pytest.raises(ValueError, match=r"^convert_shape"):
        dnn.convert_shape((2, 3, 4, 5), source, target)
