import os
import resource
import signal

import ml_dtypes
import numpy as np
import pytest

import onednn_ops as dnn

SHARED = (
    "bool complex64 float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 "
    "uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


def test_bf16_survives(path):
    dnn.save(str(path), {"w": np.array([1.5, -2], dnn.bfloat16)})
    w = dnn.load(str(path))["w"]
    assert (w.dtype, w.tolist()) == (dnn.bfloat16, [1.5, -2])


@pytest.mark.parametrize("dtype", [*SHARED.split(), "float8_e8m0fnu", "float4_e2m1fn"])
def test_every_dtype_and_layout_keeps_its_bits(path, dtype):
    x = np.random.default_rng(0).uniform(0, 6, (4, 8)).astype(dtype)
    arrays = {"plain": x, "T": x.T, "strided": x[::-1, ::2], "empty": x[:0], "": x[0]}
    arrays["broadcast é"] = np.broadcast_to(x[0], (3, 8))
    if dtype != "float4_e2m1fn":
        arrays["0-d"] = x[1, 1]
    dnn.save(path, arrays)
    loaded = dnn.load(path)
    path.write_bytes(b"")
    assert list(loaded) == sorted(arrays)
    for name, got in loaded.items():
        wanted = np.asarray(arrays[name])
        assert (got.dtype, got.shape, got.tobytes()) == (x.dtype, wanted.shape, wanted.tobytes())
        assert type(got) is np.ndarray and got.flags.writeable and got.flags.aligned


def test_swapped_packed_and_listed_values(path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    dnn.save(path, {"a": x.astype(">f4").T.copy().T, "b": dnn.pack(x), "c": x.tolist()})
    for got in dnn.load(path).values():
        assert got.dtype.isnative and got.tolist() == x.tolist()
    dnn.save(path, {})
    assert dnn.load(path) == {}


def test_files_pass_to_and_from_pytorch(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    x = torch.arange(6.0).reshape(2, 3)
    tensors = {name: x.to(getattr(torch, name), copy=True) for name in SHARED.split()}
    save_file(tensors, path)
    arrays = dnn.load(path)
    for name, got in arrays.items():
        assert got.dtype.name == name and got.tolist() == tensors[name].tolist()
    for source in (arrays, tensors):
        dnn.save(path, source | {"grad": x.clone().requires_grad_().T})
        read = load_file(path)
        assert torch.equal(read["grad"], x.T)
        for name, wanted in tensors.items():
            assert read[name].dtype == wanted.dtype and read[name].tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        (np.ones(2), TypeError, "a dict of arrays"),
        ({1: np.ones(2)}, TypeError, "names must be strings, got 1"),
        ({"__metadata__": np.ones(2)}, ValueError, "reserved"),
        ({"\ud800": np.ones(2)}, ValueError, "Unicode"),
        ({"w": np.ones(2, complex)}, TypeError, "'w' has dtype complex128"),
        ({"w": None}, TypeError, "'w' has dtype object"),
        ({"w": np.ma.ones(2)}, TypeError, "mask"),
        ({"w": np.ones(3, ml_dtypes.float4_e2m1fn)}, ValueError, "even last axis"),
    ],
)
def test_bad_arrays_leave_the_file(path, arrays, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=f"save: .*{message}"):
        dnn.save(path, arrays)
    assert path.read_bytes() == b"old"


def test_a_write_that_fails_halfway_leaves_the_file(path):
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="save: cannot write"):
            dnn.save(path, {"w": np.ones(1 << 18)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_a_new_file_has_the_usual_permissions(path):
    (other := path.with_name("other")).touch()
    dnn.save(path, {"w": np.ones(2)})
    assert path.stat().st_mode == other.stat().st_mode


def test_every_truncation_is_refused(path):
    dnn.save(path, {"w": np.ones(2)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"load: .*w\.safetensors is truncated"):
            dnn.load(path)
