"""A sample's operands again, with the weights as 4-bit and 8-bit codes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onednn_ops.backends.native import coded
from onednn_ops.base.dtypes import F32, U8
from onednn_ops.base.sizes import ceil_div
from onednn_ops.compiler.passes.integer_weights import as_integers
from onednn_ops.core.op import Op
from onednn_ops.ops.convolution import CONV
from onednn_ops.runtime.packed import Packed


def variants(
    op: Op, args: list[Any], attrs: dict[str, Any], rng: np.random.Generator
) -> Iterator[tuple[str, list[Any]]]:
    if 1 not in op.weights or op.results > 1 or args[1].dtype != F32:
        return
    x, w, *rest = args
    for bits in 4, 8:
        made = as_integers(w, bits, "filters" if op is CONV else "right", attrs.get("groups", 1))
        if isinstance(made, Packed):
            yield f"int{bits} weights", [x, made, *rest]
        for block in (8, 64) if w.ndim == 2 else ():
            blocks = w.shape[1], ceil_div(len(w), block)
            data = rng.integers(0, 256, (*blocks, block * bits // 8), U8)
            grid = rng.uniform(-1, 1, blocks), rng.integers(0, 1 << bits, blocks)
            made = coded.encoded(data, *grid, bits, len(w), F32, rounds_input=True)
            whole = rng.integers(-127, 128, x.shape).astype(F32)
            whole[..., ::8] = 127  # so that rounding it to bytes loses nothing
            yield f"int{bits} in blocks of {block}, int8 inputs", [whole / 4096, made, *rest]
