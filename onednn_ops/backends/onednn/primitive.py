"""Creates, caches and emits oneDNN primitives."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.library import LIBRARY, ffi
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import BF16, F32, U8, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, hint, map_sizes, sizes_in, with_values
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime import extension, threads
from onednn_ops.runtime.builder import Builder, Step
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.plan import compute
from onednn_ops.runtime.tensor import Tensor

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
    params: object
    layouts: dict[int, Layout]
    handle: object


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
    scratchpad = layouts[api.DNNL_ARG_SCRATCHPAD].nbytes
    count = len(ids) + bool(scratchpad)
    fields = ffi.cast("void *", handle), count, [*layouts], descriptors, scratchpad, team
    params = extension.ffi.new("onednn_params *", fields)
    params = extension.ffi.gc(params, extension.lib.ops_release_primitive)
    return Primitive(ffi.string(name[0]).decode(), params, layouts, handle)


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


class Relaid(NamedTuple):
    """Dense weights, for a primitive that chooses their layout. Frozen ones are laid out once."""

    tensor: Tensor
    frozen: Packed | None


class _Recipe(NamedTuple):
    """All that a primitive is made from. Its sizes may be symbolic."""

    kind: str
    args: tuple[Hashable, ...]
    ids: Ints
    post_ops: tuple[tuple[object, ...], ...]
    work: Dim
    threads: int
    only: str

    def primitive(self) -> Primitive:
        team = self.threads if self.work >= PARALLEL_WORK else 1
        key = self.kind, self.args, self.ids, self.post_ops, team
        found: Primitive | None = _primitives.get(key)
        found = found or _primitives.put(key, _with_team(team, partial(_create, *key)))
        if not found.name.startswith(self.only):
            raise Refusal(f"oneDNN offers only {found.name}")
        return found


# By oneDNN's names for them, or for a post-op by its number.
Operands = Mapping[str | int, Tensor | Relaid | None]


def emit(
    b: Builder,
    kind: str,
    args: tuple[Hashable, ...],
    operands: Operands,
    post_ops: tuple[tuple[object, ...], ...] = (),
    work: Dim = 0,
    only: str = "",
) -> None:
    """Add a primitive, which is chosen again whenever a call brings new sizes.

    `args` are those of dnnl_<kind>_primitive_desc_create, with constants by name. The name of the
    implementation must begin with `only`.
    """
    given = {_argument_id(role): t for role, t in operands.items() if isinstance(t, Tensor)}
    relaid = {_argument_id(role): t for role, t in operands.items() if isinstance(t, Relaid)}
    work = work or given[api.DNNL_ARG_SRC].size
    recipe = _Recipe(kind, args, (*given, *relaid), post_ops, work, b.threads, only)
    try:
        primitive = map_sizes(hint, recipe).primitive()
    except Refusal:
        map_sizes(int, recipe)  # oneDNN may take other sizes, so they get a plan of their own
        raise
    tensors: list[Tensor | None] = [*given.values()]
    supply = None
    for argument, (w, frozen) in relaid.items():
        layout = primitive.layouts[argument]
        if frozen:
            supply = partial(_frozen_in_layout, frozen, map_sizes(int, memory(w)), argument)
            supply(primitive)
            tensors.append(None)
        else:  # the step before has to know the layout, and that may change with the sizes
            recipe = map_sizes(int, recipe)
            tensors.append(_reorder(b, w, memory(w), layout, b.empty((layout.nbytes,), U8)))
    sizes = sizes_in(recipe)
    # With fixed sizes the plan keeps its primitive, whatever becomes of the cache.
    choose = partial(_choose, recipe, None if sizes else primitive, supply)
    b.steps.append(Step(extension.lib.K_ONEDNN, primitive.name, tensors, choose, sizes))


def _choose(
    recipe: _Recipe,
    primitive: Primitive | None,
    supply: Callable[[Primitive], Array] | None,
    sizes: Ints,
) -> tuple[int, int, object] | None:
    try:
        primitive = primitive or with_values(recipe, sizes).primitive()
    except Refusal:
        return None
    weights = supply(primitive) if supply else None
    address = 0 if weights is None else weights.__array_interface__["data"][0]
    return extension.address_of(primitive.params), address, (primitive, weights)


def _reorder(
    b: Builder, x: Tensor, source: Memory | Layout, target: Memory | Layout, out: Tensor
) -> Tensor:
    emit(b, "reorder", (source, target), {"SRC": x, "DST": out})
    return out


def _frozen_in_layout(w: Packed, plain: Memory, argument: int, primitive: Primitive) -> Array:
    layout, shape = primitive.layouts[argument], w.shape

    def forward(b: Builder, x: Tensor) -> Tensor:
        return _reorder(b, x, plain, layout, b.empty((layout.nbytes,), U8))

    def undo(array: Array) -> Array:
        return compute(lambda b, x: _reorder(b, x, layout, plain, b.empty(shape, F32)), array)

    def make(array: Array) -> Array:
        return compute(forward, array if array.flags.c_contiguous else array.copy())

    # oneDNN's bf16 reorders flush denormals, so those weights keep their plain copy.
    return w.form(layout, make, undo if w.dtype == F32 else None)
