"""Creates, caches and emits oneDNN primitives."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from onednn_ops.backends import extension, library, threads
from onednn_ops.backends.library import LIBRARY, ffi
from onednn_ops.backends.packed import Packed
from onednn_ops.backends.plan import Builder, Step, compute, constant
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import BF16, F32, U8, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Shape

api: Any = LIBRARY and LIBRARY.api
TYPE_NAMES = {F32: "dnnl_f32", BF16: "dnnl_bf16", U8: "dnnl_u8"}
# Items of work below which starting a team costs more than it saves.
PARALLEL_WORK = 1 << 14
# oneDNN 3.13's matmuls hold a third of a megabyte each.
_primitives = Cache(128)


def require_library() -> None:
    if not LIBRARY:
        raise Refusal(library.ERROR)


def _check(status: int, what: str) -> None:
    if status == api.dnnl_out_of_memory:
        raise MemoryError(f"oneDNN ran out of memory creating a {what}")
    if status:
        raise Refusal(
            f"oneDNN refused the {what}: {ffi.string(api.dnnl_status2str(status)).decode()}"
        )


def _new(ctype: str, kind: str, function: str, *args: Any) -> Any:
    """A oneDNN object that is destroyed along with its Python handle."""
    handle = ffi.new(f"{ctype} *")
    _check(getattr(api, f"dnnl_{function}")(handle, *args), function.split("_")[0])
    return ffi.gc(handle[0], getattr(api, f"dnnl_{kind}_destroy"))


class Memory(NamedTuple):
    """Describes an argument. Without strides, the primitive chooses its layout."""

    shape: Shape
    dtype: DType
    strides: Shape | None

    def create(self) -> Any:
        common = len(self.shape), self.shape, getattr(api, TYPE_NAMES[self.dtype])
        if len(self.shape) > 12 or max(self.shape) >> 31:
            raise Refusal(f"shape {self.shape} is beyond oneDNN's limits")
        if self.strides is None:
            how, layout = "tag", api.dnnl_format_tag_any
        else:
            how, layout = "strides", self.strides
        return _new("md_t", "memory_desc", f"memory_desc_create_with_{how}", *common, layout)


class Layout:
    """A layout that a primitive chose."""

    def __init__(self, descriptor: Any) -> None:
        self.descriptor = _new("md_t", "memory_desc", "memory_desc_clone", descriptor)
        self.nbytes = api.dnnl_memory_desc_get_size(descriptor)

    def create(self) -> Any:
        return self.descriptor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and bool(
            api.dnnl_memory_desc_equal(self.descriptor, other.descriptor)
        )

    def __hash__(self) -> int:
        return self.nbytes


def memory(x: Tensor) -> Memory:
    return Memory(x.shape, x.dtype, x.strides)


class Primitive(NamedTuple):
    name: str
    params: Any
    layouts: dict[int, Layout]
    threads: int
    handle: Any


def _attributes(post_ops: Sequence[tuple[Any, ...]]) -> Any:
    attr = _new("attr_t", "primitive_attr", "primitive_attr_create")
    # The library's own scratchpad is shared between threads, and its math mode can be lowered
    # from the environment.
    _check(api.dnnl_primitive_attr_set_scratchpad_mode(attr, api.dnnl_scratchpad_mode_user), "mode")
    _check(api.dnnl_primitive_attr_set_fpmath_mode(attr, api.dnnl_fpmath_mode_strict), "mode")
    chain = _new("struct dnnl_post_ops *", "post_ops", "post_ops_create")
    for kind, algorithm, *values in post_ops:
        values = [v.create() if isinstance(v, Memory) else v for v in values]
        append = getattr(api, f"dnnl_post_ops_append_{kind}")
        _check(append(chain, getattr(api, f"dnnl_{kind}_{algorithm}"), *values), "post-op")
    _check(api.dnnl_primitive_attr_set_post_ops(attr, chain), "post-op")
    return attr


def _create(
    kind: str, args: Sequence[Any], ids: Sequence[int], post_ops: Sequence[Any], team: int
) -> Primitive:
    assert LIBRARY
    values = [
        arg.create() if isinstance(arg, Memory | Layout)
        else getattr(api, f"dnnl_{arg}") if isinstance(arg, str)
        else ffi.NULL if arg is None
        else arg
        for arg in args
    ]  # fmt: skip
    engine = LIBRARY.engine
    values = [values[0], engine, values[1], engine] if kind == "reorder" else [engine, *values]
    function = f"{kind}_primitive_desc_create"
    description = _new("pd_t", "primitive_desc", function, *values, _attributes(post_ops))
    handle = _new("struct dnnl_primitive *", "primitive", "primitive_create", description)
    name = ffi.new("const char **")
    api.dnnl_primitive_desc_query(description, api.dnnl_query_impl_info_str, 0, name)
    query, role = api.dnnl_primitive_desc_query_md, api.dnnl_query_exec_arg_md
    layouts = {i: Layout(query(description, role, i)) for i in (*ids, api.DNNL_ARG_SCRATCHPAD)}
    descriptors = [ffi.cast("void *", layout.descriptor) for layout in layouts.values()]
    params = extension.ffi.new(
        "onednn_params *", (ffi.cast("void *", handle), [*layouts], descriptors)
    )
    params = extension.ffi.gc(params, extension.lib.ops_release)
    return Primitive(ffi.string(name[0]).decode(), params, layouts, team, handle)


def _with_team(team: int, create: Callable[[], Primitive]) -> Primitive:
    def attempt() -> Primitive:
        previous = extension.lib.ops_swap_threads(team)
        try:
            return create()
        finally:
            extension.lib.ops_swap_threads(previous)

    with threads.building:
        with suppress(MemoryError):
            return attempt()
        # Once oneDNN's assembler has run out of memory on a thread, it fails there for good.
        from concurrent.futures import ThreadPoolExecutor

        try:
            with ThreadPoolExecutor(1) as fresh:
                return fresh.submit(attempt).result()
        except RuntimeError:
            raise MemoryError("oneDNN ran out of memory creating a primitive") from None


def _argument_id(role: str | int) -> int:
    """Roles are oneDNN's argument names; a number stands for that post-op's operand."""
    if isinstance(role, str):
        return getattr(api, f"DNNL_ARG_{role}")
    return api.DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE * (role + 1) | api.DNNL_ARG_SRC_1


def emit(
    b: Builder,
    kind: str,
    args: tuple[Hashable, ...],
    operands: dict[Any, Any],
    post_ops: tuple[tuple[Any, ...], ...] = (),
    work: int = 0,
) -> str:
    """Add a primitive and return its implementation's name.

    `args` are those of dnnl_<kind>_primitive_desc_create, with constants by name. An operand may
    be a function that makes the tensor from the layout that the primitive chose.
    """
    given = {_argument_id(role): t for role, t in operands.items() if t is not None}
    work = work or max(t.size for t in given.values() if isinstance(t, Tensor))
    team = b.threads if work >= PARALLEL_WORK else 1
    key = kind, args, tuple(given), post_ops, team
    primitive = _primitives.get(key)
    if primitive is None:
        create = partial(_create, kind, args, [*given], post_ops, team)
        primitive = _primitives.put(key, _with_team(team, create))
    tensors = [t(primitive.layouts[i]) if callable(t) else t for i, t in given.items()]
    if scratchpad := primitive.layouts[api.DNNL_ARG_SCRATCHPAD].nbytes:
        tensors.append(b.empty((scratchpad,), U8))
    kernel = extension.lib.K_ONEDNN
    b.steps.append(Step(kernel, primitive.name, primitive.params, tensors, team, 0, primitive))
    return primitive.name


def laid_out(b: Builder, w: Tensor, frozen: Packed | None) -> Callable[[Layout], Tensor]:
    """Supplies dense weights `w` in a primitive's own layout: once, if they are `frozen`."""
    plain, dtype = memory(w), w.dtype
    shape = frozen.shape if frozen else ()

    def reorder(b: Builder, x: Tensor, source: Any, target: Any, out: Tensor) -> Tensor:
        emit(b, "reorder", (source, target), {"SRC": x, "DST": out})
        return out

    def supply(layout: Layout) -> Tensor:
        def forward(b: Builder, x: Tensor) -> Tensor:
            return reorder(b, x, plain, layout, b.empty((layout.nbytes,), U8))

        def undo(array: Array) -> Array:
            return compute(lambda b, x: reorder(b, x, layout, plain, b.empty(shape, dtype)), array)

        def make(array: Array) -> Array:
            return compute(forward, array if array.flags.c_contiguous else array.copy())

        if not frozen:
            return forward(b, w)
        # oneDNN's bf16 reorders flush denormals, so those weights keep their plain copy.
        return constant(frozen.form(layout, make, undo if dtype == F32 else None))

    return supply
