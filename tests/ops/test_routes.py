"""Where `auto` sends calls, and the one layout that frozen weights hold on the way."""

import numpy as np
import pytest
from support import (
    BF16,
    DEVICES,
    F32,
    assert_same_bits,
    assert_within,
    cast,
    needs_onednn,
    normal,
    python,
    random_bits,
)

import onednn_ops as dnn
from onednn_ops.backends.onednn import library, primitive, steps
from onednn_ops.core import table
from onednn_ops.ops.convolution import CONV
from onednn_ops.runtime import extension

KERNEL_DEVICES = [device for device in DEVICES if device != "numpy"]


@needs_onednn
def test_onednns_own_log_shows_its_primitives_on_the_default_device():
    code = """
        import numpy as np, onednn_ops as dnn
        x, image = np.ones((512, 512), np.float32), np.ones((1, 64, 28, 28), np.float32)
        w = dnn.pack(np.full((64, 64, 1, 1), 0.1, np.float32))
        calls = {
            "eltwise": lambda: dnn.leaky_relu(x),
            "binary": lambda: dnn.add(x, x),
            "pooling": lambda: dnn.avg_pool(image, 2),
            "matmul": lambda: dnn.matmul(x[:256, :256], x[:256, :256]),
            "convolution": lambda: dnn.conv(image, w),
        }
        for kind, call in calls.items():
            with dnn.record() as made:
                call()  # the probes run now
            print("begin", kind, made[0].backend, flush=True)
            call()
            print("end", flush=True)
    """
    seen = {}
    for part in python(code, ONEDNN_VERBOSE=1).split("begin ")[1:]:
        head, *log = part.partition("\nend")[0].splitlines()
        kind, backend = head.split()
        seen[kind] = any(f",exec,cpu,{kind}," in line for line in log)
        assert seen[kind] == (backend == "onednn")
    vectors = library.LEVEL in ("avx2", "avx512", "avx512_bf16", "amx")
    assert all(seen.values()) if vectors else seen["binary"]


@pytest.mark.parametrize(
    ("row", "kernels", "level", "version", "first"),
    [
        (table.GROUPED_CONV, "avx2", "avx2", (3, 2), "native"),
        (table.GROUPED_CONV, "avx2", "avx2", (3, 13), "onednn"),
        (table.GROUPED_CONV, "avx2", "avx512", (3, 2), "onednn"),
        (table.BF16_PRODUCT, "avx2", "avx512", (3, 13), "native"),
        (table.BF16_PRODUCT, "avx2", "amx", (3, 2), "onednn"),
        (table.MOST_CONVS, "neon", "neon", (3, 7), "native"),
        (table.WINOGRAD_CONV, "portable", "basic", (3, 2), "onednn"),
        (table.THIN_PRODUCT, "avx2", "basic", (0, 0), "numpy"),
        (table.LARGE_PRODUCT, "avx2", "avx2", (3, 13), "numpy"),
        (table.PLAIN_ARITHMETIC, "avx2", "basic", (0, 0), "native"),
    ],
)
def test_the_table_goes_by_instruction_set_and_version(
    row, kernels, level, version, first, monkeypatch
):
    monkeypatch.setattr(extension, "ISA", kernels)
    monkeypatch.setattr(library, "LEVEL", level)
    monkeypatch.setattr(library, "VERSION", version)
    assert row.backends(planned=False)[0] == first


@pytest.mark.parametrize(
    ("isa", "level"),
    [
        ("sse41", "basic"),
        ("avx2_vnni_2", "avx2"),
        ("avx512_core_vnni", "avx512"),
        ("avx10_1_512", "avx512_bf16"),
        ("avx10_1_512_amx_fp16", "amx"),
        ("asimd", "neon"),
        ("sve_512", "sve"),
    ],
)
def test_levels(isa, level):
    assert library.level_of(isa) == level


def test_arm_instruction_sets_do_not_get_the_names_of_x86s(monkeypatch):
    monkeypatch.setattr(extension, "ON_ARM", True)
    names = [library.isa_name(None, number) for number in (0x1, 0x7, 0x27)]
    assert names == ["asimd", "sve_256", "sve_512"]


