"""Arrays past 2^31 bytes, and past 2^31 items, are right.

Each input repeats a small block whose size is no power of two, so an offset that wraps reads or
writes the wrong values. The whole set takes minutes and 10 GB: set ONEDNN_OPS_TEST_LARGE=1.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import onednn_ops as dnn

LIMIT = 2**31
BLOCK = (61, 67, 24)
F32, BF16, U8 = map(np.dtype, (np.float32, dnn.bfloat16, np.uint8))
rng = np.random.default_rng(0)
W, VECTOR = rng.standard_normal((24, 24), F32) / 5, rng.standard_normal(24, F32)
FILTERS = rng.standard_normal((24, 24, 3, 3), F32) / 15
full = pytest.mark.skipif(
    not os.environ.get("ONEDNN_OPS_TEST_LARGE"), reason="set ONEDNN_OPS_TEST_LARGE=1"
)


def require_memory(gigabytes):
    if free_bytes() < (gigabytes + 1) * 2**30:
        pytest.skip(f"needs {gigabytes} GB of memory")


def repeated(dtype, count, gigabytes):
    """A block, and a stack of it with more than `count` items."""
    require_memory(gigabytes)
    rng = np.random.default_rng(1)
    block = (rng.integers(256, size=BLOCK) if dtype == U8 else rng.normal(size=BLOCK)).astype(dtype)
    x = np.empty((count // block.size + 3, *BLOCK), dtype)
    x[...] = block
    return block, x


def free_bytes():
    meminfo, quota = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not meminfo.exists():
        return 0
    free = 1024 * int(re.search(r"MemAvailable: *(\d+)", meminfo.read_text())[1])
    allowed = quota.read_text().strip() if quota.exists() else "max"
    return free if allowed == "max" else min(free, int(allowed))


def run(device, f, x):
    with dnn.device(device), dnn.record() as calls:
        y = f(x)
    backends = {call.backend for call in calls}
    if device != "auto" and backends != {device}:
        assert all(call.reason for call in calls if call.backend != device), calls
        print("declined:", {call.reason for call in calls})
    assert calls
    return y


def assert_repeats(y, expected):
    assert y.shape[1:] == expected.shape
    for i, part in enumerate(y):
        if not i or not np.array_equal(part.view(f"u{y.itemsize}"), y[0].view(f"u{y.itemsize}")):
            rtol = 2**-7 if y.dtype == BF16 else 1e-4
            np.testing.assert_allclose(part.astype(float), expected, rtol, 3e-5, err_msg=f"at {i}")


def windows(x, fill):
    padded = np.pad(x, [(1, 1), (1, 1), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (3, 3), (0, 1))


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def chain(x):
    return np.tanh(x * 0.5 + 1) - x.max(-1, keepdims=True)


def like(x, constant):
    return constant.astype(x.dtype)


# Our call on the stack, and NumPy's on one block in float64. `c` rounds a constant as `like` does.
CASES = {
    "transpose": (dnn.nhwc_to_nchw, lambda x, c: x.transpose(2, 0, 1)),
    "reversed": (lambda x: dnn.transpose(x[::-1, ::-1], (0, 1, 2, 3)), lambda x, c: x[::-1]),
    "cast": (lambda x: dnn.astype(x, BF16), lambda x, c: x),
    "tanh": (dnn.tanh, lambda x, c: np.tanh(x)),
    "add": (lambda x: dnn.add(x, like(x, VECTOR)), lambda x, c: x + c(VECTOR)),
    "sum": (lambda x: dnn.sum(x, -1), lambda x, c: x.sum(-1)),
    "max": (lambda x: dnn.max(x, 1), lambda x, c: x.max(0)),
    "softmax": (dnn.softmax, lambda x, c: special.softmax(x, -1)),
    "layer_norm": (dnn.layer_norm, lambda x, c: normalised(x)),
    "matmul": (lambda x: dnn.matmul(x, like(x, W)), lambda x, c: x @ c(W)),
    "conv": (
        lambda x: dnn.conv(x, like(x, FILTERS), padding=1, layout="NHWC"),
        lambda x, c: np.einsum("hwiyx,oiyx->hwo", windows(x, 0), c(FILTERS)),
    ),
    "max_pool": (
        lambda x: dnn.max_pool(x, 3, 2, 1, layout="NHWC"),
        lambda x, c: windows(x, -np.inf).max((-1, -2))[::2, ::2],
    ),
    "avg_pool": (
        lambda x: dnn.avg_pool(x, 3, 2, layout="NHWC"),
        lambda x, c: windows(x, 0).mean((-1, -2))[1:-1:2, 1:-1:2],
    ),
    "jit": (lambda x: dnn.jit(chain)(x), lambda x, c: chain(x)),
}


def check(name, device, dtype, count, gigabytes):
    ours, theirs = CASES[name]
    block, x = repeated(dtype, count, gigabytes)
    y = run(device, ours, x)
    assert len(y) == len(x)
    assert_repeats(y, theirs(block.astype(float), lambda c: like(x, c).astype(float)))


@pytest.fixture(params=["auto", "native", "onednn"])
def engine(request):
    if request.param == "onednn" and not dnn.info()["onednn"]:
        pytest.skip("no oneDNN")
    return request.param


@pytest.mark.slow
def test_a_reduction_reads_past_2_to_the_31_bytes():
    check("max", "native", F32, LIMIT // 4, 3)


@full
@pytest.mark.parametrize("name", CASES)
def test_fp32_past_2_to_the_31_bytes(name, engine):
    check(name, engine, F32, LIMIT // 4, 9)


@full
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("cast", "jit")])
def test_bf16_past_2_to_the_31_items(name):
    check(name, "native", BF16, LIMIT, 9)  # oneDNN's route may widen it all, to 26 GB


@full
@pytest.mark.parametrize("name", ["transpose", "reversed", "cast"])
def test_uint8_past_2_to_the_31_items(name, engine):
    check(name, engine, U8, LIMIT, 9)


@full
@pytest.mark.parametrize(("dtype", "count"), [(U8, LIMIT), (F32, LIMIT // 4)])
def test_one_matrix_is_transposed(dtype, count, engine):
    block, x = repeated(dtype, count, 5)
    y = run(engine, lambda x: dnn.transpose(x.reshape(len(x), -1), (1, 0)), x)
    assert np.array_equal(y.min(1), block.ravel())
    assert np.array_equal(y.max(1), block.ravel())


@full
def test_one_long_axis(engine):
    block, x = repeated(F32, LIMIT // 4, 9)
    x[-1, -1, -1, -1] = 9
    assert run(engine, dnn.max, x) == 9
    np.testing.assert_allclose(run(engine, dnn.mean, x), block.mean(dtype=float), atol=1e-6)
    columns = run(engine, lambda x: dnn.min(x, 0), x)
    assert np.array_equal(columns, block)


@full
def test_one_image(engine):
    """A single image's offsets are the ones that a kernel is likely to keep in 32 bits."""
    block, x = repeated(F32, LIMIT // 4, 9)
    image, tall = x.reshape(1, -1, *BLOCK[1:]), np.concatenate([block] * 3).astype(float)
    y = run(engine, CASES["conv"][0], image).reshape(x.shape)
    assert_repeats(y[1:-1], CASES["conv"][1](tall, np.asarray)[BLOCK[0] : -BLOCK[0]])
    del y
    y = run(engine, lambda x: dnn.max_pool(x, 3, 1, 1, layout="NHWC"), image).reshape(x.shape)
    assert_repeats(y[1:-1], windows(tall, -np.inf).max((-1, -2))[BLOCK[0] : -BLOCK[0]])


@full
@pytest.mark.parametrize(
    ("dtype", "node"),
    [
        (F32, "Identity(w)"),
        (np.dtype(np.float16), "Cast <to = 1> (w)"),
        (np.dtype(np.int8), "DequantizeLinear(w, one)"),
    ],
    ids=["fp32", "fp16", "int8"],
)
def test_a_tied_table_of_over_2_gib(tmp_path, dtype, node):
    """One table embeds the tokens and, transposed, gives the logits."""
    onnx = pytest.importorskip("onnx")
    from onednn_ops.onnx import InferenceSession

    require_memory(6)
    shape, ids = (256000, 2304), np.array([0, 1234, 233017, 255999])  # the last two past 2 GiB
    rows = np.random.default_rng(2).integers(-9, 9, (len(ids), shape[1])).astype(F32)
    table = np.memmap(tmp_path / "w.bin", dtype, "w+", shape=shape)  # sparse: the rest is zeros
    table[ids] = rows
    table.flush()
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (int64[N] ids) => (y) <float one = {{1}}> {{
            t = {node}  rows = Gather(t, ids)  turned = Transpose(t)  y = MatMul(rows, turned)
        }}""")
    w = model.graph.initializer.add(name="w", dims=shape, data_location=onnx.TensorProto.EXTERNAL)
    w.data_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    w.external_data.add(key="location", value="w.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    expected = np.zeros((len(ids), shape[0]), F32)
    expected[:, ids] = rows @ rows.T  # whole numbers, so exact
    (y,) = InferenceSession(tmp_path / "model.onnx").run(None, {"ids": ids})
    np.testing.assert_array_equal(y, expected, strict=True)
