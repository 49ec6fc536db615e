"""Operators that onnx.reference lacks, or fails on in real models. They run in NumPy."""

from typing import Any

import numpy as np

from onednn_ops.onnx.converters.registry import Ints, converter, in_fp32


@converter("STFT")
@in_fp32
def stft(x: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1) -> Any:
    signal = np.atleast_3d(np.asarray(x))  # exporters leave the last axis out of a real one
    signal = signal[..., 0] + 1j * signal[..., 1] if signal.shape[2] == 2 else signal[..., 0]
    size = signal.shape[1] if window is None else len(window)
    size = size if length is None else length.item()
    if step.item() < 1 or not 0 < size <= signal.shape[1]:
        raise ValueError(f"frames of {size}, {step.item()} apart, do not fit shape {x.shape}")
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, :: step.item()]
    frames = frames if window is None else frames * np.asarray(window)
    y = np.fft.fft(frames)[..., : size // 2 + 1 if onesided else size]
    return np.stack([y.real, y.imag], -1).astype(x.dtype)


@converter("MaxRoiPool", opaque=True)
def max_roi_pool(x: Any, rois: Any, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Any:
    def bins(first: float, last: float, count: int) -> list[slice]:
        start, end = (int(np.copysign(abs(v) * spatial_scale + 0.5, v)) for v in (first, last))
        edges = np.arange(count + 1, dtype="f") * np.float32(max(end - start + 1, 1) / count)
        bounds = np.array([np.floor(edges[:-1]), np.ceil(edges[1:])], int) + start
        return [*map(slice, *bounds.clip(0))]

    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for out, (item, left, top, right, bottom) in zip(y, rois.tolist(), strict=True):
        for i, rows in enumerate(bins(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(bins(left, right, pooled_shape[1])):
                if (part := x[int(item), :, rows, columns]).size:
                    out[:, i, j] = part.max((1, 2))
    return y


@converter("ZipMap", opaque=True)
def zip_map(x: Any, *, classlabels_int64s: Ints = (), classlabels_strings: Any = ()) -> Any:
    labels = classlabels_int64s or classlabels_strings
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
