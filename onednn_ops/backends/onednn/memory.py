"""oneDNN's objects, and its descriptions of memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onednn_ops.backends.onednn.library import LIBRARY, ffi
from onednn_ops.base.dtypes import BF16, F32, I8, INT32, U8, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime.packed import aligned_empty
from onednn_ops.runtime.tensor import Tensor

api: Any = LIBRARY and LIBRARY.api
TYPE_NAMES = {F32: "dnnl_f32", BF16: "dnnl_bf16", U8: "dnnl_u8", I8: "dnnl_s8", INT32: "dnnl_s32"}
AT_RUN_TIME = -(1 << 63)  # in place of a size: DNNL_RUNTIME_DIM_VAL


def check(status: int, what: str) -> None:
    if status == api.dnnl_out_of_memory:
        raise MemoryError(f"oneDNN ran out of memory creating a {what}")
    if status:
        raise Refusal(
            f"oneDNN refused the {what}: {ffi.string(api.dnnl_status2str(status)).decode()}"
        )


def new(ctype: str, kind: str, function: str, *args: Any) -> Any:
    """A oneDNN object that is destroyed along with its Python handle."""
    handle = ffi.new(f"{ctype} *")
    check(getattr(api, f"dnnl_{function}")(handle, *args), function.split("_")[0])
    return ffi.gc(handle[0], getattr(api, f"dnnl_{kind}_destroy"))


class Memory(NamedTuple):
    """Describes an argument. Without strides it has a tag, which may let the primitive choose."""

    shape: Shape
    dtype: DType
    strides: Shape | None
    tag: str = "format_tag_any"

    def create(self) -> Any:
        common = len(self.shape), self.shape, getattr(api, TYPE_NAMES[self.dtype])
        if len(self.shape) > 12 or max(self.shape) >> 31 > 0:
            raise Refusal(f"shape {self.shape} is beyond oneDNN's limits")
        if self.strides is None:
            how, layout = "tag", getattr(api, f"dnnl_{self.tag}")
        else:
            how, layout = "strides", self.strides
        return new("md_t", "memory_desc", f"memory_desc_create_with_{how}", *common, layout)


def memory(x: Tensor) -> Memory:
    return Memory(x.shape, x.dtype, x.strides)


class Layout:
    """A layout that a primitive chose."""

    def __init__(self, descriptor: Any) -> None:
        self.descriptor = new("md_t", "memory_desc", "memory_desc_clone", descriptor)
        self.nbytes = api.dnnl_memory_desc_get_size(descriptor)

    def create(self) -> Any:
        return self.descriptor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and bool(
            api.dnnl_memory_desc_equal(self.descriptor, other.descriptor)
        )

    def __hash__(self) -> int:
        return self.nbytes

    def _query(self, what: str, ctype: str) -> Any:
        answer, query = ffi.new(f"{ctype} *"), getattr(api, f"dnnl_query_{what}")
        check(api.dnnl_memory_desc_query(self.descriptor, query, answer), "query")
        return answer[0]

    @property
    def is_blocked(self) -> bool:
        return self._query("format_kind", "unsigned") == api.dnnl_blocked

    def blocks(self, ndim: int) -> "Blocks":
        if not self.is_blocked:
            raise Refusal("oneDNN wants the weights in a layout that it does not describe")
        count = self._query("inner_nblks_s32", "int")
        padded, strides = (self._listed(what, ndim) for what in ("padded_dims", "strides"))
        sizes, axes = (self._listed(what, count) for what in ("inner_blks", "inner_idxs"))
        # Each axis is split into its number of blocks, and then the sizes of its blocks.
        parts, step = [[*pair] for pair in zip(padded, strides, strict=True)], 1
        inner: list[list[list[int]]] = [[] for _ in padded]
        for axis, size in zip(axes[::-1], sizes[::-1], strict=True):
            inner[axis].insert(0, [size, step])
            parts[axis][0], step = parts[axis][0] // size, step * size
        split = [part for outer, own in zip(parts, inner, strict=True) for part in (outer, *own)]
        shape, steps = zip(*split, strict=True)
        return Blocks(padded, shape, steps, self.nbytes)

    def _listed(self, what: str, length: int) -> Ints:
        return tuple(self._query(what, "int64_t *")[0:length])


class Blocks(NamedTuple):
    """A layout as a padded array whose axes are split, and given strides.

    NumPy moves weights in and out of it, since oneDNN's bf16 reorders change bits.
    """

    padded: Ints
    shape: Ints
    strides: Ints
    nbytes: int

    def lay_out(self, values: Array) -> Array:
        made = aligned_empty((self.nbytes // values.itemsize,), values.dtype)
        if made.size != values.size:
            made.fill(0)
            values = np.pad(
                values, [(0, n - own) for n, own in zip(self.padded, values.shape, strict=True)]
            )
        strided(made, self.shape, self.strides)[...] = _bits(values).reshape(self.shape)
        return made

    def values(self, made: Array, shape: Ints) -> Array:
        whole = strided(made, self.shape, self.strides).reshape(self.padded)
        return whole[tuple(map(slice, shape))].view(made.dtype)


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def strided(x: Array, shape: Shape, strides: Shape) -> Array:
    """A view of the bits of a dense array, with strides that count items."""
    return as_strided(
        _bits(x), [*map(int, shape)], [int(stride) * x.itemsize for stride in strides]
    )
