"""Steps for our matrix product: packing B, blocking for the caches, and the epilogue."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.extension import WIDE_PRODUCTS, ffi, lib
from onednn_ops.backends.formula import Formula, Term, opcode
from onednn_ops.backends.native import TYPES, ceil_div, walk
from onednn_ops.backends.plan import Builder, compute, constant
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.cache import remembered
from onednn_ops.base.dtypes import BF16, F32, FLOATS, Array, DType
from onednn_ops.base.layouts import collapse
from onednn_ops.base.spec import Shape, Spec

PANEL = lib.PANEL
Epilogue = Callable[[Term], Term] | None
# Multiply-adds below which a second thread does not pay for waking it.
TASK_WORK = 1 << 18


def _batch_walk(x: Tensor, batch: Shape, inner: int) -> tuple[Any, ...]:
    if not batch:
        return walk((), ())
    view = x.broadcast(batch + x.shape[-inner:])
    return walk(*collapse(batch, view.strides[:-inner]))


def pack(b: Builder, w: Tensor) -> Tensor:
    batch, (k, n) = w.shape[:-2], w.shape[-2:]
    panels = b.empty((*batch, ceil_div(n, PANEL), k, PANEL), w.dtype)
    block_n = PANEL * max(8, ceil_div(native.GRAIN, k * PANEL))
    sizes = k, n, *w.strides[-2:], block_n
    params = ffi.new("pack_params *", (*sizes, TYPES[w.dtype], _batch_walk(w, batch, 2)))
    b.emit("pack", params, [panels, w], math.prod(batch) * ceil_div(n, block_n))
    return panels


def unpack(panels: Array, n: int) -> Array:
    if panels.dtype == BF16:
        panels = panels[..., np.arange(PANEL).reshape(-1, 2).T.ravel()]
    rows = np.swapaxes(panels, -3, -2)
    return np.array(rows.reshape(*rows.shape[:-2], -1)[..., :n], order="C")


def panels_of(b: Builder, w: Tensor) -> Tensor:
    """`w` as panels: made once if it is frozen, and otherwise on each call."""
    if not w.packed:
        return pack(b, w)
    n = w.shape[-1]
    return constant(w.packed.form("panels", lambda a: compute(pack, a), lambda p: unpack(p, n)))


def ending(
    epilogue: Epilogue, dtype: DType, residual: Tensor | None, activates: bool = True
) -> tuple[dict[str, Any], Epilogue]:
    """A kernel's `ending`, and the epilogue if that needs a pass of its own, on an fp32 result."""
    x = Formula("sum")
    fields: dict[str, Any] = {"out_type": TYPES[dtype]}
    fields["residual_type"] = TYPES[residual.dtype] if residual else 0
    match epilogue and epilogue(x):
        case None:
            return fields, None
        case Formula(name="relu", operands=(source,)) if source is x:
            return fields | {"clamp": 1, "low": 0.0, "high": math.inf}, None
        case Formula(name=name, operands=(source,)) if source is x and activates:
            return fields | {"activation": opcode(name)}, None
        case Formula(
            name="minimum",
            operands=(Formula(name="maximum", operands=(source, float(low))), float(high)),
        ) if source is x and low <= high:
            return fields | {"clamp": 1, "low": low, "high": high}, None
    return fields | {"out_type": TYPES[F32]}, epilogue


def even(size: int, limit: int, multiple: int) -> int:
    """The size of equal blocks, of about `limit` at most, that cover `size`."""
    return ceil_div(ceil_div(size, ceil_div(size, limit)), multiple) * multiple


