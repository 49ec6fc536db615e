"""Turns a batch of uint8 NHWC images into the normalised NCHW floats that a vision model takes."""

import timeit
from functools import partial

import numpy as np
from numpy.typing import NDArray

import onednn_ops as dnn

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


@dnn.jit
def preprocess(images: NDArray) -> NDArray:
    x = images.astype(np.float32) / 255
    x = (x - MEAN) / STD
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2))


def inputs() -> list[NDArray]:
    return [np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), np.uint8)]


if __name__ == "__main__":
    from onednn_ops.testing import assert_close

    args, plain = inputs(), preprocess.__wrapped__
    assert_close(preprocess(*args), plain(*args))
    for name, f in ("jit", preprocess), ("NumPy", plain):
        seconds = min(timeit.repeat(partial(f, *args), number=1, repeat=5))
        print(f"{name}: {1e3 * seconds:.2f} ms")