@pytest.mark.parametrize(
    ("name", "on_x86", "on_arm"),
    [("ref:any", True, True), ("gemm:ref", True, True), ("gemm:jit:f32", False, True)],
)
def test_what_counts_as_a_reference(name, on_x86, on_arm, monkeypatch):
    for arm, expected in (False, on_x86), (True, on_arm):
        monkeypatch.setattr(extension, "ON_ARM", arm)
        assert primitive.is_reference(name) == expected
        assert not primitive.is_reference("brgconv:sve_512")


@needs_onednn
def test_only_the_forced_device_takes_a_reference(monkeypatch):
    monkeypatch.setattr(steps, "is_reference", lambda name: True)
    x = normal((513, 515))
    for device, backend in ("auto", "native"), ("onednn", "onednn"):
        with dnn.device(device), dnn.record() as calls:
            assert_same_bits(dnn.abs(x), np.abs(x))
        assert calls[0].backend == backend


@pytest.mark.parametrize("shape", [(256, 512), (300, 200), (33, 70)])
def test_a_packed_matrix_holds_one_layout(shape, dtype):
    w = normal(shape, dtype)
    packed = dnn.pack(w)
    for device in KERNEL_DEVICES * 2:
        for rows in 1, 7, 40, 300:
            x = normal((rows, shape[0]), dtype, rows)
            with dnn.device(device):
                y = dnn.matmul(x, packed)
            expected = cast(x, float) @ cast(w, float)
            assert_within(y, expected, 1e-5 * np.abs(expected).max())
            assert packed.nbytes <= 1.25 * w.nbytes


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((64, 32, 1, 1), 1), ((48, 34, 2, 2), 1), ((32, 1, 3, 3), 32), ((64, 1, 3, 3), 32)],
)
def test_packed_filters_hold_one_layout(shape, groups, device, dtype):
    w = normal(shape, dtype)
    packed = dnn.pack(w)
    for batch, side in (1, 5), (8, 30), (2, 12):
        x = normal((batch, shape[1] * groups, side, side), dtype)
        with dnn.device(device):
            y = dnn.conv(x, packed, groups=groups)
        attrs = {"strides": (1, 1), "pads": ((0, 0),) * 2, "dilations": (1, 1), "activation": None}
        wide = cast(x, float), cast(w, float), None, None
        expected = CONV.reference(*wide, groups=groups, channels_last=False, **attrs)
        assert_within(y, expected, 1e-5 * np.abs(expected).max())
        assert packed.nbytes <= 1.34 * w.nbytes


@pytest.mark.parametrize("shape", [(128, 192), (32, 34, 1, 1), (16, 1, 3, 3), (16, 4, 2, 2)])
def test_every_bit_survives_each_layout(shape, dtype):
    w = random_bits(shape, dtype)
    packed, groups = dnn.pack(w), {1: 16, 4: 2}.get(shape[1], 1)
    for device in KERNEL_DEVICES:
        with dnn.device(device), np.errstate(all="ignore"):
            if len(shape) == 2:
                dnn.matmul(np.ones((9, 128), dtype), packed)
            else:
                dnn.conv(np.ones((1, groups * shape[1], 6, 6), dtype), packed, groups=groups)
        assert_same_bits(np.asarray(packed), w)


def test_the_bits_do_not_depend_on_the_rows_that_came_before(device):
    x, w = normal((200, 256)), normal((256, 192), seed=1)
    used = dnn.pack(w)
    with dnn.device(device):
        dnn.matmul(x[:1], used), dnn.matmul(cast(x[:9], BF16), used)
        assert_same_bits(dnn.matmul(x, used), dnn.matmul(x, dnn.pack(w)))
        assert dnn.matmul(x, used).dtype == F32


def test_depthwise_bf16_is_not_widened_for_onednn():
    x, w = normal((1, 32, 20, 20), BF16), normal((32, 1, 3, 3), BF16, 1)
    with dnn.device("auto"), dnn.record() as calls:
        y = dnn.conv(x, dnn.pack(w), groups=32)
    windows = np.lib.stride_tricks.sliding_window_view(cast(x, float), (3, 3), (2, 3))
    expected = np.einsum("nchwij,cij->nchw", windows, cast(w[:, 0], float))
    assert_within(y, expected, 1e-5 * np.abs(expected).max())
    assert calls[0].backend == "native" or extension.ISA == "portable"
