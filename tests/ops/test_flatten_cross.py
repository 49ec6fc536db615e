"""flatten and cross against NumPy, as functions and in a workspace."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    DEVICES,
    F32,
    FORMS,
    arrays,
    assert_same_bits,
    assert_within,
    needs_onednn,
    normal,
    random_bits,
    run,
    shapes,
)

import onednn_ops as dnn
from onednn_ops.workspace import Operator, Workspace

F64 = np.dtype(np.float64)
every_float = pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)


def flattened(x, axis):
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def in_workspace(type, inputs, outputs=("y",), **attrs):
    ws, names = Workspace(), [f"x{i}" for i in range(len(inputs))]
    for name, x in zip(names, inputs, strict=True):
        ws.feed(name, x)
    ws.run(Operator(type, names, outputs, **attrs))
    return [ws.fetch(name) for name in outputs]


@pytest.mark.parametrize(
    "shape", [(), (7,), (3, 0, 2), (3, 2, 2, 10), (3, 2, 3, 2, 4, 4), (2, 1, 3, 2, 2, 1, 2, 3, 2)]
)
def test_flatten_at_every_axis_keeps_every_bit(shape, device, dtype):
    x = random_bits(shape, dtype)
    for axis in range(-len(shape), len(shape) + 1):
        assert_same_bits(run(device, "flatten", x, axis=axis), flattened(x, axis))


@pytest.mark.parametrize("form", FORMS)
def test_flatten_of_every_memory_form(form, device, dtype):
    x = FORMS[form](random_bits((3, 2, 5, 1, 4, 7), dtype))
    y = run(device, "flatten", x)
    assert y.flags.c_contiguous
    assert_same_bits(y, flattened(x, 1))


@needs_onednn
@pytest.mark.parametrize("form", ["transposed", "axes rotated", "sliced", "stepped"])
def test_a_strided_input_is_copied_by_a_reorder(form, dtype):
    x = FORMS[form](random_bits((6, 5, 16, 9), dtype))
    assert_same_bits(run("auto", "flatten", x, axis=2, backend="onednn"), flattened(x, 2))


@given(st.data(), shapes(), st.sampled_from([F32, BF16]), st.sampled_from(DEVICES))
def test_flatten_of_any_array(data, shape, dtype, device):
    x, axis = data.draw(arrays(dtype, shape)), data.draw(st.integers(0, len(shape)))
    assert_same_bits(run(device, "flatten", x, axis=axis), flattened(x, axis))


@pytest.mark.parametrize("type", ["flatten2", "Flatten2"])
@pytest.mark.parametrize("attrs", [{}, {"axis": 0}, {"axis": 4}])
def test_flatten2_also_gives_the_shape(type, attrs, device, dtype):
    x = normal((3, 2, 4, 5), dtype)
    with dnn.record() as calls:
        y, shape = in_workspace(type, [x], ["Out", "XShape"], device=device, **attrs)
    assert [call.backend for call in calls] == ["native" if device == "auto" else device]
    assert_same_bits(y, flattened(x, attrs.get("axis", 1)))
    assert_same_bits(shape, np.empty((0, 3, 2, 4, 5), dtype))


@pytest.mark.parametrize(("axis", "error"), [(3, IndexError), (-3, IndexError), (1.0, TypeError)])
def test_flatten_refuses_a_bad_axis(axis, error, device):
    with dnn.device(device), pytest.raises(error, match=f"^flatten: .*{axis}"):
        dnn.flatten(np.ones((2, 3), F32), axis)


def check_cross(device, a, b, axis=-1):
    backend = "native" if device in ("auto", "native") and a.size else "numpy"  # oneDNN has none
    y = run(device, "cross", a, b, axis=axis, backend=backend)
    assert y.dtype == a.dtype.newbyteorder("=")
    a, b = (np.moveaxis(x.astype(F64), axis, -1) for x in (a, b))
    with np.errstate(all="ignore"):
        terms = sum(abs(np.roll(a, n, -1) * np.roll(b, -n, -1)) for n in (1, -1))
        bound = 2 * np.finfo(F64 if y.dtype == F64 else F32).eps * terms
        assert_within(np.moveaxis(y, axis, -1), np.cross(a, b), bound)


@every_float
@pytest.mark.parametrize(
    ("left", "right", "axis"),
    [
        ((3,), (3,), 0),
        ((0, 3), (0, 3), 1),
        ((100_000, 3), (100_000, 3), -1),
        ((3,), (1001, 3), -1),
        ((4, 1, 3), (5, 3), -1),
        ((3, 37), (3, 37), 0),
        ((3, 2, 5), (3, 5), 0),
        ((6, 3, 3, 1), (1, 3, 3, 7), 1),
    ],
)
def test_cross(left, right, axis, device, dtype):
    check_cross(device, normal(left, dtype), normal(right, dtype, seed=1), axis)


@given(st.data(), shapes(0, 3), st.sampled_from([F32, BF16, F64]), st.sampled_from(DEVICES))
def test_cross_of_any_memory_form_with_nan_and_infinities(data, shape, dtype, device):
    axis = data.draw(st.integers(0, len(shape)))
    vectors = arrays(dtype, (*shape[:axis], 3, *shape[axis:]))
    check_cross(device, data.draw(vectors), data.draw(vectors), axis)


@pytest.mark.parametrize("pair", ["f4 f8", "i8 i8", "i4 f4", "c8 f4", "f2 f2"])
def test_cross_promotes_as_numpy_does(pair, device):
    a, b = (normal((50, 3), seed=i).round().astype(d) for i, d in enumerate(pair.split()))
    with dnn.device(device):
        np.testing.assert_array_equal(dnn.cross(a, b), np.cross(a, b), strict=True)


@pytest.mark.parametrize("rows", [2, 20_000])
@pytest.mark.parametrize("other", [(1,), (), (2,), (1, 4), (7, 3)])
def test_cross_refuses_a_bad_broadcast(rows, other, device, dtype):
    for pair in ([(rows, 3), other], [other, (rows, 3)]):
        with dnn.device(device), pytest.raises(ValueError, match=r"^cross: "):
            dnn.cross(*(np.ones(shape, dtype) for shape in pair))


@pytest.mark.parametrize("type", ["cross", "Cross"])
@pytest.mark.parametrize(
    ("attrs", "axis"), [({}, 1), ({"dim": 9}, 1), ({"dim": -1}, 2), ({"axis": 2}, 2)]
)
def test_the_workspace_crosses_along_the_first_axis_of_length_3(type, attrs, axis):
    a, b = normal((2, 3, 3)).round(), normal((2, 3, 3), seed=1).round()
    (y,) = in_workspace(type, [a, b], **attrs)
    np.testing.assert_array_equal(y, np.cross(a, b, axis=axis), strict=True)


@pytest.mark.parametrize(
    ("attrs", "error", "text"),
    [
        ({}, ValueError, r"no axis has length 3 in shape \(2, 4\)"),
        ({"dim": 0}, ValueError, "must have length 3"),
        ({"dim": 5}, IndexError, "5"),
        ({"dim": 0, "axis": 1}, TypeError, "not both"),
    ],
)
def test_the_workspace_refuses_a_bad_dim(attrs, error, text):
    with pytest.raises(error, match=f"^cross: .*{text}"):
        in_workspace("cross", [np.ones((2, 4), F32)] * 2, **attrs)
