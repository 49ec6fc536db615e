"""oneDNN's matrix product, in whichever of its forms suits the weights and the sizes."""

from collections.abc import Sequence
from contextlib import suppress

from onednn_ops.backends import native
from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.functions import PostOp
from onednn_ops.backends.onednn.lowerings import in_best_dtype, in_whole_blocks, plain
from onednn_ops.backends.onednn.memory import AT_RUN_TIME, Layout, Memory, api, memory
from onednn_ops.backends.onednn.post_ops import emit_fused, finished
from onednn_ops.backends.onednn.primitive import Offer, Request
from onednn_ops.backends.onednn.probes import INFERENCE, STEADY_FILTERS
from onednn_ops.backends.onednn.steps import PARALLEL_WORK, Call, Operands, Relaid, can_hold
from onednn_ops.base.dtypes import BF16, F32, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import dense_strides, last_two_swapped
from onednn_ops.base.sizes import Dim, ceil_div, is_fixed, map_sizes, varies
from onednn_ops.base.spec import Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# What oneDNN chooses for this many rows is used for any number, so that weights keep one layout.
USUAL_ROWS = 128
# Where it has no run-time sizes, rows that vary come in these steps, and so need fewer primitives.
ROW_STEP = 8


def _rows(count: Dim, length: Dim, dtype: DType) -> Memory:
    return Memory((count, length), dtype, (length, 1))


def _offer(b: Builder, rows: int, w: Memory | Layout, like: Tensor) -> Offer:
    k, n = map(int, like.shape)
    args = _rows(rows, k, like.dtype), w, None, _rows(rows, n, F32)
    return Request("matmul", args, (api.DNNL_ARG_WEIGHTS,), (), b.threads).offer()


def _frozen_layout(b: Builder, w: Tensor) -> Layout | None:
    """None where the weights are best left as they are."""
    offer = _offer(b, USUAL_ROWS, Memory(w.shape, w.dtype, None), w)
    return offer.layouts[api.DNNL_ARG_WEIGHTS] if _packs(offer, w, "brg") else None


def _takes_any_rows(b: Builder, w: Memory | Layout, like: Tensor) -> bool:
    """Whether one primitive can serve every number of rows, and is no slower for that."""
    with suppress(Refusal):
        return _offer(b, AT_RUN_TIME, w, like).name == _offer(b, USUAL_ROWS, w, like).name
    return False


def _stepped(rows: Dim) -> Dim:
    return ceil_div(rows, ROW_STEP) * ROW_STEP


def _in_row_steps(b: Builder, x: Tensor) -> Tensor:
    rows = _stepped(x.shape[0])
    padded = b.empty((rows, x.shape[1]), x.dtype)
    native.zero_into(b, padded.narrow(0, rows - ROW_STEP, ROW_STEP))
    native.copy_into(b, padded.narrow(0, 0, x.shape[0]), x)
    return padded


def _as_pixels(t: Tensor) -> Tensor:
    """Rows as an image that is one pixel high, with its channels last."""
    (rows, length), whole = t.shape, t.size
    return t.view((1, length, 1, rows), (whole, 1, whole, length))


def _pointwise(src: Tensor, w: Tensor, bias: Tensor | None, dst: Tensor, work: Dim) -> Call:
    src, dst, bias = _as_pixels(src), _as_pixels(dst), bias and bias.dense_as(bias.size)
    filters = w.view((*w.shape[::-1], 1, 1), (*w.strides[::-1], 1, 1))
    memories = (
        memory(src),
        Memory(filters.shape, w.dtype, None, STEADY_FILTERS),
        bias and memory(bias),
        memory(dst),
    )
    args = INFERENCE, "convolution_direct", *memories, (1, 1), *[(0, 0)] * 3
    operands: Operands = {"SRC": src, "WEIGHTS": Relaid(filters), "BIAS": bias, "DST": dst}
    return Call("convolution_forward", args, operands, work)


def _packs(offer: Offer, w: Tensor, family: str) -> bool:
    """Whether it is of a family that reads packed weights, and adds little padding to them."""
    return offer.name.startswith(family) and can_hold(w, offer.layouts[api.DNNL_ARG_WEIGHTS])


