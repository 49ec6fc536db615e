"""Inputs on which runtimes go wrong, with the answers that ONNX's specification gives."""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from building import ML, assert_agrees, assert_near, floats, model, one_node

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession, fallback

F32, U8, NAN, INF = np.float32, np.uint8, np.nan, np.inf
LARGEST = np.finfo(F32).max
SIX, THREE = np.arange(6, dtype=F32)[None], F32([[1, 2, 3]])
SPARSE = {"kernel_shape": [1], "strides": [3]}
OVER = {"kernel_shape": [4], "strides": [2]}

# An operator, its opset, one sample of its first input, its other inputs, its attributes, and
# that sample's first result.
SAMPLES = [
    ("Hardmax", 11, F32([[1, 2], [4, 3]]), [], {}, F32([[0, 0], [1, 0]])),
    ("Hardmax", 13, F32([[1, 2], [4, 3]]), [], {}, F32([[0, 1], [1, 0]])),
    ("Hardmax", 13, np.float16([[1, 3], [1, 4]]), [], {"axis": 1}, np.float16([[1, 0], [0, 1]])),
    (
        "QLinearConv",
        10,
        U8([[2, 4, 6, 8]]),
        [F32(1), U8(0), U8([[[1]], [[3]]]), F32([1, 0.5]), U8([0, 0]), F32(1), U8(0)],
        {},
        U8([[2, 4, 6, 8], [3, 6, 9, 12]]),
    ),
    ("Scaler", 1, np.int64([1, 2]), [], {"offset": [1.0], "scale": [0.5]}, F32([0, 0.5])),
    ("Normalizer", 1, F32([-4, 2]), [], {"norm": "MAX"}, F32([-2, 1])),
    ("Normalizer", 1, np.int32([-3, 0]), [], {"norm": "MAX"}, F32([-3, 0])),
    ("Normalizer", 1, np.int64([-3, 4]), [], {"norm": "L2"}, F32([-0.6, 0.8])),
    ("LinearRegressor", 1, np.int64([1, 2]), [], {"coefficients": [0.5, 0.125]}, F32([0.75])),
    (
        "SVMRegressor",
        1,
        np.int32([1, 2]),
        [],
        {"coefficients": [0.5, 0.125], "rho": [0.0], "kernel_params": [0.0] * 3},
        F32([0.75]),
    ),
    ("Celu", 12, F32([-INF, -1, 2]), [], {"alpha": 2.0}, F32([-2, 2 * math.expm1(-0.5), 2])),
    ("TopK", 11, F32([1, NAN, 3, 2]), [[2]], {}, F32([NAN, 3])),
    ("TopK", 11, F32([1, NAN, 3, 2]), [[2]], {"largest": 0}, F32([1, 2])),
    ("Clip", 7, F32([INF, -1, NAN]), [], {"min": 0.0}, F32([LARGEST, 0, NAN])),
    ("Clip", 7, F32([-INF, 1]), [], {"max": 0.0}, F32([-LARGEST, 0])),
    ("Clip", 12, np.float16([INF, -1]), [np.float16(0)], {}, np.float16([65504, 0])),
    ("Clip", 13, F32([INF, -1]), [F32(0)], {}, F32([INF, 0])),
    ("MaxPool", 12, SIX, [], SPARSE | {"auto_pad": "SAME_UPPER"}, F32([[1, 4]])),
    ("MaxPool", 12, U8(SIX), [], SPARSE | {"auto_pad": "SAME_LOWER"}, U8([[1, 4]])),
    ("MaxPool", 12, SIX, [], SPARSE | {"auto_pad": "SAME_UPPER", "strides": [2]}, SIX[:, ::2]),
    ("AveragePool", 19, SIX, [], SPARSE | {"auto_pad": "SAME_UPPER"}, F32([[1, 4]])),
    ("LpPool", 18, SIX, [], SPARSE | {"auto_pad": "SAME_UPPER"}, F32([[1, 4]])),
    ("MaxPool", 12, -THREE, [], OVER, F32([[-1]])),
    ("MaxPool", 12, U8(THREE), [], OVER, U8([[3]])),
    ("AveragePool", 19, THREE, [], OVER | {"count_include_pad": 1}, F32([[2]])),
    ("LpPool", 18, THREE, [], OVER | {"p": 1}, F32([[6]])),
    ("MaxPool", 12, THREE, [], {"kernel_shape": [4]}, F32([[]])),
    ("AveragePool", 19, THREE, [], {"kernel_shape": [4]}, F32([[]])),
    ("LpPool", 18, THREE, [], {"kernel_shape": [4]}, F32([[]])),
    ("MaxPool", 12, THREE, [], OVER | {"auto_pad": "VALID", "pads": [3, 0]}, F32([[3]])),
    (
        "GroupNormalization",
        18,
        F32([[1], [3], [8], [4]]),
        [F32([2, 3]), F32([0, 10])],
        {"num_groups": 2, "epsilon": 0.0},
        F32([[-2], [2], [13], [7]]),
    ),
    (
        "BatchNormalization",
        7,
        F32([[1, 5]]),
        [F32([[2, 3]]), F32([[0, 10]]), F32([[0, 1]]), F32([[1, 4]])],
        {"spatial": 0, "epsilon": 0.0},
        F32([[2, 16]]),
    ),
    (
        "Cast",
        13,
        np.array(["100.5", "-2.9", "1e2"], object),
        [],
        {"to": 3},
        np.int8([100, -2, 100]),
    ),
    ("Bernoulli", 15, F32([0, 1]), [], {}, F32([0, 1])),
]


