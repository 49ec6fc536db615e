"""Creates and caches oneDNN's primitives."""

import _thread
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.library import LIBRARY, ffi
from onednn_ops.backends.onednn.memory import Layout, Memory, api, check, new
from onednn_ops.base.cache import Cache
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Ints
from onednn_ops.runtime import extension, threads

Made = TypeVar("Made")
# "eltwise", an algorithm, its alpha and its beta; "binary", an algorithm and its operand; or
# "scales" and the mask of the axes of the weights along which they vary.
Appended = tuple[Hashable, ...]
# oneDNN 3.13's matmuls hold a third of a megabyte each.
_primitives, _offers = Cache(192), Cache(1024)


def require_library() -> None:
    if not LIBRARY:
        raise Refusal(library.ERROR)


def is_reference(name: str) -> bool:
    """Off x86, what calls itself "gemm:jit" multiplies in plain C++ too."""
    return "ref" in re.split("[:_+]", name) or (extension.ON_ARM and name.startswith("gemm:jit"))


class Offer(NamedTuple):
    """The implementation that oneDNN would use, and its layout for each argument."""

    name: str
    layouts: dict[int, Layout]


@dataclass
class Primitive:
    params: object  # an `onednn_params`
    kept: object  # what that points to


class Request(NamedTuple):
    """All that a primitive is made from.

    `args` are those of dnnl_<kind>_primitive_desc_create, with constants by name.
    """

    kind: str
    args: tuple[Hashable, ...]
    ids: Ints
    post_ops: tuple[Appended, ...]
    team: int

    def offer(self) -> Offer:
        """Much quicker to find than the primitive, whose code has to be generated."""
        found: Offer | None = _offers.get(self)
        return found or _offers.put(self, _with_team(self.team, self._offer))

    def primitive(self, memories: Sequence[tuple[int, Memory]] = ()) -> Primitive:
        """`memories` describe, by id, the arguments that the primitive leaves open."""
        found: tuple[object, Primitive] | None = _primitives.get(self)
        if not found:
            handle = _with_team(self.team, self._create)
            found = _primitives.put(self, (handle, self._bound(handle, ())))
        return self._bound(found[0], memories) if memories else found[1]

    def _describe(self) -> Any:
        assert LIBRARY
        values = [
            arg.create() if isinstance(arg, Memory | Layout)
            else getattr(api, f"dnnl_{arg}") if isinstance(arg, str)
            else ffi.NULL if arg is None
            else arg
            for arg in self.args
        ]  # fmt: skip
        engine = LIBRARY.engine
        values = (
            [values[0], engine, values[1], engine] if self.kind == "reorder" else [engine, *values]
        )
        function = f"{self.kind}_primitive_desc_create"
        return new("pd_t", "primitive_desc", function, *values, _attributes(self.post_ops))

    def _offer(self) -> Offer:
        description, name = self._describe(), ffi.new("const char **")
        api.dnnl_primitive_desc_query(description, api.dnnl_query_impl_info_str, 0, name)
        query = partial(api.dnnl_primitive_desc_query_md, description, api.dnnl_query_exec_arg_md)
        layouts = {i: Layout(query(i)) for i in (*self.ids, api.DNNL_ARG_SCRATCHPAD)}
        return Offer(ffi.string(name[0]).decode(), layouts)

    def _create(self) -> object:
        return new("struct dnnl_primitive *", "primitive", "primitive_create", self._describe())

    def _bound(self, handle: object, memories: Sequence[tuple[int, Memory]]) -> Primitive:
        layouts = self.offer().layouts
        scratchpad = layouts[api.DNNL_ARG_SCRATCHPAD]
        kept = [each.create() for each in (layouts | dict(memories)).values()]
        descriptors = [ffi.cast("void *", descriptor) for descriptor in kept]
        count = len(self.ids) + bool(scratchpad.nbytes)
        fields = ffi.cast("void *", handle), count, [*layouts], descriptors, scratchpad.nbytes
        params = extension.ffi.new("onednn_params *", (*fields, self.team))
        return Primitive(
            extension.ffi.gc(params, extension.lib.ops_release_primitive), (handle, kept)
        )


def _attributes(post_ops: Sequence[Appended]) -> Any:
    attr = new("attr_t", "primitive_attr", "primitive_attr_create")
    # The library's own scratchpad is shared between threads, and its math mode can be lowered
    # from the environment.
    check(api.dnnl_primitive_attr_set_scratchpad_mode(attr, api.dnnl_scratchpad_mode_user), "mode")
    check(api.dnnl_primitive_attr_set_fpmath_mode(attr, api.dnnl_fpmath_mode_strict), "mode")
    chain = new("struct dnnl_post_ops *", "post_ops", "post_ops_create")
    for kind, algorithm, *values in post_ops:
        if kind == "scales":
            check(
                api.dnnl_primitive_attr_set_scales_mask(attr, api.DNNL_ARG_WEIGHTS, algorithm), kind
            )
            continue
        values = [v.create() if isinstance(v, Memory) else v for v in values]
        append = getattr(api, f"dnnl_post_ops_append_{kind}")
        check(append(chain, getattr(api, f"dnnl_{kind}_{algorithm}"), *values), "post-op")
    check(api.dnnl_primitive_attr_set_post_ops(attr, chain), "post-op")
    return attr


def _with_team(team: int, create: Callable[[], Made]) -> Made:
    def attempt() -> Made:
        previous = extension.lib.ops_swap_threads(team)
        try:
            return create()
        finally:
            extension.lib.ops_swap_threads(previous)

    with threads.building:
        with suppress(MemoryError):
            return attempt()
        # Once oneDNN's assembler has run out of memory on a thread, it fails there for good.
        return _on_fresh_thread(attempt)


def _on_fresh_thread(function: Callable[[], Made]) -> Made:
    """Short of memory, a thread may end before its work begins. `threading` would wait for ever."""
    answers = SimpleQueue[Any]()

    def work(_: object) -> None:
        try:
            answers.put(function())
        except Exception as error:
            answers.put(error)

    held_by_thread = set[None]()
    watch = weakref.ref(held_by_thread, answers.put)
    with suppress(RuntimeError):
        _thread.start_new_thread(work, (held_by_thread,))
    del held_by_thread
    if (answer := answers.get()) is watch:
        raise MemoryError("oneDNN ran out of memory creating a primitive")
    if isinstance(answer, Exception):
        raise answer
    return answer