@remembered
def blocking(batches: int, m: int, n: int, k: int, threads: int, packs: bool) -> dict[str, int]:
    """A block of A stays in L2 while panels of B pass through L1."""
    # Small tasks even out threads that run at different speeds, but cost more if each packs.
    if packs:
        block_k, each = even(k, 256, 1), 4
        rows, columns = min(384, 65536 // block_k), max(PANEL, min(512, 32768 // block_k))
    else:
        block_k, each = even(k, 768 if m > 6 else 4096, 1), 10
        rows, columns = min(192, 49152 // block_k), 256
    block_m, block_n = even(m, max(24, rows), 6), even(n, columns, PANEL)
    # When all of B fits in L2, C is better written along its rows.
    rows_outer = k * n <= 1 << 15 and m > max(n, 6)
    narrowest = 4 * PANEL if m <= 2 or WIDE_PRODUCTS else PANEL  # the columns of a tile
    wanted = min(each * threads, batches * max(m, 4) * n * k // TASK_WORK) if threads > 1 else 1
    while batches * ceil_div(m, block_m) * ceil_div(n, block_n) < wanted:
        if block_m > 24 and (rows_outer or block_n <= max(narrowest, PANEL * (1 if packs else 2))):
            block_m = even(m, block_m // 2, 6)
        elif block_n > narrowest:
            block_n = even(n, block_n // 2, narrowest if block_n > 128 else PANEL)
        else:
            break
    return {"block_m": block_m, "block_n": block_n, "block_k": block_k, "rows_outer": rows_outer}


def product(
    b: Builder,
    x: Tensor,
    w: Tensor,
    shape: Shape,
    dtype: DType,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Epilogue = None,
) -> Tensor:
    """epilogue(x @ w + bias + residual), for stacks of matrices whose batch axes broadcast."""
    batch, (m, n), k = shape[:-2], shape[-2:], x.shape[-1]
    if x.dtype not in FLOATS or (x.strides[-1] != 1 and k > 1):
        x = native.dense(b, x, F32)
    w = w if w.dtype in FLOATS else native.dense(b, w, F32)
    params: dict[str, Any] = {"m": m, "n": n, "k": k, "lda": x.strides[-2]}
    if w.packed or (m > 384 and k * n > 1 << 12):
        w = panels_of(b, w)
        params.update(b_panel=k * PANEL, b_row=PANEL, b_batch=_batch_walk(w, batch, 3), prefetch=1)
    else:
        # Rows of B that stay in L1 serve as panels where they are.
        in_place = (
            w.dtype == F32 and w.strides[-2:] == (n, 1) and n % PANEL == 0 and k * n <= 1 << 12
        )
        params.update(b_panel=PANEL * w.strides[-1], b_row=w.strides[-2], pack=not in_place)
        params.update(b_batch=_batch_walk(w, batch, 2))
    bias = bias and native.dense(b, bias, F32)
    residual = residual and native.dense(b, residual, None if residual.dtype in FLOATS else F32)
    params["ending"], pending = ending(epilogue, dtype, residual)
    params.update(a_batch=_batch_walk(x, batch, 2), ldc=n, c_batch=m * n)
    out = b.empty(shape, F32 if pending else dtype)
    emit(b, params, math.prod(batch), out, x, w, bias, residual)
    return native.evaluate(b, pending(out), shape, dtype) if pending else out


def emit(
    b: Builder,
    params: dict[str, Any],
    batches: int,
    out: Tensor,
    x: Tensor,
    w: Tensor,
    *addends: Any,
) -> None:
    """Cut a product into tasks."""
    m, n, packs = params["m"], params["n"], params.get("pack", False)
    params |= blocking(batches, m, n, params["k"], b.threads, packs)
    params |= {"a_type": TYPES[x.dtype], "b_type": TYPES[w.dtype]}
    rows, columns, depth = params["block_m"], params["block_n"], params["block_k"]
    taps = params["window"]["taps"] if "window" in params else 0
    floats = rows * (columns + PANEL) * (out.dtype != F32) + depth * columns * packs
    if taps or x.dtype != F32:
        floats += rows * (depth + PANEL) + 2 * (taps + 1)
    tasks = batches * ceil_div(m, rows) * ceil_div(n, columns)
    b.emit("gemm", ffi.new("gemm_params *", params), [out, x, w, *addends], tasks, 4 * floats)


def attention(
    b: Builder,
    out: Spec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    zero_nan: bool,
    replaces: bool = False,
) -> Tensor:
    """softmax(scale * q @ k + mask) @ v. The heads stay interleaved as they are in q."""
    heads, (queries, width), (depth, keys) = out.shape[:-2], out.shape[-2:], k.shape[-2:]
    q, k, v = (native.convert(b, t, t.shape, F32) for t in (q, k, v))
    q = q if q.strides[-1] == 1 else native.copy(b, q)
    if mask:
        rows = mask.shape[:-1] or (1,)
        mask = native.dense(b, mask.broadcast((*rows, keys)), F32).broadcast(
            (*heads, queries, keys)
        )
    like_q = q.ndim == out.ndim and q.order[-1] == q.ndim - 1
    y = b.empty(out.shape, out.dtype, q.order if like_q else None)
    operands = [y, q, k, v, mask]
    parts = min(ceil_div(4 * b.threads, math.prod(heads)), ceil_div(queries, 48))
    block = even(queries, ceil_div(queries, parts), 6)
    params = {
        **{"queries": queries, "keys": keys, "depth": depth, "width": width, "block": block},
        **{"scale": scale, "zero_nan": zero_nan, "out_type": TYPES[out.dtype]},
        "replaces": replaces,
        "row": [t.strides[-2] for t in operands if t],
        "col": [t.strides[-1] for t in operands if t],
        "heads": [_batch_walk(t, heads, 2) for t in operands if t],
    }
    padded = keys + 2 * PANEL, width + PANEL
    scratch = 4 * (padded[0] * depth + padded[1] * keys + lib.ATTENTION_ROWS * sum(padded))
    tasks = math.prod(heads) * ceil_div(queries, block)
    b.emit("attention", ffi.new("attention_params *", params), operands, tasks, scratch)
    return y