def _convolution_packs(b: Builder, w: Tensor) -> bool:
    src, dst = (b.empty((USUAL_ROWS, n), F32) for n in w.shape)
    with suppress(Refusal):
        return library.LEVEL == "avx2" and _packs(
            _pointwise(src, w, None, dst, PARALLEL_WORK).offer(b), w, "jit_1x1:avx2"
        )
    return False


def matmul(
    b: Builder,
    x: Tensor,
    w: Tensor,
    shape: Shape,
    dtype: DType,
    bias: Tensor | None = None,
    post_ops: Sequence[PostOp] = (),
) -> Tensor:
    """The post-ops of x @ w + bias, for stacks of matrices whose batch axes broadcast."""
    axes = [axis for axis in range(-len(shape), 0) if axis >= -2 or shape[axis] > 1]

    def squeezed(own: Shape) -> Shape:
        return tuple(own[axis] if -axis <= len(own) else 1 for axis in axes)

    def operand(t: Tensor, dtype: DType) -> Tensor:
        swap = last_two_swapped(t.ndim)
        if 1 in t.shape[-2:] or t.order[-1] == t.ndim - 1:
            return plain(b, t, dtype, squeezed(t.shape))
        flipped = plain(b, t.permute(swap), dtype, squeezed(t.permute(swap).shape))
        return flipped.permute(last_two_swapped(len(axes)))

    def build(working: DType) -> Tensor:
        src, weights, dst = operand(x, working), operand(w, working), b.empty(squeezed(shape), F32)
        short_block = working == BF16 and x.shape[-1] % library.BF16_BLOCK
        if short_block and library.READS_PAST_ROWS:
            src = in_whole_blocks(b, src, src.ndim - 1).narrow(src.ndim - 1, 0, x.shape[-1])
        shift = bias and plain(b, bias, F32, squeezed(bias.shape))
        ending = [PostOp(f, t and plain(b, t, F32, dst.shape)) for f, t in post_ops]
        takes, whole = ending, dst
        if (
            working == BF16
            and weights.frozen
            and dst.ndim == 2
            and varies(dst.shape[0])
            and library.LEVEL != "amx"
        ):
            src, whole = _in_row_steps(b, src), b.empty((_stepped(dst.shape[0]), dst.shape[1]), F32)
            dst, takes = whole.narrow(0, 0, dst.shape[0]), []  # the rounding is a pass anyway
        call, takes = _choose(b, src, weights, shift, whole, takes)
        if short_block:  # the other kernels get it wrong
            call = call._replace(accepts=lambda name: name.startswith("brg"))
        y = finished(b, dst, ending[emit_fused(b, call, takes) :], dtype)
        return y.view(shape, dense_strides(shape))

    return in_best_dtype(b, [x, w], build)


def _choose(
    b: Builder, src: Tensor, w: Tensor, bias: Tensor | None, dst: Tensor, ending: list[PostOp]
) -> tuple[Call, list[PostOp]]:
    """The primitive, and the post-ops that it may take."""
    work, is_matrix = dst.size * src.shape[-1] // 16 + 1, w.ndim == 2 and is_fixed(*w.shape)
    layout = _frozen_layout(b, w) if is_matrix and w.frozen else None
    unpacked = is_matrix and w.frozen and not layout
    # 3.2 has no matmul for AVX2 that reads packed weights, but it has such a convolution.
    if unpacked and w.dtype == F32 and src.is_dense() and _convolution_packs(b, w):
        as_images = [PostOp(function, t and _as_pixels(t)) for function, t in ending]
        return _pointwise(src, w, bias, dst, work), as_images
    wanted, source, target = layout or memory(w), memory(src), memory(dst)
    changes = is_matrix and varies(src.shape[0]) and src.is_dense()
    if changes and _takes_any_rows(b, map_sizes(int, wanted), w):
        source, target = (_rows(AT_RUN_TIME, t.shape[1], t.dtype) for t in (src, dst))
        ending = [] if any(each.operand for each in ending) else ending
    operands: Operands = {
        "SRC": src,
        "WEIGHTS": Relaid(w) if layout else w,
        "BIAS": bias,
        "DST": dst,
    }
    args = source, wanted, bias and memory(bias), target
    return Call("matmul", args, operands, work), ending
