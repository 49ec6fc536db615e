"""Python wrappers for kernels.c, which is compiled on first use."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest


@cache
def _library():
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("kernels.c"), f"{folder}/kernels.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True)
        return ctypes.CDLL(built)


def raw(name, *args):
    """Arrays are passed as they are, strides or not."""

    def converted(x):
        if isinstance(x, np.ndarray):
            return ctypes.c_void_p(x.ctypes.data)
        return ctypes.c_double(x) if isinstance(x, float) else ctypes.c_int64(x)

    getattr(_library(), name)(*map(converted, args))


def call(name, arrays, shape, *numbers, dtype=np.float32):
    y = np.zeros(shape, dtype)
    raw(name, *map(np.ascontiguousarray, arrays), y, *numbers)
    return y


def softmax(x, fault=0):
    return call("softmax", [x], x.shape, *x.shape, fault)


def layer_norm(x, gain, bias, fault=0):
    return call("layer_norm", [x, gain, bias], x.shape, *x.shape, fault)


def rms_norm(x, gain, fault=0):
    return call("rms_norm", [x, gain], x.shape, *x.shape, fault)


def row_sums(x, compensated=0):
    return call("row_sums", [x], len(x), *x.shape, compensated)


def rotary(x, positions, fault=0):
    return call("rotary", [x, positions], x.shape, *x.shape, fault)


def attention(q, k, v, fault=0):
    return call("attention", [q, k, v], q.shape, len(q), *k.shape, fault)


def quantise(x, scale, fault=0):
    return call("quantise", [x], x.shape, x.size, scale, fault, dtype=np.int8)


def byte_product(a, b, fault=0):
    return call("byte_product", [a, b], (len(a), b.shape[1]), len(a), *b.shape, fault, dtype="i4")


def gather(table, indices, fault=0):
    shape = len(indices), table.shape[1]
    return call("gather", [table, indices], shape, len(table), *shape, fault)


def ragged_sums(x, lengths):
    return call("ragged_sums", [x, lengths], len(x), *x.shape)


def doubled_in_place(x, fault=0):
    dense = np.ascontiguousarray(x)
    raw("scale_in_place", dense, x.size, fault if dense is x else 0)
    x[...] = dense