def run(op, inputs, opset=17, **attrs):
    is_ml = not onnx.defs.has(op)
    made, feeds = one_node(op, inputs, opset, **attrs | ({"domain": ML} if is_ml else {}))
    return InferenceSession(made).run(None, feeds)


@pytest.mark.filterwarnings("ignore:this model will mostly run in onnx.reference")
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: f"{sample[0]}-{sample[1]}")
def test_samples(sample, device):
    op, opset, x, others, attrs, expected = sample
    for copies in (1, 5000):
        with dnn.device(device):
            y, *_ = run(
                op, [np.stack([x] * copies), *others], opset, outputs=1 + (op == "TopK"), **attrs
            )
        np.testing.assert_allclose(y, np.stack([expected] * copies), 1e-6, strict=True)


@pytest.mark.parametrize("dtype", [F32, np.float16, np.float64, dnn.bfloat16])
def test_numbers_as_text(dtype):
    (y,) = run("Cast", [np.array([1, -0.5, NAN, -INF], dtype)], to=onnx.TensorProto.STRING)
    assert y.tolist() == ["1", "-0.5", "NaN", "-INF"]


@pytest.mark.parametrize("image", [-1, 1])
def test_a_box_in_no_image(image):
    with pytest.raises(IndexError, match=f"RoiAlign.*batch index {image}"):
        run("RoiAlign", [floats(1, 1, 3, 3), floats(1, 4), [image]])


def test_shapes(device):
    with dnn.device(device):
        assert_near(run("Celu", [F32(-1)]), [np.array(math.expm1(-1), F32)])
        for x in (floats(3), floats(70, 90)):
            assert_near(run("GatherND", [x, np.zeros((2, 0), int)]), [np.stack([x, x])])


@pytest.mark.parametrize(("opset", "first"), [(10, 20), (16, 15.5), (22, 15.5)])
def test_roi_align_shifts_boxes_from_opset_16(opset, first, device):
    inputs = [np.arange(64, dtype=F32).reshape(1, 1, 8, 8), F32([[1, 1, 5, 6]]), [0]]
    with dnn.device(device):
        (y,) = run("RoiAlign", inputs, opset, output_height=2, output_width=2)
    assert_near([y], [F32([[[[0, 2], [20, 22]]]]) + F32(first)])


@pytest.mark.parametrize("how", ["half_pixel", "half_pixel_symmetric", "asymmetric"])
@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_breaks_exact_ties(how, mode, device):
    attrs = f'coordinate_transformation_mode = "{how}", nearest_mode = "{mode}"'
    text = f'g (float[n] x, int64[1] s) => (float[m] y) {{ y = Resize<{attrs}>(x, "", "", s) }}'
    session, half = InferenceSession(model(text, 19), device=device), Fraction(1, 2)
    shift = 0 if how == "asymmetric" else half
    for size, length in [(14, 19), (2, 41), (26, 22), (6, 20), (3, 14), (3000, 4099), (999, 5994)]:
        places = [(i + shift) * Fraction(size, length) - shift for i in range(length)]
        up = mode.endswith("ceil")
        nearest = [math.floor(p + half) if up else math.ceil(p - half) for p in places]
        (y,) = session.run(None, {"x": np.arange(size, dtype=F32), "s": np.array([length])})
        assert y.tolist() == np.clip(nearest, 0, size - 1).tolist()


def assert_agrees_at_sizes(node, outputs, device, *shapes, opset=20, **others):
    """One session takes them all. Values repeat, so that there are ties."""
    dims = ", ".join("abcde"[: len(shapes[0])])
    made = model(f"g (float[{dims}] x) => ({outputs}) {{ {node} }}", opset, **others)
    with dnn.device(device):
        assert_agrees(made, *({"x": np.rint(floats(*shape) * 3)} for shape in shapes))


