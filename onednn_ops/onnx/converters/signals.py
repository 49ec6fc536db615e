"""STFT, which onnx.reference fails on in real models. It runs in NumPy."""

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters.registry import converter, in_fp32


@converter("STFT")
@in_fp32
def stft(
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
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