@pytest.mark.parametrize(
    "attrs",
    [
        "kernel_shape = [2, 2], strides = [2, 2]",
        "kernel_shape = [3, 7], strides = [2, 1], pads = [1, 3, 2, 0], ceil_mode = 1",
        "kernel_shape = [1, 5], strides = [3, 2], dilations = [1, 2], storage_order = 1",
        'kernel_shape = [4, 3], strides = [1, 2], auto_pad = "SAME_LOWER"',
        "kernel_shape = [3, 2, 2], pads = [1, 0, 1, 1, 0, 0], storage_order = 1",
    ],
)
def test_max_pool_with_indices(attrs, device):
    deep = (5,) if "[3, 2, 2]" in attrs else ()
    shapes = (2, 3, *deep, 40, 41), (3, 9, *deep, 17, 23)
    assert_agrees_at_sizes(f"y, i = MaxPool<{attrs}>(x)", "y, i", device, *shapes)


def test_max_pool_indices_name_real_items(device):
    x = np.tile(F32([-INF, -INF, 1, NAN, NAN, 2]), (1, 2000, 1))
    starts = 6 * np.arange(2000)[None, :, None]
    with dnn.device(device):
        y, places = run("MaxPool", [x], outputs=2, kernel_shape=[3], strides=[2], pads=[1, 0])
        _, spaced = run("MaxPool", [np.int8(x > 9)], outputs=2, auto_pad="SAME_UPPER", **SPARSE)
    assert_near([places, spaced], [np.add(starts, [0, 3, 3]), np.add(starts, [1, 4])])
    np.testing.assert_array_equal(y.ravel(), x.ravel()[places.ravel()])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_large_windows(op, device):
    node = f"y = {op}<kernel_shape = [31, 35], pads = [15, 3, 15, 0], strides = [1, 2]>(x)"
    assert_agrees_at_sizes(node, "y", device, (1, 1, 64, 70), (2, 3, 40, 33), (1, 9, 35, 50))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, device):
    node = f'y = GridSample<mode = "{mode}", padding_mode = "{padding}">(x, grid)'
    shapes = (2, 3, 32, 40), (2, 9, 5, 7), (2, 1, 1, 6)
    assert_agrees_at_sizes(node, "y", device, *shapes, grid=floats(2, 40, 50, 2))


def test_grid_sample_far_outside(device):
    x, grid = F32([[[INF, 2, 5]]]), F32([[[-INF], [-1e30], [9], [NAN]]])
    with dnn.device(device):
        (zeros,) = run("GridSample", [x, grid], 20, fed=2)
        (border,) = run("GridSample", [x[..., 1:], grid], 20, fed=2, padding_mode="border")
    np.testing.assert_array_equal([zeros.ravel(), border.ravel()], [[0, 0, 0, NAN], [2, 2, 5, NAN]])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("MaxPool", [THREE[None]], {"kernel_shape": [5]}, r"window of \(5,\) does not fit"),
        ("Conv", [SIX[None], THREE[None]], {"auto_pad": "VALID", "pads": [1, 1]}, r"pads \(1, 1\)"),
        ("Cast", [np.array(["many"], object)], {"to": 7}, "many"),
        ("GridSample", [floats(1, 1, 3, 3), floats(1, 2, 2, 3)], {}, r"grid.*\(1, 2, 2, 3\)"),
        ("RoiAlign", [floats(1, 1, 3, 3), floats(1, 4), [0]], {"output_width": 0}, "1 by 0"),
        ("Scaler", [THREE], {"offset": [1.0, 2.0], "scale": [1.0]}, r"offset has 2.*\(1, 3\)"),
        ("OneHotEncoder", [THREE], {"cats_int64s": [1, 2], "zeros": 0}, "3.0 is not"),
        ("LinearRegressor", [THREE], {"coefficients": [1.0]}, r"1 coefficients.*\(1, 3\)"),
    ],
)
def test_bad_input(op, inputs, attrs, message):
    with pytest.raises(ValueError, match=f"{op}.*{message}"):
        run(op, inputs, 17 if onnx.defs.has(op) else 1, **attrs)


@pytest.mark.parametrize(
    ("op", "opset", "domain"), [("RoiAlign", 10, ""), ("Hardmax", 11, ""), ("LabelEncoder", 1, ML)]
)
def test_the_reference_is_never_given_a_version_that_it_would_misread(op, opset, domain):
    node = onnx.helper.make_node(op, ["x"], ["y"], domain=domain)
    with pytest.raises(NotImplementedError, match=f"not that of opset {opset}"):
        fallback.reference_op(node, [onnx.TypeProto()], {"": 17, domain: opset})


def test_an_old_node_that_needs_the_reference_is_refused():
    with pytest.raises(NotImplementedError, match=r"RoiAlign.*mode = 'AVG'.*not that of opset 10"):
        run("RoiAlign", [floats(1, 1, 3, 3), floats(1, 4), [0]], 10, mode="AVG")
